//! The RabbitMQ provider, against a real broker.

use triggerd::provider::rabbitmq::open;

mod conformance {
    use super::{super::broker::Relayed, open};

    triggerd::conformance_tests!(
        #[ignore = "needs scripts/broker"]
        Relayed::new("rabbitmq", "URL", open).await
    );
}
