//! `triggerd receive`.

mod output;
mod partial;
mod session;
mod taker;

use std::{path::PathBuf, time::Duration};

use self::{output::Output, session::Session, taker::Taker};
use super::{
    client::{Client, RetryArgs, duration},
    failure::{Failure, Result},
    framing::Framing,
    signals::Signals,
};
use crate::{message::Destination, transport::Target};

/// How long leaving waits for a server that does not answer. Its leases tidy up in the end.
const LEAVE_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(clap::Args)]
pub struct Args {
    /// orders, queue://orders or topic://prices
    #[arg(required_unless_present = "consumer")]
    destination: Option<Destination>,
    /// Take from this existing consumer instead
    #[arg(long, value_name = "NAME")]
    #[arg(conflicts_with_all = ["destination", "connection", "selector", "durable"])]
    consumer: Option<String>,
    /// The connection to receive on
    #[arg(long, default_value = "default", value_name = "NAME")]
    connection: String,
    /// Only messages that match this JMS selector
    #[arg(long)]
    selector: Option<String>,
    /// For a topic: the durable subscription that keeps messages between runs
    #[arg(long, value_name = "NAME")]
    durable: Option<String>,
    /// Replace this file with one message, or append several to it; json means --json
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
    /// How many messages to take
    #[arg(short = 'n', long, default_value_t = 1, value_name = "N")]
    #[arg(value_parser = clap::value_parser!(u64).range(1..))]
    count: u64,
    /// Keep taking messages until interrupted, or until --timeout passes without one
    #[arg(short, long, conflicts_with = "count")]
    follow: bool,
    /// How long to wait for each message; 0 takes what is there. For ever by default
    #[arg(long, value_name = "DURATION", value_parser = duration)]
    timeout: Option<Duration>,
    /// How long to wait for the next part of a message that is still being sent
    #[arg(long, default_value = "30s", value_name = "DURATION", value_parser = duration)]
    read_timeout: Duration,
    #[command(flatten)]
    framing: Framing,
    #[command(flatten)]
    retry: RetryArgs,
}

impl Args {
    fn wanted(&self) -> u64 {
        if self.follow { u64::MAX } else { self.count }
    }
}

pub async fn run(target: &Target, mut args: Args) -> Result<()> {
    // As with every other command. A file of that name is ./json.
    if args.output.take_if(|path| path.as_os_str() == "json").is_some() {
        args.framing = Framing { json: true, lines: false };
    }
    let client = Client::connect(target).await?;
    let (output, earlier) = Output::open(&args).await?;
    let mut signals = Signals::catch()?;
    let taker = Taker::new(&client, &args);
    let leases = taker.keep_leases();
    let mut session = Session::new(&client, &args, taker, output, earlier);
    let result = tokio::select! {
        result = session.run() => result,
        never = leases => match never {},
        () = signals.next() => Err(Failure::Interrupted),
    };
    let ends_well = match result {
        Err(Failure::Interrupted) => args.follow && session.is_between_messages(),
        Err(Failure::NoMessage) => args.follow && session.written() > 0,
        _ => false,
    };
    let _ = tokio::time::timeout(LEAVE_TIMEOUT, session.leave()).await;
    if ends_well { Ok(()) } else { result }
}
