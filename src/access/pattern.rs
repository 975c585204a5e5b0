use std::str::FromStr;

use crate::{
    error::{Error, Result},
    message::Destination,
};

/// How the names of the server's own queues and topics begin.
const OWN_PREFIXES: [&str; 3] = ["dead.", "replay.", "triggerd."];

/// Whether the server keeps messages in this queue that may have come by any connection. A source
/// leads to those of the embedded broker, which also has the agents' error queues.
pub fn is_servers_queue(destination: &Destination) -> bool {
    OWN_PREFIXES.iter().any(|own| destination.as_str().starts_with(own))
}

/// A name in which `*` stands for any text.
#[derive(Clone, Debug, PartialEq)]
pub struct Pattern {
    /// It is written with `topic://`.
    of_topics: bool,
    /// What stands between the stars.
    pieces: Vec<String>,
}

impl Pattern {
    pub fn matches(&self, name: &str) -> bool {
        !self.of_topics && self.fits(name)
    }

    /// The server's own destinations carry the names of others in theirs, so a pattern matches
    /// them only if it spells out their first word.
    pub fn matches_destination(&self, destination: &Destination) -> bool {
        let name = destination.name();
        let hides = |own: &&str| name.starts_with(own) && !self.pieces[0].starts_with(own);
        self.of_topics == destination.is_topic()
            && self.fits(name)
            && !OWN_PREFIXES.iter().any(hides)
    }

    fn fits(&self, name: &str) -> bool {
        let [first, middle @ .., last] = &self.pieces[..] else { return self.pieces[0] == name };
        let inner = name.strip_prefix(first.as_str()).and_then(|n| n.strip_suffix(last.as_str()));
        let after = |rest: usize, piece: &String| {
            Some(rest + inner?[rest..].find(piece.as_str())? + piece.len())
        };
        inner.is_some() && middle.iter().try_fold(0, after).is_some()
    }
}

impl FromStr for Pattern {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let whole: Destination = text.parse()?;
        let pieces = whole.name().split('*').map(String::from).collect();
        Ok(Self { of_topics: whole.is_topic(), pieces })
    }
}
