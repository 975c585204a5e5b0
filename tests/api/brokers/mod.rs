//! Tests against real brokers. They are ignored by default; `scripts/broker` installs the servers.

#[cfg(feature = "amqp")]
mod amqp;
mod bodies;
#[cfg(feature = "redis")]
mod bodies_shared;
mod bodies_stores;
mod bridging;
pub mod broker;
mod every;
mod forwarding;
#[cfg(feature = "kafka")]
mod kafka;
#[cfg(feature = "nats")]
mod nats;
mod outages;
#[cfg(feature = "postgres")]
mod outbox;
mod portable;
#[cfg(feature = "postgres")]
mod postgres;
#[cfg(feature = "rabbitmq")]
mod rabbitmq;
#[cfg(feature = "redis")]
mod redis;
pub mod relay;
#[cfg(all(feature = "postgres", feature = "redis"))]
mod replicas;
#[cfg(feature = "nats")]
mod sources;
mod table;
mod telemetry;
