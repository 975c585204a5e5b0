//! A loopback TCP relay whose connections can be cut.

// Which helpers are used depends on the features.
#![allow(dead_code)]

use std::{
    net::{Ipv4Addr, SocketAddr},
    sync::Arc,
    time::Duration,
};

use tokio::{
    io::{AsyncReadExt, BufReader, copy_buf},
    net::{TcpListener, TcpStream},
    sync::Mutex,
    task::JoinSet,
};
use tokio_util::task::AbortOnDropHandle;

const BUFFER: usize = 256 << 10;

pub struct Relay {
    pub port: u16,
    connections: Arc<Mutex<JoinSet<()>>>,
    _accepting: AbortOnDropHandle<()>,
}

impl Relay {
    /// With a `port` of 0 it takes any.
    pub async fn start(port: u16, target: u16) -> Self {
        Self::with_limits(port, (Ipv4Addr::LOCALHOST, target).into(), || u64::MAX).await
    }

    /// Each connection breaks once its client has sent as many bytes as `limit` gives it.
    pub async fn with_limits(
        port: u16,
        target: SocketAddr,
        mut limit: impl FnMut() -> u64 + Send + 'static,
    ) -> Self {
        let bind = || TcpListener::bind((Ipv4Addr::LOCALHOST, port));
        // The last relay on this port may still be letting go of it.
        let again = backon::ConstantBuilder::new().with_delay(Duration::from_millis(20));
        let listener = backon::Retryable::retry(bind, again.with_max_times(500)).await.unwrap();
        let port = listener.local_addr().unwrap().port();
        let connections = Arc::new(Mutex::new(JoinSet::new()));
        let shared = connections.clone();
        let accepting = tokio::spawn(async move {
            while let Ok((client, _)) = listener.accept().await {
                let carrying = carry(client, target, limit());
                shared.lock().await.spawn(async { drop(carrying.await) });
            }
        });
        Self { port, connections, _accepting: AbortOnDropHandle::new(accepting) }
    }

    /// Ends the present connections, and drops what they were carrying.
    pub async fn cut(&self) {
        self.connections.lock().await.shutdown().await;
    }

    pub async fn open_connections(&self) -> usize {
        let mut connections = self.connections.lock().await;
        while connections.try_join_next().is_some() {}
        connections.len()
    }
}

async fn carry(mut client: TcpStream, target: SocketAddr, limit: u64) -> std::io::Result<u64> {
    let mut server = TcpStream::connect(target).await?;
    client.set_nodelay(true)?;
    server.set_nodelay(true)?;
    let ((from_client, mut to_client), (from_server, mut to_server)) =
        (client.split(), server.split());
    let mut requests = BufReader::with_capacity(BUFFER, from_client.take(limit));
    let mut answers = BufReader::with_capacity(BUFFER, from_server);
    tokio::select! {
        ended = copy_buf(&mut requests, &mut to_server) => ended,
        ended = copy_buf(&mut answers, &mut to_client) => ended,
    }
}
