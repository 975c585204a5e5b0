//! The large body that every contestant streams, served from memory.

use std::{
    fs::File,
    io::{self, BufWriter, Write},
    path::Path,
    pin::Pin,
    task::{Context, Poll},
};

use anyhow::{Result, ensure};
use bytes::Bytes;
use crc_fast::{CrcAlgorithm, Digest};
use rand::{RngExt, SeedableRng, rngs::StdRng};
use tokio::io::{AsyncRead, ReadBuf};

use crate::measure::Amount;

pub const CHUNK_BYTES: u64 = 1 << 20;
/// A prime, so that chunks out of place change the checksum.
const DISTINCT_CHUNKS: u64 = 7;

#[derive(Clone)]
pub struct Body {
    pool: Bytes,
    pub chunks: u64,
    pub crc32c: u32,
}

impl Body {
    pub fn new(chunks: u64) -> Self {
        let mut pool = vec![0u8; (DISTINCT_CHUNKS * CHUNK_BYTES) as usize];
        StdRng::seed_from_u64(0).fill(&mut pool[..]);
        let body = Self { pool: pool.into(), chunks, crc32c: 0 };
        let mut sum = Checksum::default();
        (0..chunks).for_each(|index| sum.update(&body.chunk(index)));
        Self { crc32c: sum.crc32c(), ..body }
    }

    pub fn chunk(&self, index: u64) -> Bytes {
        let start = index % DISTINCT_CHUNKS * CHUNK_BYTES;
        self.pool.slice(start as usize..(start + CHUNK_BYTES) as usize)
    }

    pub fn size(&self) -> u64 {
        self.chunks * CHUNK_BYTES
    }

    pub fn amount(&self) -> Amount {
        Amount::Mib(self.chunks)
    }

    pub fn reader(&self) -> impl AsyncRead + Unpin {
        Reader { body: self, offset: 0 }
    }

    pub fn verify(&self, received: &Checksum) -> Result<()> {
        let (received, sent) = ((received.size, received.crc32c()), (self.size(), self.crc32c));
        ensure!(received == sent, "sent size and CRC {sent:?}, but received {received:?}");
        Ok(())
    }
}

pub struct Checksum {
    digest: Digest,
    size: u64,
}

impl Default for Checksum {
    fn default() -> Self {
        Self { digest: Digest::new(CrcAlgorithm::Crc32Iscsi), size: 0 }
    }
}

impl Checksum {
    pub fn update(&mut self, data: &[u8]) {
        self.digest.update(data);
        self.size += data.len() as u64;
    }

    pub fn crc32c(&self) -> u32 {
        self.digest.finalize() as u32
    }
}

struct Reader<'a> {
    body: &'a Body,
    offset: u64,
}

impl AsyncRead for Reader<'_> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        _: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        if self.offset < self.body.size() {
            let chunk = self.body.chunk(self.offset / CHUNK_BYTES);
            let rest = &chunk[(self.offset % CHUNK_BYTES) as usize..];
            let length = rest.len().min(buffer.remaining());
            buffer.put_slice(&rest[..length]);
            self.offset += length as u64;
        }
        Poll::Ready(Ok(()))
    }
}

/// Synced, so that writing it back does not slow what is measured.
pub fn write_file(path: &Path, mut parts: impl Iterator<Item = Bytes>) -> Result<()> {
    let mut file = BufWriter::new(File::create(path)?);
    parts.try_for_each(|part| file.write_all(&part))?;
    Ok(file.into_inner()?.sync_all()?)
}
