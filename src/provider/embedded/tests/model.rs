//! Random work with crashes at random disk operations, compared with a model of what must survive.

use std::collections::BTreeMap;

use rand::{RngExt, SeedableRng, rngs::StdRng, seq::SliceRandom};

use super::*;

const BACKLOGS: [&str; 4] = ["a", "b", "topic://t x", "topic://t y"];

/// Each backlog's messages, by inverted priority and number, with their deliveries.
type Model = [BTreeMap<(u32, u32), u32>; 4];

fn key(message: &Message) -> (u32, u32) {
    (9 - message.priority.unwrap(), number(message))
}

struct Run {
    rng: StdRng,
    model: Model,
    /// The models after each write that is under way or whose outcome is unknown.
    possible: Vec<Model>,
    sent: u32,
}

struct Taker {
    subscription: Arc<dyn Subscription>,
    held: Vec<Received>,
}

impl Run {
    /// Begins the model of one more write.
    fn next_model(&mut self) -> &mut Model {
        self.possible.push(self.possible.last().unwrap_or(&self.model).clone());
        self.possible.last_mut().unwrap()
    }

    /// Makes messages, and adds them to the latest model.
    fn messages(&mut self, to: usize) -> Vec<Message> {
        let count = self.rng.random_range(1..12);
        let messages: Vec<_> = (self.sent..self.sent + count)
            .map(|n| Message { priority: Some(self.rng.random_range(3..6)), ..message(n) })
            .collect();
        self.sent += count;
        let model = self.possible.last_mut().unwrap();
        for backlog in &mut model[if to < 2 { to..to + 1 } else { 2..4 }] {
            backlog.extend(messages.iter().map(|message| (key(message), 0)));
        }
        messages
    }

    async fn step(&mut self, broker: &Embedded, takers: &mut [Taker]) -> Result<()> {
        let (at, other) = (self.rng.random_range(0..4), self.rng.random_range(0..4));
        let destination = |at: usize| backlog(BACKLOGS[at]).destination;
        let Taker { subscription, held } = &mut takers[at];
        held.shuffle(&mut self.rng);
        let some = held.len().saturating_sub(self.rng.random_range(0..3));
        let (keys, tags): (Vec<_>, Vec<_>) =
            held[..some].iter().map(|held| (key(&held.message), held.tag)).unzip();
        match self.rng.random_range(0..20) {
            0..3 => {
                let sends = [at, other].map(|to| {
                    self.next_model();
                    broker.send(&destination(to), self.messages(to))
                });
                futures_util::future::try_join_all(sends).await?;
            }
            3..9 => {
                let count = self.rng.random_range(1..40);
                let fetched = subscription.fetch(Credit { count, ..ALL }).await?;
                let is_free = |free: &(_, _)| held.iter().all(|h| key(&h.message) != free.0);
                let expected = self.model[at].clone().into_iter().filter(is_free).take(count);
                let found = fetched.iter().map(|r| (key(&r.message), r.delivery_count - 1));
                assert_eq!(Vec::from_iter(found), Vec::from_iter(expected));
                held.extend(fetched);
            }
            9..11 => {
                let model = &mut self.next_model()[at];
                keys.iter().for_each(|key| *model.get_mut(key).unwrap() += 1);
                subscription.count_delivery(tags.clone()).await?;
                let again = subscription.reread(tags).await?;
                assert!(again.iter().eq(held[..some].iter().map(|held| &held.message)));
            }
            choice @ 11..16 => {
                self.next_model()[at].retain(|key, _| !keys.contains(key));
                held.drain(..some);
                if choice == 11 {
                    let sends = self.messages(other).into_iter().map(|m| (destination(other), m));
                    subscription.commit(tags, sends.collect()).await?;
                } else {
                    subscription.settle(tags, Settlement::Acknowledge).await?;
                }
            }
            16 => {
                held.drain(..some);
                subscription.settle(tags, Settlement::Release).await?;
            }
            _ if broker.shared.limits.cleaning_pause.is_zero() => {}
            // A failure here shows in the next write.
            _ => drop(clean(broker).await),
        }
        if let Some(confirmed) = self.possible.drain(..).next_back() {
            self.model = confirmed;
        }
        Ok(())
    }

    /// Whether `found` has the messages of `next`. Counts that were never confirmed may be there in
    /// part, since a rewrite copies those of its own segments from memory.
    fn leads_to(&self, next: &Model, found: &Model) -> bool {
        (0..BACKLOGS.len()).all(|at| {
            let is_known =
                |(key, count)| [&self.model, next].iter().any(|m| m[at].get(key) == Some(count));
            found[at].keys().eq(next[at].keys()) && found[at].iter().all(is_known)
        })
    }

    /// Checks that the broker holds what one of the possible models does, and attaches to it.
    async fn resume(&mut self, broker: &Embedded) -> Result<Vec<Taker>, String> {
        let (mut found, mut takers) = (Model::default(), Vec::new());
        for (found, name) in found.iter_mut().zip(BACKLOGS) {
            let page = broker.browse(&backlog(name), "", ALL).await.unwrap();
            assert!(page.messages.is_sorted_by(|a, b| key(&a.message) < key(&b.message)));
            found.extend(page.messages.iter().map(|b| (key(&b.message), b.delivery_count - 1)));
            let subscription = broker.subscribe(&backlog(name)).await.unwrap();
            takers.push(Taker { subscription, held: Vec::new() });
        }
        if found != self.model && !self.possible.iter().any(|next| self.leads_to(next, &found)) {
            return Err(format!("found {found:?}\ninstead of {:?}", self.model));
        }
        self.model = found;
        self.possible.clear();
        Ok(takers)
    }
}

async fn survives_crashes(seed: u64, mut disk: SimDisk, pause: Duration) -> Result<(), String> {
    let rng = StdRng::seed_from_u64(seed);
    let mut run = Run { rng, model: Model::default(), possible: Vec::new(), sent: 0 };
    let limits = Limits { segment_bytes: 2 << 10, reserve_bytes: 256, cleaning_pause: pause };
    for _ in 0..8 {
        if run.rng.random_bool(0.3) {
            disk.machine().fuse = Some(run.rng.random_range(0..12));
            drop(Embedded::on(Arc::new(disk.clone()), limits));
            disk = disk.after_power_cut(&mut run.rng);
        }
        let broker = Embedded::on(Arc::new(disk.clone()), limits).map_err(|e| e.to_string())?;
        let mut takers = run.resume(&broker).await?;
        disk.machine().fuse = Some(run.rng.random_range(0..300));
        while run.step(&broker, &mut takers).await.is_ok() {}
        assert_eq!(disk.machine().fuse, Some(0), "a call failed on a working disk");
        drop(broker);
        disk =
            if run.rng.random() { disk.after_kill() } else { disk.after_power_cut(&mut run.rng) };
    }
    Ok(())
}

async fn check_schedules(pause: Duration) {
    for seed in 0..20 {
        let outcome = survives_crashes(seed, SimDisk::default(), pause).await;
        outcome.unwrap_or_else(|fault| panic!("seed {seed}: {fault}"));
    }
}

#[tokio::test]
async fn what_is_confirmed_survives_any_crash() {
    check_schedules(SMALL.cleaning_pause).await;
}

#[tokio::test]
async fn what_is_confirmed_survives_any_crash_while_the_cleaner_races() {
    check_schedules(Duration::ZERO).await;
}

#[tokio::test]
async fn the_model_notices_a_skipped_sync() {
    let mut caught = 0;
    for seed in 0..5 {
        let disk = SimDisk::default();
        drop(open(&disk));
        disk.machine().skip_syncs = true;
        caught += usize::from(survives_crashes(seed, disk, SMALL.cleaning_pause).await.is_err());
    }
    assert!(caught >= 3, "only {caught} of 5 runs failed");
}
