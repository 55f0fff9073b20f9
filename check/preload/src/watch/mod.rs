//! Sees the program's loads and stores, on x86-64.
//!
//! A watched page is closed by `mprotect`. The fault of the program's access tells its address and its instruction,
//! which is then single-stepped with the page open. MPI and the engine are lent a page that they fault on.
//!
//! Protection belongs to the process, so one rule keeps threads from being missed: **while a page is open for a step
//! or a loan, no other thread runs the program's code.** Those that do are paused by a signal. Those in MPI or in a
//! system call [`settle`] before they return.
//!
//! | Module | Job |
//! |---|---|
//! | `pages`, `budget` | which pages are closed, and for how many faults |
//! | `faults`, `instruction` | the handlers of a fault and of a step; what an instruction touches |
//! | `system_calls`, `signals` | hiding all this from the program: the kernel would fail with `EFAULT`, and handlers are its own |
//! | `raw` | the assembly |

mod budget;
mod faults;
mod instruction;
mod pages;
mod raw;
mod signals;
mod system_calls;

use std::{
    ops::Range,
    sync::{
        OnceLock,
        atomic::{AtomicBool, AtomicI32, AtomicU64, AtomicUsize, Ordering::SeqCst},
    },
};

pub use self::{
    budget::allowance_for_windows,
    pages::{Buffer, forget, has_missed_windows, is_watched, settle, watch_windows},
    system_calls::set_neighbours,
};
use crate::{job, thread::Thread};

pub const PAGE: usize = 4096;

/// Handlers name sites and run the program's own handlers. Only the pages that they touch cost memory.
const SIGNAL_STACK: usize = 2 << 20;

/// The watcher's part of a [`Thread`].
#[derive(Default)]
pub struct ThreadState {
    id: AtomicI32,
    /// Its lowest address. A closed stack could not take a signal's frame.
    signal_stack: AtomicUsize,
    /// The `stack_t` that the program believes it has set.
    programs_stack: [AtomicUsize; 3],
    /// Its control block and its thread-local data, which the kernel and the handlers need.
    own_data: [AtomicUsize; 2],
    is_stepping: AtomicBool,
    is_in_system_call: AtomicBool,
    /// Whether a signal of ours has arrived.
    was_interrupted: AtomicBool,
    /// The addresses that its system call uses.
    pins: [[AtomicUsize; 2]; 4],
    /// The number of changes to the pages when it last faulted on none of them.
    retried_at: AtomicU64,
}

fn load_range([start, end]: &[AtomicUsize; 2]) -> Range<usize> {
    start.load(SeqCst)..end.load(SeqCst)
}

fn store_range([start, end]: &[AtomicUsize; 2], range: Range<usize>) {
    start.store(range.start, SeqCst);
    end.store(range.end, SeqCst);
}

static STARTED: OnceLock<Result<(), &'static str>> = OnceLock::new();

/// Why nothing can be watched, if so. The first call installs the handlers.
pub fn obstacle() -> Option<&'static str> {
    let start = || {
        if job::effort() == 0 {
            return Err("the effort is 0");
        }
        if !pages::can_probe() || !system_calls::divert(true) {
            return Err("that needs Linux 5.14, and no emulator or Valgrind");
        }
        pages::prepare();
        signals::install();
        system_calls::set_diverting(true);
        Ok(())
    };
    STARTED.get_or_init(start).err()
}

/// Readies the calling thread.
pub fn adopt(thread: &Thread) {
    if obstacle().is_some() || !system_calls::is_diverting() {
        return;
    }
    let state = &thread.watch;
    state.id.store(raw::system_call(libc::SYS_gettid, []) as i32, SeqCst);
    let mut len = 2 * PAGE;
    rsrdma_abi::loader::find_map::<()>(|object| {
        len += object.thread_local_bytes();
        None
    });
    let control_block = raw::thread_pointer();
    store_range(&state.own_data, control_block - len..control_block + PAGE);
    if state.signal_stack.load(SeqCst) == 0 {
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE | libc::MAP_STACK;
        let access = (libc::PROT_READ | libc::PROT_WRITE) as usize;
        let start =
            raw::system_call(libc::SYS_mmap, [0, SIGNAL_STACK, access, flags as usize, usize::MAX]);
        assert!(start > 0, "there is no memory for a signal stack");
        raw::system_call(libc::SYS_mprotect, [start as usize, PAGE, 0]);
        state.signal_stack.store(start as usize, SeqCst);
    }
    let ours = [state.signal_stack.load(SeqCst), 0, SIGNAL_STACK];
    raw::system_call(
        libc::SYS_sigaltstack,
        [raw::address(&ours), raw::address(&state.programs_stack)],
    );
    signals::unblock();
    system_calls::divert(true);
}

/// The calling thread is ending, and another may get its signal stack.
pub fn abandon(thread: &Thread) {
    if thread.watch.signal_stack.load(SeqCst) != 0 {
        system_calls::divert(false);
        raw::system_call(libc::SYS_sigaltstack, [raw::address(&[0, libc::SS_DISABLE as usize, 0])]);
        thread.watch.is_in_system_call.store(false, SeqCst);
        pages::unpin(thread);
    }
}

/// Opens all pages for good.
pub fn stop() {
    forget(0..usize::MAX);
    system_calls::set_diverting(false);
}
