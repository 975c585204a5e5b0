//! Refusals, deletions, crashes and cut connections.

use triggerd::{backoff, error::Reason};

use super::*;

/// Why the provider could not connect.
async fn refusal(provider: &Arc<dyn Provider>) -> String {
    send(provider, "jobs", [0]).await.unwrap_err();
    provider.health().unwrap_err().to_string()
}

async fn resubscribe(provider: &Arc<dyn Provider>, to: &SubscriptionSpec) -> Taker {
    Taker(soon(backoff::persist(|| provider.subscribe(to), |_| {})).await.unwrap())
}

#[tokio::test]
#[ignore = "needs scripts/broker"]
async fn with_creation_off_what_is_missing_is_refused() {
    let rig = Rig::new().await;
    let provider = rig.open(|settings| settings.create = false);
    for name in ["jobs", "topic://news", "dead.queue.jobs"] {
        assert_eq!(send(&provider, name, [0]).await.unwrap_err().reason(), Reason::NotFound);
        assert_eq!(provider.subscribe(&spec(name)).await.err().unwrap().reason(), Reason::NotFound);
    }
    assert_eq!(rig.ask::<usize>("DBSIZE").await, 0);

    rig.run("XADD jobs * body 0").await;
    let no_group = provider.subscribe(&spec("jobs")).await.err().unwrap();
    assert!(no_group.to_string().contains(r#"no group "triggerd""#), "{no_group}");
    send(&provider, "jobs", [1]).await.unwrap();
    rig.run("DEL jobs").await;
    let gone = send(&provider, "jobs", [2, 3]).await.unwrap_err();
    assert_eq!(gone.items(), [Err(Reason::NotFound); 2]);

    let reply = Destination::reply().to_string();
    let inbox = Taker::new(&provider, &spec(&reply)).await;
    send(&provider, &reply, [4]).await.unwrap();
    assert_eq!(numbers(&inbox.take(1).await), [4]);
}

#[tokio::test]
#[ignore = "needs scripts/broker"]
async fn a_deleted_stream_is_reported_and_made_again() {
    let rig = Rig::new().await;
    for name in ["jobs", "topic://news"] {
        let taker = Taker::new(&rig.provider, &spec(name)).await;
        send(&rig.provider, name, [0]).await.unwrap();
        rig.run(&format!("DEL {}", spec(name).destination.name())).await;
        assert!(soon(taker.0.wait(0)).await.unwrap_err().reason().is_transient());
        let refused = send(&rig.provider, name, [1]).await.unwrap_err();
        assert_eq!(refused.reason(), Reason::BrokerUnavailable);
        let heir = Taker::new(&rig.provider, &spec(name)).await;
        send(&rig.provider, name, [2]).await.unwrap();
        assert_eq!(numbers(&heir.fetch().await), [2]);
    }
}

#[tokio::test]
#[ignore = "needs scripts/broker"]
async fn a_queue_whose_group_is_deleted_keeps_its_messages() {
    let rig = Rig::new().await;
    let taker = Taker::new(&rig.provider, &spec("jobs")).await;
    send(&rig.provider, "jobs", 0..2).await.unwrap();
    taker.take(1).await;
    rig.run("XGROUP DESTROY jobs triggerd").await;
    assert!(taker.0.fetch(PLENTY).await.unwrap_err().to_string().contains("group"));
    rig.provider.close().await;
    assert_eq!(numbers(&Taker::new(&rig.open(|_| {}), &spec("jobs")).await.fetch().await), [0, 1]);
}

#[tokio::test]
#[ignore = "needs scripts/broker"]
async fn a_trigger_outlasts_its_group_and_says_little() {
    use crate::harness::{Server, bodies, eventually, trigger};
    for create in [true, false] {
        let rig = Rig::new().await;
        rig.run("XGROUP CREATE jobs triggerd 0 MKSTREAM").await;
        let default = format!("{{url: '{}', create: {create}}}", rig.broker.env("URL"));
        let server = Server::with_config(&format!("connections: {{default: {default}}}")).await;
        server.create_trigger(trigger("t", &["jobs"], "s")).await.unwrap();
        let mut worker = server.worker(&["s"], 0).await;
        let receiver = async || server.trigger_status("t").await.receivers.remove(0);
        eventually(async || receiver().await.connected.then_some(())).await;
        let lines = server.log().lines().count();

        rig.run("XGROUP DESTROY jobs triggerd").await;
        rig.run("XADD jobs * body kept").await;
        if !create {
            eventually(async || receiver().await.cause.contains("no group").then_some(())).await;
            // Long enough for several more attempts.
            tokio::time::sleep(Duration::from_secs(2)).await;
            rig.run("XGROUP CREATE jobs triggerd 0").await;
        }
        assert_eq!(bodies(&worker.succeed().await.deliveries), ["kept"]);
        let log = server.log();
        let said = log.lines().skip(lines).filter(|line| line.contains("group")).count();
        assert!((1..=2).contains(&said), "{log}");
    }
}

#[tokio::test]
#[ignore = "needs scripts/broker"]
async fn a_full_redis_refuses_sends_and_keeps_delivering() {
    let rig = Rig::new().await;
    send(&rig.provider, "jobs", 0..2).await.unwrap();
    let plain = Taker::new(&rig.provider, &spec("topic://news")).await;
    rig.run("CONFIG SET maxmemory 1").await;
    let while_full = async {
        let mut refusals = Vec::new();
        for (to, count) in [("jobs", 1), ("jobs", 3), ("new", 1)] {
            refusals.push(send(&rig.provider, to, 0..count).await.err());
        }
        let taker = rig.provider.subscribe(&spec("jobs")).await?;
        taker.settle(tags(&taker.fetch(PLENTY).await?), Settlement::Release).await?;
        let taken = taker.fetch(PLENTY).await?;
        taker.extend(tags(&taken)).await?;
        taker.settle(tags(&taken), Settlement::Acknowledge).await?;
        // Long enough for the bookmark to be renewed.
        let ended = tokio::time::timeout(super::super::broker::LEASE / 2, plain.0.wait(0)).await;
        ended.unwrap_or(Ok(())).map(|()| (refusals, taken))
    };
    let outcome = while_full.await;
    rig.run("CONFIG SET maxmemory 0").await;
    let (refusals, taken) = outcome.unwrap();
    for refusal in refusals.into_iter().map(Option::unwrap) {
        assert_eq!(refusal.reason(), Reason::DiskFull);
        assert!(refusal.to_string().contains("maxmemory"), "{refusal}");
    }
    assert_eq!((numbers(&taken), rig.length("jobs").await), (vec![0, 1], 0));
    send(&rig.provider, "jobs", [2]).await.unwrap();
}

#[tokio::test]
#[ignore = "needs scripts/broker"]
async fn an_oversized_body_is_refused_for_good() {
    let rig = Rig::new().await;
    let provider = rig.open(|settings| settings.max_message_bytes = Some(1 << 20));
    let large = Message { body: vec![0; (1 << 20) + 1].into(), ..message(1) };
    let sent = provider.send(&Destination::queue("jobs"), vec![message(0), large]).await;
    assert_eq!(sent.unwrap_err().reason(), Reason::LimitExceeded);
    assert_eq!(rig.length("jobs").await, 0);
}

#[tokio::test]
#[ignore = "needs scripts/broker"]
async fn a_user_with_the_documented_rights_works_on_its_own_keys_only() {
    let rig = Rig::new().await;
    let rights = "+@stream +@scripting +@transaction +@connection +@hash +@keyspace +time";
    let keys = "~shop.* ~triggerd://* ~topic://*";
    rig.run(&format!("ACL SETUSER shop reset on >pw {keys} {rights} -@dangerous")).await;
    rig.run("XADD private * body 0").await;
    let provider = rig.open(|settings| {
        (settings.username, settings.password) = (Some("shop".into()), Some("pw".into()));
    });
    for name in ["shop.jobs", "topic://shop.news", Destination::reply().as_str()] {
        let taker = Taker::new(&provider, &spec(name)).await;
        send(&provider, name, 0..2).await.unwrap();
        taker.settle(&taker.take(2).await, Settlement::Release).await;
        taker.settle(&taker.take(2).await, Settlement::Acknowledge).await;
    }
    assert_eq!(provider.destinations("", 10).await.unwrap().len(), 2);
    let denied = send(&provider, "private", [0]).await.unwrap_err();
    assert_eq!(denied.reason(), Reason::PermissionDenied);
}

#[tokio::test]
#[ignore = "needs scripts/broker"]
async fn tls_works_with_a_client_certificate_and_refuses_an_unknown_authority() {
    let rig = Rig::new().await;
    let over_tls = |ca: &str, identified: bool| {
        let mut settings = rig.broker.settings("TLS_URL");
        settings.tls.ca = Some(rig.broker.file(ca));
        settings.tls.identity =
            identified.then(|| (rig.broker.file("client.pem"), rig.broker.file("client.key")));
        open(settings).unwrap()
    };
    let cause = refusal(&over_tls("client.pem", true)).await;
    assert!(cause.contains("certificate"), "{cause}");
    rig.run("CONFIG SET tls-auth-clients yes").await;
    let anonymous = send(&over_tls("ca.pem", false), "jobs", [0]).await;
    let provider = over_tls("ca.pem", true);
    let sent = send(&provider, "jobs", [1]).await;
    rig.run("CONFIG SET tls-auth-clients optional").await;
    assert!(anonymous.is_err() && sent.is_ok(), "{anonymous:?} {sent:?}");
    assert_eq!(numbers(&Taker::new(&provider, &spec("jobs")).await.take(1).await), [1]);
}

#[tokio::test]
#[ignore = "needs scripts/broker"]
async fn a_wrong_or_missing_password_is_named_and_not_shown() {
    let rig = Rig::new().await;
    let cause = refusal(&rig.open(|settings| settings.password = Some("s3cret".into()))).await;
    assert!(cause.contains("password") && !cause.contains("s3cret"), "{cause}");
    let anonymous = rig.open(|settings| {
        (settings.username, settings.password) = (Some(String::new()), Some(String::new()));
    });
    let cause = refusal(&anonymous).await;
    assert!(cause.contains("Authentication required"), "{cause}");
}

#[tokio::test]
#[ignore = "needs scripts/broker"]
async fn after_cuts_held_messages_come_first_and_nothing_is_left_over() {
    let rig = Rig::new().await;
    let (relay, url) = rig.broker.relay(rig.broker.settings("URL").url).await;
    let provider = rig.open(|settings| (settings.url, settings.lease) = (url, LONG_LEASE));
    let idle = spec("topic://idle");
    send(&provider, "jobs", 0..3).await.unwrap();
    for _ in 0..3 {
        let taker = resubscribe(&provider, &spec("jobs")).await;
        assert_eq!(numbers(&taker.take(2).await), [0, 1]);
        let waiter = resubscribe(&provider, &idle).await;
        let cut = async {
            until(async || relay.open_connections().await >= 3).await;
            relay.cut().await;
        };
        let wait =
            async { while waiter.0.wait(1).await.and(waiter.0.fetch(PLENTY).await).is_ok() {} };
        soon(async { tokio::join!(wait, cut) }).await;
        assert!(soon(taker.0.wait(0)).await.is_err());
    }
    until(async || provider.health().is_ok() && relay.open_connections().await == 2).await;
    assert_eq!(rig.names("CONSUMERS jobs triggerd").await, ["triggerd/returned"]);
    assert_eq!(rig.ask::<usize>("EXISTS triggerd://bookmarks/idle").await, 0);
    provider.close().await;
    until(async || relay.open_connections().await == 0).await;
}

#[tokio::test]
#[ignore = "needs scripts/broker"]
async fn a_killed_redis_keeps_messages_counts_and_depths() {
    let mut rig = Rig::new().await;
    let from = durable("topic://news", "kept");
    let taker = Taker::new(&rig.provider, &from).await;
    send(&rig.provider, "topic://news", 0..5).await.unwrap();
    taker.settle(&taker.take(3).await[1..2], Settlement::Acknowledge).await;
    rig.broker.kill().await;
    rig.broker.start().await;
    let heir = resubscribe(&rig.provider, &from).await;
    assert!((4..=5).contains(&depth(&rig.provider, "topic://news").await));
    let again = heir.fetch().await;
    assert_eq!((numbers(&again), counts(&again)), (vec![0, 2, 3, 4], vec![2, 2, 1, 1]));
}

#[tokio::test]
#[ignore = "needs scripts/broker"]
async fn a_flushed_script_is_loaded_again() {
    let rig = Rig::new().await;
    send(&rig.provider, "jobs", [0]).await.unwrap();
    rig.run("SCRIPT FLUSH").await;
    assert_eq!(numbers(&resubscribe(&rig.provider, &spec("jobs")).await.fetch().await), [0]);
}

#[tokio::test]
#[ignore = "needs scripts/broker"]
async fn a_silent_redis_is_noticed() {
    let rig = Rig::new().await;
    send(&rig.provider, "jobs", [0]).await.unwrap();
    let signal = |name| {
        let pid = rustix::process::Pid::from_raw(rig.broker.env("PID").parse().unwrap()).unwrap();
        rustix::process::kill_process(pid, name).unwrap();
    };
    signal(rustix::process::Signal::STOP);
    let noticing = async {
        while rig.provider.health().is_ok() {
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
    };
    let noticed = tokio::time::timeout(PATIENCE, noticing).await;
    signal(rustix::process::Signal::CONT);
    noticed.unwrap();
    until(async || rig.provider.health().is_ok()).await;
}

#[tokio::test]
#[ignore = "needs scripts/broker"]
async fn a_primary_that_becomes_a_replica_is_refused_by_name() {
    let rig = Rig::new().await;
    send(&rig.provider, "jobs", [0]).await.unwrap();
    // Of itself, so that it never finishes a sync.
    let port = rig.broker.settings("URL").url.port().unwrap();
    rig.run(&format!("REPLICAOF 127.0.0.1 {port}")).await;
    let sent = send(&rig.provider, "jobs", 1..3).await;
    let named = async || rig.provider.health().is_err_and(|e| e.to_string().contains("a replica"));
    let named = tokio::time::timeout(PATIENCE / 2, until(named)).await;
    rig.run("REPLICAOF NO ONE").await;
    named.unwrap();
    assert!(sent.unwrap_err().reason().is_transient());
    assert_eq!(numbers(&resubscribe(&rig.provider, &spec("jobs")).await.fetch().await), [0]);
}
