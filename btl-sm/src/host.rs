//! Which processes can share memory.

use std::{
    fs,
    hash::{BuildHasher, BuildHasherDefault, DefaultHasher, RandomState},
    io, process,
};

use nix::unistd::{getegid, geteuid, gethostname};

/// A number that is equal for processes that can open each other's [`Heap`](crate::Heap).
///
/// They run under one kernel and host name, see the same process ids, and belong to one user.
/// Finding that out takes a free descriptor, so ask early.
pub fn host_id() -> u64 {
    // Without /proc no heap can be opened, so the process is a host of its own.
    identify_host().unwrap_or_else(|_| unique_id())
}

fn identify_host() -> io::Result<u64> {
    Ok(BuildHasherDefault::<DefaultHasher>::new().hash_one((
        fs::read("/proc/sys/kernel/random/boot_id")?,
        gethostname()?,
        fs::read_link("/proc/self/ns/pid").ok(),
        fs::read_link("/proc/self/ns/user").ok(),
        geteuid().as_raw(),
        getegid().as_raw(),
    )))
}

/// A random number that tells one object from all others on the host.
pub(crate) fn unique_id() -> u64 {
    RandomState::new().hash_one(process::id())
}
