//! The table of users, which can be replaced while the server runs.

use std::{path::PathBuf, str::FromStr, sync::Arc};

use http::HeaderValue;
use parking_lot::{Mutex, RwLock};
use rustc_hash::FxHashMap;
use tokio_util::sync::CancellationToken;

use super::{Caller, CertificateName, Grant, Pattern, Peer, TokenSource, token::Digest};
use crate::{
    error::{Error, Reason, Result},
    message::check_name,
};

#[derive(Clone)]
pub struct User {
    pub name: UserName,
    pub tokens: Vec<TokenSource>,
    pub certificates: Vec<CertificateName>,
    pub grants: Vec<Grant>,
    /// The execute users that its triggers may have, beside itself.
    pub run_as: Vec<Pattern>,
}

/// It has no dot, so the names that begin with it and a dot are no other user's.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct UserName(String);

pub struct Users {
    /// Present on a server without users.
    anybody: Option<Caller>,
    table: RwLock<Table>,
    /// Its lock lets one change run at a time.
    configured: Mutex<Vec<User>>,
    stopped: CancellationToken,
}

#[derive(Default)]
struct Table {
    tokens: Vec<(Digest, Caller)>,
    certificates: FxHashMap<CertificateName, Caller>,
}

impl Users {
    /// With `None`, anybody may do anything. `stopped` ends every [`Caller`].
    pub fn new(users: Option<Vec<User>>, stopped: CancellationToken) -> Result<Arc<Self>> {
        let anybody = users.is_none().then(|| Caller::new(None, stopped.clone()));
        let (table, configured) = Default::default();
        let all = Self { anybody, table, configured, stopped };
        all.replace(users)?;
        Ok(Arc::new(all))
    }

    /// Puts `users` in force, and ends the open calls of each credential that is gone or whose
    /// rights have changed. A failure changes nothing.
    pub fn replace(&self, users: Option<Vec<User>>) -> Result<()> {
        if users.is_none() != self.anybody.is_some() {
            let message = "turning authentication on or off takes a restart";
            return Err(Error::invalid("users", message));
        }
        let (mut configured, users) = (self.configured.lock(), users.unwrap_or_default());
        self.install(&users, Err)?;
        *configured = users;
        Ok(())
    }

    /// Reads the token files again. A user whose file cannot be used keeps the tokens that they
    /// had, so that it holds up no other user's withdrawal.
    pub fn reload_tokens(&self) -> Result<()> {
        let mut fault = None;
        self.install(&self.configured.lock(), |error| {
            fault.get_or_insert(error);
            Ok(())
        })?;
        fault.map_or(Ok(()), Err)
    }

    pub fn token_files(&self) -> Vec<PathBuf> {
        let configured = self.configured.lock();
        let files = configured.iter().flat_map(|user| &user.tokens).filter_map(|source| {
            if let TokenSource::File(path) = source { Some(path.clone()) } else { None }
        });
        files.collect()
    }

    /// A token decides, if one is given; otherwise the client's certificate does.
    pub fn identify(&self, authorization: Option<&HeaderValue>, peer: &Peer) -> Result<Caller> {
        if let Some(anybody) = &self.anybody {
            return Ok(anybody.clone());
        }
        let refuse = |fault: &str| Reason::Unauthenticated.because(fault);
        if let Some(header) = authorization {
            let found =
                Digest::of(header).and_then(|token| self.table.read().token(token).cloned());
            return found.ok_or_else(|| {
                refuse(
                    "the token is no user's; send `authorization: Bearer TOKEN` with a valid one",
                )
            });
        }
        let table = self.table.read();
        let mut named = peer.names().iter().filter_map(|name| table.certificates.get(name));
        match (named.next(), peer.names().first()) {
            (Some(first), _) if named.all(|other| other.name() == first.name()) => {
                Ok(first.clone())
            }
            (Some(_), _) => Err(refuse("the certificate names several users; give a token")),
            (None, Some(name)) => Err(refuse(&format!(
                "no user has the certificate {name}; add it in the configuration, or give a token"
            ))),
            (None, None) => Err(refuse("give a token or a client certificate")),
        }
    }

    /// `tolerate` decides whether to go on without a user's new tokens.
    fn install(&self, users: &[User], mut tolerate: impl FnMut(Error) -> Result<()>) -> Result<()> {
        let (mut table, mut kept) = (Table::default(), Vec::new());
        for user in users {
            let name = user.name.as_str();
            let place = |error: Error| error.at(format_args!("users.{name}"));
            let tokens = table.free_tokens(user).or_else(|error| {
                tolerate(place(error)).map(|()| self.table.read().tokens_of(name))
            })?;
            self.enter(Arc::new(user.clone()), tokens, &mut table, &mut kept).map_err(place)?;
        }
        let old = std::mem::replace(&mut *self.table.write(), table);
        let callers = old.tokens.iter().map(|(_, caller)| caller).chain(old.certificates.values());
        callers.filter(|old| !kept.contains(old.ended())).for_each(|old| old.ended().cancel());
        Ok(())
    }

    /// Adds a user's credentials to `table`, and notes in `kept` those that stay as they are.
    fn enter(
        &self,
        user: Arc<User>,
        tokens: Vec<Digest>,
        table: &mut Table,
        kept: &mut Vec<CancellationToken>,
    ) -> Result<()> {
        let unchanged = |old: &User| {
            (&old.name, &old.grants, &old.run_as) == (&user.name, &user.grants, &user.run_as)
        };
        let mut caller = |old: Option<&Caller>| {
            let old = old.filter(|old| old.user().is_some_and(unchanged));
            kept.extend(old.map(|old| old.ended().clone()));
            old.cloned()
                .unwrap_or_else(|| Caller::new(Some(user.clone()), self.stopped.child_token()))
        };
        for digest in tokens {
            table.tokens.push((digest, caller(self.table.read().token(digest))));
        }
        for name in &user.certificates {
            check_free(&user, "certificates", table.certificates.get(name))?;
            let caller = caller(self.table.read().certificates.get(name));
            table.certificates.insert(name.clone(), caller);
        }
        Ok(())
    }
}

fn check_free(user: &User, field: &str, holder: Option<&Caller>) -> Result<()> {
    match holder.map(Caller::name).filter(|other| *other != user.name.as_str()) {
        Some(other) => {
            Err(Error::invalid(field, format!("{other} has the same; give each their own")))
        }
        None => Ok(()),
    }
}

impl Table {
    /// Reads a user's tokens, which must be nobody else's here.
    fn free_tokens(&self, user: &User) -> Result<Vec<Digest>> {
        let mut digests = Vec::new();
        for source in &user.tokens {
            let tokens = source.read().map_err(|error| error.at("token_file"))?;
            digests.extend(tokens.iter().filter_map(|token| Digest::of(token.header())));
        }
        digests.iter().try_for_each(|&digest| check_free(user, "token", self.token(digest)))?;
        Ok(digests)
    }

    fn tokens_of(&self, user: &str) -> Vec<Digest> {
        let own = self.tokens.iter().filter(|(_, caller)| caller.name() == user);
        own.map(|(digest, _)| *digest).collect()
    }

    /// Compares with every token, so that the time tells nothing.
    fn token(&self, given: Digest) -> Option<&Caller> {
        let tokens = self.tokens.iter();
        tokens.fold(None, |found, (digest, caller)| (*digest == given).then_some(caller).or(found))
    }
}

impl UserName {
    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl FromStr for UserName {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        check_name(text)?;
        // Triggers' subscriptions have names such as trigger.NAME and trigger2.NAME.
        if text.contains('.') || text.trim_end_matches(char::is_numeric) == "trigger" {
            let message = "give the user a name without a dot, other than trigger";
            return Err(Reason::InvalidArgument.because(message));
        }
        Ok(Self(text.to_owned()))
    }
}
