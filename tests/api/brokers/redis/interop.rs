//! Native clients, and streams that others made.

use triggerd::message::Value as Property;

use super::*;

type Fields = HashMap<String, Vec<u8>>;

async fn first_entry(rig: &Rig, key: &str) -> Fields {
    let entries: Vec<(String, Fields)> = rig.ask(&format!("XRANGE {key} - +")).await;
    entries[0].1.clone()
}

#[tokio::test]
#[ignore = "needs scripts/broker"]
async fn a_native_client_sees_the_body_and_headers_as_fields() {
    let rig = Rig::new().await;
    let mut sent = Message { body: vec![0, 255].into(), reply_to: "answers".into(), ..message(0) };
    sent.set_property("city", Property::StringValue("Zürich\r\n".into()));
    sent.set_property("count", Property::IntValue(7));
    sent.set_property("body", Property::StringValue("not the body".into()));
    sent.set_property("triggerd_manifest", Property::BytesValue(vec![255, 0].into()));
    let queue = spec("dead.trigger.shop:größe*");
    rig.provider.send(&queue.destination, vec![sent.clone()]).await.unwrap();

    let fields = first_entry(&rig, queue.destination.name()).await;
    assert_eq!(fields["body"], [0, 255]);
    assert_eq!(fields["message-id"], sent.id.as_bytes());
    assert_eq!(fields["reply-to"], b"answers");
    assert_eq!(fields["city"], "Zürich\r\n".as_bytes());
    assert_eq!(fields["count"], b"7");
    assert_eq!(Taker::new(&rig.provider, &queue).await.take(1).await[0].message, sent);
}

#[tokio::test]
#[ignore = "needs scripts/broker"]
async fn an_odd_entry_arrives_with_all_its_fields_and_can_be_sent_on() {
    let rig = Rig::new().await;
    let fields: [&[u8]; 10] =
        [b"a", b"1", b"a", b"2", b"\xff", b"\xfe", b"", b"", b"triggerd-priority", b"high"];
    let mut add = cmd("XADD");
    add.arg("odd").arg("5-1").arg(&fields[..]).exec_async(&mut rig.native.clone()).await.unwrap();
    rig.run("XADD odd 5-2 body hello Content-Type text/plain message-id mine").await;

    let taken = Taker::new(&rig.provider, &spec("odd")).await.take(2).await;
    let mut odd = Message { id: "odd/5-1".into(), ..Message::default() };
    for (name, text) in [("a", "1"), ("a.2", "2"), ("", ""), ("triggerd-priority", "high")] {
        odd.set_property(name, Property::StringValue(text.into()));
    }
    odd.set_property("%FF", Property::BytesValue(vec![0xfe].into()));
    assert_eq!(taken[0].message, odd);
    let Message { id, content_type, body, .. } = &taken[1].message;
    assert_eq!((&**id, &**content_type, &body[..]), ("mine", "text/plain", &b"hello"[..]));

    let dead = spec("dead.queue.odd");
    rig.provider.send(&dead.destination, vec![odd.clone()]).await.unwrap();
    assert_eq!(Taker::new(&rig.provider, &dead).await.take(1).await[0].message, odd);
}

#[tokio::test]
#[ignore = "needs scripts/broker"]
async fn an_existing_group_is_joined_where_it_stands_and_nothing_is_removed() {
    let rig = Rig::new().await;
    rig.run("XADD jobs 1-1 body 0").await;
    rig.run("XGROUP CREATE jobs workers $").await;
    let provider = rig.open(|settings| {
        settings.url.set_query(Some("group=workers"));
        settings.create = false;
    });
    send(&provider, "jobs", 1..4).await.unwrap();
    assert_eq!(depth(&provider, "jobs").await, 3);
    let taker = Taker::new(&provider, &spec("jobs")).await;
    let taken = taker.fetch().await;
    assert_eq!(numbers(&taken), [1, 2, 3]);
    taker.settle(&taken, Settlement::Acknowledge).await;
    assert_eq!(depth(&provider, "jobs").await, 0);
    let _plain = Taker::new(&provider, &spec("topic://jobs")).await;
    assert_eq!(rig.ask::<Vec<String>>("KEYS *").await, ["jobs"]);
    provider.close().await;

    assert_eq!(rig.length("jobs").await, 4);
    assert_eq!(rig.names("GROUPS jobs").await, ["workers"]);
    assert!(rig.names("CONSUMERS jobs workers").await.is_empty());
}

#[tokio::test]
#[ignore = "needs scripts/broker"]
async fn a_stream_made_again_by_someone_else_is_theirs() {
    let rig = Rig::new().await;
    send(&rig.provider, "topic://news", [0]).await.unwrap();
    rig.run("DEL news").await;
    rig.run("XADD news * body 1").await;
    send(&rig.provider, "topic://news", [2]).await.unwrap();
    rig.provider.close().await;
    assert_eq!(rig.length("news").await, 2);
}

#[tokio::test]
#[ignore = "needs scripts/broker"]
async fn a_native_responder_answers_at_the_reply_address_which_then_goes() {
    let rig = Rig::new().await;
    let address = Destination::reply().to_string();
    let inbox = Taker::new(&rig.provider, &spec(&address)).await;
    assert!(rig.ask::<i64>(&format!("PTTL {address}")).await > 0);
    rig.run(&format!("XADD {address} NOMKSTREAM * body 7")).await;
    assert_eq!(numbers(&inbox.take(1).await), [7]);
    assert_eq!(rig.provider.destinations("", 10).await.unwrap(), []);
    inbox.0.close().await;
    send(&rig.provider, &address, [8]).await.unwrap();
    assert_eq!(rig.ask::<usize>("DBSIZE").await, 0);
}

#[tokio::test]
#[ignore = "needs scripts/broker"]
async fn only_streams_are_destinations() {
    let rig = Rig::new().await;
    rig.run("SET text hello").await;
    rig.run("XADD bare * body 0").await;
    rig.run("XGROUP CREATE events audit 0 MKSTREAM").await;
    let listed = rig.provider.destinations("", 10).await.unwrap();
    let listed = listed.iter().map(|depth| (depth.destination.as_str(), depth.messages));
    assert_eq!(Vec::from_iter(listed), [("bare", 1), ("topic://events", 0)]);

    let refusal = send(&rig.provider, "text", [0]).await.unwrap_err();
    assert!(!refusal.reason().is_transient() && refusal.to_string().contains("holds no stream"));
    assert_eq!(rig.ask::<String>("GET text").await, "hello");
}

#[tokio::test]
#[ignore = "needs scripts/broker"]
async fn the_path_picks_the_database() {
    let rig = Rig::new().await;
    send(&rig.open(|settings| settings.url.set_path("/3")), "jobs", [0]).await.unwrap();
    assert_eq!(rig.length("jobs").await, 0);
    rig.run("SELECT 3").await;
    assert_eq!(rig.length("jobs").await, 1);
}

#[test]
fn a_wrong_path_or_option_is_refused() {
    for rest in ["/one", "/-1", "?groups=a", "?group=", "?group=triggerd/queue"] {
        let url = format!("redis://127.0.0.1:1{rest}").parse().unwrap();
        assert_eq!(open(Settings::new(url)).err().unwrap().field(), Some("url"), "{rest}");
    }
}
