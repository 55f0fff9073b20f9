//! How a peer opens the file behind a heap.

use std::{
    fs::{File, Metadata, OpenOptions},
    io,
    os::{
        fd::AsRawFd,
        unix::fs::{MetadataExt, OpenOptionsExt},
    },
    process,
};

use bytemuck::{Pod, Zeroable};
use nix::{errno::Errno, sys::signal::kill, unistd::Pid};
use osc_rdma::btl::BtlError;

use super::server;
use crate::{cannot, host::stable_hash};

/// How another process finds a heap's file, and knows it for the right one.
#[derive(Clone, Copy, PartialEq, Eq, Hash, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Locator {
    pid: u32,
    descriptor: i32,
    fingerprint: u64,
}

impl Locator {
    pub fn of(file: &File) -> io::Result<Self> {
        let fingerprint = fingerprint(&file.metadata()?);
        Ok(Self { pid: process::id(), descriptor: file.as_raw_fd(), fingerprint })
    }

    /// Whether this is the status of the right file.
    pub fn names(&self, status: &Metadata) -> bool {
        fingerprint(status) == self.fingerprint
    }

    /// An owner in another PID namespace may seem to have ended.
    pub fn owner_has_ended(&self) -> bool {
        kill(Pid::from_raw(self.pid as i32), None) == Err(Errno::ESRCH)
    }

    /// Opens the file of the heap with this id. It must have at least `len` bytes.
    pub fn open(&self, heap: u64, len: u64) -> Result<File, BtlError> {
        let opened = self.open_through_proc(len).or_else(|cause| {
            let asked = server::request(heap).and_then(|file| self.check(file, len));
            asked.map_err(|other| io::Error::other(format!("{cause}; and by its socket: {other}")))
        });
        opened.map_err(|cause| {
            cannot(format_args!("open the shared memory of process {}", self.pid), cause)
        })
    }

    /// The kernel allows this only to a process that could trace the owner.
    fn open_through_proc(&self, len: u64) -> io::Result<File> {
        // The descriptor may be another's by now, and opening a pipe or a device has effects.
        let path = format!("/proc/{}/fd/{}", self.pid, self.descriptor);
        let handle = OpenOptions::new().read(true).custom_flags(libc::O_PATH).open(path)?;
        let handle = self.check(handle, len)?;
        OpenOptions::new()
            .read(true)
            .write(true)
            .open(format!("/proc/self/fd/{}", handle.as_raw_fd()))
    }

    fn check(&self, file: File, len: u64) -> io::Result<File> {
        let status = file.metadata()?;
        if !status.is_file() || !self.names(&status) || status.len() < len {
            return Err(io::Error::other("it is not the file that was shared"));
        }
        Ok(file)
    }
}

/// Tells a file from those that had its descriptor before or after it.
fn fingerprint(status: &Metadata) -> u64 {
    stable_hash((status.dev(), status.ino()))
}
