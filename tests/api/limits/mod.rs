//! The limits of docs/limits.md, against a server that dies if it passes a memory cap.

mod crowds;
mod edges;
mod requests;
mod sources;
mod unread;

use std::{convert::Infallible, process::Command};

use bytes::Bytes;
use futures_util::{StreamExt, stream};
use http_body_util::StreamBody;
use hyper::body::Frame;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tonic::{Status, body::Body, transport::Channel};
use tower::ServiceExt;
use triggerd::message::random_token;

use crate::{clients::*, harness::*};

/// What the manifests in deploy/ allow.
const CAP_MIB: usize = 512;
/// A quarter of them is for a listener's connections.
const OPEN_FILES: usize = 8000;

impl Server {
    async fn capped() -> Self {
        Self::capped_at(CAP_MIB, "").await
    }

    async fn capped_at(mib: usize, yaml: &str) -> Self {
        Self::limited(mib, OPEN_FILES, yaml).await
    }

    /// The cap counts all that is mapped for writing, touched or not, so it is stricter than a
    /// container's.
    async fn limited(mib: usize, open_files: usize, yaml: &str) -> Self {
        let maximum = getrlimit(Resource::Nofile).maximum;
        setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum }).unwrap();
        let mut server = Self::unstarted(yaml);
        let limits = format!("ulimit -c 0 && ulimit -d {} && ulimit -n {open_files}", mib << 10);
        let (serve, mut command) = (server.serve_command(), Command::new("sh"));
        command.args(["-c", &format!(r#"{limits} && exec "$0" "$@""#)]);
        command.arg(serve.get_program()).args(serve.get_args());
        command.env("MIMALLOC_ARENA_RESERVE", "32MiB").env("TOKIO_WORKER_THREADS", "2");
        server.boot_with(command).await;
        server
    }

    /// Checks the most memory that it has had, less its unoptimised code.
    #[track_caller]
    fn assert_peak(&self, what: &str, most_mib: usize) {
        let peak = (self.memory("VmHWM") - self.memory("RssFile")) / MIB;
        println!("{what}: {peak} MiB at the peak");
        assert!(peak <= most_mib, "{what}: {peak} MiB");
    }

    /// A message gets through a trigger, whatever else is going on.
    async fn assert_serving(&self) {
        let name = random_token();
        self.create_trigger(trigger(&name, &[&name], &name)).await.unwrap();
        self.send(&name, [message("through")]).await;
        let mut worker = self.worker(&[&name], 1).await;
        assert_eq!(bodies(&worker.succeed().await.deliveries), ["through"]);
        self.await_depth(&name, 0).await;
    }
}

/// Calls a method with these bytes, and then stays silent unless it `ends`. Nothing is read beyond
/// the response's headers.
pub async fn raw_call(
    channel: Channel,
    method: &str,
    bytes: Bytes,
    ends: bool,
) -> Result<http::Response<Body>, Status> {
    let first = stream::iter([Ok::<_, Infallible>(Frame::data(bytes))]);
    let body = first.chain(stream::pending().take(usize::from(!ends)));
    let request = http::Request::post(format!("/triggerd.v1.{method}"))
        .header("content-type", "application/grpc")
        .body(Body::new(StreamBody::new(body)));
    let response = channel.oneshot(request.unwrap()).await;
    let response = response.map_err(|cause| Status::from_error(cause.into()))?;
    Status::from_header_map(response.headers()).map_or(Ok(response), Err)
}

pub fn framed(request: &[u8]) -> Bytes {
    [&[0][..], &(request.len() as u32).to_be_bytes(), request].concat().into()
}

/// A response that nobody reads stalls after 1000 bytes.
fn narrow_channel(server: &Server) -> Channel {
    let endpoint = Channel::from_shared(format!("http://{}", server.address)).unwrap();
    endpoint.initial_stream_window_size(1000).connect_lazy()
}

#[tokio::test]
async fn the_cap_ends_a_server_whose_budget_is_far_above_it() {
    let mut server = Server::capped_at(128, "memory_budget: 4GiB").await;
    let unfinished = framed(&noise(16 * MIB)).slice(..15 * MIB);
    let call =
        |_| raw_call(server.new_channel(), "ProducerService/Send", unfinished.clone(), false);
    let calls = futures_util::future::join_all((0..16).map(call));
    tokio::time::timeout(PATIENCE, calls).await.unwrap();
    assert!(!server.exited().await.success());
    assert!(server.log().contains("memory allocation"), "{}", server.log());
}
