use prost::Message as _;

use super::{Message, Scalar, Value};

pub(super) const PROPERTY: &str = "triggerd_body";

/// Stands in for a body that is kept in a body store. It travels in a reserved property, so
/// providers need not know of it and clients cannot supply one.
#[derive(Clone, PartialEq, prost::Message)]
pub struct Manifest {
    /// [`Manifest::VERSION`] when written by this program; 0 if it could not be decoded.
    #[prost(uint32, tag = "1")]
    pub version: u32,
    /// The store's identity, never its path or URL.
    #[prost(string, tag = "2")]
    pub store: String,
    /// The body's unguessable id in that store.
    #[prost(string, tag = "3")]
    pub body: String,
    /// Unknown for a live upload.
    #[prost(uint64, optional, tag = "4")]
    pub size: Option<u64>,
    /// In a shared store, names the reference that this copy of the message has on the body.
    #[prost(string, tag = "5")]
    pub reference: String,
}

impl Manifest {
    pub const VERSION: u32 = 1;

    /// The manifest that `message` carries. One that cannot be decoded has version 0, so that its
    /// message never passes for one with an empty body.
    pub fn of(message: &Message) -> Option<Self> {
        Some(match message.property(PROPERTY)? {
            Scalar::Bytes(bytes) => Self::decode(bytes).unwrap_or_default(),
            _ => Self::default(),
        })
    }

    /// Replaces the message's body with this manifest.
    pub fn attach(&self, message: &mut Message) {
        message.body = Default::default();
        message.set_property(PROPERTY, Value::BytesValue(self.encode_to_vec().into()));
    }
}
