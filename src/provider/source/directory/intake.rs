//! Taking one pattern's files, and disposing of them.

use std::{
    collections::{HashSet, VecDeque},
    ffi::OsString,
    io,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::SeqCst},
    },
    time::{Duration, Instant},
};

use async_trait::async_trait;
use parking_lot::Mutex;

use super::{
    Settings,
    file::{self, LargeFile},
    folder::{Claim, Folder},
    scan::{Pattern, Place},
};
use crate::{
    body::{Bodies, Lent},
    error::{Reason, Result},
    message::{Manifest, time},
    provider::{
        Credit,
        source::{
            Item, Tap, blocking,
            files::{Stamp, failure},
        },
    },
};

/// How many files one scan lines up.
const MAX_LINE: usize = 50_000;
/// Keeps a large directory's scans to a small part of the time.
const REST_FOR_EACH_NAME: Duration = Duration::from_micros(20);
const MAX_REPORTED: usize = 1000;
const MAX_LAPSED: usize = 10_000;

/// The latest loans that were unsettled when their intake closed. A trigger may still make a dead
/// letter or a join part of one, and would then take the file for a duplicate when it comes again.
pub type Lapsed = Arc<Mutex<VecDeque<Lent>>>;

pub struct Intake(Arc<Shared>);

struct Shared {
    folder: Arc<Folder>,
    pattern: Pattern,
    settings: Settings,
    bodies: Arc<Bodies>,
    lapsed: Lapsed,
    /// In nanoseconds. A file that changed later cannot have been delivered before.
    opened: i128,
    line: Mutex<Line>,
    /// How often an acknowledged file stayed, because it had changed.
    stayed: AtomicU64,
    /// What that count was before the last scan, if the scan found nothing.
    clear_at: AtomicU64,
}

struct Line {
    waiting: std::vec::IntoIter<Place>,
    next_scan: Instant,
    /// The files that may not be read or removed. Each is reported once.
    unreadable: HashSet<OsString>,
}

pub struct Receipt {
    /// Before the claim, so that it ends before the file can be lent again.
    lent: Option<Lent>,
    claim: Claim,
    stamp: Stamp,
}

impl Intake {
    pub fn new(
        folder: Arc<Folder>,
        pattern: Pattern,
        settings: Settings,
        bodies: Arc<Bodies>,
        lapsed: Lapsed,
    ) -> Self {
        let (waiting, unreadable) = Default::default();
        Self(Arc::new(Shared {
            folder,
            pattern,
            settings,
            bodies,
            lapsed,
            opened: i128::from(time::now_millis()) * 1_000_000,
            line: Mutex::new(Line { waiting, next_scan: Instant::now(), unreadable }),
            stayed: AtomicU64::new(0),
            clear_at: AtomicU64::new(u64::MAX),
        }))
    }
}

impl Shared {
    fn read(&self, credit: Credit) -> Result<Vec<Item<Receipt>>> {
        let (mut line, dir) = (self.line.lock(), &self.folder.dir.path);
        let (mut items, mut left, mut scanned) = (Vec::new(), Some(credit), false);
        while let Some(credit) = left {
            let Some((_, name)) = line.waiting.next() else {
                if scanned || Instant::now() < line.next_scan {
                    break;
                }
                self.scan(&mut line)?;
                scanned = true;
                continue;
            };
            match self.take(name.clone()) {
                Ok(None) => {}
                Ok(Some(item)) => {
                    line.unreadable.remove(&name);
                    left = credit.after(item.message.weight());
                    items.push(item);
                }
                Err(cause) if cause.kind() == io::ErrorKind::PermissionDenied => {
                    if line.unreadable.len() < MAX_REPORTED && line.unreadable.insert(name.clone())
                    {
                        let file = dir.join(name);
                        tracing::warn!(?file, "may not read or remove this file; it stays");
                    }
                }
                Err(cause) => return Err(failure("read", &dir.join(name), &cause)),
            }
        }
        Ok(items)
    }

    fn scan(&self, line: &mut Line) -> Result<()> {
        let (folder, path) = (&self.folder, &self.folder.dir.path);
        if !folder.is_current() {
            let message = format!("{path:?}, or where its files go, was moved or removed");
            return Err(Reason::BrokerUnavailable.because(message));
        }
        let (stayed, mut clear) = (self.stayed.load(SeqCst), true);
        let scan = self.pattern.scan(&folder.dir, MAX_LINE, |name, stamp| {
            let is_free = !folder.is_claimed(name);
            clear &= !is_free;
            is_free && stamp.is_unchanged_for(self.settings.quiet_time)
        });
        let scan = scan.map_err(|cause| failure("list", path, &cause))?;
        let rest = if scan.oldest.len() < MAX_LINE { scan.names } else { 0 };
        line.next_scan = Instant::now() + REST_FOR_EACH_NAME * rest;
        line.waiting = scan.oldest.into_iter();
        self.clear_at.store(if clear { stayed } else { u64::MAX }, SeqCst);
        Ok(())
    }

    fn take(&self, name: OsString) -> io::Result<Option<Item<Receipt>>> {
        let Some(claim) = self.folder.claim(name) else { return Ok(None) };
        let (dir, quiet_time) = (&self.folder.dir, self.settings.quiet_time);
        let stamp = dir.stamp(&claim.name)?.filter(|stamp| stamp.is_unchanged_for(quiet_time));
        let Some(stamp) = stamp else { return Ok(None) };
        self.folder.check_removable(&claim.name)?;
        let Some(message) = file::message(dir, &claim.name, stamp)? else { return Ok(None) };
        let lent = Manifest::of(&message).map(|manifest| {
            let (folder, name) = (Arc::downgrade(&self.folder), claim.name.clone());
            self.bodies.lend(&manifest, LargeFile { folder, path: dir.path.clone(), name, stamp })
        });
        let delivery_count = (stamp.changed > self.opened).into();
        Ok(Some(Item { message, delivery_count, receipt: Receipt { lent, claim, stamp } }))
    }

    fn acknowledge(&self, receipts: Vec<Receipt>) -> Result<()> {
        let (folder, dir) = (&self.folder, &self.folder.dir.path);
        let disposal = folder.begin_disposal(receipts.iter().map(|receipt| receipt.stamp));
        // One that fails must not leave the others to be processed again.
        let mut result = Ok(());
        for receipt in receipts {
            let name = &receipt.claim.name;
            match folder.dispose(name, receipt.stamp) {
                Ok(true) => {}
                Ok(false) => {
                    drop(receipt);
                    self.stayed.fetch_add(1, SeqCst);
                }
                Err(cause) => result = Err(failure("take away", &dir.join(name), &cause)),
            }
        }
        drop(disposal);
        folder.sync().map_err(|cause| failure("sync", dir, &cause)).and(result)
    }
}

#[async_trait]
impl Tap for Intake {
    type Receipt = Receipt;

    async fn wait(&self) -> Result<()> {
        tokio::time::sleep(self.0.settings.poll_interval).await;
        Ok(())
    }

    async fn read(&self, credit: Credit) -> Result<Vec<Item<Receipt>>> {
        let shared = self.0.clone();
        blocking(move || shared.read(credit)).await
    }

    async fn acknowledge(&self, receipts: Vec<Receipt>) -> Result<()> {
        let shared = self.0.clone();
        blocking(move || shared.acknowledge(receipts)).await
    }

    fn is_exhausted(&self) -> bool {
        self.0.settings.once && self.0.clear_at.load(SeqCst) == self.0.stayed.load(SeqCst)
    }

    async fn close(&self, unsettled: Vec<Item<Receipt>>) {
        let mut lapsed = self.0.lapsed.lock();
        // The oldest last, since they are the ones that a trigger has in hand.
        lapsed.extend(unsettled.into_iter().rev().filter_map(|item| item.receipt.lent));
        let excess = lapsed.len().saturating_sub(MAX_LAPSED);
        lapsed.drain(..excess);
    }
}
