//! The baselines, each in its own process.

pub mod bare;
pub mod nats;
pub mod rabbitmq;

use std::{collections::VecDeque, env, path::PathBuf, time::Instant};

use anyhow::Result;

use crate::{Options, measure::Latencies, messages::Ids, process::patiently};

/// A peer's program, if peers are wanted and it is on PATH.
fn find(options: &Options, program: &str) -> Option<PathBuf> {
    let path = env::var_os("PATH").filter(|_| !options.no_peers)?;
    env::split_paths(&path).map(|dir| dir.join(program)).find(|path| path.is_file())
}

/// Keeps `window` sends unconfirmed. `send` returns the future of a confirmation.
async fn pipeline<C: Future<Output = Result<()>>>(
    mut ids: Ids,
    window: u32,
    send: impl AsyncFn(u64) -> Result<C>,
) -> Result<Latencies> {
    let (mut unconfirmed, mut latencies) = (VecDeque::new(), Vec::new());
    loop {
        for id in ids.by_ref().take(window as usize - unconfirmed.len()) {
            unconfirmed.push_back((Instant::now(), send(id).await?));
        }
        let Some((sent, confirmation)) = unconfirmed.pop_front() else { return Ok(latencies) };
        patiently(confirmation).await?;
        latencies.push(sent.elapsed());
    }
}
