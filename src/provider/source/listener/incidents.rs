//! Counting what goes wrong with peers, and logging it at a pace that no peer can raise.

use std::{collections::BTreeMap, net::SocketAddr, time::Duration};

use parking_lot::Mutex;
use tokio::time::Instant;

use crate::telemetry::meters;

const LOOK_EVERY: Duration = Duration::from_secs(1);
const LOG_EVERY: Duration = Duration::from_secs(10);

/// Its label in the metrics, and what the log says.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Incident(&'static str, &'static str);

pub const SPLIT: Incident = Incident("split", "lines over max_frame_size came in pieces");
pub const OVERSIZED: Incident =
    Incident("oversized", "frames over max_frame_size were refused, with all that followed them");
pub const TRUNCATED: Incident =
    Incident("truncated", "frames were cut short, and are marked truncated");
pub const CROWDED: Incident =
    Incident("crowded", "max_connections was reached; new connections wait");
pub const UNACCEPTED: Incident =
    Incident("unaccepted", "connections could not be accepted; check the limit on open files");
pub const OVERFLOWED: Incident =
    Incident("overflowed", "frames were dropped, since buffer_size was used up");
pub const OVERRUN: Incident = Incident("overrun", "datagrams were dropped by the kernel");

pub struct Incidents {
    connection: String,
    counts: Mutex<BTreeMap<Incident, Count>>,
}

#[derive(Default)]
struct Count {
    total: u64,
    unlogged: u64,
    unmetered: u64,
    last_peer: Option<SocketAddr>,
    quiet_until: Option<Instant>,
}

impl Incidents {
    pub fn new(connection: &str) -> Self {
        Self { connection: connection.to_owned(), counts: Mutex::default() }
    }

    pub fn note(&self, what: Incident, times: u64, peer: Option<SocketAddr>) {
        let mut counts = self.counts.lock();
        let count = counts.entry(what).or_default();
        count.total += times;
        count.unlogged += times;
        count.unmetered += times;
        count.last_peer = peer;
    }

    /// Logs while `work` runs, and the rest at its end.
    pub async fn report_during(&self, work: impl Future<Output = ()>) {
        let mut work = std::pin::pin!(work);
        while tokio::time::timeout(LOOK_EVERY, &mut work).await.is_err() {
            self.log(Instant::now());
        }
        self.log(Instant::now() + LOG_EVERY);
    }

    fn log(&self, due_by: Instant) {
        for (Incident(kind, what), count) in self.counts.lock().iter_mut() {
            meters::count_incidents(&self.connection, kind, std::mem::take(&mut count.unmetered));
            if count.unlogged > 0 && count.quiet_until.is_none_or(|until| until <= due_by) {
                let Count { total, unlogged, last_peer, .. } = *count;
                let (connection, last_peer) =
                    (&self.connection, last_peer.map(tracing::field::display));
                tracing::warn!(connection, count = unlogged, total, last_peer, "{what}");
                (count.unlogged, count.quiet_until) = (0, Some(Instant::now() + LOG_EVERY));
            }
        }
    }
}
