//! A message at each tick of an interval or a cron schedule.
//!
//! A destination has one tick unacknowledged at a time. Those that fall due meanwhile, or while
//! nobody is subscribed, become one: the latest, which says how many it stands in for.

use std::{sync::Arc, time::Duration};

use async_trait::async_trait;
use bytes::Bytes;
use chrono::DateTime;
use chrono_tz::Tz;
use croner::{
    Cron,
    parser::{CronParser, FixedTimeRule},
};
use parking_lot::Mutex;
use prost::Message as _;
use tokio::sync::watch;

use super::{Item, Site, Source, Tap, blocking, checkpoint::Checkpoint};
use crate::{
    error::{Error, Result},
    message::{Destination, Message, Value, time},
    provider::Credit,
};

const LEAST_INTERVAL: Duration = Duration::from_millis(10);
const LONGEST_INTERVAL: Duration = Duration::from_secs(366 * 24 * 3600);
/// A cron schedule's missed ticks are counted one by one.
const MAX_COUNTED: usize = 1000;
/// Ticks are on the wall clock, which can jump while a timer runs.
const MAX_SLEEP_MILLIS: i64 = 1000;

/// Times are in milliseconds since 1970.
#[derive(Clone)]
pub enum Schedule {
    /// At each multiple, so that a restart does not shift the ticks.
    Interval(i64),
    Cron(Arc<Cron>, Tz),
}

pub struct Heartbeat {
    pub schedule: Schedule,
    pub body: Bytes,
    pub site: Site,
}

pub struct Ticker {
    schedule: Schedule,
    /// A tick's id is this and its time.
    prefix: String,
    body: Bytes,
    opened: i64,
    /// The last acknowledged tick; `None` while one is out.
    last: watch::Sender<Option<i64>>,
    checkpoint: Arc<Mutex<Checkpoint>>,
}

impl Schedule {
    pub fn interval(length: Duration) -> Result<Self> {
        let whole = length.subsec_nanos().is_multiple_of(1_000_000);
        if !whole || !(LEAST_INTERVAL..=LONGEST_INTERVAL).contains(&length) {
            return Err(Error::invalid("interval", "give whole milliseconds, from 10ms to 1year"));
        }
        Ok(Self::Interval(length.as_millis() as i64))
    }

    pub fn cron(pattern: &str, zone: Tz) -> Result<Self> {
        let parser = CronParser::builder().fixed_time_rule(FixedTimeRule::NoWildcard).build();
        let cron = parser.parse(pattern).map_err(|e| Error::invalid("cron", e.to_string()))?;
        let schedule = Self::Cron(Arc::new(cron), zone);
        match schedule.after(time::now_millis()) {
            Some(_) => Ok(schedule),
            None => Err(Error::invalid("cron", "this time never comes; check the day and month")),
        }
    }

    /// The first tick that is later than `time`.
    fn after(&self, time: i64) -> Option<i64> {
        match self {
            Self::Interval(length) => Some((time.div_euclid(*length) + 1) * length),
            Self::Cron(cron, zone) => Some(
                cron.find_next_occurrence(&second(time, zone)?, false).ok()?.timestamp_millis(),
            ),
        }
    }

    /// The latest tick after `last` that is due, and how many were missed before it.
    fn due(&self, last: i64, now: i64) -> Option<(i64, i64)> {
        let first = self.after(last).filter(|&first| first <= now)?;
        match self {
            Self::Interval(length) => {
                let missed = (now - first) / length;
                Some((first + missed * length, missed))
            }
            Self::Cron(cron, zone) => {
                let latest = cron.find_previous_occurrence(&second(now, zone)?, true);
                let latest = latest.map_or(first, |latest| latest.timestamp_millis().max(first));
                let ticks = std::iter::successors(Some(first), |&tick| self.after(tick));
                let missed = ticks.take_while(|&tick| tick < latest).take(MAX_COUNTED);
                Some((latest, missed.count() as i64))
            }
        }
    }
}

fn second(millis: i64, zone: &Tz) -> Option<DateTime<Tz>> {
    Some(DateTime::from_timestamp(millis.div_euclid(1000), 0)?.with_timezone(zone))
}

#[async_trait]
impl Source for Heartbeat {
    type Tap = Ticker;
    const NAME: &'static str = "heartbeat";

    async fn open(&self, destination: &Destination) -> Result<Ticker> {
        let (dir, name, opened) = (self.site.dir.clone(), destination.clone(), time::now_millis());
        let (checkpoint, last) = blocking(move || {
            let (mut checkpoint, saved) = Checkpoint::open(&dir, Self::NAME, &name)?;
            if saved.is_none() {
                checkpoint.save(opened.encode_to_vec())?;
            }
            Ok((checkpoint, saved.unwrap_or(opened)))
        })
        .await?;
        Ok(Ticker {
            schedule: self.schedule.clone(),
            prefix: format!("{}:{destination}:", self.site.name),
            body: self.body.clone(),
            opened,
            last: watch::Sender::new(Some(last)),
            checkpoint: Arc::new(Mutex::new(checkpoint)),
        })
    }
}

#[async_trait]
impl Tap for Ticker {
    type Receipt = i64;

    async fn wait(&self) -> Result<()> {
        let last = self.last.subscribe().wait_for(Option::is_some).await.ok().and_then(|l| *l);
        let next = last.and_then(|last| self.schedule.after(last)).unwrap_or(i64::MAX);
        while let left @ 1.. = next - time::now_millis() {
            tokio::time::sleep(Duration::from_millis(left.min(MAX_SLEEP_MILLIS) as u64)).await;
        }
        Ok(())
    }

    async fn read(&self, _: Credit) -> Result<Vec<Item<i64>>> {
        let last = *self.last.borrow();
        let due = last.and_then(|last| self.schedule.due(last, time::now_millis()));
        let Some((tick, missed)) = due else { return Ok(Vec::new()) };
        self.last.send_replace(None);
        let mut message = Message {
            id: format!("{}{tick}", self.prefix),
            send_time: Some(time::timestamp(tick)),
            body: self.body.clone(),
            ..Default::default()
        };
        message.set_property("missed", Value::LongValue(missed));
        Ok(vec![Item { message, delivery_count: (tick > self.opened).into(), receipt: tick }])
    }

    async fn acknowledge(&self, ticks: Vec<i64>) -> Result<()> {
        for tick in ticks {
            let checkpoint = self.checkpoint.clone();
            blocking(move || checkpoint.lock().save(tick.encode_to_vec())).await?;
            self.last.send_replace(Some(tick));
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn at(text: &str) -> i64 {
        DateTime::parse_from_rfc3339(text).unwrap().timestamp_millis()
    }

    #[test]
    fn missed_ticks_become_the_latest() {
        let every = Schedule::interval(Duration::from_secs(1)).unwrap();
        assert_eq!(every.due(1000, 1999), None);
        assert_eq!(every.due(1000, 2000), Some((2000, 0)));
        assert_eq!(every.due(1500, 5700), Some((5000, 3)));
        let hourly = Schedule::cron("0 * * * *", Tz::UTC).unwrap();
        let (last, latest) = (at("2026-01-01T00:00:00Z"), at("2026-01-01T05:00:00Z"));
        assert_eq!(hourly.due(last, latest + 500), Some((latest, 4)));
        assert_eq!(hourly.due(latest, latest + 500), None);
        assert_eq!(hourly.due(0, latest), Some((latest, MAX_COUNTED as i64)));
    }

    #[test]
    fn a_fixed_time_comes_once_on_the_days_when_the_clocks_change() {
        let nightly = Schedule::cron("30 2 * * *", Tz::Europe__Berlin).unwrap();
        let (eve, skipped) = (at("2026-03-28T02:30:00+01:00"), at("2026-03-29T03:00:00+02:00"));
        assert_eq!(nightly.due(eve, skipped + 1000), Some((skipped, 0)));
        let (eve, first) = (at("2026-10-24T02:30:00+02:00"), at("2026-10-25T02:30:00+02:00"));
        assert_eq!(nightly.due(eve, at("2026-10-25T02:45:00+01:00")), Some((first, 0)));
        assert_eq!(nightly.after(first), Some(at("2026-10-26T02:30:00+01:00")));
    }
}
