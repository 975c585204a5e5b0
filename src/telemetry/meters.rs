//! The metrics that no status has. Each is touched once for a batch.

use std::{
    sync::{
        Arc, LazyLock,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use parking_lot::{Mutex, RwLock};
use prometheus_client::metrics::histogram::Histogram;
use rustc_hash::FxHashMap;

use super::sheet::Sheet;
use crate::{
    error::{Error, Reason},
    message::Destination,
};

/// Of each kind of thing that users can make without limit, this many get series of their own.
pub const MAX_NAMED: usize = 1000;
/// No name has brackets, so these stand for none.
pub const OTHER: &str = "(other)";
const REPLY: &str = "(reply)";
const SECONDS: [f64; 12] =
    [0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.1, 0.25, 1., 2.5, 10., 60.];
const OUTCOMES: [&str; 3] = ["confirmed", "refused", "unknown"];

static ENABLED: AtomicBool = AtomicBool::new(false);
static SENDS: LazyLock<RwLock<FxHashMap<String, Sends>>> = LazyLock::new(RwLock::default);
static HANDLERS: LazyLock<Mutex<FxHashMap<String, Arc<Histogram>>>> = LazyLock::new(Mutex::default);
static INCIDENTS: LazyLock<Mutex<Sheet>> = LazyLock::new(Mutex::default);

pub(super) fn set_enabled(enabled: bool) {
    ENABLED.store(enabled, Relaxed);
}

pub fn are_enabled() -> bool {
    ENABLED.load(Relaxed)
}

/// A histogram of durations in seconds.
pub fn latency() -> Histogram {
    Histogram::new(SECONDS)
}

/// One connection's.
struct Sends {
    latency: Histogram,
    destinations: FxHashMap<String, &'static SendMeter>,
}

pub(super) struct SendMeter {
    latency: Histogram,
    outcomes: [AtomicU64; OUTCOMES.len()],
}

impl Sends {
    fn label<'a>(&self, to: &'a Destination) -> &'a str {
        match to.as_str() {
            _ if to.is_reply() => REPLY,
            name if self.destinations.len() < MAX_NAMED || self.destinations.contains_key(name) => {
                name
            }
            _ => OTHER,
        }
    }
}

pub(super) fn of_sends(connection: &str, to: &Destination) -> Option<&'static SendMeter> {
    if !are_enabled() {
        return None;
    }
    let known = SENDS.read().get(connection).and_then(|s| s.destinations.get(s.label(to)).copied());
    known.or_else(|| {
        let mut all = SENDS.write();
        let new = || Sends { latency: latency(), destinations: FxHashMap::default() };
        let sends = all.entry(connection.to_owned()).or_insert_with(new);
        let (label, latency) = (sends.label(to).to_owned(), sends.latency.clone());
        // There are few, and a counter lasts as long as the process.
        let new = || &*Box::leak(Box::new(SendMeter { latency, outcomes: Default::default() }));
        Some(*sends.destinations.entry(label).or_insert_with(new))
    })
}

impl SendMeter {
    pub fn record(&self, messages: u64, took: Option<Duration>, failure: Option<&Error>) {
        let count = |result: Result<(), Reason>, messages| {
            let outcome = match result {
                Ok(()) => 0,
                Err(Reason::OutcomeUnknown) => 2,
                Err(_) => 1,
            };
            self.outcomes[outcome].fetch_add(messages, Relaxed);
        };
        match failure {
            None => {
                count(Ok(()), messages);
                took.into_iter().for_each(|took| self.latency.observe(took.as_secs_f64()));
            }
            Some(error) if error.items().len() as u64 == messages => {
                error.items().iter().for_each(|&item| count(item, 1));
            }
            Some(error) => count(Err(error.reason()), messages),
        }
    }
}

/// How long one trigger's service takes. It goes on from that of a trigger that it replaces.
pub struct HandlerMeter(Option<Arc<Histogram>>);

impl HandlerMeter {
    pub fn of(trigger: &str) -> Self {
        Self(are_enabled().then(|| {
            let mut all = HANDLERS.lock();
            if all.len() == all.capacity() && all.len() >= MAX_NAMED {
                all.retain(|_, meter| Arc::strong_count(meter) > 1);
            }
            all.entry(trigger.to_owned()).or_insert_with(|| Arc::new(latency())).clone()
        }))
    }

    pub fn record(&self, took: Duration) {
        self.0.iter().for_each(|histogram| histogram.observe(took.as_secs_f64()));
    }
}

pub fn report_handler(sheet: &mut Sheet, trigger: &str) {
    if let Some(histogram) = HANDLERS.lock().get(trigger) {
        let help = "Time from an invocation to its outcome or its loss.";
        sheet.histogram(
            "triggerd_handler_duration_seconds",
            help,
            &[("trigger", trigger)],
            histogram,
        );
    }
}

pub fn count_incidents(connection: &str, kind: &str, count: u64) {
    let help = "Frames and connections that a listener could not take as they came.";
    let labels = [("connection", connection), ("kind", kind)];
    INCIDENTS.lock().counter("triggerd_listener_incidents", help, &labels, count as f64);
}

pub fn report_incidents(sheet: &mut Sheet) {
    sheet.absorb(&INCIDENTS.lock());
}

pub fn report_sends(sheet: &mut Sheet) {
    for (connection, Sends { latency, destinations }) in SENDS.read().iter() {
        let connection = ("connection", connection.as_str());
        let help = "Time from a batch's arrival to its confirmation.";
        sheet.histogram("triggerd_send_duration_seconds", help, &[connection], latency);
        for (destination, meter) in destinations {
            for (outcome, count) in OUTCOMES.into_iter().zip(&meter.outcomes) {
                let labels = [connection, ("destination", destination), ("outcome", outcome)];
                let help = "Messages that clients and triggers sent.";
                sheet.counter("triggerd_sent_messages", help, &labels, count.load(Relaxed) as f64);
            }
        }
    }
}
