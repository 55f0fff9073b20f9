//! The communicator that a window is made on, as the engine sees it.

use std::{cell::Cell, ffi::c_int};

use osc_rdma::{Collective, Error, ErrorClass};

use crate::{
    fault::{Fault, check},
    ompi::{
        library,
        mpi::{self, Comm},
    },
};

/// Why one rank refuses a window before the engine has seen it.
#[derive(Clone, Copy)]
pub enum Objection {
    BadSetting = 1,
    GpuMemory,
}

/// Each gather also carries every rank's [`Objection`], so that all ranks fail and none hangs.
pub struct Communicator {
    comm: Comm,
    rank: c_int,
    size: c_int,
    /// This rank's, with the details.
    objection: Option<(Objection, String)>,
    /// The first rank that has objected, or else 0.
    reporter: Cell<usize>,
    has_failed: Cell<bool>,
}

impl Communicator {
    /// # Safety
    /// `comm` must be an intracommunicator that outlives the value.
    pub unsafe fn new(comm: Comm, objection: Option<(Objection, String)>) -> Result<Self, Fault> {
        let (mut rank, mut size) = (0, 0);
        // SAFETY: the caller's promise.
        unsafe {
            check("MPI_Comm_rank", (library().calls.comm_rank)(comm, &mut rank))?;
            check("MPI_Comm_size", (library().calls.comm_size)(comm, &mut size))?;
        }
        Ok(Self {
            comm,
            rank,
            size,
            objection,
            reporter: Cell::new(0),
            has_failed: Cell::new(false),
        })
    }

    /// Whether this is the one rank that should explain a failure.
    pub fn is_reporter(&self) -> bool {
        self.reporter.get() == self.rank()
    }

    /// Whether MPI itself has failed, which the other ranks may not know.
    pub fn has_failed(&self) -> bool {
        self.has_failed.get()
    }
}

impl Collective for Communicator {
    fn rank(&self) -> usize {
        self.rank as usize
    }

    fn size(&self) -> usize {
        self.size as usize
    }

    fn all_gather(&self, mine: &[u8]) -> Result<Vec<u8>, Error> {
        let failure = |class, cause| Error::Setup { class, cause };
        let mark = self.objection.as_ref().map_or(0, |&(objection, _)| objection as u8);
        let marked = [&[mark], mine].concat();
        let count = c_int::try_from(marked.len()).expect("the engine's records are short");
        let mut all = vec![0u8; marked.len() * self.size()];
        let (from, to, byte) =
            (marked.as_ptr().cast(), all.as_mut_ptr().cast(), library().handles.byte);
        // SAFETY: the buffers have the sizes that the counts imply.
        let code =
            unsafe { (library().calls.allgather)(from, count, byte, to, count, byte, self.comm) };
        self.has_failed.set(code != mpi::SUCCESS);
        check("MPI_Allgather", code)
            .map_err(|fault| failure(ErrorClass::Other, fault.to_string()))?;

        let records = all.chunks_exact(marked.len());
        if let Some((rank, record)) = records.clone().enumerate().find(|(_, record)| record[0] != 0)
        {
            self.reporter.set(rank);
            let cause = match &self.objection {
                Some((_, details)) => details.clone(),
                None if record[0] == Objection::GpuMemory as u8 => {
                    format!("its rank {rank} cannot have the GPU memory that it asks for")
                }
                None => format!("its rank {rank} has a bad MCA setting"),
            };
            return Err(failure(ErrorClass::Arg, cause));
        }
        Ok(records.map(|record| &record[1..]).collect::<Vec<_>>().concat())
    }
}
