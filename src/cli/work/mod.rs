//! `triggerd work`: the call to the server. `process` runs each invocation.

mod environment;
mod process;

use std::{ffi::OsString, pin::pin, time::Duration};

use futures_util::{StreamExt, stream::FuturesUnordered};
use tokio::{
    sync::{Semaphore, mpsc},
    time::timeout,
};
use tokio_stream::wrappers::UnboundedReceiverStream;
use tokio_util::sync::CancellationToken;

use super::{
    client::{Client, Retry, RetryArgs},
    failure::{Failure, Result, cut_short},
    framing::Framing,
    signals::Signals,
    terminal::note,
};
use crate::{
    proto::{
        Invocation, WorkRequest,
        work_request::{Attach, Drain, Frame, Outcomes},
    },
    transport::Target,
};

/// How long the last outcomes get to reach the server when the worker gives up.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(clap::Args)]
pub struct Args {
    /// The service to offer, as triggers' rules name it
    service: String,
    /// How many commands run at once
    #[arg(long, default_value_t = 1, value_name = "N")]
    #[arg(value_parser = clap::value_parser!(u32).range(1..=10_000))]
    concurrency: u32,
    /// Send the command's standard output to the message's reply-to destination
    #[arg(long)]
    reply: bool,
    #[command(flatten)]
    framing: Framing,
    #[command(flatten)]
    retry: RetryArgs,
    /// The program and its arguments, run without a shell. It gets the body on standard input
    /// and the headers in TRIGGERD_* variables. Exit 0 is success, 75 asks for a retry, and any
    /// other code is a fatal error
    #[arg(last = true, required = true)]
    command: Vec<OsString>,
}

pub async fn run(target: &Target, args: Args) -> Result<()> {
    process::check_program(&args)?;
    let client = Client::lazy(target)?;
    let mut signals = Signals::catch()?;
    let draining = CancellationToken::new();
    let stop = async {
        signals.next().await;
        note("finishing what is running; signal again to kill it");
        draining.cancel();
        signals.next().await;
    };
    tokio::select! {
        result = serve(&client, &args, &draining) => result,
        () = stop => Err(Failure::Interrupted),
    }
}

async fn serve(client: &Client, args: &Args, draining: &CancellationToken) -> Result<()> {
    let mut retry = client.retry(Retry::FOR_EVER);
    while let Err(failure) = attach(client, args, draining, &mut retry).await {
        match draining.run_until_cancelled(retry.after(failure)).await {
            Some(waited) => waited?,
            None => break,
        }
    }
    Ok(())
}

/// One call. It returns once no command of its own is running, so that a message which comes
/// again never runs beside its first try.
async fn attach(
    client: &Client,
    args: &Args,
    draining: &CancellationToken,
    retry: &mut Retry,
) -> Result<()> {
    let (frames, outgoing) = mpsc::unbounded_channel();
    // A failed send means that the call has ended, and its response says why.
    let send = move |frame| drop(frames.send(WorkRequest { frame: Some(frame) }));
    let services = vec![args.service.clone()];
    send(Frame::Attach(Attach { services, max_in_flight: args.concurrency }));
    let mut worker = client.worker();
    let call = worker.work(UnboundedReceiverStream::new(outgoing));
    let Some(response) = draining.run_until_cancelled(call).await else { return Ok(()) };
    let mut responses = response?.into_inner();
    retry.progressed();
    note(format_args!("serving {} at {}", args.service, client.target.address));

    // The server stops counting an invocation at its handler timeout, while its command runs on.
    let slots = Semaphore::new(args.concurrency as usize);
    let invoke = async |invocation: Invocation| match slots.acquire().await {
        Ok(_slot) => process::invoke(client, args, invocation).await.map(Some),
        Err(_closed) => Ok(None),
    };
    let report = |outcome| send(Frame::Outcomes(Outcomes { outcomes: vec![outcome] }));
    let mut running = FuturesUnordered::new();
    let mut drain = pin!(draining.cancelled());
    let mut drained = false;
    let failure = loop {
        tokio::select! {
            () = &mut drain, if !drained => {
                drained = true;
                send(Frame::Drain(Drain {}));
            }
            response = responses.message() => match response {
                Ok(Some(response)) => running.extend(response.invocations.into_iter().map(&invoke)),
                Ok(None) if drained && running.is_empty() => return Ok(()),
                Ok(None) => break cut_short(),
                Err(status) => break status.into(),
            },
            Some(finished) = running.next() => match finished {
                Ok(outcome) => outcome.into_iter().for_each(report),
                Err(failure) => {
                    if !drained {
                        send(Frame::Drain(Drain {}));
                    }
                    break failure;
                }
            },
        }
    };

    slots.close();
    if !running.is_empty() {
        note(format_args!("{failure}; waiting for the running commands"));
    }
    while let Some(finished) = running.next().await {
        finished.into_iter().flatten().for_each(report);
    }
    drop(send);
    let end = async { while let Ok(Some(_)) = responses.message().await {} };
    let _ = timeout(FLUSH_TIMEOUT, end).await;
    Err(failure)
}
