//! Memory that the other processes of the host can map.
//!
//! A heap is one nameless [`file`], mapped chunk by chunk into an [`arena`], with a [`cache`] of freed
//! blocks in front. A peer maps a chunk when it first needs a byte of it, and keeps it. All bookkeeping
//! is in private memory, where no stray write of a peer can reach it.

mod arena;
mod cache;
mod extents;
mod file;
mod mapping;

use std::{
    collections::hash_map::Entry,
    path::{Path, PathBuf},
    ptr::{self, NonNull},
    sync::{Arc, Mutex, MutexGuard, Weak},
};

use bytemuck::{Pod, Zeroable};
use osc_rdma::{
    btl::BtlError,
    memory::{Allocation, Share, SharedMemory, Span},
};
use rustc_hash::FxHashMap;

use self::{
    arena::{Arena, GRAIN},
    cache::{Cache, MIN_BLOCK, block_size},
    file::Locator,
    mapping::Mapping,
};
use crate::host::unique_id;

/// The settings of a [`Heap`].
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct HeapConfig {
    /// The directory whose file system holds the memory. By default it is anonymous memory.
    pub backing_directory: Option<PathBuf>,
}

/// An allocator whose memory the same user's processes on this host can map.
///
/// It holds one descriptor and leaves no file behind. A forked child gets a copy-on-write view of the
/// memory, and errors from the heap.
pub struct Heap {
    config: HeapConfig,
    id: u64,
    generation: u32,
    this: Weak<Heap>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// Made by the first allocation.
    arena: Option<Arena>,
    cache: Cache,
    /// The size of each allocated block, by its address.
    allocated: FxHashMap<usize, usize>,
    /// The chunks of peers, by their heap's id and their place in its file.
    attached: FxHashMap<(u64, u32), Mapping>,
}

/// The contents of a [`Share`].
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Exported {
    heap: u64,
    file: Locator,
    /// The chunk's start in the file, in grains.
    chunk_start: u32,
    /// Its length, in grains.
    chunk_len: u32,
    /// The span's start in the chunk, in bytes.
    offset: u64,
}

impl Heap {
    /// An empty heap, which takes nothing from the system until it is used.
    pub fn new(config: HeapConfig) -> Arc<Self> {
        Arc::new_cyclic(|this| Self {
            config,
            id: unique_id(),
            generation: mapping::generation(),
            this: this.clone(),
            state: Mutex::default(),
        })
    }

    /// Allocates `len` bytes with any contents, aligned to the power of two `align` and to 64.
    pub fn alloc(&self, len: usize, align: usize) -> Result<NonNull<u8>, BtlError> {
        let Some(size) = block_size(len).filter(|_| align.is_power_of_two()) else {
            return Err(BtlError::Failed(format!(
                "cannot allocate {len} bytes aligned to {align}"
            )));
        };
        let align = align.max(MIN_BLOCK);
        let mut state = self.lock()?;
        let start = match state.cache.take(size, align) {
            Some(start) => start,
            None => state.carve(size, align, self.config.backing_directory.as_deref())?,
        };
        state.allocated.insert(start, size);
        Ok(NonNull::new(ptr::with_exposed_provenance_mut(start))
            .expect("nothing is mapped at null"))
    }

    /// Frees what [`alloc`](Self::alloc) returned. For any other pointer it does nothing and says false.
    ///
    /// # Safety
    /// The memory must be the caller's to free, and no process may use it afterwards.
    pub unsafe fn free(&self, start: NonNull<u8>) -> bool {
        let start = start.addr().get();
        let Ok(mut state) = self.lock() else { return false };
        let State { arena: Some(arena), cache, allocated, .. } = &mut *state else { return false };
        let Some(size) = allocated.remove(&start) else { return false };
        cache.put(start..start + size).into_iter().for_each(|block| arena.give(block));
        true
    }

    fn lock(&self) -> Result<MutexGuard<'_, State>, BtlError> {
        // A child shares the file, and may have inherited the lock from a thread that it lacks.
        if self.generation != mapping::generation() {
            return Err(BtlError::Failed(
                "a forked child cannot use its parent's shared memory".into(),
            ));
        }
        self.state.lock().map_err(|_| BtlError::Failed("the shared heap failed earlier".into()))
    }
}

impl State {
    /// Cuts a new block from the arena.
    fn carve(
        &mut self,
        size: usize,
        align: usize,
        directory: Option<&Path>,
    ) -> Result<usize, BtlError> {
        let arena = match &mut self.arena {
            Some(arena) => arena,
            none => none.insert(Arena::new(directory)?),
        };
        arena.take(size, align).or_else(|_| {
            self.cache.drain().into_iter().for_each(|block| arena.give(block));
            arena.take(size, align)
        })
    }
}

/// Frees a block when its [`Allocation`] is dropped.
struct Owner {
    heap: Arc<Heap>,
    block: Span,
}

impl Drop for Owner {
    fn drop(&mut self) {
        if let Some(start) = NonNull::new(self.block.start()) {
            // SAFETY: the block was this allocation's, which is gone.
            unsafe { self.heap.free(start) };
        }
    }
}

// SAFETY: `attach` maps the exporter's own file, in whole pages, and nothing is unmapped before `Drop`.
unsafe impl SharedMemory for Heap {
    fn allocate(&self, len: usize, align: usize) -> Result<Allocation, BtlError> {
        let heap = self.this.upgrade().expect("a heap lives in its Arc");
        let block = Span::new(self.alloc(len, align)?.as_ptr(), len);
        // SAFETY: the block is ours.
        unsafe { block.start().write_bytes(0, len) };
        // SAFETY: the owner keeps the heap, and so the mapping, alive.
        Ok(unsafe { Allocation::new(block, Owner { heap, block }) })
    }

    fn export(&self, span: Span) -> Option<Share> {
        let state = self.lock().ok()?;
        let arena = state.arena.as_ref()?;
        let (chunk, offset) = arena.find(span.start().addr())?;
        chunk.span().slice(offset, span.len())?;
        Some(Share(bytemuck::cast(Exported {
            heap: self.id,
            file: arena.locator(),
            chunk_start: (chunk.offset / GRAIN as u64).try_into().ok()?,
            chunk_len: (chunk.span().len() / GRAIN).try_into().ok()?,
            offset: offset as u64,
        })))
    }

    fn attach(&self, share: &Share, len: usize) -> Result<Allocation, BtlError> {
        let Exported { heap, file, chunk_start, chunk_len, offset } = bytemuck::cast(share.0);
        let start = u64::from(chunk_start) * GRAIN as u64;
        let end = start + u64::from(chunk_len) * GRAIN as u64;
        let mut state = self.lock()?;
        let chunk = if heap == self.id {
            state.arena.as_ref().and_then(|arena| arena.chunk_at(start)).map(|chunk| chunk.span())
        } else {
            Some(match state.attached.entry((heap, chunk_start)) {
                Entry::Occupied(known) => known.get().span(),
                Entry::Vacant(new) => {
                    new.insert(Mapping::foreign(&file.open(end)?, start..end)?).span()
                }
            })
        };
        let span = chunk.and_then(|chunk| chunk.slice(offset as usize, len));
        // SAFETY: the heap keeps every chunk mapped.
        span.map(|span| unsafe { Allocation::new(span, self.this.upgrade()) }).ok_or_else(|| {
            BtlError::Failed(format!(
                "{len} bytes at offset {offset} lie outside a peer's shared memory"
            ))
        })
    }
}
