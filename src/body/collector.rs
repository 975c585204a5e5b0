//! Deletes the bodies that nobody needs, and ends the uploads that nobody continues.

use std::{mem::discriminant, sync::Arc, time::Duration};

use futures_util::{StreamExt, stream};
use tokio_util::sync::CancellationToken;

use super::{
    Bodies, BodyStore, Key, Shelf,
    claims::Claim,
    holds::{Chore, Pin},
    record::{BodyRecord, Progress, Publication, Stage, UploadRecord},
};
use crate::{error::Result, message::time};

/// How long an upload id lasts from its last use.
pub(super) const UPLOAD_LIFETIME: Duration = Duration::from_secs(24 * 3600);
/// How long a broken live upload may take to resume.
pub(super) const LIVE_SILENCE: Duration = Duration::from_secs(10 * 60);
/// How soon a sweep makes up for a chore that failed.
const RETRY_DELAY: Duration = Duration::from_secs(60);
const CHORES_AT_ONCE: usize = 8;
const RECHECK_DELAY: Duration = Duration::from_secs(1);

impl Bodies {
    /// Collects and sweeps until `stop`. Then it ends the running uploads, and returns once what
    /// they received is durable.
    pub async fn run(self: Arc<Self>, stop: CancellationToken) {
        self.sweep_soon();
        stop.run_until_cancelled(async {
            loop {
                let mut due = self.holds.due_chores().await;
                due.sort_unstable();
                // Chores of one kind are for different keys, so they cannot disturb each other.
                while let Some(kind) = due.first().map(discriminant) {
                    let alike = due.partition_point(|chore| discriminant(chore) == kind);
                    let alike = stream::iter(due.drain(..alike));
                    alike.for_each_concurrent(CHORES_AT_ONCE, |chore| self.attempt(chore)).await;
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

    async fn attempt(&self, chore: Chore) {
        if let Err(error) = self.perform(chore, time::now_millis()).await {
            tracing::warn!(%error, "body clean-up failed; the next sweep tries again");
            self.holds.plan(Chore::Sweep, RETRY_DELAY);
        }
    }

    async fn perform(&self, chore: Chore, now_millis: i64) -> Result<()> {
        match chore {
            Chore::Released(body) => {
                if !self.collect(body, now_millis).await? {
                    self.holds.plan(Chore::Recheck(body), RECHECK_DELAY);
                }
                Ok(())
            }
            Chore::Recheck(body) => self.collect(body, now_millis).await.map(drop),
            Chore::Upload(key) => self.review(key, now_millis).await,
            Chore::Sweep => {
                self.holds.plan(Chore::Sweep, self.pace.sweep_interval);
                self.sweep(now_millis).await
            }
        }
    }

    /// Goes on past a failure, and reports the first.
    pub(crate) async fn sweep(&self, now_millis: i64) -> Result<()> {
        if let Some(references) = &self.references
            && !references.objects.reach(false).await?
        {
            return Ok(());
        }
        let mut outcome = Ok(());
        for key in self.store.list(Shelf::Uploads).await? {
            outcome = outcome.and(self.review(key, now_millis).await);
        }
        let bodies = match &self.references {
            Some(references) => self.doubtful_bodies(references, now_millis).await?,
            None => self.store.list(Shelf::Bodies).await?,
        };
        for body in bodies {
            outcome = outcome.and(self.collect(body, now_millis).await.map(drop));
        }
        outcome
    }

    /// Deletes a body if nothing needs it, and says whether that settles it.
    async fn collect(&self, body: Key, now_millis: i64) -> Result<bool> {
        if let Some(references) = &self.references {
            return self.collect_shared(references, body, now_millis).await.map(|()| true);
        }
        if !self.holds.begin_check(body) {
            return Ok(false);
        }
        if self.holds.was_delivered(body) && !self.note_delivery(body).await? {
            return Ok(false);
        }
        let needed = self.is_held(body).await? || self.unfinished_upload(body).await?.is_some();
        let unwanted = self.holds.end_check(body) && !needed;
        if unwanted {
            self.store.remove(Shelf::Bodies, body).await?;
        }
        Ok(unwanted)
    }

    pub(super) async fn is_held(&self, body: Key) -> Result<bool> {
        let id = body.to_string();
        for holder in &self.holders {
            if holder.needs_body(&id).await? {
                return Ok(true);
            }
        }
        Ok(false)
    }

    async fn unfinished_upload(&self, body: Key) -> Result<Option<(Key, UploadRecord)>> {
        let Some(record) = self.store.load_intact::<BodyRecord>(body).await? else {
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
            self.store.save(key, &upload).await?;
        }
        Ok(true)
    }

    /// Discards an upload whose time is up.
    async fn review(&self, key: Key, now_millis: i64) -> Result<()> {
        let Some(claim) = self.claims.take_idle(key) else {
            return Ok(());
        };
        let view = self.store.view();
        let Some(upload) = view.load_intact::<UploadRecord>(key).await? else {
            return view.remove(Shelf::Uploads, key).await;
        };
        let body = upload.body()?;
        let record = match upload.whole {
            Some(_) => None,
            None => view.load_intact::<BodyRecord>(body).await?,
        };
        let used = upload.used_millis.max(record.as_ref().map_or(0, |record| record.used_millis));
        let partial = record.is_some_and(|record| record.progress().stage != Stage::Complete);
        let awaited = upload.live && partial;
        let deadline = match awaited {
            // The sender could not resume while the server was down.
            true => used.max(self.start_millis) + LIVE_SILENCE.as_millis() as i64,
            false => used + UPLOAD_LIFETIME.as_millis() as i64,
        };
        if now_millis >= deadline {
            return self.discard(&*view, &self.holds.pin(body), Some(&claim), partial).await;
        }
        if awaited {
            let left = Duration::from_millis(deadline.abs_diff(now_millis));
            self.holds.plan(Chore::Upload(key), left);
        }
        Ok(())
    }

    /// Forgets an upload, which leaves its body to the collector. If the body is `partial`, its
    /// readers are told that the rest will not come.
    pub(super) async fn discard(
        &self,
        view: &dyn BodyStore,
        pin: &Pin,
        claim: Option<&Claim>,
        partial: bool,
    ) -> Result<()> {
        // This fails if the upload has moved on at another server, which then keeps it.
        if partial && self.is_shared() {
            self.abort(view, pin.body).await?;
        }
        // This works on a full disk, and there alone makes a growing body count as aborted.
        if let Some(claim) = claim {
            view.remove(Shelf::Uploads, claim.key).await?;
        }
        if partial && !self.is_shared() {
            pin.show(Progress { stage: Stage::Aborted, ..Progress::default() });
            view.append(pin.body, 0).await?;
        }
        Ok(())
    }
}
