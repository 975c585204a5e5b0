use std::sync::Arc;

use proptest::prelude::*;
use tokio_util::sync::CancellationToken;

use super::*;
use crate::{error::Reason, message::Destination};

const FIRST: &str = "first-0123456789abcdef";
const SECOND: &str = "second-0123456789abcdef";

fn user(name: &str, tokens: &[&str], grant: Grant) -> User {
    User {
        name: name.parse().unwrap(),
        tokens: tokens.iter().map(|token| TokenSource::Given(token.parse().unwrap())).collect(),
        certificates: Vec::new(),
        grants: vec![grant],
        run_as: Vec::new(),
    }
}

fn only(right: Right) -> Grant {
    Grant { rights: vec![right], ..Grant::default() }
}

fn patterns(text: &str) -> Option<Vec<Pattern>> {
    Some(text.split_whitespace().map(|pattern| pattern.parse().unwrap()).collect())
}

fn table(users: Vec<User>) -> Arc<Users> {
    Users::new(Some(users), CancellationToken::new()).unwrap()
}

fn identify(users: &Users, header: &str) -> Result<Caller, Reason> {
    users.identify(Some(&header.parse().unwrap()), &Peer::default()).map_err(|e| e.reason())
}

fn bearer(users: &Users, token: &str) -> Caller {
    identify(users, &format!("Bearer {token}")).unwrap()
}

fn caller(grant: Grant) -> Caller {
    bearer(&table(vec![user("ann", &[FIRST], grant)]), FIRST)
}

proptest! {
    #![proptest_config(crate::testing::seeded(500))]
    #[test]
    fn a_star_stands_for_any_text(pattern in "[aé*]{1,6}", name in "[aé]{0,6}") {
        let model = regex::Regex::new(&format!("^{}$", pattern.replace('*', ".*"))).unwrap();
        prop_assert_eq!(pattern.parse::<Pattern>().unwrap().matches(&name), model.is_match(&name));
    }
}

#[test]
fn a_pattern_reaches_topics_and_the_servers_own_queues_only_by_saying_so() {
    for (pattern, destination, matches) in [
        ("*", "queue://orders", true),
        ("queue://orders", "orders", true),
        ("*", "topic://orders", false),
        ("topic://*", "topic://orders", true),
        ("*.eu", "dead.trigger.bank.eu", false),
        ("re*", "replay.trigger.bank", false),
        ("topic://*", "topic://triggerd.reply.at.bank", false),
        ("dead.*", "dead.trigger.bank", true),
    ] {
        let found = pattern.parse::<Pattern>().unwrap();
        assert_eq!(found.matches_destination(&destination.parse().unwrap()), matches, "{pattern}");
    }
}

#[test]
fn a_grant_with_a_limit_covers_only_what_it_names() {
    let queue = Destination::queue("q");
    let things = [
        Thing::Server,
        Thing::Connection("other"),
        Thing::Destination("other", &queue),
        Thing::Destination("", &queue),
        Thing::Trigger("q"),
        Thing::Service("q"),
    ];
    let read = || only(Right::Read);
    for (grant, covered) in [
        (read(), "yyyyyy"),
        (only(Right::Admin), "yyyyyy"),
        (only(Right::Receive), "------"),
        (Grant { connections: patterns("other"), ..read() }, "-yy---"),
        (Grant { connections: patterns("*"), destinations: patterns("q"), ..read() }, "--yy--"),
        (Grant { destinations: patterns("q"), ..read() }, "---y--"),
        (Grant { triggers: patterns("*"), ..read() }, "----y-"),
        (Grant { services: patterns("*"), ..read() }, "-----y"),
        (Grant { destinations: patterns(""), ..read() }, "------"),
    ] {
        let caller = caller(grant.clone());
        let mark = |thing| if caller.may(Right::Read, thing) { 'y' } else { '-' };
        assert_eq!(String::from_iter(things.map(mark)), covered, "{grant:?}");
    }
}

#[test]
fn only_a_reply_topic_that_cannot_stand_for_another_address_is_open() {
    let caller = caller(Grant { destinations: patterns("q"), ..only(Right::Receive) });
    caller.check_send("", &Destination::reply()).unwrap();
    assert!(caller.check_send("other", &Destination::reply()).is_err());
    assert!(caller.check_send("", &Destination::topic("triggerd.reply.at.bank")).is_err());
}

#[test]
fn only_the_whole_token_under_its_scheme_identifies() {
    let users = table(vec![user("ann", &[FIRST], only(Right::Read))]);
    assert_eq!(identify(&users, &format!("bearer  {FIRST}")).unwrap().name(), "ann");
    let (short, long) = (format!("Bearer {}", &FIRST[..20]), format!("Bearer {FIRST}0"));
    for header in ["", "Bearer ", FIRST, &format!("Basic  {FIRST}"), &short, &long] {
        assert_eq!(identify(&users, header).err(), Some(Reason::Unauthenticated), "{header}");
    }
}

#[test]
fn replacing_the_users_ends_only_the_callers_that_it_concerns() {
    let users = table(vec![user("ann", &[FIRST, SECOND], only(Right::Read))]);
    let (first, second) = (bearer(&users, FIRST), bearer(&users, SECOND));
    users.replace(Some(vec![user("ann", &[SECOND], only(Right::Read))])).unwrap();
    assert!(first.ended().is_cancelled() && !second.ended().is_cancelled());
    users.replace(Some(vec![user("ann", &[SECOND], only(Right::Send))])).unwrap();
    assert!(second.ended().is_cancelled());
    assert!(bearer(&users, SECOND).holds(Right::Send));
}

#[test]
fn an_unusable_token_file_holds_up_no_other_users_withdrawal() {
    let dir = tempfile::tempdir().unwrap();
    let write = |name: &str, text: &str| std::fs::write(dir.path().join(name), text).unwrap();
    let with_file = |(name, token)| {
        write(name, token);
        let tokens = vec![TokenSource::File(dir.path().join(name))];
        User { tokens, ..user(name, &[], only(Right::Read)) }
    };
    let users = table([("ann", FIRST), ("bob", SECOND)].map(with_file).into());
    let (ann, bob) = (bearer(&users, FIRST), bearer(&users, SECOND));
    write("ann", "short");
    write("bob", "");
    assert_eq!(users.reload_tokens().unwrap_err().field(), Some("users.ann.token_file"));
    assert!(bob.ended().is_cancelled() && !ann.ended().is_cancelled());
    assert_eq!(identify(&users, &format!("Bearer {SECOND}")).err(), Some(Reason::Unauthenticated));
    assert_eq!(bearer(&users, FIRST).name(), "ann");
}

#[test]
fn a_bad_table_changes_nothing() {
    let reader = |name| user(name, &[FIRST], only(Right::Read));
    let users = table(vec![reader("ann")]);
    let before = bearer(&users, FIRST);
    assert!(users.replace(Some(vec![reader("bob"), reader("cat")])).is_err());
    assert!(users.replace(None).is_err());
    assert!(!before.ended().is_cancelled());
    assert_eq!(bearer(&users, FIRST).name(), "ann");
}
