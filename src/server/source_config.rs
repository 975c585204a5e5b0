//! The sources that a connection's URL can name, and the settings of each.

use std::sync::Arc;

use chrono_tz::Tz;
use serde::Deserialize;
use url::Url;

use super::{config::Text, connection_config::ConnectionConfig, file_config};
use crate::{
    error::{Error, Result},
    provider::{
        Provider,
        source::{
            self, Site,
            heartbeat::{Heartbeat, Schedule},
        },
    },
};

const MAX_TICK_BYTES: usize = 64 << 10;

pub struct SourceKind {
    pub schemes: &'static [&'static str],
    /// The keys that its connection may have beside `url`.
    pub keys: &'static [&'static str],
    /// Checks the settings. It does not touch the origin.
    pub open: fn(&Url, &ConnectionConfig, Site) -> Result<Arc<dyn Provider>>,
}

/// Each has a section of its own in [`ConnectionConfig`].
pub const SOURCES: &[SourceKind] = &[
    SourceKind { schemes: &["heartbeat"], keys: &["heartbeat"], open: heartbeat },
    SourceKind {
        schemes: &["tcp", "udp"],
        keys: &["listener"],
        open: super::listener_config::open,
    },
    #[cfg(feature = "postgres")]
    SourceKind {
        schemes: &crate::postgres::SCHEMES,
        keys: &["outbox", "username", "password", "tls", "lease"],
        open: super::outbox_config::open,
    },
    SourceKind { schemes: &["file"], keys: &["directory"], open: file_config::directory },
    SourceKind { schemes: &["log"], keys: &["log"], open: file_config::log },
];

#[derive(Clone, Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct HeartbeatConfig {
    /// `10ms` to a year. Ticks fall on its multiples since 1970, so `1h` ticks on the hour in UTC.
    /// Give this or `cron`.
    interval: Option<Text<humantime::Duration>>,
    /// Minute, hour, day, month and weekday, with an optional second first.
    cron: Option<Text<String>>,
    /// An IANA name, for `cron`. Default: `UTC`.
    time_zone: Option<Text<Tz>>,
    /// Each tick's text, up to 64 KiB. Default: empty.
    body: Option<Text<String>>,
}

fn heartbeat(url: &Url, wanted: &ConnectionConfig, site: Site) -> Result<Arc<dyn Provider>> {
    if !matches!(url.as_str(), "heartbeat:" | "heartbeat://") {
        return Err(Error::invalid("url", "write heartbeat://, and the rest under heartbeat"));
    }
    let HeartbeatConfig { interval, cron, time_zone, body } =
        wanted.heartbeat.clone().unwrap_or_default();
    let body = body.map(|text| text.0).unwrap_or_default();
    let schedule = match (interval, cron, time_zone) {
        _ if body.len() > MAX_TICK_BYTES => Err(Error::invalid("body", "give at most 64 KiB")),
        (Some(interval), None, None) => Schedule::interval(*interval.0),
        (Some(_), None, Some(_)) => Err(Error::invalid("time_zone", "this is only for cron")),
        (None, Some(cron), zone) => Schedule::cron(&cron.0, zone.map_or(Tz::UTC, |zone| zone.0)),
        _ => Err(Error::invalid("interval", "give either interval or cron")),
    };
    let schedule = schedule.map_err(|error| error.at("heartbeat"))?;
    Ok(source::provider(Heartbeat { schedule, body: body.into(), site: site.clone() }, site))
}
