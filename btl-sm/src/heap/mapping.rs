//! Shared mappings that a forked child cannot write through.
//!
//! Every mapping is listed in one table, which is locked across `fork`. In the child, a handler makes
//! this process's own memory copy-on-write and its peers' memory read-only. `system` and `posix_spawn`
//! run no handler and need none: their child only calls `exec`.

use std::{
    cell::UnsafeCell,
    collections::BTreeMap,
    ffi::c_long,
    fs::File,
    ops::Range,
    os::fd::{AsRawFd, RawFd},
    ptr,
    sync::{
        Mutex, MutexGuard, Once, PoisonError,
        atomic::{AtomicU32, Ordering::Relaxed},
    },
};

use memmap2::{MmapOptions, MmapRaw, UncheckedAdvice};
use nix::sys::resource::{Resource, getrlimit};
use osc_rdma::{btl::BtlError, memory::Span};

use crate::cannot;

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

/// A readable and writable mapping of part of a file.
pub(super) struct Mapping {
    map: MmapRaw,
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

    fn new(file: &File, bytes: Range<u64>, inheritance: Inheritance) -> Result<Self, BtlError> {
        static HANDLERS: Once = Once::new();
        // SAFETY: the handlers are plain functions, which the C library forgets when it unloads them.
        HANDLERS.call_once(|| unsafe {
            libc::pthread_atfork(Some(before_fork), Some(in_parent), Some(in_child));
        });
        let len = (bytes.end - bytes.start) as usize;
        // The table is not locked yet: `mmap` runs the hooks of libraries that have fork handlers too.
        let map = MmapOptions::new().offset(bytes.start).len(len).map_raw(file);
        let map =
            map.map_err(|cause| cannot(format!("map {len} bytes of shared memory"), cause))?;
        table().insert(map.as_mut_ptr().expose_provenance(), (len, inheritance));
        Ok(Self { map, generation: generation() })
    }

    pub fn span(&self) -> Span {
        Span::new(self.map.as_mut_ptr(), self.map.len())
    }

    /// Frees the pages at these addresses in the file. Unlike a hole punched with `fallocate`, this is
    /// seen by the memory hooks of Open MPI, libfabric and UCX.
    ///
    /// # Safety
    /// They must be whole pages whose contents no process needs.
    pub unsafe fn discard(&self, pages: Range<usize>) {
        let (offset, len) = (pages.start - self.map.as_ptr().addr(), pages.len());
        // SAFETY: nobody relies on the bytes, which turn to zeros.
        let outcome =
            unsafe { self.map.unchecked_advise_range(UncheckedAdvice::Remove, offset, len) };
        if let Err(cause) = outcome {
            tracing::debug!("freed shared memory stays in use: {cause}");
        }
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        if self.generation == generation() {
            table().remove(&self.map.as_ptr().addr());
        }
    }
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
