//! The requests of `MPI_Rput` and its kin.
//!
//! An operation that is over when its call returns gets Open MPI's ever-complete request. Any other
//! gets a generalized request, which is made after the engine has said that one is needed. By then
//! another thread's progress may have seen the operation end. So the request and the outcome meet in a
//! table, and whichever comes second completes the request, with the table unlocked.

use std::{
    ffi::{c_int, c_void},
    sync::{
        Arc, LazyLock, Mutex,
        atomic::{AtomicI32, AtomicU64, Ordering},
    },
};

use osc_rdma::{Engine, Error, RequestId, Window, btl::Posted};
use rustc_hash::FxHashMap;

use crate::{
    fault::{Fault, check, errors_are_fatal},
    ompi::{
        library,
        mpi::{self, Request, Status, Win},
    },
    process::lock,
};

/// A generalized request that is not complete, and the error class that it will give.
struct Waiting {
    request: Request,
    class: Arc<AtomicI32>,
    /// Whether an error on its window ends the job.
    window_is_strict: bool,
}

enum Arrival {
    Request(Waiting),
    Outcome(Result<(), Error>),
}

static FIRST_ARRIVALS: LazyLock<Mutex<FxHashMap<u64, Arrival>>> = LazyLock::new(Mutex::default);

/// A request that completes when the operations issued to `rank` so far are locally complete.
///
/// # Safety
/// `win` must be the handle of `window`.
pub unsafe fn watch(win: Win, window: &Window, rank: usize) -> Result<Request, Fault> {
    static NEXT_ID: AtomicU64 = AtomicU64::new(0);
    let id = NEXT_ID.fetch_add(1, Ordering::Relaxed);
    if window.watch(rank, RequestId(id))? == Posted::Done {
        return Ok(library().finished_request());
    }
    let class = Arc::new(AtomicI32::new(mpi::SUCCESS));
    let (state, mut request) = (Arc::into_raw(class.clone()).cast_mut().cast(), Request::UNSET);
    // SAFETY: the callbacks take that state.
    let started =
        unsafe { (library().calls.grequest_start)(query, free, cancel, state, &mut request) };
    check("MPI_Grequest_start", started)?;
    // SAFETY: the caller's promise.
    let window_is_strict = unsafe { errors_are_fatal(library().calls.win_get_errhandler, win) };
    meet(id, Arrival::Request(Waiting { request, class, window_is_strict }));
    Ok(request)
}

/// Completes the requests whose operations have ended, and counts them.
#[inline]
pub fn complete_finished(engine: &Engine) -> usize {
    let mut finished = 0;
    while let Some((RequestId(id), outcome)) = engine.finished_request() {
        meet(id, Arrival::Outcome(outcome));
        finished += 1;
    }
    finished
}

#[inline(never)]
fn meet(id: u64, arrival: Arrival) {
    let mut table = lock(&FIRST_ARRIVALS);
    let Some(first) = table.remove(&id) else {
        table.insert(id, arrival);
        return;
    };
    drop(table);
    let ((Arrival::Request(waiting), Arrival::Outcome(outcome))
    | (Arrival::Outcome(outcome), Arrival::Request(waiting))) = (first, arrival)
    else {
        unreachable!("a request is made once, and ends once")
    };
    if let Err(error) = outcome {
        waiting.class.store(raise(error.into(), waiting.window_is_strict), Ordering::Release);
    }
    // SAFETY: Open MPI keeps a generalized request until this call, even if the application frees it.
    unsafe { (library().calls.grequest_complete)(waiting.request) };
}

/// Open MPI hands the error of a generalized request to the handler of `MPI_COMM_WORLD`. Where that
/// would end a job whose window survives errors, we leave it to the window's next synchronisation, which
/// gives the same error in any case.
#[cold]
fn raise(fault: Fault, window_is_strict: bool) -> c_int {
    let (get_handler, world) = (library().calls.comm_get_errhandler, library().handles.comm_world);
    // SAFETY: it is a communicator while it exists.
    let is_fatal = !library().has_world() || unsafe { errors_are_fatal(get_handler, world) };
    if is_fatal && !window_is_strict {
        return mpi::SUCCESS;
    }
    fault.announce("a request failed", is_fatal)
}

unsafe extern "C" fn query(state: *mut c_void, status: *mut Status) -> c_int {
    // SAFETY: `state` lives until `free`, and Open MPI passes a place for the status.
    unsafe {
        let error = (*state.cast::<AtomicI32>()).load(Ordering::Acquire);
        status.write(Status {
            source: mpi::ANY_SOURCE,
            tag: mpi::ANY_TAG,
            error,
            ..Status::default()
        });
        error
    }
}

unsafe extern "C" fn free(state: *mut c_void) -> c_int {
    // SAFETY: this is the reference that `watch` gave to Open MPI, which calls us once.
    drop(unsafe { Arc::from_raw(state.cast::<AtomicI32>()) });
    mpi::SUCCESS
}

/// MPI does not let a one-sided operation be cancelled.
extern "C" fn cancel(_state: *mut c_void, _is_complete: c_int) -> c_int {
    mpi::ERR_UNSUPPORTED_OPERATION
}
