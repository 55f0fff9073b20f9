//! An `MPI_Win` without its element type: what each rank holds, its synchronisation calls, and its end.

use std::{
    cell::OnceCell,
    ffi::c_int,
    marker::PhantomData,
    sync::{
        MutexGuard,
        atomic::{AtomicU64, Ordering, fence},
    },
    time::{Duration, Instant},
};

use mpi::{
    collective::SystemOperation,
    topology::SimpleCommunicator,
    traits::{Communicator, CommunicatorCollectives},
};
use mpi_sys::{MPI_Aint, MPI_Win};

use crate::{
    Error, ErrorKind, Rank, Result,
    sys::{self, call, engine::Engine, out_of_line},
    unwind::finally,
};

/// How long a rank that has had an error waits for its peers before it says so.
const PATIENCE: Duration = Duration::from_secs(5);

/// Proof that MPI runs for `'mpi`, and that this thread may call it. It is `Sync` but not `Send`.
pub struct Running<'mpi>(PhantomData<MutexGuard<'mpi, ()>>);

/// Having a destructor makes the borrow of MPI last until the owner has been dropped.
impl Drop for Running<'_> {
    fn drop(&mut self) {}
}

/// An array at a target: its displacement in bytes, and its number of elements.
#[derive(Clone, Copy, Debug)]
pub struct Extent {
    pub start: MPI_Aint,
    pub len: usize,
}

/// What ranks meet for.
#[derive(Clone, Copy, Debug)]
pub enum Step {
    Freeze = 1,
    Thaw = 2,
    Free = 4,
    SetCounters = 8,
}

/// A live window, which returns its errors and has a displacement unit of one byte.
pub struct Handle<'mpi> {
    pub raw: MPI_Win,
    extents: Box<[Extent]>,
    pub rank: Rank,
    /// Unique in this process, as `raw` is not once it has been freed.
    pub id: u64,
    pub engine: Option<&'static Engine>,
    /// The same at every rank.
    no_locks: bool,
    #[cfg(feature = "cuda")]
    pub is_on_gpu: bool,
    /// A duplicate that the user cannot reach.
    pub communicator: SimpleCommunicator,
    first_error: OnceCell<Error>,
    _running: Running<'mpi>,
}

impl<'mpi> Handle<'mpi> {
    /// # Safety
    /// Every rank of `communicator` must have made `raw`, over these `extents`, and agree on `no_locks`.
    /// MPI must run for `'mpi`, and this thread must be free to call it.
    pub unsafe fn new(
        raw: MPI_Win,
        communicator: SimpleCommunicator,
        extents: Box<[Extent]>,
        no_locks: bool,
    ) -> Self {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        // SAFETY: the window is live.
        let engine = unsafe {
            sys::or_abort(call!(MPI_Win_set_errhandler(raw, mpi_sys::RSMPI_ERRORS_RETURN)));
            Engine::serving(raw)
        };
        Self {
            raw,
            extents,
            rank: communicator.rank(),
            id: NEXT_ID.fetch_add(1, Ordering::Relaxed),
            engine,
            no_locks,
            #[cfg(feature = "cuda")]
            is_on_gpu: false,
            communicator,
            first_error: OnceCell::new(),
            _running: Running(PhantomData),
        }
    }

    pub fn running(&self) -> Running<'mpi> {
        Running(PhantomData)
    }

    #[inline(always)]
    pub fn size(&self) -> Rank {
        self.extents.len() as Rank
    }

    pub fn extents(&self) -> &[Extent] {
        &self.extents
    }

    #[inline(always)]
    pub fn extent(&self, rank: Rank) -> Result<Extent> {
        match self.extents.get(rank as usize) {
            Some(&extent) => Ok(extent),
            None => Err(ErrorKind::NoSuchRank { rank, size: self.size() }.into()),
        }
    }

    pub fn path(&self, rank: Rank) -> Option<&'static str> {
        self.extent(rank).ok()?;
        // SAFETY: the window is live.
        unsafe { self.engine?.path(self.raw, rank) }
    }

    /// Runs `body` while no peer has a lock on this rank. No epoch may be open here.
    pub fn alone<R>(&self, body: impl FnOnce() -> R) -> Result<R> {
        if self.no_locks {
            return Ok(body());
        }
        // SAFETY: no assertion is made. A lock on oneself is held when the call returns.
        unsafe { self.lock(sys::LOCK_EXCLUSIVE, self.rank, 0) }?;
        finally(|| Ok(body()), || self.unlock(self.rank))
    }

    /// # Safety
    /// `assertions` must be true.
    #[inline(always)]
    pub unsafe fn lock(&self, kind: c_int, rank: Rank, assertions: c_int) -> Result<()> {
        self.check_locks()?;
        // SAFETY: the window is live.
        unsafe { call!(MPI_Win_lock(kind, rank, assertions, self.raw)) }
    }

    /// # Safety
    /// `assertions` must be true.
    #[inline(always)]
    pub unsafe fn lock_all(&self, assertions: c_int) -> Result<()> {
        self.check_locks()?;
        // SAFETY: the window is live.
        unsafe { call!(MPI_Win_lock_all(assertions, self.raw)) }
    }

    #[inline(always)]
    fn check_locks(&self) -> Result<()> {
        if self.no_locks { Err(ErrorKind::NoLocks.into()) } else { Ok(()) }
    }

    #[inline(always)]
    pub fn unlock(&self, rank: Rank) {
        // SAFETY: the window is live.
        sys::or_abort(unsafe { call!(MPI_Win_unlock(rank, self.raw)) });
    }

    #[inline(always)]
    pub fn unlock_all(&self) {
        // SAFETY: the window is live.
        sys::or_abort(unsafe { call!(MPI_Win_unlock_all(self.raw)) });
    }

    /// Passes on the result of a scope. A rank that returns early with `?` drops its window while its
    /// peers wait elsewhere, and would never get to print the error, so [`meet`](Self::meet) does.
    #[inline(always)]
    pub fn noting<R>(&self, result: Result<R>) -> Result<R> {
        result.map_err(|error| {
            out_of_line(move || {
                self.first_error.get_or_init(|| error.clone());
                error
            })
        })
    }

    /// Waits for every rank, and aborts the job unless all have come for `step`.
    pub fn meet(&self, step: Step) {
        let (mine, mut all) = (step as u8, 0_u8);
        fence(Ordering::SeqCst);
        mpi::request::scope(|scope| {
            let any = SystemOperation::bitwise_or();
            let mut request =
                self.communicator.immediate_all_reduce_into(scope, &mine, &mut all, any);
            if let (Step::Free, Some(error)) = (step, self.first_error.get()) {
                let since = Instant::now();
                while since.elapsed() < PATIENCE {
                    let Err(pending) = request.test() else { return };
                    request = pending;
                }
                sys::warn(format_args!(
                    "still waiting for the other ranks to free a window, on which this one had the \
                     error: {error}"
                ));
            }
            request.wait_without_status();
        });
        fence(Ordering::SeqCst);
        if all != mine {
            sys::abort(format_args!("not every rank came to {} the window", step.verb()));
        }
    }
}

impl Step {
    fn verb(self) -> &'static str {
        match self {
            Self::Freeze => "freeze",
            Self::Thaw => "thaw",
            Self::Free => "free",
            Self::SetCounters => "set the counters of",
        }
    }
}

impl Drop for Handle<'_> {
    fn drop(&mut self) {
        if std::thread::panicking() {
            sys::abort("panicked with a window open");
        }
        self.meet(Step::Free);
        // SAFETY: no rank is in an epoch, and none can open another.
        sys::or_abort(unsafe { call!(MPI_Win_free(&mut self.raw)) });
    }
}
