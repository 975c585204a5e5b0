//! A real file through a server that is killed during the upload and again during the download.

use std::{
    fs::File,
    io::{self, Read, Seek, Write},
    os::unix::fs::FileExt,
};

use sha2::{Digest, Sha256};
use triggerd::body::Extent;

use crate::{clients::*, harness::*};

#[tokio::test]
async fn a_file_survives_a_kill_in_each_direction() {
    transfer(48 * MIB as u64 + 12_345, 24 * MIB as u64).await;
}

/// Both resume beyond what 32 bits can count.
#[tokio::test]
#[ignore = "needs 13 GiB of disk and a release build"]
async fn full_size_file_survives_a_kill_in_each_direction() {
    transfer((4 << 30) + 128 * MIB as u64 + 12_345, (4 << 30) + 32 * MIB as u64).await;
}

async fn transfer(size: u64, kill_at: u64) {
    let mut server = Server::with_consumer(|_| ()).await;
    let create = || tempfile::tempfile_in(server.dir.path()).unwrap();
    let (mut source, mut copy) = (create(), create());
    let whole = fill(&mut source, size);

    let upload = Upload::open(&server, open("file")).await;
    send_range(&upload, &source, 0, kill_at).await;
    let promised = server.await_committed("file", kill_at as usize - 8 * MIB).await.committed_size;
    // The kill finds these on their way.
    send_range(&upload, &source, kill_at, kill_at + 3 * MIB as u64).await;
    server.crash().await;
    assert!(upload.half_close().await.is_err());
    assert_eq!(server.depth("q").await, 0);
    let offset = server.upload_status("file").await.unwrap().committed_size;
    assert!(0 < promised && promised <= offset && offset < size, "{promised}, {offset}");
    let upload = Upload::open(&server, open("file")).await;
    send_range(&upload, &source, offset, size).await;
    assert_eq!(upload.finish(Some(whole.crc32c)).await.unwrap().size, size);

    let mut broken = Download::open(&server, next_of("c")).await;
    while broken.offset < kill_at {
        copy.write_all(&broken.chunk().await.unwrap().unwrap()).unwrap();
    }
    server.crash().await;
    while let Ok(buffered) = broken.chunk().await {
        copy.write_all(&buffered.expect("the download ended before the kill")).unwrap();
    }
    let mut resumed = Download::open(&server, broken.resumed(next_of("c"))).await;
    assert!(resumed.start.offset == broken.offset && broken.offset >= kill_at);
    while let Some(data) = resumed.chunk().await.unwrap() {
        copy.write_all(&data).unwrap();
    }
    assert_eq!(resumed.end.unwrap().crc32c, whole.crc32c);
    assert_eq!(sha256(&mut copy).unwrap(), sha256(&mut source).unwrap());

    // Read to its end, but not closed.
    server.crash().await;
    let mut again = Download::open(&server, resumed.resumed(next_of("c"))).await;
    assert_eq!((again.start.offset, again.chunk().await.unwrap()), (size, None));
    assert!(!server.close_stream(&again.start, false).await.unwrap());
    for _ in 0..2 {
        server.crash().await;
        assert!(Download::try_open(server.channel(), next_of("c")).await.unwrap().is_none());
        assert_eq!((server.depth("q").await, server.depth("dead.consumer.c").await), (0, 0));
    }
    server.await_no_bodies().await;
}

fn fill(file: &mut File, size: u64) -> Extent {
    let mut written = Extent::default();
    while written.size < size {
        let data = noise((size - written.size).min(MIB as u64) as usize);
        file.write_all(&data).unwrap();
        written = written.followed_by(&data);
    }
    written
}

async fn send_range(upload: &Upload, file: &File, from: u64, to: u64) {
    // Chunks that do not line up with the store's blocks.
    const CHUNK: usize = 1_000_003;
    for offset in (from..to).step_by(CHUNK) {
        let mut data = vec![0; (to - offset).min(CHUNK as u64) as usize];
        file.read_exact_at(&mut data, offset).unwrap();
        upload.write(offset, &data.into()).await;
    }
}

fn sha256(file: &mut File) -> io::Result<Vec<u8>> {
    file.rewind()?;
    let (mut hash, mut buffer) = (Sha256::new(), vec![0; MIB]);
    loop {
        match file.read(&mut buffer)? {
            0 => return Ok(hash.finalize().to_vec()),
            count => hash.update(&buffer[..count]),
        }
    }
}
