//! Holding entries, giving them back and recovering them.

use super::*;

#[tokio::test]
#[ignore = "needs scripts/broker"]
async fn a_waiting_reader_recovers_what_a_dead_consumer_held_and_removes_it() {
    let rig = Rig::new().await;
    send(&rig.provider, "jobs", 0..2).await.unwrap();
    rig.run("XREADGROUP GROUP triggerd triggerd/dead STREAMS jobs >").await;
    rig.run("XGROUP CREATECONSUMER jobs triggerd native").await;
    let taker = Taker::new(&rig.provider, &spec("jobs")).await;
    let taken = taker.take(2).await;
    assert_eq!((numbers(&taken), counts(&taken)), (vec![0, 1], vec![2, 2]));
    let has = async |name: &str| rig.names("CONSUMERS jobs triggerd").await.contains(&name.into());
    until(async || !has("triggerd/dead").await).await;
    assert!(has("native").await);
}

#[tokio::test]
#[ignore = "needs scripts/broker"]
async fn a_stale_holder_can_neither_extend_nor_give_back() {
    let rig = Rig::new().await;
    send(&rig.provider, "jobs", [0]).await.unwrap();
    let stale = Taker::new(&rig.provider, &spec("jobs")).await;
    let lost = stale.take(1).await;
    let heir = Taker::new(&rig.provider, &spec("jobs")).await;
    let _held = heir.take(1).await;
    let holder = async || {
        let rows: Vec<(String, String, u64, u32)> = rig.ask("XPENDING jobs triggerd - + 9").await;
        (rows[0].1.clone(), rows[0].3)
    };
    let before = holder().await;
    stale.0.extend(tags(&lost)).await.unwrap();
    assert_eq!(holder().await, before);
    stale.settle(&lost, Settlement::Return).await;
    assert_eq!(holder().await, before);
}

#[tokio::test]
#[ignore = "needs scripts/broker"]
async fn what_is_given_back_comes_first_in_another_process_and_a_return_does_not_count() {
    let rig = Rig::new().await;
    let [one, other] = [(); 2].map(|()| rig.open(|settings| settings.lease = LONG_LEASE));
    send(&one, "jobs", 0..2600).await.unwrap();
    let (giver, heir) =
        (Taker::new(&one, &spec("jobs")).await, Taker::new(&other, &spec("jobs")).await);
    let taken = giver.take(2500).await;
    assert_eq!(numbers(&heir.take(1).await), [2500]);
    giver.settle(&taken[1..], Settlement::Return).await;
    giver.settle(&taken[..1], Settlement::Release).await;
    let again = heir.fetch().await;
    assert_eq!(numbers(&again), Vec::from_iter((0..2600).filter(|&n| n != 2500)));
    assert_eq!(counts(&again), [vec![2], vec![1; 2598]].concat());
}

#[tokio::test]
#[ignore = "needs scripts/broker"]
async fn a_renewal_gives_back_what_was_read_ahead() {
    let rig = Rig::new().await;
    let [one, other] = [(); 2].map(|()| rig.open(|settings| settings.lease = LONG_LEASE));
    send(&one, "jobs", 0..4000).await.unwrap();
    let (slow, heir) =
        (Taker::new(&one, &spec("jobs")).await, Taker::new(&other, &spec("jobs")).await);
    let taken = slow.take(1000).await;
    slow.0.extend(tags(&taken)).await.unwrap();
    let (read, ..): (usize, Value, Value, Value) = rig.ask("XPENDING jobs triggerd").await;
    let next = heir.take(1).await;
    assert!(numbers(&next)[0] < read, "the first taker kept all {read} entries");
    assert_eq!(counts(&next), [1]);
}

#[tokio::test]
#[ignore = "needs scripts/broker"]
async fn a_give_back_wakes_blocked_readers_and_is_open_to_native_ones() {
    let rig = Rig::new().await;
    let provider = rig.open(|settings| settings.lease = LONG_LEASE);
    send(&provider, "jobs", [0]).await.unwrap();
    let giver = Taker::new(&provider, &spec("jobs")).await;
    let taken = giver.take(1).await;
    let rival = Taker::new(&provider, &spec("jobs")).await;
    let clients = async || rig.ask::<String>("CLIENT LIST").await;
    let is_blocked = async || clients().await.contains("flags=b");
    let give_back = async {
        until(is_blocked).await;
        giver.settle(&taken, Settlement::Release).await;
    };
    let (again, ()) = tokio::join!(rival.take(1), give_back);
    assert_eq!(rig.length("triggerd://returns/jobs").await, 1);
    assert!(rig.ask::<i64>("PTTL triggerd://returns/jobs").await > 0);

    rival.settle(&again, Settlement::Release).await;
    let (_, claimed, _): (Value, Vec<String>, Value) =
        rig.ask("XAUTOCLAIM jobs triggerd native 3600000 0 JUSTID").await;
    assert_eq!(claimed.len(), 1);
}

#[tokio::test]
#[ignore = "needs scripts/broker"]
async fn entries_deleted_while_pending_hold_nothing_up() {
    let rig = Rig::new().await;
    for number in 0..5 {
        rig.run(&format!("XADD jobs 1-{number} body {number}")).await;
    }
    let taker = Taker::new(&rig.provider, &spec("jobs")).await;
    let taken = taker.take(4).await;
    taker.settle(&taken[..1], Settlement::Release).await;
    rig.run("XDEL jobs 1-0 1-1 1-2").await;
    let page = rig.provider.browse(&spec("jobs"), "", PLENTY).await.unwrap();
    assert_eq!(Vec::from_iter(page.messages.iter().map(|shown| number(&shown.message))), [3, 4]);
    taker.0.extend(tags(&taken[1..2])).await.unwrap();
    taker.settle(&taken[1..], Settlement::Release).await;
    let rest = taker.fetch().await;
    assert_eq!(numbers(&rest), [3, 4]);
    taker.settle(&rest, Settlement::Acknowledge).await;
    assert_eq!(depth(&rig.provider, "jobs").await, 0);
}

#[tokio::test]
#[ignore = "needs scripts/broker"]
async fn a_plain_subscription_gets_again_what_it_gives_back() {
    let rig = Rig::new().await;
    let taker = Taker::new(&rig.provider, &spec("topic://news")).await;
    send(&rig.provider, "topic://news", 0..4).await.unwrap();
    let taken = taker.take(3).await;
    taker.settle(&taken[2..], Settlement::Return).await;
    taker.settle(&taken[..1], Settlement::Release).await;
    let again = taker.fetch().await;
    assert_eq!((numbers(&again), counts(&again)), (vec![0, 2, 3], vec![2, 1, 1]));
}

#[tokio::test]
#[ignore = "needs scripts/broker"]
async fn a_restarted_server_takes_back_at_once_what_it_held_and_nothing_else() {
    let rig = Rig::new().await;
    let start = |owner: &str| {
        rig.open(|settings| (settings.owner, settings.lease) = (Some(owner.into()), LONG_LEASE))
    };
    send(&rig.provider, "jobs", 0..5).await.unwrap();
    // To Redis, a reader that says nothing more is as good as killed.
    let [earlier, neighbour, restarted] = ["dir a", "dir a2", "dir a"].map(start);
    let (dead, alive) =
        (Taker::new(&earlier, &spec("jobs")).await, Taker::new(&neighbour, &spec("jobs")).await);
    assert_eq!(numbers(&dead.take(2).await), [0, 1]);
    assert_eq!(numbers(&alive.take(1).await), [2]);

    let heir = Taker::new(&restarted, &spec("jobs")).await;
    let taken = heir.take(3).await;
    assert_eq!((numbers(&taken), counts(&taken)), (vec![0, 1, 3], vec![2, 2, 1]));
    assert_eq!(numbers(&Taker::new(&restarted, &spec("jobs")).await.fetch().await), [4]);
}
