//! Three replicas ship each order exactly once, over mutual TLS, though one of them is killed.

use rand::{RngExt, SeedableRng, rngs::StdRng, seq::SliceRandom};

use super::*;
use crate::{
    pki::{Authority, tls_channel},
    trigger_rig::{detection, retries},
};

const ORDERS: usize = 2000;
const RESOLVER: &str = "was-shipped";
/// The invocations that the doomed replica has running when it dies. Half of them have shipped.
const CUT_SHORT: usize = 8;

/// A message for each order, and a second copy of one in five.
fn shuffled_with_copies(queue: &str, random: &mut StdRng) -> Vec<Message> {
    let mut orders: Vec<_> = (0..ORDERS).collect();
    orders.extend((0..ORDERS).filter(|_| random.random_bool(0.2)));
    orders.shuffle(random);
    orders
        .into_iter()
        .map(|order| with_text(keyed(order), "uuid", format!("{queue}-{order}")))
        .collect()
}

#[tokio::test]
#[ignore = "needs scripts/broker"]
async fn killing_one_of_three_under_load_loses_and_repeats_nothing() {
    let (site, mut random) = (Site::new().await, StdRng::seed_from_u64(1));
    let (url, ca) = (site.database.env("TLS_URL"), site.database.env("CA_FILE"));
    let config = format!(
        "state: {{url: '{url}', tls: {{ca_file: '{ca}'}}, schema: {}, lease: {LEASE:?}}}\n{}",
        site.schema,
        site.connections()
    );
    let authority = Authority::generate();
    let start = async |_| Rig(Server::with_mutual_tls(&authority, &config).await);
    let mut replicas = join_all((0..3).map(start)).await;
    join_all(replicas.iter().map(|replica| replica.await_state())).await;
    for replica in &replicas {
        let anonymous = replica.through(tls_channel(&replica.address, &authority.pem(), None));
        let asked = anonymous.triggers().get_throttle(GetThrottleRequest {}).await;
        assert!(asked.is_err(), "it takes a client without a certificate");
    }
    let shipping = Trigger {
        duplicate_detection: detection(3_600_000, RESOLVER),
        retry: retries(20, 1),
        ..joined(JoinType::And, 0)
    };
    replicas[0].create_trigger(shipping).await.unwrap();
    let mut workers = join_all(replicas.iter().map(|r| r.worker(&[SERVICE, RESOLVER], 0))).await;
    join_all(replicas.iter().map(|replica| replica.await_running())).await;
    let mut doomed = replicas.pop().unwrap();
    let [left, right] = ["left", "right"].map(|queue| shuffled_with_copies(queue, &mut random));
    let (a, b) = (&replicas[0], &replicas[1]);
    tokio::join!(a.send("left", left), b.send("right", right));

    // Nothing here stops a second shipment.
    let (mut shipments, mut resolved, mut cut_short) = (vec![0; ORDERS], [0, 0], 0);
    let warehouse = async {
        for handled in 0.. {
            let (index, invocation) = next_of_any(&mut workers).await;
            let [order, payment] = &invocation.deliveries[..] else { panic!("{invocation:?}") };
            assert_eq!(body(order), body(payment));
            let shipped = &mut shipments[body(order).parse::<usize>().unwrap()];
            let mut answer = outcome(&invocation, OutcomeKind::Success);
            if invocation.kind() == InvocationKind::Resolve {
                resolved[usize::from(*shipped > 0)] += 1;
                answer.set_resolution(
                    [Resolution::New, Resolution::Duplicate][usize::from(*shipped > 0)],
                );
            } else if index == 2 && handled > ORDERS / 4 {
                *shipped += cut_short % 2;
                cut_short += 1;
                if cut_short == CUT_SHORT {
                    doomed.kill();
                    workers.pop();
                }
                continue;
            } else if random.random_bool(0.05) {
                answer.set_kind(OutcomeKind::TransientError);
            } else {
                *shipped += 1;
            }
            workers[index].report(answer);
        }
    };
    tokio::select! {
        () = warehouse => {}
        _ = async { tokio::join!(a.await_depth("left", 0), a.await_depth("right", 0)) } => {}
    }

    assert_eq!(cut_short, CUT_SHORT, "the kill came too late to matter");
    assert_eq!(
        shipments.iter().filter(|&&times| times != 1).count(),
        0,
        "not shipped exactly once"
    );
    assert!(resolved.iter().all(|&answers| answers >= CUT_SHORT / 2), "{resolved:?}");
    assert_eq!(a.depth(&a.status().await.dead_letter_queue).await, 0);
    a.open_joins(0).await;
}
