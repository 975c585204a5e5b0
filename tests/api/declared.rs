//! Triggers, consumers and users in the configuration file, and reloading it.

use std::{fs, os::unix::fs::symlink};

use rustix::process::{Pid, Signal, kill_process};
use triggerd::proto::*;

use crate::{
    cli::{Ended, Shell, until},
    configuration::complaint,
    harness::*,
};

const BILL: &str = "bill: {sources: [{destination: 'topic://t'}], rules: [{service: s}]}";
const SHIP: &str = "ship: {sources: [{destination: q}], rules: [{service: s}]}";

fn declaring(triggers: &[&str]) -> String {
    format!("triggers: {{{}}}\nconsumers: {{c: {{destination: r}}}}\n", triggers.join(", "))
}

pub struct Site {
    pub server: Server,
    pub shell: Shell,
}

impl Site {
    pub async fn new(yaml: &str) -> Self {
        let server = Server::with_config(yaml).await;
        Self { shell: Shell::at(&server.address), server }
    }

    fn write(&self, yaml: &str) {
        let new = self.server.dir.path().join("new");
        fs::write(&new, yaml).unwrap();
        fs::rename(new, self.server.dir.path().join("config.yaml")).unwrap();
    }

    pub async fn reload(&self, yaml: &str) -> Ended {
        self.write(yaml);
        self.shell.run("config reload").await
    }

    pub async fn triggers(&self) -> Vec<Trigger> {
        let listed = self.server.triggers().list_triggers(ListTriggersRequest::default()).await;
        listed.unwrap().into_inner().triggers
    }

    pub async fn names(&self) -> Vec<String> {
        self.triggers().await.into_iter().map(|trigger| trigger.name).collect()
    }
}

#[tokio::test]
async fn a_declared_definition_changes_only_in_its_file_but_can_be_suspended() {
    let mut site =
        Site::new(&declaring(&[&BILL.replace("{sources", "{package: p, sources")])).await;
    let shell = &site.shell;
    shell.write("bill.yaml", format!("triggers: {{{BILL}}}"));
    for line in [
        "trigger update bill --concurrency 2",
        "trigger delete bill",
        "consumer update c --lease 1m",
        "consumer delete c",
        "apply -f bill.yaml",
    ] {
        shell.run(line).await.fails(5, "config.yaml on the server");
    }
    shell.text("trigger create copy --template bill").await;
    shell.pipe("apply -f - --package p --prune --prune-all", b"triggers: {}").await.ok();
    assert_eq!(site.names().await, ["bill"]);
    shell.text("trigger suspend bill").await;
    let etag = site.triggers().await[0].etag.clone();
    site.server.crash().await;
    assert_eq!(site.triggers().await[0].etag, etag);
    site.reload(&declaring(&[BILL])).await.ok();
    let bill = site.triggers().await.remove(0);
    assert_eq!((&*bill.package, bill.status.unwrap().state()), ("", TriggerState::Suspended));
}

#[tokio::test]
async fn a_bad_reload_keeps_all_as_it_was_and_says_why() {
    let site = Site::new(&declaring(&[BILL])).await;
    let before = site.shell.text("export").await;
    let unfit = BILL.replace("service: s", "service: s, filter: '(('");
    for (yaml, saying) in [
        (String::new(), "is empty"),
        ("triggers:\n".into(), "`triggers: {}`"),
        (format!("triggers: {{{SHIP}}}"), "`consumers: {}`"),
        (declaring(&[SHIP, BILL])[..40].into(), "line 1"),
        (declaring(&[SHIP, &unfit]), "trigger \"bill\": rules[0].filter"),
        (declaring(&[SHIP]) + "users: {}", "takes a restart"),
    ] {
        site.reload(&yaml).await.fails(5, saying);
        assert_eq!(site.shell.text("export").await, before);
    }
    site.shell.run("config status").await.fails(5, "takes a restart");
    assert!(site.server.log().contains("keeping the old"));
    assert_eq!(site.shell.run("status").await.code, Some(9));
    site.reload(&declaring(&[BILL, SHIP])).await.ok();
    assert_eq!(site.names().await, ["bill", "ship"]);
}

#[tokio::test]
async fn a_file_that_its_writer_left_half_done_is_taken_only_on_request() {
    let (bill, ship) = (format!("triggers:\n  {BILL}\n"), format!("  {SHIP}\n"));
    let site = Site::new(&format!("{bill}{ship}")).await;
    let path = site.server.dir.path().join("config.yaml");
    fs::write(&path, format!("# changed\n{}", bill.trim_end())).unwrap();
    until(async || site.shell.run("config status").await.stderr.contains("cut short")).await;
    assert_eq!(site.names().await, ["bill", "ship"]);
    fs::write(&path, format!("# changed\n{bill}{ship}")).unwrap();
    until(async || site.shell.run("config status").await.code == Some(0)).await;
    fs::write(&path, format!("# changed\n{bill}")).unwrap();
    until(async || site.shell.run("config status").await.stderr.contains("cut short")).await;
    assert_eq!(site.names().await, ["bill", "ship"]);
    site.shell.text("config reload").await;
    assert_eq!(site.names().await, ["bill"]);
}

#[tokio::test]
async fn a_slip_beside_a_secret_shows_its_line_and_not_the_secret() {
    let site = Site::new("metrics: true").await;
    for slip in [
        "state: {url: 'postgres://u@127.0.0.1/d', password:hunter2}",
        "state: {url: 'postgres://u@127.0.0.1/d', password: a,hunter}",
        "state: {password: !hunter2 }",
        "state: {password: *hunter2 }",
        "state: {password: \"hunter2\\q\"}",
        "state: postgres://u:hunter2@127.0.0.1/d",
        "users: {ops: hunter2}",
        "users: {ops: {token: hunter2}}",
        "allow_remote: hunter2",
    ] {
        let ended = site.reload(&format!("\n{slip}")).await;
        ended.fails(5, "line 2");
        let all = [ended.stdout, site.shell.run("status").await.stdout].concat();
        let all = String::from_utf8(all).unwrap() + &ended.stderr + &site.server.log();
        assert!(!all.contains("hunter"), "{all}");
    }
}

#[tokio::test]
async fn a_swapped_symbolic_link_and_sighup_both_reload() {
    let mut site = Site { server: Server::unstarted(""), shell: Shell::at("") };
    let dir = site.server.dir.path().to_owned();
    let publish = |version: &str, triggers: &[&str]| {
        fs::create_dir(dir.join(version)).unwrap();
        fs::write(dir.join(version).join("config.yaml"), declaring(triggers)).unwrap();
        symlink(version, dir.join("..data_tmp")).unwrap();
        fs::rename(dir.join("..data_tmp"), dir.join("..data")).unwrap();
    };
    publish("..1", &[BILL]);
    fs::remove_file(dir.join("config.yaml")).unwrap();
    symlink("..data/config.yaml", dir.join("config.yaml")).unwrap();
    site.server.boot().await;
    site.server.send("topic://t", [message("kept")]).await;
    publish("..2", &[SHIP]);
    let reloads = || site.server.log().matches("reloaded the configuration").count();
    until(async || reloads() == 1).await;
    assert_eq!(site.names().await, ["ship"]);
    assert_eq!(site.server.depth("topic://t").await, 1);
    kill_process(Pid::from_raw(site.server.pid() as i32).unwrap(), Signal::HUP).unwrap();
    until(async || reloads() == 2).await;
}

#[tokio::test]
async fn an_update_that_would_lose_a_backlog_waits_for_it_also_across_a_restart() {
    let mut site = Site::new(&declaring(&[BILL])).await;
    site.server.send("topic://t", [message("first")]).await;
    site.reload(&declaring(&[&BILL.replace("//t", "//u")])).await.fails(5, "would discard 1");
    site.server.crash().await;
    site.shell.run("config status").await.fails(5, "would discard 1");
    let mut worker = site.server.worker(&["s"], 1).await;
    assert_eq!(bodies(&worker.succeed().await.deliveries), ["first"]);
    until(async || site.shell.run("config status").await.code == Some(0)).await;
    assert_eq!(site.triggers().await[0].sources[0].destination, "topic://u");
}

#[tokio::test]
async fn a_topic_keeps_messages_for_a_new_definition_that_waits_at_the_start() {
    let mut site = Site::new(&declaring(&[BILL])).await;
    site.server.send("topic://t", [message("in the way")]).await;
    site.server.kill();
    let file = declaring(&[&BILL.replace("//t", "//u"), &SHIP.replace("q}", "'topic://new'}")]);
    let added = "consumers: {d: {destination: 'topic://new', durable_subscription: d}, ";
    site.write(&file.replace("consumers: {", added));
    site.server.boot().await;
    assert_eq!(site.names().await, ["bill"]);
    site.server.send("topic://new", [message("kept")]).await;
    let mut worker = site.server.worker(&["s"], 1).await;
    worker.succeed().await;
    assert_eq!(bodies(&worker.succeed().await.deliveries), ["kept"]);
    until(async || site.shell.run("config status").await.code == Some(0)).await;
    assert_eq!(bodies(&site.server.receive("d", 1).await), ["kept"]);
}

#[tokio::test]
async fn the_file_takes_over_a_clients_trigger_only_if_it_is_the_same() {
    let site = Site::new("").await;
    site.shell.text("trigger create ship --source q --service other").await;
    site.reload(&declaring(&[BILL, SHIP])).await.fails(5, "made through the API");
    assert_eq!(site.names().await, ["ship"]);
    site.reload(&(site.shell.text("export").await + "consumers: {}")).await.ok();
    site.shell.run("trigger delete ship").await.fails(5, "DECLARED");
}

#[tokio::test]
async fn a_setting_that_takes_a_restart_is_named_until_then() {
    let on = |name: &str| {
        let ship = SHIP.replace("{sources", &format!("{{connection: {name}, sources"));
        let consumers = format!("consumers: {{c: {{connection: {name}, destination: r}}}}");
        format!("connections: {{{name}: {{url: embedded}}}}\ntriggers: {{{ship}}}\n{consumers}\n")
    };
    let mut site = Site::new(&on("old")).await;
    site.shell.text("trigger disable ship").await;
    let ended = site.reload(&(on("old") + "drain_timeout: 1s")).await;
    assert!(
        ended.code == Some(9) && String::from_utf8_lossy(&ended.stdout).contains("drain_timeout")
    );
    let ended = site.reload(&on("new")).await;
    ended.fails(5, "no connection \"new\"");
    assert!(String::from_utf8_lossy(&ended.stdout).contains("connections.new,connections.old"));
    site.server.crash().await;
    site.shell.text("config status").await;
    let ship = site.triggers().await.remove(0);
    assert_eq!((&*ship.connection, ship.status.unwrap().state()), ("new", TriggerState::Disabled));
    assert!(site.shell.text("consumer get c").await.contains("connection: new"));
}

#[tokio::test]
async fn a_bad_file_stops_the_start_and_an_empty_one_deletes_nothing() {
    let mut site = Site::new(&declaring(&[BILL])).await;
    site.server.kill();
    let said = complaint(&site.server, &declaring(&[&SHIP.replace("q}", "q, selector: '('}")]));
    assert!(said.contains("config.yaml: trigger \"ship\": sources[0].selector"), "{said}");
    site.write("");
    site.server.boot().await;
    assert_eq!(site.names().await, ["bill"]);
    site.shell.run("config status").await.fails(5, "`triggers: {}`");
    site.reload("triggers: {}\nconsumers: []").await.ok();
    assert!(site.names().await.is_empty());
}

#[tokio::test]
async fn users_change_even_while_the_definitions_wait() {
    let file = |token: &str, trigger: &str| {
        let rights = "rights: [{allow: [read, send, receive, admin]}]";
        format!("{}users: {{ops: {{token: {token}, {rights}}}}}", declaring(&[trigger]))
    };
    let (old, new) = ("old-0123456789abcdef", "new-0123456789abcdef");
    let site = Site::new(&file(old, BILL)).await;
    site.shell.write("old", old);
    site.shell.write("new", new);
    site.shell.text("send topic://t --body x --token-file old").await;
    site.write(&file(new, &BILL.replace("//t", "//u")));
    until(async || site.shell.run("config status --token-file new").await.code == Some(5)).await;
    site.shell.run("trigger list --token-file old").await.fails(6, "UNAUTHENTICATED");
}

#[tokio::test]
async fn a_check_finds_faults_beside_a_running_server_and_calls_no_broker() {
    let site = Site::new(&declaring(&[BILL])).await;
    let broker = std::net::TcpListener::bind(free_address()).unwrap();
    broker.set_nonblocking(true).unwrap();
    let at = broker.local_addr().unwrap();
    let scheme = if cfg!(feature = "redis") { "redis" } else { "triggerd" };
    let far = format!("connections: {{far: {{url: '{scheme}://{at}', forward: {{}}}}}}\n");
    let own = format!("listen: {}\ndata_dir: {:?}\n", site.server.address, site.server.data_dir());
    for (yaml, code, saying) in [
        (format!("{own}{far}{}", declaring(&[SHIP])), 0, ""),
        (declaring(&[&SHIP.replace("{sources", "{connection: x, sources")]), 5, "no connection"),
        (far.replace("{}", "{window_size: 0}"), 5, "window_size"),
        ("# nothing\n".into(), 5, "is empty"),
        ("listen: 0.0.0.0:1".into(), 5, "other machines"),
        ("users: {a: {token_file: absent}}".into(), 5, "absent"),
        ("consumers:\n  c: {destination: '${NOT_SET_ANYWHERE}'}".into(), 5, "line 2"),
    ] {
        site.shell.write("c.yaml", yaml);
        site.shell.run("serve --check --config c.yaml").await.fails(code, saying);
    }
    assert!(broker.accept().is_err());
    assert_eq!(site.names().await, ["bill"]);
}

#[cfg(feature = "postgres")]
#[tokio::test]
async fn a_check_covers_the_state_and_the_sources_and_opens_none() {
    let shell = Shell::at("unix:nowhere");
    let taken = std::net::TcpListener::bind(free_address()).unwrap();
    taken.set_nonblocking(true).unwrap();
    let (at, inbox) = (taken.local_addr().unwrap(), shell.path("inbox"));
    fs::create_dir(&inbox).unwrap();
    shell.write("inbox/a.csv", "a");
    let (dir, database) = (inbox.display(), format!("postgres://u@{at}/d"));
    let state = format!("state: {{url: '{database}', schema: shop}}\n");
    let sources = format!(
        "connections:
  inbox: {{url: 'file://{dir}', directory: {{quiet_time: 0s}}}}
  log: {{url: 'log://{dir}/a.csv'}}
  port: {{url: 'tcp://{at}'}}
  rows: {{url: '{database}', outbox: {{tables: [outbox]}}}}
triggers:
  files: {{connection: inbox, sources: [{{destination: '*.csv'}}], rules: [{{service: s}}]}}
  rows:
    connection: rows
    sources: [{{destination: outbox}}]
    rules: [{{service: s}}]
    duplicate_detection: {{enabled: true}}
"
    );
    let whole = format!("{state}{sources}");
    for (yaml, code, saying) in [
        (whole.clone(), 0, ""),
        (sources, 5, "single_replica"),
        (whole.replace("shop", "Shop"), 5, "state.schema"),
        (whole.replacen("postgres:", "mysql:", 1), 5, "state.url"),
        (whole.replace("quiet_time", "poll_interval"), 5, "inbox.directory.poll_interval"),
        (whole.replace("[outbox]", "[]"), 5, "rows.outbox.tables"),
    ] {
        shell.write("c.yaml", yaml);
        shell.run("serve --check --config c.yaml").await.fails(code, saying);
    }
    assert!(taken.accept().is_err());
    assert_eq!(
        (fs::read_dir(&inbox).unwrap().count(), shell.read("inbox/a.csv")),
        (1, b"a".into())
    );
}
