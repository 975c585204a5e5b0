//! One version of a file as a message.

use std::{
    ffi::{OsStr, OsString},
    fs::{File, TryLockError},
    io,
    ops::Range,
    os::unix::ffi::OsStrExt,
    path::PathBuf,
    sync::Weak,
};

use bytes::Bytes;

use super::folder::Folder;
use crate::{
    body::{Key, Original},
    disk::read_up_to,
    error::{Error, Reason, Result},
    message::{MAX_INLINE_BODY, Manifest, Message, Value, time},
    provider::source::files::{Dir, Stamp},
};

/// A file too large for a message, read where it lies. It holds nothing open between reads.
pub struct LargeFile {
    pub folder: Weak<Folder>,
    /// The folder's, for once that is closed.
    pub path: PathBuf,
    pub name: OsString,
    pub stamp: Stamp,
}

/// With a manifest in place of a large body. `None` if the file has changed, or a writer has it
/// locked. It blocks.
pub fn message(dir: &Dir, name: &OsStr, stamp: Stamp) -> io::Result<Option<Message>> {
    let is_large = stamp.size > MAX_INLINE_BODY as u64;
    let Some((file, _)) = dir.open_file(name, stamp.inode)? else { return Ok(None) };
    match file.try_lock_shared() {
        Err(TryLockError::WouldBlock) => return Ok(None),
        locked => locked?,
    }
    let Some(body) = read(&file, stamp, 0..if is_large { 0 } else { stamp.size })? else {
        return Ok(None);
    };
    let version = [stamp.modified, stamp.changed, stamp.inode.into(), stamp.size.into()];
    let id =
        Key::digest(&[name.as_bytes(), version.map(i128::to_le_bytes).as_flattened()]).to_string();
    let send_time = Some(time::timestamp(time::now_millis()));
    let mut message = Message { id, body, send_time, ..Default::default() };
    if is_large {
        Manifest::in_place(&message.id, stamp.size).attach(&mut message);
    }
    message.set_property("file_name", Value::StringValue(name.to_string_lossy().into_owned()));
    if name.to_str().is_none() {
        message.set_property("file_name_bytes", Value::BytesValue(name.as_bytes().to_vec().into()));
    }
    message.set_property("file_size", Value::LongValue(stamp.size as i64));
    message.set_property("file_modified", Value::LongValue(stamp.modified_millis()));
    Ok(Some(message))
}

/// `None` if the file is no longer this version.
fn read(file: &File, stamp: Stamp, range: Range<u64>) -> io::Result<Option<Bytes>> {
    let length = range.end - range.start;
    let data = read_up_to(file, range.start, length)?;
    match Stamp::of(file)? == stamp {
        true if data.len() as u64 != length => Err(io::ErrorKind::UnexpectedEof.into()),
        unchanged => Ok(unchanged.then(|| data.into())),
    }
}

impl LargeFile {
    fn open(&self) -> io::Result<Option<(File, Stamp)>> {
        let open = |dir: &Dir| dir.open_file(&self.name, self.stamp.inode);
        match self.folder.upgrade() {
            Some(folder) => open(&folder.dir),
            None => match Dir::open(&self.path) {
                Err(cause) if cause.kind() == io::ErrorKind::NotFound => Ok(None),
                dir => open(&dir?),
            },
        }
    }
}

impl Original for LargeFile {
    fn read(&self, range: Range<u64>) -> Result<Bytes> {
        let failed = |cause| Error::io(Reason::BrokerUnavailable, "read the file", &cause);
        let file = self.open().map_err(failed)?;
        let data = file.map_or(Ok(None), |(file, _)| read(&file, self.stamp, range));
        data.map_err(failed)?.ok_or_else(|| {
            let message = "the file changed or was removed; drop what you read, and it comes again \
                           if it is still there";
            Reason::UploadAborted.because(message)
        })
    }
}
