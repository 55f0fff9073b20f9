//! The regions of a dynamic window that the ranks of the owner's host can reach without asking it.
//!
//! Only the owner writes, one call at a time. An entry's serial number is zero while it is free or being
//! written, and is never used twice, so a reader that sees the same one before and after has read a whole entry.

use std::ops::Range;

use crate::{
    btl::Registration,
    memory::Share,
    sync::{AtomicU64, Ordering::SeqCst},
};

/// For regions beyond these, the owner has to be asked.
pub(crate) const ENTRIES: usize = if cfg!(loom) { 1 } else { 200 };

/// They are apart, so that private regions do not crowd out those that can be mapped.
#[repr(C)]
pub(crate) struct Directories {
    /// Regions that can be mapped.
    pub(crate) shares: Directory<{ size_of::<Share>() / size_of::<u64>() }>,
    /// Other regions, each with its registration for this host's BTL.
    pub(crate) keys: Directory<{ Registration::PUBLISHED_LEN / size_of::<u64>() }>,
}

/// Regions, each with so many words that say how to reach it. Zero bytes are an empty directory.
#[repr(C)]
pub(crate) struct Directory<const WORDS: usize> {
    /// No entry from this one on has been used.
    used: AtomicU64,
    last_serial: AtomicU64,
    entries: [Entry; ENTRIES],
    values: [[AtomicU64; WORDS]; ENTRIES],
}

#[repr(C)]
struct Entry {
    serial: AtomicU64,
    start: AtomicU64,
    end: AtomicU64,
}

/// A region, with its addresses in the owner.
#[derive(Clone)]
pub(crate) struct Listing {
    pub(crate) index: usize,
    pub(crate) serial: u64,
    pub(crate) addresses: Range<u64>,
}

impl<const WORDS: usize> Directory<WORDS> {
    /// Lists a region, unless the directory is full. Returns whether it has.
    pub(crate) fn add(&self, addresses: Range<u64>, value: [u64; WORDS]) -> bool {
        let is_free = |entry: &Entry| entry.serial.load(SeqCst) == 0;
        let Some(index) = self.entries.iter().position(is_free) else { return false };
        let entry = &self.entries[index];
        self.values[index].iter().zip(value).for_each(|(held, word)| held.store(word, SeqCst));
        entry.start.store(addresses.start, SeqCst);
        entry.end.store(addresses.end, SeqCst);
        entry.serial.store(self.last_serial.fetch_add(1, SeqCst) + 1, SeqCst);
        self.used.fetch_max(index as u64 + 1, SeqCst);
        true
    }

    /// Withdraws the region at `start`, if it is listed.
    pub(crate) fn remove(&self, start: u64) {
        if let Some(listing) = self.find(&(start..start.saturating_add(1)), 0) {
            self.entries[listing.index].serial.store(0, SeqCst);
        }
    }

    /// The region that holds all of `addresses`. The search starts at the entry `likely`.
    #[inline(always)]
    pub(crate) fn find(&self, addresses: &Range<u64>, likely: usize) -> Option<Listing> {
        self.listing(likely, addresses).or_else(|| self.search(addresses.clone()))
    }

    #[inline(never)]
    fn search(&self, addresses: Range<u64>) -> Option<Listing> {
        (0..ENTRIES.min(self.used.load(SeqCst) as usize))
            .find_map(|index| self.listing(index, &addresses))
    }

    #[inline]
    fn listing(&self, index: usize, addresses: &Range<u64>) -> Option<Listing> {
        let entry = self.entries.get(index)?;
        let serial = entry.serial.load(SeqCst);
        let (start, end) = (entry.start.load(SeqCst), entry.end.load(SeqCst));
        let is_it = start <= addresses.start && addresses.end <= end;
        (is_it && serial != 0 && serial == entry.serial.load(SeqCst)).then_some(Listing {
            index,
            serial,
            addresses: start..end,
        })
    }

    /// What a region was listed with, unless it has been withdrawn.
    pub(crate) fn value(&self, listing: &Listing) -> Option<[u64; WORDS]> {
        let words = self.values[listing.index].each_ref().map(|word| word.load(SeqCst));
        (self.entries[listing.index].serial.load(SeqCst) == listing.serial).then_some(words)
    }
}

#[cfg(all(test, loom))]
mod loom_tests {
    use loom::{sync::Arc, thread};

    use super::*;

    #[test]
    fn a_reader_never_mixes_a_region_with_the_one_that_replaces_it() {
        loom::model(|| {
            let zero = || AtomicU64::new(0);
            let directory = Arc::new(Directory {
                used: zero(),
                last_serial: zero(),
                entries: [Entry { serial: zero(), start: zero(), end: zero() }],
                values: [[zero()]],
            });
            assert!(directory.add(10..20, [1]));
            let theirs = directory.clone();
            let owner = thread::spawn(move || {
                theirs.remove(10);
                assert!(theirs.add(12..30, [2]));
            });
            if let Some(listing) = directory.find(&(14..16), 0) {
                let found = (listing.addresses.clone(), directory.value(&listing));
                let whole = [(10..20, None), (10..20, Some([1])), (12..30, Some([2]))];
                assert!(whole.contains(&found), "{found:?}");
            }
            owner.join().unwrap();
        });
    }
}
