//! How hard a store is driven.

use std::time::Duration;

#[derive(Clone, Copy)]
pub(super) struct Pace {
    /// The most reads that one reader has started and not yet taken.
    pub read_ahead: usize,
    /// A write takes no more once it has this much, so that its room comes back while others wait.
    /// An upload queues twice as much.
    pub write_bytes: usize,
    /// How long a commit of less than that waits for more.
    pub linger: Duration,
    /// How often an idle upload shows other servers that it is running.
    pub heartbeat: Option<Duration>,
    pub sweep_interval: Duration,
}

impl Pace {
    pub const LOCAL: Self = Self {
        read_ahead: 3,
        write_bytes: 2 << 20,
        linger: Duration::from_millis(2),
        heartbeat: None,
        sweep_interval: Duration::from_secs(5 * 60),
    };

    /// Each call is slow and may be billed, and many can run at once.
    pub const SHARED: Self = Self {
        read_ahead: 8,
        write_bytes: 4 << 20,
        linger: Duration::from_millis(50),
        heartbeat: Some(Duration::from_secs(60)),
        sweep_interval: Duration::from_secs(30 * 60),
    };
}
