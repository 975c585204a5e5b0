//! `triggerd apply`, `diff` and `export`.

pub mod files;
mod remote;

use std::path::PathBuf;

use clap::builder::NonEmptyStringValueParser;
use serde_json::json;
use similar::TextDiff;

use self::remote::Remote;
use super::{
    client::Client,
    document::line_of,
    failure::{Failure, Result},
    format::{Format, Output},
    terminal::{escape, note, print},
};
use crate::{
    declaration::{Action, Definition, Listing, Owner, Step, plan},
    error::quote,
    transport::Target,
};

/// What the server should have.
#[derive(clap::Args)]
pub struct Wanted {
    /// A YAML or JSON file, a directory of them, or - for standard input; may be repeated
    #[arg(short, long = "file", value_name = "PATH", required = true, num_args = 1..)]
    files: Vec<PathBuf>,
    /// Put the definitions in this package
    #[arg(long, value_name = "NAME", value_parser = NonEmptyStringValueParser::new())]
    package: Option<String>,
    /// Delete the package's triggers and consumers that the files do not have
    #[arg(long, requires = "package")]
    prune: bool,
    /// Let --prune delete all of the package's triggers, or all of its consumers
    #[arg(long, requires = "prune")]
    prune_all: bool,
    #[command(flatten)]
    output: Output,
}

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    wanted: Wanted,
    /// Have the server check every change, and make none
    #[arg(long, alias = "validate-only")]
    dry_run: bool,
    /// Also print the lines that change
    #[arg(long)]
    diff: bool,
    /// Go ahead with an update although a backlog or open joins are given up
    #[arg(long)]
    force: bool,
    /// Also remove the durable subscriptions, open joins and history of what is pruned
    #[arg(long, requires = "prune")]
    discard_backlog: bool,
}

#[derive(clap::Args)]
pub struct ExportArgs {
    /// Only the triggers and consumers with these names
    #[arg(value_name = "NAME")]
    names: Vec<String>,
    /// Only this package's
    #[arg(long, value_name = "NAME")]
    package: Option<String>,
    #[command(flatten)]
    output: Output,
}

pub async fn run(target: &Target, args: Args) -> Result<()> {
    let (client, steps) = args.wanted.plan(target).await?;
    let remote =
        Remote { client: &client, force: args.force, discard_backlog: args.discard_backlog };
    validate(&remote, &steps).await?;
    let mut changed = 0;
    for step in &steps {
        if !args.dry_run
            && let Err(failure) = step.carry_out(&remote, false).await
        {
            let subject = &step.subject;
            note(format_args!("stopped at the {subject} after {changed} changes; apply again"));
            return Err(failure);
        }
        changed += usize::from(step.action != Action::Keep);
        match report(args.wanted.output.format, step, args.dry_run, args.diff) {
            // A reader that has seen enough must not leave the work half done.
            Err(Failure::OutputClosed) => {}
            printed => printed?,
        }
    }
    Ok(())
}

/// Names every fault, and fails with the last.
async fn validate(remote: &Remote<'_>, steps: &[Step]) -> Result<()> {
    let mut last = None;
    for step in steps {
        let checked = match step.check_nothing_is_lost() {
            Err(loss) if !remote.force => Err(loss.into()),
            _ => step.carry_out(remote, true).await,
        };
        match checked {
            Ok(()) => {}
            Err(failure) if failure.is_break() => return Err(failure),
            Err(failure) => {
                let (subject, file) = (&step.subject, step.subject.declared_in());
                let place = if file.is_empty() { "to prune" } else { file };
                note(format_args!("{place}: {subject}: {failure}"));
                last = Some(failure);
            }
        }
    }
    last.map_or(Ok(()), |failure| Err(failure.reworded("nothing was changed".into())))
}

pub async fn diff(target: &Target, wanted: Wanted) -> Result<()> {
    let (_, mut steps) = wanted.plan(target).await?;
    steps.retain(|step| step.action != Action::Keep);
    for step in &steps {
        match wanted.output.format {
            Format::Text => print(difference(step)?)?,
            Format::Json => report(Format::Json, step, true, true)?,
        }
    }
    if steps.is_empty() { Ok(()) } else { Err(Failure::Differences) }
}

pub async fn export(target: &Target, args: ExportArgs) -> Result<()> {
    let mut all = remote::list(&Client::connect(target).await?).await?;
    all.retain(|found| args.package.as_ref().is_none_or(|package| found.package() == package));
    all.retain(|found| args.names.is_empty() || args.names.iter().any(|name| name == found.name()));
    if let Some(name) = args.names.iter().find(|name| all.iter().all(|found| found.name() != *name))
    {
        return Err(Failure::NotFound(format!("there is no trigger or consumer {}", quote(name))));
    }
    print(match args.output.format {
        Format::Text => Listing(&all).yaml()?,
        Format::Json => line_of(&Listing(&all))?,
    })
}

impl Wanted {
    async fn plan(&self, target: &Target) -> Result<(Client, Vec<Step>)> {
        let wanted = self.read()?;
        let client = Client::connect(target).await?;
        let live = remote::list(&client).await?;
        let in_scope =
            |old: &Definition| self.prune && self.package.as_deref() == Some(old.package());
        let steps = plan(&wanted, &live, Owner::Client, in_scope)?;
        let (deleted, kept): (Vec<_>, Vec<_>) = steps
            .iter()
            .filter(|step| step.old.as_ref().is_some_and(in_scope))
            .partition(|step| step.action == Action::Delete);
        if kept.is_empty() && !deleted.is_empty() && !self.prune_all {
            return Err(Failure::Invalid(format!(
                "the files have none of the package's {} definitions; check --file and --package, \
                 or add --prune-all to delete them all",
                deleted.len()
            )));
        }
        // A file that was cut short, or one that was forgotten, may have been all of a kind.
        let is_absent = |step: &&&Step| wanted.iter().all(|new| new.kind() != step.subject.kind());
        if let Some(step) = deleted.iter().find(is_absent).filter(|_| !self.prune_all) {
            return Err(Failure::Invalid(format!(
                "the files have no {}; check them, or add --prune-all to delete the package's",
                step.subject.kind().section()
            )));
        }
        Ok((client, steps))
    }

    fn read(&self) -> Result<Vec<Definition>> {
        let files::Contents { mut definitions, silent } = files::read(&self.files)?;
        if let Some(file) = silent.first().filter(|_| self.prune || definitions.is_empty()) {
            return Err(Failure::Invalid(format!(
                "{file} defines nothing; if that is meant, write `triggers: {{}}` in it"
            )));
        }
        let Some(package) = &self.package else { return Ok(definitions) };
        for definition in &mut definitions {
            if !["", package].contains(&definition.package()) {
                let (file, own) = (definition.declared_in(), quote(definition.package()));
                let fault =
                    format!("{file}: the {definition} is in the package {own}, not {package}");
                return Err(Failure::Invalid(fault));
            }
            definition.package_mut().clone_from(package);
        }
        Ok(definitions)
    }
}

fn report(format: Format, step: &Step, dry_run: bool, diff: bool) -> Result<()> {
    let action = match step.action {
        Action::Keep => "unchanged",
        Action::Create => "created",
        Action::Update => "updated",
        Action::Replace => "replaced",
        Action::Delete => "deleted",
    };
    let (kind, name) = (step.subject.kind().noun(), step.subject.name());
    let diff = if diff { difference(step)? } else { String::new() };
    print(match format {
        Format::Text => {
            let would = if dry_run && step.action != Action::Keep { "would be " } else { "" };
            format!("{kind} {} {would}{action}\n{diff}", escape(name))
        }
        Format::Json => line_of(
            &json!({"kind": kind, "name": name, "action": action, "dry_run": dry_run, "diff": diff}),
        )?,
    })
}

/// A unified diff from what the server has to what the files have.
fn difference(step: &Step) -> Result<String> {
    let new = (step.action != Action::Delete).then_some(&step.subject);
    let text = |definition: Option<&Definition>| definition.map(Definition::yaml).transpose();
    let (old, new) = (text(step.old.as_ref())?.unwrap_or_default(), text(new)?.unwrap_or_default());
    let path = format!("{}/{}", step.subject.kind().section(), escape(step.subject.name()));
    let (from, to) = (format!("server/{path}"), format!("files/{path}"));
    Ok(TextDiff::from_lines(&old, &new).unified_diff().header(&from, &to).to_string())
}
