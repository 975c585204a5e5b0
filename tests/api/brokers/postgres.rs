//! Connecting to PostgreSQL.

use futures_util::StreamExt;
use triggerd::{
    error::{Reason, Result},
    postgres::{Database, SslMode},
    provider::remote::Settings,
};

use super::broker::Broker;

fn open(settings: &Settings, sslmode: Option<SslMode>) -> Database {
    Database::new(settings, sslmode, 1, Reason::StoreUnavailable).unwrap()
}

async fn ask(database: &Database, query: &str) -> Result<bool> {
    database.run("ask", |session| async move { session.query_one_scalar(query, &[]).await }).await
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn tls_is_verified_and_no_error_shows_a_secret() {
    const SECURE: &str = "SELECT ssl FROM pg_stat_ssl WHERE pid = pg_backend_pid()";
    let server = Broker::take("postgres").await;
    let mut settings = server.settings("URL");
    assert!(!ask(&open(&settings, None), SECURE).await.unwrap());
    let stranger = ask(&open(&settings, Some(SslMode::VerifyFull)), SECURE).await.unwrap_err();
    assert!(stranger.to_string().contains("certificate"), "{stranger}");
    settings.tls.ca = Some(server.env("CA_FILE").into());
    assert!(ask(&open(&settings, None), SECURE).await.unwrap());

    let unfit = ask(&open(&settings, None), "SELECT 'hunter2'::text::boolean").await.unwrap_err();
    settings.password = Some("hunter2".into());
    let refused = ask(&open(&settings, None), SECURE).await.unwrap_err();
    assert!(refused.to_string().contains("password authentication failed"), "{refused}");
    assert!(!format!("{unfit:?}{refused:?}").contains("hunter2"));
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn a_crash_is_an_error_until_the_server_is_back() {
    let mut server = Broker::take("postgres").await;
    let database = open(&server.settings("URL"), None);
    let mut news = database.listen("it's \"news\"");
    news.next().await.unwrap().unwrap();
    ask(&database, r#"SELECT pg_notify('it''s "news"', '') IS NULL"#).await.unwrap();
    news.next().await.unwrap().unwrap();
    server.kill().await;
    assert_eq!(news.next().await.unwrap().unwrap_err().reason(), Reason::StoreUnavailable);
    while ask(&database, "SELECT true").await.is_ok() {}
    server.start().await;
    assert!(ask(&database, "SELECT true").await.unwrap());
    server.stop().await;
    assert!(ask(&database, "SELECT true").await.is_err());
}
