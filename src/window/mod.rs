//! Windows.
//!
//! # Who may touch a rank's memory
//!
//! A peer reaches it in three ways only, since every operation checks that its target is in its epoch:
//!
//! - Under a fence or PSCW, between this rank's own opening and closing calls. Those borrow the window
//!   mutably, so no reference into it exists.
//! - Under a lock on this rank, which [`Window::local`] excludes by taking the exclusive lock.
//! - In [`Window::freeze`], where all ranks have agreed to only read.
//!
//! Each fence scope is exactly two fences, so that one rank's opening fence never meets another's closing
//! one. Freezing and freeing first meet on a private communicator, so neither can pass for a fence.

mod builder;
mod counters;
#[cfg(feature = "cuda")]
mod device;
pub mod flavor;
mod handle;
mod hints;
mod plan;
mod sets;

use std::{fmt, ptr};

use bytemuck::Pod;
use mpi::{
    collective::SystemOperation,
    traits::{AsRaw, CommunicatorCollectives},
};

pub use self::{builder::WindowBuilder, hints::AccumulateOrdering};
use self::{
    counters::Counters,
    flavor::{Allocated, Created, Fixed, Flavor, Shared},
    handle::Step,
    sets::Sets,
};
pub(crate) use self::{
    counters::{Counter, Keeper},
    handle::{Extent, Handle, Running},
};
use crate::{ErrorKind, Rank, Result, ToRank, unwind::abort_on_panic};

/// An array of `T` with one part at each rank of a communicator, which all of them can access.
///
/// [`WindowBuilder`] makes one. It stays on its thread, and cannot outlive MPI.
///
/// Dropping it is collective: it waits until every rank drops its own. If the thread is panicking, the
/// other ranks may never do so, and the job is aborted instead.
///
/// ```no_run
/// # use rsrdma::*;
/// let mpi = rsrdma::initialize()?;
/// let mut window = WindowBuilder::new(&mpi, &mpi.world()).allocate::<i32>(1)?;
/// let (rank, right) = (window.rank(), (window.rank() + 1) % window.size());
/// window.fence(|epoch| epoch.put(&rank, right, 0))?;
/// let left = window.local(|part| part[0])?;
/// # Ok::<(), Error>(())
/// ```
pub struct Window<'mpi, T: Pod, F: Flavor = Allocated> {
    /// First, so that the window is freed before the memory in `state`.
    pub(crate) handle: Handle<'mpi>,
    pub(crate) counters: Counters,
    pub(crate) sets: Sets,
    /// This rank's part, which is empty in a dynamic window.
    part: *mut [T],
    pub(crate) state: F::State<T>,
}

impl<'mpi, T: Pod, F: Flavor> Window<'mpi, T, F> {
    /// This process's rank, which is the one that it has in the window's communicator.
    pub fn rank(&self) -> Rank {
        self.handle.rank
    }

    /// The number of ranks.
    pub fn size(&self) -> Rank {
        self.handle.size()
    }

    /// [`rank`](Self::rank), for index arithmetic. Calls [take](ToRank) either.
    pub fn rank_usize(&self) -> usize {
        self.rank() as usize
    }

    /// [`size`](Self::size), for index arithmetic.
    pub fn size_usize(&self) -> usize {
        self.size() as usize
    }

    /// How this project's engine reaches `rank`: `"mapped"`, `"sm"` or `"ofi"`. It is `None` if the MPI
    /// library's own code serves the window, or if there is no such rank.
    ///
    /// ```
    /// # fn demo(window: &rsrdma::Window<f64>) {
    /// println!("to rank 0: {}", window.path(0).unwrap_or("not the engine"));
    /// # }
    /// ```
    pub fn path(&self, rank: impl ToRank) -> Option<&'static str> {
        self.handle.path(rank.to_rank().ok()?)
    }

    /// How many notification [`counters`](WindowBuilder::counters) each rank has.
    pub fn counters(&self) -> usize {
        self.counters.count
    }

    /// Gives every rank as many counters as the most that any asks for, and zeroes them. It is collective.
    pub fn set_counters(&mut self, count: usize) -> Result<()> {
        let mut most = 0;
        self.handle.meet(Step::SetCounters);
        self.handle.communicator.all_reduce_into(&count, &mut most, SystemOperation::max());
        hints::check_counters(most)?;
        self.counters = Counters::zeroed(&self.handle, most)?;
        Ok(())
    }

    pub(crate) fn running(&self) -> Running<'mpi> {
        self.handle.running()
    }

    /// Lends out `memory` while no peer can touch it.
    ///
    /// # Safety
    /// `memory` must be aligned, initialised, and this rank's memory of this window.
    pub(crate) unsafe fn lend<R>(
        &mut self,
        memory: *mut [T],
        body: impl FnOnce(&mut [T]) -> R,
    ) -> Result<R> {
        // SAFETY: `&mut self` rules out this rank's own epochs and references, and `alone` the peers.
        self.handle.alone(|| body(unsafe { &mut *memory }))
    }
}

impl<T: Pod, F: Fixed> Window<'_, T, F> {
    /// The number of elements in `rank`'s part. This does not communicate.
    pub fn len_of(&self, rank: impl ToRank) -> Result<usize> {
        Ok(self.handle.extent(rank.to_rank()?)?.len)
    }

    /// Lends this rank's part to `body` as a plain slice. Nothing is copied.
    ///
    /// This is not collective. It holds the exclusive lock on this rank, so it waits for peers that have
    /// a lock here, and they wait for it. Inside a long [`lock_all`](Self::lock_all), use
    /// [`Epoch::part`](crate::Epoch::part) instead.
    ///
    /// ```
    /// # fn demo(window: &mut rsrdma::Window<f64>) -> rsrdma::Result<()> {
    /// window.local(|part| part.fill(1.0))?;
    /// let sum: f64 = window.local(|part| part.iter().sum())?;
    /// # Ok(()) }
    /// ```
    pub fn local<R>(&mut self, body: impl FnOnce(&mut [T]) -> R) -> Result<R> {
        // SAFETY: the builder aligned and initialised the part.
        unsafe { self.lend(self.part, body) }
    }

    /// Where `rank`'s part lies in this process.
    pub(crate) fn mapping(&self, rank: Rank) -> Result<*mut [T]> {
        if rank == self.rank() {
            return Ok(self.part);
        }
        let len = self.len_of(rank)?;
        let start = F::mapping(&self.state, rank).ok_or(ErrorKind::NotMapped(rank))?;
        Ok(ptr::slice_from_raw_parts_mut(start, len))
    }
}

impl<T: Pod> Window<'_, T, Created> {
    /// Frees the window, which is collective, and gives back the vector that it was made over.
    ///
    /// See [`WindowBuilder::create`] for an example.
    pub fn into_vec(self) -> Vec<T> {
        drop(self.handle);
        self.state
    }
}

impl<T: Pod> Window<'_, T, Shared> {
    /// Lends every rank's part to `body` for reading, in the order of the ranks. Nothing is copied.
    ///
    /// This is collective: it waits for all ranks before `body` and after it. A panic in `body` aborts
    /// the job.
    ///
    /// ```
    /// # fn demo(window: &mut rsrdma::Window<f64, rsrdma::flavor::Shared>) -> rsrdma::Result<()> {
    /// window.local(|part| part.fill(0.5))?;
    /// let total: f64 = window.freeze(|parts| parts.iter().copied().flatten().sum());
    /// # Ok(()) }
    /// ```
    pub fn freeze<R>(&mut self, body: impl FnOnce(&[&[T]]) -> R) -> R {
        self.handle.meet(Step::Freeze);
        let result = abort_on_panic("a frozen window", || {
            let parts = self.state.iter().zip(self.handle.extents()).map(|(&start, extent)| {
                // SAFETY: every rank is inside this call, which borrows its window, so none can write.
                unsafe { std::slice::from_raw_parts(start, extent.len) }
            });
            body(&parts.collect::<Vec<_>>())
        });
        self.handle.meet(Step::Thaw);
        result
    }
}

/// The `MPI_Win`, for calls that this crate does not make. They must respect its borrows and epochs.
// SAFETY: the handle is live for as long as the window.
unsafe impl<T: Pod, F: Flavor> AsRaw for Window<'_, T, F> {
    type Raw = mpi_sys::MPI_Win;

    fn as_raw(&self) -> Self::Raw {
        self.handle.raw
    }
}

impl<T: Pod, F: Flavor> fmt::Debug for Window<'_, T, F> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (name, element) = (F::NAME, std::any::type_name::<T>());
        write!(f, "{name} window of {element} at rank {} of {}", self.rank(), self.size())
    }
}
