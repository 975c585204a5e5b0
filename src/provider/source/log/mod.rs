//! A log file's entries as messages. Each destination reads all of them, at its own pace.
//!
//! # Invariants
//!
//! - A file is known by its inode, its creation time and checksums of its content, never by its
//!   name. One that cannot be recognised is read from its start: doubt repeats, and never skips.
//! - Only acknowledged bytes are saved as done.
//! - A block counts only if the file still has what was read before it.

mod follower;
mod ledger;
#[cfg(test)]
mod tests;
mod track;

use std::{ffi::OsString, path::PathBuf, sync::Arc, time::Duration};

use async_trait::async_trait;
use globset::GlobMatcher;
use parking_lot::Mutex;

use self::{
    follower::Follower,
    ledger::{Ledger, Receipt},
};
use super::{Item, Source, Tap, blocking, framing::Lines};
use crate::{error::Result, message::Destination, provider::Credit};

#[derive(Clone)]
pub struct Settings {
    pub dir: PathBuf,
    pub name: OsString,
    /// The names that rotation gives it in that directory.
    pub rotated: GlobMatcher,
    pub lines: Lines,
    /// A new destination passes over what the file has already.
    pub from_end: bool,
    /// How long an entry that may be incomplete waits for more.
    pub flush_after: Duration,
    /// How long a rotated file stays open after its last change, in case it is deleted under its
    /// writer.
    pub linger: Duration,
    pub poll_interval: Duration,
}

pub struct Log {
    pub settings: Settings,
    /// Where positions are saved.
    pub state_dir: PathBuf,
}

pub struct Tail {
    follower: Arc<Mutex<Follower>>,
    ledger: Arc<Ledger>,
    poll_interval: Duration,
}

#[async_trait]
impl Source for Log {
    type Tap = Tail;
    const NAME: &'static str = "log";

    async fn open(&self, destination: &Destination) -> Result<Tail> {
        let (settings, dir) = (self.settings.clone(), self.state_dir.clone());
        let (destination, poll_interval) = (destination.clone(), settings.poll_interval);
        blocking(move || {
            let (ledger, is_new) = Ledger::open(&dir, &destination)?;
            let ledger = Arc::new(ledger);
            let follower = Follower::open(settings, ledger.clone(), is_new)?;
            Ok(Tail { follower: Arc::new(follower.into()), ledger, poll_interval })
        })
        .await
    }
}

#[async_trait]
impl Tap for Tail {
    type Receipt = Receipt;

    async fn wait(&self) -> Result<()> {
        tokio::time::sleep(self.poll_interval).await;
        Ok(())
    }

    async fn read(&self, credit: Credit) -> Result<Vec<Item<Receipt>>> {
        let follower = self.follower.clone();
        blocking(move || follower.lock().read(credit)).await
    }

    async fn acknowledge(&self, receipts: Vec<Receipt>) -> Result<()> {
        let ledger = self.ledger.clone();
        blocking(move || ledger.acknowledge(&receipts)).await
    }
}
