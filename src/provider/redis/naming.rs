//! The names of readers in Redis, by which a restarted server knows those that died with it.

use crate::{message::random_token, provider::remote::names};

const MAX_OWNER_BYTES: usize = 100;

/// A reader is called `triggerd/<owner>/<start>/<reader>`.
#[derive(Clone)]
pub struct Naming {
    /// Begins the name of each reader of this connection, in any start of the server.
    pub any_start: String,
    pub this_start: String,
}

impl Naming {
    pub fn new(owner: Option<&str>) -> Self {
        let fit = |owner| names::fit(owner, MAX_OWNER_BYTES, |c| c.is_ascii_graphic() && c != '/');
        let any_start = format!("triggerd/{}/", owner.map_or_else(random_token, fit));
        Self { this_start: format!("{any_start}{}/", random_token()), any_start }
    }

    pub fn new_reader(&self) -> String {
        self.this_start.clone() + &random_token()
    }
}
