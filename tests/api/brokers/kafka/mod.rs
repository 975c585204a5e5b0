//! The Kafka provider against a real broker.

use triggerd::provider::kafka::open;

mod conformance {
    use super::{super::broker::Relayed, open};

    triggerd::conformance_tests!(
        #[ignore = "needs scripts/broker"]
        Relayed::new("kafka", "URL", open).await
    );
}
