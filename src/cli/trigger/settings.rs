//! The flags and the file that `create` and `update` share.

use std::{
    collections::BTreeSet,
    path::{Path, PathBuf},
};

use crate::{
    cli::{
        apply::files,
        failure::{Failure, Result},
    },
    declaration::{Draft, pair},
    proto::{RoutingRule, Source, Trigger},
};

#[derive(clap::Args)]
pub struct Settings {
    /// The trigger's name, unless the file gives it
    #[arg(required_unless_present = "file")]
    name: Option<String>,
    /// The trigger in YAML or JSON; - is standard input. Flags override it
    #[arg(short, long)]
    file: Option<PathBuf>,
    /// The connection that its sources are on
    #[arg(long, value_name = "NAME")]
    connection: Option<String>,
    /// A destination to take messages from; repeat it for several
    #[arg(long = "source", value_name = "DESTINATION")]
    sources: Vec<String>,
    /// A JMS selector for every source
    #[arg(long)]
    selector: Option<String>,
    /// The service to run
    #[arg(long, value_name = "NAME")]
    service: Option<String>,
    /// A destination to send each message to, in place of a service
    #[arg(long, value_name = "DESTINATION", conflicts_with = "service")]
    to: Option<String>,
    /// The connection that the rules' destinations are on, if not the trigger's own
    #[arg(long, value_name = "NAME")]
    to_connection: Option<String>,
    /// A CEL expression that a message must satisfy to reach --service or --to
    #[arg(long, value_name = "EXPRESSION")]
    filter: Option<String>,
    /// A routing rule, tried before --service or --to; repeat it for several, in order. In place
    /// of a service it takes queue://NAME or topic://NAME
    #[arg(long = "rule", value_name = "SERVICE=FILTER", value_parser = pair)]
    rules: Vec<(String, String)>,
    /// How many invocations run at once; 1 keeps order
    #[arg(long, value_name = "N")]
    concurrency: Option<String>,
    /// The most messages in an invocation
    #[arg(long, value_name = "N")]
    batch_size: Option<String>,
    /// How long a batch waits to fill
    #[arg(long, value_name = "DURATION")]
    batch_wait: Option<String>,
    /// How many more tries follow a transient error
    #[arg(long, value_name = "N")]
    max_retries: Option<String>,
    /// The time before the first retry
    #[arg(long, value_name = "DURATION")]
    retry_delay: Option<String>,
    /// How long a service may be silent before its result counts as unknown
    #[arg(long, value_name = "DURATION")]
    handler_timeout: Option<String>,
    /// How the sources' messages combine: or, and, xor
    #[arg(long, value_name = "TYPE")]
    join: Option<String>,
    /// The property that ties a join's parts together
    #[arg(long, value_name = "PROPERTY")]
    join_key: Option<String>,
    /// The group that the trigger is listed under
    #[arg(long, value_name = "NAME")]
    package: Option<String>,
    /// Any other setting, such as retry.multiplier=2 or duplicate_detection.enabled=true
    #[arg(long, value_name = "PATH=VALUE", value_parser = pair)]
    set: Vec<(String, String)>,
    /// Put a setting back to its default, such as retry or batch_wait
    #[arg(long, value_name = "PATH")]
    clear: Vec<String>,
    /// Check the trigger and change nothing
    #[arg(long)]
    pub validate_only: bool,
}

/// A trigger, and the paths of the settings that were given for it.
pub struct Change {
    pub trigger: Trigger,
    pub paths: BTreeSet<String>,
}

/// The API's message `name` as a file gives it, with the paths that flags clear and then set.
pub fn read_draft(
    name: &str,
    file: Option<&Path>,
    clear: &[String],
    flags: &[(&str, &Option<String>)],
    set: &[(String, String)],
) -> Result<Draft> {
    let mut draft = match file {
        None => Draft::empty(name)?,
        Some(path) => Draft::read(name, &files::bytes(path)?)
            .map_err(|fault| Failure::Invalid(format!("{}: {fault}", files::name(path))))?,
    };
    let flags = flags.iter().filter_map(|(path, text)| Some((*path, text.as_deref()?)));
    let given = flags.chain(set.iter().map(|(path, text)| (&**path, &**text)));
    let cleared = clear.iter().map(|path| (&**path, None));
    for (path, text) in cleared.chain(given.map(|(path, text)| (path, Some(text)))) {
        draft.set(path, text).map_err(Failure::Usage)?;
    }
    Ok(draft)
}

impl Settings {
    /// All but the flags for sources and rules.
    pub fn read(&self) -> Result<Change> {
        let flags = [
            ("connection", &self.connection),
            ("max_concurrency", &self.concurrency),
            ("batch_size", &self.batch_size),
            ("batch_wait", &self.batch_wait),
            ("retry.max_retries", &self.max_retries),
            ("retry.delay", &self.retry_delay),
            ("handler_timeout", &self.handler_timeout),
            ("join.type", &self.join),
            ("join.key", &self.join_key),
            ("package", &self.package),
        ];
        let draft = read_draft("Trigger", self.file.as_deref(), &self.clear, &flags, &self.set)?;
        let (mut trigger, paths) = draft.finish::<Trigger>()?;
        if let Some(name) = self.name.as_ref().filter(|name| **name != trigger.name) {
            if !trigger.name.is_empty() {
                trigger.etag.clear();
            }
            trigger.name.clone_from(name);
        }
        Ok(Change { trigger, paths })
    }

    /// Whether a flag edits the sources or the rules, which the API replaces as whole lists.
    pub fn edits_lists(&self) -> bool {
        self.edits_sources() || self.edits_rules()
    }

    fn edits_sources(&self) -> bool {
        !self.sources.is_empty() || self.selector.is_some()
    }

    fn edits_rules(&self) -> bool {
        let flags = [&self.service, &self.to, &self.to_connection, &self.filter];
        !self.rules.is_empty() || flags.into_iter().any(Option::is_some)
    }

    /// Applies those flags to the file's lists, or else to the lists of `base`.
    pub fn edit_lists(&self, change: &mut Change, base: Trigger) -> Result<()> {
        let Change { trigger, paths } = change;
        if self.edits_sources() {
            if paths.insert("sources".into()) {
                trigger.sources = base.sources;
            }
            self.edit_sources(&mut trigger.sources);
        }
        if self.edits_rules() {
            if paths.insert("rules".into()) {
                trigger.rules = base.rules;
            }
            self.edit_rules(&mut trigger.rules)?;
        }
        Ok(())
    }

    fn edit_sources(&self, sources: &mut Vec<Source>) {
        fn bare(destination: &str) -> &str {
            destination.strip_prefix("queue://").unwrap_or(destination)
        }
        if !self.sources.is_empty() {
            let kept_or_new = |destination: &String| {
                let kept = sources.iter().find(|old| bare(&old.destination) == bare(destination));
                Source { destination: destination.clone(), ..kept.cloned().unwrap_or_default() }
            };
            *sources = self.sources.iter().map(kept_or_new).collect();
        }
        if let Some(selector) = &self.selector {
            sources.iter_mut().for_each(|source| source.selector.clone_from(selector));
        }
    }

    fn edit_rules(&self, rules: &mut Vec<RoutingRule>) -> Result<()> {
        let mut last = match rules.as_slice() {
            [only] if self.rules.is_empty() => only.clone(),
            [_, _, ..] if self.rules.is_empty() => {
                return Err(Failure::Usage(
                    "the trigger has several rules; give them all with --rule".into(),
                ));
            }
            _ => RoutingRule::default(),
        };
        if let Some(service) = self.service.clone() {
            last = RoutingRule { service, filter: last.filter, ..Default::default() };
        }
        if let Some(destination) = self.to.clone() {
            last = RoutingRule { service: String::new(), destination, ..last };
        }
        last.filter = self.filter.clone().unwrap_or(last.filter);
        let leads_somewhere = !(last.service.is_empty() && last.destination.is_empty());
        if !leads_somewhere && self.filter.is_some() {
            return Err(Failure::Usage(
                "--filter needs a --service or a --to for its messages".into(),
            ));
        }
        let listed = |(name, filter): (String, String)| match name.contains("://") {
            true => RoutingRule { destination: name, filter, ..Default::default() },
            false => RoutingRule { service: name, filter, ..Default::default() },
        };
        *rules = self.rules.iter().cloned().map(listed).collect();
        rules.extend(leads_somewhere.then_some(last));
        if let Some(connection) = &self.to_connection {
            let mut sending = rules.iter_mut().filter(|r| !r.destination.is_empty()).peekable();
            if sending.peek().is_none() {
                return Err(Failure::Usage(
                    "--to-connection needs a destination; give --to".into(),
                ));
            }
            sending.for_each(|rule| rule.connection.clone_from(connection));
        }
        Ok(())
    }
}
