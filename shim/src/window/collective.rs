//! The communicator that a window is made on, as the engine sees it.

use std::{cell::Cell, ffi::c_int};

use osc_rdma::{Collective, Error, ErrorClass};
use rsrdma_abi::{Comm, Group, SUCCESS};

use crate::{
    face::library,
    fault::{Fault, check},
};

/// Why one rank refuses a window before the engine has seen it.
#[derive(Clone, Copy)]
pub enum Objection {
    BadSetting = 1,
    GpuMemory,
    Argument,
}

/// The first collective also carries every rank's [`Objection`], so that all ranks fail and none hangs.
pub struct Communicator {
    comm: Comm,
    rank: c_int,
    size: c_int,
    /// This rank's, with the details.
    objection: Option<(Objection, String)>,
    /// The first rank that has objected, or else 0.
    reporter: Cell<usize>,
    has_begun: Cell<bool>,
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
            has_begun: Cell::new(false),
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

    fn check(&self, call: &'static str, code: c_int) -> Result<(), Error> {
        self.has_failed.set(self.has_failed.get() || code != SUCCESS);
        check(call, code)
            .map_err(|fault| Error::Setup { class: ErrorClass::Other, cause: fault.to_string() })
    }

    /// Every rank's bytes on `comm`, which is this communicator or a part of it with `size` ranks.
    fn gather_on(&self, comm: Comm, size: usize, mine: &[u8]) -> Result<Vec<u8>, Error> {
        let mut all = vec![0u8; mine.len() * size];
        let (from, to, count) = (mine.as_ptr().cast(), all.as_mut_ptr().cast(), count(mine));
        let byte = library().handles.byte;
        // SAFETY: the buffers have the sizes that the counts imply.
        let code = unsafe { (library().calls.allgather)(from, count, byte, to, count, byte, comm) };
        self.check("MPI_Allgather", code).map(|()| all)
    }

    fn reduce_on(&self, comm: Comm, mine: &[u8]) -> Result<Vec<u8>, Error> {
        let mut all = vec![0u8; mine.len()];
        let (from, to, handles) =
            (mine.as_ptr().cast(), all.as_mut_ptr().cast(), &library().handles);
        // SAFETY: both buffers have that many bytes.
        let code = unsafe {
            (library().calls.allreduce)(from, to, count(mine), handles.byte, handles.bor, comm)
        };
        self.check("MPI_Allreduce", code).map(|()| all)
    }

    fn mark(&self) -> u8 {
        self.objection.as_ref().map_or(0, |&(objection, _)| objection as u8)
    }

    /// Fails if any rank's mark is an objection.
    fn check_marks(&self, marks: impl Iterator<Item = u8>) -> Result<(), Error> {
        let Some((rank, mark)) = marks.enumerate().find(|&(_, mark)| mark != 0) else {
            return Ok(());
        };
        self.reporter.set(rank);
        let cause = match &self.objection {
            Some((_, details)) => details.clone(),
            None if mark == Objection::GpuMemory as u8 => {
                format!("its rank {rank} cannot have the GPU memory that it asks for")
            }
            None if mark == Objection::Argument as u8 => {
                format!("its rank {rank} has a bad argument")
            }
            None => format!("its rank {rank} has a bad setting"),
        };
        Err(Error::Setup { class: ErrorClass::Arg, cause })
    }
}

fn count<T>(items: &[T]) -> c_int {
    items.len().try_into().expect("the engine's records are short")
}

impl Collective for Communicator {
    fn rank(&self) -> usize {
        self.rank as usize
    }

    fn size(&self) -> usize {
        self.size as usize
    }

    fn label(&self) -> usize {
        self.comm.0
    }

    fn all_gather(&self, mine: &[u8]) -> Result<Vec<u8>, Error> {
        if self.has_begun.replace(true) {
            return self.gather_on(self.comm, self.size(), mine);
        }
        let mut all = self.gather_on(self.comm, self.size(), &[&[self.mark()], mine].concat())?;
        self.check_marks(all.iter().copied().step_by(1 + mine.len()))?;
        for rank in 0..self.size() {
            let start = rank * (1 + mine.len()) + 1;
            all.copy_within(start..start + mine.len(), rank * mine.len());
        }
        all.truncate(self.size() * mine.len());
        Ok(all)
    }

    fn all_reduce_or(&self, bits: &mut [u8]) -> Result<(), Error> {
        self.has_begun.set(true);
        let all = self.reduce_on(self.comm, &[&[self.mark()], &*bits].concat())?;
        if all[0] != 0 {
            self.check_marks(self.gather_on(self.comm, self.size(), &[self.mark()])?.into_iter())?;
        }
        bits.copy_from_slice(&all[1..]);
        Ok(())
    }

    fn split(&self, members: &[u32]) -> Result<Box<dyn Collective + '_>, Error> {
        Ok(Box::new(Part::new(self, self.comm, self.rank(), members)?))
    }
}

/// A communicator of some of the ranks, which lasts only while the window is made.
struct Part<'a> {
    whole: &'a Communicator,
    comm: Comm,
    rank: usize,
    size: usize,
}

impl<'a> Part<'a> {
    /// Unlike `MPI_Comm_split`, `MPI_Comm_create` gathers nothing from every rank.
    fn new(
        whole: &'a Communicator,
        parent: Comm,
        own: usize,
        members: &[u32],
    ) -> Result<Self, Error> {
        let (calls, mut comm) = (&library().calls, Comm::UNSET);
        let (mut all, mut some) = (Group::UNSET, Group::UNSET);
        // SAFETY: each group is freed once it has been made, and a rank fits an `int`.
        unsafe {
            whole.check("MPI_Comm_group", (calls.comm_group)(parent, &mut all))?;
            let code = (calls.group_incl)(all, count(members), members.as_ptr().cast(), &mut some);
            (calls.group_free)(&mut all);
            whole.check("MPI_Group_incl", code)?;
            let code = (calls.comm_create)(parent, some, &mut comm);
            (calls.group_free)(&mut some);
            whole.check("MPI_Comm_create", code)?;
        }
        let rank = members.partition_point(|&member| (member as usize) < own);
        Ok(Self { whole, comm, rank, size: members.len() })
    }
}

impl Collective for Part<'_> {
    fn rank(&self) -> usize {
        self.rank
    }

    fn size(&self) -> usize {
        self.size
    }

    fn label(&self) -> usize {
        self.comm.0
    }

    fn all_gather(&self, mine: &[u8]) -> Result<Vec<u8>, Error> {
        self.whole.gather_on(self.comm, self.size, mine)
    }

    fn all_reduce_or(&self, bits: &mut [u8]) -> Result<(), Error> {
        self.whole.reduce_on(self.comm, bits).map(|all| bits.copy_from_slice(&all))
    }

    fn split(&self, members: &[u32]) -> Result<Box<dyn Collective + '_>, Error> {
        Ok(Box::new(Part::new(self.whole, self.comm, self.rank, members)?))
    }
}

impl Drop for Part<'_> {
    fn drop(&mut self) {
        // SAFETY: `new` made it, and all its ranks drop it at the same point of set-up.
        unsafe { (library().calls.comm_free)(&mut self.comm) };
    }
}
