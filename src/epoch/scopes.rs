//! Opening and closing epochs.
//!
//! The closing call runs before the scope returns or unwinds, whatever its body did. If that call fails,
//! MPI may still be using the buffers, so the job is aborted.

use std::ffi::c_int;

use bytemuck::Pod;

use super::{Active, Epoch, Passive, Reach};
use crate::{
    Rank, Result, Window,
    flavor::Flavor,
    sys::{self, call},
    unwind::{abort_on_panic, finally},
};

/// The kind of lock that [`Window::lock`] takes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Lock {
    /// Other ranks may hold shared locks on the target too. All of them may write.
    Shared,
    /// No other rank holds a lock on the target.
    Exclusive,
}

impl<T: Pod, F: Flavor> Window<'_, T, F> {
    /// Runs `body` between two fences, with every rank as a target. This is collective.
    ///
    /// When it returns, this rank's operations and all those aimed at it are complete. A panic in `body`
    /// aborts the job.
    ///
    /// ```
    /// # fn demo(window: &mut rsrdma::Window<f64>) -> rsrdma::Result<()> {
    /// let mut row = [0.0; 16];
    /// window.fence(|epoch| epoch.get(&mut row, 0, 32))?;
    /// println!("{row:?}");
    /// # Ok(()) }
    /// ```
    #[inline(always)]
    pub fn fence<'env, R>(
        &'env mut self,
        body: impl FnOnce(&Epoch<'env, T, Active, F>) -> Result<R>,
    ) -> Result<R> {
        let (window, raw) = (&*self, self.handle.raw);
        // SAFETY: `&mut self` shows that no epoch is open, so no operation precedes this fence.
        sys::or_abort(unsafe { call!(MPI_Win_fence(sys::MODE_NOPRECEDE, raw)) });
        let epoch = Epoch::new(window, Reach::All);
        let result = abort_on_panic("a fence epoch", || body(&epoch));
        // SAFETY: `body` has returned, so no operation follows this one.
        sys::or_abort(unsafe { call!(MPI_Win_fence(sys::MODE_NOSUCCEED, raw)) });
        window.handle.noting(result)
    }

    /// Posts to `origins`, starts on `targets`, runs `body`, completes and waits.
    ///
    /// Each of `origins` must make a call that has this rank among its targets, and the other way round.
    /// Either list may be empty, and may name a rank twice. When it returns, this rank's buffers are
    /// free and the operations aimed at it are complete. A panic in `body` aborts the job.
    ///
    /// ```
    /// # fn demo(window: &mut rsrdma::Window<f64>, left: i32, right: i32) -> rsrdma::Result<()> {
    /// // Data moves one step round a ring.
    /// window.pscw(&[left], &[right], |epoch| epoch.put(&[1.0, 2.0], right, 0))
    /// # }
    /// ```
    #[inline(always)]
    pub fn pscw<'env, R>(
        &'env mut self,
        origins: &[Rank],
        targets: &'env [Rank],
        body: impl FnOnce(&Epoch<'env, T, Active, F>) -> Result<R>,
    ) -> Result<R> {
        // SAFETY: no assertion is made.
        unsafe { self.pscw_asserting(0, origins, targets, body) }
    }

    /// Runs `body` with a lock on each of `targets`, who take no part.
    ///
    /// Locks are asked for in the order of the ranks. When it returns or unwinds, the operations are
    /// complete at their targets and the locks are released. MPI forbids locking a rank while that is
    /// inside a [`fence`](Self::fence) or [`pscw`](Self::pscw) on the same window.
    ///
    /// ```
    /// # use rsrdma::*;
    /// # fn demo(window: &mut Window<f64>) -> Result<()> {
    /// // Doubles a number at rank 1, with nobody in between.
    /// window.lock(Lock::Exclusive, &[1], |epoch| {
    ///     let mut number = 0.0;
    ///     epoch.with_flush(|batch| batch.get(&mut number, 1, 0))?;
    ///     number *= 2.0;
    ///     epoch.with_flush(|batch| batch.put(&number, 1, 0))
    /// })
    /// # }
    /// ```
    #[inline(always)]
    pub fn lock<'env, R>(
        &'env mut self,
        kind: Lock,
        targets: &'env [Rank],
        body: impl FnOnce(&Epoch<'env, T, Passive, F>) -> Result<R>,
    ) -> Result<R> {
        // SAFETY: no assertion is made.
        unsafe { self.lock_asserting(0, kind, targets, body) }
    }

    /// Like [`lock`](Self::lock), with a shared lock on every rank. This is not collective.
    ///
    /// ```
    /// # use rsrdma::*;
    /// # fn demo(window: &mut Window<u64>) -> Result<()> {
    /// let size = window.size();
    /// window.lock_all(|epoch| (0..size).try_for_each(|rank| epoch.accumulate(&1, rank, 0, op::Sum)))
    /// # }
    /// ```
    #[inline(always)]
    pub fn lock_all<'env, R>(
        &'env mut self,
        body: impl FnOnce(&Epoch<'env, T, Passive, F>) -> Result<R>,
    ) -> Result<R> {
        // SAFETY: no assertion is made.
        unsafe { self.lock_all_asserting(0, body) }
    }

    /// [`pscw`](Self::pscw) with `MPI_MODE_NOCHECK`.
    ///
    /// # Safety
    /// Every matching call must be unchecked too. Each target must have posted before this rank starts,
    /// and no origin may start before this rank has posted.
    #[inline(always)]
    pub unsafe fn pscw_unchecked<'env, R>(
        &'env mut self,
        origins: &[Rank],
        targets: &'env [Rank],
        body: impl FnOnce(&Epoch<'env, T, Active, F>) -> Result<R>,
    ) -> Result<R> {
        // SAFETY: the caller's promise.
        unsafe { self.pscw_asserting(sys::MODE_NOCHECK, origins, targets, body) }
    }

    /// [`lock`](Self::lock) with `MPI_MODE_NOCHECK`.
    ///
    /// # Safety
    /// No rank may hold or ask for a conflicting lock meanwhile. [`local`](Self::local) takes an
    /// exclusive one.
    #[inline(always)]
    pub unsafe fn lock_unchecked<'env, R>(
        &'env mut self,
        kind: Lock,
        targets: &'env [Rank],
        body: impl FnOnce(&Epoch<'env, T, Passive, F>) -> Result<R>,
    ) -> Result<R> {
        // SAFETY: the caller's promise.
        unsafe { self.lock_asserting(sys::MODE_NOCHECK, kind, targets, body) }
    }

    /// [`lock_all`](Self::lock_all) with `MPI_MODE_NOCHECK`.
    ///
    /// # Safety
    /// No rank may hold or ask for an exclusive lock meanwhile. [`local`](Self::local) takes one.
    #[inline(always)]
    pub unsafe fn lock_all_unchecked<'env, R>(
        &'env mut self,
        body: impl FnOnce(&Epoch<'env, T, Passive, F>) -> Result<R>,
    ) -> Result<R> {
        // SAFETY: the caller's promise.
        unsafe { self.lock_all_asserting(sys::MODE_NOCHECK, body) }
    }

    /// # Safety
    /// `assertions` must be true.
    #[inline(always)]
    unsafe fn pscw_asserting<'env, R>(
        &'env mut self,
        assertions: c_int,
        origins: &[Rank],
        targets: &'env [Rank],
        body: impl FnOnce(&Epoch<'env, T, Active, F>) -> Result<R>,
    ) -> Result<R> {
        let [exposed_to, accessing] = self.sets.groups(&self.handle, [origins, targets])?;
        self.sets.aim(&self.handle, targets)?;
        let (window, raw, targets) = (&*self, self.handle.raw, self.sets.targets(targets));
        // SAFETY: the window and the groups are live, and no epoch is open.
        unsafe {
            if let Some(group) = exposed_to {
                sys::or_abort(call!(MPI_Win_post(group, assertions, raw)));
            }
            if let Some(group) = accessing {
                sys::or_abort(call!(MPI_Win_start(group, assertions, raw)));
            }
        }
        let epoch = Epoch::new(window, Reach::Only(targets));
        let result = abort_on_panic("a PSCW epoch", || body(&epoch));
        // SAFETY: each call closes what was opened above.
        unsafe {
            if accessing.is_some() {
                sys::or_abort(call!(MPI_Win_complete(raw)));
            }
            if exposed_to.is_some() {
                sys::or_abort(call!(MPI_Win_wait(raw)));
            }
        }
        window.handle.noting(result)
    }

    /// # Safety
    /// `assertions` must be true.
    #[inline(always)]
    unsafe fn lock_asserting<'env, R>(
        &'env mut self,
        assertions: c_int,
        kind: Lock,
        targets: &'env [Rank],
        body: impl FnOnce(&Epoch<'env, T, Passive, F>) -> Result<R>,
    ) -> Result<R> {
        let kind = match kind {
            Lock::Shared => sys::LOCK_SHARED,
            Lock::Exclusive => sys::LOCK_EXCLUSIVE,
        };
        self.sets.aim(&self.handle, targets)?;
        let (window, handle, targets) = (&*self, &self.handle, self.sets.targets(targets));
        let unlock = |&rank: &Rank| handle.unlock(rank);
        for (held, &rank) in targets.iter().enumerate() {
            // SAFETY: the caller's promise.
            if let Err(error) = unsafe { handle.lock(kind, rank, assertions) } {
                targets[..held].iter().for_each(unlock);
                return handle.noting(Err(error));
            }
        }
        let epoch = Epoch::new(window, Reach::Only(targets));
        handle.noting(finally(
            || body(&epoch),
            #[inline(always)]
            || targets.iter().for_each(unlock),
        ))
    }

    /// # Safety
    /// `assertions` must be true.
    #[inline(always)]
    unsafe fn lock_all_asserting<'env, R>(
        &'env self,
        assertions: c_int,
        body: impl FnOnce(&Epoch<'env, T, Passive, F>) -> Result<R>,
    ) -> Result<R> {
        // SAFETY: the caller's promise.
        self.handle.noting(unsafe { self.handle.lock_all(assertions) })?;
        let epoch = Epoch::new(self, Reach::All);
        self.handle.noting(finally(|| body(&epoch), || self.handle.unlock_all()))
    }
}
