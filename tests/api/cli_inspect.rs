//! Finding out where a message is and why: `status`, `test`, browsing and dead letters.

use serde_json::json;

use crate::{
    cli::{MIB, Shell, until},
    harness::{Server, free_address},
};

/// Each finding as its severity, kind, subject and count.
async fn findings(shell: &Shell, only: &str) -> Vec<String> {
    let printed = shell.run(&format!("status {only} -o json")).await.stdout;
    let brief = |line: &str| {
        let found: serde_json::Value = serde_json::from_str(line).unwrap();
        let words = ["severity", "kind", "subject", "count"].map(|key| found[key].to_string());
        words.join(" ").replace('"', "").replace("SEVERITY_", "").replace("FINDING_KIND_", "")
    };
    let mut all: Vec<_> = String::from_utf8(printed).unwrap().lines().map(brief).collect();
    all.sort();
    all
}

async fn reject(shell: &Shell, consumer: &str) {
    let taken = shell.json(&format!("consumer take {consumer} --timeout 1m -o json")).await;
    shell
        .text(&format!("consumer reject {} --error why", taken[0]["ack_id"].as_str().unwrap()))
        .await;
}

#[tokio::test]
async fn status_names_each_reason_for_which_a_message_is_stuck() {
    let far = format!("connections: {{far: {{url: 'triggerd://{}'}}}}", free_address());
    let server = Server::with_config(&far).await;
    let shell = Shell::at(&server.address);
    assert_eq!(findings(&shell, "").await, [""; 0]);
    for line in [
        "trigger create unserved --source a --service nobody",
        "trigger create held --source b --service s",
        "trigger suspend held",
        "trigger create joining --source left --source right --service s --join and --join-key k",
        "trigger create picky --source p --to elsewhere --filter false",
        "consumer create idle --destination c",
        "consumer create paused --destination d",
        "receiver set consumers/paused disabled",
        "consumer create rejecting --destination e",
        "consumer create gone --destination topic://t --durable kept",
        "consumer delete gone",
        "send x --body x --connection far",
    ] {
        shell.text(line).await;
    }
    let _worker = server.worker(&["s"], 1).await;
    for queue in ["a", "b", "c", "d", "e", "p", "left", "typo", "topic://t"] {
        shell.text(&format!("send {queue} --body x -p k=1")).await;
    }
    reject(&shell, "rejecting").await;
    let expected = [
        "NOTICE OPEN_JOINS triggers/joining 1",
        "NOTICE UNMATCHED triggers/picky 1",
        "PROBLEM CONSUMER_IDLE consumers/idle 1",
        "PROBLEM DEAD_LETTERS consumers/rejecting 1",
        "PROBLEM FORWARDING agents/far 1",
        "PROBLEM NO_RECEIVER destinations/topic://t 1",
        "PROBLEM NO_RECEIVER destinations/typo 1",
        "PROBLEM RECEIVER_NOT_RUNNING consumers/paused 1",
        "PROBLEM TRIGGER_STOPPED triggers/held 1",
        "PROBLEM TRIGGER_WAITING triggers/unserved 1",
    ];
    until(async || {
        let mut found = findings(&shell, "").await;
        found.retain(|finding| !finding.contains("connections/far"));
        eprintln!("{found:?}");
        found == expected
    })
    .await;
    let ended = shell.run("status a").await;
    let table = String::from_utf8(ended.stdout).unwrap();
    assert_eq!(ended.code, Some(9));
    assert!(table.contains("triggerd work nobody") && !table.contains("typo"), "{table}");
}

#[cfg(feature = "redis")]
#[tokio::test]
async fn status_names_a_broker_that_is_away() {
    let away = format!("connections: {{away: {{url: 'redis://{}'}}}}", free_address());
    let server = Server::with_config(&away).await;
    let shell = Shell::at(&server.address);
    let expected = ["PROBLEM CONNECTION_UNHEALTHY connections/away null"];
    until(async || findings(&shell, "").await == expected).await;
    shell.run("destination list --connection away").await.fails(7, "BROKER_UNAVAILABLE");
}

#[tokio::test]
async fn a_sample_is_tried_without_a_server() {
    let shell = Shell::at("unix:nowhere");
    for (line, code, saying) in [
        ("selector n>1 -p n:int=2", 0, ""),
        ("selector n>1 -p n=2", 3, ""),
        ("selector ((", 5, "position"),
        ("filter body==1||priority==7 --body 2 --priority 7", 0, ""),
        ("filter body.total>1 --body {}", 3, ""),
        ("filter body.total>1 --body {", 1, "dead letter"),
    ] {
        shell.run(&format!("test {line}")).await.fails(code, saying);
    }
}

#[tokio::test]
async fn a_browsed_message_shows_which_rule_would_take_it() {
    let (shell, server) = Shell::with_server().await;
    let create = "trigger create t --source q --selector n>0 --rule big=body.total>9 \
                  --rule small=body.total>0 --disabled";
    shell.text(create).await;
    shell.pipe("send q -p n:int=1", br#"{"total": 5}"#).await.ok();
    shell.text("send q --body other").await;
    assert!(shell.text("destination browse q").await.contains("other"));
    shell.write("m.json", shell.text("destination browse q -n 1 -o json").await);
    shell.write("t.yaml", shell.text("export").await);
    for trigger in ["t", "-f t.yaml"] {
        let route = shell.json(&format!("test trigger {trigger} --message m.json -o json")).await;
        assert_eq!((&route[0]["source"], &route[0]["rule"]), (&json!(0), &json!(1)));
    }
    for (flags, outcome) in [
        ("--message m.json --destination other", "no source takes it"),
        ("--body {} -p n:int=1", "is dropped"),
        ("--body { -p n:int=1", "becomes a dead letter"),
    ] {
        let ended = shell.run(&format!("test trigger t {flags}")).await;
        assert!(ended.code == Some(3) && String::from_utf8_lossy(&ended.stdout).contains(outcome));
    }
    shell.run("destination purge q").await.fails(2, "--all");
    shell.run("destination purge q --selector \"\"").await.fails(2, "blank");
    assert_eq!(shell.text("destination purge q --selector n=1").await, "purged 1\n");
    assert_eq!(server.depth("q").await, 1);
}

#[tokio::test]
async fn a_consumers_dead_letters_go_back_to_their_queue_whole() {
    let (shell, server) = Shell::with_server().await;
    shell.text("consumer create c --destination q").await;
    for (id, body) in [("small", b"x".to_vec()), ("large", vec![b'y'; 5 * MIB])] {
        shell.pipe(&format!("send q --id {id} -p k=v"), &body).await.ok();
        reject(&shell, "c").await;
        let listed = shell.json("consumer dead-letters list c -o json").await;
        assert_eq!((&listed[0]["error"], &listed[0]["origin"]), (&json!("why"), &json!("q")));
        assert!(shell.run(&format!("consumer dead-letters read c {id}")).await.ok().stdout == body);
        assert_eq!(
            shell.text(&format!("consumer dead-letters replay c {id}")).await,
            "replayed 1\n"
        );
        let again = shell.json("receive --consumer c -o json").await.remove(0);
        assert_eq!(again["message"]["properties"], json!({"k": {"string_value": "v"}}));
        assert_eq!(
            (&again["message"]["id"], &again["body_size"]),
            (&json!(id), &json!(body.len()))
        );
        assert_eq!(server.depth("dead.consumer.c").await, 0);
    }
}

#[tokio::test]
async fn a_topics_dead_letter_is_replayed_only_to_a_destination_that_is_named() {
    let (shell, server) = Shell::with_server().await;
    shell.text("consumer create c --destination topic://t").await;
    shell.text("send topic://t --body x").await;
    reject(&shell, "c").await;
    shell.text("consumer delete c").await;
    let replay = "destination dead-letters replay dead.consumer.c --all";
    shell.run(replay).await.fails(5, "every subscriber");
    assert_eq!(server.depth("dead.consumer.c").await, 1);
    shell.text(&format!("{replay} --to again")).await;
    assert_eq!(shell.text("receive again").await, "x");
}

#[tokio::test]
async fn what_an_agent_gave_up_on_is_forwarded_again() {
    let (central, far) = Shell::with_server().await;
    let url = format!("triggerd://{}", far.address);
    let edge = Server::with_config(&format!("connections: {{far: {{url: '{url}'}}}}")).await;
    let shell = Shell::at(&edge.address);
    shell.text("agent pause far forwarding").await;
    shell.text("send q --body late --ttl 1s --connection far").await;
    tokio::time::sleep(std::time::Duration::from_millis(1100)).await;
    shell.text("agent resume far forwarding").await;
    until(async || shell.json("agent dead-letters list far -o json").await.len() == 1).await;
    shell.text("agent dead-letters replay far --reason expired").await;
    assert_eq!(central.text("receive q").await, "late");
}

#[tokio::test]
async fn a_request_prints_its_reply_or_tells_that_none_came() {
    let (shell, _server) = Shell::with_server().await;
    shell.run("request nobody --timeout 10ms").await.fails(3, "REPLY_TIMEOUT");
    shell.text("trigger create t --source q --service upper").await;
    let _worker = shell.spawn("work upper --reply -- tr a-z A-Z");
    assert_eq!(shell.text("request q --body hi").await, "HI");
    let large = shell.pipe("request q --body-file -", &vec![b'a'; 4 * MIB]).await.ok();
    assert!(large.stdout == vec![b'A'; 4 * MIB]);
}
