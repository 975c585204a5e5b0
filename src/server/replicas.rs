//! The state that replicas share: its configuration, and keeping this server in step with it.

use std::{path::PathBuf, sync::Arc, time::Duration};

use async_trait::async_trait;
use serde::Deserialize;
use url::Url;

use super::{
    config::Text,
    connection_config::{TlsConfig, lease},
};
use crate::{
    api::Api,
    body::BodyHolder,
    error::Result,
    provider::remote::Settings,
    state::{Kind, Shared},
};

const DEFAULT_SCHEMA: &str = "triggerd";
const DEFAULT_LEASE: Duration = Duration::from_secs(10);

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct StateConfig {
    /// `postgres://user@host:port/database`.
    url: Text<Url>,
    /// It needs no percent-encoding. Default: the URL's.
    username: Option<Text<String>>,
    /// Likewise. Default: the URL's.
    password: Option<Text<String>>,
    /// Any file here turns TLS on for loopback too. Default: the system's authorities.
    tls: Option<TlsConfig>,
    /// Where the tables are. Deployments with different schemas share nothing. Default: `triggerd`.
    schema: Option<Text<String>>,
    /// How long a replica may be silent before the others take over its work; `1s` to `1h`.
    /// Default: `10s`.
    lease: Option<Text<humantime::Duration>>,
}

impl StateConfig {
    pub fn paths(&mut self) -> impl Iterator<Item = &mut Text<PathBuf>> {
        self.tls.iter_mut().flat_map(TlsConfig::paths).flatten()
    }

    /// It waits only a little for a store that is away.
    pub async fn open(&self) -> Result<Arc<dyn Shared>> {
        store::open(&self.settings()?, self.schema()).await
    }

    /// Connects nowhere.
    pub fn check(&self) -> Result<()> {
        store::check(&self.settings()?, self.schema())
    }

    fn schema(&self) -> &str {
        self.schema.as_ref().map_or(DEFAULT_SCHEMA, |text| &text.0)
    }

    fn settings(&self) -> Result<Settings> {
        let lease = lease(&self.lease, DEFAULT_LEASE)?;
        Ok(Settings {
            username: self.username.clone().map(|text| text.0),
            password: self.password.clone().map(|text| text.0),
            tls: self.tls.as_ref().map(TlsConfig::files).transpose()?.unwrap_or_default(),
            lease,
            ..Settings::new(self.url.0.clone())
        })
    }
}

#[cfg(feature = "postgres")]
mod store {
    use super::{Arc, Result, Settings, Shared};
    use crate::state::Postgres;

    pub fn check(settings: &Settings, schema: &str) -> Result<()> {
        Postgres::check(settings, schema)
    }

    pub async fn open(settings: &Settings, schema: &str) -> Result<Arc<dyn Shared>> {
        Ok(Arc::new(Postgres::open(settings, schema).await?))
    }
}

#[cfg(not(feature = "postgres"))]
mod store {
    use super::{Arc, Result, Settings, Shared};
    use crate::error::Reason;

    const ABSENT: &str = "this build has no PostgreSQL; build it with the feature postgres";

    pub fn check(_: &Settings, _: &str) -> Result<()> {
        Err(Reason::Unsupported.because(ABSENT))
    }

    pub async fn open(_: &Settings, _: &str) -> Result<Arc<dyn Shared>> {
        Err(Reason::Unsupported.because(ABSENT))
    }
}

/// Starts the shared consumers and triggers, at once or when the store is back.
pub async fn take_part(api: &Api) {
    let Some(store) = &api.context.shared else { return };
    let (own, kept) = (api.clone(), store.clone());
    let taking_part = async move {
        tokio::join!(follow(&own, &*kept), own.triggers.keep_offering(&*kept));
    };
    api.context.tasks.spawn(api.stopped.clone().run_until_cancelled_owned(taking_part));
    store.catch_up().await;
}

async fn follow(api: &Api, store: &dyn Shared) {
    let mut followed = 0;
    loop {
        for revised in store.revisions(followed).await {
            followed = revised.revision;
            match revised.kind {
                Kind::Consumer => api.consumers.follow(revised).await,
                Kind::Trigger => api.triggers.follow(store, revised).await,
                Kind::Setting => api.triggers.follow_setting(revised),
            }
        }
    }
}

/// The joins that can have parts in a shared body store.
pub struct Joins(pub Arc<dyn BodyHolder>, pub Option<Arc<dyn Shared>>);

#[async_trait]
impl BodyHolder for Joins {
    async fn needs_body(&self, body: &str) -> Result<bool> {
        match (self.0.needs_body(body).await?, &self.1) {
            (false, Some(shared)) => shared.needs_body(body).await,
            (needed, _) => Ok(needed),
        }
    }
}
