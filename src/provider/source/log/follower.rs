//! Keeping up with a log's files as they are renamed, copied, truncated and deleted.

use std::{
    ffi::{OsStr, OsString},
    fs::File,
    io,
    path::Path,
    sync::Arc,
    time::{Duration, Instant},
};

use super::{
    Settings,
    ledger::{Identity, Ledger, Mark, Receipt},
    track::{Batch, Track, proof_before},
};
use crate::{
    error::{Error, Result},
    message::time,
    provider::{
        Credit,
        source::{
            Item,
            files::{Dir, Stamp, failure},
        },
    },
};

pub const SURVEY_INTERVAL: Duration = Duration::from_millis(500);
/// A listing can miss a file that is being renamed, so one is forgotten only after this.
const MISSING_LIMIT: Duration = Duration::from_secs(5);
/// For a track whose inode is known to have other content now.
const NO_INODE: u64 = 0;
const COMPRESSED: [&str; 7] = ["gz", "bz2", "xz", "zst", "lz4", "zip", "Z"];

/// A file under the log's name, or a rotated one.
struct Found {
    name: OsString,
    stamp: Stamp,
    live: bool,
}

/// Its methods block.
pub struct Follower {
    settings: Settings,
    ledger: Arc<Ledger>,
    /// Oldest first.
    tracks: Vec<Track>,
    surveyed: Instant,
}

impl Follower {
    /// For a destination that `is_new`, what was rotated before counts as acknowledged.
    pub fn open(settings: Settings, ledger: Arc<Ledger>, is_new: bool) -> Result<Self> {
        let track = |(&serial, mark)| Track::new(serial, mark, settings.lines.clone(), None);
        let tracks = ledger.marks.lock().files.iter().map(track).collect();
        let mut follower = Self { settings, ledger, tracks, surveyed: Instant::now() };
        follower.survey(is_new)?;
        Ok(follower)
    }

    pub fn read(&mut self, credit: Credit) -> Result<Vec<Item<Receipt>>> {
        let flush_after = self.settings.flush_after;
        let mut batch = Batch { items: Vec::new(), left: Some(credit), flush_after };
        if self.surveyed.elapsed() > SURVEY_INTERVAL {
            self.survey(false)?;
        }
        self.take(&mut batch).map_err(|cause| self.failure(&cause))?;
        if batch.left.is_some() && self.has_rotated().map_err(|cause| self.failure(&cause))? {
            self.survey(false)?;
            self.take(&mut batch).map_err(|cause| self.failure(&cause))?;
        }
        Ok(batch.items)
    }

    fn take(&mut self, batch: &mut Batch) -> io::Result<()> {
        let count = self.tracks.len();
        for (index, track) in self.tracks.iter_mut().enumerate().filter(|(_, t)| !t.is_spent()) {
            track.take(batch, !track.identity.live && index + 1 < count)?;
            if let Some(mark) = self.ledger.marks.lock().files.get_mut(&track.serial) {
                mark.identity = track.identity;
            }
            if track.broken {
                // The rest is in its copy, and comes before the later files.
                break;
            }
        }
        Ok(())
    }

    fn live(&self) -> Option<&Track> {
        self.tracks.iter().find(|track| track.identity.live && track.file.is_some())
    }

    fn has_rotated(&self) -> io::Result<bool> {
        let now = Dir::open(&self.settings.dir)?.stamp(&self.settings.name)?;
        let inode = now.filter(|stamp| stamp.size > 0).map(|stamp| stamp.inode);
        Ok(inode != self.live().map(|track| track.identity.inode)
            || self.tracks.iter().any(|track| track.broken))
    }

    /// Matches files with tracks. A new file is on record before any of it is delivered, which is
    /// what keeps its ids the same after a crash.
    fn survey(&mut self, is_new: bool) -> Result<()> {
        self.match_files(is_new).map_err(|cause| self.failure(&cause))?;
        self.surveyed = Instant::now();
        self.tracks.retain(|track| {
            !track.is_spent() || track.missed.is_none_or(|since| since.elapsed() < MISSING_LIMIT)
        });
        let mut marks = self.ledger.marks.lock();
        let known = marks.files.len();
        marks
            .files
            .retain(|serial, _| self.tracks.binary_search_by_key(serial, |t| t.serial).is_ok());
        let mut changed = is_new || marks.files.len() != known;
        for track in &self.tracks {
            let mark = marks.files.entry(track.serial).or_default();
            changed |= std::mem::replace(&mut mark.identity, track.identity) != track.identity;
        }
        drop(marks);
        if changed { self.ledger.save() } else { Ok(()) }
    }

    fn match_files(&mut self, is_new: bool) -> io::Result<()> {
        // Before the listing, which then shows the copy of any file that was truncated.
        self.tracks.iter_mut().try_for_each(Track::check)?;
        let dir = Dir::open(&self.settings.dir)?;
        let mut strangers = self.list(&dir)?;
        let mut lost = Vec::new();
        for (index, track) in self.tracks.iter_mut().enumerate() {
            if !find(track, &dir, &mut strangers)? {
                lost.push(index);
            }
        }
        for index in lost {
            let track = &mut self.tracks[index];
            if track.identity.live && find_copy(track, &dir, &mut strangers)? {
                continue;
            }
            if track.may_lack_some() && (track.broken || track.missed.is_none()) {
                let log = self.settings.dir.join(&self.settings.name);
                let text = "a file was truncated, deleted or compressed, and no copy was found";
                tracing::warn!(?log, "{text}; any entries that had not been read are lost");
            }
            if track.broken {
                (track.file, track.broken, track.identity.inode) = (None, false, NO_INODE);
            }
            track.missed.get_or_insert_with(Instant::now);
        }
        self.adopt(&dir, strangers, is_new)?;
        self.tracks.iter_mut().try_for_each(|track| track.rest(self.settings.linger))
    }

    /// Oldest first, and the live one last. An empty file has nothing to know it by.
    fn list(&self, dir: &Dir) -> io::Result<Vec<Found>> {
        let Settings { name: own, rotated, .. } = &self.settings;
        if dir.path.join(own).symlink_metadata().is_ok_and(|found| !found.is_file()) {
            return Err(io::Error::other("it is a link or not a regular file"));
        }
        let is_compressed = |name: &OsStr| {
            Path::new(name).extension().is_some_and(|e| COMPRESSED.iter().any(|c| e == *c))
        };
        let mut all = Vec::new();
        dir.list(
            |name| name == own || (rotated.is_match(name) && !is_compressed(name)),
            |name, stamp| all.push(Found { name: name.to_owned(), stamp, live: name == own }),
        )?;
        all.retain(|found| found.stamp.size > 0);
        all.sort_by_key(|found| (found.stamp.inode, !found.live));
        all.dedup_by_key(|found| found.stamp.inode);
        // Of two that were written within one tick of the clock, `.2` is older than `.1`.
        all.sort_by(|a, b| {
            (a.live, a.stamp.modified, &b.name).cmp(&(b.live, b.stamp.modified, &a.name))
        });
        Ok(all)
    }

    /// Begins to follow the files that no track knows. The live one goes first, since the others
    /// may be copies of it.
    fn adopt(&mut self, dir: &Dir, strangers: Vec<Found>, is_new: bool) -> io::Result<()> {
        let after = self.tracks.last().map_or(0, |track| track.serial + 1);
        let first = after.max(time::now_millis() as u64 * 1000);
        for (index, found) in strangers.into_iter().enumerate().rev() {
            let Some((file, stamp)) = dir.open_file(&found.name, found.stamp.inode)? else {
                continue;
            };
            let identity = Identity::of(&file, stamp, found.live)?;
            if identity.head.size == 0 || (!found.live && self.may_copy_live(&file, identity)?) {
                continue;
            }
            let (serial, mut mark) = (first + index as u64, Mark::default());
            if is_new && (!found.live || self.settings.from_end) {
                mark.acknowledge(0..stamp.size);
                mark.anchor = proof_before(&file, stamp.size)?;
            } else if identity.head.offset > 0 {
                mark.acknowledge(0..identity.head.offset);
            }
            // Still without its identity, which tells the survey that there is something to save.
            self.ledger.marks.lock().files.insert(serial, mark.clone());
            let (mark, lines) = (Mark { identity, ..mark }, self.settings.lines.clone());
            let mut track = Track::new(serial, &mark, lines, Some((file, stamp)));
            track.rest(self.settings.linger)?;
            self.tracks.push(track);
        }
        self.tracks.sort_by_key(|track| track.serial);
        Ok(())
    }

    /// Whether `file` may be a copy of the live file, which is about to be truncated.
    fn may_copy_live(&self, file: &File, copy: Identity) -> io::Result<bool> {
        let Some((track, live)) = self.live().and_then(|t| Some((t, t.file.as_ref()?))) else {
            return Ok(false);
        };
        let alike = copy.head.holds(live)? && proof_before(file, copy.size)?.holds(live)?;
        Ok(alike || !track.fits(live)?)
    }

    fn failure(&self, cause: &io::Error) -> Error {
        failure("follow", &self.settings.dir.join(&self.settings.name), cause)
    }
}

/// Takes a track's own file out of `strangers`, and tells whether the track can go on.
fn find(track: &mut Track, dir: &Dir, strangers: &mut Vec<Found>) -> io::Result<bool> {
    let index = strangers.iter().position(|found| found.stamp.inode == track.identity.inode);
    let Some(index) = index.filter(|_| !track.broken) else {
        let is_open = track.file.is_some() && !track.broken;
        if is_open {
            track.identity.live = false;
            track.missed.get_or_insert_with(Instant::now);
        }
        return Ok(is_open);
    };
    let Found { name, stamp, live } = &strangers[index];
    if track.file.is_none() && (*stamp != track.seen || *live || track.may_lack_some()) {
        match dir.open_file(name, stamp.inode)? {
            Some((file, stamp)) if track.recognises(&file)? => track.resume(file, stamp)?,
            Some(_) => {
                track.identity.inode = NO_INODE;
                return Ok(false);
            }
            // It has just been renamed, and the next survey finds it.
            None => {}
        }
    }
    (track.identity.live, track.missed) = (*live, None);
    strangers.remove(index);
    Ok(true)
}

/// Moves the track of a truncated file to its copy, and tells whether there is one.
fn find_copy(track: &mut Track, dir: &Dir, strangers: &mut Vec<Found>) -> io::Result<bool> {
    // A short copy is known by its beginning alone, which is enough only just after a truncation.
    for short in [false].into_iter().chain(track.broken.then_some(true)) {
        for index in 0..strangers.len() {
            let Found { name, stamp, live: false } = &strangers[index] else { continue };
            let Some((file, stamp)) = dir.open_file(name, stamp.inode)? else { continue };
            if if short { track.is_longer_than(&file, stamp)? } else { track.fits(&file)? } {
                strangers.remove(index);
                (track.identity.live, track.identity.short) = (false, short);
                return track.resume(file, stamp).map(|()| true);
            }
        }
    }
    Ok(false)
}
