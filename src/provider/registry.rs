//! Which provider a URL picks.

use std::sync::Arc;

use url::Url;

use super::{
    Provider,
    remote::{Settings, TlsFiles},
};
use crate::error::{Error, Reason, Result};

/// A provider of this build.
struct Entry {
    /// Without TLS, and with it.
    schemes: [&'static str; 2],
    open: fn(Settings) -> Result<Arc<dyn Provider>>,
}

const PROVIDERS: &[Entry] = &[
    // One for each feature.
    #[cfg(feature = "amqp")]
    Entry { schemes: ["amqp", "amqps"], open: super::amqp::open },
    #[cfg(feature = "nats")]
    Entry { schemes: ["nats", "tls"], open: super::nats::open },
    #[cfg(feature = "rabbitmq")]
    Entry { schemes: ["rabbitmq", "rabbitmqs"], open: super::rabbitmq::open },
    #[cfg(feature = "kafka")]
    Entry { schemes: ["kafka", "kafkas"], open: super::kafka::open },
    #[cfg(feature = "redis")]
    Entry { schemes: ["redis", "rediss"], open: super::redis::open },
];

/// Checks the settings and begins to connect. It does not wait for the broker.
pub fn open(settings: Settings) -> Result<Arc<dyn Provider>> {
    let Entry { schemes: [plain, secure], open } = entry(&settings.url)?;
    if settings.url.scheme() == *plain && settings.tls != TlsFiles::default() {
        let message = format!("a {plain}:// URL does not use TLS; write {secure}://");
        return Err(Error::invalid("tls", message));
    }
    open(settings)
}

/// Whether a provider takes this URL. The error leaves the URL out, since it may hold a password.
pub fn check(url: &Url) -> Result<()> {
    entry(url)?;
    if url.host().is_none() || url.fragment().is_some() {
        let message = "write the URL as scheme://host:port, and give a password under password";
        return Err(Reason::InvalidArgument.because(message));
    }
    Ok(())
}

/// The same for URLs that differ only in their user or options.
pub fn identity(Settings { url, .. }: &Settings) -> String {
    let host = &url[url::Position::BeforeHost..url::Position::AfterPath];
    format!("{}://{}", url.scheme(), host.trim_end_matches('/'))
}

fn entry(url: &Url) -> Result<&'static Entry> {
    PROVIDERS.iter().find(|entry| entry.schemes.contains(&url.scheme())).ok_or_else(|| {
        let schemes = PROVIDERS.iter().flat_map(|entry| entry.schemes);
        let known: String = schemes.map(|scheme| format!(", {scheme}://")).collect();
        Reason::InvalidArgument.because(format!(
            "no provider takes this URL; this build has sources, embedded://, triggerd://{known}, \
             and each other provider is a Cargo feature"
        ))
    })
}
