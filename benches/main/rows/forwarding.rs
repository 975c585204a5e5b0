//! Store-and-forward against sending directly.

use std::time::Duration;

use anyhow::Result;

use super::Row;
use crate::{
    Options,
    link::SlowLink,
    machine::warm_memory,
    peers::{Broker, Kind},
    report::{Check, Figures, Target::AtLeast},
    server::{
        Server,
        queue::{Headers, Load, QUEUE, amount},
    },
};

pub const ROW: Row = Row {
    number: 8,
    title: "Store-and-forward",
    repeat: |options, figures| Box::pin(repeat(options, figures)),
    checks,
};

const ROUND_TRIP: Duration = Duration::from_millis(50);
const NEAR: &str = "triggerd";
const FAR: &str = "triggerd over 50 ms";
const BROKERS: [(Kind, u64); 2] = [(Kind::Rabbitmq, 50_000), (Kind::Nats, 200_000)];

fn figure(work: &str, far_side: impl std::fmt::Display) -> String {
    format!("{work} {far_side}")
}

async fn repeat(options: &Options, figures: &mut Figures) -> Result<()> {
    for (name, messages) in [(NEAR, 1_000_000), (FAR, 150_000)] {
        let load = Load::new(0..options.scaled(messages), Headers::None);
        for forwards in [false, true] {
            let mut central = Server::start(options).await?;
            let link = SlowLink::to(&central.address, ROUND_TRIP).await?;
            let address = if name == FAR { link.address.clone() } else { central.address.clone() };
            if forwards {
                forward(options, figures, name, &format!("triggerd://{address}"), &load).await?;
                central.measure_listen(QUEUE, load.ids.clone()).await?;
            } else {
                central.channel = address.endpoint()?.connect().await?;
                warm_memory(amount(&load.ids));
                figures.record(&figure("Send to", name), central.measure_publish(&load).await?);
            }
        }
    }
    for (kind, messages) in BROKERS {
        let load = Load::new(0..options.scaled(messages), Headers::None);
        for forwards in [false, true] {
            let Some(broker) = Broker::start(kind, options, figures).await? else { continue };
            let direct = Server::connected(options, &broker.url).await?;
            if forwards {
                forward(options, figures, &kind.to_string(), broker.url.as_str(), &load).await?;
                direct.measure_listen(QUEUE, load.ids.clone()).await?;
            } else {
                figures.record(&figure("Send to", kind), direct.measure_publish(&load).await?);
            }
        }
    }
    Ok(())
}

async fn forward(
    options: &Options,
    figures: &mut Figures,
    far_side: &str,
    url: &str,
    load: &Load,
) -> Result<()> {
    let edge = Server::storing(options, url).await?;
    warm_memory(amount(&load.ids));
    figures.record(&figure("Accept for", far_side), edge.measure_publish(load).await?);
    warm_memory(amount(&load.ids));
    figures.record(&figure("Drain to", far_side), edge.measure_drain(load.ids.end).await?);
    Ok(())
}

fn checks() -> Vec<Check> {
    let against_sending = |work, far_side: &str| {
        Check::ratio(&figure(work, far_side), &figure("Send to", far_side), AtLeast(0.8))
    };
    let far_sides =
        [NEAR, FAR].map(String::from).into_iter().chain(BROKERS.map(|b| b.0.to_string()));
    let drains = far_sides.map(|far_side| against_sending("Drain to", &far_side));
    [against_sending("Accept for", NEAR)].into_iter().chain(drains).collect()
}
