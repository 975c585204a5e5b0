//! While PostgreSQL is away.

use tonic::Code;

use super::*;
use crate::trigger_rig::{concurrent, detection, plain, work};

#[tokio::test]
#[ignore = "needs scripts/broker"]
async fn work_that_needs_it_waits_and_the_rest_goes_on() {
    let mut site = Site::new().await;
    let all @ [a, b] = &site.replicas().await;
    a.create_trigger(Trigger { duplicate_detection: detection(600_000, ""), ..concurrent(4) })
        .await
        .unwrap();
    a.create_trigger(Trigger { max_concurrency: 4, ..trigger("free", &["free"], "free") })
        .await
        .unwrap();
    a.create_trigger(trigger("serial", &["serial"], "serial")).await.unwrap();
    let (mut free, mut serial) = (a.worker(&["free"], 0).await, a.worker(&["serial"], 0).await);
    let mut workers = serve_all(all).await;
    for (queue, worker) in [("free", &mut free), ("serial", &mut serial)] {
        a.send(queue, [message("before")]).await;
        worker.succeed().await;
    }
    eventually(async || b.find("free").await.ok()?.status.filter(|s| s.cause.contains("standby")))
        .await;
    a.feed(["running"]).await;
    let (runner, running) = next_of_any(&mut workers).await;

    site.database.kill().await;
    a.await_cause("PostgreSQL").await;
    workers[runner].answer(&running, OutcomeKind::Success);
    let suspension = SuspendTriggerRequest { name: NAME.into(), until_restart: false };
    assert_eq!(
        a.triggers().suspend_trigger(suspension).await.unwrap_err().code(),
        Code::Unavailable
    );
    assert_eq!(
        b.create_trigger(trigger("new", &["q"], "s")).await.unwrap_err().code(),
        Code::Unavailable
    );
    assert_eq!(b.create_consumer(consumer("c", "q")).await.unwrap_err().code(), Code::Unavailable);
    a.send("in", (0..40).map(|n| copy_of(n % 20))).await;
    tokio::time::sleep(LEASE * 5 / 4).await;
    a.send("serial", (0..5).map(message)).await;
    a.send("free", [message("meanwhile")]).await;
    assert_eq!(work(&mut free, 1).await, ["meanwhile"]);
    serial.assert_idle().await;
    succeed_exactly(&mut workers, 0).await;

    site.database.start().await;
    succeed_exactly(&mut workers, 20).await;
    assert_eq!(work(&mut serial, 5).await, ["0", "1", "2", "3", "4"]);
    a.await_depth("in", 0).await;
    a.dead_letters(0).await;
    let password = site.url().password().unwrap().to_owned();
    assert!(!a.log().contains(&password) && !a.log().contains("for dead"), "{}", a.log());
}

#[tokio::test]
#[ignore = "needs scripts/broker"]
async fn a_replica_starts_and_stops_without_it() {
    let mut site = Site::new().await;
    let [mut a] = site.replicas().await;
    a.create_trigger(plain()).await.unwrap();
    site.database.stop().await;
    a.terminate().await;
    a.boot().await;
    assert_eq!(a.find(NAME).await.unwrap_err().code(), Code::Unavailable);
    a.create_consumer(Consumer { connection: "own".into(), ..consumer("c", "q") }).await.unwrap();
    a.feed(["kept"]).await;
    let mut worker = a.attach().await;
    site.database.start().await;
    assert_eq!(work(&mut worker, 1).await, ["kept"]);
}

#[tokio::test]
#[ignore = "needs scripts/broker"]
async fn a_replica_that_was_given_up_records_its_success_afresh() {
    let site = Site::new().await;
    let ((a, relay), [other]) = (site.relayed_replica().await, site.replicas().await);
    let mut worker = a.attach().await;
    a.create_trigger(Trigger { duplicate_detection: detection(600_000, ""), ..concurrent(4) })
        .await
        .unwrap();
    other.await_cause("another replica has its workers").await;
    a.send("in", [copy_of(1)]).await;
    let running = worker.next().await;
    other.set_source("in", ReceiverState::Disabled).await;
    let port = relay.port;
    drop(relay);
    a.await_cause("PostgreSQL").await;
    worker.answer(&running, OutcomeKind::Success);
    other.await_log("taking over its work").await;
    let _relay = site.mend(port).await;
    a.send("in", [copy_of(1)]).await;
    let counters = a.counted(|counters| counters.succeeded + counters.duplicates == 2).await;
    assert_eq!((counters.invocations, counters.dead_lettered), (1, 0));
}
