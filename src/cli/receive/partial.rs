//! A download beside its target: `FILE.triggerd-part` has the bytes so far, and
//! `FILE.triggerd-resume` says whose they are. The final checksum covers both, so neither is
//! synced before the end.

use std::{
    fs::{self, File, TryLockError},
    io::{BufRead, BufReader},
    path::{Path, PathBuf},
};

use serde::{Deserialize, Serialize};

use crate::cli::{
    download::{Position, Prefix},
    failure::{Context, Result},
};

const READ_BYTES: usize = 1 << 20;

/// Where an earlier run stopped.
pub struct Earlier {
    pub consumer: String,
    pub ack_id: String,
    pub position: Position,
}

#[derive(Serialize, Deserialize)]
struct Record {
    origin: String,
    consumer: String,
    ack_id: String,
    message_id: String,
    body_token: String,
}

pub struct Partial {
    target: PathBuf,
    part: PathBuf,
    record: PathBuf,
    /// The flags that choose the messages. A run with others does not resume.
    origin: String,
    published: bool,
}

impl Partial {
    /// Opens and locks the part file.
    pub fn open(target: &Path, origin: String) -> Result<(Self, File)> {
        // Through a link, it is the file that is replaced.
        let target = target.canonicalize().unwrap_or_else(|_| target.to_owned());
        let part = target.with_added_extension("triggerd-part");
        let action = format!("write {}", part.display());
        let file = File::options().read(true).write(true).create(true).truncate(false).open(&part);
        let file = file.context(&action)?;
        match file.try_lock() {
            Err(TryLockError::WouldBlock) => {
                let target = target.display();
                return Err(format!("another receive is writing {target}; use another file").into());
            }
            locked => locked.context(&action)?,
        }
        if let Ok(replaced) = target.metadata() {
            file.set_permissions(replaced.permissions()).context(&action)?;
        }
        let record = target.with_added_extension("triggerd-resume");
        Ok((Self { target, part, record, origin, published: false }, file))
    }

    /// Reads the part file to its end, if an earlier run of this command left it.
    pub fn earlier(&self, part: &File) -> Result<Option<Earlier>> {
        let record = fs::read(&self.record).ok();
        let record = record.and_then(|bytes| serde_json::from_slice::<Record>(&bytes).ok());
        let Some(record) = record.filter(|record| record.origin == self.origin) else {
            return Ok(None);
        };
        let (mut reader, mut read) =
            (BufReader::with_capacity(READ_BYTES, part), Prefix::default());
        loop {
            let bytes = reader.fill_buf().context(format_args!("read {}", self.part.display()))?;
            let length = bytes.len();
            if length == 0 {
                let Record { consumer, ack_id, message_id, body_token, .. } = record;
                let position = Position { message_id, body_token, read };
                return Ok(Some(Earlier { consumer, ack_id, position }));
            }
            read.extend(bytes);
            reader.consume(length);
        }
    }

    pub fn record(&self, consumer: &str, ack_id: &str, position: &Position) -> Result<()> {
        let record = Record {
            origin: self.origin.clone(),
            consumer: consumer.to_owned(),
            ack_id: ack_id.to_owned(),
            message_id: position.message_id.clone(),
            body_token: position.body_token.clone(),
        };
        let action = format!("write {}", self.record.display());
        fs::write(&self.record, serde_json::to_vec(&record).context(&action)?).context(&action)
    }

    /// Removes the record. One that stays does no harm: its message does not come again.
    pub fn forget(&self) {
        let _ = fs::remove_file(&self.record);
    }

    /// Gives the synced part file the target's name, durably.
    pub fn publish(&mut self) -> Result<()> {
        let renamed = fs::rename(&self.part, &self.target);
        renamed.context(format_args!("replace {}", self.target.display()))?;
        self.published = true;
        sync_directory_of(&self.target)
    }
}

impl Drop for Partial {
    fn drop(&mut self) {
        if !self.published && !self.record.exists() {
            let _ = fs::remove_file(&self.part);
        }
    }
}

pub fn sync_directory_of(file: &Path) -> Result<()> {
    let parent = file.parent().filter(|parent| !parent.as_os_str().is_empty());
    let directory = parent.unwrap_or(Path::new("."));
    let synced = File::open(directory).and_then(|directory| directory.sync_all());
    synced.context(format_args!("sync {}", directory.display()))
}
