//! Holds a flow's history against what the manual promises. It does no I/O.

use std::collections::BTreeMap;

use super::record::{Act, Answer, Fault, History, Millis, Outage, Seen};

/// How long after its end a fault may still be noticed, and so touch a message.
pub const AFTERMATH: Millis = 2000;

/// Always promised: no loss, the same bytes, and a repeat only after a fault or a second send.
#[derive(Clone, Copy, Debug, Default)]
pub struct Promise {
    /// Messages whose numbers are equal modulo this come in order. With 0, none do.
    pub lanes: u32,
    /// The faults that may change that order.
    pub reordered_by: &'static [Fault],
    /// The faults after which a message may come although its settlement was confirmed.
    pub revived_by: &'static [Fault],
    /// What has been processed never runs again, whatever happens.
    pub once: bool,
    /// Each of these faults may leave a body in doubt, which a shared store then keeps.
    pub body_stranded_by: &'static [Fault],
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Violation {
    /// Confirmed, and neither processed nor a dead letter.
    Lost,
    /// Delivered, though refused or never sent.
    Phantom,
    Garbled,
    /// Delivered before an earlier one of its lane was done.
    Overtook,
    Repeated,
    /// A dead letter that no client had rejected.
    WronglyBuried,
    UploadShrank,
    Orphaned,
}

#[derive(Debug, Default)]
pub struct Verdict {
    pub confirmed: u64,
    pub unknown: u64,
    pub refused: u64,
    pub deferred: u64,
    pub buried: u64,
    /// Deliveries that came again unasked.
    pub repeats: u64,
    /// How often each happened, and the first message that it happened to.
    pub violations: BTreeMap<Violation, (u64, u32)>,
}

#[derive(Clone, Copy, Default)]
struct Fate {
    answer: Answer,
    /// Sends that may have arrived, less the repeats that they have explained.
    copies: u8,
    first_sent: Millis,
    last: Option<Act>,
    processed: bool,
    rejected: bool,
    buried: bool,
}

struct Judge<'a> {
    promise: Promise,
    outages: &'a [Outage],
    fates: Vec<Fate>,
    /// For each lane, a number below which all of its confirmed messages have been delivered.
    fronts: Vec<u32>,
    /// The latest batch of each confirmed message that has been delivered and is not done.
    undone: BTreeMap<u32, u32>,
    verdict: Verdict,
}

/// `outages` are in the order of their ends.
pub fn judge(history: &History, outages: &[Outage], promise: Promise) -> Verdict {
    let mut judge = Judge {
        promise,
        outages,
        fates: fates(history),
        fronts: (0..promise.lanes).collect(),
        undone: BTreeMap::new(),
        verdict: Verdict::default(),
    };
    for seen in &history.seen {
        seen.numbers.clone().for_each(|number| judge.see(number, seen));
    }
    judge.count();
    let strandings = outages.iter().filter(|one| promise.body_stranded_by.contains(&one.fault));
    if history.left_over > strandings.count() {
        judge.verdict.violations.insert(Violation::Orphaned, (history.left_over as u64, 0));
    }
    judge.verdict
}

fn fates(history: &History) -> Vec<Fate> {
    let count = history.sent.iter().map(|sent| sent.numbers.end).max().unwrap_or(0);
    let mut fates = vec![Fate::default(); count as usize];
    for sent in &history.sent {
        for fate in &mut fates[sent.numbers.start as usize..sent.numbers.end as usize] {
            if fate.answer == Answer::Unsent {
                fate.first_sent = sent.began;
            }
            fate.answer = fate.answer.max(sent.answer);
            fate.copies = fate.copies.saturating_add(u8::from(sent.answer != Answer::Refused));
        }
    }
    fates
}

impl Judge<'_> {
    fn see(&mut self, number: u32, seen: &Seen) {
        let fate = self.fates.get(number as usize).copied().unwrap_or_default();
        match seen.act {
            Act::Garbled => self.find(Violation::Garbled, number),
            Act::Shrunk => self.find(Violation::UploadShrank, number),
            _ if fate.answer < Answer::Unknown => self.find(Violation::Phantom, number),
            Act::Settled => self.fates[number as usize].last = Some(Act::Settled),
            Act::Buried => self.bury(number, fate, seen.at),
            _ => self.deliver(number, fate, seen),
        }
    }

    fn bury(&mut self, number: u32, fate: Fate, at: Millis) {
        if !fate.rejected {
            self.find(Violation::WronglyBuried, number);
        } else if fate.buried && fate.copies < 2 && !self.met(number, at, Fault::breaks_calls) {
            self.find(Violation::Repeated, number);
        }
        self.fates[number as usize].buried = true;
    }

    fn deliver(&mut self, number: u32, fate: Fate, seen: &Seen) {
        let ordered = self.promise.lanes > 0 && fate.answer == Answer::Confirmed;
        match fate.last {
            None if ordered => self.check_order(number, seen),
            None | Some(Act::Deferred) => {}
            Some(last) => self.check_repeat(number, last, seen.at),
        }
        let fate = &mut self.fates[number as usize];
        fate.last = Some(seen.act);
        fate.processed |= seen.act == Act::Processed;
        fate.rejected |= seen.act == Act::Rejected;
        self.verdict.deferred += u64::from(seen.act == Act::Deferred);
        if ordered && (fate.processed || fate.rejected) {
            self.undone.remove(&number);
        } else if ordered {
            self.undone.insert(number, seen.batch);
        }
    }

    fn check_repeat(&mut self, number: u32, last: Act, at: Millis) {
        self.verdict.repeats += 1;
        let by_fault = match last {
            Act::Settled => self.met(number, at, |fault| self.promise.revived_by.contains(&fault)),
            _ => self.met(number, at, Fault::breaks_calls),
        };
        let fate = &mut self.fates[number as usize];
        if (self.promise.once && fate.processed) || (!by_fault && fate.copies < 2) {
            self.find(Violation::Repeated, number);
        } else if !by_fault {
            fate.copies -= 1;
        }
    }

    /// The messages ahead of one that comes for the first time are done, or ahead in its batch.
    fn check_order(&mut self, number: u32, seen: &Seen) {
        let lanes = self.promise.lanes;
        let front = &mut self.fronts[(number % lanes) as usize];
        let is_owed = |fate: &Fate| fate.answer == Answer::Confirmed && fate.last.is_none();
        while *front < number && !is_owed(&self.fates[*front as usize]) {
            *front += lanes;
        }
        let passed = Some(*front).filter(|front| *front < number).or_else(|| {
            let mut undone = self.undone.iter();
            let ahead = |earlier: u32| earlier < number && earlier % lanes == number % lanes;
            let found = undone.find(|(earlier, batch)| **batch != seen.batch && ahead(**earlier));
            found.map(|(earlier, _)| *earlier)
        });
        let excuses = |fault| self.promise.reordered_by.contains(&fault);
        if passed.is_some_and(|passed| !self.met(passed, seen.at, excuses)) {
            self.find(Violation::Overtook, number);
        }
    }

    /// Whether such a fault fell between the message's first send and `until`.
    fn met(&self, number: u32, until: Millis, such: impl Fn(Fault) -> bool) -> bool {
        let sent = self.fates[number as usize].first_sent;
        let over = self.outages.partition_point(|outage| outage.during.end + AFTERMATH < sent);
        self.outages[over..].iter().any(|outage| outage.during.start <= until && such(outage.fault))
    }

    fn count(&mut self) {
        for (fate, number) in std::mem::take(&mut self.fates).into_iter().zip(0..) {
            match fate.answer {
                Answer::Confirmed => self.verdict.confirmed += 1,
                Answer::Unknown => self.verdict.unknown += 1,
                Answer::Refused => self.verdict.refused += 1,
                Answer::Unsent => {}
            }
            self.verdict.buried += u64::from(fate.buried);
            if fate.answer == Answer::Confirmed && !fate.processed && !fate.buried {
                self.find(Violation::Lost, number);
            }
        }
    }

    fn find(&mut self, violation: Violation, number: u32) {
        self.verdict.violations.entry(violation).or_insert((0, number)).0 += 1;
    }
}
