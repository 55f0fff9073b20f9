//! The calls that move data.

use std::{
    ffi::c_int,
    panic::{AssertUnwindSafe, catch_unwind},
};

use osc_rdma::{Call, CallOptions, layout::Buffer, reduce::Op};
use rsrdma_abi::{self as mpi, Aint, Datatype, Request, SUCCESS, Win};

use super::{
    arguments::{AnyHandles, KnownHandles, answer_at, peer},
    binding::{Binding, serve},
};
use crate::{datatype::Uncached, face::constants, fault::Fault, request};

/// Gives the program a request, in as many bytes as its handles have.
#[inline(always)]
unsafe fn hand_out<B: Binding>(place: *mut Request, request: Request) {
    // SAFETY: the program has named that place.
    unsafe {
        match B::handle_mask() {
            usize::MAX => place.write(request),
            _ => place.cast::<u32>().write(request.0 as u32),
        }
    }
}

/// Defines an operation as three functions, each of which does all or jumps to the next: for mapped memory, for other
/// [`KnownHandles`], and for [`AnyHandles`]. Kept apart, none needs the stack or the registers of the next.
macro_rules! operation {
    ($mpi_name:literal $name:ident($($argument:ident: $type:ty),*) $([$request:ident])?
     with [$($handle:ident),*] on ($rank:ident, $($target:expr),*) |$handles:ident| $call:expr) => {
        #[inline(always)]
        pub unsafe extern "C" fn $name<B: Binding>(
            $($argument: $type,)* win: Win $(, $request: *mut Request)?
        ) -> c_int {
            const IS_REQUEST: bool = !stringify!($($request)?).is_empty();

            // Cold, or LLVM takes the end of the fast path's row of checks for unlikely, and stops inlining.
            #[cold]
            #[inline(never)]
            unsafe extern "C" fn slowly<B: Binding>(
                $($argument: $type,)* win: Win $(, $request: *mut Request)?
            ) -> c_int {
                $(let mut $handle = $handle; $handle.0 &= B::handle_mask();)*
                // SAFETY: as below.
                unsafe {
                    serve::<B>(win, $mpi_name, |window| {
                        $(answer_at($request.cast::<u8>().as_mut())?;)?
                        if $rank == constants().proc_null {
                            $(hand_out::<B>($request, request::finished()?);)?
                            return Ok(());
                        }
                        let uncached = Uncached::default();
                        let $handles = AnyHandles::new(window, &uncached, ($rank, $($target),*))?;
                        $handles.issue($mpi_name, $call, CallOptions { is_request: IS_REQUEST, ..CallOptions::default() })?;
                        $(hand_out::<B>($request, request::watch(window.handle, &window.engine, peer($rank))?);)?
                        Ok(())
                    })
                }
            }

            #[inline(never)]
            unsafe extern "C" fn usually<B: Binding>(
                $($argument: $type,)* win: Win $(, $request: *mut Request)?
            ) -> c_int {
                // SAFETY: as below.
                unsafe {
                    let own = Win(win.0 & B::handle_mask());
                    let outcome = catch_unwind(AssertUnwindSafe(#[inline(always)] || {
                        $(let mut $handle = $handle; $handle.0 &= B::handle_mask();)*
                        let window = B::window(own).filter(|window| !window.layers.see_operations() $(&& !$request.is_null())?)?;
                        let $handles = KnownHandles::new($rank, $($target),*)?;
                        let issued = window.engine.try_issue($call, $handles.target, IS_REQUEST)?.map_err(|error| Fault::from(*error));
                        $(let issued = issued
                            .and_then(|()| request::watch(own, &window.engine, peer($rank)))
                            .map(|watched| hand_out::<B>($request, watched));)?
                        Some(issued)
                    }));
                    match outcome.map_err(Fault::from_panic).and_then(Option::transpose) {
                        Ok(Some(())) => SUCCESS,
                        Ok(None) => slowly::<B>($($argument,)* win $(, $request)?),
                        Err(fault) => B::raise(own, fault.raise($mpi_name, own)),
                    }
                }
            }

            // SAFETY: MPI has the program pass live handles, and keep its buffers until the operation is complete.
            unsafe {
                let own = Win(win.0 & B::handle_mask());
                let outcome = catch_unwind(AssertUnwindSafe(#[inline(always)] || {
                    $(let mut $handle = $handle; $handle.0 &= B::handle_mask();)*
                    let window = B::window(own).filter(|window| !IS_REQUEST && !window.layers.see_operations())?;
                    let mapped = window.engine.mapped_rank(peer($rank))?;
                    let $handles = KnownHandles::new($rank, $($target),*)?;
                    mapped.try_issue($call, $handles.target).then_some(())
                }));
                match outcome {
                    Ok(Some(())) => SUCCESS,
                    Ok(None) => usually::<B>($($argument,)* win $(, $request)?),
                    Err(panic) => B::raise(own, Fault::from_panic(panic).raise($mpi_name, own)),
                }
            }
        }
    };
}

/// Defines operations, each also in its form with a request.
macro_rules! with_request_form {
    ($($mpi_name:literal $name:ident, $request_mpi_name:literal $request_name:ident
       $arguments:tt with $masked:tt on $target:tt |$handles:ident| $call:expr;)*) => {$(
        operation!($mpi_name $name $arguments with $masked on $target |$handles| $call);
        operation!($request_mpi_name $request_name $arguments [request] with $masked on $target |$handles| $call);
    )*};
}

with_request_form! {
    "MPI_Put" put, "MPI_Rput" rput(
        origin: *mut u8, origin_count: B::Count, origin_type: Datatype,
        rank: c_int, displacement: Aint, count: B::Count, datatype: Datatype
    ) with [origin_type, datatype] on (rank, displacement, count, datatype) |handles|
        Call::Put { origin: handles.buffer(origin, origin_count, origin_type)? };

    "MPI_Get" get, "MPI_Rget" rget(
        origin: *mut u8, origin_count: B::Count, origin_type: Datatype,
        rank: c_int, displacement: Aint, count: B::Count, datatype: Datatype
    ) with [origin_type, datatype] on (rank, displacement, count, datatype) |handles|
        Call::Get { result: handles.buffer(origin, origin_count, origin_type)? };

    "MPI_Accumulate" accumulate, "MPI_Raccumulate" raccumulate(
        origin: *mut u8, origin_count: B::Count, origin_type: Datatype,
        rank: c_int, displacement: Aint, count: B::Count, datatype: Datatype, op: mpi::Op
    ) with [origin_type, datatype, op] on (rank, displacement, count, datatype) |handles|
        Call::Accumulate { origin: handles.buffer(origin, origin_count, origin_type)?, op: handles.op(op, false)? };

    "MPI_Get_accumulate" get_accumulate, "MPI_Rget_accumulate" rget_accumulate(
        origin: *mut u8, origin_count: B::Count, origin_type: Datatype,
        result: *mut u8, result_count: B::Count, result_type: Datatype,
        rank: c_int, displacement: Aint, count: B::Count, datatype: Datatype, op: mpi::Op
    ) with [origin_type, result_type, datatype, op] on (rank, displacement, count, datatype) |handles| {
        let (op, result) = (handles.op(op, true)?, handles.buffer(result, result_count, result_type)?);
        // With MPI_NO_OP the origin's arguments may be anything, even no datatype.
        let origin = if op == Op::NoOp { result } else { handles.buffer(origin, origin_count, origin_type)? };
        Call::GetAccumulate { origin, result, op }
    };
}

operation! {
    "MPI_Fetch_and_op" fetch_and_op(
        origin: *mut u8, result: *mut u8, datatype: Datatype, rank: c_int, displacement: Aint, op: mpi::Op
    ) with [datatype, op] on (rank, displacement, 1_usize, datatype) |handles| {
        let (result, op) = (handles.element(result)?, handles.op(op, true)?);
        let base = if op == Op::NoOp { result.base } else { handles.address(origin)? };
        Call::GetAccumulate { origin: Buffer { base, ..result }, result, op }
    }
}

operation! {
    "MPI_Compare_and_swap" compare_and_swap(
        origin: *const u8, compare: *const u8, result: *mut u8, datatype: Datatype, rank: c_int, displacement: Aint
    ) with [datatype] on (rank, displacement, 1_usize, datatype) |handles|
        Call::CompareSwap { origin: handles.address(origin)?, compare: handles.address(compare)?, result: handles.address(result)? }
}
