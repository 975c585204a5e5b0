//! Connections to Redis, and what its errors mean.

use std::{iter::once, sync::Arc};

use futures_util::{FutureExt, future::BoxFuture};
use redis::{
    AsyncConnectionConfig, Cmd, FromRedisValue, Pipeline, RedisConnectionInfo, RedisError, Value,
    aio::MultiplexedConnection, cmd,
};
use tokio::task::coop::unconstrained;
use tokio_util::{sync::CancellationToken, task::AbortOnDropHandle};

use crate::{
    error::{Error, Reason, Result},
    provider::remote::{Settings, unavailable},
};

const PORT: u16 = 6379;
/// More than the callers ever have under way, so that a call never waits for its turn.
const QUEUED_CALLS: usize = 1 << 28;

/// Opens the connections of one session.
#[derive(Clone)]
pub struct Dialer {
    pub settings: Arc<Settings>,
    pub database: u32,
    /// Ends them all.
    pub closed: CancellationToken,
}

/// Closed when its last clone is dropped, even in the middle of a blocking read.
#[derive(Clone)]
pub struct Connection {
    redis: MultiplexedConnection,
    pub ended: CancellationToken,
    _driver: Arc<AbortOnDropHandle<()>>,
}

impl Dialer {
    pub async fn dial(&self) -> Result<Connection> {
        let mut info = RedisConnectionInfo::default().set_db(self.database.into());
        if let Some(credentials) = self.settings.credentials() {
            info = info.set_password(credentials.password);
            if !credentials.username.is_empty() {
                info = info.set_username(credentials.username);
            }
        }
        let socket = self.settings.dial(PORT, self.settings.url.scheme() == "rediss").await?;
        let config = AsyncConnectionConfig::new()
            .set_response_timeout(None)
            .set_pipeline_buffer_size(QUEUED_CALLS);
        let (redis, driver) = MultiplexedConnection::new_with_config(&info, socket, config)
            .await
            .map_err(|cause| unavailable("log in to Redis", describe(&cause)))?;
        let ended = self.closed.child_token();
        let ending = ended.clone();
        let driver = tokio::spawn(async move {
            ending.run_until_cancelled(driver).await;
            ending.cancel();
        });
        Ok(Connection { redis, ended, _driver: Arc::new(AbortOnDropHandle::new(driver)) })
    }
}

impl Connection {
    /// Queues the commands before it returns, and yields each one's answer. The outer `Err` is a
    /// lost connection.
    pub fn begin(&self, commands: Pipeline) -> BoxFuture<'static, Result<Vec<Result<Value>>>> {
        let mut this = self.clone();
        let mut call = Box::pin(async move {
            if commands.is_empty() {
                return Ok(Vec::new());
            }
            let answers = this.redis.send_packed_commands(&commands, 0, commands.len()).await;
            let answers = answers.map_err(|cause| unavailable("reach Redis", describe(&cause)))?;
            Ok(answers.into_iter().map(|answer| this.check(answer)).collect())
        });
        match unconstrained(&mut call).now_or_never() {
            Some(answers) => std::future::ready(answers).boxed(),
            None => call,
        }
    }

    /// As [`begin`](Self::begin), where one refusal fails all.
    pub fn run(&self, commands: Pipeline) -> impl Future<Output = Result<Vec<Value>>> + use<> {
        self.begin(commands).map(|answers| answers?.into_iter().collect())
    }

    /// As [`begin`](Self::begin), in a transaction. A full Redis then refuses all or nothing, and
    /// syncs once, where it would sync for every 16 KiB that it reads.
    pub fn begin_together(
        &self,
        commands: impl Iterator<Item = Cmd>,
    ) -> BoxFuture<'static, Result<Vec<Result<Value>>>> {
        let commands = once(cmd("MULTI")).chain(commands).chain(once(cmd("EXEC")));
        let (answers, this) = (self.begin(pipeline(commands)), self.clone());
        Box::pin(async move {
            let mut answers = answers.await?;
            let (executed, opened) = (answers.pop().ok_or_else(garbled)?, answers.remove(0));
            Ok(match executed {
                Ok(Value::Array(results)) => results.into_iter().map(|r| this.check(r)).collect(),
                // With no transaction open, each command ran by itself.
                Err(_) if opened.is_err() => answers,
                Err(aborted) => {
                    let refusal = answers.iter().find_map(|queued| queued.as_ref().err());
                    vec![Err(refusal.unwrap_or(&aborted).clone()); answers.len()]
                }
                Ok(_) => return Err(garbled()),
            })
        })
    }

    pub async fn ask<T: FromRedisValue>(&self, command: Cmd) -> Result<T> {
        read(self.run(pipeline([command])).await?.pop().unwrap_or_default())
    }

    fn check(&self, answer: Value) -> Result<Value> {
        let Value::ServerError(refusal) = answer else { return Ok(answer) };
        // A new connection loads the script again, and finds the new primary behind the same name.
        if matches!(refusal.code(), "NOSCRIPT" | "READONLY") {
            self.ended.cancel();
        }
        let detail = without_arguments(refusal.details().unwrap_or_default());
        let said = format!("Redis refused: {} {detail}", refusal.code());
        // A transaction that is refused as a whole carries the code of its cause in the text.
        let cause = detail.strip_prefix("Transaction discarded because of: ");
        Err(match cause.and_then(|cause| cause.split(' ').next()).unwrap_or(refusal.code()) {
            "OOM" => Reason::DiskFull
                .because("Redis is out of memory; consume messages, or raise its maxmemory"),
            "WRONGTYPE" => Error::invalid("destination", "its key in Redis holds no stream"),
            "NOGROUP" => Reason::BrokerUnavailable.because("the stream or its group was deleted"),
            "NOPERM" => Reason::PermissionDenied.because(said),
            // What a script is denied has no code of its own.
            "ERR" if detail.starts_with("ACL") || detail.starts_with("The user executing") => {
                Reason::PermissionDenied.because(said)
            }
            _ => Reason::BrokerUnavailable.because(said),
        })
    }
}

pub fn pipeline(commands: impl IntoIterator<Item = Cmd>) -> Pipeline {
    let commands = commands.into_iter();
    let mut pipeline = Pipeline::with_capacity(commands.size_hint().0);
    for command in commands {
        pipeline.add_command(command);
    }
    pipeline
}

pub fn read<T: FromRedisValue>(answer: Value) -> Result<T> {
    // The library's error would quote the answer, with any bodies in it.
    T::from_redis_value(answer).map_err(|_| garbled())
}

pub fn garbled() -> Error {
    unavailable("read Redis's answer", "it has an unknown form; use Redis 7 or later, or Valkey")
}

fn describe(cause: &RedisError) -> String {
    without_arguments(&cause.to_string()).to_owned()
}

/// Redis quotes the arguments of a command that it does not know: a password, or a body.
fn without_arguments(text: &str) -> &str {
    text.split_once(", with args").map_or(text, |(start, _)| start)
}
