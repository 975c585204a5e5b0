//! Reading any number of triggers and consumers.

use std::{cell::RefCell, collections::BTreeSet, fmt};

use prost_reflect::{DynamicMessage, FieldDescriptor, MessageDescriptor};
use serde::{
    Deserialize, Deserializer,
    de::{DeserializeSeed, Error as _, MapAccess, SeqAccess, Visitor},
};

use super::{
    Definition,
    draft::{
        Expand, Fields, Result, Text, check_negations, descriptor, explain, field_named, folded,
        options, verbatim,
    },
};
use crate::error::quote;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Kind {
    Trigger,
    Consumer,
}

impl Kind {
    pub const ALL: [Self; 2] = [Self::Trigger, Self::Consumer];

    pub fn noun(self) -> &'static str {
        match self {
            Self::Trigger => "trigger",
            Self::Consumer => "consumer",
        }
    }

    /// The key that a file lists them under.
    pub fn section(self) -> &'static str {
        match self {
            Self::Trigger => "triggers",
            Self::Consumer => "consumers",
        }
    }

    pub(super) fn descriptor(self) -> Result<MessageDescriptor> {
        descriptor(&format!("{self:?}"))
    }

    fn definition(self, message: &DynamicMessage) -> Result<Definition> {
        let definition = match self {
            Self::Trigger => message.transcode_to().map(Definition::Trigger),
            Self::Consumer => message.transcode_to().map(Definition::Consumer),
        };
        let mut definition = definition.map_err(|cause| cause.to_string())?;
        definition.etag_mut().clear();
        Ok(definition)
    }
}

/// The definitions in all of a file's documents. `None` if it says nothing, not even
/// `triggers: {}`, as happens when whatever should have written it has failed.
pub fn read_documents(mut text: &[u8]) -> Result<Option<Vec<Definition>>> {
    check_negations(text)?;
    let mut all = None;
    for document in serde_saphyr::read_with_options::<_, Document>(&mut text, options()) {
        add(&mut all, document.map_err(explain)?.0);
    }
    Ok(all)
}

/// The value of `triggers` or `consumers`: a map by name, or a list. `None` if it is null.
pub fn read_section<'de, D: Deserializer<'de>>(
    deserializer: D,
    kind: Kind,
    expand: Expand,
) -> Result<Option<Vec<Definition>>, D::Error> {
    Section { kind, expand }.deserialize(deserializer)
}

fn add(all: &mut Option<Vec<Definition>>, more: Option<Vec<Definition>>) {
    more.into_iter().for_each(|more| all.get_or_insert_default().extend(more));
}

fn named(definition: Definition) -> Result<Definition> {
    match definition.name() {
        "" => Err(format!("give the {} a name", definition.kind().noun())),
        _ => Ok(definition),
    }
}

#[derive(Clone, Copy)]
struct Section {
    kind: Kind,
    expand: Expand,
}

impl<'de> DeserializeSeed<'de> for Section {
    type Value = Option<Vec<Definition>>;

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<Self::Value, D::Error> {
        deserializer.deserialize_option(self)
    }
}

impl<'de> Visitor<'de> for Section {
    type Value = Option<Vec<Definition>>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}, each under its name or in a list", self.kind.section())
    }

    fn visit_none<E>(self) -> Result<Self::Value, E> {
        Ok(None)
    }

    fn visit_some<D: Deserializer<'de>>(self, deserializer: D) -> Result<Self::Value, D::Error> {
        deserializer.deserialize_any(self)
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut list: A) -> Result<Self::Value, A::Error> {
        let (mut all, given) = (Vec::new(), RefCell::default());
        let of = self.kind.descriptor().map_err(A::Error::custom)?;
        let fields = Fields::new(of, self.expand, &given);
        while let Some(message) = list.next_element_seed(fields.clone())? {
            all.push(self.kind.definition(&message).and_then(named).map_err(A::Error::custom)?);
        }
        Ok(Some(all))
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Self::Value, A::Error> {
        let (mut all, given) = (Vec::new(), RefCell::default());
        let of = self.kind.descriptor().map_err(A::Error::custom)?;
        let fields = Fields::new(of, self.expand, &given);
        while let Some(name) = map.next_key_seed(Text(self.expand))? {
            let message = map.next_value_seed(fields.clone())?;
            let mut definition = self.kind.definition(&message).map_err(A::Error::custom)?;
            if !["", &name].contains(&definition.name()) {
                let fault = format!("{definition} stands under {}; give one name", quote(&name));
                return Err(A::Error::custom(fault));
            }
            *definition.name_mut() = name;
            all.push(named(definition).map_err(A::Error::custom)?);
        }
        Ok(Some(all))
    }
}

/// Sections, one bare definition as `get` prints it, or a list of those.
struct Document(Option<Vec<Definition>>);

impl<'de> Deserialize<'de> for Document {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(Document(None))
    }
}

enum Key {
    Section(Kind),
    Field(FieldDescriptor),
}

/// What a document can still turn out to be. The fields that both kinds have are alike.
struct Guess {
    kinds: Vec<Kind>,
    has_sections: bool,
    fields: BTreeSet<String>,
}

impl Guess {
    fn take(&mut self, key: &str) -> Result<Key> {
        let is_first = self.fields.is_empty();
        let section = Kind::ALL.into_iter().find(|kind| kind.section() == folded(key));
        if let Some(kind) = section.filter(|_| is_first) {
            self.has_sections = true;
            return Ok(Key::Section(kind));
        }
        let field = |kind: Kind| field_named(&kind.descriptor()?, key);
        let fitting: Vec<_> = self.kinds.iter().copied().filter(|&k| field(k).is_ok()).collect();
        if self.has_sections || is_first && fitting.is_empty() {
            let advice = "a document has triggers and consumers, or the keys of one of them";
            return Err(format!("unknown key {} ({advice})", quote(key)));
        }
        let field = field(*fitting.first().unwrap_or(&self.kinds[0]))?;
        if !self.fields.insert(field.name().to_owned()) {
            return Err(format!("{} is given twice", field.name()));
        }
        self.kinds = fitting;
        Ok(Key::Field(field))
    }
}

impl<'de> Visitor<'de> for Document {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("`triggers:` or `consumers:`, or the keys of one trigger or consumer")
    }

    fn visit_seq<A: SeqAccess<'de>>(mut self, mut list: A) -> Result<Self, A::Error> {
        while let Some(Document(more)) = list.next_element()? {
            add(&mut self.0, more);
        }
        Ok(self)
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut map: A) -> Result<Self, A::Error> {
        let kinds = Kind::ALL.to_vec();
        let mut guess = Guess { kinds, has_sections: false, fields: BTreeSet::new() };
        let (mut values, given) = (Vec::new(), RefCell::default());
        while let Some(key) = map.next_key_seed(Text(|key: &str| guess.take(key)))? {
            match key {
                Key::Section(kind) => {
                    add(&mut self.0, map.next_value_seed(Section { kind, expand: verbatim })?);
                }
                Key::Field(field) => {
                    let fields = Fields::new(field.parent_message().clone(), verbatim, &given);
                    values.extend(fields.value(&field, &mut map)?.map(|value| (field, value)));
                }
            }
        }
        if guess.fields.is_empty() {
            return Ok(self);
        }
        let kind = guess.kinds[0];
        let mut message = DynamicMessage::new(kind.descriptor().map_err(A::Error::custom)?);
        for (field, value) in values {
            message.try_set_field_by_name(field.name(), value).map_err(A::Error::custom)?;
        }
        Ok(Self(Some(vec![kind.definition(&message).and_then(named).map_err(A::Error::custom)?])))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(text: &str) -> Result<Option<Vec<Definition>>> {
        read_documents(text.as_bytes())
    }

    #[test]
    fn sections_lists_and_bare_documents_read_the_same() {
        let plain =
            "triggers:\n  007: {batch_size: 2}\nconsumers:\n  c: {destination: q, ack_mode: auto}";
        let plain = read(plain).unwrap().unwrap();
        let found: Vec<_> = plain.iter().map(Definition::to_string).collect();
        assert_eq!(found, ["trigger \"007\"", "consumer \"c\""]);
        for text in [
            "Triggers:\n- {name: 007, batchSize: 2}\n---\nconsumers: [{name: c, destination: q, ack_mode: AUTO}]",
            "\u{feff}---\r\nname: '007'\r\nbatch_size: 2\r\netag: x\r\n---\r\n# none\r\n---\r\nname: c\r\nack_mode: auto\r\ndestination: q\r\nstatus: {waiting: 1}\r\n---\r\n",
            r#"[{"name": "007", "batch_size": 2}, {"destination": "q", "name": "c", "ack_mode": "auto"}]"#,
        ] {
            assert_eq!(read(text).unwrap().unwrap(), plain, "{text}");
        }
    }

    #[test]
    fn only_an_explicit_empty_section_says_that_there_are_none() {
        for text in ["", "# soon\n", "---\n", "triggers:\n", "{}", "[]", "null"] {
            assert_eq!(read(text), Ok(None), "{text}");
        }
        for text in ["triggers: {}", "consumers: []"] {
            assert_eq!(read(text), Ok(Some(Vec::new())), "{text}");
        }
    }

    #[test]
    fn a_fault_is_named_with_its_line() {
        for (text, fault) in [
            ("name: a\n---\ntrigers: {}", "triggers and consumers"),
            ("triggers: {}\n\nname: a", "unknown key \"name\""),
            ("name: a\nsources: []\nselector: x", "a Trigger has"),
            ("name: a\nlease: 1s\nrules: []", "a Consumer has"),
            ("consumers:\n  c:\n    lease: 30\n", "30s"),
            ("triggers:\n  a: {}\n  a: {}\n", "duplicate"),
            ("triggers:\n  a:\n    rules: [{filter: !has(body.a) && true}]", "single quotes"),
        ] {
            let error = read(text).unwrap_err();
            assert!(error.contains(fault) && error.contains("line 3"), "{error}");
        }
        assert!(read("triggers: {a: {name: b}}").unwrap_err().contains("give one name"));
        assert!(read("destination: q").unwrap_err().contains("give the consumer a name"));
    }
}
