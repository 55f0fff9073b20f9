//! Memory that the other processes of the host can map.
//!
//! A heap is one nameless [`file`], mapped [`chunk`] by chunk into an [`arena`], with a [`cache`] of
//! small blocks in front. Peers map whole chunks, as [`attachments`]. All bookkeeping is in private
//! memory, where no stray write of a peer can reach it.
//!
//! # Registration caches
//!
//! Open MPI, libfabric and UCX remember which pages they pinned at an address, until a hook in the C
//! library tells them otherwise. So no address may be used again with other pages behind it, unless
//! `munmap` or `madvise` was called on it in that same process.
//!
//! - The owner frees pages with `madvise(MADV_REMOVE)`, or after it has unmapped them.
//! - That also changes the pages in the mappings of peers, whose hooks see nothing. So the owner gives
//!   the chunk a new version, which every later share carries. A peer maps each version separately, and
//!   so never reaches a block through a mapping that is older than the block's pages.

mod arena;
mod attachments;
mod cache;
mod chunk;
mod extents;
mod file;
mod mapping;
mod server;
mod share;

use std::{
    io,
    path::{Path, PathBuf},
    ptr::{self, NonNull},
    sync::{Arc, Mutex, MutexGuard, Weak},
    thread::{Builder, JoinHandle},
};

use osc_rdma::{
    btl::BtlError,
    memory::{Allocation, Share, SharedMemory, Span},
};
use rustc_hash::FxHashMap;

use self::{
    arena::Arena,
    attachments::Attachments,
    cache::{Cache, MIN_BLOCK, block_size},
    server::Server,
    share::{ChunkName, Exported},
};
use crate::host::{is_closed_to_peers, unique_id};

/// Starts a thread.
pub type Spawn = fn(Box<dyn FnOnce() + Send>) -> io::Result<JoinHandle<()>>;

/// The settings of a [`Heap`].
#[derive(Clone, Debug)]
pub struct HeapConfig {
    /// The directory whose file system holds the memory. By default it is anonymous memory.
    pub backing_directory: Option<PathBuf>,
    /// Starts the thread that hands the memory to peers, where they cannot open it themselves.
    pub spawn: Spawn,
}

impl Default for HeapConfig {
    fn default() -> Self {
        Self { backing_directory: None, spawn: |work| Builder::new().spawn(work) }
    }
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
    /// Started by the first export that needs it. It is dropped before the arena closes the file.
    server: Option<Server>,
    /// Made by the first allocation.
    arena: Option<Arena>,
    cache: Cache,
    /// The size of each allocated block, by its address.
    allocated: FxHashMap<usize, usize>,
    attachments: Attachments,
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
        let start = self.lock()?.allocate(len, align, self.directory())?;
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

    /// Gives back all that is kept for reuse, and ends the heap's thread if it has one.
    ///
    /// Peers may keep the file alive after this process has ended, so call it when no more windows are
    /// to come. Earlier shares may fail to attach afterwards, but the heap stays usable.
    pub fn trim(&self) {
        if let Ok(mut state) = self.lock() {
            state.server = None;
            state.trim();
        }
    }

    fn directory(&self) -> Option<&Path> {
        self.config.backing_directory.as_deref()
    }

    fn this(&self) -> Arc<Self> {
        self.this.upgrade().expect("a heap lives in its Arc")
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
    fn allocate(
        &mut self,
        len: usize,
        align: usize,
        directory: Option<&Path>,
    ) -> Result<usize, BtlError> {
        let Some(size) = block_size(len).filter(|_| align.is_power_of_two()) else {
            return Err(BtlError::Failed(format!(
                "cannot allocate {len} bytes aligned to {align}"
            )));
        };
        let align = align.max(MIN_BLOCK);
        let start = match self.cache.take(size, align) {
            Some(start) => start,
            None => self.trim_on_failure(|state| state.arena(directory)?.take(size, align))?,
        };
        self.allocated.insert(start, size);
        Ok(start)
    }

    fn arena(&mut self, directory: Option<&Path>) -> Result<&mut Arena, BtlError> {
        Ok(match &mut self.arena {
            Some(arena) => arena,
            none => none.insert(Arena::new(directory)?),
        })
    }

    /// What is kept for reuse must not make a request fail, so a failed one is tried again without it.
    fn trim_on_failure<T>(
        &mut self,
        request: impl Fn(&mut Self) -> Result<T, BtlError>,
    ) -> Result<T, BtlError> {
        request(self).or_else(|_| {
            self.trim();
            request(self)
        })
    }

    fn trim(&mut self) {
        self.attachments.trim_to(0);
        if let Some(arena) = &mut self.arena {
            self.cache.drain().into_iter().for_each(|block| arena.give(block));
            arena.trim();
        }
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

/// Releases a peer's chunk when its [`Allocation`] is dropped.
struct User {
    heap: Arc<Heap>,
    chunk: ChunkName,
}

impl Drop for User {
    fn drop(&mut self) {
        if let Ok(mut state) = self.heap.lock() {
            state.attachments.release(&self.chunk);
        }
    }
}

// SAFETY: `attach` maps the exporter's own file, in whole pages, and unmaps no chunk that has a user.
unsafe impl SharedMemory for Heap {
    fn allocate(&self, len: usize, align: usize) -> Result<Allocation, BtlError> {
        let mut state = self.lock()?;
        let start = state.allocate(len, align, self.directory())?;
        // SAFETY: the block has just been taken.
        unsafe { state.arena(self.directory())?.zero(start..start + len) };
        let block = Span::new(ptr::with_exposed_provenance_mut(start), len);
        // SAFETY: the block's chunk stays mapped until the owner frees it.
        Ok(unsafe { Allocation::new(block, Owner { heap: self.this(), block }) })
    }

    fn export(&self, span: Span) -> Option<Share> {
        let address = span.start().addr();
        let State { server, arena, attachments, .. } = &mut *self.lock().ok()?;
        let own = arena.as_ref().and_then(|arena| Some((arena.file(), arena.find(address)?)));
        let (chunk, mapped) = match own {
            Some((file, chunk)) => {
                if server.is_none() && is_closed_to_peers() {
                    *server = Server::start(self.id, file.file(), self.config.spawn)
                        .inspect_err(|cause| tracing::info!("cannot serve shared memory: {cause}"))
                        .ok();
                }
                (ChunkName::new(self.id, file.locator(), chunk)?, chunk.span())
            }
            None => attachments.find(address)?,
        };
        let offset = address - mapped.start().addr();
        mapped.slice(offset, span.len())?;
        Some(Exported { chunk, offset: offset as u64 }.into())
    }

    fn attach(&self, share: &Share, len: usize) -> Result<Allocation, BtlError> {
        let Exported { chunk, offset } = share.into();
        let part_of = |mapped: Option<Span>| {
            mapped.and_then(|mapped| mapped.slice(offset as usize, len)).ok_or_else(|| {
                BtlError::Failed(format!(
                    "{len} bytes at offset {offset} lie outside a peer's shared memory"
                ))
            })
        };
        if chunk.heap == self.id {
            let state = self.lock()?;
            let own = state.arena.as_ref().and_then(|arena| arena.chunk_at(chunk.in_file().start));
            let span = part_of(own.map(|own| own.span()))?;
            // SAFETY: the chunk stays mapped for as long as the exported block is allocated.
            return Ok(unsafe { Allocation::new(span, self.this()) });
        }
        let mapped = self.lock()?.trim_on_failure(|state| state.attachments.acquire(&chunk))?;
        let user = User { heap: self.this(), chunk };
        // SAFETY: the chunk stays mapped while it has this user.
        Ok(unsafe { Allocation::new(part_of(Some(mapped))?, user) })
    }
}
