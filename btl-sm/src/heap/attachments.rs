//! The chunks of peers that this process maps.
//!
//! A chunk is mapped once, however many windows lie in it. After the last of them it is idle. A few idle
//! chunks stay mapped, so that a window that is made again costs no system call and no page fault.

use std::{collections::BTreeMap, ops::Range};

use osc_rdma::{btl::BtlError, memory::Span};
use rustc_hash::FxHashMap;

use super::{
    lease,
    mapping::{Mapping, spare_addresses},
    pages::PAGE,
    registry::Entry,
    share::ChunkName,
};

/// The most addresses that idle chunks may take: one, and all together.
const MAX_IDLE_CHUNK: usize = 64 << 20;
const MAX_IDLE: usize = 256 << 20;

struct Attachment {
    mapping: Mapping,
    usage: Usage,
    /// Set if it has pages that could not be restored.
    is_spoilt: bool,
    _lessor: Entry,
}

enum Usage {
    Users(usize),
    /// With its key in [`Attachments::idle`].
    Idle(u64),
}

#[derive(Default)]
pub(super) struct Attachments {
    chunks: FxHashMap<ChunkName, Attachment>,
    by_address: BTreeMap<usize, ChunkName>,
    /// In the order in which they became idle.
    idle: BTreeMap<u64, ChunkName>,
    idle_bytes: usize,
    /// Set when a chunk is mapped, since finding it out takes a system call.
    idle_limit: usize,
}

impl Attachments {
    /// Maps a chunk if need be, and keeps it mapped until a matching [`release`](Self::release).
    pub fn acquire(&mut self, name: &ChunkName) -> Result<Span, BtlError> {
        let Some(chunk) = self.chunks.get_mut(name) else { return self.map(name) };
        if chunk.is_spoilt {
            return Err(BtlError::Failed("the program has altered our mapping of it".into()));
        }
        let span = chunk.mapping.span();
        match &mut chunk.usage {
            Usage::Users(users) => *users += 1,
            Usage::Idle(turn) => {
                self.idle.remove(turn);
                self.idle_bytes -= span.len();
                chunk.usage = Usage::Users(1);
            }
        }
        Ok(span)
    }

    /// Undoes what the program has done to its view of a peer's block, as of a shared window.
    ///
    /// # Safety
    /// The block must start at `used`, and this process must have no more use for it.
    pub unsafe fn restore(&mut self, name: &ChunkName, used: Range<usize>) {
        let chunk = self.chunks.get_mut(name).expect("a chunk with a user is mapped");
        let pages = used.start..used.end.next_multiple_of(*PAGE);
        if used.len() >= *PAGE && chunk.mapping.is_altered(&pages) {
            // SAFETY: the caller's promise. Such a block has its pages to itself.
            chunk.is_spoilt |= unsafe { chunk.mapping.restore(pages) }.is_err();
        }
    }

    pub fn release(&mut self, name: &ChunkName) {
        let chunk = self.chunks.get_mut(name).expect("a chunk with a user is mapped");
        let len = chunk.mapping.span().len();
        match &mut chunk.usage {
            Usage::Users(users @ 2..) => *users -= 1,
            _ if chunk.is_spoilt || len > MAX_IDLE_CHUNK.min(self.idle_limit) => self.unmap(name),
            usage => {
                let turn = self.idle.last_key_value().map_or(0, |(last, _)| last + 1);
                *usage = Usage::Idle(turn);
                self.idle.insert(turn, *name);
                self.idle_bytes += len;
                self.trim_to(self.idle_limit);
            }
        }
    }

    /// The chunk in use that starts nearest below `address`, and its mapping.
    pub fn find(&self, address: usize) -> Option<(ChunkName, &Mapping)> {
        let (_, name) = self.by_address.range(..=address).next_back()?;
        let Attachment { mapping, usage, .. } = &self.chunks[name];
        matches!(usage, Usage::Users(_)).then_some((*name, mapping))
    }

    /// Unmaps idle chunks, the oldest first, until they take at most `limit` bytes.
    pub fn trim_to(&mut self, limit: usize) {
        while self.idle_bytes > limit {
            let (_, &oldest) = self.idle.first_key_value().expect("some chunk has the idle bytes");
            self.unmap(&oldest);
        }
    }

    fn map(&mut self, name: &ChunkName) -> Result<Span, BtlError> {
        let file = name.file.open(name.heap, name.in_file().end)?;
        self.unmap_obsolete(name);
        let mapping = Mapping::shared(&file, name.in_file())?;
        mapping.exclude_from_core_dumps();
        let span = mapping.span();
        self.idle_limit = spare_addresses().min(MAX_IDLE);
        self.by_address.insert(span.start().addr(), *name);
        let (usage, _lessor) = (Usage::Users(1), lease::list(name.heap, name.file));
        self.chunks.insert(*name, Attachment { mapping, usage, is_spoilt: false, _lessor });
        Ok(span)
    }

    /// Unmaps the idle chunks that nobody will export again, so that they do not add up.
    fn unmap_obsolete(&mut self, new: &ChunkName) {
        let is_obsolete = |old: &&ChunkName| new.supersedes(old) || old.file.owner_has_ended();
        let obsolete: Vec<_> = self.idle.values().filter(is_obsolete).copied().collect();
        obsolete.iter().for_each(|name| self.unmap(name));
    }

    fn unmap(&mut self, name: &ChunkName) {
        let Attachment { mapping, usage, .. } =
            self.chunks.remove(name).expect("the chunk is mapped");
        self.by_address.remove(&mapping.span().start().addr());
        if let Usage::Idle(turn) = usage {
            self.idle.remove(&turn);
            self.idle_bytes -= mapping.span().len();
        }
    }
}
