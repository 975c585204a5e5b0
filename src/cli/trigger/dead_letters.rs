//! `triggerd trigger dead-letters`.

use prost_reflect::Kind;

use crate::{
    cli::{
        client::RetryArgs,
        client::{Client, PAGE_SIZE, all_pages},
        document::descriptor,
        draft::choice,
        failure::{Failure, Result, cut_short},
        format::Format,
        terminal::{Progress, print},
    },
    proto::{
        DeadLetter, ListDeadLettersRequest, PurgeDeadLettersRequest, ReadDeadLetterRequest,
        ReplayDeadLettersRequest, read_dead_letter_response::Frame,
    },
};

#[derive(clap::Subcommand)]
pub enum Command {
    /// List a trigger's dead letters
    List {
        trigger: String,
        /// Only this reason, such as fatal_error
        #[arg(long, value_parser = reason)]
        reason: Option<i32>,
    },
    /// Write a dead letter's body to standard output; it stays where it is
    Read(Read),
    /// Remove dead letters for good
    Purge(Selection),
    /// Hand dead letters to the trigger again
    Replay(Selection),
}

#[derive(clap::Args)]
pub struct Read {
    trigger: String,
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
    trigger: String,
    /// Only these messages, at most 100
    #[arg(value_name = "ID", required_unless_present_any = ["reason", "all"])]
    ids: Vec<String>,
    /// Only this reason, such as fatal_error
    #[arg(long, value_parser = reason)]
    reason: Option<i32>,
    /// Every dead letter of the trigger
    #[arg(long, conflicts_with_all = ["ids", "reason"])]
    all: bool,
}

fn reason(word: &str) -> Result<i32, String> {
    let letter = descriptor("DeadLetter").map_err(|failure| failure.to_string())?;
    match letter.get_field_by_name("reason").map(|field| field.kind()) {
        Some(Kind::Enum(reasons)) => choice(&reasons, word),
        _ => Err("this build has no description of the reasons".into()),
    }
}

pub async fn run(client: &Client, format: Format, command: Command) -> Result<()> {
    let mut triggers = client.triggers();
    match command {
        Command::List { trigger, reason } => {
            let letters = all_pages(async |page_token| {
                let (trigger, reason) = (trigger.clone(), reason.unwrap_or_default());
                let request =
                    ListDeadLettersRequest { trigger, reason, page_size: PAGE_SIZE, page_token };
                let page = triggers.list_dead_letters(request).await?.into_inner();
                Ok((page.dead_letters, page.next_page_token))
            });
            format.rows(&letters.await?)
        }
        Command::Read(args) => read(client, format, &args).await,
        Command::Purge(Selection { trigger, ids: message_ids, reason, .. }) => {
            let reason = reason.unwrap_or_default();
            let request = PurgeDeadLettersRequest { trigger, reason, message_ids };
            format.count("purged", triggers.purge_dead_letters(request).await?.get_ref().purged)
        }
        Command::Replay(Selection { trigger, ids: message_ids, reason, .. }) => {
            let reason = reason.unwrap_or_default();
            let request = ReplayDeadLettersRequest { trigger, reason, message_ids };
            let response = triggers.replay_dead_letters(request).await?;
            format.count("replayed", response.get_ref().replayed)
        }
    }
}

async fn read(client: &Client, format: Format, args: &Read) -> Result<()> {
    let mut retry = client.retry(args.retry.retry_for);
    let (mut first, mut offset) = (None::<DeadLetter>, 0);
    loop {
        let attempt = async {
            let (trigger, message_id) = (args.trigger.clone(), args.id.clone());
            let request = ReadDeadLetterRequest { trigger, message_id, offset };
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
