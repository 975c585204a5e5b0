//! Letting a service read a delivery as a stream, and ask for more time.

use std::{sync::Arc, time::Duration};

use async_trait::async_trait;

use super::{Engine, dispatch::DELIVERIES_IN_A_RUN};
use crate::{
    error::{Error, Result},
    receiver::{
        stale,
        stream::{Loan, StreamLease},
    },
    trigger::handle::{Command, Handle},
};

/// Keeps a run from timing out while its service is reading.
struct Reader {
    handle: Arc<Handle>,
    number: u64,
}

impl Engine {
    pub(super) fn lend(&mut self, number: u64) -> Result<Loan> {
        let run = self.runs.get_mut(number / DELIVERIES_IN_A_RUN).ok_or_else(stale)?;
        let mut parts = run.jobs.iter().flat_map(|job| job.parts().map(move |part| (job, part)));
        let (job, part) = parts.nth((number % DELIVERIES_IN_A_RUN) as usize).ok_or_else(stale)?;
        let handle = self.clerk.handle.clone();
        Ok(Loan {
            message: part.message.clone(),
            connection: job.feed.connection().clone(),
            destination: part.origin.destination.clone(),
            ack_id: handle.lender.ack_id(number),
            delivery_count: part.delivery_count,
            lease: Box::new(Reader { handle, number }),
        })
    }

    pub(super) fn service_of(&mut self, number: u64) -> Result<Arc<str>> {
        Ok(self.runs.get_mut(number / DELIVERIES_IN_A_RUN).ok_or_else(stale)?.service.clone())
    }

    pub(super) fn extend(&mut self, number: u64, lease: Option<Duration>) -> Result<()> {
        let until = self.now + lease.unwrap_or(self.plan.handler_timeout);
        let run = self.runs.renew(number / DELIVERIES_IN_A_RUN, until).ok_or_else(stale)?;
        run.extended_to = Some(until);
        Ok(())
    }

    /// Restarts the handler timeout, unless the service has asked for longer.
    pub(super) fn note_reading(&mut self, number: u64) {
        let (run, until) = (number / DELIVERIES_IN_A_RUN, self.now + self.plan.handler_timeout);
        let asked = self.runs.get_mut(run).and_then(|run| run.extended_to);
        self.runs.renew(run, asked.map_or(until, |asked| asked.max(until)));
    }
}

#[async_trait]
impl StreamLease for Reader {
    fn progress(&mut self) -> Result<()> {
        self.handle.commands.send(Command::Reading(self.number)).map_err(|_| stale())
    }

    /// Only the outcome settles the delivery.
    async fn end(&mut self, _failure: Option<&Error>, _close: bool) -> Result<()> {
        Ok(())
    }
}
