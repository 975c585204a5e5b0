//! The eight states of a receiver, and its share of a trigger.

use tokio::time::timeout;
use tonic::{Code, Status, Streaming, transport::Channel};
use triggerd::proto::{
    OutcomeKind::*, ReceiverState::*, receiver_service_client::ReceiverServiceClient, *,
};

use crate::{
    cli::{Shell, line_with},
    harness::*,
    trigger_rig::{
        NAME, Rig, SERVICE, comes_within, fail, plain, retries, send_to, source, text, work,
    },
};

pub const RECEIVER: &str = "triggers/shop:orders/in";

impl Server {
    pub fn receivers(&self) -> ReceiverServiceClient<Channel> {
        ReceiverServiceClient::new(self.channel())
    }

    pub async fn set_receiver(
        &self,
        name: &str,
        state: ReceiverState,
    ) -> Result<ReceiverStatus, Status> {
        let request = SetReceiverStateRequest { name: name.into(), state: state.into() };
        Ok(self.receivers().set_receiver_state(request).await?.into_inner().status.unwrap())
    }

    pub async fn receiver_status(&self, name: &str) -> ReceiverStatus {
        let request = GetReceiverRequest { name: name.into() };
        self.receivers().get_receiver(request).await.unwrap().into_inner().status.unwrap()
    }

    pub async fn await_receiver(&self, name: &str, state: ReceiverState) -> ReceiverStatus {
        eventually(async || Some(self.receiver_status(name).await).filter(|s| s.state() == state))
            .await
    }
}

fn prefetching() -> Trigger {
    Trigger { prefetch: Some(Prefetch { count: Some(20), ..Default::default() }), ..plain() }
}

fn numbers(range: std::ops::Range<u32>) -> Vec<String> {
    range.map(|number| number.to_string()).collect()
}

async fn watch_for(changes: &mut Streaming<WatchReceiversResponse>, state: ReceiverState) {
    loop {
        let change = timeout(PATIENCE, changes.message()).await.unwrap().unwrap().unwrap();
        let receiver = change.receiver.unwrap();
        assert_eq!(receiver.name, "consumers/c");
        if receiver.status.unwrap().state() == state {
            return;
        }
    }
}

#[tokio::test]
async fn receivers_are_listed_in_pages_with_what_they_feed() {
    let sources = vec![source("in", ""), source("topic://news", "urgent = true")];
    let rig = Rig::new(Trigger { sources, max_concurrency: 8, ..plain() }).await;
    let auto = Consumer { ack_mode: AckMode::Auto.into(), ..consumer("c", "q") };
    rig.create_consumer(auto).await.unwrap();
    let list = async |request| rig.receivers().list_receivers(request).await.unwrap().into_inner();

    let first = list(ListReceiversRequest { page_size: 2, ..Default::default() }).await;
    let page_token = first.next_page_token;
    let second = list(ListReceiversRequest { page_token, ..Default::default() }).await;
    let ([own, queue], [topic]) = (&first.receivers[..], &second.receivers[..]) else {
        panic!("{:?} {second:?}", first.receivers)
    };
    assert_eq!(
        (&*own.name, &*own.link, own.ack_mode()),
        ("consumers/c", "consumers/c", AckMode::Auto)
    );
    assert_eq!((&*queue.name, &*queue.link), (RECEIVER, "triggers/shop:orders"));
    assert_eq!((&*queue.operation, &*topic.operation), ("receive", "subscribe"));
    assert_eq!((queue.capacity, queue.partition, queue.ack_mode()), (1040, 520, AckMode::Client));
    assert!(topic.name.starts_with("triggers/shop:orders/topic://news#"), "{}", topic.name);
    let link = queue.link.clone();
    assert_eq!(list(ListReceiversRequest { link, ..Default::default() }).await.receivers.len(), 2);
}

#[tokio::test]
async fn the_capacity_of_a_rule_with_a_destination_is_a_whole_send() {
    let rig = Rig::new(Trigger { rules: vec![send_to("", "out")], ..plain() }).await;
    let request = GetReceiverRequest { name: RECEIVER.into() };
    let receiver = rig.receivers().get_receiver(request).await.unwrap().into_inner();
    assert_eq!((receiver.capacity, receiver.partition), (1000, 1000));
}

#[tokio::test]
async fn a_watch_follows_a_consumers_receiver_until_it_is_closed() {
    let server = Server::with_consumer(|_| ()).await;
    server.create_consumer(consumer("other", "q2")).await.unwrap();
    let request = WatchReceiversRequest { link: "consumers/c".into() };
    let mut changes = server.receivers().watch_receivers(request).await.unwrap().into_inner();
    watch_for(&mut changes, Ready).await;
    server.send("q", [message("m")]).await;
    let held = server.next_delivery("c").await;
    watch_for(&mut changes, Running).await;
    server.acknowledge(&[held]).await.unwrap();
    for state in [Paused, Standby, Disabled, Stopped] {
        let status = server.set_receiver("consumers/c", state).await.unwrap();
        assert_eq!((status.state(), status.connected), (state, matches!(state, Paused | Standby)));
        watch_for(&mut changes, state).await;
    }
    let request = DeleteConsumerRequest { name: "c".into(), ..Default::default() };
    server.consumers().delete_consumer(request).await.unwrap();
    watch_for(&mut changes, Closed).await;
}

#[tokio::test]
async fn a_consumer_gets_nothing_new_while_its_receiver_is_held_back() {
    let server = Server::with_consumer(|_| ()).await;
    server.set_receiver("consumers/c", Paused).await.unwrap();
    server.send("q", [message("m")]).await;
    assert_eq!(server.receive("c", 1).await, []);
    server.set_receiver("consumers/c", Disabled).await.unwrap();
    let request = ReceiveRequest { consumer: "c".into(), ..Default::default() };
    assert_eq!(refusal(server.consumers().receive(request).await).1, "PAUSED");
    let (waiting, _) = tokio::join!(server.next_delivery("c"), async {
        server.set_receiver("consumers/c", Running).await.unwrap()
    });
    assert_eq!(body(&waiting), "m");
}

#[tokio::test]
async fn only_a_durable_subscription_outlasts_a_disconnection() {
    let server = Server::start().await;
    let durable = Consumer { durable_subscription: "d".into(), ..consumer("durable", "topic://t") };
    for definition in [consumer("standby", "topic://t"), consumer("disabled", "topic://t"), durable]
    {
        server.create_consumer(definition).await.unwrap();
    }
    let cases = [("standby", Standby, 1), ("disabled", Disabled, 0), ("durable", Disabled, 1)];
    for (name, state, _) in cases {
        server.set_receiver(&format!("consumers/{name}"), state).await.unwrap();
    }
    server.send("topic://t", [message("m")]).await;
    for (name, _, count) in cases {
        server.set_receiver(&format!("consumers/{name}"), Running).await.unwrap();
        assert_eq!(server.receive(name, 9).await.len(), count, "{name}");
    }
}

#[tokio::test]
async fn paused_and_stopped_finish_what_was_prefetched() {
    for state in [Paused, Stopped] {
        let (rig, mut worker) = Rig::served(prefetching()).await;
        rig.feed(0..5).await;
        let running = worker.next().await;
        rig.until(|status| status.receivers[0].waiting == 4).await;
        assert_eq!(rig.set_receiver(RECEIVER, state).await.unwrap().state(), Paused);
        rig.feed(["later"]).await;
        worker.answer(&running, Success);
        assert_eq!(work(&mut worker, 4).await, numbers(1..5));
        worker.assert_idle().await;
        assert_eq!(rig.await_receiver(RECEIVER, state).await.connected, state == Paused);
        assert!(rig.status().await.cause.contains("an operator set it"));
        rig.set_receiver(RECEIVER, Running).await.unwrap();
        assert_eq!(work(&mut worker, 1).await, ["later"]);
    }
}

#[tokio::test]
async fn standby_gives_back_what_it_holds_and_keeps_the_order() {
    let rig = Rig::empty().await;
    rig.feed(0..60).await;
    rig.create_trigger(prefetching()).await.unwrap();
    rig.until(|status| status.receivers[0].waiting > 0 && status.pending == 1).await;
    assert!(rig.set_receiver(RECEIVER, Standby).await.unwrap().connected);
    rig.until(|status| status.receivers[0].waiting + status.receivers[0].in_flight == 0).await;
    let mut worker = rig.attach().await;
    worker.assert_idle().await;
    rig.set_receiver(RECEIVER, Running).await.unwrap();
    assert_eq!(work(&mut worker, 60).await, numbers(0..60));
}

#[tokio::test]
async fn a_disabled_receiver_disconnects_once_its_work_is_settled() {
    let (rig, mut worker) = Rig::served(prefetching()).await;
    rig.feed(0..60).await;
    let running = worker.next().await;
    let status = rig.set_receiver(RECEIVER, Disabled).await.unwrap();
    assert_eq!((status.state(), status.connected, status.waiting), (Standby, true, 0));
    worker.answer(&running, Success);
    assert!(!rig.await_receiver(RECEIVER, Disabled).await.connected);
    rig.set_receiver(RECEIVER, Running).await.unwrap();
    assert_eq!(work(&mut worker, 59).await, numbers(1..60));
}

#[cfg(feature = "nats")]
#[tokio::test]
async fn a_receiver_without_its_broker_retries_with_the_cause_and_can_be_disabled() {
    let config = format!("connections: {{default: {{url: 'nats://{}'}}}}", free_address());
    let server = Server::with_config(&config).await;
    server.create_consumer(consumer("c", "q")).await.unwrap();
    let status = server.receiver_status("consumers/c").await;
    assert!(status.state() == Retrying && !status.cause.is_empty(), "{status:?}");
    assert_eq!(server.set_receiver("consumers/c", Disabled).await.unwrap().state(), Disabled);
    assert_eq!(server.set_receiver("consumers/c", Running).await.unwrap().state(), Retrying);
}

#[tokio::test]
async fn a_state_outlasts_restarts_and_updates_but_not_its_trigger() {
    let mut rig = Rig::new(plain()).await;
    rig.set_receiver(RECEIVER, Disabled).await.unwrap();
    rig.terminate().await;
    rig.boot().await;
    rig.replace(prefetching(), false).await.unwrap();
    rig.crash().await;
    assert_eq!(rig.receiver_status(RECEIVER).await.state(), Disabled);
    rig.delete(false).await;
    rig.create_trigger(plain()).await.unwrap();
    rig.crash().await;
    rig.await_receiver(RECEIVER, Running).await;
}

#[tokio::test]
async fn impossible_transitions_are_refused() {
    let rig = Rig::new(plain()).await;
    let code = async |state| refusal(rig.set_receiver(RECEIVER, state).await).0;
    assert_eq!(code(Retrying).await, Code::FailedPrecondition);
    assert_eq!(code(Closed).await, Code::FailedPrecondition);
    assert_eq!(code(ReceiverState::Unspecified).await, Code::InvalidArgument);
    assert_eq!(refusal(rig.set_receiver("triggers/none/in", Paused).await).0, Code::NotFound);
    rig.suspend().await;
    assert_eq!(rig.receiver_status(RECEIVER).await.state(), Paused);
    assert_eq!(code(Running).await, Code::FailedPrecondition);
    rig.disable().await;
    rig.await_receiver(RECEIVER, Disabled).await;
    assert_eq!(code(Standby).await, Code::FailedPrecondition);
}

#[tokio::test]
async fn one_source_is_held_back_while_the_other_goes_on() {
    let (rig, mut worker) = Rig::served(trigger(NAME, &["in", "other"], SERVICE)).await;
    rig.set_receiver(RECEIVER, Disabled).await.unwrap();
    rig.feed(["held"]).await;
    rig.send("other", [message("free")]).await;
    assert_eq!(work(&mut worker, 1).await, ["free"]);
    worker.assert_idle().await;
}

#[tokio::test]
async fn a_flooded_source_takes_turns_with_another() {
    let rig = Rig::new(trigger(NAME, &["in", "other"], SERVICE)).await;
    rig.feed(0..2000).await;
    rig.until(|status| status.pending == 1).await;
    rig.send("other", [message("rare")]).await;
    let mut worker = rig.attach().await;
    assert!(comes_within(&mut worker, 100, "rare").await);
}

#[tokio::test]
async fn a_flooded_source_that_is_stuck_fills_only_its_partition() {
    let both = trigger(NAME, &["in", "other"], SERVICE);
    let patient = Trigger { max_concurrency: 4, retry: retries(9, 3_600_000), ..both };
    let (rig, mut worker) = Rig::served(patient).await;
    rig.send("in", (0..2000).map(|n| Message { group_id: "one".into(), ..message(n) })).await;
    assert_eq!(text(&fail(&mut worker, TransientError, "").await), "0");
    rig.until(|status| status.pending == 4 + 512).await;
    rig.send("other", (0..50).map(message)).await;
    assert_eq!(work(&mut worker, 50).await.len(), 50);
    assert_eq!(rig.receiver_status(RECEIVER).await.in_flight, 4 + 512);
}

#[tokio::test]
async fn a_serial_trigger_that_is_made_anew_waits_for_the_old_ones_invocation() {
    let (rig, mut worker) = Rig::served(plain()).await;
    rig.feed(0..3).await;
    let running = worker.next().await;
    rig.delete(false).await;
    rig.create_trigger(plain()).await.unwrap();
    worker.assert_idle().await;
    assert_eq!(rig.receiver_status(RECEIVER).await.state(), Standby);
    worker.answer(&running, Success);
    assert_eq!(work(&mut worker, 2).await, numbers(1..3));
}

#[tokio::test]
async fn the_command_lists_sets_and_watches() {
    let server = Server::with_consumer(|_| ()).await;
    let shell = Shell::at(&server.address);
    let mut watching = shell.spawn("receiver watch");
    let table = shell.text("receiver list").await;
    let cells: Vec<_> = table.lines().nth(1).unwrap().split_whitespace().collect();
    let expected =
        ["consumers/c", "receive", "consumers/c", "100000", "100000", "client", "ready", "0", "-"];
    assert_eq!(cells, expected);
    let set = shell.json("receiver set consumers/c STANDBY -o json").await;
    assert_eq!(set[0]["status"]["state"], "RECEIVER_STATE_STANDBY");
    line_with(&mut watching.stdout, "consumers/c  standby  an operator set it").await;
    shell.run("receiver get consumers/none").await.fails(4, "there is no receiver");
}
