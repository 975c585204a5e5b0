//! What each method's requests may hold.

use std::sync::LazyLock;

use prost::encoding::{DecodeContext, WireType, decode_key, skip_field};
use prost_reflect::{MessageDescriptor, MethodDescriptor};
use rustc_hash::FxHashMap;

use super::{share::SMALL_REQUEST, unreadable};
use crate::{
    error::{Reason, Result},
    message::MAX_REQUEST_BYTES,
    proto,
};

const CARRY_MESSAGES: [&str; 3] = ["ProducerService", "WorkerService", "ForwardService"];
const USUAL_REQUEST_BYTES: usize = 4 << 20;
/// An empty message takes two bytes in a request and hundreds once it is decoded.
const MAX_ITEMS: usize = 65_536;
/// So many properties or strings count as one item.
const SMALL_IN_AN_ITEM: usize = 8;

pub struct Method {
    pub max_bytes: usize,
    pub streams_requests: bool,
    pub takes_one: bool,
    pub answers_once: bool,
    shape: Shape,
}

/// The fields of a message type that are lists or maps, or lead to one.
struct Shape(Vec<Field>);

struct Field {
    number: u32,
    /// What each occurrence counts, in small items.
    cost: usize,
    inside: Shape,
}

/// Health and reflection.
static OTHER: Method = Method {
    max_bytes: SMALL_REQUEST,
    streams_requests: false,
    takes_one: false,
    answers_once: false,
    shape: Shape(Vec::new()),
};

static BY_PATH: LazyLock<FxHashMap<String, Method>> = LazyLock::new(|| {
    let mut methods = FxHashMap::default();
    for service in proto::pool().iter().flat_map(|pool| pool.services()) {
        let path =
            |method: &MethodDescriptor| format!("/{}/{}", service.full_name(), method.name());
        methods.extend(service.methods().map(|method| (path(&method), Method::of(&method))));
    }
    methods
});

impl Method {
    pub fn at(path: &str) -> &'static Self {
        BY_PATH.get(path).unwrap_or(&OTHER)
    }

    fn of(method: &MethodDescriptor) -> Self {
        let large = CARRY_MESSAGES.contains(&method.parent_service().name());
        Self {
            max_bytes: if large { MAX_REQUEST_BYTES } else { USUAL_REQUEST_BYTES },
            streams_requests: method.is_client_streaming(),
            takes_one: !method.is_client_streaming(),
            answers_once: !method.is_server_streaming(),
            shape: Shape::of(&method.input()),
        }
    }

    /// Refuses a request that would take too much memory to decode.
    pub fn check(&self, request: &[u8]) -> Result<()> {
        if request.len() <= 2 * MAX_ITEMS {
            return Ok(());
        }
        let count = self.shape.count(request).ok_or_else(|| unreadable("it is not protobuf"))?;
        if count <= MAX_ITEMS * SMALL_IN_AN_ITEM {
            return Ok(());
        }
        Err(Reason::LimitExceeded.because(format!(
            "the request has over {MAX_ITEMS} items in its lists, where {SMALL_IN_AN_ITEM} \
             properties or ids count as one; send less at once"
        )))
    }
}

impl Shape {
    /// No type of the API contains itself.
    fn of(message: &MessageDescriptor) -> Self {
        let fields = message.fields().map(|field| {
            let inside = field.kind().as_message().map(Self::of);
            let cost = match inside {
                Some(_) if field.is_list() => SMALL_IN_AN_ITEM,
                _ => usize::from(field.is_list() || field.is_map()),
            };
            Field { number: field.number(), cost, inside: inside.unwrap_or(Self(Vec::new())) }
        });
        Self(fields.filter(|field| field.cost > 0 || !field.inside.0.is_empty()).collect())
    }

    fn count(&self, mut bytes: &[u8]) -> Option<usize> {
        let mut count = 0;
        while !bytes.is_empty() && !self.0.is_empty() {
            let (number, wire) = decode_key(&mut bytes).ok()?;
            match self.0.iter().find(|field| field.number == number) {
                Some(field) if wire == WireType::LengthDelimited => {
                    let length = prost::decode_length_delimiter(&mut bytes).ok()?;
                    count += field.cost + field.inside.count(bytes.split_off(..length)?)?;
                }
                _ => skip_field(wire, number, &mut bytes, DecodeContext::default()).ok()?,
            }
        }
        Some(count)
    }
}
