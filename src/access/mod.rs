//! Who calls, and what they may do.
//!
//! [`Users`] turns a token or a client certificate into a [`Caller`], who is asked before anything
//! is done. A user's [`Grant`]s only ever allow.

mod caller;
mod grant;
mod pattern;
mod peer;
#[cfg(test)]
mod tests;
mod token;
mod users;

pub use self::{
    caller::Caller,
    grant::{Grant, Right, Thing},
    pattern::Pattern,
    peer::{CertificateName, Peer},
    token::{Token, TokenSource},
    users::{User, UserName, Users},
};
