//! A disk that really fills up.

use std::{fs, io::Write, path::PathBuf, process::Command};

use tonic::Code;
use triggerd::proto::*;

use crate::{
    clients::*,
    forward_rig::{self, Edge},
    harness::*,
};

/// A small tmpfs in a mount namespace that lasts as long as this does.
struct SmallDisk {
    holder: std::process::Child,
    /// The mount, as processes outside the namespace reach it.
    path: PathBuf,
}

impl SmallDisk {
    async fn mount(at: &std::path::Path) -> Self {
        let script = r#"mount -t tmpfs -o size=160m tmpfs "$0" && touch "$0/mounted" && exec cat"#;
        let mut command = Command::new("unshare");
        command.args(["-Urm", "sh", "-c", script]).arg(at).stdin(std::process::Stdio::piped());
        let mut holder = command.spawn().unwrap();
        let path = PathBuf::from(format!("/proc/{}/root{}", holder.id(), at.display()));
        eventually(async || {
            assert!(holder.try_wait().unwrap().is_none(), "cannot mount a tmpfs");
            path.join("mounted").exists().then_some(())
        })
        .await;
        Self { holder, path }
    }

    /// Starts the server inside the namespace.
    async fn boot(&self, server: &mut Server) {
        let (serve, mut command) = (server.serve_command(), Command::new("nsenter"));
        command.args(["-U", "-m", "--preserve-credentials", "-t", &self.holder.id().to_string()]);
        command.arg(serve.get_program()).args(serve.get_args());
        server.boot_with(command).await;
    }

    /// Takes all the space that is left.
    fn fill(&self) {
        let file = fs::File::options().create(true).append(true).open(self.path.join("filler"));
        let mut file = file.unwrap();
        while file.write_all(&[1; 1 << 16]).is_ok() {}
    }
}

impl Drop for SmallDisk {
    fn drop(&mut self) {
        // Waiting closes its input, which ends it.
        self.holder.wait().unwrap();
    }
}

#[tokio::test]
#[ignore = "needs `unshare -Urm` and `nsenter`, to mount a tmpfs"]
async fn a_message_stays_unacknowledged_while_no_dead_letter_can_be_stored() {
    let mut server = Server::start().await;
    server.kill();
    let disk = SmallDisk::mount(&server.data_dir()).await;
    disk.boot(&mut server).await;
    server.create_consumer(consumer("c", "q")).await.unwrap();
    server.create_trigger(trigger("t", &["in"], "s")).await.unwrap();
    let data = noise(2 * MIB);
    for queue in ["q", "in"] {
        server.send(queue, [carrying(&data)]).await;
    }
    let mut worker = server.worker(&["s"], 0).await;
    let (running, held) = (worker.next().await, server.receive("c", 1).await);
    disk.fill();
    worker.answer(&running, OutcomeKind::FatalError);
    let reject = |held: &[Delivery]| RejectRequest { ack_ids: ack_ids(held), error: "no".into() };
    let refused = server.consumers().reject(reject(&held)).await;
    assert_eq!(refusal(refused).1, "DISK_FULL");
    server.await_log("dead.trigger.t").await;
    server.kill();
    disk.boot(&mut server).await;
    let depths = async |server: &Server| {
        let queues = ["q", "in", "dead.consumer.c", "dead.trigger.t"];
        futures_util::future::join_all(queues.map(|queue| server.depth(queue))).await
    };
    assert_eq!(depths(&server).await, [1, 1, 0, 0]);

    fs::remove_file(disk.path.join("filler")).unwrap();
    let mut worker = server.worker(&["s"], 0).await;
    let running = worker.next().await;
    worker.answer(&running, OutcomeKind::FatalError);
    server.consumers().reject(reject(&server.receive("c", 1).await)).await.unwrap();
    eventually(async || (depths(&server).await == [0, 0, 1, 1]).then_some(())).await;
}

#[tokio::test]
#[ignore = "needs `unshare -Urm` and `nsenter`, to mount a tmpfs"]
async fn full_disk_refuses_sends_keeps_delivering_and_loses_nothing() {
    let mut server = Server::start().await;
    server.kill();
    let disk = SmallDisk::mount(&server.data_dir()).await;
    disk.boot(&mut server).await;
    server.create_consumer(consumer("c", "small")).await.unwrap();
    server.create_consumer(consumer("files", "q")).await.unwrap();
    let (file, data) = (noise(8 * MIB), noise(50_000));
    server.upload(&file).await;
    let upload = Upload::open(&server, open("u")).await;
    upload.write(0, &file.slice(..MIB)).await;
    server.await_committed("u", MIB).await;

    let mut confirmed = Vec::new();
    for _ in 0..20 {
        confirmed.extend(server.send("small", vec![carrying(&data); 10]).await);
    }
    disk.fill();
    let refused = loop {
        let (destination, messages) = ("small".into(), vec![carrying(&data); 10]);
        let request = SendRequest { destination, messages, ..Default::default() };
        match server.producer().send(request).await {
            Ok(sent) => confirmed.extend(sent.into_inner().message_ids),
            refused => break refused,
        }
    };
    assert_eq!(runs(refused.as_ref().unwrap_err()), [(10, ItemResult::Refused)]);
    assert_refused(refused, Code::ResourceExhausted, "DISK_FULL", "");
    disk.fill();
    upload.write(MIB as u64, &file.slice(MIB..)).await;
    assert_refused(upload.finish(None).await, Code::ResourceExhausted, "DISK_FULL", "");

    let mut received = Vec::new();
    let mut consume = async |server: &Server| {
        let taken = server.receive("c", 20).await;
        server.acknowledge(&taken).await.unwrap();
        let count = taken.len();
        received.extend(taken.into_iter().map(|delivery| delivery.message.unwrap().id));
        count
    };
    for clean in [false, true] {
        assert_eq!(consume(&server).await, 20);
        disk.fill();
        if clean {
            server.terminate().await
        } else {
            server.kill()
        }
        disk.fill();
        disk.boot(&mut server).await;
    }
    let mut download = Download::open(&server, next_of("files")).await;
    download.expect(&file).await;
    server.close_stream(&download.start, false).await.unwrap();
    while consume(&server).await > 0 {}
    assert_eq!(received, confirmed);

    fs::remove_file(disk.path.join("filler")).unwrap();
    server.send("small", [message("again")]).await;
    let offset = server.upload_status("u").await.unwrap().committed_size;
    let upload = Upload::open(&server, open("u")).await;
    upload.write(offset, &file.slice(offset as usize..)).await;
    upload.finish(Some(crc32c(&file))).await.unwrap();
    server.kill();
    disk.boot(&mut server).await;
    assert_eq!(bodies(&server.receive("c", 9).await), ["again"]);
    Download::open(&server, next_of("files")).await.expect(&file).await;
}

#[tokio::test]
#[ignore = "needs `unshare -Urm` and `nsenter`, to mount a tmpfs"]
async fn full_disk_refuses_sends_and_forwarding_goes_on_past_a_refused_message() {
    let (mut central, data) = (forward_rig::picky_central().await, noise(50_000));
    central.kill();
    let mut edge = Edge::to(&central.address, "").await;
    edge.kill();
    let disk = SmallDisk::mount(&edge.data_dir()).await;
    disk.boot(&mut edge).await;
    edge.send("q", [carrying(&noise(2 * MIB))]).await;
    disk.fill();
    let mut confirmed = 0;
    let refused = loop {
        match edge.try_send("q", vec![carrying(&data.slice(..900))]).await {
            Ok(()) => confirmed += 1,
            Err(refused) => break refused,
        }
    };
    assert_refused::<()>(Err(refused), Code::ResourceExhausted, "DISK_FULL", "");
    fs::File::options()
        .write(true)
        .open(disk.path.join("filler"))
        .unwrap()
        .set_len(MIB as u64)
        .unwrap();
    eventually(async || edge.try_send("q", vec![message("last")]).await.ok()).await;
    disk.fill();

    central.boot().await;
    central.await_depth("q", confirmed + 1).await;
    let status = edge.until(|status| status.depth == 1).await;
    assert_eq!(status.refused, 0, "there was no room to redirect it");
    fs::remove_file(disk.path.join("filler")).unwrap();
    edge.until(|status| (status.depth, status.refused) == (0, 1)).await;
    assert_eq!(edge.errors().await[0].body_size, 2 * MIB as u64);
}
