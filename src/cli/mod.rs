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
mod target;
mod terminal;
mod trigger;
mod work;

use std::process::ExitCode;

use clap::{Parser, Subcommand};

use self::{
    failure::{Context, Result},
    target::TargetArgs,
};
use crate::transport::Target;

/// Managed messaging over gRPC: triggers, consumers and resumable streams.
#[derive(Parser)]
#[command(name = "triggerd", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    server: TargetArgs,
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
        Command::Send(args) => run_client(server, async |to| send::run(to, *args).await),
        Command::Receive(args) => run_client(server, async |to| receive::run(to, args).await),
        Command::Trigger(args) => run_client(server, async |to| trigger::run(to, *args).await),
        Command::Receiver(args) => run_client(server, async |to| receiver::run(to, args).await),
        Command::Agent(args) => run_client(server, async |to| agent::run(to, args).await),
        Command::Work(args) => run_client(server, async |to| work::run(to, args).await),
    };
    result.map_or_else(|failure| failure.report(), |()| ExitCode::SUCCESS)
}

fn run_client(server: TargetArgs, command: impl AsyncFnOnce(&Target) -> Result<()>) -> Result<()> {
    let target = server.target()?;
    // One worker drives the connection while this thread reads, checksums and writes.
    let runtime = tokio::runtime::Builder::new_multi_thread()
        .worker_threads(1)
        .enable_all()
        .build()
        .context("start the runtime")?;
    let result = runtime.block_on(command(&target));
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
