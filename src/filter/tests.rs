use std::thread;

use proptest::prelude::*;
use prost_types::Timestamp;
use serde_json::json;

use super::*;
use crate::{
    error::Reason,
    message::{Destination, MAX_INLINE_BODY, Manifest, Message, Value as Property},
    testing::seeded,
};

const JSON: &str = "application/json";

fn message(content_type: &str, body: impl Into<Vec<u8>>) -> Message {
    let mut message = Message {
        id: "m1".into(),
        r#type: "order".into(),
        send_time: Some(Timestamp { seconds: 86_400, nanos: 0 }),
        content_type: content_type.into(),
        body: body.into().into(),
        ..Message::default()
    };
    message.set_property("kind", Property::StringValue("binary".into()));
    message.set_property("x-count", Property::ShortValue(3));
    message.set_property("rate", Property::FloatValue(0.1));
    message.set_property("raw", Property::BytesValue("ab".into()));
    message
}

fn run(filter: &str, message: &Message) -> Result<bool, String> {
    let filter = Filter::compile(filter).unwrap_or_else(|error| panic!("{filter}: {error}"));
    let fields = Filter::fields_of(&filter);
    filter.unwrap().holds(&Subject::new(message, &Destination::topic("orders"), &fields))
}

#[test]
fn a_field_that_no_filter_reads_needs_only_the_right_syntax() {
    let odd = message(JSON, r#"{"a": 1, "huge": 1e999, "\u0062": [2], "a": 3}"#);
    assert_eq!(run(r#"body.a == 3 && body["b"][0] == 2 && !has(body.c)"#, &odd), Ok(true));
    for reading in ["body.huge > 1", "body.a == 3 && size(body) == 3", r#"body["" + "a"] == 3"#] {
        assert!(run(reading, &odd).unwrap_err().contains("out of range"), "{reading}");
    }
    let broken = message(JSON, r#"{"a": 1, "b": [1,]}"#);
    assert!(run("body.a == 1", &broken).unwrap_err().contains("cannot read the body as JSON"));
}

#[test]
fn filters_that_share_a_subject_each_find_their_fields() {
    let filters =
        ["body.a == 1", "body.b == 2"].map(|text| Filter::compile(text).unwrap().unwrap());
    let (both, from) = (message(JSON, r#"{"a": 1, "b": 2}"#), Destination::queue("q"));
    let fields = Filter::fields_of(&filters);
    let subject = Subject::new(&both, &from, &fields);
    assert_eq!(filters.each_ref().map(|filter| filter.holds(&subject)), [Ok(true), Ok(true)]);
}

/// Each line of `filters` must give `expected`.
fn expect(expected: bool, message: &Message, filters: &str) {
    for filter in filters.lines().filter(|line| !line.trim().is_empty()) {
        assert_eq!(run(filter, message), Ok(expected), "{filter}");
    }
}

fn order() -> Message {
    let body = json!({
        "total": 150, "price": 2.5, "big": u64::MAX, "note": null, "name": "Zoë \"Z\"",
        "items": [{"sku": "a", "qty": 2}, {"qty": 1}, {"sku": "c", "qty": 7}], "tags": ["x", [1]],
    });
    message("", body.to_string())
}

#[test]
fn blank_text_is_no_filter() {
    assert!(Filter::compile(" \n").unwrap().is_none());
}

#[test]
fn headers_and_properties_are_typed() {
    let filters = r#"
        id == "m1" && type == "order" && headers.type == "order" && headers["id"] == id
        priority == 4 && persistent && destination == "topic://orders" && group_id == ""
        has(headers.type) && !has(headers.reply_to) && !has(headers.expire_time)
        send_time == timestamp("1970-01-02T00:00:00Z") && send_time.getFullYear() == 1970
        send_time - duration("24h") == timestamp(0) && timestamp(0) - send_time == -duration("24h")
        properties.kind in ["text", "binary"] && properties["x-count"] == 3.0
        properties.rate == 0.1 && properties.raw == b"ab" && size(properties) == 4
        "kind" in properties && !has(properties.other) && properties.exists(name, name == "raw")
        properties.kind.matches("^b.n") && "binary".matches(properties.kind)
        properties.kind.upperAscii().substring(0, 3) + "!" == "BIN!" && int("3") == properties.`x-count`
    "#;
    expect(true, &message("", [0xff]), filters);
}

#[test]
fn json_fields_compare_across_kinds_of_number() {
    let filters = r#"
        body.total > 100 && body.total > 149.5 && body.total == 150u && body.price < 3
        body.big > 9223372036854775807 && body.big > -1 && body.big - 1 == 18446744073709551614u
        body.total * body.price == 375 && body.total / 4 == 37 && -body.total % 4 == -2
        body.note == null && body.total != null && has(body.note) && !has(body.other)
        body.name == 'Zoë "Z"' && size(body.name) == 7 && type(body.name) == string
        body.items[2].sku == "c" && body["items"].size() == 3 && "total" in body
        body.items[0] == {"qty": 2.0, "sku": "a"} && body.items[0] != body.items[2]
        body.tags == ["x", [1]] && [1] in body.tags && body.tags + [2] != body.tags
        body.items.exists(i, i.sku == "c") && body.items.all(i, i.qty < body.total)
        body.items.exists_one(i, i.qty > 2) && !body.items.exists_one(i, i.qty > 1)
        body.items.filter(i, has(i.sku)).map(i, i.sku) == ["a", "c"]
        body.items.map(i, i.qty > 1, i.qty * 2) == [4, 14]
        body.items.all(id, body.items.exists(other, other.qty == id.qty))
        (body.total > 200 ? "high" : "low") == "low"
    "#;
    expect(true, &order(), filters);
}

#[test]
fn what_is_absent_or_unlike_is_no_match() {
    let undefined = r#"body.other == 1
        body.other != 1
        body.total.cents > 0
        body.items[3].qty > 0
        body.items[-1].qty > 0
        body.items.all(i, i.sku != "")
        properties.other == "x"
        properties.kind > 1
        properties.kind != 1
        body.total / 0 == 1
        body.total * 9223372036854775807 > 0
        int(properties.kind) == 1
        expire_time > send_time
        body.total"#;
    for filter in undefined.lines() {
        expect(false, &order(), &format!("{filter}\n!({filter})\n{filter} && true"));
        expect(true, &order(), &format!("{filter} || true\n!({filter} && false)"));
    }
}

#[test]
fn the_body_is_json_or_text_by_content_type_and_use() {
    expect(
        true,
        &message("", "ping"),
        r#"body == "ping" && body.contains("in") && size(body) == 4"#,
    );
    expect(true, &order(), r#"body.contains("sku") && body.total > 100 && text.startsWith("{")"#);
    expect(
        true,
        &message(JSON, r#""ping""#),
        r#"body == "ping" && body.endsWith("g") && text != body"#,
    );
    expect(false, &message("text/plain", r#"{"a":1}"#), "body.a == 1");
    for content_type in ["", JSON, "Application/JSON; charset=utf-8", "application/ld+json"] {
        let message = message(content_type, "\u{feff}{\"a\":0,\"a\":1}");
        expect(true, &message, r#"body.a == 1 && body.startsWith("{") && text.startsWith("{")"#);
    }
}

#[test]
fn an_unreadable_body_fails_only_the_filters_that_need_it() {
    let mut stored = message("", "");
    Manifest::default().attach(&mut stored);
    let unreadable = [
        (message("", [0xff]), "not UTF-8"),
        (message("", "ping"), "as JSON"),
        (message(JSON, "{} {}"), "trailing"),
        (message(JSON, "[".repeat(100_000)), "recursion limit"),
        (message(JSON, format!("[{}0]", "0,".repeat(1 << 20))), "more than 1048576 values"),
        (message("", vec![b' '; MAX_INLINE_BODY + 1]), "too large"),
        (stored, "too large"),
    ];
    for (message, cause) in unreadable {
        let error = run("properties.other == 1 || body.total > 1", &message).unwrap_err();
        assert!(error.contains(cause), "{error}");
        expect(false, &message, r#"properties.kind == "json" && body.total > 1"#);
        expect(true, &message, r#"body.total > 1 || properties.kind == "binary""#);
    }
}

#[test]
fn what_can_never_work_is_refused() {
    let faults = [
        ("priority >", "line 1, column 11"),
        ("persistent &&\n  prio > 1", "line 2, column 3: there is no variable \"prio\""),
        ("[1].all(x, true) && x", "no variable \"x\""),
        ("headers.kind == 1", "column 9: there is no header"),
        ("has(headers.kind)", "there is no header"),
        ("id.frobnicate()", "column 4: there is no method"),
        ("id.contains()", "no method \"contains\" of 0"),
        ("now() > send_time", "no function \"now\""),
        ("id.matches('(')", "unclosed group"),
        ("send_time > timestamp('noon')", "timestamp cannot take"),
        ("priority + 1", "type int where"),
        ("string(body.a)", "type string where"),
        ("persistent && id", "type string where"),
        ("body.items.map(i, true)", "type list where"),
        ("priority == '4'", "types int and string"),
        ("text.total > 1", "only lists and maps"),
        ("Order{a: 1} == body", "protobuf"),
    ];
    for (filter, fault) in faults {
        let error = Filter::compile(filter).unwrap_err();
        assert_eq!(error.reason(), Reason::InvalidFilter, "{filter}");
        assert!(error.to_string().contains(fault), "{filter}: {error}");
    }
}

/// Each takes a depth.
const NESTINGS: [fn(usize) -> String; 7] = [
    |n| format!("{}true{}", "!(".repeat(n), ")".repeat(n)),
    |n| format!("{}1{} != []", "[".repeat(n), "]".repeat(n)),
    |n| format!("{}1{} == 1", "int(".repeat(n), "+priority)".repeat(n)),
    |n| format!("{}true{}", "[1].all(x,".repeat(n), ")".repeat(n)),
    |n| format!("1{} > 0", "+1".repeat(n)),
    |n| format!("body{}", ".a".repeat(n)),
    |n| format!("{}true", "body.a?true:".repeat(n)),
];

#[test]
fn any_nesting_runs_on_a_small_stack_or_is_refused() {
    let check = || {
        let deep = message(JSON, format!("{}1{}", r#"{"a":"#.repeat(127), "}".repeat(127)));
        assert_eq!(run("body == body", &deep), Ok(true));
        assert!(Filter::compile(&format!("{}a", "a?a:".repeat(4095))).is_err());
        for nesting in NESTINGS {
            for depth in (1..70).chain([1000, 3900, 8000, 100_000]) {
                match Filter::compile(&nesting(depth)) {
                    Ok(filter) => {
                        assert!(depth < 70);
                        filter
                            .unwrap()
                            .holds(&Subject::new(&deep, &Destination::queue("q"), &Fields::All))
                            .unwrap();
                    }
                    Err(error) => assert_eq!(error.reason(), Reason::LimitExceeded, "{error}"),
                }
            }
        }
    };
    thread::Builder::new().stack_size(2 << 20).spawn(check).unwrap().join().unwrap();
}

#[test]
fn a_long_list_of_alternatives_is_not_nesting() {
    let alternatives: Vec<_> = (0..500).map(|n| format!("body.total == {n}")).collect();
    expect(true, &order(), &alternatives.join(" || "));
}

#[test]
fn work_and_memory_are_bounded() {
    let mut numbers = message(JSON, json!(Vec::from_iter(0..50_000)).to_string());
    numbers.set_property("long", Property::StringValue("é".repeat(30_000)));
    expect(true, &numbers, "body.all(a, a >= body[0]) && body.map(a, a + 1).exists(a, a == 50000)");
    let doubling = |first: &str| format!("[{first}]{}.size() == 0", ".map(a, a + a)".repeat(40));
    for filter in [
        "body.all(a, body.all(b, a + b >= 0)) || true",
        "body.all(a, !text.contains('x'))",
        "body.all(a, !text.matches('x'))",
        "body.all(a, a in body)",
        "body.all(a, has(properties.long))",
        &doubling("text"),
        &doubling("[1]"),
    ] {
        assert!(run(filter, &numbers).unwrap_err().contains("steps"), "{filter}");
    }
}

fn documents() -> impl Strategy<Value = serde_json::Value> {
    let leaf = prop_oneof![
        any::<Option<bool>>().prop_map(|truth| json!(truth)),
        any::<i64>().prop_map(|n| json!(n)),
        (-1e9..1e9).prop_map(|n| json!(n)),
        "[a-cé\"\n]{0,3}".prop_map(|text| json!(text)),
    ];
    leaf.prop_recursive(4, 30, 5, |inner| {
        prop_oneof![
            prop::collection::vec(inner.clone(), 0..5).prop_map(|items| json!(items)),
            prop::collection::btree_map("[a-c\"]{0,2}", inner, 0..5).prop_map(|map| json!(map)),
        ]
    })
}

const WORDS: &[&str] = &[
    "body",
    "text",
    "id",
    "properties",
    "send_time",
    ".items",
    ".size()",
    ".all(x,",
    ".map(x,",
    "x",
    "(",
    ")",
    "[",
    "]",
    "{",
    "}",
    ":",
    "?",
    ",",
    "==",
    "<",
    "+",
    "-",
    "!",
    "&&",
    " in ",
    "1",
    "'é'",
    "'",
    "\\",
    "é",
    "has(",
    "int(",
    "\n",
];

proptest! {
    #![proptest_config(seeded(500))]

    #[test]
    fn a_body_equals_its_own_literal(document in documents(), other in documents()) {
        let message = message(JSON, document.to_string());
        prop_assert_eq!(run(&format!("[body] == [{document}]"), &message), Ok(true));
        prop_assert_eq!(run(&format!("[body] == [{other}]"), &message), Ok(document == other));
    }

    #[test]
    fn any_text_is_a_filter_or_is_refused(words in prop::collection::vec(prop::sample::select(WORDS), 1..8)) {
        match Filter::compile(&words.concat()) {
            Ok(Some(filter)) => {
                prop_assert!(filter.holds(&Subject::new(&order(), &Destination::queue("q"), &Fields::All)).is_ok());
            }
            Ok(None) => prop_assert!(words.concat().trim().is_empty()),
            Err(error) => prop_assert_eq!(error.reason(), Reason::InvalidFilter),
        }
    }
}
