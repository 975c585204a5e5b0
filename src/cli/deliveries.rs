//! Taking a consumer's messages and settling them in separate commands.

use std::time::Duration;

use futures_util::{StreamExt, stream};

use super::{
    client::{Client, duration},
    failure::{Failure, Result, cut_short},
    format::Format,
    messages::Printer,
};
use crate::proto::*;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Print the next messages with their ack ids, and hold them until settled or the lease ends
    Take {
        /// The consumer to take from
        consumer: String,
        /// The most messages to take
        #[arg(short = 'n', long, default_value_t = 1, value_name = "N")]
        count: u32,
        /// How long to wait for the first; by default it takes what is there
        #[arg(long, value_name = "DURATION", value_parser = duration)]
        timeout: Option<Duration>,
    },
    /// Print messages with their ack ids as they come; when it ends, the unsettled are released
    Listen {
        /// The consumer to take from
        consumer: String,
        /// The most messages to print
        #[arg(long, default_value_t = 100, value_name = "N")]
        credit: u32,
    },
    /// Acknowledge deliveries, which removes their messages
    Ack(Ids),
    /// Give deliveries back, to be delivered again
    Release(Ids),
    /// Turn deliveries into dead letters
    Reject {
        #[command(flatten)]
        ids: Ids,
        /// Why; it is recorded on the dead letters
        #[arg(long, default_value = "", hide_default_value = true, value_name = "TEXT")]
        error: String,
    },
    /// Restart deliveries' leases
    Extend {
        #[command(flatten)]
        ids: Ids,
        /// The new lease, from now; the consumer's own by default
        #[arg(long, value_name = "DURATION", value_parser = duration)]
        lease: Option<Duration>,
    },
}

#[derive(clap::Args)]
pub struct Ids {
    /// As `take` or `listen` printed them
    #[arg(value_name = "ACK_ID", required = true)]
    ack_ids: Vec<String>,
}

pub async fn run(client: &Client, format: Format, command: Command) -> Result<()> {
    let mut consumers = client.consumers();
    let length = |length: Option<Duration>| length.and_then(|length| length.try_into().ok());
    let (verb, count) = match command {
        Command::Take { consumer, count: max_messages, timeout } => {
            let timeout = length(timeout);
            let request = ReceiveRequest { consumer, max_messages, timeout, ack_ids: Vec::new() };
            let taken = consumers.receive(request).await?.into_inner().deliveries;
            if taken.is_empty() {
                return Err(Failure::NoMessage);
            }
            return Printer::new(format).print(&taken).await;
        }
        Command::Listen { consumer, credit } => {
            let first = ListenRequest { consumer, credit, ..Default::default() };
            let requests = stream::iter([first]).chain(stream::pending());
            let mut responses = consumers.listen(requests).await?.into_inner();
            let mut printer = Printer::new(format);
            loop {
                printer
                    .print(&responses.message().await?.ok_or_else(cut_short)?.deliveries)
                    .await?;
            }
        }
        Command::Ack(Ids { ack_ids }) => {
            consumers.acknowledge(AcknowledgeRequest { ack_ids: ack_ids.clone() }).await?;
            ("acknowledged", ack_ids.len())
        }
        Command::Release(Ids { ack_ids }) => {
            consumers.release(ReleaseRequest { ack_ids: ack_ids.clone() }).await?;
            ("released", ack_ids.len())
        }
        Command::Reject { ids: Ids { ack_ids }, error } => {
            consumers.reject(RejectRequest { ack_ids: ack_ids.clone(), error }).await?;
            ("rejected", ack_ids.len())
        }
        Command::Extend { ids: Ids { ack_ids }, lease } => {
            let request = ExtendLeaseRequest { ack_ids: ack_ids.clone(), lease: length(lease) };
            consumers.extend_lease(request).await?;
            ("extended", ack_ids.len())
        }
    };
    format.count(verb, count as u64)
}
