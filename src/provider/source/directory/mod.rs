//! A directory's files as messages. A destination is a pattern of their names.
//!
//! A message stands for one version of one file, and only that version is ever moved or deleted.

mod file;
mod folder;
mod intake;
mod scan;

use std::{
    ffi::OsString,
    os::unix::ffi::{OsStrExt, OsStringExt},
    path::PathBuf,
    sync::{Arc, Weak},
    time::Duration,
};

use async_trait::async_trait;
use globset::GlobSet;
use parking_lot::Mutex;
use percent_encoding::{NON_ALPHANUMERIC, percent_decode_str, percent_encode};

use self::{
    folder::Folder,
    intake::{Intake, Lapsed},
    scan::{Pattern, Place},
};
use super::{
    Source, blocking,
    files::{Dir, failure},
};
use crate::{
    body::Bodies,
    error::{Error, Result},
    message::Destination,
    provider::{Browsed, Credit, Page},
};

#[derive(Clone)]
pub struct Settings {
    pub path: PathBuf,
    /// Where acknowledged files go, relative to `path`; without it they are deleted.
    pub move_to: Option<PathBuf>,
    /// How long a file must stay unchanged before it is taken.
    pub quiet_time: Duration,
    pub poll_interval: Duration,
    pub ignored: GlobSet,
    /// Finish when no file is left.
    pub once: bool,
}

pub struct Directory {
    settings: Settings,
    bodies: Arc<Bodies>,
    /// Shared by the patterns that are open.
    folder: Arc<Mutex<Weak<Folder>>>,
    lapsed: Lapsed,
}

impl Directory {
    pub fn new(settings: Settings, bodies: Arc<Bodies>) -> Self {
        Self { settings, bodies, folder: Arc::default(), lapsed: Arc::default() }
    }

    /// Runs `work` on the directory without taking it from another server.
    async fn look<T: Send + 'static>(
        &self,
        destination: &Destination,
        work: impl FnOnce(&Dir, &Pattern) -> std::io::Result<T> + Send + 'static,
    ) -> Result<T> {
        let pattern = Pattern::new(destination, &self.settings.ignored)?;
        let path = self.settings.path.clone();
        blocking(move || {
            let found = Dir::open(&path).and_then(|dir| work(&dir, &pattern));
            found.map_err(|cause| failure("list", &path, &cause))
        })
        .await
    }
}

#[async_trait]
impl Source for Directory {
    type Tap = Intake;
    const NAME: &'static str = "directory";

    fn check(&self, destination: &Destination) -> Result<()> {
        Pattern::new(destination, &self.settings.ignored).map(drop)
    }

    async fn open(&self, destination: &Destination) -> Result<Intake> {
        let pattern = Pattern::new(destination, &self.settings.ignored)?;
        let (settings, bodies) = (self.settings.clone(), self.bodies.clone());
        let (shared, lapsed) = (self.folder.clone(), self.lapsed.clone());
        blocking(move || {
            let mut shared = shared.lock();
            let folder = match shared.upgrade().filter(|folder| folder.is_current()) {
                Some(folder) => folder,
                None => Arc::new(Folder::open(&settings.path, settings.move_to.as_deref())?),
            };
            *shared = Arc::downgrade(&folder);
            Ok(Intake::new(folder, pattern, settings, bodies, lapsed))
        })
        .await
    }

    async fn depth(&self, destination: &Destination) -> Result<Option<u64>> {
        self.look(destination, |dir, pattern| {
            let mut count = 0;
            dir.list(|name| pattern.matches(name), |_, _| count += 1).map(|_| Some(count))
        })
        .await
    }

    async fn browse(&self, destination: &Destination, token: &str, credit: Credit) -> Result<Page> {
        let from = Some(token).filter(|token| !token.is_empty()).map(parse_token).transpose()?;
        self.look(destination, move |dir, pattern| {
            let scan = pattern.scan(dir, credit.count + 1, |name, stamp| {
                from.as_ref().is_none_or(|from| (stamp.modified, name) >= (from.0, &from.1))
            })?;
            let (mut page, mut left) = (Page::default(), Some(credit));
            for place in scan.oldest {
                let Some(credit) = left else {
                    page.next = Some(token_of(&place));
                    break;
                };
                let show = |stamp| file::message(dir, &place.1, stamp);
                let shown = dir.stamp(&place.1)?.map_or(Ok(None), show)?;
                left = credit.after(shown.as_ref().map_or(0, |message| message.weight()));
                page.messages.extend(shown.map(|message| Browsed { message, delivery_count: 0 }));
            }
            Ok(page)
        })
        .await
    }
}

fn token_of((modified, name): &Place) -> String {
    format!("{modified}/{}", percent_encode(name.as_bytes(), NON_ALPHANUMERIC))
}

fn parse_token(token: &str) -> Result<Place> {
    let place = token.split_once('/').and_then(|(modified, name)| {
        Some((modified.parse().ok()?, OsString::from_vec(percent_decode_str(name).collect())))
    });
    place.ok_or_else(|| Error::invalid("page_token", "give the token of the page before"))
}
