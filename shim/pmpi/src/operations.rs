//! The calls on a window that the core defines whole.

use std::ffi::c_int;

use rsrdma_abi::{Aint, Count, Datatype, Group, Op, Request, Win};
use rsrdma_shim::calls;

use crate::{
    export::exports,
    windows::{Large, Plain},
};

/// Keeps the exported function on the stack, since a stall line finds the call's name by it.
#[inline(always)]
fn without_tail_call(code: c_int) -> c_int {
    // SAFETY: it has no instruction.
    unsafe { std::arch::asm!("", options(nomem, nostack, preserves_flags)) };
    code
}

/// Exports calls of the core, with a binding.
macro_rules! forward {
    ($binding:ty: $($name:ident = $call:ident($($argument:ident: $type:ty),*);)*) => {
        exports! { $($name($($argument: $type),*) |_| without_tail_call(calls::$call::<$binding>($($argument),*));)* }
    };
}

/// Exports the calls that have a large-count form, under these names.
macro_rules! with_counts {
    ($binding:ty, $count:ty, $unit:ty: $put:ident $get:ident $accumulate:ident $get_accumulate:ident
     $rput:ident $rget:ident $raccumulate:ident $rget_accumulate:ident $shared_query:ident) => {
        forward! { $binding:
            $put = put(a: *mut u8, b: $count, c: Datatype, rank: c_int, d: Aint, e: $count, f: Datatype, win: Win);
            $get = get(a: *mut u8, b: $count, c: Datatype, rank: c_int, d: Aint, e: $count, f: Datatype, win: Win);
            $accumulate = accumulate(a: *mut u8, b: $count, c: Datatype, rank: c_int, d: Aint, e: $count, f: Datatype, op: Op, win: Win);
            $get_accumulate = get_accumulate(
                a: *mut u8, b: $count, c: Datatype, d: *mut u8, e: $count, f: Datatype,
                rank: c_int, g: Aint, h: $count, i: Datatype, op: Op, win: Win);
            $rput = rput(a: *mut u8, b: $count, c: Datatype, rank: c_int, d: Aint, e: $count, f: Datatype, win: Win, request: *mut Request);
            $rget = rget(a: *mut u8, b: $count, c: Datatype, rank: c_int, d: Aint, e: $count, f: Datatype, win: Win, request: *mut Request);
            $raccumulate = raccumulate(
                a: *mut u8, b: $count, c: Datatype, rank: c_int, d: Aint, e: $count, f: Datatype, op: Op, win: Win, request: *mut Request);
            $rget_accumulate = rget_accumulate(
                a: *mut u8, b: $count, c: Datatype, d: *mut u8, e: $count, f: Datatype,
                rank: c_int, g: Aint, h: $count, i: Datatype, op: Op, win: Win, request: *mut Request);
            $shared_query = shared_query(
                win: Win, rank: c_int, size: Option<&mut usize>, unit: Option<&mut $unit>, base: Option<&mut *mut u8>);
        }
    };
}

with_counts!(Plain, c_int, c_int: Put Get Accumulate Get_accumulate Rput Rget Raccumulate Rget_accumulate Win_shared_query);
with_counts!(Large, Count, Aint: Put_c Get_c Accumulate_c Get_accumulate_c Rput_c Rget_c Raccumulate_c Rget_accumulate_c Win_shared_query_c);

forward! { Plain:
    Fetch_and_op = fetch_and_op(origin: *mut u8, result: *mut u8, datatype: Datatype, rank: c_int, displacement: Aint, op: Op, win: Win);
    Compare_and_swap = compare_and_swap(
        origin: *const u8, compare: *const u8, result: *mut u8, datatype: Datatype, rank: c_int, displacement: Aint, win: Win);
    Win_attach = attach(win: Win, start: *mut u8, len: usize);
    Win_detach = detach(win: Win, start: *const u8);
    Win_fence = fence(modes: c_int, win: Win);
    Win_post = post(group: Group, modes: c_int, win: Win);
    Win_start = start(group: Group, modes: c_int, win: Win);
    Win_complete = complete(win: Win);
    Win_wait = wait(win: Win);
    Win_test = test(win: Win, is_over: Option<&mut c_int>);
    Win_lock = lock(kind: c_int, rank: c_int, modes: c_int, win: Win);
    Win_unlock = unlock(rank: c_int, win: Win);
    Win_lock_all = lock_all(modes: c_int, win: Win);
    Win_unlock_all = unlock_all(win: Win);
    Win_flush = flush(rank: c_int, win: Win);
    Win_flush_all = flush_all(win: Win);
    Win_flush_local = flush_local(rank: c_int, win: Win);
    Win_flush_local_all = flush_local_all(win: Win);
    Win_sync = sync(win: Win);
}
