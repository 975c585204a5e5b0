//! Rewrites frames that the broker passes on and the library cannot parse. No I/O.
//!
//! The library ends the whole connection at a short string that is not UTF-8, such as a binary
//! correlation id, and at headers that nest too deeply. One such message would stop every
//! subscription for good. So the former is percent-encoded here, and the latter becomes bytes.

use percent_encoding::{AsciiSet, CONTROLS, percent_encode};

use self::Field::{Fixed, Short, Table};

const METHOD: u8 = 1;
const CONTENT_HEADER: u8 = 2;
const BODY: u8 = 3;
const HEARTBEAT: u8 = 8;
/// Type, channel and size. A frame ends with one more byte.
const PREFIX: usize = 7;
/// The library refuses a larger one.
const MAX_FRAME_BYTES: usize = 16 << 20;
const MAX_NESTING: usize = 32;
const ESCAPED: &AsciiSet = &CONTROLS.add(b'%');
/// What a buffer shrinks back to.
const USUAL_CAPACITY: usize = 512 << 10;

#[derive(Clone, Copy)]
enum Field {
    Fixed(usize),
    Short,
    Table,
}

/// A message's properties, in the order of their flags.
const PROPERTIES: [Field; 14] = [
    Short,
    Short,
    Table,
    Fixed(1),
    Fixed(1),
    Short,
    Short,
    Short,
    Short,
    Fixed(8),
    Short,
    Short,
    Short,
    Short,
];

#[derive(Default)]
pub struct Mender {
    /// The start of a frame.
    partial: Vec<u8>,
    mended: Vec<u8>,
    /// How much of `mended` has been passed on.
    passed: usize,
}

impl Mender {
    pub fn handle_bytes(&mut self, bytes: &[u8]) {
        self.partial.extend_from_slice(bytes);
        let mut rest = &self.partial[..];
        while let Some(&[kind, _, _, a, b, c, d]) = rest.first_chunk::<PREFIX>() {
            let size = u32::from_be_bytes([a, b, c, d]) as usize;
            if size > MAX_FRAME_BYTES || ![METHOD, CONTENT_HEADER, BODY, HEARTBEAT].contains(&kind)
            {
                // Not this protocol, which the library will say.
                self.mended.extend_from_slice(std::mem::take(&mut rest));
                break;
            }
            let Some((frame, after)) = rest.split_at_checked(PREFIX + size + 1) else { break };
            let start = self.mended.len();
            if (Copier { from: frame, to: &mut self.mended }).frame(kind).is_none() {
                self.mended.truncate(start);
                self.mended.extend_from_slice(frame);
            }
            rest = after;
        }
        let used = self.partial.len() - rest.len();
        if used > 0 {
            self.partial.drain(..used);
            self.partial.shrink_to(USUAL_CAPACITY);
        }
    }

    /// Fills `buffer` as far as it can, and says how far.
    pub fn poll_bytes(&mut self, buffer: &mut [u8]) -> usize {
        let count = buffer.len().min(self.mended.len() - self.passed);
        buffer[..count].copy_from_slice(&self.mended[self.passed..][..count]);
        self.passed += count;
        if self.passed == self.mended.len() {
            self.passed = 0;
            self.mended.clear();
            self.mended.shrink_to(USUAL_CAPACITY);
        }
        count
    }
}

/// Its methods return `None` where the input is malformed.
struct Copier<'a, 'b> {
    from: &'a [u8],
    to: &'b mut Vec<u8>,
}

impl<'a> Copier<'a, '_> {
    fn frame(&mut self, kind: u8) -> Option<()> {
        self.copy(3)?;
        self.sized(|payload| {
            match kind {
                METHOD => payload.method()?,
                CONTENT_HEADER => payload.content_header()?,
                _ => {}
            }
            payload.copy(payload.from.len()).map(drop)
        })?;
        self.copy(1).map(drop)
    }

    fn method(&mut self) -> Option<()> {
        let fields: &[Field] = match self.copy(4)? {
            // basic.deliver, with a sender's routing key.
            [0, 60, 0, 60] => &[Short, Fixed(9), Short, Short],
            // connection.close and channel.close, whose text may be cut inside a character.
            [0, 10, 0, 50] | [0, 20, 0, 40] => &[Fixed(2), Short],
            _ => &[],
        };
        fields.iter().try_for_each(|&field| self.field(field))
    }

    fn content_header(&mut self) -> Option<()> {
        let flags = u16::from_be_bytes(*self.copy(14)?.last_chunk()?);
        let mut present = (0..).zip(PROPERTIES).filter(|(bit, _)| flags & (0x8000 >> bit) != 0);
        present.try_for_each(|(_, field)| self.field(field))
    }

    fn field(&mut self, field: Field) -> Option<()> {
        match field {
            Fixed(size) => self.copy(size).map(drop),
            Short => self.short_string(),
            Table => self.values(true, 0),
        }
    }

    fn short_string(&mut self) -> Option<()> {
        let size = self.take(1)?[0];
        let encoded;
        let mut text = self.take(size.into())?;
        // The library reads a zero byte, but could not write it into a dead letter.
        if str::from_utf8(text).is_err() || text.contains(&0) {
            encoded = percent_encode(text, ESCAPED).to_string();
            text = &encoded.as_bytes()[..encoded.len().min(u8::MAX.into())];
        }
        self.to.push(text.len() as u8);
        self.to.extend_from_slice(text);
        Some(())
    }

    /// A table if they are `named`, else an array.
    fn values(&mut self, named: bool, depth: usize) -> Option<()> {
        self.sized(|values| {
            while !values.from.is_empty() {
                if named {
                    values.short_string()?;
                }
                values.value(depth)?;
            }
            Some(())
        })
    }

    fn value(&mut self, depth: usize) -> Option<()> {
        let kind = match self.take(1)?[0] {
            b'F' | b'A' if depth == MAX_NESTING => b'x',
            kind => kind,
        };
        self.to.push(kind);
        let size = match kind {
            b'F' | b'A' => return self.values(kind == b'F', depth + 1),
            b'S' | b'x' => u32::from_be_bytes(*self.copy(4)?.first_chunk()?) as usize,
            b'V' => 0,
            b't' | b'b' | b'B' => 1,
            b's' | b'u' | b'U' => 2,
            b'I' | b'i' | b'f' => 4,
            b'D' => 5,
            b'l' | b'L' | b'd' | b'T' => 8,
            _ => return None,
        };
        self.copy(size).map(drop)
    }

    /// Copies something that follows its size, which may change.
    fn sized(&mut self, copy: impl FnOnce(&mut Copier<'a, '_>) -> Option<()>) -> Option<()> {
        let size = u32::from_be_bytes(*self.copy(4)?.first_chunk()?);
        let (from, start) = (self.take(size as usize)?, self.to.len());
        copy(&mut Copier { from, to: self.to })?;
        let size = (self.to.len() - start) as u32;
        self.to[start - 4..start].copy_from_slice(&size.to_be_bytes());
        Some(())
    }

    fn copy(&mut self, count: usize) -> Option<&'a [u8]> {
        self.take(count).inspect(|bytes| self.to.extend_from_slice(bytes))
    }

    fn take(&mut self, count: usize) -> Option<&'a [u8]> {
        self.from.split_off(..count)
    }
}
