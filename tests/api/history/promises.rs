//! What the manual promises for each flow on each broker.

use super::{
    cluster::EMBEDDED,
    flow::{Flow, GROUPS, Kind},
    judge::Promise,
    record::Fault::{self, *},
};

/// What ends the server's connections to its broker.
const SERVER_LOSES_BROKER: &[Fault] = &[KillServer, CutServerPower, KillBroker, CutLink];
const AGENT_LOSES_BROKER: &[Fault] = &[KillEdge, CutEdgePower, KillBroker, CutLink];

pub fn promise(flow: &Flow, broker: &str) -> Promise {
    let forwarded = flow.kind == Kind::Forwarded;
    Promise {
        lanes: match flow.kind {
            // A broker can take a window after it has failed the one before.
            Kind::Forwarded => u32::from(broker == EMBEDDED),
            Kind::Pulled | Kind::Serial => 1,
            Kind::Grouped => GROUPS,
            _ => 0,
        },
        // A lost connection can reorder what was already redelivered.
        reordered_by: if broker == "rabbitmq" { SERVER_LOSES_BROKER } else { &[] },
        revived_by: match broker {
            "kafka" | "rabbitmq" | "redis" if forwarded => AGENT_LOSES_BROKER,
            "kafka" | "nats" | "rabbitmq" => &[KillBroker],
            _ => &[],
        },
        once: flow.detects_duplicates(),
        body_stranded_by: match flow.kind {
            Kind::Streamed if broker != EMBEDDED => SERVER_LOSES_BROKER,
            _ => &[],
        },
    }
}
