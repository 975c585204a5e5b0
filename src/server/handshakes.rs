//! The TLS handshakes of one listener, which run side by side so that a slow one holds up no other.

use std::{collections::VecDeque, io, net::SocketAddr, time::Duration};

use tokio::{
    net::TcpStream,
    task::{AbortHandle, JoinSet},
    time::timeout,
};

use super::socket::Socket;
use crate::{access::Peer, tls::ServerTls};

const TIME_LIMIT: Duration = Duration::from_secs(10);
/// Past this, a new one ends the oldest.
const MOST_AT_ONCE: usize = 1024;

pub struct Handshakes {
    tls: ServerTls,
    protocol: &'static [u8],
    running: JoinSet<Option<Socket>>,
    /// Oldest first.
    begun: VecDeque<AbortHandle>,
}

impl Handshakes {
    pub fn new(tls: ServerTls, protocol: &'static [u8]) -> Self {
        Self { tls, protocol, running: JoinSet::new(), begun: VecDeque::new() }
    }

    pub fn begin(&mut self, socket: TcpStream, from: SocketAddr) {
        self.begun.retain(|handshake| !handshake.is_finished());
        if self.begun.len() >= MOST_AT_ONCE {
            self.begun.pop_front().inspect(|oldest| oldest.abort());
        }
        let accepting = timeout(TIME_LIMIT, self.tls.acceptor(self.protocol).accept(socket));
        self.begun.push_back(self.running.spawn(async move {
            let accepted = accepting.await.unwrap_or_else(|_| Err(io::ErrorKind::TimedOut.into()));
            // Anybody can cause this, so it must not be able to fill the log.
            let report = |cause: &io::Error| tracing::debug!(%from, %cause, "no TLS handshake");
            let io = accepted.inspect_err(report).ok()?;
            let certificate = io.get_ref().1.peer_certificates().and_then(<[_]>::first);
            let peer = Peer::new(Some(from), certificate.map(|der| &der[..]));
            Some(Socket { io: Box::new(io), peer, seat: None })
        }));
    }

    /// The next one that succeeds, or `None` if none is left. Cancel-safe.
    pub async fn next(&mut self) -> Option<Socket> {
        loop {
            if let Ok(Some(socket)) = self.running.join_next().await? {
                return Some(socket);
            }
        }
    }
}
