//! Counting responses against the byte budget until the transport has written them.
//!
//! What stalled clients leave unread shrinks everybody's frames. Once it fills the budget, each
//! call has one small piece in the transport at a time, and the rest of a large response waits in
//! a file without a name. So nobody is held up or cut off, and memory does not grow.

use std::{
    fs::{self, File},
    io::{self, Write},
    os::unix::fs::{FileExt, OpenOptionsExt},
    path::Path,
    sync::Arc,
};

use async_stream::try_stream;
use bytes::Bytes;
use futures_util::{FutureExt, Stream, StreamExt, TryStreamExt, stream};
use http::Response;
use http_body_util::{BodyExt, StreamBody};
use hyper::body::{Body as _, Frame};
use tokio::{
    sync::{OwnedSemaphorePermit, oneshot},
    task::spawn_blocking,
};
use tonic::{Status, body::Body};

use super::restore_body;
use crate::{
    budget::{Budget, Charge},
    error::{Error, Reason, Result},
    message::random_token,
};

const PIECE_BYTES: usize = 32 << 10;
/// A smaller response is not worth a file. A download's smallest chunk is one.
const LEAST_SET_ASIDE: usize = 80 << 10;

#[derive(Clone)]
pub struct Meter {
    pub budget: Budget,
    /// Where responses are set aside.
    pub dir: Arc<Path>,
}

struct Counted {
    data: Bytes,
    _charge: Charge,
    _written: Option<oneshot::Sender<()>>,
}

impl AsRef<[u8]> for Counted {
    fn as_ref(&self) -> &[u8] {
        &self.data
    }
}

impl Counted {
    fn wrap(data: Bytes, budget: &Budget, written: Option<oneshot::Sender<()>>) -> Bytes {
        let mut charge = budget.charge();
        charge.set(data.len());
        Bytes::from_owner(Self { data, _charge: charge, _written: written })
    }
}

/// Only counts, for a response that is not gRPC's.
pub fn meter(response: Response<Body>, budget: Budget) -> Response<Body> {
    let count = move |data| Counted::wrap(data, &budget, None);
    response.map(|body| Body::new(body.map_frame(move |frame| frame.map_data(&count))))
}

impl Meter {
    /// The call keeps its `place` until its last frame is with the transport.
    pub(super) fn follow(
        &self,
        mut response: Response<Body>,
        answers_once: bool,
        place: OwnedSemaphorePermit,
    ) -> Response<Body> {
        // Elsewhere tonic would keep the memory all the same.
        let sets_aside = restore_body(&mut response) || answers_once;
        let (head, mut body) = response.into_parts();
        if body.is_end_stream() {
            return Response::from_parts(head, body);
        }
        let meter = self.clone();
        let frames = try_stream! {
            let (_place, mut ahead) = (place, None);
            loop {
                let next = if ahead.is_some() { ahead.take() } else { body.frame().await };
                let Some(frame) = next else { break };
                let data = match frame?.into_data() {
                    Ok(data) => data,
                    Err(trailers) => {
                        yield trailers;
                        break;
                    }
                };
                let (size, tight) = (data.len(), meter.budget.is_spent());
                let aside = sets_aside && tight && size >= LEAST_SET_ASIDE;
                // On a full disk it stays in memory, since deliveries are what makes room.
                let mut pieces = match aside.then(|| meter.set_aside(&data)) {
                    Some(Ok(file)) => {
                        drop(data);
                        if answers_once && let Some(last) = body.frame().now_or_never() {
                            (ahead, body) = (last, Body::empty());
                        }
                        read_back(file, size).boxed().left_stream()
                    }
                    _ => stream::iter([Ok(data)]).right_stream(),
                };
                while let Some(data) = pieces.try_next().await? {
                    let (written, wait) = tight.then(oneshot::channel).unzip();
                    yield Frame::data(Counted::wrap(data, &meter.budget, written));
                    if let Some(wait) = wait {
                        let _ = wait.await;
                    }
                }
            }
        };
        let frames = frames.map_err(|status: Status| status);
        Response::from_parts(head, Body::new(StreamBody::new(frames)))
    }

    /// It blocks, but only on the page cache: waiting for a thread would let responses pile up.
    fn set_aside(&self, data: &[u8]) -> io::Result<File> {
        let path = self.dir.join(format!("unread-{}", random_token()));
        let mut options = File::options();
        let mut file = options.read(true).write(true).create_new(true).mode(0o600).open(&path)?;
        fs::remove_file(path)?;
        file.write_all(data).map(|()| file)
    }
}

fn read_back(file: File, size: usize) -> impl Stream<Item = Result<Bytes>> {
    let file = Arc::new(file);
    stream::iter((0..size).step_by(PIECE_BYTES)).then(move |offset| {
        let (file, mut piece) = (file.clone(), vec![0; PIECE_BYTES.min(size - offset)]);
        let read = move || file.read_exact_at(&mut piece, offset as u64).map(|()| piece.into());
        spawn_blocking(read).map(|read| {
            let failed = |cause| Error::io(Reason::StoreUnavailable, "read a response", &cause);
            read.map_err(|_| Error::shutting_down())?.map_err(failed)
        })
    })
}
