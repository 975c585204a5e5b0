//! Rides out a store's short outages, and bounds how much is asked of it at once.

use std::{ops::Range, time::Duration};

use async_trait::async_trait;
use bytes::Bytes;
use tokio::{
    sync::Semaphore,
    time::{Instant, sleep},
};

use super::{Object, Objects, Version};
use crate::{
    backoff,
    error::{Reason, Result},
};

/// How long a call is repeated after its first failure.
const PATIENCE: Duration = Duration::from_secs(5);
const CALLS_AT_ONCE: usize = 32;

pub struct Patient<O> {
    objects: O,
    turns: Semaphore,
}

impl<O: Objects> Patient<O> {
    pub fn new(objects: O) -> Self {
        Self { objects, turns: Semaphore::new(CALLS_AT_ONCE) }
    }

    async fn repeat<T, F: Future<Output = Result<T>>>(&self, call: impl Fn() -> F) -> Result<T> {
        let (mut deadline, mut delays) = (None, backoff::delays());
        loop {
            let turn = self.turns.acquire().await;
            let error = match call().await {
                Err(error) if error.reason() == Reason::StoreUnavailable => error,
                answer => return answer,
            };
            drop(turn);
            let (now, delay) = (Instant::now(), delays.next().unwrap_or_default());
            if now >= *deadline.get_or_insert(now + PATIENCE) {
                return Err(error);
            }
            sleep(delay.min(PATIENCE / 5)).await;
        }
    }
}

#[async_trait]
impl<O: Objects> Objects for Patient<O> {
    fn part_bytes(&self) -> u64 {
        self.objects.part_bytes()
    }

    async fn reach(&self, create: bool) -> Result<bool> {
        self.repeat(|| self.objects.reach(create)).await
    }

    async fn put(&self, name: &str, data: Bytes) -> Result<()> {
        self.repeat(|| self.objects.put(name, data.clone())).await
    }

    async fn replace(
        &self,
        name: &str,
        data: Bytes,
        expected: Option<&str>,
    ) -> Result<Option<Version>> {
        self.repeat(|| self.objects.replace(name, data.clone(), expected)).await
    }

    async fn get(&self, name: &str) -> Result<Option<Object>> {
        self.repeat(|| self.objects.get(name)).await
    }

    async fn get_range(&self, name: &str, range: Range<u64>) -> Result<Bytes> {
        self.repeat(|| self.objects.get_range(name, range.clone())).await
    }

    async fn list(&self, folder: &str) -> Result<Vec<String>> {
        self.repeat(|| self.objects.list(folder)).await
    }

    async fn delete(&self, name: &str) -> Result<()> {
        self.repeat(|| self.objects.delete(name)).await
    }

    async fn clear(&self, folder: &str) -> Result<()> {
        self.repeat(|| self.objects.clear(folder)).await
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::Ordering::SeqCst;

    use super::{super::Memory, *};

    #[tokio::test]
    async fn a_call_outlasts_a_short_outage() {
        let store = Patient::new(Memory::default());
        *store.objects.calls_left.lock() = Some(0);
        let outage = async {
            while store.objects.calls.load(SeqCst) < 1 {
                tokio::task::yield_now().await;
            }
            *store.objects.calls_left.lock() = None;
        };
        tokio::join!(store.put("name", Bytes::new()), outage).0.unwrap();
        assert_eq!((store.objects.calls.load(SeqCst), store.objects.names("").len()), (2, 1));
    }
}
