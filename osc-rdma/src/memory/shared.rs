//! Memory that the processes of one host share.

use crate::{
    btl::BtlError,
    span::{Allocation, Span},
};

/// What another process of the host needs to map a span. Only its [`SharedMemory`] can read it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Share(pub [u8; 48]);

/// An allocator whose memory the other processes of the host can map.
///
/// # Safety
/// [`attach`](Self::attach) must return the very bytes that were exported, at the same offset in their
/// page, readable and writable until the result is dropped.
pub unsafe trait SharedMemory: Send + Sync {
    /// Allocates `len > 0` bytes of zeros, aligned to the power of two `align`.
    fn allocate(&self, len: usize, align: usize) -> Result<Allocation, BtlError>;

    /// The same for memory that no peer will map, if the allocator has a faster kind for that.
    fn allocate_private(&self, _len: usize, _align: usize) -> Option<Allocation> {
        None
    }

    /// Describes `span` to other processes, if all of it came from this allocator.
    fn export(&self, span: Span) -> Option<Share>;

    /// Maps the `len` bytes that a process of this host, possibly this one, exported.
    fn attach(&self, share: &Share, len: usize) -> Result<Allocation, BtlError>;
}
