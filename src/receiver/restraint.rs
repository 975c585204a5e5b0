//! What keeps a receiver from running, and which changes of that are possible. No I/O.

use crate::{
    error::{Error, Reason, Result},
    proto::ReceiverState,
};

/// Where several apply, the greatest holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Level {
    /// Fetch nothing.
    Paused,
    /// Fetch nothing, and disconnect once all that was fetched is settled.
    Stopped,
    /// Fetch nothing, and give back what was prefetched.
    Standby,
    /// As standby, and disconnect once the rest is settled, since another replica is to have the
    /// messages. A broker may set some aside for any subscriber, even an idle one.
    Aside,
    /// As aside, until it is enabled.
    Disabled,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Restraint {
    pub level: Level,
    pub cause: String,
}

#[derive(Default)]
pub(super) struct Restraints {
    pub taker: Option<Restraint>,
    pub operator: Option<Level>,
    /// Why a one-shot source has no more to give.
    pub finished: Option<String>,
}

impl Level {
    /// What an operator means by asking for `state`; `None` is to run.
    pub fn asked_by(state: i32) -> Result<Option<Self>> {
        let impossible = |why: &str| Err(Reason::WrongState.because(why).at("state"));
        match ReceiverState::try_from(state).unwrap_or_default() {
            ReceiverState::Ready | ReceiverState::Running => Ok(None),
            ReceiverState::Paused => Ok(Some(Self::Paused)),
            ReceiverState::Stopped => Ok(Some(Self::Stopped)),
            ReceiverState::Standby => Ok(Some(Self::Standby)),
            ReceiverState::Disabled => Ok(Some(Self::Disabled)),
            ReceiverState::Retrying => impossible("only a failure makes a receiver retry"),
            ReceiverState::Closed => {
                impossible("a receiver closes when its consumer, trigger or source is deleted")
            }
            ReceiverState::Unspecified => {
                Err(Error::invalid("state", "give running, paused, standby, disabled or stopped"))
            }
        }
    }

    pub fn state(self) -> ReceiverState {
        match self {
            Self::Paused => ReceiverState::Paused,
            Self::Stopped => ReceiverState::Stopped,
            Self::Standby | Self::Aside => ReceiverState::Standby,
            Self::Disabled => ReceiverState::Disabled,
        }
    }

    pub fn gives_back(self) -> bool {
        self >= Self::Standby
    }

    fn disconnects(self) -> bool {
        matches!(self, Self::Stopped | Self::Aside | Self::Disabled)
    }
}

impl Restraint {
    pub fn new(level: Level, cause: impl Into<String>) -> Self {
        Self { level, cause: cause.into() }
    }
}

impl Restraints {
    fn levels(&self) -> impl Iterator<Item = Level> {
        let taker = self.taker.as_ref().map(|restraint| restraint.level);
        [taker, self.operator, self.finished.as_ref().map(|_| Level::Stopped)].into_iter().flatten()
    }

    pub fn level(&self) -> Option<Level> {
        self.levels().max()
    }

    pub fn disconnect(&self) -> bool {
        self.levels().any(Level::disconnects)
    }

    /// The one that the state shows: the greatest of those that disconnect, or else of all.
    pub fn shown(&self) -> Option<Restraint> {
        let operator = self.operator.map(|level| {
            let state = format!("{level:?}").to_lowercase();
            Restraint::new(level, format!("an operator set it to {state}"))
        });
        let finished = self.finished.as_ref().map(|cause| Restraint::new(Level::Stopped, cause));
        let all = [operator, finished, self.taker.clone()].into_iter().flatten();
        all.max_by_key(|restraint| (restraint.level.disconnects(), restraint.level))
    }

    /// Refuses an operator's order that could not take effect.
    pub fn check(&self, order: Option<Level>) -> Result<()> {
        let refuse = |why: String| Err(Reason::WrongState.because(why).at("state"));
        let unmoved = self.operator.is_none() && self.finished.is_none();
        match (order, &self.taker) {
            (None, Some(Restraint { cause, .. })) if unmoved => {
                refuse(format!("its link holds it back ({cause}); change that instead"))
            }
            (Some(level), _) if !level.disconnects() && self.disconnect() => {
                refuse("it has no connection to keep; set it running first".into())
            }
            _ => Ok(()),
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::{option, prelude::*, sample::select};

    use super::{Level::*, *};

    fn level() -> impl Strategy<Value = Option<Level>> {
        option::of(select(vec![Paused, Stopped, Standby, Aside, Disabled]))
    }

    proptest! {
        #![proptest_config(crate::testing::seeded(256))]

        #[test]
        fn the_state_shown_agrees_with_the_connection_and_an_order_can_be_taken_back(
            taker in level(),
            orders in prop::collection::vec(level(), 1..8),
        ) {
            let taker = taker.map(|level| Restraint::new(level, "the taker"));
            let mut restraints = Restraints { taker: taker.clone(), ..Default::default() };
            for order in orders {
                let was_disconnected = restraints.disconnect();
                if restraints.check(order).is_ok() {
                    restraints.operator = order;
                    // Only running connects again.
                    prop_assert!(order.is_none() || !was_disconnected || restraints.disconnect());
                }
                let shown = restraints.shown().map(|restraint| restraint.level);
                prop_assert_eq!(shown.is_some_and(Level::disconnects), restraints.disconnect());
                prop_assert!(restraints.level() >= taker.as_ref().map(|taker| taker.level));
                prop_assert!(restraints.operator.is_none() || restraints.check(None).is_ok());
            }
        }
    }
}
