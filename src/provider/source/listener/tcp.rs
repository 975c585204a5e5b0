//! Accepting connections, and reading each no faster than the inbox takes its messages.

use std::{io, net::SocketAddr, sync::Arc, time::Duration};

use bytes::BufMut;
use rustix::net::{Shutdown, shutdown, sockopt};
use tokio::{
    io::AsyncReadExt,
    net::{TcpListener, TcpStream},
    task::JoinSet,
    time::{Instant, sleep},
};
use tokio_util::sync::CancellationToken;

use super::{
    Intake,
    cutter::{Cutter, Ending},
    incidents::{CROWDED, UNACCEPTED},
};
use crate::backoff::sleep_until_some;

const READ_BYTES: usize = 32 << 10;
/// The most messages in one turn at the inbox.
const BATCH: usize = 64;
/// How long peers get to finish, once they are told of the close.
const PARTING: Duration = Duration::from_millis(500);
const ACCEPT_RETRY: Duration = Duration::from_millis(100);
/// More than the kernel keeps waiting.
const BACKLOG: usize = 4096;

/// The future ends when the intake has closed and all that had arrived is in the inbox.
pub async fn bind(intake: Arc<Intake>) -> io::Result<impl Future<Output = ()>> {
    let listener = TcpListener::bind(intake.settings.address).await?;
    Ok(serve(listener, intake))
}

async fn serve(listener: TcpListener, intake: Arc<Intake>) {
    let (mut peers, cut_off) = (JoinSet::new(), CancellationToken::new());
    let most = intake.settings.max_connections;
    let read = |stream, peer| read(stream, peer, intake.clone(), cut_off.clone());
    loop {
        tokio::select! {
            biased;
            () = intake.closing.cancelled() => break,
            Some(_) = peers.join_next() => {}
            accepted = listener.accept(), if peers.len() < most => match accepted {
                Ok((stream, peer)) => {
                    peers.spawn(read(stream, peer));
                    if peers.len() == most {
                        intake.incidents.note(CROWDED, 1, Some(peer));
                    }
                }
                Err(_) => {
                    intake.incidents.note(UNACCEPTED, 1, None);
                    sleep(ACCEPT_RETRY).await;
                }
            },
        }
    }
    let waiting = take_backlog(listener);
    let parting = async {
        for (stream, peer) in waiting {
            if peers.len() >= most {
                peers.join_next().await;
            }
            peers.spawn(read(stream, peer));
        }
        while peers.join_next().await.is_some() {}
    };
    let mut parting = std::pin::pin!(parting);
    if tokio::time::timeout(PARTING, &mut parting).await.is_err() {
        cut_off.cancel();
        parting.await;
    }
}

/// A peer that was never accepted may have written all the same.
fn take_backlog(listener: TcpListener) -> Vec<(TcpStream, SocketAddr)> {
    let Ok(listener) = listener.into_std() else { return Vec::new() };
    let accept = || {
        let (stream, peer) = listener.accept().ok()?;
        stream.set_nonblocking(true).ok()?;
        Some((TcpStream::from_std(stream).ok()?, peer))
    };
    std::iter::from_fn(accept).take(BACKLOG).collect()
}

async fn read(
    mut stream: TcpStream,
    peer: SocketAddr,
    intake: Arc<Intake>,
    cut_off: CancellationToken,
) {
    // So that a peer which has vanished gives up its place. A failure shows in the first read.
    let _ = sockopt::set_socket_keepalive(&stream, true);
    let mut cutter = Cutter::new(&intake, peer);
    let (mut told, mut cut, mut due) = (false, false, None);
    while !cutter.is_finished() {
        let batch: Vec<_> = cutter.by_ref().take(BATCH).collect();
        if !batch.is_empty() || cutter.is_finished() {
            due = None;
            intake.inbox.put(batch).await;
            continue;
        }
        if cutter.is_in_mid_frame() {
            due.get_or_insert_with(|| Instant::now() + intake.settings.frame_timeout);
        }
        tokio::select! {
            biased;
            () = intake.closing.cancelled(), if !told => {
                told = true;
                let _ = shutdown(&stream, Shutdown::Write);
            }
            // What the kernel has taken can still be read, and it takes no more.
            () = cut_off.cancelled(), if !cut => {
                cut = true;
                let _ = shutdown(&stream, Shutdown::Both);
            }
            read = read_more(&mut stream, &mut cutter) => match read {
                Ok(1..) => {}
                Ok(0) if !cut => cutter.end(Ending::Clean),
                _ => cutter.end(Ending::Broken),
            },
            () = sleep_until_some(due) => cutter.end(Ending::Broken),
        }
    }
}

/// Cancel-safe.
async fn read_more(stream: &mut TcpStream, cutter: &mut Cutter<'_>) -> io::Result<usize> {
    cutter.buffer().reserve(READ_BYTES);
    let count = stream.read_buf(&mut cutter.buffer().limit(READ_BYTES)).await?;
    cutter.note_arrival();
    Ok(count)
}
