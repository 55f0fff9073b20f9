//! Checks an operation, and hands it to MPI.
//!
//! Everything here inlines into the caller, where most checks fold away.
//!
//! # Safety
//! The buffers given to an `issue_` function must stay borrowed until the operation is complete. With a
//! `request` it makes the call's request form, which needs a passive epoch.

use std::ptr;

use bytemuck::Pod;
use mpi_sys::{MPI_Aint, MPI_Request};

use super::{Epoch, Target};
use crate::{
    ErrorKind, Rank, Result, Selection, Sink, Source,
    data::{Origin, Raw, Shape},
    flavor::Flavor,
    op::{FetchOperation, Operation},
    sys::call,
};

/// Elements that exist, at a target of the epoch.
pub struct Remote {
    pub rank: Rank,
    pub displacement: MPI_Aint,
    pub shape: Shape,
}

/// Calls the plain or the request form of an operation on some [`Raw`] buffers and a [`Remote`].
macro_rules! transfer {
    ($plain:ident | $with_request:ident, [$($local:ident),+], $remote:ident, [$($rest:expr),+], $request:ident) => {{
        let Remote { rank, displacement, shape } = &$remote;
        match $request {
            None => call!($plain(
                $($local.address, $local.shape.count, $local.shape.datatype,)+
                *rank, *displacement, shape.count, shape.datatype, $($rest),+
            )),
            Some(request) => call!($with_request(
                $($local.address, $local.shape.count, $local.shape.datatype,)+
                *rank, *displacement, shape.count, shape.datatype, $($rest,)+ request
            )),
        }
    }};
}

impl<T: Pod, M, F: Flavor> Epoch<'_, T, M, F> {
    /// Checks the access that matches `local`, and notes its target for the flush that ends the scope.
    #[inline(always)]
    pub(super) fn remote(
        &self,
        target: impl Target<F>,
        at: impl Selection<T>,
        local: &Raw,
    ) -> Result<Remote> {
        let (rank, extent) = target.locate(&self.window.handle)?;
        self.reach.check(rank)?;
        let (index, span) = at.bounds(local.shape.len)?;
        if index.checked_add(span).is_none_or(|end| end > extent.len) {
            return Err(ErrorKind::OutOfRange { rank, index, span, len: extent.len }.into());
        }
        self.touched.set(self.touched.get().and(rank));
        let (first, shape) = at.shape(local);
        Ok(Remote {
            rank,
            displacement: extent.start + (first * size_of::<T>()) as MPI_Aint,
            shape,
        })
    }

    /// The buffer for the next operation to read.
    #[inline(always)]
    pub(super) fn origin(&self, source: &impl Source<T>) -> Result<Raw> {
        match source.for_reading(&self.window.handle)? {
            Origin::Borrowed(buffer) => Ok(buffer),
            Origin::ByValue(values) => self.keep(values).map(Raw::contiguous),
        }
    }

    #[inline(always)]
    pub(super) fn element(
        &self,
        target: impl Target<F>,
        index: usize,
        result: *mut T,
    ) -> Result<Remote> {
        self.remote(target, index, &Raw::contiguous(ptr::slice_from_raw_parts(result, 1)))
    }

    #[inline(always)]
    pub(super) unsafe fn issue_put(
        &self,
        origin: &impl Source<T>,
        target: impl Target<F>,
        at: impl Selection<T>,
        request: Option<&mut MPI_Request>,
    ) -> Result<()> {
        let (origin, window) = (self.origin(origin)?, self.window.handle.raw);
        origin.lend(
            #[inline(always)]
            |origin| {
                let remote = self.remote(target, at, origin)?;
                // SAFETY: both sides are checked, and the caller keeps the buffer.
                unsafe { transfer!(MPI_Put | MPI_Rput, [origin], remote, [window], request) }
            },
        )
    }

    #[inline(always)]
    pub(super) unsafe fn issue_get(
        &self,
        result: &mut impl Sink<T>,
        target: impl Target<F>,
        at: impl Selection<T>,
        request: Option<&mut MPI_Request>,
    ) -> Result<()> {
        let (result, window) = (result.for_writing(&self.window.handle)?, self.window.handle.raw);
        result.lend(
            #[inline(always)]
            |result| {
                let remote = self.remote(target, at, result)?;
                // SAFETY: both sides are checked, and the caller keeps the buffer.
                unsafe { transfer!(MPI_Get | MPI_Rget, [result], remote, [window], request) }
            },
        )
    }

    #[inline(always)]
    pub(super) unsafe fn issue_accumulate(
        &self,
        origin: &impl Source<T>,
        target: impl Target<F>,
        at: impl Selection<T>,
        op: impl Operation<T>,
        request: Option<&mut MPI_Request>,
    ) -> Result<()> {
        let (origin, op, window) = (self.origin(origin)?, op.raw(), self.window.handle.raw);
        origin.lend(
            #[inline(always)]
            |origin| {
                let remote = self.remote(target, at, origin)?;
                // SAFETY: both sides are checked, `op` is defined on `T`, and the caller keeps the buffer.
                unsafe {
                    transfer!(
                        MPI_Accumulate | MPI_Raccumulate,
                        [origin],
                        remote,
                        [op, window],
                        request
                    )
                }
            },
        )
    }

    #[inline(always)]
    pub(super) unsafe fn issue_get_accumulate<O: FetchOperation<T>>(
        &self,
        origin: &impl Source<T>,
        result: &mut impl Sink<T>,
        target: impl Target<F>,
        at: impl Selection<T>,
        op: O,
        request: Option<&mut MPI_Request>,
    ) -> Result<()> {
        let (result, op, window) =
            (result.for_writing(&self.window.handle)?, op.raw(), self.window.handle.raw);
        let remote = self.remote(target, at, &result)?;
        let origin = if O::READS_ORIGIN {
            self.origin(origin)?
        } else {
            Raw::contiguous::<T>(ptr::slice_from_raw_parts(ptr::null(), 0))
        };
        if O::READS_ORIGIN && origin.shape.len != remote.shape.len {
            return Err(ErrorKind::LengthMismatch {
                buffer: origin.shape.len,
                selected: remote.shape.len,
            }
            .into());
        }
        // SAFETY: all sides are checked, `op` is defined on `T`, and the caller keeps the buffers.
        unsafe {
            transfer!(
                MPI_Get_accumulate | MPI_Rget_accumulate,
                [origin, result],
                remote,
                [op, window],
                request
            )
        }
    }

    #[inline(always)]
    pub(super) unsafe fn issue_fetch_and_op(
        &self,
        origin: *const T,
        result: *mut T,
        target: impl Target<F>,
        index: usize,
        op: impl FetchOperation<T>,
    ) -> Result<()> {
        let Remote { rank, displacement, shape } = self.element(target, index, result)?;
        let (origin, result, window) = (origin.cast(), result.cast(), self.window.handle.raw);
        // SAFETY: the element exists, `op` is defined on `T`, and the caller keeps the buffers.
        unsafe {
            call!(MPI_Fetch_and_op(
                origin,
                result,
                shape.datatype,
                rank,
                displacement,
                op.raw(),
                window
            ))
        }
    }

    /// `T` must be an integer. Returns the target's rank.
    #[inline(always)]
    pub(super) unsafe fn issue_compare_and_swap(
        &self,
        new: *const T,
        expected: *const T,
        result: *mut T,
        target: impl Target<F>,
        index: usize,
    ) -> Result<Rank> {
        let Remote { rank, displacement, shape } = self.element(target, index, result)?;
        let (new, expected, result) = (new.cast(), expected.cast(), result.cast());
        let (datatype, window) = (shape.datatype, self.window.handle.raw);
        // SAFETY: the element exists, and the caller keeps the buffers.
        unsafe {
            call!(MPI_Compare_and_swap(new, expected, result, datatype, rank, displacement, window))
        }?;
        Ok(rank)
    }
}
