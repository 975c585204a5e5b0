//! Deletes the bodies that nobody needs, and ends the uploads that nobody continues.

use std::{sync::Arc, time::Duration};

use tokio_util::sync::CancellationToken;

use super::{
    Bodies, Key, Shelf,
    claims::Claim,
    holds::{Chore, Pin},
    record::{BodyRecord, Progress, Publication, Stage, UploadRecord},
};
use crate::{error::Result, message::time};

/// How long an upload id lasts from its last use.
pub(super) const UPLOAD_LIFETIME: Duration = Duration::from_secs(24 * 3600);
/// How long a broken live upload may take to resume.
pub(super) const LIVE_SILENCE: Duration = Duration::from_secs(10 * 60);
const SWEEP_INTERVAL: Duration = Duration::from_secs(5 * 60);
const RECHECK_DELAY: Duration = Duration::from_secs(1);

impl Bodies {
    /// Collects and sweeps until `stop`. Then it ends the running uploads, and returns once what
    /// they received is durable.
    pub async fn run(self: Arc<Self>, stop: CancellationToken) {
        self.sweep_soon();
        stop.run_until_cancelled(async {
            loop {
                for chore in self.holds.due_chores().await {
                    if let Err(error) = self.perform(chore).await {
                        tracing::warn!(%error, "body clean-up failed; the next sweep tries again");
                    }
                }
            }
        })
        .await;
        self.stopping.cancel();
        self.sessions.close();
        self.sessions.wait().await;
    }

    /// Asks for a look at every body and upload, as after a purge.
    pub fn sweep_soon(&self) {
        self.holds.plan(Chore::Sweep, Duration::ZERO);
    }

    async fn perform(&self, chore: Chore) -> Result<()> {
        match chore {
            Chore::Released(body) => {
                if !self.collect(body).await? {
                    self.holds.plan(Chore::Recheck(body), RECHECK_DELAY);
                }
                Ok(())
            }
            Chore::Recheck(body) => self.collect(body).await.map(drop),
            Chore::Upload(key) => self.review(key, time::now_millis()).await,
            Chore::Sweep => {
                self.holds.plan(Chore::Sweep, SWEEP_INTERVAL);
                self.sweep(time::now_millis()).await
            }
        }
    }

    /// Goes on past a failure, and reports the first.
    pub(crate) async fn sweep(&self, now_millis: i64) -> Result<()> {
        let mut outcome = Ok(());
        for key in self.store.list(Shelf::Uploads).await? {
            outcome = outcome.and(self.review(key, now_millis).await);
        }
        for body in self.store.list(Shelf::Bodies).await? {
            outcome = outcome.and(self.collect(body).await.map(drop));
        }
        outcome
    }

    /// Deletes a body if nothing needs it, and says whether it did.
    async fn collect(&self, body: Key) -> Result<bool> {
        if !self.holds.begin_check(body) {
            return Ok(false);
        }
        if self.holds.was_delivered(body) && !self.note_delivery(body).await? {
            return Ok(false);
        }
        let needed = self.is_needed(body).await?;
        let unwanted = self.holds.end_check(body) && !needed;
        if unwanted {
            self.store.remove(Shelf::Bodies, body).await?;
        }
        Ok(unwanted)
    }

    async fn is_needed(&self, body: Key) -> Result<bool> {
        let id = body.to_string();
        for holder in &self.holders {
            if holder.needs_body(&id).await? {
                return Ok(true);
            }
        }
        Ok(self.unfinished_upload(body).await?.is_some())
    }

    async fn unfinished_upload(&self, body: Key) -> Result<Option<(Key, UploadRecord)>> {
        let Some(record) = self.load_intact::<BodyRecord>(body).await? else {
            return Ok(None);
        };
        let upload = self.upload_of(body, &record).await?;
        Ok(upload.filter(|(_, upload)| upload.finished().is_none()))
    }

    /// Settles an upload's doubt about its send before the proof, a delivery, is forgotten.
    /// `false` if the upload is busy.
    async fn note_delivery(&self, body: Key) -> Result<bool> {
        let in_doubt = async || {
            let upload = self.unfinished_upload(body).await?;
            Result::<_>::Ok(upload.filter(|(_, u)| u.publication() == Publication::InDoubt))
        };
        let Some((key, _)) = in_doubt().await? else {
            return Ok(true);
        };
        let Some(_claim) = self.claims.take_idle(key) else {
            return Ok(false);
        };
        if let Some((_, mut upload)) = in_doubt().await? {
            upload.set_publication(Publication::Sent);
            self.save(key, &upload).await?;
        }
        Ok(true)
    }

    /// Discards an upload whose time is up.
    async fn review(&self, key: Key, now_millis: i64) -> Result<()> {
        let Some(claim) = self.claims.take_idle(key) else {
            return Ok(());
        };
        let Some(upload) = self.load_intact::<UploadRecord>(key).await? else {
            return self.store.remove(Shelf::Uploads, key).await;
        };
        let body = upload.body()?;
        let record = self.load_intact::<BodyRecord>(body).await?;
        let used = upload.used_millis.max(record.as_ref().map_or(0, |record| record.used_millis));
        let awaited =
            upload.live && record.is_some_and(|record| record.progress().stage != Stage::Complete);
        let deadline = match awaited {
            // The sender could not resume while the server was down.
            true => used.max(self.start_millis) + LIVE_SILENCE.as_millis() as i64,
            false => used + UPLOAD_LIFETIME.as_millis() as i64,
        };
        if now_millis >= deadline {
            return self.discard(&self.holds.pin(body), Some(&claim), awaited).await;
        }
        if awaited {
            let left = Duration::from_millis(deadline.abs_diff(now_millis));
            self.holds.plan(Chore::Upload(key), left);
        }
        Ok(())
    }

    /// Forgets an upload, which leaves its body to the collector. If readers may be `awaiting` the
    /// rest, they are told that it will not come.
    pub(super) async fn discard(
        &self,
        pin: &Pin,
        claim: Option<&Claim>,
        awaiting: bool,
    ) -> Result<()> {
        // First, since this works on a full disk, and alone makes a growing body count as aborted.
        if let Some(claim) = claim {
            self.store.remove(Shelf::Uploads, claim.key).await?;
        }
        if awaiting {
            pin.show(Progress { stage: Stage::Aborted, ..Progress::default() });
            self.store.append(pin.body, 0).await?;
        }
        Ok(())
    }
}
