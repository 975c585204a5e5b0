//! The real file system.

use std::{
    fs::{self, DirBuilder, OpenOptions},
    io::{self, IoSlice},
    ops::Range,
    os::unix::fs::{DirBuilderExt, FileExt, MetadataExt, OpenOptionsExt},
    path::{Path, PathBuf},
    sync::Arc,
    thread,
    time::Instant,
};

use rustix::buffer::spare_capacity;

use super::{Disk, File, Space};

/// `length` bytes, or fewer where the file ends. It spares filling a buffer with zeros first.
pub fn read_up_to(file: &fs::File, offset: u64, length: u64) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::with_capacity(length as usize);
    while let done = bytes.len() as u64
        && done < length
        && rustix::io::pread(file, spare_capacity(&mut bytes), offset + done)? > 0
    {}
    bytes.truncate(length as usize);
    Ok(bytes)
}

pub struct Directory(PathBuf);

impl Directory {
    pub fn create(path: &Path) -> io::Result<Self> {
        let path = std::path::absolute(path)?;
        let missing = path.ancestors().take_while(|ancestor| !ancestor.exists()).count();
        DirBuilder::new().recursive(true).mode(0o700).create(&path)?;
        for parent in path.ancestors().skip(1).take(missing.max(1)) {
            fs::File::open(parent)?.sync_all()?;
        }
        Ok(Self(path))
    }

    fn file(&self, name: &str, create: bool) -> io::Result<Arc<dyn File>> {
        let mut options = OpenOptions::new();
        options.read(true).write(true).create(create).truncate(create).mode(0o600);
        Ok(Arc::new(options.open(self.0.join(name))?))
    }
}

impl Disk for Directory {
    fn list(&self) -> io::Result<Vec<String>> {
        let entries = fs::read_dir(&self.0)?;
        entries.map(|entry| Ok(entry?.file_name().to_string_lossy().into_owned())).collect()
    }

    fn view(&self, name: &str) -> io::Result<Arc<dyn File>> {
        Ok(Arc::new(fs::File::open(self.0.join(name))?))
    }

    fn open(&self, name: &str) -> io::Result<Arc<dyn File>> {
        self.file(name, false)
    }

    fn create(&self, name: &str) -> io::Result<Arc<dyn File>> {
        self.file(name, true)
    }

    fn rename(&self, from: &str, to: &str) -> io::Result<()> {
        fs::rename(self.0.join(from), self.0.join(to))
    }

    fn remove(&self, name: &str) -> io::Result<()> {
        fs::remove_file(self.0.join(name))
    }

    fn sync(&self) -> io::Result<()> {
        fs::File::open(&self.0)?.sync_all()
    }

    fn folder(&self, name: &str) -> io::Result<Arc<dyn Disk>> {
        Ok(Arc::new(Self::create(&self.0.join(name))?))
    }

    fn space(&self) -> io::Result<Space> {
        let stats = rustix::fs::statvfs(&self.0)?;
        let bytes = |blocks: u64| blocks.saturating_mul(stats.f_frsize);
        Ok(match stats.f_blocks {
            // A file system without a limit, such as ramfs.
            0 => Space { total: u64::MAX, free: u64::MAX },
            blocks => Space { total: bytes(blocks), free: bytes(stats.f_bavail) },
        })
    }
}

impl File for fs::File {
    fn size(&self) -> io::Result<u64> {
        Ok(self.metadata()?.len())
    }

    fn read_exact(&self, buffer: &mut [u8], offset: u64) -> io::Result<()> {
        self.read_exact_at(buffer, offset)
    }

    fn read_range(&self, range: Range<u64>) -> io::Result<Vec<u8>> {
        let length = range.end - range.start;
        let bytes = read_up_to(self, range.start, length)?;
        if (bytes.len() as u64) < length {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        Ok(bytes)
    }

    #[cfg(target_os = "linux")]
    fn read_cached(&self, buffer: &mut [u8], offset: u64) -> bool {
        let (wanted, flags) = (buffer.len(), rustix::io::ReadWriteFlags::NOWAIT);
        rustix::io::preadv2(self, &mut [io::IoSliceMut::new(buffer)], offset, flags) == Ok(wanted)
    }

    #[cfg(not(target_os = "linux"))]
    fn read_cached(&self, _buffer: &mut [u8], _offset: u64) -> bool {
        false
    }

    fn write(&self, parts: &[&[u8]], mut offset: u64) -> io::Result<()> {
        let filled = parts.iter().filter(|part| !part.is_empty());
        let mut slices: Vec<_> = filled.map(|part| IoSlice::new(part)).collect();
        let mut rest = &mut slices[..];
        while !rest.is_empty() {
            let written = rustix::io::retry_on_intr(|| rustix::io::pwritev(self, rest, offset))?;
            if written == 0 {
                return Err(io::ErrorKind::WriteZero.into());
            }
            offset += written as u64;
            IoSlice::advance_slices(&mut rest, written);
        }
        Ok(())
    }

    fn truncate(&self, size: u64) -> io::Result<()> {
        self.set_len(size)
    }

    fn allocate(&self, size: u64) -> io::Result<()> {
        match rustix::fs::fallocate(self, rustix::fs::FallocateFlags::empty(), 0, size) {
            Err(rustix::io::Errno::OPNOTSUPP) => {
                let start = self.size()?;
                self.write_all_at(&vec![0; size.saturating_sub(start) as usize], start)
            }
            result => Ok(result?),
        }
    }

    fn sync(&self) -> io::Result<()> {
        self.sync_data()
    }

    fn wear_away(&self) {
        const SLICE: u64 = 2 << 20;
        // It may have another name, as in a backup made of links.
        let Some(found) = self.metadata().ok().filter(|found| found.nlink() == 0) else { return };
        for slices in (1..found.len().div_ceil(SLICE)).rev() {
            let started = Instant::now();
            // What stays is freed when it is closed.
            let _ = self.set_len(slices * SLICE);
            thread::sleep(started.elapsed());
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_file_without_any_name_wears_away() {
        let dir = tempfile::tempdir().unwrap();
        let disk = Directory::create(dir.path()).unwrap();
        let file = disk.create("first").unwrap();
        file.truncate(9 << 20).unwrap();
        fs::hard_link(dir.path().join("first"), dir.path().join("second")).unwrap();
        for (name, size_left) in [("first", 9 << 20), ("second", 2 << 20)] {
            disk.remove(name).unwrap();
            file.wear_away();
            assert_eq!(file.size().unwrap(), size_left);
        }
    }
}
