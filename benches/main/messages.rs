//! The messages that every contestant gets, and the check that all of them arrive.
//!
//! A message's id is a number in its body, so that checking it needs no header and no hash table.

use std::{collections::VecDeque, ops::Range, sync::LazyLock, time::Instant};

use anyhow::{Context, Result, bail, ensure};
use bytes::Bytes;

use crate::measure::Latencies;

pub type Ids = Range<u64>;

/// How many messages a client sends or acknowledges at once, where it can choose.
pub const BATCH: u64 = 100;

/// Unless a row says otherwise.
pub const BODY_BYTES: usize = 1024;
const ID_DIGITS: Range<usize> = 7..16;
/// Reading the clock for every delivery would cost more than checking it.
const TIMED_EVERY: u64 = 16;

/// An order in JSON. The fields that a filter reads come last, behind everything it must skip.
static TEMPLATE: LazyLock<String> = LazyLock::new(|| {
    let item = |n| format!(r#"{{"sku":"A-{n:04}","name":"Item {n}","count":{n},"price":12.5}}"#);
    let items = (1..=12).map(item).collect::<Vec<_>>().join(",");
    let head = format!(r#"{{"id":"{:09}","items":[{items}],"note":""#, 0);
    let tail = r#"","region":"eu","total":250}"#;
    format!("{head}{}{tail}", "x".repeat(BODY_BYTES - head.len() - tail.len()))
});

pub fn body(id: u64) -> Bytes {
    sized_body(id, BODY_BYTES)
}

/// The usual body, cut short or padded. 16 bytes hold the id.
pub fn sized_body(id: u64, bytes: usize) -> Bytes {
    let mut body = Vec::with_capacity(bytes);
    body.extend_from_slice(&TEMPLATE.as_bytes()[..bytes.min(BODY_BYTES)]);
    body.resize(bytes, b' ');
    let mut digits = itoa::Buffer::new();
    let digits = digits.format(id).as_bytes();
    body[ID_DIGITS.end - digits.len()..ID_DIGITS.end].copy_from_slice(digits);
    body.into()
}

pub fn id_in(body: &[u8]) -> Result<u64> {
    Ok(str::from_utf8(body.get(ID_DIGITS).context("a body has no id")?)?.parse()?)
}

/// The id as a header holds it.
pub fn message_id(id: u64) -> String {
    ["order-", itoa::Buffer::new().format(id)].concat()
}

/// Ticks off deliveries. A repeated or foreign one is an error.
pub struct Tally {
    pub body_bytes: usize,
    first: u64,
    seen: Vec<bool>,
    received: u64,
    window: u64,
    /// Timed deliveries: the count at which the window will have turned over, and their arrival.
    timed: VecDeque<(u64, Instant)>,
    latencies: Latencies,
}

impl Tally {
    pub fn new(ids: Ids, window: u32) -> Self {
        Self {
            body_bytes: BODY_BYTES,
            first: ids.start,
            seen: vec![false; (ids.end - ids.start) as usize],
            received: 0,
            window: window.into(),
            timed: VecDeque::new(),
            latencies: Vec::new(),
        }
    }

    pub fn tick(&mut self, body: &[u8]) -> Result<()> {
        ensure!(body.len() == self.body_bytes, "a body of {} bytes arrived", body.len());
        let id = id_in(body)?;
        let index = id.checked_sub(self.first).map(|index| index as usize);
        let seen = index.and_then(|index| self.seen.get_mut(index));
        let seen = seen.with_context(|| format!("message {id} was not expected"))?;
        if std::mem::replace(seen, true) {
            bail!("message {id} arrived twice");
        }
        if let Some(&(due, arrived)) = self.timed.front()
            && due == self.received
        {
            self.latencies.push(arrived.elapsed());
            self.timed.pop_front();
        }
        if self.received.is_multiple_of(TIMED_EVERY) {
            self.timed.push_back((self.received + self.window, Instant::now()));
        }
        self.received += 1;
        Ok(())
    }

    pub fn missing(&self) -> u64 {
        self.seen.len() as u64 - self.received
    }

    /// For an error's context.
    pub fn progress(&self) -> String {
        format!("{} of {} messages arrived", self.received, self.seen.len())
    }

    pub fn finish(self) -> Result<Latencies> {
        ensure!(self.missing() == 0, "only {}", self.progress());
        Ok(self.latencies)
    }
}
