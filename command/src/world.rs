//! The job's ranks and the two-sided calls between them.
//!
//! MPI's default error handler ends the job, so no return code is looked at.

use std::ffi::c_int;
use std::time::Instant;
use std::{ptr, thread};

use rsrdma_abi::{self as abi, Comm};
use serde::{Serialize, de::DeserializeOwned};

use crate::mpi::{Mpi, count, mpi, text};

/// The rank that issues the operations and keeps the time.
pub const ORIGIN: c_int = 0;

/// An initialised MPI. The first rank is the origin, the last is the target, and any others look on.
pub struct World {
    pub mpi: &'static Mpi,
    pub comm: Comm,
    pub rank: c_int,
    pub target: c_int,
    /// Whether MPI runs at `MPI_THREAD_MULTIPLE`.
    pub has_threads: bool,
    /// When `MPI_Init` was called.
    pub began: Instant,
}

impl World {
    /// Initialises MPI, which a process may do once.
    pub fn start(mpi: &'static Mpi, thread_multiple: bool) -> Self {
        let (constants, comm) = (&mpi.constants, mpi.library.handles.comm_world);
        let level =
            if thread_multiple { constants.thread_multiple } else { constants.thread_single };
        let (mut rank, mut size, mut provided) = (0, 0, 0);
        let began = Instant::now();
        // SAFETY: MPI accepts null arguments, and every other pointer is to a local.
        unsafe {
            (mpi.calls.init_thread)(ptr::null_mut(), ptr::null_mut(), level, &mut provided);
            (mpi.calls.comm_rank)(comm, &mut rank);
            (mpi.calls.comm_size)(comm, &mut size);
        }
        Self {
            mpi,
            comm,
            rank,
            target: size - 1,
            has_threads: provided == constants.thread_multiple,
            began,
        }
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
        let headline = self.mpi.library.description.split([',', '\n']).next().unwrap_or_default();
        headline.split_whitespace().collect::<Vec<_>>().join(" ")
    }

    pub fn host_name(&self) -> String {
        // SAFETY: the buffer is long enough.
        text(|buffer, len| unsafe { (self.mpi.calls.get_processor_name)(buffer, len) })
    }

    /// Whether the origin and the target are on one host. Collective.
    pub fn is_one_host(&self) -> bool {
        self.share(ORIGIN, self.host_name()) == self.share(self.target, self.host_name())
    }

    pub fn barrier(&self) {
        // SAFETY: MPI is initialised.
        unsafe { (self.mpi.calls.barrier)(self.comm) };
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

    /// Every rank's value, in the order of the ranks.
    #[cfg(feature = "engine")]
    pub fn gather<T: Serialize + DeserializeOwned>(&self, mine: &T) -> Vec<T> {
        let Mpi { calls, handles, .. } = self.mpi;
        let mine = serde_json::to_vec(mine).expect("plain data serialises");
        let (len, mut lengths) = (count(mine.len()), vec![0; self.target as usize + 1]);
        let (from, to) = ((&raw const len).cast(), lengths.as_mut_ptr().cast());
        // SAFETY: the call blocks, and writes one length for each rank.
        unsafe { (calls.allgather)(from, 1, handles.int32, to, 1, handles.int32, self.comm) };
        let starts: Vec<c_int> = lengths
            .iter()
            .scan(0, |end, length| Some(std::mem::replace(end, *end + length)))
            .collect();
        let mut all = vec![0u8; lengths.iter().sum::<c_int>() as usize];
        let (from, to, byte) = (mine.as_ptr().cast(), all.as_mut_ptr().cast(), handles.uint8);
        // SAFETY: the call blocks, and there is room for those lengths.
        unsafe {
            (calls.allgatherv)(
                from,
                len,
                byte,
                to,
                lengths.as_ptr(),
                starts.as_ptr(),
                byte,
                self.comm,
            )
        };
        let parse = |(start, length): (c_int, c_int)| {
            serde_json::from_slice(&all[start as usize..][..length as usize])
                .expect("every rank sent this type")
        };
        starts.into_iter().zip(lengths).map(parse).collect()
    }

    fn broadcast(&self, root: c_int, bytes: &mut [u8]) {
        // SAFETY: the call writes no more than the slice.
        unsafe {
            (self.mpi.calls.bcast)(
                bytes.as_mut_ptr().cast(),
                count(bytes.len()),
                self.mpi.handles.uint8,
                root,
                self.comm,
            )
        };
    }

    pub fn send(&self, to: c_int, value: u64) {
        // SAFETY: the call blocks, and reads one `u64`.
        unsafe {
            (self.mpi.calls.send)(
                (&raw const value).cast(),
                1,
                self.mpi.handles.uint64,
                to,
                0,
                self.comm,
            )
        };
    }

    pub fn receive(&self, from: c_int) -> u64 {
        let mut value = 0;
        // SAFETY: the call blocks, and writes one `u64`.
        unsafe {
            (self.mpi.calls.recv)(
                (&raw mut value).cast(),
                1,
                self.mpi.handles.uint64,
                from,
                0,
                self.comm,
                self.mpi.no_status(),
            )
        };
        value
    }

    pub fn has_message_from(&self, from: c_int) -> bool {
        let mut found = 0;
        // SAFETY: the call writes only the flag.
        unsafe { (self.mpi.calls.iprobe)(from, 0, self.comm, &mut found, self.mpi.no_status()) };
        found != 0
    }

    pub fn sum(&self, mine: u64) -> u64 {
        let mut total = 0;
        let (from, to) = ((&raw const mine).cast(), (&raw mut total).cast());
        // SAFETY: the call blocks, reads one `u64` and writes another.
        unsafe {
            (self.mpi.calls.allreduce)(
                from,
                to,
                1,
                self.mpi.handles.uint64,
                self.mpi.handles.sum,
                self.comm,
            )
        };
        total
    }

    /// Trades `bytes` for those of `peer`.
    pub fn swap(&self, peer: c_int, bytes: &mut [u8]) {
        let (buffer, len) = (bytes.as_mut_ptr().cast(), count(bytes.len()));
        // SAFETY: the call blocks, and touches no more than the slice.
        unsafe {
            let status = self.mpi.no_status();
            (self.mpi.calls.sendrecv_replace)(
                buffer,
                len,
                self.mpi.handles.uint8,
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
        // SAFETY: the calls write only the handles.
        unsafe {
            let (mut all, mut one) = (abi::Group::UNSET, abi::Group::UNSET);
            (self.mpi.calls.comm_group)(self.comm, &mut all);
            (self.mpi.calls.group_incl)(all, 1, &rank, &mut one);
            (self.mpi.calls.group_free)(&mut all);
            Group(one)
        }
    }
}

impl Drop for World {
    fn drop(&mut self) {
        // A rank that panicked must exit and so end the job, not wait for the others.
        if !thread::panicking() {
            // SAFETY: every window borrows the world, so none is left.
            unsafe { (self.mpi.calls.finalize)() };
        }
    }
}

/// An MPI group.
pub struct Group(pub abi::Group);

impl Drop for Group {
    fn drop(&mut self) {
        // SAFETY: the handle is ours.
        unsafe { (mpi().calls.group_free)(&mut self.0) };
    }
}
