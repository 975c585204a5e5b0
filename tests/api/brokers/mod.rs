//! Tests against real brokers. They are ignored by default; `scripts/broker` installs the servers.

mod broker;
mod relay;
