//! A trigger delivers everything across a suspension, a resumption and a restart.

use std::process::Command;

use crate::{
    harness::*,
    trigger_rig::{NAME, Rig, SERVICE, concurrent, text},
};

#[tokio::test]
async fn nothing_is_lost_across_suspend_resume_and_restart() {
    deliver(Rig::new(concurrent(64)).await, 2000).await;
}

#[tokio::test]
#[ignore = "needs grpcurl on PATH, and sends 100,000 messages"]
async fn full_size_a_trigger_made_with_grpcurl_loses_nothing() {
    let rig = Rig::empty().await;
    let request = serde_json::json!({"trigger": {
        "name": NAME,
        "sources": [{"destination": "in"}],
        "rules": [{"service": SERVICE}],
        "max_concurrency": 64,
    }});
    // With no proto files, grpcurl learns the API through reflection.
    let output = Command::new("grpcurl")
        .args(["-plaintext", "-d", &request.to_string(), &rig.address])
        .arg("triggerd.v1.TriggerService/CreateTrigger")
        .output()
        .expect("grpcurl is not on PATH");
    assert!(output.status.success(), "{output:?}");
    assert!(String::from_utf8_lossy(&output.stdout).contains("TRIGGER_STATE_ENABLED"));
    deliver(rig, 100_000).await;
}

async fn deliver(mut rig: Rig, count: usize) {
    for first in (0..count).step_by(1000) {
        rig.feed(first..first + 1000).await;
    }
    let mut seen = Seen { by_number: vec![false; count], distinct: 0 };
    let mut worker = rig.attach().await;
    seen.work_until(&mut worker, count / 4).await;

    rig.suspend().await;
    tokio::select! {
        () = seen.work_until(&mut worker, count) => panic!("the suspension stopped nothing"),
        _ = rig.until(|s| s.running + s.pending + s.receivers[0].waiting == 0) => {}
    }
    worker.assert_idle().await;
    rig.await_depth("in", (count - seen.distinct) as u64).await;

    rig.resume().await;
    seen.work_until(&mut worker, count * 3 / 4).await;
    rig.crash().await;

    let mut worker = rig.attach().await;
    seen.work_until(&mut worker, count).await;
    tokio::select! {
        () = seen.work_until(&mut worker, usize::MAX) => {}
        () = rig.await_depth("in", 0) => {}
    }
    rig.dead_letters(0).await;
}

struct Seen {
    by_number: Vec<bool>,
    distinct: usize,
}

impl Seen {
    /// Cancel-safe.
    async fn work_until(&mut self, worker: &mut Worker, distinct: usize) {
        while self.distinct < distinct {
            let number: usize = text(&worker.succeed().await).parse().unwrap();
            self.distinct += usize::from(!std::mem::replace(&mut self.by_number[number], true));
        }
    }
}
