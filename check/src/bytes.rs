//! Sets of bytes, as datatypes make them.

use std::{ops::Range, sync::Arc};

use serde::{Deserialize, Serialize};

/// Evenly spaced blocks. `start` counts from the set's first byte.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
struct Strip {
    start: u64,
    len: u64,
    count: u64,
    stride: u64,
}

impl Strip {
    fn block(&self, index: u64) -> Range<u64> {
        let start = self.start + index * self.stride;
        start..start + self.len
    }
}

/// Some addresses, and at least one.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Bytes {
    bounds: Range<u64>,
    /// Sorted and apart. `None` if there is no gap.
    strips: Option<Arc<[Strip]>>,
}

impl Bytes {
    /// Consecutive ones, unless the range is empty.
    pub fn run(bounds: Range<u64>) -> Option<Self> {
        (!bounds.is_empty()).then_some(Self { bounds, strips: None })
    }

    /// Those of blocks in any order, which may overlap.
    pub fn of_blocks(mut blocks: Vec<Range<u64>>) -> Option<Self> {
        blocks.retain(|block| !block.is_empty());
        blocks.sort_unstable_by_key(|block| block.start);
        blocks.dedup_by(|next, block| {
            let touches = next.start <= block.end;
            if touches {
                block.end = block.end.max(next.end);
            }
            touches
        });
        let bounds = blocks.first()?.start..blocks.last()?.end;
        let mut strips: Vec<Strip> = Vec::new();
        for block in &blocks {
            let (start, len) = (block.start - bounds.start, block.end - block.start);
            match strips.last_mut().filter(|strip| strip.len == len) {
                Some(strip) if strip.count == 1 => {
                    (strip.count, strip.stride) = (2, start - strip.start)
                }
                Some(strip) if strip.block(strip.count).start == start => strip.count += 1,
                _ => strips.push(Strip { start, len, count: 1, stride: len }),
            }
        }
        Some(Self { bounds, strips: (blocks.len() > 1).then(|| strips.into()) })
    }

    /// The same pattern from another first byte, unless it would pass the last address.
    pub fn moved_to(&self, start: u64) -> Option<Self> {
        let end = start.checked_add(self.bounds.end - self.bounds.start)?;
        Some(Self { bounds: start..end, strips: self.strips.clone() })
    }

    /// From the first to the last.
    pub fn bounds(&self) -> Range<u64> {
        self.bounds.clone()
    }

    /// Whether there is no gap.
    pub fn is_run(&self) -> bool {
        self.strips.is_none()
    }

    /// The memory that its pattern takes.
    pub fn weight(&self) -> usize {
        self.strips.as_deref().map_or(0, size_of_val)
    }

    /// The first block that ends after `address`.
    pub fn block_after(&self, address: u64) -> Option<Range<u64>> {
        let Some(strips) = &self.strips else {
            return Some(self.bounds()).filter(|bounds| bounds.end > address);
        };
        let (base, offset) = (self.bounds.start, address.saturating_sub(self.bounds.start));
        let is_before = |strip: &Strip| strip.block(strip.count - 1).end <= offset;
        let strip = strips.get(strips.partition_point(is_before))?;
        let passed =
            offset.checked_sub(strip.block(0).end).map_or(0, |rest| rest / strip.stride + 1);
        let block = strip.block(passed);
        Some(base + block.start..base + block.end)
    }

    /// The pairs of a block of each that share bytes, in order.
    pub fn meetings<'a>(&'a self, other: &'a Self) -> impl Iterator<Item = [Range<u64>; 2]> + 'a {
        let mut address = 0;
        std::iter::from_fn(move || {
            loop {
                let (own, other) = (self.block_after(address)?, other.block_after(address)?);
                let (start, end) = (own.start.max(other.start), own.end.min(other.end));
                address = start.max(end);
                if start < end {
                    return Some([own, other]);
                }
            }
        })
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use proptest::prelude::*;

    use super::*;

    /// Loops of blocks, so that strips form.
    fn blocks() -> impl Strategy<Value = Vec<Range<u64>>> {
        let strip =
            (0..200_u64, 1..6_u64, 1..8_u64, 1..20_u64).prop_map(|(start, len, count, stride)| {
                (0..count)
                    .map(|index| start + index * stride)
                    .map(|at| at..at + len)
                    .collect::<Vec<_>>()
            });
        prop::collection::vec(strip, 1..4).prop_map(|strips| strips.concat())
    }

    proptest! {
        #[test]
        fn two_sets_meet_in_exactly_their_common_bytes(one in blocks(), other in blocks()) {
            let all = |blocks: &[Range<u64>]| blocks.iter().cloned().flatten().collect::<BTreeSet<_>>();
            let expected: Vec<_> = all(&one).intersection(&all(&other)).copied().collect();
            let (one, other) = (Bytes::of_blocks(one).unwrap(), Bytes::of_blocks(other).unwrap());
            let found: Vec<_> = one.meetings(&other).flat_map(|[a, b]| a.start.max(b.start)..a.end.min(b.end)).collect();
            prop_assert_eq!(found, expected);
        }
    }
}
