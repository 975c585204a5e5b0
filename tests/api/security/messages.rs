//! The indirect ways to other users' messages.

use futures_util::{StreamExt, TryStreamExt, stream};
use triggerd::proto::{
    forward_request::{Frame, Hello, Window},
    forward_response::Frame as Answer,
    forward_service_client::ForwardServiceClient,
};

use super::*;
use crate::clients::*;

/// Each has its own queues, and both have the topic.
async fn ann_and_bob() -> (Rig, Server, Server) {
    let own =
        |name| format!("{{allow: [read, send, receive], destinations: [{name}*, 'topic://news']}}");
    let rig = Rig::new(&[("ann", &own("ann")), ("bob", &own("bob"))]).await;
    let (ann, bob) = (rig.user("ann"), rig.user("bob"));
    (rig, ann, bob)
}

async fn try_receive(server: &Server, consumer: &str) -> Result<Vec<Delivery>, Status> {
    let request = ReceiveRequest { consumer: consumer.into(), ..Default::default() };
    Ok(server.consumers().receive(request).await?.into_inner().deliveries)
}

#[tokio::test]
async fn each_request_of_a_publish_call_is_checked() {
    let (rig, ann, _) = ann_and_bob().await;
    let requests = ["ann", "bob", "ann"].map(|to| PublishRequest {
        destination: to.into(),
        messages: vec![message("m")],
        ..Default::default()
    });
    let mut answers = ann.producer().publish(stream::iter(requests)).await.unwrap().into_inner();
    answers.next().await.unwrap().unwrap();
    assert_denied(answers.message().await, "destination");
    assert_eq!((rig.depth("ann").await, rig.depth("bob").await), (1, 0));
}

#[tokio::test]
async fn an_ack_id_of_another_user_settles_and_shows_nothing() {
    let (rig, ann, bob) = ann_and_bob().await;
    ann.create_consumer(consumer("ann", "ann")).await.unwrap();
    bob.create_consumer(consumer("bob", "bob")).await.unwrap();
    ann.send("ann", [message("m")]).await;
    let taken = ann.next_delivery("ann").await;
    let ack_ids = vec![taken.ack_id.clone()];

    let receive =
        ReceiveRequest { consumer: "bob".into(), ack_ids: ack_ids.clone(), ..Default::default() };
    assert_denied(bob.consumers().receive(receive).await, "ack_ids[0]");
    assert_denied(bob.consumers().receive_stream(held(&taken)).await, "ack_id");
    let mut listener = Listener::open(bob.channel(), "bob", 0).await;
    listener.send(ListenRequest { ack_ids, ..Default::default() });
    assert_eq!(listener.next().await.unwrap().unwrap().failures[0].reason, "PERMISSION_DENIED");
    assert_eq!(rig.depth("ann").await, 1);
    ann.acknowledge(&[taken]).await.unwrap();
}

#[tokio::test]
async fn an_upload_id_is_its_users_own() {
    let (_rig, ann, bob) = ann_and_bob().await;
    let to = |queue: &str| send_stream_request::Open { destination: queue.into(), ..open("same") };
    let first = Upload::open(&ann, to("ann")).await;
    first.write(0, &noise(MIB)).await;
    ann.await_committed("same", MIB).await;
    assert_eq!(bob.upload_status("same").await.unwrap_err().code(), Code::NotFound);
    assert_eq!(Upload::open(&bob, to("bob")).await.finish(None).await.unwrap().size, 0);
    assert_eq!(first.finish(None).await.unwrap().size, MIB as u64);
}

#[tokio::test]
async fn users_of_one_topic_cannot_take_from_each_others_subscriptions() {
    let (rig, ann, bob) = ann_and_bob().await;
    let on_news = |name: &str, durable: &str| Consumer {
        durable_subscription: durable.into(),
        ..consumer(name, "topic://news")
    };
    rig.create_trigger(trigger("t", &["topic://news"], "s")).await.unwrap();
    let unnamed = ann.create_consumer(on_news("", "")).await.unwrap().name;
    ann.create_consumer(on_news("ann.plain", "")).await.unwrap();
    ann.create_consumer(on_news("ann.kept", "ann.kept")).await.unwrap();
    ann.send("topic://news", [message("m")]).await;

    for name in [&unnamed, "ann.plain", "ann.kept"] {
        assert_denied(try_receive(&bob, name).await, "consumer");
        let delete = DeleteConsumerRequest { name: name.into(), ..Default::default() };
        assert_denied(bob.consumers().delete_consumer(delete).await, "");
        assert_eq!(bodies(&try_receive(&ann, name).await.unwrap()), ["m"]);
    }
    for durable in ["ann.kept", "trigger.t", "bobby"] {
        let refused = bob.create_consumer(on_news("", durable)).await;
        assert_denied(refused, "consumer.durable_subscription");
        let browse = BrowseDestinationRequest {
            destination: "topic://news".into(),
            durable_subscription: durable.into(),
            ..Default::default()
        };
        assert_denied(bob.destinations().browse_destination(browse).await, "durable_subscription");
    }
    assert_denied(bob.create_consumer(on_news("ann.next", "")).await, "consumer.name");
}

#[tokio::test]
async fn a_grant_can_share_a_name() {
    let rig = Rig::new(&[("ann", "{allow: [receive], destinations: [q], names: [team.*]}")]).await;
    let ann = rig.user("ann");
    ann.create_consumer(consumer("team.a", "q")).await.unwrap();
    assert_denied(ann.create_consumer(consumer("other", "q")).await, "consumer.name");
    rig.create_consumer(consumer("other", "q")).await.unwrap();
    try_receive(&ann, "other").await.unwrap();
}

#[tokio::test]
async fn a_star_does_not_reach_the_servers_own_queues() {
    let rig = Rig::new(&[("ann", &format!("{{{ALL}, destinations: ['*']}}"))]).await;
    let ann = rig.user("ann");
    for queue in ["dead.trigger.t", "replay.trigger.t", "dead.forward.hq", "triggerd.sender.a"] {
        assert_denied(ann.offer(queue, message("m")).await, "destination");
        assert_denied(ann.create_consumer(consumer("", queue)).await, "consumer.destination");
    }
    ann.offer("deadline", message("m")).await.unwrap();
}

#[tokio::test]
async fn a_source_does_not_lead_to_the_dead_letters_of_other_connections() {
    let rights = format!(
        "{{{ALL}, connections: [pulse]}},
         {{allow: [receive], connections: [pulse], destinations: [dead.consumer.ann]}}"
    );
    let pulse = "connections: {pulse: {url: 'heartbeat://', heartbeat: {interval: 1h}}}";
    let rig = Rig::with_config(&[("ann", &rights)], pulse).await;
    let ann = rig.user("ann");
    let on_pulse = |queue| Consumer { connection: "pulse".into(), ..consumer("", queue) };
    for queue in ["dead.trigger.bank", "replay.trigger.bank", "dead.queue.bank"] {
        assert_denied(ann.create_consumer(on_pulse(queue)).await, "consumer.destination");
    }
    for queue in ["ticks", "dead.consumer.ann"] {
        ann.create_consumer(on_pulse(queue)).await.unwrap();
    }
}

#[tokio::test]
async fn a_reader_does_not_learn_where_to_answer_anothers_request() {
    let rig = Rig::new(&[("ann", "{allow: [read]}, {allow: [send], destinations: [ann]}")]).await;
    rig.create_consumer(consumer("c", "q")).await.unwrap();
    let request = RequestRequest {
        destination: "q".into(),
        message: Some(message("?")),
        ..Default::default()
    };
    let listed = async |server: &Server| {
        let mut receivers = receiver_service_client::ReceiverServiceClient::new(server.channel());
        let receivers = receivers.list_receivers(ListReceiversRequest::default()).await;
        let consumers = server.consumers().list_consumers(ListConsumersRequest::default()).await;
        let queues =
            server.destinations().list_destinations(ListDestinationsRequest::default()).await;
        format!("{:?}", (receivers.unwrap(), consumers.unwrap(), queues.unwrap()))
    };
    let (reply, ()) = tokio::join!(async { rig.producer().request(request).await }, async {
        let topic = rig.next_delivery("c").await.message.unwrap().reply_to;
        assert!(listed(&rig).await.contains(&topic));
        assert!(!listed(&rig.user("ann")).await.contains(&topic));
        rig.offer(&topic, message("!")).await.unwrap();
    });
    reply.unwrap();
}

#[tokio::test]
async fn a_reply_to_needs_the_right_to_send_there() {
    let (_rig, ann, _) = ann_and_bob().await;
    let asking = |queue: &str| Message { reply_to: queue.into(), ..message("m") };
    assert_denied(ann.offer("ann", asking("bob")).await, "reply_to");
    let open = send_stream_request::Open {
        destination: "ann".into(),
        message: Some(Message { body: Default::default(), ..asking("bob") }),
        ..Default::default()
    };
    assert_denied(Upload::open(&ann, open).await.finish(None).await, "open.reply_to");
    ann.offer("ann", asking("ann.replies")).await.unwrap();
}

#[tokio::test]
async fn a_request_and_its_large_reply_need_only_the_rights_over_its_queue() {
    let rig = Rig::new(&[
        ("asker", "{allow: [send], destinations: [q]}"),
        ("answerer", "{allow: [receive], destinations: [q]}"),
    ])
    .await;
    let (asker, answerer) = (rig.user("asker"), rig.user("answerer"));
    answerer.create_consumer(consumer("answerer", "q")).await.unwrap();
    let data = noise(4 * MIB);
    let request = RequestRequest {
        destination: "q".into(),
        message: Some(message("?")),
        ..Default::default()
    };
    let (reply, ()) = tokio::join!(async { asker.producer().request(request).await }, async {
        let asked = answerer.next_delivery("answerer").await.message.unwrap();
        answerer.offer(&asked.reply_to, carrying(&data)).await.unwrap();
    });
    let reply = reply.unwrap().into_inner().reply.unwrap();
    assert_denied(answerer.consumers().receive_stream(held(&reply)).await, "ack_id");
    let mut download = Download::open(&asker, held(&reply)).await;
    download.expect(&data).await;
    asker.close_stream(&download.start, false).await.unwrap();
}

#[tokio::test]
async fn pages_of_destinations_skip_what_the_caller_may_not_see() {
    let (rig, _, bob) = ann_and_bob().await;
    for queue in ["a", "ann", "bob.1", "bob.2", "c"] {
        rig.send(queue, [message("m")]).await;
    }
    let (mut request, mut pages) =
        (ListDestinationsRequest { page_size: 1, ..Default::default() }, Vec::new());
    loop {
        let page =
            bob.destinations().list_destinations(request.clone()).await.unwrap().into_inner();
        pages.extend(page.destinations.into_iter().map(|found| found.name));
        request.page_token = page.next_page_token;
        if request.page_token.is_empty() {
            break;
        }
    }
    assert_eq!(pages, ["bob.1", "bob.2"]);
}

/// The answer to one frame, always from the same sender.
async fn forward(server: &Server, frame: Frame) -> Answer {
    let hello = Frame::Hello(Hello { sender: "7".repeat(32), ..Default::default() });
    let requests = [hello, frame].map(|frame| ForwardRequest { frame: Some(frame) });
    let mut client = ForwardServiceClient::new(server.channel());
    let answers = client.forward(stream::iter(requests)).await.unwrap().into_inner();
    answers.try_collect::<Vec<_>>().await.unwrap().pop().unwrap().frame.unwrap()
}

#[tokio::test]
async fn each_forwarded_message_is_checked_and_a_senders_marks_are_its_users_own() {
    let (rig, ann, bob) = ann_and_bob().await;
    let parcel = |sequence, to: &str| Parcel {
        epoch: 1,
        sequence,
        destination: to.into(),
        message: Some(message("")),
    };
    let window = |parcels: &[Parcel]| Frame::Window(Window { parcels: parcels.into() });
    for frame in [window(&[parcel(1, "bob"), parcel(2, "ann")]), Frame::Large(parcel(3, "ann"))] {
        assert!(matches!(forward(&bob, frame).await, Answer::Refused(why) if why.contains("send")));
    }
    assert_eq!(forward(&bob, window(&[parcel(9, "bob")])).await, Answer::Confirmed(true));
    assert_eq!(forward(&ann, window(&[parcel(1, "ann")])).await, Answer::Confirmed(true));
    assert_eq!((rig.depth("ann").await, rig.depth("bob").await), (1, 1));
}
