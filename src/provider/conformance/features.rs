//! What a provider's capabilities promise.

use super::{Rig, message, number, queue, selecting, soon, tags};
use crate::{
    error::Reason,
    message::{Manifest, Message, random_token, time},
    provider::Settlement,
};

pub async fn a_selector_leaves_other_messages_in_the_queue(rig: &mut Rig) {
    if !rig.can().selectors {
        return;
    }
    let queue = rig.queue_of(300).await;
    let picky = rig.subscribe(&selecting(&queue, "n = 1 OR n >= 299")).await;
    picky.acknowledge(&picky.expect([1, 299]).await).await;
    picky.expect_nothing().await;
    rig.expect_left(&queue, (0..299).filter(|&n| n != 1)).await;
}

pub async fn a_selector_finds_what_another_subscription_releases(rig: &mut Rig) {
    if !rig.can().selectors {
        return;
    }
    let queue = rig.queue_of(3).await;
    let holder = rig.subscribe(&queue).await;
    let held = holder.expect(0..2).await;
    let picky = rig.subscribe(&selecting(&queue, "n > 0")).await;
    picky.expect([2]).await;
    holder.settle(&held, Settlement::Release).await;
    picky.expect([1]).await;
}

pub async fn higher_priorities_come_first(rig: &mut Rig) {
    if !rig.can().priorities {
        return;
    }
    let queue = queue();
    let priorities = [Some(0), None, Some(9), Some(4), Some(9), Some(5)].into_iter().enumerate();
    rig.send(&queue, priorities.map(|(n, priority)| Message { priority, ..message(n) })).await;
    rig.expect_left(&queue, [2, 4, 5, 1, 3, 0]).await;
}

fn delayed(number: usize, until: i64) -> Message {
    Message { delivery_time: Some(time::timestamp(until)), ..message(number) }
}

pub async fn a_delayed_message_comes_when_due_and_holds_up_no_other(rig: &mut Rig) {
    if !rig.can().delays {
        return;
    }
    let queue = queue();
    rig.send(&queue, [delayed(0, time::now_millis() + 3_600_000), message(1)]).await;
    let taker = rig.subscribe(&queue).await;
    taker.expect([1]).await;
    let due = time::now_millis() + 300;
    rig.send(&queue, [delayed(2, due)]).await;
    taker.expect([2]).await;
    assert!(time::now_millis() >= due);
    taker.expect_nothing().await;
}

pub async fn a_delay_survives_a_restart(rig: &mut Rig) {
    if !rig.can().delays {
        return;
    }
    let (queue, now) = (queue(), time::now_millis());
    rig.send(&queue, [delayed(0, now + 3_600_000), delayed(1, now + 200)]).await;
    rig.restart().await;
    rig.expect_left(&queue, [1]).await;
}

pub async fn a_commit_acknowledges_and_sends_or_is_refused(rig: &mut Rig) {
    let (input, outputs) = (rig.queue_of(2).await, [queue(), queue()]);
    let taker = rig.subscribe(&input).await;
    let taken = taker.expect(0..2).await;
    let sends = || outputs.iter().map(|to| (to.destination.clone(), message(7))).collect();
    let committed = soon(taker.0.commit(tags(&taken[..1]), sends())).await;
    if !rig.can().transactions {
        return assert_eq!(committed.map_err(|error| error.reason()), Err(Reason::Unsupported));
    }
    committed.expect("commit");
    taker.0.close().await;
    assert!(soon(taker.0.commit(tags(&taken[1..]), sends())).await.is_err());
    rig.expect_left(&input, [1]).await;
    for output in &outputs {
        rig.expect_left(output, [7]).await;
    }
}

pub async fn held_messages_are_read_again_in_the_order_asked(rig: &mut Rig) {
    if !rig.can().rereads {
        return;
    }
    let taker = rig.subscribe(&rig.queue_of(3).await).await;
    let taken = taker.expect(0..3).await;
    let again = soon(taker.0.reread(tags([&taken[2], &taken[0]]))).await.expect("reread");
    assert_eq!(Vec::from_iter(again.iter().map(number)), [2, 0]);
    assert_eq!(again[1], taken[0].message);
}

pub async fn an_extended_lease_keeps_a_message_held(rig: &mut Rig) {
    let Some(lease) = rig.can().lease else { return };
    let queue = rig.queue_of(1).await;
    let taker = rig.subscribe(&queue).await;
    let taken = taker.expect([0]).await;
    let rival = rig.subscribe(&queue).await;
    // The lease can be seen to pass only if the harness makes it short.
    for _ in 0..6 {
        tokio::time::sleep((lease / 4).min(super::PATIENCE / 60)).await;
        soon(taker.0.extend(tags(&taken))).await.expect("extend");
    }
    rival.expect_nothing().await;
    taker.acknowledge(&taken).await;
}

pub async fn a_body_is_held_from_its_send_to_its_acknowledgement(rig: &mut Rig) {
    let (queue, body) = (queue(), random_token());
    let holds = async |rig: &Rig| rig.provider.holds_body(&body).await.expect("holds_body");
    let mut carrier = message(0);
    Manifest { version: Manifest::VERSION, body: body.clone(), ..Manifest::default() }
        .attach(&mut carrier);
    assert_ne!(holds(rig).await, Some(true));
    let sent = rig.provider.send(&queue.destination, vec![carrier.clone(), carrier.clone()]);
    assert_ne!(holds(rig).await, Some(false));
    soon(sent).await.expect("send");
    rig.restart().await;
    let taker = rig.subscribe(&queue).await;
    for _ in 0..2 {
        let taken = taker.take(1).await;
        assert_eq!(Manifest::of(&taken[0].message), Manifest::of(&carrier));
        assert_ne!(holds(rig).await, Some(false));
        taker.acknowledge(&taken).await;
    }
    assert_ne!(holds(rig).await, Some(true));
}
