//! `triggerd consumer`.

use std::path::PathBuf;

use prost_types::FieldMask;

use super::{
    client::{Client, PAGE_SIZE, all_pages},
    dead_letters::{self, Holder},
    deliveries,
    failure::{Failure, Result},
    format::{Format, Output, Row, brief},
    terminal::note,
    trigger::read_draft,
};
use crate::{declaration::pair, proto::*, transport::Target};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    output: Output,
    #[command(subcommand)]
    command: Command,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Store a consumer and start it
    Create(Settings),
    /// Print a consumer and its status, in a form that --file accepts
    Get {
        /// The consumer's name
        name: String,
    },
    /// List consumers, those of running `receive` commands too
    List,
    /// Change a consumer's prefetch, lease, delivery limit or package, live
    Update {
        #[command(flatten)]
        settings: Settings,
        /// Only if the consumer still has this etag
        #[arg(long)]
        etag: Option<String>,
    },
    /// Delete a consumer, and release what its clients hold
    Delete {
        /// The consumer's name
        name: String,
        /// Also remove its durable subscription, with the messages in it
        #[arg(long)]
        discard_backlog: bool,
    },
    /// List, read, purge or replay a consumer's dead letters
    #[command(subcommand)]
    DeadLetters(dead_letters::Command),
    #[command(flatten)]
    Deliveries(deliveries::Command),
}

#[derive(clap::Args)]
struct Settings {
    /// The consumer's name, unless the file gives it
    #[arg(required_unless_present = "file")]
    name: Option<String>,
    /// The consumer in YAML or JSON; - is standard input. Flags override it
    #[arg(short, long)]
    file: Option<PathBuf>,
    /// orders, queue://orders or topic://prices
    #[arg(long, alias = "source")]
    destination: Option<String>,
    /// The connection that the destination is on
    #[arg(long, value_name = "NAME")]
    connection: Option<String>,
    /// Only messages that match this JMS selector
    #[arg(long)]
    selector: Option<String>,
    /// For a topic: the durable subscription that keeps its messages
    #[arg(long, value_name = "NAME")]
    durable: Option<String>,
    /// When a message is acknowledged: client, auto or dups_ok
    #[arg(long, value_name = "MODE")]
    ack_mode: Option<String>,
    /// How many messages to fetch at once
    #[arg(long, value_name = "N")]
    prefetch: Option<String>,
    /// How long a client may hold a delivery in silence
    #[arg(long, value_name = "DURATION")]
    lease: Option<String>,
    /// A message delivered more often becomes a dead letter
    #[arg(long, value_name = "N")]
    max_deliveries: Option<String>,
    /// The group that `apply --prune` counts it in
    #[arg(long, value_name = "NAME")]
    package: Option<String>,
    /// Any other setting, such as prefetch.threshold=0
    #[arg(long, value_name = "PATH=VALUE", value_parser = pair)]
    set: Vec<(String, String)>,
    /// Put a setting back to its default, such as prefetch or lease
    #[arg(long, value_name = "PATH")]
    clear: Vec<String>,
    /// Check the consumer and change nothing
    #[arg(long)]
    validate_only: bool,
}

pub async fn run(target: &Target, Args { output, command }: Args) -> Result<()> {
    let (client, format) = (Client::connect(target).await?, output.format);
    let mut consumers = client.consumers();
    match command {
        Command::Create(settings) => {
            let (consumer, validate_only) = (settings.read()?.0, settings.validate_only);
            if consumer.name.is_empty() {
                return Err(Failure::Usage("give the consumer a name".into()));
            }
            let request = CreateConsumerRequest { consumer: Some(consumer), validate_only };
            settings.show(format, consumers.create_consumer(request).await?.into_inner())
        }
        Command::Update { settings, etag } => {
            let ((mut consumer, paths), validate_only) = (settings.read()?, settings.validate_only);
            if paths.is_empty() {
                return Err(Failure::Usage("nothing to change; give a setting or --file".into()));
            }
            consumer.etag = etag.unwrap_or(consumer.etag);
            let (consumer, update_mask) = (Some(consumer), Some(FieldMask { paths }));
            let request = UpdateConsumerRequest { consumer, update_mask, validate_only };
            settings.show(format, consumers.update_consumer(request).await?.into_inner())
        }
        Command::Get { name } => {
            format.whole(consumers.get_consumer(GetConsumerRequest { name }).await?.get_ref())
        }
        Command::List => format.rows(&list(&client).await?),
        Command::Delete { name, discard_backlog } => {
            let request = DeleteConsumerRequest { name: name.clone(), discard_backlog };
            consumers.delete_consumer(request).await?;
            format.deleted(&name)
        }
        Command::DeadLetters(command) => {
            dead_letters::run(&client, format, Holder::Consumer, command).await
        }
        Command::Deliveries(command) => deliveries::run(&client, format, command).await,
    }
}

pub async fn list(client: &Client) -> Result<Vec<Consumer>> {
    all_pages(async |page_token| {
        let request = ListConsumersRequest { page_size: PAGE_SIZE, page_token };
        let page = client.consumers().list_consumers(request).await?.into_inner();
        Ok((page.consumers, page.next_page_token))
    })
    .await
}

impl Settings {
    /// The consumer, and the paths of the settings that were given.
    fn read(&self) -> Result<(Consumer, Vec<String>)> {
        let flags = [
            ("name", &self.name),
            ("destination", &self.destination),
            ("connection", &self.connection),
            ("selector", &self.selector),
            ("durable_subscription", &self.durable),
            ("ack_mode", &self.ack_mode),
            ("prefetch.count", &self.prefetch),
            ("lease", &self.lease),
            ("max_deliveries", &self.max_deliveries),
            ("package", &self.package),
        ];
        let draft = read_draft("Consumer", self.file.as_deref(), &self.clear, &flags, &self.set)?;
        let (consumer, paths) = draft.finish()?;
        Ok((consumer, Vec::from_iter(paths)))
    }

    fn show(&self, format: Format, consumer: Consumer) -> Result<()> {
        if self.validate_only {
            note("the consumer is valid; nothing was changed");
            return format.whole(&consumer);
        }
        format.rows(&[consumer])
    }
}

impl Row for Consumer {
    const MESSAGE: &str = "Consumer";
    const HEADING: &[&str] =
        &["NAME", "DESTINATION", "STATE", "WAITING", "IN FLIGHT", "ACKNOWLEDGED", "DEAD", "NOTE"];

    fn cells(&self) -> Vec<String> {
        let status = self.status.clone().unwrap_or_default();
        vec![
            self.name.clone(),
            self.destination.clone(),
            format!("{:?}", status.state()).to_lowercase(),
            status.waiting.to_string(),
            status.in_flight.to_string(),
            status.acknowledged.to_string(),
            status.dead_lettered.to_string(),
            brief(&status.cause).to_owned(),
        ]
    }
}
