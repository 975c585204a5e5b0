use std::{
    process::{Child, Command, Stdio},
    sync::{
        LazyLock,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
};

use futures_util::future::join_all;
use proptest::{prelude::*, strategy::ValueTree, test_runner::TestRunner};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpListener, TcpStream},
};
use tokio_util::sync::CancellationToken;
use url::Url;

use super::*;
use crate::{
    state::{
        Claim, Key, Kind, Mark, Shared, State,
        conformance::{LATER, conformance_tests, mark, mark_of},
        model::{self, Model},
    },
    testing::seeded,
};

const PATIENCE: Duration = Duration::from_secs(60);

/// One for all tests. It is killed when the shell's input closes, however the program ends.
static SERVER: LazyLock<(Url, Child)> = LazyLock::new(|| {
    const SCRIPT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/scripts/broker");
    let dir = tempfile::tempdir().unwrap().keep();
    let mut shell = Command::new("sh");
    shell.args(["-c", r#"trap '' INT; read -r _; "$0" kill "$1"; rm -rf "$1""#, SCRIPT]).arg(&dir);
    let shell = shell.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null()).spawn();
    let started = Command::new(SCRIPT).args(["start", "postgres"]).arg(&dir).output().unwrap();
    assert!(started.status.success(), "{}", String::from_utf8_lossy(&started.stderr));
    let env = String::from_utf8(started.stdout).unwrap();
    let url = env.lines().find_map(|line| line.strip_prefix("URL=")).unwrap();
    (url.parse().unwrap(), shell.unwrap())
});

fn settings() -> Settings {
    Settings::new(SERVER.0.clone())
}

fn new_schema() -> String {
    format!("s{}", rand::random::<u64>())
}

async fn open_with(settings: &Settings, schema: &str) -> Postgres {
    let store = Postgres::open(settings, schema).await.unwrap();
    let ready = timeout(PATIENCE, store.inner.await_term()).await;
    assert!(ready.is_ok(), "{:?}", store.standing().borrow().trouble);
    store
}

async fn open(schema: &str) -> Postgres {
    open_with(&settings(), schema).await
}

async fn claim(store: &Postgres, keys: &[&str]) -> Option<Claim> {
    let keys = keys.iter().map(|key| Key::History(key.to_string())).collect();
    store.claim("t", vec![keys]).await.remove(0)
}

async fn await_claim(store: &Postgres, keys: &[&str]) -> Claim {
    let claiming = async {
        loop {
            match claim(store, keys).await {
                Some(claim) => break claim,
                None => sleep(Duration::from_millis(10)).await,
            }
        }
    };
    timeout(PATIENCE, claiming).await.unwrap()
}

async fn count(store: &Postgres, statement: &'static str) -> usize {
    store.inner.query("count", (statement, vec![])).await.unwrap().len()
}

conformance_tests!(
    #[ignore = "needs PostgreSQL"]
    ((), open(&new_schema()).await)
);

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn agrees_with_a_model_in_groups_and_across_replicas() {
    let (schema, mut model) = (new_schema(), Model::default());
    let replicas = [open(&schema).await, open(&schema).await];
    let (mut runner, groups) =
        (TestRunner::new(seeded(1)), prop::collection::vec(model::changes(), 1..8));
    for round in 0..30 {
        let group = groups.new_tree(&mut runner).unwrap().current();
        let commits = group.iter().map(|changes| replicas[round % 2].commit(changes));
        join_all(commits.collect::<Vec<_>>()).await.into_iter().for_each(Result::unwrap);
        group.into_iter().for_each(|changes| model.apply(changes));
        model.check(&replicas[1 - round % 2]).await;
    }
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn replicas_that_start_together_migrate_once_and_a_newer_schema_is_left_alone() {
    let (schema, settings) = (new_schema(), settings());
    let options = format!("-c search_path={schema}");
    let database = Database::with_options(&settings, None, 6, Reason::Internal, &options).unwrap();
    let migrations = (0..6).map(|_| schema::migrate(&database, &schema));
    join_all(migrations).await.into_iter().for_each(Result::unwrap);

    let store = open(&schema).await;
    assert_eq!(count(&store, "UPDATE schema_version SET version = 99 RETURNING 1").await, 1);
    let refusal = schema::migrate(&database, &schema).await.unwrap_err();
    assert!(!refusal.reason().is_transient() && refusal.to_string().contains("version 99"));
    assert!(Postgres::open(&settings, &schema).await.is_err());
    assert_eq!(count(&store, "SELECT 1 FROM schema_version WHERE version = 99").await, 1);
    assert_eq!(count(&store, "SELECT 1 FROM replicas").await, 1);
    let mut standing = store.standing();
    timeout(PATIENCE, standing.wait_for(|now| now.trouble.is_some())).await.unwrap().unwrap();
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn deployments_in_one_database_are_apart() {
    let (one, other) = (open("user").await, open(&new_schema()).await);
    let _held = claim(&one, &["k"]).await.unwrap();
    one.commit(&[mark("t", "k", Some(Mark::Started), LATER)]).await.unwrap();
    assert!(claim(&other, &["k"]).await.is_some());
    assert_eq!(mark_of(&other, "t", "k", 0).await, None);
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn a_sweep_removes_just_what_has_expired() {
    let store = open(&new_schema()).await;
    let entry = |n: i64| mark("t", &n.to_string(), Some(Mark::Completed), LATER + n);
    store.commit(&(0..6000).map(entry).collect::<Vec<_>>()).await.unwrap();
    store.inner.sweep(LATER + 5989).await.unwrap();
    assert_eq!(count(&store, "SELECT 1 FROM history").await, 10);
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn a_definition_changes_only_from_the_expected_revision() {
    let store = open(&new_schema()).await;
    let swap = async |expected, value: Option<&str>| {
        store.swap(Kind::Trigger, "t", expected, value.map(Into::into)).await.unwrap()
    };
    let first = swap(0, Some("a")).await.unwrap();
    assert_eq!(swap(0, Some("b")).await, None);
    let removed = swap(first, None).await.unwrap();
    assert_eq!(swap(first, Some("c")).await, None);
    let news = store.revisions(0).await.remove(0);
    assert_eq!((news.value, news.revision), (None, removed));
    assert!(swap(0, Some("d")).await > Some(removed));
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn a_set_of_keys_has_one_holder_and_is_claimed_whole() {
    let schema = new_schema();
    let (one, other) = (open(&schema).await, open(&schema).await);
    let held = claim(&one, &["a", "b"]).await.unwrap();
    assert!(claim(&one, &["a"]).await.is_none());
    assert!(claim(&other, &["b", "c"]).await.is_none());
    drop(await_claim(&one, &["c"]).await);
    drop(held);
    let _all = await_claim(&other, &["a", "b", "c"]).await;
    other.close().await;
    assert!(claim(&one, &["a"]).await.is_some());
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn a_replica_given_up_for_dead_commits_nothing_more_under_its_claims() {
    let schema = new_schema();
    let (one, other) = (open(&schema).await, open(&schema).await);
    let void = claim(&one, &["k"]).await.unwrap();
    other.inner.remove_replica(void.term, None).await.unwrap();
    let taken = claim(&other, &["k"]).await.unwrap();
    let late = one.commit_in(void.term, vec![mark("t", "k", Some(Mark::Completed), LATER)]).await;
    assert_eq!(late.unwrap_err().reason(), Reason::Superseded);
    assert_eq!(mark_of(&other, "t", "k", 0).await, None);
    let term = void.term;
    drop(void);
    assert!(claim(&one, &["k"]).await.is_none());
    drop(taken);
    assert_ne!(await_claim(&one, &["k"]).await.term, term);
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn a_dead_replica_with_a_shorter_lease_than_the_others_is_given_up() {
    let schema = new_schema();
    let with_lease = |seconds| Settings { lease: Duration::from_secs(seconds), ..settings() };
    let brief = open_with(&with_lease(2), &schema).await;
    let _held = claim(&brief, &["k"]).await.unwrap();
    drop(brief);
    await_claim(&open_with(&with_lease(3600), &schema).await, &["k"]).await;
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn a_removed_definition_is_swept_and_still_reaches_a_replica_that_was_given_up() {
    let schema = new_schema();
    let (one, other) = (open(&schema).await, open(&schema).await);
    let swap = async |name, expected, value: Option<&str>| {
        one.swap(Kind::Consumer, name, expected, value.map(Into::into)).await.unwrap()
    };
    let first = swap("old", 0, Some("a")).await.unwrap();
    assert_eq!(other.revisions(0).await[0].revision, first);
    swap("old", first, None).await.unwrap();
    count(&one, "UPDATE counters SET revision = revision + 5000").await;
    let latest = swap("new", 0, Some("b")).await.unwrap();
    let rows = async || {
        one.inner.sweep(0).await.unwrap();
        count(&one, "SELECT 1 FROM definitions").await
    };
    let followed_by_one = "SELECT 1 FROM replicas WHERE followed > 5000";
    one.inner.followed.send_replace(Some(latest));
    one.inner.beat_soon.notify_one();
    while count(&one, followed_by_one).await == 0 {
        sleep(Duration::from_millis(10)).await;
    }
    assert_eq!(rows().await, 2, "the other replica has yet to hear of the removal");

    other.tasks.lock().take();
    let term = other.inner.await_term().await;
    assert!(one.inner.remove_replica(term, None).await.unwrap());
    assert_eq!(rows().await, 1);
    assert_eq!(swap("old", first, Some("stale")).await, None);

    let returned = Postgres { known: other.known, ..open(&schema).await };
    let news = returned.revisions(first).await.remove(0);
    assert_eq!((&*news.name, news.value, news.revision), ("old", None, first));
    assert_eq!(returned.revisions(first).await[0].revision, latest);
}

/// Passes on no answer after the first request that has `marker`, and breaks that connection at `cut`.
async fn lose_answer(listener: TcpListener, marker: Vec<u8>, cut: CancellationToken) {
    let (struck, mut connections) = (Arc::new(AtomicBool::new(false)), JoinSet::new());
    while let Ok((mut client, _)) = listener.accept().await {
        let (marker, cut, struck) = (marker.clone(), cut.clone(), struck.clone());
        connections.spawn(async move {
            let mut server = TcpStream::connect(("127.0.0.1", SERVER.0.port().unwrap())).await?;
            let (mut request, mut answer, mut muted) = (vec![0; 1 << 16], vec![0; 1 << 16], false);
            loop {
                tokio::select! {
                    Ok(size @ 1..) = client.read(&mut request) => {
                        let marked = request[..size].windows(marker.len()).any(|at| at == marker);
                        muted |= marked && !struck.swap(true, SeqCst);
                        server.write_all(&request[..size]).await?;
                    }
                    Ok(size @ 1..) = server.read(&mut answer), if !muted => {
                        client.write_all(&answer[..size]).await?;
                    }
                    () = cut.cancelled(), if muted => break,
                    else => break,
                }
            }
            std::io::Result::Ok(())
        });
    }
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn a_commit_whose_answer_is_lost_is_confirmed_and_not_applied_again() {
    let (schema, mut relayed, cut) = (new_schema(), settings(), CancellationToken::new());
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    relayed.url.set_port(Some(listener.local_addr().unwrap().port())).unwrap();
    tokio::spawn(lose_answer(listener, sql::id("t", "k"), cut.clone()));
    let (one, other) = (open_with(&relayed, &schema).await, open(&schema).await);

    let first = claim(&one, &["k"]).await.unwrap();
    let unanswered = one.commit_in(first.term, vec![mark("t", "k", Some(Mark::Started), LATER)]);
    drop(first);
    let second = await_claim(&other, &["k"]).await;
    assert_eq!(mark_of(&other, "t", "k", 0).await, Some(Mark::Started));
    other.commit_in(second.term, vec![mark("t", "k", Some(Mark::Completed), LATER)]).await.unwrap();
    cut.cancel();
    unanswered.await.unwrap();
    assert_eq!(mark_of(&other, "t", "k", 0).await, Some(Mark::Completed));
}
