//! The switch of Linux's syscall user dispatch. No page may close while it is off.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use super::raw;

const PR_SET_SYSCALL_USER_DISPATCH: usize = 59;

/// The kernel reads this at each system call of a diverted thread.
static IS_DIVERTING: AtomicBool = AtomicBool::new(false);

pub fn is_diverting() -> bool {
    IS_DIVERTING.load(SeqCst)
}

pub fn set_diverting(is_on: bool) {
    IS_DIVERTING.store(is_on, SeqCst);
}

/// Subjects the calling thread to [`set_diverting`], or ends that. False if the kernel cannot.
pub fn divert(is_on: bool) -> bool {
    let (code, selector) = (raw::code(), raw::address(&IS_DIVERTING));
    let [mode, start, len, selector] =
        if is_on { [1, code.start, code.len(), selector] } else { [0; _] };
    raw::system_call(libc::SYS_prctl, [PR_SET_SYSCALL_USER_DISPATCH, mode, start, len, selector])
        == 0
}
