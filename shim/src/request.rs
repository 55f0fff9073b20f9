//! The requests of `MPI_Rput` and its kin.
//!
//! An operation that is over when its call returns gets a request that is complete. Any other
//! gets a generalized request, which the engine knows by the address of its state.

use std::{
    ffi::{c_int, c_void},
    ptr,
    sync::{
        Arc,
        atomic::{AtomicI32, Ordering},
    },
};

use osc_rdma::{Engine, Error, RequestId, Window, btl::Posted};
use rsrdma_abi::{Library, Request, SUCCESS, Status, Win};
use rsrdma_check_layer::checker;

use crate::{
    face::{constants, face, library},
    fault::{Fault, check, errors_are_fatal},
};

/// A generalized request that is not complete, and the error class that it will give.
struct Waiting {
    request: Request,
    class: Arc<AtomicI32>,
    /// Whether an error on its window ends the job.
    window_is_strict: bool,
}

/// A request that completes when the operations issued to `rank` so far are locally complete.
///
/// # Safety
/// `win` must be the handle of `window`.
#[inline]
pub unsafe fn watch(win: Win, window: &Window, rank: usize) -> Result<Request, Fault> {
    match window.watch(rank, None)? {
        Posted::Done => finished(),
        // SAFETY: the caller's promise.
        Posted::Pending => unsafe { watch_pending(win, window, rank) },
    }
}

/// A request that is complete.
pub fn finished() -> Result<Request, Fault> {
    extern "C" fn free_nothing(_: *mut c_void) -> c_int {
        SUCCESS
    }
    static CLASS: AtomicI32 = AtomicI32::new(SUCCESS);
    // The checker tells requests apart by their handles.
    if let Some(request) = face().finished_request().filter(|_| checker().is_none()) {
        return Ok(request);
    }
    let (calls, state, mut request) = (&library().calls, CLASS.as_ptr().cast(), Request::UNSET);
    // SAFETY: the callbacks take that state.
    unsafe {
        check(
            "MPI_Grequest_start",
            (calls.grequest_start)(query, free_nothing, cancel, state, &mut request),
        )?;
        check("MPI_Grequest_complete", (calls.grequest_complete)(request)).map(|()| request)
    }
}

#[inline(never)]
unsafe fn watch_pending(win: Win, window: &Window, rank: usize) -> Result<Request, Fault> {
    // SAFETY: the caller's promise.
    let (request, id) = unsafe { start(win) }?;
    match window.watch(rank, Some(id)) {
        Ok(Posted::Pending) => {}
        // SAFETY: the engine has not taken the request, since another thread's progress was quicker.
        outcome => unsafe { complete(id, outcome.map(drop)) },
    }
    Ok(request)
}

/// A request that waits for [`complete`].
///
/// # Safety
/// `win` must be a window.
#[inline]
pub unsafe fn start(win: Win) -> Result<(Request, RequestId), Fault> {
    let class = Arc::new(AtomicI32::new(SUCCESS));
    let (state, mut request) = (Arc::into_raw(class.clone()).cast_mut().cast(), Request::UNSET);
    // SAFETY: the callbacks take that state.
    let started =
        unsafe { (library().calls.grequest_start)(query, free, cancel, state, &mut request) };
    check("MPI_Grequest_start", started)?;
    // SAFETY: the caller's promise.
    let window_is_strict = unsafe { errors_are_fatal(library().calls.win_get_errhandler, win) };
    let waiting = Box::into_raw(Box::new(Waiting { request, class, window_is_strict }));
    Ok((request, RequestId(waiting.expose_provenance() as u64)))
}

/// Completes the requests whose operations have ended, and counts them.
#[inline]
pub fn complete_finished(engine: &Engine) -> usize {
    let finished = std::iter::from_fn(|| engine.finished_request());
    // SAFETY: the engine gives each request back once.
    finished.map(|(id, outcome)| unsafe { complete(id, outcome) }).count()
}

/// # Safety
/// `id` must be one that [`start`] made, and not be completed again.
#[inline(never)]
pub unsafe fn complete(id: RequestId, outcome: Result<(), Error>) {
    // SAFETY: the caller's promise.
    let waiting =
        unsafe { Box::<Waiting>::from_raw(ptr::with_exposed_provenance_mut(id.0 as usize)) };
    if let Err(error) = outcome {
        waiting.class.store(raise(error.into(), waiting.window_is_strict), Ordering::Release);
    }
    // SAFETY: MPI keeps a generalized request until this call, even if the application frees it.
    unsafe { (library().calls.grequest_complete)(waiting.request) };
}

/// MPI hands the error of a generalized request to a communicator's handler. Where that would end a job whose
/// window survives errors, we leave it to the window's next synchronisation, which gives the same error in any case.
#[cold]
fn raise(fault: Fault, window_is_strict: bool) -> c_int {
    let Library { abi, calls, handles, .. } = library();
    // SAFETY: both are communicators while there is a world.
    let is_strict = |comm| unsafe { errors_are_fatal(calls.comm_get_errhandler, comm) };
    let is_fatal = !library().has_world()
        || is_strict(handles.comm_world)
        || abi.raises_on_self && is_strict(handles.comm_self);
    if is_fatal && !window_is_strict {
        return SUCCESS;
    }
    fault.announce("a request failed", is_fatal)
}

unsafe extern "C" fn query(state: *mut c_void, status: *mut Status) -> c_int {
    // SAFETY: `state` lives until `free`, and MPI passes a place for the status.
    unsafe {
        let error = (*state.cast::<AtomicI32>()).load(Ordering::Acquire);
        library().abi.write_empty_status(status, error);
        error
    }
}

unsafe extern "C" fn free(state: *mut c_void) -> c_int {
    // SAFETY: this is the reference that `start` gave to MPI, which calls us once.
    drop(unsafe { Arc::from_raw(state.cast::<AtomicI32>()) });
    SUCCESS
}

/// MPI does not let a one-sided operation be cancelled.
extern "C" fn cancel(_state: *mut c_void, _is_complete: c_int) -> c_int {
    constants().err_unsupported_operation
}
