//! Runs the command for one invocation, and turns its end into an outcome.

use std::{
    env,
    ffi::OsStr,
    io,
    path::Path,
    pin::pin,
    process::{ExitStatus, Stdio},
    time::Duration,
};

use futures_util::future::maybe_done;
use rustix::{
    fs::{Access, access},
    process::{Pid, Signal, kill_process_group},
};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    process::{Child, ChildStderr, ChildStdin, ChildStdout, Command},
    time::timeout,
};

use super::{Args, environment};
use crate::{
    cli::{
        client::Client,
        download::{Download, Position},
        failure::{Context, Failure, Result, cut_short},
        framing::Framer,
        terminal::{note, stdout_is_closed},
    },
    error::Reason,
    message::{MAX_SENT_BODY, Message},
    proto::{
        Delivery, Invocation, InvocationKind, Outcome, OutcomeKind, Outgoing, ReceiveStreamRequest,
        Resolution, receive_stream_request::Source,
    },
};

/// `EX_TEMPFAIL` of sysexits.h.
const EXIT_TRANSIENT: i32 = 75;
/// Not a code that a crash gives, since a duplicate is dropped.
const EXIT_DUPLICATE: i32 = 10;
/// With the exit status, this fits the 1024 bytes that the server keeps of an error.
const ERROR_TAIL_BYTES: usize = 900;
/// A process that the command left behind may hold its standard error open.
const STDERR_GRACE: Duration = Duration::from_millis(200);

/// Finds a mistyped command before it costs any message a delivery.
pub fn check_program(args: &Args) -> Result<()> {
    let program = program(args);
    let runnable = |path: &Path| path.is_file() && access(path, Access::EXEC_OK).is_ok();
    let found = match env::var_os("PATH") {
        _ if program.as_os_str().as_encoded_bytes().contains(&b'/') => runnable(program),
        Some(path) => env::split_paths(&path).any(|directory| runnable(&directory.join(program))),
        None => true,
    };
    if found {
        return Ok(());
    }
    Err(Failure::Local(format!(
        "cannot start {}: there is no such executable file; for a shell command, write \
         -- sh -c 'COMMAND'",
        program.display()
    )))
}

fn program(args: &Args) -> &Path {
    Path::new(args.command.first().map_or(OsStr::new(""), |program| program))
}

/// Fails only where every later command would fail too, through no fault of its message.
/// A cancel kills the command.
pub async fn invoke(client: &Client, args: &Args, invocation: Invocation) -> Result<Outcome> {
    let asks_for_reply = |d: &Delivery| d.message.as_ref().is_some_and(|m| !m.reply_to.is_empty());
    let reply_index = invocation.deliveries.iter().position(asks_for_reply);
    let reply_index =
        reply_index.filter(|_| args.reply && invocation.kind() == InvocationKind::Handle);
    let mut group = Group::start(client, args, &invocation, reply_index.is_some())?;
    let (stdout, stderr) = (group.0.stdout.take(), group.0.stderr.take());

    let mut tail = Vec::new();
    let ended = {
        let mut relay = pin!(maybe_done(relay_stderr(stderr, &mut tail)));
        let mut run = pin!(async {
            tokio::join!(group.feed_and_wait(client, args, &invocation), read_reply(stdout))
        });
        let ended = tokio::select! {
            ended = &mut run => ended,
            () = &mut relay => run.await,
        };
        let _ = timeout(STDERR_GRACE, relay).await;
        ended
    };

    let mut outcome = match ended {
        (Ok(status), _) if !status.success() && stdout_is_closed() => {
            return Err(Failure::OutputClosed);
        }
        (Err(failure), _) => failed(OutcomeKind::TransientError, failure.to_string()),
        (Ok(status), Err(failure)) if status.success() => {
            failed(OutcomeKind::FatalError, failure.to_string())
        }
        (Ok(status), reply) => {
            let mut outcome = judge(invocation.kind(), status, &tail);
            if let (true, Some(index), Ok(body)) = (status.success(), reply_index, reply) {
                let message = Some(Message { body: body.into(), ..Message::default() });
                let reply_index = index as u32;
                outcome.sends.push(Outgoing { message, reply_index, ..Outgoing::default() });
            }
            outcome
        }
    };
    if !outcome.error.is_empty() {
        let Invocation { trigger, idempotency_key, .. } = &invocation;
        note(format_args!("{trigger} {idempotency_key}: {}", outcome.error));
    }
    outcome.invocation_id = invocation.id;
    Ok(outcome)
}

fn judge(kind: InvocationKind, status: ExitStatus, stderr: &[u8]) -> Outcome {
    let succeeded = |resolution: Resolution| Outcome {
        kind: OutcomeKind::Success.into(),
        resolution: resolution.into(),
        ..Outcome::default()
    };
    let error = || match String::from_utf8_lossy(stderr).trim() {
        "" => status.to_string(),
        text => format!("{status}: {text}"),
    };
    match (kind, status.code()) {
        (InvocationKind::Resolve, Some(0)) => succeeded(Resolution::New),
        (InvocationKind::Resolve, Some(EXIT_DUPLICATE)) => succeeded(Resolution::Duplicate),
        (_, Some(0)) => succeeded(Resolution::Unspecified),
        (_, None | Some(EXIT_TRANSIENT)) | (InvocationKind::Monitor, _) => {
            failed(OutcomeKind::TransientError, error())
        }
        (InvocationKind::Resolve, _) => {
            Outcome { error: error(), ..succeeded(Resolution::InDoubt) }
        }
        _ => failed(OutcomeKind::FatalError, error()),
    }
}

fn failed(kind: OutcomeKind, error: String) -> Outcome {
    Outcome { kind: kind.into(), error, ..Outcome::default() }
}

/// The command and its children. They have a process group of their own, so that Ctrl-C at a
/// terminal lets them finish and a kill reaches them all.
struct Group(Child);

impl Group {
    fn start(client: &Client, args: &Args, invocation: &Invocation, reply: bool) -> Result<Self> {
        let mut command = Command::new(program(args));
        for (name, _) in env::vars_os() {
            if name.as_encoded_bytes().starts_with(environment::PROPERTY_PREFIX.as_bytes()) {
                command.env_remove(name);
            }
        }
        command
            .args(args.command.iter().skip(1))
            .envs(environment::variables(invocation))
            .envs(crate::cli::target::variables(&client.target))
            .stdin(Stdio::piped())
            .stdout(if reply { Stdio::piped() } else { Stdio::inherit() })
            .stderr(Stdio::piped())
            .process_group(0);
        command.spawn().map(Self).context(format_args!("start {}", program(args).display()))
    }

    async fn feed_and_wait(
        &mut self,
        client: &Client,
        args: &Args,
        invocation: &Invocation,
    ) -> Result<ExitStatus> {
        let stdin = self.0.stdin.take().ok_or("the command has no standard input")?;
        let mut stdin = Framer::new(args.framing, stdin);
        let fed = tokio::select! {
            biased;
            fed = feed(client, args, invocation, &mut stdin) => fed,
            _ = self.0.wait() => Ok(()),
        };
        let fed = match fed {
            // A command may stop reading; its exit code says whether that was on purpose.
            Ok(()) | Err(Failure::OutputClosed) => Ok(()),
            Err(failure) => {
                // Before its input closes, so that it never takes part of a body for the whole.
                self.kill();
                Err(format!("the command was killed, as its input broke off: {failure}").into())
            }
        };
        drop(stdin);
        let status = self.0.wait().await.context("wait for the command");
        fed.and(status)
    }

    fn kill(&self) {
        if let Some(leader) = self.0.id().and_then(|id| Pid::from_raw(id as i32)) {
            // It fails only if they have all gone.
            let _ = kill_process_group(leader, Signal::KILL);
        }
    }
}

impl Drop for Group {
    fn drop(&mut self) {
        self.kill();
    }
}

async fn feed(
    client: &Client,
    args: &Args,
    invocation: &Invocation,
    stdin: &mut Framer<ChildStdin>,
) -> Result<()> {
    for delivery in &invocation.deliveries {
        if delivery.body_omitted {
            stdin.begin(delivery)?;
            feed_stream(client, args, &delivery.ack_id, stdin).await?;
            stdin.end().await?;
        } else {
            stdin.write_whole(delivery).await?;
        }
    }
    stdin.flush().await
}

async fn feed_stream(
    client: &Client,
    args: &Args,
    ack_id: &str,
    stdin: &mut Framer<ChildStdin>,
) -> Result<()> {
    let mut retry = client.retry(args.retry.retry_for);
    let mut position: Option<Position> = None;
    loop {
        let attempt = async {
            let request = ReceiveStreamRequest {
                source: Some(Source::AckId(ack_id.to_owned())),
                resume: position.as_ref().map(Position::resume_point),
                ..ReceiveStreamRequest::default()
            };
            let mut download = Download::open(client, request).await?.ok_or_else(cut_short)?;
            let position = position.get_or_insert_with(|| download.beginning());
            while let Some(bytes) = download.next(position).await? {
                stdin.write(&bytes).await?;
                stdin.flush().await?;
                retry.progressed();
            }
            Ok::<_, Failure>(())
        };
        match attempt.await {
            Ok(()) => return Ok(()),
            Err(failure) if failure.is(Reason::ReadTimeout) => retry.pause(failure).await?,
            Err(failure) => retry.after(failure).await?,
        }
    }
}

async fn read_reply(stdout: Option<ChildStdout>) -> Result<Vec<u8>> {
    let mut reply = Vec::new();
    let Some(mut stdout) = stdout else { return Ok(reply) };
    let read = async {
        (&mut stdout).take(MAX_SENT_BODY as u64).read_to_end(&mut reply).await?;
        tokio::io::copy(&mut stdout, &mut tokio::io::sink()).await
    };
    match read.await.context("read the command's output")? {
        0 => Ok(reply),
        _ => Err(Failure::Local(format!(
            "the reply is longer than {MAX_SENT_BODY} bytes; have the command send it with \
             `triggerd send`"
        ))),
    }
}

/// Copies the command's standard error to ours, and keeps its end.
async fn relay_stderr(stderr: Option<ChildStderr>, tail: &mut Vec<u8>) -> io::Result<()> {
    let Some(mut stderr) = stderr else { return Ok(()) };
    let (mut ours, mut buffer) = (tokio::io::stderr(), vec![0; 8 << 10]);
    loop {
        let length = stderr.read(&mut buffer).await?;
        if length == 0 {
            return ours.flush().await;
        }
        tail.extend_from_slice(&buffer[..length]);
        tail.drain(..tail.len().saturating_sub(ERROR_TAIL_BYTES));
        // The command must not stall because nobody reads our own.
        let _ = ours.write_all(&buffer[..length]).await;
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::process::ExitStatusExt;

    use super::*;

    #[test]
    fn exit_codes_mean_what_each_kind_of_invocation_asks() {
        use InvocationKind::*;
        use OutcomeKind::*;
        let (exit, killed) = (|code: i32| code << 8, 9);
        for (asked, status, kind, resolution) in [
            (Handle, exit(0), Success, Resolution::Unspecified),
            (Handle, exit(75), TransientError, Resolution::Unspecified),
            (Handle, killed, TransientError, Resolution::Unspecified),
            (Handle, exit(10), FatalError, Resolution::Unspecified),
            (Resolve, exit(0), Success, Resolution::New),
            (Resolve, exit(10), Success, Resolution::Duplicate),
            (Resolve, exit(1), Success, Resolution::InDoubt),
            (Resolve, exit(75), TransientError, Resolution::Unspecified),
            (Monitor, exit(0), Success, Resolution::Unspecified),
            (Monitor, exit(1), TransientError, Resolution::Unspecified),
        ] {
            let outcome = judge(asked, ExitStatus::from_raw(status), b"");
            assert_eq!((outcome.kind(), outcome.resolution()), (kind, resolution), "{asked:?}");
        }
    }
}
