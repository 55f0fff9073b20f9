//! Memory that the other processes of the host can map.
//!
//! A heap is one nameless [`file`], mapped [`chunk`] by chunk into an [`arena`], with a [`cache`] of
//! small blocks in front. Peers map whole chunks, as [`attachments`]. All bookkeeping is in private
//! memory, where no stray write of a peer can reach it.
//!
//! Large blocks that no peer will map come from a second arena, of private memory, whose first touch costs
//! half as much. A [`background`] thread gives freed pages back, and makes [`huge_pages`] of those in use.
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
mod background;
mod cache;
mod chunk;
mod extents;
mod file;
mod huge_pages;
mod mapping;
mod server;
mod share;

use std::{
    io,
    os::fd::AsRawFd,
    path::PathBuf,
    ptr::NonNull,
    sync::{Arc, Mutex, MutexGuard, Weak},
    thread::{Builder, JoinHandle},
    time::{Duration, Instant},
};

use osc_rdma::{
    btl::BtlError,
    memory::{Allocation, Share, SharedMemory, Span},
};
use rustc_hash::FxHashMap;

use self::{
    arena::{Arena, DECAY, LASTING_DIRTY, MAX_DIRTY},
    attachments::Attachments,
    background::Background,
    cache::{Cache, MAX_BLOCK, MIN_BLOCK, block_size},
    file::BackingFile,
    mapping::pointer,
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
    /// Whether a thread may make huge pages, and give freed memory back after a delay instead of at once.
    pub background_thread: bool,
    /// Starts that thread, and the one that hands the memory to peers that cannot open it themselves.
    pub spawn: Spawn,
}

impl Default for HeapConfig {
    fn default() -> Self {
        Self {
            backing_directory: None,
            background_thread: true,
            spawn: |work| Builder::new().spawn(work),
        }
    }
}

/// Who may map a block.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sharing {
    /// Any peer.
    Shared,
    /// Nobody needs to. A small block may be shareable all the same.
    Private,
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
    /// Started when there is first work for it.
    background: Option<Background>,
    /// Each is made by its first allocation.
    shared: Option<Arena>,
    private: Option<Arena>,
    /// Of shared blocks.
    cache: Cache,
    /// The size and the arena of each allocated block, by its address.
    allocated: FxHashMap<usize, (usize, Sharing)>,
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
    pub fn alloc(
        &self,
        len: usize,
        align: usize,
        sharing: Sharing,
    ) -> Result<NonNull<u8>, BtlError> {
        self.lock()?.allocate(len, align, sharing, self).map(|start| pointer(start).cast())
    }

    /// As [`alloc`](Self::alloc), for zeros. It commits no page for them, unless the block is tiny.
    pub fn alloc_zeroed(
        &self,
        len: usize,
        align: usize,
        sharing: Sharing,
    ) -> Result<NonNull<u8>, BtlError> {
        let mut state = self.lock()?;
        let start = state.allocate(len, align, sharing, self)?;
        // SAFETY: the block has just been taken.
        unsafe { state.arena_of(start).zero(start..start + len) };
        Ok(pointer(start).cast())
    }

    /// Frees what either of those returned. For any other pointer it does nothing and says false.
    ///
    /// # Safety
    /// The memory must be the caller's to free, and no process may use it afterwards.
    pub unsafe fn free(&self, start: NonNull<u8>) -> bool {
        let start = start.addr().get();
        let Ok(mut state) = self.lock() else { return false };
        let Some((size, sharing)) = state.allocated.remove(&start) else { return false };
        // No private block is small enough to stay in the cache.
        let evicted = state.cache.put(start..start + size);
        if !evicted.is_empty() {
            let arena = state.arena(sharing).as_mut().expect("the block came from it");
            evicted.into_iter().for_each(|block| arena.give(block));
            state.limit_dirty_bytes(self);
        }
        true
    }

    /// The parts of some shared memory of this heap that are not known to be untouched.
    pub fn parts_with_pages(&self, span: Span) -> Option<Vec<Span>> {
        let (state, start) = (self.lock().ok()?, span.start().addr());
        let arena = state.shared.as_ref()?;
        let parts = arena.find(start)?.parts_with_pages(start..start + span.len(), arena.file());
        parts.into_iter().map(|part| span.slice(part.start - start, part.len())).collect()
    }

    /// Gives back all that is kept for reuse, and ends the heap's threads.
    ///
    /// Peers may keep the file alive after this process has ended, so call it when no more windows are
    /// to come. Earlier shares may fail to attach afterwards, but the heap stays usable.
    pub fn trim(&self) {
        let Ok(mut state) = self.lock() else { return };
        state.server = None;
        state.trim();
        let background = state.background.take();
        drop(state);
        background.into_iter().for_each(Background::join);
    }

    fn allocation(
        &self,
        len: usize,
        align: usize,
        sharing: Sharing,
    ) -> Result<Allocation, BtlError> {
        let block = Span::new(self.alloc_zeroed(len, align, sharing)?.as_ptr(), len);
        // SAFETY: the block's chunk stays mapped until the owner frees it.
        Ok(unsafe { Allocation::new(block, Owner { heap: self.this(), block }) })
    }

    /// Starts the server if peers need it. Starting a thread may call `malloc`, which may be this heap.
    fn open_to_peers(&self) -> Option<()> {
        let file = {
            let state = self.lock().ok().filter(|state| state.server.is_none())?;
            let file = state.shared.as_ref()?.file().filter(|_| is_closed_to_peers())?;
            file.file().ok()?.as_raw_fd()
        };
        let server = Server::start(self.id, file, self.config.spawn)
            .inspect_err(|cause| tracing::info!("cannot serve shared memory: {cause}"));
        self.lock().ok()?.server = Some(server.ok()?);
        Some(())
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
        sharing: Sharing,
        heap: &Heap,
    ) -> Result<usize, BtlError> {
        let Some(size) = block_size(len).filter(|_| align.is_power_of_two()) else {
            return Err(BtlError::Failed(format!(
                "cannot allocate {len} bytes aligned to {align}"
            )));
        };
        let align = align.max(MIN_BLOCK);
        let sharing = if size > MAX_BLOCK { sharing } else { Sharing::Shared };
        let start = match self.cache.take(size, align) {
            Some(start) => start,
            None => self.take_from_arena(size, align, sharing, heap)?,
        };
        self.allocated.insert(start, (size, sharing));
        Ok(start)
    }

    fn take_from_arena(
        &mut self,
        size: usize,
        align: usize,
        sharing: Sharing,
        heap: &Heap,
    ) -> Result<usize, BtlError> {
        let start = self.trim_on_failure(|state| match state.arena(sharing) {
            Some(arena) => arena.take(size, align),
            none => {
                let create = || BackingFile::create(heap.config.backing_directory.as_deref());
                let file = (sharing == Sharing::Shared).then(create).transpose()?;
                none.insert(Arena::new(file)).take(size, align)
            }
        })?;
        if self.arena(sharing).as_ref().is_some_and(Arena::wants_huge_pages) {
            self.run_background_within(huge_pages::FIRST_SCAN, heap);
        }
        Ok(start)
    }

    /// More may stay dirty only if the background thread will purge it soon.
    fn limit_dirty_bytes(&mut self, heap: &Heap) {
        if self.arenas().any(|arena| arena.dirty_bytes() > LASTING_DIRTY) {
            let will_decay = has_addresses_to_spare() && self.run_background_within(DECAY, heap);
            let limit = if will_decay { MAX_DIRTY } else { LASTING_DIRTY };
            self.arenas().for_each(|arena| arena.purge_down_to(limit));
        }
    }

    /// Says false if there can be no background thread.
    fn run_background_within(&mut self, delay: Duration, heap: &Heap) -> bool {
        if self.background.is_none() && heap.config.background_thread && has_addresses_to_spare() {
            self.background = Background::start(heap.this.clone(), heap.config.spawn).ok();
        }
        self.background.as_mut().map(|thread| thread.wake_by(Instant::now() + delay)).is_some()
    }

    fn arena(&mut self, sharing: Sharing) -> &mut Option<Arena> {
        match sharing {
            Sharing::Shared => &mut self.shared,
            Sharing::Private => &mut self.private,
        }
    }

    /// The arena of the allocated block at `start`.
    fn arena_of(&mut self, start: usize) -> &mut Arena {
        self.arena(self.allocated[&start].1).as_mut().expect("the block came from it")
    }

    fn arenas(&mut self) -> impl Iterator<Item = &mut Arena> {
        self.shared.iter_mut().chain(&mut self.private)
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
        if let Some(arena) = &mut self.shared {
            self.cache.drain().into_iter().for_each(|block| arena.give(block));
        }
        self.arenas().for_each(Arena::trim);
    }
}

/// Under a tight `ulimit -v`, neither dirty chunks nor a thread's `malloc` arena may take the program's room.
fn has_addresses_to_spare() -> bool {
    mapping::spare_addresses() >= MAX_DIRTY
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
        self.allocation(len, align, Sharing::Shared)
    }

    fn allocate_private(&self, len: usize, align: usize) -> Option<Allocation> {
        (len > MAX_BLOCK).then(|| self.allocation(len, align, Sharing::Private).ok()).flatten()
    }

    fn export(&self, span: Span) -> Option<Share> {
        let address = span.start().addr();
        let state = self.lock().ok()?;
        let arena = state.shared.as_ref();
        let own = arena.and_then(|arena| Some((arena.file()?, arena.find(address)?)));
        let (chunk, mapped) = match own {
            Some((file, chunk)) => (ChunkName::new(self.id, file.locator(), chunk)?, chunk.span()),
            None => state.attachments.find(address)?,
        };
        let offset = address - mapped.start().addr();
        mapped.slice(offset, span.len())?;
        drop(state);
        self.open_to_peers();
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
            let own = state.shared.as_ref().and_then(|arena| arena.chunk_at(chunk.in_file().start));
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
