use std::sync::{
    LazyLock,
    atomic::{AtomicU64, Ordering},
};

use super::time;

/// Starts with the time, so that ids sort by age and a history's index grows at its end.
static PREFIX: LazyLock<String> =
    LazyLock::new(|| format!("{:011x}{:09x}-", time::now_millis(), rand::random::<u64>() >> 28));
static NEXT: AtomicU64 = AtomicU64::new(0);

/// An id that no other message of any server has.
pub fn new_message_id() -> String {
    const DIGITS: usize = 11;
    let number = NEXT.fetch_add(1, Ordering::Relaxed);
    let mut id = String::with_capacity(PREFIX.len() + DIGITS);
    id.push_str(&PREFIX);
    id.extend(
        (0..DIGITS)
            .rev()
            .map(|place| char::from(b"0123456789abcdef"[(number >> (4 * place)) as usize & 15])),
    );
    id
}

/// 32 hexadecimal digits that nobody can guess.
pub fn random_token() -> String {
    format!("{:032x}", rand::random::<u128>())
}
