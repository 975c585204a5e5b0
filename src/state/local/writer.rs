//! The thread that groups commits, journals them and confirms them.

use std::{
    mem,
    sync::{Arc, mpsc},
};

use parking_lot::RwLock;
use tokio::sync::oneshot;

use super::{disk::failure, journal::Journal, keeper::Signal, layer::Layer, view::View};
use crate::error::{Error, Result};

/// A group takes no further commit once it is this large.
const GROUP_BYTES: usize = 512 << 10;
/// A journal may be this many times its layer's limit, which bounds the time to replay it.
const JOURNAL_RATIO: u64 = 4;

pub enum Request {
    Commit { operations: Vec<u8>, answer: oneshot::Sender<Result<()>> },
    Stop,
}

pub struct Writer {
    pub journal: Journal,
    pub view: Arc<RwLock<View>>,
    pub layer_bytes: usize,
    pub keeper: mpsc::Sender<Signal>,
    /// Ready after each of the keeper's steps.
    pub progress: mpsc::Receiver<()>,
}

impl Writer {
    pub fn run(mut self, requests: &mpsc::Receiver<Request>) {
        let mut stopping = false;
        while !stopping && let Ok(first) = requests.recv() {
            let (mut commits, mut answers, mut size) = (Vec::new(), Vec::new(), 0);
            for request in [first].into_iter().chain(requests.try_iter()) {
                let Request::Commit { operations, answer } = request else {
                    stopping = true;
                    break;
                };
                size += operations.len();
                commits.push(operations);
                answers.push(answer);
                if size >= GROUP_BYTES {
                    break;
                }
            }
            if !commits.is_empty() {
                let result = self.write(&commits);
                answers.into_iter().for_each(|answer| drop(answer.send(result.clone())));
            }
        }
        let _ = self.keeper.send(Signal::Stop);
    }

    fn write(&mut self, commits: &[Vec<u8>]) -> Result<()> {
        self.make_room()?;
        self.journal.append(&commits.iter().map(Vec::as_slice).collect::<Vec<_>>())?;
        let mut view = self.view.write();
        let applied = commits.iter().try_for_each(|commit| view.apply(commit));
        applied.map_err(|cause| failure("write the state", cause))
    }

    /// Freezes the active layer if it is full, which waits until the one before is flushed.
    fn make_room(&mut self) -> Result<()> {
        if self.view.read().active.weight < self.layer_bytes
            && self.journal.len() < JOURNAL_RATIO * self.layer_bytes as u64
        {
            return Ok(());
        }
        loop {
            match &*self.view.read() {
                View { frozen: None, .. } => break,
                View { stalled: Some(error), .. } => return Err(error.clone()),
                _ => {}
            }
            self.progress.recv().map_err(|_| Error::shutting_down())?;
        }
        let next =
            self.journal.rotate().map_err(|cause| failure("write the state", cause.into()))?;
        let mut view = self.view.write();
        view.frozen = Some(Arc::new(mem::replace(&mut view.active, Layer::new(next))));
        let _ = self.keeper.send(Signal::Flush);
        Ok(())
    }
}
