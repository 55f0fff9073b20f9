//! The requests whose completion orders something, and the calls that start and complete requests.

use std::{
    ffi::c_int,
    slice,
    sync::{
        LazyLock, Mutex,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

use rsrdma_abi::{SUCCESS, Status};
use rsrdma_check_layer::WindowId;
use rustc_hash::FxHashMap;

use super::{
    Call, exports,
    transfers::{Receive, Send},
};
use crate::{
    context::Context,
    lock,
    mpi::{library, no_status},
    peers::{
        cells,
        exchange::{self, Plan},
    },
    rank,
};

#[derive(Clone)]
pub enum Request {
    /// Only a persistent or a synchronous one.
    Send(Send),
    Receive(Receive),
    Collective(Plan),
    /// By its window, its target and its number.
    Operation((WindowId, usize), u64),
}

#[derive(Clone)]
struct Entry {
    request: Request,
    is_persistent: bool,
    /// Its place among those that were started, while it is active.
    started: Option<u64>,
}

/// A library may give one handle to all requests that are complete at once, so each has a list.
static ENTRIES: LazyLock<Mutex<FxHashMap<usize, Vec<Entry>>>> = LazyLock::new(Mutex::default);
static STARTED: AtomicU64 = AtomicU64::new(0);

/// Keeps the request that a call has put into its last argument.
pub unsafe fn add(call: &Call, request: Request, is_persistent: bool) {
    let started = (!is_persistent).then(|| STARTED.fetch_add(1, Relaxed));
    // SAFETY: see the module.
    let handle = unsafe { call.handle_at(call.len - 1) };
    lock(&ENTRIES).entry(handle).or_default().push(Entry { request, is_persistent, started });
}

/// See [`Receive::finish`]. `posted` is its place among the requests. A blocking one follows them all.
pub unsafe fn finish_receive(
    receive: &Receive,
    call: &Call,
    status: *const Status,
    is_taken: bool,
    posted: Option<u64>,
) {
    let count_earlier = |is_wanted: &dyn Fn(&Receive) -> bool| {
        count_receives(posted.unwrap_or(u64::MAX), is_wanted)
    };
    // SAFETY: the caller's promise.
    unsafe { receive.finish(call.thread, status, is_taken, posted.is_some(), count_earlier) }
}

/// How many receives of some kind were started before this place, and are still active.
fn count_receives(before: u64, is_wanted: impl Fn(&Receive) -> bool) -> usize {
    let is_earlier = |entry: &&Entry| entry.started.is_some_and(|started| started < before);
    let entries = lock(&ENTRIES);
    let earlier = entries.values().flatten().filter(is_earlier);
    earlier
        .filter(|entry| matches!(&entry.request, Request::Receive(receive) if is_wanted(receive)))
        .count()
}

/// The handles of a call on one request, or on a count and an array.
unsafe fn handles(call: &Call, is_single: bool) -> Vec<usize> {
    let (count, array) =
        if is_single { (1, call.pointer::<u8>(0)) } else { (call.int(0), call.pointer(1)) };
    let count = if array.is_null() { 0 } else { count.max(0) as usize };
    // SAFETY: see the module.
    (0..count).map(|index| unsafe { library().abi.read_handle(array, index) }).collect()
}

unsafe fn start(call: &mut Call) -> c_int {
    // SAFETY: see the module.
    for handle in unsafe { handles(call, call.len == 1) } {
        let request =
            lock(&ENTRIES).get_mut(&handle).and_then(|entries| entries.first_mut()).map(|entry| {
                entry.started = Some(STARTED.fetch_add(1, Relaxed));
                entry.request.clone()
            });
        match request {
            Some(Request::Send(send)) => send.start(call.thread),
            Some(Request::Receive(_)) => cells::note_receive(call.thread),
            Some(Request::Collective(plan)) => {
                exchange::release(call.thread, &plan.to, plan.channel)
            }
            _ => {}
        }
    }
    call.run()
}

unsafe fn free(call: &mut Call) -> c_int {
    // SAFETY: see the module.
    unsafe { handles(call, true) }.iter().for_each(|handle| drop(lock(&ENTRIES).remove(handle)));
    call.run()
}

/// Which of `count` requests a successful call has completed, each with the index of its status.
unsafe fn completed(call: &Call, count: usize) -> Vec<(usize, usize)> {
    // SAFETY: see the module. `MPI_UNDEFINED` is negative.
    unsafe {
        let int = |index| call.pointer::<c_int>(index).read();
        let all = || (0..count).map(|index| (index, index)).collect();
        let any = || Vec::from_iter(usize::try_from(int(2)).ok().map(|index| (index, 0)));
        match call.name {
            "MPI_Wait" | "MPI_Waitall" => all(),
            "MPI_Test" | "MPI_Request_get_status" if int(1) != 0 => all(),
            "MPI_Testall" if int(2) != 0 => all(),
            "MPI_Waitany" => any(),
            "MPI_Testany" if int(3) != 0 => any(),
            "MPI_Waitsome" | "MPI_Testsome" if int(2) > 0 => {
                let indices = slice::from_raw_parts(call.pointer::<c_int>(3), int(2) as usize);
                indices.iter().map(|&index| index as usize).zip(0..).collect()
            }
            _ => Vec::new(),
        }
    }
}

unsafe fn complete(call: &mut Call) -> c_int {
    // SAFETY: see the module.
    let handles = unsafe {
        match call.name {
            "MPI_Request_get_status" => vec![library().abi.handle(call.arguments[0])],
            name => handles(call, matches!(name, "MPI_Wait" | "MPI_Test")),
        }
    };
    // They leave the table first: once MPI has freed a handle, another thread may get it.
    let mut taken: Vec<_> = {
        let entries = &mut *lock(&ENTRIES);
        handles.iter().map(|handle| entries.remove(handle).unwrap_or_default()).collect()
    };
    let (last, status_len) = (call.len - 1, library().abi.status_len);
    let mut own = Vec::new();
    if call.arguments[last] == no_status() && taken.iter().any(|entries| !entries.is_empty()) {
        own.resize(handles.len(), Status::default());
        call.arguments[last] = own.as_mut_ptr().expose_provenance();
    }
    let code = call.run();
    let completed = match code {
        // SAFETY: see the module.
        SUCCESS => unsafe { completed(call, handles.len()) },
        _ => Vec::new(),
    };
    Context::update(|context| context.is_idle = completed.is_empty());
    let mut finished = Vec::new();
    for (index, status) in completed {
        finished.extend(
            taken[index]
                .iter()
                .filter_map(|entry| Some((entry.started?, entry.request.clone(), status))),
        );
        taken[index].retain_mut(|entry| {
            entry.started = None;
            entry.is_persistent
        });
    }
    // After an error it is not known which handles are left.
    let kept = handles
        .into_iter()
        .zip(taken)
        .filter(|(_, entries)| !entries.is_empty() && code == SUCCESS);
    lock(&ENTRIES).extend(kept);
    finished.sort_by_key(|&(started, ..)| started);
    for (started, request, status) in finished {
        match request {
            Request::Send(send) => send.finish(call.thread),
            // SAFETY: the library has filled that status in.
            Request::Receive(receive) => unsafe {
                let status = call.pointer::<c_int>(last).add(status * status_len).cast();
                finish_receive(&receive, call, status, true, Some(started));
            },
            Request::Collective(plan) => {
                exchange::acquire(call.thread, &plan.from, plan.channel, call.name)
            }
            Request::Operation(target, number) => {
                let word =
                    rank::with(|rank| rank.complete_request(call.thread, target, number)).flatten();
                cells::acquire(call.thread, word.as_slice());
            }
        }
    }
    code
}

exports! {
    start => 1: Start, 2: Startall;
    free => 1: Request_free;
    complete => 2: Wait, 3: Test Waitall Request_get_status, 4: Testall Waitany, 5: Testany Waitsome Testsome;
}
