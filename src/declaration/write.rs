//! Writing definitions as a person would: only what is set, in one fixed order.

use std::time::Duration;

use prost_reflect::{DynamicMessage, FieldDescriptor, Value};
use serde::{
    Serialize, Serializer,
    ser::{Error as _, SerializeMap},
};

use super::{
    Definition, Kind, OUTPUT_ONLY,
    draft::{Result, section, short_name},
};

/// Definitions under `triggers` and `consumers`, in order of name.
pub struct Listing<'a>(pub &'a [Definition]);

impl Listing<'_> {
    pub fn yaml(&self) -> Result<String> {
        yaml(self)
    }
}

impl Definition {
    /// Its settings, without its name. Two definitions with the same text mean the same.
    pub fn yaml(&self) -> Result<String> {
        yaml(self)
    }

    fn reflect(&self) -> Result<DynamicMessage> {
        let mut message = DynamicMessage::new(self.kind().descriptor()?);
        let copied = match self {
            Self::Trigger(trigger) => message.transcode_from(trigger),
            Self::Consumer(consumer) => message.transcode_from(consumer),
        };
        copied.map(|()| message).map_err(|cause| cause.to_string())
    }
}

fn yaml(value: &impl Serialize) -> Result<String> {
    // A folded filter would make a diff of one word touch several lines.
    let options = serde_saphyr::ser_options! { prefer_block_scalars: false };
    serde_saphyr::to_string_with_options(value, options).map_err(|cause| cause.to_string())
}

impl Serialize for Listing<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let section = |kind: Kind| {
            let own = self.0.iter().filter(|definition| definition.kind() == kind);
            let by_name: std::collections::BTreeMap<_, _> = own.map(|d| (d.name(), d)).collect();
            (kind.section(), by_name)
        };
        let mut sections = Vec::from(Kind::ALL.map(section));
        sections.retain(|(_, by_name)| !by_name.is_empty() || self.0.is_empty());
        serializer.collect_map(sections)
    }
}

impl Serialize for Definition {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        Settings(&self.reflect().map_err(S::Error::custom)?).serialize(serializer)
    }
}

struct Settings<'a>(&'a DynamicMessage);

impl Settings<'_> {
    fn shown(&self) -> Vec<(FieldDescriptor, &Value)> {
        let is_shown = |(field, value): &(FieldDescriptor, &Value)| {
            let inner = value.as_message().filter(|_| section(field).is_some());
            !OUTPUT_ONLY.iter().chain(&["name", "etag"]).any(|name| *name == field.name())
                && inner.is_none_or(|inner| !Settings(inner).shown().is_empty())
        };
        self.0.fields().filter(is_shown).collect()
    }
}

impl Serialize for Settings<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let shown = self.shown();
        let mut map = serializer.serialize_map(Some(shown.len()))?;
        for (field, value) in &shown {
            map.serialize_entry(field.name(), &Setting(field, value))?;
        }
        map.end()
    }
}

struct Setting<'a>(&'a FieldDescriptor, &'a Value);

impl Serialize for Setting<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let &Self(field, value) = self;
        let unwritable = || S::Error::custom(format!("cannot write the value of {}", field.name()));
        match value {
            Value::String(text) => text.serialize(serializer),
            Value::Bool(truth) => truth.serialize(serializer),
            Value::U32(number) => number.serialize(serializer),
            Value::U64(number) => number.serialize(serializer),
            Value::F64(number) => number.serialize(serializer),
            Value::EnumNumber(number) => {
                let value = field.kind().as_enum().and_then(|choices| choices.get_value(*number));
                short_name(&value.ok_or_else(unwritable)?).serialize(serializer)
            }
            Value::List(items) => serializer.collect_seq(items.iter().map(|i| Setting(field, i))),
            Value::Message(inner) if section(field).is_some() => {
                Settings(inner).serialize(serializer)
            }
            Value::Message(length) => {
                let length = length.transcode_to::<prost_types::Duration>().ok();
                let length = length.and_then(|length| Duration::try_from(length).ok());
                let text = humantime::format_duration(length.ok_or_else(unwritable)?).to_string();
                text.replace('µ', "u").serialize(serializer)
            }
            _ => Err(unwritable()),
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::{
        declaration::read_documents,
        proto::{Consumer, Prefetch, Retry, RoutingRule, Trigger},
    };

    #[test]
    fn only_what_is_set_is_written_in_short_words_and_a_fixed_order() {
        let text = "consumers: {c: {lease: 90s, destination: q, prefetch: {threshold: 0}}}\n\
                    triggers:\n  b: {join: {type: JOIN_TYPE_AND}, retry: {max_retries: 0}}\n  \
                    a: {etag: x, batch_size: 2, sources: [{destination: q, non_durable: false}]}";
        let read = read_documents(text.as_bytes()).unwrap().unwrap();
        let written = Listing(&read).yaml().unwrap();
        let words: Vec<_> = written.split_whitespace().collect();
        assert_eq!(
            words.join(" "),
            "triggers: a: sources: - destination: q batch_size: 2 b: join: type: and \
             consumers: c: destination: q prefetch: threshold: 0 lease: 1m 30s"
        );
    }

    proptest! {
        #![proptest_config(crate::testing::seeded(256))]

        #[test]
        fn what_is_written_reads_back(
            name in "[a-z0-9.:_-]{1,8}|null|no|true|1e3",
            text in "(.|\n|\t| |null|~|: |#|!|filter: !|\x1b){0,60}",
            (seconds, nanos) in (0..1_000_000_000i64, 0..1_000_000_000),
            (jitter, max_bytes) in (0.0..1.0, any::<u64>()),
        ) {
            let delay = Some(prost_types::Duration { seconds, nanos });
            let rule = RoutingRule { service: name.clone(), filter: text.clone(), ..Default::default() };
            let definitions = vec![
                Definition::Trigger(Trigger {
                    name: name.clone(),
                    rules: vec![rule],
                    retry: Some(Retry { delay, jitter, ..Retry::default() }),
                    ..Trigger::default()
                }),
                Definition::Consumer(Consumer {
                    name,
                    selector: text,
                    prefetch: Some(Prefetch { max_bytes: Some(max_bytes), ..Default::default() }),
                    ..Consumer::default()
                }),
            ];
            let written = Listing(&definitions).yaml().unwrap();
            prop_assert_eq!(read_documents(written.as_bytes()), Ok(Some(definitions)), "{}", written);
        }
    }
}
