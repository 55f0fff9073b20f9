//! The nameless file behind a heap.

use std::{
    fs::{self, File, Metadata, OpenOptions, Permissions},
    io, iter,
    ops::Range,
    os::{
        fd::{FromRawFd, RawFd},
        unix::fs::{FileExt, OpenOptionsExt, PermissionsExt},
    },
    path::Path,
};

use nix::{
    errno::Errno,
    fcntl::{FallocateFlags, FcntlArg, SealFlag, fallocate, fcntl},
    sys::resource::{Resource, getrlimit},
    unistd::{Whence, lseek},
};
use osc_rdma::btl::BtlError;

use super::{Purpose, lease, locator::Locator, mapping::Mapping};
use crate::cannot;

const OWNER_ONLY: u32 = 0o600;

/// Programs write to the standard streams even when they are closed, and shells redirect others near them.
const FIRST_DESCRIPTOR: RawFd = 32;

/// A file with no name, so that nothing is left of it however the job ends.
pub(super) struct BackingFile {
    file: File,
    locator: Locator,
    /// Whether touching a page that is not reserved may raise `SIGBUS`.
    must_reserve: bool,
    /// Where it is, for messages.
    place: String,
}

impl BackingFile {
    /// Creates an empty file in `directory`, or else in memory.
    pub fn create(directory: Option<&Path>, purpose: Purpose) -> Result<Self, BtlError> {
        // Asked first, since the file may take the last descriptor.
        let must_reserve = directory.is_some() || overcommit_is_strict();
        let (file, place) = match directory {
            Some(directory) => (create_in(directory), format!(" in {}", directory.display())),
            None => (create_in_memory(purpose), String::new()),
        };
        let (locator, file) = file
            .map(move_up)
            .and_then(|file| Ok((Locator::of(&file)?, file)))
            .map_err(|cause| cannot(format_args!("create shared memory{place}"), cause))?;
        Ok(Self { file, locator, must_reserve, place })
    }

    /// The file, unless the program has closed its descriptor, which may be another file's by now.
    pub fn file(&self) -> Option<&File> {
        self.status().map(|_| &self.file)
    }

    fn status(&self) -> Option<Metadata> {
        self.file.metadata().ok().filter(|status| self.locator.names(status))
    }

    /// Maps some bytes of the file, which grows to hold them.
    pub fn map(&self, bytes: Range<u64>) -> Result<Mapping, BtlError> {
        let closed = || io::Error::other("the program has closed its descriptor");
        let status = self.status().ok_or_else(|| cannot("map shared memory", closed()))?;
        let mapping = Mapping::shared(&self.file, bytes.clone())?;
        if bytes.end > status.len() {
            self.grow_to(bytes.end)?;
        }
        Ok(mapping)
    }

    pub fn locator(&self) -> Locator {
        self.locator
    }

    pub fn must_reserve(&self) -> bool {
        self.must_reserve
    }

    /// Lengthens the file with a hole.
    fn grow_to(&self, len: u64) -> Result<(), BtlError> {
        let failure =
            |cause| cannot(format_args!("grow shared memory{} to {len} bytes", self.place), cause);
        // Past this limit the kernel would not just refuse, but send SIGXFSZ.
        if let Ok((limit, _)) = getrlimit(Resource::RLIMIT_FSIZE)
            && len > limit
        {
            return Err(BtlError::Failed(format!(
                "cannot grow shared memory to {len} bytes: the file size limit (ulimit -f) is {limit}"
            )));
        }
        self.file.set_len(len).map_err(failure)
    }

    /// The parts of `bytes` that are not known to be holes.
    pub fn data_in(&self, mut bytes: Range<u64>) -> impl Iterator<Item = Range<u64>> {
        let file = self.file().ok_or(Errno::EBADF);
        let seek = move |from: u64, to| lseek(file?, from as i64, to).map(|found| found as u64);
        iter::from_fn(move || {
            let start = match (!bytes.is_empty()).then(|| seek(bytes.start, Whence::SeekData))? {
                Err(Errno::ENXIO) => return None,
                found => Some(found.unwrap_or(bytes.start)).filter(|&start| start < bytes.end)?,
            };
            bytes.start =
                seek(start, Whence::SeekHole).map_or(bytes.end, |hole| hole.min(bytes.end));
            Some(start..bytes.start)
        })
    }

    /// Fills `buffer` from `offset` on. The descriptor must have been seen to be [ours](Self::file).
    pub fn read(&self, buffer: &mut [u8], offset: u64) -> io::Result<()> {
        self.file.read_exact_at(buffer, offset)
    }

    /// Whether a child that was forked since then still maps the file.
    pub fn is_leased(&self, since: lease::Time) -> bool {
        lease::is_held(&self.file, since)
    }

    /// Makes sure that touching these bytes cannot raise `SIGBUS`.
    pub fn reserve(&self, bytes: Range<u64>) -> nix::Result<()> {
        // A signal undoes the call that it interrupts, so one long call might never finish.
        const STEP: u64 = 2 << 20;
        let mut start = bytes.start;
        while self.must_reserve && start < bytes.end {
            let end = bytes.end.min(start + STEP);
            match self.fallocate(FallocateFlags::empty(), start..end) {
                Ok(()) => start = end,
                Err(Errno::EINTR) => {}
                Err(cause) => return Err(cause),
            }
        }
        Ok(())
    }

    pub fn cannot_reserve(&self, len: usize, cause: Errno) -> BtlError {
        cannot(format_args!("reserve {len} bytes of shared memory{}", self.place), cause)
    }

    /// Gives whole pages back to the system. No memory hook sees it, so the caller must have told them.
    pub fn punch_hole(&self, pages: Range<u64>) {
        let flags = FallocateFlags::FALLOC_FL_PUNCH_HOLE | FallocateFlags::FALLOC_FL_KEEP_SIZE;
        if let Err(cause) = self.fallocate(flags, pages) {
            tracing::debug!("freed shared memory{} stays in use: {cause}", self.place);
        }
    }

    fn fallocate(&self, flags: FallocateFlags, bytes: Range<u64>) -> nix::Result<()> {
        let file = self.file().ok_or(Errno::EBADF)?;
        fallocate(file, flags, bytes.start as i64, (bytes.end - bytes.start) as i64)
    }
}

/// Gives a file a descriptor that the program is unlikely to take for its own, if there is one.
fn move_up(file: File) -> File {
    let higher = fcntl(&file, FcntlArg::F_DUPFD_CLOEXEC(FIRST_DESCRIPTOR));
    // SAFETY: the kernel has just made the descriptor, and nothing else knows of it.
    higher.map_or(file, |higher| unsafe { File::from_raw_fd(higher) })
}

fn create_in_memory(purpose: Purpose) -> io::Result<File> {
    // The name shows in /proc, and nowhere else.
    let name = match purpose {
        Purpose::Windows => c"rsrdma-windows",
        Purpose::Malloc => c"rsrdma-blocks",
    };
    // SAFETY: the call reads the name, and returns a new descriptor. glibc has a function for it only since 2.27.
    let file = unsafe {
        let flags = libc::MFD_CLOEXEC | libc::MFD_ALLOW_SEALING;
        File::from_raw_fd(Errno::result(libc::syscall(
            libc::SYS_memfd_create,
            name.as_ptr(),
            flags,
        ))? as _)
    };
    file.set_permissions(Permissions::from_mode(OWNER_ONLY))?;
    fcntl(&file, FcntlArg::F_ADD_SEALS(SealFlag::F_SEAL_SHRINK | SealFlag::F_SEAL_SEAL))?;
    Ok(file)
}

fn create_in(directory: &Path) -> io::Result<File> {
    OpenOptions::new()
        .read(true)
        .write(true)
        .custom_flags(libc::O_TMPFILE | libc::O_EXCL)
        .mode(OWNER_ONLY)
        .open(directory)
}

/// Whether the kernel charges a memory file page by page, and may refuse one when it is touched.
fn overcommit_is_strict() -> bool {
    fs::read("/proc/sys/vm/overcommit_memory").is_ok_and(|mode| mode.starts_with(b"2"))
}
