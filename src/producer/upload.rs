//! Turns the frames of a SendStream call into one message.

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use futures_util::Stream;

use super::{
    Producer,
    fit::{self, Fit},
    frames::{Frames, Step},
    outlet::BrokerOutlet,
};
use crate::{
    body::{self, Extent, Upload, UploadName, UploadSpec},
    budget::Charge,
    connection::Connection,
    error::{Error, Reason, Result},
    message::{Destination, time},
    proto::{
        GetUploadResponse, SendStreamResponse,
        send_stream_request::{Frame, Open},
    },
    telemetry::TraceContext,
};

/// What an upload may keep in memory however little the budget allows and however long it pauses.
const SMALL_BODY: usize = 64 << 10;
/// After this pause a larger beginning moves from memory to the store.
const PAUSE: Duration = Duration::from_secs(1);

/// How the attempt to keep a whole body in memory ended.
enum Gathered {
    Whole(Bytes),
    /// The rest must go to the store, after these.
    Beginning([Bytes; 2]),
}

impl Producer {
    /// Serves one SendStream call; `frames` are those after `open`. Cancel-safe: what was
    /// received still becomes durable, and a Finish that was received still takes effect if the
    /// upload has an id.
    pub async fn upload(
        &self,
        connection: &Arc<Connection>,
        open: Open,
        frames: impl Stream<Item = Result<Frame>> + Send + Unpin,
    ) -> Result<SendStreamResponse> {
        connection.check_takes_sends().map_err(|error| error.at("open"))?;
        let (destination, spec) =
            plan(connection, &self.user, open).map_err(|error| error.at("open"))?;
        let ceiling = match connection.check_retention(&destination) {
            Err(refusal) if spec.live => return Err(refusal.at("open.live")),
            allowed => allowed.err().map(|refusal| (spec.inline_limit as u64, refusal)),
        };
        if spec.name.is_some() || spec.live {
            let (what, field) = match spec.live {
                true => ("a live upload", "open.live"),
                false => ("an upload with an upload_id", "open.upload_id"),
            };
            let bodies = connection.bodies.as_ref();
            let bodies = bodies.ok_or_else(|| fit::needs_store(connection, what).at(field))?;
            let upload = bodies.open_upload(spec).await?;
            let frames = Frames::new(frames, upload.start(), ceiling);
            return relay(frames, upload).await;
        }
        let mut frames = Frames::new(frames, 0, ceiling);
        let mut charge = self.budget.charge();
        let gathered = gather(connection, &mut frames, spec.inline_limit, &mut charge).await?;
        match (gathered, &connection.bodies) {
            (Gathered::Whole(body), _) => {
                let size = body.len() as u64;
                let mut message = spec.message;
                let message_id = message.id.clone();
                message.body = body;
                let sending = self.send(connection, &destination, vec![message]).await?;
                drop(charge);
                sending.await?;
                Ok(SendStreamResponse { message_id, size })
            }
            (Gathered::Beginning(parts), Some(bodies)) => {
                let mut upload = bodies.open_upload(spec).await?;
                for part in parts {
                    upload.append(part).await?;
                }
                drop(charge);
                relay(frames, upload).await
            }
            (Gathered::Beginning([head, tail]), None) => {
                Err(match head.len() + tail.len() > spec.inline_limit {
                    true => fit::too_large(connection, spec.inline_limit),
                    false => Reason::TooMany.because(
                        "the server has no memory to spare for this upload; try again, or set \
                         the connection's body_store",
                    ),
                })
            }
        }
    }

    /// Cancel-safe.
    pub async fn upload_status(
        &self,
        connection: &Connection,
        upload_id: &str,
    ) -> Result<GetUploadResponse> {
        let name = name(connection, &self.user, upload_id)?;
        let bodies = connection.bodies.as_ref().ok_or_else(|| {
            Reason::NotFound.because("this connection keeps no uploads; set its body_store")
        })?;
        bodies.upload_status(&name).await
    }
}

fn name(connection: &Connection, user: &str, upload_id: &str) -> Result<UploadName> {
    UploadName::new(&[&connection.name, &connection.broker, user], upload_id)
}

fn plan(connection: &Connection, user: &str, open: Open) -> Result<(Destination, UploadSpec)> {
    let destination: Destination =
        open.destination.parse().map_err(|error: Error| error.at("destination"))?;
    let named = !open.upload_id.is_empty();
    let name = named.then(|| name(connection, user, &open.upload_id)).transpose()?;
    let mut message = open.message.unwrap_or_default();
    if !message.body.is_empty() {
        return Err(Error::invalid("message.body", "send the body in chunks, after Open"));
    }
    // A resumed upload may come with another, and the room for reserved properties holds it.
    let trace = TraceContext::take(&mut message);
    let fingerprint = UploadSpec::fingerprint(&destination, &message, open.live);
    let fit = Fit::of(connection);
    let inline_limit = fit
        .prepare(&mut message, time::timestamp(time::now_millis()))
        .and_then(|()| fit.inline_limit(&message))
        .map_err(|error| error.at("message"))?;
    trace.iter().for_each(|trace| trace.borrowed().put_in(&mut message));
    let provider = connection.provider.clone();
    let outlet = Box::new(BrokerOutlet { provider, destination: destination.clone() });
    let spec = UploadSpec { name, live: open.live, fingerprint, message, inline_limit, outlet };
    Ok((destination, spec))
}

/// Keeps a body in memory for as long as it may fit the broker and memory can be spared. It is
/// charged rather than admitted, since it waits for a client.
async fn gather(
    connection: &Connection,
    frames: &mut Frames<impl Stream<Item = Result<Frame>> + Unpin>,
    inline_limit: usize,
    charge: &mut Charge,
) -> Result<Gathered> {
    let mut body = Vec::new();
    loop {
        let may_move = body.len() > SMALL_BODY && connection.bodies.is_some();
        let step = tokio::select! {
            biased;
            step = frames.next() => step?,
            () = tokio::time::sleep(PAUSE), if may_move => {
                return Ok(Gathered::Beginning([body.into(), Bytes::new()]));
            }
        };
        match step {
            Step::End => return Err(body::unfinished()),
            Step::Finish(crc32c) => {
                Extent::of(&body).verify(crc32c)?;
                return Ok(Gathered::Whole(body.into()));
            }
            Step::Data(data) => {
                let size = body.len() + data.len();
                // With nowhere else to go, a body that fits the broker may take all that is free.
                let spare =
                    if connection.bodies.is_some() { charge.allowance() } else { charge.free() };
                if size > inline_limit || (size > SMALL_BODY && data.len() > spare) {
                    return Ok(Gathered::Beginning([body.into(), data]));
                }
                body.extend_from_slice(&data);
                charge.set(body.len());
            }
        }
    }
}

async fn relay(
    mut frames: Frames<impl Stream<Item = Result<Frame>> + Unpin>,
    mut upload: Upload,
) -> Result<SendStreamResponse> {
    loop {
        let step = tokio::select! {
            biased;
            step = frames.next() => step,
            error = upload.failed() => return Err(error),
        };
        match step {
            Ok(Step::Data(data)) => upload.append(data).await?,
            Ok(Step::Finish(crc32c)) => return upload.finish(crc32c).await,
            Ok(Step::End) => return Err(upload.suspend().await),
            Err(fault) => {
                // An offset in the fault is right only if all that came before it was stored.
                let ended = upload.suspend().await;
                return Err(if ended.reason() == Reason::UploadIncomplete { fault } else { ended });
            }
        }
    }
}
