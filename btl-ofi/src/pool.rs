//! Registered buffers of one size.

use memmap2::{MmapMut, MmapRaw};
use osc_rdma::{btl::BtlError, memory::Span};

use crate::{
    fabric::{Access, Rail},
    registry::{Operand, Registry},
};

/// What a pool starts with, unless one buffer is larger. It is small, since it may be locked memory.
const FIRST_CHUNK: usize = 16 << 10;
/// How often the size of the next chunk doubles.
const DOUBLINGS: usize = 4;
const CACHE_LINE: usize = 64;
const HALF_PAGE: usize = 2 << 10;

/// Grows on demand and never shrinks, so its users bound how much they take. It must outlive the
/// endpoints and the registry.
pub struct Pool {
    size: usize,
    /// The buffer given back last goes out first, while it is still in the cache.
    free: Vec<Operand>,
    chunks: Vec<MmapRaw>,
}

impl Pool {
    /// A pool with some buffers of `size` bytes, which will do if no more can be registered later.
    pub fn new(size: usize, registry: &mut Registry, rails: &[Rail]) -> Result<Self, BtlError> {
        let mut pool = Self { size, free: Vec::new(), chunks: Vec::new() };
        pool.grow(registry, rails)?;
        Ok(pool)
    }

    /// The bytes in a buffer.
    pub fn size(&self) -> usize {
        self.size
    }

    /// Lends a buffer.
    pub fn take(&mut self, registry: &mut Registry, rails: &[Rail]) -> Result<Operand, BtlError> {
        loop {
            match self.free.pop() {
                Some(buffer) => return Ok(buffer),
                None => self.grow(registry, rails)?,
            }
        }
    }

    /// Takes a buffer back.
    pub fn give(&mut self, buffer: Operand) {
        self.free.push(buffer);
    }

    #[cold]
    fn grow(&mut self, registry: &mut Registry, rails: &[Rail]) -> Result<(), BtlError> {
        let stride = self.size.next_multiple_of(CACHE_LINE);
        let count = ((FIRST_CHUNK << self.chunks.len().min(DOUBLINGS)) / stride).max(1);
        // A long buffer must not start a page, for the sake of the kernel's copy: see `aliasing`.
        let start = if stride > FIRST_CHUNK { HALF_PAGE } else { 0 };
        let chunk =
            MmapMut::map_anon(start + count * stride).map(MmapRaw::from).map_err(|error| {
                BtlError::Failed(format!("cannot allocate message buffers: {error}"))
            })?;
        let span = Span::new(chunk.as_mut_ptr(), chunk.len());
        // SAFETY: the chunk lasts as long as the pool, which outlives the registry.
        let whole = unsafe { registry.acquire(rails, span, Access::Buffers) }?;
        self.chunks.push(chunk);
        self.free
            .extend((0..count).rev().map(|index| whole.part(start + index * stride, self.size)));
        Ok(())
    }
}
