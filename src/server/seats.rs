//! The limit on one listener's connections.

use std::{
    io,
    pin::Pin,
    sync::Arc,
    task::Context,
    time::{Duration, Instant},
};

use axum::serve;
use rustix::process::{Resource, getrlimit};
use tokio::{
    io::AsyncWriteExt,
    sync::{OwnedSemaphorePermit, Semaphore},
    time::{Sleep, sleep, timeout},
};

use super::{listener::Listener, socket::Socket};

const MAX_CONNECTIONS: u64 = 10_000;
/// The rest of the process's descriptors is for its other listeners and its files.
const DESCRIPTORS_FOR_EACH: u64 = 4;
/// A client must send HTTP/2's preface in this time. From then on, pings find a dead one.
const GREETING_LIMIT: Duration = Duration::from_secs(10);
const GREETING_BYTES: usize = 24;
/// So many refused clients at once get the time to read why.
const MOST_PARTING: usize = 32;
const PARTING: Duration = Duration::from_secs(1);
const LOG_EVERY: Duration = Duration::from_secs(10);

pub struct Seats {
    listener: Listener,
    limit: usize,
    free: Arc<Semaphore>,
    parting: Arc<Semaphore>,
    refusal: Arc<[u8]>,
    logged: Option<Instant>,
}

pub struct Seat {
    _permit: OwnedSemaphorePermit,
    /// The bytes still to come, and when they are due.
    greeting: Option<(usize, Pin<Box<Sleep>>)>,
}

impl Seats {
    /// `refusal` puts a sentence into the listener's protocol.
    pub fn new(listener: Listener, refusal: fn(&str) -> Vec<u8>) -> Self {
        let descriptors = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
        let limit = MAX_CONNECTIONS.min(descriptors / DESCRIPTORS_FOR_EACH) as usize;
        let text = format!("the server has {limit} connections; close some, and share the rest");
        let (free, parting) = (Semaphore::new(limit).into(), Semaphore::new(MOST_PARTING).into());
        Self { listener, limit, free, parting, refusal: refusal(&text).into(), logged: None }
    }

    fn refuse(&mut self, mut socket: Socket) {
        if self.logged.is_none_or(|logged| logged.elapsed() >= LOG_EVERY) {
            self.logged = Some(Instant::now());
            let (address, limit) = (self.listener.address(), self.limit);
            tracing::warn!(address, limit, "refusing connections, since the limit is reached");
        }
        let Ok(turn) = self.parting.clone().try_acquire_owned() else { return };
        let refusal = self.refusal.clone();
        tokio::spawn(timeout(PARTING, async move {
            let _turn = turn;
            socket.write_all(&refusal).await?;
            socket.flush().await?;
            // Closing with bytes unread would reset the connection under the refusal.
            tokio::io::copy(&mut socket, &mut tokio::io::sink()).await
        }));
    }
}

/// Empty settings, and a GOAWAY that says ENHANCE_YOUR_CALM and that no call was begun.
pub fn in_http2(text: &str) -> Vec<u8> {
    let length = (8 + text.len() as u32).to_be_bytes();
    let (settings, reason) = ([0, 0, 0, 4, 0, 0, 0, 0, 0], [0, 0, 0, 0, 0, 0, 0, 11]);
    [&settings, &length[1..], &[7, 0, 0, 0, 0, 0], &reason, text.as_bytes()].concat()
}

pub fn in_http1(text: &str) -> Vec<u8> {
    let head = "HTTP/1.1 503 Service Unavailable\r\nconnection: close\r\ncontent-length";
    format!("{head}: {}\r\n\r\n{text}", text.len()).into()
}

impl Seat {
    /// Notes what a read brought, and fails if the client has been silent for too long.
    pub fn handle_read(&mut self, bytes: usize, cx: &mut Context<'_>) -> io::Result<()> {
        let Some((missing, due)) = &mut self.greeting else { return Ok(()) };
        *missing = missing.saturating_sub(bytes);
        if *missing == 0 {
            self.greeting = None;
        } else if bytes == 0 && due.as_mut().poll(cx).is_ready() {
            return Err(io::ErrorKind::TimedOut.into());
        }
        Ok(())
    }
}

impl serve::Listener for Seats {
    type Io = Socket;
    type Addr = ();

    async fn accept(&mut self) -> (Socket, ()) {
        loop {
            let mut socket = self.listener.accept().await;
            let Ok(permit) = self.free.clone().try_acquire_owned() else {
                self.refuse(socket);
                continue;
            };
            let greeting = Some((GREETING_BYTES, Box::pin(sleep(GREETING_LIMIT))));
            socket.seat = Some(Seat { _permit: permit, greeting });
            return (socket, ());
        }
    }

    fn local_addr(&self) -> io::Result<()> {
        Ok(())
    }
}
