//! Measures triggerd against its baselines and prints Markdown tables. Linux only.
//!
//! `cargo bench [--features kafka] -- [--rows 1,3] [--brokers nats,redis] [--scale 0.1]`

mod body;
mod ghz;
mod link;
mod machine;
mod measure;
mod messages;
mod peers;
mod process;
mod report;
mod rows;
mod server;

use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};
use clap::Parser;
use tempfile::TempDir;
use tokio::signal::unix::{SignalKind, signal};

use self::{
    report::Figures,
    rows::{ROWS, Row},
};

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// Measures triggerd against its baselines. Install the brokers with `scripts/broker install`.
#[derive(Parser)]
#[command(override_usage = "cargo bench [--features kafka] -- [OPTIONS]")]
pub struct Options {
    /// The rows to run [default: all]
    #[arg(long, value_delimiter = ',', value_parser = rows::find)]
    rows: Vec<&'static Row>,
    /// How often to measure each figure
    #[arg(long, default_value_t = 3, value_parser = clap::value_parser!(u32).range(1..))]
    repeats: u32,
    /// Multiplies every count and size; the targets are meant for 1
    #[arg(long, default_value_t = 1.0)]
    scale: f64,
    /// How many messages triggerd's clients keep in flight, and in row 3 the native ones too
    #[arg(long, default_value_t = 2000, value_parser = clap::value_parser!(u32).range(100..=10_000))]
    window: u32,
    /// The brokers to run [default: all that are installed]
    #[arg(long, value_delimiter = ',')]
    brokers: Vec<peers::Kind>,
    /// Run no broker but the embedded one
    #[arg(long, conflicts_with = "brokers")]
    no_peers: bool,
    /// The Dapr sidecar that row 4 runs
    #[arg(long, value_name = "PATH")]
    daprd: Option<PathBuf>,
    /// Where the temporary data directories go; a full run needs 12 GiB
    #[arg(long, default_value = env!("CARGO_TARGET_TMPDIR"))]
    dir: PathBuf,
    /// Passed by `cargo bench` and not by `cargo test`.
    #[arg(long, hide = true)]
    bench: bool,
    /// Be the bare tonic server, with a body of this many chunks.
    #[arg(long, hide = true)]
    serve_bare: Option<u64>,
}

impl Options {
    fn scaled(&self, full: u64) -> u64 {
        ((full as f64 * self.scale).round() as u64).max(1)
    }

    fn private_dir(&self) -> Result<TempDir> {
        let dir = tempfile::Builder::new().prefix("bench-").tempdir_in(&self.dir);
        dir.with_context(|| format!("cannot make a directory in {}", self.dir.display()))
    }
}

#[tokio::main]
async fn main() -> Result<()> {
    let options = Options::parse();
    if let Some(chunks) = options.serve_bare {
        return peers::bare::serve(chunks).await;
    }
    if !options.bench {
        eprintln!("to measure, run `cargo bench`");
        return Ok(());
    }
    ensure!(options.scale > 0.0 && options.scale <= 100.0, "give a --scale above 0, up to 100");
    let mut interrupt = signal(SignalKind::interrupt())?;
    let mut terminate = signal(SignalKind::terminate())?;
    let mut hangup = signal(SignalKind::hangup())?;
    // Dropping the run ends its servers and removes their data.
    tokio::select! {
        result = run(&options) => return result,
        _ = interrupt.recv() => {}
        _ = terminate.recv() => {}
        _ = hangup.recv() => {}
    }
    bail!("interrupted")
}

async fn run(options: &Options) -> Result<()> {
    println!("{}", machine::describe(options)?);
    let rows = if options.rows.is_empty() { ROWS.iter().collect() } else { options.rows.clone() };
    let mut failed = Vec::new();
    for row in rows {
        println!("## {}. {}\n", row.number, row.title);
        let mut figures = Figures::default();
        // A repeat runs every contestant once, so that a slow spell hits them alike.
        for repeat in 1..=options.repeats {
            eprintln!("row {}, repeat {repeat} of {}", row.number, options.repeats);
            figures.repeat = repeat;
            if let Err(error) = (row.repeat)(options, &mut figures).await {
                println!("**Failed** in repeat {repeat}:\n\n```\n{error:#}\n```\n");
                failed.push(row.number);
                break;
            }
        }
        println!("{}", figures.tables(&(row.checks)()));
    }
    ensure!(failed.is_empty(), "these rows failed: {failed:?}");
    Ok(())
}
