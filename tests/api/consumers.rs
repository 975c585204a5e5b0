//! Defining consumers, and looking at destinations.

use tonic::{Code, Status};
use triggerd::proto::*;

use crate::{clients::*, harness::*};

fn prefetch(count: u32, threshold: u32) -> Option<Prefetch> {
    Some(Prefetch { count: Some(count), threshold: Some(threshold), max_bytes: None })
}

fn durable(name: &str, selector: &str) -> Consumer {
    let (durable_subscription, selector) = ("d".into(), selector.into());
    Consumer { durable_subscription, selector, ..consumer(name, "topic://t") }
}

async fn update(server: &Server, patch: Consumer, paths: &[&str]) -> Result<Consumer, Status> {
    let paths = paths.iter().map(|path| path.to_string()).collect();
    let request = UpdateConsumerRequest {
        consumer: Some(Consumer { name: "c".into(), ..patch }),
        update_mask: Some(prost_types::FieldMask { paths }),
        validate_only: false,
    };
    Ok(server.consumers().update_consumer(request).await?.into_inner())
}

async fn delete(server: &Server, name: &str, discard_backlog: bool) -> Result<(), Status> {
    let request = DeleteConsumerRequest { name: name.into(), discard_backlog };
    server.consumers().delete_consumer(request).await.map(drop)
}

#[tokio::test]
async fn a_bad_definition_is_refused_with_its_field() {
    let server = Server::with_consumer(|_| ()).await;
    let good = || consumer("new", "q");
    for (bad, field) in [
        (consumer("a b", "q"), "name"),
        (consumer("new", ""), "destination"),
        (Consumer { ack_mode: 9, ..good() }, "ack_mode"),
        (Consumer { prefetch: prefetch(0, 0), ..good() }, "prefetch.count"),
        (Consumer { prefetch: prefetch(2, 3), ..good() }, "prefetch.threshold"),
        (Consumer { durable_subscription: "d".into(), ..good() }, "durable_subscription"),
    ] {
        let (result, field) = (server.create_consumer(bad).await, format!("consumer.{field}"));
        assert_refused(result, Code::InvalidArgument, "INVALID_ARGUMENT", &field);
    }
    let result = server.create_consumer(Consumer { selector: "a = = 1".into(), ..good() }).await;
    assert_eq!(detail(result.as_ref().unwrap_err(), "position"), "5");
    assert_refused(result, Code::InvalidArgument, "INVALID_SELECTOR", "consumer.selector");
    let result = server.create_consumer(consumer("c", "other")).await;
    assert_refused(result, Code::AlreadyExists, "ALREADY_EXISTS", "consumer.name");
    let checked = CreateConsumerRequest { consumer: Some(good()), validate_only: true };
    server.consumers().create_consumer(checked).await.unwrap();
    assert_refused(server.describe("new").await, Code::NotFound, "NOT_FOUND", "name");
    assert_refused(delete(&server, "new", false).await, Code::NotFound, "NOT_FOUND", "name");
}

#[tokio::test]
async fn an_update_follows_its_mask_and_etag_and_is_stored() {
    let mut server = Server::with_consumer(|c| c.max_deliveries = 7).await;
    let etag = server.describe("c").await.unwrap().etag;
    let patch = Consumer { lease: millis(9000), etag, ..Default::default() };
    let updated = update(&server, patch.clone(), &[]).await.unwrap();
    assert_eq!((updated.lease, updated.max_deliveries), (millis(9000), 7));
    let outdated = update(&server, patch, &[]).await;
    assert_refused(outdated, Code::Aborted, "ETAG_MISMATCH", "consumer.etag");
    for (patch, paths, field) in [
        (consumer("", "other"), &[][..], "consumer.destination"),
        (Consumer::default(), &["nope"], "update_mask"),
    ] {
        let result = update(&server, patch, paths).await;
        assert_refused(result, Code::InvalidArgument, "INVALID_ARGUMENT", field);
    }
    let cleared = update(&server, Consumer::default(), &["max_deliveries"]).await.unwrap();
    assert_eq!((cleared.lease, cleared.max_deliveries), (millis(9000), 0));
    server.crash().await;
    assert_eq!(server.describe("c").await.unwrap(), cleared);
}

#[tokio::test]
async fn named_consumers_are_listed_in_pages_and_outlive_a_crash() {
    let mut server = Server::start().await;
    for name in ["d", "b", "a", "c", "gone"] {
        server.create_consumer(consumer(name, "q")).await.unwrap();
    }
    let unnamed = server.create_consumer(consumer("", "q")).await.unwrap();
    assert_eq!(unnamed.dead_letter_queue, "dead.queue.q");
    assert!(server.receive(&unnamed.name, 1).await.is_empty());
    delete(&server, "gone", false).await.unwrap();
    server.crash().await;
    let mut page_token = String::new();
    for expected in [["a", "b"], ["c", "d"]] {
        let request = ListConsumersRequest { page_size: 2, page_token };
        let page = server.consumers().list_consumers(request).await.unwrap().into_inner();
        assert!(page.consumers.iter().map(|consumer| &consumer.name).eq(expected));
        page_token = page.next_page_token;
    }
    assert_eq!(page_token, "");
}

#[tokio::test]
async fn deleting_releases_what_is_held_and_ends_the_calls() {
    let server = Server::with_consumer(|_| ()).await;
    server.send("q", (0..3).map(message)).await;
    let mut listener = Listener::open(server.channel(), "c", 1).await;
    let taken = listener.take(1).await;
    delete(&server, "c", false).await.unwrap();
    assert_refused(listener.next().await, Code::NotFound, "NOT_FOUND", "");
    server.create_consumer(consumer("c", "q")).await.unwrap();
    assert_eq!(bodies(&server.receive("c", 9).await), ["0", "1", "2"]);
    assert_eq!(server.acknowledge(&taken).await.unwrap_err().code(), Code::FailedPrecondition);
}

#[tokio::test]
async fn prefetch_follows_count_and_threshold_changes_live_and_is_given_back() {
    let server = Server::with_consumer(|c| c.prefetch = prefetch(5, 2)).await;
    server.send("q", (0..30).map(message)).await;
    for expected in [(4, 1, 1), (3, 2, 1), (7, 3, 2)] {
        server.receive("c", 1).await;
        server.await_status("c", |s| (s.waiting, s.in_flight, s.fetches) == expected).await;
    }
    let patch = Consumer { prefetch: prefetch(10, 8), ..Default::default() };
    update(&server, patch, &[]).await.unwrap();
    server.await_status("c", |s| (s.prefetch_count, s.waiting) == (10, 17)).await;
    server.await_status("c", |s| s.waiting == 0).await;
}

#[tokio::test]
async fn what_an_idle_consumer_gives_back_goes_to_one_that_fetches_nothing_ahead() {
    let server = Server::with_consumer(|c| c.prefetch = prefetch(5, 2)).await;
    server.send("q", (0..30).map(message)).await;
    server.receive("c", 3).await;
    server.await_status("c", |s| (s.fetches, s.waiting) == (2, 0)).await;

    let single = Consumer { prefetch: prefetch(1, 0), ..consumer("single", "q") };
    server.create_consumer(single).await.unwrap();
    let next = server.receive("single", 1).await;
    assert_eq!((body(&next[0]), next[0].delivery_count), ("3", first_count()));
    assert_eq!(bodies(&server.receive("c", 1).await), ["4"]);
}

#[tokio::test]
async fn every_subscription_gets_a_topics_messages_and_a_durable_one_keeps_them() {
    let mut server = Server::start().await;
    server.send("topic://t", [message("unheard")]).await;
    server.create_consumer(durable("kept", "")).await.unwrap();
    server.create_consumer(consumer("passing", "topic://t")).await.unwrap();
    server.send("topic://t", [message(1)]).await;
    assert_eq!(bodies(&server.receive("passing", 9).await), ["1"]);
    delete(&server, "kept", false).await.unwrap();
    server.send("topic://t", [message(2)]).await;
    server.crash().await;
    assert!(server.receive("passing", 9).await.is_empty());
    assert_eq!(server.depth("topic://t").await, 2);
    server.create_consumer(durable("kept", "")).await.unwrap();
    assert_eq!(bodies(&server.receive("kept", 9).await), ["1", "2"]);
    delete(&server, "kept", true).await.unwrap();
    assert_eq!(server.depth("topic://t").await, 0);
}

#[tokio::test]
async fn one_consumer_cannot_change_or_discard_a_subscription_that_another_shares() {
    let server = Server::start().await;
    server.create_consumer(durable("a", "kind = 'x'")).await.unwrap();
    for name in ["b", ""] {
        let result = server.create_consumer(durable(name, "kind = 'y'")).await;
        assert_refused(result, Code::FailedPrecondition, "WRONG_STATE", "consumer.selector");
    }
    server.create_consumer(durable("b", "kind = 'x'")).await.unwrap();
    server.send("topic://t", ["x", "y"].map(|kind| with_text(message(kind), "kind", kind))).await;
    let result = delete(&server, "b", true).await;
    assert_refused(result, Code::FailedPrecondition, "BACKLOG_WOULD_BE_LOST", "discard_backlog");
    assert_eq!(bodies(&server.receive("a", 9).await), ["x"]);
    assert!(server.receive("b", 9).await.is_empty());
}

#[tokio::test]
async fn destinations_are_listed_browsed_and_purged() {
    let server = Server::with_consumer(|_| ()).await;
    server.send("q", (0..6).map(|n| with_text(message(n), "odd", n % 2))).await;
    server.send("r", [carrying(&noise(4 * MIB))]).await;
    let mut client = server.destinations();
    let mut page_token = String::new();
    for expected in [("q", 6), ("r", 1)] {
        let request = ListDestinationsRequest { page_size: 1, page_token, ..Default::default() };
        let page = client.list_destinations(request).await.unwrap().into_inner();
        assert!(page.destinations.iter().map(|d| (&*d.name, d.depth)).eq([expected]));
        page_token = page.next_page_token;
    }
    assert_eq!(page_token, "");
    for expected in [&["1", "3"][..], &["5"]] {
        let (destination, selector) = ("q".into(), "odd = '1'".into());
        let request = BrowseDestinationRequest {
            destination,
            selector,
            page_size: 2,
            page_token,
            ..Default::default()
        };
        let page = client.browse_destination(request).await.unwrap().into_inner();
        assert_eq!(bodies(&page.messages), expected);
        page_token = page.next_page_token;
    }
    assert_eq!(page_token, "");

    let purge = async |destination: &str, selector: &str| {
        let (destination, selector) = (destination.into(), selector.into());
        let request = PurgeDestinationRequest { destination, selector, ..Default::default() };
        server.destinations().purge_destination(request).await.map(|done| done.get_ref().purged)
    };
    let taken = server.receive("c", 1).await;
    assert_eq!(purge("q", "odd = '0'").await.unwrap(), 2);
    assert_eq!(purge("q", "").await.unwrap(), 3);
    assert_eq!(bodies(&server.browse("q").await), ["0"]);
    server.acknowledge(&taken).await.unwrap();
    assert!(server.browse("r").await[0].body_omitted);
    assert_eq!(purge("r", "").await.unwrap(), 1);
    server.await_no_bodies().await;
    let field = "durable_subscription";
    assert_refused(purge("topic://t", "").await, Code::InvalidArgument, "INVALID_ARGUMENT", field);
}
