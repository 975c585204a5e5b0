//! The API's `Message`. It is written out because the generator has no way to give it
//! [`Properties`]; `message.proto` describes its fields.

use bytes::{Buf, BufMut, Bytes};
use prost::{
    DecodeError,
    encoding::{self, DecodeContext, WireType},
};
use prost_types::Timestamp;

use super::Properties;
use crate::proto::{BodyKind, DeliveryMode};

/// A field's part in encoding a message. One that has its default is left out.
trait Field {
    fn encode(&self, number: u32, out: &mut impl BufMut);
    fn encoded_len(&self, number: u32) -> usize;
    fn merge(
        &mut self,
        wire_type: WireType,
        input: &mut impl Buf,
        context: DecodeContext,
    ) -> Merged;
}

type Merged = Result<(), DecodeError>;

macro_rules! field {
    ($type:ty as $codec:ident, |$this:ident| $if_set:expr, $target:expr) => {
        impl Field for $type {
            #[inline]
            fn encode(&self, number: u32, out: &mut impl BufMut) {
                let $this = self;
                $if_set.inspect(|&value| encoding::$codec::encode(number, value, out));
            }

            #[inline]
            fn encoded_len(&self, number: u32) -> usize {
                let $this = self;
                $if_set.map_or(0, |value| encoding::$codec::encoded_len(number, value))
            }

            fn merge(
                &mut self,
                wire_type: WireType,
                input: &mut impl Buf,
                context: DecodeContext,
            ) -> Merged {
                let $this = self;
                encoding::$codec::merge(wire_type, $target, input, context)
            }
        }
    };
}

field!(String as string, |text| (!text.is_empty()).then_some(text), text);
field!(Bytes as bytes, |bytes| (!bytes.is_empty()).then_some(bytes), bytes);
field!(i32 as int32, |number| (*number != 0).then_some(number), number);
field!(Option<u32> as uint32, |number| number.as_ref(), number.get_or_insert_default());
field!(Option<Timestamp> as message, |time| time.as_ref(), time.get_or_insert_default());

impl Field for Properties {
    fn encode(&self, _number: u32, out: &mut impl BufMut) {
        Self::encode(self, out);
    }

    fn encoded_len(&self, _number: u32) -> usize {
        Self::encoded_len(self)
    }

    fn merge(
        &mut self,
        wire_type: WireType,
        input: &mut impl Buf,
        context: DecodeContext,
    ) -> Merged {
        Self::merge(self, wire_type, input, context)
    }
}

macro_rules! message {
    ($($name:ident: $type:ty = $number:literal,)*) => {
        #[derive(Clone, Debug, Default, PartialEq)]
        pub struct Message {
            $(pub $name: $type,)*
        }

        impl prost::Message for Message {
            fn encode_raw(&self, out: &mut impl BufMut) {
                $(Field::encode(&self.$name, $number, out);)*
            }

            fn encoded_len(&self) -> usize {
                0 $(+ Field::encoded_len(&self.$name, $number))*
            }

            fn merge_field(
                &mut self,
                number: u32,
                wire_type: WireType,
                input: &mut impl Buf,
                context: DecodeContext,
            ) -> Merged {
                let at = |name| move |mut fault: DecodeError| {
                    fault.push("Message", name);
                    fault
                };
                match number {
                    $($number => Field::merge(&mut self.$name, wire_type, input, context)
                        .map_err(at(stringify!($name))),)*
                    _ => encoding::skip_field(wire_type, number, input, context),
                }
            }

            fn clear(&mut self) {
                *self = Self::default();
            }
        }
    };
}

message! {
    id: String = 1,
    correlation_id: String = 2,
    r#type: String = 3,
    reply_to: String = 4,
    priority: Option<u32> = 5,
    delivery_mode: i32 = 6,
    send_time: Option<Timestamp> = 7,
    expire_time: Option<Timestamp> = 8,
    group_id: String = 9,
    content_type: String = 10,
    properties: Properties = 11,
    body: Bytes = 12,
    body_kind: i32 = 13,
    delivery_time: Option<Timestamp> = 14,
}

impl Message {
    pub fn delivery_mode(&self) -> DeliveryMode {
        self.delivery_mode.try_into().unwrap_or_default()
    }

    pub fn set_delivery_mode(&mut self, mode: DeliveryMode) {
        self.delivery_mode = mode.into();
    }

    pub fn body_kind(&self) -> BodyKind {
        self.body_kind.try_into().unwrap_or_default()
    }

    pub fn set_body_kind(&mut self, kind: BodyKind) {
        self.body_kind = kind.into();
    }
}
