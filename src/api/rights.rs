//! What each path asks of its caller. A path that is not listed here is served to nobody.
//!
//! This is the gate: a call passes if its caller holds the right over anything. Its handler then
//! checks the very things that the request names.

use std::sync::LazyLock;

use rustc_hash::FxHashMap;

use self::Need::*;
use crate::access::Right::{self, *};

#[derive(Clone, Copy)]
pub enum Need {
    Nothing,
    AnyUser,
    OneOf(&'static [Right]),
    /// The right over the whole server.
    Everywhere(Right),
}

const READ: Need = OneOf(&[Read]);
const SEND: Need = OneOf(&[Send]);
const RECEIVE: Need = OneOf(&[Receive]);
const ADMIN: Need = OneOf(&[Admin]);
/// Whoever receives a request may answer it.
const SEND_OR_REPLY: Need = OneOf(&[Send, Receive]);
const OWN_OR_ADMIN: Need = OneOf(&[Receive, Admin]);

const PATHS: &[(&str, Need)] = &[
    ("/healthz", Nothing),
    ("/readyz", Nothing),
    ("/metrics", Everywhere(Read)),
    ("/", Nothing),
    ("/console", Nothing),
    ("/grpc.health.v1.Health/Check", Nothing),
    ("/grpc.health.v1.Health/Watch", Nothing),
    ("/grpc.reflection.v1.ServerReflection/ServerReflectionInfo", AnyUser),
    ("/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo", AnyUser),
    ("/triggerd.v1.AgentService/ListAgents", READ),
    ("/triggerd.v1.AgentService/GetAgent", READ),
    ("/triggerd.v1.AgentService/UpdateAgent", ADMIN),
    ("/triggerd.v1.AgentService/PauseAgent", ADMIN),
    ("/triggerd.v1.AgentService/ResumeAgent", ADMIN),
    ("/triggerd.v1.AgentService/RetryAgent", ADMIN),
    ("/triggerd.v1.ConsumerService/CreateConsumer", OWN_OR_ADMIN),
    ("/triggerd.v1.ConsumerService/GetConsumer", OneOf(&[Read, Receive])),
    ("/triggerd.v1.ConsumerService/ListConsumers", READ),
    ("/triggerd.v1.ConsumerService/UpdateConsumer", OWN_OR_ADMIN),
    ("/triggerd.v1.ConsumerService/DeleteConsumer", OWN_OR_ADMIN),
    ("/triggerd.v1.ConsumerService/Receive", RECEIVE),
    ("/triggerd.v1.ConsumerService/Listen", RECEIVE),
    // The sender of a request also reads and settles a large reply with these.
    ("/triggerd.v1.ConsumerService/Acknowledge", SEND_OR_REPLY),
    ("/triggerd.v1.ConsumerService/Release", SEND_OR_REPLY),
    ("/triggerd.v1.ConsumerService/ExtendLease", SEND_OR_REPLY),
    ("/triggerd.v1.ConsumerService/ReceiveStream", SEND_OR_REPLY),
    ("/triggerd.v1.ConsumerService/CloseStream", SEND_OR_REPLY),
    ("/triggerd.v1.ConsumerService/Reject", RECEIVE),
    ("/triggerd.v1.DestinationService/ListConnections", READ),
    ("/triggerd.v1.DestinationService/ListDestinations", READ),
    ("/triggerd.v1.DestinationService/GetDestination", READ),
    ("/triggerd.v1.DestinationService/BrowseDestination", RECEIVE),
    ("/triggerd.v1.DestinationService/PurgeDestination", ADMIN),
    ("/triggerd.v1.ForwardService/Forward", SEND),
    ("/triggerd.v1.ProducerService/Send", SEND_OR_REPLY),
    ("/triggerd.v1.ProducerService/Publish", SEND_OR_REPLY),
    ("/triggerd.v1.ProducerService/Request", SEND),
    ("/triggerd.v1.ProducerService/SendStream", SEND_OR_REPLY),
    ("/triggerd.v1.ProducerService/GetUpload", SEND_OR_REPLY),
    ("/triggerd.v1.ReceiverService/ListReceivers", READ),
    ("/triggerd.v1.ReceiverService/GetReceiver", READ),
    ("/triggerd.v1.ReceiverService/WatchReceivers", READ),
    ("/triggerd.v1.ReceiverService/SetReceiverState", ADMIN),
    ("/triggerd.v1.ServerService/Diagnose", READ),
    ("/triggerd.v1.ServerService/GetConfigurationStatus", Everywhere(Read)),
    ("/triggerd.v1.ServerService/ReloadConfiguration", Everywhere(Admin)),
    ("/triggerd.v1.TriggerService/CreateTrigger", ADMIN),
    ("/triggerd.v1.TriggerService/GetTrigger", READ),
    ("/triggerd.v1.TriggerService/ListTriggers", READ),
    ("/triggerd.v1.TriggerService/UpdateTrigger", ADMIN),
    ("/triggerd.v1.TriggerService/DeleteTrigger", ADMIN),
    ("/triggerd.v1.TriggerService/EnableTrigger", ADMIN),
    ("/triggerd.v1.TriggerService/DisableTrigger", ADMIN),
    ("/triggerd.v1.TriggerService/SuspendTrigger", ADMIN),
    ("/triggerd.v1.TriggerService/ResumeTrigger", ADMIN),
    ("/triggerd.v1.TriggerService/WatchTriggers", READ),
    ("/triggerd.v1.TriggerService/GetThrottle", READ),
    ("/triggerd.v1.TriggerService/UpdateThrottle", Everywhere(Admin)),
    ("/triggerd.v1.TriggerService/ListOpenJoins", READ),
    ("/triggerd.v1.TriggerService/ListDeadLetters", RECEIVE),
    ("/triggerd.v1.TriggerService/ReadDeadLetter", RECEIVE),
    ("/triggerd.v1.TriggerService/PurgeDeadLetters", ADMIN),
    ("/triggerd.v1.TriggerService/ReplayDeadLetters", ADMIN),
    ("/triggerd.v1.WorkerService/Work", RECEIVE),
];

/// Static pages, which load before anybody has typed a token.
const PAGES: &str = "/console/";

/// The listed path that `path` falls under, and what it needs.
pub fn of(path: &str) -> Option<(&'static str, Need)> {
    static TABLE: LazyLock<FxHashMap<&str, Need>> =
        LazyLock::new(|| PATHS.iter().copied().collect());
    let listed = TABLE.get_key_value(path).map(|(path, need)| (*path, *need));
    listed.or_else(|| path.starts_with(PAGES).then_some((PAGES, Nothing)))
}
