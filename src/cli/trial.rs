//! `triggerd test`: what a selector, a filter or a trigger makes of a sample message.

use std::path::PathBuf;

use base64::{Engine, prelude::BASE64_STANDARD};
use prost_reflect::DynamicMessage;
use serde_json::{Map, Value, json};

use super::{
    apply::files,
    client::Client,
    document::line_of,
    failure::{Failure, Result},
    format::{Format, Output},
    send::Whole,
    terminal::{print, table},
    trigger,
};
use crate::{
    declaration::{Definition, descriptor},
    error::quote,
    filter::{Filter, Subject},
    message::{Destination, Message, prepare, time},
    proto::{Delivery, RoutingRule, Trigger},
    selector::Selector,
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
    /// Tell whether a JMS selector matches the message; it needs no server
    Selector {
        /// The selector to try
        #[arg(allow_hyphen_values = true)]
        selector: String,
        #[command(flatten)]
        sample: Sample,
    },
    /// Tell whether a CEL filter holds for the message; it needs no server
    Filter {
        /// The filter to try
        #[arg(allow_hyphen_values = true)]
        filter: String,
        #[command(flatten)]
        sample: Sample,
    },
    /// Tell which source and which rule of a trigger would take the message
    Trigger {
        /// The trigger's name, unless the files have only one
        #[arg(required_unless_present = "files")]
        name: Option<String>,
        /// Take the trigger from a file or directory, as `apply` does, instead of the server
        #[arg(short, long = "file", value_name = "PATH")]
        files: Vec<PathBuf>,
        #[command(flatten)]
        sample: Sample,
    },
}

#[derive(clap::Args)]
struct Sample {
    /// A message as `receive`, `browse` or `take` prints it in JSON; - is standard input
    #[arg(long, value_name = "FILE", conflicts_with_all = ["body", "body_file", "Headers"])]
    message: Option<PathBuf>,
    /// Where the message was sent; by default the JSON's destination, or any source of the trigger
    #[arg(long)]
    destination: Option<Destination>,
    #[command(flatten)]
    flags: Whole,
}

pub async fn run(target: &Target, Args { output, command }: Args) -> Result<()> {
    let matches = match command {
        Command::Selector { selector, sample } => selects(&selector, &sample.read()?.0)?,
        Command::Filter { filter, sample } => {
            let (message, from) = sample.read()?;
            let from = from.unwrap_or(Destination::queue(""));
            let holds = holds(&filter, &message, &from)?;
            holds.map_err(|cause| format!("{cause}; a trigger would keep it as a dead letter"))?
        }
        Command::Trigger { name, files, sample } => {
            let trigger = find(target, name, &files).await?;
            let (message, from) = sample.read()?;
            return route(&trigger, &message, from)?.show(output.format);
        }
    };
    print(match output.format {
        Format::Text => if matches { "match\n" } else { "no match\n" }.to_owned(),
        Format::Json => line_of(&json!({"matches": matches}))?,
    })?;
    if matches { Ok(()) } else { Err(Failure::NoMatch) }
}

fn selects(selector: &str, message: &Message) -> Result<bool> {
    Ok(Selector::parse(selector)?.is_none_or(|selector| selector.matches(message)))
}

/// The inner error is why the filter cannot tell.
fn holds(filter: &str, message: &Message, from: &Destination) -> Result<Result<bool, String>> {
    let filter = Filter::compile(filter)?;
    let fields = Filter::fields_of(&filter);
    Ok(filter.map_or(Ok(true), |filter| filter.holds(&Subject::new(message, from, &fields))))
}

async fn find(target: &Target, name: Option<String>, paths: &[PathBuf]) -> Result<Trigger> {
    if let (Some(name), []) = (&name, paths) {
        return trigger::get(&Client::connect(target).await?, name).await;
    }
    let mut found = files::read(paths)?.definitions.into_iter().filter_map(|found| match found {
        Definition::Trigger(trigger) if name.as_ref().is_none_or(|name| *name == trigger.name) => {
            Some(trigger)
        }
        _ => None,
    });
    match (found.next(), found.next()) {
        (Some(only), None) => Ok(only),
        (Some(_), Some(_)) => {
            Err(Failure::Usage("the files have several triggers; name one".into()))
        }
        (None, _) => Err(Failure::NotFound("the files have no such trigger".into())),
    }
}

/// A message's way through a trigger.
#[derive(Default, serde::Serialize)]
struct Route {
    matches: bool,
    /// The positions of the source and the rule that take it.
    source: Option<usize>,
    rule: Option<usize>,
    outcome: String,
    steps: Vec<Check>,
}

#[derive(serde::Serialize)]
struct Check {
    step: String,
    name: String,
    condition: String,
    result: String,
}

fn route(trigger: &Trigger, message: &Message, sent_to: Option<Destination>) -> Result<Route> {
    let (mut route, mut taken_from) = (Route::default(), None);
    for (index, source) in trigger.sources.iter().enumerate() {
        let (step, from) = (format!("sources[{index}]"), source.destination.parse()?);
        let selected = selects(&source.selector, message).map_err(|fault| fault.within(&step))?;
        let result = match selected {
            _ if sent_to.as_ref().is_some_and(|to| *to != from) => "another destination",
            true => {
                route.source.get_or_insert(index);
                taken_from.get_or_insert(from);
                "match"
            }
            false => "no match",
        };
        let (name, condition) = (source.destination.clone(), source.selector.clone());
        route.steps.push(Check { step, name, condition, result: result.into() });
    }
    let compile = |(index, rule): (_, &RoutingRule)| {
        Filter::compile(&rule.filter).map_err(|error| error.at(format!("rules[{index}]")))
    };
    let filters: Vec<_> =
        trigger.rules.iter().enumerate().map(compile).collect::<Result<_, _>>()?;
    let fields = Filter::fields_of(filters.iter().flatten());
    let subject = taken_from.as_ref().map(|from| Subject::new(message, from, &fields));
    let mut outcome = subject.is_none().then(|| "no source takes it".to_owned());
    for (index, (rule, filter)) in trigger.rules.iter().zip(filters).enumerate() {
        let (step, name) = (format!("rules[{index}]"), leads_to(rule));
        let reached = subject.as_ref().filter(|_| outcome.is_none());
        let result = match reached.map(|s| filter.map_or(Ok(true), |filter| filter.holds(s))) {
            None => "not reached",
            Some(Ok(false)) => "no match",
            Some(Ok(true)) => {
                (route.matches, route.rule) = (true, Some(index));
                outcome = Some(format!("it goes to {name}"));
                "match"
            }
            Some(Err(cause)) => {
                outcome = Some(format!("it becomes a dead letter: {cause}"));
                "failed"
            }
        };
        route.steps.push(Check {
            step,
            name,
            condition: rule.filter.clone(),
            result: result.into(),
        });
    }
    let fate = if trigger.dead_letter_unmatched { "becomes a dead letter" } else { "is dropped" };
    route.outcome = outcome.unwrap_or(format!("it matches no rule, and {fate}"));
    Ok(route)
}

fn leads_to(rule: &RoutingRule) -> String {
    match &*rule.destination {
        "" => format!("the service {}", rule.service),
        destination => format!("the destination {destination}"),
    }
}

impl Route {
    fn show(self, format: Format) -> Result<()> {
        print(match format {
            Format::Text => {
                let rows = self.steps.iter().map(|Check { step, name, condition, result }| {
                    [step, name, result, condition].map(String::clone).into()
                });
                let table = table(&["STEP", "NAME", "RESULT", "CONDITION"], rows);
                format!("{table}\n{}\n", super::terminal::escape(&self.outcome))
            }
            Format::Json => line_of(&self)?,
        })?;
        if self.matches { Ok(()) } else { Err(Failure::NoMatch) }
    }
}

impl Sample {
    /// The message as the server would have it, and where it was sent.
    fn read(self) -> Result<(Message, Option<Destination>)> {
        let Some(path) = self.message else {
            let mut message = self.flags.message()?;
            prepare(&mut message, time::timestamp(time::now_millis()))?;
            return Ok((message, self.destination));
        };
        let invalid = |fault| Failure::Invalid(format!("{}: {fault}", files::name(&path)));
        let delivery = delivery_of(&files::bytes(&path)?).map_err(invalid)?;
        let from = self.destination.or(delivery.destination.parse().ok());
        Ok((delivery.message.unwrap_or_default(), from))
    }
}

fn delivery_of(json: &[u8]) -> Result<Delivery, String> {
    let json = json.strip_prefix("\u{feff}".as_bytes()).unwrap_or(json);
    let unreadable = |cause: &dyn ToString| {
        format!("{}; give one message as `receive --json` prints it", cause.to_string())
    };
    let mut fields: Map<String, Value> =
        serde_json::from_slice(json).map_err(|e| unreadable(&e))?;
    let body = match (fields.remove("body"), fields.remove("body_base64")) {
        (Some(Value::String(text)), _) => Some(text.into_bytes()),
        (Some(other), _) => Some(other.to_string().into_bytes()),
        (None, Some(Value::String(text))) => {
            Some(BASE64_STANDARD.decode(text).map_err(|e| unreadable(&e))?)
        }
        _ => None,
    };
    let read = DynamicMessage::deserialize(descriptor("Delivery")?, Value::Object(fields));
    let read = read.map_err(|e| unreadable(&e))?.transcode_to::<Delivery>();
    let mut delivery = read.map_err(|e| unreadable(&e))?;
    let message = delivery.message.get_or_insert_default();
    if delivery.body_omitted {
        return Err(format!("the body of {} was too large to be printed", quote(&message.id)));
    }
    if let Some(body) = body {
        message.body = body.into();
    }
    Ok(delivery)
}
