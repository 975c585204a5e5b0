//! The API's messages as JSON and YAML, with the protos' field names.

use prost_reflect::{DynamicMessage, MessageDescriptor, SerializeOptions};
use serde::{Serialize, Serializer};

use super::failure::{Context, Result};
use crate::proto;

/// The descriptor of a message of the API, such as `Trigger`.
pub fn descriptor(name: &str) -> Result<MessageDescriptor> {
    let found = proto::descriptor(name);
    found.ok_or_else(|| format!("this build has no description of {name}").into())
}

/// One line with every field, so that a script finds a zero rather than nothing.
pub fn json_line(name: &str, message: &impl prost::Message) -> Result<String> {
    let json =
        serde_json::to_string(&Document::new(name, message, false)?).context("write JSON")?;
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
