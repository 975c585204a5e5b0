//! Refusing a data directory of a newer format, before any store recovers or cleans up.

use std::{fs, path::Path};

use crate::{
    body::Directory,
    error::{Error, Reason, Result},
    provider::{embedded::Embedded, source},
    state::Local,
};

/// Checks every store in a data directory or an agent's own, configured or not. It only reads.
pub fn check(dir: &Path) -> Result<()> {
    let failed =
        |cause| Error::io(Reason::StoreUnavailable, format!("read {}", dir.display()), &cause);
    if !dir.is_dir() {
        return Ok(());
    }
    for entry in fs::read_dir(dir).map_err(failed)? {
        let entry = entry.map_err(failed)?;
        let path = entry.path();
        match &*entry.file_name().to_string_lossy() {
            _ if !path.is_dir() => {}
            "broker" => Embedded::check_format(&path)?,
            "bodies" => Directory::check_format(&path)?,
            "state" => Local::check_format(&path)?,
            name if name.starts_with("source-") => source::check_format(&path)?,
            name if name.starts_with("forward-") => check(&path)?,
            _ => {}
        }
    }
    Ok(())
}
