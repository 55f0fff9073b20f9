//! Checks an operation, and hands it to MPI.
//!
//! Everything here inlines into the caller, where most checks fold away.
//!
//! # Safety
//! The buffers given to an `issue_` function must stay borrowed until the operation is complete. A
//! [`Form`] other than the plain one needs a passive epoch.

use std::{convert::identity, ffi::c_int, ptr};

use bytemuck::Pod;
use mpi_sys::{MPI_Aint, MPI_Op, MPI_Request};

use super::{Epoch, Target};
use crate::{
    ErrorKind, Rank, Result, Selection, Sink, Source,
    data::{Origin, Raw, Shape},
    flavor::Flavor,
    op::{FetchOperation, Operation},
    sys::{
        self, call,
        engine::{Elements, Kind, Notified},
    },
    window::{Counter, Handle, Keeper},
};

/// Elements that exist, at a target of the epoch.
pub struct Remote {
    pub rank: Rank,
    pub displacement: MPI_Aint,
    pub shape: Shape,
}

/// Whether an operation has a request, and whether it notifies its target.
#[derive(Default)]
pub struct Form<'a> {
    pub request: Option<&'a mut MPI_Request>,
    pub counter: Option<Counter<'a>>,
}

/// Calls an operation in its [`Form`], on some [`Raw`] buffers and a [`Remote`].
macro_rules! transfer {
    ($kind:ident: $plain:ident | $with_request:ident, [$($local:ident),+], $remote:ident, $($op:ident,)? @ $handle:expr, $form:ident) => {{
        let (Remote { rank, displacement, shape }, window) = (&$remote, $handle.raw);
        let without_notification = identity(#[inline(always)] |request: Option<&mut MPI_Request>| match request {
            None => call!($plain(
                $($local.address, $local.shape.count, $local.shape.datatype,)+
                *rank, *displacement, shape.count, shape.datatype, $($op,)? window
            )),
            Some(request) => call!($with_request(
                $($local.address, $local.shape.count, $local.shape.datatype,)+
                *rank, *displacement, shape.count, shape.datatype, $($op,)? window, request
            )),
        });
        match $form.counter {
            None => without_notification($form.request),
            Some(counter) => {
                let op = [$($op,)? sys::NO_OP][0];
                let operation = describe(Kind::$kind, &[$(&$local),+], &$remote, op, counter);
                notify($handle, &operation, counter, $form.request, without_notification)
            }
        }
    }};
}

#[inline(always)]
fn describe(
    kind: Kind,
    locals: &[&Raw],
    remote: &Remote,
    op: MPI_Op,
    counter: Counter<'_>,
) -> Notified {
    let elements =
        |local: &Raw| Elements(local.address, local.shape.count.into(), local.shape.datatype);
    Notified {
        kind,
        rank: remote.rank,
        counter: counter.index as c_int,
        origin: elements(locals[0]),
        result: elements(locals[locals.len() - 1]),
        target: Elements(remote.displacement, remote.shape.count.into(), remote.shape.datatype),
        op,
    }
}

/// The engine sends the count with the data. Other MPIs complete the operation first, so `request` stays null.
#[inline(always)]
unsafe fn notify(
    handle: &Handle<'_>,
    operation: &Notified,
    counter: Counter<'_>,
    request: Option<&mut MPI_Request>,
    without_notification: impl FnOnce(Option<&mut MPI_Request>) -> Result<()>,
) -> Result<()> {
    // SAFETY: the keeper is that of this window, and the caller has checked the operation.
    let code = unsafe {
        match (counter.keeper, request) {
            (Keeper::Engine(engine), None) => (engine.notified)(operation, handle.raw),
            (Keeper::Engine(engine), Some(request)) => {
                (engine.notified_with_request)(operation, handle.raw, request)
            }
            (Keeper::Window(tally), _) => {
                without_notification(None)?;
                call!(MPI_Win_flush(operation.rank, handle.raw))?;
                return tally.add(1, operation.rank, counter.index);
            }
        }
    };
    sys::check("an operation with a notification", code)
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
        form: Form<'_>,
    ) -> Result<()> {
        let (origin, window) = (self.origin(origin)?, &self.window.handle);
        origin.lend(
            #[inline(always)]
            |origin| {
                let remote = self.remote(target, at, origin)?;
                // SAFETY: both sides are checked, and the caller keeps the buffer.
                unsafe { transfer!(Put: MPI_Put | MPI_Rput, [origin], remote, @ window, form) }
            },
        )
    }

    #[inline(always)]
    pub(super) unsafe fn issue_get(
        &self,
        result: &mut impl Sink<T>,
        target: impl Target<F>,
        at: impl Selection<T>,
        form: Form<'_>,
    ) -> Result<()> {
        let (result, window) = (result.for_writing(&self.window.handle)?, &self.window.handle);
        result.lend(
            #[inline(always)]
            |result| {
                let remote = self.remote(target, at, result)?;
                // SAFETY: both sides are checked, and the caller keeps the buffer.
                unsafe { transfer!(Get: MPI_Get | MPI_Rget, [result], remote, @ window, form) }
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
        form: Form<'_>,
    ) -> Result<()> {
        let (origin, op, window) = (self.origin(origin)?, op.raw(), &self.window.handle);
        origin.lend(
            #[inline(always)]
            |origin| {
                let remote = self.remote(target, at, origin)?;
                // SAFETY: both sides are checked, `op` is defined on `T`, and the caller keeps the buffer.
                unsafe {
                    transfer!(Accumulate: MPI_Accumulate | MPI_Raccumulate, [origin], remote, op, @ window, form)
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
        form: Form<'_>,
    ) -> Result<()> {
        let (result, op, window) =
            (result.for_writing(&self.window.handle)?, op.raw(), &self.window.handle);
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
            transfer!(GetAccumulate: MPI_Get_accumulate | MPI_Rget_accumulate, [origin, result], remote, op, @ window, form)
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
