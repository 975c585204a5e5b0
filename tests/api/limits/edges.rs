//! Sizes, depths and counts: each is taken at its limit, and refused with its cause one past it.

use triggerd::proto::*;

use super::*;
use crate::trigger_rig::{Rig, fail, plain, rule, source};

/// `attempt` must work with `limit`, and be refused with `cause` for one more and for `far`.
async fn edge<T>(
    cause: &str,
    [limit, far]: [usize; 2],
    attempt: impl AsyncFn(usize) -> Result<T, Status>,
) {
    attempt(limit).await.unwrap_or_else(|status| panic!("{cause}, at {limit}: {status:?}"));
    for size in [limit + 1, far] {
        let status = attempt(size).await.err().unwrap_or_else(|| panic!("{cause}: took {size}"));
        assert!(status.message().contains(cause), "{cause}, at {size}: {status:?}");
        assert_eq!(status.code(), tonic::Code::InvalidArgument);
    }
}

fn x(count: usize) -> String {
    "x".repeat(count)
}

fn nested(depth: usize, open: &str, core: &str, close: &str) -> String {
    [open.repeat(depth), core.into(), close.repeat(depth)].concat()
}

impl Server {
    async fn vet(&self, trigger: Trigger) -> Result<(), Status> {
        let trigger = Some(trigger);
        let request = CreateTriggerRequest { trigger, validate_only: true, ..Default::default() };
        self.triggers().create_trigger(request).await.map(drop)
    }
}

#[tokio::test]
async fn selectors() {
    let server = Server::capped().await;
    let select = async |selector: String| {
        let queue = random_token();
        let made = server.create_consumer(Consumer { selector, ..consumer("", &queue) }).await?;
        server.send(&queue, [with_text(message("m"), "a", "x")]).await;
        assert_eq!(server.receive(&made.name, 1).await.len(), 1);
        Ok(())
    };
    edge("64", [64, 30_000], async |n| select(nested(n, "(", "a = 'x'", ")")).await).await;
    edge("64", [64, 15_000], async |n| select(nested(n, "NOT ", "a = 'x'", "")).await).await;
    edge("65536", [65_536, MIB], async |n| select(format!("a <> '{}'", x(n - 7))).await).await;
    let like = async |n| select(format!("a LIKE '{}'", "%".repeat(n))).await;
    edge("1024", [1024, 60_000], like).await;
    let searches = async |n| select(vec!["a LIKE '%x'"; n].join(" OR ")).await;
    edge("after a %", [1024, 4000], searches).await;
    select(vec!["a LIKE 'x%'"; 4000].join(" OR ")).await.unwrap();
    select(format!("{}1 > 0", "1+".repeat(32_000))).await.unwrap();
    server.assert_serving().await;
    server.assert_peak("selectors", 64);
}

#[tokio::test]
async fn filters() {
    let server = Server::capped().await;
    let vet = async |filter: String, rules: usize| {
        server.vet(Trigger { rules: vec![rule("s", &filter); rules], ..plain() }).await
    };
    // The comparison and the number are a level each.
    let lists = async |n: usize| vet(nested(n - 2, "[", "1", "]") + " != []", 1).await;
    edge("64 deep", [64, 8000], lists).await;
    vet(nested(8000, "(", "true", ")"), 1).await.unwrap();
    edge("16384", [16_384, 200_000], async |n| vet(format!("text != '{}'", x(n - 10)), 1).await)
        .await;
    let matching = |pattern: &str, n| vec![format!("text.matches(r'{pattern}')"); n].join("||");
    edge("32 regular", [32, 500], async |n| vet(matching("a", n), 1).await).await;
    let large = vet(matching(r"\w{1000}", 1), 1).await.unwrap_err();
    assert!(large.message().contains("2097152 bytes"), "{large:?}");
    let together = vet(matching(r"\w{12}", 32), 64).await.unwrap_err();
    assert!(together.message().contains("67108864 bytes"), "{together:?}");
    let chain = vet(format!("{}true", "true?true:".repeat(1600)), 1).await.unwrap_err();
    assert!(chain.message().contains("64 deep"), "{chain:?}");
    server.assert_serving().await;
    server.assert_peak("filters", 160);
}

#[tokio::test]
async fn a_body_that_is_too_much_for_a_filter_is_a_dead_letter() {
    let rig = Rig(Server::capped().await);
    let rules = vec![rule("billing", "size(body) > 0 && body.all(a, body.all(b, a == b))")];
    rig.create_trigger(Trigger { rules, ..plain() }).await.unwrap();
    let mut worker = rig.attach().await;
    let list = |count: usize| format!("[{}1]", "1,".repeat(count - 1));
    let json = |body| Message { content_type: "application/json".into(), ..message(body) };
    let deep = |depth| nested(depth, "[", "", "]");
    rig.send("in", [json(deep(127))]).await;
    assert_eq!(worker.succeed().await.deliveries[0].body_size, 254);
    for (body, cause) in [
        (deep(128), "recursion"),
        (deep(MIB), "recursion"),
        (list(1 << 20), "1048576"),
        (list((1 << 20) - 1), "4000000"),
        (list(5000), "4000000"),
    ] {
        rig.send("in", [json(body)]).await;
        let error = rig.dead_letter(DeadLetterReason::FilterError).await.error;
        assert!(error.contains(cause), "{cause}: {error}");
        let purge = PurgeDeadLettersRequest { trigger: plain().name, ..Default::default() };
        rig.triggers().purge_dead_letters(purge).await.unwrap();
    }
    rig.assert_serving().await;
    rig.assert_peak("filtered bodies", 128);
}

#[tokio::test]
async fn a_body_or_a_key_past_its_size_is_a_dead_letter() {
    let rig = Rig(Server::capped().await);
    let join = Some(Join { r#type: JoinType::Xor.into(), ..Default::default() });
    let (sources, rules) =
        (vec![source("in", ""), source("other", "")], vec![rule("billing", "text != ''")]);
    rig.create_trigger(Trigger { join, sources, rules, ..plain() }).await.unwrap();
    let mut worker = rig.attach().await;
    for (key, size) in [(1025, 1), (1, 3 * MIB + 1), (1024, 3 * MIB)] {
        rig.send("in", [with_text(message(x(size)), "activation", x(key))]).await;
    }
    assert_eq!(worker.succeed().await.deliveries[0].body_size, 3 * MIB as u64);
    let letters = rig.dead_letters(2).await;
    let reasons: Vec<_> = letters.iter().map(DeadLetter::reason).collect();
    assert_eq!(reasons, [DeadLetterReason::JoinKeyMissing, DeadLetterReason::FilterError]);
    assert!(letters[0].error.contains("1024 bytes"), "{letters:?}");
}

#[tokio::test]
async fn messages() {
    let server = Server::capped().await;
    let send = async |destination: &str, messages| {
        let request = SendRequest { destination: destination.into(), messages, ..<_>::default() };
        server.producer().send(request).await
    };
    edge("10000", [10_000, 60_000], async |n| send("q", vec![message(""); n]).await).await;
    let body = async |n| send("q", vec![carrying(&noise(n))]).await;
    edge("16777216", [16 * MIB, 16 * MIB + 500_000], body).await;
    let crowded = |n| (0..n).fold(message(""), |all, n| with_text(all, &format!("p{n}"), ""));
    edge("256", [256, 50_000], async |n| send("q", vec![crowded(n)]).await).await;
    let headers = |n| Message { correlation_id: x(n - 4), ..Default::default() };
    edge("65536", [65_536, 16 * MIB], async |n| send("q", vec![headers(n)]).await).await;
    edge("200", [200, MIB], async |n| send(&x(n), vec![message("")]).await).await;
    let upload = async |n| Upload::open(&server, open(&x(n))).await.finish(None).await;
    edge("200", [200, MIB], upload).await;
    server.assert_serving().await;
    server.assert_peak("messages", 192);
}

#[tokio::test]
async fn definitions() {
    let server = Server::capped().await;
    let vet = async |trigger| server.vet(trigger).await;
    edge("128", [128, 100_000], async |n| vet(Trigger { name: x(n), ..plain() }).await).await;
    edge("128", [128, 100_000], async |n| vet(Trigger { execute_user: x(n), ..plain() }).await)
        .await;
    edge("128", [128, 100_000], async |n| vet(Trigger { package: x(n), ..plain() }).await).await;
    edge("128", [128, 100_000], async |n| vet(trigger("t", &["q"], &x(n))).await).await;
    let sources = |n| (0..n).map(|n| source(&format!("q{n}"), "")).collect();
    edge("32", [32, 9000], async |n| vet(Trigger { sources: sources(n), ..plain() }).await).await;
    let rules = |n| vec![rule("s", "true"); n];
    edge("64", [64, 9000], async |n| vet(Trigger { rules: rules(n), ..plain() }).await).await;
    let long = |n| vec![rule("s", &format!("text != '{}'", x(16_000))); n];
    edge("262144", [16, 200], async |n| vet(Trigger { rules: long(n), ..plain() }).await).await;
    let concurrent = |n| Trigger { max_concurrency: n as u32, ..plain() };
    edge("10000", [10_000, 1 << 31], async |n| vet(concurrent(n)).await).await;
    let batched = |n| Trigger { batch_size: n as u32, ..plain() };
    edge("10000", [10_000, 1 << 31], async |n| vet(batched(n)).await).await;
    let create = async |consumer| server.create_consumer(consumer).await;
    edge("128", [128, 100_000], async |n| create(consumer(&x(n), "q")).await).await;
    let ahead = |n| Some(Prefetch { count: Some(n as u32), ..Default::default() });
    let prefetching = async |n| create(Consumer { prefetch: ahead(n), ..consumer("", "q") }).await;
    edge("100000", [100_000, 1 << 31], prefetching).await;
    let durable = |n| Consumer { durable_subscription: x(n), ..consumer("", "topic://t") };
    edge("160", [160, MIB], async |n| create(durable(n)).await).await;
    let leased = |days| Consumer { lease: millis(days as u64 * 86_400_000), ..consumer("", "q") };
    edge("100 years", [36_500, 1 << 30], async |n| create(leased(n)).await).await;
    let noted = |n| AgentSettings { notes: x(n), ..Default::default() };
    edge("16384", [16_384, MIB], async |n| server.tune(noted(n), &[]).await).await;
    server.assert_serving().await;
    server.assert_peak("definitions", 96);
}

#[tokio::test]
async fn workers_and_their_errors() {
    let rig = Rig(Server::capped().await);
    rig.create_trigger(plain()).await.unwrap();
    let attach = async |count: usize| {
        let names: Vec<_> = (1..count).map(|n| format!("s{n}")).collect();
        let names: Vec<_> = names.iter().map(String::as_str).chain(["billing"]).collect();
        rig.worker(&names, 1).await
    };
    let refused = attach(1001).await.try_next().await.unwrap_err();
    assert!(refused.message().contains("1 to 1000 services"), "{refused:?}");
    rig.feed(["m"]).await;
    let mut worker = attach(1000).await;
    fail(&mut worker, OutcomeKind::FatalError, &x(16 * MIB)).await;
    assert_eq!(rig.dead_letters(1).await[0].error.len(), 1024);
    assert!(rig.status().await.last_error.len() < 2000 && rig.log().len() < 20_000);
    rig.assert_peak("workers", 128);
}

#[tokio::test]
async fn deliveries_held() {
    let server = Server::capped().await;
    server.create_consumer(consumer("c", "q")).await.unwrap();
    for count in [10_000; 10].into_iter().chain([1]) {
        server.send("q", vec![message(""); count]).await;
    }
    let browse =
        BrowseDestinationRequest { destination: "q".into(), page_size: 1001, ..<_>::default() };
    let page = server.destinations().browse_destination(browse).await.unwrap().into_inner();
    assert_eq!(page.messages.len(), 1000);
    let mut held = Vec::new();
    while held.len() < 100_000 {
        let taken = server.receive("c", u32::MAX).await;
        assert!(taken.len() <= 10_000);
        held.extend(taken);
    }
    let next = ReceiveRequest { consumer: "c".into(), ..Default::default() };
    let refused = server.consumers().receive(next).await.unwrap_err();
    assert!(refused.message().contains("hold 100000 deliveries"), "{refused:?}");
    server.assert_serving().await;
    let surplus = server.acknowledge(&[&held[..], &held[..1]].concat()).await.unwrap_err();
    assert!(surplus.message().contains("at most 100000"), "{surplus:?}");
    server.acknowledge(&held).await.unwrap();
    assert_eq!(server.receive("c", 10).await.len(), 1);
    server.assert_peak("100,000 deliveries", 160);
}
