//! The calls that move data and flush it: from MPI's handles to the engine's values, and no further.

#![allow(clippy::too_many_arguments, reason = "these are MPI's arguments")]

use std::{
    ffi::c_int,
    fmt::Display,
    panic::{AssertUnwindSafe, catch_unwind},
};

use osc_rdma::{
    Call, CallOptions, Target,
    layout::{Buffer, Layout},
    reduce::{Element, Op},
};

use super::{calls, module, peer, serve};
use crate::{
    datatype::{self, Uncached},
    fault::Fault,
    ompi::{
        abi::Widths,
        mpi::{self, Aint, Datatype, Request, Win},
    },
    request,
};

/// Translates the handles of any call, and says what is wrong with them.
#[derive(Clone, Copy)]
pub(super) struct General<'a> {
    pub target: Target<'a>,
    /// The target's, which the buffers mostly share.
    datatype: Datatype,
    uncached: &'a Uncached,
}

/// # Safety
/// Each `datatype` must be a datatype that outlives `'a`.
#[allow(clippy::missing_safety_doc)]
impl<'a> General<'a> {
    #[inline]
    pub unsafe fn new(
        uncached: &'a Uncached,
        (rank, displacement, count, datatype): (
            c_int,
            Aint,
            impl Copy + Display + TryInto<usize>,
            Datatype,
        ),
    ) -> Result<Self, Fault> {
        // SAFETY: the caller's promise.
        let layout = unsafe { layout(datatype, uncached) }?;
        let target = Target { rank: peer(rank), displacement, count: elements(count)?, layout };
        Ok(Self { target, datatype, uncached })
    }

    #[inline]
    pub unsafe fn buffer(
        self,
        base: *mut u8,
        count: impl Copy + Display + TryInto<usize>,
        datatype: Datatype,
    ) -> Result<Buffer<'a>, Fault> {
        let layout = match datatype == self.datatype {
            true => self.target.layout,
            // SAFETY: the caller's promise.
            false => unsafe { layout(datatype, self.uncached) }?,
        };
        Ok(Buffer { base, count: elements(count)?, layout })
    }

    #[inline]
    fn element(self, base: *mut u8) -> Result<Buffer<'a>, Fault> {
        one_element(base, self.target.layout)
            .ok_or_else(|| Fault::new(mpi::ERR_TYPE, "the datatype must be one predefined element"))
    }

    #[inline]
    fn op(self, handle: mpi::Op) -> Result<Op, Fault> {
        operation(handle)
    }
}

/// As [`General`], for the usual call: its handles have been seen before, and each buffer has the count
/// and datatype of the target.
#[derive(Clone, Copy)]
struct Usual<'a, C> {
    target: Target<'a>,
    count: C,
    datatype: Datatype,
}

impl<'a, C: Copy + PartialEq + TryInto<usize>> Usual<'a, C> {
    /// # Safety
    /// As for [`General::new`].
    #[inline(always)]
    unsafe fn new(rank: c_int, displacement: Aint, count: C, datatype: Datatype) -> Option<Self> {
        // SAFETY: the caller's promise.
        let layout = unsafe { datatype::known_layout(datatype) }?;
        let target =
            Target { rank: peer(rank), displacement, count: count.try_into().ok()?, layout };
        Some(Self { target, count, datatype })
    }

    #[inline]
    fn buffer(self, base: *mut u8, count: C, datatype: Datatype) -> Option<Buffer<'a>> {
        let Target { count: instances, layout, .. } = self.target;
        ((count, datatype) == (self.count, self.datatype)).then_some(Buffer {
            base,
            count: instances,
            layout,
        })
    }

    #[inline]
    fn element(self, base: *mut u8) -> Option<Buffer<'a>> {
        one_element(base, self.target.layout)
    }

    #[inline]
    fn op(self, handle: mpi::Op) -> Option<Op> {
        datatype::known_op(handle)
    }
}

#[inline]
unsafe fn layout(handle: Datatype, uncached: &Uncached) -> Result<&Layout, Fault> {
    // SAFETY: the caller's promise.
    unsafe { datatype::layout(handle, uncached) }.map_err(|error| Fault::new(mpi::ERR_TYPE, error))
}

#[inline]
fn elements(count: impl Copy + Display + TryInto<usize>) -> Result<usize, Fault> {
    #[cold]
    fn negative(count: impl Display) -> Fault {
        Fault::new(mpi::ERR_COUNT, format_args!("the count {count} is negative"))
    }
    count.try_into().map_err(|_| negative(count))
}

#[inline]
pub(super) fn operation(handle: mpi::Op) -> Result<Op, Fault> {
    datatype::op(handle)
        .ok_or_else(|| Fault::new(mpi::ERR_OP, "the operation is not a predefined one"))
}

#[inline]
fn one_element(base: *mut u8, layout: &Layout) -> Option<Buffer<'_>> {
    (layout.element().map(Element::size) == Some(layout.size())).then_some(Buffer {
        base,
        count: 1,
        layout,
    })
}

/// Defines an operation. It tries its handles as [`Usual`], and otherwise jumps to a function that takes
/// them as [`General`]. Kept apart, the first needs neither the stack nor the registers of the second.
macro_rules! operation {
    ($mpi_name:literal $name:ident$(<$widths:ident>)?($($argument:ident: $type:ty),*) $([$request:ident])?
     on $target:tt |$handles:ident| $call:expr) => {
        pub(super) unsafe extern "C" fn $name$(<$widths: Widths>)?(
            $($argument: $type,)* win: Win $(, $request: *mut Request)?
        ) -> c_int {
            const IS_REQUEST: bool = !stringify!($($request)?).is_empty();

            // Cold, or LLVM takes the end of the usual call's row of checks for unlikely, and stops inlining.
            #[cold]
            #[inline(never)]
            unsafe extern "C" fn general$(<$widths: Widths>)?(
                $($argument: $type,)* win: Win $(, $request: *mut Request)?
            ) -> c_int {
                // SAFETY: as below.
                unsafe {
                    serve(win, $mpi_name, |module| {
                        let uncached = Uncached::default();
                        let $handles = General::new(&uncached, $target)?;
                        let options = CallOptions { is_request: IS_REQUEST, ..CallOptions::default() };
                        module.window.issue($call, $handles.target, options)?;
                        $($request.write(request::watch(win, &module.window, $handles.target.rank)?);)?
                        Ok(())
                    })
                }
            }

            // SAFETY: Open MPI passes a window of ours, handles that it has checked, and a place for any
            // request. MPI has the application keep its buffers until the operation is complete.
            unsafe {
                let window = &module(win).window;
                let outcome = catch_unwind(AssertUnwindSafe(#[inline(always)] || {
                    let $handles = Usual::new$target?;
                    let issued = window.try_issue($call, $handles.target, IS_REQUEST)?.map_err(|error| Fault::from(*error));
                    $(let issued = issued
                        .and_then(|()| request::watch(win, window, $handles.target.rank))
                        .map(|watched| $request.write(watched));)?
                    Some(issued)
                }));
                match outcome.map_err(Fault::from_panic).and_then(Option::transpose) {
                    Ok(Some(())) => mpi::SUCCESS,
                    Ok(None) => general$(::<$widths>)?($($argument,)* win $(, $request)?),
                    Err(fault) => fault.raise($mpi_name, win),
                }
            }
        }
    };
}

/// Defines operations, each also in its form with a request.
macro_rules! with_request_form {
    ($($mpi_name:literal $name:ident, $request_mpi_name:literal $request_name:ident
       $arguments:tt on $target:tt |$handles:ident| $call:expr;)*) => {$(
        operation!($mpi_name $name<W> $arguments on $target |$handles| $call);
        operation!($request_mpi_name $request_name<W> $arguments [request] on $target |$handles| $call);
    )*};
}

with_request_form! {
    "MPI_Put" put, "MPI_Rput" rput(
        origin: *mut u8, origin_count: W::Count, origin_type: Datatype,
        rank: c_int, displacement: Aint, count: W::Count, datatype: Datatype
    ) on (rank, displacement, count, datatype) |handles|
        Call::Put { origin: handles.buffer(origin, origin_count, origin_type)? };

    "MPI_Get" get, "MPI_Rget" rget(
        origin: *mut u8, origin_count: W::Count, origin_type: Datatype,
        rank: c_int, displacement: Aint, count: W::Count, datatype: Datatype
    ) on (rank, displacement, count, datatype) |handles|
        Call::Get { result: handles.buffer(origin, origin_count, origin_type)? };

    "MPI_Accumulate" accumulate, "MPI_Raccumulate" raccumulate(
        origin: *mut u8, origin_count: W::Count, origin_type: Datatype,
        rank: c_int, displacement: Aint, count: W::Count, datatype: Datatype, op: mpi::Op
    ) on (rank, displacement, count, datatype) |handles|
        Call::Accumulate { origin: handles.buffer(origin, origin_count, origin_type)?, op: handles.op(op)? };

    "MPI_Get_accumulate" get_accumulate, "MPI_Rget_accumulate" rget_accumulate(
        origin: *mut u8, origin_count: W::Count, origin_type: Datatype,
        result: *mut u8, result_count: W::Count, result_type: Datatype,
        rank: c_int, displacement: Aint, count: W::Count, datatype: Datatype, op: mpi::Op
    ) on (rank, displacement, count, datatype) |handles| {
        let (op, result) = (handles.op(op)?, handles.buffer(result, result_count, result_type)?);
        // With MPI_NO_OP the origin's arguments may be anything, even no datatype.
        let origin = if op == Op::NoOp { result } else { handles.buffer(origin, origin_count, origin_type)? };
        Call::GetAccumulate { origin, result, op }
    };
}

operation! {
    "MPI_Fetch_and_op" fetch_and_op(
        origin: *mut u8, result: *mut u8, datatype: Datatype, rank: c_int, displacement: Aint, op: mpi::Op
    ) on (rank, displacement, 1_usize, datatype) |handles| {
        let origin = handles.element(origin)?;
        Call::GetAccumulate { origin, result: Buffer { base: result, ..origin }, op: handles.op(op)? }
    }
}

operation! {
    "MPI_Compare_and_swap" compare_and_swap(
        origin: *const u8, compare: *const u8, result: *mut u8, datatype: Datatype, rank: c_int, displacement: Aint
    ) on (rank, displacement, 1_usize, datatype) |handles| Call::CompareSwap { origin, compare, result }
}

calls! {
    "MPI_Win_flush" flush(rank: c_int, win: Win) |win, module|
        if rank != mpi::PROC_NULL { module.window.flush(peer(rank))? };
    "MPI_Win_flush_all" flush_all(win: Win) |win, module| module.window.flush_all()?;
    "MPI_Win_flush_local" flush_local(rank: c_int, win: Win) |win, module|
        if rank != mpi::PROC_NULL { module.window.flush_local(peer(rank))? };
    "MPI_Win_flush_local_all" flush_local_all(win: Win) |win, module| module.window.flush_local_all()?;
    "MPI_Win_sync" sync(win: Win) |win, module| module.window.sync();
}
