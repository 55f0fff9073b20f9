//! Keeps the registrations of origin buffers for their next use, where the provider does not.
//!
//! efa caches only what it registers by itself, for an operation that has no descriptor. But if it cannot
//! pin that memory for writing, it retries for ever. A registration of ours fails while there is still
//! time to copy the data, or to send messages.

use std::{collections::BTreeMap, ops::Range};

/// The most regions to keep.
const CAPACITY: usize = 1024;

struct Entry {
    end: usize,
    region: usize,
    last_use: u64,
}

/// Regions by their first address. None lies within another, so their ends are in the same order.
#[derive(Default)]
pub struct Cache {
    entries: BTreeMap<usize, Entry>,
    clock: u64,
}

impl Cache {
    /// A region that covers the addresses.
    pub fn find(&mut self, addresses: &Range<usize>) -> Option<usize> {
        let (_, entry) = self.entries.range_mut(..=addresses.start).next_back()?;
        (entry.end >= addresses.end).then(|| {
            self.clock += 1;
            entry.last_use = self.clock;
            entry.region
        })
    }

    /// Keeps a region that [`find`](Self::find) lacked. Returns those that have made way for it.
    pub fn insert(&mut self, addresses: Range<usize>, region: usize) -> Vec<usize> {
        let Range { start, end } = addresses;
        let mut evicted = self.evict(|kept| start <= kept.start && kept.end <= end);
        if self.entries.len() == CAPACITY {
            let oldest = self.entries.iter().min_by_key(|(_, entry)| entry.last_use);
            let oldest = oldest.map(|(&start, _)| start);
            evicted = self.evict(|kept| Some(kept.start) == oldest);
        }
        self.clock += 1;
        self.entries.insert(start, Entry { end, region, last_use: self.clock });
        evicted
    }

    /// Gives up the regions that have any of the addresses, and returns them.
    pub fn invalidate(&mut self, addresses: Range<usize>) -> Vec<usize> {
        self.evict(|kept| kept.start < addresses.end && addresses.start < kept.end)
    }

    fn evict(&mut self, goes: impl Fn(Range<usize>) -> bool) -> Vec<usize> {
        let mut evicted = Vec::new();
        self.entries.retain(|&start, entry| {
            let goes = goes(start..entry.end);
            evicted.extend(goes.then_some(entry.region));
            !goes
        });
        evicted
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_region_serves_what_it_covers_until_any_of_it_goes() {
        let mut cache = Cache::default();
        assert_eq!(cache.insert(20..30, 0), []);
        assert_eq!(cache.insert(10..50, 1), [0]);
        assert_eq!(cache.insert(40..60, 2), []);
        let found = [30..50, 45..60, 30..60, 5..20].map(|addresses| cache.find(&addresses));
        assert_eq!(found, [Some(1), Some(2), None, None]);
        assert_eq!(cache.invalidate(0..10), []);
        assert_eq!(cache.invalidate(50..51), [2]);
        assert_eq!(cache.find(&(45..50)), Some(1));
    }

    #[test]
    fn the_least_recently_used_region_makes_way() {
        let mut cache = Cache::default();
        (0..CAPACITY).for_each(|start| assert_eq!(cache.insert(start..start + 1, start), []));
        assert_eq!(cache.find(&(0..1)), Some(0));
        assert_eq!(cache.insert(CAPACITY..CAPACITY + 1, CAPACITY), [1]);
    }
}
