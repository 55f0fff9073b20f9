//! The calls in which the program waits. While the engine runs they poll it, as loops over MPI's tests.
//!
//! That completes our requests, and serves peers sooner than the progress thread, which has to be woken. The
//! other blocking calls leave it to that thread or to the `progress_hook`: a nonblocking reduction might round differently.

use std::{
    ffi::{c_int, c_void},
    ptr,
    sync::{
        Mutex,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    thread,
};

use rsrdma_abi::{Comm, Count, Datatype, Request, SUCCESS, Status, do_not_copy};
use rsrdma_shim::{
    library, lock,
    process::{before_traffic, progress},
};

use crate::{
    export::{Lazy, exports, original as find_original},
    face::{IS_POLLING, preloaded},
};

/// A wait that has taken this many turns gives its core away now and then, as those of the engine do.
const YIELD_AFTER: u32 = 1024;
const TURNS_PER_YIELD: u32 = 8;

/// Repeats `test`, which sets its argument to anything but zero once the wait is over.
fn poll(mut test: impl FnMut(*mut c_int) -> c_int) -> c_int {
    let mut turns = 0_u32;
    loop {
        let mut is_over = 0;
        let code = test(&mut is_over);
        if code != SUCCESS || is_over != 0 {
            return code;
        }
        progress();
        turns = turns.checked_add(1).unwrap_or(YIELD_AFTER);
        if turns >= YIELD_AFTER && turns.is_multiple_of(TURNS_PER_YIELD) {
            thread::yield_now();
        }
    }
}

/// Polls until the request that `start` makes is complete.
unsafe fn complete(status: *mut Status, start: impl FnOnce(*mut Request) -> c_int) -> c_int {
    let (test, mut request) = (preloaded().calls.test, Request::UNSET);
    match start(&mut request) {
        // SAFETY: the caller passes the program's place for a status.
        SUCCESS => poll(|is_over| unsafe { test(&mut request, is_over, status) }),
        error => error,
    }
}

#[inline]
fn is_polling() -> bool {
    IS_POLLING.load(Relaxed)
}

/// The communicators whose barriers poll.
static POLLED: Mutex<Vec<Comm>> = Mutex::new(Vec::new());
static HAS_POLLED: AtomicBool = AtomicBool::new(false);

/// Turns every later barrier on a communicator into a nonblocking one, which is a little slower.
///
/// # Safety
/// All its ranks must do so within one collective call on it, since the two kinds of barrier do not match.
pub unsafe fn poll_in_barriers_of(comm: Comm) {
    extern "C" fn forget(_: usize, _: c_int, value: *mut c_void, _: *mut c_void) -> c_int {
        lock(&POLLED).retain(|comm| comm.0 != value.addr());
        SUCCESS
    }
    if lock(&POLLED).contains(&comm) {
        return;
    }
    let (calls, mut key) = (&library().calls, 0);
    // SAFETY: the caller passes a communicator. Its attribute keeps the key, and goes before its handle is reused.
    unsafe {
        (calls.comm_create_keyval)(do_not_copy, forget, &mut key, ptr::null_mut());
        (calls.comm_set_attr)(comm, key, ptr::without_provenance_mut(comm.0));
        (calls.comm_free_keyval)(&mut key);
    }
    lock(&POLLED).push(comm);
    HAS_POLLED.store(true, Relaxed);
}

macro_rules! receives {
    ($($name:ident = $nonblocking:literal, $count:ty;)*) => {
        exports! {$(
            $name(buffer: usize, count: $count, datatype: Datatype, source: c_int, tag: c_int, comm: Comm, status: *mut Status) |original| {
                type Start = unsafe extern "C" fn(usize, $count, Datatype, c_int, c_int, Comm, *mut Request) -> c_int;
                static START: Lazy = Lazy::new();
                before_traffic();
                // Some libraries give a nonblocking receive from nobody another status.
                if !is_polling() || source == library().abi.constants.proc_null {
                    return original(buffer, count, datatype, source, tag, comm, status);
                }
                let start = START.get::<Start>(|| find_original($nonblocking));
                complete(status, |request| start(buffer, count, datatype, source, tag, comm, request))
            };
        )*}
    };
}

receives! {
    Recv = "PMPI_Irecv", c_int;
    Recv_c = "PMPI_Irecv_c", Count;
}

/// Exports the calls that a program polls with.
macro_rules! tests {
    ($($name:ident($($argument:ident)*))*) => {
        exports! {$(
            $name($($argument: usize),*) |original| {
                progress();
                original($($argument),*)
            };
        )*}
    };
}

tests! {
    Test(a b c) Testall(a b c d) Testany(a b c d e) Testsome(a b c d e) Iprobe(a b c d e) Improbe(a b c d e f)
    Request_get_status(a b c) Request_get_status_all(a b c d) Request_get_status_any(a b c d e)
    Request_get_status_some(a b c d e)
}

exports! {
    Barrier(comm: Comm) |original| {
        before_traffic();
        if !HAS_POLLED.load(Relaxed) || !lock(&POLLED).contains(&Comm(library().abi.handle(comm.0))) {
            return original(comm);
        }
        complete(preloaded().no_status(), |request| (preloaded().calls.ibarrier)(comm, request))
    };

    Probe(source: c_int, tag: c_int, comm: Comm, status: *mut Status) |original| match is_polling() {
        true => poll(|is_over| (preloaded().calls.iprobe)(source, tag, comm, is_over, status)),
        false => original(source, tag, comm, status),
    };

    Wait(request: *mut Request, status: *mut Status) |original| match is_polling() {
        true => poll(|is_over| (preloaded().calls.test)(request, is_over, status)),
        false => original(request, status),
    };

    Waitall(count: c_int, requests: *mut Request, statuses: *mut Status) |original| match is_polling() {
        true => poll(|is_over| (preloaded().calls.test_all)(count, requests, is_over, statuses)),
        false => original(count, requests, statuses),
    };

    Waitany(count: c_int, requests: *mut Request, index: *mut c_int, status: *mut Status) |original| match is_polling() {
        true => poll(|is_over| (preloaded().calls.test_any)(count, requests, index, is_over, status)),
        false => original(count, requests, index, status),
    };

    Waitsome(count: c_int, requests: *mut Request, done: *mut c_int, indices: *mut c_int, statuses: *mut Status) |original| {
        if !is_polling() || done.is_null() || count == 0 {
            return original(count, requests, done, indices, statuses);
        }
        poll(|is_over| {
            let code = (preloaded().calls.test_some)(count, requests, done, indices, statuses);
            is_over.write(done.read());
            code
        })
    };
}
