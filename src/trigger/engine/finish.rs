//! Making a job's start and end durable.
//!
//! The order is what makes a crash safe: sends and dead letters first, then the history and the
//! join, and the acknowledgement last.

use std::sync::Arc;

use futures_util::future::try_join_all;

use super::{
    Feed,
    claims::term_of,
    clerk::Clerk,
    job::{Ending, Job, Step},
};
use crate::{
    backoff,
    body::BodyHold,
    connection::Connection,
    error::{Error, Result},
    message::{Destination, Message, time},
    proto::{DeadLetterReason, Outgoing},
    state::{Change, Mark, OpenJoin},
    telemetry::Watch,
};

/// An outcome's messages, checked.
struct Staged {
    sends: Vec<Addressed>,
    _holds: Vec<BodyHold>,
}

type Addressed = (Arc<Connection>, Destination, Message);

fn same_way(a: &Addressed, b: &Addressed) -> bool {
    Arc::ptr_eq(&a.0, &b.0) && a.1 == b.1
}

fn watch(batch: &[Addressed]) -> Watch {
    let (connection, to, _) = &batch[0];
    Watch::own(connection, to, batch.iter().map(|(.., message)| message))
}

impl Clerk {
    /// Records that the jobs are about to run, and tells whether they may.
    pub async fn start(&self, batches: &[Vec<Box<Job>>]) -> bool {
        let (mut changes, now) = (Vec::new(), time::now_millis());
        for job in batches.iter().flatten() {
            changes.extend(self.mark(job, Some(Mark::Started), now));
            changes.extend(self.xor_join(job).map(|(key, join)| self.rewrite(key, join.clone())));
        }
        match term_of(batches.iter().flatten()) {
            None => self.commit(changes, None).await,
            term => self.while_leased(self.commit(changes, term)).await == Some(true),
        }
    }

    /// Records that a job's run is known to have had no effect. If this write is lost, the message
    /// is in doubt after a crash, which is safe.
    pub fn unstart(&self, job: &Job) {
        if let Some(change) = self.mark(job, None, 0) {
            drop(match self.handle.shared.as_ref().zip(job.term()) {
                Some((store, term)) => store.commit_in(term, vec![change]),
                None => self.handle.state.commit(&[change]),
            });
        }
    }

    /// Does all that the jobs' endings need before their acknowledgement, and tells whether it could.
    pub async fn finish(&self, jobs: &[Box<Job>]) -> bool {
        let (mut changes, mut holds, now) = (Vec::new(), Vec::new(), time::now_millis());
        for together in jobs.chunk_by(|a, b| Arc::ptr_eq(a.feed.connection(), b.feed.connection()))
        {
            let mut letters = Vec::new();
            for job in together {
                let Step::End(ending) = &job.step else { continue };
                if let Ending::Dead(cause) = ending {
                    letters.extend(job.parts().map(|part| part.dead_letter(cause)));
                }
                let mut join = self.end_join(job, ending);
                if let Some(Change::Join { part: Some(part), .. }) = &mut join
                    && part.message.needs_stream()
                {
                    let keep = || job.feed.connection().keep_body(job.part.message.clone());
                    let (message, hold) = self.insist(keep).await;
                    part.message = message;
                    holds.extend(hold);
                }
                self.end_history(job, ending, now, &mut changes);
                changes.extend(join);
            }
            self.send_dead_letters(together[0].feed.connection(), letters).await;
        }
        let committed = self.commit(changes, term_of(jobs)).await;
        drop(holds);
        committed
    }

    /// Sends a successful outcome's messages; on a transacted connection, together with the
    /// job's acknowledgement.
    pub async fn send(
        &self,
        feed: &Feed,
        job: Option<&mut Box<Job>>,
        sends: Vec<Outgoing>,
    ) -> Result<()> {
        let own = feed.connection();
        let report = |error: &Error| self.handle.note_error(&error.to_string());
        let staged = backoff::persist(|| self.stage(own, &sends), report).await?;
        if own.transacted {
            let watches: Vec<_> = staged.sends.chunk_by(same_way).map(watch).collect();
            let sends = staged.sends.iter().map(|(_, to, message)| (to.clone(), message.clone()));
            let ticket = job.and_then(|job| job.ticket.take());
            let committed = feed.receiver.commit(ticket.as_slice(), sends.collect()).await;
            watches.into_iter().for_each(|watch| watch.end(committed.as_ref().err()));
            return committed;
        }
        let batches = staged.sends.chunk_by(same_way).map(|batch| {
            let (connection, to, _) = &batch[0];
            let messages = || batch.iter().map(|(.., message)| message.clone()).collect();
            watch(batch)
                .over(backoff::persist(move || connection.provider.send(to, messages()), report))
        });
        try_join_all(batches.collect::<Vec<_>>()).await.map(drop)
    }

    async fn stage(&self, own: &Arc<Connection>, sends: &[Outgoing]) -> Result<Staged> {
        let mut staged = Staged { sends: Vec::with_capacity(sends.len()), _holds: Vec::new() };
        for (index, send) in sends.iter().enumerate() {
            let one = async {
                let connection = match send.connection.as_str() {
                    "" if own.check_takes_sends().is_ok() => own,
                    name => self.context.connections.get(name)?,
                };
                if own.transacted && !Arc::ptr_eq(connection, own) {
                    let message = "a transacted trigger sends only on its own connection";
                    return Err(Error::invalid("connection", message));
                }
                let to = Destination::parse_field(&send.destination)?;
                let (connection, message) = (connection.way_to(&to), send.message.clone());
                let message =
                    message.ok_or_else(|| Error::invalid("message", "give the message"))?;
                let one = self.context.producer.stage(connection, &to, vec![message]).await?;
                staged
                    .sends
                    .extend(one.messages.into_iter().map(|m| (connection.clone(), to.clone(), m)));
                staged._holds.extend(one.holds);
                Ok(())
            };
            one.await.map_err(|error| error.at(format!("sends[{index}]")))?;
        }
        Ok(staged)
    }

    fn end_history(&self, job: &Job, ending: &Ending, now: i64, changes: &mut Vec<Change>) {
        let mark = match ending {
            Ending::Duplicate => return,
            Ending::Dead(cause) => match cause.reason {
                DeadLetterReason::InDoubt | DeadLetterReason::DeliveryLimit => return,
                DeadLetterReason::RetriesExhausted | DeadLetterReason::Expired => None,
                _ => Some(Mark::Completed),
            },
            _ => Some(Mark::Completed),
        };
        let Some(change) = self.mark(job, mark, now) else { return };
        let original = job.guard.as_ref().and_then(|guard| guard.original_key.clone());
        if let (Some(key), Change::Mark { trigger, expires, .. }, Some(_)) =
            (original, &change, mark)
        {
            changes.push(Change::Mark { trigger: trigger.clone(), key, mark, expires: *expires });
        }
        changes.push(change);
    }

    fn end_join(&self, job: &Job, ending: &Ending) -> Option<Change> {
        if let Some((key, join)) = self.xor_join(job) {
            // A message that never ran leaves the join to the next.
            let ran = job.attempts > 0 || *ending == Ending::Resolved;
            return ran.then(|| {
                self.rewrite(key, OpenJoin { winner: Some(String::new()), ..join.clone() })
            });
        }
        let guard = job.guard.as_ref()?;
        let (trigger, key) = (self.name.clone(), guard.join_key.clone()?);
        if *ending == Ending::Stored {
            let part = Some(Box::new((&job.part).into()));
            return Some(Change::Join { trigger, key, join: guard.join.clone()?, part });
        }
        (!guard.parts.is_empty()).then_some(Change::CloseJoin { trigger, key })
    }

    fn mark(&self, job: &Job, mark: Option<Mark>, now: i64) -> Option<Change> {
        let key = job.guard.as_ref()?.history_key.clone()?;
        let expires = now + job.detection()?.ttl?.as_millis() as i64;
        Some(Change::Mark { trigger: self.name.clone(), key, mark, expires })
    }

    fn xor_join<'a>(&self, job: &'a Job) -> Option<(&'a String, &'a OpenJoin)> {
        let guard = job.guard.as_ref()?;
        guard.join_key.as_ref().zip(guard.join.as_ref().filter(|_| guard.is_xor()))
    }

    fn rewrite(&self, key: &str, join: OpenJoin) -> Change {
        Change::Join { trigger: self.name.clone(), key: key.to_owned(), join, part: None }
    }
}
