//! Which processes can share memory.

use std::{
    fs,
    hash::{BuildHasher, BuildHasherDefault, DefaultHasher, Hash, RandomState},
    io,
    os::unix::fs::MetadataExt,
    process,
    sync::LazyLock,
};

use nix::{
    sys::prctl,
    unistd::{getegid, geteuid, gethostname},
};

/// Whether this process is outside the host's initial user namespace.
static IS_IN_USER_NAMESPACE: LazyLock<bool> = LazyLock::new(|| {
    /// The kernel's `USER_NS_INIT_INO`.
    const INITIAL: u64 = 0xEFFF_FFFD;
    fs::metadata("/proc/self/ns/user").is_ok_and(|namespace| namespace.ino() != INITIAL)
});

/// A number that is equal for processes that can open each other's [`Heap`](crate::Heap).
///
/// They run under one kernel and host name, and belong to one user. Either all of them are in user
/// namespaces and see the same abstract sockets, or none is and they see the same process ids.
/// Finding that out takes a free descriptor, so ask early.
pub fn host_id() -> u64 {
    // Without /proc no heap can be opened, so the process is a host of its own.
    identify_host().unwrap_or_else(|_| unique_id())
}

fn identify_host() -> io::Result<u64> {
    let namespace = if *IS_IN_USER_NAMESPACE { "/proc/self/ns/net" } else { "/proc/self/ns/pid" };
    Ok(stable_hash((
        fs::read("/proc/sys/kernel/random/boot_id")?,
        gethostname()?,
        fs::read_link(namespace).ok(),
        outside_namespace(geteuid().as_raw(), "/proc/self/uid_map"),
        outside_namespace(getegid().as_raw(), "/proc/self/gid_map"),
    )))
}

/// What a user or group id stands for in the parent of this user namespace.
fn outside_namespace(id: u32, map: &str) -> Option<u32> {
    let Ok(map) = fs::read_to_string(map) else { return Some(id) };
    map.lines().find_map(|line| {
        let mut numbers = line.split_whitespace().map(|number| number.parse::<u32>().ok());
        let (inside, outside, count) = (numbers.next()??, numbers.next()??, numbers.next()??);
        id.checked_sub(inside).filter(|&index| index < count).map(|index| outside + index)
    })
}

/// Whether the kernel may keep a process with the same [`host_id`] out of this one's `/proc/PID/fd`.
pub(crate) fn is_closed_to_peers() -> bool {
    *IS_IN_USER_NAMESPACE || prctl::get_dumpable() != Ok(true)
}

/// A hash that is the same in every process.
pub(crate) fn stable_hash(value: impl Hash) -> u64 {
    BuildHasherDefault::<DefaultHasher>::new().hash_one(value)
}

/// A random number that tells one object from all others on the host.
pub(crate) fn unique_id() -> u64 {
    RandomState::new().hash_one(process::id())
}
