//! Names for brokers that take only some characters.

use sha2::{Digest, Sha256};

/// `name` itself if the broker takes it, so that what exists there can be named. Otherwise a
/// readable stand-in that no other name gets. The broker must take `_` and hexadecimal digits.
pub fn fit(name: &str, max_bytes: usize, takes: impl Fn(char) -> bool) -> String {
    if name.len() <= max_bytes && name.chars().all(&takes) {
        return name.to_owned();
    }
    let hash = Sha256::digest(name)[..8].iter().fold(0, |hash, &byte| hash << 8 | u64::from(byte));
    let readable: String = name.chars().map(|c| if takes(c) { c } else { '_' }).collect();
    format!("{}_{hash:016x}", crate::error::clip(&readable, max_bytes - 17))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_that_differ_stay_apart_and_within_the_limit() {
        let fit = |name: &str| fit(name, 30, |c| c.is_ascii_alphanumeric() || c == '_');
        assert_eq!(fit("a_b"), "a_b");
        let (long, longer) = ("x".repeat(40), "x".repeat(41));
        let mut all = ["a_b", "a:b", "aüb", &long, &longer].map(fit).to_vec();
        assert!(all.iter().all(|name| name.len() <= 30 && name.is_ascii()), "{all:?}");
        all.sort();
        all.dedup();
        assert_eq!(all.len(), 5);
    }
}
