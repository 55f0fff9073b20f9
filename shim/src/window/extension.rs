//! The functions behind `include/rsrdma.h`. Applications call them directly, with any window.

#![allow(clippy::too_many_arguments, reason = "these are MPI's arguments")]

use std::{
    ffi::{CString, c_char, c_int},
    ptr,
    sync::{Mutex, atomic::Ordering::Relaxed},
};

use osc_rdma::reduce;

use super::{
    MODULE_OFFSET, Module, free,
    operations::{Access, operation},
    peer, serve, slot,
};
use crate::{
    fault::{Fault, contain},
    ompi::{
        library,
        mpi::{self, Aint, Count, Datatype, Op, Win},
    },
    process::lock,
};

/// The module of a window, if it is one of ours.
#[inline(always)]
unsafe fn ours<'a>(win: Win) -> Option<&'a Module> {
    if win.0.is_null() || MODULE_OFFSET.load(Relaxed) == 0 {
        return None;
    }
    // SAFETY: every window but `MPI_WIN_NULL` has a module, and every module starts with the calls.
    unsafe {
        let head = slot(win).read();
        (!head.is_null()
            && ptr::fn_addr_eq((*head).calls.free, free as unsafe extern "C" fn(_) -> _))
        .then(|| &*head.cast())
    }
}

/// As [`serve`], and with the part that Open MPI's bindings play for the other calls.
#[inline(always)]
unsafe fn extend(win: Win, call: &str, body: impl FnOnce(&Module) -> Result<(), Fault>) -> c_int {
    // SAFETY: `win` is a window, and is served only if it is ours.
    unsafe {
        if ours(win).is_none() {
            return mpi::ERR_UNSUPPORTED_OPERATION;
        }
        let code = serve(win, call, body);
        if code != mpi::SUCCESS {
            (library().calls.win_call_errhandler)(win, code);
        }
        code
    }
}

#[inline(always)]
fn counter(index: c_int) -> Result<usize, Fault> {
    index
        .try_into()
        .map_err(|_| Fault::new(mpi::ERR_ARG, format_args!("there is no counter {index}")))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rsrdma_win_path(win: Win, rank: c_int) -> *const c_char {
    static NAMES: Mutex<Vec<CString>> = Mutex::new(Vec::new());
    let path = || {
        // SAFETY: the application passes a window.
        let path = unsafe { ours(win) }?.window.path(peer(rank)).ok()?;
        let mut names = lock(&NAMES);
        if let Some(name) = names.iter().find(|name| name.as_bytes() == path.as_bytes()) {
            return Some(name.as_ptr());
        }
        names.push(CString::new(path).ok()?);
        Some(names.last()?.as_ptr())
    };
    contain(|| Ok(path())).ok().flatten().unwrap_or(ptr::null())
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rsrdma_put_notify(
    origin: *mut u8,
    origin_count: Count,
    origin_type: Datatype,
    rank: c_int,
    displacement: Aint,
    count: Count,
    datatype: Datatype,
    index: c_int,
    win: Win,
) -> c_int {
    // SAFETY: the application keeps the rules of `MPI_Put`.
    unsafe {
        extend(win, "RSRDMA_Put_notify", |module| {
            if rank != mpi::PROC_NULL {
                let access = Access::new(rank, displacement, count, datatype)?;
                let origin = access.buffer(origin, origin_count, origin_type)?;
                module.window.put_notify(origin, access.target, counter(index)?)?;
            }
            Ok(())
        })
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rsrdma_accumulate_notify(
    origin: *mut u8,
    origin_count: Count,
    origin_type: Datatype,
    rank: c_int,
    displacement: Aint,
    count: Count,
    datatype: Datatype,
    op: Op,
    index: c_int,
    win: Win,
) -> c_int {
    // SAFETY: the application keeps the rules of `MPI_Accumulate`.
    unsafe {
        extend(win, "RSRDMA_Accumulate_notify", |module| {
            let op = operation(op)?;
            if op == reduce::Op::NoOp {
                return Err(Fault::new(mpi::ERR_OP, "MPI_NO_OP is only for the calls that fetch"));
            }
            if rank != mpi::PROC_NULL {
                let access = Access::new(rank, displacement, count, datatype)?;
                let origin = access.buffer(origin, origin_count, origin_type)?;
                module.window.accumulate_notify(origin, access.target, op, counter(index)?)?;
            }
            Ok(())
        })
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rsrdma_notify_read(win: Win, index: c_int, value: Option<&mut u64>) -> c_int {
    // SAFETY: the application passes a window.
    unsafe {
        extend(win, "RSRDMA_Notify_read", |module| {
            let value =
                value.ok_or_else(|| Fault::new(mpi::ERR_ARG, "the place for the value is NULL"))?;
            *value = module.window.notifications(counter(index)?)?;
            Ok(())
        })
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rsrdma_notify_wait(
    win: Win,
    index: c_int,
    at_least: u64,
    value: Option<&mut u64>,
) -> c_int {
    // SAFETY: the application passes a window.
    unsafe {
        extend(win, "RSRDMA_Notify_wait", |module| {
            let reached = module.window.wait_notifications(counter(index)?, at_least)?;
            if let Some(value) = value {
                *value = reached;
            }
            Ok(())
        })
    }
}
