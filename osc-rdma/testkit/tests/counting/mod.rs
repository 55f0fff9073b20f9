//! Counts the memory and the messages of each rank.

use std::{
    alloc::{GlobalAlloc, Layout, System},
    cell::Cell,
};

use osc_rdma::Result;
use osc_testkit::{
    Job, Rank, Scaffolding,
    sim::{Network, Simulation},
};

#[derive(Clone, Copy)]
pub struct Heap {
    pub allocations: usize,
    pub held: isize,
    pub peak: isize,
}

thread_local!(pub static HEAP: Cell<Heap> = const { Cell::new(Heap { allocations: 0, held: 0, peak: 0 }) });

/// Counts what each thread allocates for its engine.
struct Counting;

impl Counting {
    fn note(bytes: isize) {
        if !Scaffolding::is_entered() {
            let Heap { allocations, held, peak } = HEAP.get();
            let (allocations, held) = (allocations + usize::from(bytes > 0), held + bytes);
            HEAP.set(Heap { allocations, held, peak: peak.max(held) });
        }
    }
}

// SAFETY: the system's allocator does the work.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        Self::note(layout.size() as isize);
        // SAFETY: the caller's promise.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, start: *mut u8, layout: Layout) {
        Self::note(-(layout.size() as isize));
        // SAFETY: the caller's promise.
        unsafe { System.dealloc(start, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

/// A job whose ranks do all their work on their own threads.
pub fn job(simulation: &Simulation, ranks: usize) -> Job<'_> {
    Job::new(simulation, ranks).configure(|_, config| config.helper_thread = false)
}

/// The messages and bytes that a rank sends while all ranks do `work`.
pub fn traffic(
    btl: &Network,
    rank: &Rank,
    work: impl FnOnce() -> Result<()>,
) -> Result<(usize, usize)> {
    let before = btl.counts(rank.index);
    rank.barrier();
    work()?;
    rank.barrier();
    let after = btl.counts(rank.index);
    rank.barrier();
    Ok((after.messages - before.messages, after.bytes - before.bytes))
}
