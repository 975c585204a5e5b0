//! The API's messages as JSON and YAML, with the protos' field names.

use prost_reflect::{DynamicMessage, SerializeOptions};
use serde::{Serialize, Serializer};

use super::failure::{Context, Result};
use crate::declaration::descriptor;

/// One line with every field, so that a script finds a zero rather than nothing.
pub fn json_line(name: &str, message: &impl prost::Message) -> Result<String> {
    line_of(&Document::new(name, message, false)?)
}

/// Any value as one line of JSON.
pub fn line_of(value: &impl Serialize) -> Result<String> {
    let json = serde_json::to_string(value).context("write JSON")?;
    let mut line = String::with_capacity(json.len() + 1);
    for c in json.chars() {
        // JSON allows these bare, but a terminal acts on them and a YAML parser refuses them.
        if c.is_control() || matches!(c, '\u{feff}' | '\u{fffe}' | '\u{ffff}') {
            line += &format!("\\u{:04x}", u32::from(c));
        } else {
            line.push(c);
        }
    }
    Ok(line + "\n")
}

/// The fields that are set, with no newline.
pub fn brief_json(name: &str, message: &impl prost::Message) -> Result<String> {
    serde_json::to_string(&Document::new(name, message, true)?).context("write JSON")
}

/// The fields that are set.
pub fn yaml(name: &str, message: &impl prost::Message) -> Result<String> {
    serde_saphyr::to_string(&Document::new(name, message, true)?).context("write YAML")
}

struct Document {
    message: DynamicMessage,
    brief: bool,
}

impl Document {
    fn new(name: &str, source: &impl prost::Message, brief: bool) -> Result<Self> {
        let mut message = DynamicMessage::new(descriptor(name)?);
        message.transcode_from(source).context(format_args!("describe a {name}"))?;
        Ok(Self { message, brief })
    }
}

impl Serialize for Document {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let options = SerializeOptions::new()
            .use_proto_field_name(true)
            .stringify_64_bit_integers(false)
            .skip_default_fields(self.brief);
        self.message.serialize_with_options(serializer, &options)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::{
        declaration::Draft,
        proto::{Retry, RoutingRule, Trigger},
    };

    proptest! {
        #![proptest_config(crate::testing::seeded(256))]

        #[test]
        fn what_is_printed_reads_back(
            filter in "(.|\n|\t| |null|~|: |#|\x1b){0,60}",
            (seconds, nanos) in (0..1_000_000i64, 0..1_000_000_000),
            jitter in 0.0..1.0,
        ) {
            let delay = Some(prost_types::Duration { seconds, nanos });
            let trigger = Trigger {
                package: filter.clone(),
                rules: vec![RoutingRule { service: "s".into(), filter, ..Default::default() }],
                retry: Some(Retry { delay, jitter, ..Retry::default() }),
                ..Trigger::default()
            };
            let printed = yaml("Trigger", &trigger).unwrap();
            prop_assert!(!printed.contains('\x1b'));
            for text in [printed, json_line("Trigger", &trigger).unwrap()] {
                let read = Draft::read("Trigger", text.as_bytes()).unwrap();
                prop_assert_eq!(&read.finish::<Trigger>().unwrap().0, &trigger, "{}", text);
            }
        }
    }
}
