//! What triggers and workers give their users.

use super::*;
use crate::{
    clients::held,
    trigger_rig::{detection, mask, rule, send_to},
};

const ANN: (&str, &str) = (
    "ann",
    "{allow: [read, send, receive, admin], triggers: [ann*], services: [ann*]},
     {allow: [send, receive], destinations: [ann*, 'topic://news']},
     {allow: [read], triggers: [bank]}",
);

async fn update(server: &Server, trigger: Trigger, paths: &[&str]) -> Result<(), Status> {
    let request = UpdateTriggerRequest {
        trigger: Some(trigger),
        update_mask: mask(paths),
        ..Default::default()
    };
    server.triggers().update_trigger(request).await.map(drop)
}

#[tokio::test]
async fn a_trigger_gives_its_author_nothing_more_when_it_is_created_or_updated() {
    let rig = Rig::with_config(&[ANN], "connections: {other: {url: 'embedded://'}}").await;
    let (ann, own) = (rig.user("ann"), || trigger("ann", &["ann.in"], "ann"));
    ann.create_trigger(Trigger { execute_user: "ann".into(), ..own() }).await.unwrap();
    let with_rule = |second| Trigger { rules: vec![rule("ann", "false"), second], ..own() };
    let mut shared = trigger("ann", &["topic://news"], "ann");
    shared.sources[0].durable_subscription = "trigger.bank".into();
    for (field, wanted) in [
        ("sources[1].destination", trigger("ann", &["ann.in", "bank"], "ann")),
        ("sources[0].destination", trigger("ann", &["dead.trigger.bank"], "ann")),
        ("sources[0].destination", Trigger { connection: "other".into(), ..own() }),
        ("sources[0].durable_subscription", shared),
        ("rules[1].service", with_rule(rule("bank", ""))),
        ("rules[1].destination", with_rule(send_to("", "bank"))),
        ("rules[1].destination", with_rule(send_to("other", "ann.out"))),
        (
            "rules[1].keep_reply_to",
            with_rule(RoutingRule { keep_reply_to: true, ..send_to("", "ann.out") }),
        ),
        ("execute_user", Trigger { execute_user: "client".into(), ..own() }),
        ("resource_monitor_service", Trigger { resource_monitor_service: "bank".into(), ..own() }),
        (
            "duplicate_detection.resolver_service",
            Trigger { duplicate_detection: detection(1000, "bank"), ..own() },
        ),
    ] {
        let field = format!("trigger.{field}");
        let another = Trigger { name: "ann.other".into(), ..wanted.clone() };
        assert_denied(ann.create_trigger(another).await, &field);
        assert_denied(update(&ann, wanted, &[]).await, &field);
    }
    update(&ann, with_rule(send_to("", "ann.out")), &[]).await.unwrap();
}

#[tokio::test]
async fn a_template_and_a_trigger_that_another_made_lend_no_sources() {
    let rig = Rig::new(&[ANN]).await;
    let ann = rig.user("ann");
    for name in ["bank", "hidden", "ann.given"] {
        rig.create_trigger(trigger(name, &["bank"], "bank")).await.unwrap();
    }
    let copy = async |template: &str| {
        let trigger = Some(trigger("ann.copy", &[], "ann"));
        let request =
            CreateTriggerRequest { trigger, template: template.into(), ..Default::default() };
        ann.triggers().create_trigger(request).await
    };
    assert_denied(copy("hidden").await, "template");
    assert_denied(copy("bank").await, "trigger.sources[0].destination");
    for paths in [&["rules"][..], &["rules", "sources"]] {
        let taken_over = update(&ann, trigger("ann.given", &["ann.in"], "ann"), paths).await;
        assert_denied(taken_over, "trigger.sources[0].destination");
    }
    let delete = DeleteTriggerRequest { name: "ann.given".into(), ..Default::default() };
    assert_denied(ann.triggers().delete_trigger(delete).await, "sources[0].destination");
}

#[tokio::test]
async fn an_execute_user_must_be_the_authors_to_give_and_on_the_services_list() {
    let more = "  bob: {certificates: ['cn:bob'], run_as: [batch*], rights: [{allow: [admin, send, receive]}]}
services: {s: {allow: [batch-1, root]}}";
    let rig = Rig::with_config(&[], more).await;
    let bob = rig.user("bob");
    let run_as = |user: &str| Trigger { execute_user: user.into(), ..trigger("t", &["q"], "s") };
    for user in ["root", "batch-2", "bob", ""] {
        assert_denied(bob.create_trigger(run_as(user)).await, "trigger.execute_user");
    }
    bob.create_trigger(run_as("batch-1")).await.unwrap();
}

#[tokio::test]
async fn a_worker_reaches_only_its_own_services_deliveries() {
    let rig = Rig::new(&[ANN]).await;
    let ann = rig.user("ann");
    let rules = vec![rule("ann", "type == 'a'"), rule("bank", "")];
    rig.create_trigger(Trigger { rules, max_concurrency: 2, ..trigger("t", &["q"], "") })
        .await
        .unwrap();
    assert_denied(ann.worker(&["ann", "bank"], 1).await.try_next().await, "attach.services[1]");

    let (mut own, mut other) = (ann.worker(&["ann"], 1).await, rig.worker(&["bank"], 1).await);
    rig.send("q", [Message { r#type: "a".into(), ..message("own") }, message("other")]).await;
    let (own, other) = (own.next().await.deliveries, other.next().await.deliveries);
    ann.consumers().receive_stream(held(&own[0])).await.unwrap();
    assert_denied(ann.consumers().receive_stream(held(&other[0])).await, "ack_id");
    let extend = ExtendLeaseRequest { ack_ids: vec![other[0].ack_id.clone()], lease: millis(1) };
    assert_denied(ann.consumers().extend_lease(extend).await, "ack_ids[0]");
    let close = CloseStreamRequest { ack_id: other[0].ack_id.clone(), discard: true };
    assert_denied(ann.consumers().close_stream(close).await, "ack_id");
}

#[tokio::test]
async fn an_outcome_that_sends_beyond_its_workers_rights_is_a_dead_letter_and_sends_nothing() {
    let rig = Rig::with_config(&[ANN], "connections: {other: {url: 'embedded://'}}").await;
    let ann = rig.user("ann");
    rig.create_trigger(trigger("t", &["q"], "ann")).await.unwrap();
    let mut worker = ann.worker(&["ann"], 1).await;
    let to = |connection: &str, destination: &str| Outgoing {
        connection: connection.into(),
        destination: destination.into(),
        message: Some(message("out")),
        ..Default::default()
    };
    for (reply_to, second) in [
        ("", to("", "bank")),
        ("", to("other", "ann.out")),
        ("bank", to("", "")),
        ("ann.out", to("other", "")),
        ("ann.out", to("", "")),
    ] {
        rig.send("q", [Message { reply_to: reply_to.into(), ..message("in") }]).await;
        let invocation = worker.next().await;
        let sends = vec![to("", "ann.out"), second];
        worker.report(Outcome { sends, ..outcome(&invocation, OutcomeKind::Success) });
    }
    rig.await_depth("q", 0).await;
    let depths = (rig.depth("dead.trigger.t").await, rig.depth("ann.out").await);
    assert_eq!((depths, rig.depth("bank").await), ((4, 2), 0));
    assert!(rig.trigger_status("t").await.last_error.contains("the user ann lacks"));
}

#[tokio::test]
async fn replaying_needs_the_right_to_see_the_dead_letters() {
    let rig = Rig::new(&[("operator", "{allow: [admin]}")]).await;
    rig.create_trigger(trigger("t", &["q"], "s")).await.unwrap();
    let replay = ReplayDeadLettersRequest { trigger: "t".into(), ..Default::default() };
    assert_denied(rig.user("operator").triggers().replay_dead_letters(replay).await, "trigger");
}

#[tokio::test]
async fn taking_a_deleted_triggers_name_does_not_give_its_replays() {
    let rights = "{allow: [admin], triggers: ['*']}, {allow: [send], services: [s]},
                  {allow: [receive], destinations: [own]}";
    let rig = Rig::new(&[("author", rights)]).await;
    rig.create_trigger(trigger("t", &["q"], "s")).await.unwrap();
    rig.send("q", [message("secret")]).await;
    let mut worker = rig.worker(&["s"], 0).await;
    let invocation = worker.next().await;
    worker.answer(&invocation, OutcomeKind::FatalError);
    rig.await_depth("dead.trigger.t", 1).await;
    rig.triggers().disable_trigger(DisableTriggerRequest { name: "t".into() }).await.unwrap();
    let replay = ReplayDeadLettersRequest { trigger: "t".into(), ..Default::default() };
    rig.triggers().replay_dead_letters(replay).await.unwrap();
    let delete = DeleteTriggerRequest { name: "t".into(), ..Default::default() };
    rig.triggers().delete_trigger(delete).await.unwrap();

    let author = rig.user("author");
    author.create_trigger(trigger("fresh", &["own"], "s")).await.unwrap();
    for validate_only in [true, false] {
        let trigger = Some(trigger("t", &["own"], "s"));
        let request = CreateTriggerRequest { trigger, validate_only, ..Default::default() };
        assert_denied(author.triggers().create_trigger(request).await, "trigger.name");
    }
}
