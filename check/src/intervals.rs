//! Finds the ranges that meet another.

use std::{collections::BTreeMap, ops::Range};

/// Values by ranges of addresses, which may overlap. A key of type `K` tells apart those with one range.
///
/// Ranges of like length are kept together, so a search need not look far back for those that reach it.
pub struct Intervals<K, V> {
    by_class: Vec<BTreeMap<(u64, u64, K), V>>,
}

impl<K, V> Default for Intervals<K, V> {
    fn default() -> Self {
        Self { by_class: Vec::new() }
    }
}

/// The lengths of a class are below 8 to the power of one more.
fn class(range: &Range<u64>) -> usize {
    (range.end - range.start).max(1).ilog2() as usize / 3
}

impl<K: Copy + Default + Ord, V> Intervals<K, V> {
    /// The value with this range and key, which `make` gives if there is none.
    pub fn entry(&mut self, range: Range<u64>, key: K, make: impl FnOnce() -> V) -> &mut V {
        let class = class(&range);
        self.by_class.resize_with(self.by_class.len().max(class + 1), BTreeMap::new);
        self.by_class[class].entry((range.start, range.end, key)).or_insert_with(make)
    }

    /// Takes a value out.
    pub fn remove(&mut self, range: Range<u64>, key: K) -> Option<V> {
        self.by_class.get_mut(class(&range))?.remove(&(range.start, range.end, key))
    }

    /// The values whose ranges share an address with this one. `K::default()` must be the least key.
    pub fn meeting(&self, range: Range<u64>) -> impl Iterator<Item = &V> {
        let classes = (1..).zip(&self.by_class).filter(|(_, class)| !class.is_empty());
        classes.flat_map(move |(next, class)| {
            let from = range.start.saturating_sub(8_u64.saturating_pow(next));
            let near = class.range((from, 0, K::default())..(range.end, 0, K::default()));
            near.filter(move |((_, end, _), _)| *end > range.start).map(|(_, value)| value)
        })
    }

    /// All values.
    pub fn values(&self) -> impl Iterator<Item = &V> {
        self.by_class.iter().flat_map(BTreeMap::values)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn range() -> impl Strategy<Value = Range<u64>> {
        (0..5000_u64, 0..12_u32, 1..4_u64)
            .prop_map(|(start, scale, len)| start..start + (len << scale))
    }

    proptest! {
        #[test]
        fn a_search_finds_what_a_scan_does(all in prop::collection::vec(range(), 0..40), wanted in range()) {
            let mut intervals = Intervals::default();
            all.iter().enumerate().for_each(|(key, range)| _ = intervals.entry(range.clone(), key, || key));
            let mut found: Vec<_> = intervals.meeting(wanted.clone()).copied().collect();
            found.sort();
            let meets = |&key: &usize| all[key].start < wanted.end && wanted.start < all[key].end;
            prop_assert_eq!(found, (0..all.len()).filter(meets).collect::<Vec<_>>());
        }
    }
}
