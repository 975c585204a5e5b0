//! `triggerd destination` and `triggerd connection`.

use super::{
    client::{Client, PAGE_SIZE, all_pages},
    dead_letters::{self, Holder},
    failure::Result,
    format::{Output, Row, brief},
    messages::Printer,
    terminal::note,
};
use crate::{message, proto::*, transport::Target};

#[derive(clap::Args)]
pub struct Args {
    /// The connection that the destinations are on
    #[arg(long, global = true, default_value = "default", value_name = "NAME")]
    connection: String,
    #[command(flatten)]
    output: Output,
    #[command(subcommand)]
    command: Command,
}

#[derive(clap::Subcommand)]
enum Command {
    /// List queues and topics with their depth
    List,
    /// Show how many unacknowledged messages one has
    #[command(visible_alias = "depth")]
    Get {
        /// orders, queue://orders or topic://prices
        destination: message::Destination,
    },
    /// Show messages without taking them
    Browse {
        #[command(flatten)]
        backlog: Backlog,
        /// The most messages to show
        #[arg(short = 'n', long, default_value_t = 100, value_name = "N")]
        #[arg(value_parser = clap::value_parser!(u64).range(1..))]
        count: u64,
        /// Show every message
        #[arg(long, conflicts_with = "count")]
        all: bool,
    },
    /// Remove for good the messages that nobody holds
    Purge {
        #[command(flatten)]
        backlog: Backlog,
        /// Every message
        #[arg(long, conflicts_with = "selector", required_unless_present = "selector")]
        all: bool,
    },
    /// List, read, purge or replay the dead letters of unnamed consumers, or of any dead.* queue
    #[command(subcommand)]
    DeadLetters(dead_letters::Command),
}

#[derive(clap::Args)]
struct Backlog {
    /// orders, queue://orders or topic://prices
    destination: message::Destination,
    /// For a topic: the durable subscription that has the messages
    #[arg(long, default_value = "", hide_default_value = true, value_name = "NAME")]
    durable: String,
    /// Only messages that match this JMS selector
    #[arg(long, value_parser = not_blank)]
    selector: Option<String>,
}

#[derive(clap::Args)]
pub struct ConnectionArgs {
    #[command(flatten)]
    output: Output,
    #[command(subcommand)]
    command: ConnectionCommand,
}

#[derive(clap::Subcommand)]
enum ConnectionCommand {
    /// List the configured connections with their health
    List,
}

/// A blank selector matches everything, and is more likely a script's unset variable.
fn not_blank(text: &str) -> Result<String, &'static str> {
    if text.trim().is_empty() { Err("it is blank") } else { Ok(text.to_owned()) }
}

pub async fn run(target: &Target, Args { connection, output, command }: Args) -> Result<()> {
    let (client, format) = (Client::connect(target).await?, output.format);
    let mut destinations = client.destinations();
    match command {
        Command::List => {
            let listed = all_pages(async |page_token| {
                let connection = connection.clone();
                let request =
                    ListDestinationsRequest { connection, page_size: PAGE_SIZE, page_token };
                let page = destinations.list_destinations(request).await?.into_inner();
                Ok((page.destinations, page.next_page_token))
            });
            format.rows(&listed.await?)
        }
        Command::Get { destination } => {
            let request =
                GetDestinationRequest { connection, destination: destination.to_string() };
            format.rows(&[destinations.get_destination(request).await?.into_inner()])
        }
        Command::Browse { backlog, count, all } => {
            let mut request = BrowseDestinationRequest {
                connection,
                destination: backlog.destination.to_string(),
                durable_subscription: backlog.durable,
                selector: backlog.selector.unwrap_or_default(),
                ..Default::default()
            };
            let (mut printer, mut left) =
                (Printer::new(format), if all { u64::MAX } else { count });
            while left > 0 {
                request.page_size = left.min(PAGE_SIZE.into()) as u32;
                let page = destinations.browse_destination(request.clone()).await?.into_inner();
                printer.print(&page.messages).await?;
                if page.next_page_token.is_empty() {
                    return Ok(());
                }
                left = left.saturating_sub(page.messages.len() as u64);
                request.page_token = page.next_page_token;
            }
            note("there may be more; raise --count, or give --all");
            Ok(())
        }
        Command::Purge { backlog, .. } => {
            let request = PurgeDestinationRequest {
                connection,
                destination: backlog.destination.to_string(),
                durable_subscription: backlog.durable,
                selector: backlog.selector.unwrap_or_default(),
            };
            format.count("purged", destinations.purge_destination(request).await?.get_ref().purged)
        }
        Command::DeadLetters(command) => {
            dead_letters::run(&client, format, Holder::Destination { connection }, command).await
        }
    }
}

pub async fn run_connection(target: &Target, args: ConnectionArgs) -> Result<()> {
    let ConnectionCommand::List = args.command;
    let mut destinations = Client::connect(target).await?.destinations();
    let listed = destinations.list_connections(ListConnectionsRequest {}).await?;
    args.output.format.rows(&listed.get_ref().connections)
}

impl Row for Destination {
    const MESSAGE: &str = "Destination";
    const HEADING: &[&str] = &["NAME", "DEPTH", "SUBSCRIPTIONS"];

    fn cells(&self) -> Vec<String> {
        let durable = self.durable_subscriptions.iter();
        let durable: Vec<_> = durable.map(|own| format!("{}={}", own.name, own.depth)).collect();
        vec![self.name.clone(), self.depth.to_string(), durable.join(",")]
    }
}

impl Row for Connection {
    const MESSAGE: &str = "Connection";
    const HEADING: &[&str] = &["NAME", "PROVIDER", "HEALTHY", "TRANSACTED", "CAUSE"];

    fn cells(&self) -> Vec<String> {
        let word = |truth| if truth { "yes" } else { "no" };
        let (healthy, transacted) = (word(self.healthy), word(self.transacted));
        [&self.name, &self.provider, healthy, transacted, brief(&self.cause)]
            .map(String::from)
            .into()
    }
}
