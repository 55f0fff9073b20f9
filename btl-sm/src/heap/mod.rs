//! Memory that the other processes of the host can map.
//!
//! A heap is one nameless [`file`], mapped [`chunk`] by chunk into an [`arena`], with a [`cache`] of
//! small blocks in front. Peers map whole chunks, as [`attachments`]. All bookkeeping is in private
//! memory, where no stray write of a peer can reach it.
//!
//! Large blocks that no peer will map come from a second arena, of private memory, whose first touch costs
//! half as much. A [`background`] thread gives freed pages back, and makes [`huge_pages`] of those in use.
//!
//! # What the program can tell
//!
//! Stock Open MPI takes a window's memory from a shared mapping of its own, and that of `MPI_Alloc_mem` from
//! `malloc`. A heap's [`Purpose`] says which of the two it imitates, at a [`fork`] and under `madvise`. Either
//! way, a [`block`] is mapped afresh when it is freed, if the program has done anything to its pages.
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
mod block;
mod cache;
mod child;
mod chunk;
mod extents;
mod file;
mod fork;
mod huge_pages;
mod lease;
mod like_malloc;
mod locator;
mod mapping;
mod pages;
mod registry;
mod server;
mod share;
mod stack;
mod unhooked;
mod view;

use std::{
    collections::BTreeMap,
    io,
    ops::Range,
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

pub use self::like_malloc::{stands_in_for_malloc, unshare_pages, zero_dropped_pages};
use self::{
    arena::{Arena, Backing, DECAY, LASTING_DIRTY, MAX_DIRTY, Source, Taken},
    attachments::Attachments,
    background::Background,
    block::{Block, Shape},
    child::is_child,
    file::BackingFile,
    mapping::pointer,
    server::Server,
    share::{ChunkName, Exported},
};
use crate::host::{is_closed_to_peers, unique_id};

/// From this size on glibc's `malloc` always maps new pages, so programs get away with expecting zeros.
const ALWAYS_ZEROED: usize = 32 << 20;

/// Starts a thread.
pub type Spawn = fn(Box<dyn FnOnce() + Send>) -> io::Result<JoinHandle<()>>;

/// What a heap's memory stands in for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Purpose {
    /// A shared mapping. A forked child shares it, and keeps a block that its parent frees.
    Windows,
    /// `malloc`'s memory. A forked child gets a snapshot, and memory hooks must call [`zero_dropped_pages`].
    Malloc,
}

/// The settings of a [`Heap`].
#[derive(Clone, Debug)]
pub struct HeapConfig {
    /// What the memory stands in for.
    pub purpose: Purpose,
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
            purpose: Purpose::Windows,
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
    /// Nobody.
    Private,
}

/// An allocator whose memory the same user's processes on this host can map.
///
/// It holds one descriptor and leaves no file behind. A forked child gets errors from it.
pub struct Heap {
    config: HeapConfig,
    id: u64,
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
    /// By address.
    allocated: FxHashMap<usize, Block>,
    /// Freed blocks that a forked child may still need, by their birth and address.
    held: BTreeMap<(lease::Time, usize), Block>,
    attachments: Attachments,
    /// The latest chunks of new blocks: one for control blocks, and one for windows.
    located: [Option<ChunkName>; 2],
}

impl Heap {
    /// An empty heap, which takes nothing from the system until it is used.
    pub fn new(config: HeapConfig) -> Arc<Self> {
        fork::install_handlers();
        Arc::new_cyclic(|this| Self {
            config,
            id: unique_id(),
            this: this.clone(),
            state: Mutex::default(),
        })
    }

    /// Allocates `len` bytes aligned to the power of two `align` and to 64. From 32 MiB on they are zeros.
    pub fn alloc(
        &self,
        len: usize,
        align: usize,
        sharing: Sharing,
    ) -> Result<NonNull<u8>, BtlError> {
        if len >= ALWAYS_ZEROED {
            return self.alloc_zeroed(len, align, sharing);
        }
        self.lock()?.allocate(len, align, sharing, self).map(|taken| pointer(taken.start).cast())
    }

    /// As [`alloc`](Self::alloc), for zeros. It commits no page for them, unless the block is small.
    pub fn alloc_zeroed(
        &self,
        len: usize,
        align: usize,
        sharing: Sharing,
    ) -> Result<NonNull<u8>, BtlError> {
        let mut state = self.lock()?;
        let Taken { start, source } = state.allocate(len, align, sharing, self)?;
        // SAFETY: the block has just been taken.
        unsafe {
            match source {
                // A program that frees and allocates one size pays for these pages once, but for a search each time.
                Source::Cache => pointer(start).cast::<u8>().write_bytes(0, len),
                _ => state.arena_in_use(sharing).zero(start..start + len),
            }
        }
        Ok(pointer(start).cast())
    }

    /// Frees what either of those returned. For any other pointer it does nothing and says false.
    ///
    /// # Safety
    /// The memory must be the caller's to free, and no process may use it afterwards.
    pub unsafe fn free(&self, start: NonNull<u8>) -> bool {
        // SAFETY: the caller's promise.
        unsafe { self.free_from(Audience::Program, start) }
    }

    /// It takes system calls to find out what the program has done with a block.
    ///
    /// # Safety
    /// As for [`free`](Self::free).
    unsafe fn free_from(&self, audience: Audience, start: NonNull<u8>) -> bool {
        let start = start.addr().get();
        let Ok(mut state) = self.lock() else { return false };
        let Some(block) = state.allocated.remove(&start) else { return false };
        if audience == Audience::Engine {
            state.arena_in_use(block.sharing).give_unaltered(block);
            state.limit_dirty_bytes(self);
        } else if block.sharing == Sharing::Shared && state.child_may_need(block.born, self) {
            state.held.insert((block.born, start), block);
        } else {
            // SAFETY: the caller's promise.
            unsafe { state.arena_in_use(block.sharing).give(block) };
            state.release_held(self);
            state.limit_dirty_bytes(self);
        }
        true
    }

    /// The parts of some shared memory of this heap that are not known to be untouched.
    pub fn parts_with_pages(&self, span: Span) -> Option<Vec<Span>> {
        let (state, start) = (self.lock().ok()?, span.start().addr());
        let arena = state.shared.as_ref()?;
        let chunk =
            arena.find(start).filter(|chunk| chunk.mapping.shows_file_at(&addresses(span)))?;
        let parts = chunk.parts_with_pages(addresses(span), arena.file());
        parts.into_iter().map(|part| span.slice(part.start - start, part.len())).collect()
    }

    /// Whether the share is of this heap's own memory.
    pub fn owns(&self, share: &Share) -> bool {
        Exported::from(share).chunk.heap == self.id
    }

    /// Whether peers can map all of `span`.
    pub(crate) fn is_shareable(&self, span: Span) -> bool {
        self.export(span).is_some() || like_malloc::is_shareable(addresses(span))
    }

    /// Gives back all that is kept for reuse, and ends the heap's threads.
    ///
    /// Peers may keep the file alive after this process has ended, so call it when no more windows are
    /// to come. Earlier shares may fail to attach afterwards, but the heap stays usable.
    pub fn trim(&self) {
        let Ok(mut state) = self.lock() else { return };
        (state.server, state.located) = Default::default();
        state.release_held(self);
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
        audience: Audience,
    ) -> Result<Allocation, BtlError> {
        let block = Span::new(self.alloc_zeroed(len, align, sharing)?.as_ptr(), len);
        // SAFETY: the block's chunk stays mapped until the owner frees it.
        Ok(unsafe { Allocation::new(block, Owner { heap: self.this(), block, audience }) })
    }

    fn map(&self, share: &Share, len: usize, audience: Audience) -> Result<Allocation, BtlError> {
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
        let span = part_of(Some(mapped));
        let lent = span.as_ref().ok().copied().filter(|_| audience == Audience::Program);
        let user = User { heap: self.this(), chunk, lent };
        // SAFETY: the chunk stays mapped while it has this user.
        Ok(unsafe { Allocation::new(span?, user) })
    }

    /// Starts the server if peers need it. Starting a thread may call `malloc`, which may be this heap.
    fn open_to_peers(&self) -> Option<()> {
        let file = {
            let state = self.lock().ok().filter(|state| state.server.is_none())?;
            let file = state.shared.as_ref()?.file().filter(|_| is_closed_to_peers())?;
            file.file()?.as_raw_fd()
        };
        let server = Server::start(self.id, file, self.config.spawn)
            .inspect_err(|cause| tracing::info!("cannot serve shared memory: {cause}"));
        self.lock().ok()?.server = Some(server.ok()?);
        Some(())
    }

    fn create_backing(&self) -> Result<Backing, BtlError> {
        let file =
            BackingFile::create(self.config.backing_directory.as_deref(), self.config.purpose)?
                .into();
        Ok(Backing { heap: self.id, purpose: self.config.purpose, file })
    }

    fn this(&self) -> Arc<Self> {
        self.this.upgrade().expect("a heap lives in its Arc")
    }

    fn lock(&self) -> Result<MutexGuard<'_, State>, BtlError> {
        // A child shares the file, and may have inherited the lock from a thread that it lacks.
        if is_child() {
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
    ) -> Result<Taken, BtlError> {
        let shape = Shape::new(len, align).ok_or_else(|| {
            BtlError::Failed(format!("no block has that size and an alignment of {align}"))
        })?;
        let Taken { start, source } = self.take_from_arena(shape, sharing, heap)?;
        let born = if heap.config.purpose == Purpose::Windows { lease::now() } else { 0 };
        let (extent, start) = (start..start + shape.size, start + shape.align);
        let block = Block { extent, start, sharing, born };
        // SAFETY: the extent has just been taken.
        unsafe { block.write_guard(source == Source::Clean) };
        self.allocated.insert(start, block);
        Ok(Taken { start, source })
    }

    fn take_from_arena(
        &mut self,
        shape: Shape,
        sharing: Sharing,
        heap: &Heap,
    ) -> Result<Taken, BtlError> {
        let taken = self.trim_on_failure(|state| match state.arena(sharing) {
            Some(arena) => arena.take(shape),
            none => {
                let backing = (sharing == Sharing::Shared).then(|| heap.create_backing());
                none.insert(Arena::new(backing.transpose()?)).take(shape)
            }
        })?;
        if taken.source != Source::Cache && self.arena_in_use(sharing).wants_huge_pages() {
            self.run_background_within(huge_pages::FIRST_SCAN, heap);
        }
        Ok(taken)
    }

    /// Whether a forked child may need a shared block that was allocated at that time.
    fn child_may_need(&self, born: lease::Time, heap: &Heap) -> bool {
        let file = || self.shared.as_ref().and_then(Arena::file);
        match heap.config.purpose {
            Purpose::Windows => file().is_some_and(|file| file.is_leased(born)),
            Purpose::Malloc => fork::is_under_way(),
        }
    }

    /// A child that needs a block needs the older ones too, so the youngest goes first.
    fn release_held(&mut self, heap: &Heap) {
        while let Some((&(born, _), _)) = self.held.last_key_value()
            && !self.child_may_need(born, heap)
            && let Some((_, block)) = self.held.pop_last()
        {
            // SAFETY: it was freed earlier.
            unsafe { self.arena_in_use(Sharing::Shared).give(block) };
        }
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

    fn arena_in_use(&mut self, sharing: Sharing) -> &mut Arena {
        self.arena(sharing).as_mut().expect("a block came from it")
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
        self.arenas().for_each(Arena::trim);
    }
}

/// Under a tight `ulimit -v`, neither dirty chunks nor a thread's `malloc` arena may take the program's room.
fn has_addresses_to_spare() -> bool {
    mapping::spare_addresses() >= MAX_DIRTY
}

fn addresses(span: Span) -> Range<usize> {
    span.start().addr()..span.start().addr() + span.len()
}

/// Frees a block when its [`Allocation`] is dropped.
struct Owner {
    heap: Arc<Heap>,
    block: Span,
    audience: Audience,
}

impl Drop for Owner {
    fn drop(&mut self) {
        if let Some(start) = NonNull::new(self.block.start()) {
            // SAFETY: the block was this allocation's, which is gone.
            unsafe { self.heap.free_from(self.audience, start) };
        }
    }
}

/// Who gets the address of a block.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Audience {
    Engine,
    Program,
}

/// Releases a peer's chunk when its [`Allocation`] is dropped.
struct User {
    heap: Arc<Heap>,
    chunk: ChunkName,
    /// The whole block, if the program is given it.
    lent: Option<Span>,
}

impl Drop for User {
    fn drop(&mut self) {
        if let Ok(mut state) = self.heap.lock() {
            if let Some(block) = self.lent {
                // SAFETY: the allocation, which was the program's way to the block, is gone.
                unsafe { state.attachments.restore(&self.chunk, addresses(block)) };
            }
            state.attachments.release(&self.chunk);
        }
    }
}

// SAFETY: `attach` maps the exporter's own file, in whole pages, and unmaps no chunk that has a user.
unsafe impl SharedMemory for Heap {
    fn allocate(&self, len: usize, align: usize) -> Result<Allocation, BtlError> {
        self.allocation(len, align, Sharing::Shared, Audience::Program)
    }

    fn allocate_hidden(&self, len: usize, align: usize) -> Result<Allocation, BtlError> {
        self.allocation(len, align, Sharing::Shared, Audience::Engine)
    }

    fn allocate_private(&self, len: usize, align: usize) -> Option<Allocation> {
        self.allocation(len, align, Sharing::Private, Audience::Program).ok()
    }

    fn export(&self, span: Span) -> Option<Share> {
        let address = span.start().addr();
        let state = self.lock().ok()?;
        let arena = state.shared.as_ref();
        let own = arena.and_then(|arena| Some((arena.file()?, arena.find(address)?)));
        let (chunk, mapping) = match own {
            Some((file, chunk)) => {
                (ChunkName::new(self.id, file.locator(), chunk)?, &chunk.mapping)
            }
            None => state.attachments.find(address)?,
        };
        let offset = address - mapping.span().start().addr();
        mapping
            .span()
            .slice(offset, span.len())
            .filter(|_| mapping.shows_file_at(&addresses(span)))?;
        drop(state);
        self.open_to_peers();
        Some(Exported { chunk, offset: offset as u64 }.into())
    }

    fn locate(&self, span: Span) -> Option<Share> {
        let mut state = self.lock().ok()?;
        let (arena, address) = (state.shared.as_ref()?, span.start().addr());
        let own = arena.find(address)?;
        let chunk = ChunkName::new(self.id, arena.file()?.locator(), own)?;
        let offset = (address - own.span().start().addr()) as u64;
        // Peers keep a chunk mapped for a while, and then need not open the file.
        if !state.located.contains(&Some(chunk)) {
            state.located = [Some(chunk), state.located[0]];
            drop(state);
            self.open_to_peers();
        }
        Some(Exported { chunk, offset }.into())
    }

    fn attach(&self, share: &Share, len: usize) -> Result<Allocation, BtlError> {
        self.map(share, len, Audience::Engine)
    }

    fn attach_block(&self, share: &Share, len: usize) -> Result<Allocation, BtlError> {
        self.map(share, len, Audience::Program)
    }
}
