use std::sync::OnceLock;

use tokio_util::sync::CancellationToken;

use super::*;
use crate::body::collector::UPLOAD_LIFETIME;

#[tokio::test]
async fn a_body_goes_once_no_hold_reader_or_holder_has_it() {
    let (rig, stop) = (Rig::new(), CancellationToken::new());
    let message = rig.stored(&noise(10)).await;
    let survives = async || {
        rig.sweep_after(Duration::ZERO).await;
        rig.file(&message, "data").exists()
    };
    let reader = rig.reader(&message, 0).await.unwrap();
    assert!(survives().await);
    rig.queue.messages.lock().push(message.clone());
    drop(reader);
    assert!(survives().await);
    let hold = rig.bodies.hold(&Manifest::of(&message).unwrap());
    rig.queue.messages.lock().clear();
    assert!(survives().await);

    // The orphan's removal shows that the sweep at the start has passed the held body, whose key
    // sorts before it.
    let orphan = rig.dir.path().join(format!("bodies/{}.data", "f".repeat(32)));
    std::fs::write(&orphan, b"left by a crash").unwrap();
    let collector = tokio::spawn(rig.bodies.clone().run(stop.clone()));
    until(async || !orphan.exists()).await;
    drop(hold);
    until(async || rig.count_files("bodies") == 0).await;
    stop.cancel();
    collector.await.unwrap();
}

/// Answers with whatever its closure does.
struct Scripted(Box<dyn Fn() -> Result<bool> + Send + Sync>);

#[async_trait]
impl BodyHolder for Scripted {
    async fn needs_body(&self, _body: &str) -> Result<bool> {
        self.0()
    }
}

#[tokio::test]
async fn a_move_between_holders_during_the_check_keeps_the_body() {
    let mut rig = Rig::new();
    let message = rig.stored(&noise(10)).await;
    let bodies = Arc::new(OnceLock::<std::sync::Weak<Bodies>>::new());
    let (queue, moved, late) = (rig.queue.clone(), message.clone(), bodies.clone());
    // Asked second, it first hands its manifest to the queue, which has already answered.
    let mover = Scripted(Box::new(move || {
        let _hold = late.get().unwrap().upgrade().unwrap().hold(&Manifest::of(&moved).unwrap());
        queue.messages.lock().push(moved.clone());
        Ok(false)
    }));
    let holders: Vec<Arc<dyn BodyHolder>> = vec![rig.queue.clone(), Arc::new(mover)];
    rig.bodies = Bodies::new(rig.disk.clone(), holders, Budget::default());
    bodies.set(Arc::downgrade(&rig.bodies)).unwrap();
    rig.sweep_after(Duration::ZERO).await;
    assert_eq!(rig.body_of(&rig.only_message()).await.unwrap(), noise(10));
}

#[tokio::test]
async fn a_holder_that_cannot_answer_keeps_the_body() {
    let rig = Rig::new();
    let message = rig.stored(&noise(10)).await;
    let silent = Scripted(Box::new(|| Err(Reason::BrokerUnavailable.because("down"))));
    let bodies = Bodies::new(rig.disk.clone(), vec![Arc::new(silent)], Budget::default());
    assert_eq!(reason(bodies.sweep(0).await), Reason::BrokerUnavailable);
    assert!(rig.file(&message, "data").exists());
}

#[tokio::test]
async fn uploads_lapse_a_day_after_their_last_use_and_leave_sent_bodies() {
    let (rig, data) = (Rig::new(), noise(5000));
    rig.upload("finished", false, &data, 5000).await.unwrap();
    let mut broken = rig.open("broken", false).await;
    broken.append(data.clone()).await.unwrap();
    broken.suspend().await;
    let running = rig.open("running", false).await;

    rig.sweep_after(UPLOAD_LIFETIME - Duration::from_secs(600)).await;
    assert_eq!((rig.count_files("uploads"), rig.count_files("bodies")), (3, 9));
    rig.sweep_after(UPLOAD_LIFETIME).await;
    assert_eq!((rig.count_files("uploads"), rig.count_files("bodies")), (1, 6));
    assert_eq!(reason(rig.status("broken").await), Reason::NotFound);
    assert_eq!(rig.body_of(&rig.only_message()).await.unwrap(), data);
    running.finish(None).await.unwrap();
}
