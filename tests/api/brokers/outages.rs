//! The real binary on a broker that is late, restarts, or is shared with another sidecar.

use std::{collections::BTreeSet, time::Duration};

use tokio::time::{sleep, timeout};
use tonic::{Code, transport::Channel};
use triggerd::proto::{
    producer_service_client::ProducerServiceClient, trigger_service_client::TriggerServiceClient, *,
};

use super::broker::{Broker, LEASE};
use crate::harness::*;

/// The longest pause between attempts, with its jitter, and a little more.
const BEYOND_ANY_BACK_OFF: Duration = Duration::from_secs(7);

async fn sidecar(connection: &str) -> Server {
    Server::with_config(&format!("connections: {{default: {connection}}}")).await
}

fn sending(destination: &str, body: &str) -> SendRequest {
    let messages = vec![message(body)];
    SendRequest { destination: destination.into(), messages, ..Default::default() }
}

async fn send_when_able(channel: Channel, destination: &str, body: &str) {
    let mut producer = ProducerServiceClient::new(channel);
    while let Err(status) = producer.send(sending(destination, body)).await {
        assert!(matches!(status.code(), Code::Unavailable | Code::Unknown), "{status:?}");
        sleep(Duration::from_millis(50)).await;
    }
}

/// Repeats each step until the sidecar takes it, and returns the body that its trigger delivers.
async fn application(address: String, name: String) -> String {
    let channel = stock_channel(&address);
    let trigger = Some(trigger(&name, &[&name], &name));
    let request = CreateTriggerRequest { trigger, ..Default::default() };
    let mut triggers = TriggerServiceClient::new(channel.clone());
    while let Err(status) = triggers.create_trigger(request.clone()).await {
        assert_eq!(status.code(), Code::Unavailable, "{status:?}");
        sleep(Duration::from_millis(50)).await;
    }
    let mut worker = Worker::attach(channel.clone(), &[&name], 0).await.unwrap();
    send_when_able(channel, &name, &name).await;
    body(&worker.succeed().await.deliveries[0]).to_owned()
}

pub async fn application_sidecar_and_broker_may_start_in_any_order(name: &'static str) {
    let mut broker = Broker::take_empty(name).await;
    let mut server = sidecar(&broker.connection()).await;
    for order in ["asb", "abs", "sab", "sba", "bas", "bsa"] {
        server.kill();
        broker.stop().await;
        let mut running = None;
        for part in order.chars() {
            match part {
                'a' => {
                    running = Some(tokio::spawn(application(server.address.clone(), order.into())))
                }
                's' => server.boot().await,
                _ => broker.start().await,
            }
            sleep(Duration::from_millis(200)).await;
        }
        assert_eq!(timeout(PATIENCE, running.unwrap()).await.expect(order).unwrap(), order);
    }
}

pub async fn a_trigger_made_while_the_broker_is_down_shows_why_and_recovers(name: &'static str) {
    let mut broker = Broker::take_empty(name).await;
    broker.stop().await;
    let server = sidecar(&broker.connection()).await;
    server.create_trigger(trigger("t", &["in"], "s")).await.unwrap();
    let mut worker = server.worker(&["s"], 0).await;
    sleep(BEYOND_ANY_BACK_OFF).await;

    let receiver = server.trigger_status("t").await.receivers.remove(0);
    assert!(!receiver.connected && !receiver.cause.is_empty(), "{receiver:?}");
    let listed = server.destinations().list_connections(ListConnectionsRequest {}).await;
    let connection = listed.unwrap().into_inner().connections.remove(0);
    assert!(!connection.healthy && !connection.cause.is_empty(), "{connection:?}");
    let refused = refusal(server.producer().send(sending("in", "refused")).await);
    assert_eq!((refused.0, &*refused.1), (Code::Unavailable, "BROKER_UNAVAILABLE"));
    let password = broker.settings("URL").credentials().unwrap().password;
    let shown = format!("{receiver:?} {connection:?} {}", server.log());
    assert!(!shown.contains(&password) && shown.lines().count() < 20, "{shown}");

    broker.start().await;
    send_when_able(server.channel(), "in", "late").await;
    assert_eq!(bodies(&worker.succeed().await.deliveries), ["late"]);
}

pub async fn twenty_triggers_outlast_five_restarts_and_leak_nothing(name: &'static str) {
    let mut broker = Broker::take_empty(name).await;
    let (relay, url) = broker.relay(broker.settings("URL").url).await;
    let server = sidecar(&format!("{{url: '{url}', lease: {LEASE:?}}}")).await;
    let source =
        |n: usize| if n.is_multiple_of(2) { format!("q{n}") } else { format!("topic://t{n}") };
    for n in 0..20 {
        server.create_trigger(trigger(&format!("t{n}"), &[&source(n)], "s")).await.unwrap();
    }
    let mut worker = server.worker(&["s"], 0).await;
    let mut connections = Vec::new();
    for round in 0..=5 {
        for n in 0..20 {
            let connected =
                async || server.trigger_status(&format!("t{n}")).await.receivers[0].connected;
            eventually(async || connected().await.then_some(())).await;
        }
        let mut owed: BTreeSet<_> = (0..20).map(|n| format!("{round}/{n}")).collect();
        for n in 0..20 {
            send_when_able(server.channel(), &source(n), &format!("{round}/{n}")).await;
        }
        connections.push(relay.open_connections().await);
        // With messages held, running and waiting.
        if round < 5 {
            worker.next().await;
            broker.restart().await;
            worker = server.worker(&["s"], 0).await;
        }
        while !owed.is_empty() {
            owed.remove(body(&worker.succeed().await.deliveries[0]));
        }
    }
    // RabbitMQ does not show a topic's subscriptions.
    let lists = name != "rabbitmq";
    let drained = async {
        for n in 0..20usize {
            if lists || n.is_multiple_of(2) {
                server.await_depth(&source(n), 0).await;
            }
            let status =
                async || server.trigger_status(&format!("t{n}")).await.receivers[0].clone();
            eventually(async || (status().await.in_flight == 0).then_some(())).await;
        }
    };
    tokio::select! {
        () = drained => {}
        () = async { loop { worker.succeed().await; } } => {}
    }
    for n in (1..20).step_by(2).filter(|_| lists) {
        let topic = GetDestinationRequest { destination: source(n), ..Default::default() };
        let topic = server.destinations().get_destination(topic).await.unwrap().into_inner();
        assert_eq!(topic.durable_subscriptions.len(), 1, "{topic:?}");
    }
    eventually(async || (relay.open_connections().await <= connections[0]).then_some(())).await;
}

pub async fn a_slow_handler_keeps_its_message_until_its_sidecar_dies(name: &'static str) {
    let broker = Broker::take_empty(name).await;
    let mut servers = [sidecar(&broker.connection()).await, sidecar(&broker.connection()).await];
    let mut workers = Vec::new();
    for server in &servers {
        server.create_trigger(trigger("t", &["in"], "s")).await.unwrap();
        workers.push(server.worker(&["s"], 0).await);
    }
    async fn next(workers: &mut [Worker]) -> (usize, Invocation) {
        let [one, other] = workers else { unreachable!() };
        tokio::select! {
            invocation = one.next() => (0, invocation),
            invocation = other.next() => (1, invocation),
        }
    }
    // A broker that shares out partitions has settled who owns them by then.
    sleep(2 * LEASE).await;

    servers[0].send("in", [message("slow")]).await;
    let (runner, slow) = next(&mut workers).await;
    let rival = timeout(LEASE * 5 / 2, next(&mut workers)).await;
    assert!(rival.is_err(), "it ran twice: {rival:?}");
    workers[runner].answer(&slow, OutcomeKind::Success);
    servers[0].await_depth("in", 0).await;

    servers[0].send("in", [message("orphan")]).await;
    let (doomed, first) = next(&mut workers).await;
    assert_eq!(bodies(&first.deliveries), ["orphan"]);
    servers[doomed].kill();
    let again = workers[1 - doomed].succeed().await;
    assert_eq!(bodies(&again.deliveries), ["orphan"]);
    assert_ne!(again.deliveries[0].delivery_count, 1);
    servers[1 - doomed].await_depth("in", 0).await;
}

pub async fn tls_and_credentials_come_from_the_configuration(name: &'static str) {
    let broker = Broker::take(name).await;
    let mut url = broker.settings("TLS_URL").url;
    let (user, password) = (url.username().to_owned(), url.password().unwrap().to_owned());
    url.set_password(None).and(url.set_username("")).unwrap();
    let [ca, cert, key] = ["ca.pem", "client.pem", "client.key"].map(|file| broker.file(file));
    let tls = format!("{{ca_file: {ca:?}, cert_file: {cert:?}, key_file: {key:?}}}");
    let server =
        sidecar(&format!("{{url: '{url}', username: {user}, password: '{password}', tls: {tls}}}"))
            .await;
    server.send("secure", [message("private")]).await;
    server.create_consumer(consumer("c", "secure")).await.unwrap();
    let delivery = server.next_delivery("c").await;
    assert_eq!(body(&delivery), "private");
    server.acknowledge(&[delivery]).await.unwrap();
}
