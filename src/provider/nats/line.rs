//! What a reader knows of its consumer's line of redeliveries. No I/O.
//!
//! The server redelivers before it delivers anything new, but in the order in which messages were
//! given back. To keep them in their places, a reader takes a shuffled line whole and sorts it.

use crate::provider::Tag;

#[derive(Default)]
pub struct Line {
    /// How many messages this reader put there.
    ours: usize,
    last: Tag,
    /// It may hold more than those.
    others: bool,
    shuffled: bool,
}

impl Line {
    /// `tags` are in order.
    pub fn handle_given_back(&mut self, tags: &[Tag]) {
        let (Some(&first), Some(&last)) = (tags.first(), tags.last()) else { return };
        self.shuffled |= self.others || first < self.last;
        (self.ours, self.last) = (self.ours + tags.len(), self.last.max(last));
    }

    pub fn handle_delivery(&mut self, delivery_count: u32) {
        match self.ours {
            _ if delivery_count == 1 => self.handle_empty(),
            0 => self.others = true,
            1 if !self.others => self.handle_empty(),
            _ => self.ours -= 1,
        }
    }

    pub fn handle_empty(&mut self) {
        *self = Self::default();
    }

    /// A message that is too large for a pull goes from the front of the line to its end.
    pub fn handle_misfit(&mut self) {
        self.shuffled = true;
    }

    /// The line is too long to sort.
    pub fn accept_order(&mut self) {
        self.shuffled = false;
    }

    /// If an older message may be waiting behind those taken: how many more are known to wait.
    pub fn unsorted(&self) -> Option<usize> {
        (self.shuffled && (self.others || self.ours > 0)).then_some(self.ours)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_line_that_is_out_of_order_is_taken_whole() {
        let mut line = Line::default();
        line.handle_given_back(&[3, 4]);
        line.handle_given_back(&[7]);
        line.handle_delivery(2);
        assert_eq!(line.unsorted(), None);
        line.handle_given_back(&[3]);
        for left in [Some(2), Some(1), None] {
            line.handle_delivery(2);
            assert_eq!(line.unsorted(), left);
        }
    }

    #[test]
    fn a_line_that_others_began_ends_at_a_first_delivery() {
        let mut line = Line::default();
        line.handle_delivery(2);
        line.handle_given_back(&[1]);
        line.handle_delivery(2);
        assert_eq!(line.unsorted(), Some(0));
        line.handle_delivery(1);
        assert_eq!(line.unsorted(), None);
    }
}
