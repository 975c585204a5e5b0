//! A map for things that are numbered as they come, and mostly go in the same order.
//!
//! A hash table would scatter such neighbours over memory, at a cache miss for each.

use std::collections::{BTreeMap, VecDeque};

/// The empty places that are tolerated, besides one for each value.
const SLACK: usize = 16;

#[derive(Clone)]
pub struct Numbered<T> {
    /// In order of number.
    places: VecDeque<(u64, Option<T>)>,
    /// How many of the places have a value.
    filled: usize,
    /// Those that came too late for a place.
    strays: BTreeMap<u64, T>,
}

impl<T> Default for Numbered<T> {
    fn default() -> Self {
        Self { places: VecDeque::new(), filled: 0, strays: BTreeMap::new() }
    }
}

impl<T> Numbered<T> {
    pub fn len(&self) -> usize {
        self.filled + self.strays.len()
    }

    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    pub fn insert(&mut self, number: u64, value: T) {
        if self.places.back().is_none_or(|&(last, _)| last < number) {
            self.strays.remove(&number);
            self.places.push_back((number, Some(value)));
            self.filled += 1;
        } else if let Some(index) = self.find(number) {
            self.filled += usize::from(self.places[index].1.replace(value).is_none());
        } else {
            self.strays.insert(number, value);
        }
    }

    pub fn get(&self, number: u64) -> Option<&T> {
        match self.find(number) {
            Some(index) => self.places[index].1.as_ref(),
            None => self.strays.get(&number),
        }
    }

    pub fn get_mut(&mut self, number: u64) -> Option<&mut T> {
        match self.find(number) {
            Some(index) => self.places[index].1.as_mut(),
            None => self.strays.get_mut(&number),
        }
    }

    pub fn remove(&mut self, number: u64) -> Option<T> {
        let Some(index) = self.find(number) else { return self.strays.remove(&number) };
        let value = self.places[index].1.take()?;
        self.filled -= 1;
        self.tidy();
        Some(value)
    }

    /// Removes what `test` picks, in order of number.
    pub fn remove_if(&mut self, test: impl Fn(&T) -> bool) -> Vec<(u64, T)> {
        let places = self.places.iter_mut();
        let picked = places.filter_map(|(n, value)| Some((*n, value.take_if(|it| test(it))?)));
        let mut removed: Vec<_> = picked.collect();
        self.filled -= removed.len();
        self.tidy();
        removed.extend(self.strays.extract_if(.., |_, value| test(value)));
        removed.sort_by_key(|&(number, _)| number);
        removed
    }

    /// In no particular order.
    pub fn iter(&self) -> impl Iterator<Item = (u64, &T)> {
        let placed = self.places.iter().filter_map(|(n, value)| Some((*n, value.as_ref()?)));
        placed.chain(self.strays.iter().map(|(number, value)| (*number, value)))
    }

    fn find(&self, number: u64) -> Option<usize> {
        let first = self.places.front().map_or(0, |&(first, _)| first);
        let without_gaps = number.wrapping_sub(first) as usize;
        match self.places.get(without_gaps) {
            Some(&(found, _)) if found == number => Some(without_gaps),
            _ => self.places.binary_search_by_key(&number, |&(number, _)| number).ok(),
        }
    }

    fn tidy(&mut self) {
        while self.places.front().is_some_and(|(_, value)| value.is_none()) {
            self.places.pop_front();
        }
        if self.places.len() > 2 * self.filled + SLACK {
            self.places.retain(|(_, value)| value.is_some());
        }
        if self.places.capacity() > 16 * (self.places.len() + SLACK) {
            self.places.shrink_to(2 * self.places.len());
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::testing::seeded(100))]
        #[test]
        fn it_agrees_with_a_tree_and_keeps_few_empty_places(
            steps in prop::collection::vec((0..40u8, 0..100u64), 0..400),
        ) {
            let (mut map, mut tree) = (Numbered::default(), BTreeMap::new());
            for (step, number) in steps {
                match step {
                    0 => {
                        let picked: Vec<_> = tree.extract_if(.., |_, value| *value > 3).collect();
                        prop_assert_eq!(map.remove_if(|value| *value > 3), picked);
                    }
                    1..20 => {
                        map.insert(number, step);
                        tree.insert(number, step);
                    }
                    _ => prop_assert_eq!(map.remove(number), tree.remove(&number)),
                }
                prop_assert_eq!((map.len(), map.get(number)), (tree.len(), tree.get(&number)));
                prop_assert_eq!(&map.iter().map(|(n, value)| (n, *value)).collect::<BTreeMap<_, _>>(), &tree);
                prop_assert!(map.places.len() <= 2 * map.len() + SLACK);
            }
        }
    }
}
