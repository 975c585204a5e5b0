//! The commands. Those that need a server are plain gRPC clients.

mod agent;
mod apply;
mod client;
mod consumer;
mod dead_letters;
mod deliveries;
mod destination;
mod document;
mod download;
mod failure;
mod format;
mod framing;
mod messages;
mod receive;
mod receiver;
mod request;
mod send;
mod serve;
mod signals;
mod status;
mod target;
mod terminal;
mod trial;
mod trigger;
mod work;

use std::process::ExitCode;

use clap::{CommandFactory, Parser, Subcommand};

use self::{
    failure::{Context, EXIT_CODES, Result},
    target::TargetArgs,
};
use crate::transport::Target;

/// Managed messaging over gRPC: triggers, consumers and resumable streams.
#[derive(Parser)]
#[command(name = "triggerd", version, after_long_help = EXIT_CODES)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    server: TargetArgs,
}

#[derive(Subcommand)]
enum Command {
    /// Run the server
    #[command(args = target::refused())]
    Serve(serve::Args),
    /// Send files, standard input or text, and print the messages' ids
    Send(Box<send::Args>),
    /// Write messages to standard output or a file, then acknowledge them
    Receive(receive::Args),
    /// Send a message, and write its reply to standard output
    Request(Box<request::Args>),
    /// Tell why messages are stuck: all that is wrong, and what to do about it
    Status(status::Args),
    /// Make the server's triggers and consumers match files; nothing changes unless all is valid
    Apply(apply::Args),
    /// Show what `apply` would change, and exit with 8 if that is anything
    Diff(apply::Wanted),
    /// Print the triggers and consumers as `apply` and the configuration file take them
    Export(apply::ExportArgs),
    /// Try a selector, a filter or a trigger on a sample message, and exit with 3 if it does not match
    Test(Box<trial::Args>),
    /// Manage triggers
    Trigger(Box<trigger::Args>),
    /// Manage consumers, and take and settle their messages one by one
    Consumer(Box<consumer::Args>),
    /// List, browse and purge queues and topics
    Destination(destination::Args),
    /// Show the connections to brokers
    Connection(destination::ConnectionArgs),
    /// List, watch and set the receivers of triggers and consumers
    Receiver(receiver::Args),
    /// Manage store-and-forward agents
    Agent(agent::Args),
    /// Serve a service by running a command for each invocation
    Work(work::Args),
    /// Reload the server's configuration file, or tell how that last went
    Config(status::ConfigArgs),
    /// Print a script that completes these commands in a shell
    #[command(args = target::refused())]
    Completions {
        /// The shell that will read the script
        shell: clap_complete::Shell,
    },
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
        Command::Request(args) => run_client(server, async |to| request::run(to, *args).await),
        Command::Status(args) => run_client(server, async |to| status::run(to, args).await),
        Command::Config(args) => run_client(server, async |to| status::run_config(to, args).await),
        Command::Apply(args) => run_client(server, async |to| apply::run(to, args).await),
        Command::Diff(args) => run_client(server, async |to| apply::diff(to, args).await),
        Command::Export(args) => run_client(server, async |to| apply::export(to, args).await),
        Command::Test(args) => run_client(server, async |to| trial::run(to, *args).await),
        Command::Consumer(args) => run_client(server, async |to| consumer::run(to, *args).await),
        Command::Destination(args) => {
            run_client(server, async |to| destination::run(to, args).await)
        }
        Command::Connection(args) => {
            run_client(server, async |to| destination::run_connection(to, args).await)
        }
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "triggerd", &mut script);
            terminal::print(script)
        }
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

    #[test]
    fn every_argument_has_help() {
        let mut commands = vec![super::Cli::command()];
        while let Some(command) = commands.pop() {
            for argument in command.get_arguments().filter(|argument| !argument.is_hide_set()) {
                assert!(argument.get_help().is_some(), "{} of {command}", argument.get_id());
            }
            commands.extend(command.get_subcommands().cloned());
        }
    }
}
