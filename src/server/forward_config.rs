//! A connection's `forward` section in the configuration file.

use std::{path::PathBuf, str::FromStr};

use bytesize::ByteSize;
use serde::Deserialize;

use super::config::Text;
use crate::proto::{AgentSettings, FailurePolicy};

type Time = Option<Text<Length>>;

#[derive(Clone, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct ForwardConfig {
    /// Free text of up to 16 KiB. Default: none.
    notes: Option<String>,
    /// The quota on waiting bytes; at least the high threshold. Default: no limit.
    bytes_maximum: Option<Text<OrUnset<ByteSize>>>,
    /// Above it, the agent logs a warning and shows `over_threshold`. Default: none.
    bytes_threshold_high: Option<Text<OrUnset<ByteSize>>>,
    /// At or below it, that ends; below the high one. Default: the high one.
    bytes_threshold_low: Option<Text<OrUnset<ByteSize>>>,
    /// The quota on waiting messages; at least the high threshold. Default: no limit.
    messages_maximum: Option<Text<OrUnset<u64>>>,
    /// As `bytes_threshold_high`, in messages. Default: none.
    messages_threshold_high: Option<Text<OrUnset<u64>>>,
    /// As `bytes_threshold_low`, in messages. Default: the high one.
    messages_threshold_low: Option<Text<OrUnset<u64>>>,
    /// Counts the body, properties, correlation id and type. Default: `2147483647`.
    maximum_message_size: Option<Text<ByteSize>>,
    /// The wait before the first retry; at least `1ms`. Default: `20s`.
    retry_delay_base: Time,
    /// Each wait is the last one times this, until something is forwarded; at least 1. Default:
    /// `1`.
    retry_delay_multiplier: Option<Text<f64>>,
    /// The longest wait; at least `1ms`, and at least the base unless the multiplier is 1. Default:
    /// `180s`.
    retry_delay_maximum: Time,
    /// How many messages to wait for; at least 1. A backlog goes in windows of up to 1 MiB.
    /// Default: `10`.
    window_size: Option<Text<u32>>,
    /// How long a message waits for its window to fill. Default: `0s`.
    window_interval: Time,
    /// How long a message may wait. Default: `0s`, which is for ever.
    time_to_live: Time,
    /// Bytes in memory on their way out; at most a quarter of `memory_budget`. Default: an eighth
    /// of it.
    message_buffer_size: Option<Text<OrUnset<ByteSize>>>,
    /// Log each message that is redirected, or refused on receiving. Default: `true`.
    logging_enabled: Option<bool>,
    /// For a message past `time_to_live` or its own `expire_time`: `redirect`, `log`, `discard` or
    /// `forward`. Default: `redirect`.
    expiry_policy: Option<Text<Policy>>,
    /// For a message that the far side refuses for good: `redirect`, `log` or `discard`. Default:
    /// `redirect`.
    refusal_policy: Option<Text<Policy>>,
    /// Where the backlog is kept, relative to this file. Default: the data directory.
    pub paging_directory: Option<Text<PathBuf>>,
}

/// -1 stands for the default, as it does in WebLogic.
#[derive(Clone, Copy)]
struct OrUnset<T>(Option<T>);

#[derive(Clone, Copy)]
struct Length(prost_types::Duration);

#[derive(Clone, Copy)]
struct Policy(FailurePolicy);

impl ForwardConfig {
    pub fn settings(&self) -> AgentSettings {
        let given = self.clone();
        let size = |size: Option<Text<OrUnset<ByteSize>>>| Some(size?.0.0?.as_u64());
        let count = |count: Option<Text<OrUnset<u64>>>| count?.0.0;
        let time = |time: Time| Some(time?.0.0);
        let policy = |policy: Option<Text<Policy>>| policy.map_or(0, |policy| policy.0.0.into());
        AgentSettings {
            notes: given.notes.unwrap_or_default(),
            bytes_maximum: size(given.bytes_maximum),
            bytes_threshold_high: size(given.bytes_threshold_high),
            bytes_threshold_low: size(given.bytes_threshold_low),
            messages_maximum: count(given.messages_maximum),
            messages_threshold_high: count(given.messages_threshold_high),
            messages_threshold_low: count(given.messages_threshold_low),
            maximum_message_size: given.maximum_message_size.map(|size| size.0.as_u64()),
            retry_delay_base: time(given.retry_delay_base),
            retry_delay_multiplier: given.retry_delay_multiplier.map(|number| number.0),
            retry_delay_maximum: time(given.retry_delay_maximum),
            window_size: given.window_size.map(|number| number.0),
            window_interval: time(given.window_interval),
            time_to_live: time(given.time_to_live),
            message_buffer_size: size(given.message_buffer_size),
            logging_enabled: given.logging_enabled,
            expiry_policy: policy(given.expiry_policy),
            refusal_policy: policy(given.refusal_policy),
        }
    }
}

impl<T: FromStr> FromStr for OrUnset<T> {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let amount = (text != "-1").then(|| text.parse()).transpose();
        amount.map(Self).map_err(|_| "give an amount of 0 or more, or -1 for the default")
    }
}

impl FromStr for Length {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let length = humantime::parse_duration(text).map_err(|cause| cause.to_string())?;
        length.try_into().map(Self).map_err(|_| "this is too long".to_owned())
    }
}

impl FromStr for Policy {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let policy =
            FailurePolicy::from_str_name(&format!("FAILURE_POLICY_{}", text.to_uppercase()));
        policy.map(Self).ok_or("give a policy of redirect, log, discard or forward")
    }
}
