//! The judge, fed each kind of violation and the nearest history that is allowed.

use super::{
    judge::{AFTERMATH, Promise, Violation, Violation::*, judge},
    record::{Act, Act::*, Answer, Answer::*, Fault, History, Millis, Outage, Sent},
};

const SENT: Millis = 10_000;
const SEEN: Millis = 11_000;

#[derive(Clone, Default)]
struct Case {
    history: History,
    outages: Vec<Outage>,
    promise: Promise,
}

fn sent(answers: &[Answer]) -> Case {
    answers.iter().zip(0..).fold(Case::default(), |case, (answer, n)| case.send(n, *answer))
}

impl Case {
    fn send(mut self, number: u32, answer: Answer) -> Self {
        self.history.sent.push(Sent { numbers: number..number + 1, answer, began: SENT });
        self
    }

    fn batch(mut self, acts: &[(u32, Act)]) -> Self {
        let batch = self.history.seen.len() as u32;
        acts.iter().for_each(|(number, act)| self.history.see(*number, *act, batch, SEEN));
        self
    }

    fn singly(self, acts: &[(u32, Act)]) -> Self {
        acts.iter().fold(self, |case, act| case.batch(&[*act]))
    }

    fn fault(mut self, fault: Fault, at: Millis) -> Self {
        self.outages.push(Outage { fault, during: at..at });
        self
    }

    fn promising(mut self, change: impl FnOnce(&mut Promise)) -> Self {
        change(&mut self.promise);
        self
    }

    #[track_caller]
    fn shows(self, expected: &[Violation]) -> Self {
        let verdict = judge(&self.history, &self.outages, self.promise);
        assert_eq!(Vec::from_iter(verdict.violations.into_keys()), expected);
        self
    }
}

#[test]
fn a_confirmed_message_must_be_processed_or_buried() {
    sent(&[Confirmed]).shows(&[Lost]).singly(&[(0, Processed)]).shows(&[]);
    sent(&[Confirmed]).singly(&[(0, Rejected)]).shows(&[Lost]).singly(&[(0, Buried)]).shows(&[]);
    sent(&[Confirmed]).singly(&[(0, Deferred)]).shows(&[Lost]);
    sent(&[Confirmed]).singly(&[(0, Dropped)]).fault(Fault::KillClients, SENT).shows(&[Lost]);
}

#[test]
fn an_unanswered_message_may_come_or_not() {
    sent(&[Unknown, Unknown]).singly(&[(1, Processed)]).shows(&[]);
}

#[test]
fn a_refused_or_unsent_message_must_not_come() {
    sent(&[Refused]).shows(&[]).singly(&[(0, Processed)]).shows(&[Phantom]);
    sent(&[]).singly(&[(7, Buried)]).shows(&[Phantom]);
    sent(&[Unknown]).send(0, Refused).singly(&[(0, Processed)]).shows(&[]);
}

#[test]
fn wrong_bytes_and_a_shrinking_upload_are_violations() {
    sent(&[Unknown]).singly(&[(0, Act::Garbled)]).shows(&[Violation::Garbled]);
    sent(&[Unknown]).singly(&[(0, Shrunk)]).shows(&[UploadShrank]);
}

#[test]
fn only_a_rejected_message_may_be_buried_and_once() {
    sent(&[Confirmed]).singly(&[(0, Buried)]).shows(&[WronglyBuried]);
    let twice = sent(&[Confirmed]).singly(&[(0, Rejected), (0, Buried), (0, Buried)]);
    twice.shows(&[Repeated]).fault(Fault::KillServer, SENT).shows(&[]);
}

#[test]
fn a_repeat_needs_a_break_in_the_life_of_its_message() {
    let twice = sent(&[Confirmed]).singly(&[(0, Processed), (0, Processed)]).shows(&[Repeated]);
    twice.clone().fault(Fault::KillServer, SENT - AFTERMATH - 1).shows(&[Repeated]);
    twice.clone().fault(Fault::KillServer, SEEN + 1).shows(&[Repeated]);
    twice.clone().fault(Fault::PauseServer, SENT).shows(&[Repeated]);
    twice.fault(Fault::KillServer, SENT).shows(&[]);
    sent(&[Confirmed]).singly(&[(0, Deferred), (0, Processed)]).shows(&[]);
}

#[test]
fn each_further_send_explains_one_repeat() {
    let twice = sent(&[Unknown]).send(0, Confirmed).singly(&[(0, Processed), (0, Processed)]);
    twice.shows(&[]).singly(&[(0, Processed)]).shows(&[Repeated]);
}

#[test]
fn a_settled_message_returns_only_after_the_faults_that_its_broker_names() {
    let case = sent(&[Confirmed]).singly(&[(0, Processed), (0, Settled), (0, Processed)]);
    let case = case.fault(Fault::KillServer, SENT).shows(&[Repeated]);
    let case = case.promising(|promise| promise.revived_by = &[Fault::KillBroker]);
    case.shows(&[Repeated]).fault(Fault::KillBroker, SENT).shows(&[]);
}

#[test]
fn nothing_excuses_a_second_effect_under_duplicate_detection() {
    let case = sent(&[Confirmed]).send(0, Confirmed).fault(Fault::KillServer, SENT);
    let case = case.promising(|promise| promise.once = true);
    let once = case.singly(&[(0, Dropped), (0, Processed)]).shows(&[]);
    once.singly(&[(0, Processed)]).shows(&[Repeated]);
}

#[test]
fn order_holds_among_the_confirmed_messages_of_a_lane() {
    let serial = |answers| sent(answers).promising(|promise| promise.lanes = 1);
    let swapped = [(1, Processed), (0, Processed)];
    serial(&[Unknown, Confirmed]).singly(&swapped).shows(&[]);
    serial(&[Confirmed; 2]).batch(&swapped).shows(&[Overtook]);
    let case = serial(&[Confirmed; 2]).singly(&swapped).fault(Fault::CutLink, SENT);
    case.clone().shows(&[Overtook]).promising(|promise| promise.lanes = 2).shows(&[]);
    case.promising(|promise| promise.reordered_by = &[Fault::CutLink]).shows(&[]);
}

#[test]
fn only_its_own_batch_may_pass_a_message_that_awaits_a_retry() {
    let serial = sent(&[Confirmed; 2]).promising(|promise| promise.lanes = 1);
    let passing = [(0, Deferred), (1, Processed)];
    serial.clone().batch(&passing).singly(&[(0, Processed)]).shows(&[]);
    serial.singly(&passing).singly(&[(0, Processed)]).shows(&[Overtook]);
}

#[test]
fn a_body_may_remain_only_in_a_shared_store_and_after_a_break() {
    let mut case = sent(&[]);
    case.history.left_over = 1;
    case.clone().fault(Fault::KillServer, SENT).shows(&[Orphaned]);
    let shared = case.promising(|promise| promise.body_stranded_by = &[Fault::KillServer]);
    shared.shows(&[Orphaned]).fault(Fault::KillServer, SENT).shows(&[]);
}

#[test]
fn one_loss_among_a_million_is_named_from_a_small_history() {
    let mut history = History::default();
    history.sent.push(Sent { numbers: 0..1_000_000, answer: Confirmed, began: 0 });
    for number in (0..1_000_000).filter(|number| *number != 654_321) {
        history.see(number, Processed, number / 1000, 0);
    }
    assert_eq!(history.seen.len(), 1001);
    let verdict = judge(&history, &[], Promise::default());
    assert_eq!(Vec::from_iter(verdict.violations), [(Lost, (1, 654_321))]);
}
