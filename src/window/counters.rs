//! A window's notification counters.
//!
//! The engine keeps them itself. On other MPIs they are a second window, locked for life.

use std::ffi::c_int;

use mpi::traits::{Communicator, Source as _};
use mpi_sys::{MPI_Aint, MPI_Op, RSMPI_SUM, RSMPI_UINT64_T};

use super::{flavor::Allocated, handle::Handle, hints::Hints, plan::Plan};
use crate::{
    ErrorKind, Rank, Result,
    sys::{
        self, call,
        engine::{Engine, FIRST_COUNTERS},
    },
};

/// Every rank has as many.
pub struct Counters {
    pub count: usize,
    keeper: Option<Keeper>,
}

pub enum Keeper {
    Engine(&'static Engine),
    Window(Box<Tally>),
}

impl Counters {
    /// For a new window. Collective.
    pub fn new(handle: &Handle<'_>, count: usize) -> Result<Self> {
        match handle.engine {
            Some(engine) if count <= FIRST_COUNTERS => {
                Ok(Self { count, keeper: Some(Keeper::Engine(engine)) })
            }
            _ => Self::zeroed(handle, count),
        }
    }

    /// For a window with no epoch open. Collective.
    pub fn zeroed(handle: &Handle<'_>, count: usize) -> Result<Self> {
        let keeper = match handle.engine {
            _ if count == 0 => None,
            Some(engine) => {
                // SAFETY: the engine serves this window.
                let code = unsafe { (engine.set_counters)(handle.raw, count as c_int) };
                sys::check("RSRDMA_Win_set_num_notify", code)?;
                Some(Keeper::Engine(engine))
            }
            None => Some(Keeper::Window(Box::new(Tally::new(handle, count)?))),
        };
        Ok(Self { count, keeper })
    }

    /// `handle` is that of these counters' window.
    #[inline]
    pub fn get<'w>(&'w self, handle: &'w Handle<'w>, index: usize) -> Result<Counter<'w>> {
        match &self.keeper {
            Some(keeper) if index < self.count => Ok(Counter { keeper, handle, index }),
            _ => Err(ErrorKind::NoSuchCounter { counter: index, counters: self.count }.into()),
        }
    }
}

/// A counter that exists, in a passive epoch. The methods are about this rank's.
#[derive(Clone, Copy)]
pub struct Counter<'w> {
    pub keeper: &'w Keeper,
    handle: &'w Handle<'w>,
    pub index: usize,
}

impl Counter<'_> {
    #[inline]
    pub fn read(self) -> Result<u64> {
        let (window, mut count) = (self.handle.raw, 0);
        match self.keeper {
            // SAFETY: the engine serves this window.
            Keeper::Engine(engine) => sys::check("RSRDMA_Notify_read", unsafe {
                (engine.notify_read)(window, self.index as c_int, &mut count)
            })?,
            Keeper::Window(tally) => {
                count = tally.read(self.index)?;
                // SAFETY: the window is live.
                unsafe { call!(MPI_Win_sync(window)) }?;
            }
        }
        Ok(count)
    }

    pub fn reset(self) -> Result<u64> {
        match self.keeper {
            Keeper::Engine(engine) => {
                let (window, mut count) = (self.handle.raw, 0);
                // SAFETY: the engine serves this window.
                let code =
                    unsafe { (engine.notify_reset)(window, self.index as c_int, &mut count) };
                sys::check("RSRDMA_Win_reset_notify_value", code).map(|()| count)
            }
            // Replacing it would not be atomic against the sums of other ranks.
            Keeper::Window(tally) => {
                let count = self.read()?;
                tally.add(count.wrapping_neg(), self.handle.rank, self.index).map(|()| count)
            }
        }
    }

    #[inline]
    pub fn wait(self, at_least: u64) -> Result<u64> {
        if let Keeper::Engine(engine) = self.keeper {
            let (window, index, mut count) = (self.handle.raw, self.index as c_int, 0);
            // SAFETY: the engine serves this window.
            let code = unsafe { (engine.notify_wait)(window, index, at_least, &mut count) };
            return sys::check("RSRDMA_Notify_wait", code).map(|()| count);
        }
        loop {
            match self.read()? {
                count if count >= at_least => return Ok(count),
                _ => std::thread::yield_now(),
            }
        }
    }
}

/// Counters in a window of their own, which lives no longer than the one that they count for.
pub struct Tally(Handle<'static>);

impl Tally {
    fn new(handle: &Handle<'_>, count: usize) -> Result<Self> {
        // SAFETY: the tally is dropped with `handle`'s window, and is never locked exclusively.
        unsafe {
            let plan =
                Plan::<u64>::agree::<Allocated>(&handle.communicator, Hints::DEFAULT, count)?;
            let (tally, _) = plan.allocate(|bytes, info, comm, base, raw| {
                call!(MPI_Win_allocate(bytes, 1, info, comm, base, raw))
            })?;
            sys::or_abort(tally.lock_all(sys::MODE_NOCHECK));
            Ok(Self(tally))
        }
    }

    fn read(&self, index: usize) -> Result<u64> {
        // Drives progress, which an operation on oneself need not do.
        self.0.communicator.any_process().immediate_probe();
        self.fetch_and_op(0, self.0.rank, index, sys::NO_OP)
    }

    pub fn add(&self, amount: u64, rank: Rank, index: usize) -> Result<()> {
        // SAFETY: it is a constant.
        self.fetch_and_op(amount, rank, index, unsafe { RSMPI_SUM }).map(drop)
    }

    fn fetch_and_op(&self, value: u64, rank: Rank, index: usize, op: MPI_Op) -> Result<u64> {
        let at = self.0.extent(rank)?.start + (index * size_of::<u64>()) as MPI_Aint;
        let (mut earlier, window) = (0_u64, self.0.raw);
        let (origin, result) = ((&raw const value).cast(), (&raw mut earlier).cast());
        // SAFETY: every rank has this counter, and the flush ends the use of both buffers.
        unsafe {
            call!(MPI_Fetch_and_op(origin, result, RSMPI_UINT64_T, rank, at, op, window))?;
            sys::or_abort(call!(MPI_Win_flush(rank, window)));
        }
        Ok(earlier)
    }
}

impl Drop for Tally {
    fn drop(&mut self) {
        self.0.unlock_all();
    }
}
