//! The Lua script that does in one step what takes several commands, and the keys that it uses.

use std::sync::LazyLock;

use redis::{Cmd, Script, cmd};

use crate::{error::quote, message::Destination};

const SOURCE: &str = concat!(
    include_str!("lua/streams.lua"),
    include_str!("lua/groups.lua"),
    include_str!("lua/plain.lua"),
    "return operations[ARGV[1]](unpack(ARGV, 2))",
);

static SCRIPT: LazyLock<Script> = LazyLock::new(|| Script::new(SOURCE));

/// The most ids in one call. Redis serves nobody else meanwhile, and Lua's stack is small.
pub const BATCH: usize = 1000;

pub fn load() -> Cmd {
    cmd("SCRIPT").arg("LOAD").arg(SOURCE).take()
}

/// A destination's keys. No destination can name the two beside the stream.
#[derive(Clone)]
pub struct Stream {
    pub key: String,
    /// A stream that gains an entry whenever something is given back, to wake blocked readers.
    pub returns: String,
    /// A hash of the oldest entry that each plain subscription needs.
    bookmarks: String,
    /// `queue` or `topic`.
    pub kind: &'static str,
}

impl Stream {
    pub fn of(destination: &Destination) -> Self {
        // A native responder can then use the reply address as it is.
        let key = if destination.is_reply() { destination.as_str() } else { destination.name() };
        Self {
            key: key.to_owned(),
            returns: format!("triggerd://returns/{key}"),
            bookmarks: format!("triggerd://bookmarks/{key}"),
            kind: if destination.is_topic() { "topic" } else { "queue" },
        }
    }

    /// A call of one of the script's operations, to which its arguments are added.
    pub fn call(&self, operation: &str) -> Cmd {
        let keys = [&self.key, &self.returns, &self.bookmarks];
        cmd("EVALSHA").arg(SCRIPT.get_hash()).arg(keys.len()).arg(&keys[..]).arg(operation).take()
    }

    /// How errors name it.
    pub fn title(&self) -> String {
        format!("stream {}", quote(&self.key))
    }
}
