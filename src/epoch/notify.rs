//! Notified access: an operation, and then a count at its target.
//!
//! The engine does both in one message. On other MPIs the counters are a second window, locked for
//! life, and the origin flushes the data before it adds to one.

use std::ffi::c_int;

use bytemuck::Pod;
use mpi::traits::{Communicator, Source as _};
use mpi_sys::MPI_Op;

use super::{Epoch, Passive, Reach, Target, issue::Remote};
use crate::{
    ErrorKind, Result, Selection, Source, Window, WindowBuilder,
    data::Raw,
    flavor::Flavor,
    op::{NoOp, Operation, Sum},
    sys::{self, engine::Engine},
    window::Handle,
};

/// A window's notification counters.
pub struct Counters {
    count: usize,
    keeper: Option<Keeper>,
}

enum Keeper {
    Engine(&'static Engine),
    Window(Box<Tally>),
}

/// Counters in a window of their own, which lives no longer than the one that they count for.
struct Tally(Window<'static, u64>);

impl Counters {
    /// Collective.
    pub fn new(handle: &Handle<'_>, count: usize) -> Result<Self> {
        let keeper = match handle.engine {
            _ if count == 0 => None,
            Some(engine) => Some(Keeper::Engine(engine)),
            None => Some(Keeper::Window(Box::new(Tally::new(handle, count)?))),
        };
        Ok(Self { count, keeper })
    }

    #[inline]
    fn keeper(&self, counter: usize) -> Result<&Keeper> {
        match &self.keeper {
            Some(keeper) if counter < self.count => Ok(keeper),
            _ => Err(ErrorKind::NoSuchCounter { counter, counters: self.count }.into()),
        }
    }
}

impl Tally {
    fn new(handle: &Handle<'_>, count: usize) -> Result<Self> {
        // SAFETY: the tally is dropped with `handle`'s window, and is never locked exclusively.
        unsafe {
            let window = WindowBuilder::assume_initialized(&handle.communicator).allocate(count)?;
            sys::or_abort(window.handle.lock_all(sys::MODE_NOCHECK));
            Ok(Self(window))
        }
    }

    fn epoch(&self) -> Epoch<'_, u64, Passive> {
        Epoch::new(&self.0, Reach::All)
    }

    fn read(&self, counter: usize) -> Result<u64> {
        // Drives progress, which an operation on oneself need not do.
        self.0.handle.communicator.any_process().immediate_probe();
        self.epoch().fetch_and_op_now(0, self.0.rank(), counter, NoOp)
    }
}

impl Drop for Tally {
    fn drop(&mut self) {
        self.0.handle.unlock_all();
    }
}

impl<'env, T: Pod, F: Flavor> Epoch<'env, T, Passive, F> {
    /// [`put`](Self::put), which then adds one to `counter` at the target. The count never shows before
    /// the data, and it arrives without a flush.
    ///
    /// The window needs [`counters`](WindowBuilder::counters). On this project's engine it is one message
    /// with no round trip. Other MPIs get a put, a flush, an accumulate and a flush.
    ///
    /// ```
    /// # use rsrdma::*;
    /// # fn demo(builder: WindowBuilder) -> Result<()> {
    /// let mut window = builder.counters(1).allocate::<u8>(5)?;
    /// let rank = window.rank();
    /// window.lock_all(|epoch| match rank {
    ///     0 => epoch.put_notify(b"hello", 1, 0, 0),
    ///     1 => {
    ///         epoch.wait_notifications(0, 1)?;
    ///         Ok(assert_eq!(epoch.part(1)?[4].get(), b'o'))
    ///     }
    ///     _ => Ok(()),
    /// })
    /// # }
    /// ```
    #[inline]
    pub fn put_notify(
        &self,
        origin: impl Source<T> + 'env,
        target: impl Target<F>,
        at: impl Selection<T>,
        counter: usize,
    ) -> Result<()> {
        match self.window.counters.keeper(counter)? {
            Keeper::Engine(engine) => self.notify(engine, origin, target, at, None, counter),
            Keeper::Window(tally) => {
                self.put(origin, target, at)?;
                self.flush_and_count(tally, target, counter)
            }
        }
    }

    /// [`accumulate`](Self::accumulate), which then adds one to `counter` as
    /// [`put_notify`](Self::put_notify) does.
    ///
    /// ```
    /// # use rsrdma::*;
    /// # fn demo(window: &mut Window<f64>, mine: &[f64]) -> Result<()> {
    /// // A reduction for which only rank 0 waits.
    /// let (rank, size) = (window.rank(), window.size());
    /// window.lock_all(|epoch| {
    ///     epoch.accumulate_notify(mine, 0, 0, op::Sum, 0)?;
    ///     epoch.wait_notifications(0, if rank == 0 { size as u64 } else { 0 })
    /// })?;
    /// # Ok(()) }
    /// ```
    #[inline]
    pub fn accumulate_notify(
        &self,
        origin: impl Source<T> + 'env,
        target: impl Target<F>,
        at: impl Selection<T>,
        op: impl Operation<T>,
        counter: usize,
    ) -> Result<()> {
        match self.window.counters.keeper(counter)? {
            Keeper::Engine(engine) => {
                self.notify(engine, origin, target, at, Some(op.raw()), counter)
            }
            Keeper::Window(tally) => {
                self.accumulate(origin, target, at, op)?;
                self.flush_and_count(tally, target, counter)
            }
        }
    }

    /// The value of this rank's `counter`. It starts at 0 and only grows, from one epoch to the next too.
    ///
    /// The data of the operations that it counts can be read at once, with no [`sync`](Self::sync).
    #[inline]
    pub fn notifications(&self, counter: usize) -> Result<u64> {
        match self.window.counters.keeper(counter)? {
            Keeper::Engine(engine) => {
                let (window, mut count) = (self.window.handle.raw, 0);
                // SAFETY: the engine serves this window.
                let code = unsafe { (engine.notify_read)(window, counter as c_int, &mut count) };
                sys::check("rsrdma_notify_read", code).map(|()| count)
            }
            Keeper::Window(tally) => {
                let count = tally.read(counter)?;
                self.sync().map(|()| count)
            }
        }
    }

    /// Waits until [`notifications`](Self::notifications) is `at_least`, and returns it.
    #[inline]
    pub fn wait_notifications(&self, counter: usize, at_least: u64) -> Result<u64> {
        if let Keeper::Engine(engine) = self.window.counters.keeper(counter)? {
            let (window, mut count) = (self.window.handle.raw, 0);
            // SAFETY: the engine serves this window.
            let code =
                unsafe { (engine.notify_wait)(window, counter as c_int, at_least, &mut count) };
            return sys::check("rsrdma_notify_wait", code).map(|()| count);
        }
        loop {
            match self.notifications(counter)? {
                count if count >= at_least => return Ok(count),
                _ => std::thread::yield_now(),
            }
        }
    }

    #[inline(always)]
    fn notify(
        &self,
        engine: &Engine,
        origin: impl Source<T> + 'env,
        target: impl Target<F>,
        at: impl Selection<T>,
        op: Option<MPI_Op>,
        counter: usize,
    ) -> Result<()> {
        let local @ Raw { address, shape: ours, .. } = &self.origin(&origin)?;
        let Remote { rank, displacement, shape: theirs } = self.remote(target, at, local)?;
        macro_rules! call {
            ($function:ident $(, $op:ident)?) => {
                sys::check(concat!("rsrdma_", stringify!($function)), (engine.$function)(
                    *address, ours.count.into(), ours.datatype,
                    rank, displacement, theirs.count.into(), theirs.datatype,
                    $($op,)? counter as c_int, self.window.handle.raw,
                ))
            };
        }
        // SAFETY: the engine serves this window, both sides are checked, and the buffer is borrowed for `'env`.
        unsafe {
            match op {
                None => call!(put_notify),
                Some(op) => call!(accumulate_notify, op),
            }
        }
    }

    fn flush_and_count(&self, tally: &Tally, target: impl Target<F>, counter: usize) -> Result<()> {
        let (rank, _) = target.locate(&self.window.handle)?;
        self.flush(rank)?;
        tally.epoch().with_flush(|batch| batch.accumulate(&1, rank, counter, Sum))
    }
}
