//! Building the server's parts from the configuration, and taking them down in order.

use std::{sync::Arc, time::Duration};

use futures_util::future::join_all;
use tokio::{task::JoinSet, time::timeout};
use tokio_util::{sync::CancellationToken, task::TaskTracker};

use super::{
    agents,
    config::{Config, Text},
    connections,
    data_dir::DataDir,
    declared::Declared,
    formats,
    replicas::{self, Joins},
};
use crate::{
    api::{Api, Configuration},
    budget::{Budget, DEFAULT_BUDGET},
    connection::{Connection, Connections},
    consumer::Consumers,
    context::Context,
    error::Result,
    producer::Producer,
    provider::Provider,
    receiver::Receivers,
    state::{Local, Shared},
    trigger::{
        Triggers,
        service::{Access, Services},
    },
};

/// How long consumers' clients get to settle what they hold. Unlike a running invocation, a held
/// delivery may be one that its client has forgotten.
const CONSUMER_GRACE: Duration = Duration::from_secs(3);
/// How long the last settlements get, in case a broker is away.
const CLOSE_GRACE: Duration = Duration::from_secs(2);

pub struct Parts {
    pub api: Api,
    providers: Vec<Arc<dyn Provider>>,
    collectors: JoinSet<()>,
    _locks: Vec<DataDir>,
}

impl Parts {
    /// Opens the stores, which blocks, and starts the stored consumers and triggers.
    pub async fn open(
        config: &Config,
        dir: &DataDir,
        configuration: Configuration,
        stopped: CancellationToken,
    ) -> Result<Self> {
        let endpoints = config.endpoints()?;
        let budget = budget(config);
        // Every store that can refuse its format does so before a local one changes.
        formats::check(dir.path())?;
        agents::homes(config, dir).try_for_each(|home| formats::check(&home))?;
        let shared = match &config.state {
            Some(wanted) => Some(wanted.open().await.map_err(|error| error.at("state"))?),
            None => None,
        };
        let state = Arc::new(Local::open(&dir.state())?);
        let joins = Joins(state.clone(), shared.clone());
        let mut opened = connections::open(config, dir, joins, &budget)?;
        let (agents, locks) =
            agents::open(config, dir, state.clone(), &budget, &mut opened).await?;
        let (context, services) =
            (context(opened.connections, state, shared, budget).await?, services(config));
        let declared = Declared::of(config);
        declared.check(&context, &services)?;
        declared.clear_the_way(&context, &services).await?;
        let api = Api {
            consumers: Consumers::load(context.clone()).await?,
            triggers: Triggers::load(context.clone(), services).await?,
            agents: Arc::new(agents),
            configuration,
            context,
            stopped,
        };
        replicas::take_part(&api).await;
        for endpoint in endpoints {
            let serving = endpoint.run(api.triggers.clone());
            api.context.tasks.spawn(api.stopped.clone().run_until_cancelled_owned(serving));
        }
        for agent in api.agents.iter() {
            api.context.tasks.spawn(agent.clone().run(api.stopped.clone()));
        }
        let collectors = opened.stores.into_iter().map(|bodies| bodies.run(api.stopped.clone()));
        let collectors = collectors.collect();
        Ok(Self { api, providers: opened.providers, collectors, _locks: locks })
    }

    /// Takes no more messages, and waits for what clients and services have in hand. They can
    /// still send and settle. Cancel-safe.
    pub async fn drain(&self) {
        let _ = tokio::join!(
            self.api.triggers.drain(),
            timeout(CONSUMER_GRACE, self.api.consumers.drain())
        );
    }

    /// Ends the calls, gives back what is unsettled, and closes the stores.
    pub async fn close(self) {
        let Api { context, consumers, triggers, stopped, .. } = self.api;
        triggers.close();
        let _ = timeout(CLOSE_GRACE, consumers.close()).await;
        stopped.cancel();
        context.tasks.close();
        if timeout(CLOSE_GRACE, async {
            tokio::join!(self.collectors.join_all(), context.tasks.wait())
        })
        .await
        .is_err()
        {
            tracing::warn!("closing with work unfinished; its messages stay unacknowledged");
        }
        // Sources first, since they leave what is unsettled with the embedded broker.
        for sources in [true, false] {
            let due = self.providers.iter().filter(|p| p.capabilities().receive_only == sources);
            join_all(due.map(|provider| provider.close())).await;
        }
        if let Some(shared) = &context.shared {
            shared.close().await;
        }
        context.state.close().await;
    }
}

pub fn budget(config: &Config) -> Budget {
    Budget::new(config.memory_budget.as_ref().map_or(DEFAULT_BUDGET, |budget| budget.0.0))
}

pub async fn context(
    connections: Vec<Connection>,
    state: Arc<Local>,
    shared: Option<Arc<dyn Shared>>,
    budget: Budget,
) -> Result<Context> {
    Ok(Context {
        connections: Connections::new(connections),
        receivers: Receivers::load(state.clone()).await?,
        state,
        shared,
        producer: Producer::new(budget.clone()),
        budget,
        durables: Default::default(),
        tasks: TaskTracker::new(),
    })
}

pub fn services(config: &Config) -> Arc<Services> {
    let access = config.services.iter().map(|(Text(name), service)| {
        (
            name.0.clone(),
            Access { allow: service.allow.clone(), has_endpoint: service.url.is_some() },
        )
    });
    Services::new(access.collect())
}
