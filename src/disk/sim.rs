//! A disk in memory that loses power, tears writes, fails syncs, flips bits and fills up.

use std::{collections::BTreeMap, io, sync::Arc};

use parking_lot::{Mutex, MutexGuard};
use rand::{RngExt, SeedableRng, rngs::StdRng};

use super::{Disk, File, Space, pages::Pages};

/// How often each thing has happened.
#[derive(Clone, Default)]
pub struct Tally(pub Arc<Mutex<BTreeMap<&'static str, u64>>>);

impl Tally {
    pub fn add(&self, event: &'static str, count: usize) {
        *self.0.lock().entry(event).or_default() += count as u64;
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Node {
    Folder,
    File(usize),
}

type Names = BTreeMap<String, Node>;
/// Paths in one directory, given or taken by one atomic operation.
type Naming = Vec<(String, Option<Node>)>;

#[derive(Clone, Default)]
pub struct Machine {
    contents: Vec<Pages>,
    names: Names,
    durable_names: Names,
    unsynced_names: Vec<Naming>,
    /// The most that is written whole or not at all.
    pub sector: usize,
    /// Decides what a failed sync leaves.
    pub seed: u64,
    pub capacity: Option<usize>,
    pub fail_next_sync: bool,
    /// How many more changes succeed before the process dies, which fails all the rest.
    pub fuse: Option<usize>,
    /// The fuse that a failed sync sets.
    pub fuse_after_failure: Option<usize>,
    /// How many more changes come before `fail_next_sync` is set.
    pub failing_in: Option<usize>,
    /// How many more changes come before the disk has only so many bytes free.
    pub filling_in: Option<(usize, usize)>,
    /// The paths whose syncs succeed and do nothing.
    pub skips_sync: Option<fn(&str) -> bool>,
    /// The thread whose change was the first to find the fuse blown.
    pub died_in: Option<String>,
    pub sync_failed: bool,
    pub was_full: bool,
    pub syncs: usize,
    pub bytes_read: usize,
    pub tally: Tally,
}

fn apply(names: &mut Names, naming: &Naming) {
    for (name, node) in naming {
        match node {
            Some(node) => names.insert(name.clone(), *node),
            None => names.remove(name),
        };
    }
}

/// Empty for the root, and otherwise with its last slash.
fn parent(path: &str) -> &str {
    &path[..path.rfind('/').map_or(0, |slash| slash + 1)]
}

/// Counts down, and says whether it has just run out.
fn is_due(left: &mut usize) -> bool {
    left.checked_sub(1).map(|fewer| *left = fewer).is_none()
}

impl Machine {
    fn name(&mut self, naming: Naming) {
        apply(&mut self.names, &naming);
        self.unsynced_names.push(naming);
    }

    fn find(&self, path: &str) -> io::Result<usize> {
        match self.names.get(path) {
            Some(&Node::File(content)) => Ok(content),
            _ => Err(io::ErrorKind::NotFound.into()),
        }
    }

    fn files(&self) -> impl Iterator<Item = (&String, &Pages)> {
        self.names.iter().filter_map(|(path, node)| match *node {
            Node::File(content) => Some((path, &self.contents[content])),
            Node::Folder => None,
        })
    }

    pub fn used(&self) -> usize {
        self.files().map(|(_, pages)| pages.cached.len()).sum()
    }

    fn free(&self) -> usize {
        self.capacity.map_or(usize::MAX / 4, |capacity| capacity.saturating_sub(self.used()))
    }

    fn refuse_for_space(&mut self) -> io::Result<()> {
        self.was_full = true;
        self.tally.add("writes to a full disk", 1);
        Err(io::ErrorKind::StorageFull.into())
    }

    fn begin_sync(&mut self) -> io::Result<()> {
        if !std::mem::take(&mut self.fail_next_sync) {
            return Ok(());
        }
        self.sync_failed = true;
        self.fuse = self.fuse_after_failure.take().or(self.fuse);
        self.tally.add("failed syncs", 1);
        Err(io::Error::other("the disk failed"))
    }
}

/// One directory of a machine.
#[derive(Clone)]
pub struct SimDisk {
    machine: Arc<Mutex<Machine>>,
    folder: String,
}

impl Default for SimDisk {
    fn default() -> Self {
        Self::of(Machine { sector: 512, ..Machine::default() })
    }
}

impl SimDisk {
    fn of(machine: Machine) -> Self {
        Self { machine: Arc::new(Mutex::new(machine)), folder: String::new() }
    }

    pub fn machine(&self) -> MutexGuard<'_, Machine> {
        self.machine.lock()
    }

    /// Whether the process has died.
    pub fn is_off(&self) -> bool {
        self.machine().died_in.is_some()
    }

    /// Whether it may be failing calls for another cause than space.
    pub fn is_broken(&self) -> bool {
        self.is_off() || self.machine().sync_failed
    }

    /// Calls off the faults that are still to come, and frees space.
    pub fn calm(&self) {
        let machine = &mut *self.machine();
        machine.fuse = machine.fuse.filter(|_| machine.died_in.is_some());
        (machine.failing_in, machine.filling_in, machine.capacity) = (None, None, None);
        (machine.fail_next_sync, machine.fuse_after_failure) = (false, None);
        machine.was_full = false;
    }

    fn change(&self) -> io::Result<MutexGuard<'_, Machine>> {
        let mut machine = self.machine();
        if machine.fuse.as_mut().is_some_and(is_due) {
            let thread = std::thread::current();
            machine.died_in.get_or_insert_with(|| thread.name().unwrap_or_default().to_owned());
            return Err(io::Error::other("the process is dead"));
        }
        machine.fail_next_sync |= machine.failing_in.take_if(is_due).is_some();
        if let Some((_, free)) = machine.filling_in.take_if(|(left, _)| is_due(left)) {
            machine.capacity = Some(machine.used() + free);
        }
        Ok(machine)
    }

    fn path(&self, name: &str) -> String {
        format!("{}{name}", self.folder)
    }

    /// What a new process finds if this one is killed now: the page cache survives.
    pub fn after_kill(&self) -> Self {
        let machine = self.machine().clone();
        Self::of(Machine { fuse: None, died_in: None, sync_failed: false, ..machine })
    }

    /// What a new process finds if the power fails now: any part of what was not synced.
    pub fn after_power_cut(&self, rng: &mut StdRng) -> Self {
        let disk = self.after_kill();
        let machine = &mut *disk.machine.lock();
        for naming in machine.unsynced_names.drain(..) {
            match rng.random() {
                true => apply(&mut machine.durable_names, &naming),
                false => machine.tally.add("lost directory changes", 1),
            }
        }
        machine.names.clear();
        let mut contents = Vec::new();
        // A directory sorts before what is in it.
        for (path, mut node) in std::mem::take(&mut machine.durable_names) {
            let folder = parent(&path).trim_end_matches('/');
            if !folder.is_empty() && !machine.names.contains_key(folder) {
                continue;
            }
            if let Node::File(content) = &mut node {
                let mut pages = machine.contents[*content].clone();
                let landed = pages.lose_power(machine.sector, rng);
                let event = if landed.kept > 0 { "torn writes" } else { "lost writes" };
                machine.tally.add(event, usize::from(landed.lost > 0));
                *content = contents.len();
                contents.push(pages);
            }
            machine.names.insert(path, node);
        }
        (machine.contents, machine.durable_names) = (contents, machine.names.clone());
        disk.clone()
    }

    /// What a new process finds after a power cut that keeps nothing but what was synced.
    pub fn synced_only(&self) -> Self {
        let disk = self.after_kill();
        let mut machine = disk.machine();
        machine.unsynced_names.clear();
        machine.contents.iter_mut().for_each(Pages::forget_unsynced);
        drop(machine);
        disk.after_power_cut(&mut StdRng::seed_from_u64(0))
    }

    /// Every file whose path contains `part`.
    pub fn files(&self, part: &str) -> BTreeMap<String, Vec<u8>> {
        let machine = self.machine();
        let named = machine.files().filter(|(path, _)| path.contains(part));
        named.map(|(path, pages)| (path.clone(), pages.cached.clone())).collect()
    }

    pub fn edit(&self, path: &str, edit: impl FnOnce(&mut Vec<u8>)) {
        let mut machine = self.machine();
        let at = machine.find(path).unwrap();
        let pages = &mut machine.contents[at];
        pages.sync();
        edit(&mut pages.cached);
        pages.durable = pages.cached.clone();
    }
}

impl Disk for SimDisk {
    fn list(&self) -> io::Result<Vec<String>> {
        let machine = self.machine();
        let inside = machine.names.keys().filter(|path| parent(path) == self.folder);
        Ok(inside.map(|path| path[self.folder.len()..].to_owned()).collect())
    }

    fn view(&self, name: &str) -> io::Result<Arc<dyn File>> {
        self.open(name)
    }

    fn open(&self, name: &str) -> io::Result<Arc<dyn File>> {
        Ok(Arc::new(SimFile(self.clone(), self.machine().find(&self.path(name))?)))
    }

    fn create(&self, name: &str) -> io::Result<Arc<dyn File>> {
        let (mut machine, path) = (self.change()?, self.path(name));
        let content = machine.find(&path).unwrap_or(machine.contents.len());
        if content == machine.contents.len() {
            machine.contents.push(Pages::default());
            machine.name(vec![(path, Some(Node::File(content)))]);
        }
        machine.contents[content].resize(0);
        Ok(Arc::new(SimFile(self.clone(), content)))
    }

    fn rename(&self, from: &str, to: &str) -> io::Result<()> {
        let mut machine = self.change()?;
        let file = Node::File(machine.find(&self.path(from))?);
        machine.name(vec![(self.path(from), None), (self.path(to), Some(file))]);
        Ok(())
    }

    fn remove(&self, name: &str) -> io::Result<()> {
        let mut machine = self.change()?;
        machine.find(&self.path(name))?;
        machine.name(vec![(self.path(name), None)]);
        Ok(())
    }

    /// After a failure, the changes stay unsynced.
    fn sync(&self) -> io::Result<()> {
        let machine = &mut *self.change()?;
        machine.begin_sync()?;
        if !machine.skips_sync.is_some_and(|skips| skips(&self.folder)) {
            let is_here = |naming: &mut Naming| parent(&naming[0].0) == self.folder;
            for naming in machine.unsynced_names.extract_if(.., is_here) {
                apply(&mut machine.durable_names, &naming);
            }
        }
        Ok(())
    }

    fn folder(&self, name: &str) -> io::Result<Arc<dyn Disk>> {
        let path = self.path(name);
        if !self.machine().names.contains_key(&path) {
            self.change()?.name(vec![(path.clone(), Some(Node::Folder))]);
        }
        self.sync()?;
        Ok(Arc::new(Self { machine: self.machine.clone(), folder: format!("{path}/") }))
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

    fn read_exact(&self, buffer: &mut [u8], offset: u64) -> io::Result<()> {
        let mut machine = self.0.machine();
        machine.bytes_read += buffer.len();
        let rest = machine.contents[self.1].cached.get(offset as usize..).unwrap_or_default();
        let len = rest.len().min(buffer.len());
        buffer[..len].copy_from_slice(&rest[..len]);
        if len < buffer.len() { Err(io::ErrorKind::UnexpectedEof.into()) } else { Ok(()) }
    }

    fn read_cached(&self, _buffer: &mut [u8], _offset: u64) -> bool {
        false
    }

    fn write(&self, parts: &[&[u8]], offset: u64) -> io::Result<()> {
        let machine = &mut *self.0.change()?;
        let (bytes, start, free) = (parts.concat(), offset as usize, machine.free());
        let pages = &mut machine.contents[self.1];
        let fitting = bytes.len().min((pages.cached.len() + free).saturating_sub(start));
        if fitting > 0 {
            pages.write(&bytes[..fitting], start, machine.sector);
        }
        if fitting < bytes.len() { machine.refuse_for_space() } else { Ok(()) }
    }

    fn truncate(&self, size: u64) -> io::Result<()> {
        let mut machine = self.0.change()?;
        if size as usize > machine.contents[self.1].cached.len() + machine.free() {
            return machine.refuse_for_space();
        }
        machine.contents[self.1].resize(size as usize);
        Ok(())
    }

    fn allocate(&self, size: u64) -> io::Result<()> {
        let start = self.size()?;
        self.write(&[&vec![0; (size - start) as usize]], start)
    }

    fn sync(&self) -> io::Result<()> {
        let machine = &mut *self.0.change()?;
        machine.syncs += 1;
        if let Err(failure) = machine.begin_sync() {
            let mut rng = StdRng::seed_from_u64(machine.seed ^ machine.syncs as u64);
            machine.contents[self.1].fail_sync(machine.sector, &mut rng);
            return Err(failure);
        }
        let mut paths = machine.names.iter().filter(|(_, node)| **node == Node::File(self.1));
        if !machine.skips_sync.is_some_and(|skips| paths.any(|(path, _)| skips(path))) {
            machine.contents[self.1].sync();
        }
        Ok(())
    }
}
