//! The records of bodies and uploads: a protobuf message and its little-endian CRC32C.

use bytes::Bytes;
use prost_types::Timestamp;

use super::{Bodies, BodyStore, Extent, Key, Shelf, lost};
use crate::error::{Reason, Result};

#[derive(Clone, Copy, Debug, PartialEq, Eq, prost::Enumeration)]
pub(super) enum Stage {
    Growing = 0,
    Complete = 1,
    Aborted = 2,
}

/// The durable part of a body, and whether more will come.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) struct Progress {
    pub extent: Extent,
    pub stage: Stage,
}

#[derive(Clone, PartialEq, prost::Message)]
pub(super) struct BodyRecord {
    #[prost(message, required, tag = "1")]
    extent: Extent,
    #[prost(enumeration = "Stage", tag = "2")]
    stage: i32,
    /// The key of its upload, if that can resume.
    #[prost(string, tag = "3")]
    upload: String,
    #[prost(int64, tag = "4")]
    pub used_millis: i64,
}

impl BodyRecord {
    pub fn new(progress: Progress, upload: Option<Key>, used_millis: i64) -> Self {
        let upload = upload.map(|key| key.to_string()).unwrap_or_default();
        Self { extent: progress.extent, stage: progress.stage.into(), upload, used_millis }
    }

    pub fn progress(&self) -> Progress {
        Progress { extent: self.extent, stage: self.stage() }
    }
}

/// Whether an upload's message has reached the broker.
#[derive(Clone, Copy, Debug, PartialEq, Eq, prost::Enumeration)]
pub(super) enum Publication {
    Unsent = 0,
    InDoubt = 1,
    Sent = 2,
}

#[derive(Clone, PartialEq, prost::Message)]
pub(super) struct UploadRecord {
    #[prost(string, tag = "1")]
    pub body: String,
    /// A digest of the Open frame, which a resuming one must match.
    #[prost(string, tag = "2")]
    pub fingerprint: String,
    #[prost(string, tag = "3")]
    pub message_id: String,
    #[prost(message, optional, tag = "4")]
    pub send_time: Option<Timestamp>,
    #[prost(bool, tag = "5")]
    pub live: bool,
    #[prost(enumeration = "Publication", tag = "6")]
    pub publication: i32,
    /// The whole body, once Finish is accepted. It outlasts the body's own record.
    #[prost(message, optional, tag = "7")]
    pub whole: Option<Extent>,
    #[prost(int64, tag = "8")]
    pub used_millis: i64,
}

impl UploadRecord {
    pub fn body(&self) -> Result<Key> {
        Key::parse(&self.body).ok_or_else(|| lost("has a malformed record"))
    }

    /// The whole body, if its message is confirmed too.
    pub fn finished(&self) -> Option<Extent> {
        self.whole.filter(|_| self.publication() == Publication::Sent)
    }
}

pub(super) trait Record: prost::Message + Default {
    const SHELF: Shelf;
}

impl Record for BodyRecord {
    const SHELF: Shelf = Shelf::Bodies;
}

impl Record for UploadRecord {
    const SHELF: Shelf = Shelf::Uploads;
}

pub(super) fn seal(content: &impl prost::Message) -> Bytes {
    let mut bytes = content.encode_to_vec();
    bytes.extend(Extent::of(&bytes).crc32c.to_le_bytes());
    bytes.into()
}

/// `None` if it is damaged.
pub(super) fn unseal<M: prost::Message + Default>(bytes: &[u8]) -> Option<M> {
    let (content, sum) = bytes.split_last_chunk()?;
    let intact = !content.is_empty() && Extent::of(content).crc32c.to_le_bytes() == *sum;
    intact.then(|| M::decode(content).ok())?
}

impl dyn BodyStore {
    pub(super) async fn save<R: Record>(&self, key: Key, record: &R) -> Result<()> {
        self.put_record(R::SHELF, key, seal(record)).await
    }

    /// A damaged record is `BodyLost`.
    pub(super) async fn load<R: Record>(&self, key: Key) -> Result<Option<R>> {
        let bytes = self.get_record(R::SHELF, key).await?;
        bytes.map(|bytes| unseal(&bytes).ok_or_else(|| lost("has a damaged record"))).transpose()
    }

    /// A damaged record counts as none.
    pub(super) async fn load_intact<R: Record>(&self, key: Key) -> Result<Option<R>> {
        match self.load(key).await {
            Err(error) if error.reason() == Reason::BodyLost => {
                let shelf = R::SHELF.name();
                tracing::error!(shelf, %key, "a damaged record in the body store counts as none");
                Ok(None)
            }
            other => other,
        }
    }
}

impl Bodies {
    /// The upload that wrote a body, while it lasts.
    pub(super) async fn upload_of(
        &self,
        body: Key,
        record: &BodyRecord,
    ) -> Result<Option<(Key, UploadRecord)>> {
        let Some(key) = Key::parse(&record.upload) else {
            return Ok(None);
        };
        let upload = self.store.load_intact::<UploadRecord>(key).await?;
        Ok(upload.filter(|upload| Key::parse(&upload.body) == Some(body)).map(|found| (key, found)))
    }
}
