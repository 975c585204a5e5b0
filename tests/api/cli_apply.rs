//! `apply`, `diff` and `export`.

use serde_json::Value;

use crate::cli::Shell;

const SHOP: &str = "\
triggers:
  bill:
    sources: [{destination: orders}]
    rules: [{service: billing}]
    retry: {max_retries: 3, delay: 30s}
  audit:
    sources: [{destination: 'topic://events'}]
    rules: [{service: audit, filter: '!has(body.test)'}]
---
name: reports
destination: topic://events
durable_subscription: reports
";

async fn names(shell: &Shell) -> Vec<String> {
    let all = shell.json("export -o json").await.remove(0);
    let names = |section: &Value| Vec::from_iter(section.as_object().unwrap().keys().cloned());
    all.as_object().unwrap().values().flat_map(names).collect()
}

async fn shop() -> (Shell, crate::harness::Server) {
    let (shell, server) = Shell::with_server().await;
    shell.write("shop.yaml", SHOP);
    shell.text("apply -f shop.yaml --package shop").await;
    (shell, server)
}

#[tokio::test]
async fn applying_twice_changes_nothing_and_an_export_rebuilds_the_server() {
    let (shell, _server) = shop().await;
    let etag = async || shell.json("trigger get bill -o json").await[0]["etag"].clone();
    let before = etag().await;
    assert_eq!(
        shell.text("apply -f shop.yaml --package shop --prune").await,
        "trigger bill unchanged\ntrigger audit unchanged\nconsumer reports unchanged\n"
    );
    assert_eq!(etag().await, before);
    let _unnamed = shell.spawn("receive q");
    crate::cli::until(async || shell.json("consumer list -o json").await.len() == 2).await;
    let exported = shell.text("export").await;
    assert!(exported.contains("delay: 30s") && !exported.contains("etag"), "{exported}");
    for format in ["yaml", "json"] {
        let printed = shell.text(&format!("export -o {format}")).await;
        assert_eq!(shell.pipe("diff -f -", printed.as_bytes()).await.text(), "");
        let (other, _server) = Shell::with_server().await;
        other.pipe("apply -f -", printed.as_bytes()).await.ok();
        assert_eq!(other.text("export").await, exported);
    }
    assert_eq!(names(&shell).await, ["reports", "audit", "bill"]);
    shell.run("export bill absent").await.fails(4, "absent");
}

#[tokio::test]
async fn a_diff_and_a_dry_run_show_a_change_without_making_it() {
    let (shell, _server) = shop().await;
    let before = shell.text("export").await;
    shell.write("shop.yaml", SHOP.replace("30s", "1m").replace("  audit:", "  audit2:"));
    let diff = shell.run("diff -f shop.yaml --package shop --prune").await;
    let printed = String::from_utf8(diff.stdout).unwrap();
    assert_eq!(diff.code, Some(8));
    for part in
        ["-  delay: 30s\n+  delay: 1m\n", "+++ files/triggers/audit2", "server/triggers/audit\n"]
    {
        assert!(printed.contains(part), "{printed}");
    }
    let steps = shell.json("apply -f shop.yaml --package shop --prune --dry-run -o json").await;
    let actions: Vec<_> = steps.iter().map(|step| step["action"].as_str().unwrap()).collect();
    assert_eq!(actions, ["updated", "created", "unchanged", "deleted"]);
    assert_eq!(shell.text("export").await, before);
}

#[tokio::test]
async fn one_fault_keeps_every_change_from_being_made() {
    let (shell, _server) = shop().await;
    let before = shell.text("export").await;
    shell.write("shop.yaml", SHOP.replace("30s", "1m"));
    for (more, code, saying) in [
        (
            "{name: x, sources: [{destination: q}], rules: [{service: s, filter: '(('}]}",
            5,
            "x.yaml: trigger \"x\"",
        ),
        ("{name: x, destination: q, connection: nowhere}", 4, "nothing was changed"),
        ("{name: bill}", 5, "twice, in shop.yaml and x.yaml"),
        ("{name: x, destination: q, package: other}", 5, "\"other\""),
        ("name: x\nlease: 30", 5, "line 2"),
    ] {
        shell.write("x.yaml", more);
        shell.run("apply -f shop.yaml x.yaml --package shop").await.fails(code, saying);
    }
    assert_eq!(shell.text("export").await, before);
}

#[tokio::test]
async fn prune_keeps_to_its_package_and_refuses_to_empty_it_by_mistake() {
    let (shell, server) = shop().await;
    shell.text("trigger create other --source q --service s").await;
    shell.text("send topic://events --body {}").await;
    std::fs::create_dir_all(shell.path("dir/.git")).unwrap();
    shell.write("dir/.git/hidden.yaml", "not: ours");
    shell.write("empty.yaml", "# nothing\n");
    shell.write("none.yaml", "triggers: {}");
    shell.write("cut.yaml", &SHOP[..SHOP.find("---").unwrap()]);
    shell.write("wrong.yaml", "{name: x, destination: q}");
    shell.run("apply -f shop.yaml --prune").await.fails(2, "--package");
    for (files, code, saying) in [
        ("absent.yaml", 1, "cannot read"),
        ("dir", 5, "defines nothing"),
        ("-", 5, "defines nothing"),
        ("empty.yaml --prune-all", 5, "defines nothing"),
        ("shop.yaml empty.yaml", 5, "empty.yaml defines nothing"),
        ("none.yaml", 5, "--prune-all"),
        ("cut.yaml", 5, "no consumers"),
        ("wrong.yaml", 5, "--prune-all"),
    ] {
        shell.run(&format!("apply --package shop --prune -f {files}")).await.fails(code, saying);
    }
    assert_eq!(names(&shell).await, ["reports", "audit", "bill", "other"]);

    shell.write("dir/bill.YML", shell.text("trigger get bill").await);
    shell.write("dir/README.md", "Not a definition.");
    shell.text("apply -f dir --package shop --prune --prune-all").await;
    assert_eq!(names(&shell).await, ["bill", "other"]);
    assert_eq!(server.depth("topic://events").await, 2);

    shell.text("apply -f shop.yaml --package shop").await;
    shell.text("apply -f none.yaml --package shop --prune --prune-all --discard-backlog").await;
    assert_eq!(names(&shell).await, ["other"]);
    assert_eq!(server.depth("topic://events").await, 0);
}

#[tokio::test]
async fn an_update_gives_up_a_backlog_only_when_forced() {
    let (shell, server) = shop().await;
    shell.text("trigger disable audit").await;
    shell.text("send topic://events --body {}").await;
    shell.write("shop.yaml", format!("{SHOP}ack_mode: auto\n").replace("'topic://events'", "q"));
    shell.run("apply -f shop.yaml --package shop").await.fails(5, "BACKLOG_WOULD_BE_LOST");
    assert_eq!(server.depth("topic://events").await, 2);
    let printed = shell.text("apply -f shop.yaml --package shop --force").await;
    assert!(printed.contains("audit updated") && printed.contains("reports replaced"), "{printed}");
    assert_eq!(shell.text("receive --consumer reports").await, "{}");
    assert!(shell.text("trigger list").await.contains("disabled"));
}
