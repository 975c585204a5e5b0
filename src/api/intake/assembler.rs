//! Cutting a call's bytes into requests. No I/O.

use std::mem;

use bytes::{Buf, Bytes};

use super::unreadable;
use crate::error::{Reason, Result};

/// A flag for compression, and the length in 4 bytes, big-endian.
pub const PREFIX: usize = 5;
/// Memory follows the bytes that have come, not the length that was announced.
const GROWTH: usize = 4;

pub struct Assembler {
    max_bytes: usize,
    partial: Vec<u8>,
}

impl Assembler {
    pub fn new(max_bytes: usize) -> Self {
        Self { max_bytes, partial: Vec::new() }
    }

    /// Takes bytes up to the end of a request, and returns that with its prefix if it is whole.
    pub fn take_from(&mut self, data: &mut Bytes) -> Result<Option<Bytes>> {
        let mut start = self.partial.iter().chain(&data[..]).copied();
        let size = match [(); PREFIX].map(|()| start.next()) {
            [Some(0), Some(a), Some(b), Some(c), Some(d)] => {
                PREFIX + self.check(u32::from_be_bytes([a, b, c, d]) as usize)?
            }
            [Some(1..), ..] => return Err(unreadable("it is compressed")),
            _ => PREFIX,
        };
        let count = data.len().min(size - self.partial.len());
        let filled = self.partial.len() + count;
        if filled > self.partial.capacity() {
            self.partial.reserve_exact(size.min(GROWTH * filled) - self.partial.len());
        }
        self.partial.extend_from_slice(&data[..count]);
        data.advance(count);
        Ok((filled == size).then(|| mem::take(&mut self.partial).into()))
    }

    pub fn finish(&self) -> Result<()> {
        if self.partial.is_empty() { Ok(()) } else { Err(unreadable("it is cut short")) }
    }

    fn check(&self, length: usize) -> Result<usize> {
        if length <= self.max_bytes {
            return Ok(length);
        }
        Err(Reason::LimitExceeded.because(format!(
            "the request has {length} bytes, over the limit of {}; send less at once, and a large \
             body with SendStream",
            self.max_bytes
        )))
    }
}
