//! Remembers an unfinished upload, so that running its command again resumes it.
//!
//! An entry is the upload's Open frame, in a file named after the command. It is locked while the
//! command runs and removed when the message is confirmed, so a second send is a second message.

use std::{
    env,
    fs::{self, DirBuilder, File, TryLockError},
    io::{self, Read},
    os::unix::fs::{DirBuilderExt, FileExt},
    path::{Path, PathBuf},
    time::Duration,
};

use prost::Message;

use crate::{cli::terminal::note, proto::send_stream_request::Open};

/// Well past the time for which a server keeps an upload.
const ABANDONED_AFTER: Duration = Duration::from_secs(7 * 24 * 3600);

pub struct Entry {
    path: PathBuf,
    file: File,
}

impl Entry {
    /// `None` if the same command is running now, or there is nowhere to write.
    pub fn claim(command: &str) -> Option<Self> {
        Self::try_claim(command).unwrap_or_else(|error| {
            note(format_args!(
                "cannot record the upload ({error}), so it will not resume if this command is \
                 killed; set XDG_STATE_HOME to a writable directory"
            ));
            None
        })
    }

    fn try_claim(command: &str) -> io::Result<Option<Self>> {
        let state = env::var_os("XDG_STATE_HOME").filter(|path| !path.is_empty());
        let state =
            state.map(PathBuf::from).or_else(|| Some(env::home_dir()?.join(".local/state")));
        let directory = state.ok_or(io::ErrorKind::NotFound)?.join("triggerd/uploads");
        DirBuilder::new().recursive(true).mode(0o700).create(&directory)?;
        sweep(&directory)?;
        let path = directory.join(format!("{:016x}", crc_fast::crc64_nvme(command.as_bytes())));
        let file =
            File::options().read(true).write(true).create(true).truncate(false).open(&path)?;
        match file.try_lock() {
            Ok(()) => Ok(Some(Self { path, file })),
            Err(TryLockError::WouldBlock) => Ok(None),
            Err(TryLockError::Error(error)) => Err(error),
        }
    }

    /// The upload that an earlier run left unfinished.
    pub fn unfinished(&mut self) -> Option<Open> {
        let mut bytes = Vec::new();
        self.file.read_to_end(&mut bytes).ok()?;
        Open::decode_length_delimited(&bytes[..]).ok()
    }

    pub fn record(&self, open: &Open) {
        if let Err(error) = self.file.write_all_at(&open.encode_length_delimited_to_vec(), 0) {
            note(format_args!("cannot record the upload in {}: {error}", self.path.display()));
        }
    }

    pub fn remove(self) {
        // Emptied first, for a command that has opened the file and not yet locked it.
        if let Err(error) = self.file.set_len(0).and_then(|()| fs::remove_file(&self.path)) {
            note(format_args!("cannot remove {}: {error}", self.path.display()));
        }
    }
}

fn sweep(directory: &Path) -> io::Result<()> {
    for entry in fs::read_dir(directory)?.flatten() {
        let written = entry.metadata().and_then(|metadata| metadata.modified());
        if written.is_ok_and(|time| time.elapsed().is_ok_and(|age| age > ABANDONED_AFTER)) {
            // Another command may be sweeping too.
            let _ = fs::remove_file(entry.path());
        }
    }
    Ok(())
}
