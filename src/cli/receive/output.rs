//! Where received messages go: a stream that only grows, or one file that appears when whole.

use std::{io, os::fd::AsFd, path::Path};

use tokio::{fs::File, io::AsyncSeekExt};

use super::{
    Args,
    partial::{Earlier, Partial, sync_directory_of},
};
use crate::{
    cli::{
        download::Position,
        failure::{Context, Result},
        framing::{Framer, Framing, headers_json},
        terminal::{print, written},
    },
    proto::Delivery,
};

/// Nothing here is cancel-safe.
pub struct Output {
    framer: Framer<File>,
    /// It is a regular file, which can be synced.
    on_disk: bool,
    partial: Option<Partial>,
    /// With one file, the flags apply outside its bytes: the newline is added last, and the JSON
    /// goes to standard output.
    framing: Framing,
    delivery: Delivery,
}

impl Output {
    /// Also returns what an earlier run had written to the same file.
    pub async fn open(args: &Args) -> Result<(Self, Option<Earlier>)> {
        let (mut partial, mut earlier) = (None, None);
        let file = match args.output.as_deref().filter(|path| *path != "-") {
            None => io::stdout().as_fd().try_clone_to_owned().context("write the output")?.into(),
            Some(path) if args.wanted() == 1 && is_replaceable(path) => {
                let Args { destination, consumer, connection, selector, durable, .. } = args;
                let origin =
                    format!("{:?}", (destination, consumer, connection, selector, durable));
                let (opened, file) = Partial::open(path, origin)?;
                earlier = opened.earlier(&file)?;
                partial = Some(opened);
                file
            }
            Some(path) => {
                let file = std::fs::File::options().append(true).create(true).open(path);
                let file = file.context(format_args!("write {}", path.display()))?;
                if path.is_file() && !path.is_symlink() {
                    sync_directory_of(path)?;
                }
                file
            }
        };
        let on_disk = file.metadata().context("write the output")?.is_file();
        let framing = Framing { json: args.framing.json && partial.is_none(), ..args.framing };
        let framer = Framer::new(framing, File::from_std(file));
        let delivery = Delivery::default();
        let mut output = Self { framer, on_disk, partial, framing: args.framing, delivery };
        if earlier.is_none() {
            output.restart().await?;
        }
        Ok((output, earlier))
    }

    /// Whether a partly written body can be taken back.
    pub fn can_restart(&self) -> bool {
        self.partial.is_some()
    }

    /// Empties a partial file.
    pub async fn restart(&mut self) -> Result<()> {
        let Some(partial) = &self.partial else { return Ok(()) };
        partial.forget();
        self.framer.flush().await?;
        let file = self.framer.output();
        written(file.set_len(0).await)?;
        written(file.rewind().await.map(drop))
    }

    pub async fn write_whole(&mut self, delivery: &Delivery) -> Result<()> {
        if self.partial.is_some() {
            self.delivery = delivery.clone();
        }
        self.framer.write_whole(delivery).await
    }

    pub fn begin(&mut self, delivery: &Delivery) -> Result<()> {
        self.framer.begin(delivery)
    }

    /// Notes which body a partial file holds, for a later run.
    pub fn record(
        &mut self,
        consumer: &str,
        ack_id: &str,
        delivery: &Delivery,
        position: &Position,
    ) -> Result<()> {
        let Some(partial) = &self.partial else { return Ok(()) };
        self.delivery = delivery.clone();
        partial.record(consumer, ack_id, position)
    }

    /// Holds nothing back, since the reader may be following a live message.
    pub async fn write(&mut self, bytes: &[u8]) -> Result<()> {
        self.framer.write(bytes).await?;
        self.framer.flush().await
    }

    pub async fn end(&mut self) -> Result<()> {
        self.framer.end().await
    }

    /// Makes all that is written as safe as the output allows. Only then may it be acknowledged.
    pub async fn commit(&mut self) -> Result<()> {
        self.framer.flush().await?;
        if self.on_disk {
            written(self.framer.output().sync_data().await)?;
        }
        let Some(partial) = &mut self.partial else { return Ok(()) };
        partial.publish()?;
        if self.framing.json { print(headers_json(&self.delivery)? + "\n") } else { Ok(()) }
    }

    /// No later run needs to finish what is committed.
    pub fn settled(&self) {
        if let Some(partial) = &self.partial {
            partial.forget();
        }
    }
}

/// A device, a pipe or a link such as `/dev/stdout` is written to, never renamed over.
fn is_replaceable(path: &Path) -> bool {
    match path.metadata() {
        Ok(metadata) => metadata.is_file() && !path.starts_with("/dev/fd") && path != "/dev/stdout",
        Err(_) => !path.as_os_str().as_encoded_bytes().ends_with(b"/"),
    }
}
