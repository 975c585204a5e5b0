//! Keeping and deleting bodies in a store that other servers use too.
//!
//! They cannot see this server's holds, and no broker says which manifests it has. So a complete
//! body lives by its [references](super::references), and a growing one by its writer's heartbeat.

use std::{sync::Arc, time::Duration};

use super::{
    Bodies, BodyHold, BodyHolder, BodyStore, Key, Pace, Shelf,
    collector::LIVE_SILENCE,
    holds::Chore,
    layout::{self, Layout},
    objects::Objects,
    record::{BodyRecord, Progress, Stage},
    references::{Reference, References},
};
use crate::{
    budget::Budget,
    error::{Reason, Result},
    message::{Manifest, time},
};

pub const DEFAULT_GRACE: Duration = Duration::from_secs(15 * 60);

/// How a server takes part in a shared store.
pub struct Sharing {
    /// The same after a restart, and never that of another [`Bodies`] that is running.
    pub server: String,
    /// How long a body outlasts its last reference. A broker that crashes may deliver a message
    /// again that it had confirmed as acknowledged.
    pub grace: Duration,
}

impl Bodies {
    /// It does not wait for the store, which may be away.
    pub fn shared(
        objects: Arc<dyn Objects>,
        Sharing { server, grace }: Sharing,
        holders: Vec<Arc<dyn BodyHolder>>,
        budget: Budget,
    ) -> Arc<Self> {
        let store = Arc::new(Layout::new(objects.clone()));
        let references = References { objects, server: Key::digest(&[server.as_bytes()]), grace };
        let local = Self::unshared(store, holders, budget);
        Arc::new(Self { references: Some(references), pace: Pace::SHARED, ..local })
    }

    pub fn is_shared(&self) -> bool {
        self.references.is_some()
    }

    /// A [hold](Self::hold) that other servers respect too. It carries on for as long as one of
    /// this server's holders needs the body.
    pub async fn keep(self: &Arc<Self>, manifest: &Manifest) -> Result<BodyHold> {
        let hold = self.hold(manifest);
        if let Some((_, body)) = self.referable(manifest).await? {
            self.keep_pinned(body).await?;
        }
        Ok(hold)
    }

    /// The manifest for one more copy of a message, which keeps the body until the copy is
    /// [released](Self::release) or, with a `retention`, for that long. `None` if the body is not
    /// in this store.
    pub async fn refer(
        &self,
        manifest: &Manifest,
        retention: Option<Duration>,
    ) -> Result<Option<Manifest>> {
        let Some((references, body)) = self.referable(manifest).await? else {
            return Ok(None);
        };
        let key = Key::random();
        let reference = retention.map_or(Reference::Copy(key), Reference::lasting);
        references.add(body, &reference).await?;
        self.recheck_at(body, Reference::last_end(&[reference]), time::now_millis());
        let reference = if retention.is_none() { key.to_string() } else { String::new() };
        Ok(Some(Manifest { reference, ..manifest.clone() }))
    }

    /// Says that a copy will never be delivered again.
    pub async fn release(&self, manifest: &Manifest) -> Result<()> {
        if let Some(copy) = Key::parse(&manifest.reference).map(Reference::Copy)
            && let Some((references, body)) = self.referable(manifest).await?
        {
            let end = references.end(body, &copy).await?;
            self.recheck_at(body, end, time::now_millis());
        }
        Ok(())
    }

    /// Undoes the release of a copy that was delivered again after all.
    pub async fn restore(&self, manifest: &Manifest) -> Result<()> {
        if let Some(copy) = Key::parse(&manifest.reference).map(Reference::Copy)
            && let Some((references, body)) = self.referable(manifest).await?
            && !references.has(body, &copy).await?
        {
            references.add(body, &copy).await?;
        }
        Ok(())
    }

    async fn referable(&self, manifest: &Manifest) -> Result<Option<(&References, Key)>> {
        let (Some(references), Ok(body)) = (&self.references, super::key_in(manifest)) else {
            return Ok(None);
        };
        Ok(self.is_named_by(manifest).await?.then_some((references, body)))
    }

    /// Shows other servers that a body is pinned here.
    pub(super) async fn keep_pinned(&self, body: Key) -> Result<()> {
        let Some(references) = &self.references else {
            return Ok(());
        };
        let own = Reference::Server { server: references.server, serial: Key::random() };
        references.add(body, &own).await
    }

    /// Ends a growing body for good, unless it has changed since `view` saw it.
    pub(super) async fn abort(&self, view: &dyn BodyStore, body: Key) -> Result<()> {
        let aborted = Progress { stage: Stage::Aborted, ..Progress::default() };
        self.commit(view, &self.holds.pin(body), None, aborted).await?;
        match &self.references {
            Some(references) => layout::clear_parts(&*references.objects, body).await,
            None => Ok(()),
        }
    }

    /// A body's record, after aborting it if its writer has gone and nobody may resume it. Silence
    /// alone proves nothing: only the abort keeps a writer that was cut off from finishing.
    pub(super) async fn settled_record(
        &self,
        body: Key,
        now_millis: i64,
    ) -> Result<Option<BodyRecord>> {
        let view = self.store.view();
        let Some(record) = view.load::<BodyRecord>(body).await? else {
            return Ok(None);
        };
        let silence = now_millis - record.used_millis.max(self.start_millis);
        if record.progress().stage != Stage::Growing
            || silence < LIVE_SILENCE.as_millis() as i64
            || self.upload_of(body, &record).await?.is_some_and(|(_, upload)| !upload.live)
        {
            return Ok(Some(record));
        }
        match self.abort(&*view, body).await {
            Err(error) if error.reason() != Reason::Superseded => Err(error),
            _ => view.load(body).await,
        }
    }

    /// The bodies that a sweep should look at, from two listings in all.
    pub(super) async fn doubtful_bodies(
        &self,
        references: &References,
        now_millis: i64,
    ) -> Result<Vec<Key>> {
        let mut all = references.all().await?;
        for body in self.store.list(Shelf::Bodies).await? {
            all.entry(body).or_default();
        }
        all.retain(|&body, found| {
            found.iter().any(|reference| references.is_own(reference))
                || !self.recheck_at(body, Reference::last_end(found), now_millis)
        });
        Ok(all.into_keys().collect())
    }

    /// Lets go of a body that this server no longer needs, and deletes it if nobody does.
    pub(super) async fn collect_shared(
        &self,
        references: &References,
        body: Key,
        now_millis: i64,
    ) -> Result<()> {
        // Listed before the check, so that a reference from a newer pin is not among them.
        let listed = references.of(body).await;
        if !self.holds.begin_check(body) {
            return Ok(());
        }
        let needed = self.is_held(body).await?;
        if !self.holds.end_check(body) || needed {
            return Ok(());
        }
        let mut listed = listed?;
        for own in listed.iter_mut().filter(|reference| references.is_own(reference)) {
            *own = Reference::Until(references.end(body, own).await?);
        }
        if self.recheck_at(body, Reference::last_end(&listed), now_millis)
            || self.is_being_written(body, now_millis).await?
        {
            return Ok(());
        }
        let listed = references.of(body).await?;
        if self.recheck_at(body, Reference::last_end(&listed), now_millis) {
            return Ok(());
        }
        self.store.remove(Shelf::Bodies, body).await?;
        for lapsed in &listed {
            references.remove(body, lapsed).await?;
        }
        Ok(())
    }

    async fn is_being_written(&self, body: Key, now_millis: i64) -> Result<bool> {
        let record = match self.settled_record(body, now_millis).await {
            Err(error) if error.reason() == Reason::BodyLost => None,
            record => record?,
        };
        let Some(record) = record else {
            return Ok(false);
        };
        let unfinished = self.upload_of(body, &record).await?;
        let unfinished = unfinished.is_some_and(|(_, upload)| upload.finished().is_none());
        Ok(unfinished || record.progress().stage == Stage::Growing)
    }

    /// Whether `end` is still to come. The collector then looks again, unless a sweep comes first.
    fn recheck_at(&self, body: Key, end: i64, now_millis: i64) -> bool {
        let left = Duration::from_millis(end.saturating_sub(now_millis).max(0) as u64);
        if !left.is_zero() && left <= self.pace.sweep_interval {
            self.holds.plan(Chore::Recheck(body), left);
        }
        !left.is_zero()
    }
}
