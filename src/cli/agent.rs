//! `triggerd agent`.

use std::time::Duration;

use prost_types::FieldMask;

use super::{
    client::Client,
    dead_letters::{self, Holder},
    failure::{Failure, Result},
    format::{Output, Row, brief, time},
};
use crate::{
    declaration::{Draft, pair},
    proto::*,
    transport::Target,
};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    output: Output,
    #[command(subcommand)]
    command: Command,
}

#[derive(clap::Subcommand)]
enum Command {
    /// List the agents with their backlogs
    List,
    /// Print an agent's settings and status
    Get {
        /// The agent's connection
        connection: String,
    },
    /// Change settings, live
    Update {
        /// The agent's connection
        connection: String,
        /// Such as retry_delay_base=5s or bytes_maximum=10GiB
        #[arg(value_name = "SETTING=VALUE", value_parser = pair, required_unless_present = "clear")]
        settings: Vec<(String, String)>,
        /// Put a setting back to its default
        #[arg(long, value_name = "SETTING")]
        clear: Vec<String>,
        /// Only if the agent still has this etag
        #[arg(long)]
        etag: Option<String>,
        /// Check the change and make none
        #[arg(long)]
        validate_only: bool,
    },
    /// Pause one activity until it is resumed
    Pause {
        /// The agent's connection
        connection: String,
        /// Which of its activities
        activity: Activity,
    },
    /// Resume one activity
    Resume {
        /// The agent's connection
        connection: String,
        /// Which of its activities
        activity: Activity,
    },
    /// Try the far side now
    Retry {
        /// The agent's connection
        connection: String,
    },
    /// List, read, purge or replay the messages that an agent could not forward
    #[command(subcommand)]
    DeadLetters(dead_letters::Command),
}

#[derive(clap::ValueEnum, Clone, Copy)]
enum Activity {
    /// Taking clients' sends
    Incoming = AgentActivity::Incoming as isize,
    /// Passing them to the far side
    Forwarding = AgentActivity::Forwarding as isize,
    /// Taking what other servers forward
    Receiving = AgentActivity::Receiving as isize,
}

pub async fn run(target: &Target, Args { output, command }: Args) -> Result<()> {
    let format = output.format;
    let client = Client::connect(target).await?;
    let mut agents = client.agents();
    let changed = match command {
        Command::List => {
            return format.rows(&agents.list_agents(ListAgentsRequest {}).await?.get_ref().agents);
        }
        Command::Get { connection: name } => {
            return format.whole(agents.get_agent(GetAgentRequest { name }).await?.get_ref());
        }
        Command::Update { connection: name, settings, clear, etag, validate_only } => {
            let mut draft = Draft::empty("AgentSettings")?;
            clear.iter().try_for_each(|path| draft.set(path, None)).map_err(Failure::Usage)?;
            settings
                .iter()
                .try_for_each(|(path, text)| draft.set(path, Some(text)))
                .map_err(Failure::Usage)?;
            let (settings, paths) = draft.finish()?;
            let paths = paths.iter().map(|path| format!("settings.{path}")).collect();
            let (settings, etag) = (Some(settings), etag.unwrap_or_default());
            let agent = Some(Agent { name, settings, etag, status: None });
            let update_mask = Some(FieldMask { paths });
            let request = UpdateAgentRequest { agent, update_mask, validate_only };
            return format.whole(agents.update_agent(request).await?.get_ref());
        }
        Command::DeadLetters(command) => {
            return dead_letters::run(&client, format, Holder::Agent, command).await;
        }
        Command::Pause { connection: name, activity } => {
            agents.pause_agent(PauseAgentRequest { name, activity: activity as i32 }).await?
        }
        Command::Resume { connection: name, activity } => {
            agents.resume_agent(ResumeAgentRequest { name, activity: activity as i32 }).await?
        }
        Command::Retry { connection: name } => {
            agents.retry_agent(RetryAgentRequest { name }).await?
        }
    };
    format.rows(&[changed.into_inner()])
}

impl Row for Agent {
    const MESSAGE: &str = "Agent";
    const HEADING: &[&str] = &[
        "NAME",
        "PAUSED",
        "DEPTH",
        "BYTES",
        "OLDEST",
        "FORWARDED",
        "RECEIVED",
        "NEXT RETRY",
        "NOTE",
    ];

    fn cells(&self) -> Vec<String> {
        let status = self.status.clone().unwrap_or_default();
        let paused = status.paused().map(|activity| format!("{activity:?}").to_lowercase());
        let age = status.oldest_age.map(|age| Duration::from_secs(age.seconds.unsigned_abs()));
        let note = match brief(&status.last_error) {
            _ if !status.sending => "only receives".to_owned(),
            error if error.is_empty() || status.next_retry_time.is_some() => error.to_owned(),
            error => format!("earlier: {error}"),
        };
        vec![
            self.name.clone(),
            paused.collect::<Vec<_>>().join(","),
            status.depth.to_string(),
            bytesize::ByteSize(status.bytes).to_string(),
            age.map(|age| humantime::format_duration(age).to_string()).unwrap_or_default(),
            status.forwarded.to_string(),
            status.received.to_string(),
            time(status.next_retry_time),
            note,
        ]
    }
}
