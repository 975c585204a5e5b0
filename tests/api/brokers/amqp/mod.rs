//! The AMQP 1.0 provider, against Artemis and RabbitMQ.

mod connecting;
mod destinations;
mod jms;
mod native;
mod rabbitmq;
mod rig;
mod selectors;
mod settling;

use triggerd::provider::amqp::open;

mod conformance {
    use super::{super::broker::Relayed, open};

    triggerd::conformance_tests!(
        #[ignore = "needs scripts/broker"]
        Relayed::new("artemis", "URL", open).await
    );
}
