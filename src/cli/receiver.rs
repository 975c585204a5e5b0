//! `triggerd receiver`.

use super::{
    client::{Client, PAGE_SIZE, all_pages},
    failure::Result,
    format::{Output, Row, brief},
};
use crate::{proto::*, transport::Target};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    output: Output,
    #[command(subcommand)]
    command: Command,
}

#[derive(clap::Subcommand)]
enum Command {
    /// List the receivers with their states
    List(Choice),
    /// Print one receiver
    Get {
        /// The receiver's name, as `list` prints it
        name: String,
    },
    /// Print each change of state as it happens
    Watch(Choice),
    /// Change a receiver's state, also across restarts
    Set {
        /// The receiver's name, as `list` prints it
        name: String,
        /// The state to put it in
        #[arg(ignore_case = true)]
        state: State,
    },
}

#[derive(clap::Args)]
struct Choice {
    /// Only those that feed this link, such as triggers/orders or consumers/billing
    #[arg(long, default_value = "", hide_default_value = true)]
    link: String,
}

#[derive(clap::ValueEnum, Clone, Copy)]
enum State {
    /// Connect and fetch
    Running = ReceiverState::Running as isize,
    /// Fetch nothing, and keep what was prefetched
    Paused = ReceiverState::Paused as isize,
    /// Fetch nothing, and give back what was prefetched
    Standby = ReceiverState::Standby as isize,
    /// Give back what was prefetched, and disconnect
    Disabled = ReceiverState::Disabled as isize,
    /// Finish what was prefetched, and disconnect
    Stopped = ReceiverState::Stopped as isize,
}

pub async fn run(target: &Target, Args { output, command }: Args) -> Result<()> {
    let (client, format) = (Client::connect(target).await?, output.format);
    let mut receivers = client.receivers();
    match command {
        Command::List(Choice { link }) => {
            let listed = all_pages(async |page_token| {
                let link = link.clone();
                let request = ListReceiversRequest { page_size: PAGE_SIZE, page_token, link };
                let page = receivers.list_receivers(request).await?.into_inner();
                Ok((page.receivers, page.next_page_token))
            });
            format.rows(&listed.await?)
        }
        Command::Get { name } => {
            format.whole(receivers.get_receiver(GetReceiverRequest { name }).await?.get_ref())
        }
        Command::Watch(Choice { link }) => {
            let request = WatchReceiversRequest { link };
            let open = async || receivers.watch_receivers(request.clone()).await;
            let show = |change: WatchReceiversResponse| {
                let receiver = change.receiver.unwrap_or_default();
                let status = receiver.status.clone().unwrap_or_default();
                let words = [&receiver.name, &word(status.state()), brief(&status.cause)];
                format.event(Receiver::MESSAGE, &receiver, &words)
            };
            client.follow(open, show).await
        }
        Command::Set { name, state } => {
            let request = SetReceiverStateRequest { name, state: state as i32 };
            format.rows(&[receivers.set_receiver_state(request).await?.into_inner()])
        }
    }
}

fn word(state: ReceiverState) -> String {
    format!("{state:?}").to_lowercase()
}

impl Row for Receiver {
    const MESSAGE: &str = "Receiver";
    const HEADING: &[&str] =
        &["NAME", "OPERATION", "LINK", "CAPACITY", "PARTITION", "ACK", "STATE", "HELD", "CAUSE"];

    fn cells(&self) -> Vec<String> {
        let status = self.status.clone().unwrap_or_default();
        vec![
            self.name.clone(),
            self.operation.clone(),
            self.link.clone(),
            self.capacity.to_string(),
            self.partition.to_string(),
            self.ack_mode().as_str_name().trim_start_matches("ACK_MODE_").to_lowercase(),
            word(status.state()),
            (status.waiting + status.in_flight).to_string(),
            brief(&status.cause).to_owned(),
        ]
    }
}
