//! Creating, reading, changing and deleting triggers.

use tonic::{Code, Status};
use triggerd::proto::*;

use crate::{
    harness::*,
    trigger_rig::{
        NAME, Rig, SERVICE, concurrent, detection, mask, plain, retries, rule, source, text, work,
    },
};

fn on_topic() -> Trigger {
    trigger(NAME, &["topic://news"], SERVICE)
}

fn creation(trigger: Trigger) -> CreateTriggerRequest {
    CreateTriggerRequest { trigger: Some(trigger), ..Default::default() }
}

async fn get(server: &Server, name: &str) -> Result<Trigger, Status> {
    Ok(server.triggers().get_trigger(GetTriggerRequest { name: name.into() }).await?.into_inner())
}

#[tokio::test]
async fn a_trigger_is_stored_as_given_and_shows_its_status() {
    let given = Trigger { package: "shop".into(), retry: retries(3, 50), ..concurrent(8) };
    let mut rig = Rig::empty().await;
    let created = rig.create_trigger(given.clone()).await.unwrap();
    assert_eq!(refusal(rig.create_trigger(plain()).await).0, Code::AlreadyExists);
    rig.crash().await;
    let mut found = get(&rig, NAME).await.unwrap();
    let status = found.status.take().unwrap();
    assert_eq!(found, Trigger { etag: created.etag, ..given });
    assert_eq!((status.state(), status.throttled_concurrency), (TriggerState::Enabled, 8));
    assert_eq!(status.cause, "nobody serves the service billing");
    assert_eq!(status.dead_letter_queue, "dead.trigger.shop:orders");
    assert!(matches!(&status.receivers[..], [one] if one.connected && one.destination == "in"));
}

#[tokio::test]
async fn validating_changes_nothing() {
    let rig = Rig::empty().await;
    let validate = |trigger| CreateTriggerRequest { validate_only: true, ..creation(trigger) };
    rig.triggers().create_trigger(validate(on_topic())).await.unwrap();
    assert_eq!(refusal(get(&rig, NAME).await).0, Code::NotFound);
    rig.send("topic://news", [message("unheard")]).await;
    assert_eq!(rig.depth("topic://news").await, 0);

    let created = rig.create_trigger(plain()).await.unwrap();
    let taken = rig.triggers().create_trigger(validate(plain())).await;
    assert_eq!(refusal(taken).0, Code::AlreadyExists);
    let trigger = Some(concurrent(5));
    let request = UpdateTriggerRequest { trigger, validate_only: true, ..Default::default() };
    let preview = rig.triggers().update_trigger(request).await.unwrap().into_inner();
    assert_eq!(preview.max_concurrency, 5);
    let definition = |trigger| Trigger { status: None, ..trigger };
    assert_eq!(definition(get(&rig, NAME).await.unwrap()), definition(created));
}

#[tokio::test]
async fn a_copy_of_a_template_has_its_settings_and_a_subscription_of_its_own() {
    let mut template = Trigger { retry: retries(3, 50), ..on_topic() };
    template.sources[0].durable_subscription = "mine".into();
    let (rig, mut worker) = Rig::served(template).await;
    let copy = Trigger { name: "copy".into(), max_concurrency: 2, ..Default::default() };
    let from =
        |name: &str| CreateTriggerRequest { template: name.into(), ..creation(copy.clone()) };
    let (code, _, field) = refusal(rig.triggers().create_trigger(from("absent")).await);
    assert_eq!((code, &*field), (Code::NotFound, "template"));
    let made = rig.triggers().create_trigger(from(NAME)).await.unwrap().into_inner();
    assert_eq!((made.retry, made.max_concurrency), (retries(3, 50), 2));

    rig.send("topic://news", [message("both")]).await;
    let mut callers = [worker.succeed().await.trigger, worker.succeed().await.trigger];
    callers.sort();
    assert_eq!(callers, ["copy", NAME]);
}

#[tokio::test]
async fn a_trigger_created_disabled_keeps_its_topics_messages() {
    let rig = Rig::empty().await;
    let request = CreateTriggerRequest { disabled: true, ..creation(on_topic()) };
    let status = rig.triggers().create_trigger(request).await.unwrap().into_inner().status.unwrap();
    assert_eq!((status.state(), status.receivers[0].connected), (TriggerState::Disabled, false));
    rig.send("topic://news", [message("kept")]).await;
    let mut worker = rig.attach().await;
    worker.assert_idle().await;
    rig.enable().await;
    assert_eq!(work(&mut worker, 1).await, ["kept"]);
}

#[tokio::test]
async fn triggers_are_listed_by_name_in_pages_and_by_package() {
    let rig = Rig::empty().await;
    for (name, package) in [("d", "x"), ("b", "y"), ("a", "x"), ("e", "x"), ("c", "")] {
        let trigger = Trigger { name: name.into(), package: package.into(), ..plain() };
        rig.create_trigger(trigger).await.unwrap();
    }
    for (package, expected) in [("", vec!["ab", "cd", "e"]), ("x", vec!["ad", "e"])] {
        let mut request =
            ListTriggersRequest { page_size: 2, package: package.into(), ..Default::default() };
        let mut pages: Vec<String> = Vec::new();
        while pages.is_empty() || !request.page_token.is_empty() {
            let page = rig.triggers().list_triggers(request.clone()).await.unwrap().into_inner();
            assert!(page.triggers.iter().all(|trigger| trigger.status.is_some()));
            pages.push(page.triggers.into_iter().map(|trigger| trigger.name).collect());
            request.page_token = page.next_page_token;
        }
        assert_eq!(pages, expected);
    }
}

#[tokio::test]
async fn an_update_changes_what_its_mask_names_and_checks_the_etag() {
    let rig = Rig::new(Trigger { retry: retries(3, 50), ..concurrent(4) }).await;
    let first = get(&rig, NAME).await.unwrap();
    let update = async |etag: &str, paths: &[&str]| {
        let (name, etag) = (NAME.into(), etag.into());
        let patch = Trigger { name, etag, batch_size: 7, ..Default::default() };
        let (trigger, update_mask) = (Some(patch), mask(paths));
        let request = UpdateTriggerRequest { trigger, update_mask, ..Default::default() };
        rig.triggers().update_trigger(request).await.map(|response| response.into_inner())
    };
    let masked = update(&first.etag, &["retry.max_retries"]).await.unwrap();
    assert_eq!((masked.retry, masked.batch_size), (retries(0, 50), 0));
    assert_eq!(refusal(update(&first.etag, &[]).await).0, Code::Aborted);
    let merged = update(&masked.etag, &[]).await.unwrap();
    assert_eq!((merged.batch_size, merged.max_concurrency), (7, 4));
    assert_eq!(refusal(update("", &["colour"]).await).2, "update_mask");
    assert_eq!(refusal(update("", &["*"]).await).2, "trigger.sources");
    let stale = DeleteTriggerRequest { name: NAME.into(), etag: first.etag, ..Default::default() };
    assert_eq!(refusal(rig.triggers().delete_trigger(stale).await).0, Code::Aborted);
    assert_eq!(get(&rig, NAME).await.unwrap().etag, merged.etag);
}

#[tokio::test]
async fn an_update_applies_to_messages_that_are_already_waiting() {
    let rig = Rig::new(plain()).await;
    rig.feed(0..3).await;
    rig.until(|status| status.pending == 1).await;
    let mut worker = rig.worker(&["other"], 0).await;
    rig.replace(trigger(NAME, &["in", "more"], "other"), false).await.unwrap();
    assert_eq!(work(&mut worker, 3).await, ["0", "1", "2"]);
    rig.send("more", [message("new source")]).await;
    assert_eq!(work(&mut worker, 1).await, ["new source"]);
}

#[tokio::test]
async fn an_update_that_would_discard_a_backlog_needs_force() {
    let rig = Rig::new(on_topic()).await;
    rig.send("topic://news", (0..3).map(message)).await;
    let (code, reason, field) = refusal(rig.replace(plain(), false).await);
    assert_eq!(code, Code::FailedPrecondition);
    assert_eq!((&*reason, &*field), ("BACKLOG_WOULD_BE_LOST", "trigger.sources"));

    let selective = Trigger { sources: vec![source("topic://news", "n = 1")], ..plain() };
    rig.replace(selective, false).await.unwrap();
    assert_eq!(rig.depth("topic://news").await, 3);
    rig.replace(plain(), true).await.unwrap();
    assert_eq!(rig.depth("topic://news").await, 0);
}

#[tokio::test]
async fn a_deleted_triggers_backlog_waits_for_its_name_unless_discarded() {
    let rig = Rig::new(on_topic()).await;
    rig.send("topic://news", [message("before")]).await;
    rig.delete(false).await;
    rig.send("topic://news", [message("between")]).await;
    rig.create_trigger(on_topic()).await.unwrap();
    let mut worker = rig.attach().await;
    assert_eq!(work(&mut worker, 2).await, ["before", "between"]);

    rig.disable().await;
    rig.send("topic://news", [message("discarded")]).await;
    rig.delete(true).await;
    rig.create_trigger(on_topic()).await.unwrap();
    rig.send("topic://news", [message("after")]).await;
    assert_eq!(work(&mut worker, 1).await, ["after"]);
}

#[tokio::test]
async fn what_runs_when_its_trigger_is_deleted_finishes() {
    let (mut rig, mut worker) = Rig::served(plain()).await;
    rig.feed(0..3).await;
    let running = worker.next().await;
    rig.delete(false).await;
    assert_eq!(rig.read(&running.deliveries[0]).await.unwrap(), text(&running).as_bytes());
    worker.answer(&running, OutcomeKind::Success);
    rig.await_depth("in", 2).await;
    worker.assert_idle().await;
    rig.crash().await;
    assert_eq!(refusal(get(&rig, NAME).await).0, Code::NotFound);
}

#[tokio::test]
async fn an_unknown_trigger_is_not_found() {
    let rig = Rig::empty().await;
    let (mut client, name) = (rig.triggers(), || String::from("absent"));
    let by_name = [
        refusal(client.get_trigger(GetTriggerRequest { name: name() }).await),
        refusal(client.enable_trigger(EnableTriggerRequest { name: name() }).await),
        refusal(
            client
                .delete_trigger(DeleteTriggerRequest { name: name(), ..Default::default() })
                .await,
        ),
        refusal(
            client
                .watch_triggers(WatchTriggersRequest { name: name(), ..Default::default() })
                .await,
        ),
    ];
    for (code, _, field) in by_name {
        assert_eq!((code, &*field), (Code::NotFound, "name"));
    }
    let (code, _, field) = refusal(rig.replace(plain(), false).await);
    assert_eq!((code, &*field), (Code::NotFound, "trigger.name"));
    let joins = ListOpenJoinsRequest { trigger: name(), ..Default::default() };
    assert_eq!(refusal(client.list_open_joins(joins).await).0, Code::NotFound);
    let letters = ListDeadLettersRequest { trigger: name(), ..Default::default() };
    assert_eq!(refusal(client.list_dead_letters(letters).await).0, Code::NotFound);
}

#[tokio::test]
async fn what_cannot_work_is_refused_with_its_field_at_create_and_update() {
    use RetryFailureAction::*;
    fn retry(trigger: &mut Trigger) -> &mut Retry {
        trigger.retry.get_or_insert_default()
    }
    fn join(trigger: &mut Trigger, kind: JoinType) -> &mut Join {
        trigger.sources.push(source("other", ""));
        trigger.join.insert(Join { r#type: kind.into(), ..Default::default() })
    }
    fn transacted(trigger: &mut Trigger) -> &mut Trigger {
        trigger.connection = "tx".into();
        trigger
    }
    type Case = (&'static str, fn(&mut Trigger));
    let cases: &[Case] = &[
        ("package", |t| t.package = "a b".into()),
        ("sources", |t| t.sources.clear()),
        ("sources", |t| t.sources = (0..33).map(|n| source(&format!("q{n}"), "")).collect()),
        ("sources[1].destination", |t| t.sources.push(source("queue://in", ""))),
        ("sources[0].destination", |t| t.sources[0].destination = "a b".into()),
        ("sources[0].destination", |t| {
            t.sources[0].destination = format!("dead.trigger.{}", t.name)
        }),
        ("join.type", |t| join(t, JoinType::Unspecified).key = "order".into()),
        ("sources[0].selector", |t| t.sources[0].selector = "a = ".into()),
        ("sources[0].durable_subscription", |t| t.sources[0].durable_subscription = "d".into()),
        ("sources[0].non_durable", |t| t.sources[0].non_durable = true),
        ("rules", |t| t.rules.clear()),
        ("rules", |t| t.rules = vec![rule("s", ""); 65]),
        ("rules[0].service", |t| t.rules[0].service.clear()),
        ("rules[1].filter", |t| t.rules.push(rule("s", "body.total >"))),
        ("ack_mode", |t| t.ack_mode = 9),
        ("ack_mode", |t| transacted(t).set_ack_mode(AckMode::Auto)),
        ("prefetch.threshold", |t| {
            t.prefetch = Some(Prefetch { count: Some(1), threshold: Some(2), max_bytes: None })
        }),
        ("max_concurrency", |t| t.max_concurrency = 10_001),
        ("batch_size", |t| t.batch_size = 10_001),
        ("batch_size", |t| transacted(t).batch_size = 2),
        ("batch_size", |t| (t.batch_size, _) = (2, join(t, JoinType::And))),
        ("batch_size", |t| (t.batch_size, _) = (2, join(t, JoinType::Xor))),
        ("batch_wait", |t| t.batch_wait = millis(5)),
        ("retry.multiplier", |t| retry(t).multiplier = 0.5),
        ("retry.jitter", |t| retry(t).jitter = f64::NAN),
        ("retry.max_delay", |t| (retry(t).delay, retry(t).max_delay) = (millis(9), millis(8))),
        ("retry.max_retries", |t| retry(transacted(t)).max_retries = 1),
        ("retry.failure_action", |t| retry(t).set_failure_action(RecoverOnly)),
        ("retry.failure_action", |t| retry(t).set_failure_action(SuspendAndRecover)),
        ("retry.failure_action", |t| retry(transacted(t)).set_failure_action(Fail)),
        ("retry.failure_action", |t| retry(transacted(t)).set_failure_action(SuspendAndRetryLater)),
        ("join.type", |t| t.join.get_or_insert_default().set_type(JoinType::And)),
        ("join.never_expires", |t| {
            let join = join(t, JoinType::And);
            (join.timeout, join.never_expires) = (millis(5), true);
        }),
        ("duplicate_detection.enabled", |t| {
            (t.duplicate_detection, t.ack_mode) = (detection(0, ""), AckMode::DupsOk.into())
        }),
        ("duplicate_detection.enabled", |t| {
            t.duplicate_detection.get_or_insert_default().history_ttl = millis(5)
        }),
        ("duplicate_detection.resolver_service", |t| t.duplicate_detection = detection(0, "a b")),
        ("resource_monitor_service", |t| t.resource_monitor_service = "a b".into()),
        ("execute_user", |t| t.execute_user = "a\nb".into()),
        ("handler_timeout", |t| t.handler_timeout.get_or_insert_default().seconds = -1),
    ];
    let rig = Rig::new(plain()).await;
    let before = get(&rig, NAME).await.unwrap();
    for (expected, spoil) in cases {
        let (mut bad, mut new) = (plain(), Trigger { name: "new".into(), ..plain() });
        spoil(&mut bad);
        spoil(&mut new);
        let created = rig.create_trigger(new).await;
        for (code, _, field) in [refusal(created), refusal(rig.replace(bad, false).await)] {
            assert_eq!((code, field), (Code::InvalidArgument, format!("trigger.{expected}")));
        }
    }
    for name in ["", "a b", &"n".repeat(129)] {
        let refused = rig.create_trigger(Trigger { name: name.into(), ..plain() }).await;
        assert_eq!(refusal(refused).2, "trigger.name");
    }
    let elsewhere = Trigger { connection: "absent".into(), ..plain() };
    let (code, _, field) = refusal(rig.replace(elsewhere, false).await);
    assert_eq!((code, &*field), (Code::NotFound, "trigger.connection"));
    assert_eq!(get(&rig, NAME).await.unwrap(), before);
}

#[tokio::test]
async fn the_execute_user_must_be_allowed_by_every_service_and_reaches_it() {
    let rig = Rig(Server::with_config("services: {billing: {allow: [alice]}}").await);
    let open = trigger(NAME, &["in"], "open");
    for refused in [
        plain(),
        Trigger { execute_user: "bob".into(), ..plain() },
        Trigger { duplicate_detection: detection(0, SERVICE), ..open.clone() },
        Trigger { resource_monitor_service: SERVICE.into(), ..open },
    ] {
        let (code, _, field) = refusal(rig.create_trigger(refused).await);
        assert_eq!((code, &*field), (Code::PermissionDenied, "trigger.execute_user"));
    }
    rig.create_trigger(Trigger { execute_user: "alice".into(), ..plain() }).await.unwrap();
    assert_eq!(refusal(rig.replace(plain(), false).await).0, Code::PermissionDenied);
    rig.feed(["m"]).await;
    assert_eq!(rig.attach().await.succeed().await.execute_user, "alice");
}

#[tokio::test]
async fn a_durable_subscription_that_another_uses_keeps_its_selector_and_backlog() {
    let taking = |selector: &str| {
        let shared = source("topic://t", selector);
        Trigger { sources: vec![Source { durable_subscription: "s".into(), ..shared }], ..plain() }
    };
    let rig = Rig::empty().await;
    let sharer = Consumer { durable_subscription: "s".into(), ..consumer("c", "topic://t") };
    rig.create_consumer(sharer).await.unwrap();
    let (_, reason, field) = refusal(rig.create_trigger(taking("n = 1")).await);
    assert_eq!((&*reason, &*field), ("WRONG_STATE", "trigger.sources[0].selector"));

    rig.create_trigger(taking("")).await.unwrap();
    rig.send("topic://t", [message("kept")]).await;
    let request =
        DeleteTriggerRequest { name: NAME.into(), discard_backlog: true, ..Default::default() };
    assert_eq!(refusal(rig.triggers().delete_trigger(request).await).1, "BACKLOG_WOULD_BE_LOST");
    rig.replace(plain(), true).await.unwrap();
    assert_eq!(body(&rig.next_delivery("c").await), "kept");
}
