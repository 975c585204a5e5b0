//! Reading the HTTP port.

use std::collections::BTreeMap;

use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
};

use crate::harness::*;

/// A server's HTTP address.
pub struct Port(pub String);

pub struct Scrape {
    pub text: String,
    /// By the series as it is written.
    pub samples: BTreeMap<String, f64>,
}

impl Port {
    /// Restarts the server with one.
    pub async fn of(server: &mut Server) -> Self {
        let port = Self(free_address());
        server.restart_with(&[("TRIGGERD_HTTP_LISTEN", &port.0)]).await;
        port
    }

    /// The status and the body.
    pub async fn get(&self, path: &str) -> (u16, String) {
        let mut socket = eventually(async || TcpStream::connect(&self.0).await.ok()).await;
        socket.write_all(format!("GET {path} HTTP/1.0\r\n\r\n").as_bytes()).await.unwrap();
        let mut response = String::new();
        let read = tokio::time::timeout(PATIENCE, socket.read_to_string(&mut response));
        read.await.expect("no answer came").unwrap();
        let (head, body) = response.split_once("\r\n\r\n").unwrap();
        (head.split(' ').nth(1).unwrap().parse().unwrap(), body.to_owned())
    }

    pub async fn scrape(&self) -> Scrape {
        let (status, text) = self.get("/metrics").await;
        assert_eq!(status, 200);
        let mut samples = BTreeMap::new();
        for line in text.lines().filter(|line| !line.starts_with('#')) {
            let (series, value) = line.rsplit_once(' ').unwrap();
            assert!(samples.insert(series.to_owned(), value.parse().unwrap()).is_none(), "{line}");
        }
        Scrape { text, samples }
    }

    /// Waits for a scrape with these lines, each a series and its value.
    pub async fn shows(&self, lines: &str) -> Scrape {
        let deadline = tokio::time::Instant::now() + PATIENCE;
        loop {
            let scrape = self.scrape().await;
            let lacking = lines.trim().lines().map(str::trim).find(|line| {
                let (series, value) = line.rsplit_once(' ').unwrap();
                scrape.samples.get(series) != Some(&value.parse().unwrap())
            });
            let Some(lacking) = lacking else { return scrape };
            let name = lacking.split(['{', ' ']).next().unwrap();
            let alike: Vec<_> =
                scrape.text.lines().filter(|l| l.starts_with(name)).take(20).collect();
            assert!(tokio::time::Instant::now() < deadline, "no {lacking} in {alike:#?}");
            tokio::time::sleep(std::time::Duration::from_millis(100)).await;
        }
    }
}

impl Scrape {
    /// The values of the series that start with `prefix`.
    pub fn values(&self, prefix: &str) -> Vec<f64> {
        let matching = self.samples.iter().filter(|(series, _)| series.starts_with(prefix));
        matching.map(|(_, value)| *value).collect()
    }
}
