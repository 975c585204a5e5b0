//! Dead letters that are named by their queue, and replays to a destination.

use super::*;

/// Ann has her own queues, and the dead letters of the consumer `given`, which came from `bank`.
async fn with_dead_letters() -> (Rig, Server) {
    let rights = format!("{{{ALL}, destinations: [ann*, dead.consumer.given]}}");
    let rig = Rig::new(&[("ann", &rights)]).await;
    for name in ["given", "hidden"] {
        rig.send("bank", [message("m")]).await;
        rig.create_consumer(consumer(name, "bank")).await.unwrap();
        let ack_ids = vec![rig.next_delivery(name).await.ack_id];
        rig.consumers().reject(RejectRequest { ack_ids, ..Default::default() }).await.unwrap();
        let delete = DeleteConsumerRequest { name: name.into(), ..Default::default() };
        rig.consumers().delete_consumer(delete).await.unwrap();
    }
    let ann = rig.user("ann");
    (rig, ann)
}

fn queue(consumer: &str) -> Option<DeadLetterQueue> {
    Some(DeadLetterQueue { name: format!("dead.consumer.{consumer}"), ..Default::default() })
}

fn replay(consumer: &str, destination: &str) -> ReplayDeadLettersRequest {
    let (queue, destination) = (queue(consumer), destination.into());
    ReplayDeadLettersRequest { queue, destination, ..Default::default() }
}

#[tokio::test]
async fn a_dead_letter_queue_takes_the_rights_over_its_name() {
    let (rig, ann) = with_dead_letters().await;
    let mut client = ann.triggers();
    let list = |name| ListDeadLettersRequest { queue: queue(name), ..Default::default() };
    assert_eq!(
        client.list_dead_letters(list("given")).await.unwrap().get_ref().dead_letters.len(),
        1
    );
    assert_denied(client.list_dead_letters(list("hidden")).await, "queue");
    let read = ReadDeadLetterRequest { queue: queue("hidden"), ..Default::default() };
    assert_denied(client.read_dead_letter(read).await, "queue");
    let purge = PurgeDeadLettersRequest { queue: queue("hidden"), ..Default::default() };
    assert_denied(client.purge_dead_letters(purge).await, "queue");
    assert_denied(client.replay_dead_letters(replay("hidden", "ann")).await, "queue");
    assert_eq!(rig.depth("dead.consumer.hidden").await, 1);
}

#[tokio::test]
async fn a_replay_sends_only_where_its_caller_may() {
    let (rig, ann) = with_dead_letters().await;
    let mut client = ann.triggers();
    for destination in ["", "bank"] {
        assert_denied(
            client.replay_dead_letters(replay("given", destination)).await,
            "destination",
        );
    }
    let elsewhere = ReplayDeadLettersRequest {
        destination_connection: "none".into(),
        ..replay("given", "ann")
    };
    assert_denied(client.replay_dead_letters(elsewhere).await, "destination_connection");
    client.replay_dead_letters(replay("given", "ann")).await.unwrap();
    assert_eq!((rig.depth("ann").await, rig.depth("bank").await), (1, 0));
}
