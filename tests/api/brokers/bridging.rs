//! Routing rules that send to a real broker, and from one.

use triggerd::proto::*;

use super::broker::Broker;
use crate::{harness::*, trigger_rig::*};

const COUNT: usize = 1500;

pub async fn a_rule_waits_for_the_broker_and_brings_all_there_and_back_in_order(
    name: &'static str,
) {
    let (mut broker, store) = (Broker::take(name).await, tempfile::tempdir().unwrap());
    broker.stop().await;
    let (url, store) = (broker.env("URL"), store.path().display());
    let far = format!("far: {{url: '{url}', body_store: {{url: 'file://{store}'}}}}");
    let rig = Rig(Server::with_config(&format!("connections: {{{far}}}")).await);
    let there = Trigger { rules: vec![send_to("far", "bridged")], max_deliveries: 1, ..plain() };
    rig.create_trigger(there).await.unwrap();
    let numbered = |n| Message { id: format!("m{n}"), ..with_text(message(n), "n", n) };
    rig.send("in", (0..COUNT).map(numbered)).await;
    rig.send_large(
        "in",
        Message { body: Default::default(), ..numbered(COUNT) },
        pattern(17 << 20),
    )
    .await;
    rig.until(|status| status.cause.starts_with("cannot send to bridged on far")).await;

    broker.start().await;
    rig.await_depth("in", 0).await;
    let (connection, rules) = ("far".into(), vec![send_to("default", "out")]);
    let back = Trigger { connection, rules, ..trigger("back", &["bridged"], "") };
    rig.create_trigger(back).await.unwrap();
    rig.await_depth("out", COUNT as u64 + 1).await;
    rig.create_consumer(consumer("reader", "out")).await.unwrap();
    let mut all = Vec::new();
    while all.len() <= COUNT {
        all.extend(rig.receive("reader", 10_000).await);
    }
    let messages = || all.iter().map(|delivery| delivery.message.as_ref().unwrap());
    assert!(messages().all(|one| one.id.strip_prefix('m') == one.text_property("n")));
    let mut numbers: Vec<usize> = messages().map(|one| one.id[1..].parse().unwrap()).collect();
    let large = numbers.iter().position(|&n| n == COUNT).unwrap();
    assert!(rig.read(&all[large]).await.unwrap() == pattern(17 << 20));
    // Its partitions have no order between them.
    if name == "kafka" {
        numbers.sort_unstable();
    }
    assert!(numbers.into_iter().eq(0..=COUNT));
}
