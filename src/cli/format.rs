//! Printing the API's messages, for people or for scripts.

use std::time::SystemTime;

use prost_types::Timestamp;

use super::{
    document,
    failure::Result,
    terminal::{escape, print, table},
};
use crate::error::clip;

/// How much of an error stands in a table. JSON has all of it.
const ERROR_BYTES: usize = 200;

#[derive(clap::ValueEnum, Clone, Copy, PartialEq)]
pub enum Format {
    /// Tables, and YAML for one whole item
    #[value(alias = "table", alias = "yaml")]
    Text,
    /// One JSON object a line
    Json,
}

#[derive(clap::Args, Clone, Copy)]
pub struct Output {
    /// How to print the result
    #[arg(short = 'o', long = "output", global = true, default_value = "text")]
    #[arg(value_name = "FORMAT", display_order = 999)]
    pub format: Format,
}

/// A message of the API that can be shown as a row.
pub trait Row: prost::Message + Sized {
    const MESSAGE: &str;
    const HEADING: &[&str];

    fn cells(&self) -> Vec<String>;
}

impl Format {
    pub fn rows<T: Row>(self, items: &[T]) -> Result<()> {
        match self {
            Self::Text => print(table(T::HEADING, items.iter().map(T::cells))),
            Self::Json => items.iter().try_for_each(|item| self.whole(item)),
        }
    }

    /// Every field of one item.
    pub fn whole<T: Row>(self, item: &T) -> Result<()> {
        print(match self {
            Self::Text => document::yaml(T::MESSAGE, item)?,
            Self::Json => document::json_line(T::MESSAGE, item)?,
        })
    }

    /// One line about something that has just happened: the time and `words`, or all of `item`.
    pub fn event(self, message: &str, item: &impl prost::Message, words: &[&str]) -> Result<()> {
        print(match self {
            Self::Text => {
                let line =
                    format!("{}  {}", time(Some(SystemTime::now().into())), words.join("  "));
                escape(line.trim_end()) + "\n"
            }
            Self::Json => document::json_line(message, item)?,
        })
    }

    pub fn deleted(self, name: &str) -> Result<()> {
        print(match self {
            Self::Text => format!("deleted {}\n", escape(name)),
            Self::Json => document::line_of(&serde_json::json!({"deleted": name}))?,
        })
    }

    /// How many things a command did its `verb` to.
    pub fn count(self, verb: &str, count: u64) -> Result<()> {
        print(match self {
            Self::Text => format!("{verb} {count}\n"),
            Self::Json => format!("{{\"{verb}\":{count}}}\n"),
        })
    }
}

/// As much of an error as stands in a table.
pub fn brief(error: &str) -> &str {
    clip(error, ERROR_BYTES)
}

pub fn time(time: Option<Timestamp>) -> String {
    time.map(|time| Timestamp { nanos: 0, ..time }.to_string()).unwrap_or_default()
}
