//! Memory that the program's ranks share by themselves, as through `shm_open` or `shmget`.
//!
//! The owner names the file and the offset. A peer that has mapped those bytes too makes a second mapping
//! of them, which lasts even if the program unmaps the first. Nothing is opened, and no page is moved.

use std::{
    fs::{self, File},
    ops::Range,
    os::unix::fs::FileExt,
};

use osc_rdma::{
    btl::BtlError,
    memory::{Allocation, Share, Span},
};

use super::{chunk::PAGE, mapping::Mapping};
use crate::host::stable_hash;

/// In place of a heap's id, at the start of a share.
const NO_HEAP: u64 = 0;

/// A shared, writable mapping of a file.
struct Listed {
    addresses: Range<usize>,
    file: u64,
    offset: usize,
}

impl Listed {
    /// From a line of `/proc/self/maps`.
    fn parse(line: &str) -> Option<Self> {
        let hex = |text| usize::from_str_radix(text, 16).ok();
        let [addresses, "rw-s", offset, device, inode, path] = *Vec::from_iter(line.splitn(6, ' '))
        else {
            return None;
        };
        let path = path.trim_start().trim_end_matches(" (deleted)");
        // A device's driver may give each process other memory at the same offset.
        let is_device = path.starts_with("/dev/")
            && !["/dev/shm/", "/dev/zero"].iter().any(|memory| path.starts_with(memory));
        let (start, end) =
            addresses.split_once('-').filter(|_| path.starts_with('/') && !is_device)?;
        let file = stable_hash((device, inode, path));
        Some(Self { addresses: hex(start)?..hex(end)?, file, offset: hex(offset)? })
    }

    /// The first result of `pick` among those of this process.
    fn find<T>(pick: impl FnMut(Self) -> Option<T>) -> Option<T> {
        let maps = fs::read("/proc/self/maps").ok()?;
        String::from_utf8_lossy(&maps).lines().filter_map(Self::parse).find_map(pick)
    }
}

/// Describes `span`, if it lies in one mapping that other processes may have too.
pub(super) fn export(span: Span) -> Option<Share> {
    let start = span.start().addr();
    if is_surely_private(start) {
        return None;
    }
    Listed::find(|Listed { addresses, file, offset }| {
        let into =
            start.checked_sub(addresses.start).filter(|_| start + span.len() <= addresses.end)?;
        Some(Share(bytemuck::cast([NO_HEAP, file, (offset + into) as u64, 0, 0, 0])))
    })
}

/// Most windows are private, and listing the mappings takes ten times as long as making one.
fn is_surely_private(address: usize) -> bool {
    const PRESENT: u64 = 1 << 63;
    const FILE_OR_SHARED: u64 = 1 << 61;
    // SAFETY: this only asks where `malloc`'s main heap ends. Mappings lie above that.
    if address < unsafe { libc::sbrk(0) }.addr() {
        return true;
    }
    let page = super::mapping::pointer(address - address % *PAGE);
    // SAFETY: it does what a load would, but cannot fault. An untouched private page stays without memory.
    unsafe { libc::madvise(page.as_ptr(), 1, libc::MADV_POPULATE_READ) };
    let mut entry = [0; 8];
    let place = (address / *PAGE * entry.len()) as u64;
    let read =
        File::open("/proc/self/pagemap").and_then(|map| map.read_exact_at(&mut entry, place));
    read.is_ok() && u64::from_ne_bytes(entry) & (PRESENT | FILE_OR_SHARED) == PRESENT
}

/// Maps what [`export`] has described. `None` if the share is a heap's.
pub(super) fn attach(share: &Share, len: usize) -> Option<Result<Allocation, BtlError>> {
    let [NO_HEAP, file, offset, ..] = bytemuck::cast::<_, [u64; 6]>(share.0) else { return None };
    let start = Listed::find(|listed| {
        let into = (offset as usize).checked_sub(listed.offset).filter(|_| listed.file == file)?;
        (into.checked_add(len)? <= listed.addresses.len()).then(|| listed.addresses.start + into)
    });
    let duplicate = |start: usize| {
        let head = start % *PAGE;
        let mapping = Mapping::duplicate(start - head..(start + len).next_multiple_of(*PAGE))?;
        let span = Span::new(mapping.span().start().wrapping_add(head), len);
        // SAFETY: the mapping has those bytes, and was writable.
        Ok(unsafe { Allocation::new(span, mapping) })
    };
    Some(start.map_or_else(
        || Err(BtlError::Failed("the program has not mapped it here".into())),
        duplicate,
    ))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_shared_and_writable_memory_is_listed() {
        let parse = |access: &str, path: &str| {
            Listed::parse(&format!("7f00-7f80 {access} 00002000 00:01 77                {path}"))
        };
        let named = parse("rw-s", "/dev/shm/a b").unwrap();
        assert_eq!((named.addresses, named.offset), (0x7f00..0x7f80, 0x2000));
        assert_eq!(parse("rw-s", "/dev/shm/a b (deleted)").unwrap().file, named.file);
        assert_ne!(parse("rw-s", "/SYSV00000000 (deleted)").unwrap().file, named.file);
        for (access, path) in [
            ("rw-p", "/dev/shm/a"),
            ("r--s", "/dev/shm/a"),
            ("rw-s", "/dev/nvidiactl"),
            ("rw-s", "anon_inode:[io_uring]"),
        ] {
            assert!(parse(access, path).is_none(), "{access} {path}");
        }
    }
}
