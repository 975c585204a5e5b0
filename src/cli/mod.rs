//! The commands. All but `serve` are plain gRPC clients.

mod agent;
mod client;
mod document;
mod download;
mod draft;
mod failure;
mod format;
mod framing;
mod receive;
mod receiver;
mod send;
mod serve;
mod signals;
mod terminal;
mod trigger;
mod work;

use std::process::ExitCode;

use clap::{Parser, Subcommand};

use self::failure::{Context, Result};
use crate::transport::{Address, DEFAULT_ADDRESS};

/// Managed messaging over gRPC: triggers, consumers and resumable streams.
#[derive(Parser)]
#[command(name = "triggerd", version)]
struct Cli {
    /// The server to call: host:port or unix:PATH
    #[arg(long, global = true, env = "TRIGGERD_SERVER", default_value = DEFAULT_ADDRESS)]
    #[arg(value_name = "ADDRESS", display_order = 1000)]
    server: Address,
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run the server
    Serve(serve::Args),
    /// Send files, standard input or text, and print the messages' ids
    Send(Box<send::Args>),
    /// Write messages to standard output or a file, then acknowledge them
    Receive(receive::Args),
    /// Manage triggers
    Trigger(Box<trigger::Args>),
    /// List, watch and set the receivers of triggers and consumers
    Receiver(receiver::Args),
    /// Manage store-and-forward agents
    Agent(agent::Args),
    /// Serve a service by running a command for each invocation
    Work(work::Args),
}

/// Runs the command that the process's arguments name.
pub fn main() -> ExitCode {
    let Cli { server, command } = Cli::parse();
    let result = match command {
        Command::Serve(args) => serve::run(args),
        Command::Send(args) => run_client(send::run(&server, *args)),
        Command::Receive(args) => run_client(receive::run(&server, args)),
        Command::Trigger(args) => run_client(trigger::run(&server, *args)),
        Command::Receiver(args) => run_client(receiver::run(&server, args)),
        Command::Agent(args) => run_client(agent::run(&server, args)),
        Command::Work(args) => run_client(work::run(&server, args)),
    };
    result.map_or_else(|failure| failure.report(), |()| ExitCode::SUCCESS)
}

fn run_client(command: impl Future<Output = Result<()>>) -> Result<()> {
    // One worker drives the connection while this thread reads, checksums and writes.
    let runtime = tokio::runtime::Builder::new_multi_thread()
        .worker_threads(1)
        .enable_all()
        .build()
        .context("start the runtime")?;
    let result = runtime.block_on(command);
    // A read of an idle pipe cannot be cancelled, and must not hold up the exit.
    runtime.shutdown_background();
    result
}

#[cfg(test)]
mod tests {
    use clap::CommandFactory;

    #[test]
    fn the_flags_are_consistent() {
        super::Cli::command().debug_assert();
    }
}
