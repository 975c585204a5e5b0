//! The console's HTTP side. Its pages are tested in a browser, by `tests/console`.

mod bridge;
mod shield;

use std::{fs, ops::Deref};

use reqwest::{Certificate, Client, Identity, RequestBuilder, redirect::Policy};
use serde_json::{Value, json};
use triggerd::proto::*;

use crate::{harness::*, pki::*};

const SUSPEND: &str = "TriggerService/SuspendTrigger";

/// A server with an HTTP port, and a client of it.
struct Rig {
    server: Server,
    client: Client,
    url: String,
}

impl Rig {
    async fn new(yaml: &str) -> Self {
        let http = free_address();
        let server = Server::with_config(&format!("http_listen: {http}\n{yaml}")).await;
        let client = Client::builder().no_proxy().redirect(Policy::none()).build().unwrap();
        Self { server, client, url: format!("http://{http}") }
    }

    /// Its client shows `cn:client` on every request, as a browser would.
    async fn with_certificate(yaml: &str) -> Self {
        let (authority, http) = (Authority::generate(), free_address());
        let mut server = Server::unstarted(&format!("{MUTUAL_TLS}\nhttp_listen: {http}\n{yaml}"));
        authority.equip(server.dir.path(), &server.address);
        let hosts = [&http, &server.address].map(|address| address.split_once(':').unwrap().0);
        authority.issue("server", &hosts).write(server.dir.path(), "server");
        server.boot().await;
        let Pair { certificate, key } = Pair::read(server.dir.path(), "client");
        let client = Client::builder()
            .no_proxy()
            .tls_certs_only([Certificate::from_pem(authority.pem().as_bytes()).unwrap()])
            .identity(Identity::from_pem((certificate + &key).as_bytes()).unwrap());
        Self { server, client: client.build().unwrap(), url: format!("https://{http}") }
    }

    fn get(&self, path: &str) -> RequestBuilder {
        self.client.get(format!("{}{path}", self.url))
    }

    /// Without a content type.
    fn post(&self, rpc: &str, request: impl ToString) -> RequestBuilder {
        self.client.post(format!("{}/triggerd.v1.{rpc}", self.url)).body(request.to_string())
    }

    fn call(&self, rpc: &str, request: impl ToString) -> RequestBuilder {
        self.post(rpc, request).header("content-type", "application/json")
    }
}

impl Deref for Rig {
    type Target = Server;

    fn deref(&self) -> &Server {
        &self.server
    }
}

async fn status(request: RequestBuilder) -> u16 {
    request.send().await.unwrap().status().as_u16()
}

async fn answer(request: RequestBuilder) -> (u16, Value) {
    let response = request.send().await.unwrap();
    (response.status().as_u16(), serde_json::from_str(&response.text().await.unwrap()).unwrap())
}

/// The HTTP status and the error's reason.
async fn failure(request: RequestBuilder) -> String {
    let (status, body) = answer(request).await;
    format!("{status} {}", body["error"]["reason"].as_str().unwrap_or("without a reason"))
}
