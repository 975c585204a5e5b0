//! The Redis Streams provider.

use triggerd::provider::redis::open;

mod conformance {
    use super::{super::broker::Relayed, open};

    triggerd::conformance_tests!(
        #[ignore = "needs scripts/broker"]
        Relayed::new("redis", "URL", open).await
    );
}
