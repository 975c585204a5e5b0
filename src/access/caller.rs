use std::{fmt::Display, sync::Arc};

use tokio_util::sync::CancellationToken;

use super::{Grant, Right, Thing, User};
use crate::{
    error::{Error, Reason, Result, quote},
    message::{Destination, Message},
};

/// A user who has shown one credential. Cheap to clone.
#[derive(Clone)]
pub struct Caller(Arc<Inner>);

struct Inner {
    /// Absent where anybody may do anything.
    user: Option<Arc<User>>,
    ended: CancellationToken,
}

impl Caller {
    pub(super) fn new(user: Option<Arc<User>>, ended: CancellationToken) -> Self {
        Self(Arc::new(Inner { user, ended }))
    }

    /// The server itself, which may do anything.
    pub fn unlimited() -> Self {
        Self::new(None, CancellationToken::new())
    }

    pub(super) fn user(&self) -> Option<&User> {
        self.0.user.as_deref()
    }

    /// Whether there is anything to check.
    pub fn is_limited(&self) -> bool {
        self.0.user.is_some()
    }

    /// Empty on a server without users.
    pub fn name(&self) -> &str {
        self.user().map_or("", |user| user.name.as_str())
    }

    /// Cancelled when the credential is withdrawn, the user's rights change or the server stops.
    pub fn ended(&self) -> &CancellationToken {
        &self.0.ended
    }

    /// Whether the caller has `right` over anything at all.
    pub fn holds(&self, right: Right) -> bool {
        self.has(|grant| grant.gives(right))
    }

    pub fn may(&self, right: Right, thing: Thing) -> bool {
        let has = |right| self.has(|grant| grant.gives(right) && grant.covers(thing));
        // To see the topic of a waiting request is to be able to answer it.
        let shows_reply = right == Right::Read
            && matches!(thing, Thing::Destination(_, topic) if topic.is_random_reply());
        has(right) && (!shows_reply || has(Right::Send))
    }

    pub fn check(&self, right: Right, thing: Thing) -> Result<()> {
        if self.may(right, thing) { Ok(()) } else { Err(self.lacks(right, thing)) }
    }

    pub fn lacks(&self, right: Right, over: impl Display) -> Error {
        self.refusal(format_args!("lacks the right {right} over {over}"))
    }

    /// Checks a destination as a request's `destination` field gives it.
    pub fn check_field(&self, right: Right, connection: &str, destination: &str) -> Result<()> {
        if !self.is_limited() {
            return Ok(());
        }
        let parsed = Destination::parse_field(destination)?;
        self.check(right, Thing::Destination(connection, &parsed)).map_err(|e| e.at("destination"))
    }

    /// Whoever knows the topic of a waiting request has been given the request, and may answer it.
    pub fn check_send(&self, connection: &str, to: &Destination) -> Result<()> {
        let is_there = |right| self.may(right, Thing::PartOf(connection));
        if to.is_random_reply() && (is_there(Right::Send) || is_there(Right::Receive)) {
            return Ok(());
        }
        self.check(Right::Send, Thing::Destination(connection, to))
    }

    /// Checks the sending of `messages` to a request's `destination`.
    pub fn check_messages<'a>(
        &self,
        connection: &str,
        destination: &str,
        messages: impl IntoIterator<Item = &'a Message>,
    ) -> Result<()> {
        if !self.is_limited() {
            return Ok(());
        }
        self.check_send_field(connection, "destination", destination)?;
        self.check_reply_tos(connection, messages)
    }

    /// A `reply_to` makes somebody else send there.
    pub fn check_reply_tos<'a>(
        &self,
        connection: &str,
        messages: impl IntoIterator<Item = &'a Message>,
    ) -> Result<()> {
        let mut asking = messages.into_iter().filter(|message| !message.reply_to.is_empty());
        asking.try_for_each(|asks| self.check_send_field(connection, "reply_to", &asks.reply_to))
    }

    fn check_send_field(&self, connection: &str, field: &str, text: &str) -> Result<()> {
        text.parse().and_then(|to| self.check_send(connection, &to)).map_err(|e| e.at(field))
    }

    /// Checks that a consumer or a durable subscription of this name on `destination` is the
    /// caller's to use, since whoever takes from it takes from all who share it.
    pub fn check_name(
        &self,
        connection: &str,
        destination: &Destination,
        name: &str,
    ) -> Result<()> {
        let thing = Thing::Destination(connection, destination);
        let listed = |grant: &Grant| {
            grant.names.iter().any(|pattern| pattern.matches(name)) && grant.covers(thing)
        };
        let own = name.split('.').next() == Some(self.name());
        if own || self.has(listed) || self.may(Right::Admin, thing) {
            return Ok(());
        }
        let (name, user) = (quote(name), self.name());
        Err(self.refusal(format_args!(
            "may use {user} and names that begin with \"{user}.\" here, but not {name}"
        )))
    }

    /// Checks that the caller may give a trigger this execute user.
    pub fn check_run_as(&self, execute_user: &str) -> Result<()> {
        let listed = |user: &User| user.run_as.iter().any(|other| other.matches(execute_user));
        if ["", self.name()].contains(&execute_user) || self.user().is_none_or(listed) {
            return Ok(());
        }
        Err(self.refusal(format_args!("may not run services as {}", quote(execute_user))))
    }

    fn has(&self, fits: impl Fn(&Grant) -> bool) -> bool {
        self.user().is_none_or(|user| user.grants.iter().any(fits))
    }

    fn refusal(&self, fault: impl Display) -> Error {
        Reason::PermissionDenied.because(format!(
            "the user {} {fault}; rights are given in the server's configuration",
            self.name()
        ))
    }
}
