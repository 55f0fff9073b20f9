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
    bytes: usize,
}

impl Extents {
    /// The sum of their lengths.
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    pub fn iter(&self) -> impl Iterator<Item = Range<usize>> {
        self.by_start.iter().map(|(&start, &end)| start..end)
    }

    pub fn containing(&self, address: usize) -> Option<Range<usize>> {
        let (&start, &end) = self.by_start.range(..=address).next_back()?;
        (address < end).then_some(start..end)
    }

    /// The length of the shortest extent that has `len` bytes.
    pub fn best_fit(&self, len: usize) -> Option<usize> {
        self.by_len.range((len, 0)..).next().map(|&(room, _)| room)
    }

    /// Removes whatever lies in `range`, and returns how many bytes that was.
    pub fn remove(&mut self, range: Range<usize>) -> usize {
        let before = self.bytes;
        while let Some((&start, &end)) = self.by_start.range(..range.end).next_back()
            && end > range.start
        {
            self.cut(&(start..end), &range);
        }
        before - self.bytes
    }

    /// Removes `len` bytes that start at a multiple of `align`.
    pub fn take(&mut self, len: usize, align: usize) -> Option<Range<usize>> {
        let fit = |least: usize| {
            let &(room, start) = self.by_len.range((least, 0)..).next()?;
            let first = start.checked_next_multiple_of(align)?;
            (first - start <= room - len).then(|| (start..start + room, first..first + len))
        };
        // The tightest extent may be misaligned. One with room for the worst padding cannot be.
        let (extent, taken) = fit(len).or_else(|| fit(len.checked_add(align - 1)?))?;
        self.cut(&extent, &taken);
        Some(taken)
    }

    /// Adds a range, and returns the extent that it has become part of.
    pub fn give(&mut self, mut range: Range<usize>) -> Range<usize> {
        if let Some((&start, &end)) = self.by_start.range(..range.start).next_back()
            && end == range.start
        {
            self.delete(&(start..end));
            range.start = start;
        }
        if let Some(&end) = self.by_start.get(&range.end) {
            self.delete(&(range.end..end));
            range.end = end;
        }
        self.insert(&range);
        range
    }

    /// Replaces an extent with its parts on either side of `gap`.
    fn cut(&mut self, extent: &Range<usize>, gap: &Range<usize>) {
        self.delete(extent);
        self.insert(&(extent.start..gap.start));
        self.insert(&(gap.end..extent.end));
    }

    fn insert(&mut self, extent: &Range<usize>) {
        if !extent.is_empty() {
            self.by_start.insert(extent.start, extent.end);
            self.by_len.insert((extent.len(), extent.start));
            self.bytes += extent.len();
        }
    }

    fn delete(&mut self, extent: &Range<usize>) {
        self.bytes -= extent.len();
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
    fn a_removal_may_span_extents_and_gaps() {
        let mut extents = Extents::default();
        [0..10, 20..30, 40..50].into_iter().for_each(|range| _ = extents.give(range));
        assert_eq!(extents.remove(5..45), 20);
        assert_eq!(extents.iter().collect::<Vec<_>>(), [0..5, 45..50]);
        assert_eq!((extents.containing(4), extents.containing(5)), (Some(0..5), None));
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
