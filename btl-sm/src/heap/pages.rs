//! The sizes of pages, and how the heap maps them.

use std::{fs, sync::LazyLock};

use nix::{
    sys::mman::ProtFlags,
    unistd::{SysconfVar, sysconf},
};

pub(super) const READ_WRITE: ProtFlags = ProtFlags::PROT_READ.union(ProtFlags::PROT_WRITE);

pub(super) const HUGE_PAGE: usize = 2 << 20;

/// Chunks start and end in the file at multiples of this, the largest page size.
pub(super) const GRAIN: usize = 64 << 10;

pub(super) static PAGE: LazyLock<usize> = LazyLock::new(|| {
    sysconf(SysconfVar::PAGE_SIZE).ok().flatten().map_or(GRAIN, |page| page as usize)
});

/// The administrator's setting for private memory, which the heap follows for shared memory too.
pub(super) static HUGE_PAGE_SETTING: LazyLock<String> = LazyLock::new(|| {
    let choices = fs::read_to_string("/sys/kernel/mm/transparent_hugepage/enabled");
    choices.unwrap_or_default().split(['[', ']']).nth(1).unwrap_or("never").into()
});

/// Whether `malloc`'s memory gets huge pages at its first touch.
pub(super) fn huge_pages_are_default() -> bool {
    *HUGE_PAGE_SETTING == "always"
}
