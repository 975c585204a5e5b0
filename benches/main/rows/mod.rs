//! The rows of the report. To add one, write its file and list it here.

mod broker;
mod clients;
mod dapr;
mod download;
mod files;
mod forwarding;
mod growth;
mod inputs;
mod latency;
mod listener;
mod memory;
mod providers;
mod replicas;
mod telemetry;
mod triggers;
mod unary;
mod upload;

use anyhow::Result;
use futures_util::future::LocalBoxFuture;

use crate::{
    Options,
    report::{Check, Figures},
};

pub static ROWS: &[Row] = &[
    broker::ROW,
    triggers::ROW,
    providers::ROW,
    dapr::ROW,
    download::ROW,
    upload::ROW,
    unary::ROW,
    forwarding::ROW,
    memory::ROW,
    growth::ROW,
    listener::ROW,
    files::ROW,
    replicas::ROW,
    telemetry::ROW,
    inputs::ROW,
    latency::ROW,
    clients::ROW,
];

pub struct Row {
    pub number: u32,
    pub title: &'static str,
    /// Measures every figure once, on fresh servers.
    pub repeat: for<'a> fn(&'a Options, &'a mut Figures) -> LocalBoxFuture<'a, Result<()>>,
    pub checks: fn() -> Vec<Check>,
}

pub fn find(number: &str) -> Result<&'static Row, String> {
    ROWS.iter().find(|row| number.parse() == Ok(row.number)).ok_or_else(|| {
        format!("the rows are {:?}", ROWS.iter().map(|row| row.number).collect::<Vec<_>>())
    })
}
