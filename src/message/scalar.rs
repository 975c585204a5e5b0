//! A property's value, read in place.

use prost::encoding::decode_varint;

use super::Value;

/// A [`Value`] that borrows its text or bytes.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Scalar<'a> {
    Text(&'a str),
    Bytes(&'a [u8]),
    Bool(bool),
    Byte(i32),
    Short(i32),
    Int(i32),
    Long(i64),
    Float(f32),
    Double(f64),
}

impl<'a> Scalar<'a> {
    /// Reads an encoded `PropertyValue` that has one field and nothing else.
    pub(super) fn decode(encoded: &'a [u8]) -> Option<Self> {
        let (&key, rest) = encoded.split_first()?;
        let number = || {
            let mut rest = rest;
            decode_varint(&mut rest).ok().filter(|_| rest.is_empty())
        };
        let content = || split_delimited(rest).filter(|(_, rest)| rest.is_empty()).map(|it| it.0);
        // The field's number, and its wire type.
        Some(match (key >> 3, key & 7) {
            (1, 2) => Self::Text(str::from_utf8(content()?).ok()?),
            (2, 0) => Self::Bool(number()? != 0),
            (3, 0) => Self::Int(number()? as i32),
            (4, 0) => Self::Long(number()? as i64),
            (5, 1) => Self::Double(f64::from_le_bytes(rest.try_into().ok()?)),
            (6, 2) => Self::Bytes(content()?),
            (7, 0) => Self::Byte(number()? as i32),
            (8, 0) => Self::Short(number()? as i32),
            (9, 5) => Self::Float(f32::from_le_bytes(rest.try_into().ok()?)),
            _ => return None,
        })
    }
}

impl From<Scalar<'_>> for Value {
    fn from(scalar: Scalar<'_>) -> Self {
        match scalar {
            Scalar::Text(text) => Self::StringValue(text.to_owned()),
            Scalar::Bytes(bytes) => Self::BytesValue(bytes.to_vec().into()),
            Scalar::Bool(truth) => Self::BoolValue(truth),
            Scalar::Byte(n) => Self::ByteValue(n),
            Scalar::Short(n) => Self::ShortValue(n),
            Scalar::Int(n) => Self::IntValue(n),
            Scalar::Long(n) => Self::LongValue(n),
            Scalar::Float(n) => Self::FloatValue(n),
            Scalar::Double(n) => Self::DoubleValue(n),
        }
    }
}

/// The bytes that a leading length covers, and those after them.
#[inline]
pub(super) fn split_delimited(mut bytes: &[u8]) -> Option<(&[u8], &[u8])> {
    let length = decode_varint(&mut bytes).ok()?;
    bytes.split_at_checked(length.try_into().ok()?)
}
