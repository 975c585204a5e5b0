use crc_fast::{CrcAlgorithm, Digest};

use crate::error::{Reason, Result};

/// A checksum is kept for the end of each block. It covers the body from byte 0, so a reader can
/// start at any block and still arrive at the checksum of the whole.
pub const BLOCK_BYTES: u64 = 64 << 10;

/// The first `size` bytes of a body.
#[derive(Clone, Copy, PartialEq, Eq, prost::Message)]
pub struct Extent {
    #[prost(uint64, tag = "1")]
    pub size: u64,
    #[prost(fixed32, tag = "2")]
    pub crc32c: u32,
}

impl Extent {
    pub fn of(data: &[u8]) -> Self {
        Self::default().followed_by(data)
    }

    pub fn followed_by(self, data: &[u8]) -> Self {
        let mut digest =
            Digest::new_with_init_state(CrcAlgorithm::Crc32Iscsi, (!self.crc32c).into());
        digest.update(data);
        Self { size: self.size + data.len() as u64, crc32c: digest.finalize() as u32 }
    }

    /// Grows by `data`, and adds the checksum of each block that it completes.
    pub(super) fn grow(&mut self, mut data: &[u8], checksums: &mut Vec<u32>) {
        while !data.is_empty() {
            let room = (BLOCK_BYTES - self.size % BLOCK_BYTES) as usize;
            let (part, rest) = data.split_at(room.min(data.len()));
            *self = self.followed_by(part);
            if part.len() == room {
                checksums.push(self.crc32c);
            }
            data = rest;
        }
    }

    /// Compares with the checksum that a sender gave, if it gave one.
    pub fn verify(self, claimed: Option<u32>) -> Result<()> {
        let Some(claimed) = claimed.filter(|&claimed| claimed != self.crc32c) else {
            return Ok(());
        };
        let message = format!(
            "the {} bytes received have the CRC32C {:#010x}, not {claimed:#010x}; the upload is \
             discarded, so send it again from the start",
            self.size, self.crc32c
        );
        Err(Reason::ChecksumMismatch.because(message).at("finish.crc32c"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_checksum_continues_from_any_split() {
        let text = b"123456789";
        for split in 0..=text.len() {
            let extent = Extent::of(&text[..split]).followed_by(&text[split..]);
            assert_eq!(extent, Extent { size: 9, crc32c: 0xe306_9283 });
        }
    }
}
