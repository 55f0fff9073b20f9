//! Memory calls that go straight to the kernel.
//!
//! Open MPI, libfabric and UCX patch the C library's. Their hooks must not run within another hook, or in a
//! forked child, where a thread that no longer exists may hold their locks.

use std::{
    ffi::{c_int, c_long},
    ops::Range,
};

use nix::{errno::Errno, sys::mman::ProtFlags};

use super::pages::READ_WRITE;

/// # Safety
/// That of the system call.
unsafe fn call(number: c_long, [a, b, c, d, e, f]: [usize; 6]) -> nix::Result<usize> {
    // SAFETY: the caller's promise.
    Errno::result(unsafe { libc::syscall(number, a, b, c, d, e, f) }).map(|result| result as usize)
}

/// Maps private zeros, in place of what is at `place` or else anywhere.
///
/// # Safety
/// Nobody may need what is replaced.
pub(super) unsafe fn map_zeros(place: Option<usize>, len: usize) -> nix::Result<usize> {
    let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | place.map_or(0, |_| libc::MAP_FIXED);
    let (start, access, no_file) = (place.unwrap_or(0), READ_WRITE.bits() as usize, usize::MAX);
    // SAFETY: the caller's promise.
    unsafe { call(libc::SYS_mmap, [start, len, access, flags as usize, no_file, 0]) }
}

/// Maps `len` bytes of a file once more, from the offset that is mapped at `start` and with the flags there.
pub(super) fn duplicate(start: usize, len: usize) -> nix::Result<usize> {
    // SAFETY: with an old length of zero, it unmaps nothing.
    unsafe { call(libc::SYS_mremap, [start, 0, len, libc::MREMAP_MAYMOVE as usize, 0, 0]) }
}

/// Moves the mapping at `from` over `to`.
///
/// # Safety
/// The mapping must be the caller's, and nobody may need what is replaced.
pub(super) unsafe fn move_over(from: usize, to: Range<usize>) -> nix::Result<()> {
    let flags = (libc::MREMAP_MAYMOVE | libc::MREMAP_FIXED) as usize;
    // SAFETY: the caller's promise.
    unsafe { call(libc::SYS_mremap, [from, to.len(), to.len(), flags, to.start, 0]) }.map(drop)
}

/// Whether the pages lie in one virtual memory area. The kernel tells that when it refuses to grow them in
/// place up to `limit`, so the page before `limit` must be mapped, and lie beyond them.
pub(super) fn is_one_area(pages: Range<usize>, limit: usize) -> bool {
    let arguments = [pages.start, pages.len(), limit - pages.start, 0, 0, 0];
    // SAFETY: nothing may move and there is no room to grow, so nothing changes.
    let refusal = unsafe { call(libc::SYS_mremap, arguments) };
    // Locked pages may run into their limit first.
    matches!(refusal, Err(Errno::ENOMEM | Errno::EAGAIN))
}

/// # Safety
/// Nobody may need what the advice destroys.
pub(super) unsafe fn advise(pages: Range<usize>, advice: c_int) -> nix::Result<()> {
    let arguments = [pages.start, pages.len(), advice as usize, 0, 0, 0];
    // SAFETY: the caller's promise.
    unsafe { call(libc::SYS_madvise, arguments) }.map(drop)
}

/// # Safety
/// Nobody may need the access that is taken away.
pub(super) unsafe fn protect(pages: Range<usize>, access: ProtFlags) -> nix::Result<()> {
    let arguments = [pages.start, pages.len(), access.bits() as usize, 0, 0, 0];
    // SAFETY: the caller's promise.
    unsafe { call(libc::SYS_mprotect, arguments) }.map(drop)
}

/// Drops a NUMA policy. That of shared memory belongs to the file, and so would outlive the mapping.
pub(super) fn unbind(pages: Range<usize>) {
    let arguments = [pages.start, pages.len(), libc::MPOL_DEFAULT as usize, 0, 0, 0];
    // SAFETY: it changes no contents.
    let _ = unsafe { call(libc::SYS_mbind, arguments) };
}

/// # Safety
/// The pages must be the caller's, and unused from now on.
pub(super) unsafe fn unmap(pages: Range<usize>) {
    // SAFETY: the caller's promise.
    let _ = unsafe { call(libc::SYS_munmap, [pages.start, pages.len(), 0, 0, 0, 0]) };
}
