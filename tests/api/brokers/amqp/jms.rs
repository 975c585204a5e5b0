//! The real binary with a Java JMS client, and with local transactions.

use std::process::Stdio;

use triggerd::{
    message::{Value, random_token, time},
    proto::*,
};

use super::super::broker::Broker;
use crate::harness::*;

const PEER: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/api/brokers/amqp/JmsPeer.java");

/// A server whose trigger takes from a new queue, the queue's name, and the trigger's worker.
async fn serve(broker: &Broker, transaction: &str, selector: &str) -> (Server, String, Worker) {
    let url = broker.env("URL");
    let config = format!("connections: {{default: {{url: '{url}', transaction: {transaction}}}}}");
    let (server, queue) = (Server::with_config(&config).await, random_token());
    let mut trigger = trigger(&queue, &[&queue], "service");
    trigger.sources[0].selector = selector.into();
    if transaction == "local" {
        let failure_action = RetryFailureAction::RecoverOnly.into();
        trigger.retry = Some(Retry { failure_action, ..Retry::default() });
    }
    server.create_trigger(trigger).await.unwrap();
    let worker = server.worker(&["service"], 0).await;
    (server, queue, worker)
}

fn outgoing(destination: &str, message: Message) -> Outgoing {
    Outgoing { destination: destination.into(), message: Some(message), ..Outgoing::default() }
}

#[tokio::test]
#[ignore = "needs scripts/broker"]
async fn a_java_client_exchanges_text_bytes_and_map_messages_with_a_trigger() {
    let broker = Broker::take("artemis").await;
    let selector = "JMSType = 'created' AND JMSCorrelationID = 'order 7' AND JMSPriority = 7 \
                    AND JMSMessageID LIKE 'ID:%' AND JMSDeliveryMode = 'PERSISTENT' AND aByte = -1";
    let (_server, queue, mut worker) = serve(&broker, "none", selector).await;
    let expiry = time::now_millis() + 7_200_000;
    let mut java = tokio::process::Command::new("java");
    java.args(["-XX:TieredStopAtLevel=1", "-cp", broker.env("CLASSPATH"), PEER]);
    java.args([broker.env("CORE_URL"), broker.env("USER"), &queue, &expiry.to_string()]);
    java.env("PASSWORD", broker.env("PASSWORD")).stdout(Stdio::null()).kill_on_drop(true);
    let mut java = java.spawn().unwrap();
    let typed = [
        ("aBoolean", Value::BoolValue(true)),
        ("aByte", Value::ByteValue(-1)),
        ("aDouble", Value::DoubleValue(0.25)),
        ("aFloat", Value::FloatValue(0.5)),
        ("aInteger", Value::IntValue(-3)),
        ("aLong", Value::LongValue(-4)),
        ("aShort", Value::ShortValue(-2)),
        ("aString", Value::StringValue("世界".into())),
    ];
    let exchanges: [(_, &[u8], _, &[u8]); 3] = [
        (BodyKind::Text, "grün".as_bytes(), format!("{queue}.answers"), "blå".as_bytes()),
        (BodyKind::Bytes, &[0, 255, 10], format!("topic://{queue}.news"), &[1, 254]),
        (
            BodyKind::Map,
            br#"{"count":3,"item":"tea","paid":true,"price":2.5}"#,
            "topic://triggerd.reply.".into(),
            br#"{"state": "ok", "count": 7, "total": 1099511627776, "share": 0.5}"#,
        ),
    ];
    for (kind, body, reply_to, answer) in exchanges {
        let invocation = worker.next().await;
        let request = invocation.deliveries[0].message.clone().unwrap();
        assert_eq!((request.body_kind(), &*request.body), (kind, body));
        assert_eq!((&*request.correlation_id, &*request.r#type), ("order 7", "created"));
        assert_eq!(
            (request.priority, request.delivery_mode()),
            (Some(7), DeliveryMode::Persistent)
        );
        assert!(request.reply_to.starts_with(&reply_to), "{}", request.reply_to);
        let mut answer = Message {
            correlation_id: request.id.clone(),
            r#type: "answer".into(),
            reply_to: "topic://later".into(),
            priority: Some(2),
            expire_time: Some(time::timestamp(expiry)),
            body: answer.to_vec().into(),
            body_kind: kind.into(),
            ..Message::default()
        };
        for (name, value) in &typed {
            assert_eq!(request.property(name).map(Value::from).as_ref(), Some(value));
            answer.set_property(name, value.clone());
        }
        answer.set_property("anInt", Value::IntValue(1));
        answer
            .set_property("expiry", Value::LongValue(time::millis(&request.expire_time.unwrap())));
        let sends = vec![outgoing(&request.reply_to, answer)];
        worker.report(Outcome { sends, ..outcome(&invocation, OutcomeKind::Success) });
    }
    assert!(java.wait().await.unwrap().success());
}

#[tokio::test]
#[ignore = "needs scripts/broker"]
async fn a_transacted_trigger_commits_its_acknowledgement_with_its_sends_or_rolls_back() {
    let broker = Broker::take("artemis").await;
    let (mut server, queue, mut worker) = serve(&broker, "local", "").await;
    let out = format!("{queue}.out");
    let answer = async |worker: &mut Worker, kind, body: &str| {
        let invocation = worker.next().await;
        let sends = vec![outgoing(&out, message(body)), outgoing(&out, message(body))];
        worker.report(Outcome { sends, ..outcome(&invocation, kind) });
        bodies(&invocation.deliveries).concat()
    };
    server.send(&queue, [message("order")]).await;
    // More often than Artemis's own limit allows.
    for _ in 0..12 {
        assert_eq!(answer(&mut worker, OutcomeKind::TransientError, "undone").await, "order");
    }
    assert_eq!((server.depth(&queue).await, server.depth(&out).await), (1, 0));
    answer(&mut worker, OutcomeKind::Success, "done").await;
    server.await_depth(&queue, 0).await;
    server.await_depth(&out, 2).await;

    // Each crash comes with commits under way. An acknowledgement without its sends would leave too
    // few messages, and sends without their acknowledgement too many.
    server.send(&queue, (0..60).map(message)).await;
    for _ in 0..3 {
        for _ in 0..10 {
            answer(&mut worker, OutcomeKind::Success, "done").await;
        }
        server.crash().await;
        worker = server.worker(&["service"], 0).await;
    }
    let finish = async {
        loop {
            answer(&mut worker, OutcomeKind::Success, "done").await;
        }
    };
    tokio::select! { () = server.await_depth(&queue, 0) => {}, () = finish => {} }
    server.await_depth(&out, 122).await;
}

#[tokio::test]
#[ignore = "needs scripts/broker"]
async fn a_running_triggers_selector_can_change_on_a_topic() {
    let broker = Broker::take("artemis").await;
    let config = format!("connections: {{default: {}}}", broker.connection());
    let (server, topic) =
        (Server::with_config(&config).await, format!("topic://{}", random_token()));
    let selecting = |colour| {
        let mut trigger = trigger("picky", &[&topic], "service");
        trigger.sources[0].selector = format!("colour = '{colour}'");
        trigger
    };
    let both = || ["red", "green"].map(|colour| with_text(message(colour), "colour", colour));
    let running = async || {
        let connected = async || server.trigger_status("picky").await.receivers[0].connected;
        eventually(async || connected().await.then_some(())).await
    };
    server.create_trigger(selecting("red")).await.unwrap();
    running().await;
    server.send(&topic, both()).await;
    let update_mask = Some(prost_types::FieldMask { paths: vec!["*".into()] });
    let request = UpdateTriggerRequest {
        trigger: Some(selecting("green")),
        update_mask,
        ..Default::default()
    };
    server.triggers().update_trigger(request).await.unwrap();
    running().await;
    server.send(&topic, both()).await;
    let mut worker = server.worker(&["service"], 0).await;
    for colour in ["red", "green"] {
        assert_eq!(bodies(&worker.succeed().await.deliveries), [colour]);
    }
    server.await_depth(&topic, 0).await;
}
