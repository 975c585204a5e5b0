//! The flags that become a message's headers and properties.

use std::{
    fmt::Display,
    str::FromStr,
    sync::LazyLock,
    time::{Duration, SystemTime},
};

use base64::{Engine, prelude::BASE64_STANDARD};

use crate::{
    cli::client::duration,
    message::{Message, Value, new_message_id},
    proto::{BodyKind, DeliveryMode},
    telemetry::TraceContext,
};

#[derive(clap::Args, Debug)]
#[command(next_help_heading = "Headers")]
pub struct Headers {
    /// The message's id; a new one by default
    #[arg(long)]
    pub id: Option<String>,
    /// Ties a reply to its request
    #[arg(long, value_name = "ID")]
    correlation_id: Option<String>,
    /// The application's name for this kind of message
    #[arg(long = "type", value_name = "TYPE")]
    kind: Option<String>,
    /// Where replies go
    #[arg(long, value_name = "DESTINATION")]
    reply_to: Option<String>,
    /// 0 (lowest) to 9; 4 by default
    #[arg(long, value_parser = clap::value_parser!(u32).range(0..=9))]
    priority: Option<u32>,
    /// The ordering key
    #[arg(long, value_name = "ID")]
    group_id: Option<String>,
    /// The body's media type
    #[arg(long, value_name = "TYPE")]
    content_type: Option<String>,
    /// Have JMS clients see a TextMessage rather than bytes
    #[arg(long)]
    text: bool,
    /// Let the broker keep the message in memory only
    #[arg(long)]
    non_persistent: bool,
    /// Expire this long from now; 0 is never
    #[arg(long, value_name = "DURATION", value_parser = duration)]
    ttl: Option<Duration>,
    /// Deliver no sooner than this long from now
    #[arg(long, value_name = "DURATION", value_parser = duration)]
    delay: Option<Duration>,
    /// A property. TYPE is string (the default), bool, byte, short, int, long, float, double or
    /// bytes (in base64)
    #[arg(short, long = "property", value_name = "NAME[:TYPE]=VALUE", value_parser = property)]
    properties: Vec<(String, Value)>,
}

impl Headers {
    pub fn depend_on_the_clock(&self) -> bool {
        self.ttl.is_some() || self.delay.is_some()
    }

    /// A message with no body, sent now. It has its id already, so that a copy sent after a break
    /// can be recognised as a duplicate.
    pub fn message(&self) -> Message {
        let text = |flag: &Option<String>| flag.clone().unwrap_or_default();
        let from_now = |flag: Option<Duration>| {
            flag.filter(|wait| !wait.is_zero()).map(|wait| (SystemTime::now() + wait).into())
        };
        let mut message = Message {
            id: self.id.clone().unwrap_or_else(new_message_id),
            correlation_id: text(&self.correlation_id),
            r#type: text(&self.kind),
            reply_to: text(&self.reply_to),
            priority: self.priority,
            group_id: text(&self.group_id),
            content_type: text(&self.content_type),
            expire_time: from_now(self.ttl),
            delivery_time: from_now(self.delay),
            ..Message::default()
        };
        if self.text {
            message.set_body_kind(BodyKind::Text);
        }
        if self.non_persistent {
            message.set_delivery_mode(DeliveryMode::NonPersistent);
        }
        for (name, value) in &self.properties {
            message.set_property(name, value.clone());
        }
        static TRACE: LazyLock<Option<TraceContext>> = LazyLock::new(TraceContext::of_environment);
        TRACE.iter().for_each(|trace| trace.borrowed().lend_to(&mut message));
        message
    }
}

fn property(flag: &str) -> Result<(String, Value), String> {
    fn parse<T: FromStr<Err: Display>>(text: &str) -> Result<T, String> {
        text.parse().map_err(|error: T::Err| error.to_string())
    }
    let (key, text) = flag.split_once('=').ok_or("write NAME=VALUE or NAME:TYPE=VALUE")?;
    let (name, kind) = key.rsplit_once(':').unwrap_or((key, "string"));
    let value = match kind {
        "string" => Value::StringValue(text.to_owned()),
        "bool" => Value::BoolValue(parse(text)?),
        "byte" => Value::ByteValue(parse::<i8>(text)?.into()),
        "short" => Value::ShortValue(parse::<i16>(text)?.into()),
        "int" => Value::IntValue(parse(text)?),
        "long" => Value::LongValue(parse(text)?),
        "float" => Value::FloatValue(parse(text)?),
        "double" => Value::DoubleValue(parse(text)?),
        "bytes" => {
            let bytes = BASE64_STANDARD.decode(text);
            Value::BytesValue(bytes.map_err(|error| format!("not base64: {error}"))?.into())
        }
        _ => {
            return Err(format!(
                "{kind:?} is not string, bool, byte, short, int, long, float, double or bytes; \
                 for a name with a colon, write {key}:string=VALUE"
            ));
        }
    };
    Ok((name.to_owned(), value))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_property_is_text_unless_it_names_a_type() {
        for (flag, name, value) in [
            ("zip=01234", "zip", Value::StringValue("01234".into())),
            ("url=http://a?b=c", "url", Value::StringValue("http://a?b=c".into())),
            ("a:b:string=", "a:b", Value::StringValue(String::new())),
            ("n:byte=-128", "n", Value::ByteValue(-128)),
            ("raw:bytes=AP8=", "raw", Value::BytesValue(vec![0, 255].into())),
        ] {
            assert_eq!(property(flag), Ok((name.to_owned(), value)));
        }
        for flag in ["n", "n:byte=128", "n:integer=1", "n:bool=maybe", "n:bytes=*"] {
            assert!(property(flag).is_err(), "{flag}");
        }
    }
}
