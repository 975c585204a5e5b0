use crate::error::{Reason, Result, quote};

const MAX_NAME_BYTES: usize = 128;
/// Leaves room for a name derived from a trigger's.
const MAX_SUBSCRIPTION_NAME_BYTES: usize = 160;

/// Checks the name of a trigger, consumer, service, package or connection.
pub fn check_name(name: &str) -> Result<()> {
    check(name, MAX_NAME_BYTES)
}

pub fn check_subscription_name(name: &str) -> Result<()> {
    check(name, MAX_SUBSCRIPTION_NAME_BYTES)
}

fn check(name: &str, limit: usize) -> Result<()> {
    let allowed = |c: char| c.is_alphanumeric() || "._:-".contains(c);
    let fault = if name.is_empty() {
        "a name is required".to_owned()
    } else if name.len() > limit {
        format!("{} is too long", quote(name))
    } else if let Some(bad) = name.chars().find(|&c| !allowed(c)) {
        format!("{} contains {bad:?}", quote(name))
    } else {
        return Ok(());
    };
    Err(Reason::InvalidArgument
        .because(format!("{fault}; use up to {limit} letters, digits and . _ : -")))
}
