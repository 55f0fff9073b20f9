//! The way from the header to a window, and back with an error.

use std::{ffi::c_int, sync::OnceLock};

use rsrdma_abi::{Library, Request, SUCCESS, Win};

use crate::{
    calls::answer_at,
    face::{library, program_abi},
    fault::{Fault, contain},
    window::Window,
};

type FindWindow = unsafe fn(Win) -> Option<&'static Window>;

static FIND_WINDOW: OnceLock<FindWindow> = OnceLock::new();

pub fn find_windows_by(find: FindWindow) {
    FIND_WINDOW.get_or_init(|| find);
}

/// The window with this handle, if it is one of ours.
///
/// # Safety
/// The handle must be a window's or null, and the window must not be freed during `'a`.
#[inline]
pub(super) unsafe fn ours<'a>(win: Win) -> Option<&'a Window> {
    // SAFETY: the caller's promise.
    unsafe { FIND_WINDOW.get()?(Win(library().abi.handle(win.0))) }
}

/// What a function returns for a window that is not ours. A face may not have installed itself yet.
#[cold]
fn not_served() -> c_int {
    let abi = if FIND_WINDOW.get().is_some() {
        Some(program_abi())
    } else {
        Library::find().ok().map(|found| found.abi)
    };
    abi.map_or(c_int::MAX, |abi| abi.constants.err_unsupported_operation)
}

/// Runs the body of a function, and raises any error on its window.
///
/// # Safety
/// As for [`ours`].
#[inline]
pub(super) unsafe fn serve(
    win: Win,
    name: &'static str,
    body: impl FnOnce(&Window) -> Result<(), Fault>,
) -> c_int {
    // SAFETY: the caller's promise.
    unsafe {
        let Some(window) = ours(win) else { return not_served() };
        let Err(fault) = contain(|| body(window)) else { return SUCCESS };
        let class = fault.class();
        (library().calls.win_call_errhandler)(window.handle, fault.raise(name, window.handle));
        class(&program_abi().constants)
    }
}

/// As [`serve`], for a function that the layers see only by its name. It `awaits_peers` or not.
#[inline]
pub(super) unsafe fn serve_other(
    win: Win,
    name: &'static str,
    awaits_peers: bool,
    body: impl FnOnce(&Window) -> Result<(), Fault>,
) -> c_int {
    let through_layers = |window: &Window| {
        let (mut body, mut outcome) = (Some(body), Ok(()));
        let mut once = || outcome = body.take().map_or(Ok(()), |body| body(window));
        window.through_layers(|layers| layers.other(name, awaits_peers, &mut once));
        outcome
    };
    // SAFETY: the caller's promise.
    unsafe { serve(win, name, through_layers) }
}

/// Gives the program the request that `start` makes, unless there is no place for it.
///
/// # Safety
/// `place` must be null, or have room for one of the library's handles.
pub(super) unsafe fn hand_out(
    place: *mut Request,
    start: impl FnOnce() -> Result<Request, Fault>,
) -> Result<(), Fault> {
    // SAFETY: the caller's promise.
    unsafe {
        answer_at(place.cast::<u8>().as_mut())?;
        start().map(|request| library().abi.write_handle(place, 0, request.0))
    }
}
