//! Services at configured gRPC and HTTP addresses.

use axum::{body::Body, extract::DefaultBodyLimit, response::Response};
use base64::{Engine, prelude::BASE64_STANDARD};
use bytes::Bytes;
use http::{HeaderMap, StatusCode};
use serde_json::{Value as Json, json};
use tokio::{
    net::TcpListener,
    sync::{mpsc, oneshot},
    task::JoinSet,
};
use tonic::{Code, Request, Status, transport::server::TcpIncoming};
use triggerd::proto::{handler_service_server::*, *};

use crate::harness::*;

/// A service whose calls the test answers one by one.
struct Scripted<Call, Answer> {
    calls: mpsc::UnboundedReceiver<(Call, oneshot::Sender<Answer>)>,
    _server: JoinSet<()>,
}

impl<Call, Answer> Scripted<Call, Answer> {
    async fn next(&mut self) -> (Call, oneshot::Sender<Answer>) {
        tokio::time::timeout(PATIENCE, self.calls.recv()).await.expect("no call came").unwrap()
    }

    async fn answer(&mut self, answer: Answer) -> Call {
        let (call, reply) = self.next().await;
        assert!(reply.send(answer).is_ok());
        call
    }
}

async fn http_service(address: &str) -> Scripted<(HeaderMap, Bytes), Response> {
    let (calls, received) = mpsc::unbounded_channel();
    let handler = async move |headers: HeaderMap, body: Bytes| {
        let (reply, answer) = oneshot::channel();
        calls.send(((headers, body), reply)).unwrap();
        answer.await.unwrap_or_default()
    };
    let router = axum::Router::new().route("/events", axum::routing::post(handler));
    let router = router.layer(DefaultBodyLimit::disable());
    let (listener, mut server) = (TcpListener::bind(address).await.unwrap(), JoinSet::new());
    server.spawn(async { axum::serve(listener, router).await.unwrap() });
    Scripted { calls: received, _server: server }
}

type GrpcAnswer = Result<Outcome, Status>;

struct Handler(mpsc::UnboundedSender<(Request<HandleRequest>, oneshot::Sender<GrpcAnswer>)>);

#[tonic::async_trait]
impl HandlerService for Handler {
    async fn handle(
        &self,
        request: Request<HandleRequest>,
    ) -> Result<tonic::Response<HandleResponse>, Status> {
        let (reply, answer) = oneshot::channel();
        self.0.send((request, reply)).unwrap();
        Ok(HandleResponse { outcome: Some(answer.await.unwrap()?) }.into())
    }
}

async fn grpc_service(address: &str) -> Scripted<Request<HandleRequest>, GrpcAnswer> {
    let (calls, received) = mpsc::unbounded_channel();
    let incoming = TcpIncoming::bind(address.parse().unwrap()).unwrap();
    let router =
        tonic::transport::Server::builder().add_service(HandlerServiceServer::new(Handler(calls)));
    let mut server = JoinSet::new();
    server.spawn(async { router.serve_with_incoming(incoming).await.unwrap() });
    Scripted { calls: received, _server: server }
}

/// A server with the trigger `t` on `orders`, whose service is at the returned address.
async fn server_calling(scheme: &str, settings: impl FnOnce(&mut Trigger)) -> (Server, String) {
    let address = free_address();
    let path = if scheme == "http" { "/events" } else { "" };
    let config = format!(
        "services:\n  billing:\n    url: {scheme}://{address}{path}\n    headers: {{authorization: Bearer abc}}\n"
    );
    let server = Server::with_config(&config).await;
    let mut definition = trigger("t", &["orders"], "billing");
    settings(&mut definition);
    server.create_trigger(definition).await.unwrap();
    (server, address)
}

fn retry_once(trigger: &mut Trigger) {
    trigger.retry = Some(Retry { max_retries: 1, ..Default::default() });
}

fn response(status: u16, content_type: &str, body: impl ToString) -> Response {
    let head = Response::builder().status(StatusCode::from_u16(status).unwrap());
    head.header("content-type", content_type).body(Body::from(body.to_string())).unwrap()
}

fn patterned(size: usize) -> Message {
    Message { body: (0..size).map(|n| (n % 251) as u8).collect(), ..Default::default() }
}

async fn dead_letters(server: &Server, count: u64) -> Vec<DeadLetter> {
    server.await_depth("dead.trigger.t", count).await;
    let request = ListDeadLettersRequest { trigger: "t".into(), ..Default::default() };
    server.triggers().list_dead_letters(request).await.unwrap().into_inner().dead_letters
}

#[tokio::test]
async fn an_http_service_that_starts_late_gets_a_binary_cloud_event_on_the_first_attempt() {
    let (server, address) = server_calling("http", |t| t.execute_user = "alice".into()).await;
    let sent = Message {
        r#type: "order.placed".into(),
        correlation_id: "a \"b\"\r\nx-injected: ü%".into(),
        content_type: "application/json".into(),
        ..with_text(message("{}"), "Région", "nord")
    };
    let ids = server.send("orders", [sent]).await;
    assert!(server.trigger_status("t").await.cause.contains("billing"));

    let (headers, body) =
        http_service(&address).await.answer(response(204, "text/plain", "")).await;
    assert_eq!(body, "{}");
    for (name, value) in [
        ("authorization", "Bearer abc"),
        ("content-type", "application/json"),
        ("content-length", "2"),
        ("ce-specversion", "1.0"),
        ("ce-id", &ids[0]),
        ("ce-source", "/triggerd/t"),
        ("ce-type", "order.placed"),
        ("ce-subject", "orders"),
        ("ce-correlationid", "a%20%22b%22%0D%0Ax-injected:%20%C3%BC%25"),
        ("ce-properties", "{%22R%C3%A9gion%22:%22nord%22}"),
        ("ce-attempt", "1"),
        ("ce-executeuser", "alice"),
    ] {
        assert_eq!(headers[name], value, "{name}");
    }
    server.await_depth("orders", 0).await;
}

#[tokio::test]
async fn an_http_status_decides_between_retry_and_dead_letter() {
    let (server, address) = server_calling("http", retry_once).await;
    let mut service = http_service(&address).await;
    server.send("orders", ["a", "b"].map(message)).await;
    let mut seen = Vec::new();
    for status in [504, 503, 200, 422] {
        let (headers, body) =
            service.answer(response(status, "text/plain", "no such customer")).await;
        seen.push(format!(
            "{body:?} {:?} {:?}",
            headers["ce-attempt"], headers["ce-deliverycount"]
        ));
    }
    assert_eq!(seen, [r#"b"a" "1" "1""#, r#"b"a" "2" "2""#, r#"b"a" "3" "2""#, r#"b"b" "1" "1""#]);
    let letter = dead_letters(&server, 1).await.remove(0);
    assert_eq!(letter.reason(), DeadLetterReason::FatalError);
    assert!(
        letter.error.contains("422") && letter.error.contains("no such customer"),
        "{letter:?}"
    );
}

#[tokio::test]
async fn an_http_response_body_is_the_reply() {
    let (server, address) = server_calling("http", |_| {}).await;
    let mut service = http_service(&address).await;
    let request = RequestRequest {
        destination: "orders".into(),
        message: Some(message("ping")),
        ..Default::default()
    };
    let mut producer = server.producer();
    let (answer, _) = tokio::join!(
        producer.request(request),
        service.answer(response(200, "text/plain", "pong"))
    );
    let RequestResponse { message_id, reply } = answer.unwrap().into_inner();
    let reply = reply.unwrap().message.unwrap();
    assert_eq!(
        (&*reply.body, &*reply.content_type, reply.correlation_id),
        (&b"pong"[..], "text/plain", message_id)
    );
}

#[tokio::test]
async fn a_large_body_is_streamed_to_an_http_service() {
    let (server, address) = server_calling("http", |_| {}).await;
    let large = patterned(9 << 20);
    server.send("orders", [large.clone()]).await;
    let (_, body) = http_service(&address).await.answer(response(200, "text/plain", "")).await;
    assert!(body == large.body);
}

#[tokio::test]
async fn a_batch_goes_over_http_as_a_json_array_and_takes_an_outcome_a_message() {
    let (server, address) =
        server_calling("http", |t| (t.batch_size, t.batch_wait) = (3, millis(60_000))).await;
    let sent = [message("one"), patterned((4 << 20) + 1), message("")];
    server.send("orders", sent.clone()).await;
    let outcome = json!({
        "kind": "OUTCOME_KIND_SUCCESS",
        "messages": [{"index": 2, "kind": "OUTCOME_KIND_FATAL_ERROR", "error": "empty"}],
        "sends": [{"destination": "done", "message": {"body": "b2s="}}],
    });
    let answer = response(200, "application/vnd.triggerd.outcome+json; charset=utf-8", outcome);
    let (headers, body) = http_service(&address).await.answer(answer).await;
    assert_eq!(headers["content-type"], "application/cloudevents-batch+json");
    assert_eq!(headers["content-length"], body.len().to_string());
    let events: Vec<Json> = serde_json::from_slice(&body).unwrap();
    let data = events
        .iter()
        .map(|event| BASE64_STANDARD.decode(event["data_base64"].as_str().unwrap()).unwrap());
    assert!(data.eq(sent.iter().map(|message| message.body.to_vec())));
    assert_eq!(dead_letters(&server, 1).await[0].error, "empty");
    server.await_depth("done", 1).await;
    server.await_depth("orders", 0).await;
}

#[tokio::test]
async fn a_call_is_cancelled_at_the_handler_timeout_and_made_again() {
    let (server, address) = server_calling("http", |t| t.handler_timeout = millis(500)).await;
    let mut service = http_service(&address).await;
    server.send("orders", [message("slow")]).await;
    let (_, mut unanswered) = service.next().await;
    let ((headers, _), _reply) = service.next().await;
    assert_eq!(headers["ce-attempt"], "2");
    tokio::time::timeout(PATIENCE, unanswered.closed()).await.unwrap();
}

#[tokio::test]
async fn a_service_that_goes_away_between_calls_costs_no_attempt() {
    let (server, address) = server_calling("http", |_| {}).await;
    let mut service = http_service(&address).await;
    server.send("orders", [message("first")]).await;
    let mut closing = response(200, "text/plain", "");
    closing.headers_mut().insert("connection", "close".parse().unwrap());
    service.answer(closing).await;
    server.await_depth("orders", 0).await;
    drop(service);
    eventually(async || tokio::net::TcpStream::connect(&address).await.err()).await;

    server.send("orders", [message("second")]).await;
    eventually(async || server.trigger_status("t").await.cause.contains("billing").then_some(()))
        .await;
    let (headers, body) =
        http_service(&address).await.answer(response(200, "text/plain", "")).await;
    assert_eq!((headers["ce-attempt"].to_str().unwrap(), &*body), ("1", &b"second"[..]));
}

#[tokio::test]
async fn a_grpc_service_answers_with_an_outcome_or_a_status() {
    let (server, address) = server_calling("grpc", retry_once).await;
    server.send("orders", ["a", "b"].map(message)).await;
    let mut service = grpc_service(&address).await;
    let success = Outcome { kind: OutcomeKind::Success.into(), ..Default::default() };
    // An outcome with no kind is never taken for success.
    let answers = [
        Ok(Outcome::default()),
        Err(Status::unavailable("busy")),
        Ok(success),
        Err(Status::invalid_argument("bad")),
    ];
    let mut seen = Vec::new();
    for answer in answers {
        let request = service.answer(answer).await;
        assert_eq!(request.metadata().get("authorization").unwrap(), "Bearer abc");
        let invocation = request.into_inner().invocation.unwrap();
        seen.push(format!("{} {}", body(&invocation.deliveries[0]), invocation.attempt));
    }
    assert_eq!(seen, ["a 1", "a 2", "a 3", "b 1"]);
    assert_eq!(dead_letters(&server, 1).await[0].reason(), DeadLetterReason::FatalError);
}

#[tokio::test]
async fn a_grpc_service_that_only_accepted_the_probe_costs_no_attempt() {
    let (server, address) = server_calling("grpc", |_| {}).await;
    let listener = TcpListener::bind(&address).await.unwrap();
    listener.accept().await.unwrap();
    drop(listener);
    eventually(async || server.trigger_status("t").await.cause.is_empty().then_some(())).await;
    server.send("orders", [message("a")]).await;
    eventually(async || server.trigger_status("t").await.cause.contains("billing").then_some(()))
        .await;
    let (request, _reply) = grpc_service(&address).await.next().await;
    assert_eq!(request.into_inner().invocation.unwrap().attempt, 1);
}

#[tokio::test]
async fn no_worker_can_take_over_a_configured_service() {
    let (server, _) = server_calling("grpc", |_| {}).await;
    let ended = server.worker(&["billing"], 1).await.try_next().await;
    assert_eq!(
        refusal(ended),
        (Code::FailedPrecondition, "WRONG_STATE".into(), "attach.services[0]".into())
    );
}

#[tokio::test]
async fn both_kinds_of_service_get_the_trace_context_in_their_headers() {
    let context = crate::telemetry::context('a');
    let (server, address) = server_calling("http", |_| ()).await;
    server.send_in(&context, "orders", vec![message("")]).await;
    let (http, _) = http_service(&address).await.answer(Response::default()).await;
    assert_eq!(http["ce-traceparent"], context);

    let (server, address) = server_calling("grpc", |_| ()).await;
    server.send_in(&context, "orders", vec![message("")]).await;
    let grpc = grpc_service(&address).await.answer(Err(Status::aborted(""))).await;
    for headers in [http, grpc.metadata().clone().into_headers()] {
        assert_eq!(headers["traceparent"], context);
        assert_eq!(headers["tracestate"], "vendor=1");
    }
}
