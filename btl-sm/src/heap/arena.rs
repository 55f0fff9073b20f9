//! An address space: chunks of one file or of private memory, and which parts of them are free.
//!
//! Freed blocks keep their pages, and are then called dirty. Purging takes the chunks that have waited
//! longest: they lose their free pages, or are unmapped if nothing in them is in use.

use std::{
    collections::BTreeMap,
    ops::Range,
    time::{Duration, Instant},
};

use nix::sys::sysinfo::sysinfo;
use osc_rdma::btl::BtlError;

use super::{
    Purpose,
    block::{Block, Shape},
    cache::Cache,
    chunk::{Chunk, Class},
    extents::Extents,
    file::BackingFile,
    lease, like_malloc,
    mapping::Mapping,
    pages::{GRAIN, HUGE_PAGE, PAGE},
    registry::Entry,
};

/// The largest blocks of [`Class::Small`] and [`Class::Medium`].
const MAX_SMALL: usize = 512 << 10;
const MAX_MEDIUM: usize = 32 << 20;

/// A new chunk adds half to what its class has in use, within these bounds. Peers map whole chunks, so they must be few
/// even for thousands of windows, yet not much larger than their contents.
const MIN_GROWTH: usize = 1 << 20;
const MAX_GROWTH: usize = 32 << 20;

/// How many bytes may be dirty for good, and how many for [`DECAY`] after they were freed.
pub(super) const LASTING_DIRTY: usize = 32 << 20;
pub(super) const MAX_DIRTY: usize = 256 << 20;
pub(super) const DECAY: Duration = Duration::from_secs(1);

/// The TLB covers a smaller heap well enough without huge pages.
const MIN_FOR_HUGE_PAGES: usize = 16 << 20;

/// How long one call may go on scanning for huge pages.
const SCAN_SLICE: Duration = Duration::from_millis(1);

/// The chunks of one class.
#[derive(Default)]
struct Pool {
    free: Extents,
    /// The room in all of them.
    bytes: usize,
}

/// What makes an arena's memory shareable.
pub(super) struct Backing {
    pub heap: u64,
    pub purpose: Purpose,
    /// Boxed, since [`like_malloc`] keeps its address.
    pub file: Box<BackingFile>,
}

/// Addresses that are safe to touch.
pub(super) struct Taken {
    pub start: usize,
    pub source: Source,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Source {
    Cache,
    Dirty,
    /// Its whole pages hold zeros.
    Clean,
}

pub(super) struct Arena {
    /// By address. They are dropped before the file is closed.
    chunks: BTreeMap<usize, Chunk>,
    cache: Cache,
    /// By class.
    pools: [Pool; 3],
    /// The sum over all chunks.
    dirty_bytes: usize,
    /// The source of versions.
    counter: u64,
    /// Without one, the memory is private.
    backing: Option<Backing>,
    /// The offsets of the file that no chunk has.
    vacant: Extents,
}

impl Arena {
    pub fn new(backing: Option<Backing>) -> Self {
        let mut vacant = Extents::default();
        vacant.give(0..isize::MAX as usize);
        Self {
            chunks: BTreeMap::new(),
            cache: Cache::default(),
            pools: Default::default(),
            dirty_bytes: 0,
            counter: 0,
            backing,
            vacant,
        }
    }

    pub fn file(&self) -> Option<&BackingFile> {
        self.backing.as_ref().map(|backing| &*backing.file)
    }

    /// The chunk that holds `address`.
    pub fn find(&self, address: usize) -> Option<&Chunk> {
        let (_, chunk) = self.chunks.range(..=address).next_back()?;
        chunk.room.contains(&address).then_some(chunk)
    }

    /// The chunk that starts at `offset` of the file.
    pub fn chunk_at(&self, offset: u64) -> Option<&Chunk> {
        self.chunks.values().find(|chunk| chunk.offset == offset)
    }

    pub fn take(&mut self, shape: Shape) -> Result<Taken, BtlError> {
        match self.cache.take(shape.size, shape.align) {
            Some(start) => Ok(Taken { start, source: Source::Cache }),
            None => self.take_from_chunks(shape),
        }
    }

    fn take_from_chunks(&mut self, Shape { size, align }: Shape) -> Result<Taken, BtlError> {
        // A chunk starts on a page, so a larger alignment may need padding.
        let padded = size.saturating_add(align.saturating_sub(*PAGE));
        let class = match padded {
            ..=MAX_SMALL => Class::Small,
            bytes if bytes <= MAX_MEDIUM => Class::Medium,
            _ => Class::Large,
        };
        let free = &mut self.pools[class as usize].free;
        // Peers map whole chunks, so a large block must not get one that is much larger.
        let may_reuse =
            class != Class::Large || free.best_fit(padded).is_some_and(|room| room / 2 <= size);
        let block = match may_reuse.then(|| free.take(size, align)).flatten() {
            Some(block) => block,
            None => {
                let start = self.grow(class, padded)?.next_multiple_of(align);
                self.pools[class as usize].free.remove(start..start + size);
                start..start + size
            }
        };
        let chunk = chunk_of(&mut self.chunks, block.start);
        let dirty = chunk.dirty.remove(block.clone());
        self.dirty_bytes -= dirty;
        if class != Class::Small {
            chunk.scan.rejuvenate();
        }
        let bytes = chunk.in_file(block.clone());
        if let Some(file) = self.file()
            && let Err(cause) = file.reserve(bytes)
        {
            let error = file.cannot_reserve(size, cause);
            self.give_to_chunk(block);
            self.trim();
            return Err(error);
        }
        Ok(Taken {
            start: block.start,
            source: if dirty == 0 { Source::Clean } else { Source::Dirty },
        })
    }

    pub fn dirty_bytes(&self) -> usize {
        self.dirty_bytes
    }

    pub fn wants_huge_pages(&self) -> bool {
        self.pools.iter().map(|pool| pool.bytes).sum::<usize>() >= MIN_FOR_HUGE_PAGES
    }

    /// Takes a block back, and undoes what the program has done to its pages. It is for the caller to limit
    /// the dirty bytes.
    ///
    /// # Safety
    /// The block must be from this arena, and no process may use it afterwards.
    pub unsafe fn give(&mut self, block: Block) {
        if let Some(pages) = block.pages()
            && let chunk = chunk_of(&mut self.chunks, block.start)
            && chunk.mapping.is_altered(&pages)
        {
            self.counter += 1;
            // SAFETY: the caller's promise.
            unsafe {
                if let Err(cause) = chunk.mapping.restore(pages.clone()) {
                    return tracing::debug!("freed memory stays in use: {cause}");
                }
                // They may lie on the NUMA node that the program chose.
                chunk.discard(pages, self.counter);
            }
            // Blocks from the cache would not be reserved again.
            return self.give_to_chunk(block.extent);
        }
        self.give_unaltered(block);
    }

    /// The same for a block whose pages are as they were given.
    pub fn give_unaltered(&mut self, block: Block) {
        self.cache.put(block.extent).into_iter().for_each(|evicted| self.give_to_chunk(evicted));
    }

    fn give_to_chunk(&mut self, block: Range<usize>) {
        let chunk = chunk_of(&mut self.chunks, block.start);
        let (start, class) = (chunk.room.start, chunk.class);
        let is_unused = self.pools[class as usize].free.give(block.clone()) == chunk.room;
        // An unused chunk counts in full, so that the limit bounds addresses as well as pages.
        let dirty = if is_unused { chunk.room.clone() } else { block };
        self.dirty_bytes += dirty.len() - chunk.dirty.remove(dirty.clone());
        chunk.dirty.give(dirty);
        chunk.last_freed = Instant::now();
        // Such a chunk is not worth the place of the others. Its first page is a guard.
        let file = self.backing.as_ref().map(|backing| &*backing.file);
        let has_no_pages =
            || chunk.parts_with_pages(start + *PAGE..chunk.room.end, file).is_empty();
        if class == Class::Large && (chunk.dirty.bytes() > MAX_DIRTY || has_no_pages()) {
            self.purge(start);
        }
    }

    /// Purges what has decayed, scans for huge pages for a moment, and returns when to call again.
    pub fn run_due_work(&mut self, now: Instant) -> Option<Instant> {
        while let Some((freed, start)) = self.next_to_purge(LASTING_DIRTY)
            && freed + DECAY <= now
        {
            self.purge(start);
        }
        for chunk in self.chunks.values_mut().filter(|chunk| is_scanned(chunk)) {
            while chunk.scan.due <= now && now.elapsed() < SCAN_SLICE {
                chunk.step_scan();
            }
        }
        let scans =
            self.chunks.values().filter(|chunk| is_scanned(chunk)).map(|chunk| chunk.scan.due);
        scans.chain(self.next_to_purge(LASTING_DIRTY).map(|(freed, _)| freed + DECAY)).min()
    }

    /// Gives all that is free back to the system.
    pub fn trim(&mut self) {
        self.cache.drain().into_iter().for_each(|block| self.give_to_chunk(block));
        self.purge_down_to(0);
    }

    /// Fills a block with zeros.
    ///
    /// # Safety
    /// The block must have been taken, and no process may be using it.
    pub unsafe fn zero(&mut self, block: Range<usize>) {
        let chunk = chunk_of(&mut self.chunks, block.start);
        let file = self.backing.as_ref().map(|backing| &*backing.file);
        // SAFETY: the block is in this chunk, and unused.
        let is_unwritten = unsafe { chunk.zero(block.clone(), file) };
        if is_unwritten && !file.is_some_and(BackingFile::must_reserve) {
            self.counter += 1;
            // SAFETY: discarded pages read as zeros, as these do now.
            unsafe { chunk.discard(block, self.counter) };
        }
    }

    /// Purges chunks until at most `limit` bytes are dirty.
    pub fn purge_down_to(&mut self, limit: usize) {
        while let Some((_, start)) = self.next_to_purge(limit) {
            self.purge(start);
        }
    }

    /// If over `limit` bytes are dirty, the chunk that has waited longest: since when, and its address.
    fn next_to_purge(&self, limit: usize) -> Option<(Instant, usize)> {
        let dirty = self.chunks.values().filter(|chunk| chunk.dirty.bytes() > 0);
        let waiting = dirty.map(|chunk| (chunk.last_freed, chunk.room.start));
        (self.dirty_bytes > limit).then(|| waiting.min()).flatten()
    }

    /// Gives a chunk's free pages back to the system, and the chunk too if it is unused.
    fn purge(&mut self, start: usize) {
        let chunk = chunk_of(&mut self.chunks, start);
        let pool = &mut self.pools[chunk.class as usize];
        self.dirty_bytes -= chunk.dirty.bytes();
        if pool.free.containing(start).as_ref() != Some(&chunk.room) {
            self.counter += 1;
            return chunk.discard_dirty(&pool.free, self.counter);
        }
        pool.bytes -= pool.free.remove(chunk.room.clone());
        let bytes = chunk.in_file(start..start + chunk.span().len());
        // Unmapping first tells the registration caches, which would not notice the hole.
        self.chunks.remove(&start);
        self.file().iter().for_each(|file| file.punch_hole(bytes.clone()));
        self.vacant.give(bytes.start as usize..bytes.end as usize);
    }

    /// Adds a chunk with room for `size` bytes, and returns its address.
    fn grow(&mut self, class: Class, size: usize) -> Result<usize, BtlError> {
        // The kernel refuses such a `malloc`, but would let a sparse file pretend.
        let memory = sysinfo().map_or(u64::MAX, |host| host.ram_total() + host.swap_total());
        if size as u64 > memory || size > isize::MAX as usize / 2 {
            return Err(BtlError::Failed(format!("the host has {memory} bytes of memory")));
        }
        let pool = &self.pools[class as usize];
        let growth = ((pool.bytes - pool.free.bytes()) / 2).clamp(MIN_GROWTH, MAX_GROWTH);
        let pages = size.next_multiple_of(*PAGE);
        let generous = (growth / pages).max(1) * pages;
        self.add_chunk(class, generous).or_else(|_| self.add_chunk(class, pages))
    }

    fn add_chunk(&mut self, class: Class, room: usize) -> Result<usize, BtlError> {
        let align = if room < HUGE_PAGE { GRAIN } else { HUGE_PAGE };
        let place = self.vacant.take((room + 1).next_multiple_of(GRAIN), align);
        let place = place.expect("a file has more offsets than a process has addresses");
        let bytes = place.start as u64..place.end as u64;
        let mapping = self.map(bytes.clone()).inspect_err(|_| _ = self.vacant.give(place))?;
        self.counter += 1;
        let chunk = Chunk::new(mapping, class, bytes.start, room, self.counter);
        let (start, pool) = (chunk.room.start, &mut self.pools[class as usize]);
        pool.bytes += room;
        pool.free.give(chunk.room.clone());
        self.chunks.insert(start, chunk);
        Ok(start)
    }

    fn map(&self, bytes: Range<u64>) -> Result<(Mapping, Option<Entry>), BtlError> {
        let Some(Backing { heap, purpose, file }) = &self.backing else {
            return Ok((Mapping::private((bytes.end - bytes.start) as usize)?, None));
        };
        let mapping = file.map(bytes)?;
        let entry = mapping.view().map(|view| match purpose {
            Purpose::Windows => lease::list(*heap, file.locator()),
            // SAFETY: a chunk drops its entry before its mapping, and the arena its chunks before the file.
            Purpose::Malloc => unsafe { like_malloc::list(view, file) },
        });
        Ok((mapping, entry))
    }
}

/// Whether a chunk can hold a huge page, and has a block in use.
fn is_scanned(chunk: &Chunk) -> bool {
    chunk.room.len() >= HUGE_PAGE && chunk.dirty.bytes() < chunk.room.len()
}

fn chunk_of(chunks: &mut BTreeMap<usize, Chunk>, address: usize) -> &mut Chunk {
    chunks.range_mut(..=address).next_back().expect("every block lies in a chunk").1
}
