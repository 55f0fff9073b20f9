//! Operations that can be waited for one by one.

use std::{ffi::c_int, mem};

use bytemuck::Pod;
use maybe_dangling::MaybeDangling;
use mpi_sys::{MPI_Request, RSMPI_REQUEST_NULL, RSMPI_STATUS_IGNORE};

use super::{Epoch, Passive, Target, issue::Form};
use crate::{
    Rank, Result, Selection, Sink, Source,
    flavor::Flavor,
    op::{FetchOperation, Integer, Operation},
    sys,
    window::{Counter, Handle},
};

/// An operation in flight, which holds its buffers `B` and gives them back when it is locally complete.
///
/// Dropping it waits too. If it is forgotten, the end of the scope completes the operation as usual.
///
/// ```
/// # fn demo(window: &mut rsrdma::Window<f64>) -> rsrdma::Result<()> {
/// // Sums one block while the next is on its way.
/// let (mut first, mut second, mut sum) = ([0.0; 512], [0.0; 512], 0.0);
/// window.lock_all(|epoch| {
///     let (mut coming, mut spare) = (epoch.rget(&mut first, 1, 0)?, &mut second);
///     for block in 1..100 {
///         let next = epoch.rget(spare, 1, block * 512)?;
///         spare = std::mem::replace(&mut coming, next).wait()?;
///         sum += spare.iter().sum::<f64>();
///     }
///     Ok(sum + coming.wait()?.iter().sum::<f64>())
/// })?;
/// # Ok(()) }
/// ```
#[must_use = "dropping a request waits for it"]
pub struct Request<'epoch, B> {
    pending: Pending<'epoch>,
    /// MPI is using them, so moving the request must not count as an access.
    buffers: MaybeDangling<B>,
}

impl<B> Request<'_, B> {
    /// Waits until the buffers are free and what was fetched has arrived, and returns them.
    #[inline(always)]
    pub fn wait(self) -> Result<B> {
        let mut state = self.pending.0;
        mem::forget(self.pending);
        state.wait()?;
        Ok(MaybeDangling::into_inner(self.buffers))
    }

    /// Whether [`wait`](Self::wait) would return at once.
    ///
    /// ```
    /// # fn demo(window: &mut rsrdma::Window<u8>, data: &[u8], work: fn()) -> rsrdma::Result<()> {
    /// window.lock_all(|epoch| {
    ///     let mut request = epoch.rput(data, 1, 0)?;
    ///     while !request.test()? {
    ///         work();
    ///     }
    ///     Ok(())
    /// })
    /// # }
    /// ```
    #[inline]
    pub fn test(&mut self) -> Result<bool> {
        self.pending.0.test()
    }
}

/// Waits when dropped.
struct Pending<'epoch>(State<'epoch>);

impl Drop for Pending<'_> {
    fn drop(&mut self) {
        // Nobody is left to hear of a new failure.
        if !matches!(self.0, State::Ended(_)) {
            sys::or_abort(self.0.wait());
        }
    }
}

#[derive(Clone, Copy)]
enum State<'epoch> {
    Request(MPI_Request),
    /// MPI has no request form of the operation.
    Flush(&'epoch Handle<'epoch>, Rank),
    Threshold(Counter<'epoch>, u64),
    /// With this code, which is kept so that buffers are never handed out after a failure.
    Ended(c_int),
}

impl State<'_> {
    #[inline(always)]
    fn wait(&mut self) -> Result<()> {
        // SAFETY: the request or the window is live, and the epoch is open.
        let code = unsafe {
            match *self {
                Self::Request(mut request) => mpi_sys::MPI_Wait(&mut request, RSMPI_STATUS_IGNORE),
                Self::Flush(handle, rank) => mpi_sys::MPI_Win_flush_local(rank, handle.raw),
                Self::Threshold(counter, at_least) => counter.wait(at_least).map(|_| 0)?,
                Self::Ended(code) => code,
            }
        };
        *self = Self::Ended(code);
        sys::check("a request", code)
    }

    #[inline]
    fn test(&mut self) -> Result<bool> {
        if let Self::Threshold(counter, at_least) = *self
            && counter.read()? < at_least
        {
            return Ok(false);
        }
        if let Self::Request(request) = self {
            let mut done = 0;
            // SAFETY: the request is live.
            match unsafe { mpi_sys::MPI_Test(request, &mut done, RSMPI_STATUS_IGNORE) } {
                0 if done == 0 => return Ok(false),
                code => *self = Self::Ended(code),
            }
        }
        self.wait().map(|()| true)
    }
}

impl<'env, T: Pod, F: Flavor> Epoch<'env, T, Passive, F> {
    /// [`put`](Self::put), with a request that gives `origin` back when it is free to be changed.
    #[inline(always)]
    pub fn rput<B: Source<T> + 'env>(
        &self,
        origin: B,
        target: impl Target<F>,
        at: impl Selection<T>,
    ) -> Result<Request<'_, B>> {
        // SAFETY: the buffer is borrowed for `'env`, or until the request is complete.
        start(origin, None, |origin, form| unsafe { self.issue_put(origin, target, at, form) })
    }

    /// [`get`](Self::get), with a request that gives `result` back when it has been filled.
    #[inline(always)]
    pub fn rget<B: Sink<T> + 'env>(
        &self,
        result: B,
        target: impl Target<F>,
        at: impl Selection<T>,
    ) -> Result<Request<'_, B>> {
        // SAFETY: the buffer is borrowed for `'env`, or until the request is complete.
        start(result, None, |result, form| unsafe { self.issue_get(result, target, at, form) })
    }

    /// [`accumulate`](Self::accumulate), with a request that gives `origin` back.
    #[inline(always)]
    pub fn raccumulate<B: Source<T> + 'env>(
        &self,
        origin: B,
        target: impl Target<F>,
        at: impl Selection<T>,
        op: impl Operation<T>,
    ) -> Result<Request<'_, B>> {
        // SAFETY: the buffer is borrowed for `'env`, or until the request is complete.
        start(origin, None, |origin, form| unsafe {
            self.issue_accumulate(origin, target, at, op, form)
        })
    }

    /// [`get_accumulate`](Self::get_accumulate), with a request that gives `origin` and `result` back.
    ///
    /// ```
    /// # use rsrdma::*;
    /// # fn demo(window: &mut Window<u32>) -> Result<()> {
    /// let mut before = [0; 2];
    /// window.lock_all(|epoch| {
    ///     let (_, before) = epoch.rget_accumulate(&[1, 1], &mut before, 1, 0, op::Sum)?.wait()?;
    ///     Ok(println!("{before:?}"))
    /// })
    /// # }
    /// ```
    #[inline(always)]
    pub fn rget_accumulate<A: Source<T> + 'env, B: Sink<T> + 'env>(
        &self,
        origin: A,
        result: B,
        target: impl Target<F>,
        at: impl Selection<T>,
        op: impl FetchOperation<T>,
    ) -> Result<Request<'_, (A, B)>> {
        // SAFETY: the buffers are borrowed for `'env`, or until the request is complete.
        start((origin, result), None, |(origin, result), form| unsafe {
            self.issue_get_accumulate(origin, result, target, at, op, form)
        })
    }

    /// [`fetch_and_op`](Self::fetch_and_op), with a request that gives `result` back.
    #[inline(always)]
    pub fn rfetch_and_op(
        &self,
        origin: &'env T,
        result: &'env mut T,
        target: impl Target<F>,
        index: usize,
        op: impl FetchOperation<T>,
    ) -> Result<Request<'_, &'env mut T>> {
        // SAFETY: the buffers are borrowed for `'env`, or until the request is complete.
        start(result, None, |result, form| unsafe {
            self.issue_get_accumulate(&origin, result, target, index, op, form)
        })
    }

    /// [`compare_and_swap`](Self::compare_and_swap), with a request that gives `result` back.
    ///
    /// `expected` comes before `new`. MPI has no such call, so both waiting and testing flush the target locally.
    #[inline(always)]
    pub fn rcompare_and_swap(
        &self,
        expected: &'env T,
        new: &'env T,
        result: &'env mut T,
        target: impl Target<F>,
        index: usize,
    ) -> Result<Request<'_, &'env mut T>>
    where
        T: Integer,
    {
        let mut buffers = MaybeDangling::new(result);
        // SAFETY: the buffers are borrowed for `'env`, or until the request is complete.
        let rank = unsafe {
            self.issue_compare_and_swap(new, expected, &raw mut **buffers, target, index)
        }?;
        Ok(Request { pending: Pending(State::Flush(&self.window.handle, rank)), buffers })
    }
}

#[inline(always)]
pub(super) fn start<'epoch, B>(
    buffers: B,
    counter: Option<Counter<'_>>,
    issue: impl FnOnce(&mut B, Form<'_>) -> Result<()>,
) -> Result<Request<'epoch, B>> {
    // SAFETY: a C constant.
    let (mut buffers, mut request) = (MaybeDangling::new(buffers), unsafe { RSMPI_REQUEST_NULL });
    issue(&mut buffers, Form { request: Some(&mut request), counter })?;
    Ok(Request { pending: Pending(State::Request(request)), buffers })
}

pub(super) fn threshold(counter: Counter<'_>, at_least: u64) -> Request<'_, ()> {
    Request {
        pending: Pending(State::Threshold(counter, at_least)),
        buffers: MaybeDangling::new(()),
    }
}
