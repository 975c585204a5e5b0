//! A Redis stream and a consumer group, through redis.

use std::time::Instant;

use anyhow::{Context, Result, bail, ensure};
use futures_util::{StreamExt, TryStreamExt, stream};
use redis::{
    AsyncConnectionConfig, IntoConnectionInfo, Value, aio::MultiplexedConnection, cmd,
    io::tcp::TcpSettings, pipe,
};
use tokio::task::JoinSet;
use url::Url;

use super::{Client, Queue};
use crate::{
    measure::Latencies,
    messages::{BATCH, Ids, Tally, body, message_id},
    process::PATIENCE,
};

const GROUP: &str = "bench";
/// They share the window, so that Redis works on one while the client works on the other.
const READS: u32 = 2;

pub struct Redis {
    queue: Queue,
    connection: MultiplexedConnection,
}

impl Client for Redis {
    async fn open(url: &Url, queue: Queue) -> Result<Self> {
        let tcp = TcpSettings::default().set_nodelay(true);
        let client =
            redis::Client::open(url.as_str().into_connection_info()?.set_tcp_settings(tcp))?;
        let config = AsyncConnectionConfig::new()
            .set_connection_timeout(Some(PATIENCE))
            .set_response_timeout(Some(PATIENCE));
        let mut connection = client.get_multiplexed_async_connection_with_config(&config).await?;
        let arguments = ["CREATE", &queue.name, GROUP, "0", "MKSTREAM"];
        cmd("XGROUP").arg(&arguments).exec_async(&mut connection).await?;
        Ok(Self { queue, connection })
    }

    async fn send(&mut self, ids: Ids) -> Result<Latencies> {
        let batches = ids.clone().step_by(BATCH as usize).map(|start| {
            let mut adds = pipe();
            // One sync for the batch, where Redis would make one for each 16 KiB that it reads.
            adds.atomic();
            for id in start..ids.end.min(start + BATCH) {
                adds.cmd("XADD").arg(&self.queue.name).arg("*").arg("body").arg(&body(id)[..]);
                if self.queue.with_ids {
                    adds.arg("id").arg(message_id(id));
                }
            }
            let (mut connection, sent) = (self.connection.clone(), Instant::now());
            async move { adds.exec_async(&mut connection).await.map(|()| sent.elapsed()) }
        });
        let in_flight = self.queue.window as usize / BATCH as usize;
        Ok(stream::iter(batches).buffered(in_flight).try_collect().await?)
    }

    async fn receive(&mut self, ids: Ids) -> Result<Latencies> {
        let mut tally = Tally::new(ids, self.queue.window);
        let mut reads: JoinSet<_> = (0..READS).map(|_| self.remove_and_read(&[])).collect();
        while let Some(reply) = reads.join_next().await {
            let reply = reply?.with_context(|| tally.progress())?;
            let mut held = Vec::new();
            for entry in entries(&reply) {
                let (position, body) = position_and_body(entry)?;
                tally.tick(body)?;
                held.push(position);
            }
            if !held.is_empty() {
                reads.spawn(self.remove_and_read(&held));
            }
        }
        let left: u64 = cmd("XLEN").arg(&self.queue.name).query_async(&mut self.connection).await?;
        ensure!(left == 0, "{left} entries were not removed");
        tally.finish()
    }
}

impl Redis {
    /// Acknowledges and deletes entries, and reads the next ones, in one round trip.
    fn remove_and_read(&self, held: &[&[u8]]) -> impl Future<Output = Result<Value>> + use<> {
        let (name, mut commands) = (self.queue.name.as_str(), pipe());
        if !held.is_empty() {
            commands.cmd("XACKDEL").arg(&[name, GROUP, "IDS"]).arg(held.len()).arg(held).ignore();
        }
        commands.cmd("XREADGROUP").arg(&["GROUP", GROUP, "reader", "COUNT"]);
        commands.arg(self.queue.window / READS).arg(&["STREAMS", name, ">"]);
        let mut connection = self.connection.clone();
        async move { Ok(commands.query_async::<(Value,)>(&mut connection).await?.0) }
    }
}

/// Reads `[[stream, entries]]` in place. The library's own reply type builds a map for each entry.
fn entries(reply: &Value) -> &[Value] {
    let entries = || reply.as_sequence()?.first()?.as_sequence()?.get(1)?.as_sequence();
    entries().unwrap_or_default()
}

fn position_and_body(entry: &Value) -> Result<(&[u8], &[u8])> {
    if let Some([Value::BulkString(position), fields]) = entry.as_sequence()
        && let Some([_, Value::BulkString(body), ..]) = fields.as_sequence()
    {
        return Ok((position, body));
    }
    bail!("an entry has no position or no body")
}
