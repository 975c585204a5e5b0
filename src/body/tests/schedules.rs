//! Random uploads into a store and a log on one faulty disk, compared with a model.

use rand::{RngExt, seq::IndexedRandom};

use super::*;
use crate::{
    connection::holder_of,
    disk::{
        schedule::{self, Flip, MISMATCH, Schedule},
        sim::SimDisk,
    },
    provider::{Backlog, Credit, Provider, Settlement, embedded::Embedded},
};

const ALL: Credit = Credit { count: usize::MAX, bytes: usize::MAX };

fn backlog() -> Backlog {
    Backlog { destination: Destination::queue("q"), durable: None, selector: None }
}

#[derive(Clone)]
struct Broker(Arc<dyn Provider>);

impl Broker {
    async fn messages(&self) -> Result<Vec<Message>> {
        let page = self.0.browse(&backlog(), "", ALL).await?;
        Ok(page.messages.into_iter().map(|shown| shown.message).collect())
    }
}

#[async_trait]
impl Outlet for Broker {
    async fn send(&self, message: Message) -> Result<()> {
        self.0.send(&backlog().destination, vec![message]).await
    }

    async fn has(&self, message: &Message) -> Result<bool> {
        Ok(self.messages().await?.iter().any(|found| found.id == message.id))
    }
}

struct Server {
    broker: Broker,
    bodies: Arc<Bodies>,
}

impl Server {
    async fn open(disk: &SimDisk) -> Result<Self> {
        let store = Arc::new(Directory::simulated(disk)?);
        let broker = Broker(Arc::new(Embedded::simulated(disk)?));
        let bodies = Bodies::new(store, vec![holder_of(broker.0.clone())], Budget::default());
        Ok(Self { broker, bodies })
    }

    async fn body_of(&self, message: &Message) -> Result<Vec<u8>> {
        let mut reader = read(Some(&self.bodies), &Budget::default(), message, options(0)).await?;
        let mut received = Vec::new();
        drain(&mut reader, &mut received).await.map(|_| received)
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Fate {
    /// An upload that its sender will resume.
    Unfinished,
    Confirmed,
    /// A send or an acknowledgement whose outcome is unknown.
    InDoubt,
    /// Refused or acknowledged.
    Gone,
}

/// A message, whose id and upload id are its position in the model.
struct Item {
    data: Bytes,
    live: bool,
    fate: Fate,
    /// The most that its sender was told is durable.
    committed: u64,
    /// It is live, and its Open was confirmed.
    announced: bool,
}

impl Item {
    /// The fate after a write that leads from `before` to `after`.
    fn conclude(&mut self, before: Fate, after: Fate, result: Result<()>) -> Result<()> {
        self.fate = match &result {
            Ok(()) => after,
            Err(error) if error.reason() == Reason::OutcomeUnknown => Fate::InDoubt,
            Err(_) => before,
        };
        result
    }
}

struct Run {
    schedule: Schedule,
    disk: SimDisk,
    items: Vec<Item>,
}

fn message(number: usize) -> Message {
    Message { id: number.to_string(), ..Message::default() }
}

fn name(number: usize) -> UploadName {
    UploadName::new(&[], &number.to_string()).unwrap()
}

impl Run {
    fn add(&mut self, fate: Fate) -> usize {
        let rng = &mut self.schedule.rng;
        let most = if rng.random_bool(0.15) { 3 * BLOCK } else { 4 * INLINE_LIMIT };
        let mut pattern = [0; 251];
        rng.fill_bytes(&mut pattern);
        let size = rng.random_range(0..most);
        let data = Bytes::from(pattern.repeat(size / pattern.len() + 1)).slice(..size);
        let live = fate == Fate::Unfinished && rng.random_bool(0.3);
        self.items.push(Item { data, live, fate, committed: 0, announced: false });
        self.items.len() - 1
    }

    fn with_fate(&self, fate: Fate) -> Vec<usize> {
        (0..self.items.len()).filter(|&number| self.items[number].fate == fate).collect()
    }

    async fn put(&mut self, server: &Server) -> Result<()> {
        let number = self.add(Fate::Gone);
        let (item, mut message) = (&mut self.items[number], message(number));
        let (manifest, _hold) = server.bodies.put(item.data.clone()).await?;
        manifest.attach(&mut message);
        item.conclude(Fate::Gone, Fate::Confirmed, server.broker.send(message).await)?;
        self.schedule.tally.add("confirmed writes", 1);
        Ok(())
    }

    /// Resumes an upload, and finishes it or breaks off.
    async fn upload(&mut self, server: &Server, number: usize, finishes: bool) -> Result<()> {
        let item = &mut self.items[number];
        let spec = UploadSpec {
            name: Some(name(number)),
            live: item.live,
            fingerprint: Key::digest(&[]),
            message: message(number),
            inline_limit: INLINE_LIMIT,
            outlet: Box::new(server.broker.clone()),
        };
        let mut upload = server.bodies.open_upload(spec).await?;
        assert!(upload.start() >= item.committed, "{MISMATCH}: upload {number} has shrunk");
        (item.committed, item.announced) = (upload.start(), item.live);
        let (start, size) = (upload.start() as usize, item.data.len());
        let end = if finishes { size } else { self.schedule.rng.random_range(start..=size) };
        if start < end {
            upload.append(item.data.slice(start..end)).await?;
        }
        if finishes {
            upload.finish(Some(crc_fast::crc32_iscsi(&item.data))).await?;
            item.fate = Fate::Confirmed;
        } else {
            match upload.suspend().await {
                ended if ended.reason() == Reason::UploadIncomplete => item.committed = end as u64,
                error => return Err(error),
            }
        }
        self.schedule.tally.add("confirmed writes", 1);
        Ok(())
    }

    async fn acknowledge(&mut self, server: &Server, number: usize) -> Result<()> {
        let subscription = server.broker.0.subscribe(&backlog()).await?;
        let mut held = subscription.fetch(ALL).await?.into_iter();
        let held = held.find(|held| held.message.id == number.to_string()).expect(MISMATCH);
        let result = subscription.settle(vec![held.tag], Settlement::Acknowledge).await;
        self.items[number].conclude(Fate::Confirmed, Fate::Gone, result)
    }

    async fn step(&mut self, server: &Server) -> Result<()> {
        let [unfinished, confirmed] = [Fate::Unfinished, Fate::Confirmed]
            .map(|fate| self.with_fate(fate).choose(&mut self.schedule.rng).copied());
        match (self.schedule.rng.random_range(0..10), confirmed) {
            (0..2, Some(number)) => self.acknowledge(server, number).await,
            (0..3, _) => self.put(server).await,
            (3, _) => server.bodies.sweep(time::now_millis()).await.inspect_err(|_| {
                self.schedule
                    .tally
                    .add("crashes in cleaning or compaction", self.disk.is_off().into());
            }),
            (choice, _) => {
                let number = unfinished.unwrap_or_else(|| self.add(Fate::Unfinished));
                self.upload(server, number, choice < 7).await
            }
        }
    }

    async fn work(&mut self, server: &Server) {
        for _ in 0..10 {
            let Err(error) = self.step(server).await else { continue };
            if !self.schedule.survives(&self.disk, &error) {
                return;
            }
            if self.schedule.makes_room(&self.disk)
                && let Err(error) = self.put(server).await
            {
                assert!(self.disk.is_broken(), "it fails on a sound disk: {error}");
            }
        }
    }

    /// After a `flip`, the body that it hit may be lost, but only with an error.
    async fn check(&mut self, server: &Server, flip: Option<&Flip>) {
        server.bodies.sweep(time::now_millis()).await.unwrap();
        let messages = server.broker.messages().await.unwrap();
        for (number, item) in self.items.iter_mut().enumerate() {
            let found: Vec<_> = messages.iter().filter(|m| m.id == number.to_string()).collect();
            let allowed = match item.fate {
                Fate::Unfinished => usize::from(item.announced)..=1,
                Fate::Confirmed => 1..=1,
                Fate::InDoubt => 0..=1,
                Fate::Gone => 0..=0,
            };
            let (copies, fate) = (found.len(), item.fate);
            assert!(
                allowed.contains(&copies),
                "{MISMATCH}: {copies} of {number}, which is {fate:?}"
            );
            if fate == Fate::InDoubt {
                item.fate = if found.is_empty() { Fate::Gone } else { Fate::Confirmed };
            }
            if fate == Fate::Unfinished {
                let status = server.bodies.upload_status(&name(number)).await.unwrap_or_default();
                let size = status.committed_size;
                assert!(size >= item.committed, "{MISMATCH}: upload {number} has shrunk");
                assert_eq!(status.crc32c, crc_fast::crc32_iscsi(&item.data[..size as usize]));
                item.committed = size;
            }
            let Some(message) = found.first().filter(|_| fate != Fate::Unfinished || !item.live)
            else {
                continue;
            };
            let is_hit = |flip: &Flip| {
                let body = Manifest::of(message).map(|manifest| manifest.body).unwrap_or_default();
                flip.path.contains(&body) || flip.path.ends_with("identity")
            };
            match server.body_of(message).await {
                Ok(body) => assert!(body == item.data, "{MISMATCH}: body {number} has changed"),
                Err(_) if flip.is_some_and(is_hit) => {
                    self.schedule.tally.add("reads refused for a flip", 1);
                }
                Err(error) => panic!("{MISMATCH}: body {number}: {error}"),
            }
        }
    }

    async fn start(&mut self) -> Server {
        let server = self.schedule.start(&mut self.disk, 25, Server::open).await;
        // A check syncs, and so would hide a sync that the start lacks.
        if self.schedule.rng.random() {
            self.check(&server, None).await;
        }
        server
    }
}

async fn follow(mut schedule: Schedule) {
    let mut run = Run { disk: schedule.disk(512), schedule, items: Vec::new() };
    for _ in 0..3 {
        let server = run.start().await;
        run.schedule.arm(&run.disk, 90);
        run.work(&server).await;
        run.schedule.crash(&mut run.disk);
    }
    let server = run.start().await;
    for number in run.with_fate(Fate::Unfinished) {
        run.upload(&server, number, true).await.expect(MISMATCH);
    }
    run.put(&server).await.unwrap();
    run.schedule.stop(&mut run.disk, true);

    let flip = run.schedule.flip(&run.disk, |path| path.starts_with("store/"));
    let Ok(server) = Server::open(&run.disk).await else {
        assert!(flip.path.ends_with("identity"), "{MISMATCH}: it cannot start");
        return run.schedule.tally.add("flips that refused a start", 1);
    };
    run.check(&server, Some(&flip)).await;
    server.broker.0.purge(&backlog()).await.unwrap();
    server.bodies.sweep(i64::MAX).await.unwrap();
    let left = Vec::from_iter(run.disk.files("store/").into_keys());
    assert!(left.iter().all(|path| path.contains("identity")), "{MISMATCH}: {left:?} are orphans");
}

#[test]
fn survives_crash_schedules() {
    schedule::run("the body store", follow);
}

#[test]
fn the_model_notices_a_skipped_sync() {
    schedule::check_notices_skipped_syncs(|path| path.ends_with(".data"), follow);
    schedule::check_notices_skipped_syncs(|path| path.ends_with(".sums"), follow);
    schedule::check_notices_skipped_syncs(|path| path == "store/bodies/", follow);
}
