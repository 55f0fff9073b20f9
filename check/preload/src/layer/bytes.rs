//! The bytes of datatypes.

use std::sync::{LazyLock, Mutex};

use osc_rdma::layout::Layout;
use rsrdma_check::Bytes;
use rustc_hash::FxHashMap;

use crate::{lock, rank};

const MOST_KEPT: usize = 64;
const MOST_BLOCKS: usize = 1 << 18;

/// The first `len` bytes of data in `count` instances of a layout from an address.
pub fn of(layout: &Layout, count: usize, len: usize, base: u64) -> Option<Bytes> {
    /// By the layout's id, the count and the length. Each counts from the footprint's first byte.
    type Patterns = FxHashMap<(u64, usize, usize), Option<Bytes>>;
    static PATTERNS: LazyLock<Mutex<Patterns>> = LazyLock::new(Mutex::default);
    let footprint = layout.footprint(count)?;
    let (low, len) = (base.wrapping_add_signed(footprint.low as i64), len.min(footprint.len));
    if footprint.contiguous {
        return Bytes::run(low..low.checked_add(len as u64)?);
    }
    let patterns = &mut *lock(&PATTERNS);
    if patterns.len() >= MOST_KEPT {
        patterns.clear();
    }
    let pattern = patterns.entry((layout.id(), count, len)).or_insert_with(|| {
        let block = |(offset, len): (isize, usize)| {
            let start = offset.abs_diff(footprint.low) as u64;
            start..start + len as u64
        };
        let blocks: Vec<_> = layout.blocks(count, 0, len).take(MOST_BLOCKS).map(block).collect();
        if blocks.len() == MOST_BLOCKS {
            rank::with(|rank| {
                rank.note_gap(&format!("the blocks of a datatype beyond its first {MOST_BLOCKS}"))
            });
        }
        Bytes::of_blocks(blocks)
    });
    pattern.as_ref().and_then(|pattern| pattern.moved_to(low.checked_add(pattern.bounds().start)?))
}
