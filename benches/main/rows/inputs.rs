//! The embedded broker on other sizes, shapes and crowds than the first row's.

use std::{cell::RefCell, time::Duration};

use anyhow::{Context, Result};
use futures_util::future::try_join_all;
use triggerd::proto::Consumer;

use super::Row;
use crate::{
    Options,
    measure::{Amount, Sample, measure},
    messages::{BATCH, BODY_BYTES, Tally},
    process::is_installed,
    report::{Check, Figures, Target},
    server::{
        Server,
        queue::{Client, Headers, Load, QUEUE},
    },
};

pub const ROW: Row = Row {
    number: 15,
    title: "Other inputs",
    repeat: |options, figures| Box::pin(repeat(options, figures)),
    checks,
};

const WORKS: [&str; 2] = ["Publish", "Listen"];
/// The most that all clients together keep in flight, as far as their window allows.
const WINDOW_BYTES: usize = 16 << 20;
/// What each of a crowd keeps in flight at least.
const LEAST_WINDOW: u32 = 20;

#[derive(Clone, Copy)]
enum Setting {
    Usual,
    /// With the small frames and windows that a client has unless it is tuned.
    StockClient,
    /// With a stock client.
    Tls,
    SlowSyncs,
}

/// What there are several of.
#[derive(Clone, Copy)]
enum Crowd {
    /// Each has a connection. They share one queue and one consumer.
    Clients(u64),
    /// Each has a consumer.
    Queues(u64),
    /// Durable ones, of one topic.
    Subscribers(u64),
}

struct Case {
    name: &'static str,
    /// Rounded up until the crowd has equal shares.
    messages: u64,
    body_bytes: usize,
    headers: Headers,
    batch: u64,
    crowd: Crowd,
    setting: Setting,
}

const USUAL: Case = Case {
    name: "1 KiB, 1 client",
    messages: 400_000,
    body_bytes: BODY_BYTES,
    headers: Headers::None,
    batch: BATCH,
    crowd: Crowd::Clients(1),
    setting: Setting::Usual,
};

const CASES: [Case; 12] = [
    USUAL,
    Case { name: "16 B", body_bytes: 16, messages: 1_000_000, ..USUAL },
    Case { name: "64 KiB", body_bytes: 64 << 10, messages: 12_000, batch: 10, ..USUAL },
    Case { name: "2 MiB", body_bytes: 2 << 20, messages: 400, batch: 1, ..USUAL },
    Case { name: "20 properties", headers: Headers::Properties(20), messages: 150_000, ..USUAL },
    Case { name: "10 priorities", headers: Headers::Priority, ..USUAL },
    Case { name: "200 clients", crowd: Crowd::Clients(200), batch: 10, ..USUAL },
    Case { name: "1,000 queues", crowd: Crowd::Queues(1000), batch: 10, ..USUAL },
    Case { name: "50 subscribers", crowd: Crowd::Subscribers(50), messages: 30_000, ..USUAL },
    Case { name: "stock client", setting: Setting::StockClient, ..USUAL },
    Case { name: "TLS, stock client", setting: Setting::Tls, ..USUAL },
    Case { name: "2 ms syncs", setting: Setting::SlowSyncs, ..USUAL },
];

async fn repeat(options: &Options, figures: &mut Figures) -> Result<()> {
    for case in CASES {
        let server = match case.setting {
            Setting::Usual | Setting::StockClient => Some(Server::start(options).await?),
            Setting::Tls => Some(Server::with_tls(options).await?),
            Setting::SlowSyncs => slow_server(options, figures).await?,
        };
        let Some(server) = server else { continue };
        let samples = case.run(options, &server).await.context(case.name)?;
        for (work, sample) in WORKS.into_iter().zip(samples) {
            figures.record(&format!("{work}; {}", case.name), sample);
        }
    }
    Ok(())
}

/// As on a disk whose syncs take 2 ms.
pub async fn slow_server(options: &Options, figures: &mut Figures) -> Result<Option<Server>> {
    if !is_installed("strace") {
        figures.note("2 ms syncs: not run (needs `strace` on the path)".into());
        return Ok(None);
    }
    Server::with_slow_syncs(options, Duration::from_millis(2)).await.map(Some)
}

impl Case {
    /// Measures filling the destinations, and then draining them.
    async fn run(&self, options: &Options, server: &Server) -> Result<[Sample; 2]> {
        let (clients, consumers) = (self.clients(options, server).await?, self.consumers());
        for consumer in &consumers {
            server.add_consumer(consumer.clone()).await?;
        }
        let listeners = (clients.len() * consumers.len()) as u64;
        let count = options.scaled(self.messages).next_multiple_of(listeners * self.batch);

        let mut queues: Vec<_> = consumers.iter().map(|c| c.destination.clone()).collect();
        queues.dedup();
        let Self { body_bytes, headers, batch, .. } = *self;
        let share = count / clients.len() as u64;
        let publishing = (0..).zip(&clients).map(async |(index, client)| {
            let (ids, queues) = (index * share..(index + 1) * share, queues.clone());
            client.publish(&Load { ids, headers, body_bytes, batch, queues }).await
        });
        let published = async { Ok(try_join_all(publishing).await?.concat()) };
        let published = measure(&server.process, Amount::Messages(count), published).await?;

        let copies = (consumers.len() / queues.len()) as u64;
        let tally = |_| {
            let mut tally = Tally::new(0..count, clients[0].window * clients.len() as u32);
            tally.body_bytes = body_bytes;
            RefCell::new(tally)
        };
        let tallies: Vec<_> = (0..copies).map(tally).collect();
        let calls = clients.iter().flat_map(|client| consumers.iter().map(move |c| (client, c)));
        let listening =
            calls.zip(tallies.iter().cycle()).map(async |((client, consumer), tally)| {
                let window =
                    client.window.min(LEAST_WINDOW.max(client.window / consumers.len() as u32));
                let client = Client { channel: client.channel.clone(), window };
                let take = |body: &[u8]| tally.borrow_mut().tick(body);
                client.listen(&consumer.name, count * copies / listeners, take).await
            });
        let listened = measure(&server.process, Amount::Messages(count * copies), async {
            try_join_all(listening).await.map(|_| Vec::new())
        });
        let listened = listened.await?;
        tallies.into_iter().try_for_each(|tally| tally.into_inner().finish().map(drop))?;
        server.emptied().await.map(|()| [published, listened])
    }

    async fn clients(&self, options: &Options, server: &Server) -> Result<Vec<Client>> {
        let count = if let Crowd::Clients(count) = self.crowd { count as u32 } else { 1 };
        let window = LEAST_WINDOW.max(options.window / count);
        let window = window.min((WINDOW_BYTES / self.body_bytes) as u32);
        let mut clients = Vec::new();
        for _ in 0..count {
            let channel = match self.setting {
                Setting::Usual | Setting::SlowSyncs => server.tuned_channel().await?,
                Setting::StockClient => server.stock_channel().await?,
                Setting::Tls => server.channel.clone(),
            };
            clients.push(Client { channel, window });
        }
        Ok(clients)
    }

    fn consumers(&self) -> Vec<Consumer> {
        let of = |index, destination| Consumer {
            name: format!("consumer-{index}"),
            destination,
            ..Default::default()
        };
        let subscriber = |index| Consumer {
            durable_subscription: format!("subscription-{index}"),
            ..of(index, format!("topic://{QUEUE}"))
        };
        match self.crowd {
            Crowd::Clients(_) => vec![of(0, QUEUE.into())],
            Crowd::Queues(count) => (0..count).map(|n| of(n, format!("{QUEUE}-{n}"))).collect(),
            Crowd::Subscribers(count) => (0..count).map(subscriber).collect(),
        }
    }
}

fn checks() -> Vec<Check> {
    let against_usual = |case: Case| {
        let figure = |work, name| format!("{work}; {name}");
        WORKS.map(|w| Check::ratio(&figure(w, case.name), &figure(w, USUAL.name), Target::None))
    };
    CASES.into_iter().skip(1).flat_map(against_usual).collect()
}
