//! What keeps a body in a shared store from other servers' sweeps.

use tokio_util::sync::CancellationToken;

use super::*;
use crate::body::collector::{LIVE_SILENCE, UPLOAD_LIFETIME};

const YEAR: Duration = Duration::from_secs(365 * 24 * 3600);

/// Whether the store still has a body after both servers have swept at that time.
async fn outlasts(servers: &[Rig; 2], wait: Duration) -> bool {
    for server in servers {
        server.sweep_after(wait).await;
    }
    servers[0].objects.has_bodies()
}

#[tokio::test]
async fn a_body_goes_a_grace_period_after_its_last_copy() {
    let servers = Rig::sharing();
    let [sender, taker] = [&servers[0].bodies, &servers[1].bodies];
    let (manifest, hold) = sender.put(noise(3 * BLOCK)).await.unwrap();
    assert!(outlasts(&servers, YEAR).await, "it is yet to be sent");
    let original = sender.refer(&manifest, None).await.unwrap().unwrap();
    drop(hold);
    assert!(outlasts(&servers, YEAR).await);

    let letter = taker.refer(&original, None).await.unwrap().unwrap();
    for _ in 0..2 {
        taker.release(&original).await.unwrap();
    }
    assert!(outlasts(&servers, YEAR).await);
    sender.release(&letter).await.unwrap();
    assert!(outlasts(&servers, DEFAULT_GRACE / 2).await);
    taker.restore(&letter).await.unwrap();
    assert!(outlasts(&servers, YEAR).await, "the broker delivered it again");
    taker.release(&letter).await.unwrap();
    assert!(!outlasts(&servers, DEFAULT_GRACE * 2).await);
    assert_eq!(servers[0].objects.names(""), ["identity"]);
}

#[tokio::test]
async fn a_topic_keeps_a_body_for_its_retention() {
    let servers = Rig::sharing();
    let manifest = servers[0].bodies.put(noise(10)).await.unwrap().0;
    let copy = servers[0].bodies.refer(&manifest, Some(YEAR)).await.unwrap().unwrap();
    servers[1].bodies.release(&copy).await.unwrap();
    assert!(outlasts(&servers, YEAR / 2).await);
    assert!(!outlasts(&servers, YEAR * 2).await);
}

#[tokio::test]
async fn a_listing_that_misses_the_references_deletes_nothing() {
    let [sender, sweeper] = Rig::sharing();
    let (manifest, _hold) = sender.bodies.put(noise(10)).await.unwrap();
    sender.objects.misses_references.store(true, SeqCst);
    let (references, body) = (sweeper.bodies.references.as_ref(), key_in(&manifest).unwrap());
    sweeper.bodies.collect_shared(references.unwrap(), body, i64::MAX / 2).await.unwrap();
    assert!(sender.objects.has_bodies() && !sender.objects.misses_references.load(SeqCst));
}

#[tokio::test]
async fn one_servers_join_keeps_a_body_through_its_restart() {
    let mut servers = Rig::sharing();
    let (message, joins) = (servers[0].stored(&noise(10)).await, Arc::<Queue>::default());
    let start = |rig: &Rig| shared(&rig.objects, "joiner", vec![joins.clone()], &rig.budget);
    servers[1].bodies = start(&servers[1]);
    let hold = servers[1].bodies.keep(&Manifest::of(&message).unwrap()).await.unwrap();
    assert!(outlasts(&servers, YEAR).await);
    joins.messages.lock().push(message);
    drop(hold);
    servers[1].bodies = start(&servers[1]);
    assert!(outlasts(&servers, YEAR).await);
    joins.messages.lock().clear();
    assert!(!outlasts(&servers, YEAR).await);
}

#[tokio::test]
async fn an_idle_upload_outlasts_other_servers_sweeps_by_its_heartbeat() {
    for (id, live, limit) in
        [("", false, LIVE_SILENCE), ("id", true, LIVE_SILENCE), ("id", false, UPLOAD_LIFETIME)]
    {
        let ([mut sender, sweeper], data) = (Rig::sharing(), noise(3 * BLOCK));
        Arc::get_mut(&mut sender.bodies).unwrap().pace.heartbeat = Some(Duration::from_millis(1));
        let mut upload = sender.open(id, live).await;
        upload.append(data.clone()).await.unwrap();
        let body = Key::parse(&sender.objects.names("bodies/")[0]["bodies/".len()..]).unwrap();
        let record = async || sweeper.bodies.store.load::<BodyRecord>(body).await.unwrap().unwrap();
        until(async || record().await.progress().extent.size == data.len() as u64).await;
        let last_byte = time::now_millis();
        until(async || record().await.used_millis > last_byte + 1).await;

        sweeper.bodies.sweep(last_byte + 1 + limit.as_millis() as i64).await.unwrap();
        upload.finish(None).await.unwrap();
        assert_eq!(sweeper.body_of(&sweeper.only_message()).await.unwrap(), data);
    }
}

#[tokio::test]
async fn a_silent_upload_is_swept_and_its_writer_cannot_finish_it() {
    for (id, live, limit) in
        [("", true, LIVE_SILENCE), ("id", true, LIVE_SILENCE), ("id", false, UPLOAD_LIFETIME)]
    {
        let [sender, sweeper] = Rig::sharing();
        let mut upload = sender.open(id, live).await;
        upload.append(noise(2 * BLOCK)).await.unwrap();
        let body = Key::parse(&sender.objects.names("bodies/")[0]["bodies/".len()..]).unwrap();
        let record = async || sweeper.bodies.store.load::<BodyRecord>(body).await.unwrap().unwrap();
        until(async || record().await.progress().extent.size > 0).await;
        sweeper.sweep_after(limit / 2).await;
        assert_eq!(sender.objects.names("parts/").len(), 1);
        sweeper.sweep_after(limit * 2).await;
        assert_eq!(sender.objects.names(""), ["identity"]);
        assert_eq!(reason(upload.finish(None).await), Reason::Superseded);
        assert_eq!(sender.queue.messages.lock().len(), usize::from(live));
    }
}

#[tokio::test]
async fn a_complete_upload_that_was_not_sent_keeps_its_body_until_it_lapses() {
    let servers = Rig::sharing();
    servers[0].queue.loses_answer.store(true, SeqCst);
    servers[0].upload("id", false, &noise(5000), 5000).await.unwrap_err();
    assert!(outlasts(&servers, UPLOAD_LIFETIME / 2).await);
    assert!(!outlasts(&servers, UPLOAD_LIFETIME * 2).await);
}

#[tokio::test]
async fn the_collector_deletes_when_the_grace_ends_without_a_sweep() {
    let (objects, stop) = (Memory::new(), CancellationToken::new());
    let sharing = Sharing { server: "only".into(), grace: Duration::from_millis(30) };
    let bodies = Bodies::shared(objects.clone(), sharing, Vec::new(), Budget::default());
    let collector = tokio::spawn(bodies.clone().run(stop.clone()));
    let (manifest, hold) = bodies.put(noise(10)).await.unwrap();
    let copy = bodies.refer(&manifest, None).await.unwrap().unwrap();
    drop(hold);
    until(async || !objects.names("references/").concat().contains("server")).await;
    bodies.release(&copy).await.unwrap();
    until(async || objects.names("") == ["identity"]).await;
    stop.cancel();
    collector.await.unwrap();
}
