//! Turning one peer's bytes into messages.

use std::net::SocketAddr;

use bytes::{Bytes, BytesMut};
use prost_types::Timestamp;
use serde::Deserialize;
use tokio_util::codec::{Decoder, LengthDelimitedCodec};

use super::{
    Intake,
    incidents::{Incident, OVERSIZED, SPLIT, TRUNCATED},
};
use crate::{
    message::{Message, Value, new_message_id, time},
    provider::source::framing::{Frame, Lines, length_prefixed},
};

#[derive(Clone, Copy, Deserialize, PartialEq)]
#[serde(rename_all = "lowercase")]
pub enum Framing {
    Line,
    Length,
    /// All that comes until the end is one frame.
    Datagram,
}

pub struct Cutter<'a> {
    intake: &'a Intake,
    peer: SocketAddr,
    peer_text: String,
    codec: Codec,
    buffer: BytesMut,
    arrival: Timestamp,
    /// The last frame was a piece of a line.
    splitting: bool,
    ending: Option<Ending>,
    finished: bool,
}

enum Codec {
    Lines(Lines),
    Length(LengthDelimitedCodec),
    Whole,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Ending {
    /// The peer has sent all that it meant to.
    Clean,
    Broken,
}

impl<'a> Cutter<'a> {
    pub fn new(intake: &'a Intake, peer: SocketAddr) -> Self {
        let max_bytes = intake.settings.max_frame_bytes;
        let codec = match intake.settings.framing {
            Framing::Line => Codec::Lines(Lines::new(max_bytes, None)),
            Framing::Length => Codec::Length(length_prefixed(max_bytes)),
            Framing::Datagram => Codec::Whole,
        };
        Self {
            intake,
            peer,
            peer_text: SocketAddr::new(peer.ip().to_canonical(), peer.port()).to_string(),
            codec,
            buffer: BytesMut::new(),
            arrival: Timestamp::default(),
            splitting: false,
            ending: None,
            finished: false,
        }
    }

    /// For appending bytes that have arrived.
    pub fn buffer(&mut self) -> &mut BytesMut {
        &mut self.buffer
    }

    /// The next messages get the present time as their send time.
    pub fn note_arrival(&mut self) {
        self.arrival = time::timestamp(time::now_millis());
    }

    /// No more bytes will come.
    pub fn end(&mut self, ending: Ending) {
        self.ending = Some(ending);
    }

    pub fn is_in_mid_frame(&self) -> bool {
        !self.buffer.is_empty()
    }

    /// No more messages will come.
    pub fn is_finished(&self) -> bool {
        self.finished
    }

    fn note(&self, what: Incident) {
        self.intake.incidents.note(what, 1, Some(self.peer));
    }

    /// The next frame, and whether it is known to be whole.
    fn frame(&mut self) -> Option<(Frame, bool)> {
        let whole =
            |body: BytesMut| Frame { length: body.len(), body: body.freeze(), partial: false };
        let complete = match &mut self.codec {
            Codec::Lines(lines) => Ok(lines.next(&mut self.buffer)),
            Codec::Length(codec) => codec.decode(&mut self.buffer).map(|body| body.map(whole)),
            Codec::Whole if self.buffer.len() <= self.intake.settings.max_frame_bytes => Ok(None),
            Codec::Whole => Err(std::io::ErrorKind::InvalidData.into()),
        };
        let ending = match complete {
            Ok(Some(frame)) => return Some((frame, true)),
            Ok(None) => self.ending?,
            Err(_) => {
                self.note(OVERSIZED);
                self.finished = true;
                return None;
            }
        };
        let last = match &mut self.codec {
            Codec::Lines(lines) => lines.last(&mut self.buffer).map(|line| {
                let is_whole = line.partial || ending == Ending::Clean;
                (line, is_whole)
            }),
            Codec::Length(_) if self.buffer.is_empty() => None,
            Codec::Length(_) => Some((whole(self.buffer.split()), false)),
            Codec::Whole => Some((whole(self.buffer.split()), true)),
        };
        self.finished = self.buffer.is_empty();
        last
    }
}

/// `None` also while more bytes are needed.
impl Iterator for Cutter<'_> {
    type Item = Message;

    fn next(&mut self) -> Option<Message> {
        let (frame, is_whole) = if self.finished { None } else { self.frame() }?;
        if !std::mem::replace(&mut self.splitting, frame.partial) && frame.partial {
            self.note(SPLIT);
        }
        // A copy, since a slice would keep the whole buffer for as long as the message is held.
        let mut message =
            Frame { body: Bytes::copy_from_slice(&frame.body), ..frame }.into_message();
        (message.id, message.send_time) = (new_message_id(), Some(self.arrival));
        message.set_property("peer", Value::StringValue(self.peer_text.clone()));
        if !is_whole {
            self.note(TRUNCATED);
            message.set_property("truncated", Value::BoolValue(true));
        }
        Some(message)
    }
}
