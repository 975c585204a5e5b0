//! Alarms, deletions, refusals and cuts.

use std::sync::Arc;

use lapin::types::AMQPValue;
use triggerd::{
    error::Reason,
    provider::{Provider, Settlement, remote::Settings},
};

use super::{Broker, Rig, durable, message, name, numbers, open, queue, soon, text, until};

/// Why a provider with these settings cannot connect.
async fn cause(settings: Settings) -> String {
    let provider = open(settings).unwrap();
    assert!(soon(provider.depth(&queue().destination)).await.is_err());
    provider.health().unwrap_err().to_string()
}

async fn works(provider: &Arc<dyn Provider>) -> bool {
    provider.send(&queue().destination, vec![message(0)]).await.is_ok()
}

#[tokio::test]
#[ignore = "needs scripts/broker"]
async fn a_memory_alarm_refuses_sends_and_lets_settlements_through() {
    let mut rig = Rig::new().await;
    let (relay, url) = rig.broker.relay(rig.broker.settings("URL").url).await;
    let doomed = open(Settings::new(url)).unwrap();
    assert!(works(&doomed).await);
    rig.provider = open({
        let mut settings = rig.broker.settings("URL");
        settings.url.set_query(Some("delivery_limit=1"));
        settings
    })
    .unwrap();
    let limit = [("x-queue-type", text("quorum")), ("x-delivery-limit", AMQPValue::LongInt(1))];
    let (queue, strict) = (queue(), rig.declare(&limit).await);
    rig.send(&queue, 0..2).await;
    rig.send(&strict, 0..1).await;
    rig.broker.ctl(&["set_vm_memory_high_watermark", "absolute", "1"]).await;

    // The broker tells a connection only once it publishes.
    let (mut next, mut confirmed, mut refused) = (2, vec![], vec![]);
    while refused.len() < 3 {
        match rig.try_send(&queue, next..next + 1).await.map_err(|error| error.reason()) {
            Ok(()) => confirmed.push(next),
            Err(Reason::BrokerUnavailable) => refused.push(next),
            Err(reason) => assert_eq!(reason, Reason::OutcomeUnknown),
        }
        next += 1;
        assert!(next < 1000, "there is no alarm");
    }
    let alarm = rig.provider.health().unwrap_err().to_string();
    let taker = rig.subscribe(&queue).await;
    let taken = taker.take(2 + confirmed.len()).await;
    taker.settle(&taken, Settlement::Acknowledge).await;
    taker.0.close().await;
    // No copy can take its place, so it stays here.
    let holder = rig.subscribe(&strict).await;
    for _ in 0..4 {
        holder.settle(&holder.expect(0..1).await, Settlement::Release).await;
    }
    until(async || !works(&doomed).await).await;
    doomed.close().await;
    until(async || relay.open_connections().await <= 1).await;

    rig.broker.ctl(&["set_vm_memory_high_watermark", "0.6"]).await;
    assert!(alarm.contains("alarm"), "{alarm}");
    assert_eq!(numbers(&taken[2..]), confirmed);
    until(async || rig.provider.health().is_ok()).await;
    rig.send(&queue, next..next + 1).await;
    let left = numbers(&rig.subscribe(&queue).await.0.fetch(super::PLENTY).await.unwrap());
    assert!(left.contains(&next), "{left:?}");
    assert!(left.iter().all(|number| *number >= 2 && !refused.contains(number)), "{left:?}");
    assert_eq!(holder.expect(0..1).await[0].delivery_count, 5);
    until(async || relay.open_connections().await == 0).await;
}

#[tokio::test]
#[ignore = "needs scripts/broker"]
async fn with_creation_off_nothing_is_confirmed_that_routes_nowhere() {
    let rig = Rig::with(|settings| settings.create = false).await;
    for missing in [queue(), durable()] {
        assert_eq!(rig.try_send(&missing, 0..1).await.unwrap_err().reason(), Reason::NotFound);
        let refusal = rig.provider.subscribe(&missing).await.err().unwrap();
        assert_eq!(refusal.reason(), Reason::NotFound);
        assert_eq!(rig.provider.depth(&missing.destination).await.unwrap(), None);
    }
    let queue = rig.declare(&[]).await;
    rig.send(&queue, 0..1).await;
    rig.native.queue_delete(name(&queue), Default::default()).await.unwrap();
    let refusal = rig.try_send(&queue, 0..3).await.unwrap_err();
    assert_eq!(refusal.items(), [Err(Reason::NotFound); 3]);
}

#[tokio::test]
#[ignore = "needs scripts/broker"]
async fn a_deleted_queue_or_exchange_is_reported_and_made_again() {
    let rig = Rig::new().await;
    for backlog in [queue(), durable()] {
        let taker = rig.subscribe(&backlog).await;
        rig.send(&backlog, 0..1).await;
        taker.settle(&taker.expect(0..1).await, Settlement::Acknowledge).await;
        let delete = async {
            rig.native.queue_delete(name(&backlog), Default::default()).await.unwrap();
            rig.native.exchange_delete(name(&backlog), Default::default()).await.unwrap();
        };
        assert!(tokio::join!(soon(taker.0.wait(1)), delete).0.is_err());
        let first = rig.try_send(&backlog, 1..2).await.unwrap_err();
        assert!(first.reason().is_transient(), "{first}");
        let taker = rig.subscribe(&backlog).await;
        rig.send(&backlog, 2..3).await;
        taker.expect(2..3).await;
    }
}

#[tokio::test]
#[ignore = "needs scripts/broker"]
async fn tls_and_passwords_are_checked() {
    let broker = Broker::take("rabbitmq").await;
    let untrusting = broker.settings("TLS_URL");
    let mut trusting = untrusting.clone();
    trusting.tls.ca = Some(broker.file("ca.pem"));
    trusting.tls.identity = Some((broker.file("client.pem"), broker.file("client.key")));
    assert!(works(&open(trusting.clone()).unwrap()).await);

    let password = trusting.credentials().unwrap().password;
    let mut elsewhere = trusting.clone();
    elsewhere.url.set_path("/elsewhere");
    let wrong = Settings { password: Some(format!("{password}?")), ..trusting };
    for (settings, words) in
        [(untrusting, "certificate"), (wrong, "Login was refused"), (elsewhere, "vhost elsewhere")]
    {
        let cause = cause(settings).await;
        assert!(cause.contains(words) && !cause.contains(&password), "{cause}");
    }
}

#[tokio::test]
async fn a_wrong_url_is_refused() {
    for rest in ["?heartbeat=1", "?delivery_limit=-1", &"v".repeat(256)] {
        let url = format!("rabbitmq://127.0.0.1:1/{rest}").parse().unwrap();
        assert_eq!(open(Settings::new(url)).err().unwrap().field(), Some("url"));
    }
}

#[tokio::test]
#[ignore = "needs scripts/broker"]
async fn cuts_leave_no_connection_behind() {
    let broker = Broker::take("rabbitmq").await;
    let (relay, url) = broker.relay(broker.settings("URL").url).await;
    let (provider, queue) = (open(Settings::new(url)).unwrap(), queue());
    for _ in 0..3 {
        until(async || works(&provider).await).await;
        let subscription = provider.subscribe(&queue).await.unwrap();
        assert_eq!(relay.open_connections().await, 2);
        relay.cut().await;
        assert!(soon(subscription.wait(1)).await.is_err());
    }
    until(async || works(&provider).await).await;
    provider.close().await;
    until(async || relay.open_connections().await == 0).await;
}
