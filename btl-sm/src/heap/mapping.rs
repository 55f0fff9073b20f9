//! Mappings of files and of private memory, and how to undo what the program has done to them.

use std::{
    ffi::c_void,
    fs::File,
    num::NonZero,
    ops::Range,
    os::unix::fs::MetadataExt,
    ptr::{self, NonNull},
};

use nix::sys::{
    mman::{MapFlags, MmapAdvise, ProtFlags, madvise, mmap, mmap_anonymous, munmap},
    resource::{Resource, getrlimit},
};
use osc_rdma::{btl::BtlError, memory::Span};

use super::{
    pages::{HUGE_PAGE, PAGE, READ_WRITE, huge_pages_are_default},
    unhooked,
    view::View,
};
use crate::cannot;

/// How many addresses may stay mapped without a use: few under `ulimit -v`, where `malloc` needs them.
pub(super) fn spare_addresses() -> usize {
    let limit = getrlimit(Resource::RLIMIT_AS).map_or(u64::MAX, |(soft, _)| soft);
    (limit / 64) as usize
}

/// A readable and writable mapping, of part of a file or of private memory.
pub(super) struct Mapping {
    addresses: Range<usize>,
    /// `None` for private memory.
    view: Option<View>,
}

impl Mapping {
    /// Maps part of a file, which may be closed afterwards.
    pub fn shared(file: &File, bytes: Range<u64>) -> Result<Self, BtlError> {
        let (offset, len) = (bytes.start, (bytes.end - bytes.start) as usize);
        let failure = |cause| cannot(format!("map {len} bytes of shared memory"), cause);
        let inode = file.metadata().map_err(failure)?.ino();
        let start = map(file, offset, len).map_err(|cause| failure(cause.into()))?;
        let end = start + len;
        Ok(Self { addresses: start..end, view: Some(View { start, end, inode, offset }) })
    }

    /// Maps zeros that no other process can reach.
    pub fn private(len: usize) -> Result<Self, BtlError> {
        let start = map_anonymous(len, READ_WRITE, 0)
            .map_err(|cause| cannot(format!("map {len} bytes of memory"), cause))?;
        Ok(Self { addresses: start..start + len, view: None })
    }

    pub fn view(&self) -> Option<View> {
        self.view
    }

    /// Whether these addresses still show the file: the program may have mapped something else there.
    pub fn shows_file_at(&self, addresses: &Range<usize>) -> bool {
        self.view.is_some_and(|view| view.shows(addresses))
    }

    pub fn exclude_from_core_dumps(&self) {
        // SAFETY: it changes no contents.
        let _ = unsafe { unhooked::advise(self.addresses.clone(), libc::MADV_DONTDUMP) };
    }

    /// Whether the program has protected, locked, advised, bound, unmapped or replaced any of a block's pages.
    ///
    /// Each of those splits the kernel's area between them and the block's guard. One system call tells.
    pub fn is_altered(&self, pages: &Range<usize>) -> bool {
        !unhooked::is_one_area(pages.start - *PAGE..pages.end, self.addresses.end)
    }

    /// Maps a block's pages again, as its guard is mapped. Private pages turn to zeros.
    ///
    /// # Safety
    /// This process must have no more use for them.
    pub unsafe fn restore(&self, pages: Range<usize>) -> nix::Result<()> {
        // SAFETY: the caller's promise. The duplicate is new.
        unsafe {
            // This tells the memory hooks, even if it fails.
            let _ = madvise(pointer(pages.start), pages.len(), MmapAdvise::MADV_DONTNEED);
            if self.view.is_none() {
                return unhooked::map_zeros(Some(pages.start), pages.len()).map(drop);
            }
            unhooked::unbind(pages.clone());
            let len = *PAGE + pages.len();
            let guard = unhooked::duplicate(pages.start - *PAGE, len)?;
            let moved = unhooked::move_over(guard + *PAGE, pages);
            unhooked::unmap(guard..guard + if moved.is_ok() { *PAGE } else { len });
            moved
        }
    }

    pub fn span(&self) -> Span {
        Span::new(pointer(self.addresses.start).as_ptr().cast(), self.addresses.len())
    }

    /// The parts of some addresses whose pages may be in memory. The first must start a page.
    pub fn resident(&self, addresses: Range<usize>) -> Vec<Range<usize>> {
        let mut pages = vec![0; addresses.len().div_ceil(*PAGE)];
        let start = pointer(addresses.start).as_ptr();
        // SAFETY: the vector has a byte for each page.
        if unsafe { libc::mincore(start, addresses.len(), pages.as_mut_ptr()) } != 0 {
            return vec![addresses];
        }
        let mut end = addresses.start;
        let resident_part = |run: &[u8]| {
            let start = end;
            end = addresses.end.min(start + run.len() * *PAGE);
            (run[0] & 1 == 1).then_some(start..end)
        };
        pages.chunk_by(|page, next| page & 1 == next & 1).filter_map(resident_part).collect()
    }

    /// Asks the kernel to make a huge page of these addresses.
    pub fn collapse(&self, page: Range<usize>) {
        // SAFETY: collapsing changes no contents.
        unsafe { libc::madvise(pointer(page.start).as_ptr(), page.len(), libc::MADV_COLLAPSE) };
    }

    /// Frees the pages at these addresses. Unlike a hole punched with `fallocate`, this is
    /// seen by the memory hooks of Open MPI, libfabric and UCX.
    ///
    /// # Safety
    /// They must be whole pages whose contents no process needs.
    pub unsafe fn discard(&self, pages: Range<usize>) {
        let advice =
            if self.view.is_some() { MmapAdvise::MADV_REMOVE } else { MmapAdvise::MADV_DONTNEED };
        // SAFETY: nobody relies on the bytes, which turn to zeros.
        if let Err(cause) = unsafe { madvise(pointer(pages.start), pages.len(), advice) } {
            tracing::debug!("freed memory stays in use: {cause}");
        }
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: the addresses are this mapping's.
        unsafe { unmap(self.addresses.clone()) };
    }
}

/// Maps part of a file where it can have huge pages: at an address that is aligned like its offset.
fn map(file: &File, offset: u64, len: usize) -> nix::Result<usize> {
    let size = NonZero::new(len).ok_or(nix::Error::EINVAL)?;
    let reserve = || map_anonymous(len, ProtFlags::PROT_NONE, offset as usize);
    let place = (len >= HUGE_PAGE).then(reserve).transpose()?.and_then(NonZero::new);
    let flags = MapFlags::MAP_SHARED | place.map_or(MapFlags::empty(), |_| MapFlags::MAP_FIXED);
    // SAFETY: the only addresses that are replaced or unmapped are those reserved here.
    unsafe {
        let mapped = mmap(place, size, READ_WRITE, flags, file, offset as i64)
            .inspect_err(|_| place.iter().for_each(|at| unmap(at.get()..at.get() + len)))?;
        if place.is_some() && huge_pages_are_default() {
            // It counts where `shmem_enabled` is `advise`.
            let _ = madvise(mapped, len, MmapAdvise::MADV_HUGEPAGE);
        }
        Ok(mapped.as_ptr().expose_provenance())
    }
}

/// Maps whole pages of private zeros. If a huge page fits, they start as far into one as `offset` does.
fn map_anonymous(len: usize, access: ProtFlags, offset: usize) -> nix::Result<usize> {
    let align = if len < HUGE_PAGE { *PAGE } else { HUGE_PAGE };
    let padded = NonZero::new(len.saturating_add(align)).ok_or(nix::Error::EINVAL)?;
    // SAFETY: the mapping is new, and so are the ends that are cut off it.
    unsafe {
        let first = mmap_anonymous(None, padded, access, MapFlags::MAP_PRIVATE)?;
        let first = first.as_ptr().expose_provenance();
        let start = first + offset.wrapping_sub(first) % align;
        unmap(first..start);
        unmap(start + len..first + padded.get());
        Ok(start)
    }
}

/// # Safety
/// The addresses must be the caller's, and unused from now on.
unsafe fn unmap(addresses: Range<usize>) {
    if !addresses.is_empty() {
        // SAFETY: the caller's promise.
        let _ = unsafe { munmap(pointer(addresses.start), addresses.len()) };
    }
}

pub(super) fn pointer(address: usize) -> NonNull<c_void> {
    NonNull::new(ptr::with_exposed_provenance_mut(address)).expect("nothing is mapped at null")
}
