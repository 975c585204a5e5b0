//! Bearer tokens, and what becomes of open calls when one is withdrawn.

use std::fs;

use tokio::sync::mpsc;
use tokio_stream::wrappers::UnboundedReceiverStream;
use tonic::Request;

use super::*;
use crate::clients::assert_refused;

const SECOND: &str = "second-0123456789abcdef";

pub fn bearing<T>(token: &str, message: T) -> Request<T> {
    let mut request = Request::new(message);
    request.metadata_mut().insert("authorization", format!("Bearer {token}").parse().unwrap());
    request
}

async fn send(server: &Server, token: &str) -> Result<(), Status> {
    let messages = vec![message("m")];
    let request = SendRequest { destination: "q".into(), messages, ..Default::default() };
    server.producer().send(bearing(token, request)).await.map(drop)
}

#[tokio::test]
async fn a_token_decides_over_a_certificate_even_if_it_is_wrong() {
    let rig = Rig::with_config(&[], &format!("  ann: {{token: {TOKEN}}}")).await;
    rig.offer("q", message("m")).await.unwrap();
    assert_denied(send(&rig, TOKEN).await, "");
    assert_eq!(refusal(send(&rig, SECOND).await).0, Code::Unauthenticated);
}

#[tokio::test]
async fn a_rotation_ends_the_calls_of_the_old_token_only_and_loses_nothing() {
    let mut server =
        Server::unstarted(&format!("users: {{ann: {{token_file: t, rights: [{{{ALL}}}]}}}}"));
    let file = server.dir.path().join("t");
    fs::write(&file, format!("{TOKEN}\r\n")).unwrap();
    server.boot().await;
    assert_eq!(refusal(send(&server, SECOND).await).0, Code::Unauthenticated);
    for (name, queue) in [("c", "q"), ("idle", "none")] {
        let create =
            CreateConsumerRequest { consumer: Some(consumer(name, queue)), validate_only: false };
        server.consumers().create_consumer(bearing(TOKEN, create)).await.unwrap();
    }
    let listen = async |token| {
        let (requests, queued) = mpsc::unbounded_channel();
        requests
            .send(ListenRequest { consumer: "c".into(), credit: 1, ..Default::default() })
            .unwrap();
        let call = bearing(token, UnboundedReceiverStream::new(queued));
        (requests, server.consumers().listen(call).await.unwrap().into_inner())
    };
    let (_open, mut old) = listen(TOKEN).await;
    let (mut consumers, timeout) = (server.consumers(), millis(600_000));
    let wait = ReceiveRequest { consumer: "idle".into(), timeout, ..Default::default() };
    let waiting = tokio::spawn(async move { consumers.receive(bearing(TOKEN, wait)).await });

    fs::write(&file, "short").unwrap();
    server.await_log("cannot reload the tokens").await;
    fs::write(&file, format!("{SECOND}\n\n{TOKEN}\n")).unwrap();
    eventually(async || send(&server, SECOND).await.ok()).await;
    assert_eq!(old.message().await.unwrap().unwrap().deliveries.len(), 1);

    let (_open, mut new) = listen(SECOND).await;
    fs::write(&file, SECOND).unwrap();
    assert_refused(old.message().await, Code::Unavailable, "ACCESS_CHANGED", "");
    assert_refused(waiting.await.unwrap(), Code::Unavailable, "ACCESS_CHANGED", "");
    assert_eq!(refusal(send(&server, TOKEN).await).0, Code::Unauthenticated);
    assert_eq!(bodies(&new.message().await.unwrap().unwrap().deliveries), ["m"]);
}

#[tokio::test]
async fn sections_whose_entries_are_commented_out_allow_nothing() {
    let server = Server::with_config("users:\n  # ann:\n").await;
    assert_eq!(refusal(server.offer("q", message("m")).await).0, Code::Unauthenticated);
    let yaml = format!(
        "users:\n  ann:\n    token: {TOKEN}\n    rights:\n    - allow: [send]\n      destinations:\n      # - q\n"
    );
    assert_denied(send(&Server::with_config(&yaml).await, TOKEN).await, "destination");
}
