//! URLs, TLS, credentials and lost connections.

use rdkafka::mocking::MockCluster;
use triggerd::{backoff, provider::remote::TlsFiles};

use super::{super::relay::Relay, *};

fn secure(broker: &Broker) -> Settings {
    let identity = Some((broker.file("client.pem"), broker.file("client.key")));
    let tls = TlsFiles { ca: Some(broker.file("ca.pem")), identity };
    Settings { tls, ..broker.settings("TLS_URL") }
}

async fn carries_a_message(settings: Settings) {
    let (provider, queue) = (open(settings).unwrap(), backlog(Destination::queue(&random_token())));
    let send = || provider.send(&queue.destination, vec![message("through")]);
    soon(backoff::persist(send, |_| {})).await.unwrap();
    assert_eq!(bodies(&take(&provider.subscribe(&queue).await.unwrap(), 1).await), ["through"]);
    provider.close().await;
}

/// Why the first attempt to connect fails.
async fn trouble(settings: Settings) -> String {
    let password = settings.credentials().unwrap().password;
    let provider = open(settings).unwrap();
    provider.send(&Destination::queue("never"), vec![message(0)]).await.unwrap_err();
    let cause = provider.health().unwrap_err().to_string();
    assert!(!cause.contains(&password), "{cause}");
    cause
}

#[test]
fn a_wrong_url_is_refused_with_its_fault() {
    for (rest, fault) in [
        ("?acks=0", "acks"),
        ("?partitions=0", "nonzero"),
        ("?sasl=kerberos", "scram-sha-256"),
        ("?sasl=plain", "password"),
        ("?group=", "group"),
        ("/orders", "path"),
    ] {
        let url = format!("kafka://127.0.0.1{rest}").parse().unwrap();
        let refusal = open(Settings::new(url)).err().unwrap().to_string();
        assert!(refusal.contains(fault), "{refusal}");
    }
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs scripts/broker"]
async fn tls_works_with_each_mechanism() {
    let broker = Broker::take("kafka").await;
    let with = |mechanism| {
        let mut settings = secure(&broker);
        settings.url.set_query(Some(&format!("sasl={mechanism}")));
        settings
    };
    carries_a_message(secure(&broker)).await;
    assert!(trouble(with("scram-sha-256")).await.contains("SCRAM-SHA-256"));
    broker.ctl(&["enable-scram"]).await;
    carries_a_message(with("scram-sha-256")).await;
    carries_a_message(with("scram-sha-512")).await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs scripts/broker"]
async fn health_names_a_wrong_password_an_untrusted_certificate_and_a_missing_file() {
    let broker = Broker::take("kafka").await;
    let cause = trouble(Settings { password: Some("not-this".into()), ..secure(&broker) }).await;
    assert!(cause.contains("Invalid username or password"), "{cause}");
    let cause = trouble(broker.settings("TLS_URL")).await;
    assert!(cause.contains("certificate verify failed"), "{cause}");
    let tls = TlsFiles { ca: Some(broker.file("absent.pem")), identity: None };
    let cause = trouble(Settings { tls, ..secure(&broker) }).await;
    assert!(cause.contains("ssl.ca.location"), "{cause}");
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs scripts/broker"]
async fn another_server_stands_in_for_one_that_is_down() {
    let broker = Broker::take("kafka").await;
    let mut settings = broker.settings("URL");
    settings.url.set_query(Some(&format!("servers=127.0.0.1:{}", settings.url.port().unwrap())));
    // This server's own, and no relay runs.
    settings.url.set_port(broker.env("RELAY_PORT").parse().ok()).unwrap();
    carries_a_message(settings).await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs scripts/broker"]
async fn cuts_and_closing_leave_no_connection() {
    let broker = Broker::take("kafka").await;
    let mut settings = broker.settings("URL");
    let relay: Relay;
    (relay, settings.url) = broker.relay(settings.url).await;
    let (provider, name) = (open(settings).unwrap(), random_token());
    let all = [Destination::queue(&name), Destination::topic(&name), Destination::reply()];
    let all = all.map(backlog);
    for round in 0..4 {
        let mut subscriptions = Vec::new();
        for spec in &all {
            let subscribed = soon(backoff::persist(|| provider.subscribe(spec), |_| {})).await;
            subscriptions.push(subscribed.unwrap());
        }
        provider.send(&all[0].destination, vec![message(round)]).await.unwrap();
        take(&subscriptions[0], round + 1).await;
        if round < 3 {
            relay.cut().await;
            for subscription in subscriptions {
                assert!(soon(subscription.wait(0)).await.is_err());
            }
        }
    }
    provider.close().await;
    until(async || relay.open_connections().await == 0).await;
}

/// On librdkafka's own imitation of a cluster, since the script runs one node.
#[tokio::test(flavor = "multi_thread")]
async fn a_cluster_is_lost_only_with_its_last_broker() {
    let cluster = MockCluster::new(3).unwrap();
    cluster.create_topic("prices", 1, 3).unwrap();
    cluster.partition_leader("prices", 0, Some(1)).unwrap();
    let servers = cluster.bootstrap_servers();
    let url = format!("kafka://{}", servers.replacen(',', "?servers=", 1));
    let provider = open(Settings::new(url.parse().unwrap())).unwrap();
    let topic = backlog(Destination::topic("prices"));
    let subscription = provider.subscribe(&topic).await.unwrap();
    for leader in 1..=3 {
        provider.send(&topic.destination, vec![message(leader)]).await.unwrap();
        assert_eq!(bodies(&take(&subscription, 1).await), [leader.to_string()]);
        cluster.partition_leader("prices", 0, Some(leader % 3 + 1)).unwrap();
        cluster.broker_down(leader).unwrap();
    }
    assert!(soon(subscription.wait(0)).await.is_err());
    until(async || provider.health().is_err()).await;
}
