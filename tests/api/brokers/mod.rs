//! Tests against real brokers. They are ignored by default; `scripts/broker` installs the servers.

mod broker;
#[cfg(feature = "rabbitmq")]
mod rabbitmq;
#[cfg(feature = "kafka")]
mod kafka;
#[cfg(feature = "redis")]
mod redis;
mod every;
#[cfg(feature = "nats")]
mod nats;
mod outages;
mod portable;
mod relay;
