//! Free address ranges: best fit with alignment, and merging, both in logarithmic time.

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::Range,
};

/// Disjoint ranges, no two of which touch.
#[derive(Default)]
pub(super) struct Extents {
    /// Start to end.
    by_start: BTreeMap<usize, usize>,
    /// Length and start.
    by_len: BTreeSet<(usize, usize)>,
}

impl Extents {
    /// Removes `len` bytes that start at a multiple of `align`.
    pub fn take(&mut self, len: usize, align: usize) -> Option<Range<usize>> {
        let fit = |least: usize| {
            let &(room, start) = self.by_len.range((least, 0)..).next()?;
            let first = start.checked_next_multiple_of(align)?;
            (first - start <= room - len).then(|| (start..start + room, first..first + len))
        };
        // The tightest extent may be misaligned. One with room for the worst padding cannot be.
        let (extent, taken) = fit(len).or_else(|| fit(len.checked_add(align - 1)?))?;
        self.remove(&extent);
        self.insert(&(extent.start..taken.start));
        self.insert(&(taken.end..extent.end));
        Some(taken)
    }

    /// Adds a range, and returns the extent that it has become part of.
    pub fn give(&mut self, mut range: Range<usize>) -> Range<usize> {
        if let Some((&start, &end)) = self.by_start.range(..range.start).next_back()
            && end == range.start
        {
            self.remove(&(start..end));
            range.start = start;
        }
        if let Some(&end) = self.by_start.get(&range.end) {
            self.remove(&(range.end..end));
            range.end = end;
        }
        self.insert(&range);
        range
    }

    fn insert(&mut self, extent: &Range<usize>) {
        if !extent.is_empty() {
            self.by_start.insert(extent.start, extent.end);
            self.by_len.insert((extent.len(), extent.start));
        }
    }

    fn remove(&mut self, extent: &Range<usize>) {
        self.by_start.remove(&extent.start);
        self.by_len.remove(&(extent.len(), extent.start));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn padding_stays_free_and_everything_merges_again() {
        let mut extents = Extents::default();
        extents.give(64..1024);
        assert_eq!(extents.take(128, 256), Some(256..384));
        assert_eq!(extents.take(192, 64), Some(64..256));
        assert_eq!(extents.take(641, 1), None);
        assert_eq!(extents.give(64..256), 64..256);
        assert_eq!(extents.give(256..384), 64..1024);
    }

    #[test]
    fn a_misaligned_best_fit_is_passed_over() {
        let mut extents = Extents::default();
        extents.give(64..192);
        extents.give(1088..2048);
        assert_eq!(extents.take(128, 128), Some(1152..1280));
        assert_eq!(extents.take(64, 1 << 63), None);
    }
}
