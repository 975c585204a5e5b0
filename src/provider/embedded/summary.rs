//! A segment without its payloads: all that recovery needs, in a few bytes a record.
//!
//! Each record is four varints: the gap before it, its length, the step in sequence, and the length
//! of the note that follows, which is 0 to repeat the previous one.

use std::ops::Range;

use prost::encoding::{decode_varint, encode_varint};

use super::record::Slot;

#[derive(Default)]
pub struct Summary {
    bytes: Vec<u8>,
    last: Slot,
    last_note: Range<usize>,
}

impl Summary {
    /// A finished summary, to be read only.
    pub fn from_bytes(bytes: Vec<u8>) -> Self {
        Self { bytes, ..Self::default() }
    }

    pub fn bytes(&self) -> &[u8] {
        &self.bytes
    }

    pub fn push(&mut self, slot: Slot, note: &[u8]) {
        if note.is_empty() {
            return;
        }
        encode_varint((slot.offset - self.last.end()).into(), &mut self.bytes);
        encode_varint(slot.len.into(), &mut self.bytes);
        encode_varint(slot.sequence.wrapping_sub(self.last.sequence), &mut self.bytes);
        self.last = slot;
        if self.bytes[self.last_note.clone()] == *note {
            self.bytes.push(0);
        } else {
            encode_varint(note.len() as u64, &mut self.bytes);
            self.last_note = self.bytes.len()..self.bytes.len() + note.len();
            self.bytes.extend_from_slice(note);
        }
    }

    pub fn notes(&self) -> impl Iterator<Item = (Slot, &[u8])> {
        let (mut rest, mut slot, mut note) = (&self.bytes[..], Slot::default(), &[][..]);
        std::iter::from_fn(move || {
            let mut number = || decode_varint(&mut rest).ok();
            slot = Slot {
                offset: slot.end() + number()? as u32,
                len: number()? as u32,
                sequence: slot.sequence.wrapping_add(number()?),
            };
            if let note_len @ 1.. = number()? {
                (note, rest) = rest.split_at_checked(note_len as usize)?;
            }
            Some((slot, note))
        })
    }
}
