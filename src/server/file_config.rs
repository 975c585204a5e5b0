//! The settings of the sources that read files: a directory, and a followed log.

use std::{ffi::OsString, os::unix::ffi::OsStringExt, path::PathBuf, sync::Arc, time::Duration};

use bytesize::ByteSize;
use globset::{Glob, GlobSet};
use percent_encoding::percent_decode_str;
use regex::bytes::Regex;
use serde::Deserialize;
use url::Url;

use super::{config::Text, connection_config::ConnectionConfig};
use crate::{
    error::{Error, Result},
    message::MAX_INLINE_BODY,
    provider::{
        Provider,
        source::{self, Site, directory, framing::Lines, log},
    },
};

/// What common programs call a file until they have written all of it.
const UNFINISHED: &str = "*.{tmp,part,partial,filepart,crdownload}";
const LEAST_POLL_INTERVAL: Duration = Duration::from_millis(10);
const LINGER: Duration = Duration::from_secs(30);

type Length = Option<Text<humantime::Duration>>;

#[derive(Clone, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct DirectoryConfig {
    /// Where acknowledged files go: on the same file system, and relative to the directory.
    /// Default: `done`.
    move_to: Option<Text<PathBuf>>,
    /// Delete them instead. Default: `false`.
    delete: bool,
    /// How long a file must stay unchanged before it is taken. Default: `5s`.
    quiet_time: Length,
    /// How often to look when nothing is waiting; at least `10ms`. Default: `1s`.
    poll_interval: Length,
    /// Patterns of names that are never taken. Default:
    /// `["*.{tmp,part,partial,filepart,crdownload}"]`.
    ignore: Option<Vec<Text<Glob>>>,
    /// Stop the receiver when no file of its pattern is left. Default: `false`.
    once: bool,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct LogConfig {
    /// A new destination passes over what the file already holds. Default: `false`.
    from_end: bool,
    /// A pattern of the names that rotation gives the file, in the same directory. Default: its
    /// name and `[._-][0-9]*`.
    rotated: Option<Text<Glob>>,
    /// A regular expression, tried on a line's first 256 bytes. Other lines join the entry before.
    /// Default: each line is an entry.
    entry_start: Option<Text<Regex>>,
    /// A longer entry comes in pieces; `1KiB` to `3MiB`. Default: `1MiB`.
    max_entry_size: Option<Text<ByteSize>>,
    /// How long an entry that may be incomplete waits for more. Default: `5s`.
    flush_after: Length,
    /// How often to look at the end of the file; at least `10ms`. Default: `100ms`.
    poll_interval: Length,
}

pub fn directory(url: &Url, wanted: &ConnectionConfig, site: Site) -> Result<Arc<dyn Provider>> {
    let (path, config) = (path_in(url)?, wanted.directory.clone().unwrap_or_default());
    let settings = config.settings(path).map_err(|error| error.at("directory"))?;
    Ok(source::provider(directory::Directory::new(settings, site.bodies.clone()), site))
}

pub fn log(url: &Url, wanted: &ConnectionConfig, site: Site) -> Result<Arc<dyn Provider>> {
    let path = path_in(url)?;
    let parts = path.parent().zip(path.file_name()).filter(|_| !url.path().ends_with('/'));
    let (dir, name) = parts.ok_or_else(|| Error::invalid("url", "name the log's file"))?;
    let settings = wanted.log.clone().unwrap_or_default().settings(dir.into(), name.into());
    let settings = settings.map_err(|error| error.at("log"))?;
    Ok(source::provider(log::Log { settings, state_dir: site.dir.clone() }, site))
}

impl DirectoryConfig {
    fn settings(self, path: PathBuf) -> Result<directory::Settings> {
        let move_to = match (self.move_to, self.delete) {
            (Some(_), true) => return Err(Error::invalid("delete", "give this or move_to")),
            (None, true) => None,
            (given, false) => Some(given.map_or("done".into(), |path| path.0)),
        };
        let ignored = match self.ignore {
            Some(globs) => GlobSet::new(globs.into_iter().map(|glob| glob.0)),
            None => Glob::new(UNFINISHED).and_then(|glob| GlobSet::new([glob])),
        };
        Ok(directory::Settings {
            path,
            move_to,
            quiet_time: or(self.quiet_time, Duration::from_secs(5)),
            poll_interval: poll_interval(self.poll_interval, Duration::from_secs(1))?,
            ignored: ignored.map_err(|cause| Error::invalid("ignore", cause.to_string()))?,
            once: self.once,
        })
    }
}

impl LogConfig {
    fn settings(self, dir: PathBuf, name: OsString) -> Result<log::Settings> {
        let max_size = self.max_entry_size.map_or(ByteSize::mib(1), |size| size.0);
        if !(ByteSize::kib(1)..=ByteSize::b(MAX_INLINE_BODY as u64)).contains(&max_size) {
            return Err(Error::invalid("max_entry_size", "give a size from 1KiB to 3MiB"));
        }
        let numbered = format!("{}[._-][0-9]*", globset::escape(&name.to_string_lossy()));
        let rotated = self.rotated.map_or_else(|| Glob::new(&numbered), |glob| Ok(glob.0));
        let rotated = rotated.map_err(|cause| Error::invalid("rotated", cause.to_string()))?;
        if rotated.glob().contains('/') {
            return Err(Error::invalid(
                "rotated",
                "give a pattern of names in the log's directory",
            ));
        }
        Ok(log::Settings {
            dir,
            name,
            rotated: rotated.compile_matcher(),
            lines: Lines::new(max_size.as_u64() as usize, self.entry_start.map(|start| start.0)),
            from_end: self.from_end,
            linger: LINGER,
            flush_after: or(self.flush_after, Duration::from_secs(5)),
            poll_interval: poll_interval(self.poll_interval, Duration::from_millis(100))?,
        })
    }
}

fn path_in(url: &Url) -> Result<PathBuf> {
    if url.has_host() || url.cannot_be_a_base() || url.query().or(url.fragment()).is_some() {
        let message = format!("write {}:///full/path, with %3F for ? and %23 for #", url.scheme());
        return Err(Error::invalid("url", message));
    }
    Ok(OsString::from_vec(percent_decode_str(url.path()).collect()).into())
}

fn or(given: Length, usual: Duration) -> Duration {
    given.map_or(usual, |length| *length.0)
}

fn poll_interval(given: Length, usual: Duration) -> Result<Duration> {
    let interval = Some(or(given, usual)).filter(|&interval| interval >= LEAST_POLL_INTERVAL);
    interval.ok_or_else(|| Error::invalid("poll_interval", "give at least 10ms"))
}
