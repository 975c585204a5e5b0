//! What replicas share of triggers, consumers and the throttle.

use tonic::Code;
use triggerd::proto::TriggerState::*;

use super::*;
use crate::trigger_rig::{concurrent, fail, plain, work};

fn codes<T>(results: Vec<Result<T, tonic::Status>>) -> Vec<Code> {
    let mut codes: Vec<_> =
        results.into_iter().map(|result| result.map_or_else(|e| e.code(), |_| Code::Ok)).collect();
    codes.sort_by_key(|&code| code as i32);
    codes
}

#[tokio::test]
#[ignore = "needs scripts/broker"]
async fn a_change_on_any_replica_reaches_all_and_only_one_of_a_race_is_made() {
    let site = Site::new().await;
    let all @ [a, b, c] = &site.replicas().await;
    let created = join_all(all.iter().map(|replica| replica.create_trigger(concurrent(2)))).await;
    assert_eq!(codes(created), [Code::Ok, Code::AlreadyExists, Code::AlreadyExists]);
    let etag = a.find(NAME).await.unwrap().etag;
    let update = Trigger { etag, suspend_on_error: true, ..concurrent(5) };
    let updated = join_all(all.iter().map(|replica| replica.replace(update.clone(), false))).await;
    assert_eq!(codes(updated), [Code::Ok, Code::Aborted, Code::Aborted]);

    let throttle = Some(Throttle { max_total_concurrency: Some(3), ..Default::default() });
    b.triggers()
        .update_throttle(UpdateThrottleRequest { throttle, update_mask: None })
        .await
        .unwrap();
    b.suspend().await;
    for replica in all {
        replica
            .until(|status| status.state() == Suspended && status.throttled_concurrency == 3)
            .await;
    }
    c.disable().await;
    a.until(|status| status.state() == Disabled).await;
    a.enable().await;

    let mut worker = c.attach().await;
    a.await_cause("another replica has its workers").await;
    a.feed(["bad"]).await;
    fail(&mut worker, OutcomeKind::FatalError, "no such account").await;
    assert_eq!(b.await_cause("no such account").await.state(), Suspended);
    b.resume().await;
    a.feed(["good"]).await;
    assert_eq!(work(&mut worker, 1).await, ["good"]);

    a.delete(true).await;
    eventually(async || c.find(NAME).await.err()).await;

    let created = join_all(all.iter().map(|r| r.create_consumer(consumer("c", "q")))).await;
    assert_eq!(codes(created), [Code::Ok, Code::AlreadyExists, Code::AlreadyExists]);
    let consumer = Some(Consumer { max_deliveries: 7, ..consumer("c", "q") });
    a.consumers()
        .update_consumer(UpdateConsumerRequest { consumer, ..Default::default() })
        .await
        .unwrap();
    eventually(async || b.describe("c").await.ok().filter(|c| c.max_deliveries == 7)).await;
    let request = DeleteConsumerRequest { name: "c".into(), ..Default::default() };
    b.consumers().delete_consumer(request).await.unwrap();
    eventually(async || c.describe("c").await.err()).await;
}

#[tokio::test]
#[ignore = "needs scripts/broker"]
async fn a_replica_that_was_cut_off_catches_up() {
    let site = Site::new().await;
    let ([a], (b, relay)) = (site.replicas().await, site.relayed_replica().await);
    a.create_trigger(trigger("old", &["old"], SERVICE)).await.unwrap();
    eventually(async || b.find("old").await.ok()).await;
    let port = relay.port;
    drop(relay);
    let request = DeleteTriggerRequest { name: "old".into(), ..Default::default() };
    a.triggers().delete_trigger(request).await.unwrap();
    a.create_trigger(plain()).await.unwrap();
    assert!(b.find("old").await.is_ok() && b.find(NAME).await.is_err());
    let _relay = site.mend(port).await;
    eventually(async || b.find(NAME).await.ok()).await;
    assert!(b.find("old").await.is_err());
}

#[tokio::test]
#[ignore = "needs scripts/broker"]
async fn what_is_on_the_embedded_broker_stays_with_its_replica() {
    let site = Site::new().await;
    let [mut a, b] = site.replicas().await;
    let own = Trigger { connection: "own".into(), ..plain() };
    a.create_trigger(own.clone()).await.unwrap();
    a.create_consumer(Consumer { connection: "own".into(), ..consumer("c", "q") }).await.unwrap();
    b.create_consumer(consumer("shared", "q")).await.unwrap();
    assert!(b.find(NAME).await.is_err() && b.describe("c").await.is_err());
    b.create_trigger(own).await.unwrap();
    assert_eq!(refusal(a.replace(plain(), false).await).2, "trigger.connection");
    a.terminate().await;
    a.boot().await;
    assert!(a.find(NAME).await.is_ok() && a.describe("c").await.is_ok());
    eventually(async || a.describe("shared").await.ok()).await;
}

#[tokio::test]
#[ignore = "needs scripts/broker"]
async fn a_replica_that_cannot_run_a_definition_says_so_and_leaves_it_to_the_others() {
    let site = Site::new().await;
    let ([a], mut odd) =
        (site.replicas().await, Rig(Server::with_config(&site.state(&site.url(), LEASE)).await));
    a.create_trigger(plain()).await.unwrap();
    a.create_consumer(consumer("c", "q")).await.unwrap();
    odd.await_cause("this replica cannot run the trigger").await;
    odd.terminate().await;
    odd.boot().await;
    let _idle = odd.attach().await;
    let status = eventually(async || odd.describe("c").await.ok()).await.status.unwrap();
    assert!(status.cause.contains("this replica cannot run the consumer"), "{status:?}");
    let listed = odd.triggers().list_triggers(ListTriggersRequest::default()).await.unwrap();
    assert_eq!(listed.into_inner().triggers.len(), 1);
    a.await_cause("nobody serves").await;
    let request = DeleteConsumerRequest { name: "c".into(), ..Default::default() };
    odd.consumers().delete_consumer(request).await.unwrap();
    eventually(async || a.describe("c").await.err()).await;
    odd.delete(false).await;
    eventually(async || a.find(NAME).await.err()).await;
}
