//! What the trigger commands print, for people or for scripts.

use crate::{
    cli::{
        failure::Result,
        format::{Format, Row, brief, time},
    },
    proto::{DeadLetter, OpenJoin, RoutingRule, Throttle, Trigger, WatchTriggersResponse},
};

impl Format {
    pub fn change(self, change: &WatchTriggersResponse) -> Result<()> {
        let trigger = change.trigger.clone().unwrap_or_default();
        let state = if change.deleted { "deleted".to_owned() } else { state(&trigger) };
        self.event("WatchTriggersResponse", change, &[&trigger.name, &state, &remark(&trigger)])
    }
}

impl Row for Trigger {
    const MESSAGE: &str = "Trigger";
    const HEADING: &[&str] = &[
        "NAME",
        "STATE",
        "SOURCES",
        "SERVICES",
        "RUNNING",
        "PENDING",
        "SUCCEEDED",
        "DEAD",
        "NOTE",
    ];

    fn cells(&self) -> Vec<String> {
        let status = self.status.clone().unwrap_or_default();
        let counters = status.counters.unwrap_or_default();
        let sources: Vec<_> = self.sources.iter().map(|source| &*source.destination).collect();
        let target = |rule: &RoutingRule| match (&*rule.destination, &*rule.connection) {
            ("", _) => rule.service.clone(),
            (destination, "") => format!(">{destination}"),
            (destination, connection) => format!(">{destination}@{connection}"),
        };
        let services: Vec<_> = self.rules.iter().map(target).collect();
        vec![
            self.name.clone(),
            state(self),
            sources.join(","),
            services.join(","),
            format!("{}/{}", status.running, status.throttled_concurrency),
            status.pending.to_string(),
            counters.succeeded.to_string(),
            counters.dead_lettered.to_string(),
            remark(self),
        ]
    }
}

impl Row for Throttle {
    const MESSAGE: &str = "Throttle";
    const HEADING: &[&str] = &["MAX TOTAL", "PERCENT"];

    fn cells(&self) -> Vec<String> {
        let cap = self.max_total_concurrency.map_or("none".to_owned(), |cap| cap.to_string());
        vec![cap, self.concurrency_percent.unwrap_or(100).to_string()]
    }
}

impl Row for OpenJoin {
    const MESSAGE: &str = "OpenJoin";
    const HEADING: &[&str] = &["KEY", "OPENED", "EXPIRES", "PRESENT", "MISSING"];

    fn cells(&self) -> Vec<String> {
        let (opened, expires) = (time(self.open_time), time(self.expire_time));
        vec![self.key.clone(), opened, expires, self.present.join(","), self.missing.join(",")]
    }
}

impl Row for DeadLetter {
    const MESSAGE: &str = "DeadLetter";
    const HEADING: &[&str] = &["ID", "TIME", "REASON", "ORIGIN", "BYTES", "ERROR"];

    fn cells(&self) -> Vec<String> {
        vec![
            self.message.as_ref().map(|message| message.id.clone()).unwrap_or_default(),
            time(self.dead_time),
            self.reason().as_str_name().trim_start_matches("DEAD_LETTER_REASON_").to_lowercase(),
            self.origin.clone(),
            self.body_size.to_string(),
            brief(&self.error).to_owned(),
        ]
    }
}

fn state(trigger: &Trigger) -> String {
    let state = trigger.status.as_ref().map(|status| status.state().as_str_name());
    state.unwrap_or_default().trim_start_matches("TRIGGER_STATE_").to_lowercase()
}

/// Why the trigger is in its state, or else its last error.
fn remark(trigger: &Trigger) -> String {
    match &trigger.status {
        Some(status) if !status.cause.is_empty() => brief(&status.cause).to_owned(),
        Some(status) if !status.last_error.is_empty() => {
            format!("last error: {}", brief(&status.last_error))
        }
        _ => String::new(),
    }
}
