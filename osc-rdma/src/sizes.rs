//! Sets of operation sizes, by which the engine and its users say when to use RDMA.

use std::ops::Range;

/// Some sizes in bytes, as a few ranges.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Sizes {
    /// The start and the end of each range, rising, and then `usize::MAX`, which is no size.
    bounds: [usize; 2 * Self::MAX_RANGES],
}

impl Sizes {
    /// The most ranges that do not touch.
    pub const MAX_RANGES: usize = 4;
    /// No size.
    pub const NONE: Self = Self::starting_at(usize::MAX);
    /// Every size.
    pub const ALL: Self = Self::starting_at(0);

    /// Every size from `least` on.
    pub const fn starting_at(least: usize) -> Self {
        let mut bounds = [usize::MAX; 2 * Self::MAX_RANGES];
        bounds[0] = least;
        Self { bounds }
    }

    /// The sizes in any of `ranges`, unless that takes more than [`Self::MAX_RANGES`].
    pub fn union(ranges: impl IntoIterator<Item = Range<usize>>) -> Option<Self> {
        let mut ranges: Vec<_> = ranges.into_iter().filter(|range| !range.is_empty()).collect();
        ranges.sort_by_key(|range| range.start);
        ranges.dedup_by(|next, last| {
            let touches = next.start <= last.end;
            if touches {
                last.end = last.end.max(next.end);
            }
            touches
        });
        let mut sizes = Self::NONE;
        for (index, range) in ranges.into_iter().enumerate() {
            *sizes.bounds.as_chunks_mut().0.get_mut(index)? = [range.start, range.end];
        }
        Some(sizes)
    }

    /// Whether `size` is one of them.
    pub fn contains(&self, size: usize) -> bool {
        self.bounds().take_while(|&bound| bound <= size).count() % 2 == 1
    }

    /// The sizes at which [`Self::contains`] changes its answer, rising.
    pub(crate) fn bounds(&self) -> impl Iterator<Item = usize> + '_ {
        self.bounds.iter().copied().take_while(|&bound| bound < usize::MAX)
    }
}

/// The sizes for which a user wants RDMA on one BTL. What is `None` follows from the BTL.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct RdmaSizes {
    /// Of contiguous puts, and of contiguous gets.
    pub contiguous: [Option<Sizes>; 2],
    /// The same, on dynamic windows.
    pub dynamic: [Option<Sizes>; 2],
    /// Of the mean block at the target of a noncontiguous put or get.
    pub blocks: Option<Sizes>,
    /// Of the puts and gets that pass a neighbour that computes, however many come in a row.
    pub bypass: Option<Sizes>,
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;

    #[test]
    fn ranges_in_any_order_join_where_they_touch() {
        let sizes = Sizes::union([90..usize::MAX, 8..16, 5..5, 16..20, 10..12, 0..2]).unwrap();
        assert_eq!(sizes.bounds().collect::<Vec<_>>(), [0, 2, 8, 20, 90]);
        let contained = [0, 1, 2, 7, 8, 19, 20, 89, 90, usize::MAX - 1].map(|n| sizes.contains(n));
        assert_eq!(contained, [true, true, false, false, true, true, false, false, true, true]);
        assert_eq!(Sizes::union([]), Some(Sizes::NONE));
        assert!(Sizes::union((0..4).map(|n| 2 * n..2 * n + 1)).is_some());
        assert_eq!(Sizes::union((0..5).map(|n| 2 * n..2 * n + 1)), None);
    }
}
