mod collecting;
mod faults;
mod reading;
mod schedules;
mod shared_collecting;
mod shared_layout;
mod uploading;

use std::{
    path::PathBuf,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
    time::Duration,
};

use async_trait::async_trait;
use bytes::Bytes;
use parking_lot::Mutex;
use rand::{Rng, SeedableRng, rngs::StdRng};
use tempfile::TempDir;

use super::{objects::Memory, *};
use crate::message::{Destination, Message, new_message_id};

const BLOCK: usize = BLOCK_BYTES as usize;
const INLINE_LIMIT: usize = 1000;
const PATIENCE: Duration = Duration::from_secs(30);

/// A broker that is a list.
#[derive(Default)]
struct Queue {
    messages: Mutex<Vec<Message>>,
    /// The next send arrives, and its answer does not.
    loses_answer: AtomicBool,
}

#[async_trait]
impl Outlet for Arc<Queue> {
    async fn send(&self, message: Message) -> Result<()> {
        self.messages.lock().push(message);
        match self.loses_answer.swap(false, SeqCst) {
            true => Err(Reason::OutcomeUnknown.because("no answer")),
            false => Ok(()),
        }
    }

    async fn has(&self, message: &Message) -> Result<bool> {
        Ok(self.messages.lock().contains(message))
    }
}

#[async_trait]
impl BodyHolder for Queue {
    async fn needs_body(&self, body: &str) -> Result<bool> {
        Ok(self.messages.lock().iter().filter_map(Manifest::of).any(|found| found.body == body))
    }

    async fn proves_body(&self, body: &str) -> Result<bool> {
        self.needs_body(body).await
    }
}

struct Rig {
    dir: TempDir,
    disk: Arc<Directory>,
    /// Takes the place of the disk on servers that share a store.
    objects: Arc<Memory>,
    queue: Arc<Queue>,
    budget: Budget,
    bodies: Arc<Bodies>,
}

impl Rig {
    fn new() -> Self {
        let dir = TempDir::new().unwrap();
        let disk = Arc::new(Directory::open(dir.path()).unwrap());
        let (queue, budget) = (Arc::<Queue>::default(), Budget::default());
        let bodies = Bodies::new(disk.clone(), vec![queue.clone()], budget.clone());
        Self { dir, disk, objects: Memory::new(), queue, budget, bodies }
    }

    /// Two servers with one store, and one broker that cannot tell which bodies it has.
    fn sharing() -> [Self; 2] {
        let (objects, queue) = (Memory::new(), Arc::<Queue>::default());
        ["one", "other"].map(|server| {
            let rig = Self { objects: objects.clone(), queue: queue.clone(), ..Self::new() };
            Self { bodies: shared(&objects, server, Vec::new(), &rig.budget), ..rig }
        })
    }

    /// Forgets all that is in memory.
    async fn restart(&mut self) {
        self.bodies.sessions.close();
        self.bodies.sessions.wait().await;
        self.bodies = Bodies::new(self.disk.clone(), vec![self.queue.clone()], self.budget.clone());
    }

    /// An empty `id` means none.
    fn spec(&self, id: &str, live: bool) -> UploadSpec {
        let fingerprint =
            UploadSpec::fingerprint(&Destination::queue("q"), &Message::default(), live);
        UploadSpec {
            name: UploadName::new(&[], id).ok(),
            live,
            fingerprint,
            message: Message { id: new_message_id(), ..Message::default() },
            inline_limit: INLINE_LIMIT,
            outlet: Box::new(self.queue.clone()),
        }
    }

    async fn open(&self, id: &str, live: bool) -> Upload {
        self.bodies.open_upload(self.spec(id, live)).await.unwrap()
    }

    /// Sends what the upload lacks of `data`, in chunks of `step`, and finishes.
    async fn upload(&self, id: &str, live: bool, data: &Bytes, step: usize) -> Result<String> {
        let mut upload = self.bodies.open_upload(self.spec(id, live)).await?;
        for chunk in data[upload.start() as usize..].chunks(step) {
            upload.append(data.slice_ref(chunk)).await?;
        }
        Ok(upload.finish(Some(crc_fast::crc32_iscsi(data))).await?.message_id)
    }

    async fn status(&self, id: &str) -> Result<crate::proto::GetUploadResponse> {
        self.bodies.upload_status(&UploadName::new(&[], id)?).await
    }

    /// A message whose body is stored, and which no holder has.
    async fn stored(&self, data: &Bytes) -> Message {
        let mut message = Message::default();
        self.bodies.put(data.clone()).await.unwrap().0.attach(&mut message);
        message
    }

    async fn reader(&self, message: &Message, offset: usize) -> Result<BodyReader> {
        read(Some(&self.bodies), &self.budget, message, options(offset)).await
    }

    async fn body_of(&self, message: &Message) -> Result<Vec<u8>> {
        let mut received = Vec::new();
        drain(&mut self.reader(message, 0).await?, &mut received).await?;
        Ok(received)
    }

    #[track_caller]
    fn only_message(&self) -> Message {
        let messages = self.queue.messages.lock();
        assert_eq!(messages.len(), 1);
        messages[0].clone()
    }

    fn file(&self, message: &Message, extension: &str) -> PathBuf {
        let body = Manifest::of(message).unwrap().body;
        self.dir.path().join(format!("bodies/{body}.{extension}"))
    }

    fn count_files(&self, shelf: &str) -> usize {
        std::fs::read_dir(self.dir.path().join(shelf)).unwrap().count()
    }

    async fn sweep_after(&self, wait: Duration) {
        self.bodies.sweep(time::now_millis() + wait.as_millis() as i64).await.unwrap();
    }
}

fn shared(
    objects: &Arc<Memory>,
    server: &str,
    holders: Vec<Arc<dyn BodyHolder>>,
    budget: &Budget,
) -> Arc<Bodies> {
    let sharing = Sharing { server: server.into(), grace: DEFAULT_GRACE };
    Bodies::shared(objects.clone(), sharing, holders, budget.clone())
}

fn options(offset: usize) -> ReadOptions {
    ReadOptions { offset: offset as u64, chunk_size: 0, read_timeout: PATIENCE }
}

fn noise(size: usize) -> Bytes {
    let mut block = vec![0; 4099];
    StdRng::seed_from_u64(size as u64).fill_bytes(&mut block);
    Bytes::from(block.repeat(size / block.len() + 1)).slice(..size)
}

async fn drain(reader: &mut BodyReader, received: &mut Vec<u8>) -> Result<Extent> {
    loop {
        match reader.next().await? {
            Piece::Chunk { data, .. } => received.extend_from_slice(&data),
            Piece::End { size, crc32c } => return Ok(Extent { size, crc32c }),
        }
    }
}

#[track_caller]
fn reason<T>(result: Result<T>) -> Reason {
    result.err().expect("it should fail").reason()
}

async fn until(condition: impl AsyncFn() -> bool) {
    let polling = async {
        while !condition().await {
            tokio::time::sleep(Duration::from_millis(1)).await;
        }
    };
    tokio::time::timeout(PATIENCE, polling).await.expect("the condition should come true");
}

fn block_on<T>(test: impl Future<Output = T>) -> T {
    tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap().block_on(test)
}
