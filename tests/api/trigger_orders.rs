//! An example: each order ships exactly once, when its payment has come.
//!
//! Orders and payments arrive in any order, some of them twice. An AND join pairs them, and the
//! history drops the copies. When a worker or the server dies in mid-call, triggerd cannot know
//! whether the order shipped, so it asks a resolver, which looks in the warehouse's own records.

use std::convert::Infallible;

use rand::{RngExt, SeedableRng, rngs::StdRng, seq::SliceRandom};
use triggerd::proto::*;

use crate::{
    harness::*,
    trigger_rig::{NAME, Rig},
};

const ORDERS: usize = 10_000;
const CRASHES: usize = 4;

fn shipping_trigger() -> Trigger {
    Trigger {
        join: Some(Join {
            r#type: JoinType::And.into(),
            key: "order".into(),
            ..Default::default()
        }),
        duplicate_detection: Some(DuplicateDetection {
            enabled: true,
            history_ttl: millis(3_600_000),
            resolver_service: "was-shipped".into(),
        }),
        retry: Some(Retry { max_retries: 20, delay: millis(1), ..Default::default() }),
        max_concurrency: 64,
        ..trigger(NAME, &["orders", "payments"], "ship")
    }
}

#[tokio::test]
async fn each_order_ships_exactly_once_whatever_fails() {
    let mut random = StdRng::seed_from_u64(1);
    let mut rig = Rig::new(shipping_trigger()).await;
    for queue in ["orders", "payments"] {
        for batch in shuffled_with_copies(queue, &mut random).chunks(1000) {
            rig.send(queue, batch.to_vec()).await;
        }
    }

    let mut warehouse = Warehouse { shipments: vec![0; ORDERS], resolved: [0, 0], random };
    for crash in 1..=CRASHES {
        // The counters start from 0 with each start of the server.
        let progress = rig.counted(|counters| counters.succeeded >= ORDERS as u64 / 8);
        tokio::select! {
            _ = warehouse.serve(&rig) => {}
            _ = progress => {}
        }
        assert!(warehouse.shipments.contains(&0), "crash {crash} came too late to matter");
        rig.crash().await;
    }
    tokio::select! {
        _ = warehouse.serve(&rig) => {}
        _ = async { tokio::join!(rig.await_depth("orders", 0), rig.await_depth("payments", 0)) } => {}
    }

    let wrong = warehouse.shipments.iter().filter(|&&times| times != 1).count();
    assert_eq!(wrong, 0, "orders that did not ship exactly once");
    assert!(!warehouse.resolved.contains(&0), "the resolver should have given both answers");
    assert_eq!(rig.depth(&rig.status().await.dead_letter_queue).await, 0);
    rig.open_joins(0).await;
}

/// A message for each order, and a second copy of one in ten. Copies share their `uuid`.
fn shuffled_with_copies(queue: &str, random: &mut StdRng) -> Vec<Message> {
    let mut orders: Vec<_> = (0..ORDERS).collect();
    orders.extend((0..ORDERS).filter(|_| random.random_bool(0.1)));
    orders.shuffle(random);
    let about = |order| {
        let message = with_text(message(order), "order", order);
        with_text(message, "uuid", format!("{queue}-{order}"))
    };
    orders.into_iter().map(about).collect()
}

struct Warehouse {
    /// How often each order has shipped. Nothing here stops a second shipment.
    shipments: Vec<u32>,
    /// How often the resolver has said no, and yes.
    resolved: [u32; 2],
    random: StdRng,
}

impl Warehouse {
    /// Starts a new worker whenever one dies.
    async fn serve(&mut self, server: &Server) -> Infallible {
        loop {
            let mut worker = server.worker(&["ship", "was-shipped"], 64).await;
            while let Some(outcome) = self.handle(&worker.next().await) {
                worker.report(outcome);
            }
        }
    }

    /// `None` if the worker dies instead of answering.
    fn handle(&mut self, invocation: &Invocation) -> Option<Outcome> {
        let [order, payment] = &invocation.deliveries[..] else { panic!("{invocation:?}") };
        assert_eq!(body(order), body(payment));
        let shipments = &mut self.shipments[body(order).parse::<usize>().unwrap()];
        let success = outcome(invocation, OutcomeKind::Success);

        if invocation.kind() == InvocationKind::Resolve {
            let shipped = *shipments > 0;
            self.resolved[usize::from(shipped)] += 1;
            let resolution = if shipped { Resolution::Duplicate } else { Resolution::New };
            return Some(Outcome { resolution: resolution.into(), ..success });
        }
        if self.random.random_bool(0.05) {
            return Some(outcome(invocation, OutcomeKind::TransientError));
        }
        let mut survives = || !self.random.random_bool(0.002);
        survives().then(|| *shipments += 1)?;
        survives().then_some(success)
    }
}
