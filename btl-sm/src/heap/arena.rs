//! The address space of a heap: chunks of one file, and which parts of them are free.
//!
//! A chunk stays mapped for the heap's life, here and in peers. Only its pages come and go.

use std::{collections::BTreeMap, ops::Range, path::Path};

use nix::{
    sys::sysinfo::sysinfo,
    unistd::{SysconfVar, sysconf},
};
use osc_rdma::{btl::BtlError, memory::Span};

use super::{
    extents::Extents,
    file::{BackingFile, Locator},
    mapping::Mapping,
};

/// Chunks start and end in the file at multiples of this, the largest page size.
pub(super) const GRAIN: usize = 64 << 10;

/// Each chunk is as large as all before it, within these bounds, so that there are few.
const MIN_CHUNK: usize = 1 << 20;
const MAX_GROWTH: usize = 1 << 30;

pub(super) struct Chunk {
    mapping: Mapping,
    /// Where it starts in the file.
    pub offset: u64,
}

impl Chunk {
    pub fn span(&self) -> Span {
        self.mapping.span()
    }

    /// Where the bytes at some addresses of this chunk are in the file.
    fn in_file(&self, addresses: Range<usize>) -> Range<u64> {
        let start = self.offset + (addresses.start - self.span().start().addr()) as u64;
        start..start + addresses.len() as u64
    }
}

pub(super) struct Arena {
    /// By address. They are dropped before the file is closed.
    chunks: BTreeMap<usize, Chunk>,
    free: Extents,
    file: BackingFile,
    file_len: u64,
    page: usize,
}

impl Arena {
    pub fn new(directory: Option<&Path>) -> Result<Self, BtlError> {
        Ok(Self {
            chunks: BTreeMap::new(),
            free: Extents::default(),
            file: BackingFile::create(directory)?,
            file_len: 0,
            page: sysconf(SysconfVar::PAGE_SIZE).ok().flatten().map_or(GRAIN, |page| page as usize),
        })
    }

    pub fn locator(&self) -> Locator {
        self.file.locator()
    }

    /// The chunk that holds `address`, and how far into it that is.
    pub fn find(&self, address: usize) -> Option<(&Chunk, usize)> {
        let (start, chunk) = self.chunks.range(..=address).next_back()?;
        (address - start < chunk.span().len()).then_some((chunk, address - start))
    }

    /// The chunk that starts at `offset` of the file.
    pub fn chunk_at(&self, offset: u64) -> Option<&Chunk> {
        self.chunks.values().find(|chunk| chunk.offset == offset)
    }

    /// Returns the address of `size` bytes that are safe to touch.
    pub fn take(&mut self, size: usize, align: usize) -> Result<usize, BtlError> {
        // Copies run best between buffers that start alike in their pages.
        let align = if size >= self.page { align.max(self.page) } else { align };
        let block = loop {
            match self.free.take(size, align) {
                Some(block) => break block,
                None => self.grow(size, align)?,
            }
        };
        let reserved = self.file.reserve(self.in_file(block.clone()));
        reserved.map(|()| block.start).inspect_err(|_| self.give(block))
    }

    /// Takes a block back, and returns to the system the pages that this leaves unused.
    pub fn give(&mut self, block: Range<usize>) {
        let extent = self.free.give(block.clone());
        let (down, up) = (|at| at & !(self.page - 1), |at: usize| at.next_multiple_of(self.page));
        let pages = up(extent.start).max(down(block.start))..down(extent.end).min(up(block.end));
        if !pages.is_empty() {
            self.file.discard(self.in_file(pages));
        }
    }

    fn in_file(&self, addresses: Range<usize>) -> Range<u64> {
        let (chunk, _) = self.find(addresses.start).expect("every block lies in a chunk");
        chunk.in_file(addresses)
    }

    /// Adds a chunk with room for a block.
    fn grow(&mut self, size: usize, align: usize) -> Result<(), BtlError> {
        // The kernel refuses such a `malloc`, but would let a sparse file pretend.
        let memory = sysinfo().map_or(u64::MAX, |host| host.ram_total() + host.swap_total());
        let needed = size.checked_add(align).filter(|_| size as u64 <= memory);
        let Some(needed) = needed.filter(|&needed| needed < isize::MAX as usize / 2) else {
            return Err(BtlError::Failed(format!(
                "cannot allocate {size} bytes aligned to {align}: the host has {memory} bytes of memory"
            )));
        };
        let growth = (self.file_len as usize).clamp(MIN_CHUNK, MAX_GROWTH);
        let generous = (size.next_power_of_two() + align).max(growth);
        self.add_chunk(generous).or_else(|_| self.add_chunk(needed))
    }

    fn add_chunk(&mut self, room: usize) -> Result<(), BtlError> {
        // A byte at the end is never free, so that no extent spans chunks that happen to be adjacent.
        let len = (room + 1).next_multiple_of(GRAIN);
        let bytes = self.file_len..self.file_len + len as u64;
        let mapping = Mapping::own(self.file.file(), bytes.clone())?;
        self.file.grow_to(bytes.end)?;
        self.file_len = bytes.end;
        let start = mapping.span().start().addr();
        self.chunks.insert(start, Chunk { mapping, offset: bytes.start });
        self.free.give(start..start + len - 1);
        Ok(())
    }
}
