//! A trigger or other settings as people write them, in a file or in flags, and which fields they gave.
//!
//! The protos' descriptors drive the reading, so that a new field needs nothing here and an error
//! arises while the parser still knows the line.

use std::{cell::RefCell, collections::BTreeSet, fmt, sync::LazyLock, time::Duration};

use bytesize::ByteSize;
use prost_reflect::{
    DynamicMessage, EnumDescriptor, EnumValueDescriptor, FieldDescriptor, Kind, MessageDescriptor,
    ReflectMessage, Value,
};
use regex::Regex;
use serde::de::{self, DeserializeSeed, Deserializer, IgnoredAny, MapAccess, SeqAccess, Visitor};
use serde_saphyr::UserMessageFormatter;

use super::OUTPUT_ONLY;
use crate::{error::quote, proto};

/// A fault is a sentence for whoever wrote the text.
pub type Result<T, E = String> = std::result::Result<T, E>;
/// Turns a value as it is written into what it stands for.
pub type Expand = fn(&str) -> Result<String>;

pub const DURATION: &str = "google.protobuf.Duration";

pub struct Draft {
    message: DynamicMessage,
    /// The paths of the fields that were given, even as zero or null.
    given: BTreeSet<String>,
}

impl Draft {
    /// `name` is the type's name in the API.
    pub fn empty(name: &str) -> Result<Self> {
        Ok(Self { message: DynamicMessage::new(descriptor(name)?), given: BTreeSet::new() })
    }

    /// Reads one message in YAML or JSON.
    pub fn read(name: &str, text: &[u8]) -> Result<Self> {
        check_negations(text)?;
        let given = RefCell::default();
        let fields = Fields::new(descriptor(name)?, verbatim, &given);
        let seed = Fields { prefix: Some(String::new()), ..fields };
        let message = serde_saphyr::with_deserializer_from_reader_with_options(
            text,
            options(),
            |deserializer| seed.deserialize(deserializer),
        );
        Ok(Self { message: message.map_err(explain)?, given: given.take() })
    }

    /// Sets the field at a path such as `retry.delay`; `None` puts it back to its default.
    pub fn set(&mut self, path: &str, text: Option<&str>) -> Result<()> {
        let (mut message, mut names) = (&mut self.message, Vec::new());
        let mut keys = path.split('.').peekable();
        while let Some(key) = keys.next() {
            let field = field_named(&message.descriptor(), key)?;
            names.push(field.name().to_owned());
            match (keys.peek(), text) {
                (None, None) => message.clear_field(&field),
                (None, Some(text)) => message.set_field(&field, scalar(&field, text)?),
                (Some(_), _) => {
                    let inner = message.get_field_mut(&field).as_message_mut();
                    message = inner
                        .filter(|_| section(&field).is_some())
                        .ok_or_else(|| format!("{key} can only be set as a whole"))?;
                }
            }
        }
        self.given.insert(names.join("."));
        Ok(())
    }

    /// The message, and the paths of the settings that were given.
    pub fn finish<T: prost::Message + Default>(mut self) -> Result<(T, BTreeSet<String>)> {
        self.given.retain(|path| path != "name" && path != "etag");
        Ok((self.message.transcode_to().map_err(|cause| cause.to_string())?, self.given))
    }
}

pub fn descriptor(name: &str) -> Result<MessageDescriptor> {
    proto::descriptor(name).ok_or_else(|| format!("this build has no description of {name}"))
}

pub fn options() -> serde_saphyr::Options {
    serde_saphyr::options! { with_snippet: false, reject_unsupported_tags: true }
}

pub fn explain(error: serde_saphyr::Error) -> String {
    error.render_with_formatter(&UserMessageFormatter)
}

pub fn verbatim(text: &str) -> Result<String> {
    Ok(text.to_owned())
}

/// Parses a duration such as `30s` or `1h 30m`, short enough to add to any clock.
pub fn duration(text: &str) -> Result<Duration> {
    const CENTURY: Duration = Duration::from_secs(100 * 365 * 24 * 3600);
    match humantime::parse_duration(text.trim()) {
        Ok(length) if length <= CENTURY => Ok(length),
        Ok(_) => Err("give a duration below 100 years".into()),
        Err(error) => Err(format!("{error}; write a duration such as 500ms, 30s or 5m")),
    }
}

/// To YAML a leading `!` is a tag, so it would drop it and leave the opposite filter.
pub fn check_negations(text: &[u8]) -> Result<()> {
    static NEGATION: LazyLock<Regex> = LazyLock::new(|| {
        Regex::new(r"(?im)^[^#'\x22\n]*\bfilter\s*:\s+!").expect("a valid pattern")
    });
    // Without its zero bytes, UTF-16 is near enough.
    let text = String::from_utf8_lossy(text).replace('\0', "");
    NEGATION.find(&text).map_or(Ok(()), |found| {
        let line = text[..found.end()].lines().count();
        Err(format!("line {line}: put a filter that starts with ! in single quotes"))
    })
}

/// Reads an argument such as `retry.delay=1s`.
pub fn pair(flag: &str) -> Result<(String, String), &'static str> {
    let (key, value) = flag.split_once('=').ok_or("it has no =")?;
    Ok((key.trim().to_owned(), value.to_owned()))
}

/// Ignores case and separators, so that `max_retries`, `maxRetries` and `max-retries` are alike.
pub fn folded(name: &str) -> String {
    name.trim().replace(['_', '-', ' '], "").to_ascii_lowercase()
}

pub fn field_named(message: &MessageDescriptor, key: &str) -> Result<FieldDescriptor, String> {
    message.fields().find(|field| folded(field.name()) == folded(key)).ok_or_else(|| {
        let known: Vec<_> = message.fields().map(|field| field.name().to_owned()).collect();
        format!("unknown key {} (a {} has {})", quote(key), message.name(), known.join(", "))
    })
}

/// The message that a field's keys belong to, unless it is written as one value.
pub fn section(field: &FieldDescriptor) -> Option<MessageDescriptor> {
    field.kind().as_message().filter(|message| message.full_name() != DURATION).cloned()
}

fn scalar(field: &FieldDescriptor, text: &str) -> Result<Value, String> {
    let (word, whole) = (text.trim(), |_| "give a whole number, 0 or more".to_owned());
    // Some JSON writers give every number a point.
    let integer = word.strip_suffix(".0").unwrap_or(word);
    let value = match field.kind() {
        Kind::String => Ok(Value::String(text.to_owned())),
        Kind::Bool => serde_saphyr::from_str(word)
            .map(Value::Bool)
            .map_err(|_| "give true or false".to_owned()),
        Kind::Uint32 => integer.parse().map(Value::U32).map_err(whole),
        Kind::Uint64 if field.name().contains("bytes") || field.name().ends_with("_size") => {
            let size = word.parse().map(|size: ByteSize| Value::U64(size.as_u64()));
            size.map_err(|_| "give a size such as 4096 or 10MiB".to_owned())
        }
        Kind::Uint64 => integer.parse().map(Value::U64).map_err(whole),
        Kind::Double => word.parse().map(Value::F64).map_err(|_| "give a number".to_owned()),
        Kind::Enum(choices) => choice(&choices, word).map(Value::EnumNumber),
        Kind::Message(kind) if kind.full_name() == DURATION => duration(word).map(|length| {
            let mut message = DynamicMessage::new(kind);
            message.set_field_by_name("seconds", Value::I64(length.as_secs() as i64));
            message.set_field_by_name("nanos", Value::I32(length.subsec_nanos() as i32));
            Value::Message(message)
        }),
        _ => Err("it takes keys of its own".to_owned()),
    };
    value.map_err(|fault| format!("{} cannot be {}: {fault}", field.name(), quote(text)))
}

/// The number of an enum's value, named in any case and with or without the enum's prefix.
pub fn choice(choices: &EnumDescriptor, word: &str) -> Result<i32, String> {
    let (word, prefix) = (folded(word), folded(choices.name()));
    let word = word.strip_prefix(&prefix).unwrap_or(&word);
    let found = choices.values().find(|value| folded(value.name()) == format!("{prefix}{word}"));
    found.map(|value| value.number()).ok_or_else(|| {
        let known: Vec<_> = choices.values().skip(1).map(|value| short_name(&value)).collect();
        format!("give one of {}", known.join(", "))
    })
}

/// An enum's value as people write it, such as `and`.
pub fn short_name(value: &EnumValueDescriptor) -> String {
    let unspecified = value.parent_enum().default_value();
    let prefix = unspecified.name().trim_end_matches("UNSPECIFIED");
    value.name().trim_start_matches(prefix).to_ascii_lowercase()
}

/// Reads the keys of one message.
#[derive(Clone)]
pub struct Fields<'a> {
    of: MessageDescriptor,
    /// What their paths start with. `None` inside a list, which is given as a whole.
    prefix: Option<String>,
    given: &'a RefCell<BTreeSet<String>>,
    expand: Expand,
}

impl<'a> Fields<'a> {
    pub fn new(
        of: MessageDescriptor,
        expand: Expand,
        given: &'a RefCell<BTreeSet<String>>,
    ) -> Self {
        Self { of, prefix: None, given, expand }
    }

    /// Reads the value that follows the key of `field`; `None` for one that sets nothing.
    pub fn value<'de, A: MapAccess<'de>>(
        &self,
        field: &FieldDescriptor,
        map: &mut A,
    ) -> Result<Option<Value>, A::Error> {
        if OUTPUT_ONLY.contains(&field.name()) {
            return map.next_value::<IgnoredAny>().map(|_| None);
        }
        let path = self.prefix.as_ref().map(|prefix| format!("{prefix}{}", field.name()));
        let prefix = path.as_ref().filter(|_| !field.is_list()).map(|path| format!("{path}."));
        let inner = section(field).map(|of| Fields { of, prefix, ..*self });
        let given_before = self.given.borrow().len();
        let value = map.next_value_seed(Field { field, inner, expand: self.expand })?;
        if self.given.borrow().len() == given_before {
            self.given.borrow_mut().extend(path);
        }
        Ok(value)
    }
}

impl<'de> DeserializeSeed<'de> for Fields<'_> {
    type Value = DynamicMessage;

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<Self::Value, D::Error> {
        deserializer.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for Fields<'_> {
    type Value = DynamicMessage;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let first = self.of.fields().next();
        write!(
            f,
            "the keys of a {}, as in `{}: ...`",
            self.of.name(),
            first.as_ref().map_or("", |field| field.name())
        )
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Self::Value, A::Error> {
        let (mut message, mut seen) = (DynamicMessage::new(self.of.clone()), BTreeSet::new());
        while let Some(field) = map.next_key_seed(Text(|key: &str| {
            let field = field_named(&self.of, key)?;
            let first = seen.insert(field.number());
            if first { Ok(field) } else { Err(format!("{} is given twice", field.name())) }
        }))? {
            if let Some(value) = self.value(&field, &mut map)? {
                message.set_field(&field, value);
            }
        }
        Ok(message)
    }
}

/// Reads one field's value, or null.
struct Field<'a> {
    field: &'a FieldDescriptor,
    inner: Option<Fields<'a>>,
    expand: Expand,
}

impl<'de> DeserializeSeed<'de> for Field<'_> {
    type Value = Option<Value>;

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<Self::Value, D::Error> {
        deserializer.deserialize_option(self)
    }
}

impl<'de> Visitor<'de> for Field<'_> {
    type Value = Option<Value>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "a list of {}, each starting with `- `", self.field.name())
    }

    fn visit_none<E>(self) -> Result<Self::Value, E> {
        Ok(None)
    }

    fn visit_some<D: Deserializer<'de>>(self, deserializer: D) -> Result<Self::Value, D::Error> {
        match self.inner {
            Some(_) if self.field.is_list() => deserializer.deserialize_any(self),
            Some(fields) => Ok(Some(Value::Message(fields.deserialize(deserializer)?))),
            None => Text(|text: &str| scalar(self.field, &(self.expand)(text)?))
                .deserialize(deserializer)
                .map(Some),
        }
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut list: A) -> Result<Self::Value, A::Error> {
        let mut items = Vec::new();
        while let Some(fields) = self.inner.clone()
            && let Some(item) = list.next_element_seed(fields)?
        {
            items.push(Value::Message(item));
        }
        Ok(Some(Value::List(items)))
    }
}

/// Reads a scalar as it was written, and converts it.
pub struct Text<F>(pub F);

impl<'de, T, F: FnOnce(&str) -> Result<T, String>> DeserializeSeed<'de> for Text<F> {
    type Value = T;

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<T, D::Error> {
        deserializer.deserialize_string(self)
    }
}

impl<T, F: FnOnce(&str) -> Result<T, String>> Visitor<'_> for Text<F> {
    type Value = T;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a single value")
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<T, E> {
        self.0(text).map_err(E::custom)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::proto::{JoinType, Trigger};

    fn read(text: &str) -> Result<(Trigger, BTreeSet<String>)> {
        Draft::read("Trigger", text.as_bytes())?.finish()
    }

    #[test]
    fn every_spelling_reads_the_same() {
        let plain = read("name: 007\nmax_concurrency: 4\njoin: {type: and, timeout: 90s}").unwrap();
        let join = plain.0.join.as_ref().unwrap();
        assert_eq!((plain.0.name.as_str(), join.r#type()), ("007", JoinType::And));
        assert_eq!(join.timeout.unwrap().seconds, 90);
        for text in [
            "\u{feff}name: '007'\r\nmaxConcurrency: 4\r\njoin:\r\n  type: AND\r\n  timeout: 1m 30s\r\n",
            r#"{"name":"007","max_concurrency":4.0,"join":{"type":"JOIN_TYPE_AND","timeout":"1.5m"}}"#,
        ] {
            assert_eq!(read(text).unwrap(), plain, "{text}");
        }
    }

    #[test]
    fn the_given_paths_include_zeros_and_nulls() {
        let text =
            "name: a\nretry: {max_retries: 0}\njoin: null\nrules: [{service: s}]\nstatus: {}";
        assert_eq!(Vec::from_iter(read(text).unwrap().1), ["join", "retry.max_retries", "rules"]);
    }

    #[test]
    fn a_fault_is_named_with_its_line() {
        for (text, fault) in [
            ("name: a\nretry:\n  max_retrys: 3\n", "max_retrys"),
            ("name: a\nretry:\n  delay: 30\n", "delay cannot be \"30\""),
            ("name: a\njoin:\n  type: nand\n", "and, xor, or"),
            ("name: a\nbatch_size: 1\nbatchSize: 2\n", "twice"),
            ("name: a\n\nsources: orders\n", "a list of sources"),
            ("name: a\nsources:\n- orders\n", "`destination: ...`"),
            ("name: a\n\nbatch_size: -1\n", "whole number"),
            ("name: a\nrules:\n- filter: ! has(body.a)\n", "single quotes"),
            ("name: a\n\nrules: [{service: s, filter: !has(body.a) && true}]\n", "single quotes"),
        ] {
            let error = read(text).unwrap_err().to_string();
            assert!(error.contains(fault) && error.contains("line 3"), "{error}");
        }
    }
}
