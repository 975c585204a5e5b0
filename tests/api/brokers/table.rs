//! The table of what each provider can do, against the providers.

use std::net::TcpListener;

use triggerd::{
    message::MAX_SENT_BODY,
    provider::{Capabilities, Provider, embedded::Embedded, registry, remote::Settings},
};

const PAGE: &str = include_str!("../../../docs/brokers.md");
const BUILT: [(&str, bool); 5] = [
    ("amqp", cfg!(feature = "amqp")),
    ("rabbitmq", cfg!(feature = "rabbitmq")),
    ("nats", cfg!(feature = "nats")),
    ("kafka", cfg!(feature = "kafka")),
    ("redis", cfg!(feature = "redis")),
];

fn column(provider: &str) -> Vec<(String, String)> {
    let table = PAGE.lines().skip_while(|line| !line.starts_with("| | [embedded]"));
    let rows = table.take_while(|line| line.starts_with('|'));
    let rows: Vec<Vec<_>> = rows.map(|row| row.split('|').map(str::trim).collect()).collect();
    let index = rows[0].iter().position(|cell| cell.starts_with(&format!("[{provider}]"))).unwrap();
    rows[2..].iter().map(|row| (row[1].into(), row[index].into())).collect()
}

fn described(can: Capabilities) -> Vec<(String, String)> {
    let abilities = [
        ("Selectors on queues", can.selectors),
        ("Priorities", can.priorities),
        ("Delayed delivery", can.delays),
        ("Transactions", can.transactions),
        ("Listing destinations", can.listing),
        ("A queue and a topic of one name are apart", can.namespaces),
        ("Drops what an agent forwards twice", can.deduplicates),
        ("Several servers can share it", can.shared),
    ];
    let mib = (can.max_message_bytes.min(MAX_SENT_BODY) as f64 / f64::from(1 << 20)).round();
    let answers = abilities.map(|(row, able)| (row.into(), if able { "yes" } else { "no" }.into()));
    answers
        .into_iter()
        .chain([("Largest inline body, about (MiB)".into(), mib.to_string())])
        .collect()
}

#[tokio::test]
async fn the_manual_says_what_each_provider_can_do() {
    let dir = tempfile::tempdir().unwrap();
    assert_eq!(column("embedded"), described(Embedded::open(dir.path()).unwrap().capabilities()));
    // Capabilities are known without a broker, so they may connect to one that never answers.
    let silent = TcpListener::bind("127.0.0.1:0").unwrap();
    for (name, _) in BUILT.into_iter().filter(|(_, built)| *built) {
        let url = format!("{name}://{}", silent.local_addr().unwrap());
        let provider = registry::open(Settings::new(url.parse().unwrap())).unwrap();
        assert_eq!(column(name), described(provider.capabilities()), "{name}");
    }
}
