//! Counting responses against the byte budget until the transport has written them.

use bytes::Bytes;
use http_body_util::BodyExt;
use tonic::body::Body;

use crate::budget::{Budget, Charge};

/// Smaller frames are bounded by the transport's own buffer.
const LEAST_COUNTED: usize = 16 << 10;

struct Counted {
    data: Bytes,
    _charge: Charge,
}

impl AsRef<[u8]> for Counted {
    fn as_ref(&self) -> &[u8] {
        &self.data
    }
}

/// What stalled clients leave unread then shrinks everybody's frames, instead of growing memory.
pub fn meter(response: http::Response<Body>, budget: Budget) -> http::Response<Body> {
    let count = move |data: Bytes| {
        if data.len() < LEAST_COUNTED {
            return data;
        }
        let mut charge = budget.charge();
        charge.set(data.len());
        Bytes::from_owner(Counted { data, _charge: charge })
    };
    response.map(|body| Body::new(body.map_frame(move |frame| frame.map_data(&count))))
}
