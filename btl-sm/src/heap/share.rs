//! What a [`Share`] holds.

use std::ops::Range;

use bytemuck::{Pod, Zeroable};
use osc_rdma::memory::Share;

use super::{chunk::Chunk, locator::Locator, pages::GRAIN};

/// Names a chunk to other processes, for as long as it keeps its pages.
#[derive(Clone, Copy, PartialEq, Eq, Hash, Pod, Zeroable)]
#[repr(C)]
pub(super) struct ChunkName {
    /// The id of its heap, which only the job knows.
    pub heap: u64,
    version: u64,
    pub file: Locator,
    /// Its place in the file, in grains.
    start: u32,
    len: u32,
}

impl ChunkName {
    pub fn new(heap: u64, file: Locator, chunk: &Chunk) -> Option<Self> {
        Some(Self {
            heap,
            version: chunk.version,
            file,
            start: (chunk.offset / GRAIN as u64).try_into().ok()?,
            len: (chunk.span().len() / GRAIN).try_into().ok()?,
        })
    }

    pub fn in_file(&self) -> Range<u64> {
        let start = u64::from(self.start) * GRAIN as u64;
        start..start + u64::from(self.len) * GRAIN as u64
    }

    /// Whether this chunk has taken the place of `old` in their file.
    pub fn supersedes(&self, old: &Self) -> bool {
        let (bytes, old_bytes) = (self.in_file(), old.in_file());
        self.heap == old.heap
            && self.version > old.version
            && bytes.start < old_bytes.end
            && old_bytes.start < bytes.end
    }
}

/// The start of a span.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Exported {
    pub chunk: ChunkName,
    /// From the start of the chunk, in bytes.
    pub offset: u64,
}

impl From<Exported> for Share {
    fn from(exported: Exported) -> Self {
        Self(bytemuck::cast(exported))
    }
}

impl From<&Share> for Exported {
    fn from(share: &Share) -> Self {
        bytemuck::cast(share.0)
    }
}
