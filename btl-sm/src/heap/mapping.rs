//! Shared mappings that a forked child cannot write through.
//!
//! Every mapping is listed in one table, which is locked across `fork`. In the child, a handler makes
//! this process's own memory copy-on-write and its peers' memory read-only. `system` and `posix_spawn`
//! run no handler and need none: their child only calls `exec`.

use std::{
    cell::Cell,
    collections::BTreeMap,
    fs::File,
    ops::Range,
    os::fd::{AsRawFd, RawFd},
    ptr,
    sync::{
        Mutex, MutexGuard, Once, PoisonError,
        atomic::{AtomicU32, Ordering::Relaxed},
    },
};

use memmap2::{MmapOptions, MmapRaw};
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

thread_local! {
    static HELD_ACROSS_FORK: Cell<Option<MutexGuard<'static, Table>>> = const { Cell::new(None) };
}

/// A number that differs between a process and its forked child, read without a system call.
#[inline]
pub(super) fn generation() -> u32 {
    GENERATION.load(Relaxed)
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
        let mut table = table();
        let map = MmapOptions::new().offset(bytes.start).len(len).map_raw(file);
        let map =
            map.map_err(|cause| cannot(format!("map {len} bytes of shared memory"), cause))?;
        table.insert(map.as_mut_ptr().expose_provenance(), (len, inheritance));
        Ok(Self { map, generation: generation() })
    }

    pub fn span(&self) -> Span {
        Span::new(self.map.as_mut_ptr(), self.map.len())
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
    HELD_ACROSS_FORK.set(Some(table()));
}

extern "C" fn in_parent() {
    HELD_ACROSS_FORK.take();
}

extern "C" fn in_child() {
    GENERATION.fetch_add(1, Relaxed);
    let Some(mut table) = HELD_ACROSS_FORK.take() else { return };
    for (&start, &(len, inheritance)) in table.iter() {
        let start = ptr::with_exposed_provenance_mut(start);
        if let Inheritance::CopyOnWrite { file, offset } = inheritance {
            let access = libc::PROT_READ | libc::PROT_WRITE;
            let flags = libc::MAP_PRIVATE | libc::MAP_FIXED | libc::MAP_NORESERVE;
            // SAFETY: it replaces a live mapping with one of the same bytes, and no other thread runs.
            if unsafe { libc::mmap(start, len, access, flags, file, offset as i64) } == start {
                continue;
            }
        }
        // SAFETY: the range is a live mapping. A write to it now faults instead of reaching the job.
        unsafe { libc::mprotect(start, len, libc::PROT_READ) };
    }
    // A grandchild must inherit the child's copies as they are. Freeing is not safe in this handler.
    std::mem::forget(std::mem::take(&mut *table));
}
