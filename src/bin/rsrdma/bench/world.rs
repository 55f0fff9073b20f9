//! The job's ranks and the two-sided calls between them.
//!
//! MPI's default error handler ends the job, so no return code is looked at here or in `window`.

use std::ffi::{CStr, c_char, c_int};
use std::{mem, ptr, thread};

use mpi_sys as ffi;
use serde::{Serialize, de::DeserializeOwned};

/// The rank that issues the operations and keeps the time.
pub const ORIGIN: c_int = 0;

/// An initialised MPI. The first rank is the origin, the last is the target, and any others look on.
pub struct World {
    pub comm: ffi::MPI_Comm,
    pub rank: c_int,
    pub target: c_int,
    /// Whether MPI runs at `MPI_THREAD_MULTIPLE`.
    pub has_threads: bool,
}

/// Converts a length to the `int` that MPI takes.
pub fn count(len: usize) -> c_int {
    c_int::try_from(len).expect("case sizes are below 2 GiB")
}

/// Reads the string that `fill` writes to a buffer longer than any of MPI's `MAX_` lengths.
pub fn text(fill: impl FnOnce(*mut c_char, *mut c_int) -> c_int) -> String {
    let mut buffer = vec![0u8; 16 << 10];
    fill(buffer.as_mut_ptr().cast(), &mut 0);
    CStr::from_bytes_until_nul(&buffer).unwrap_or_default().to_string_lossy().into_owned()
}

impl World {
    /// Initialises MPI, which a process may do once.
    pub fn start(thread_multiple: bool) -> Self {
        let (mut rank, mut size, mut provided) = (0, 0, 0);
        // SAFETY: MPI accepts null arguments, and every other pointer is to a local.
        let (comm, has_threads) = unsafe {
            let level =
                if thread_multiple { ffi::RSMPI_THREAD_MULTIPLE } else { ffi::RSMPI_THREAD_SINGLE };
            ffi::MPI_Init_thread(ptr::null_mut(), ptr::null_mut(), level, &mut provided);
            ffi::MPI_Comm_rank(ffi::RSMPI_COMM_WORLD, &mut rank);
            ffi::MPI_Comm_size(ffi::RSMPI_COMM_WORLD, &mut size);
            (ffi::RSMPI_COMM_WORLD, provided == ffi::RSMPI_THREAD_MULTIPLE)
        };
        Self { comm, rank, target: size - 1, has_threads }
    }

    pub fn is_origin(&self) -> bool {
        self.rank == ORIGIN
    }

    pub fn is_target(&self) -> bool {
        self.rank == self.target
    }

    /// Whether this rank is the origin or the target.
    pub fn takes_part(&self) -> bool {
        self.is_origin() || self.is_target()
    }

    /// The target for the origin, and the origin for the target.
    pub fn partner(&self, rank: c_int) -> c_int {
        self.target - rank
    }

    /// The MPI library's name and version.
    pub fn library(&self) -> String {
        // SAFETY: the buffer is long enough.
        let version = text(|buffer, len| unsafe { ffi::MPI_Get_library_version(buffer, len) });
        let headline = version.split([',', '\n']).next().unwrap_or_default();
        headline.split_whitespace().collect::<Vec<_>>().join(" ")
    }

    pub fn host_name(&self) -> String {
        // SAFETY: the buffer is long enough.
        text(|buffer, len| unsafe { ffi::MPI_Get_processor_name(buffer, len) })
    }

    /// Whether the origin and the target are on one host. Collective.
    pub fn is_one_host(&self) -> bool {
        self.share(ORIGIN, self.host_name()) == self.share(self.target, self.host_name())
    }

    pub fn barrier(&self) {
        // SAFETY: MPI is initialised.
        unsafe { ffi::MPI_Barrier(self.comm) };
    }

    /// Gives every rank the `value` of `root`.
    pub fn share<T: Serialize + DeserializeOwned>(&self, root: c_int, value: T) -> T {
        let mut bytes = serde_json::to_vec(&value).expect("plain data serialises");
        let mut len = bytes.len().to_le_bytes();
        self.broadcast(root, &mut len);
        bytes.resize(usize::from_le_bytes(len), 0);
        self.broadcast(root, &mut bytes);
        serde_json::from_slice(&bytes).expect("the root sent the same type")
    }

    /// Gives every rank the origin's error or else the target's, so that all leave a case together.
    pub fn agree<E: Serialize + DeserializeOwned + Clone>(
        &self,
        mine: Result<(), E>,
    ) -> Result<(), E> {
        self.share(ORIGIN, mine.clone()).and(self.share(self.target, mine))
    }

    fn broadcast(&self, root: c_int, bytes: &mut [u8]) {
        // SAFETY: the call writes no more than the slice.
        unsafe {
            ffi::MPI_Bcast(
                bytes.as_mut_ptr().cast(),
                count(bytes.len()),
                ffi::RSMPI_UINT8_T,
                root,
                self.comm,
            )
        };
    }

    pub fn send(&self, to: c_int, value: u64) {
        // SAFETY: the call blocks, and reads one `u64`.
        unsafe {
            ffi::MPI_Send((&raw const value).cast(), 1, ffi::RSMPI_UINT64_T, to, 0, self.comm)
        };
    }

    pub fn receive(&self, from: c_int) -> u64 {
        let mut value = 0;
        // SAFETY: the call blocks, and writes one `u64`.
        unsafe {
            ffi::MPI_Recv(
                (&raw mut value).cast(),
                1,
                ffi::RSMPI_UINT64_T,
                from,
                0,
                self.comm,
                ffi::RSMPI_STATUS_IGNORE,
            )
        };
        value
    }

    pub fn has_message_from(&self, from: c_int) -> bool {
        let mut found = 0;
        // SAFETY: the call writes only the flag.
        unsafe { ffi::MPI_Iprobe(from, 0, self.comm, &mut found, ffi::RSMPI_STATUS_IGNORE) };
        found != 0
    }

    pub fn sum(&self, mine: u64) -> u64 {
        let mut total = 0;
        let (from, to) = ((&raw const mine).cast(), (&raw mut total).cast());
        // SAFETY: the call blocks, reads one `u64` and writes another.
        unsafe { ffi::MPI_Allreduce(from, to, 1, ffi::RSMPI_UINT64_T, ffi::RSMPI_SUM, self.comm) };
        total
    }

    /// Trades `bytes` for those of `peer`.
    pub fn swap(&self, peer: c_int, bytes: &mut [u8]) {
        let (buffer, len) = (bytes.as_mut_ptr().cast(), count(bytes.len()));
        // SAFETY: the call blocks, and touches no more than the slice.
        unsafe {
            let status = ffi::RSMPI_STATUS_IGNORE;
            ffi::MPI_Sendrecv_replace(
                buffer,
                len,
                ffi::RSMPI_UINT8_T,
                peer,
                0,
                peer,
                0,
                self.comm,
                status,
            )
        };
    }

    /// The group that holds `rank` alone.
    pub fn group_of(&self, rank: c_int) -> Group {
        // SAFETY: a handle is a pointer or an integer, so zero is valid until MPI fills it in.
        unsafe {
            let (mut all, mut one) = (mem::zeroed(), mem::zeroed());
            ffi::MPI_Comm_group(self.comm, &mut all);
            ffi::MPI_Group_incl(all, 1, &rank, &mut one);
            ffi::MPI_Group_free(&mut all);
            Group(one)
        }
    }
}

impl Drop for World {
    fn drop(&mut self) {
        // A rank that panicked must exit and so end the job, not wait for the others.
        if !thread::panicking() {
            // SAFETY: every window borrows the world, so none is left.
            unsafe { ffi::MPI_Finalize() };
        }
    }
}

/// An MPI group.
pub struct Group(pub ffi::MPI_Group);

impl Drop for Group {
    fn drop(&mut self) {
        // SAFETY: the handle is ours.
        unsafe { ffi::MPI_Group_free(&mut self.0) };
    }
}
