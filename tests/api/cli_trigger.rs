//! The `trigger` commands.

use serde_json::{Value, json};

use crate::cli::{Shell, line_with, until};

pub async fn get(shell: &Shell, name: &str) -> Value {
    shell.json(&format!("trigger get {name} --output json")).await.remove(0)
}

async fn settings(shell: &Shell, name: &str) -> Value {
    let mut trigger = get(shell, name).await;
    for key in ["name", "etag", "status"] {
        trigger[key].take();
    }
    trigger
}

/// Waits until trigger `t` has this many dead letters.
pub async fn dead_letters(shell: &Shell, count: usize) -> Vec<Value> {
    let list = async || shell.json("trigger dead-letters list t -o json").await;
    until(async || list().await.len() == count).await;
    list().await
}

#[tokio::test]
async fn an_update_changes_only_what_is_given() {
    let (shell, _server) = Shell::with_server().await;
    let create = "trigger create t --source a --selector n>1 --service s --filter true \
                  --concurrency 4 --max-retries 3 --retry-delay 2m --batch-size 5 --batch-wait 1s";
    shell.text(create).await;
    let mut expected = settings(&shell, "t").await;
    assert_eq!(expected["retry"]["delay"], "120s");
    shell.text("trigger update t --max-retries 0 --set retry.jitter=0.5 --clear batchWait").await;
    shell.text("trigger update t --service other --selector n>2").await;
    expected["retry"]["max_retries"] = json!(0);
    expected["retry"]["jitter"] = json!(0.5);
    expected["rules"] = json!([{
        "service": "other", "filter": "true", "destination": "", "connection": "",
        "keep_reply_to": false,
    }]);
    expected["sources"][0]["selector"] = json!("n>2");
    expected.as_object_mut().unwrap().remove("batch_wait");
    assert_eq!(settings(&shell, "t").await, expected);
}

#[tokio::test]
async fn what_get_prints_creates_and_updates() {
    let (shell, _server) = Shell::with_server().await;
    shell.write(
        "t.yaml",
        "\u{feff}name: t\r\nsources: [{destination: a}, {destination: 'topic://b'}]\r\n\
         rules: [{service: s}]\r\njoin: {type: and, timeout: 2h}\r\nmaxConcurrency: 2\r\n",
    );
    shell.text("trigger create --file t.yaml").await;
    for format in ["yaml", "json"] {
        let printed = shell.text(&format!("trigger get t -o {format}")).await;
        shell.pipe(&format!("trigger create {format} --file -"), printed.as_bytes()).await.ok();
        assert_eq!(settings(&shell, format).await, settings(&shell, "t").await);
    }
    shell.write("edited", shell.text("trigger get t").await.replace("max_concurrency: 2\n", ""));
    shell.text("trigger update --file edited --replace").await;
    assert_eq!(get(&shell, "t").await["max_concurrency"], 0);
    shell.run("trigger update --file edited").await.fails(5, "ETAG_MISMATCH");
}

#[tokio::test]
async fn a_template_gives_what_the_flags_leave_out() {
    let (shell, _server) = Shell::with_server().await;
    shell.text("trigger create t --source a --rule big=true --service s --concurrency 3").await;
    shell.text("trigger create u --template t --selector n>1 --package p").await;
    let mut expected = settings(&shell, "t").await;
    assert_eq!(
        expected["rules"][0],
        json!({
            "service": "big", "filter": "true", "destination": "", "connection": "",
            "keep_reply_to": false,
        })
    );
    expected["sources"][0]["selector"] = json!("n>1");
    expected["package"] = json!("p");
    assert_eq!(settings(&shell, "u").await, expected);
    assert_eq!(shell.json("trigger list -o json").await.len(), 2);
    assert_eq!(shell.json("trigger list --package p -o json").await.len(), 1);
}

#[tokio::test]
async fn watch_follows_each_change_of_state() {
    let (shell, _server) = Shell::with_server().await;
    shell.text("trigger create t --source a --service s --disabled").await;
    let mut watch = shell.spawn("trigger watch");
    line_with(&mut watch.stdout, "t  disabled").await;
    for (command, state) in [
        ("enable t", "enabled"),
        ("suspend t --until-restart", "suspended"),
        ("resume t", "enabled"),
        ("disable t", "disabled"),
    ] {
        assert!(shell.text(&format!("trigger {command}")).await.contains(state));
        line_with(&mut watch.stdout, &format!("t  {state}")).await;
    }
    shell.text("trigger delete t --discard-backlog").await;
    line_with(&mut watch.stdout, "t  deleted").await;
}

#[tokio::test]
async fn each_throttle_changes_alone() {
    let (shell, _server) = Shell::with_server().await;
    shell.text("trigger throttle --max-total 8").await;
    shell.text("trigger throttle --percent 50").await;
    let both = json!({"max_total_concurrency": 8, "concurrency_percent": 50});
    assert_eq!(shell.json("trigger throttle -o json").await, [both]);
    let table = shell.text("trigger throttle --no-max-total").await;
    assert_eq!(table, "MAX TOTAL  PERCENT\nnone       50\n");
}

#[tokio::test]
async fn an_open_join_shows_what_it_lacks_with_its_key_escaped() {
    let (shell, _server) = Shell::with_server().await;
    shell.text("trigger create t --source a --source b --service s --join and --join-key k").await;
    shell.text("send a --body left -p k=\x1b[2J").await;
    until(async || shell.json("trigger joins t -o json").await.len() == 1).await;
    let table = shell.text("trigger joins t").await;
    let row: Vec<_> = table.lines().nth(1).unwrap().split_whitespace().collect();
    assert_eq!((row[0], row[3], row[4]), ("\\u{1b}[2J", "a", "b"));
}

#[tokio::test]
async fn dead_letters_are_listed_read_purged_and_replayed() {
    let (shell, _server) = Shell::with_server().await;
    let create = "trigger create t --source q --service s --filter false \
                  --set dead_letter_unmatched=true";
    shell.text(create).await;
    let _worker = shell.spawn("work s -- tee done");
    for id in ["a", "b"] {
        shell.text(&format!("send q --id {id} --body body-{id}")).await;
    }
    dead_letters(&shell, 2).await;
    assert!(shell.text("trigger dead-letters list t").await.contains("unmatched"));
    assert!(shell.json("trigger dead-letters list t --reason expired -o json").await.is_empty());
    assert_eq!(shell.text("trigger dead-letters read t b").await, "body-b");
    assert_eq!(
        shell.json("trigger dead-letters read t b --headers -o json").await[0]["origin"],
        "q"
    );
    shell.run("trigger dead-letters purge t").await.fails(2, "required");
    assert_eq!(shell.text("trigger dead-letters purge t a").await, "purged 1\n");
    shell.text("trigger update t --filter true").await;
    let replayed = shell.json("trigger dead-letters replay t --all -o json").await;
    assert_eq!(replayed, [json!({"replayed": 1})]);
    until(async || shell.read("done") == b"body-b").await;
}

#[tokio::test]
async fn mistakes_are_named_and_store_nothing() {
    let (shell, _server) = Shell::with_server().await;
    shell.write("bad.yaml", "name: t\nretry:\n  max_retrys: 3\n");
    for (line, code, saying) in [
        ("create t --source q --service s --validate-only", 0, "nothing was changed"),
        ("create --file bad.yaml", 5, "line 3"),
        ("create --file absent.yaml", 1, "cannot read absent.yaml"),
        ("create t --source q --service s --filter ((", 5, "(INVALID_FILTER)"),
        ("create t --source q --filter true", 2, "needs a --service"),
        ("create t --source q --service s --set sources.selector=x", 2, "as a whole"),
        ("create t --source q --service s --retry-delay 5", 2, "30s"),
        ("update t", 2, "nothing to change"),
        ("get t", 4, "(NOT_FOUND)"),
    ] {
        shell.run(&format!("trigger {line}")).await.fails(code, saying);
    }
}
