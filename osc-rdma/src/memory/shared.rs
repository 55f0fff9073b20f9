//! Memory that the processes of one host share.

use std::any::Any;

use crate::{
    btl::BtlError,
    span::{Allocation, Span},
};

/// What another process of the host needs to map a span. Only its [`SharedMemory`] can read it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Share(pub [u8; 48]);

/// Lives for as long as peers may map some of the program's memory.
pub type RemapWatch = Box<dyn Any + Send + Sync>;

/// Is called before the program unmaps or replaces such memory. It neither waits nor allocates.
pub type OnRemap = Box<dyn Fn() + Send + Sync>;

/// An allocator whose memory the other processes of the host can map.
///
/// # Safety
/// [`attach`](Self::attach) must return the very bytes that were exported, at the same offset in their
/// page, readable and writable until the result is dropped.
pub unsafe trait SharedMemory: Send + Sync {
    /// Allocates `len > 0` bytes of zeros, aligned to the power of two `align`.
    fn allocate(&self, len: usize, align: usize) -> Result<Allocation, BtlError>;

    /// The same for a block that the program never sees, and so neither alters nor leaves to a forked child.
    fn allocate_hidden(&self, len: usize, align: usize) -> Result<Allocation, BtlError> {
        self.allocate(len, align)
    }

    /// The same for memory that no peer will map, if the allocator has a private kind.
    fn allocate_private(&self, _len: usize, _align: usize) -> Option<Allocation> {
        None
    }

    /// Describes `span` to other processes, if all of it is still the memory that this allocator gave.
    fn export(&self, span: Span) -> Option<Share>;

    /// The same for a block that has just been allocated, and for peers that have attached an earlier export.
    fn locate(&self, span: Span) -> Option<Share> {
        self.export(span)
    }

    /// Says that peers will map exported memory of the program's. `on_remap` is not called once the result is dropped.
    fn watch_remaps(&self, _span: Span, _on_remap: OnRemap) -> Option<RemapWatch> {
        None
    }

    /// Maps the `len` bytes that a process of this host, possibly this one, exported.
    fn attach(&self, share: &Share, len: usize) -> Result<Allocation, BtlError>;

    /// The same for all of an [allocated](Self::allocate) block whose address the program gets. What the
    /// program does to the mapping, as by `mprotect`, ends with the result.
    fn attach_block(&self, share: &Share, len: usize) -> Result<Allocation, BtlError> {
        self.attach(share, len)
    }
}
