//! Pages of a list whose token is the last item's name.

use crate::message::MAX_FRAME_WEIGHT;

const DEFAULT_SIZE: usize = 100;
const MAX_SIZE: usize = 1000;

pub fn size(asked: u32) -> usize {
    if asked == 0 { DEFAULT_SIZE } else { (asked as usize).min(MAX_SIZE) }
}

/// Cuts `items`, of which one more than `size` was asked for, to a page that fits a frame, and
/// returns the next page's token.
pub fn cut<T: prost::Message>(
    items: &mut Vec<T>,
    size: usize,
    name: impl Fn(&T) -> &str,
) -> String {
    let mut bytes = 0;
    let fits = |item: &&T| {
        bytes += item.encoded_len();
        bytes <= MAX_FRAME_WEIGHT
    };
    let count = items.iter().take(size).take_while(fits).count().max(1);
    if count >= items.len() {
        return String::new();
    }
    items.truncate(count);
    name(&items[count - 1]).to_owned()
}
