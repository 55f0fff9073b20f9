//! The way in from `include/rsrdma.h`. Applications call its functions directly, with any window.

use std::{
    ffi::{CStr, CString, c_char, c_int},
    ptr,
    sync::{Mutex, atomic::Ordering::Relaxed},
};

use osc_rdma::Window;

use rsrdma_profile::record::Outcome;

use super::{MODULE_OFFSET, Module, module, our_head, peer, serve};
use crate::{
    datatype,
    fault::{Fault, contain},
    ompi::{
        library,
        mpi::{self, Datatype, Op, Win},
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
pub(super) unsafe fn extend(
    win: Win,
    call: &'static str,
    body: impl FnOnce(&Module) -> Result<(), Fault>,
) -> c_int {
    // SAFETY: the caller's promise.
    unsafe { extend_as(win, call, Outcome::Other, body) }
}

/// As [`extend`], for a call that the profile counts as `outcome`.
#[inline]
pub(super) unsafe fn extend_as(
    win: Win,
    call: &'static str,
    outcome: Outcome,
    body: impl FnOnce(&Module) -> Result<(), Fault>,
) -> c_int {
    // SAFETY: `win` is a window, and is served only if it is ours.
    unsafe {
        let Some(module) = ours(win) else { return mpi::ERR_UNSUPPORTED_OPERATION };
        let code = super::timed(&module.profiled, win, call, outcome, || serve(win, call, body));
        if code != mpi::SUCCESS {
            (library().calls.win_call_errhandler)(win, code);
        }
        code
    }
}

/// The place that the application has named for an answer.
pub(super) fn place<T>(pointer: Option<&mut T>) -> Result<&mut T, Fault> {
    pointer.ok_or_else(|| Fault::new(mpi::ERR_ARG, "the place for the answer is NULL"))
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

/// The handle of the predefined datatype with this name, or null. The standard ABI has its own for those.
#[unsafe(no_mangle)]
unsafe extern "C" fn rsrdma_named_datatype(name: *const c_char) -> Datatype {
    // SAFETY: the header passes a string.
    let found = contain(|| Ok(datatype::by_name(unsafe { CStr::from_ptr(name) })));
    found.ok().flatten().unwrap_or(Datatype::UNSET)
}

/// As `rsrdma_named_datatype`, for an operation such as "sum".
#[unsafe(no_mangle)]
unsafe extern "C" fn rsrdma_named_op(name: *const c_char) -> Op {
    // SAFETY: the header passes a string.
    let name = unsafe { CStr::from_ptr(name) }.to_string_lossy();
    let found = contain(|| Ok(library().object(&format!("ompi_mpi_op_{name}"))));
    found.ok().flatten().map_or(Op::UNSET, Op)
}
