//! What passes between the provider and native programs.

use std::collections::BTreeMap;

use rdkafka::{
    Message as _,
    message::{Header, Headers, OwnedHeaders},
    producer::Producer,
};
use triggerd::{
    error::Reason,
    message::{
        Value,
        dead_letter::{Cause, Origin},
    },
};

use super::{
    native::{Record, produce},
    *,
};

fn headers(all: &[(&str, Option<&[u8]>)]) -> OwnedHeaders {
    all.iter().fold(OwnedHeaders::new(), |all, &(key, value)| all.insert(Header { key, value }))
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs scripts/broker"]
async fn a_native_consumer_sees_an_ordinary_record_where_java_would_put_it() {
    let rig = Rig::with(|settings| settings.url.set_query(Some("partitions=7"))).await;
    // What the Java client's murmur2 makes of these keys.
    for (key, hash) in [("21", -973_932_308), ("foobar", -790_332_482), ("abc", 479_470_107)] {
        let mut sent = Message { id: "one".into(), group_id: key.into(), ..message("ü") };
        sent.set_property("région", Value::StringValue("côte\r\n".into()));
        sent.set_property("count", Value::IntValue(7));
        rig.send([sent]).await;
        let record = rig.native.first_record(&rig.name, (hash & i32::MAX) % 7);
        assert_eq!((record.key(), record.payload()), (Some(key.as_bytes()), Some("ü".as_bytes())));
        let seen = record.headers().unwrap().iter();
        let seen = seen.map(|header| (header.key, str::from_utf8(header.value.unwrap()).unwrap()));
        let expected = [
            ("message-id", "one"),
            ("région", "côte\r\n"),
            ("count", "7"),
            ("triggerd-types", "count=int"),
        ];
        assert_eq!(BTreeMap::from_iter(seen), expected.into());
    }
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs scripts/broker"]
async fn odd_native_records_arrive_with_stable_ids_and_survive_as_dead_letters() {
    let rig = Rig::new().await;
    rig.native.create(&rig.name, 1, &[]).await;
    let producer = rig.native.producer(&[]);
    #[expect(unsafe_code, invalid_from_utf8_unchecked, reason = "rdkafka only copies these bytes")]
    let not_text = unsafe { str::from_utf8_unchecked(b"\xff") };
    let odd = headers(&[
        ("null", None),
        (not_text, Some(b"lost")),
        ("", Some(b"nameless")),
        ("binary", Some(&[0, 255])),
        ("triggerd-priority", Some(b"high")),
        ("Content-Type", Some(b"a/b")),
    ]);
    produce(&producer, Record::to(&rig.name).key(b"customer").payload(b"x").headers(odd)).await;
    produce(&producer, Record::to(&rig.name).key(&[0, 0, 0, 255]).timestamp(1234)).await;
    for codec in ["gzip", "snappy", "lz4", "zstd"] {
        let producer = rig.native.producer(&[("compression.type", codec)]);
        produce(&producer, Record::to(&rig.name).payload(&[b'z'; 999])).await;
    }

    let taken = take(&rig.subscribe().await, 6).await;
    let mut messages: Vec<_> = taken.into_iter().map(|each| each.message).collect();
    let (odd, tombstone) = (&messages[0], &messages[1]);
    assert_eq!((&*odd.group_id, &*odd.content_type), ("customer", "a/b"));
    let texts = ["null", "", "triggerd-priority"].map(|name| odd.text_property(name).unwrap());
    assert_eq!(texts, ["", "nameless", "high"]);
    assert_eq!(odd.property("binary"), Some(triggerd::message::Scalar::Bytes(&[0, 255])));
    assert_eq!((&*tombstone.group_id, tombstone.body.len()), ("AAAA/w==", 0));
    assert_eq!(tombstone.id, format!("{}:0:1:1234", rig.name));
    assert!(messages[2..].iter().all(|message| message.body == [b'z'; 999][..]));
    let page = rig.provider.browse(&rig.queue, "", PLENTY).await.unwrap();
    assert!(page.messages.iter().map(|shown| &shown.message).eq(&messages));

    let origin = Origin::new(rig.queue.destination.clone());
    messages.iter_mut().for_each(|message| Cause::expired().stamp(message, Some(&origin), 1));
    let dead = backlog(Destination::queue(&format!("dead.trigger.shöp:{}", rig.name)));
    rig.provider.send(&dead.destination, messages.clone()).await.unwrap();
    let letters = take(&rig.provider.subscribe(&dead).await.unwrap(), 6).await;
    assert_eq!(Vec::from_iter(letters.into_iter().map(|letter| letter.message)), messages);
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs scripts/broker"]
async fn aborted_records_and_transaction_markers_are_stepped_over() {
    let rig = Rig::new().await;
    rig.native.create(&rig.name, 1, &[]).await;
    let producer = rig.native.producer(&[("transactional.id", &rig.name)]);
    producer.init_transactions(PATIENCE).unwrap();
    let subscription = rig.subscribe().await;
    assert!(subscription.fetch(PLENTY).await.unwrap().is_empty());
    for body in ["first", "aborted", "second", "aborted"] {
        producer.begin_transaction().unwrap();
        produce(&producer, Record::to(&rig.name).payload(body.as_bytes())).await;
        match body {
            "aborted" => producer.abort_transaction(PATIENCE).unwrap(),
            _ => producer.commit_transaction(PATIENCE).unwrap(),
        }
    }
    let taken = take(&subscription, 2).await;
    assert_eq!(bodies(&taken), ["first", "second"]);
    assert!(subscription.fetch(PLENTY).await.unwrap().is_empty());
    assert_eq!(rig.provider.browse(&rig.queue, "", PLENTY).await.unwrap().messages.len(), 2);
    settle(&subscription, &taken, Settlement::Acknowledge).await;
    until(async || rig.native.committed(&rig.group(), &rig.name, 0) == 8).await;
    assert_eq!(rig.depth().await, 0);
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs scripts/broker"]
async fn a_record_that_is_too_large_is_refused_for_good() {
    let rig = Rig::new().await;
    rig.native.create(&rig.name, 1, &[("max.message.bytes", "10000")]).await;
    let send = |messages| rig.provider.send(&rig.queue.destination, messages);
    let by_broker = send(vec![message("x".repeat(20_000))]).await.unwrap_err();
    assert_eq!(by_broker.reason(), Reason::LimitExceeded, "{by_broker}");
    let mixed = vec![message("a"), message("x".repeat(2 << 20)), message("b")];
    assert_eq!(
        send(mixed).await.unwrap_err().items(),
        [Ok(()), Err(Reason::LimitExceeded), Ok(())]
    );
    assert_eq!(bodies(&rig.subscribe().await.fetch(PLENTY).await.unwrap()), ["a", "b"]);
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs scripts/broker"]
async fn a_native_responder_answers_on_the_one_topic_of_replies() {
    let rig = Rig::with(|settings| settings.create = false).await;
    let producer = rig.native.producer(&[]);
    for _ in 0..3 {
        let address = Destination::reply();
        let inbox = rig.provider.subscribe(&backlog(address.clone())).await.unwrap();
        let reply = Record::to("triggerd.reply").key(address.as_str().as_bytes());
        produce(&producer, reply.payload(b"native")).await;
        let own = Message { group_id: "kept".into(), ..message("own") };
        rig.provider.send(&address, vec![own.clone()]).await.unwrap();
        let replies = take(&inbox, 2).await;
        assert_eq!(bodies(&replies), ["native", "own"]);
        assert_eq!(replies[1].message, own);
    }
    let topics = rig.native.topics();
    assert_eq!(topics.iter().filter(|(name, _)| name.contains("reply")).count(), 1);
    let everyones = backlog(Destination::topic("triggerd.reply"));
    let refusal = rig.provider.subscribe(&everyones).await.err().unwrap();
    assert_eq!(refusal.reason(), Reason::InvalidArgument);
}
