use crate::error::{Reason, Result, quote};

const MAX_NAME_BYTES: usize = 128;

/// Checks the name of a trigger, consumer, service, package or connection.
pub fn check_name(name: &str) -> Result<()> {
    let allowed = |c: char| c.is_alphanumeric() || "._:-".contains(c);
    let fault = if name.is_empty() {
        "a name is required".to_owned()
    } else if name.len() > MAX_NAME_BYTES {
        format!("{} is too long", quote(name))
    } else if let Some(bad) = name.chars().find(|&c| !allowed(c)) {
        format!("{} contains {bad:?}", quote(name))
    } else {
        return Ok(());
    };
    Err(Reason::InvalidArgument
        .because(format!("{fault}; use up to {MAX_NAME_BYTES} letters, digits and . _ : -")))
}
