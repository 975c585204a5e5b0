//! The `dead-letters` commands of triggers, consumers, destinations and agents.

use prost_reflect::Kind;

use super::{
    client::{Client, PAGE_SIZE, RetryArgs, all_pages},
    failure::{Failure, Result, cut_short},
    format::Format,
    terminal::{Progress, print},
};
use crate::{
    declaration::{choice, descriptor},
    message::{self, dead_letter},
    proto::{read_dead_letter_response::Frame, *},
};

/// What the commands' NAME is the name of.
pub enum Holder {
    Trigger,
    Consumer,
    Destination { connection: String },
    Agent,
}

#[derive(clap::Subcommand)]
pub enum Command {
    /// List the dead letters, with why each is one
    List {
        /// Whose dead letters
        name: String,
        /// Only this reason, such as fatal_error
        #[arg(long, value_parser = reason)]
        reason: Option<i32>,
    },
    /// Write a dead letter's body to standard output; it stays where it is
    Read(Read),
    /// Remove dead letters for good
    Purge(Selection),
    /// Hand dead letters back: a trigger's to it alone, others to the queue that they came from
    Replay {
        #[command(flatten)]
        selection: Selection,
        /// Send them to this destination instead; needed for those that came from a topic
        #[arg(long, value_name = "DESTINATION")]
        to: Option<message::Destination>,
        /// The connection to send them on, if not their own
        #[arg(long, value_name = "NAME")]
        to_connection: Option<String>,
    },
}

#[derive(clap::Args)]
pub struct Read {
    /// Whose dead letters
    name: String,
    /// The message's id
    id: String,
    /// Print its headers, reason and error instead
    #[arg(long)]
    headers: bool,
    #[command(flatten)]
    retry: RetryArgs,
}

#[derive(clap::Args)]
pub struct Selection {
    /// Whose dead letters
    name: String,
    /// Only these messages, at most 100
    #[arg(value_name = "ID", required_unless_present_any = ["reason", "all"])]
    ids: Vec<String>,
    /// Only this reason, such as fatal_error
    #[arg(long, value_parser = reason)]
    reason: Option<i32>,
    /// Every one of its dead letters
    #[arg(long, conflicts_with_all = ["ids", "reason"])]
    all: bool,
}

fn reason(word: &str) -> Result<i32, String> {
    let letter = descriptor("DeadLetter")?;
    match letter.get_field_by_name("reason").map(|field| field.kind()) {
        Some(Kind::Enum(reasons)) => choice(&reasons, word),
        _ => Err("this build has no description of the reasons".into()),
    }
}

/// A request's `trigger` and `queue`.
type Place = (String, Option<DeadLetterQueue>);

impl Holder {
    async fn find(self, client: &Client, name: String) -> Result<Place> {
        let (connection, name) = match self {
            Self::Trigger => return Ok((name, None)),
            Self::Consumer => {
                let found = client.consumers().get_consumer(GetConsumerRequest { name }).await?;
                let Consumer { connection, dead_letter_queue, .. } = found.into_inner();
                (connection, dead_letter_queue)
            }
            Self::Destination { connection } => match name.parse()? {
                queue if dead_letter::is_dead_letter_queue(&queue) => (connection, name),
                other => (connection, dead_letter::queue_of_destination(&other).to_string()),
            },
            Self::Agent => {
                let found = client.agents().get_agent(GetAgentRequest { name }).await?;
                let status = found.into_inner().status.filter(|status| status.sending);
                let none = || Failure::Invalid("the agent only receives, and keeps none".into());
                let AgentStatus { error_connection, error_queue, .. } = status.ok_or_else(none)?;
                (error_connection, error_queue)
            }
        };
        Ok((String::new(), Some(DeadLetterQueue { connection, name })))
    }
}

pub async fn run(client: &Client, format: Format, holder: Holder, command: Command) -> Result<()> {
    let mut triggers = client.triggers();
    match command {
        Command::List { name, reason } => {
            let place = holder.find(client, name).await?;
            let letters = all_pages(async |page_token| {
                let ((trigger, queue), reason) = (place.clone(), reason.unwrap_or_default());
                let request = ListDeadLettersRequest {
                    trigger,
                    queue,
                    reason,
                    page_size: PAGE_SIZE,
                    page_token,
                };
                let page = triggers.list_dead_letters(request).await?.into_inner();
                Ok((page.dead_letters, page.next_page_token))
            });
            format.rows(&letters.await?)
        }
        Command::Read(args) => {
            read(client, format, holder.find(client, args.name.clone()).await?, &args).await
        }
        Command::Purge(Selection { name, ids: message_ids, reason, .. }) => {
            let ((trigger, queue), reason) =
                (holder.find(client, name).await?, reason.unwrap_or(0));
            let request = PurgeDeadLettersRequest { trigger, queue, reason, message_ids };
            format.count("purged", triggers.purge_dead_letters(request).await?.get_ref().purged)
        }
        Command::Replay { selection, to, to_connection } => {
            let (trigger, queue) = holder.find(client, selection.name).await?;
            let request = ReplayDeadLettersRequest {
                trigger,
                queue,
                reason: selection.reason.unwrap_or_default(),
                message_ids: selection.ids,
                destination: to.map(|to| to.to_string()).unwrap_or_default(),
                destination_connection: to_connection.unwrap_or_default(),
            };
            let response = triggers.replay_dead_letters(request).await?;
            format.count("replayed", response.get_ref().replayed)
        }
    }
}

async fn read(client: &Client, format: Format, place: Place, args: &Read) -> Result<()> {
    let mut retry = client.retry(args.retry.retry_for);
    let (mut first, mut offset) = (None::<DeadLetter>, 0);
    loop {
        let attempt = async {
            let ((trigger, queue), message_id) = (place.clone(), args.id.clone());
            let request = ReadDeadLetterRequest { trigger, queue, message_id, offset };
            let mut frames = client.triggers().read_dead_letter(request).await?.into_inner();
            let mut next = async || Ok::<_, Failure>(frames.message().await?.and_then(|r| r.frame));
            let Some(Frame::DeadLetter(letter)) = next().await? else { return Err(cut_short()) };
            if args.headers {
                return format.whole(&letter);
            }
            if *first.get_or_insert_with(|| letter.clone()) != letter {
                return Err("another dead letter has taken this id; the output is partial".into());
            }
            let mut progress = Progress::new(Some(letter.body_size));
            while let Some(Frame::Chunk(chunk)) = next().await? {
                print(&chunk.data)?;
                offset += chunk.data.len() as u64;
                progress.reach(offset);
                retry.progressed();
            }
            if offset < letter.body_size { Err(cut_short()) } else { Ok(()) }
        };
        match attempt.await {
            Ok(()) => return Ok(()),
            Err(failure) => retry.after(failure).await?,
        }
    }
}
