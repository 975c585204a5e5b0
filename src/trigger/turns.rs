//! Lets one job at a time work on a history key or a join key. No I/O.
//!
//! A job queues for all of its keys when it arrives, so it only ever waits for earlier jobs, as
//! it does in its lane. That rules out deadlock.

use std::collections::{VecDeque, hash_map::Entry};

use rustc_hash::FxHashMap;

/// Keys are hashes: a collision only makes two jobs take turns needlessly.
#[derive(Default)]
pub struct Turns(FxHashMap<u64, Queue>);

struct Queue {
    first: u64,
    behind: VecDeque<u64>,
}

impl Turns {
    pub fn is_free(&self, key: u64) -> bool {
        !self.0.contains_key(&key)
    }

    pub fn join(&mut self, key: u64, number: u64) {
        match self.0.entry(key) {
            Entry::Occupied(queue) => queue.into_mut().behind.push_back(number),
            Entry::Vacant(free) => {
                free.insert(Queue { first: number, behind: VecDeque::new() });
            }
        }
    }

    pub fn is_first(&self, key: u64, number: u64) -> bool {
        self.0.get(&key).is_some_and(|queue| queue.first == number)
    }

    /// Returns the job whose turn it has now become.
    pub fn leave(&mut self, key: u64, number: u64) -> Option<u64> {
        let Entry::Occupied(mut entry) = self.0.entry(key) else { return None };
        let queue = entry.get_mut();
        if queue.first != number {
            queue.behind.retain(|&waiting| waiting != number);
            return None;
        }
        let next = queue.behind.pop_front();
        match next {
            Some(next) => queue.first = next,
            None => drop(entry.remove()),
        }
        next
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn turns_pass_in_order_and_skip_those_who_left() {
        let mut turns = Turns::default();
        (1..=3).for_each(|number| turns.join(7, number));
        assert!(turns.is_first(7, 1) && !turns.is_first(7, 3));
        assert_eq!([2, 1, 3].map(|number| turns.leave(7, number)), [None, Some(3), None]);
        assert!(turns.is_free(7));
    }
}
