//! The messages between a broker and their taker. No I/O.

use std::collections::VecDeque;

use super::prefetch::Prefetch;
use crate::{
    message::{Message, time},
    provider::{Credit, Received, Tag},
};

/// Until its taker keeps this much, a window fetches one message at a time whatever the others
/// hold. So neither they nor its own stalled streams stop it.
const GUARANTEED_BYTES: usize = 1 << 20;

/// The right to settle one fetched message.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Ticket {
    pub(super) tag: Tag,
    /// Which subscription fetched it.
    pub(super) generation: u32,
    pub(super) weight: u32,
    /// Whether its weight counts against the budget until it is settled.
    pub(super) kept: bool,
}

impl Ticket {
    /// The message's weight when it was fetched.
    pub fn weight(&self) -> usize {
        self.weight as usize
    }

    pub fn generation(&self) -> u32 {
        self.generation
    }

    fn kept_bytes(&self) -> usize {
        if self.kept { self.weight() } else { 0 }
    }
}

/// A message that its taker must settle.
#[derive(Debug)]
pub struct Held {
    pub ticket: Ticket,
    pub message: Message,
    /// What its next delivery carries; 0 where the broker cannot tell.
    pub delivery_count: u32,
}

impl Held {
    pub(super) fn new(received: Received, generation: u32) -> Self {
        let Received { tag, message, delivery_count } = received;
        let weight = u32::try_from(message.weight()).unwrap_or(u32::MAX);
        Self { ticket: Ticket { tag, generation, weight, kept: true }, message, delivery_count }
    }

    pub(super) fn has_expired(&self, now_millis: i64) -> bool {
        self.message.expire_time.is_some_and(|expiry| time::millis(&expiry) <= now_millis)
    }
}

/// What a taker asks for.
#[derive(Clone, Copy, Debug)]
pub struct Ask {
    pub count: usize,
    /// The most weight. The first message is given whatever it weighs.
    pub bytes: usize,
    /// The taker keeps the messages in memory until it settles them.
    pub keep: bool,
}

/// A fetch that is due.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Fetch {
    pub credit: Credit,
    /// Somebody is waiting for it, so an empty broker is worth waiting on.
    pub awaited: bool,
    /// It must ask the broker even if that was empty a moment ago.
    pub urgent: bool,
    probe: u64,
    epoch: u64,
    released: usize,
}

pub(super) struct Window {
    pub prefetch: Prefetch,
    /// How many messages the taker asks for at once.
    pub appetite: usize,
    /// How many messages takers are waiting for.
    pub demand: usize,
    /// Memory is short, so it fetches only what takers are waiting for. Among very many windows,
    /// what lay ready would leave no room for that.
    pub frugal: bool,
    paused: bool,
    waiting: VecDeque<Held>,
    waiting_bytes: usize,
    in_flight: usize,
    in_flight_bytes: usize,
    /// Set by a take and cleared by an empty fetch, so that a taker who has drained the broker and
    /// is not waiting leaves new messages to its competitors.
    topping_up: bool,
    /// Released messages to fetch before any waiting one is given out, since they are older.
    released: usize,
    probes_asked: u64,
    probes_answered: u64,
    /// Rises when a fetch under way must be given back.
    epoch: u64,
}

impl Window {
    pub fn new(prefetch: Prefetch) -> Self {
        Self {
            prefetch,
            appetite: 1,
            demand: 0,
            frugal: false,
            paused: false,
            waiting: VecDeque::new(),
            waiting_bytes: 0,
            in_flight: 0,
            in_flight_bytes: 0,
            topping_up: false,
            released: 0,
            probes_asked: 0,
            probes_answered: 0,
            epoch: 0,
        }
    }

    pub fn waiting(&self) -> usize {
        self.waiting.len()
    }

    pub fn in_flight(&self) -> usize {
        self.in_flight
    }

    /// The weight of everything in memory.
    pub fn bytes(&self) -> usize {
        self.waiting_bytes + self.in_flight_bytes
    }

    pub fn count_and_threshold(&self) -> (usize, usize) {
        self.prefetch.in_force(self.appetite.max(self.demand))
    }

    /// Whether waiting messages are held back for released ones.
    pub fn is_reordering(&self) -> bool {
        self.released > 0
    }

    /// The bytes that a fetch may bring, given the budget's `allowance`.
    pub fn room(&self, allowance: usize) -> usize {
        let room = allowance.min(self.prefetch.max_bytes.saturating_sub(self.waiting_bytes));
        let guaranteed = self.waiting.is_empty() && self.in_flight_bytes < GUARANTEED_BYTES;
        room.max(usize::from(guaranteed && self.demand > 0))
    }

    /// Whether a taker waits only because the budget is used up.
    pub fn is_starved(&self, allowance: usize) -> bool {
        !self.paused && self.waiting.len() < self.demand && allowance == 0 && self.room(0) == 0
    }

    pub fn poll_fetch(&self, allowance: usize) -> Option<Fetch> {
        let awaited = self.waiting.len() < self.demand;
        let appetite = self.appetite.max(self.demand);
        let ahead = self.topping_up
            && !self.frugal
            && self.prefetch.fetches_ahead(appetite, self.waiting.len());
        let room = self.room(allowance);
        let credit = if self.paused {
            return None;
        } else if self.released > 0 {
            Credit { count: self.released, bytes: allowance.max(1) }
        } else if (awaited || ahead) && room > 0 {
            let most = if self.frugal { self.demand - self.waiting.len() } else { usize::MAX };
            Credit { count: self.count_and_threshold().0.min(most), bytes: room }
        } else {
            return None;
        };
        Some(Fetch {
            credit,
            awaited,
            urgent: ahead || self.released > 0 || self.probes_answered < self.probes_asked,
            probe: self.probes_asked,
            epoch: self.epoch,
            released: self.released,
        })
    }

    /// Adds what a fetch brought; `drained` if the broker had no more. Returns the messages that
    /// must go back because the taker let go meanwhile.
    pub fn handle_fetch(&mut self, fetch: Fetch, fetched: Vec<Held>, drained: bool) -> Vec<Tag> {
        let tags = fetched.iter().map(|held| held.ticket.tag);
        if fetch.epoch != self.epoch {
            return tags.collect();
        }
        let bytes = fetched.iter().map(|held| held.ticket.weight()).sum::<usize>();
        if fetch.released > 0 && bytes >= fetch.credit.bytes {
            // The released messages do not fit beside the waiting ones; the broker knows the order.
            return tags.chain(self.give_back()).collect();
        }
        if drained {
            self.probes_answered = fetch.probe;
            self.topping_up &= !fetched.is_empty();
        }
        self.waiting_bytes += bytes;
        if self.released == 0 && self.waiting.is_empty() {
            self.waiting = fetched.into();
        } else if self.released == 0 {
            self.waiting.extend(fetched);
        } else {
            let (first_time, again): (Vec<_>, Vec<_>) =
                fetched.into_iter().partition(|held| held.delivery_count == 1);
            for held in again.into_iter().rev() {
                let older =
                    |other: &&Held| other.delivery_count != 1 && other.ticket.tag < held.ticket.tag;
                self.waiting.insert(self.waiting.iter().take_while(older).count(), held);
            }
            self.waiting.extend(first_time);
            self.released -= fetch.released.min(self.released);
        }
        Vec::new()
    }

    /// Asks whether the broker has more. See [`Self::is_drained_since`].
    pub fn probe(&mut self) -> u64 {
        self.probes_asked += 1;
        self.probes_asked
    }

    /// Whether a fetch that began after `probe` took all that the broker had.
    pub fn is_drained_since(&self, probe: u64) -> bool {
        self.probes_answered >= probe
    }

    /// Gives out the next messages. Those that expired while they waited go to `expired`.
    pub fn take(&mut self, ask: Ask, now_millis: i64, expired: &mut Vec<Held>) -> Vec<Held> {
        let count = if self.is_reordering() { 0 } else { ask.count.min(self.waiting.len()) };
        let mut taken = Vec::with_capacity(count);
        let mut bytes = 0;
        while taken.len() < count {
            let fits = |next: &Held| taken.is_empty() || bytes + next.ticket.weight() <= ask.bytes;
            if !self.waiting.front().is_some_and(fits) {
                break;
            }
            let Some(mut held) = self.waiting.pop_front() else { break };
            self.waiting_bytes -= held.ticket.weight();
            self.topping_up = true;
            if held.has_expired(now_millis) {
                expired.push(held);
            } else {
                bytes += held.ticket.weight();
                held.ticket.kept = ask.keep;
                self.hand_out(held.ticket);
                taken.push(held);
            }
        }
        if self.waiting.is_empty() {
            // The budget does not count empty places, and there may be thousands of windows.
            self.waiting = VecDeque::new();
        }
        taken
    }

    /// Counts a message as in flight.
    pub fn hand_out(&mut self, ticket: Ticket) {
        self.in_flight += 1;
        self.in_flight_bytes += ticket.kept_bytes();
    }

    pub fn handle_settled(&mut self, ticket: Ticket) {
        self.in_flight -= 1;
        self.in_flight_bytes -= ticket.kept_bytes();
    }

    /// Notes that delivered messages went back to the broker.
    pub fn handle_released(&mut self, count: usize) {
        if !self.paused && (self.topping_up || !self.waiting.is_empty()) {
            self.released += count;
        }
    }

    /// Puts a message that was given out first in line.
    pub fn requeue(&mut self, held: Held) {
        self.handle_settled(held.ticket);
        self.waiting_bytes += held.ticket.weight();
        self.waiting.push_front(held);
    }

    pub fn is_paused(&self) -> bool {
        self.paused
    }

    pub fn set_paused(&mut self, paused: bool) {
        if paused && !self.paused {
            self.epoch += 1;
            self.released = 0;
        }
        self.paused = paused;
    }

    /// Empties the window of what has not been given out.
    pub fn give_back(&mut self) -> Vec<Tag> {
        self.epoch += 1;
        self.topping_up = false;
        self.released = 0;
        self.waiting_bytes = 0;
        std::mem::take(&mut self.waiting).into_iter().map(|held| held.ticket.tag).collect()
    }

    /// The subscription ended, and its messages are the broker's again.
    pub fn handle_loss(&mut self) {
        self.give_back();
        self.in_flight = 0;
        self.in_flight_bytes = 0;
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use proptest::prelude::*;

    use super::*;
    use crate::{proto, testing::seeded};

    const PLENTY: usize = 1 << 30;

    fn window(count: u32, threshold: u32) -> Window {
        let setting =
            proto::Prefetch { count: Some(count), threshold: Some(threshold), max_bytes: None };
        Window::new(Prefetch::new(Some(setting)).unwrap())
    }

    fn held(tag: Tag) -> Held {
        Held::new(Received { tag, message: Message::default(), delivery_count: 1 }, 0)
    }

    fn take(window: &mut Window, count: usize) -> Vec<Held> {
        window.take(Ask { count, bytes: PLENTY, keep: true }, 0, &mut Vec::new())
    }

    /// Answers a waiting taker's fetch in full.
    fn fill(window: &mut Window) {
        window.demand = 1;
        let fetch = window.poll_fetch(PLENTY).unwrap();
        window.handle_fetch(fetch, (0..fetch.credit.count as Tag).map(held).collect(), false);
        window.demand = 0;
    }

    #[test]
    fn fetches_another_count_at_the_threshold() {
        let mut window = window(5, 2);
        assert_eq!(window.poll_fetch(PLENTY), None);
        fill(&mut window);
        take(&mut window, 2);
        assert_eq!(window.poll_fetch(PLENTY), None);
        take(&mut window, 1);
        assert_eq!(window.poll_fetch(PLENTY).unwrap().credit.count, 5);
    }

    #[test]
    fn one_and_zero_fetch_nothing_ahead() {
        let mut window = window(1, 0);
        fill(&mut window);
        assert_eq!(take(&mut window, 9).len(), 1);
        assert_eq!(window.poll_fetch(PLENTY), None);
    }

    #[test]
    fn a_frugal_window_fetches_only_what_is_awaited() {
        let mut window = window(5, 2);
        fill(&mut window);
        take(&mut window, 4);
        window.frugal = true;
        assert_eq!(window.poll_fetch(PLENTY), None);
        window.demand = 3;
        assert_eq!(window.poll_fetch(PLENTY).unwrap().credit.count, 2);
    }

    #[test]
    fn an_unset_count_follows_demand() {
        let mut window = Window::new(Prefetch::new(None).unwrap());
        assert_eq!(window.count_and_threshold(), (10, 5));
        window.appetite = 100;
        assert_eq!(window.count_and_threshold(), (200, 100));
    }

    #[test]
    fn without_budget_a_window_fetches_singly_while_it_keeps_little() {
        let mut window = window(5, 2);
        window.demand = 1;
        let mut large = held(1);
        large.ticket.weight = GUARANTEED_BYTES as u32;
        let ticket = large.ticket;
        for next in [held(0), large] {
            let fetch = window.poll_fetch(0).unwrap();
            assert_eq!(fetch.credit.bytes, 1);
            window.handle_fetch(fetch, vec![next], false);
            assert_eq!(window.poll_fetch(0), None);
            take(&mut window, 1);
        }
        assert!(window.poll_fetch(0).is_none() && window.is_starved(0));
        window.handle_settled(ticket);
        assert!(window.poll_fetch(0).is_some());
    }

    /// Releases a taken message and fetches it again.
    fn release(window: &mut Window, mut held: Held, allowance: usize) -> Vec<Tag> {
        window.handle_settled(held.ticket);
        window.handle_released(1);
        assert!(take(window, 1).is_empty());
        held.delivery_count = 2;
        window.handle_fetch(window.poll_fetch(allowance).unwrap(), vec![held], false)
    }

    #[test]
    fn released_messages_come_in_their_order_before_the_prefetched() {
        let mut window = window(5, 0);
        fill(&mut window);
        let [first, second, third] = take(&mut window, 3).try_into().unwrap();
        for held in [first, third, second] {
            assert!(release(&mut window, held, PLENTY).is_empty());
        }
        assert!(take(&mut window, 9).iter().map(|held| held.ticket.tag).eq(0..5));
    }

    #[test]
    fn a_release_without_budget_empties_the_window() {
        let mut window = window(3, 0);
        fill(&mut window);
        let first = take(&mut window, 1).remove(0);
        assert_eq!(release(&mut window, first, 0), [0, 1, 2]);
        assert_eq!(window.bytes(), 0);
    }

    proptest! {
        #![proptest_config(seeded(300))]

        #[test]
        fn gives_every_message_once_and_in_order(
            count in 1..6u32,
            steps in prop::collection::vec((0..6u8, 1..5usize), 0..80),
        ) {
            let mut window = window(count, count / 2);
            let mut broker: BTreeSet<Tag> = (0..1000).collect();
            let mut under_way = None;
            let mut given = Vec::new();
            for (step, n) in steps {
                match (step, under_way.take()) {
                    (0 | 1, Some((fetch, fetched))) => {
                        broker.extend(window.handle_fetch(fetch, fetched, false));
                    }
                    (0 | 1, None) => {
                        window.demand = n;
                        under_way = window.poll_fetch(PLENTY).map(|fetch| {
                            let tags = (0..fetch.credit.count).map(|_| broker.pop_first().unwrap());
                            (fetch, tags.map(held).collect())
                        });
                    }
                    (other, fetch) => {
                        under_way = fetch;
                        match other {
                            2 => broker.extend(window.give_back()),
                            3 => window.set_paused(n == 1),
                            _ => given.extend(take(&mut window, n).iter().map(|held| held.ticket)),
                        }
                    }
                }
            }
            prop_assert!(given.iter().map(|ticket| ticket.tag).eq(0..given.len() as Tag));
            given.into_iter().for_each(|ticket| window.handle_settled(ticket));
            window.give_back();
            prop_assert_eq!((window.bytes(), window.in_flight()), (0, 0));
        }
    }
}
