//! Who needs a body in a shared store: an empty object `references/BODY/NAME` for each.
//!
//! A new reference is written while an older one still stands, and each leaves a timed one behind
//! it. A listing can miss such a handover, but the listing after it then sees the timed one.

use std::{collections::BTreeMap, fmt, sync::Arc, time::Duration};

use bytes::Bytes;

use super::{Key, objects::Objects};
use crate::{error::Result, message::time};

const FOLDER: &str = "references";

#[derive(Clone, Debug, PartialEq)]
pub(super) enum Reference {
    /// One message in a queue.
    Copy(Key),
    /// A server that is about to send the body, or has it in a join. Each has a serial of its
    /// own, so that removing an old one cannot remove a new one.
    Server { server: Key, serial: Key },
    /// A topic's retention, or the grace after another reference.
    Until(i64),
    /// Written by a later version.
    Unknown(String),
}

pub(super) struct References {
    pub objects: Arc<dyn Objects>,
    pub server: Key,
    pub grace: Duration,
}

impl Reference {
    fn parse(name: &str) -> Self {
        let known = || match *name.split('-').collect::<Vec<_>>() {
            ["copy", key] => Key::parse(key).map(Self::Copy),
            ["server", server, serial] => {
                Some(Self::Server { server: Key::parse(server)?, serial: Key::parse(serial)? })
            }
            ["until", millis] => millis.parse().ok().map(Self::Until),
            _ => None,
        };
        known().unwrap_or_else(|| Self::Unknown(name.to_owned()))
    }

    /// One that lasts for `length` from now.
    pub fn lasting(length: Duration) -> Self {
        Self::Until(time::now_millis().saturating_add(millis(length)))
    }

    /// When the last of these ends by itself, which may be never.
    pub fn last_end(all: &[Self]) -> i64 {
        let end = |one: &Self| if let Self::Until(end) = one { *end } else { i64::MAX };
        all.iter().map(end).max().unwrap_or(0)
    }
}

impl fmt::Display for Reference {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Copy(key) => write!(f, "copy-{key}"),
            Self::Server { server, serial } => write!(f, "server-{server}-{serial}"),
            Self::Until(millis) => write!(f, "until-{millis}"),
            Self::Unknown(name) => f.write_str(name),
        }
    }
}

impl References {
    pub fn is_own(&self, reference: &Reference) -> bool {
        matches!(reference, Reference::Server { server, .. } if *server == self.server)
    }

    pub async fn add(&self, body: Key, reference: &Reference) -> Result<()> {
        self.objects.put(&name(body, reference), Bytes::new()).await
    }

    pub async fn has(&self, body: Key, reference: &Reference) -> Result<bool> {
        Ok(self.objects.get(&name(body, reference)).await?.is_some())
    }

    /// Replaces a reference with the grace period, and tells when that ends.
    pub async fn end(&self, body: Key, reference: &Reference) -> Result<i64> {
        // Rounded up, so that a send that is refused again and again leaves few of them.
        let (grace, now) = (millis(self.grace), time::now_millis());
        let step = (grace / 8).max(1);
        let end = ((now + grace) / step + 1) * step;
        self.add(body, &Reference::Until(end)).await?;
        self.remove(body, reference).await.map(|()| end)
    }

    pub async fn remove(&self, body: Key, reference: &Reference) -> Result<()> {
        self.objects.delete(&name(body, reference)).await
    }

    pub async fn of(&self, body: Key) -> Result<Vec<Reference>> {
        let names = self.objects.list(&format!("{FOLDER}/{body}")).await?;
        Ok(names.iter().map(|name| Reference::parse(name)).collect())
    }

    pub async fn all(&self) -> Result<BTreeMap<Key, Vec<Reference>>> {
        let mut all = BTreeMap::<_, Vec<_>>::new();
        for name in self.objects.list(FOLDER).await? {
            if let Some((body, name)) = name.split_once('/')
                && let Some(body) = Key::parse(body)
            {
                all.entry(body).or_default().push(Reference::parse(name));
            }
        }
        Ok(all)
    }
}

fn name(body: Key, reference: &Reference) -> String {
    format!("{FOLDER}/{body}/{reference}")
}

/// Capped at a length that can still be added to the present.
fn millis(length: Duration) -> i64 {
    length.as_millis().min(i64::MAX as u128 / 4) as i64
}
