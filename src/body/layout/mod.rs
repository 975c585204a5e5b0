//! A body store that several servers share, over any [`Objects`].
//!
//! | Object | Holds |
//! |---|---|
//! | `identity` | `triggerd-shared-bodies`, the format version and the store's identity |
//! | `bodies/KEY`, `uploads/KEY` | a head, which is replaced only by whoever saw it last |
//! | `parts/KEY/INDEX-WRITER` | a body's [bytes](parts) |

mod parts;

use std::{ops::Range, sync::Arc};

use async_trait::async_trait;
use bytes::Bytes;
use parking_lot::Mutex;

use self::parts::{Map, PartWriter};
use super::{
    Appender, BodyStore, Key, Shelf, Span, incomplete,
    objects::{Objects, Version},
    record::{seal, unseal},
    session::superseded,
};
use crate::error::{Reason, Result};

const IDENTITY: &str = "identity";
const FORMAT: &str = "triggerd-shared-bodies 1 ";

#[derive(Clone, PartialEq, prost::Message)]
struct Head {
    #[prost(bytes = "bytes", tag = "1")]
    record: Bytes,
    /// Makes each writer's heads its own, even where their records are the same.
    #[prost(string, tag = "2")]
    writer: String,
    #[prost(message, optional, tag = "3")]
    map: Option<Map>,
}

/// One [view](BodyStore::view) of the store.
pub(super) struct Layout {
    objects: Arc<dyn Objects>,
    writer: Key,
    /// The head that was last read or written on each shelf.
    seen: Mutex<[Option<(Key, Version)>; 2]>,
    reading: tokio::sync::Mutex<Option<(Key, Map)>>,
    writing: Arc<Mutex<Map>>,
}

fn name(shelf: Shelf, key: Key) -> String {
    format!("{}/{key}", shelf.name())
}

/// Frees the bytes of a body that nobody will write or read again.
pub(super) async fn clear_parts(objects: &dyn Objects, body: Key) -> Result<()> {
    objects.clear(&parts::folder(body)).await
}

impl Layout {
    pub fn new(objects: Arc<dyn Objects>) -> Self {
        Self {
            writing: Arc::new(Mutex::new(Map::new(&*objects))),
            objects,
            writer: Key::random(),
            seen: Mutex::default(),
            reading: Default::default(),
        }
    }

    fn seen(&self, shelf: Shelf, key: Key) -> Option<Version> {
        let seen = self.seen.lock()[shelf as usize].clone();
        seen.filter(|(seen, _)| *seen == key).map(|(_, version)| version)
    }

    /// A damaged head is an empty one.
    async fn head(&self, shelf: Shelf, key: Key) -> Result<Option<(Head, Version)>> {
        let object = self.objects.get(&name(shelf, key)).await?;
        Ok(object.map(|object| (unseal(&object.data).unwrap_or_default(), object.version)))
    }

    /// The head, if nobody has changed it since this view saw it.
    async fn unchanged(&self, shelf: Shelf, key: Key) -> Result<Option<Head>> {
        let (head, version) = self.head(shelf, key).await?.unzip();
        if version == self.seen(shelf, key) { Ok(head) } else { Err(superseded()) }
    }

    async fn make_identity(&self) -> Result<()> {
        // A new one would disown the bodies. If another server has just begun, it has made one.
        if self.list(Shelf::Bodies).await?.is_empty() {
            let text = format!("{FORMAT}{}\n", Key::random());
            self.objects.replace(IDENTITY, text.into(), None).await?;
        }
        Ok(())
    }
}

#[async_trait]
impl BodyStore for Layout {
    async fn identity(&self) -> Result<String> {
        let fault = |text| Reason::StoreUnavailable.because(format!("the body store {text}"));
        self.objects.reach(true).await?;
        let mut found = self.objects.get(IDENTITY).await?;
        if found.is_none() {
            self.make_identity().await?;
            found = self.objects.get(IDENTITY).await?;
        }
        let found =
            found.ok_or_else(|| fault("has bodies but no identity; restore that object"))?;
        let text = String::from_utf8_lossy(&found.data);
        let identity = text.trim_end().strip_prefix(FORMAT).and_then(Key::parse);
        let unknown = || fault("has an unknown format; give it a place of its own");
        identity.map(|key| key.to_string()).ok_or_else(unknown)
    }

    fn view(&self) -> Arc<dyn BodyStore> {
        Arc::new(Self::new(self.objects.clone()))
    }

    async fn append(&self, body: Key, size: u64) -> Result<Box<dyn Appender>> {
        let (objects, seen) = (self.objects.clone(), self.seen(Shelf::Bodies, body).is_some());
        let head = if seen { self.unchanged(Shelf::Bodies, body).await? } else { None };
        let Head { record, map, .. } = head.unwrap_or_default();
        let map = map.unwrap_or_else(|| Map::new(&*objects));
        let map = map.continued(&*objects, body, size, self.writer).await?;
        *self.writing.lock() = map;
        // This fences the earlier writer, and lets a sweep find the parts.
        self.put_record(Shelf::Bodies, body, record).await?;
        Ok(Box::new(PartWriter { objects, body, map: self.writing.clone() }))
    }

    async fn read(&self, body: Key, range: Range<u64>) -> Result<Span> {
        let mut known = self.reading.lock().await;
        let map = match &*known {
            Some((key, map)) if *key == body && map.covers(range.end) => map.clone(),
            _ => {
                let head = self.head(Shelf::Bodies, body).await?;
                let map = head.and_then(|(head, _)| head.map).ok_or_else(incomplete)?;
                *known = Some((body, map.without_tail()));
                map
            }
        };
        drop(known);
        map.read(&*self.objects, body, range).await
    }

    async fn put_record(&self, shelf: Shelf, key: Key, record: Bytes) -> Result<()> {
        let map = (shelf == Shelf::Bodies).then(|| self.writing.lock().trimmed());
        let head = seal(&Head { record, writer: self.writer.to_string(), map });
        let (name, expected) = (name(shelf, key), self.seen(shelf, key));
        let version = match self.objects.replace(&name, head.clone(), expected.as_deref()).await? {
            Some(version) => version,
            // The write may have been repeated, and have met its own first attempt.
            None => {
                let own = self.objects.get(&name).await?.filter(|found| found.data == head);
                own.ok_or_else(superseded)?.version
            }
        };
        self.seen.lock()[shelf as usize] = Some((key, version));
        Ok(())
    }

    async fn get_record(&self, shelf: Shelf, key: Key) -> Result<Option<Bytes>> {
        let (head, version) = self.head(shelf, key).await?.unzip();
        self.seen.lock()[shelf as usize] = version.map(|version| (key, version));
        Ok(head.map(|head| head.record))
    }

    async fn remove(&self, shelf: Shelf, key: Key) -> Result<()> {
        match shelf {
            Shelf::Bodies => clear_parts(&*self.objects, key).await?,
            // S3 has no conditional delete. A writer that slips in here fails at its next record.
            Shelf::Uploads if self.unchanged(shelf, key).await?.is_none() => return Ok(()),
            Shelf::Uploads => {}
        }
        self.objects.delete(&name(shelf, key)).await
    }

    async fn list(&self, shelf: Shelf) -> Result<Vec<Key>> {
        let names = self.objects.list(shelf.name()).await?;
        Ok(names.iter().filter_map(|name| Key::parse(name)).collect())
    }
}
