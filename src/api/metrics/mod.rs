//! `/metrics`: the statuses, read when somebody asks.

mod calls;
mod machine;
mod steady;
mod survey;
mod takers;

use std::{fmt, path::PathBuf, time::Duration};

use bytes::Bytes;
use tokio::{sync::Mutex, time::Instant};

pub use self::calls::CountCalls;
use self::{steady::Steady, survey::Surveys};
use super::Api;
use crate::telemetry::{meters, sheet::Sheet};

/// Scrapes within this time share one answer, which bounds what any number of them can cost.
const FRESH: Duration = Duration::from_millis(500);

pub struct Metrics {
    api: Api,
    data_dir: PathBuf,
    memory: Mutex<Memory>,
}

/// What one scrape leaves for the next.
#[derive(Default)]
struct Memory {
    answer: Option<(Instant, Bytes)>,
    steady: Steady,
    surveys: Surveys,
}

impl Metrics {
    pub fn new(api: Api, data_dir: PathBuf) -> Self {
        Self { api, data_dir, memory: Mutex::default() }
    }

    /// Cancel-safe.
    pub async fn scrape(&self) -> Result<Bytes, fmt::Error> {
        let Memory { answer, steady, surveys } = &mut *self.memory.lock().await;
        if let Some((_, text)) = answer.as_ref().filter(|(made, _)| made.elapsed() < FRESH) {
            return Ok(text.clone());
        }
        let mut sheet = Sheet::default();
        let interests = takers::report(&mut sheet, &self.api, steady);
        surveys.report(&mut sheet, &self.api, &self.data_dir, interests).await;
        self.report_connections(&mut sheet);
        self.report_budget(&mut sheet);
        meters::report_sends(&mut sheet);
        meters::report_incidents(&mut sheet);
        calls::report(&mut sheet);
        let text = Bytes::from(sheet.into_text()?);
        *answer = Some((Instant::now(), text.clone()));
        Ok(text)
    }

    fn report_connections(&self, sheet: &mut Sheet) {
        for connection in self.api.context.connections.iter() {
            let provider = &connection.provider;
            let labels = [("connection", &*connection.name), ("provider", provider.name())];
            let help = "1 if the connection's broker can take messages.";
            sheet.gauge("triggerd_connection_up", help, &labels, provider.health().is_ok().into());
        }
    }

    fn report_budget(&self, sheet: &mut Sheet) {
        let budget = &self.api.context.budget;
        for (direction, used) in ["incoming", "outgoing"].into_iter().zip(budget.used()) {
            let labels = [("direction", direction)];
            let help = "One direction's half of the memory budget.";
            sheet.gauge("triggerd_memory_budget_bytes", help, &labels, (budget.bytes() / 2) as f64);
            let help = "What messages take of it.";
            sheet.gauge("triggerd_memory_used_bytes", help, &labels, used as f64);
        }
    }
}

fn report_omitted(sheet: &mut Sheet, kind: &str, count: usize) {
    let help = "Things that have no series, because there are too many.";
    sheet.gauge("triggerd_metrics_omitted", help, &[("kind", kind)], count as f64);
}

/// Fixes the start time that the metrics show.
pub fn note_start() {
    std::sync::LazyLock::force(&machine::STARTED_MILLIS);
}
