//! TLS, users and rights.

mod clients;
mod dead_letters;
mod every_rpc;
mod exposure;
mod messages;
pub mod secrets;
mod tls;
mod tokens;
mod triggers;

use std::{fmt::Debug, ops::Deref};

use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tonic::{Code, Status};
use triggerd::proto::*;

use crate::{harness::*, pki::*};

const ALL: &str = "allow: [read, send, receive, admin]";
const TOKEN: &str = "first-0123456789abcdef";

/// A server whose users are known by certificates with their names. Its own clients may do all.
struct Rig {
    server: Server,
    authority: Authority,
}

impl Rig {
    /// Each user is a name and the entries of its `rights`.
    async fn new(users: &[(&str, &str)]) -> Self {
        Self::with_config(users, "").await
    }

    async fn with_config(users: &[(&str, &str)], yaml: &str) -> Self {
        let entry = |(name, rights): &(&str, &str)| {
            format!("  {name}: {{certificates: ['cn:{name}'], rights: [{rights}]}}\n")
        };
        let own = entry(&("client", &format!("{{{ALL}}}")));
        let users: String = users.iter().map(entry).collect();
        let tls = MUTUAL_TLS.replace('}', ", client_certificate_optional: true}");
        let mut server = Server::unstarted(&format!("{tls}\nusers:\n{own}{users}{yaml}"));
        let authority = Authority::generate();
        authority.equip(server.dir.path(), &server.address);
        server.boot().await;
        Self { server, authority }
    }

    fn showing(&self, identity: Option<&Pair>) -> Server {
        self.through(tls_channel(&self.address, &self.authority.pem(), identity))
    }

    fn user(&self, name: &str) -> Server {
        self.showing(Some(&self.authority.issue(name, &[])))
    }
}

impl Deref for Rig {
    type Target = Server;

    fn deref(&self) -> &Server {
        &self.server
    }
}

impl Server {
    async fn offer(&self, destination: &str, message: Message) -> Result<(), Status> {
        let (destination, messages) = (destination.into(), vec![message]);
        let request = SendRequest { destination, messages, ..Default::default() };
        self.producer().send(request).await.map(drop)
    }
}

#[track_caller]
fn assert_denied<T: Debug>(result: Result<T, Status>, field: &str) {
    assert_eq!(refusal(result), (Code::PermissionDenied, "PERMISSION_DENIED".into(), field.into()));
}

/// The status of a GET.
async fn get(mut io: impl AsyncRead + AsyncWrite + Unpin, path: &str, token: &str) -> u16 {
    let header =
        if token.is_empty() { String::new() } else { format!("authorization: Bearer {token}\r\n") };
    io.write_all(format!("GET {path} HTTP/1.0\r\n{header}\r\n").as_bytes()).await.unwrap();
    let mut start = [0; 12];
    io.read_exact(&mut start).await.unwrap();
    std::str::from_utf8(&start[9..]).unwrap().parse().unwrap()
}
