//! TLS, credentials, rights and lost connections.

use std::fs;

use triggerd::{
    error::Reason,
    provider::remote::{Settings, TlsFiles},
};

use super::{super::broker::Broker, open, rig::*};
use crate::harness::eventually;

/// Why a provider with these settings does not connect.
pub async fn complaint(settings: Settings) -> String {
    let provider = open(settings).unwrap();
    provider.send(&queue().destination, vec![named("m")]).await.unwrap_err();
    provider.health().unwrap_err().to_string()
}

#[tokio::test]
async fn a_wrong_option_or_a_path_is_refused() {
    for url in
        ["amqp://127.0.0.1:1?colour=red", "amqp://127.0.0.1:1?dialect=x", "amqp://127.0.0.1:1/v"]
    {
        let refusal = open(Settings::new(url.parse().unwrap())).err().unwrap();
        assert_eq!((refusal.reason(), refusal.field()), (Reason::InvalidArgument, Some("url")));
    }
}

#[tokio::test]
#[ignore = "needs scripts/broker"]
async fn tls_works_only_with_a_trusted_certificate_and_the_right_password() {
    let broker = Broker::take("artemis").await;
    let trusting = |ca| Settings {
        tls: TlsFiles {
            ca: Some(broker.file(ca)),
            identity: Some((broker.file("client.pem"), broker.file("client.key"))),
        },
        ..broker.settings("TLS_URL")
    };
    let provider = open(trusting("ca.pem")).unwrap();
    provider.send(&queue().destination, vec![named("m")]).await.unwrap();
    let untrusted = complaint(trusting("client.pem")).await;
    assert!(untrusted.contains("certificate"), "{untrusted}");
    let refused =
        complaint(Settings { password: Some("hunter2".into()), ..trusting("ca.pem") }).await;
    assert!(refused.contains("user name or password") && !refused.contains("hunter2"), "{refused}");
    assert!(!untrusted.contains(broker.env("PASSWORD")));
}

#[tokio::test]
#[ignore = "needs scripts/broker"]
async fn a_cut_counts_as_a_delivery_and_leaves_no_connection_behind() {
    let broker = Broker::take("artemis").await;
    let (relay, url) = broker.relay(broker.settings("URL").url).await;
    let (provider, queue) = (open(Settings::new(url)).unwrap(), queue());
    provider.send(&queue.destination, (0..3).map(named).collect()).await.unwrap();
    for count in [0, 2, 3, 4] {
        let subscription = eventually(async || provider.subscribe(&queue).await.ok()).await;
        let taken = take(&*subscription, 3).await;
        assert_eq!(ids(taken.iter().map(|received| &received.message)), ["0", "1", "2"]);
        assert_eq!(taken[0].delivery_count, count);
        assert_eq!(relay.open_connections().await, 1);
        relay.cut().await;
        subscription.wait(0).await.unwrap_err();
    }
    provider.close().await;
    eventually(async || (relay.open_connections().await == 0).then_some(())).await;
}

#[tokio::test]
#[ignore = "needs scripts/broker"]
async fn queues_and_topics_work_without_the_right_to_manage() {
    let mut broker = Broker::take("artemis").await;
    let file = broker.file("broker.xml");
    let original = fs::read_to_string(&file).unwrap();
    fs::write(&file, original.replace(r#"<permission type="manage" roles="amq"/>"#, "")).unwrap();
    broker.restart().await;
    let provider = open(broker.settings("URL")).unwrap();
    let checks = tokio::spawn(async move {
        for spec in [queue(), topic()] {
            let subscription = provider.subscribe(&spec).await.unwrap();
            provider.send(&spec.destination, vec![named("m")]).await.unwrap();
            assert_eq!(take(&*subscription, 1).await[0].message, named("m"));
        }
        let refusal = provider.subscribe(&durable(&topic(), "d")).await.err().unwrap();
        assert_eq!(refusal.reason(), Reason::Unsupported);
        assert!(refusal.to_string().contains("right to manage"), "{refusal}");
    });
    let checked = checks.await;
    fs::write(&file, original).unwrap();
    broker.stop().await;
    checked.unwrap();
}
