//! Has the library poll the engine in all its blocking calls, if it takes a hook: MPICH from 4.3, its children, and Open MPI.
//!
//! The hook slows messages within a host. So it starts with the first window across hosts, where waking the progress
//! thread would double the time of an operation.

use std::{
    ffi::{c_int, c_void},
    ptr,
    sync::atomic::{AtomicU8, Ordering::Relaxed},
};

use rsrdma_shim::{library, process::progress};

const ABSENT: u8 = 0;
const WANTED: u8 = 1;
/// MPICH keeps a hook until the hook says that it is done.
const LEAVING: u8 = 2;

static STATE: AtomicU8 = AtomicU8::new(ABSENT);

type AsyncStart =
    unsafe extern "C" fn(extern "C" fn(*mut c_void) -> c_int, *mut c_void, c_int) -> c_int;
type OpalRegister = unsafe extern "C" fn(extern "C" fn() -> c_int) -> c_int;

const MPIX_STREAM_NULL: c_int = 0x3c00_0000;
const MPIX_ASYNC_NOPROGRESS: c_int = 0;
const MPIX_ASYNC_DONE: c_int = 1;

extern "C" fn in_mpich(_: *mut c_void) -> c_int {
    if STATE.load(Relaxed) == LEAVING
        && STATE.compare_exchange(LEAVING, ABSENT, Relaxed, Relaxed).is_ok()
    {
        return MPIX_ASYNC_DONE;
    }
    progress();
    MPIX_ASYNC_NOPROGRESS
}

extern "C" fn in_open_mpi() -> c_int {
    progress() as c_int
}

/// Starts the hook unless it runs. False if the library takes none, which is the same on all ranks.
pub fn start() -> bool {
    if STATE.load(Relaxed) == WANTED {
        return true;
    }
    let (library, is_new) = (library(), || STATE.swap(WANTED, Relaxed) == ABSENT);
    // SAFETY: these are the functions' declarations. If one fails, the progress thread serves the peers.
    unsafe {
        if let Ok(register) = library.symbols.function::<OpalRegister>("opal_progress_register") {
            is_new().then(|| register(in_open_mpi));
        } else if let Ok(start) = library.symbols.function::<AsyncStart>("PMPIX_Async_start")
            && ptr::eq(library.abi, &rsrdma_abi::MPICH)
        {
            is_new().then(|| start(in_mpich, ptr::null_mut(), MPIX_STREAM_NULL));
        } else {
            return false;
        }
    }
    true
}

/// Ends the hook, for which MPICH would wait when it finalizes.
pub fn stop() {
    if STATE.compare_exchange(WANTED, LEAVING, Relaxed, Relaxed).is_err() {
        return;
    }
    // SAFETY: this is the function's declaration.
    unsafe {
        if let Ok(unregister) =
            library().symbols.function::<OpalRegister>("opal_progress_unregister")
        {
            unregister(in_open_mpi);
            STATE.store(ABSENT, Relaxed);
        }
    }
}
