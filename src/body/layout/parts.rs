//! A body's bytes as objects of one size that never change.
//!
//! What is stored is a row of frames, each a block and its checksum, so that one ranged read
//! brings both. The row is cut into parts. What does not fill a part is kept in the head.

use std::{ops::Range, sync::Arc};

use async_trait::async_trait;
use bytes::{Buf, Bytes};
use futures_util::future::try_join_all;
use parking_lot::Mutex;

use crate::{
    body::{
        Appender, BLOCK_BYTES, Key, Span, incomplete,
        objects::{Objects, within},
    },
    error::Result,
};

const CHECKSUM_BYTES: u64 = 4;
const FRAME_BYTES: u64 = BLOCK_BYTES + CHECKSUM_BYTES;

/// Where a body's bytes are.
#[derive(Clone, PartialEq, prost::Message)]
pub(super) struct Map {
    /// How many bytes of the body count. Parts may hold more, which another writer can replace.
    #[prost(uint64, tag = "1")]
    pub size: u64,
    /// The size of each part, with its checksums.
    #[prost(uint64, tag = "2")]
    part_bytes: u64,
    #[prost(uint64, tag = "3")]
    parts: u64,
    /// In order. Each lasts until the next.
    #[prost(message, repeated, tag = "4")]
    runs: Vec<Run>,
    /// What follows the parts.
    #[prost(bytes = "vec", tag = "5")]
    tail: Vec<u8>,
}

/// Parts are named after their writer, so that one who was fenced cannot overwrite another's.
#[derive(Clone, PartialEq, prost::Message)]
struct Run {
    #[prost(uint64, tag = "1")]
    first: u64,
    #[prost(string, tag = "2")]
    writer: String,
}

pub(super) fn folder(body: Key) -> String {
    format!("parts/{body}")
}

/// Where the row of frames has the byte at `offset`.
fn position(offset: u64) -> u64 {
    offset + offset / BLOCK_BYTES * CHECKSUM_BYTES
}

impl Map {
    pub fn new(objects: &dyn Objects) -> Self {
        Self { part_bytes: position(objects.part_bytes()), ..Self::default() }
    }

    pub fn covers(&self, size: u64) -> bool {
        size <= self.size && position(size) <= self.tail_start() + self.tail.len() as u64
    }

    /// Small enough for a reader to keep.
    pub fn without_tail(&self) -> Self {
        Self { runs: self.runs.clone(), tail: Vec::new(), ..*self }
    }

    /// Without the part of the tail that does not count yet.
    pub fn trimmed(&self) -> Self {
        let counted = position(self.size).saturating_sub(self.tail_start()) as usize;
        Self { tail: self.tail[..counted.min(self.tail.len())].to_vec(), ..self.without_tail() }
    }

    /// The map on which `writer` continues after `size` bytes.
    pub async fn continued(
        mut self,
        objects: &dyn Objects,
        body: Key,
        size: u64,
        writer: Key,
    ) -> Result<Self> {
        let end = position(size);
        let parts = end.checked_div(self.part_bytes).filter(|_| self.covers(size));
        let parts = parts.ok_or_else(incomplete)?;
        self.tail = self.fetch(objects, body, parts * self.part_bytes..end).await?.concat();
        self.runs.retain(|run| run.first < parts);
        self.runs.push(Run { first: parts, writer: writer.to_string() });
        Ok(Self { size, parts, ..self })
    }

    pub async fn read(&self, objects: &dyn Objects, body: Key, range: Range<u64>) -> Result<Span> {
        if !self.covers(range.end) {
            return Err(incomplete());
        }
        let (mut at, end) = (position(range.start), position(range.end));
        if at == end && at > 0 && at.is_multiple_of(FRAME_BYTES) {
            at -= CHECKSUM_BYTES;
        }
        let pieces = self.fetch(objects, body, at..end).await?;
        let (mut data, mut checksum) =
            (Vec::with_capacity((range.end - range.start) as usize), None);
        for mut piece in pieces {
            while !piece.is_empty() {
                let block_left = BLOCK_BYTES.saturating_sub(at % FRAME_BYTES) as usize;
                let length = if block_left == 0 {
                    checksum = Some(piece.try_get_u32_le().map_err(|_| incomplete())?);
                    CHECKSUM_BYTES
                } else {
                    let bytes = piece.split_to(block_left.min(piece.len()));
                    data.extend_from_slice(&bytes);
                    checksum = None;
                    bytes.len() as u64
                };
                at += length;
            }
        }
        Ok(Span { data: data.into(), checksum })
    }

    /// A range of the row of frames, from all its parts at once.
    async fn fetch(&self, objects: &dyn Objects, body: Key, row: Range<u64>) -> Result<Vec<Bytes>> {
        let (mut pieces, mut at) = (Vec::new(), row.start);
        while at < row.end {
            let index = at.checked_div(self.part_bytes).ok_or_else(incomplete)?;
            let start = index * self.part_bytes;
            let end = row.end.min(start + self.part_bytes);
            pieces.push(self.piece(objects, body, index, at - start..end - start));
            at = end;
        }
        try_join_all(pieces).await
    }

    async fn piece(
        &self,
        objects: &dyn Objects,
        body: Key,
        index: u64,
        range: Range<u64>,
    ) -> Result<Bytes> {
        let length = range.end - range.start;
        let piece = match index < self.parts {
            true => objects.get_range(&self.name(body, index)?, range).await?,
            false => within(&self.tail.clone().into(), range),
        };
        if piece.len() as u64 == length { Ok(piece) } else { Err(incomplete()) }
    }

    fn name(&self, body: Key, index: u64) -> Result<String> {
        let run = self.runs.iter().rfind(|run| run.first <= index);
        let writer = run.and_then(|run| Key::parse(&run.writer)).ok_or_else(incomplete)?;
        Ok(format!("{}/{index}-{writer}", folder(body)))
    }

    fn tail_start(&self) -> u64 {
        self.parts * self.part_bytes
    }
}

/// Writes parts, and notes them in the map that the body's next record takes with it.
pub(super) struct PartWriter {
    pub objects: Arc<dyn Objects>,
    pub body: Key,
    pub map: Arc<Mutex<Map>>,
}

#[async_trait]
impl Appender for PartWriter {
    async fn write(&self, data: Vec<Bytes>, checksums: Vec<u32>) -> Result<()> {
        let begun = self.map.lock().tail.len() % FRAME_BYTES as usize;
        let mut rest = frame(begun, data, checksums);
        let mut parts = Vec::new();
        {
            let mut map = self.map.lock();
            let size = map.part_bytes as usize;
            if map.tail.len() + rest.len() < size {
                map.tail.extend_from_slice(&rest);
                return Ok(());
            }
            // The map keeps its tail until the part that replaces it is durable.
            let first = [&map.tail[..], &rest.split_to(size - map.tail.len())].concat();
            parts.push((map.name(self.body, map.parts)?, Bytes::from(first)));
            while rest.len() >= size {
                let index = map.parts + parts.len() as u64;
                parts.push((map.name(self.body, index)?, rest.split_to(size)));
            }
        }
        let puts: Vec<_> =
            parts.iter().map(|(name, part)| self.objects.put(name, part.clone())).collect();
        try_join_all(puts).await?;
        let mut map = self.map.lock();
        map.parts += parts.len() as u64;
        map.tail = rest.to_vec();
        Ok(())
    }

    async fn sync(&self, size: u64) -> Result<()> {
        self.map.lock().size = size;
        Ok(())
    }
}

/// Puts each checksum after its block. The first block already has `begun` bytes.
fn frame(begun: usize, data: Vec<Bytes>, checksums: Vec<u32>) -> Bytes {
    let size: usize = data.iter().map(Bytes::len).sum();
    let mut row = Vec::with_capacity(size + checksums.len() * CHECKSUM_BYTES as usize);
    let (mut room, mut checksums) = (BLOCK_BYTES as usize - begun, checksums.into_iter());
    for mut chunk in data {
        while chunk.len() >= room {
            row.extend_from_slice(&chunk.split_to(room));
            row.extend(checksums.next().unwrap_or_default().to_le_bytes());
            room = BLOCK_BYTES as usize;
        }
        room -= chunk.len();
        row.extend_from_slice(&chunk);
    }
    row.into()
}
