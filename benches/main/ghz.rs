//! Unary calls made by the `ghz` on the path.

use std::{collections::BTreeMap, fs};

use anyhow::{Context, Result, ensure};
use serde::Deserialize;
use serde_json::Value;
use triggerd::proto::DESCRIPTORS;

use crate::{
    measure::{Amount, Sample, measure},
    process::{command, patiently},
    server::Server,
};

/// The same request, many times.
pub struct Calls<'a> {
    pub method: &'a str,
    pub request: &'a Value,
    pub count: u64,
    pub concurrency: u64,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Report {
    rps: f64,
    status_code_distribution: BTreeMap<String, u64>,
    latency_distribution: Option<Vec<Percentile>>,
}

#[derive(Deserialize)]
struct Percentile {
    percentage: u8,
    /// In nanoseconds.
    latency: f64,
}

impl Calls<'_> {
    /// Fails unless every call is OK.
    pub async fn measure(&self, server: &Server) -> Result<Sample> {
        // The bare server has no reflection.
        let protoset = server.process.dir().join("protoset");
        fs::write(&protoset, DESCRIPTORS)?;
        let mut ghz = tokio::process::Command::from(command("ghz"));
        ghz.args(["--insecure", "--disable-template-functions", "--disable-template-data"])
            .args(["--format", "json", "--call", self.method, "--data", &self.request.to_string()])
            .args(["--total", &self.count.to_string()])
            .args(["--concurrency", &self.concurrency.to_string()])
            .arg("--protoset")
            .arg(protoset)
            .arg(server.address.to_string())
            .kill_on_drop(true);
        let mut json = Vec::new();
        let costs = measure(&server.process, Amount::Messages(self.count), async {
            let output = patiently(ghz.output()).await?;
            ensure!(output.status.success(), "ghz: {}", String::from_utf8_lossy(&output.stderr));
            json = output.stdout;
            Ok(Vec::new())
        });
        let costs = costs.await?;
        let report: Report = serde_json::from_slice(&json).context("cannot read ghz's report")?;
        let codes = &report.status_code_distribution;
        ensure!(codes.get("OK") == Some(&self.count), "{} ended with {codes:?}", self.method);
        let millis = |percentage| {
            let mut all = report.latency_distribution.iter().flatten();
            all.find(|found| found.percentage == percentage).map(|found| found.latency / 1e6)
        };
        // ghz's own clock leaves out its start and the writing of its report.
        Ok(Sample { value: report.rps, p50_ms: millis(50), p99_ms: millis(99), ..costs })
    }
}
