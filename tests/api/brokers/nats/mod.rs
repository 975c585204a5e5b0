//! The NATS provider against a real server, with the native client on the other end.

mod access;
mod cluster;
mod existing;
mod failures;
mod native;
mod rig;

mod conformance {
    use super::{super::broker::Relayed, rig::open};

    triggerd::conformance_tests!(
        #[ignore = "needs scripts/broker"]
        Relayed::new("nats", "URL", open).await
    );
}
