//! The heap behind `rsrdma exec --share-heap`, from which `src/share_heap.c` of the command takes the program's large blocks.
//!
//! It is apart from the engine's heap, since that one calls `malloc` under its lock, and since it is used
//! before there are any settings.

use std::{
    ptr::{self, NonNull},
    sync::{Arc, OnceLock},
};

use btl_sm::{Heap, HeapConfig, Sharing};
use osc_rdma::{
    btl::BtlError,
    memory::{Allocation, Share, SharedMemory, Span},
};

use crate::{fault::contain, process::HEAP, progress_thread};

/// `None` if this rank has no neighbour that could map it.
static PROGRAM_HEAP: OnceLock<Option<Arc<Heap>>> = OnceLock::new();

fn in_use() -> Option<&'static Arc<Heap>> {
    PROGRAM_HEAP.get()?.as_ref()
}

/// After a null, the block comes from the C library.
#[unsafe(no_mangle)]
extern "C" fn rsrdma_heap_allocate(len: usize, align: usize, is_zeroed: bool) -> *mut u8 {
    let allocate = || {
        let config = || HeapConfig { spawn: progress_thread::spawn, ..HeapConfig::default() };
        let new = || (!btl_sm::is_alone_on_host()).then(|| Heap::new(config()));
        let heap = PROGRAM_HEAP.get_or_init(new).as_ref()?;
        let allocate = if is_zeroed { Heap::alloc_zeroed } else { Heap::alloc };
        allocate(heap, len, align, Sharing::Shared).ok()
    };
    contain(|| Ok(allocate())).ok().flatten().map_or(ptr::null_mut(), NonNull::as_ptr)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rsrdma_heap_free(start: NonNull<u8>) {
    // SAFETY: the program has freed this block.
    _ = contain(|| Ok(in_use().map(|heap| unsafe { heap.free(start) })));
}

/// Copies from a block of this heap to zeros, and commits no page for what the program never touched.
#[unsafe(no_mangle)]
unsafe extern "C" fn rsrdma_heap_copy(to: *mut u8, from: *mut u8, len: usize) {
    let all = Span::new(from, len);
    let parts = contain(|| Ok(in_use().and_then(|heap| heap.parts_with_pages(all))));
    for part in parts.ok().flatten().unwrap_or_else(|| vec![all]) {
        // SAFETY: both blocks have `len` bytes, among which the part lies.
        unsafe {
            to.add(part.start().addr() - from.addr())
                .copy_from_nonoverlapping(part.start(), part.len())
        };
    }
}

/// The engine's heap, which also exports the program's.
pub struct BothHeaps;

// SAFETY: a heap attaches what any other of the host has exported, in this process too.
unsafe impl SharedMemory for BothHeaps {
    fn allocate(&self, len: usize, align: usize) -> Result<Allocation, BtlError> {
        HEAP.allocate(len, align)
    }

    fn allocate_private(&self, len: usize, align: usize) -> Option<Allocation> {
        HEAP.allocate_private(len, align)
    }

    fn export(&self, span: Span) -> Option<Share> {
        HEAP.export(span).or_else(|| in_use()?.export(span))
    }

    fn attach(&self, share: &Share, len: usize) -> Result<Allocation, BtlError> {
        HEAP.attach(share, len)
    }
}
