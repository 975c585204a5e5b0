//! A server whose connection `files` is a source in a directory of its own.

use std::{
    fs::{self, File},
    io::Write,
    ops::{Deref, DerefMut},
    path::PathBuf,
};

use tempfile::TempDir;
use triggerd::proto::*;

use crate::{
    harness::*,
    trigger_rig::{NAME, Rig, SERVICE},
};

pub const EMBEDDED: &str = "{url: 'embedded://'}";
pub const LOG: &str = "app.log";

pub struct Files {
    rig: Rig,
    pub home: TempDir,
}

impl Files {
    /// `connection` has DIR in place of the directory.
    pub async fn start(connection: &str, default: &str) -> Self {
        let home = TempDir::new().unwrap();
        let files = connection.replace("DIR", &home.path().display().to_string());
        let config = format!("connections: {{default: {default}, files: {files}}}");
        Self { rig: Rig(Server::with_config(&config).await), home }
    }

    pub fn path(&self, name: impl AsRef<std::path::Path>) -> PathBuf {
        self.home.path().join(name)
    }

    pub fn append(&self, name: &str, data: impl AsRef<[u8]>) {
        let mut file = File::options().create(true).append(true).open(self.path(name)).unwrap();
        file.write_all(data.as_ref()).unwrap();
    }

    /// Makes a whole file appear at once.
    pub fn put(&self, name: impl AsRef<std::path::Path>, data: impl AsRef<[u8]>) {
        fs::write(self.path(".new"), data).unwrap();
        fs::rename(self.path(".new"), self.path(name)).unwrap();
    }

    pub async fn consume(&self, name: &str, destination: &str) {
        let definition = Consumer { connection: "files".into(), ..consumer(name, destination) };
        self.create_consumer(definition).await.unwrap();
    }

    /// Waits until the consumer has had `count` messages.
    pub async fn take(&self, consumer: &str, count: usize) -> Vec<Delivery> {
        let mut taken = Vec::new();
        eventually(async || {
            taken.extend(self.receive(consumer, (count - taken.len()).min(10_000) as u32).await);
            (taken.len() == count).then_some(())
        })
        .await;
        taken
    }
}

pub fn watching(destinations: &[&str]) -> Trigger {
    Trigger { connection: "files".into(), ..trigger(NAME, destinations, SERVICE) }
}

pub fn headers(delivery: &Delivery) -> &Message {
    delivery.message.as_ref().unwrap()
}

impl Deref for Files {
    type Target = Rig;

    fn deref(&self) -> &Rig {
        &self.rig
    }
}

impl DerefMut for Files {
    fn deref_mut(&mut self) -> &mut Rig {
        &mut self.rig
    }
}
