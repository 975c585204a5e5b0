//! Duplicate detection: whether a message has been processed before.

use std::{borrow::Cow, sync::Arc, time::Duration};

use bytes::Bytes;

use crate::{
    body::Key,
    error::{Error, Result},
    message::{Message, Scalar, check_name, time},
    proto::{AckMode, DuplicateDetection},
    state::Mark,
};

const DEFAULT_TTL: Duration = Duration::from_secs(2 * 3600);
const KEY_PROPERTY: &str = "uuid";

#[derive(Clone, Debug)]
pub struct Detection {
    /// The history is off without one.
    pub ttl: Option<Duration>,
    pub resolver: Option<Arc<str>>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Verdict {
    New,
    Duplicate,
    /// For the resolver to decide, if there is one.
    InDoubt,
}

impl Detection {
    pub fn new(setting: &DuplicateDetection, ack_mode: AckMode) -> Result<Option<Self>> {
        let ttl = time::duration("history_ttl", setting.history_ttl)?;
        let resolver = optional_service("resolver_service", &setting.resolver_service)?;
        match (setting.enabled, ttl.is_some() || resolver.is_some()) {
            (false, false) => Ok(None),
            (false, true) => Err(Error::invalid(
                "enabled",
                "a history or resolver does nothing while this is off; turn it on or clear them",
            )),
            _ if ack_mode != AckMode::Client => Err(Error::invalid(
                "enabled",
                "duplicate detection needs client acknowledgement; set ack_mode to CLIENT",
            )),
            (true, configured) => {
                Ok(Some(Self { ttl: if configured { ttl } else { Some(DEFAULT_TTL) }, resolver }))
            }
        }
    }

    pub fn verdict(&self, mark: Option<Mark>, delivery_count: u32) -> Verdict {
        match (self.ttl.is_some(), mark, delivery_count) {
            (true, None, _) | (false, _, 1) => Verdict::New,
            (true, Some(Mark::Completed), _) => Verdict::Duplicate,
            (false, _, 0) if self.resolver.is_none() => Verdict::New,
            _ => Verdict::InDoubt,
        }
    }
}

pub fn optional_service(field: &str, name: &str) -> Result<Option<Arc<str>>> {
    if name.is_empty() {
        return Ok(None);
    }
    check_name(name).map_err(|error| error.at(field))?;
    Ok(Some(name.into()))
}

/// What tells a message from others that are not its copies.
pub fn message_key(message: &Message) -> Cow<'_, str> {
    property_key(message, KEY_PROPERTY).unwrap_or(Cow::Borrowed(&message.id))
}

/// A property as a key, so that the integer 7 and the text "7" agree. An empty one is none.
pub fn property_key<'a>(message: &'a Message, name: &str) -> Option<Cow<'a, str>> {
    let key: Cow<str> = match message.property(name)? {
        Scalar::Text(text) => text.into(),
        Scalar::Byte(n) | Scalar::Short(n) | Scalar::Int(n) => n.to_string().into(),
        Scalar::Long(n) => n.to_string().into(),
        Scalar::Float(n) => n.to_string().into(),
        Scalar::Double(n) => n.to_string().into(),
        Scalar::Bool(truth) => truth.to_string().into(),
        Scalar::Bytes(bytes) => format!("{:x}", Bytes::copy_from_slice(bytes)).into(),
    };
    Some(key).filter(|key| !key.is_empty())
}

/// One short key for a sequence of texts. It is stored, so it must never change.
pub fn digest<S: AsRef<str>>(texts: impl IntoIterator<Item = S>) -> String {
    let texts = Vec::from_iter(texts);
    Key::digest(&Vec::from_iter(texts.iter().map(|text| text.as_ref().as_bytes()))).to_string()
}

#[cfg(test)]
mod tests {
    use super::{Verdict::*, *};

    fn detection(ttl_seconds: i64, resolver: &str) -> Detection {
        let setting = DuplicateDetection {
            enabled: true,
            history_ttl: Some(prost_types::Duration { seconds: ttl_seconds, nanos: 0 }),
            resolver_service: resolver.into(),
        };
        Detection::new(&setting, AckMode::Client).unwrap().unwrap()
    }

    #[test]
    fn with_history_the_entry_decides_whatever_the_count() {
        for (detection, count) in
            [(detection(0, ""), 1), (detection(9, "r"), 5), (detection(9, ""), 0)]
        {
            assert_eq!(detection.verdict(None, count), New);
            assert_eq!(detection.verdict(Some(Mark::Completed), count), Duplicate);
            assert_eq!(detection.verdict(Some(Mark::Started), count), InDoubt);
        }
    }

    #[test]
    fn without_history_the_count_decides() {
        let resolved = detection(0, "resolver");
        assert_eq!([1, 2, 0].map(|count| resolved.verdict(None, count)), [New, InDoubt, InDoubt]);
        let alone = Detection { ttl: None, resolver: None };
        assert_eq!([1, 2, 0].map(|count| alone.verdict(None, count)), [New, InDoubt, New]);
    }

    #[test]
    fn the_history_is_on_for_two_hours_unless_something_is_set() {
        assert_eq!(detection(0, "").ttl, Some(Duration::from_secs(7200)));
        assert_eq!(detection(0, "resolver").ttl, None);
    }

    #[test]
    fn a_digest_keeps_the_borders_between_texts() {
        assert_eq!(digest(["ab", "c"]), "43ee655579de01ca739b3f95c1c2d3f4");
        assert_ne!(digest(["ab", "c"]), digest(["a", "bc"]));
    }
}
