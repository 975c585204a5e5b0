//! Cutting a run of bytes into messages.

use std::io;

use bytes::{Bytes, BytesMut};
use regex::bytes::Regex;
use tokio_util::codec::{Decoder, LengthDelimitedCodec};

use crate::message::{Message, Value};

/// True on every piece of an overlong entry but its last.
pub const PARTIAL: &str = "partial";
/// How much of a line decides whether it starts an entry.
const HEAD_BYTES: usize = 256;
const CRLF_BYTES: usize = 2;

#[derive(Debug, PartialEq)]
pub struct Frame {
    /// The first of the bytes that it took; the rest are its line ending.
    pub body: Bytes,
    /// How many bytes it took.
    pub length: usize,
    /// The next frame continues it.
    pub partial: bool,
}

/// Entries that end with LF or CRLF. Every byte is in a frame, and where frames end does not depend
/// on how the bytes arrive.
#[derive(Clone)]
pub struct Lines {
    max_bytes: usize,
    entry_start: Option<Regex>,
    /// Where the line being looked at begins. The lines before it belong to the entry.
    line: usize,
    /// That line has no end before this.
    searched: usize,
}

/// Frames that follow their length, in 4 bytes, big-endian. One that is too long is an error.
pub fn length_prefixed(max_bytes: usize) -> LengthDelimitedCodec {
    LengthDelimitedCodec::builder().max_frame_length(max_bytes).new_codec()
}

impl Frame {
    /// It still lacks an id and a send time.
    pub fn into_message(self) -> Message {
        let mut message = Message { body: self.body, ..Default::default() };
        if self.partial {
            message.set_property(PARTIAL, Value::BoolValue(true));
        }
        message
    }
}

impl Lines {
    /// An entry over `max_bytes` comes in pieces of that size. With `entry_start`, a line that does
    /// not match it belongs to the entry before.
    pub fn new(max_bytes: usize, entry_start: Option<Regex>) -> Self {
        Self { max_bytes: max_bytes.max(1), entry_start, line: 0, searched: 0 }
    }

    /// The next frame that is known to be complete. Between calls, `buffer` may only grow.
    pub fn next(&mut self, buffer: &mut BytesMut) -> Option<Frame> {
        loop {
            let seen = &buffer[..buffer.len().min(self.max_bytes + CRLF_BYTES + HEAD_BYTES)];
            let end = memchr::memchr(b'\n', &seen[self.searched..]).map(|n| self.searched + n + 1);
            let line = &seen[self.line..end.unwrap_or(seen.len())];
            if self.line > 0 {
                if end.is_none() && line.len() < HEAD_BYTES {
                    return None;
                }
                if self.starts_entry(line) {
                    return Some(self.cut(buffer, self.line));
                }
            }
            match end {
                Some(end) if self.entry_start.is_some() && self.fits(&seen[..end]) => {
                    (self.line, self.searched) = (end, end);
                }
                Some(end) => return Some(self.cut(buffer, end)),
                None if seen.len() < self.max_bytes + CRLF_BYTES => {
                    self.searched = seen.len();
                    return None;
                }
                None => return Some(self.cut(buffer, seen.len())),
            }
        }
    }

    /// The next frame, given that no more bytes will come.
    pub fn last(&mut self, buffer: &mut BytesMut) -> Option<Frame> {
        self.next(buffer).or_else(|| {
            let unended = &buffer[self.line..];
            let apart = self.line > 0 && !unended.is_empty() && self.starts_entry(unended);
            let length = if apart { self.line } else { buffer.len() };
            (length > 0).then(|| self.cut(buffer, length))
        })
    }

    /// Forgets the buffer, so that another can be given.
    pub fn reset(&mut self) {
        (self.line, self.searched) = (0, 0);
    }

    fn starts_entry(&self, line: &[u8]) -> bool {
        let head = without_ending(&line[..line.len().min(HEAD_BYTES)]);
        self.entry_start.as_ref().is_none_or(|start| start.is_match(head))
    }

    fn fits(&self, entry: &[u8]) -> bool {
        without_ending(entry).len() <= self.max_bytes
    }

    /// Takes an entry of this length, or as much of it as fits.
    fn cut(&mut self, buffer: &mut BytesMut, length: usize) -> Frame {
        self.reset();
        let size = without_ending(&buffer[..length]).len();
        let partial = size > self.max_bytes;
        let length = if partial { self.max_bytes } else { length };
        let mut body = buffer.split_to(length).freeze();
        body.truncate(size);
        Frame { body, length, partial }
    }
}

impl Decoder for Lines {
    type Item = Frame;
    type Error = io::Error;

    fn decode(&mut self, buffer: &mut BytesMut) -> io::Result<Option<Frame>> {
        Ok(self.next(buffer))
    }

    fn decode_eof(&mut self, buffer: &mut BytesMut) -> io::Result<Option<Frame>> {
        Ok(self.last(buffer))
    }
}

fn without_ending(line: &[u8]) -> &[u8] {
    line.strip_suffix(b"\n").map_or(line, |line| line.strip_suffix(b"\r").unwrap_or(line))
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;

    fn frames(mut lines: Lines, input: &[u8], chunk: usize) -> Vec<Frame> {
        let (mut buffer, mut frames) = (BytesMut::new(), Vec::new());
        for chunk in input.chunks(chunk) {
            buffer.extend_from_slice(chunk);
            frames.extend(std::iter::from_fn(|| lines.next(&mut buffer)));
            assert!(buffer.len() < lines.max_bytes + CRLF_BYTES + HEAD_BYTES);
        }
        frames.extend(std::iter::from_fn(|| lines.last(&mut buffer)));
        frames
    }

    fn bodies(lines: Lines, input: &[u8]) -> Vec<Bytes> {
        frames(lines, input, 1).into_iter().map(|frame| frame.body).collect()
    }

    #[test]
    fn only_the_line_ending_is_taken_off() {
        let found = bodies(Lines::new(4, None), b"a\r\n\n\xff\rb\nfour\r\nlast\r");
        assert_eq!(found, [&b"a"[..], b"", b"\xff\rb", b"four", b"last", b"\r"]);
    }

    #[test]
    fn lines_that_start_no_entry_join_the_one_before() {
        let lines = Lines::new(100, Regex::new(r"^\d").ok());
        let found = bodies(lines, b" stray\n1 boom\r\n at a\r\n\n at b\n2 fine\n3 cut");
        assert_eq!(found, [" stray", "1 boom\r\n at a\r\n\n at b", "2 fine", "3 cut"]);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn every_byte_is_in_a_frame_however_the_bytes_arrive(
            runs in prop::collection::vec(
                (prop::sample::select(&b"\n\n\r1 \xff"[..]), prop_oneof![9 => 1..3usize, 1 => 250..260usize]),
                0..40,
            ),
            max_bytes in prop_oneof![1..8usize, 250..600usize],
            chunk in 1..300usize,
            multiline: bool,
        ) {
            let input: Vec<u8> = runs.iter().flat_map(|&(byte, count)| vec![byte; count]).collect();
            let lines = Lines::new(max_bytes, Regex::new("^1").ok().filter(|_| multiline));
            let whole = frames(lines.clone(), &input, usize::MAX);
            prop_assert_eq!(&whole, &frames(lines, &input, chunk));
            let mut rest = &input[..];
            for Frame { body, length, partial } in whole {
                let (taken, after) = rest.split_at(length);
                prop_assert_eq!(&body[..], if partial { taken } else { without_ending(taken) });
                prop_assert!(body.len() <= max_bytes && (!partial || body.len() == max_bytes));
                prop_assert!(multiline || !body.contains(&b'\n'));
                prop_assert!(partial || taken.ends_with(b"\n") || after.is_empty());
                rest = after;
            }
            prop_assert!(rest.is_empty());
        }
    }
}
