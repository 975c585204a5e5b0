//! A claimed row as a message.

use bytes::Bytes;
use serde_json::Value as Json;
use tokio_postgres::Row;

use crate::{
    error::{Reason, Result},
    message::{self, MAX_HEADER_BYTES, MAX_INLINE_BODY, Message, Value, time},
    proto::BodyKind,
    provider::source::Item,
};

/// The optional columns that give headers. They may be of any type, and are read as text.
pub const HEADERS: [&str; 6] =
    ["message_id", "correlation_id", "type", "reply_to", "group_id", "content_type"];
pub const MAX_ROW_BYTES: usize = MAX_INLINE_BODY + MAX_HEADER_BYTES;

/// A row's id and size, and its message or what is wrong with it.
type Read = (i64, usize, Result<Item<i64>, String>);

pub fn read(row: &Row, id_prefix: &str) -> Result<Read> {
    read_columns(row, id_prefix)
        .map_err(|cause| Reason::BrokerUnavailable.because(format!("cannot read a row: {cause}")))
}

fn read_columns(row: &Row, id_prefix: &str) -> Result<Read, tokio_postgres::Error> {
    let (id, deliveries, size): (i64, i64, i64) =
        (row.try_get(0)?, row.try_get(1)?, row.try_get(2)?);
    let (size, kind): (_, &str) = (size as usize, row.try_get(5)?);
    let text = |index: usize| row.try_get::<_, Option<String>>(index);
    let usual_type = if kind == "json" { "application/json" } else { "" };
    let mut message = Message {
        send_time: row.try_get::<_, Option<f64>>(3)?.map(|millis| time::timestamp(millis as i64)),
        body: Bytes::copy_from_slice(row.try_get::<_, Option<&[u8]>>(4)?.unwrap_or_default()),
        body_kind: if kind == "bytes" { BodyKind::Unspecified } else { BodyKind::Text }.into(),
        id: text(7)?.filter(|id| !id.is_empty()).unwrap_or_else(|| format!("{id_prefix}{id}")),
        correlation_id: text(8)?.unwrap_or_default(),
        r#type: text(9)?.unwrap_or_default(),
        reply_to: text(10)?.unwrap_or_default(),
        group_id: text(11)?.unwrap_or_default(),
        content_type: text(12)?.unwrap_or_else(|| usual_type.to_owned()),
        ..Default::default()
    };
    let completed = match size > MAX_ROW_BYTES || message.body.len() > MAX_INLINE_BODY {
        true => Err(format!("it has {size} bytes, and a body may have {MAX_INLINE_BODY}")),
        false => complete(&mut message, row.try_get(6)?),
    };
    let delivery_count = deliveries.clamp(1, i32::MAX.into()) as u32;
    Ok((id, size, completed.map(|()| Item { message, delivery_count, receipt: id })))
}

/// Adds the properties, and checks the message as a client's would be.
fn complete(message: &mut Message, properties: Option<&str>) -> Result<(), String> {
    let properties: Option<serde_json::Map<_, _>> =
        serde_json::from_str(properties.unwrap_or("null"))
            .map_err(|_| "properties is not a JSON object, or is nested too deep".to_owned())?;
    for (name, value) in properties.unwrap_or_default() {
        let value = match value {
            Json::Null => continue,
            Json::Bool(truth) => Value::BoolValue(truth),
            Json::String(text) => Value::StringValue(text),
            other => (other.as_i64().map(Value::LongValue))
                .or(other.as_f64().map(Value::DoubleValue))
                .unwrap_or_else(|| Value::StringValue(other.to_string())),
        };
        message.set_property(&name, value);
    }
    message::prepare(message, time::timestamp(time::now_millis())).map_err(|e| e.to_string())
}
