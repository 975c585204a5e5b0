//! `triggerd trigger`.

mod settings;
mod show;

use std::collections::BTreeSet;

use prost_types::FieldMask;

pub use self::settings::read_draft;
use self::settings::{Change, Settings};
use super::{
    client::{Client, PAGE_SIZE, all_pages},
    dead_letters::{self, Holder},
    failure::{Failure, Result},
    format::{Format, Output},
    terminal::note,
};
use crate::{
    proto::{
        CreateTriggerRequest, DeleteTriggerRequest, DisableTriggerRequest, EnableTriggerRequest,
        GetThrottleRequest, GetTriggerRequest, ListOpenJoinsRequest, ListTriggersRequest,
        ResumeTriggerRequest, SuspendTriggerRequest, Throttle, Trigger, UpdateThrottleRequest,
        UpdateTriggerRequest, WatchTriggersRequest,
    },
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
    /// Store a trigger and start it
    Create {
        #[command(flatten)]
        settings: Settings,
        /// Start from this trigger's settings
        #[arg(long, value_name = "TRIGGER")]
        template: Option<String>,
        /// Create it disabled
        #[arg(long)]
        disabled: bool,
    },
    /// Print a trigger and its status, in a form that --file accepts
    Get {
        /// The trigger's name
        name: String,
    },
    /// List triggers
    List {
        /// Only this package's triggers
        #[arg(long, value_name = "NAME")]
        package: Option<String>,
    },
    /// Change the settings that are given, live
    Update {
        #[command(flatten)]
        settings: Settings,
        /// Also put every setting that is not given back to its default
        #[arg(long)]
        replace: bool,
        /// Go ahead although a backlog or open joins are given up
        #[arg(long)]
        force: bool,
        /// Only if the trigger still has this etag
        #[arg(long)]
        etag: Option<String>,
    },
    /// Delete a trigger
    Delete {
        /// The trigger's name
        name: String,
        /// Also remove its durable subscriptions, open joins and history
        #[arg(long)]
        discard_backlog: bool,
        /// Only if the trigger still has this etag
        #[arg(long)]
        etag: Option<String>,
    },
    /// Start a disabled or suspended trigger
    Enable {
        /// The trigger's name
        name: String,
    },
    /// Disconnect a trigger
    Disable {
        /// The trigger's name
        name: String,
    },
    /// Stop a trigger from fetching; it finishes what it has
    Suspend {
        /// The trigger's name
        name: String,
        /// End the suspension when the server restarts
        #[arg(long)]
        until_restart: bool,
    },
    /// End a suspension
    Resume {
        /// The trigger's name
        name: String,
    },
    /// Print the triggers' states, then each change, until interrupted
    Watch {
        /// Only this trigger
        name: Option<String>,
        /// Only this package's triggers
        #[arg(long, value_name = "NAME")]
        package: Option<String>,
    },
    /// Show or change the limits on all triggers together
    Throttle(ThrottleArgs),
    /// List a trigger's open joins with what they lack
    Joins {
        /// The trigger's name
        trigger: String,
    },
    /// List, read, purge or replay a trigger's dead letters
    #[command(subcommand)]
    DeadLetters(dead_letters::Command),
}

#[derive(clap::Args)]
struct ThrottleArgs {
    /// The most invocations at once, over all triggers
    #[arg(long, value_name = "N")]
    max_total: Option<u32>,
    /// Remove that cap
    #[arg(long, conflicts_with = "max_total")]
    no_max_total: bool,
    /// Scale each trigger's concurrency to this percentage, 1 to 100
    #[arg(long, value_name = "N")]
    percent: Option<u32>,
}

pub async fn run(target: &Target, Args { output, command }: Args) -> Result<()> {
    let format = output.format;
    let client = Client::connect(target).await?;
    let mut triggers = client.triggers();
    let changed = match command {
        Command::Create { settings, template, disabled } => {
            let template = template.unwrap_or_default();
            let trigger = Some(to_create(&client, &settings, &template).await?);
            let validate_only = settings.validate_only;
            let request = CreateTriggerRequest { trigger, template, validate_only, disabled };
            return show_stored(
                format,
                &settings,
                triggers.create_trigger(request).await?.get_ref(),
            );
        }
        Command::Update { settings, replace, force, etag } => {
            let Change { trigger, paths } = to_update(&client, &settings, replace, etag).await?;
            let request = UpdateTriggerRequest {
                trigger: Some(trigger),
                update_mask: Some(FieldMask { paths: paths.into_iter().collect() }),
                validate_only: settings.validate_only,
                force,
            };
            return show_stored(
                format,
                &settings,
                triggers.update_trigger(request).await?.get_ref(),
            );
        }
        Command::Get { name } => return format.whole(&get(&client, &name).await?),
        Command::List { package } => return format.rows(&list(&client, package).await?),
        Command::Delete { name, discard_backlog, etag } => {
            let etag = etag.unwrap_or_default();
            let request = DeleteTriggerRequest { name: name.clone(), etag, discard_backlog };
            triggers.delete_trigger(request).await?;
            return format.deleted(&name);
        }
        Command::Watch { name, package } => {
            let (name, package) = (name.unwrap_or_default(), package.unwrap_or_default());
            let request = WatchTriggersRequest { name, package };
            let open = async || triggers.watch_triggers(request.clone()).await;
            return client.follow(open, |change| format.change(&change)).await;
        }
        Command::Throttle(args) => return format.rows(&[throttle(&client, args).await?]),
        Command::Joins { trigger } => {
            let joins = all_pages(async |page_token| {
                let trigger = trigger.clone();
                let request = ListOpenJoinsRequest { trigger, page_size: PAGE_SIZE, page_token };
                let page = triggers.list_open_joins(request).await?.into_inner();
                Ok((page.joins, page.next_page_token))
            });
            return format.rows(&joins.await?);
        }
        Command::DeadLetters(command) => {
            return dead_letters::run(&client, format, Holder::Trigger, command).await;
        }
        Command::Enable { name } => triggers.enable_trigger(EnableTriggerRequest { name }).await,
        Command::Disable { name } => triggers.disable_trigger(DisableTriggerRequest { name }).await,
        Command::Resume { name } => triggers.resume_trigger(ResumeTriggerRequest { name }).await,
        Command::Suspend { name, until_restart } => {
            triggers.suspend_trigger(SuspendTriggerRequest { name, until_restart }).await
        }
    };
    format.rows(&[changed?.into_inner()])
}

fn show_stored(format: Format, settings: &Settings, trigger: &Trigger) -> Result<()> {
    if settings.validate_only {
        note("the trigger is valid; nothing was changed");
        return format.whole(trigger);
    }
    format.rows(std::slice::from_ref(trigger))
}

pub async fn get(client: &Client, name: &str) -> Result<Trigger> {
    let request = GetTriggerRequest { name: name.to_owned() };
    Ok(client.triggers().get_trigger(request).await?.into_inner())
}

pub async fn list(client: &Client, package: Option<String>) -> Result<Vec<Trigger>> {
    all_pages(async |page_token| {
        let package = package.clone().unwrap_or_default();
        let request = ListTriggersRequest { page_size: PAGE_SIZE, page_token, package };
        let page = client.triggers().list_triggers(request).await?.into_inner();
        Ok((page.triggers, page.next_page_token))
    })
    .await
}

/// `fetch` turns a page's token into its items and the next page's token.
async fn to_create(client: &Client, settings: &Settings, template: &str) -> Result<Trigger> {
    let mut change = settings.read()?;
    let mut base = Trigger::default();
    if !template.is_empty() && settings.edits_lists() {
        base = get(client, template).await?;
        // Two triggers on one subscription would split its messages.
        base.sources.iter_mut().for_each(|source| source.durable_subscription.clear());
    }
    settings.edit_lists(&mut change, base)?;
    Ok(Trigger { etag: String::new(), ..change.trigger })
}

async fn to_update(
    client: &Client,
    settings: &Settings,
    replace: bool,
    etag: Option<String>,
) -> Result<Change> {
    let mut change = settings.read()?;
    change.trigger.etag = etag.unwrap_or(change.trigger.etag);
    let mut base = Trigger::default();
    if !replace && settings.edits_lists() {
        base = get(client, &change.trigger.name).await?;
        // Otherwise the lists would undo a change made since they were read.
        if change.trigger.etag.is_empty() {
            change.trigger.etag.clone_from(&base.etag);
        }
    }
    settings.edit_lists(&mut change, base)?;
    if replace {
        change.paths = BTreeSet::from(["*".to_owned()]);
    } else if change.paths.is_empty() {
        return Err(Failure::Usage("nothing to change; give a setting or --file".into()));
    }
    Ok(change)
}

async fn throttle(client: &Client, args: ThrottleArgs) -> Result<Throttle> {
    let given = [
        ("max_total_concurrency", args.max_total.is_some() || args.no_max_total),
        ("concurrency_percent", args.percent.is_some()),
    ];
    let paths: Vec<_> = given.iter().filter(|flag| flag.1).map(|flag| flag.0.to_owned()).collect();
    if paths.is_empty() {
        return Ok(client.triggers().get_throttle(GetThrottleRequest {}).await?.into_inner());
    }
    let throttle =
        Some(Throttle { max_total_concurrency: args.max_total, concurrency_percent: args.percent });
    let request = UpdateThrottleRequest { throttle, update_mask: Some(FieldMask { paths }) };
    Ok(client.triggers().update_throttle(request).await?.into_inner())
}
