//! Which job may run next: order within lanes, batches and delays. No I/O.
//!
//! A job joins its lane when it arrives and leaves when it is done. In between it can be offered
//! to a service's line, taken into a batch and withdrawn for a retry any number of times, and
//! nothing behind it in its lane starts meanwhile.

use std::{
    collections::{BTreeMap, VecDeque},
    mem,
    time::Duration,
};

use rustc_hash::FxHashMap;
use tokio::time::Instant;

use super::service::Route;
use crate::message::MAX_FRAME_WEIGHT;

/// A job's number, in order of arrival, and its lane if it has one.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Seat {
    pub number: u64,
    pub lane: Option<u64>,
}

pub struct Schedule<T> {
    lanes: FxHashMap<u64, Lane<T>>,
    lines: Vec<Line<T>>,
    delayed: BTreeMap<(Instant, u64), T>,
}

struct Entry<T> {
    seat: Seat,
    line: usize,
    weight: usize,
    offered: Instant,
    job: T,
}

struct Lane<T> {
    queue: VecDeque<(u64, Slot<T>)>,
    /// How many of its jobs are [`Slot::Out`].
    out: usize,
}

enum Slot<T> {
    /// Not offered: being admitted or resolved, or waiting for a retry.
    Away,
    Offered(Entry<T>),
    /// Ready in its line, or running.
    Out,
}

/// The jobs offered to one service.
pub struct Line<T> {
    pub route: Route,
    /// Slots have been asked for and not yet granted.
    pub asked: bool,
    /// Those whose turn it is.
    ready: VecDeque<Entry<T>>,
    /// Those too that wait in their lanes.
    offered: usize,
}

/// How batches are formed.
#[derive(Clone, Copy)]
pub struct Batching {
    pub size: usize,
    pub wait: Option<Duration>,
}

impl<T> Default for Schedule<T> {
    fn default() -> Self {
        Self { lanes: FxHashMap::default(), lines: Vec::new(), delayed: BTreeMap::new() }
    }
}

impl<T> Line<T> {
    pub fn ready(&self) -> usize {
        self.ready.len()
    }

    /// When a batch that is not full stops waiting.
    pub fn due(&self, batching: Batching) -> Option<Instant> {
        Some(self.ready.front()?.offered + batching.wait?)
    }

    /// How many batches could start now.
    pub fn batches(&self, batching: Batching, now: Instant) -> usize {
        let count = match self.due(batching) {
            Some(due) if now < due => self.offered / batching.size,
            _ => self.offered.div_ceil(batching.size),
        };
        count.min(self.ready.len())
    }
}

impl<T> Schedule<T> {
    pub fn lines(&mut self) -> &mut [Line<T>] {
        &mut self.lines
    }

    /// Call in order of number.
    pub fn join(&mut self, seat: Seat) {
        if let Some(lane) = seat.lane {
            let lane = self.lanes.entry(lane).or_insert(Lane { queue: VecDeque::new(), out: 0 });
            lane.queue.push_back((seat.number, Slot::Away));
        }
    }

    pub fn leads_its_lane(&self, seat: Seat) -> bool {
        let first = seat.lane.and_then(|lane| self.lanes.get(&lane)?.queue.front());
        first.is_none_or(|&(number, _)| number == seat.number)
    }

    pub fn offer(&mut self, seat: Seat, route: Route, weight: usize, now: Instant, job: T) {
        let line = self.lines.iter().position(|line| line.route == route).unwrap_or_else(|| {
            self.lines.push(Line { route, asked: false, ready: VecDeque::new(), offered: 0 });
            self.lines.len() - 1
        });
        self.lines[line].offered += 1;
        let entry = Entry { seat, line, weight, offered: now, job };
        match seat.lane {
            Some(_) => self.set(seat, Some(Slot::Offered(entry))),
            None => self.lines[line].ready.push_back(entry),
        }
    }

    /// Takes a line's next jobs. Those of one lane are consecutive, and in order.
    pub fn take_batch(&mut self, index: usize, size: usize) -> Vec<T> {
        let line = &mut self.lines[index];
        let mut batch = Vec::with_capacity(size.min(line.offered));
        let mut weight = 0;
        let mut admits = |entry: &Entry<T>, count: usize| {
            let fits = count == 0 || (count < size && weight + entry.weight <= MAX_FRAME_WEIGHT);
            weight += if fits { entry.weight } else { 0 };
            fits
        };
        while line.ready.front().is_some_and(|head| admits(head, batch.len())) {
            let Some(head) = line.ready.pop_front() else { break };
            batch.push(head.job);
            let Some(lane) = head.seat.lane.and_then(|lane| self.lanes.get_mut(&lane)) else {
                continue;
            };
            for (_, slot) in lane.queue.iter_mut().skip(1) {
                if !matches!(slot, Slot::Offered(next) if next.line == index && admits(next, batch.len()))
                {
                    break;
                }
                if let Slot::Offered(next) = mem::replace(slot, Slot::Out) {
                    lane.out += 1;
                    batch.push(next.job);
                }
            }
        }
        line.offered -= batch.len();
        batch
    }

    /// A job that was taken will be offered again, and keeps its place until then.
    pub fn withdraw(&mut self, seat: Seat) {
        self.set(seat, Some(Slot::Away));
    }

    /// A job that is not on offer is done.
    pub fn leave(&mut self, seat: Seat) {
        self.set(seat, None);
    }

    pub fn delay(&mut self, seat: Seat, until: Instant, job: T) {
        self.delayed.insert((until, seat.number), job);
    }

    pub fn next_delay(&self) -> Option<Instant> {
        self.delayed.keys().next().map(|&(until, _)| until)
    }

    pub fn poll_delayed(&mut self, now: Instant) -> Option<T> {
        self.delayed.first_entry().filter(|first| first.key().0 <= now).map(|first| first.remove())
    }

    /// Withdraws every job that is on offer or delayed.
    pub fn withdraw_all(&mut self) -> Vec<T> {
        let mut jobs: Vec<T> = mem::take(&mut self.delayed).into_values().collect();
        for (_, slot) in self.lanes.values_mut().flat_map(|lane| &mut lane.queue) {
            if matches!(slot, Slot::Offered(_))
                && let Slot::Offered(entry) = mem::replace(slot, Slot::Away)
            {
                jobs.push(entry.job);
            }
        }
        for index in 0..self.lines.len() {
            self.lines[index].offered = 0;
            for entry in mem::take(&mut self.lines[index].ready) {
                self.withdraw(entry.seat);
                jobs.push(entry.job);
            }
        }
        jobs
    }

    /// Replaces or removes a job's slot, and lets its lane's first job go if it is its turn.
    fn set(&mut self, seat: Seat, slot: Option<Slot<T>>) {
        let Some(key) = seat.lane else { return };
        let Some(lane) = self.lanes.get_mut(&key) else { return };
        let Ok(index) = lane.queue.binary_search_by_key(&seat.number, |&(number, _)| number) else {
            return;
        };
        lane.out -= usize::from(matches!(lane.queue[index].1, Slot::Out));
        match slot {
            Some(slot) => lane.queue[index].1 = slot,
            None => drop(lane.queue.remove(index)),
        }
        match lane.queue.front_mut() {
            Some((_, first @ Slot::Offered(_))) if lane.out == 0 => {
                if let Slot::Offered(entry) = mem::replace(first, Slot::Out) {
                    lane.out = 1;
                    self.lines[entry.line].ready.push_back(entry);
                }
            }
            Some(_) => {}
            None => drop(self.lanes.remove(&key)),
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::{proto::InvocationKind, testing::seeded};

    fn offer(schedule: &mut Schedule<Seat>, seat: Seat, weight: usize, now: Instant) {
        let service = format!("s{}", seat.number / 100 % 2).into();
        let route = Route { service, kind: InvocationKind::Handle, alone: false };
        schedule.offer(seat, route, weight, now, seat);
    }

    fn offered(count: u64, lane: Option<u64>, weight: usize, now: Instant) -> Schedule<Seat> {
        let mut schedule = Schedule::default();
        for number in 0..count {
            schedule.join(Seat { number, lane });
            offer(&mut schedule, Seat { number, lane }, weight, now);
        }
        schedule
    }

    #[test]
    fn a_batch_waits_until_it_is_full_or_due() {
        let now = Instant::now();
        let wait = Duration::from_secs(1);
        let mut schedule = offered(5, None, 1, now);
        let batching = Batching { size: 3, wait: Some(wait) };
        assert_eq!(schedule.lines()[0].batches(batching, now), 1);
        assert_eq!(schedule.lines()[0].batches(batching, now + wait), 2);
    }

    #[test]
    fn a_batch_fits_one_frame() {
        let mut schedule = offered(5, Some(0), MAX_FRAME_WEIGHT / 2, Instant::now());
        assert_eq!(schedule.take_batch(0, 5).len(), 2);
        assert!(schedule.take_batch(0, 5).is_empty());
    }

    proptest! {
        #![proptest_config(seeded(300))]

        #[test]
        fn nothing_overtakes_in_a_lane_and_everything_ends(
            size in 1..4usize,
            steps in prop::collection::vec((0..6u8, 0..100usize), 0..150),
        ) {
            let now = Instant::now();
            let mut schedule = Schedule::default();
            let (mut open, mut away, mut running) = (Vec::new(), Vec::new(), Vec::<Seat>::new());
            let finishing = [(2, 0), (3, 0), (3, 1), (4, 0)].into_iter().cycle().take(1000);
            for (index, (step, n)) in steps.into_iter().chain(finishing).enumerate() {
                match step {
                    0 | 1 => {
                        let number = (index * 200 + n * 2) as u64;
                        let seat = Seat { number, lane: Some(n as u64 % 4).filter(|&lane| lane > 0) };
                        schedule.join(seat);
                        open.push(seat);
                        away.push(seat);
                    }
                    2 if !away.is_empty() => offer(&mut schedule, away.remove(n % away.len()), 1, now),
                    3 if n % 2 < schedule.lines().len() => {
                        let batch = schedule.take_batch(n % 2, size);
                        prop_assert!(batch.len() <= size);
                        for (place, seat) in batch.iter().enumerate().filter(|(_, s)| s.lane.is_some()) {
                            let mut ahead = open.iter().filter(|s| s.lane == seat.lane && s.number < seat.number);
                            prop_assert!(ahead.all(|earlier| batch[..place].contains(earlier)));
                            prop_assert!(running.iter().all(|other| other.lane != seat.lane));
                        }
                        running.extend(batch);
                    }
                    4 if !running.is_empty() => {
                        let seat = running.remove(n % running.len());
                        if n % 3 == 1 {
                            schedule.withdraw(seat);
                            away.push(seat);
                        } else {
                            schedule.leave(seat);
                            open.retain(|other| *other != seat);
                        }
                    }
                    5 if n < 20 => away.extend(schedule.withdraw_all()),
                    _ => {}
                }
            }
            prop_assert!(open.is_empty() && schedule.lanes.is_empty());
            prop_assert!(schedule.lines().iter().all(|line| line.offered == 0));
        }
    }
}
