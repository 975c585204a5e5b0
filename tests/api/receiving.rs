//! Receive, Listen and settlements.

use std::{collections::BTreeSet, time::SystemTime};

use futures_util::future::join_all;
use tonic::Code;
use triggerd::proto::*;

use crate::{clients::*, harness::*};

const MODES: [AckMode; 3] = [AckMode::Client, AckMode::Auto, AckMode::DupsOk];

#[tokio::test]
async fn a_receive_without_a_timeout_finds_what_was_just_confirmed() {
    let server = Server::with_consumer(|_| ()).await;
    for round in 0..40 {
        server.send("q", [message(round)]).await;
        let name = match round % 4 {
            0 => server.create_consumer(consumer("", "q")).await.unwrap().name,
            _ => "c".into(),
        };
        assert_eq!(bodies(&server.receive(&name, 5).await), [round.to_string()]);
        assert!(server.receive(&name, 5).await.is_empty());
    }
}

#[tokio::test]
async fn every_waiting_receive_is_woken_for_a_message_of_its_own() {
    let server = Server::with_consumer(|_| ()).await;
    let send = async {
        for round in 0..10 {
            server.send("q", (0..5).map(|n| message(5 * round + n))).await;
        }
    };
    let (taken, ()) = tokio::join!(join_all((0..50).map(|_| server.next_delivery("c"))), send);
    assert_eq!(BTreeSet::from_iter(bodies(&taken)).len(), 50);
    let brief = ReceiveRequest { consumer: "c".into(), timeout: millis(30), ..Default::default() };
    assert!(server.consumers().receive(brief).await.unwrap().get_ref().deliveries.is_empty());
}

#[tokio::test]
async fn only_client_mode_waits_for_an_acknowledgement() {
    for mode in MODES {
        let mut server = Server::with_consumer(|c| c.ack_mode = mode.into()).await;
        server.send("q", (0..3).map(message)).await;
        server.receive("c", 2).await;
        let left = if mode == AckMode::Client { 3 } else { 1 };
        server.await_depth("q", left).await;
        // Its confirmation follows the writes before it.
        server.send("other", [message("")]).await;
        server.crash().await;
        let counts = server.receive("c", 9).await.into_iter().map(|again| again.delivery_count);
        assert_eq!(counts.collect::<Vec<_>>(), [2, 2, 1][3 - left as usize..], "{mode:?}");
    }
}

#[tokio::test]
async fn a_stale_ack_id_settles_nothing_and_a_repeated_one_is_harmless() {
    let mut server = Server::with_consumer(|_| ()).await;
    server.send("q", (0..4).map(message)).await;
    let taken = server.receive("c", 4).await;
    server.release(&taken[1..2]).await.unwrap();
    assert_eq!(bodies(&server.receive("c", 4).await), ["1"]);
    for _ in 0..2 {
        let result = server.acknowledge(&taken[..3]).await;
        let (done, refused) = ((1, ItemResult::Confirmed), (1, ItemResult::Refused));
        assert_eq!(runs(result.as_ref().unwrap_err()), [done, refused, done]);
        assert_refused(result, Code::FailedPrecondition, "STALE_ACK_ID", "ack_ids[1]");
    }
    let malformed = server.acknowledge(&[Delivery::default()]).await;
    assert_refused(malformed, Code::InvalidArgument, "INVALID_ARGUMENT", "ack_ids[0]");
    server.crash().await;
    let ack_ids = ack_ids(&taken[3..]);
    let request = ReceiveRequest { consumer: "c".into(), ack_ids, ..Default::default() };
    let result = server.consumers().receive(request).await;
    assert_refused(result, Code::FailedPrecondition, "STALE_ACK_ID", "ack_ids[0]");
    assert_eq!(bodies(&server.receive("c", 4).await), ["1", "3"]);
}

#[tokio::test]
async fn a_lease_ends_unless_it_is_extended() {
    let server = Server::with_consumer(|c| c.lease = millis(1500)).await;
    server.send("q", (0..2).map(message)).await;
    let taken = server.receive("c", 2).await;
    let extend = async |deliveries| {
        let request = ExtendLeaseRequest { ack_ids: ack_ids(deliveries), lease: millis(600_000) };
        server.consumers().extend_lease(request).await
    };
    extend(&taken[..1]).await.unwrap();
    let again = server.next_delivery("c").await;
    assert_eq!((body(&again), again.delivery_count), ("1", 2));
    assert_eq!(extend(&taken[1..]).await.unwrap_err().code(), Code::FailedPrecondition);
    server.acknowledge(&taken[..1]).await.unwrap();
}

#[tokio::test]
async fn released_messages_keep_their_order() {
    let server = Server::with_consumer(|_| ()).await;
    server.send("q", (0..8).map(message)).await;
    let taken = server.receive("c", 4).await;
    for index in [0, 1, 3, 2] {
        server.release(&taken[index..=index]).await.unwrap();
    }
    assert_eq!(bodies(&server.receive("c", 8).await).concat(), "01234567");
}

#[tokio::test]
async fn a_selector_finds_all_its_messages_and_leaves_the_others() {
    let server = Server::with_consumer(|c| c.selector = "rest = '0'".into()).await;
    server.create_consumer(consumer("any", "q")).await.unwrap();
    server.send("q", (0..500).map(|n| with_text(message(n), "rest", n % 100))).await;
    assert_eq!(bodies(&server.receive("c", 10).await), ["0", "100", "200", "300", "400"]);
    let others = server.receive("any", 1000).await;
    assert_eq!(others.len(), 495);
    assert!(others.iter().all(|other| other.delivery_count == 1));
}

#[tokio::test]
async fn priority_delay_and_expiry_decide_what_comes_next() {
    let server = Server::with_consumer(|_| ()).await;
    let due = in_millis(1500);
    let messages = [
        Message { delivery_time: due, ..message("later") },
        Message { expire_time: in_millis(0), ..message("expired") },
        Message { priority: Some(0), ..message("low") },
        message("usual"),
        Message { priority: Some(9), ..message("high") },
    ];
    server.send("q", messages).await;
    assert_eq!(bodies(&server.receive("c", 3).await), ["high", "usual", "low"]);
    assert_eq!(body(&server.next_delivery("c").await), "later");
    let early = SystemTime::try_from(due.unwrap()).unwrap().duration_since(SystemTime::now());
    assert_eq!(early.unwrap_or_default().as_millis(), 0);
    server.await_depth("q", 4).await;
    assert_eq!(server.dead_reasons().await, ["EXPIRED"]);
}

#[tokio::test]
async fn a_message_past_the_delivery_limit_is_a_dead_letter() {
    let server = Server::with_consumer(|c| c.max_deliveries = 2).await;
    server.send("q", ["poison", "good"].map(message)).await;
    for count in [first_count(), 2] {
        let taken = server.receive("c", 1).await;
        assert_eq!((body(&taken[0]), taken[0].delivery_count), ("poison", count));
        server.release(&taken).await.unwrap();
    }
    assert_eq!(bodies(&server.receive("c", 1).await), ["good"]);
    server.await_depth("q", 1).await;
    assert_eq!(server.dead_reasons().await, ["DELIVERY_LIMIT"]);
}

#[tokio::test]
async fn no_response_is_too_large_for_a_stock_client() {
    let server = Server::with_consumer(|_| ()).await;
    for size in [MIB, 3 * MIB, 3 * MIB, MIB - (64 << 10), 3 * MIB, 1] {
        server.send("q", [with_text(carrying(&noise(size)), "pad", "x".repeat(63 << 10))]).await;
    }
    let (mut browsed, mut page_token) = (0, String::new());
    while browsed < 6 {
        let destination = "q".into();
        let request = BrowseDestinationRequest { destination, page_token, ..Default::default() };
        let page = server.destinations().browse_destination(request).await.unwrap().into_inner();
        (browsed, page_token) = (browsed + page.messages.len(), page.next_page_token);
    }
    let mut taken = Vec::new();
    while taken.len() < 6 {
        taken.extend(server.receive("c", 10).await);
    }
    server.release(&taken).await.unwrap();
    let pushed = Listener::open(server.channel(), "c", 10).await.take(6).await;
    assert!(pushed.iter().zip(&taken).all(|(a, b)| a.message == b.message && !a.body_omitted));
}

#[tokio::test]
async fn an_omitted_body_is_never_acknowledged_before_it_is_closed() {
    let data = noise(3 * MIB + 1);
    for mode in MODES {
        let server = Server::with_consumer(|c| c.ack_mode = mode.into()).await;
        server.send("q", [carrying(&data)]).await;
        let pushed = Listener::open(server.channel(), "c", 1).await.take(1).await;
        let taken = server.next_delivery("c").await;
        for omitted in [&pushed[0], &taken] {
            assert_eq!((omitted.body_omitted, omitted.body_size), (true, data.len() as u64));
            assert!(omitted.message.as_ref().unwrap().properties.is_empty());
        }
        let mut download = Download::open(&server, held(&taken)).await;
        download.expect(&data).await;
        assert_eq!(server.depth("q").await, 1);
        assert!(!server.close_stream(&download.start, false).await.unwrap());
        assert_eq!(server.depth("q").await, 0);
    }
}

#[tokio::test]
async fn listen_pushes_under_credit_and_answers_every_settlement() {
    let server = Server::with_consumer(|_| ()).await;
    server.send("q", (0..6).map(message)).await;
    let mut listener = Listener::open(server.channel(), "c", 4).await;
    let taken = listener.take(4).await;
    listener.send(ListenRequest {
        ack_ids: vec![taken[0].ack_id.clone(), "nonsense".into()],
        release_ids: ack_ids(&taken[1..2]),
        reject_ids: ack_ids(&taken[2..3]),
        extend_ids: ack_ids(&taken[2..]),
        ..Default::default()
    });
    listener.half_close();
    let rest = listener.rest().await;
    assert_eq!((rest.deliveries.len(), rest.settled), (0, 4));
    let failures: Vec<_> = rest.failures.iter().map(|f| (&*f.ack_id, &*f.reason)).collect();
    assert_eq!(failures, [("nonsense", "INVALID_ARGUMENT"), (&taken[2].ack_id, "STALE_ACK_ID")]);
    assert_eq!(server.dead_reasons().await, ["REJECTED"]);
    server.await_status("c", |status| status.in_flight == 0).await;

    let mut listener = Listener::open(server.channel(), "c", 100).await;
    listener.half_close();
    assert_eq!(bodies(&listener.rest().await.deliveries), ["1", "3", "4", "5"]);
}

#[tokio::test]
async fn listen_refuses_an_unknown_or_a_second_consumer() {
    let server = Server::with_consumer(|_| ()).await;
    let unknown = Listener::open(server.channel(), "other", 1).await.next().await;
    assert_refused(unknown, Code::NotFound, "NOT_FOUND", "consumer");
    let mut listener = Listener::open(server.channel(), "c", 1).await;
    listener.send(ListenRequest { consumer: "other".into(), ..Default::default() });
    assert_refused(listener.next().await, Code::InvalidArgument, "INVALID_ARGUMENT", "consumer");
}

#[tokio::test]
async fn a_cancelled_call_acknowledges_nothing_in_any_mode() {
    for mode in MODES {
        let server = Server::with_consumer(|c| c.ack_mode = mode.into()).await;
        server.send("q", (0..20).map(message)).await;
        for _ in 0..5 {
            Listener::open(server.channel(), "c", 2).await.take(2).await;
        }
        server.await_status("c", |status| status.in_flight == 0).await;
        let left = if mode == AckMode::Client { 20 } else { 10 };
        let rest = server.receive("c", 100).await;
        assert_eq!(rest.len(), left, "{mode:?}");

        let request =
            ReceiveRequest { consumer: "c".into(), timeout: millis(60_000), ..Default::default() };
        let mut client = server.consumers();
        let brief = std::time::Duration::from_millis(100);
        assert!(tokio::time::timeout(brief, client.receive(request)).await.is_err());
        // A call on the same connection, so that the server has seen the cancel.
        server.describe("c").await.unwrap();
        server.send("q", [message("after")]).await;
        assert_eq!(bodies(&server.receive("c", 1).await), ["after"], "{mode:?}");
    }
}
