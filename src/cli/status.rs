//! `triggerd status` and `triggerd config`.

use super::{
    client::Client,
    failure::{Failure, Result},
    format::{Format, Output, Row, time},
    terminal::{escape, note, print, table},
};
use crate::{connection::DEFAULT_CONNECTION, message, proto::*, transport::Target};

#[derive(clap::Args)]
pub struct Args {
    /// Only what bears on messages sent here: orders, queue://orders or topic://prices
    destination: Option<message::Destination>,
    #[command(flatten)]
    output: Output,
}

#[derive(clap::Args)]
pub struct ConfigArgs {
    #[command(flatten)]
    output: Output,
    #[command(subcommand)]
    command: ConfigCommand,
}

#[derive(clap::Subcommand)]
enum ConfigCommand {
    /// Tell whether the configuration file is in force, and why not
    Status,
    /// Have the server read its configuration file now, and tell the result
    Reload,
}

pub async fn run(target: &Target, Args { destination, output }: Args) -> Result<()> {
    let destination = destination.map(|only| only.to_string()).unwrap_or_default();
    let mut server = Client::connect(target).await?.server();
    let DiagnoseResponse { findings, omitted } =
        server.diagnose(DiagnoseRequest { destination }).await?.into_inner();
    match output.format {
        Format::Text if findings.is_empty() => print("nothing is wrong\n")?,
        Format::Text => print(with_advice(&findings))?,
        Format::Json => Format::Json.rows(&findings)?,
    }
    if omitted > 0 {
        note(format_args!("and {omitted} more; name a destination to see its own"));
    }
    let is_grave = |finding: &Finding| finding.severity() == Severity::Problem;
    if findings.iter().any(is_grave) { Err(Failure::Problems) } else { Ok(()) }
}

/// A table in which each row has its advice below it, since both are too long for one line.
fn with_advice(findings: &[Finding]) -> String {
    let table = table(Finding::HEADING, findings.iter().map(Finding::cells));
    let mut lines = table.split_inclusive('\n');
    let heading = lines.next().unwrap_or_default();
    let indent = " ".repeat(heading.find("WHY").unwrap_or(0));
    let advised =
        |(row, finding): (&str, &Finding)| format!("{row}{indent}-> {}\n", escape(&finding.advice));
    heading.to_owned() + &lines.zip(findings).map(advised).collect::<String>()
}

pub async fn run_config(target: &Target, ConfigArgs { output, command }: ConfigArgs) -> Result<()> {
    let mut server = Client::connect(target).await?.server();
    let status = match command {
        ConfigCommand::Status => {
            server.get_configuration_status(GetConfigurationStatusRequest {}).await?
        }
        ConfigCommand::Reload => server.reload_configuration(ReloadConfigurationRequest {}).await?,
    };
    let status = status.into_inner();
    output.format.rows(std::slice::from_ref(&status))?;
    match (status.error.is_empty(), status.needs_restart.is_empty()) {
        (true, true) => Ok(()),
        (true, false) => Err(Failure::Problems),
        (false, _) => Err(Failure::Invalid(status.error)),
    }
}

impl Row for Finding {
    const MESSAGE: &str = "Finding";
    const HEADING: &[&str] = &["SEVERITY", "WHERE", "COUNT", "WHY"];

    fn cells(&self) -> Vec<String> {
        let place = match &*self.connection {
            other if other != DEFAULT_CONNECTION && self.subject.starts_with("destinations/") => {
                format!("{}@{other}", self.subject)
            }
            _ => self.subject.clone(),
        };
        let count = self.count.map(|count| count.to_string()).unwrap_or_default();
        vec![format!("{:?}", self.severity()).to_lowercase(), place, count, self.problem.clone()]
    }
}

impl Row for ConfigurationStatus {
    const MESSAGE: &str = "ConfigurationStatus";
    const HEADING: &[&str] =
        &["FILE", "IN FORCE", "READ", "APPLIED", "NEEDS RESTART", "AWAITS REPLICAS"];

    fn cells(&self) -> Vec<String> {
        let (restart, replicas) = (self.needs_restart.join(","), self.awaiting_replicas.join(","));
        let in_force = match self.error.is_empty() {
            true if restart.is_empty() && replicas.is_empty() => "yes",
            true => "in part",
            false => "no",
        };
        let (read, applied) = (time(self.read_time), time(self.apply_time));
        vec![self.file.clone(), in_force.into(), read, applied, restart, replicas]
    }
}
