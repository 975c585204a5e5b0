//! Latency on the embedded broker at half of the rate that it can pass from sender to listener.

use anyhow::{Context, Result};

use super::{Row, inputs::slow_server};
use crate::{
    Options,
    measure::{Sample, measure, percentile},
    messages::BATCH,
    report::{Check, Figures},
    server::{
        Server,
        queue::{Headers, Load, QUEUE, amount},
    },
};

pub const ROW: Row = Row {
    number: 16,
    title: "Latency at half load",
    repeat: |options, figures| Box::pin(repeat(options, figures)),
    checks,
};

const MESSAGES: u64 = 400_000;
/// With the messages in a request, and whether syncs are slow.
const CASES: [(&str, u64, bool); 3] = [
    ("100 a request", BATCH, false),
    ("1 a request", 1, false),
    ("100 a request, 2 ms syncs", BATCH, true),
];
const PEAK: &str = "peak rate";
const EVENTS: [&str; 2] = ["confirmed", "delivered"];
const PERCENTS: [usize; 2] = [50, 99];

async fn repeat(options: &Options, figures: &mut Figures) -> Result<()> {
    for (name, batch, slow) in CASES {
        let server = match slow {
            true => slow_server(options, figures).await?,
            false => Some(Server::start(options).await?),
        };
        let Some(server) = server else { continue };
        let load = Load { batch, ..Load::new(0..options.scaled(MESSAGES), Headers::None) };
        server.create_consumer(QUEUE, "").await?;
        let both =
            async { tokio::try_join!(server.publish(&load), server.listen(load.ids.clone())) };
        let peak = measure(&server.process, amount(&load.ids), async { Ok(both.await?.0) }).await?;
        figures.record(&format!("{name}; {PEAK}"), peak);
        let all = server.paced(&load, peak.value / 2.0).await?;
        for (event, mut latencies) in EVENTS.into_iter().zip(all) {
            for percent in PERCENTS {
                let time = percentile(&mut latencies, percent).context("nothing was timed")?;
                figures.record(&figure(name, event, percent), Sample::time(time));
            }
        }
        server.emptied().await?;
    }
    Ok(())
}

fn figure(case: &str, event: &str, percent: usize) -> String {
    format!("{case}; {event}, p{percent}")
}

fn checks() -> Vec<Check> {
    let of_case = |(name, ..): (&'static str, u64, bool)| {
        let times =
            EVENTS.into_iter().flat_map(move |event| PERCENTS.map(|p| figure(name, event, p)));
        [format!("{name}; {PEAK}")].into_iter().chain(times)
    };
    CASES.into_iter().flat_map(of_case).map(|figure| Check::shown(&figure)).collect()
}
