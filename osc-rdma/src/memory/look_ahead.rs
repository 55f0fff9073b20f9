//! Prefetches the targets of a packet's next fragments, so that their cache misses overlap.

use super::region::Regions;
use crate::{
    prefetch::{Intent, prefetch},
    wire::{Fragment, Reader, Record, RecordKind},
};

/// About as many misses as a core can have under way.
const FRAGMENTS: usize = 24;

/// The CPU's own prefetcher follows operations that are no further apart.
const NEAR: u64 = 256;

/// It lasts for one packet.
#[derive(Default)]
pub(crate) struct LookAhead {
    last_offset: Option<u64>,
    /// How many of the next fragments have been prefetched.
    prefetched: usize,
}

impl LookAhead {
    /// Notes a fragment at `offset`, which the `rest` of the records follow.
    #[inline(always)]
    pub(crate) fn follow(&mut self, offset: u64, rest: Reader<'_>, regions: &Regions) {
        let last = self.last_offset.replace(offset);
        if self.prefetched > 0 {
            self.prefetched -= 1;
        } else if last.is_some_and(|last| last.abs_diff(offset) > NEAR) {
            self.prefetched = prefetch_targets(rest, regions.start());
        }
    }
}

/// Returns for how many fragments. Their offsets are not checked, which a prefetch does not need.
#[inline(never)]
fn prefetch_targets(mut records: Reader<'_>, start: *const u8) -> usize {
    let mut count = 0;
    while count < FRAGMENTS
        && Record::peek(records) == Some(RecordKind::Fragment)
        && let Some((fragment, _)) = Fragment::decode(&mut records)
    {
        let intent = if fragment.action.writes() { Intent::Write } else { Intent::Read };
        prefetch(start.wrapping_add(fragment.offset as usize), intent);
        count += 1;
    }
    count
}
