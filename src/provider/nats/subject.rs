//! A destination's subject, and the names of the streams and consumers that we create.

use percent_encoding::percent_decode_str;

use crate::{message::Destination, provider::remote::names};

/// Where native clients wait for replies.
const INBOX: &str = "_INBOX.";
/// Names become directories, and parts of subjects.
const MAX_NAME_BYTES: usize = 200;

/// Whether a destination is a plain subject, on which nothing is stored.
pub fn is_passing(destination: &Destination) -> bool {
    destination.is_reply() || (destination.is_topic() && destination.name().starts_with(INBOX))
}

/// The destination's name, with percent signs for what would be a wildcard, an empty token, or one
/// of the server's own subjects.
pub fn of(destination: &Destination) -> String {
    let name = destination.name().replace('%', "%25");
    let tokens = name.split('.').map(|token| match token {
        "" => "%",
        "*" => "%2A",
        ">" => "%3E",
        plain => plain,
    });
    let subject = Vec::from_iter(tokens).join(".");
    match subject.split_at_checked(1) {
        Some(("$", rest)) => format!("%24{rest}"),
        Some(("_", rest)) if subject.starts_with(INBOX) && !destination.is_topic() => {
            format!("%5F{rest}")
        }
        _ => subject,
    }
}

/// The queue or topic whose subject this is, if there is one.
pub fn destination(subject: &str, topic: bool) -> Option<Destination> {
    let tokens = subject.split('.').map(|token| if token == "%" { "" } else { token });
    let escaped = Vec::from_iter(tokens).join(".");
    let name = percent_decode_str(&escaped).decode_utf8().ok()?;
    let found = format!("{}://{name}", if topic { "topic" } else { "queue" }).parse().ok()?;
    (of(&found) == subject).then_some(found)
}

/// Whether a filter, which may have wildcards, takes a subject.
pub fn matches(filter: &str, subject: &str) -> bool {
    let mut tokens = subject.split('.');
    for wanted in filter.split('.') {
        match (wanted, tokens.next()) {
            (">", Some(_)) => return true,
            (_, Some(token)) if wanted == "*" || wanted == token => {}
            _ => return false,
        }
    }
    tokens.next().is_none()
}

/// A name that a stream or consumer may have.
pub fn fit(name: &str) -> String {
    names::fit(name, MAX_NAME_BYTES, |c| c.is_ascii_alphanumeric() || "-_:".contains(c))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_name_has_a_literal_subject_of_its_own() {
        let parts = ["", "a", ".", "*", ">", "%", "$", "ü", "%2A", INBOX];
        for name in parts.iter().flat_map(|a| parts.map(|b| parts.map(|c| format!("{a}{b}{c}")))) {
            for queue in name.iter().filter_map(|name| name.parse::<Destination>().ok()) {
                let subject = of(&queue);
                assert!(subject.split('.').all(|token| !["", "*", ">"].contains(&token)));
                assert!(!subject.starts_with('$') && !subject.starts_with(INBOX));
                assert_eq!(destination(&subject, false), Some(queue));
            }
        }
    }

    #[test]
    fn filters_match_by_token() {
        assert!(["a.b", "a.*", "*.b", "a.>", ">"].iter().all(|filter| matches(filter, "a.b")));
        assert!(!["a", "*", "a.c", "a.b.>", "a.b.c"].iter().any(|filter| matches(filter, "a.b")));
    }
}
