//! The messages that have been read from peers, oldest first, up to a number of bytes.

use std::{
    collections::{HashMap, VecDeque, hash_map::Entry},
    net::SocketAddr,
};

use parking_lot::Mutex;
use tokio::sync::{Notify, Semaphore};

use crate::{message::Message, provider::Credit};

pub struct Inbox {
    capacity: usize,
    /// Fair, so that a peer that waits gets in before another's next batch.
    room: Semaphore,
    state: Mutex<State>,
    filled: Notify,
}

#[derive(Default)]
struct State {
    batches: VecDeque<Batch>,
    /// The room that each peer which cannot be made to wait has taken.
    shares: HashMap<SocketAddr, usize>,
}

struct Batch {
    messages: std::vec::IntoIter<Message>,
    room: usize,
    /// Whose share it counts against.
    peer: Option<SocketAddr>,
}

impl Inbox {
    /// `capacity` fits 32 bits.
    pub fn new(capacity: usize) -> Self {
        let room = Semaphore::new(capacity);
        Self { capacity, room, state: Mutex::default(), filled: Notify::new() }
    }

    /// Waits for room, in turn. Not cancel-safe.
    pub async fn put(&self, messages: Vec<Message>) {
        if messages.is_empty() {
            return;
        }
        let room = messages.iter().map(Message::weight).sum::<usize>().min(self.capacity);
        self.room.acquire_many(room as u32).await.into_iter().for_each(|taken| taken.forget());
        self.state.lock().batches.push_back(Batch::new(messages, room, None));
        self.filled.notify_one();
    }

    /// Takes the message unless the peer holds more than is free, which leaves room for others.
    pub fn offer(&self, peer: SocketAddr, message: Message) -> bool {
        let (room, mut state) = (message.weight().min(self.capacity), self.state.lock());
        if state.shares.get(&peer).is_some_and(|&share| share > self.room.available_permits()) {
            return false;
        }
        let Ok(taken) = self.room.try_acquire_many(room as u32) else { return false };
        taken.forget();
        *state.shares.entry(peer).or_default() += room;
        state.batches.push_back(Batch::new(vec![message], room, Some(peer)));
        self.filled.notify_one();
        true
    }

    pub fn put_first(&self, messages: Vec<Message>) {
        self.state.lock().batches.push_front(Batch::new(messages, 0, None));
    }

    pub fn take(&self, credit: Credit) -> Vec<Message> {
        let (mut taken, mut left, mut freed) = (Vec::new(), Some(credit), 0);
        let State { batches, shares } = &mut *self.state.lock();
        while let Some((credit, batch)) = left.zip(batches.front_mut()) {
            if let Some(message) = batch.messages.next() {
                left = credit.after(message.weight());
                taken.push(message);
            }
            let Some(spent) = batches.pop_front_if(|batch| batch.messages.len() == 0) else {
                continue;
            };
            freed += spent.room;
            if let Some(Entry::Occupied(mut share)) = spent.peer.map(|peer| shares.entry(peer)) {
                *share.get_mut() -= spent.room;
                if *share.get() == 0 {
                    share.remove();
                }
            }
        }
        self.room.add_permits(freed);
        taken
    }

    /// Waits until there may be something to take. For one waiter. Cancel-safe.
    pub async fn filled(&self) {
        if self.state.lock().batches.is_empty() {
            self.filled.notified().await;
        }
    }
}

impl Batch {
    fn new(messages: Vec<Message>, room: usize, peer: Option<SocketAddr>) -> Self {
        Self { messages: messages.into_iter(), room, peer }
    }
}
