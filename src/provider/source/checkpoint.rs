//! How far a destination has been acknowledged, kept with one sync for each change.
//!
//! Two files take turns, so that a torn write leaves the record before it. Each holds a CRC32C
//! (4 bytes, big-endian) of what follows, which is one length-delimited [`Record`].

use std::{
    fs::{DirBuilder, File},
    io::{self, Read},
    os::unix::fs::{DirBuilderExt, FileExt},
    path::{Path, PathBuf},
};

use prost::Message as _;
use sha2::{Digest, Sha256};

use crate::{
    body::Extent,
    error::{Error, Reason, Result},
    message::Destination,
};

/// Its methods block.
pub struct Checkpoint {
    path: PathBuf,
    files: [File; 2],
    serial: u64,
}

#[derive(prost::Message)]
struct Record {
    #[prost(uint64, tag = "1")]
    serial: u64,
    #[prost(bytes = "vec", tag = "2")]
    content: Vec<u8>,
}

impl Checkpoint {
    /// Also returns what was last saved. `kind` keeps apart the sources that a connection's name
    /// has stood for.
    pub fn open<T: prost::Message + Default>(
        dir: &Path,
        kind: &str,
        destination: &Destination,
    ) -> Result<(Self, Option<T>)> {
        let path = dir.join(format!("{kind}-{}", digest(&[destination.as_str().as_bytes()])));
        let (files, contents) = open_files(dir, &path).map_err(|cause| failure(&path, &cause))?;
        let last = contents.iter().filter_map(|bytes| parse(bytes)).max_by_key(|r| r.serial);
        let saved = last.as_ref().and_then(|record| T::decode(&*record.content).ok());
        // Only the first save can be torn with nothing before it, and it writes the second file.
        if saved.is_none() && (last.is_some() || !contents[0].is_empty()) {
            return Err(Reason::BrokerUnavailable.because(format!(
                "the saved position in {}.0 and .1 is damaged; delete both to start afresh",
                path.display()
            )));
        }
        Ok((Self { path, files, serial: last.map_or(0, |record| record.serial) }, saved))
    }

    pub fn save(&mut self, content: Vec<u8>) -> Result<()> {
        let serial = self.serial + 1;
        let record = Record { serial, content }.encode_length_delimited_to_vec();
        let bytes = [&Extent::of(&record).crc32c.to_be_bytes()[..], &record].concat();
        let file = &self.files[serial as usize % 2];
        let written = file.write_all_at(&bytes, 0).and_then(|()| file.sync_data());
        written.map_err(|cause| failure(&self.path, &cause))?;
        self.serial = serial;
        Ok(())
    }
}

/// 32 hexadecimal digits, the same for the same parts.
pub fn digest(parts: &[&[u8]]) -> String {
    let mut hash = Sha256::new();
    for part in parts {
        hash.update((part.len() as u64).to_le_bytes());
        hash.update(part);
    }
    hash.finalize()[..16].iter().map(|byte| format!("{byte:02x}")).collect()
}

fn open_files(dir: &Path, path: &Path) -> io::Result<([File; 2], [Vec<u8>; 2])> {
    DirBuilder::new().recursive(true).mode(0o700).create(dir)?;
    let open = |extension| {
        let (mut options, mut bytes) = (File::options(), Vec::new());
        options.read(true).write(true).create(true).truncate(false);
        let mut file = options.open(path.with_extension(extension))?;
        file.read_to_end(&mut bytes).map(|_| (file, bytes))
    };
    let (even, odd) = (open("0")?, open("1")?);
    for parent in dir.ancestors().take(2) {
        File::open(parent)?.sync_all()?;
    }
    Ok(([even.0, odd.0], [even.1, odd.1]))
}

/// A longer, earlier record may have left bytes after this one.
fn parse(bytes: &[u8]) -> Option<Record> {
    let (checksum, all) = bytes.split_first_chunk()?;
    let mut rest = all;
    let record = Record::decode_length_delimited(&mut rest).ok()?;
    let covered = &all[..all.len() - rest.len()];
    (Extent::of(covered).crc32c == u32::from_be_bytes(*checksum)).then_some(record)
}

fn failure(path: &Path, cause: &io::Error) -> Error {
    Error::io(Reason::BrokerUnavailable, format!("keep a position in {}", path.display()), cause)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_torn_save_leaves_the_one_before_and_two_are_reported() {
        let dir = tempfile::tempdir().unwrap();
        let open = || Checkpoint::open::<String>(dir.path(), "log", &Destination::queue("a"));
        let (mut checkpoint, saved) = open().unwrap();
        assert_eq!(saved, None);
        for text in ["a long first one", "second", "third"] {
            checkpoint.save(text.to_owned().encode_to_vec()).unwrap();
        }
        assert_eq!(open().unwrap().1.unwrap(), "third");
        checkpoint.files[1].write_all_at(b"x", 12).unwrap();
        assert_eq!(open().unwrap().1.unwrap(), "second");
        checkpoint.files[0].write_all_at(b"x", 12).unwrap();
        assert!(open().is_err());
    }
}
