//! The flags that give one message whole, body and all.

use std::{ffi::OsString, os::unix::ffi::OsStrExt, path::PathBuf};

use super::headers::Headers;
use crate::{
    cli::{apply::files, failure::Result},
    message::Message,
};

#[derive(clap::Args)]
pub struct Whole {
    /// The message's body; empty by default
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    body: Option<OsString>,
    /// A file with the body, of up to 16 MiB; - is standard input
    #[arg(long, value_name = "FILE", conflicts_with = "body")]
    body_file: Option<PathBuf>,
    #[command(flatten)]
    headers: Headers,
}

impl Whole {
    pub fn message(&self) -> Result<Message> {
        let body = match (&self.body_file, &self.body) {
            (Some(path), _) => files::bytes(path)?,
            (None, text) => text.as_deref().unwrap_or_default().as_bytes().to_vec(),
        };
        Ok(Message { body: body.into(), ..self.headers.message() })
    }
}
