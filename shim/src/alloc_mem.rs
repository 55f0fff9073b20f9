//! Serves `MPI_Alloc_mem` from memory that the ranks of a host can map.

use std::{
    ptr::NonNull,
    sync::{
        LazyLock,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use btl_sm::Sharing;

use crate::{
    fault::contain,
    heaps::{ALLOC_MEM, IS_ALONE_ON_HOST},
    page_watch,
};

static IS_SERVING: AtomicBool = AtomicBool::new(false);

pub(crate) fn set_serving(is_serving: bool) {
    // Its fork handlers should come before the program's.
    LazyLock::force(&ALLOC_MEM);
    LazyLock::force(&IS_ALONE_ON_HOST);
    IS_SERVING.store(is_serving, Relaxed);
}

/// Whether the program's requests should come here.
pub fn is_serving() -> bool {
    IS_SERVING.load(Relaxed)
}

/// After `None`, the library's own allocator should try.
pub fn allocate(size: usize, align: usize) -> Option<NonNull<u8>> {
    let allocate = || {
        // Shareable memory can pass for `malloc`'s only while it is watched.
        let is_shared = !*IS_ALONE_ON_HOST && page_watch::start();
        let sharing = if is_shared { Sharing::Shared } else { Sharing::Private };
        ALLOC_MEM
            .alloc(size, align.checked_next_power_of_two()?, sharing)
            .inspect_err(|error| tracing::info!("MPI_Alloc_mem gets private memory: {error}"))
            .ok()
    };
    contain(|| Ok(allocate())).ok().flatten()
}

/// Frees a block if it came from [`allocate`], and returns whether it did.
///
/// # Safety
/// The program must have given it up.
pub unsafe fn free(start: NonNull<u8>) -> bool {
    // SAFETY: the caller's promise.
    contain(|| Ok(unsafe { ALLOC_MEM.free(start) })).unwrap_or(true)
}
