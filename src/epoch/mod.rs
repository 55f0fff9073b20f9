//! Epochs, and the operations that every kind of epoch has.

mod indexed;
mod issue;
mod locked;
mod notify;
mod operands;
mod passive;
mod request;
mod scopes;

use std::{cell::Cell, marker::PhantomData};

use bytemuck::Pod;

use self::{issue::Form, operands::Operands, passive::Touched};
pub use self::{locked::Locked, passive::Threads, request::Request, scopes::Lock};
use crate::{
    ErrorKind, Rank, Result, Selection, Sink, Source, ToRank, Window,
    flavor::{Allocated, Flavor, sealed::ByRank},
    op::{FetchOperation, Integer, Operation},
    window::{Extent, Handle},
};

/// Marks an [`Epoch`] whose targets take part: [`Window::fence`] and [`Window::pscw`].
#[derive(Debug)]
pub enum Active {}

/// Marks an [`Epoch`] whose targets take no part: [`Window::lock`] and [`Window::lock_all`]. Only these
/// have flushes, requests and notifications.
#[derive(Debug)]
pub enum Passive {}

/// What tells the two kinds of epoch apart.
pub(crate) trait Mode {
    const CAN_FLUSH: bool;
}

impl Mode for Active {
    const CAN_FLUSH: bool = false;
}

impl Mode for Passive {
    const CAN_FLUSH: bool = true;
}

/// The right to access a window's memory, for the length of a scope.
///
/// An operation only starts a transfer. It borrows its buffers for `'env`, which outlasts the scope, and
/// the end of the scope completes it. So buffers are declared before the scope, and what was fetched is
/// read after it. [`with_flush`](Self::with_flush) opens a shorter scope inside a passive epoch.
///
/// Operations take their buffers, then a [`Target`], then a [`Selection`] of the target's elements. The
/// accumulate calls are atomic per element: on the engine against each other, and on other MPIs against
/// the same operation and [`NoOp`](crate::op::NoOp). Puts and gets that overlap a write give unspecified
/// values.
///
/// ```
/// # use rsrdma::*;
/// fn swap(epoch: &Epoch<f64, Passive>, rank: Rank, row: &mut [f64]) -> Result<()> {
///     let new = row.to_vec();
///     epoch.with_flush(|batch| batch.get_accumulate(&new, row, rank, 0, op::Replace))
/// }
/// ```
pub struct Epoch<'env, T: Pod, M, F: Flavor = Allocated> {
    window: &'env Window<'env, T, F>,
    reach: Reach<'env>,
    touched: Cell<Touched>,
    can_flush: bool,
    operands: Operands<T>,
    /// Invariant, or `'env` could shrink to fit a buffer that dies inside the scope.
    _scope: PhantomData<(&'env mut &'env (), M)>,
}

/// The targets of an epoch.
#[derive(Clone, Copy)]
pub(crate) enum Reach<'a> {
    All,
    /// In order, and without repeats.
    Only(&'a [Rank]),
}

impl Reach<'_> {
    #[inline(always)]
    fn check(self, rank: Rank) -> Result<()> {
        match self {
            Self::Only(ranks) if ranks.binary_search(&rank).is_err() => {
                Err(ErrorKind::NotInEpoch(rank).into())
            }
            _ => Ok(()),
        }
    }

    /// Whether there is no target, and so no epoch as MPI sees it.
    #[inline(always)]
    fn is_empty(self) -> bool {
        matches!(self, Self::Only([]))
    }
}

/// Whose memory an operation touches: a [rank](ToRank), or in a dynamic window a reference to a [`Region`](crate::Region).
pub trait Target<F>: Locate<F> {}
impl<F, L: Locate<F>> Target<F> for L {}

/// Sealed.
pub trait Locate<F>: Copy {
    fn locate(self, handle: &Handle<'_>) -> Result<(Rank, Extent)>;
}

impl<F: ByRank, R: ToRank> Locate<F> for R {
    #[inline(always)]
    fn locate(self, handle: &Handle<'_>) -> Result<(Rank, Extent)> {
        let rank = self.to_rank()?;
        Ok((rank, handle.extent(rank)?))
    }
}

impl<'env, T: Pod, M, F: Flavor> Epoch<'env, T, M, F> {
    /// The caller has opened an epoch to `reach`. It completes the operations before `'env` ends, and
    /// before it drops the epoch.
    #[inline(always)]
    pub(crate) fn new(window: &'env Window<'env, T, F>, reach: Reach<'env>) -> Self
    where
        M: Mode,
    {
        Self {
            window,
            reach,
            touched: Cell::new(Touched::NONE),
            can_flush: M::CAN_FLUSH,
            operands: Operands::new(),
            _scope: PhantomData,
        }
    }

    /// The window, for the calls that need no exclusive borrow.
    ///
    /// ```
    /// # fn demo(window: &mut rsrdma::Window<u8>) -> rsrdma::Result<()> {
    /// window.fence(|epoch| epoch.put(&1, epoch.window().size() - 1, 0))
    /// # }
    /// ```
    pub fn window(&self) -> &Window<'env, T, F> {
        self.window
    }

    /// Copies `origin` to the target.
    ///
    /// ```
    /// # fn demo(window: &mut rsrdma::Window<u8>) -> rsrdma::Result<()> {
    /// window.fence(|epoch| epoch.put(b"hello", 1, 10)) // to elements 10..15 of rank 1
    /// # }
    /// ```
    #[inline(always)]
    pub fn put(
        &self,
        origin: impl Source<T> + 'env,
        target: impl Target<F>,
        at: impl Selection<T>,
    ) -> Result<()> {
        // SAFETY: the buffer is borrowed for `'env`.
        unsafe { self.issue_put(&origin, target, at, Form::default()) }
    }

    /// Copies from the target to `result`.
    ///
    /// ```
    /// # fn demo(window: &mut rsrdma::Window<u8>) -> rsrdma::Result<()> {
    /// let mut word = [0; 5];
    /// window.fence(|epoch| epoch.get(&mut word, 1, 10))?;
    /// assert_eq!(&word, b"hello");
    /// # Ok(()) }
    /// ```
    #[inline(always)]
    pub fn get(
        &self,
        mut result: impl Sink<T> + 'env,
        target: impl Target<F>,
        at: impl Selection<T>,
    ) -> Result<()> {
        // SAFETY: the buffer is borrowed for `'env`.
        unsafe { self.issue_get(&mut result, target, at, Form::default()) }
    }

    /// Combines `origin` into the target's elements with `op`.
    ///
    /// ```
    /// # fn demo(window: &mut rsrdma::Window<f32>) -> rsrdma::Result<()> {
    /// window.fence(|epoch| epoch.accumulate(&[0.5, 8.0], 0, 0, rsrdma::op::Max))
    /// # }
    /// ```
    #[inline(always)]
    pub fn accumulate(
        &self,
        origin: impl Source<T> + 'env,
        target: impl Target<F>,
        at: impl Selection<T>,
        op: impl Operation<T>,
    ) -> Result<()> {
        // SAFETY: the buffer is borrowed for `'env`.
        unsafe { self.issue_accumulate(&origin, target, at, op, Form::default()) }
    }

    /// Like [`accumulate`](Self::accumulate), and fetches the elements' earlier values into `result`.
    ///
    /// ```
    /// # fn demo(window: &mut rsrdma::Window<u32>) -> rsrdma::Result<()> {
    /// let mut drained = [0; 8];
    /// window.lock_all(|epoch| epoch.get_accumulate(&[0; 8], &mut drained, 1, 0, rsrdma::op::Replace))
    /// # }
    /// ```
    #[inline(always)]
    pub fn get_accumulate(
        &self,
        origin: impl Source<T> + 'env,
        mut result: impl Sink<T> + 'env,
        target: impl Target<F>,
        at: impl Selection<T>,
        op: impl FetchOperation<T>,
    ) -> Result<()> {
        // SAFETY: the buffers are borrowed for `'env`.
        unsafe { self.issue_get_accumulate(&origin, &mut result, target, at, op, Form::default()) }
    }

    /// [`get_accumulate`](Self::get_accumulate) of the one element at `index`, which is faster.
    ///
    /// ```
    /// # fn demo(window: &mut rsrdma::Window<u64>) -> rsrdma::Result<()> {
    /// let mut ticket = 0;
    /// window.fence(|epoch| epoch.fetch_and_op(&1, &mut ticket, 0, 0, rsrdma::op::Sum))
    /// # }
    /// ```
    #[inline(always)]
    pub fn fetch_and_op(
        &self,
        origin: &'env T,
        result: &'env mut T,
        target: impl Target<F>,
        index: usize,
        op: impl FetchOperation<T>,
    ) -> Result<()> {
        // SAFETY: the buffers are borrowed for `'env`.
        unsafe { self.issue_fetch_and_op(origin, result, target, index, op) }
    }

    /// If `expected` is at `index`, stores `new` there. Fetches the earlier value into `result`.
    ///
    /// The two values are in the order of `std`'s atomics, which is not that of `MPI_Compare_and_swap`.
    ///
    /// ```
    /// # fn demo(window: &mut rsrdma::Window<i32>) -> rsrdma::Result<()> {
    /// let (me, mut holder) = (window.rank() + 1, 0);
    /// window.fence(|epoch| epoch.compare_and_swap(&0, &me, &mut holder, 0, 0))?;
    /// let elected = holder == 0;
    /// # Ok(()) }
    /// ```
    #[inline(always)]
    pub fn compare_and_swap(
        &self,
        expected: &'env T,
        new: &'env T,
        result: &'env mut T,
        target: impl Target<F>,
        index: usize,
    ) -> Result<()>
    where
        T: Integer,
    {
        // SAFETY: the buffers are borrowed for `'env`.
        unsafe { self.issue_compare_and_swap(new, expected, result, target, index) }.map(drop)
    }

    /// [`fetch_and_op`](Self::fetch_and_op) with a `value` that need not outlive the scope.
    #[inline(always)]
    pub fn fetch_and_op_by_value(
        &self,
        value: T,
        result: &'env mut T,
        target: impl Target<F>,
        index: usize,
        op: impl FetchOperation<T>,
    ) -> Result<()> {
        let origin = self.keep(&[value])?.cast();
        // SAFETY: the epoch keeps the value, and `result` is borrowed for `'env`.
        unsafe { self.issue_fetch_and_op(origin, result, target, index, op) }
    }

    /// [`compare_and_swap`](Self::compare_and_swap) with values that need not outlive the scope. Here
    /// too `expected` comes before `new`.
    ///
    /// ```
    /// # fn demo(parents: &mut rsrdma::Window<i64>, edges: &[(i64, usize)]) -> rsrdma::Result<()> {
    /// // Each edge tries to become the parent of a vertex of rank 1 that has none.
    /// let mut earlier = vec![0; edges.len()];
    /// parents.fence(|epoch| {
    ///     edges.iter().zip(&mut earlier).try_for_each(|(&(from, to), earlier)| {
    ///         epoch.compare_and_swap_by_value(-1, from, earlier, 1, to)
    ///     })
    /// })
    /// # }
    /// ```
    #[inline(always)]
    pub fn compare_and_swap_by_value(
        &self,
        expected: T,
        new: T,
        result: &'env mut T,
        target: impl Target<F>,
        index: usize,
    ) -> Result<()>
    where
        T: Integer,
    {
        let new = self.keep(&[new, expected])?.cast::<T>();
        // SAFETY: the epoch keeps both values, side by side, and `result` is borrowed for `'env`.
        unsafe { self.issue_compare_and_swap(new, new.add(1), result, target, index) }.map(drop)
    }
}
