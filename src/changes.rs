//! Following a set of named things by looking at it again and again.

use std::{collections::BTreeMap, mem, time::Duration};

use async_stream::stream;
use futures_util::Stream;
use tokio::{
    sync::watch,
    time::{Instant, sleep},
};

use crate::backoff::sleep_until_some;

/// Something that fails fast changes all the time.
const LEAST_PAUSE: Duration = Duration::from_millis(50);

pub struct Change<T> {
    /// As it was last reported, if it is gone.
    pub item: T,
    pub gone: bool,
}

/// Reports each item at first, when its `facts` change, and when it is gone. It looks whenever
/// `announced` says so, and at least as often as `period`.
pub fn changes<T: Clone, F: PartialEq>(
    mut announced: watch::Receiver<()>,
    period: Option<Duration>,
    look: impl Fn() -> Vec<(String, T)>,
    facts: impl Fn(&T) -> F,
) -> impl Stream<Item = Change<T>> {
    stream! {
        let mut seen = BTreeMap::new();
        loop {
            let looked = Instant::now();
            let mut before = mem::take(&mut seen);
            for (name, item) in look() {
                match before.remove(&name).filter(|known| facts(known) == facts(&item)) {
                    Some(known) => drop(seen.insert(name, known)),
                    None => {
                        seen.insert(name, item.clone());
                        yield Change { item, gone: false };
                    }
                }
            }
            for item in before.into_values() {
                yield Change { item, gone: true };
            }
            tokio::select! {
                news = announced.changed() => if news.is_err() { break },
                () = sleep_until_some(period.map(|period| looked + period)) => {}
            }
            sleep(LEAST_PAUSE.saturating_sub(looked.elapsed())).await;
        }
    }
}
