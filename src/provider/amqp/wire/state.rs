//! The books of one session and its links. No I/O: frames come as arguments and go into a queue.

use std::{collections::VecDeque, mem};

use bytes::Bytes;
use fe2o3_amqp::{
    frames::amqp::{Frame, FrameBody},
    types::{
        definitions::{Handle, Role},
        messaging::DeliveryState,
        performatives::{Attach, Begin, Detach, Disposition, End, Flow, Transfer},
    },
};
use rustc_hash::FxHashMap;
use tokio::sync::{mpsc, oneshot};

use super::fault;
use crate::error::{Error, Reason, Result};

/// Link credit is our only flow control.
const WINDOW: u32 = i32::MAX as u32;

pub type Answer = oneshot::Sender<Result<Option<DeliveryState>>>;

pub struct State {
    channel: u16,
    out: mpsc::UnboundedSender<Frame>,
    payload_bytes: usize,
    /// We have sent `End`, and may send no more.
    ended: bool,
    /// The broker is done with the session.
    pub gone: bool,
    next_incoming: u32,
    next_outgoing: u32,
    /// The first transfer that the broker's window does not take.
    window_end: u32,
    beyond_window: VecDeque<FrameBody>,
    next_delivery: u32,
    /// What we sent, by delivery id, with its link.
    unsettled: FxHashMap<u32, (usize, Answer)>,
    /// By our handle.
    pub links: Vec<Link>,
    by_their_handle: FxHashMap<u32, usize>,
    name: String,
}

#[derive(Default)]
pub struct Link {
    pub theirs: Option<Attach>,
    pub failure: Option<Error>,
    receives: bool,
    /// Nothing refers to its handle any more.
    pub abandoned: bool,
    /// The protocol's delivery-count, and the value at which credit runs out.
    pub count: u32,
    pub limit: u32,
    /// The broker has used up the credit for lack of messages.
    pub ran_dry: bool,
    pub inbox: Vec<Delivery>,
    /// The bytes that may still arrive. Later deliveries keep no payload, and are `spilled`.
    pub room: usize,
    pub spilled: Vec<u32>,
    /// Nobody has been woken by a spill since the last grant.
    pub spill_is_news: bool,
    /// A larger delivery keeps no payload.
    pub largest: usize,
    partial: Option<Partial>,
}

pub struct Delivery {
    pub id: u32,
    /// `None` if it was too large.
    pub payload: Option<Bytes>,
}

struct Partial {
    id: u32,
    size: usize,
    parts: Vec<Bytes>,
}

/// How far serial number `to` is ahead of `from`.
pub fn ahead(from: u32, to: u32) -> u32 {
    to.wrapping_sub(from).cast_signed().max(0).cast_unsigned()
}

impl State {
    pub fn begin(channel: u16, out: mpsc::UnboundedSender<Frame>, payload_bytes: usize) -> Self {
        let state = Self {
            channel,
            out,
            payload_bytes,
            ended: false,
            gone: false,
            next_incoming: 0,
            next_outgoing: 0,
            window_end: 0,
            beyond_window: VecDeque::new(),
            next_delivery: 0,
            unsettled: FxHashMap::default(),
            links: Vec::new(),
            by_their_handle: FxHashMap::default(),
            name: crate::message::random_token(),
        };
        state.emit(FrameBody::Begin(Begin {
            remote_channel: None,
            next_outgoing_id: 0,
            incoming_window: WINDOW,
            outgoing_window: WINDOW,
            handle_max: Handle::default(),
            offered_capabilities: None,
            desired_capabilities: None,
            properties: None,
        }));
        state
    }

    pub fn emit(&self, body: FrameBody) {
        if !self.ended {
            let _ = self.out.send(Frame::new(self.channel, body));
        }
    }

    /// Names and numbers the link, and returns its handle.
    pub fn attach(&mut self, mut attach: Attach) -> usize {
        let in_use = |handle| self.by_their_handle.values().any(|&other| other == handle);
        let free = (0..self.links.len()).find(|&at| self.links[at].abandoned && !in_use(at));
        let handle = free.unwrap_or(self.links.len());
        self.links.resize_with(self.links.len().max(handle + 1), Link::default);
        (attach.name, attach.handle) = (format!("{}-{handle}", self.name), Handle(handle as u32));
        let (receives, failure) = (attach.role == Role::Receiver, self.ended.then(detached));
        self.links[handle] = Link { receives, failure, ..Link::default() };
        self.emit(FrameBody::Attach(attach));
        handle
    }

    /// Tells the broker the link's credit.
    pub fn flow(&self, handle: usize, drain: bool) {
        let Link { count, limit, .. } = self.links[handle];
        self.emit(FrameBody::Flow(Flow {
            next_incoming_id: Some(self.next_incoming),
            incoming_window: WINDOW,
            next_outgoing_id: self.next_outgoing,
            outgoing_window: WINDOW,
            handle: Some(Handle(handle as u32)),
            delivery_count: Some(count),
            link_credit: Some(ahead(count, limit)),
            available: None,
            drain,
            echo: false,
            properties: None,
        }));
    }

    /// Sends one message on a link that has credit.
    pub fn transfer(
        &mut self,
        handle: usize,
        mut payload: Bytes,
        state: Option<DeliveryState>,
        answer: Answer,
    ) {
        let id = self.next_delivery;
        self.next_delivery = id.wrapping_add(1);
        self.links[handle].count = self.links[handle].count.wrapping_add(1);
        self.unsettled.insert(id, (handle, answer));
        loop {
            let part = payload.split_to(payload.len().min(self.payload_bytes));
            let performative = Transfer {
                handle: Handle(handle as u32),
                delivery_id: Some(id),
                delivery_tag: Some(id.to_be_bytes().to_vec().into()),
                message_format: Some(0),
                settled: Some(false),
                more: !payload.is_empty(),
                rcv_settle_mode: None,
                state: state.clone(),
                resume: false,
                aborted: false,
                batchable: false,
            };
            self.beyond_window.push_back(FrameBody::Transfer { performative, payload: part });
            if payload.is_empty() {
                return self.fill_window();
            }
        }
    }

    fn fill_window(&mut self) {
        while ahead(self.next_outgoing, self.window_end) > 0
            && let Some(transfer) = self.beyond_window.pop_front()
        {
            self.next_outgoing = self.next_outgoing.wrapping_add(1);
            self.emit(transfer);
        }
    }

    pub fn detach(&mut self, handle: usize, cause: &Error) {
        if self.links[handle].failure.is_some() {
            return;
        }
        let own = Handle(handle as u32);
        self.beyond_window.retain(
            |body| !matches!(body, FrameBody::Transfer { performative, .. } if performative.handle == own),
        );
        self.emit(FrameBody::Detach(Detach { handle: own, closed: true, error: None }));
        self.links[handle].failure = Some(cause.clone());
        for (_, (_, answer)) in self.unsettled.extract_if(|_, (link, _)| *link == handle) {
            let _ = answer.send(Err(cause.clone()));
        }
    }

    /// Closes the links first, since only then does Artemis remove their temporary queues.
    pub fn end(&mut self) {
        (0..self.links.len()).for_each(|handle| self.detach(handle, &detached()));
        self.emit(FrameBody::End(End { error: None }));
        self.ended = true;
    }

    /// The broker has ended the session, or the connection is lost.
    pub fn fail(&mut self, cause: &Error) {
        (self.ended, self.gone) = (true, true);
        (0..self.links.len()).for_each(|handle| self.detach(handle, cause));
    }

    pub fn handle(&mut self, body: FrameBody) {
        match body {
            FrameBody::Begin(begin) => {
                self.next_incoming = begin.next_outgoing_id;
                self.window_end = begin.incoming_window.min(WINDOW);
            }
            FrameBody::Attach(attach) => self.handle_attach(attach),
            FrameBody::Flow(flow) => self.handle_flow(flow),
            FrameBody::Transfer { performative, payload } => {
                self.next_incoming = self.next_incoming.wrapping_add(1);
                if let Some(&handle) = self.by_their_handle.get(&performative.handle.0) {
                    self.links[handle].handle_transfer(&performative, payload);
                }
            }
            FrameBody::Disposition(disposition) => self.handle_disposition(disposition),
            FrameBody::Detach(detach) => {
                if let Some(handle) = self.by_their_handle.remove(&detach.handle.0) {
                    self.detach(handle, &fault("detach", detach.error));
                }
            }
            FrameBody::End(end) => {
                self.emit(FrameBody::End(End { error: None }));
                self.fail(&fault("end", end.error));
            }
            FrameBody::Open(_) | FrameBody::Close(_) | FrameBody::Empty => {}
        }
    }

    fn handle_attach(&mut self, attach: Attach) {
        let ours = attach.name.rsplit('-').next().and_then(|handle| handle.parse().ok());
        let Some(handle) = ours.filter(|&handle: &usize| handle < self.links.len()) else { return };
        self.by_their_handle.insert(attach.handle.0, handle);
        let link = &mut self.links[handle];
        if link.receives {
            link.count = attach.initial_delivery_count.unwrap_or(0);
            link.limit = link.count;
        }
        // With no terminus it is a refusal, whose reason follows in a detach.
        let accepted =
            if link.receives { attach.source.is_some() } else { attach.target.is_some() };
        link.theirs = accepted.then_some(attach);
    }

    fn handle_flow(&mut self, flow: Flow) {
        let window = flow.incoming_window.min(WINDOW);
        self.window_end = flow.next_incoming_id.unwrap_or(0).wrapping_add(window);
        self.fill_window();
        let Some(&handle) = flow.handle.and_then(|theirs| self.by_their_handle.get(&theirs.0))
        else {
            return;
        };
        let link = &mut self.links[handle];
        if !link.receives {
            let credit = flow.link_credit.unwrap_or(0).min(WINDOW);
            link.limit = flow.delivery_count.unwrap_or(0).wrapping_add(credit);
            if flow.drain {
                link.count = link.count.wrapping_add(ahead(link.count, link.limit));
            }
        } else if let Some(count) = flow.delivery_count
            && flow.drain
            && ahead(link.count, count) > 0
        {
            (link.count, link.ran_dry) = (count, true);
        }
        if (flow.echo || flow.drain && !link.receives) && link.failure.is_none() {
            self.flow(handle, flow.drain);
        }
    }

    fn handle_disposition(&mut self, disposition: Disposition) {
        let Disposition { role, first, last, settled, state, .. } = disposition;
        if role != Role::Receiver || !settled {
            return;
        }
        for offset in 0..=ahead(first, last.unwrap_or(first)) {
            if let Some((_, answer)) = self.unsettled.remove(&first.wrapping_add(offset)) {
                let _ = answer.send(Ok(state.clone()));
            }
        }
    }
}

impl Link {
    fn handle_transfer(&mut self, transfer: &Transfer, payload: Bytes) {
        let id = transfer.delivery_id.unwrap_or(0);
        let mut partial = self.partial.take().unwrap_or(Partial { id, size: 0, parts: Vec::new() });
        partial.size += payload.len();
        let wanted = self.room > 0 && self.spilled.is_empty();
        if wanted && partial.size <= self.largest {
            partial.parts.push(payload);
        } else {
            partial.parts.clear();
        }
        if transfer.more && !transfer.aborted {
            self.partial = Some(partial);
            return;
        }
        self.count = self.count.wrapping_add(1);
        if transfer.aborted {
            return;
        }
        let Partial { id, size, mut parts } = partial;
        let whole = parts.iter().map(Bytes::len).sum::<usize>() == size;
        if size > self.largest && wanted {
            self.inbox.push(Delivery { id, payload: None });
        } else if !wanted || !whole {
            self.spilled.push(id);
        } else {
            self.room = self.room.saturating_sub(size);
            let payload = match &mut parts[..] {
                [only] => mem::take(only),
                _ => parts.concat().into(),
            };
            self.inbox.push(Delivery { id, payload: Some(payload) });
        }
    }
}

fn detached() -> Error {
    Reason::BrokerUnavailable.because("the link to the broker is closed")
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::testing::seeded;

    const LARGEST: usize = 900;

    proptest! {
        #![proptest_config(seeded(128))]

        #[test]
        fn deliveries_arrive_whole_until_the_room_is_full_and_then_all_spill(
            sizes in prop::collection::vec(1..1000usize, 1..20),
            room in 1..5000usize,
        ) {
            let (out, mut frames) = mpsc::unbounded_channel();
            let mut sender = State::begin(0, out, 100);
            sender.window_end = WINDOW;
            sender.links.push(Link::default());
            let payload = |id: u32| Bytes::from(vec![id as u8; sizes[id as usize]]);
            for id in 0..sizes.len() as u32 {
                sender.transfer(0, payload(id), None, oneshot::channel().0);
            }
            let mut link = Link { room, largest: LARGEST, ..Link::default() };
            while let Ok(frame) = frames.try_recv() {
                if let FrameBody::Transfer { performative, payload } = frame.body {
                    link.handle_transfer(&performative, payload);
                }
            }
            let ids = link.inbox.iter().map(|delivery| delivery.id).chain(link.spilled.clone());
            prop_assert!(ids.eq(0..link.count) && link.count == sizes.len() as u32);
            let mut kept = 0;
            for Delivery { id, payload: arrived } in link.inbox {
                prop_assert!(kept < room);
                prop_assert_eq!(&arrived, &Some(payload(id)).filter(|sent| sent.len() <= LARGEST));
                kept += arrived.map_or(0, |arrived| arrived.len());
            }
            prop_assert!(link.spilled.is_empty() || kept >= room);
        }
    }
}
