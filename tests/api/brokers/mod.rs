//! Tests against real brokers. They are ignored by default; `scripts/broker` installs the servers.

mod bodies;
#[cfg(feature = "redis")]
mod bodies_shared;
mod bodies_stores;
#[cfg(feature = "amqp")]
mod amqp;
mod broker;
mod every;
#[cfg(feature = "kafka")]
mod kafka;
#[cfg(feature = "nats")]
mod nats;
mod forwarding;
mod outages;
mod portable;
#[cfg(feature = "rabbitmq")]
mod rabbitmq;
#[cfg(feature = "redis")]
mod redis;
mod relay;
#[cfg(feature = "redis")]
mod redis;
pub mod relay;
