//! A Work call: a worker that attaches itself.

use std::{collections::BTreeSet, sync::Arc};

use async_stream::try_stream;
use futures_util::{Stream, StreamExt};
use tokio::sync::oneshot;
use tokio_util::task::TaskTracker;

use super::{DEFAULT_IN_FLIGHT, Services, Worker};
use crate::{
    access::{Caller, Right, Thing},
    error::{Error, Reason, Result},
    message::check_name,
    proto::{
        WorkRequest, WorkResponse,
        work_request::{Attach, Frame},
    },
};

const MAX_SERVICES: usize = 1000;
const MAX_IN_FLIGHT: u32 = 100_000;
/// Smaller frames than the limit let the worker start while the next is encoded.
const FRAME_BYTES: usize = 512 << 10;

impl Services {
    /// Serves a Work call whose first request is `first`. Outcomes are read by a task of their
    /// own, so that they count while the worker is not reading.
    pub fn work<R: Stream<Item = Result<WorkRequest>> + Send + Unpin + 'static>(
        self: &Arc<Self>,
        caller: Caller,
        first: WorkRequest,
        rest: R,
        tasks: &TaskTracker,
    ) -> Result<impl Stream<Item = Result<WorkResponse>> + Send + use<R>> {
        let Some(Frame::Attach(attach)) = first.frame else {
            return Err(Error::invalid("attach", "send Attach first"));
        };
        let services = self.offered(&caller, &attach).map_err(|error| error.at("attach"))?;
        let slots = Some(attach.max_in_flight).filter(|&slots| slots > 0);
        let attachment = self.attach_as(
            caller,
            services,
            slots.unwrap_or(DEFAULT_IN_FLIGHT).min(MAX_IN_FLIGHT) as usize,
        );
        let worker = attachment.clone();
        let (mut ending, mut ended) = oneshot::channel();
        tasks.spawn(async move {
            let result = tokio::select! {
                // Outcomes that have arrived count even if the call has just ended.
                biased;
                result = read(&attachment, rest) => result,
                () = ending.closed() => Ok(()),
            };
            // Sent before the attachment is dropped, which is what ends the responses.
            let _ = ending.send(result);
        });
        Ok(try_stream! {
            while let Some(invocations) = worker.next(FRAME_BYTES).await {
                yield WorkResponse { invocations };
            }
            ended.try_recv().unwrap_or(Ok(()))?;
        })
    }

    fn offered(&self, caller: &Caller, attach: &Attach) -> Result<Vec<Arc<str>>> {
        if !(1..=MAX_SERVICES).contains(&attach.services.len()) {
            return Err(Error::invalid("services", format!("give 1 to {MAX_SERVICES} services")));
        }
        for (index, name) in attach.services.iter().enumerate() {
            let field = format!("services[{index}]");
            check_name(name).map_err(|error| error.at(&field))?;
            caller.check(Right::Receive, Thing::Service(name)).map_err(|error| error.at(&field))?;
            if self.access.get(name).is_some_and(|access| access.has_endpoint) {
                let message =
                    format!("a configured endpoint serves {name}; remove it to use workers");
                return Err(Reason::WrongState.because(message).at(field));
            }
        }
        let distinct: BTreeSet<&str> = attach.services.iter().map(String::as_str).collect();
        Ok(distinct.into_iter().map(Arc::from).collect())
    }
}

async fn read(
    worker: &Worker,
    mut requests: impl Stream<Item = Result<WorkRequest>> + Unpin,
) -> Result<()> {
    while let Some(request) = requests.next().await.transpose()? {
        match request.frame {
            Some(Frame::Outcomes(frame)) => worker.report(frame.outcomes)?,
            Some(Frame::Drain(_)) => worker.leave(),
            _ => return Err(Error::invalid("frame", "after Attach, send only Outcomes and Drain")),
        }
    }
    Ok(())
}
