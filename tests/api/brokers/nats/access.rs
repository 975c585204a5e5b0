//! TLS, credentials and permissions.

use triggerd::{
    error::{Reason, Result},
    provider::remote::Settings,
};

use super::{super::broker::Broker, rig::*};

/// Sends a message and takes it back, and tells what `health` said if that failed.
async fn try_out(settings: Settings) -> Result<()> {
    let (provider, queue) = (open(settings)?, queue());
    if let Err(cause) = soon(provider.send(&queue.destination, vec![message(0)])).await {
        return provider.health().and(Err(cause));
    }
    assert_eq!(available(&provider.subscribe(&queue).await?).await, [0]);
    Ok(())
}

#[tokio::test]
#[ignore = "needs scripts/broker"]
async fn a_wrong_password_and_an_untrusted_certificate_are_named() {
    let broker = Broker::take("nats").await;
    let wrong = Settings { password: Some("not-this-one".into()), ..broker.settings("URL") };
    let mut secure = broker.settings("TLS_URL");
    for (settings, cause) in [(wrong, "authorization violation"), (secure.clone(), "UnknownIssuer")]
    {
        let secret = settings.credentials().unwrap().password;
        let failure = try_out(settings).await.unwrap_err().to_string();
        assert!(failure.contains(cause) && !failure.contains(&secret), "{failure}");
    }
    secure.tls.ca = Some(broker.file("ca.pem"));
    try_out(secure).await.unwrap();
}

#[tokio::test]
#[ignore = "needs scripts/broker"]
async fn a_token_and_a_client_certificate_are_presented() {
    let broker = Broker::take("nats").await;
    let lines = r#"authorization { token: "sesame" }
        tls { cert_file: "server.pem", key_file: "server.key", ca_file: "ca.pem", verify: true }"#;
    let (_server, address) = server_with(&broker, lines).await;
    let mut settings = Settings::new(format!("tls://sesame@{address}").parse().unwrap());
    settings.tls.ca = Some(broker.file("ca.pem"));
    assert!(try_out(settings.clone()).await.is_err());
    settings.tls.identity = Some((broker.file("client.pem"), broker.file("client.key")));
    try_out(settings.clone()).await.unwrap();
    settings.url.set_username("").unwrap();
    assert!(try_out(settings.clone()).await.is_err());
    try_out(Settings { password: Some("sesame".into()), ..settings }).await.unwrap();
}

#[tokio::test]
#[ignore = "needs scripts/broker"]
async fn what_the_user_may_not_do_is_refused_for_good() {
    let broker = Broker::take("nats").await;
    let lines = r#"authorization { users: [{ user: u, password: p, permissions: {
        publish: { deny: ["closed", "$JS.API.CONSUMER.>"] } } }] }"#;
    let (_server, address) = server_with(&broker, lines).await;
    let provider = open(Settings::new(format!("nats://u:p@{address}").parse().unwrap())).unwrap();
    let (closed, allowed) = (backlog("closed", None), queue());
    let send = provider.send(&closed.destination, vec![message(0)]).await.unwrap_err();
    let subscribe = provider.subscribe(&allowed).await.err().unwrap();
    assert_eq!([send.reason(), subscribe.reason()], [Reason::PermissionDenied; 2]);
    provider.send(&allowed.destination, vec![message(0)]).await.unwrap();
}

#[tokio::test]
async fn wrong_options_are_refused_before_any_connection() {
    let settings = |query| Settings::new(format!("nats://127.0.0.1?{query}").parse().unwrap());
    for query in ["replica=3", "replicas=0"] {
        assert_eq!(open(settings(query)).err().unwrap().field(), Some("url"));
    }
    let failure = client::options(&settings("creds=missing.creds")).unwrap_err();
    assert!(failure.to_string().contains("missing.creds"), "{failure}");
}

#[tokio::test]
#[ignore = "needs scripts/broker"]
async fn the_client_library_logs_neither_its_connects_nor_its_refused_attempts() {
    use crate::harness::Server;

    let broker = Broker::take("nats").await;
    let url = broker.env("URL");
    let connections =
        format!("{{default: {{url: '{url}'}}, b: {{url: '{url}', password: no-way}}}}");
    let server = Server::with_config(&format!("connections: {connections}")).await;
    for line in ["not connected to the broker", "INFO connected to the broker"] {
        server.await_log(line).await;
    }
    let log = server.log();
    assert!(!log.contains("ERROR") && !log.contains("event: connected"), "{log}");
}
