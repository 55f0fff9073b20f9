//! What only passive epochs have: flushes, memory in place, and threads.

use bytemuck::Pod;

use super::{Epoch, Passive, Reach, Target};
use crate::{
    Rank, Result, SharedCell, ToRank, Window,
    flavor::{Allocated, Fixed, Flavor},
    op::{FetchOperation, Integer},
    sys::{self, call},
    unwind::finally,
    window::Handle,
};

/// The targets that a scope has issued operations to: none, one rank, or several.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Touched(Rank);

impl Touched {
    pub const NONE: Self = Self(-1);
    const SEVERAL: Self = Self(-2);

    #[inline(always)]
    pub fn and(self, rank: Rank) -> Self {
        if self == Self::NONE || self.0 == rank { Self(rank) } else { Self::SEVERAL }
    }

    #[inline(always)]
    fn and_all(self, other: Self) -> Self {
        if other == Self::NONE { self } else { self.and(other.0) }
    }
}

/// How far a flush completes operations.
#[derive(Clone, Copy)]
pub(super) enum Completion {
    /// Their buffers are free, and what they fetch has arrived.
    Local,
    /// They have also been applied at their targets.
    Remote,
}

impl Completion {
    /// A passive epoch must be open to the ranks.
    #[inline(always)]
    fn flush(self, handle: &Handle<'_>, ranks: Touched) -> Result<()> {
        // SAFETY: the window is live.
        unsafe {
            match (self, ranks) {
                (Self::Remote, Touched(rank @ 0..)) => call!(MPI_Win_flush(rank, handle.raw)),
                (Self::Local, Touched(rank @ 0..)) => call!(MPI_Win_flush_local(rank, handle.raw)),
                (_, Touched::NONE) => Ok(()),
                (Self::Remote, _) => call!(MPI_Win_flush_all(handle.raw)),
                (Self::Local, _) => call!(MPI_Win_flush_local_all(handle.raw)),
            }
        }
    }

    /// Runs `body` as part of an open passive epoch, and completes what it issued, even if it panics.
    ///
    /// `on_close` is told the targets.
    #[inline(always)]
    pub(super) fn scope<'env, T: Pod, F: Flavor, R>(
        self,
        window: &'env Window<'env, T, F>,
        reach: Reach<'env>,
        body: impl FnOnce(&Epoch<'env, T, Passive, F>) -> Result<R>,
        on_close: impl Fn(Touched),
    ) -> Result<R> {
        let batch = Epoch::new(window, reach);
        finally(
            || body(&batch),
            #[inline(always)]
            || {
                sys::or_abort(self.flush(&window.handle, batch.touched.get()));
                on_close(batch.touched.get());
            },
        )
    }
}

impl<T: Pod, M, F: Flavor> Epoch<'_, T, M, F> {
    /// A copy of `values` for the next operation to read.
    ///
    /// A passive epoch may last for a whole program, so it flushes now and then to use the memory again.
    #[inline]
    pub(super) fn keep(&self, values: &[T]) -> Result<*const [T]> {
        self.operands.keep(values, || {
            if self.can_flush {
                Completion::Local.flush(&self.window.handle, self.touched.get())?;
            }
            Ok(self.can_flush)
        })
    }
}

impl<T: Pod, F: Flavor> Epoch<'_, T, Passive, F> {
    /// Runs `body` as a shorter scope, at whose end its operations are complete at their targets.
    ///
    /// Its buffers are borrowed only that long. It ends in `MPI_Win_flush` if it had one target, and in
    /// `MPI_Win_flush_all` if it had more.
    ///
    /// ```
    /// # fn demo(window: &mut rsrdma::Window<u64>) -> rsrdma::Result<()> {
    /// // Follows a chain of indices.
    /// window.lock_all(|epoch| {
    ///     let mut next = 1;
    ///     while next != 0 {
    ///         let index = next as usize;
    ///         epoch.with_flush(|batch| batch.get(&mut next, 1, index))?;
    ///     }
    ///     Ok(())
    /// })
    /// # }
    /// ```
    #[inline(always)]
    pub fn with_flush<'batch, R>(
        &'batch self,
        body: impl FnOnce(&Epoch<'batch, T, Passive, F>) -> Result<R>,
    ) -> Result<R> {
        Completion::Remote.scope(self.window, self.reach, body, drop)
    }

    /// Like [`with_flush`](Self::with_flush), but waits only until the buffers are free and what was
    /// fetched has arrived: `MPI_Win_flush_local` or `MPI_Win_flush_local_all`.
    ///
    /// ```
    /// # fn demo(window: &mut rsrdma::Window<usize>) -> rsrdma::Result<()> {
    /// window.lock_all(|epoch| {
    ///     (0..100).try_for_each(|i| epoch.with_flush_local(|batch| batch.put(&i, 1, i)))
    /// })
    /// # }
    /// ```
    #[inline(always)]
    pub fn with_flush_local<'batch, R>(
        &'batch self,
        body: impl FnOnce(&Epoch<'batch, T, Passive, F>) -> Result<R>,
    ) -> Result<R> {
        // A `with_flush` around this scope has yet to complete its operations at their targets.
        let pass_on = |inner| self.touched.set(self.touched.get().and_all(inner));
        Completion::Local.scope(self.window, self.reach, body, pass_on)
    }

    /// Waits until every operation so far on `rank` is complete there. Buffers stay borrowed.
    ///
    /// ```
    /// # use rsrdma::*;
    /// # fn demo(window: &mut Window<u64>, data: &[u64]) -> Result<()> {
    /// window.lock_all(|epoch| {
    ///     epoch.put(data, 1, 1)?;
    ///     epoch.flush(1)?;
    ///     epoch.accumulate(&1, 1, 0, op::Replace) // a flag that never shows before the data
    /// })
    /// # }
    /// ```
    #[inline(always)]
    pub fn flush(&self, rank: impl ToRank) -> Result<()> {
        let rank = rank.to_rank()?;
        self.window.handle.extent(rank)?;
        self.reach.check(rank)?;
        Completion::Remote.flush(&self.window.handle, Touched(rank))
    }

    /// [`flush`](Self::flush) for every target.
    #[inline(always)]
    pub fn flush_all(&self) -> Result<()> {
        let targets = if self.reach.is_empty() { Touched::NONE } else { Touched::SEVERAL };
        Completion::Remote.flush(&self.window.handle, targets)
    }

    /// Orders this rank's loads and stores through [`part`](Self::part) against other ranks' accesses.
    ///
    /// A writer calls it before it signals, and a reader after it has seen the signal.
    #[inline(always)]
    pub fn sync(&self) -> Result<()> {
        if self.reach.is_empty() {
            return Ok(());
        }
        // SAFETY: the window is live, and in a passive epoch.
        unsafe { call!(MPI_Win_sync(self.window.handle.raw)) }
    }

    /// [`fetch_and_op`](Self::fetch_and_op) and a flush: returns the element's earlier value.
    ///
    /// ```
    /// # fn demo(window: &mut rsrdma::Window<u64>) -> rsrdma::Result<()> {
    /// let ticket = window.lock_all(|epoch| epoch.fetch_and_op_now(1, 0, 0, rsrdma::op::Sum))?;
    /// # Ok(()) }
    /// ```
    #[inline(always)]
    pub fn fetch_and_op_now(
        &self,
        value: T,
        target: impl Target<F>,
        index: usize,
        op: impl FetchOperation<T>,
    ) -> Result<T> {
        let mut earlier = T::zeroed();
        self.with_flush(|batch| batch.fetch_and_op(&value, &mut earlier, target, index, op))?;
        Ok(earlier)
    }

    /// [`compare_and_swap`](Self::compare_and_swap) and a flush: returns the element's earlier value.
    ///
    /// `expected` comes before `new`, as in `std`'s atomics. `MPI_Compare_and_swap` has them the other way round.
    ///
    /// ```
    /// # fn demo(window: &mut rsrdma::Window<u32>) -> rsrdma::Result<()> {
    /// let claimed = window.lock_all(|epoch| epoch.compare_and_swap_now(0, 1, 0, 5))? == 0;
    /// # Ok(()) }
    /// ```
    #[inline(always)]
    pub fn compare_and_swap_now(
        &self,
        expected: T,
        new: T,
        target: impl Target<F>,
        index: usize,
    ) -> Result<T>
    where
        T: Integer,
    {
        let mut earlier = T::zeroed();
        self.with_flush(|batch| {
            batch.compare_and_swap(&expected, &new, &mut earlier, target, index)
        })?;
        Ok(earlier)
    }

    /// Lets other threads issue operations in this epoch. It needs [`Threading::Multiple`](crate::Threading).
    ///
    /// ```
    /// # fn demo(window: &mut rsrdma::Window<usize>) -> rsrdma::Result<()> {
    /// window.lock_all(|epoch| {
    ///     let threads = &epoch.threads()?;
    ///     std::thread::scope(|scope| {
    ///         let spawn = |i| scope.spawn(move || threads.with_flush(|batch| batch.put(&i, 1, i)));
    ///         [0, 1, 2].map(spawn).into_iter().try_for_each(|thread| thread.join().unwrap())
    ///     })
    /// })
    /// # }
    /// ```
    pub fn threads(&self) -> Result<Threads<'_, T, F>> {
        sys::check_thread_multiple()?;
        if !self.reach.is_empty() {
            self.touched.set(Touched::SEVERAL);
        }
        Ok(Threads { window: self.window, reach: self.reach })
    }
}

impl<T: Pod, F: Fixed> Epoch<'_, T, Passive, F> {
    /// A target's part in place: this rank's own, or in a shared window any rank's.
    ///
    /// Peers may be writing it, so the elements are cells. The call costs a get and a flush, and the cells
    /// then cost what loads and stores do.
    ///
    /// ```
    /// # fn demo(window: &mut rsrdma::Window<f64>) -> rsrdma::Result<()> {
    /// let sum: f64 = window.lock_all(|epoch| {
    ///     let mine = epoch.part(epoch.window().rank())?;
    ///     epoch.wait_notifications(0, 1)?;
    ///     Ok(mine.iter().map(|cell| cell.get()).sum())
    /// })?;
    /// # Ok(()) }
    /// ```
    pub fn part(&self, rank: impl ToRank) -> Result<&[SharedCell<T>]> {
        let rank = rank.to_rank()?;
        let part = self.window.mapping(rank)?;
        self.reach.check(rank)?;
        if !part.is_empty() {
            // MPI may put off taking a lock until an operation needs it.
            let mut first = T::zeroed();
            self.with_flush(|batch| batch.get(&mut first, rank, 0))?;
        }
        // SAFETY: the part is mapped, and a cell has its element's layout. The lock, held while `self`
        // lives, keeps the owner out of `local`, the only source of a mutable reference.
        Ok(unsafe { &*(part as *const [SharedCell<T>]) })
    }
}

/// A passive epoch that threads can share. Made by [`Epoch::threads`].
pub struct Threads<'epoch, T: Pod, F: Flavor = Allocated> {
    window: &'epoch Window<'epoch, T, F>,
    reach: Reach<'epoch>,
}

// SAFETY: MPI is at `MPI_THREAD_MULTIPLE`, and elements are plain bytes. Through `&Window`, the public
// calls change only a dynamic window's regions, under a mutex.
unsafe impl<T: Pod, F: Flavor> Sync for Threads<'_, T, F> {}
// SAFETY: as for `Sync`.
unsafe impl<T: Pod, F: Flavor> Send for Threads<'_, T, F> {}

impl<T: Pod, F: Flavor> Threads<'_, T, F> {
    /// [`Epoch::with_flush`], on the calling thread.
    #[inline(always)]
    pub fn with_flush<'batch, R>(
        &'batch self,
        body: impl FnOnce(&Epoch<'batch, T, Passive, F>) -> Result<R>,
    ) -> Result<R> {
        Completion::Remote.scope(self.window, self.reach, body, drop)
    }

    /// [`Epoch::with_flush_local`], on the calling thread.
    #[inline(always)]
    pub fn with_flush_local<'batch, R>(
        &'batch self,
        body: impl FnOnce(&Epoch<'batch, T, Passive, F>) -> Result<R>,
    ) -> Result<R> {
        Completion::Local.scope(self.window, self.reach, body, drop)
    }
}
