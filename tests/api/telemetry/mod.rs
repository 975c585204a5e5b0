//! Traces, metrics, logs and probes.

mod collector;
mod exporting;
mod metrics;
mod monitoring;
pub mod scrape;
pub mod traces;

use tonic::Request;
use triggerd::{
    message::time::{now_millis, timestamp},
    proto::{Message, SendRequest},
};

use crate::harness::{Server, message};

/// A sampled context whose ids repeat one hexadecimal digit.
pub fn context(digit: char) -> String {
    let id = |length| digit.to_string().repeat(length);
    format!("00-{}-{}-01", id(32), id(16))
}

pub fn sent_ago(seconds: i64) -> Message {
    Message { send_time: Some(timestamp(now_millis() - seconds * 1000)), ..message("old") }
}

fn traced<T>(request: T, traceparent: &str) -> Request<T> {
    let mut request = Request::new(request);
    request.metadata_mut().insert("traceparent", traceparent.parse().unwrap());
    request.metadata_mut().insert("tracestate", "vendor=1".parse().unwrap());
    request
}

impl Server {
    /// Starts it again with these variables.
    async fn restart_with(&mut self, variables: &[(&str, &str)]) {
        self.kill();
        let mut command = self.serve_command();
        command.env_clear().envs(variables.iter().copied());
        self.boot_with(command).await;
    }

    /// Sends with a trace context in the call's metadata.
    pub async fn send_in(&self, traceparent: &str, destination: &str, messages: Vec<Message>) {
        let request =
            SendRequest { destination: destination.into(), messages, ..Default::default() };
        self.producer().send(traced(request, traceparent)).await.unwrap();
    }
}
