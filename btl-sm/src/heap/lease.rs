//! Keeps a window's memory from being reused while a forked child, of any rank, may still use it.
//!
//! Before a `fork`, a process locks one byte in each heap file that it maps: the one whose offset is the time.
//! The lock belongs to an open file description that only a mapping refers to, and only the child keeps that.
//! So the kernel drops the lock just when the child loses its mappings, by `exec` or by its end.
//! A block is leased if a lock lies at or after the time of its allocation.

use std::{fs::File, num::NonZero, os::fd::AsRawFd, time::Duration};

use bytemuck::{Pod, Zeroable};
use nix::{
    fcntl::{FcntlArg, fcntl},
    sys::mman::{MapFlags, ProtFlags, mmap},
    time::ClockId,
};
use rustc_hash::FxHashSet;

use super::{
    locator::Locator,
    pages::PAGE,
    registry::{Entry, Registry},
    unhooked,
};

/// One for each chunk that a child would share.
static LESSORS: Registry<Lessor> = Registry::new();

#[derive(Clone, Copy, PartialEq, Eq, Hash, Pod, Zeroable)]
#[repr(C)]
struct Lessor {
    heap: u64,
    file: Locator,
}

/// Nanoseconds on a clock that the processes of a host share.
pub(super) type Time = i64;

pub(super) fn now() -> Time {
    ClockId::CLOCK_MONOTONIC.now().map_or(0, |time| Duration::from(time).as_nanos() as Time)
}

/// Has children take a lease on this heap's file, until the entry is dropped.
pub(super) fn list(heap: u64, file: Locator) -> Entry {
    LESSORS.insert(Lessor { heap, file })
}

/// Whether a child that was forked since then still maps the file.
pub(super) fn is_held(file: &File, since: Time) -> bool {
    const TO_THE_END: i64 = 0;
    let mut lock = lock(libc::F_WRLCK, since, TO_THE_END);
    fcntl(file, FcntlArg::F_OFD_GETLK(&mut lock)).is_ok() && lock.l_type != libc::F_UNLCK as _
}

/// The address of the mapping that keeps a lock.
pub(super) struct Lease(usize);

impl Lease {
    /// Leaves out the files that cannot be opened, whose owners have mostly ended.
    pub fn take_all() -> Vec<Self> {
        FxHashSet::from_iter(LESSORS.iter()).into_iter().filter_map(Self::take).collect()
    }

    fn take(Lessor { heap, file }: Lessor) -> Option<Self> {
        let opened = file.open(heap, 0).ok()?;
        // A descriptor that came through a socket shares the owner's description.
        let own = File::open(format!("/proc/self/fd/{}", opened.as_raw_fd())).ok()?;
        fcntl(&own, FcntlArg::F_OFD_SETLK(&lock(libc::F_RDLCK, now(), 1))).ok()?;
        let len = NonZero::new(*PAGE)?;
        // SAFETY: the mapping is new, and allows no access.
        let page = unsafe { mmap(None, len, ProtFlags::PROT_NONE, MapFlags::MAP_SHARED, &own, 0) };
        Some(Self(page.ok()?.addr().get()))
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        // SAFETY: the page is this lease's.
        unsafe { unhooked::unmap(self.0..self.0 + *PAGE) };
    }
}

fn lock(kind: i32, start: i64, len: i64) -> libc::flock {
    let (l_type, l_whence) = (kind as _, libc::SEEK_SET as _);
    libc::flock { l_type, l_whence, l_start: start, l_len: len, l_pid: 0 }
}
