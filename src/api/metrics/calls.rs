//! Counting and timing gRPC calls.

use std::{
    sync::{
        LazyLock, OnceLock,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    task::{Context, Poll},
    time::Instant,
};

use futures_util::{
    FutureExt,
    future::{BoxFuture, Either},
};
use http::{HeaderMap, Request, Response};
use http_body_util::BodyExt;
use prometheus_client::metrics::histogram::Histogram;
use prost::Message as _;
use prost_types::FileDescriptorSet;
use rustc_hash::FxHashMap;
use tonic::{Code, body::Body};
use tower::Service;

use crate::{
    proto,
    telemetry::{meters, sheet::Sheet},
};

const CODES: usize = Code::Unauthenticated as usize + 1;

/// By path. Only the API's own methods are here, so no caller can add a series.
static METHODS: LazyLock<FxHashMap<String, Method>> = LazyLock::new(|| {
    let files = FileDescriptorSet::decode(proto::DESCRIPTORS).unwrap_or_default().file;
    let mut methods = FxHashMap::default();
    for file in &files {
        for service in &file.service {
            for method in &service.method {
                let name = format!("{}/{}", service.name(), method.name());
                let streams = method.client_streaming() || method.server_streaming();
                let path = format!("/{}.{name}", file.package());
                methods.insert(path, Method { name, streams, used: OnceLock::new() });
            }
        }
    }
    methods
});

struct Method {
    name: String,
    /// Its calls last as long as their clients like, so they are not timed.
    streams: bool,
    used: OnceLock<Counts>,
}

struct Counts {
    started: AtomicU64,
    ended: [AtomicU64; CODES],
    latency: Histogram,
}

/// Counted when it is dropped: as cancelled, unless it has seen a status.
struct Call {
    counts: &'static Counts,
    started: Option<Instant>,
    code: Code,
}

/// Wraps the gRPC services.
#[derive(Clone)]
pub struct CountCalls<S>(pub S);

impl<S, B> Service<Request<B>> for CountCalls<S>
where
    S: Service<Request<B>, Response = Response<Body>, Future: Send + 'static>,
{
    type Response = S::Response;
    type Error = S::Error;
    type Future = Either<S::Future, BoxFuture<'static, Result<S::Response, S::Error>>>;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), S::Error>> {
        self.0.poll_ready(cx)
    }

    fn call(&mut self, request: Request<B>) -> Self::Future {
        match (Call::begin(request.uri().path()), self.0.call(request)) {
            (None, response) => Either::Left(response),
            (Some(call), response) => {
                Either::Right(response.map(|response| Ok(call.follow(response?))).boxed())
            }
        }
    }
}

impl Call {
    fn begin(path: &str) -> Option<Self> {
        let method = meters::are_enabled().then(|| METHODS.get(path))??;
        let counts = method.used.get_or_init(|| Counts {
            started: AtomicU64::new(0),
            ended: Default::default(),
            latency: meters::latency(),
        });
        counts.started.fetch_add(1, Relaxed);
        Some(Self { counts, started: (!method.streams).then(Instant::now), code: Code::Cancelled })
    }

    fn follow(mut self, response: Response<Body>) -> Response<Body> {
        if self.read_status(response.headers()) {
            return response;
        }
        response.map(|body| {
            Body::new(body.map_frame(move |frame| {
                if let Some(trailers) = frame.trailers_ref() {
                    self.read_status(trailers);
                }
                frame
            }))
        })
    }

    fn read_status(&mut self, headers: &HeaderMap) -> bool {
        let status = headers.get("grpc-status");
        status.inspect(|status| self.code = Code::from_bytes(status.as_bytes())).is_some()
    }
}

impl Drop for Call {
    fn drop(&mut self) {
        self.counts.ended[self.code as usize].fetch_add(1, Relaxed);
        if let Some(started) = self.started {
            self.counts.latency.observe(started.elapsed().as_secs_f64());
        }
    }
}

pub fn report(sheet: &mut Sheet) {
    for Method { name, streams, used } in METHODS.values() {
        let Some(Counts { started, ended, latency }) = used.get() else { continue };
        let (method, ended) = (("method", &**name), ended.each_ref().map(|n| n.load(Relaxed)));
        for (code, &count) in (0..).zip(&ended).filter(|&(code, &count)| code == 0 || count > 0) {
            let labels = [method, ("code", &format!("{:?}", Code::from_i32(code)))];
            sheet.counter("triggerd_rpc_calls", "Calls that have ended.", &labels, count as f64);
        }
        let open = started.load(Relaxed).saturating_sub(ended.iter().sum());
        sheet.gauge("triggerd_rpc_open_calls", "Calls under way.", &[method], open as f64);
        if !streams {
            let help = "The time that a unary call takes.";
            sheet.histogram("triggerd_rpc_duration_seconds", help, &[method], latency);
        }
    }
}
