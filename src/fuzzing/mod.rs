//! Seeded mutation tests of what we parse ourselves.
//!
//! A target is a function of bytes that asserts its invariants, and tells whether its parser took
//! the input. `tests/data/fuzz/NAME.txt` has its seeds, percent-encoded, one to a line.

mod allocation;
mod recovery;
mod targets;

use std::{
    env, fs,
    panic::{AssertUnwindSafe, catch_unwind},
};

use percent_encoding::{AsciiSet, CONTROLS, percent_decode_str, percent_encode};
use rand::{RngExt, SeedableRng, rngs::StdRng, seq::IndexedRandom};

use crate::message::{Message, time::SECONDS};

const MAX_INPUT_BYTES: usize = 4096;
/// Mutants that the parser took are mutated further, which leads deeper than the seeds alone.
const MUTANTS_KEPT: usize = 200;
const ESCAPED: &AsciiSet = &CONTROLS.add(b'%');
const ODD_BYTES: &[u8] = b"\x00\x01\x7f\x80\xff\n\r '\"%(9-";

/// Runs `target` on its seeds and on mutants of them. No run may hold over `most_bytes` of memory.
pub fn run(name: &str, cases: u64, most_bytes: usize, mut target: impl FnMut(&[u8]) -> bool) {
    let setting = |name| env::var(name).ok().map(|text| text.parse::<u64>().unwrap());
    let cases = cases * setting("TRIGGERD_FUZZ_SCALE").unwrap_or(1);
    let mut random = StdRng::seed_from_u64(setting("TRIGGERD_FUZZ_SEED").unwrap_or(7420));
    let path = format!("{}/tests/data/fuzz/{name}.txt", env!("CARGO_MANIFEST_DIR"));
    let corpus = fs::read_to_string(path).unwrap();
    let mut pool: Vec<Vec<u8>> = corpus.lines().map(|l| percent_decode_str(l).collect()).collect();
    let (seeds, mut taken, mut peak) = (pool.len(), 0, 0);
    for case in 0..seeds + cases as usize {
        let input = if case < seeds { pool[case].clone() } else { mutant(&pool, &mut random) };
        let attempt = || catch_unwind(AssertUnwindSafe(|| target(&input)));
        let (outcome, bytes) = allocation::peak_of(attempt);
        let shown = percent_encode(&input, ESCAPED);
        let took = outcome.unwrap_or_else(|_| panic!("add this line to {name}.txt:\n{shown}"));
        assert!(bytes <= most_bytes, "{bytes} bytes of memory for this line:\n{shown}");
        (taken, peak) = (taken + usize::from(took), peak.max(bytes));
        match pool.len() - seeds {
            _ if !took => {}
            MUTANTS_KEPT => pool[seeds + random.random_range(0..MUTANTS_KEPT)] = input,
            _ => pool.push(input),
        }
    }
    println!("{name}: {cases} mutants, {taken} inputs taken, {peak} bytes at the peak");
    assert!(taken > seeds, "the mutants of {name} reach nothing");
}

/// A size of piece to feed `input` in, which follows from it.
pub fn step(input: &[u8]) -> usize {
    1 + crc_fast::crc32_iscsi(input) as usize % 11
}

/// Clients' protobuf libraries fail on a time outside the years 1 to 9999.
pub fn assert_times_are_valid(message: &Message) {
    for time in [message.send_time, message.expire_time, message.delivery_time].iter().flatten() {
        assert!(SECONDS.contains(&time.seconds), "{time:?}");
    }
}

fn mutant(pool: &[Vec<u8>], random: &mut StdRng) -> Vec<u8> {
    // The seeds come first, and get half the turns so that the pool cannot drift off.
    let seeds = if random.random() { pool.len() } else { pool.len().saturating_sub(MUTANTS_KEPT) };
    let parents = if seeds == 0 { pool } else { &pool[..seeds] };
    let mut bytes = parents.choose(random).unwrap().clone();
    for _ in 0..random.random_range(1..4) {
        let mut span = |length: usize| {
            let start = random.random_range(0..=length);
            start..length.min(start + random.random_range(1..12))
        };
        let other = pool.get(span(pool.len()).start).unwrap_or(&pool[0]);
        let (own, foreign) = (span(bytes.len()), &other[span(other.len())]);
        let one = own.start..own.end.min(own.start + 1);
        let (place, new) = match random.random_range(0..8) {
            0 => (
                one.clone(),
                bytes[one].iter().map(|b| b ^ 1 << random.random_range(0..8)).collect(),
            ),
            1 => (one, vec![random.random()]),
            2 => (one, vec![*ODD_BYTES.choose(random).unwrap()]),
            3 => (own, Vec::new()),
            4 => (own, foreign.to_vec()),
            5 => (own.start..own.start, foreign.to_vec()),
            6 => (own.clone(), bytes[own].repeat(1 << random.random_range(1..8))),
            _ => (own.start..bytes.len(), Vec::new()),
        };
        bytes.splice(place, new);
    }
    bytes.truncate(MAX_INPUT_BYTES);
    bytes
}

#[test]
#[should_panic(expected = "bytes of memory")]
fn a_target_that_takes_too_much_memory_fails() {
    run("json", 0, 1000, |input| std::hint::black_box(input.repeat(1000)).is_empty());
}

#[test]
#[should_panic(expected = "add this line")]
fn a_fault_that_only_a_mutant_reaches_is_found() {
    run("json", 1000, usize::MAX, |input| str::from_utf8(input).map(|_| true).unwrap());
}
