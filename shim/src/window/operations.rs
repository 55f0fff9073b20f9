//! The calls that move data: from MPI's handles to the engine's values, and no further.

#![allow(clippy::too_many_arguments, reason = "these are MPI's arguments")]

use std::{
    ffi::c_int,
    fmt::Display,
    panic::{AssertUnwindSafe, catch_unwind},
};

use osc_rdma::{
    Target,
    layout::{Buffer, Layout},
    reduce::{Element, Op},
};

use super::{Module, module, peer, serve};
use crate::{
    datatype,
    fault::Fault,
    ompi::{
        abi::Widths,
        mpi::{self, Aint, Datatype, Request, Win},
    },
    request,
};

/// The target of a call, with the handle of its datatype, which its buffers mostly share.
#[derive(Clone, Copy)]
pub(super) struct Access<'a> {
    pub target: Target<'a>,
    datatype: Datatype,
}

impl<'a> Access<'a> {
    /// # Safety
    /// `datatype` must be a datatype that outlives `'a`.
    #[inline(always)]
    pub unsafe fn new(
        rank: c_int,
        displacement: Aint,
        count: impl Copy + Display + TryInto<usize>,
        datatype: Datatype,
    ) -> Result<Self, Fault> {
        // SAFETY: the caller's promise.
        let layout = unsafe { layout(datatype) }?;
        let target = Target { rank: peer(rank), displacement, count: elements(count)?, layout };
        Ok(Self { target, datatype })
    }

    /// # Safety
    /// As for [`new`](Self::new).
    #[inline(always)]
    pub unsafe fn buffer(
        self,
        base: *mut u8,
        count: impl Copy + Display + TryInto<usize>,
        datatype: Datatype,
    ) -> Result<Buffer<'a>, Fault> {
        let layout = match datatype == self.datatype {
            true => self.target.layout,
            // SAFETY: the caller's promise.
            false => unsafe { layout(datatype) }?,
        };
        Ok(Buffer { base, count: elements(count)?, layout })
    }
}

#[inline(always)]
unsafe fn layout<'a>(handle: Datatype) -> Result<&'a Layout, Fault> {
    // SAFETY: the caller's promise.
    unsafe { datatype::layout(handle) }.map_err(|error| Fault::new(mpi::ERR_TYPE, error))
}

#[inline(always)]
fn elements(count: impl Copy + Display + TryInto<usize>) -> Result<usize, Fault> {
    #[cold]
    fn negative(count: impl Display) -> Fault {
        Fault::new(mpi::ERR_COUNT, format_args!("the count {count} is negative"))
    }
    count.try_into().map_err(|_| negative(count))
}

#[inline(always)]
pub(super) fn operation(handle: mpi::Op) -> Result<Op, Fault> {
    datatype::op(handle)
        .ok_or_else(|| Fault::new(mpi::ERR_OP, "the operation is not a predefined one"))
}

/// The target, if its datatype has been seen before and each of `buffers` has its count and datatype.
///
/// # Safety
/// As for [`Access::new`].
#[inline(always)]
unsafe fn uniform<'a, C: Copy + PartialEq + TryInto<usize>, const N: usize>(
    buffers: [(C, Datatype); N],
    (rank, displacement, count, datatype): (c_int, Aint, C, Datatype),
) -> Option<Target<'a>> {
    if buffers.into_iter().any(|buffer| buffer != (count, datatype)) {
        return None;
    }
    // SAFETY: the caller's promise.
    let layout = unsafe { datatype::known_layout(datatype) }?;
    Some(Target { rank: peer(rank), displacement, count: count.try_into().ok()?, layout })
}

#[inline(always)]
fn is_one_element(layout: &Layout) -> bool {
    layout.element().map(Element::size) == Some(layout.size())
}

/// Defines a call that tries the engine's shortcut, and otherwise jumps to a function with the general
/// code. Kept apart, the shortcut needs neither the stack nor the registers of the other's error paths.
macro_rules! operation {
    ($mpi_name:literal $name:ident$(<$widths:ident>)?($($argument:ident: $type:ty),*)
     |$window:ident| $shortcut:block else $general:block) => {
        pub(super) unsafe extern "C" fn $name$(<$widths: Widths>)?($($argument: $type,)* win: Win) -> c_int {
            #[inline(never)]
            unsafe extern "C" fn general$(<$widths: Widths>)?($($argument: $type,)* win: Win) -> c_int {
                // SAFETY: as below.
                unsafe {
                    serve(win, $mpi_name, |Module { window: $window, .. }| Ok($general?))
                }
            }
            // SAFETY: Open MPI passes a window of ours and handles that it has checked. MPI has the
            // application keep its buffers until the operation is complete.
            unsafe {
                let $window = &module(win).window;
                match catch_unwind(AssertUnwindSafe(#[inline(always)] || $shortcut)) {
                    Ok(Some(true)) => mpi::SUCCESS,
                    Ok(_) => general$(::<$widths>)?($($argument,)* win),
                    Err(panic) => Fault::from_panic(panic).raise($mpi_name, win),
                }
            }
        }
    };
}

/// Defines an operation, and its form with a request.
macro_rules! with_request_form {
    ($($mpi_name:literal $name:ident, $request_mpi_name:literal $request_name:ident
       ($($argument:ident: $type:ty),*) |$window:ident, $rank:ident| $shortcut:block else $general:block)*) => {$(
        operation!($mpi_name $name<W>($($argument: $type),*) |$window| $shortcut else $general);

        pub(super) unsafe extern "C" fn $request_name<W: Widths>(
            $($argument: $type,)* win: Win, request: *mut Request
        ) -> c_int {
            // SAFETY: as for the operation, and Open MPI passes a place for the request.
            unsafe {
                serve(win, $request_mpi_name, |Module { window: $window, .. }| {
                    $general?;
                    request.write(request::watch(win, $window, peer($rank))?);
                    Ok(())
                })
            }
        }
    )*};
}

with_request_form! {
    "MPI_Put" put, "MPI_Rput" rput(
        origin: *mut u8, origin_count: W::Count, origin_type: Datatype,
        rank: c_int, displacement: Aint, count: W::Count, datatype: Datatype
    ) |window, rank| {
        Some(window.try_put(origin, uniform([(origin_count, origin_type)], (rank, displacement, count, datatype))?))
    } else {
        let access = Access::new(rank, displacement, count, datatype)?;
        window.put(access.buffer(origin, origin_count, origin_type)?, access.target)
    }

    "MPI_Get" get, "MPI_Rget" rget(
        origin: *mut u8, origin_count: W::Count, origin_type: Datatype,
        rank: c_int, displacement: Aint, count: W::Count, datatype: Datatype
    ) |window, rank| {
        Some(window.try_get(origin, uniform([(origin_count, origin_type)], (rank, displacement, count, datatype))?))
    } else {
        let access = Access::new(rank, displacement, count, datatype)?;
        window.get(access.buffer(origin, origin_count, origin_type)?, access.target)
    }

    "MPI_Accumulate" accumulate, "MPI_Raccumulate" raccumulate(
        origin: *mut u8, origin_count: W::Count, origin_type: Datatype,
        rank: c_int, displacement: Aint, count: W::Count, datatype: Datatype, op: mpi::Op
    ) |window, rank| {
        let target = uniform([(origin_count, origin_type)], (rank, displacement, count, datatype))?;
        Some(window.try_accumulate(origin, target, datatype::known_op(op)?))
    } else {
        let access = Access::new(rank, displacement, count, datatype)?;
        window.accumulate(access.buffer(origin, origin_count, origin_type)?, access.target, operation(op)?)
    }

    // With MPI_NO_OP the origin's arguments may be anything, even no datatype.
    "MPI_Get_accumulate" get_accumulate, "MPI_Rget_accumulate" rget_accumulate(
        origin: *mut u8, origin_count: W::Count, origin_type: Datatype,
        result: *mut u8, result_count: W::Count, result_type: Datatype,
        rank: c_int, displacement: Aint, count: W::Count, datatype: Datatype, op: mpi::Op
    ) |window, rank| {
        let op = datatype::known_op(op)?;
        let supplied = if op == Op::NoOp { (count, datatype) } else { (origin_count, origin_type) };
        let target = uniform([supplied, (result_count, result_type)], (rank, displacement, count, datatype))?;
        Some(window.try_get_accumulate(origin, result, target, op))
    } else {
        let (access, op) = (Access::new(rank, displacement, count, datatype)?, operation(op)?);
        let result = access.buffer(result, result_count, result_type)?;
        let origin = if op == Op::NoOp { result } else { access.buffer(origin, origin_count, origin_type)? };
        window.get_accumulate(origin, result, access.target, op)
    }
}

operation! {
    "MPI_Fetch_and_op" fetch_and_op(
        origin: *mut u8, result: *mut u8, datatype: Datatype, rank: c_int, displacement: Aint, op: mpi::Op
    ) |window| {
        let target = uniform([], (rank, displacement, 1, datatype))?;
        Some(is_one_element(target.layout) && window.try_get_accumulate(origin, result, target, datatype::known_op(op)?))
    } else {
        let target = Access::new(rank, displacement, 1, datatype)?.target;
        if !is_one_element(target.layout) {
            return Err(Fault::new(mpi::ERR_TYPE, "the datatype must be one predefined element"));
        }
        let one = |base| Buffer { base, count: 1, layout: target.layout };
        window.get_accumulate(one(origin), one(result), target, operation(op)?)
    }
}

operation! {
    "MPI_Compare_and_swap" compare_and_swap(
        origin: *const u8, compare: *const u8, result: *mut u8, datatype: Datatype, rank: c_int, displacement: Aint
    ) |window| {
        Some(window.try_compare_and_swap(origin, compare, result, uniform([], (rank, displacement, 1, datatype))?))
    } else {
        window.compare_and_swap(origin, compare, result, Access::new(rank, displacement, 1, datatype)?.target)
    }
}
