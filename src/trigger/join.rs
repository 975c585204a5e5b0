//! AND and XOR joins: what a message does to its key's join. No I/O.

use std::time::Duration;

use super::history::{digest, property_key};
use crate::{
    error::{Error, Result},
    message::{Message, time},
    proto::{self, JoinType},
    state::OpenJoin,
};

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(24 * 3600);
const DEFAULT_KEY: &str = "activation";
pub const MAX_KEY_BYTES: usize = 1024;

#[derive(Clone, Debug)]
pub struct Join {
    /// AND rather than XOR.
    pub needs_all: bool,
    pub timeout: Option<Duration>,
    pub key: String,
    /// The labels of the trigger's sources.
    pub sources: Vec<String>,
    /// Changes when joins that are open can no longer complete.
    pub shape: String,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Arrival {
    /// The first of an XOR join, or the last part of an AND join.
    Runs,
    /// An AND join still lacks other parts.
    Early,
    /// An AND join has a part from this source already.
    Surplus,
    /// Another message won the XOR join.
    Excluded,
}

impl Join {
    /// `None` for an OR join, which needs no state.
    pub fn new(setting: &proto::Join, sources: Vec<String>) -> Result<Option<Self>> {
        let timeout = time::duration("timeout", setting.timeout)?;
        let kind = JoinType::try_from(setting.r#type)
            .map_err(|_| Error::invalid("type", "give AND, XOR or OR"))?;
        let configured = !setting.key.is_empty() || timeout.is_some() || setting.never_expires;
        if kind == JoinType::Unspecified && configured {
            return Err(Error::invalid("type", "a key or timeout needs a type; give AND or XOR"));
        }
        if matches!(kind, JoinType::Unspecified | JoinType::Or) {
            return Ok(None);
        }
        if sources.len() < 2 {
            return Err(Error::invalid("type", "an AND or XOR join needs two sources or more"));
        }
        if setting.never_expires && timeout.is_some() {
            return Err(Error::invalid("never_expires", "give either this or a timeout"));
        }
        let key = if setting.key.is_empty() { DEFAULT_KEY } else { &setting.key };
        let mut facts: Vec<&str> = sources.iter().map(String::as_str).collect();
        facts.sort_unstable();
        facts.extend([kind.as_str_name(), key]);
        Ok(Some(Self {
            needs_all: kind == JoinType::And,
            timeout: (!setting.never_expires).then(|| timeout.unwrap_or(DEFAULT_TIMEOUT)),
            key: key.to_owned(),
            shape: digest(facts)[..16].to_owned(),
            sources,
        }))
    }

    pub fn key_of(&self, message: &Message) -> Option<String> {
        let key = match self.key.as_str() {
            "JMSCorrelationID" => message.correlation_id.clone(),
            "JMSXGroupID" if !message.group_id.is_empty() => message.group_id.clone(),
            name => property_key(message, name)?.into_owned(),
        };
        Some(key).filter(|key| (1..=MAX_KEY_BYTES).contains(&key.len()))
    }

    pub fn open(&self, now: i64) -> OpenJoin {
        OpenJoin {
            opened: now,
            expires: self.timeout.map(|timeout| now + timeout.as_millis() as i64),
            shape: self.shape.clone(),
            ..Default::default()
        }
    }

    /// What a message from `source`, which `contender` names, does to a live join.
    pub fn arrival(&self, join: &OpenJoin, source: &str, contender: &str) -> Arrival {
        let has = |source: &str| join.sources.iter().any(|present| present == source);
        if !self.needs_all {
            // The winner comes again if it was interrupted.
            let wins = join.winner.as_ref().is_none_or(|winner| winner == contender);
            if wins { Arrival::Runs } else { Arrival::Excluded }
        } else if has(source) || !self.sources.iter().any(|known| known == source) {
            Arrival::Surplus
        } else if self.sources.iter().all(|needed| needed == source || has(needed)) {
            Arrival::Runs
        } else {
            Arrival::Early
        }
    }
}

/// Whether an open join has timed out, or belongs to settings that have since changed.
pub fn is_over(join: &OpenJoin, setting: Option<&Join>, now: i64) -> bool {
    join.expires.is_some_and(|expires| expires <= now)
        || setting.is_none_or(|setting| setting.shape != join.shape)
}

#[cfg(test)]
mod tests {
    use super::{Arrival::*, *};

    fn join(kind: JoinType, sources: &[&str]) -> Join {
        let setting = proto::Join { r#type: kind.into(), ..Default::default() };
        Join::new(&setting, sources.iter().map(|s| s.to_string()).collect()).unwrap().unwrap()
    }

    #[test]
    fn and_runs_with_the_last_missing_source() {
        let setting = join(JoinType::And, &["a", "b", "c"]);
        let mut open = setting.open(0);
        open.sources.push("a".into());
        assert_eq!(
            ["a", "b", "z"].map(|s| setting.arrival(&open, s, "")),
            [Surplus, Early, Surplus]
        );
        open.sources.push("c".into());
        assert_eq!(setting.arrival(&open, "b", ""), Runs);
    }

    #[test]
    fn xor_runs_only_its_unfinished_winner() {
        let setting = join(JoinType::Xor, &["a", "b"]);
        let mut open = setting.open(0);
        assert_eq!(setting.arrival(&open, "a", "m1"), Runs);
        open.winner = Some("m1".into());
        assert_eq!(["m1", "m2"].map(|m| setting.arrival(&open, "a", m)), [Runs, Excluded]);
        open.winner = Some(String::new());
        assert_eq!(setting.arrival(&open, "a", "m1"), Excluded);
    }

    #[test]
    fn a_join_ends_with_its_timeout_or_its_shape() {
        let setting = join(JoinType::And, &["a", "b"]);
        let open = setting.open(0);
        let day = DEFAULT_TIMEOUT.as_millis() as i64;
        assert!(!is_over(&open, Some(&join(JoinType::And, &["b", "a"])), day - 1));
        assert!(is_over(&open, Some(&setting), day));
        assert!(is_over(&open, Some(&join(JoinType::And, &["a", "c"])), 0));
        assert!(is_over(&open, None, 0));
    }
}
