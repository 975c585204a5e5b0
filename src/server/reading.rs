//! Reading the configuration file, and telling whether its writer has finished.

use std::{
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    time::Duration,
};

use tokio::{sync::watch, time::sleep};

use super::config::Config;
use crate::{error::Result, file_watch::FileWatch};

/// A changed file is read once it has stayed the same for this long, and one that is only the
/// start of what it was for longer, since it may be half written.
const STILLNESS: Duration = Duration::from_secs(1);
const STILLNESS_IF_CUT: Duration = Duration::from_secs(10);

#[derive(Clone, Default)]
pub struct Reading {
    pub text: Vec<u8>,
    /// Stays the same when the file is written in place.
    pub inode: Option<u64>,
}

impl Reading {
    pub fn of(path: &Path) -> Result<Self> {
        let inode = path.metadata().ok().map(|metadata| metadata.ino());
        Ok(Self { text: Config::text(path)?, inode })
    }

    /// Whether it stops short of `earlier`, or in the middle of a line unlike that.
    pub fn looks_cut(&self, earlier: &[u8]) -> bool {
        let lost = earlier.strip_prefix(&*self.text);
        match lost {
            Some(lost) => !lost.trim_ascii().is_empty(),
            None => earlier.ends_with(b"\n") && !self.text.ends_with(b"\n"),
        }
    }
}

/// Sends the file whenever it has changed and come to rest.
pub async fn follow(path: PathBuf, first: Vec<u8>, rested: watch::Sender<Result<Reading>>) {
    let watched = path.clone();
    let mut watch = FileWatch::new(move || vec![watched.clone()]).await;
    let text = |reading: &Result<Reading>| reading.as_ref().ok().map(|read| read.text.clone());
    let mut known = Some(first);
    loop {
        let mut found = text(&Reading::of(&path));
        while found != known {
            let is_start =
                known.as_ref().zip(found.as_ref()).is_some_and(|(k, f)| k.starts_with(f));
            sleep(if is_start { STILLNESS_IF_CUT } else { STILLNESS }).await;
            let again = Reading::of(&path);
            if std::mem::replace(&mut found, text(&again)) == found {
                known.clone_from(&found);
                let _ = rested.send(again);
            }
        }
        watch.changed().await;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_looks_cut_wherever_it_stops_short() {
        let earlier = "triggers:\n  a: {}\n  b: {}\n";
        let is_cut =
            |text: &str| Reading { text: text.into(), inode: None }.looks_cut(earlier.as_bytes());
        assert!((0..earlier.len() - 1).all(|end| is_cut(&earlier[..end])));
        assert!(is_cut("triggers:\n  c: {}"));
        assert!(!is_cut("triggers:\n  b: {}\n") && !is_cut(earlier.trim_end()));
    }
}
