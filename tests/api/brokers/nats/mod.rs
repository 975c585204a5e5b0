//! The NATS provider against a real server.

use triggerd::provider::nats::open;

mod conformance {
    use super::{super::broker::Relayed, open};

    triggerd::conformance_tests!(
        #[ignore = "needs scripts/broker"]
        Relayed::new("nats", "URL", open).await
    );
}
