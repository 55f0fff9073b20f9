//! The communicator that a window is made on, as the engine sees it.

use std::ffi::c_int;

use osc_rdma::{Collective, Error, ErrorClass};

use crate::{
    fault::{Fault, check},
    ompi::{library, mpi::Comm},
};

/// Each gather also tells whether a rank has a bad setting, so that all ranks fail and none hangs.
pub struct Communicator<'a> {
    comm: Comm,
    rank: c_int,
    size: c_int,
    bad_settings: &'a [String],
}

impl<'a> Communicator<'a> {
    /// # Safety
    /// `comm` must be an intracommunicator that outlives the value.
    pub unsafe fn new(comm: Comm, bad_settings: &'a [String]) -> Result<Self, Fault> {
        let (mut rank, mut size) = (0, 0);
        // SAFETY: the caller's promise.
        unsafe {
            check("MPI_Comm_rank", (library().calls.comm_rank)(comm, &mut rank))?;
            check("MPI_Comm_size", (library().calls.comm_size)(comm, &mut size))?;
        }
        Ok(Self { comm, rank, size, bad_settings })
    }
}

impl Collective for Communicator<'_> {
    fn rank(&self) -> usize {
        self.rank as usize
    }

    fn size(&self) -> usize {
        self.size as usize
    }

    fn all_gather(&self, mine: &[u8]) -> Result<Vec<u8>, Error> {
        let failure = |class, cause| Error::Setup { class, cause };
        let marked = [&[u8::from(!self.bad_settings.is_empty())], mine].concat();
        let count = c_int::try_from(marked.len()).expect("the engine's records are short");
        let mut all = vec![0u8; marked.len() * self.size()];
        let (from, to, byte) =
            (marked.as_ptr().cast(), all.as_mut_ptr().cast(), library().handles.byte);
        // SAFETY: the buffers have the sizes that the counts imply.
        let code =
            unsafe { (library().calls.allgather)(from, count, byte, to, count, byte, self.comm) };
        check("MPI_Allgather", code)
            .map_err(|fault| failure(ErrorClass::Other, fault.to_string()))?;

        if !self.bad_settings.is_empty() {
            return Err(failure(ErrorClass::Arg, self.bad_settings.join("; ")));
        }
        let records = all.chunks_exact(marked.len());
        if let Some(rank) = records.clone().position(|record| record[0] != 0) {
            return Err(failure(ErrorClass::Arg, format!("its rank {rank} has a bad MCA setting")));
        }
        Ok(records.map(|record| &record[1..]).collect::<Vec<_>>().concat())
    }
}
