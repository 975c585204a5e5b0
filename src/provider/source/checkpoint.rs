//! How far a destination has been acknowledged, kept with one sync for each change.
//!
//! Two files take turns, so that a torn write leaves the record before it. Each holds a CRC32C
//! (4 bytes, big-endian) of what follows, which is one length-delimited [`Record`].

use std::{
    fs, io,
    path::{Path, PathBuf},
    sync::Arc,
};

use prost::Message as _;

use crate::{
    body::Extent,
    body::Key,
    disk::{Directory, Disk, File},
    error::{Error, Reason, Result},
    message::Destination,
};

const FORMAT: u32 = 1;

/// Its methods block.
pub struct Checkpoint {
    path: PathBuf,
    files: [Arc<dyn File>; 2],
    serial: u64,
}

#[derive(prost::Message)]
struct Record {
    #[prost(uint64, tag = "1")]
    serial: u64,
    #[prost(bytes = "vec", tag = "2")]
    content: Vec<u8>,
    /// Later formats keep the checksum, the length and this field.
    #[prost(uint32, tag = "3")]
    format: u32,
}

impl Checkpoint {
    /// Also returns what was last saved. `kind` keeps apart the sources that a connection's name
    /// has stood for.
    pub fn open<T: prost::Message + Default>(
        dir: &Path,
        kind: &str,
        destination: &Destination,
    ) -> Result<(Self, Option<T>)> {
        let name = format!("{kind}-{}", Key::digest(&[destination.as_str().as_bytes()]));
        let disk = Directory::create(dir).map_err(|cause| failure(dir, &cause))?;
        Self::on(&disk, &name, dir.join(&name))
    }

    fn on<T: prost::Message + Default>(
        disk: &dyn Disk,
        name: &str,
        path: PathBuf,
    ) -> Result<(Self, Option<T>)> {
        let (files, contents) = open_files(disk, name).map_err(|cause| failure(&path, &cause))?;
        let last = contents.iter().filter_map(|bytes| parse(bytes)).max_by_key(|r| r.serial);
        let saved = last.as_ref().and_then(|record| T::decode(&*record.content).ok());
        // Only the first save can be torn with nothing before it, and it writes the second file.
        if saved.is_none() && (last.is_some() || !contents[0].is_empty()) {
            return Err(Reason::BrokerUnavailable.because(format!(
                "the saved position in {}.0 and .1 is damaged; delete both to start afresh",
                path.display()
            )));
        }
        if contents.iter().any(|bytes| !bytes.is_empty() && parse(bytes).is_none()) {
            let path = path.display();
            tracing::warn!(%path, "a saved position is incomplete; some messages may come again");
        }
        let mut checkpoint = Self { path, files, serial: 0 };
        if let Some(last) = last {
            // It may be in the page cache only, and the next save overwrites the one before it.
            checkpoint.write(last)?;
        }
        Ok((checkpoint, saved))
    }

    pub fn save(&mut self, content: Vec<u8>) -> Result<()> {
        self.write(Record { serial: self.serial + 1, content, format: FORMAT })
    }

    fn write(&mut self, record: Record) -> Result<()> {
        let (serial, record) = (record.serial, record.encode_length_delimited_to_vec());
        let bytes = [&Extent::of(&record).crc32c.to_be_bytes()[..], &record].concat();
        let file = &self.files[serial as usize % 2];
        let written = file.write(&[&bytes], 0).and_then(|()| file.sync());
        written.map_err(|cause| failure(&self.path, &cause))?;
        self.serial = serial;
        Ok(())
    }
}

/// Refuses a source's directory if it has a position in a newer format. It only reads.
pub fn check_format(dir: &Path) -> Result<()> {
    for entry in fs::read_dir(dir).map_err(|cause| failure(dir, &cause))? {
        let path = entry.map_err(|cause| failure(dir, &cause))?.path();
        if !path.extension().is_some_and(|turn| turn == "0" || turn == "1") {
            continue;
        }
        let bytes = fs::read(&path).map_err(|cause| failure(&path, &cause))?;
        if let Some(Record { format, .. }) = parse(&bytes).filter(|found| found.format > FORMAT) {
            return Err(Reason::Unsupported.because(format!(
                "the position in {} has format {format}, and this program reads format {FORMAT}; \
                 run the version of triggerd that wrote it",
                path.display()
            )));
        }
    }
    Ok(())
}

type Opened = ([Arc<dyn File>; 2], [Vec<u8>; 2]);

fn open_files(disk: &dyn Disk, name: &str) -> io::Result<Opened> {
    let open = |extension: u8| disk.open_or_create(&format!("{name}.{extension}"));
    let files = [open(0)?, open(1)?];
    disk.sync()?;
    let contents = [files[0].read_all()?, files[1].read_all()?];
    Ok((files, contents))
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
    use crate::disk::{schedule::interruptions, sim::SimDisk};

    #[tokio::test]
    async fn the_position_that_a_start_finds_is_durable() {
        let open = |disk: &SimDisk| Checkpoint::on::<u32>(disk, "log", PathBuf::new());
        let saves = async |disk: &SimDisk| {
            let Ok((mut checkpoint, _)) = open(disk) else { return };
            let _ = (1..4_u32).try_for_each(|position| checkpoint.save(position.encode_to_vec()));
        };
        for disk in interruptions(&SimDisk::default(), saves).await {
            let found = open(&disk).unwrap().1;
            assert_eq!(open(&disk.synced_only()).unwrap().1, found);
        }
    }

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
        checkpoint.files[1].write(&[b"x"], 12).unwrap();
        assert_eq!(open().unwrap().1.unwrap(), "second");
        checkpoint.files[0].write(&[b"x"], 12).unwrap();
        assert!(open().is_err());
    }
}
