//! Credit, order, delivery counts and depths, which the protocol does not give by itself.

use lapin::{options::BasicNackOptions, types::AMQPValue};
use triggerd::{
    error::Reason,
    message::Message,
    provider::{Backlog, Credit, Settlement, sift},
    selector::Selector,
};

use super::{PLENTY, Rig, durable, message, name, numbers, open, queue, text, until};

#[tokio::test]
#[ignore = "needs scripts/broker"]
async fn fetching_goes_on_while_thousands_are_held_and_they_go_back_in_order() {
    let (rig, queue) = (Rig::new().await, queue());
    rig.send(&queue, 0..3000).await;
    let (taker, mut held) = (rig.subscribe(&queue).await, Vec::new());
    while held.len() < 3000 {
        let fetched = taker.0.fetch(Credit { count: 50, ..PLENTY }).await.unwrap();
        assert_eq!(fetched.len(), 50);
        held.extend(fetched);
    }
    taker.expect_nothing().await;
    // The first stays held, so that no frame can settle several.
    taker.settle(&held[1..], Settlement::Return).await;
    let again = taker.expect(1..3000).await;
    assert!(again.iter().all(|received| received.delivery_count == 1));
}

#[tokio::test]
#[ignore = "needs scripts/broker"]
async fn a_steady_taker_keeps_its_consumer() {
    let (rig, queue) = (Rig::new().await, queue());
    rig.send(&queue, 0..3000).await;
    let taker = rig.subscribe(&queue).await;
    let mut last = taker.expect(0..20).await;
    for first in (20..3000).step_by(20) {
        let next = taker.expect(first..first + 20).await;
        taker.settle(&std::mem::replace(&mut last, next), Settlement::Acknowledge).await;
    }
    // A waiting taker has a consumer, whose name ends with how many there have been.
    let list = rig.broker.ctl(&["list_consumers", "queue_name", "consumer_tag"]);
    let consumers = tokio::select! {
        consumers = list => consumers,
        waited = taker.0.wait(20) => panic!("{waited:?}"),
    };
    let own = consumers.lines().filter(|line| line.starts_with(queue.destination.name()));
    let tags = own.map(|line| u64::from_str_radix(line.rsplit('-').next().unwrap(), 16).unwrap());
    let used = tags.max().unwrap();
    assert!(used < 50, "150 fetches took {used} consumers");
}

#[tokio::test]
#[ignore = "needs scripts/broker"]
async fn the_window_grows_for_a_taker_that_settles_before_it_waits() {
    let (rig, queue) = (Rig::new().await, queue());
    rig.send(&queue, 0..2000).await;
    let (taker, mut taken) = (rig.subscribe(&queue).await, 0);
    for _ in 0..500 {
        taker.0.wait(500).await.unwrap();
        let fetched = taker.0.fetch(PLENTY).await.unwrap();
        taker.settle(&fetched, Settlement::Acknowledge).await;
        taken += fetched.len();
        if taken == 2000 {
            return;
        }
    }
    panic!("500 fetches brought {taken} messages");
}

#[tokio::test]
#[ignore = "needs scripts/broker"]
async fn messages_that_outgrow_their_window_all_arrive_in_order() {
    let (rig, queue) = (Rig::new().await, queue());
    let taker = rig.subscribe(&queue).await;
    rig.send(&queue, 0..500).await;
    let small = taker.expect(0..500).await;
    let large = |number| Message { body: vec![0; 1 << 20].into(), ..message(number) };
    rig.provider.send(&queue.destination, (500..540).map(large).collect()).await.unwrap();
    taker.settle(&small, Settlement::Acknowledge).await;
    for number in 500..540 {
        let taken = taker.expect(number..number + 1).await;
        assert_eq!(taken[0].delivery_count, 1);
        taker.settle(&taken, Settlement::Acknowledge).await;
    }
}

#[tokio::test]
#[ignore = "needs scripts/broker"]
async fn a_message_keeps_its_place_among_those_that_another_gave_back() {
    let (rig, queue) = (Rig::new().await, queue());
    rig.send(&queue, 0..30).await;
    let first = rig.subscribe(&queue).await;
    first.expect(0..20).await;
    first.0.close().await;
    let second = rig.subscribe(&queue).await;
    second.settle(&second.expect(0..3).await, Settlement::Release).await;
    let counts = second.expect(0..30).await.into_iter().map(|taken| taken.delivery_count);
    assert_eq!(Vec::from_iter(counts), [vec![3; 3], vec![2; 17], vec![1; 10]].concat());
}

#[tokio::test]
#[ignore = "needs scripts/broker"]
async fn what_a_lost_channel_held_comes_before_what_it_had_given_back() {
    let rig = Rig::new().await;
    // The second is too heavy to be sorted in memory. In the third, groups ask for the order.
    for (count, size, grouped) in [(300, 1, false), (40, 1 << 20, false), (40, 1, true)] {
        let queue = queue();
        let sized = |number| {
            let group_id = if grouped && number != 10 { "a" } else { "" }.into();
            Message { body: vec![0; size].into(), group_id, ..message(number) }
        };
        rig.provider.send(&queue.destination, (0..count).map(sized).collect()).await.unwrap();
        let lost = rig.connection.create_channel().await.unwrap();
        for number in 0..count - 5 {
            let got = lost.basic_get(name(&queue), Default::default()).await.unwrap();
            assert_eq!(got.unwrap().delivery_tag, number as u64 + 1);
        }
        let requeue = BasicNackOptions { multiple: false, requeue: true };
        for tag in 11..=20 {
            lost.basic_nack(tag, requeue).await.unwrap();
        }
        let waiting = async || rig.provider.backlog_depth(&queue).await.unwrap().unwrap() as usize;
        until(async || waiting().await == 15).await;
        lost.close(200, "".into()).await.unwrap();
        until(async || waiting().await == count).await;
        let taker = rig.subscribe(&queue).await;
        let mut taken = Vec::new();
        match grouped {
            true => taken = taker.expect(10..11).await,
            false => taker.0.keep_order(),
        }
        let rest = taker.take(count - taken.len()).await;
        let expected = (0..count).filter(|&number| !grouped || number != 10);
        assert_eq!(numbers(&rest), Vec::from_iter(expected));
        let counts = taken.iter().chain(&rest).map(|taken| taken.delivery_count);
        assert_eq!(Vec::from_iter(counts), [vec![2; count - 5], vec![1; 5]].concat());
    }
}

#[tokio::test]
#[ignore = "needs scripts/broker"]
async fn giving_back_never_reaches_the_delivery_limit_of_an_existing_queue() {
    let quorum = ("x-queue-type", text("quorum"));
    let strict = [quorum.clone(), ("x-delivery-limit", AMQPValue::LongInt(1))];
    for (query, arguments) in [("", &[quorum][..]), ("delivery_limit=1", &strict)] {
        let rig = Rig::with(|settings| settings.url.set_query(Some(query))).await;
        let queue = rig.declare(arguments).await;
        rig.send(&queue, 0..1).await;
        let taker = rig.subscribe(&queue).await;
        for count in 1..=25 {
            for settlement in [Settlement::Return, Settlement::Release] {
                let taken = taker.expect(0..1).await;
                assert_eq!((&taken[0].message, taken[0].delivery_count), (&message(0), count));
                taker.settle(&taken, settlement).await;
            }
        }
        taker.expect(0..1).await;
        taker.expect_nothing().await;
        let refusal = rig.provider.browse(&queue, "", PLENTY).await.unwrap_err();
        assert_eq!(refusal.reason(), Reason::Unsupported);
    }
}

#[tokio::test]
#[ignore = "needs scripts/broker"]
async fn the_broker_itself_drops_a_message_after_twenty_returns() {
    let rig = Rig::new().await;
    let queue = rig.declare(&[("x-queue-type", text("quorum"))]).await;
    rig.send(&queue, 0..1).await;
    let mut deliveries = 0;
    while let Some(got) =
        rig.native.basic_get(super::name(&queue), Default::default()).await.unwrap()
    {
        deliveries += 1;
        assert!(deliveries <= 21);
        let requeue = lapin::options::BasicRejectOptions { requeue: true };
        rig.native.basic_reject(got.delivery_tag, requeue).await.unwrap();
    }
    assert_eq!(deliveries, 21);
}

#[tokio::test]
#[ignore = "needs scripts/broker"]
async fn browsing_and_sifting_change_neither_order_nor_counts() {
    let (rig, queue) = (Rig::new().await, queue());
    rig.send(&queue, 0..400).await;
    let selector = Selector::parse("JMSMessageID IN ('300', '399')").unwrap();
    let chosen = Backlog { selector, ..queue.clone() };
    let one = Credit { count: 1, bytes: 1 };
    for (backlog, expected) in [(&queue, "0"), (&chosen, "300"), (&queue, "0"), (&queue, "0")] {
        let page = sift::browse(&*rig.provider, backlog, "", one).await.unwrap();
        assert_eq!((&*page.messages[0].message.id, page.messages[0].delivery_count), (expected, 1));
    }
    assert_eq!(rig.provider.purge(&chosen).await.unwrap(), 2);
    let left = rig.subscribe(&queue).await.take(398).await;
    assert_eq!(numbers(&left), Vec::from_iter((0..399).filter(|&number| number != 300)));
    assert!(left.iter().all(|received| received.delivery_count == 1));
}

#[tokio::test]
#[ignore = "needs scripts/broker"]
async fn a_durable_backlog_is_empty_only_if_nobody_holds_a_message() {
    let (rig, durable) = (Rig::new().await, durable());
    let other = open(rig.broker.settings("URL")).unwrap();
    let taker = rig.subscribe(&durable).await;
    rig.send(&durable, 0..2).await;
    assert!(other.backlog_depth(&durable).await.unwrap() > Some(0));
    let taken = taker.expect(0..2).await;
    assert!(rig.provider.backlog_depth(&durable).await.unwrap() > Some(0));
    assert_eq!(other.backlog_depth(&durable).await.unwrap_err().reason(), Reason::Unsupported);
    taker.settle(&taken, Settlement::Acknowledge).await;
    tokio::select! {
        () = until(async || matches!(rig.provider.backlog_depth(&durable).await, Ok(Some(0)))) => {}
        waited = taker.0.wait(10) => panic!("{waited:?}"),
    }
    taker.0.close().await;
    until(async || matches!(other.backlog_depth(&durable).await, Ok(Some(0)))).await;
}
