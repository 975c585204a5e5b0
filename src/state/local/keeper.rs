//! The thread that owns redb: it flushes layers, merges and sweeps history and surveys joins in
//! bounded steps, and reopens the database after a failure. With nothing to do it sleeps until a
//! run expires.

use std::{
    sync::{Arc, mpsc},
    time::{Duration, Instant},
};

use parking_lot::RwLock;

use super::{
    database::{Check, Database, Snapshot},
    disk::{Disk, Stored, failure},
    join_keys::Survey,
    journal,
    layer::Layer,
    merge::{self, Merge},
    runs,
    view::View,
};
use crate::{
    error::{Error, Result},
    message::time::now_millis,
};

const RETRY: Duration = Duration::from_secs(1);
/// A merge needs spare space, so after a failure it leaves that to the flushes for a while.
const UPKEEP_RETRY: Duration = Duration::from_secs(60);
/// Bounds the effect of a wall clock that is set forward.
const LONGEST_SLEEP: Duration = Duration::from_secs(3600);

pub enum Signal {
    Flush,
    /// A read failed, after which redb refuses everything.
    Reopen,
    Stop,
}

pub struct Keeper {
    disk: Disk,
    /// Absent while it cannot be opened.
    database: Option<Database>,
    view: Arc<RwLock<View>>,
    progressed: mpsc::SyncSender<()>,
    merge: Option<Merge>,
    /// No merge or survey begins before.
    upkeep_after: Instant,
    survey: Option<Survey>,
}

impl Keeper {
    pub fn new(
        disk: Disk,
        database: Database,
        view: Arc<RwLock<View>>,
        progressed: mpsc::SyncSender<()>,
    ) -> Self {
        let (database, upkeep_after) = (Some(database), Instant::now());
        Self { disk, database, view, progressed, merge: None, upkeep_after, survey: None }
    }

    pub fn run(mut self, signals: &mpsc::Receiver<Signal>) {
        loop {
            let pause = self.step().unwrap_or_else(|error| {
                if self.view.write().stalled.replace(error.clone()).is_none() {
                    tracing::error!(%error, "the state store is stalled");
                }
                self.upkeep_after = Instant::now() + UPKEEP_RETRY;
                self.reopen();
                RETRY
            });
            let _ = self.progressed.try_send(());
            let mut suspect = false;
            for signal in signals.recv_timeout(pause).into_iter().chain(signals.try_iter()) {
                match signal {
                    Signal::Flush => {}
                    Signal::Reopen => suspect = true,
                    Signal::Stop => {
                        self.view.write().snapshot = Err(Error::shutting_down());
                        return;
                    }
                }
            }
            if suspect || self.database.is_none() {
                self.reopen();
            }
        }
    }

    /// Does a bounded amount of work, and returns how long there is no more.
    fn step(&mut self) -> Result<Duration> {
        let frozen = self.view.read().frozen.clone();
        if let Some(layer) = frozen {
            self.write(|database, _| database.flush(&layer, now_millis()))?;
        }
        let snapshot = self.view.read().snapshot.clone()?;
        let now = now_millis();
        let catalog = &snapshot.catalog;
        self.merge.take_if(|merge| !merge.applies_to(catalog));
        let upkeep_pause = self.upkeep_after.saturating_duration_since(Instant::now());
        if upkeep_pause.is_zero() && self.view.read().join_keys.is_crowded() {
            self.survey(&snapshot).map_err(|cause| failure("read the state", cause))?;
            return Ok(Duration::ZERO);
        }
        if self.merge.is_none() && upkeep_pause.is_zero() {
            self.merge = Merge::plan(catalog, now);
        }
        let building = self.merge.as_ref().and_then(Merge::output);
        let must_sweep = merge::has_garbage(catalog, building, now);
        if must_sweep || self.merge.is_some() {
            self.write(|database, merge| {
                database.write(|transaction, catalog| {
                    merge::sweep(transaction, catalog, building, now)?;
                    if let Some(running) = merge.take_if(|merge| merge.applies_to(catalog)) {
                        *merge = running.step(transaction, catalog, now)?;
                    }
                    Ok(())
                })
            })?;
            return Ok(Duration::ZERO);
        }
        self.view.write().stalled = None;
        let expiry =
            runs::next_expiry(catalog, now).map(|at| Duration::from_millis(at.abs_diff(now)));
        let pauses = expiry.into_iter().chain(Some(upkeep_pause).filter(|pause| !pause.is_zero()));
        Ok(pauses.fold(LONGEST_SLEEP, Duration::min))
    }

    /// Takes a step towards a new filter of join keys.
    fn survey(&mut self, snapshot: &Snapshot) -> Stored<()> {
        let transaction = &snapshot.transaction;
        let mut survey = self.survey.take().map_or_else(|| Survey::begin(transaction), Ok)?;
        survey.step(transaction)?;
        match survey.is_done() {
            true => self.view.write().join_keys = survey.filter,
            false => self.survey = Some(survey),
        }
        Ok(())
    }

    /// Runs a transaction, and shows its result to readers.
    fn write(
        &mut self,
        write: impl FnOnce(&Database, &mut Option<Merge>) -> Stored<()>,
    ) -> Result<()> {
        let before = self.view.read().snapshot.clone()?;
        let database = self.database.as_ref().ok_or_else(Error::shutting_down)?;
        let snapshot = write(database, &mut self.merge)
            .and_then(|()| database.snapshot(Some(&before)))
            .map_err(|cause| failure("write the state", cause))?;
        let flushed = {
            let mut view = self.view.write();
            view.stalled = None;
            view.advance(snapshot)
        };
        self.retire(flushed);
        Ok(())
    }

    /// Readers wait meanwhile. A commit that was reported as failed may turn out to be there.
    fn reopen(&mut self) {
        let mut view = self.view.write();
        (self.database, self.merge) = (None, None);
        let opened: Stored<(Snapshot, Database)> = Database::open(&self.disk, Check::LastCommit)
            .and_then(|database| Ok((database.snapshot(None)?, database)));
        match opened {
            Ok((snapshot, database)) => {
                self.database = Some(database);
                let flushed = view.advance(snapshot);
                drop(view);
                self.retire(flushed);
            }
            Err(cause) => view.snapshot = Err(failure("reopen the state", cause)),
        }
    }

    fn retire(&mut self, flushed: Option<Arc<Layer>>) {
        let Some(layer) = flushed else { return };
        self.survey.iter_mut().for_each(|survey| survey.filter.add_layer(&layer));
        let _ = self.progressed.try_send(());
        if let Err(error) = journal::remove_flushed(&self.disk, layer.generation) {
            tracing::warn!(%error, "cannot delete a flushed state journal");
        }
    }
}
