//! The command line, and the examples in Python and Go, against the embedded broker.

use std::{process::Stdio, time::Instant};

use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use tokio::{
    io::{AsyncBufReadExt, BufReader},
    process::{Child, Command},
};

use super::Row;
use crate::{
    Options,
    body::{Body, write_file},
    measure::{Amount, Sample, measure},
    messages::{Tally, body},
    process::{command, patiently},
    report::{Check, Figures},
    server::{
        BINARY, Server,
        queue::{Headers, Load, QUEUE},
        trigger::{SERVICE, concurrent},
    },
};

pub const ROW: Row = Row {
    number: 17,
    title: "Other clients",
    repeat: |options, figures| Box::pin(repeat(options, figures)),
    checks,
};

const RUN_EXAMPLE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/examples/run");
const LINES: u64 = 400_000;
const FILE_MIB: u64 = 1024;
/// As many as fit a command line.
const TEXTS: u64 = 1500;
const HANDLED: u64 = 100_000;

const COMMANDS: [&str; 4] = ["send --lines", "receive --lines", "send FILE", "receive -o FILE"];
const LANGUAGES: [&str; 2] = ["python", "go"];
const EXAMPLES: [&str; 2] = ["send", "worker"];

async fn repeat(options: &Options, figures: &mut Figures) -> Result<()> {
    let samples = [lines(options).await?, large_file(options).await?];
    for (name, sample) in COMMANDS.into_iter().zip(samples.concat()) {
        figures.record(&format!("triggerd {name}"), sample);
    }
    for language in LANGUAGES {
        let samples = examples(options, language).await.context(language)?;
        for (name, sample) in EXAMPLES.into_iter().zip(samples) {
            figures.record(&format!("{language} {name}"), sample);
        }
    }
    Ok(())
}

async fn lines(options: &Options) -> Result<[Sample; 2]> {
    let (server, count) = (Server::start(options).await?, options.scaled(LINES));
    let path = write(&server, (0..count).flat_map(|id| [body(id), "\n".into()]))?;
    let amount = Amount::Messages(count);
    let sent = timed(&server, amount, &["send", QUEUE, "--lines", &path], |_| Ok(())).await?;
    let (mut tally, count) = (Tally::new(0..count, options.window), count.to_string());
    let arguments = ["receive", QUEUE, "--lines", "--count", &count];
    let received = timed(&server, amount, &arguments, |line| tally.tick(line)).await?;
    tally.finish()?;
    server.emptied().await.map(|()| [sent, received])
}

/// The command checks the checksum, both ways.
async fn large_file(options: &Options) -> Result<[Sample; 2]> {
    let (server, body) = (Server::start(options).await?, Body::new(options.scaled(FILE_MIB)));
    let path = write(&server, (0..body.chunks).map(|index| body.chunk(index)))?;
    let sent = timed(&server, body.amount(), &["send", QUEUE, &path], |_| Ok(())).await?;
    let copy = path + ".copy";
    let arguments = ["receive", QUEUE, "-o", &copy];
    let received = timed(&server, body.amount(), &arguments, |_| Ok(())).await?;
    ensure!(std::fs::metadata(copy)?.len() == body.size(), "the copy has another size");
    server.emptied().await.map(|()| [sent, received])
}

/// As they are, with stock settings: one `Send` after another, and a worker that prints.
async fn examples(options: &Options, language: &str) -> Result<[Sample; 2]> {
    let (server, count) = (Server::start(options).await?, options.scaled(HANDLED).max(TEXTS + 1));
    let texts = (0..TEXTS).map(|id| String::from_utf8_lossy(&body(id)).into_owned());
    let mut send = client(&server, RUN_EXAMPLE);
    send.args([language, "send", QUEUE]).args(texts).env("PYTHONUNBUFFERED", "1");
    let mut sender = send.spawn()?;
    let sent = rate_of_lines(&mut sender, TEXTS, |_| Ok(())).await?;

    server.publish(&Load::new(TEXTS..count, Headers::None)).await?;
    server.create_trigger(&concurrent(QUEUE, options.window), false).await?;
    let mut worker = client(&server, RUN_EXAMPLE).args([language, "worker", SERVICE]).spawn()?;
    let mut tally = Tally::new(0..count, options.window);
    let handled = rate_of_lines(&mut worker, count, |line| tally.tick(line)).await?;
    tally.finish()?;
    server.emptied().await.map(|()| [sent, handled])
}

fn write(server: &Server, parts: impl Iterator<Item = Bytes>) -> Result<String> {
    let path = server.process.dir().join("input");
    write_file(&path, parts).map(|()| path.display().to_string())
}

fn client(server: &Server, program: &str) -> Command {
    let mut client = Command::from(command(program));
    client.env("TRIGGERD_SERVER", server.address.to_string());
    client.stdout(Stdio::piped()).kill_on_drop(true);
    client
}

/// Runs a `triggerd` command from start to end.
async fn timed(
    server: &Server,
    amount: Amount,
    arguments: &[&str],
    take: impl FnMut(&[u8]) -> Result<()>,
) -> Result<Sample> {
    measure(&server.process, amount, async {
        let mut child = client(server, BINARY).args(arguments).spawn()?;
        read_lines(&mut child, u64::MAX, take).await?;
        let status = child.wait().await?;
        ensure!(status.success(), "{arguments:?} ended with {status}");
        Ok(Vec::new())
    })
    .await
}

/// The clock starts at the first line, which leaves out building and starting the program.
async fn rate_of_lines(
    child: &mut Child,
    count: u64,
    mut take: impl FnMut(&[u8]) -> Result<()>,
) -> Result<Sample> {
    let mut first = None;
    let timing = |line: &[u8]| {
        first.get_or_insert_with(Instant::now);
        take(line)
    };
    let read = read_lines(child, count, timing).await?;
    let first = first.filter(|_| read == count).context("the example ended early")?;
    Ok(Amount::Messages(count - 1).rate(first.elapsed()))
}

/// Shows `take` the output's lines, up to `most`, and counts them.
async fn read_lines(
    child: &mut Child,
    most: u64,
    mut take: impl FnMut(&[u8]) -> Result<()>,
) -> Result<u64> {
    let output = child.stdout.as_mut().context("the output is not piped")?;
    let (mut output, mut line, mut read) =
        (BufReader::with_capacity(1 << 16, output), Vec::new(), 0);
    patiently(async {
        while read < most && output.read_until(b'\n', &mut line).await? > 0 {
            take(line.strip_suffix(b"\n").unwrap_or(&line))?;
            line.clear();
            read += 1;
        }
        anyhow::Ok(read)
    })
    .await
}

fn checks() -> Vec<Check> {
    let commands = COMMANDS.map(|name| format!("triggerd {name}"));
    let examples = LANGUAGES.map(|language| EXAMPLES.map(|name| format!("{language} {name}")));
    commands.iter().chain(examples.as_flattened()).map(|name| Check::shown(name)).collect()
}
