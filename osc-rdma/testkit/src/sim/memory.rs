//! Simulated shared memory. It notices a write after it was freed.

use std::{
    collections::{BTreeMap, HashSet},
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    thread,
};

use osc_rdma::{
    btl::BtlError,
    memory::{Allocation, Share, SharedMemory, Span},
};

use crate::Scaffolding;

const FREED: u8 = 0xfd;

struct Block {
    rank: usize,
    host: u64,
    span: Span,
    is_freed: bool,
    /// Peers keep their mappings, so the memory stays until the simulation ends.
    _backing: Vec<u8>,
}

#[derive(Default)]
struct State {
    /// By address.
    blocks: BTreeMap<usize, Block>,
    exhausted: HashSet<usize>,
}

impl State {
    fn block(&self, span: Span) -> Option<&Block> {
        let (&start, block) = self.blocks.range(..=span.start().addr()).next_back()?;
        block
            .span
            .slice(span.start().addr() - start, span.len())
            .filter(|_| !block.is_freed)
            .map(|_| block)
    }
}

impl Drop for State {
    fn drop(&mut self) {
        for Block { rank, span, .. } in self.blocks.values().filter(|block| block.is_freed) {
            // SAFETY: the backing is alive, and every user of it is gone.
            let bytes = unsafe { std::slice::from_raw_parts(span.start(), span.len()) };
            let is_untouched = bytes == vec![FREED; bytes.len()];
            assert!(
                is_untouched || thread::panicking(),
                "rank {rank}'s memory was written after it was freed"
            );
        }
    }
}

/// The shared memory of all ranks.
#[derive(Clone, Default)]
pub struct Heaps(Arc<Mutex<State>>);

impl Heaps {
    fn lock(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(super) fn of(&self, rank: usize, host: u64) -> Heap {
        Heap { heaps: self.clone(), rank, host }
    }

    /// Makes `rank`'s allocations fail from now on.
    pub fn exhaust(&self, rank: usize) {
        self.lock().exhausted.insert(rank);
    }

    /// How many allocations `rank` holds.
    pub fn allocations(&self, rank: usize) -> usize {
        self.lock().blocks.values().filter(|block| block.rank == rank && !block.is_freed).count()
    }
}

pub(super) struct Heap {
    heaps: Heaps,
    rank: usize,
    host: u64,
}

struct Owner(Heaps, Span);

impl Drop for Owner {
    fn drop(&mut self) {
        // The peers of a rank that has failed are still at work in its memory.
        if thread::panicking() {
            return;
        }
        let Self(heaps, span) = self;
        heaps.lock().blocks.get_mut(&span.start().addr()).expect("blocks stay").is_freed = true;
        // SAFETY: the block's backing lives as long as `heaps`.
        unsafe { span.start().write_bytes(FREED, span.len()) };
    }
}

// SAFETY: all ranks are in one address space, and blocks live as long as any heap does.
unsafe impl SharedMemory for Heap {
    fn allocate(&self, len: usize, align: usize) -> Result<Allocation, BtlError> {
        assert!(
            len > 0 && align.is_power_of_two(),
            "an allocation of {len} bytes, aligned to {align}"
        );
        let mut state = self.heaps.lock();
        if state.exhausted.contains(&self.rank) || len > 1 << 32 {
            return Err(BtlError::Failed("the simulated heap is exhausted".into()));
        }
        let mut backing = vec![0; len + align];
        let start = backing.as_mut_ptr();
        let span = Span::new(start.wrapping_add(start.align_offset(align)), len);
        let block =
            Block { rank: self.rank, host: self.host, span, is_freed: false, _backing: backing };
        let scaffolding = Scaffolding::enter();
        state.blocks.insert(span.start().expose_provenance(), block);
        drop(scaffolding);
        // SAFETY: the owner keeps the heaps, and so the block, alive.
        Ok(unsafe { Allocation::new(span, Owner(self.heaps.clone(), span)) })
    }

    fn export(&self, span: Span) -> Option<Share> {
        self.heaps.lock().block(span).filter(|block| block.rank == self.rank)?;
        let mut share = Share([0; 48]);
        share.0[40..].copy_from_slice(&span.start().addr().to_ne_bytes());
        Some(share)
    }

    fn attach(&self, share: &Share, len: usize) -> Result<Allocation, BtlError> {
        let address = usize::from_ne_bytes(*share.0.last_chunk().expect("a share is longer"));
        let span = Span::new(std::ptr::with_exposed_provenance_mut(address), len);
        let host = self.heaps.lock().block(span).map(|block| block.host);
        assert_eq!(host, Some(self.host), "{span:?} is not shared memory of this host");
        // SAFETY: blocks live as long as the heaps.
        Ok(unsafe { Allocation::new(span, self.heaps.clone()) })
    }
}
