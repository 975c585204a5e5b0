//! Message and correlation ids that are not strings, written as JMS clients show them.

use super::value::Item;

pub const UUID: &str = "ID:AMQP_UUID:";
pub const ULONG: &str = "ID:AMQP_ULONG:";
const BINARY: &str = "ID:AMQP_BINARY:";

pub fn show(id: &Item) -> String {
    let hex = |bytes: &[u8]| bytes.iter().map(|byte| format!("{byte:02x}")).collect::<String>();
    match id {
        Item::Ulong(number) => format!("{ULONG}{number}"),
        Item::Uuid(bytes) => format!("{UUID}{}", uuid(bytes)),
        Item::Binary(bytes) => format!("{BINARY}{}", hex(bytes).to_uppercase()),
        other => other.text().unwrap_or_default().to_owned(),
    }
}

pub fn uuid(bytes: &[u8; 16]) -> String {
    let hex = format!("{:032x}", u128::from_be_bytes(*bytes));
    [&hex[..8], &hex[8..12], &hex[12..16], &hex[16..20], &hex[20..]].join("-")
}

/// The id that [`show`] shows as `text`. A binary one is kept in `buffer`.
pub fn parse<'a>(text: &'a str, buffer: &'a mut Vec<u8>) -> Item<'a> {
    let typed = if let Some(digits) = text.strip_prefix(ULONG) {
        digits.parse().ok().map(Item::Ulong)
    } else if let Some(digits) = text.strip_prefix(UUID) {
        let number = u128::from_str_radix(&digits.replace('-', ""), 16);
        number.ok().map(|number| Item::Uuid(number.to_be_bytes()))
    } else if let Some(digits) = text.strip_prefix(BINARY) {
        let byte = |at: usize| u8::from_str_radix(digits.get(at..at + 2)?, 16).ok();
        buffer.extend((0..digits.len()).step_by(2).map_while(byte));
        Some(Item::Binary(buffer))
    } else {
        None
    };
    let plain = if text.is_empty() { Item::Null } else { Item::Text(text) };
    typed.filter(|id| show(id) == text).unwrap_or(plain)
}
