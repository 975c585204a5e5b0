//! One call's work on an upload: claim it, store its bytes, and send its message once.

use std::sync::Arc;

use tokio::sync::{mpsc, oneshot};
use tokio_util::sync::CancellationToken;

use super::{
    Appender, Bodies, BodyStore, Extent, Key, Shelf, UploadSpec,
    claims::Claim,
    collector::LIVE_SILENCE,
    holds::{Chore, Pin},
    lost, manifest,
    record::{BodyRecord, Progress, Publication, Stage, UploadRecord},
    writer::{self, Command, Finish},
};
use crate::{
    error::{Error, Reason, Result},
    message::{Manifest, Message, time},
    proto::SendStreamResponse,
};

type Commands = mpsc::UnboundedReceiver<Command>;

/// How often a call tries to take an upload from a server that is still writing to it.
const TAKEOVERS: usize = 20;

/// Where earlier calls left the body.
enum Start {
    Complete(Extent),
    Growing(Extent, Box<dyn Appender>),
}

pub(super) struct Session {
    bodies: Arc<Bodies>,
    store: Arc<dyn BodyStore>,
    identity: String,
    spec: UploadSpec,
    fence: CancellationToken,
    /// Without one, the upload has no name and its record is never saved.
    claim: Option<Claim>,
    pin: Pin,
    record: UploadRecord,
}

impl Session {
    /// Tells `opened` where the next byte goes, once it is ready for commands.
    pub async fn run(
        bodies: Arc<Bodies>,
        identity: String,
        spec: UploadSpec,
        opened: oneshot::Sender<u64>,
        commands: Commands,
    ) -> Result<SendStreamResponse> {
        let (mut session, start) = Self::open(bodies, &identity, spec).await?;
        let outcome = async { session.serve(start?, opened, commands).await }.await;
        // A finished upload stays finished: at worst, a repeated Finish has to ask the broker.
        if let Err(error) = session.close(outcome.as_ref().err()).await
            && error.reason() != Reason::Superseded
        {
            tracing::warn!(%error, "cannot record the end of an upload's call");
        }
        outcome
    }

    async fn open(
        bodies: Arc<Bodies>,
        identity: &str,
        mut spec: UploadSpec,
    ) -> Result<(Self, Result<Start>)> {
        let (fence, mut claim) = (bodies.stopping.child_token(), None);
        if let Some(name) = &spec.name {
            let taken = bodies.claims.take_over(name.key, &fence).await;
            claim = Some(taken.ok_or_else(|| fenced(&bodies))?);
        }
        let mut attempts = 1..TAKEOVERS;
        loop {
            let mut session =
                Self::load(bodies.clone(), identity, spec, fence.clone(), claim).await?;
            let start = session.recover().await;
            let raced = start.as_ref().is_err_and(|error| error.reason() == Reason::Superseded);
            if !raced || attempts.next().is_none() {
                return Ok((session, start));
            }
            (spec, claim) = (session.spec, session.claim);
        }
    }

    async fn load(
        bodies: Arc<Bodies>,
        identity: &str,
        spec: UploadSpec,
        fence: CancellationToken,
        claim: Option<Claim>,
    ) -> Result<Self> {
        let (store, identity) = (bodies.store.view(), identity.to_owned());
        let earlier = match &claim {
            Some(claim) => store.load_intact::<UploadRecord>(claim.key).await?,
            None => None,
        };
        let fingerprint = spec.fingerprint.to_string();
        let record = earlier.unwrap_or_else(|| UploadRecord {
            body: Key::random().to_string(),
            fingerprint: fingerprint.clone(),
            message_id: spec.message.id.clone(),
            send_time: spec.message.send_time,
            live: spec.live,
            ..UploadRecord::default()
        });
        if record.fingerprint != fingerprint {
            return Err(other_content());
        }
        let pin = bodies.holds.pin(record.body()?);
        Ok(Self { bodies, store, identity, spec, fence, claim, pin, record })
    }

    async fn serve(
        &mut self,
        start: Start,
        opened: oneshot::Sender<u64>,
        commands: Commands,
    ) -> Result<SendStreamResponse> {
        let whole = match start {
            Start::Complete(extent) => {
                let _ = opened.send(extent.size);
                self.await_repeated_finish(extent, commands).await?
            }
            Start::Growing(extent, appender) => {
                self.receive(extent, appender, opened, commands).await?
            }
        };
        self.record.whole = Some(whole);
        self.publish().await?;
        Ok(SendStreamResponse { message_id: self.record.message_id.clone(), size: whole.size })
    }

    /// Records a new upload, or takes an old one over. `Superseded` means that it changed
    /// meanwhile, and must be loaded again.
    async fn recover(&mut self) -> Result<Start> {
        let new = self.record.used_millis == 0;
        let Progress { extent, stage } = match self.record.whole {
            Some(extent) => Progress { extent, stage: Stage::Complete },
            None if new => self
                .commit(Extent::default(), Stage::Growing)
                .await
                .map(|()| Progress::default())?,
            None => {
                let record = self.store.load::<BodyRecord>(self.pin.body).await?;
                let progress = record.ok_or_else(|| lost("is missing"))?.progress();
                self.pin.show(progress);
                progress
            }
        };
        if let (Stage::Aborted, Some(claim)) = (stage, &self.claim) {
            self.store.remove(Shelf::Uploads, claim.key).await?;
            return Err(superseded());
        }
        let contested = self.bodies.is_shared() && self.record.finished().is_none();
        if contested && stage == Stage::Complete {
            // Before the record is saved: a sweep that removes that looks for this afterwards.
            self.bodies.keep_pinned(self.pin.body).await?;
        }
        if new || contested {
            self.save().await?;
        }
        Ok(match stage {
            Stage::Complete => Start::Complete(extent),
            _ => Start::Growing(extent, self.store.append(self.pin.body, extent.size).await?),
        })
    }

    async fn receive(
        &mut self,
        start: Extent,
        appender: Box<dyn Appender>,
        opened: oneshot::Sender<u64>,
        commands: Commands,
    ) -> Result<Extent> {
        if self.spec.live {
            self.publish().await?;
        }
        let _ = opened.send(start.size);
        let commit = |extent| self.commit(extent, Stage::Growing);
        let (whole, finish) =
            writer::pump(&*appender, start, commands, &self.fence, self.bodies.pace, commit)
                .await?;
        let Finish { crc32c } = finish.ok_or_else(|| self.interrupted(whole))?;
        whole.verify(crc32c)?;
        self.bodies.keep_pinned(self.pin.body).await?;
        self.commit(whole, Stage::Complete).await?;
        Ok(whole)
    }

    async fn await_repeated_finish(&self, whole: Extent, mut commands: Commands) -> Result<Extent> {
        loop {
            match self.fence.run_until_cancelled(commands.recv()).await.flatten() {
                None => return Err(self.interrupted(whole)),
                Some(Command::Room(..)) => {}
                Some(Command::Finish(Finish { crc32c })) if whole.verify(crc32c).is_ok() => {
                    return Ok(whole);
                }
                Some(_) => return Err(other_content()),
            }
        }
    }

    async fn commit(&self, extent: Extent, stage: Stage) -> Result<()> {
        let upload = self.claim.as_ref().map(|claim| claim.key);
        let of_interest = upload.is_some() || self.spec.live || stage == Stage::Complete;
        if of_interest || self.bodies.is_shared() {
            self.bodies.commit(&*self.store, &self.pin, upload, Progress { extent, stage }).await?;
        }
        Ok(())
    }

    async fn save(&mut self) -> Result<()> {
        let Some(claim) = &self.claim else {
            return Ok(());
        };
        self.record.used_millis = time::now_millis();
        self.store.save(claim.key, &self.record).await
    }

    /// Sends the message unless an earlier call has.
    async fn publish(&mut self) -> Result<()> {
        if self.record.publication() == Publication::Sent {
            return Ok(());
        }
        // A newer call waits for the broker's answer, since it could only send a duplicate.
        let stopping = self.bodies.stopping.clone();
        let in_doubt = self.record.publication() == Publication::InDoubt;
        self.record.set_publication(Publication::InDoubt);
        if !in_doubt {
            self.save().await?;
        }
        stopping.run_until_cancelled(self.send(in_doubt)).await.unwrap_or_else(|| {
            Err(Reason::OutcomeUnknown
                .because("the server stopped before the broker answered; resume the upload"))
        })?;
        self.record.set_publication(Publication::Sent);
        if self.record.whole.is_none() {
            self.save().await?;
        }
        Ok(())
    }

    async fn send(&self, in_doubt: bool) -> Result<()> {
        let limit = self.spec.inline_limit as u64;
        let whole = self.record.whole.filter(|_| !self.spec.live);
        let inline = whole.filter(|whole| whole.size <= limit);
        let mut message = self.spec.message.clone();
        message.id.clone_from(&self.record.message_id);
        message.send_time = self.record.send_time;
        let weight = message.weight() + inline.map_or(0, |whole| whole.size as usize);
        let _admission = self.bodies.budget.admit(weight).await;
        if let Some(whole) = inline {
            message.body = self.store.read(self.pin.body, 0..whole.size).await?.data;
            if Extent::of(&message.body) != whole {
                return Err(lost("is corrupt"));
            }
        } else {
            let size = whole.map(|whole| whole.size);
            manifest(self.identity.clone(), self.pin.body, size).attach(&mut message);
        }
        if in_doubt && self.was_sent(&message).await? {
            return Ok(());
        }
        self.spec.outlet.send(message).await
    }

    async fn was_sent(&self, message: &Message) -> Result<bool> {
        let Some(manifest) = Manifest::of(message) else {
            return self.spec.outlet.has(message).await;
        };
        for holder in &self.bodies.holders {
            if holder.proves_body(&manifest.body).await? {
                return Ok(true);
            }
        }
        if self.bodies.is_shared() && self.spec.outlet.has(message).await? {
            return Ok(true);
        }
        // Last, since a message that left its holder meanwhile was delivered first.
        Ok(self.bodies.holds.was_delivered(self.pin.body))
    }

    async fn close(&mut self, failure: Option<&Error>) -> Result<()> {
        let complete = self.pin.progress().is_some_and(|now| now.stage == Stage::Complete);
        let partial = !complete && self.record.whole.is_none();
        let ruined = failure
            .is_some_and(|e| matches!(e.reason(), Reason::ChecksumMismatch | Reason::BodyLost));
        let unrecorded = self.record.used_millis == 0;
        let Some(claim) = self.claim.as_ref().filter(|_| !ruined && !unrecorded) else {
            return self
                .bodies
                .discard(&*self.store, &self.pin, self.claim.as_ref(), partial)
                .await;
        };
        if self.spec.live && partial {
            self.bodies.holds.plan(Chore::Upload(claim.key), LIVE_SILENCE);
        }
        self.save().await
    }

    fn interrupted(&self, durable: Extent) -> Error {
        if self.fence.is_cancelled() {
            return fenced(&self.bodies);
        }
        match self.claim {
            Some(_) => Reason::UploadIncomplete
                .because(format!("the call ended before Finish; resume at {}", durable.size))
                .with("offset", durable.size),
            None => unfinished(),
        }
    }
}

/// The end of a call that cannot be resumed.
pub fn unfinished() -> Error {
    Reason::UploadIncomplete
        .because("the call ended before Finish; send it again, with an upload_id to let it resume")
}

fn fenced(bodies: &Bodies) -> Error {
    if bodies.stopping.is_cancelled() {
        return Error::shutting_down();
    }
    superseded()
}

pub(super) fn superseded() -> Error {
    Reason::Superseded.because(
        "a newer call opened this upload_id and continues the upload, or the upload lapsed",
    )
}

pub(super) fn other_content() -> Error {
    let message = "it belongs to an upload with another destination, headers or content; repeat \
                   those, or choose another id";
    Reason::AlreadyExists.because(message).at("open.upload_id")
}
