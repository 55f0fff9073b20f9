//! The functions behind `include/rsrdma.h`. Applications call them directly, with any window.

#![allow(clippy::too_many_arguments, reason = "these are MPI's arguments")]

use std::{
    ffi::{CString, c_char, c_int},
    ptr,
    sync::{Mutex, atomic::Ordering::Relaxed},
};

use osc_rdma::{Call, CallOptions, Window, reduce};

use super::{
    MODULE_OFFSET, Module, module,
    operations::{General, operation},
    our_head, peer, serve,
};
use crate::{
    datatype::Uncached,
    fault::{Fault, contain},
    ompi::{
        library,
        mpi::{self, Aint, Count, Datatype, Op, Win},
    },
    process::lock,
};

/// The module of a window, if it is one of ours.
#[inline]
unsafe fn ours<'a>(win: Win) -> Option<&'a Module> {
    if win.0.is_null() || MODULE_OFFSET.load(Relaxed) == 0 {
        return None;
    }
    // SAFETY: every window but `MPI_WIN_NULL` has a module, and a window of ours that the application
    // holds is whole.
    unsafe { our_head(win).map(|_| module(win)) }
}

/// As [`serve`], and with the part that Open MPI's bindings play for the other calls.
#[inline]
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

#[inline]
fn counter(index: c_int) -> Result<usize, Fault> {
    index
        .try_into()
        .map_err(|_| Fault::new(mpi::ERR_ARG, format_args!("there is no counter {index}")))
}

#[inline]
fn notifying(index: c_int) -> Result<CallOptions, Fault> {
    Ok(CallOptions { notify: Some(counter(index)?), is_request: false })
}

/// What `describe` says of a window of ours, as a C string that stays for good. Otherwise null.
unsafe fn text_of<T: AsRef<str>>(
    win: Win,
    describe: impl FnOnce(&Window) -> Option<T>,
) -> *const c_char {
    static TEXTS: Mutex<Vec<CString>> = Mutex::new(Vec::new());
    let intern = || {
        // SAFETY: the application passes a window.
        let text = describe(&unsafe { ours(win) }?.window)?;
        let mut texts = lock(&TEXTS);
        if let Some(kept) = texts.iter().find(|kept| kept.as_bytes() == text.as_ref().as_bytes()) {
            return Some(kept.as_ptr());
        }
        texts.push(CString::new(text.as_ref()).ok()?);
        Some(texts.last()?.as_ptr())
    };
    contain(|| Ok(intern())).ok().flatten().unwrap_or(ptr::null())
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rsrdma_win_path(win: Win, rank: c_int) -> *const c_char {
    // SAFETY: the application passes a window.
    unsafe { text_of(win, |window| window.path(peer(rank)).ok()) }
}

/// For `rsrdma info`. It is not in the header.
#[unsafe(no_mangle)]
unsafe extern "C" fn rsrdma_win_protocols(win: Win, rank: c_int) -> *const c_char {
    // SAFETY: the application passes a window.
    unsafe { text_of(win, |window| window.protocols(peer(rank)).ok()) }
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
                let uncached = Uncached::default();
                let handles = General::new(&uncached, (rank, displacement, count, datatype))?;
                let call = Call::Put { origin: handles.buffer(origin, origin_count, origin_type)? };
                module.window.issue(call, handles.target, notifying(index)?)?;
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
                let uncached = Uncached::default();
                let handles = General::new(&uncached, (rank, displacement, count, datatype))?;
                let origin = handles.buffer(origin, origin_count, origin_type)?;
                module.window.issue(
                    Call::Accumulate { origin, op },
                    handles.target,
                    notifying(index)?,
                )?;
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
