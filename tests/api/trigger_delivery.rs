//! Serial and concurrent delivery to workers.

use crate::harness::*;

#[tokio::test]
async fn a_serial_trigger_delivers_in_order_one_at_a_time() {
    let server = Server::start().await;
    server.create_trigger(trigger("shop.orders:new", &["orders"], "billing")).await.unwrap();
    server.send("orders", (0..50).map(message)).await;
    let mut worker = server.worker(&["billing"], 10).await;
    let first = worker.next().await;
    assert_eq!((bodies(&first.deliveries), first.attempt), (vec!["0"], 1));
    worker.assert_idle().await;
    worker.answer(&first, triggerd::proto::OutcomeKind::Success);
    for number in 1..50 {
        assert_eq!(body(&worker.succeed().await.deliveries[0]), number.to_string());
    }
    server.await_depth("orders", 0).await;
}
