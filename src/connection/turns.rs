//! Keeps calls in order when some of them must wait for the body store first.

use std::{collections::HashMap, hash::Hash, sync::Arc};

use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

/// The last turn in each line that has any. Its token is cancelled when it is over.
pub(super) struct Turns<K>(Mutex<HashMap<K, Arc<CancellationToken>>>);

/// A place in a line. Drop it only after [`wait`](Self::wait).
pub(super) struct Turn<K: Eq + Hash> {
    turns: Arc<Turns<K>>,
    line: K,
    earlier: Option<Arc<CancellationToken>>,
    over: Arc<CancellationToken>,
}

impl<K: Clone + Eq + Hash> Turns<K> {
    pub fn new() -> Arc<Self> {
        Arc::new(Self(Mutex::default()))
    }

    pub fn is_free(&self, line: &K) -> bool {
        !self.0.lock().contains_key(line)
    }

    /// Waits for the turns that are in the line now. Cancel-safe.
    pub async fn passed(&self, line: &K) {
        let last = self.0.lock().get(line).cloned();
        if let Some(last) = last {
            last.cancelled().await;
        }
    }

    pub fn take(self: &Arc<Self>, line: &K) -> Turn<K> {
        let over = Arc::new(CancellationToken::new());
        let earlier = self.0.lock().insert(line.clone(), over.clone());
        Turn { turns: self.clone(), line: line.clone(), earlier, over }
    }
}

impl<K: Eq + Hash> Turn<K> {
    pub async fn wait(&self) {
        if let Some(earlier) = &self.earlier {
            earlier.cancelled().await;
        }
    }
}

impl<K: Eq + Hash> Drop for Turn<K> {
    fn drop(&mut self) {
        let mut lines = self.turns.0.lock();
        if lines.get(&self.line).is_some_and(|last| Arc::ptr_eq(last, &self.over)) {
            lines.remove(&self.line);
        }
        self.over.cancel();
    }
}
