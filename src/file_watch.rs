//! Noticing that files have changed.
//!
//! It reads them by their paths and compares the content, so it sees an edit, a rename and the
//! swapped symbolic link of a Kubernetes volume alike.

use std::{path::PathBuf, time::Duration};

use sha2::{Digest, Sha256};
use tokio::time::sleep;

use crate::error::Result;

const PERIOD: Duration = Duration::from_secs(1);
/// A change counts once the files have stayed the same for this long.
const SETTLING: Duration = Duration::from_millis(100);

/// For small files.
pub struct FileWatch {
    paths: Box<dyn Fn() -> Vec<PathBuf> + Send + Sync>,
    seen: Contents,
}

/// A digest of each file that can be read.
type Contents = Vec<Option<[u8; 32]>>;

impl FileWatch {
    /// Make it before the files are first used, so that no change is missed. `paths` is asked
    /// at each look.
    pub async fn new(paths: impl Fn() -> Vec<PathBuf> + Send + Sync + 'static) -> Self {
        let mut watch = Self { paths: Box::new(paths), seen: Vec::new() };
        watch.seen = watch.look().await;
        watch
    }

    /// Waits until a file has changed, come or gone since the last return. Cancel-safe.
    pub async fn changed(&mut self) {
        loop {
            sleep(PERIOD).await;
            let found = self.look().await;
            if found != self.seen {
                sleep(SETTLING).await;
                if self.look().await == found {
                    self.seen = found;
                    return;
                }
            }
        }
    }

    /// Calls `reload` after each change, and logs how it went. If it fails, it must keep `what`
    /// as it was.
    pub async fn follow(mut self, what: &str, reload: impl Fn() -> Result<()>) {
        loop {
            self.changed().await;
            match reload() {
                Ok(()) => tracing::info!("reloaded {what}"),
                Err(cause) => tracing::error!(%cause, "cannot reload {what}; keeping the old"),
            }
        }
    }

    async fn look(&self) -> Contents {
        let mut contents = Vec::new();
        for path in (self.paths)() {
            let content = tokio::fs::read(path).await.ok();
            contents.push(content.map(|content| Sha256::digest(content).into()));
        }
        contents
    }
}
