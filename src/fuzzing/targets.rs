//! The targets that need only public functions. The others are beside their parsers.

use bytes::{Bytes, BytesMut};
use regex::bytes::Regex;

use super::{run, step};
use crate::{
    body::Key,
    error::Reason,
    filter::{Filter, Subject},
    message::{Destination, Manifest, Message, Value},
    provider::source::framing::{Frame, Lines},
    selector::Selector,
};

fn subject() -> Message {
    let (content_type, body) = ("application/json".into(), r#"{"a":[1,2.5,"é"],"b":{}}"#.into());
    let mut message = Message { id: "m".into(), content_type, body, ..Message::default() };
    message.set_property("s", Value::StringValue("aé%b".into()));
    message.set_property("n", Value::LongValue(i64::MIN));
    message.set_property("d", Value::DoubleValue(f64::NAN));
    message.set_property("b", Value::BoolValue(true));
    message
}

#[test]
fn fuzz_selectors() {
    let message = subject();
    let holds = |text: String| Some(Selector::parse(&text).ok()??.matches(&message));
    run("selectors", 5000, 2 << 20, |bytes| {
        let text = String::from_utf8_lossy(bytes);
        let mut quoting = Message::default();
        quoting.set_property("s", Value::StringValue(text.to_string()));
        let quoted = Selector::parse(&format!("s = {}", Selector::literal(&text)));
        assert!(quoted.unwrap().unwrap().matches(&quoting));
        match Selector::parse(&text) {
            Ok(Some(selector)) => {
                // Only a selector at the limit on nesting has no room for these parentheses.
                let matches = selector.matches(&message);
                assert_ne!(holds(format!("({text}) AND TRUE")), Some(!matches));
                assert_ne!(holds(format!("({text}) AND NOT ({text})")), Some(true));
                true
            }
            Ok(None) => {
                assert!(text.trim().is_empty());
                false
            }
            Err(error) => {
                let position: usize = error.metadata()[0].1.parse().unwrap();
                assert!((1..=text.chars().count() + 1).contains(&position));
                false
            }
        }
    });
}

#[test]
fn fuzz_filters() {
    let (message, from) = (subject(), Destination::queue("q"));
    run("filters", 1000, 32 << 20, |bytes| {
        match Filter::compile(&String::from_utf8_lossy(bytes)) {
            // A panic in either step is contained, and shows as these errors.
            Ok(filter) => filter.is_some_and(|filter| {
                let answer =
                    filter.holds(&Subject::new(&message, &from, &Filter::fields_of([&filter])));
                assert_ne!(answer, Err("evaluating the filter failed".into()));
                true
            }),
            Err(error) => {
                assert_ne!(error.reason(), Reason::Internal);
                false
            }
        }
    });
}

#[test]
fn fuzz_manifests() {
    run("manifests", 5000, 256 << 10, |bytes| {
        let mut message = Message::default();
        message.set_property("triggerd_body", Value::BytesValue(Bytes::copy_from_slice(bytes)));
        let manifest = Manifest::of(&message).unwrap();
        let delivery = message.into_delivery(&Destination::queue("q"), false);
        assert!(delivery.body_omitted && delivery.message.unwrap().properties.is_empty());
        let mut again = Message::default();
        manifest.attach(&mut again);
        assert!(Manifest::of(&again).unwrap() == manifest);
        Key::parse(&manifest.body).is_some_and(|key| {
            assert_eq!(key.to_string(), manifest.body);
            assert!(manifest.body.bytes().all(|byte| byte.is_ascii_hexdigit()));
            true
        })
    });
}

/// The first byte picks the settings.
#[test]
fn fuzz_source_framing() {
    let entry_start = Regex::new(r"^\d").unwrap();
    run("lines", 2000, 4 << 20, |bytes| {
        let Some((&setting, input)) = bytes.split_first() else { return false };
        let max_bytes = 1 + usize::from(setting / 2).pow(2) % 600;
        let frames = |step: usize| {
            let mut lines = Lines::new(max_bytes, (setting % 2 == 1).then(|| entry_start.clone()));
            let (mut buffer, mut frames) = (BytesMut::new(), Vec::new());
            for piece in input.chunks(step) {
                buffer.extend_from_slice(piece);
                frames.extend(std::iter::from_fn(|| lines.next(&mut buffer)));
                assert!(buffer.len() < max_bytes + 258);
            }
            frames.extend(std::iter::from_fn(|| lines.last(&mut buffer)));
            frames
        };
        let (whole, mut rest) = (frames(usize::MAX), input);
        assert_eq!(whole, frames(step(bytes)));
        for Frame { body, length, .. } in &whole {
            let ending = rest.split_off(..*length).unwrap().strip_prefix(&body[..]).unwrap();
            assert!(body.len() <= max_bytes && matches!(ending, b"" | b"\n" | b"\r\n"));
        }
        assert!(rest.is_empty());
        whole.len() > 1
    });
}
