//! Learns when the program drops, moves or replaces pages of shareable memory that stands in for `malloc`'s:
//! from the face, or else from UCX's memory hooks.

use std::{
    ffi::{c_int, c_void},
    ops::Range,
    sync::{
        Mutex,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use crate::{exposed, face::face, mutex::lock, ucx};

enum State {
    Stopped,
    Unavailable,
    Face,
    Ucx { _handler: ucx::Handler },
}

static STATE: Mutex<State> = Mutex::new(State::Stopped);

/// Saves taking that lock for each allocation.
static IS_WATCHING: AtomicBool = AtomicBool::new(false);

/// Starts watching if need be. False if the process has no hooks that work.
///
/// It is put off until there is something to watch, by when the library has set up its own hooks.
pub(crate) fn start() -> bool {
    IS_WATCHING.load(Relaxed) || {
        let mut state = lock(&STATE);
        if matches!(*state, State::Stopped) {
            *state = install();
        }
        let is_watching = !matches!(*state, State::Unavailable);
        IS_WATCHING.store(is_watching, Relaxed);
        is_watching
    }
}

pub(crate) fn stop() {
    IS_WATCHING.store(false, Relaxed);
    if let State::Face = std::mem::replace(&mut *lock(&STATE), State::Stopped) {
        face().unwatch_pages();
    }
}

fn install() -> State {
    if face().watch_pages() {
        return State::Face;
    }
    let events = ucx::MADVISE | ucx::MMAP | ucx::MUNMAP | ucx::MREMAP;
    match ucx::Handler::set(events, ucx::BEFORE_THE_CALL, ucx_handler) {
        Some(_handler) => State::Ucx { _handler },
        None => {
            tracing::info!("MPI_Alloc_mem gets private memory: the process has no memory hooks");
            State::Unavailable
        }
    }
}

/// What is about to happen to some pages.
#[derive(Clone, Copy)]
pub enum Change {
    /// `madvise`, with an advice that gives up their contents.
    Drop,
    /// `mremap`.
    Move,
    /// `munmap`, or `mmap` with `MAP_FIXED`.
    Replace,
}

/// Whether a change to these pages has to be prepared. It neither waits nor allocates.
pub fn is_watched(start: *const c_void, len: usize) -> bool {
    btl_sm::stands_in_for_malloc(addresses(start, len))
}

impl Change {
    /// Makes shareable pages among these take the change as private ones would. It may run inside `malloc`.
    ///
    /// # Safety
    /// The program must be about to make this change.
    pub unsafe fn prepare(self, start: *const c_void, len: usize) {
        if !is_watched(start, len) {
            return;
        }
        let addresses = addresses(start, len);
        // SAFETY: the caller's promise.
        unsafe {
            match self {
                Self::Drop => btl_sm::zero_dropped_pages(addresses),
                Self::Replace => exposed::note_remap(&addresses),
                Self::Move => {
                    exposed::note_remap(&addresses);
                    btl_sm::unshare_pages(addresses);
                }
            }
        }
    }
}

extern "C" fn ucx_handler(kind: c_int, event: *const c_void, _: *mut c_void) {
    // SAFETY: UCX passes the event of that kind, before the call.
    unsafe {
        let call = event.cast::<ucx::Call>();
        let change = match kind {
            ucx::MADVISE if (*call).ints[0] == libc::MADV_DONTNEED => Change::Drop,
            ucx::MREMAP => Change::Move,
            ucx::MMAP if (*call).ints[1] & libc::MAP_FIXED != 0 => Change::Replace,
            ucx::MUNMAP => Change::Replace,
            _ => return,
        };
        change.prepare((*call).start, (*call).len);
    }
}

fn addresses(start: *const c_void, len: usize) -> Range<usize> {
    start.addr()..start.addr().saturating_add(len)
}
