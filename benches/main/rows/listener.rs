//! Lines written to the TCP source, against `Listen` on the embedded broker.

use anyhow::Result;
use tokio::{io::AsyncWriteExt, net::TcpStream};
use triggerd::proto::{
    CreateTriggerRequest, RoutingRule, Source, Trigger,
    trigger_service_client::TriggerServiceClient,
};

use super::{
    Row,
    broker::{self, LISTEN, MESSAGES},
};
use crate::{
    Options,
    measure::measure,
    messages::{BATCH, Ids, body},
    process::until,
    report::{Check, Figures, Target},
    server::{
        Server,
        queue::{QUEUE, amount},
    },
};

pub const ROW: Row = Row {
    number: 11,
    title: "TCP source",
    repeat: |options, figures| Box::pin(repeat(options, figures)),
    checks,
};

const TO_CONSUMER: &str = "TCP lines to Listen";
const TO_QUEUE: &str = "TCP lines to a queue, by a serial rule";
const SOURCE: &str = "messages";

async fn repeat(options: &Options, figures: &mut Figures) -> Result<()> {
    figures.record(LISTEN, broker::embedded(options, BATCH).await?.1);
    let ids = 0..options.scaled(MESSAGES);

    let address = std::net::TcpListener::bind("127.0.0.1:0")?.local_addr()?.to_string();
    let server = Server::configured(options, &format!("{{url: 'tcp://{address}'}}")).await?;
    server.create_consumer(SOURCE, "").await?;
    let both = async { tokio::try_join!(server.listen(ids.clone()), write(&address, ids.clone())) };
    let listening = async { Ok(both.await?.0) };
    figures.record(TO_CONSUMER, measure(&server.process, amount(&ids), listening).await?);
    drop(server);

    let connections = format!("{{url: 'embedded://'}}, wire: {{url: 'tcp://{address}'}}");
    let server = Server::configured(options, &connections).await?;
    let trigger = Some(Trigger {
        name: "keep".into(),
        connection: "wire".into(),
        sources: vec![Source { destination: SOURCE.into(), ..Default::default() }],
        rules: vec![RoutingRule { destination: QUEUE.into(), ..Default::default() }],
        ..Default::default()
    });
    let request = CreateTriggerRequest { trigger, ..Default::default() };
    TriggerServiceClient::new(server.channel.clone()).create_trigger(request).await?;
    let storing = async {
        write(&address, ids.clone()).await?;
        until(async || Ok((server.depth().await? >= ids.end).then(Vec::new))).await
    };
    figures.record(TO_QUEUE, measure(&server.process, amount(&ids), storing).await?);
    server.measure_listen(QUEUE, ids).await.map(drop)
}

async fn write(address: &str, ids: Ids) -> Result<()> {
    let mut stream = until(async || Ok(TcpStream::connect(address).await.ok())).await?;
    let mut lines = Vec::new();
    for start in ids.clone().step_by(BATCH as usize) {
        lines.clear();
        for id in start..ids.end.min(start + BATCH) {
            lines.extend_from_slice(&body(id));
            lines.push(b'\n');
        }
        stream.write_all(&lines).await?;
    }
    Ok(())
}

fn checks() -> Vec<Check> {
    vec![
        Check::ratio(TO_CONSUMER, LISTEN, Target::AtLeast(0.5)),
        Check::ratio(TO_QUEUE, LISTEN, Target::None),
    ]
}
