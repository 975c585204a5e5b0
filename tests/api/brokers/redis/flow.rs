//! Sends that are joined, and reads that run ahead.

use futures_util::future::join_all;
use triggerd::error::Reason;

use super::*;

#[tokio::test]
#[ignore = "needs scripts/broker"]
async fn sends_that_go_as_one_keep_their_order_and_their_own_results() {
    let rig = Rig::new().await;
    let provider = rig.open(|settings| settings.max_message_bytes = Some(1 << 20));
    let to = Destination::queue("jobs");
    let sends = (0..200).map(|number| match number {
        100 => provider.send(&to, vec![Message { body: vec![0; 2 << 20].into(), ..message(0) }]),
        _ => provider.send(&to, vec![message(number)]),
    });
    let mut results = join_all(sends.collect::<Vec<_>>()).await;
    assert_eq!(results.remove(100).unwrap_err().reason(), Reason::LimitExceeded);
    assert!(results.iter().all(Result::is_ok));
    let taken = Taker::new(&provider, &spec("jobs")).await.fetch().await;
    assert_eq!(numbers(&taken), Vec::from_iter((0..100).chain(101..200)));
}

#[tokio::test]
#[ignore = "needs scripts/broker"]
async fn what_was_read_ahead_goes_back_in_order_and_at_no_cost() {
    let rig = Rig::new().await;
    send(&rig.provider, "jobs", 0..6000).await.unwrap();
    let taker = Taker::new(&rig.provider, &spec("jobs")).await;
    let mut taken = Vec::new();
    for _ in 0..4 {
        taken.extend(taker.take(500).await);
    }
    let (pending, ..): (usize, Value, Value, Value) = rig.ask("XPENDING jobs triggerd").await;
    assert!(pending > taken.len(), "nothing was read ahead");
    taker.settle(&taken[..1500], Settlement::Acknowledge).await;
    taker.settle(&taken[1500..], Settlement::Release).await;
    let rest = Taker::new(&rig.open(|_| {}), &spec("jobs")).await.take(4500).await;
    assert_eq!(numbers(&rest), Vec::from_iter(1500..6000));
    assert_eq!(counts(&rest), [vec![2; 500], vec![1; 4000]].concat());
}
