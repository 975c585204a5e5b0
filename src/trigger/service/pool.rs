//! Shares workers' slots among triggers, first come first served, under one cap. No I/O.

use std::{
    collections::{HashMap, VecDeque},
    sync::Arc,
};

use rustc_hash::FxHashMap;

/// A trigger's request for slots.
pub struct Want<A> {
    pub service: Arc<str>,
    pub count: usize,
    /// It wants one slot on a worker that runs nothing else meanwhile.
    pub alone: bool,
    pub asker: A,
}

/// Slots that a worker has set aside for an asker.
pub struct Grant<W, A> {
    pub worker: W,
    pub count: usize,
    pub asker: A,
}

pub struct Pool<W, A> {
    workers: FxHashMap<u64, Member<W, A>>,
    services: HashMap<Arc<str>, Service<A>>,
    /// Services with wants that may now be met, in turn.
    due: VecDeque<Arc<str>>,
    cap: usize,
    running: usize,
}

struct Member<W, A> {
    worker: W,
    services: Vec<Arc<str>>,
    slots: usize,
    used: usize,
    /// It takes nothing else until it is idle, and then runs this.
    promised: Option<Want<A>>,
    /// It is running something alone.
    taken: bool,
}

struct Service<A> {
    workers: Vec<u64>,
    wants: VecDeque<Want<A>>,
    is_due: bool,
}

impl<W, A> Default for Pool<W, A> {
    fn default() -> Self {
        let (workers, services, due) = Default::default();
        Self { workers, services, due, cap: usize::MAX, running: 0 }
    }
}

impl<W: Clone, A> Pool<W, A> {
    pub fn set_cap(&mut self, cap: usize) {
        self.cap = cap;
    }

    pub fn is_served(&self, service: &str) -> bool {
        self.services.get(service).is_some_and(|service| !service.workers.is_empty())
    }

    pub fn served(&self) -> Vec<String> {
        self.services.keys().filter(|name| self.is_served(name)).map(ToString::to_string).collect()
    }

    pub fn attach(&mut self, id: u64, worker: W, services: Vec<Arc<str>>, slots: usize) {
        services.iter().for_each(|name| self.service(name).workers.push(id));
        let member = Member { worker, services, slots, used: 0, promised: None, taken: false };
        self.workers.insert(id, member);
        self.reconsider(id);
    }

    /// The worker gets no more grants. Those that it has must still be freed.
    pub fn detach(&mut self, id: u64) {
        let Some(member) = self.workers.remove(&id) else { return };
        if let Some(want) = member.promised {
            self.requeue(want);
        }
        for name in member.services {
            let service = self.service(&name);
            service.workers.retain(|&other| other != id);
            if service.workers.is_empty() && service.wants.is_empty() {
                self.services.remove(&name);
            }
        }
    }

    pub fn want(&mut self, want: Want<A>) {
        let name = want.service.clone();
        self.service(&name).wants.push_back(want);
        self.mark_due(&name);
    }

    /// Withdraws the wants of askers that have gone.
    pub fn forget(&mut self, gone: impl Fn(&A) -> bool) {
        self.services.retain(|_, service| {
            service.wants.retain(|want| !gone(&want.asker));
            !(service.wants.is_empty() && service.workers.is_empty())
        });
    }

    pub fn free(&mut self, id: u64, count: usize) {
        self.running -= count;
        if let Some(member) = self.workers.get_mut(&id) {
            member.used -= count;
            member.taken &= member.used > 0;
            if let Some(want) = member.promised.take_if(|_| member.used == 0) {
                self.requeue(want);
            }
            self.reconsider(id);
        }
    }

    pub fn poll_grant(&mut self) -> Option<Grant<W, A>> {
        while self.running < self.cap {
            let name = self.due.pop_front()?;
            let Some(service) = self.services.get_mut(&name) else { continue };
            service.is_due = false;
            let open = |id: &u64| Some((*id, self.workers.get(id)?)).filter(|(_, m)| m.is_open());
            let least_busy = service.workers.iter().filter_map(open).min_by_key(|(_, m)| m.used);
            let Some((id, _)) = least_busy else { continue };
            let rivals = service.workers.len();
            let (Some(want), Some(member)) = (service.wants.pop_front(), self.workers.get_mut(&id))
            else {
                continue;
            };
            let grant = if want.alone && member.used > 0 {
                member.promised = Some(want);
                None
            } else {
                // A share at a time, so that several workers are used evenly.
                let share = if want.alone { 1 } else { want.count.div_ceil(rivals) };
                let count = share.min(member.slots - member.used).min(self.cap - self.running);
                member.used += count;
                member.taken = want.alone;
                self.running += count;
                Some(Grant { worker: member.worker.clone(), count, asker: want.asker })
            };
            self.mark_due(&name);
            if grant.is_some() {
                return grant;
            }
        }
        None
    }

    /// Puts a want back at the head of everything, so that an idle worker stays idle for it.
    fn requeue(&mut self, want: Want<A>) {
        let name = want.service.clone();
        self.due.retain(|due| *due != name);
        let service = self.service(&name);
        service.wants.push_front(want);
        service.is_due = true;
        self.due.push_front(name);
    }

    /// Looks again at a worker's services, starting with another each time so that none starves.
    fn reconsider(&mut self, id: u64) {
        let Some(member) = self.workers.get_mut(&id) else { return };
        let mut names = std::mem::take(&mut member.services);
        names.iter().for_each(|name| self.mark_due(name));
        let waits = |name: &Arc<str>| self.services.get(name).is_some_and(|service| service.is_due);
        if let Some(first) = names.iter().position(waits) {
            names.rotate_left(first + 1);
        }
        self.workers.entry(id).and_modify(|member| member.services = names);
    }

    fn mark_due(&mut self, name: &Arc<str>) {
        let waiting = self.services.get_mut(name).filter(|s| !s.is_due && !s.wants.is_empty());
        if let Some(service) = waiting {
            service.is_due = true;
            self.due.push_back(name.clone());
        }
    }

    fn service(&mut self, name: &Arc<str>) -> &mut Service<A> {
        let empty = || Service { workers: Vec::new(), wants: VecDeque::new(), is_due: false };
        self.services.entry(name.clone()).or_insert_with(empty)
    }
}

impl<W, A> Member<W, A> {
    fn is_open(&self) -> bool {
        self.used < self.slots && self.promised.is_none() && !self.taken
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    type TestPool = Pool<u64, char>;

    fn pool(slots: usize) -> TestPool {
        let mut pool = Pool::default();
        pool.attach(1, 1, vec!["a".into(), "b".into()], slots);
        pool
    }

    fn want(pool: &mut TestPool, service: &str, count: usize, asker: char) {
        pool.want(Want { service: service.into(), count, alone: asker == '!', asker });
    }

    fn grants(pool: &mut TestPool) -> Vec<(char, usize)> {
        std::iter::from_fn(|| pool.poll_grant()).map(|grant| (grant.asker, grant.count)).collect()
    }

    #[test]
    fn a_busy_service_cannot_starve_another_on_the_same_worker() {
        let mut pool = pool(1);
        want(&mut pool, "a", 1, 'x');
        assert_eq!(grants(&mut pool), [('x', 1)]);
        want(&mut pool, "b", 1, 'y');
        let mut served = Vec::new();
        for _ in 0..2 {
            want(&mut pool, "a", 1, 'x');
            assert_eq!(grants(&mut pool), []);
            pool.free(1, 1);
            served.extend(grants(&mut pool));
        }
        assert!(served.contains(&('y', 1)));
    }

    #[test]
    fn the_cap_holds_over_all_workers_and_can_be_raised() {
        let mut pool = pool(10);
        pool.set_cap(3);
        want(&mut pool, "a", 5, 'x');
        want(&mut pool, "b", 5, 'y');
        assert_eq!(grants(&mut pool), [('x', 3)]);
        pool.set_cap(100);
        assert_eq!(grants(&mut pool), [('y', 5)]);
    }

    #[test]
    fn a_suspect_waits_for_an_idle_worker_and_keeps_it() {
        let mut pool = pool(10);
        want(&mut pool, "a", 2, 'x');
        grants(&mut pool);
        want(&mut pool, "a", 1, '!');
        want(&mut pool, "b", 2, 'y');
        assert_eq!(grants(&mut pool), []);
        pool.free(1, 2);
        assert_eq!(grants(&mut pool), [('!', 1)]);
        pool.free(1, 1);
        assert_eq!(grants(&mut pool), [('y', 2)]);
    }

    #[test]
    fn a_want_outlives_the_worker_that_was_promised_to_it() {
        let mut pool = pool(10);
        want(&mut pool, "a", 1, 'x');
        want(&mut pool, "a", 1, '!');
        assert_eq!(grants(&mut pool), [('x', 1)]);
        pool.detach(1);
        pool.free(1, 1);
        assert!(!pool.is_served("a"));
        pool.attach(2, 2, vec!["a".into()], 1);
        assert_eq!(grants(&mut pool), [('!', 1)]);
    }
}
