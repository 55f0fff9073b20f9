//! Small freed blocks, kept by size so that the next allocation of their size costs next to nothing.

use std::{mem, ops::Range};

use rustc_hash::FxHashMap;

use super::pages::PAGE;

/// The largest block that is cached, without its guard.
pub(super) const MAX_BLOCK: usize = 64 << 10;

/// The most bytes that a cache holds.
const CAPACITY: usize = 2 << 20;

/// Every block's size and address are multiples of this, so that no two share a cache line.
pub(super) const MIN_BLOCK: usize = 64;

/// The size of the block that serves `len` bytes.
///
/// Sizes that can be cached come in eight steps for each doubling, so that similar requests match.
pub(super) fn block_size(len: usize) -> Option<usize> {
    let step = len.min(MAX_BLOCK).next_power_of_two() / 16;
    len.max(1).checked_next_multiple_of(step.max(MIN_BLOCK))
}

#[derive(Default)]
pub(super) struct Cache {
    /// The addresses of the blocks of each size, the last freed last.
    bins: FxHashMap<usize, Vec<usize>>,
    bytes: usize,
}

impl Cache {
    /// Removes a recently freed block that fits, and returns its address.
    pub fn take(&mut self, size: usize, align: usize) -> Option<usize> {
        const SEARCH_DEPTH: usize = 16;
        let bin = self.bins.get_mut(&size)?;
        let mut recent = bin.iter().rev().take(SEARCH_DEPTH);
        let depth = recent.position(|start| start & (align - 1) == 0)?;
        self.bytes -= size;
        Some(bin.swap_remove(bin.len() - 1 - depth))
    }

    /// Adds a block, and returns what no longer fits.
    pub fn put(&mut self, block: Range<usize>) -> Vec<Range<usize>> {
        if block.len() > MAX_BLOCK + *PAGE {
            return vec![block];
        }
        let evicted = if self.bytes + block.len() > CAPACITY { self.drain() } else { Vec::new() };
        self.bytes += block.len();
        self.bins.entry(block.len()).or_default().push(block.start);
        evicted
    }

    /// Removes all blocks, and returns them with neighbours joined.
    pub fn drain(&mut self) -> Vec<Range<usize>> {
        let bins = mem::take(self).bins.into_iter();
        let mut blocks: Vec<_> = bins
            .flat_map(|(size, starts)| starts.into_iter().map(move |start| start..start + size))
            .collect();
        blocks.sort_unstable_by_key(|block| block.start);
        blocks.dedup_by(|next, run| {
            let touches = run.end == next.start;
            if touches {
                run.end = next.end;
            }
            touches
        });
        blocks
    }
}
