//! One mapping of an arena, and the pages behind it.

use std::{iter, mem, ops::Range, ptr, slice, time::Instant};

use osc_rdma::memory::Span;

use super::{
    extents::Extents, file::BackingFile, huge_pages::Scan, mapping::Mapping, pages::PAGE,
    registry::Entry,
};

/// Writing this many zeros is cheaper than asking the kernel which pages exist.
const ALWAYS_WRITTEN: usize = 16 << 10;

/// Which blocks a chunk serves. Small ones are kept apart, so that no ring or control block keeps a
/// large chunk mapped.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Class {
    Small,
    Medium,
    /// Blocks of at least half the chunk.
    Large,
}

pub(super) struct Chunk {
    /// Tells forked children and memory hooks of a shared chunk. It is dropped before the mapping.
    _entry: Option<Entry>,
    pub mapping: Mapping,
    pub class: Class,
    /// Where it starts in the file.
    pub offset: u64,
    /// The addresses that blocks may take. The mapping is longer, so that the free extents of two
    /// chunks never join.
    pub room: Range<usize>,
    /// Unique in the heap, and replaced whenever pages are discarded.
    pub version: u64,
    /// The free addresses that may still have pages.
    pub dirty: Extents,
    /// When a block was last freed.
    pub last_freed: Instant,
    pub scan: Scan,
    /// How many times in a row [`zero`](Self::zero) found pages, but only zeros in them.
    found_unwritten: u32,
}

impl Chunk {
    pub fn new(
        (mapping, entry): (Mapping, Option<Entry>),
        class: Class,
        offset: u64,
        room: usize,
        version: u64,
    ) -> Self {
        let start = mapping.span().start().addr();
        Self {
            _entry: entry,
            mapping,
            class,
            offset,
            room: start..start + room,
            version,
            dirty: Extents::default(),
            last_freed: Instant::now(),
            scan: Scan::new(),
            found_unwritten: 0,
        }
    }

    pub fn span(&self) -> Span {
        self.mapping.span()
    }

    /// Takes one step of the scan for huge pages.
    pub fn step_scan(&mut self) {
        self.scan.step(&self.mapping, &self.room);
    }

    /// Where the bytes at some addresses of this chunk are in the file.
    pub fn in_file(&self, addresses: Range<usize>) -> Range<u64> {
        let start = self.offset + (addresses.start - self.room.start) as u64;
        start..start + addresses.len() as u64
    }

    /// The parts of some addresses that have pages: data in the file, or without one, resident memory.
    pub fn parts_with_pages(
        &self,
        addresses: Range<usize>,
        file: Option<&BackingFile>,
    ) -> Vec<Range<usize>> {
        let Some(file) = file else { return self.mapping.resident(addresses) };
        let address = |offset: u64| self.room.start + (offset - self.offset) as usize;
        let data = file.data_in(self.in_file(addresses));
        data.map(|data| address(data.start)..address(data.end)).collect()
    }

    /// Gives the whole pages among some addresses back to the system, and takes on `version` if there are any.
    ///
    /// # Safety
    /// No process may need their contents.
    pub unsafe fn discard(&mut self, addresses: Range<usize>, version: u64) {
        let pages = addresses.start.next_multiple_of(*PAGE)..addresses.end / *PAGE * *PAGE;
        if !pages.is_empty() {
            self.version = version;
            // SAFETY: the caller does not need the contents.
            unsafe { self.mapping.discard(pages) };
        }
    }

    /// Fills a block with zeros, and commits no page for it unless it is tiny.
    ///
    /// Pages that exist are kept, since writing them is far cheaper than faulting them in again in every
    /// process. Returns true if they have gone unwritten for so long that they should be discarded.
    ///
    /// # Safety
    /// The block must lie in this chunk, and no process may be using it.
    pub unsafe fn zero(&mut self, block: Range<usize>, file: Option<&BackingFile>) -> bool {
        /// Pages that are only read look unwritten too, so the patience doubles after each discard.
        const FIRST_PATIENCE: u32 = 4;
        let bytes = |addresses: Range<usize>| {
            let start = ptr::with_exposed_provenance_mut::<u8>(addresses.start);
            // SAFETY: the addresses are the block's, which is mapped and the caller's alone.
            unsafe { slice::from_raw_parts_mut(start, addresses.len()) }
        };
        if block.len() <= ALWAYS_WRITTEN {
            bytes(block).fill(0);
            return false;
        }
        let parts = self.parts_with_pages(block.clone(), file);
        let (has_pages, mut was_written, mut done) = (!parts.is_empty(), false, block.start);
        for part in parts.into_iter().chain(iter::once(block.end..block.end)) {
            // Private pages that are not resident may still be in swap.
            if file.is_none() && done < part.start {
                let whole_pages = done..part.start / *PAGE * *PAGE;
                zero_from_first_write(bytes(whole_pages.end..part.start));
                // SAFETY: they are the block's.
                unsafe { self.mapping.discard(whole_pages) };
            }
            done = part.end;
            was_written |= zero_from_first_write(bytes(part));
        }
        self.found_unwritten = match was_written {
            true => 0,
            false => self.found_unwritten.wrapping_add(has_pages.into()),
        };
        has_pages
            && self.found_unwritten >= FIRST_PATIENCE
            && self.found_unwritten.is_power_of_two()
    }

    /// Discards the free pages. `free` must be the free extents of the chunk's class.
    pub fn discard_dirty(&mut self, free: &Extents, version: u64) {
        for dirty in mem::take(&mut self.dirty).iter() {
            // The rest of a page at either end may have become free earlier.
            let around = free.containing(dirty.start).expect("only free addresses are dirty");
            let start = around.start.max(dirty.start / *PAGE * *PAGE);
            let end = around.end.min(dirty.end.next_multiple_of(*PAGE));
            // SAFETY: the addresses are free.
            unsafe { self.discard(start..end, version) };
        }
    }
}

/// Zeroes the bytes, and says whether any was not zero.
fn zero_from_first_write(bytes: &mut [u8]) -> bool {
    static ZEROS: [u8; 4096] = [0; _];
    let first = bytes.chunks(ZEROS.len()).position(|part| *part != ZEROS[..part.len()]);
    first.inspect(|first| bytes[first * ZEROS.len()..].fill(0)).is_some()
}
