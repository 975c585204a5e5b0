//! Each RPC in the descriptor set, called by users who have its right and users who do not.

use bytes::{Buf, Bytes};
use prost::Message as _;
use prost_reflect::{DescriptorPool, DynamicMessage, MethodDescriptor};
use serde_json::{Value as Json, json};
use tonic::codec::{Codec, DecodeBuf, Decoder};
use tonic_prost::ProstEncoder;

use super::*;

/// In the name of all that the stranger must not learn of.
const SECRET: &str = "secret";

/// What a user with every right, but over other things, gets.
#[derive(PartialEq)]
enum Stranger {
    Refused,
    /// An answer without anything [`SECRET`].
    Filtered,
    /// The answer concerns nothing in particular.
    Answered,
}

/// The right that an RPC needs, and a request for it.
fn case(method: &str, ack_id: &str) -> (&'static str, Json, Stranger) {
    let (name, trigger) = (json!({"name": SECRET}), json!({"trigger": SECRET}));
    let place = json!({"destination": SECRET});
    let listed = |request| ("read", request, Stranger::Filtered);
    let (right, request) = match method {
        "ListAgents" | "ListConnections" | "ListConsumers" | "ListTriggers" | "WatchTriggers" => {
            return listed(json!({}));
        }
        "ListDestinations" => return listed(json!({"pageSize": 1})),
        "ListReceivers" | "WatchReceivers" => return listed(json!({})),
        "GetReceiver" => ("read", json!({"name": "triggers/secret/secret.in"})),
        "SetReceiverState" => ("admin", json!({"name": "consumers/secret"})),
        "GetThrottle" => return ("read", json!({}), Stranger::Answered),
        "Diagnose" => return listed(json!({})),
        "GetConfigurationStatus" => ("read", json!({})),
        "UpdateThrottle" | "ReloadConfiguration" => ("admin", json!({})),

        "GetAgent" | "GetConsumer" | "GetTrigger" => ("read", name),
        "UpdateAgent" => ("admin", json!({"agent": name})),
        "PauseAgent" | "ResumeAgent" | "RetryAgent" => ("admin", name),
        "Forward" => ("send", json!({"hello": {"sender": "7".repeat(32), "connection": SECRET}})),

        "CreateConsumer" => ("admin", json!({"consumer": {"name": "new", "destination": SECRET}})),
        "UpdateConsumer" => ("admin", json!({"consumer": name})),
        "DeleteConsumer" => ("admin", name),
        "Receive" | "Listen" | "ReceiveStream" => ("receive", json!({"consumer": SECRET})),
        "Acknowledge" | "Release" | "Reject" | "ExtendLease" => {
            ("receive", json!({"ackIds": [ack_id]}))
        }
        "CloseStream" => ("receive", json!({"ackId": ack_id})),

        "GetDestination" => ("read", place),
        "BrowseDestination" => ("receive", place),
        "PurgeDestination" => ("admin", place),

        "Send" | "Publish" => ("send", json!({"destination": SECRET, "messages": [{}]})),
        "Request" => ("send", json!({"destination": SECRET, "message": {}, "timeout": "0.01s"})),
        "SendStream" => ("send", json!({"open": place})),
        "GetUpload" => ("send or receive", json!({"connection": SECRET, "uploadId": "u"})),

        "CreateTrigger" => ("admin", json!({"trigger": {"name": "new"}})),
        "UpdateTrigger" => ("admin", json!({"trigger": name})),
        "DeleteTrigger" | "EnableTrigger" | "DisableTrigger" | "SuspendTrigger"
        | "ResumeTrigger" => ("admin", name),
        "ListOpenJoins" => ("read", trigger),
        "ListDeadLetters" | "ReadDeadLetter" => ("receive", trigger),
        "PurgeDeadLetters" | "ReplayDeadLetters" => ("admin", trigger),
        "Work" => ("receive", json!({"attach": {"services": [SECRET]}})),
        _ => panic!("say here which right {method} needs"),
    };
    (right, request, Stranger::Refused)
}

/// Leaves responses encoded.
struct Raw;

impl Codec for Raw {
    type Encode = DynamicMessage;
    type Decode = Bytes;
    type Encoder = ProstEncoder<DynamicMessage>;
    type Decoder = Self;

    fn encoder(&mut self) -> Self::Encoder {
        ProstEncoder::new(Default::default())
    }

    fn decoder(&mut self) -> Self {
        Self
    }
}

impl Decoder for Raw {
    type Item = Bytes;
    type Error = Status;

    fn decode(&mut self, source: &mut DecodeBuf<'_>) -> Result<Option<Bytes>, Status> {
        Ok(Some(source.copy_to_bytes(source.remaining())))
    }
}

/// The first response to one request, as text.
async fn call(server: &Server, method: &MethodDescriptor, request: &Json) -> Result<String, Code> {
    let request = DynamicMessage::deserialize(method.input(), request).unwrap();
    let path = format!("/{}/{}", method.parent_service().full_name(), method.name());
    let mut client = tonic::client::Grpc::new(server.channel());
    client.ready().await.unwrap();
    let requests = tonic::Request::new(tokio_stream::once(request));
    let first = async {
        client.streaming(requests, path.parse().unwrap(), Raw).await?.into_inner().message().await
    };
    let first = tokio::time::timeout(PATIENCE, first).await.unwrap().map_err(|s| s.code())?;
    Ok(String::from_utf8_lossy(&first.unwrap_or_default()).into_owned())
}

fn methods(descriptors: &[u8]) -> Vec<MethodDescriptor> {
    let files = prost_types::FileDescriptorSet::decode(descriptors).unwrap();
    let pool = DescriptorPool::from_file_descriptor_set(files).unwrap();
    pool.services().flat_map(|service| service.methods().collect::<Vec<_>>()).collect()
}

#[tokio::test]
async fn every_rpc_refuses_a_caller_without_its_right() {
    let elsewhere = format!("{{{ALL}, destinations: [z*], triggers: [z*], services: [z*]}}");
    let users = [
        ("stranger", elsewhere.as_str()),
        ("powerless", ""),
        // Admin includes read.
        ("no-read", "{allow: [send, receive]}"),
        ("no-send", "{allow: [read, receive, admin]}"),
        ("no-receive", "{allow: [read, send, admin]}"),
        ("no-admin", "{allow: [read, send, receive]}"),
        ("neither", "{allow: [read, admin]}"),
        ("sender", "{allow: [send]}"),
    ];
    let rig = Rig::with_config(&users, "connections: {secret: {url: 'embedded://'}}").await;
    for name in [SECRET, "z"] {
        rig.create_consumer(consumer(name, name)).await.unwrap();
        rig.create_trigger(trigger(name, &[&format!("{name}.in")], name)).await.unwrap();
        rig.send(name, [message("held"), message("waiting")]).await;
    }
    let ack_id = rig.next_delivery(SECRET).await.ack_id;
    let (handler, served): (Vec<_>, Vec<_>) = methods(DESCRIPTORS)
        .into_iter()
        .partition(|method| method.parent_service().name() == "HandlerService");
    // It is what endpoints serve.
    assert_eq!(call(&rig, &handler[0], &json!({})).await, Err(Code::Unimplemented));

    let (anonymous, unknown) = (rig.showing(None), rig.user("unknown"));
    let (stranger, powerless) = (rig.user("stranger"), rig.user("powerless"));
    for method in &served {
        let (name, (right, request, foreign)) = (method.name(), case(method.name(), &ack_id));
        for nobody in [&anonymous, &unknown] {
            assert_eq!(call(nobody, method, &request).await, Err(Code::Unauthenticated), "{name}");
        }
        let lacking = rig.user(&match (name, right) {
            // Who may receive from a consumer may also see it.
            ("GetConsumer", _) => "sender".into(),
            (_, "send or receive") => "neither".into(),
            _ => format!("no-{right}"),
        });
        for user in [&powerless, &lacking] {
            assert_eq!(call(user, method, &request).await, Err(Code::PermissionDenied), "{name}");
        }
        let answer = call(&stranger, method, &request).await;
        match foreign {
            Stranger::Refused => assert_eq!(answer, Err(Code::PermissionDenied), "{name}"),
            _ => assert!(!answer.unwrap().contains(SECRET), "{name}"),
        }
        if foreign == Stranger::Filtered {
            assert!(call(&rig, method, &request).await.unwrap().contains(SECRET), "{name}");
        }
    }
    assert_eq!(rig.depth(SECRET).await, 2);
    assert!(!rig.log().contains("no-admin") && !rig.log().contains("stranger"));

    let deletes_last = served.iter().filter(|method| !method.name().starts_with("Delete"));
    for method in deletes_last.chain(served.iter().filter(|m| m.name().starts_with("Delete"))) {
        let (name, (right, request, _)) = (method.name(), case(method.name(), &ack_id));
        let refusal = call(&rig, method, &request).await.err();
        let barred = [Code::PermissionDenied, Code::Unauthenticated, Code::Unimplemented];
        assert!(refusal.is_none_or(|code| !barred.contains(&code)), "{name}: {refusal:?}");
        let is_entry = |line: &str| {
            line.contains(&format!("call=\"{name}\"")) && line.contains("user=\"client\"")
        };
        assert_eq!(rig.log().lines().any(is_entry), right == "admin", "the log of {name}");
    }
}

#[tokio::test]
async fn health_is_open_and_reflection_is_for_any_user() {
    use tonic_reflection::pb::{v1, v1alpha};
    let rig = Rig::new(&[("powerless", "")]).await;
    let (anonymous, user) = (rig.showing(None), rig.user("powerless"));
    for method in methods(tonic_health::pb::FILE_DESCRIPTOR_SET) {
        call(&anonymous, &method, &json!({})).await.unwrap();
    }
    let list = json!({"listServices": ""});
    for method in [v1::FILE_DESCRIPTOR_SET, v1alpha::FILE_DESCRIPTOR_SET].map(methods).concat() {
        assert_eq!(call(&anonymous, &method, &list).await, Err(Code::Unauthenticated));
        assert!(call(&user, &method, &list).await.unwrap().contains("ProducerService"));
    }
}
