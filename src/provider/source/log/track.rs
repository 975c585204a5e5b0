//! Reading one of a log's files, and noticing when its content is no longer what was being read.

use std::{
    collections::VecDeque,
    fs::File,
    io,
    ops::Range,
    os::unix::fs::FileExt,
    time::{Duration, Instant, UNIX_EPOCH},
};

use bytes::{Buf, Bytes, BytesMut};
use rustix::{fs::SeekFrom, io::Errno};

use super::ledger::{Identity, Mark, Proof, Receipt, Serial};
use crate::{
    disk::read_up_to,
    message::time,
    provider::{
        Credit,
        source::{
            Item,
            files::Stamp,
            framing::{Frame, Lines},
        },
    },
};

const BLOCK_BYTES: u64 = 256 << 10;
/// How much of a file's beginning, and of what was last read, is checked.
const PROOF_BYTES: u64 = 1024;
/// No text begins with so many zero bytes.
const LEAST_GAP: [u8; 4] = [0; 4];

/// The messages of one read.
pub struct Batch {
    pub items: Vec<Item<Receipt>>,
    pub left: Option<Credit>,
    /// How long an entry that may be incomplete waits for more.
    pub flush_after: Duration,
}

pub struct Track {
    pub serial: Serial,
    pub identity: Identity,
    /// `None` for a file at rest, or one that has not been found.
    pub file: Option<File>,
    pub seen: Stamp,
    /// The open file was truncated.
    pub broken: bool,
    /// Since when no name has led to it.
    pub missed: Option<Instant>,
    /// Where `buffer` ends.
    position: u64,
    buffer: BytesMut,
    lines: Lines,
    /// Of bytes that have been read.
    tail: Proof,
    /// What an earlier run acknowledged beyond `position`.
    skips: VecDeque<Range<u64>>,
    /// An earlier run may have delivered what begins before this.
    old_until: u64,
    /// When the file was last found to have changed.
    stirred: Instant,
}

impl Identity {
    pub fn of(file: &File, stamp: Stamp, live: bool) -> io::Result<Self> {
        let start = first_written(file, stamp)?;
        let head = Proof::take(file, start..start + PROOF_BYTES)?;
        Ok(Self {
            inode: stamp.inode,
            birth: birth(file)?,
            head,
            size: stamp.size,
            live,
            short: false,
        })
    }
}

/// A writer that does not append goes on at its old offset after a truncation, and leaves zeros
/// before that.
fn first_written(file: &File, stamp: Stamp) -> io::Result<u64> {
    if read_up_to(file, 0, LEAST_GAP.len() as u64)? != LEAST_GAP[..] {
        return Ok(0);
    }
    let mut offset = match rustix::fs::seek(file, SeekFrom::Data(0)) {
        Err(Errno::NXIO) => stamp.size,
        found => found?,
    };
    loop {
        let block = read_up_to(file, offset, BLOCK_BYTES)?;
        let zeros = block.iter().take_while(|&&byte| byte == 0).count() as u64;
        offset += zeros;
        if zeros < BLOCK_BYTES {
            return Ok(offset);
        }
    }
}

fn birth(file: &File) -> io::Result<u64> {
    let created = file.metadata()?.created().ok().and_then(|t| t.duration_since(UNIX_EPOCH).ok());
    Ok(created.map_or(0, |since| since.as_nanos() as u64))
}

/// Of the bytes just before `end`.
pub fn proof_before(file: &File, end: u64) -> io::Result<Proof> {
    Proof::take(file, end.saturating_sub(PROOF_BYTES)..end)
}

impl Track {
    /// With the `file`, it is one that no run has read.
    pub fn new(serial: Serial, mark: &Mark, lines: Lines, file: Option<(File, Stamp)>) -> Self {
        let mut skips: VecDeque<_> = mark.done.iter().map(|(&start, &end)| start..end).collect();
        Self {
            serial,
            identity: mark.identity,
            seen: file.as_ref().map(|(_, stamp)| *stamp).unwrap_or_default(),
            old_until: if file.is_some() { 0 } else { u64::MAX },
            file: file.map(|(file, _)| file),
            broken: false,
            missed: None,
            position: skips.pop_front_if(|skip| skip.start == 0).map_or(0, |skip| skip.end),
            buffer: BytesMut::new(),
            lines,
            tail: mark.anchor,
            skips,
            stirred: Instant::now(),
        }
    }

    /// Whether `file` has what has been read or acknowledged.
    pub fn fits(&self, file: &File) -> io::Result<bool> {
        let least = self.skips.back().map_or(self.position, |skip| skip.end);
        let reaches = || io::Result::Ok(Stamp::of(file)?.size >= least && self.tail.holds(file)?);
        Ok(self.identity.head.holds(file)? && (self.identity.short || reaches()?))
    }

    /// Whether `file` is a copy that was made before the last of this was read.
    pub fn is_longer_than(&self, file: &File, stamp: Stamp) -> io::Result<bool> {
        Ok(stamp.size < self.position && self.identity.head.holds(file)?)
    }

    /// Whether `file`, which has this one's inode, is this one.
    pub fn recognises(&self, file: &File) -> io::Result<bool> {
        Ok(birth(file)? == self.identity.birth && self.fits(file)?)
    }

    pub fn check(&mut self) -> io::Result<()> {
        if let Some(file) = &self.file {
            self.broken |= !self.fits(file)?;
        }
        Ok(())
    }

    /// Goes on in `file`: this one opened again, or its copy.
    pub fn resume(&mut self, file: File, stamp: Stamp) -> io::Result<()> {
        (self.identity.inode, self.identity.birth) = (stamp.inode, birth(&file)?);
        (self.identity.size, self.seen, self.stirred) = (stamp.size, stamp, Instant::now());
        if self.old_until == u64::MAX {
            self.old_until = stamp.size;
        }
        (self.file, self.broken, self.missed) = (Some(file), false, None);
        Ok(())
    }

    /// Whether the file may have had more than has been read.
    pub fn may_lack_some(&self) -> bool {
        self.identity.live || self.position < self.identity.size
    }

    /// Whether all that was read has been handed on, and no file is open.
    pub fn is_spent(&self) -> bool {
        self.file.is_none() && self.buffer.is_empty()
    }

    /// Closes a rotated file that has been read to its present end, and has been quiet for `linger`.
    pub fn rest(&mut self, linger: Duration) -> io::Result<()> {
        self.look()?;
        if self.is_quiet_for(linger)
            && !self.may_lack_some()
            && !self.broken
            && self.buffer.is_empty()
        {
            self.file = None;
        }
        Ok(())
    }

    /// Notes what the open file is like now.
    fn look(&mut self) -> io::Result<()> {
        if let Some(file) = self.file.as_ref().filter(|_| !self.broken) {
            let stamp = Stamp::of(file)?;
            if std::mem::replace(&mut self.seen, stamp) != stamp {
                self.stirred = Instant::now();
            }
            self.identity.size = self.identity.size.max(stamp.size);
        }
        Ok(())
    }

    /// The file's own time may be of another clock, and lie in the future.
    fn is_quiet_for(&self, length: Duration) -> bool {
        self.seen.is_unchanged_for(length) || self.stirred.elapsed() >= length
    }

    /// Adds entries until the batch is full or the file has no more. `superseded` says that the
    /// writer has begun a later file.
    pub fn take(&mut self, batch: &mut Batch, superseded: bool) -> io::Result<()> {
        let (prefix, now) = (format!("{:x}-", self.serial), time::timestamp(time::now_millis()));
        while let Some(credit) = batch.left {
            self.skip()?;
            let offset = self.offset();
            let frame = match self.lines.next(&mut self.buffer) {
                None if self.fill()? => continue,
                None if self.is_complete(batch.flush_after, superseded) => {
                    self.lines.last(&mut self.buffer)
                }
                frame => frame,
            };
            let Some(frame) = frame else { break };
            let mut item = self.item(&prefix, offset, frame);
            item.message.send_time = Some(now);
            batch.left = credit.after(item.message.weight());
            batch.items.push(item);
        }
        if self.buffer.is_empty() {
            self.buffer = BytesMut::new();
        }
        Ok(())
    }

    /// Where the next entry begins.
    fn offset(&self) -> u64 {
        self.position - self.buffer.len() as u64
    }

    fn item(&self, prefix: &str, offset: u64, frame: Frame) -> Item<Receipt> {
        let body = Proof::new(offset, &frame.body);
        let receipt = Receipt { serial: self.serial, body, length: frame.length as u64 };
        // A slice would keep its whole block in memory, unseen by the budget, until it is settled.
        let mut message =
            Frame { body: Bytes::copy_from_slice(&frame.body), ..frame }.into_message();
        let (mut place, mut sum) = (itoa::Buffer::new(), itoa::Buffer::new());
        message.id = [prefix, place.format(offset), "-", sum.format(body.crc32c)].concat();
        Item { message, delivery_count: (offset >= self.old_until).into(), receipt }
    }

    /// Whether what is left at the end of the file should wait no longer.
    fn is_complete(&self, flush_after: Duration, superseded: bool) -> bool {
        let has_ended = self.file.is_none() || (superseded && self.buffer.ends_with(b"\n"));
        !self.broken && (has_ended || self.is_quiet_for(flush_after))
    }

    fn skip(&mut self) -> io::Result<()> {
        while let offset = self.offset()
            && let Some(end) = self.skips.front().filter(|skip| skip.start <= offset).map(|s| s.end)
        {
            self.buffer.advance((end.clamp(offset, self.position) - offset) as usize);
            self.lines.reset();
            if end > self.position && !self.advance(end)? {
                break;
            }
            self.skips.pop_front();
        }
        Ok(())
    }

    /// Reads a block, and tells whether there was any.
    fn fill(&mut self) -> io::Result<bool> {
        self.look()?;
        let Some(file) = self.file.as_ref().filter(|_| !self.broken) else { return Ok(false) };
        let (held, wanted) = (self.buffer.len(), self.seen.size.saturating_sub(self.position));
        if wanted == 0 {
            return self.check().map(|()| false);
        }
        self.buffer.resize(held + wanted.min(BLOCK_BYTES) as usize, 0);
        let count = file.read_at(&mut self.buffer[held..], self.position)?;
        let grown = count > 0 && self.advance(self.position + count as u64)?;
        self.buffer.truncate(if grown { held + count } else { held });
        Ok(grown)
    }

    /// Moves on to `end`, unless the file turns out to have been truncated. That is checked last,
    /// so that it covers all that was read before.
    fn advance(&mut self, end: u64) -> io::Result<bool> {
        let Some(file) = &self.file else { return Ok(false) };
        let (tail, mut head) = (proof_before(file, end)?, self.identity.head);
        if head.size < PROOF_BYTES {
            head = Proof::take(file, head.offset..head.offset + PROOF_BYTES)?;
        }
        self.check()?;
        if !self.broken {
            (self.position, self.tail, self.identity.head) = (end, tail, head);
        }
        Ok(!self.broken)
    }
}
