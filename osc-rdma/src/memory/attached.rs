//! The memory attached to a dynamic window, exact to the byte.

use std::{cell::Cell, collections::BTreeMap};

use crate::{
    error::{AttachRefusal, Error, Result},
    span::Span,
};

#[derive(Default)]
pub(super) struct Attached {
    /// From the start of each region to its end. They do not overlap.
    regions: BTreeMap<usize, usize>,
    /// Empty regions expose nothing and may lie anywhere, but are detached like the others. These are how
    /// many start at each address, and how many there are.
    empty: BTreeMap<usize, usize>,
    empty_count: usize,
    /// The sum of the regions' lengths.
    bytes: usize,
    /// The last range found to be attached, since accesses tend to stay in one region.
    recent: Cell<(usize, usize)>,
}

impl Attached {
    pub(super) fn regions(&self) -> usize {
        self.regions.len() + self.empty_count
    }

    pub(super) fn bytes(&self) -> usize {
        self.bytes
    }

    pub(super) fn attach(&mut self, memory: Span) -> Result<()> {
        let (start, len) = (memory.start().expose_provenance(), memory.len());
        let refuse = |reason| Error::CannotAttach { start, len, reason };
        let end = start.checked_add(len).ok_or_else(|| refuse(AttachRefusal::Wraps))?;
        if len == 0 {
            *self.empty.entry(start).or_default() += 1;
            self.empty_count += 1;
        } else if self
            .regions
            .range(..end)
            .next_back()
            .is_some_and(|(_, &other_end)| other_end > start)
        {
            return Err(refuse(AttachRefusal::Overlaps));
        } else {
            self.regions.insert(start, end);
            self.bytes += len;
        }
        Ok(())
    }

    pub(super) fn detach(&mut self, start: usize) -> Result<()> {
        // An empty region goes first, so that no memory is lost while a region at `start` remains.
        if let Some(count) = self.empty.remove(&start) {
            self.empty.extend((count > 1).then_some((start, count - 1)));
            self.empty_count -= 1;
            return Ok(());
        }
        self.recent.take();
        self.bytes -= self.regions.remove(&start).ok_or(Error::NotAttached { start })? - start;
        Ok(())
    }

    /// The region that has the byte at `address`.
    pub(super) fn around(&self, address: usize) -> Option<Span> {
        let (&start, &end) = self.regions.range(..=address).next_back()?;
        (address < end)
            .then(|| Span::new(std::ptr::with_exposed_provenance_mut(start), end - start))
    }

    /// Whether every byte of `start..end` is attached, in one region or in adjacent ones.
    #[inline]
    pub(super) fn covers(&self, start: usize, end: usize) -> bool {
        let (low, high) = self.recent.get();
        (low <= start && end <= high) || self.search(start, end)
    }

    #[inline(never)]
    fn search(&self, start: usize, end: usize) -> bool {
        let around = self.regions.range(..=start).next_back().filter(|(_, high)| **high > start);
        let (low, mut reached) = around.map_or((start, start), |(&low, &high)| (low, high));
        while reached < end {
            match self.regions.get(&reached) {
                Some(&next_end) => reached = next_end,
                None => return false,
            }
        }
        self.recent.set((low, reached));
        true
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;
    use crate::ErrorClass;

    fn span(start: usize, len: usize) -> Span {
        Span::new(std::ptr::without_provenance_mut(start), len)
    }

    fn with(regions: &[(usize, usize)]) -> Attached {
        let mut attached = Attached::default();
        regions.iter().for_each(|&(start, len)| attached.attach(span(start, len)).unwrap());
        attached
    }

    #[test]
    fn an_access_may_span_adjacent_regions_but_no_gap() {
        let attached = with(&[(100, 10), (110, 5), (116, 4)]);
        assert!(attached.covers(100, 115) && attached.covers(116, 120));
        for (start, end) in [(99, 101), (100, 116), (115, 116), (119, 121), (0, 1), (500, 501)] {
            assert!(!attached.covers(start, end), "{start}..{end}");
        }
    }

    #[test]
    fn overlap_and_wrapping_are_refused() {
        let mut attached = with(&[(100, 10)]);
        for (start, len) in [(100, 1), (109, 5), (90, 11), (50, 100), (usize::MAX, 2)] {
            assert_eq!(
                attached.attach(span(start, len)).unwrap_err().class(),
                ErrorClass::RmaAttach
            );
        }
    }

    #[test]
    fn each_region_is_detached_once_by_its_start() {
        let mut attached = with(&[(100, 10), (100, 0)]);
        assert!(attached.detach(101).is_err());
        attached.detach(100).unwrap();
        assert!(attached.covers(100, 110));
        attached.detach(100).unwrap();
        assert!(!attached.covers(100, 101) && attached.detach(100).is_err());
    }
}
