//! A disk in memory that loses power, tears writes, fails syncs, flips bits and fills up.

use std::{collections::BTreeMap, io, sync::Arc};

use parking_lot::{Mutex, MutexGuard};
use rand::{RngExt, rngs::StdRng};

use crate::provider::embedded::disk::{Disk, File, Space};

const SECTOR: usize = 64;

#[derive(Clone, Default)]
struct Content {
    cached: Vec<u8>,
    durable: Vec<u8>,
}

/// Names given or taken by one atomic operation.
type Naming = Vec<(String, Option<usize>)>;

#[derive(Clone, Default)]
pub struct Machine {
    contents: Vec<Content>,
    names: BTreeMap<String, usize>,
    durable_names: BTreeMap<String, usize>,
    unsynced_names: Vec<Naming>,
    /// How many more changes succeed before everything fails.
    pub fuse: Option<usize>,
    pub capacity: Option<usize>,
    pub fail_next_sync: bool,
    /// Syncs of files succeed and do nothing.
    pub skip_syncs: bool,
    pub syncs: usize,
    pub bytes_read: usize,
}

fn rename(names: &mut BTreeMap<String, usize>, naming: &Naming) {
    for (name, content) in naming {
        match content {
            Some(content) => names.insert(name.clone(), *content),
            None => names.remove(name),
        };
    }
}

impl Machine {
    fn name(&mut self, naming: Naming) {
        rename(&mut self.names, &naming);
        self.unsynced_names.push(naming);
    }

    fn find(&self, name: &str) -> io::Result<usize> {
        self.names.get(name).copied().ok_or(io::ErrorKind::NotFound.into())
    }

    pub fn used(&self) -> usize {
        self.names.values().map(|&content| self.contents[content].cached.len()).sum()
    }

    fn free(&self) -> usize {
        self.capacity.unwrap_or(usize::MAX / 2).saturating_sub(self.used())
    }
}

#[derive(Clone, Default)]
pub struct SimDisk {
    machine: Arc<Mutex<Machine>>,
    folder: String,
}

impl SimDisk {
    pub fn machine(&self) -> MutexGuard<'_, Machine> {
        self.machine.lock()
    }

    fn change(&self) -> io::Result<MutexGuard<'_, Machine>> {
        let mut machine = self.machine();
        match &mut machine.fuse {
            Some(0) => return Err(io::Error::other("the power is off")),
            Some(left) => *left -= 1,
            None => {}
        }
        Ok(machine)
    }

    fn path(&self, name: &str) -> String {
        format!("{}{name}", self.folder)
    }

    /// What a new process finds if this one is killed now: the page cache survives.
    pub fn after_kill(&self) -> Self {
        let machine = Machine { fuse: None, ..self.machine().clone() };
        Self { machine: Arc::new(Mutex::new(machine)), folder: String::new() }
    }

    /// What a new process finds if the power fails now: any part of what was not synced.
    pub fn after_power_cut(&self, rng: &mut StdRng) -> Self {
        let disk = self.after_kill();
        let machine = &mut *disk.machine.lock();
        for naming in machine.unsynced_names.drain(..).filter(|_| rng.random()) {
            rename(&mut machine.durable_names, &naming);
        }
        machine.names = machine.durable_names.clone();
        for Content { cached, durable } in &mut machine.contents {
            if cached != durable {
                let sizes = [cached.len(), durable.len()];
                let between = rng.random_range(sizes[0].min(sizes[1])..=sizes[0].max(sizes[1]));
                durable.resize([sizes[0], sizes[1], between][rng.random_range(0..3)], 0);
                let share = [0.0, 0.5, 0.9, 1.0][rng.random_range(0..4)];
                for (old, new) in durable.chunks_mut(SECTOR).zip(cached.chunks(SECTOR)) {
                    let len = if rng.random_bool(share) { old.len().min(new.len()) } else { 0 };
                    old[..len].copy_from_slice(&new[..len]);
                }
                cached.clone_from(durable);
            }
        }
        disk.clone()
    }

    /// Every file whose path contains `part`.
    pub fn files(&self, part: &str) -> BTreeMap<String, Vec<u8>> {
        let machine = self.machine();
        let named = machine.names.iter().filter(|(name, _)| name.contains(part));
        named.map(|(name, &at)| (name.clone(), machine.contents[at].cached.clone())).collect()
    }

    pub fn edit(&self, name: &str, edit: impl FnOnce(&mut Vec<u8>)) {
        let mut machine = self.machine();
        let at = machine.find(name).unwrap();
        let content = &mut machine.contents[at];
        edit(&mut content.cached);
        content.durable = content.cached.clone();
    }
}

impl Disk for SimDisk {
    fn list(&self) -> io::Result<Vec<String>> {
        Ok(self.machine().names.keys().filter(|name| !name.contains('/')).cloned().collect())
    }

    fn open(&self, name: &str) -> io::Result<Arc<dyn File>> {
        Ok(Arc::new(SimFile(self.clone(), self.machine().find(&self.path(name))?)))
    }

    fn create(&self, name: &str) -> io::Result<Arc<dyn File>> {
        let mut machine = self.change()?;
        let content = machine.contents.len();
        machine.contents.push(Content::default());
        machine.name(vec![(self.path(name), Some(content))]);
        Ok(Arc::new(SimFile(self.clone(), content)))
    }

    fn rename(&self, from: &str, to: &str) -> io::Result<()> {
        let mut machine = self.change()?;
        let content = machine.find(&self.path(from))?;
        machine.name(vec![(self.path(from), None), (self.path(to), Some(content))]);
        Ok(())
    }

    fn remove(&self, name: &str) -> io::Result<()> {
        let mut machine = self.change()?;
        machine.find(&self.path(name))?;
        machine.name(vec![(self.path(name), None)]);
        Ok(())
    }

    fn sync(&self) -> io::Result<()> {
        let mut machine = self.change()?;
        machine.unsynced_names.clear();
        machine.durable_names = machine.names.clone();
        Ok(())
    }

    fn folder(&self, name: &str) -> io::Result<Arc<dyn Disk>> {
        Ok(Arc::new(Self { machine: self.machine.clone(), folder: format!("{name}/") }))
    }

    fn space(&self) -> io::Result<Space> {
        let machine = self.machine();
        Ok(Space { total: (machine.used() + machine.free()) as u64, free: machine.free() as u64 })
    }
}

struct SimFile(SimDisk, usize);

impl File for SimFile {
    fn size(&self) -> io::Result<u64> {
        Ok(self.0.machine().contents[self.1].cached.len() as u64)
    }

    fn read(&self, buffer: &mut [u8], offset: u64) -> io::Result<()> {
        let mut machine = self.0.machine();
        machine.bytes_read += buffer.len();
        let rest = machine.contents[self.1].cached.get(offset as usize..).unwrap_or_default();
        let len = rest.len().min(buffer.len());
        buffer[..len].copy_from_slice(&rest[..len]);
        Ok(())
    }

    fn read_cached(&self, _buffer: &mut [u8], _offset: u64) -> bool {
        false
    }

    fn write(&self, parts: &[&[u8]], offset: u64) -> io::Result<()> {
        let mut machine = self.0.change()?;
        let (bytes, start, free) = (parts.concat(), offset as usize, machine.free());
        let cached = &mut machine.contents[self.1].cached;
        let end = (start + bytes.len()).min(cached.len() + free);
        if end > start {
            cached.resize(end.max(cached.len()), 0);
            cached[start..end].copy_from_slice(&bytes[..end - start]);
        }
        if end < start + bytes.len() { Err(io::ErrorKind::StorageFull.into()) } else { Ok(()) }
    }

    fn truncate(&self, size: u64) -> io::Result<()> {
        self.0.change()?.contents[self.1].cached.resize(size as usize, 0);
        Ok(())
    }

    fn allocate(&self, size: u64) -> io::Result<()> {
        let start = self.size()?;
        self.write(&[&vec![0; (size - start) as usize]], start)
    }

    fn sync(&self) -> io::Result<()> {
        let mut machine = self.0.change()?;
        machine.syncs += 1;
        if std::mem::take(&mut machine.fail_next_sync) {
            return Err(io::Error::other("the disk failed"));
        }
        if !machine.skip_syncs {
            let content = &mut machine.contents[self.1];
            content.durable.clone_from(&content.cached);
        }
        Ok(())
    }
}
