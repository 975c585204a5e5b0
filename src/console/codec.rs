//! Any message of the API, as JSON on one side and as protobuf on the other.

use prost::Message as _;
use prost_reflect::{DynamicMessage, MessageDescriptor, SerializeOptions};
use serde::{Serialize, Serializer};
use tonic::{
    Status,
    codec::{Codec, DecodeBuf, Decoder, EncodeBuf, Encoder},
};

use crate::error::{Reason, Result};

/// Protobuf's JSON mapping, with the protos' field names and with zeros written out.
pub struct Document(pub DynamicMessage);

/// Sends any request, and reads responses of this type.
#[derive(Clone)]
pub struct Expecting(pub MessageDescriptor);

impl Document {
    pub fn parse(descriptor: MessageDescriptor, json: &[u8]) -> Result<Self> {
        let mut source = serde_json::Deserializer::from_slice(json);
        let parsed = DynamicMessage::deserialize(descriptor.clone(), &mut source);
        parsed.and_then(|message| source.end().map(|()| Self(message))).map_err(|cause| {
            Reason::InvalidArgument.because(format!("not a {} in JSON: {cause}", descriptor.name()))
        })
    }
}

impl Serialize for Document {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let options = SerializeOptions::new().use_proto_field_name(true).skip_default_fields(false);
        self.0.serialize_with_options(serializer, &options)
    }
}

impl Codec for Expecting {
    type Encode = Document;
    type Decode = Document;
    type Encoder = Self;
    type Decoder = Self;

    fn encoder(&mut self) -> Self {
        self.clone()
    }

    fn decoder(&mut self) -> Self {
        self.clone()
    }
}

impl Encoder for Expecting {
    type Item = Document;
    type Error = Status;

    fn encode(&mut self, item: Document, buffer: &mut EncodeBuf<'_>) -> Result<(), Status> {
        item.0.encode(buffer).map_err(|cause| Status::internal(cause.to_string()))
    }
}

impl Decoder for Expecting {
    type Item = Document;
    type Error = Status;

    fn decode(&mut self, buffer: &mut DecodeBuf<'_>) -> Result<Option<Document>, Status> {
        let message = DynamicMessage::decode(self.0.clone(), buffer);
        Ok(Some(Document(message.map_err(|cause| Status::internal(cause.to_string()))?)))
    }
}
