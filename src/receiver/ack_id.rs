use std::str::FromStr;

use crate::error::{Error, Reason, Result, quote};

/// Names a delivery: who lent it, and its number there.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct AckId {
    pub lender: Lender,
    pub number: u64,
}

/// One run of a consumer or trigger. It is random, so an id from before a restart names nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Lender([u8; Lender::LENGTH]);

impl Lender {
    const LENGTH: usize = 12;
    const CONSUMER: u8 = b'c';
    const TRIGGER: u8 = b't';

    pub fn consumer() -> Self {
        Self::new(Self::CONSUMER)
    }

    pub fn trigger() -> Self {
        Self::new(Self::TRIGGER)
    }

    fn new(kind: u8) -> Self {
        let mut text = std::array::from_fn(|_| rand::random_range(b'a'..=b'z'));
        text[0] = kind;
        Self(text)
    }

    pub fn is_trigger(&self) -> bool {
        self.0[0] == Self::TRIGGER
    }

    /// The `ack_id` of its delivery with this number.
    pub fn ack_id(&self, number: u64) -> String {
        let mut digits = itoa::Buffer::new();
        let lender = std::str::from_utf8(&self.0).unwrap_or_default();
        [lender, ".", digits.format(number)].concat()
    }
}

impl FromStr for AckId {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let parse = || {
            let (lender, rest) = text.split_at_checked(Lender::LENGTH)?;
            let number = rest.strip_prefix('.')?.parse().ok()?;
            Some(Self { lender: Lender(lender.as_bytes().try_into().ok()?), number })
        };
        parse().ok_or_else(|| {
            let message = format!("{} is not an ack id; pass a delivery's ack_id", quote(text));
            Reason::InvalidArgument.because(message)
        })
    }
}

/// The error for a delivery that is no longer the caller's.
pub fn stale() -> Error {
    Reason::StaleAckId.because(
        "the delivery is no longer held: it was settled or released, or outlived its lease or the \
         server; if it was not acknowledged, the message comes again with a new ack_id",
    )
}
