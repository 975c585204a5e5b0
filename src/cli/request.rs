//! `triggerd request`.

use std::time::Duration;

use super::{
    client::{Client, duration},
    download::Download,
    failure::{Result, cut_short},
    format::{Format, Output},
    framing::{Framer, Framing},
    send::Whole,
};
use crate::{
    message::Destination,
    proto::{
        CloseStreamRequest, ReceiveStreamRequest, RequestRequest, receive_stream_request::Source,
    },
    transport::Target,
};

#[derive(clap::Args)]
pub struct Args {
    /// orders, queue://orders or topic://prices
    destination: Destination,
    /// How long to wait for the reply
    #[arg(long, default_value = "30s", value_name = "DURATION", value_parser = duration)]
    timeout: Duration,
    /// The connection to send on
    #[arg(long, default_value = "default", value_name = "NAME")]
    connection: String,
    #[command(flatten)]
    output: Output,
    #[command(flatten)]
    message: Whole,
}

/// It never retries, since the request may have been handled.
pub async fn run(target: &Target, args: Args) -> Result<()> {
    let request = RequestRequest {
        connection: args.connection,
        destination: args.destination.to_string(),
        message: Some(args.message.message()?),
        timeout: args.timeout.try_into().ok(),
    };
    let client = Client::connect(target).await?;
    let reply =
        client.producer().request(request).await?.into_inner().reply.ok_or_else(cut_short)?;
    let framing = Framing { json: args.output.format == Format::Json, lines: false };
    let mut framer = Framer::new(framing, tokio::io::stdout());
    if !reply.body_omitted {
        framer.write_whole(&reply).await?;
        return framer.flush().await;
    }
    let source = Some(Source::AckId(reply.ack_id.clone()));
    let download = Download::open(&client, ReceiveStreamRequest { source, ..Default::default() });
    let mut download = download.await?.ok_or_else(cut_short)?;
    let mut position = download.beginning();
    framer.begin(&reply)?;
    while let Some(bytes) = download.next(&mut position).await? {
        framer.write(&bytes).await?;
    }
    framer.end().await?;
    framer.flush().await?;
    let close = CloseStreamRequest { ack_id: reply.ack_id, discard: false };
    Ok(client.consumers().close_stream(close).await.map(drop)?)
}
