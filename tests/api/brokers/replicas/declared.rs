//! Shared definitions in the configuration file.

use super::*;
use crate::{cli::until, declared::Site as Replica};

const OLD: &str = "\
triggers:
  bill: {sources: [{destination: q}], rules: [{service: s}]}
  gone: {sources: [{destination: g}], rules: [{service: s}]}
";
const NEW: &str = "\
triggers:
  bill: {sources: [{destination: q}], rules: [{service: s}], max_concurrency: 2}
  added: {sources: [{destination: a}], rules: [{service: s}]}
consumers:
  c: {destination: r}
";
const OWN: &str = "  own: {connection: own, destination: r}\n";
/// Two rounds of trying again, in which a replica that would undo something does.
const UNREST: Duration = Duration::from_secs(5);

impl Site {
    fn file(&self, url: &Url, definitions: &str) -> String {
        format!("{}\n{}\n{definitions}", self.state(url, LEASE), self.connections())
    }

    async fn declaring(&self, definitions: &str) -> Replica {
        Replica::new(&self.file(&self.url(), definitions)).await
    }
}

impl Replica {
    async fn status(&self) -> ConfigurationStatus {
        let mut client = server_service_client::ServerServiceClient::new(self.server.channel());
        let status = client.get_configuration_status(GetConfigurationStatusRequest {}).await;
        status.unwrap().into_inner()
    }

    /// Waits until its file is in force, but for `waiting`.
    async fn await_all_but(&self, waiting: &[&str]) {
        until(async || {
            let status = self.status().await;
            status.error.is_empty()
                && status.awaiting_replicas.len() == waiting.len()
                && waiting.iter().zip(&status.awaiting_replicas).all(|(a, b)| b.contains(a))
        })
        .await;
    }

    async fn etags(&self) -> Vec<String> {
        self.triggers().await.into_iter().map(|trigger| trigger.etag).collect()
    }
}

fn changes(replicas: &[Replica]) -> usize {
    replicas.iter().map(|replica| replica.server.log().matches("declared change").count()).sum()
}

#[tokio::test]
#[ignore = "needs scripts/broker"]
async fn replicas_that_start_together_create_each_definition_once() {
    let site = Site::new().await;
    let file = format!("{NEW}{OWN}");
    let all = join_all((0..3).map(|_| site.declaring(&file))).await;
    for replica in &all {
        replica.await_all_but(&[]).await;
        assert_eq!(replica.names().await, ["added", "bill"]);
        assert_eq!(replica.etags().await, all[0].etags().await);
        replica.shell.run("consumer delete c").await.fails(5, "DECLARED");
        replica.shell.text("consumer get own").await;
    }
    assert_eq!(changes(&all), 3 + all.len());
}

#[tokio::test]
#[ignore = "needs scripts/broker"]
async fn a_rolling_update_adds_at_once_and_changes_the_rest_when_the_last_old_replica_leaves() {
    let site = Site::new().await;
    let mut old = site.declaring(OLD).await;
    old.await_all_but(&[]).await;
    old.shell.text("trigger suspend bill").await;
    let new = join_all((0..2).map(|_| site.declaring(NEW))).await;
    for replica in &new {
        replica.await_all_but(&["update trigger \"bill\"", "delete trigger \"gone\""]).await;
    }
    old.await_all_but(&["delete trigger \"added\""]).await;
    let etags = old.etags().await;
    old.server.crash().await;
    tokio::time::sleep(UNREST).await;
    assert_eq!((old.etags().await, changes(&new)), (etags, 2));
    old.shell.text("consumer get c").await;

    old.server.kill();
    for replica in &new {
        replica.await_all_but(&[]).await;
        assert_eq!(replica.names().await, ["added", "bill"]);
    }
    let bill = new[0].triggers().await.remove(1);
    assert_eq!((bill.max_concurrency, bill.status.unwrap().state()), (2, TriggerState::Suspended));
    assert_eq!(changes(&new), 4);
}

#[tokio::test]
#[ignore = "needs scripts/broker"]
async fn what_a_newer_file_added_outlasts_its_replica_until_the_older_is_read_again() {
    let site = Site::new().await;
    let file = format!("{OLD}consumers: {{}}\n");
    let old = site.declaring(&file).await;
    old.await_all_but(&[]).await;
    let mut new = site.declaring(NEW).await;
    until(async || old.shell.run("consumer get c").await.code == Some(0)).await;
    new.server.terminate().await;
    old.await_all_but(&["another file added it"; 2]).await;
    assert_eq!(old.names().await, ["added", "bill", "gone"]);
    old.reload(&site.file(&site.url(), &file)).await.ok();
    assert_eq!(old.names().await, ["bill", "gone"]);
}

#[tokio::test]
#[ignore = "needs scripts/broker"]
async fn definitions_follow_their_connection_to_a_new_name() {
    let site = Site::new().await;
    let on = |name: &str| {
        let (state, url) = (site.state(&site.url(), LEASE), site.broker.env("URL"));
        format!(
            "{state}\nconnections: {{{name}: {{url: '{url}'}}}}\n\
             triggers: {{t: {{connection: {name}, sources: [{{destination: q}}], rules: [{{service: s}}]}}}}\n\
             consumers: {{c: {{connection: {name}, destination: r}}}}"
        )
    };
    let mut old = Replica::new(&on("before")).await;
    old.await_all_but(&[]).await;
    old.shell.text("send q --connection before --body kept").await;
    let new = Replica::new(&on("after")).await;
    new.await_all_but(&["update trigger", "replace consumer"]).await;
    new.shell.run("consumer delete c").await.fails(5, "DECLARED");
    old.server.terminate().await;
    new.await_all_but(&[]).await;
    assert!(new.shell.text("consumer get c").await.contains("connection: after"));
    let mut worker = new.server.worker(&["s"], 1).await;
    assert_eq!(bodies(&worker.succeed().await.deliveries), ["kept"]);
}

#[tokio::test]
#[ignore = "needs scripts/broker"]
async fn a_file_that_is_read_while_postgresql_is_away_is_applied_when_it_returns() {
    let site = Site::new().await;
    let (relay, url) = site.database.relay(site.url()).await;
    let port = relay.port;
    drop(relay);
    let replica = Replica::new(&site.file(&url, &format!("{OLD}consumers:\n{OWN}"))).await;
    replica.shell.run("config status").await.fails(5, "PostgreSQL");
    replica.shell.text("consumer get own").await;
    let export = replica.shell.run("export").await;
    assert!(export.stdout.is_empty() && export.stderr.contains("STORE_UNAVAILABLE"));
    let relay = site.mend(port).await;
    replica.await_all_but(&[]).await;
    assert_eq!(replica.names().await, ["bill", "gone"]);

    drop(relay);
    let ended = replica.reload(&site.file(&url, NEW)).await;
    ended.fails(5, "PostgreSQL");
    assert!(!ended.stderr.contains(url.password().unwrap()));
    assert_eq!(replica.names().await, ["bill", "gone"]);
    replica.shell.run("consumer get own").await.fails(4, "no consumer");
    let _relay = site.mend(port).await;
    replica.await_all_but(&[]).await;
    assert_eq!(replica.names().await, ["added", "bill"]);
}
