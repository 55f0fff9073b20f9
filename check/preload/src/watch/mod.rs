//! Sees the program's loads and stores, on x86-64.
//!
//! A watched page is closed by `mprotect`. The fault of the program's access tells its address and its instruction,
//! which is then single-stepped with the page open. MPI and the engine are lent a page that they fault on.
//!
//! Protection belongs to the process, so one rule keeps threads from being missed: **while a page is open for a step
//! or a loan, no other thread runs the program's code.** Those that do are paused by a signal. Those in MPI or in a
//! system call [`settle`](pages::settle) before they return.
//!
//! | Module | Job |
//! |---|---|
//! | `faults`, `instruction` | the handlers of a fault and of a step; what an instruction touches |
//! | `system_calls`, `shortcuts`, `signals` | hiding all this from the program: the kernel would fail with `EFAULT`, and handlers are its own |

mod faults;
mod instruction;
mod shortcuts;
mod signals;
mod system_calls;

use std::{
    ffi::c_int,
    sync::{OnceLock, atomic::Ordering::SeqCst},
};

use libc::{SIGSEGV, SIGTRAP, siginfo_t, ucontext_t};

pub use self::system_calls::set_neighbours;
use crate::{
    pages::{self, PAGE, SIGNAL_STACK, dispatch, raw, store_range},
    thread::Thread,
};

static STARTED: OnceLock<Result<(), &'static str>> = OnceLock::new();

/// Why nothing can be watched, if so. The first call installs the handlers.
pub fn obstacle() -> Option<&'static str> {
    let start = || {
        if pages::effort() == 0 {
            return Err("the effort is 0");
        }
        if !pages::can_probe() || !dispatch::divert(true) {
            return Err("that needs Linux 5.14, and no emulator or Valgrind");
        }
        pages::prepare();
        signals::install(handle);
        shortcuts::start();
        dispatch::set_diverting(true);
        Ok(())
    };
    STARTED.get_or_init(start).err()
}

/// A cancelled thread unwinds through here.
unsafe extern "C-unwind" fn handle(signal: c_int, info: *mut siginfo_t, context: *mut ucontext_t) {
    // SAFETY: the kernel passes both records, and each thread has its own `errno`.
    unsafe {
        let errno = libc::__errno_location().read();
        let was_ours = match signal {
            SIGSEGV => faults::handle_fault(&*info, &mut *context),
            SIGTRAP => faults::handle_trap(&*info, &mut *context),
            _ => system_calls::handle(&*info, &mut *context),
        };
        libc::__errno_location().write(errno);
        if !was_ours {
            signals::forward(signal, info, context);
        }
    }
}

/// Readies the calling thread.
pub fn adopt(thread: &Thread) {
    if obstacle().is_some() || !dispatch::is_diverting() {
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
    dispatch::divert(true);
}

/// The calling thread is ending. It stays diverted and keeps its signal stack: the C library will block all signals,
/// and then call hooks of MPI that may touch a closed page.
pub fn abandon(thread: &Thread) {
    thread.watch.is_in_system_call.store(false, SeqCst);
    pages::unpin(thread);
}

/// Whether the last thread that had this record is gone, so that another may get its signal stack.
pub fn has_ended(thread: &Thread) -> bool {
    let (process, id) = (raw::system_call(libc::SYS_getpid, []), thread.watch.id.load(SeqCst));
    id == 0 || raw::system_call(libc::SYS_tgkill, [process as usize, id as usize, 0]) != 0
}

/// Opens all pages for good.
pub fn stop() {
    pages::forget(0..usize::MAX);
    dispatch::set_diverting(false);
}
