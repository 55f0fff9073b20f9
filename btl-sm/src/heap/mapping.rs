//! Mappings that a forked child cannot write through.
//!
//! Every shared mapping is listed in one table, which is locked across `fork`. In the child, a handler makes
//! this process's own memory copy-on-write and its peers' memory read-only. `system` and `posix_spawn`
//! run no handler and need none: their child only calls `exec`.

use std::{
    cell::UnsafeCell,
    collections::BTreeMap,
    ffi::{c_long, c_void},
    fs::File,
    num::NonZero,
    ops::Range,
    os::fd::{AsRawFd, RawFd},
    ptr::{self, NonNull},
    sync::{
        Mutex, MutexGuard, Once, PoisonError,
        atomic::{AtomicU32, Ordering::Relaxed},
    },
};

use nix::sys::{
    mman::{
        MRemapFlags, MapFlags, MmapAdvise, ProtFlags, madvise, mmap, mmap_anonymous, mremap, munmap,
    },
    resource::{Resource, getrlimit},
};
use osc_rdma::{btl::BtlError, memory::Span};

use super::{
    chunk::PAGE,
    huge_pages::{self, HUGE_PAGE},
};
use crate::cannot;

const READ_WRITE: ProtFlags = ProtFlags::PROT_READ.union(ProtFlags::PROT_WRITE);

/// What a forked child gets in place of a mapping.
#[derive(Clone, Copy)]
enum Inheritance {
    CopyOnWrite { file: RawFd, offset: u64 },
    ReadOnly,
}

/// Each mapping's length and inheritance, by its address.
type Table = BTreeMap<usize, (usize, Inheritance)>;

static TABLE: Mutex<Table> = Mutex::new(Table::new());
static GENERATION: AtomicU32 = AtomicU32::new(0);

/// The table's guard, from the handler before a `fork` to the one after it.
///
/// It is not a thread-local, since a program may fork after those are destroyed, as in `atexit`.
static HELD_ACROSS_FORK: GuardSlot = GuardSlot(UnsafeCell::new(None));

struct GuardSlot(UnsafeCell<Option<MutexGuard<'static, Table>>>);

// SAFETY: only the thread that holds the table's lock touches the slot.
unsafe impl Sync for GuardSlot {}

/// A number that differs between a process and its forked child, read without a system call.
#[inline]
pub(super) fn generation() -> u32 {
    GENERATION.load(Relaxed)
}

/// How many addresses may stay mapped without a use: few under `ulimit -v`, where `malloc` needs them.
pub(super) fn spare_addresses() -> usize {
    let limit = getrlimit(Resource::RLIMIT_AS).map_or(u64::MAX, |(soft, _)| soft);
    (limit / 64) as usize
}

/// A readable and writable mapping, of part of a file or of private memory.
pub(super) struct Mapping {
    addresses: Range<usize>,
    is_shared: bool,
    generation: u32,
}

impl Mapping {
    /// Maps this process's own file, which must stay open for as long as the mapping lives.
    pub fn own(file: &File, bytes: Range<u64>) -> Result<Self, BtlError> {
        let inheritance = Inheritance::CopyOnWrite { file: file.as_raw_fd(), offset: bytes.start };
        Self::new(file, bytes, inheritance)
    }

    /// Maps a peer's file, which may be closed afterwards.
    pub fn foreign(file: &File, bytes: Range<u64>) -> Result<Self, BtlError> {
        Self::new(file, bytes, Inheritance::ReadOnly)
    }

    /// Maps zeros that no other process can reach.
    pub fn private(len: usize) -> Result<Self, BtlError> {
        let start = map_anonymous(len, READ_WRITE, 0)
            .map_err(|cause| cannot(format!("map {len} bytes of memory"), cause))?;
        Ok(Self { addresses: start..start + len, is_shared: false, generation: generation() })
    }

    fn new(file: &File, bytes: Range<u64>, inheritance: Inheritance) -> Result<Self, BtlError> {
        static HANDLERS: Once = Once::new();
        // SAFETY: the handlers are plain functions, which the C library forgets when it unloads them.
        HANDLERS.call_once(|| unsafe {
            libc::pthread_atfork(Some(before_fork), Some(in_parent), Some(in_child));
        });
        let len = (bytes.end - bytes.start) as usize;
        // The table is not locked yet: `mmap` runs the hooks of libraries that have fork handlers too.
        let start = map(file, bytes.start, len)
            .map_err(|cause| cannot(format!("map {len} bytes of shared memory"), cause))?;
        table().insert(start, (len, inheritance));
        Ok(Self { addresses: start..start + len, is_shared: true, generation: generation() })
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
            if self.is_shared { MmapAdvise::MADV_REMOVE } else { MmapAdvise::MADV_DONTNEED };
        // SAFETY: nobody relies on the bytes, which turn to zeros.
        if let Err(cause) = unsafe { madvise(pointer(pages.start), pages.len(), advice) } {
            tracing::debug!("freed memory stays in use: {cause}");
        }
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        if self.is_shared && self.generation == generation() {
            table().remove(&self.addresses.start);
        }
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
        if place.is_some() && huge_pages::are_default() {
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

fn table() -> MutexGuard<'static, Table> {
    TABLE.lock().unwrap_or_else(PoisonError::into_inner)
}

extern "C" fn before_fork() {
    let table = table();
    // SAFETY: this thread holds the lock.
    unsafe { *HELD_ACROSS_FORK.0.get() = Some(table) };
}

extern "C" fn in_parent() {
    // SAFETY: this thread has held the lock since `before_fork`.
    drop(unsafe { (*HELD_ACROSS_FORK.0.get()).take() });
}

extern "C" fn in_child() {
    GENERATION.fetch_add(1, Relaxed);
    // SAFETY: no other thread runs.
    let Some(mut table) = (unsafe { (*HELD_ACROSS_FORK.0.get()).take() }) else { return };
    for (&start, &(len, inheritance)) in table.iter() {
        if let Inheritance::CopyOnWrite { file, offset } = inheritance {
            let access = c_long::from(libc::PROT_READ | libc::PROT_WRITE);
            let flags = c_long::from(libc::MAP_PRIVATE | libc::MAP_FIXED | libc::MAP_NORESERVE);
            let file = c_long::from(file);
            // The C library's `mmap` may be hooked, by code whose lock another thread held at the fork.
            // The hooks lose nothing: a child cannot use its parent's registrations.
            // SAFETY: it replaces a live mapping with one of the same bytes, and no other thread runs.
            if unsafe { libc::syscall(libc::SYS_mmap, start, len, access, flags, file, offset) }
                != -1
            {
                continue;
            }
        }
        // SAFETY: the range is a live mapping. A write to it now faults instead of reaching the job.
        unsafe { libc::mprotect(ptr::with_exposed_provenance_mut(start), len, libc::PROT_READ) };
    }
    // A grandchild must inherit the child's copies as they are. Freeing is not safe in this handler.
    std::mem::forget(std::mem::take(&mut *table));
}
