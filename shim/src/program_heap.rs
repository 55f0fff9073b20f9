//! The heap behind `rsrdma exec --share-heap`, from which `launch/src/share_heap.c` takes the program's large blocks.
//!
//! It is apart from the other heaps, since those call `malloc` under their locks, and since it is used
//! before there are any settings.

use std::ptr::{self, NonNull};

use btl_sm::{Heap, HeapConfig, Purpose, Sharing};
use osc_rdma::memory::Span;

use crate::{
    fault::contain,
    heaps::{IS_ALONE_ON_HOST, PROGRAM},
    progress_thread,
};

/// Called before `main`, so that the heap's fork handlers come before the program's.
#[unsafe(no_mangle)]
extern "C" fn rsrdma_heap_start() {
    let (purpose, spawn) = (Purpose::Malloc, progress_thread::spawn);
    let heap = || Heap::new(HeapConfig { purpose, spawn, ..HeapConfig::default() });
    _ = contain(|| Ok((!*IS_ALONE_ON_HOST).then(|| PROGRAM.get_or_init(heap))));
}

/// After a null, the block comes from the C library.
#[unsafe(no_mangle)]
extern "C" fn rsrdma_heap_allocate(len: usize, align: usize, is_zeroed: bool) -> *mut u8 {
    let allocate = || {
        let allocate = if is_zeroed { Heap::alloc_zeroed } else { Heap::alloc };
        allocate(PROGRAM.get()?, len, align, Sharing::Shared).ok()
    };
    contain(|| Ok(allocate())).ok().flatten().map_or(ptr::null_mut(), NonNull::as_ptr)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rsrdma_heap_free(start: NonNull<u8>) {
    // SAFETY: the program has freed this block.
    _ = contain(|| Ok(PROGRAM.get().map(|heap| unsafe { heap.free(start) })));
}

/// Called before the program's `madvise(MADV_DONTNEED)`.
#[unsafe(no_mangle)]
unsafe extern "C" fn rsrdma_heap_drop_pages(start: usize, len: usize) {
    // SAFETY: that is the program's advice.
    unsafe { btl_sm::zero_dropped_pages(start..start.saturating_add(len)) };
}

/// Called before the program's `mremap`.
#[unsafe(no_mangle)]
unsafe extern "C" fn rsrdma_heap_move_pages(start: usize, len: usize) {
    // SAFETY: the program is about to move them.
    unsafe { btl_sm::unshare_pages(start..start.saturating_add(len)) };
}

/// Copies from a block of this heap to zeros, and commits no page for what the program never touched.
#[unsafe(no_mangle)]
unsafe extern "C" fn rsrdma_heap_copy(to: *mut u8, from: *mut u8, len: usize) {
    let all = Span::new(from, len);
    let parts = contain(|| Ok(PROGRAM.get().and_then(|heap| heap.parts_with_pages(all))));
    for part in parts.ok().flatten().unwrap_or_else(|| vec![all]) {
        // SAFETY: both blocks have `len` bytes, among which the part lies.
        unsafe {
            to.add(part.start().addr() - from.addr())
                .copy_from_nonoverlapping(part.start(), part.len())
        };
    }
}
