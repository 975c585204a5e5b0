//! All receivers by name, and the states that operators have set them to.

use std::{collections::BTreeMap, ops::Bound, sync::Arc, time::Duration};

use futures_util::{Stream, StreamExt};
use parking_lot::Mutex;
use prost::Message as _;
use tokio::{sync::watch, time::timeout};

use super::{FIRST_ATTEMPT, Level, shared::Shared};
use crate::{
    changes::{Change, changes},
    definition,
    error::{Confirmation, Reason, Result, quote},
    proto::{self, ReceiverState, SetReceiverStateRequest},
    state::{self, Kind, State},
};

const ORDER_PREFIX: &str = "receiver ";
/// Nobody announces a change between ready and running, which would cost each call a wake-up.
const LOOK_EVERY: Duration = Duration::from_millis(500);

/// Cheap to clone.
#[derive(Clone)]
pub struct Receivers(Arc<Registry>);

struct Registry {
    state: Arc<dyn State>,
    books: Mutex<Books>,
    /// Lets one order be stored and applied at a time.
    ordering: tokio::sync::Mutex<()>,
    changed: watch::Sender<()>,
}

#[derive(Default)]
struct Books {
    by_name: BTreeMap<String, Arc<Shared>>,
    orders: BTreeMap<String, Level>,
    /// Those that have yet to close, by link.
    retired: BTreeMap<String, Vec<Arc<Shared>>>,
}

impl Receivers {
    pub async fn load(state: Arc<dyn State>) -> Result<Self> {
        let stored: Vec<SetReceiverStateRequest> =
            definition::load_prefixed(&*state, Kind::Setting, ORDER_PREFIX).await?;
        let mut orders = BTreeMap::new();
        for order in stored {
            orders.extend(Level::asked_by(order.state)?.map(|level| (order.name, level)));
        }
        let books = Mutex::new(Books { orders, ..Books::default() });
        let (ordering, changed) = Default::default();
        Ok(Self(Arc::new(Registry { state, books, ordering, changed })))
    }

    pub fn get(&self, name: &str) -> Result<proto::Receiver> {
        Ok(self.find(name)?.describe())
    }

    /// The receivers whose names sort after `after`; of `link`, unless it is empty.
    pub fn list(&self, link: &str, after: &str) -> impl Iterator<Item = proto::Receiver> + use<> {
        let books = self.0.books.lock();
        let following = books.by_name.range::<str, _>((Bound::Excluded(after), Bound::Unbounded));
        let listed = |shared: &&Arc<Shared>| link.is_empty() || shared.options.link() == link;
        let found: Vec<_> = following.map(|(_, shared)| shared).filter(listed).cloned().collect();
        found.into_iter().map(|shared| shared.describe())
    }

    pub fn watch(&self, link: String) -> impl Stream<Item = proto::Receiver> + use<> {
        let receivers = self.clone();
        let look = move || receivers.list(&link, "").map(|one| (one.name.clone(), one)).collect();
        let facts = |receiver: &proto::Receiver| {
            receiver.status.as_ref().map(|status| (status.state, status.cause.clone()))
        };
        changes(self.0.changed.subscribe(), Some(LOOK_EVERY), look, facts).map(
            |Change { item: mut receiver, gone }| {
                if let Some(status) = receiver.status.as_mut().filter(|_| gone) {
                    status.set_state(ReceiverState::Closed);
                    (status.connected, status.waiting, status.in_flight) = (false, 0, 0);
                    status.cause.clear();
                }
                receiver
            },
        )
    }

    /// Not cancel-safe.
    pub async fn set(&self, request: SetReceiverStateRequest) -> Result<proto::Receiver> {
        let (name, order) = (&request.name, Level::asked_by(request.state)?);
        let ordering = self.0.ordering.lock().await;
        let shared = self.find(name)?;
        shared.state.lock().restraints.check(order)?;
        if shared.options.lasting {
            self.store(name, order.map(|_| request.encode_to_vec())).await?;
        }
        // An update of its trigger may have replaced it meanwhile.
        let shared = {
            let mut books = self.0.books.lock();
            match order.filter(|_| shared.options.lasting) {
                Some(level) => books.orders.insert(name.clone(), level),
                None => books.orders.remove(name),
            };
            books.by_name.get(name).cloned().unwrap_or(shared)
        };
        shared.restrain(|restraints| (restraints.operator, restraints.finished) = (order, None));
        drop(ordering);
        let _ = timeout(FIRST_ATTEMPT, shared.settled_down()).await;
        Ok(shared.describe())
    }

    /// Forgets the state that a receiver was set to, so that none of its name inherits it.
    pub(super) fn forget(&self, name: &str) {
        if self.0.books.lock().orders.remove(name).is_some() {
            drop(self.store(name, None));
        }
    }

    /// Returns the retired receivers of its link that took from the same destination.
    pub(super) fn add(&self, shared: &Arc<Shared>) -> Vec<Arc<Shared>> {
        let (options, mut books) = (&shared.options, self.0.books.lock());
        books.by_name.insert(options.name.clone(), shared.clone());
        let mut replaced = books.retired.get(options.link()).cloned().unwrap_or_default();
        replaced
            .retain(|old| old.options.subscription.destination == options.subscription.destination);
        shared.state.lock().following = !replaced.is_empty();
        shared
            .restrain(|restraints| restraints.operator = books.orders.get(&options.name).copied());
        replaced
    }

    pub(super) fn retire(&self, shared: &Arc<Shared>) {
        let mut books = self.0.books.lock();
        if !shared.stopped.is_cancelled() {
            books.retired.entry(shared.options.link().into()).or_default().push(shared.clone());
        }
    }

    pub(super) fn remove(&self, shared: &Arc<Shared>) {
        let (options, mut books) = (&shared.options, self.0.books.lock());
        if books.by_name.get(&options.name).is_some_and(|listed| Arc::ptr_eq(listed, shared)) {
            books.by_name.remove(&options.name);
        }
        if let Some(retired) = books.retired.get_mut(options.link()) {
            retired.retain(|other| !Arc::ptr_eq(other, shared));
            if retired.is_empty() {
                books.retired.remove(options.link());
            }
        }
        shared.stopped.cancel();
        self.announce();
    }

    pub(super) fn announce(&self) {
        self.0.changed.send_replace(());
    }

    fn find(&self, name: &str) -> Result<Arc<Shared>> {
        self.0.books.lock().by_name.get(name).cloned().ok_or_else(|| {
            let message =
                format!("there is no receiver {}; list them to see their names", quote(name));
            Reason::NotFound.because(message).at("name")
        })
    }

    fn store(&self, name: &str, value: Option<Vec<u8>>) -> Confirmation {
        let (name, value) = (format!("{ORDER_PREFIX}{name}"), value.map(Into::into));
        self.0.state.commit(&[state::Change::Define { kind: Kind::Setting, name, value }])
    }
}
