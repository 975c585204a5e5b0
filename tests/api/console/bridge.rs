//! Calls in JSON do what calls in gRPC do.

use base64::{Engine, prelude::BASE64_STANDARD};

use super::*;

const OPS: &str = "ops-0123456789abcdef";
const SHOP: &str = "shop-0123456789abcdef";

fn users() -> String {
    format!(
        "users:
  ops: {{token: {OPS}, rights: [{{allow: [admin, send, receive]}}]}}
  shop: {{token: {SHOP}, rights: [{{allow: [admin], triggers: ['shop:*']}}]}}"
    )
}

#[tokio::test]
async fn what_is_sent_in_json_is_what_grpc_receives() {
    let rig = Rig::new("").await;
    let properties = json!({"n": {"long_value": "9007199254740993"}});
    let message = json!({"id": "m", "body": "aGk=", "properties": properties});
    let send = json!({"destination": "orders", "messages": [message]});
    let (status, sent) = answer(rig.call("ProducerService/Send", send)).await;
    assert_eq!((status, &sent["message_ids"]), (200, &json!(["m"])));

    let browse = rig.call("DestinationService/BrowseDestination", json!({"destination": "orders"}));
    let browsed = &answer(browse).await.1["messages"][0];
    assert_eq!(browsed["message"]["properties"], properties);
    assert_eq!(browsed["body_omitted"], false);
    rig.create_consumer(consumer("c", "orders")).await.unwrap();
    assert_eq!(bodies(&rig.receive("c", 2).await), ["hi"]);
}

#[tokio::test]
async fn an_error_keeps_its_code_reason_field_and_each_items_result() {
    let rig = Rig::new("").await;
    let (status, body) = answer(rig.call(SUSPEND, json!({"name": "none"}))).await;
    assert_eq!((status, &body["error"]["code"]), (404, &json!(5)));
    let create = rig.call("TriggerService/CreateTrigger", "{}");
    assert_eq!(answer(create).await.1["error"]["metadata"]["field"], "trigger");

    rig.create_consumer(consumer("c", "orders")).await.unwrap();
    rig.send("orders", [message(1), message(2)]).await;
    let ids: Vec<_> = rig.receive("c", 2).await.into_iter().map(|taken| taken.ack_id).collect();
    answer(rig.call("ConsumerService/Release", json!({"ack_ids": [ids[1]]}))).await;
    let body = answer(rig.call("ConsumerService/Acknowledge", json!({"ack_ids": ids}))).await.1;
    let runs = &body["error"]["batch_results"]["runs"];
    assert_eq!(runs[0]["result"], "ITEM_RESULT_CONFIRMED");
    assert_eq!(runs[1]["reason"], "STALE_ACK_ID");
}

#[tokio::test]
async fn a_request_that_is_malformed_or_too_large_is_refused_and_does_nothing() {
    let rig = Rig::new("").await;
    let send = |body: &str| json!({"destination": "orders", "messages": [{"body": body}]});
    let (trailing, deep) = (format!("{} {{}}", send("")), "[".repeat(100_000));
    for wrong in ["", "[]", r#"{"nope": 1}"#, &trailing, &deep] {
        assert_eq!(failure(rig.call("ProducerService/Send", wrong)).await, "400 INVALID_ARGUMENT");
    }
    let large = rig.call("ProducerService/Send", send(&"A".repeat(1 << 20)));
    assert_eq!(failure(large).await, "400 LIMIT_EXCEEDED");
    assert_eq!(status(rig.call("ProducerService/SendStream", "{}")).await, 501);
    assert_eq!(status(rig.call("ProducerService/Nothing", "{}")).await, 404);
    assert_eq!(rig.depth("orders").await, 0);
}

#[tokio::test]
async fn a_stream_is_a_line_for_each_frame() {
    let rig = Rig::new("").await;
    let sent = "0123456789".repeat(500_000);
    rig.send("orders", [message(&sent)]).await;
    rig.create_consumer(consumer("c", "orders")).await.unwrap();
    let read = rig.call("ConsumerService/ReceiveStream", json!({"consumer": "c"}));
    let mut received = Vec::new();
    for line in read.send().await.unwrap().text().await.unwrap().lines() {
        assert!(line.len() < 2 << 20);
        let frame: Value = serde_json::from_str(line).unwrap();
        let data = frame["result"]["chunk"]["data"].as_str().unwrap_or_default();
        received.extend(BASE64_STANDARD.decode(data).unwrap());
    }
    assert!(received == sent.as_bytes());
}

#[tokio::test]
async fn a_stream_that_the_server_ends_has_the_error_as_its_last_line() {
    let rig = Rig::new("").await;
    let watch = rig.call("TriggerService/WatchTriggers", "{}").send().await.unwrap();
    rig.sigterm();
    let last: Value = serde_json::from_str(&watch.text().await.unwrap()).unwrap();
    assert_eq!(last["error"]["reason"], "SHUTTING_DOWN");
}

#[tokio::test]
async fn every_rpc_wants_a_user_and_the_pages_do_not() {
    let rig = Rig::new(&users()).await;
    let services = triggerd::proto::pool().unwrap().services();
    let served = services.filter(|service| service.package_name() == "triggerd.v1");
    let mut count = 0;
    for service in served.filter(|service| service.name() != "HandlerService") {
        for method in service.methods() {
            let rpc = format!("{}/{}", service.name(), method.name());
            assert_eq!(failure(rig.call(&rpc, "{}")).await, "401 UNAUTHENTICATED", "{rpc}");
            count += 1;
        }
    }
    assert!(count > 40);
    let wrong = rig.call("TriggerService/ListTriggers", "{}").bearer_auth("wrong-0123456789abcdef");
    assert_eq!(failure(wrong).await, "401 UNAUTHENTICATED");
    assert_eq!(status(rig.get("/console/")).await, 200);
}

#[tokio::test]
async fn a_limited_user_sees_and_changes_only_its_own_and_is_named_in_the_audit_log() {
    let rig = Rig::new(&users()).await;
    for name in ["bank:pay", "shop:bill"] {
        let (sources, rules) = (json!([{"destination": "in"}]), json!([{"service": "s"}]));
        let create = json!({"trigger": {"name": name, "sources": sources, "rules": rules}});
        let create = rig.call("TriggerService/CreateTrigger", create);
        assert_eq!(status(create.bearer_auth(OPS)).await, 200);
    }
    let shop = |rpc, request: Value| rig.call(rpc, request).bearer_auth(SHOP);
    let listed = answer(shop("TriggerService/ListTriggers", json!({}))).await.1;
    let names = listed["triggers"].as_array().unwrap().iter().map(|trigger| &trigger["name"]);
    assert_eq!(names.collect::<Vec<_>>(), ["shop:bill"]);
    assert_eq!(failure(shop(SUSPEND, json!({"name": "bank:pay"}))).await, "403 PERMISSION_DENIED");
    let letters = shop("TriggerService/ListDeadLetters", json!({"trigger": "shop:bill"}));
    assert_eq!(failure(letters).await, "403 PERMISSION_DENIED");

    let suspended = answer(shop(SUSPEND, json!({"name": "shop:bill"}))).await.1;
    assert_eq!(suspended["status"]["state"], "TRIGGER_STATE_SUSPENDED");
    let is_entry = |line: &str| {
        let parts = ["administrative change", "SuspendTrigger", "\"shop\"", "shop:bill", "127."];
        parts.iter().all(|part| line.contains(part))
    };
    eventually(async || rig.log().lines().any(is_entry).then_some(())).await;
    assert!(!rig.log().contains(SHOP));
}
