//! Where a trace context goes, and the spans on its way.

use opentelemetry_proto::tonic::trace::v1::{span::SpanKind, status::StatusCode};
use triggerd::proto::{
    send_stream_request::{Finish, Frame},
    *,
};

use super::{collector::*, context, traced};
use crate::{
    clients::{self, open},
    forward_rig::Edge,
    harness::*,
    trigger_rig::{NAME, Rig, SERVICE, pattern, plain, retries},
};

fn in_trace(digit: char) -> Message {
    with_text(message("secret body"), "traceparent", context(digit))
}

fn carried(delivery: &Delivery) -> &str {
    delivery.message.as_ref().unwrap().text_property("traceparent").unwrap_or_default()
}

async fn watched(trigger: Trigger, variables: &[(&str, &str)]) -> (Rig, Worker, Collector) {
    let (mut rig, collector) = (Rig::new(trigger).await, Collector::start());
    collector.watch(&mut rig, variables).await;
    let worker = rig.attach().await;
    (rig, worker, collector)
}

fn sending_on(invocation: &Invocation, destination: &str) -> Outcome {
    let (destination, message) = (destination.into(), Some(message("result")));
    let sends = vec![Outgoing { destination, message, ..Default::default() }];
    Outcome { sends, ..outcome(invocation, OutcomeKind::Success) }
}

/// From an edge, by store-and-forward to `central` and its broker, to a worker and on to a consumer.
pub async fn one_trace_runs_through(mut central: Server, system: &str) {
    let (mut edge, collector) = (Edge::to(&central.address, "").await, Collector::start());
    collector.watch(&mut central, &[("OTEL_EXPORTER_OTLP_PROTOCOL", "grpc")]).await;
    collector.watch(&mut edge, &[]).await;
    central.create_trigger(trigger("tracing", &["traced"], SERVICE)).await.unwrap();
    central.create_consumer(consumer("last", "results")).await.unwrap();
    let mut worker = central.worker(&[SERVICE], 0).await;
    edge.send_in(&context('a'), "traced", vec![message("order")]).await;
    let invocation = worker.next().await;
    worker.report(sending_on(&invocation, "results"));
    let result = central.next_delivery("last").await;

    let (send, process) =
        (collector.span("send traced").await, collector.span("process traced").await);
    assert_eq!((parent(&send), send.kind()), (context('a'), SpanKind::Producer));
    assert_eq!(parent(&collector.span("forward traced").await), own(&send));
    assert_eq!((parent(&process), process.kind()), (own(&send), SpanKind::Consumer));
    assert_eq!(carried(&invocation.deliveries[0]), own(&send));
    assert_eq!((&invocation.traceparent, &*invocation.tracestate), (&own(&process), "vendor=1"));
    assert_eq!(carried(&result), own(&process));
    for name in ["send results", "receive results"] {
        assert_eq!(parent(&collector.span(name).await), own(&process));
    }
    let id = &invocation.deliveries[0].message.as_ref().unwrap().id;
    assert_eq!(attribute(&send.attributes, "messaging.message.id"), *id);
    for (key, value) in [
        ("messaging.system", system),
        ("messaging.operation.name", "process"),
        ("messaging.operation.type", "process"),
        ("messaging.destination.name", "traced"),
        ("messaging.consumer.group.name", "tracing"),
        ("messaging.message.id", id),
    ] {
        assert_eq!(attribute(&process.attributes, key), value);
    }
}

#[tokio::test]
async fn one_trace_runs_from_the_sender_through_another_server_to_the_handler_and_beyond() {
    one_trace_runs_through(Server::start().await, "embedded").await;
}

#[tokio::test]
async fn without_export_a_messages_own_context_or_else_the_calls_is_passed_on() {
    let (rig, mut worker) = Rig::served(plain()).await;
    let malformed = with_text(message(""), "traceparent", "00-nonsense");
    rig.send_in(&context('a'), "in", vec![in_trace('b'), message(""), malformed]).await;
    rig.feed(["untraced"]).await;
    let expected = [context('b'), context('a'), context('a'), String::new()];
    for (traceparent, tracestate) in expected.iter().zip(["", "vendor=1", "vendor=1", ""]) {
        let invocation = worker.next().await;
        assert_eq!((&invocation.traceparent, &*invocation.tracestate), (traceparent, tracestate));
        worker.report(sending_on(&invocation, "out"));
    }
    rig.await_depth("out", 4).await;
    assert_eq!(rig.browse("out").await.iter().map(carried).collect::<Vec<_>>(), expected);
}

#[tokio::test]
async fn a_message_with_no_room_for_the_context_is_sent_without_it() {
    let server = Server::start().await;
    let full = (0..256).fold(message(""), |message, n| with_text(message, &format!("p{n}"), ""));
    server.send_in(&context('a'), "q", vec![full, message("")]).await;
    assert_eq!(
        server.browse("q").await.iter().map(carried).collect::<Vec<_>>(),
        ["", &context('a')]
    );
}

#[tokio::test]
async fn a_forwarded_upload_may_be_resumed_in_another_trace_and_arrives_in_that() {
    let (edge, central) = Edge::paused("").await;
    let upload = async |digit, frames: Vec<Frame>| {
        let frames = [Frame::Open(open("u"))].into_iter().chain(frames);
        let requests =
            tokio_stream::iter(frames.map(|frame| SendStreamRequest { frame: Some(frame) }));
        edge.producer().send_stream(traced(requests, &context(digit))).await
    };
    let half = |n: u64| Frame::Chunk(Chunk { offset: Some(n * (2 << 20)), data: pattern(2 << 20) });
    assert_eq!(refusal(upload('a', vec![half(0)]).await).1, "UPLOAD_INCOMPLETE");
    upload('b', vec![half(1), Frame::Finish(Finish::default())]).await.unwrap();
    edge.flush().await;
    let arrived = central.browse(&open("u").destination).await.remove(0);
    assert_eq!((carried(&arrived), arrived.body_size), (&*context('b'), 4 << 20));
}

#[tokio::test]
async fn retries_a_dead_letter_and_its_replay_stay_in_the_trace_and_show_no_users_text() {
    let variables = [("TRIGGERD_LOG_FORMAT", "json")];
    let (rig, mut worker, collector) =
        watched(Trigger { retry: retries(1, 1), ..plain() }, &variables).await;
    rig.send("in", [with_text(in_trace('a'), "password", "secret")]).await;
    for kind in [OutcomeKind::TransientError, OutcomeKind::FatalError] {
        crate::trigger_rig::fail(&mut worker, kind, "cannot parse secret body").await;
    }
    rig.dead_letter(DeadLetterReason::FatalError).await;
    rig.replay(DeadLetterReason::FatalError).await;
    worker.succeed().await;

    let attempts = collector.all("process in", 3).await;
    for (span, error) in attempts.iter().zip(["TRANSIENT_ERROR", "FATAL_ERROR", ""]) {
        assert_eq!(
            (parent(span), &*attribute(&span.attributes, "error.type")),
            (context('a'), error)
        );
        let failed = span.status.as_ref().is_some_and(|status| status.code() == StatusCode::Error);
        assert_eq!(failed, !error.is_empty());
    }
    let burial = collector.span(&format!("send dead.trigger.{NAME}")).await;
    assert_eq!(parent(&burial), context('a'));
    assert!(!format!("{:?}{}", collector.requests(), rig.log()).contains("secret"));

    let log = rig.log();
    let lines: Vec<serde_json::Value> = log.lines().map(|line| line.parse().unwrap()).collect();
    let line = lines.iter().find(|line| line["reason"] == "FATAL_ERROR").unwrap();
    assert_eq!((&line["trace_id"], &line["level"]), (&"a".repeat(32).into(), &"WARN".into()));
}

#[tokio::test]
async fn a_batch_and_a_join_link_to_their_messages_and_are_sampled_with_them() {
    let batched = Trigger { batch_size: 3, batch_wait: millis(60_000), ..plain() };
    let sampler = [("OTEL_TRACES_SAMPLER", "parentbased_always_off")];
    let (rig, mut worker, collector) = watched(batched, &sampler).await;
    rig.feed(["untraced"]).await;
    rig.send("in", [in_trace('a'), in_trace('b')]).await;
    let (invocation, batch) = (worker.succeed().await, collector.span("process in").await);
    assert_eq!(attribute(&batch.attributes, "messaging.batch.message_count"), "3");
    assert_eq!(invocation.traceparent, own(&batch));

    let join = Some(Join { r#type: JoinType::And.into(), ..Default::default() });
    rig.create_trigger(Trigger { join, ..trigger("pair", &["left", "right"], SERVICE) })
        .await
        .unwrap();
    rig.send("left", [with_text(in_trace('a'), "activation", "k")]).await;
    rig.send("right", [with_text(in_trace('b'), "activation", "k")]).await;
    worker.succeed().await;
    for span in [batch, collector.span("process").await] {
        assert_eq!(links(&span), [context('a'), context('b')]);
        assert!(span.parent_span_id.is_empty());
    }
}

#[tokio::test]
async fn what_is_not_sampled_is_passed_on_and_makes_no_span() {
    let sampler =
        [("OTEL_TRACES_SAMPLER", "parentbased_traceidratio"), ("OTEL_TRACES_SAMPLER_ARG", "0")];
    let (mut rig, mut worker, collector) = watched(plain(), &sampler).await;
    let unsampled = context('a').replace("-01", "-00");
    rig.send_in(&unsampled, "in", vec![message("")]).await;
    assert_eq!(worker.succeed().await.traceparent, unsampled);
    rig.feed(["untraced"]).await;
    assert!(worker.succeed().await.deliveries[0].message.as_ref().unwrap().properties.is_empty());
    rig.send_in(&context('b'), "elsewhere", vec![message("")]).await;
    rig.terminate().await;
    assert_eq!(collector.spans().iter().map(parent).collect::<Vec<_>>(), [context('b')]);
}

#[tokio::test]
async fn a_request_without_a_context_starts_a_trace_that_its_reply_is_in() {
    let (rig, mut worker, collector) = watched(plain(), &[]).await;
    let request = RequestRequest {
        destination: "in".into(),
        message: Some(message("")),
        ..Default::default()
    };
    let mut producer = rig.producer();
    let (reply, ()) = tokio::join!(producer.request(request), async {
        let invocation = worker.next().await;
        worker.report(sending_on(&invocation, ""));
    });
    let (send, process) = (collector.span("send in").await, collector.span("process in").await);
    assert!(send.parent_span_id.is_empty());
    assert_eq!(parent(&process), own(&send));
    let reply = reply.unwrap().into_inner().reply.unwrap();
    assert_eq!(clients::text(&reply, "traceparent"), own(&process));
    // The reply's destination is new each time, so it is in no name.
    assert_eq!(parent(&collector.span("receive").await), own(&process));
}

#[tokio::test]
async fn a_rule_that_sends_straight_on_keeps_the_trace() {
    let rules = vec![RoutingRule { destination: "out".into(), ..Default::default() }];
    let (rig, _worker, collector) = watched(Trigger { rules, ..plain() }, &[]).await;
    rig.send("in", [in_trace('a')]).await;
    assert_eq!(parent(&collector.span("send out").await), context('a'));
    assert_eq!(carried(&rig.browse("out").await[0]), context('a'));
}
