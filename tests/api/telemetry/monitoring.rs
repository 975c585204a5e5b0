//! The dashboard, the alert rules and the manual, against a real scrape.

use std::{collections::BTreeSet, fs, process::Command};

use regex::Regex;
use serde_json::{Value, json};

use super::metrics::scrape_of_a_busy_server;

const DIR: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/deploy/observability");
const DASHBOARD: &str = include_str!("../../../deploy/observability/dashboard.json");
const ALERTS: &str = include_str!("../../../deploy/observability/alerts.yaml");
const MANUAL: &str = include_str!("../../../docs/metrics.md");

fn found(pattern: &str, text: &str) -> BTreeSet<String> {
    Regex::new(pattern).unwrap().captures_iter(text).map(|groups| groups[1].to_owned()).collect()
}

#[cfg(target_os = "linux")]
#[tokio::test]
async fn all_metrics_that_are_named_are_exported_and_all_are_in_the_manual() {
    let scrape = scrape_of_a_busy_server().await;
    let (name, series) = (r"\b((?:triggerd|process)_[a-z_]+)", r"(?m)^([a-z_]+)");
    let families = found(r"# TYPE (\S+)", &scrape.text);
    assert_eq!(found(name, MANUAL), families);
    for text in [DASHBOARD, ALERTS] {
        let (named, exported) = (found(name, text), found(series, &scrape.text));
        assert!(named.len() > 10);
        assert_eq!(named.difference(&exported).collect::<Vec<_>>(), [""; 0]);
    }
}

fn promtool(arguments: &[&str], input: &str) {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, input).unwrap();
    let mut command = Command::new("promtool");
    command.args(arguments).current_dir(DIR).stdin(file.reopen().unwrap());
    let output = command.output().expect("promtool is not installed");
    let said = [output.stdout, output.stderr].concat();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&said));
}

#[tokio::test]
#[ignore = "needs promtool"]
async fn promtool_accepts_a_scrape_the_rules_and_the_dashboards_queries() {
    promtool(&["check", "metrics"], &scrape_of_a_busy_server().await.text);
    promtool(&["check", "rules", "--lint-fatal", "alerts.yaml"], "");
    promtool(&["test", "rules", "alerts_test.yaml"], "");
    let tests = fs::read_to_string(format!("{DIR}/alerts_test.yaml")).unwrap();
    assert_eq!(found(r"alertname: (\w+)", &tests), found(r"alert: (\w+)", ALERTS));

    let dashboard: Value = DASHBOARD.parse().unwrap();
    let panels = dashboard["panels"].as_array().unwrap().iter();
    let targets = panels.filter_map(|panel| panel["targets"].as_array()).flatten();
    let rule = |(number, target): (usize, &Value)| {
        let query = target["expr"].as_str().unwrap().replace("$__rate_interval", "1m");
        json!({"record": format!("query:{number}"), "expr": query})
    };
    let rules: Vec<_> = targets.enumerate().map(rule).collect();
    assert!(rules.len() > 20);
    promtool(
        &["check", "rules", "/dev/stdin"],
        &json!({"groups": [{"name": "all", "rules": rules}]}).to_string(),
    );
}
