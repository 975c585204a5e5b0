//! The I/O of sending a batch of jobs to a rule's destination.

use std::sync::Arc;

use futures_util::{TryStreamExt, future::try_join_all};

use super::{clerk::Clerk, job::Job};
use crate::{
    connection::Connection,
    error::{Confirmation, Error, Reason, Result},
    message::{MAX_SENT_BODY, Manifest, Message, dead_letter::Cause},
    producer::body_frames,
    proto::{DeadLetterReason, send_stream_request::Open},
    telemetry::Watch,
    trigger::{history::digest, target::Target},
};

/// What became of one job's send.
#[derive(Clone)]
pub enum Fate {
    Confirmed,
    /// Trying again cannot help.
    Refused(Cause),
    /// It is a live upload that its sender gave up, or a file that has changed.
    Aborted,
    /// It may have arrived.
    Unknown,
    Unsent,
}

pub struct Report {
    /// One for each job.
    pub fates: Vec<Fate>,
    /// What cut the batch short.
    pub outage: Option<Error>,
}

impl Clerk {
    /// Sends the jobs in order, and stops at the first failure that may pass. `counts` are the
    /// broker's records of their delivery, where duplicate detection depends on those.
    pub async fn deliver(
        &self,
        target: &Target,
        jobs: &Vec<Box<Job>>,
        counts: Vec<Confirmation>,
    ) -> Report {
        let mut fates = vec![Fate::Unsent; jobs.len()];
        let sending = async {
            try_join_all(counts).await?;
            if !self.start(std::slice::from_ref(jobs)).await {
                return Err(Reason::StoreUnavailable.because("this replica has lost its lease"));
            }
            self.send_in_order(target, jobs, &mut fates).await
        };
        let outage = sending.await.err();
        Report { fates, outage }
    }

    async fn send_in_order(
        &self,
        target: &Target,
        jobs: &[Box<Job>],
        fates: &mut [Fate],
    ) -> Result<()> {
        let way = target.connection.way_to(&target.destination);
        let is_large = |index: &usize| jobs[*index].part.message.needs_stream();
        let all: Vec<_> = (0..jobs.len()).collect();
        let runs = all.chunk_by(|a, b| !is_large(a) && !is_large(b));
        let mut stack: Vec<_> = runs.rev().map(<[_]>::to_vec).collect();
        while let Some(mut run) = stack.pop() {
            if is_large(&run[0]) {
                let fate = &mut fates[run[0]];
                self.copy(way, target, &jobs[run[0]], fate).await?;
                continue;
            }
            let messages: Vec<_> =
                run.iter().map(|&index| outgoing(&jobs[index], target, way)).collect();
            let watch = Watch::own(way, &target.destination, messages.iter());
            let sending = self.context.producer.send(way, &target.destination, messages);
            let sent = watch.over(async { sending.await?.await.map(drop) }).await;
            let mut outage = Ok(());
            for (&index, result) in run.iter().zip(Error::each(sent, run.len())) {
                outage = outage.and(judge(result, target, &mut fates[index]));
            }
            // One message can have a whole batch refused, so a refusal counts only when it is alone.
            if run.len() > 1 {
                run.retain(|&index| matches!(fates[index], Fate::Refused(_)));
                run.iter().for_each(|&index| fates[index] = Fate::Unsent);
                let later = run.split_off(run.len() / 2);
                stack.extend([later, run].into_iter().filter(|half| !half.is_empty()));
            }
            outage?;
        }
        Ok(())
    }

    /// Streams a body to the target. A long copy that breaks off is resumed by the next attempt.
    async fn copy(
        &self,
        way: &Arc<Connection>,
        target: &Target,
        job: &Job,
        fate: &mut Fate,
    ) -> Result<()> {
        let (producer, source) = (&self.context.producer, &job.part.message);
        let size = Manifest::of(source).map_or(Some(source.body.len() as u64), |body| body.size);
        let (mut upload_id, mut offset) = (String::new(), Some(0));
        if way.bodies.is_some() && size.is_none_or(|size| size > MAX_SENT_BODY as u64) {
            let job_id = self.handle.lender.ack_id(job.seat.number);
            upload_id = digest([&*job_id, &*target.label]);
            offset = producer.resume_point(way, &upload_id).await?;
        }
        let Some(offset) = offset else { return judge(Ok(()), target, fate) };
        let message = Some(Message { body: Default::default(), ..outgoing(job, target, way) });
        let watch = Watch::own(way, &target.destination, message.iter()).untimed();
        let destination = target.destination.to_string();
        let open = Open { destination, message, upload_id, ..Default::default() };
        let (bodies, budget) = (job.feed.connection().bodies.clone(), self.context.budget.clone());
        let mut unreadable = None;
        let frames = body_frames(bodies, budget, source.clone(), offset)
            .inspect_err(|error| unreadable = Some(error.clone()));
        let sent = watch.over(producer.upload(way, open, frames)).await.map(drop);
        let Some(error) = unreadable else { return judge(sent, target, fate) };
        *fate = match error.reason() {
            Reason::BodyLost => {
                Fate::Refused(Cause::new(DeadLetterReason::BodyLost, &error.to_string()))
            }
            Reason::UploadAborted => Fate::Aborted,
            _ => return Err(error),
        };
        Ok(())
    }
}

/// Notes a send's result, and returns a failure that may pass.
fn judge(sent: Result<()>, target: &Target, fate: &mut Fate) -> Result<()> {
    match sent.map_err(Error::lasting) {
        Ok(()) => *fate = Fate::Confirmed,
        Err(error) if error.reason().is_refusal() => {
            let error = format!("cannot send to {}: {error}", target.label);
            *fate = Fate::Refused(Cause::new(DeadLetterReason::Refused, &error));
        }
        Err(error) => {
            if matches!(error.reason(), Reason::OutcomeUnknown | Reason::Internal) {
                *fate = Fate::Unknown;
            }
            return Err(error);
        }
    }
    Ok(())
}

fn outgoing(job: &Job, target: &Target, way: &Connection) -> Message {
    let mut message = job.part.message.clone();
    if !message.reply_to.is_empty() && !target.passes_reply_to(job.feed.connection()) {
        message.reply_to.clear();
    }
    message.remove_reserved();
    // Its source has held it back already.
    message.delivery_time.take_if(|_| !way.provider.capabilities().delays);
    message
}
