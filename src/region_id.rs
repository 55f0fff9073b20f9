//! The names of a dynamic window's regions.

use bytemuck::{Pod, Zeroable};

use crate::Rank;

/// The name of an attached region, which any rank can [open](crate::Window::open_region).
///
/// It is plain data: store it in a window, or send it as a `[u64; 2]`. A stale or made-up one is
/// harmless, and the zeroed one names no region.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Pod, Zeroable)]
#[repr(C)]
pub struct RegionId {
    pub(crate) rank: Rank,
    pub(crate) slot: u32,
    pub(crate) serial: u64,
}

impl RegionId {
    /// The rank that attached the region.
    pub fn rank(self) -> Rank {
        self.rank
    }
}

impl From<[u64; 2]> for RegionId {
    fn from(words: [u64; 2]) -> Self {
        bytemuck::cast(words)
    }
}

impl From<RegionId> for [u64; 2] {
    fn from(id: RegionId) -> Self {
        bytemuck::cast(id)
    }
}
