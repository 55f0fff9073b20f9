//! The process's heaps of shareable memory, which the engine sees as one.

use std::sync::{Arc, LazyLock, OnceLock};

use btl_sm::{Heap, HeapConfig, Purpose};
use osc_rdma::{
    btl::BtlError,
    memory::{Allocation, OnRemap, RemapWatch, Share, SharedMemory, Span},
};
use rsrdma_abi::launcher;

use crate::{exposed::Exposed, page_watch, parameters::settings, progress_thread};

/// Whether the launcher says that this is its job's only rank on the host.
pub static IS_ALONE_ON_HOST: LazyLock<bool> =
    LazyLock::new(|| launcher::ranks_on_host() == Some(1));

/// That of `rsrdma exec --share-heap`, if this rank has a neighbour that could map it.
pub static PROGRAM: OnceLock<Arc<Heap>> = OnceLock::new();

/// For allocated and shared windows, control blocks and rings.
pub static WINDOWS: LazyLock<Arc<Heap>> = LazyLock::new(|| new_heap(Purpose::Windows));

/// Never dropped: the application may keep memory from `MPI_Alloc_mem` beyond `MPI_Finalize`.
pub static ALLOC_MEM: LazyLock<Arc<Heap>> = LazyLock::new(|| new_heap(Purpose::Malloc));

fn new_heap(purpose: Purpose) -> Arc<Heap> {
    Heap::new(HeapConfig {
        purpose,
        backing_directory: settings().backing_directory.clone(),
        background_thread: settings().helper_thread,
        spawn: progress_thread::spawn,
    })
}

/// Gives back what MPI's heaps keep for reuse, and ends their threads.
pub fn trim() {
    WINDOWS.trim();
    ALLOC_MEM.trim();
}

pub struct AllHeaps;

fn all() -> impl Iterator<Item = &'static Arc<Heap>> {
    [&*WINDOWS, &*ALLOC_MEM].into_iter().chain(PROGRAM.get())
}

/// A heap attaches its own memory where that already is. Peers' memory is all kept by one.
fn heap_for(share: &Share) -> &'static Heap {
    all().find(|heap| heap.owns(share)).unwrap_or(&WINDOWS)
}

// SAFETY: a heap attaches what any other of the host has exported.
unsafe impl SharedMemory for AllHeaps {
    fn allocate(&self, len: usize, align: usize) -> Result<Allocation, BtlError> {
        WINDOWS.allocate(len, align)
    }

    fn allocate_hidden(&self, len: usize, align: usize) -> Result<Allocation, BtlError> {
        WINDOWS.allocate_hidden(len, align)
    }

    fn allocate_private(&self, len: usize, align: usize) -> Option<Allocation> {
        WINDOWS.allocate_private(len, align)
    }

    fn export(&self, span: Span) -> Option<Share> {
        all().find_map(|heap| heap.export(span))
    }

    fn locate(&self, span: Span) -> Option<Share> {
        WINDOWS.locate(span)
    }

    fn watch_remaps(&self, span: Span, on_remap: OnRemap) -> Option<RemapWatch> {
        // The neighbours of a stock library map an allocated window's memory too, so that needs no watch.
        let addresses = span.start().addr()..span.start().addr() + span.len();
        let is_watched = btl_sm::stands_in_for_malloc(addresses.clone()) && page_watch::start();
        is_watched.then(|| Box::new(Exposed::new(addresses, on_remap)) as RemapWatch)
    }

    fn attach(&self, share: &Share, len: usize) -> Result<Allocation, BtlError> {
        heap_for(share).attach(share, len)
    }

    fn attach_block(&self, share: &Share, len: usize) -> Result<Allocation, BtlError> {
        heap_for(share).attach_block(share, len)
    }
}
