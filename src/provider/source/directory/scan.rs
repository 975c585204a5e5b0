//! Finding a pattern's files, oldest first.

use std::{
    collections::BinaryHeap,
    ffi::{OsStr, OsString},
    io,
    os::unix::ffi::OsStrExt,
};

use globset::{Glob, GlobMatcher, GlobSet};

use crate::{
    error::{Reason, Result},
    message::Destination,
    provider::source::files::{Dir, Stamp},
};

#[derive(Clone)]
pub struct Pattern {
    glob: GlobMatcher,
    ignored: GlobSet,
}

/// A file's place in the order: when it was modified, and its name.
pub type Place = (i128, OsString);

pub struct Scan {
    pub oldest: Vec<Place>,
    /// The names in the directory, which is what the scan cost.
    pub names: u32,
}

impl Pattern {
    pub fn new(destination: &Destination, ignored: &GlobSet) -> Result<Self> {
        let refuse = |fault: &str| {
            Reason::InvalidArgument.because(format!("{fault}; give a pattern such as *.csv"))
        };
        let text = destination.as_str();
        if text.contains('/') {
            return Err(refuse("only the directory's own files are taken, so / cannot match"));
        }
        if text.starts_with('.') {
            return Err(refuse("a file whose name starts with a dot is never taken"));
        }
        let glob = Glob::new(text).map_err(|cause| refuse(&cause.kind().to_string()))?;
        Ok(Self { glob: glob.compile_matcher(), ignored: ignored.clone() })
    }

    pub fn matches(&self, name: &OsStr) -> bool {
        !name.as_bytes().starts_with(b".")
            && self.glob.is_match(name)
            && !self.ignored.is_match(name)
    }

    /// Up to `limit` of the files that `wanted` passes. It blocks.
    pub fn scan(
        &self,
        dir: &Dir,
        limit: usize,
        mut wanted: impl FnMut(&OsStr, Stamp) -> bool,
    ) -> io::Result<Scan> {
        let mut oldest = BinaryHeap::new();
        let visit = |name: &OsStr, stamp: Stamp| {
            if wanted(name, stamp) {
                oldest.push((stamp.modified, name.to_owned()));
            }
            if oldest.len() > limit {
                oldest.pop();
            }
        };
        let names = dir.list(|name| self.matches(name), visit)?;
        Ok(Scan { oldest: oldest.into_sorted_vec(), names })
    }
}
