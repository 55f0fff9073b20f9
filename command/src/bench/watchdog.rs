//! Ends a rank that hangs. An alarm does it, because a thread would disturb what is measured.

use std::ffi::c_int;
use std::time::Duration;

use nix::libc;
use nix::sys::signal::{SigHandler, Signal, signal};
use nix::unistd::alarm;

/// Ends the process unless this is called again within `limit`.
pub fn arm(limit: Duration) {
    // SAFETY: the handler calls only functions that are safe in one.
    unsafe { signal(Signal::SIGALRM, SigHandler::Handler(give_up)) }
        .expect("SIGALRM can be caught");
    alarm::set(limit.as_secs().try_into().unwrap_or(u32::MAX));
}

pub fn disarm() {
    alarm::cancel();
}

extern "C" fn give_up(_: c_int) {
    const MESSAGE: &[u8] = b"\nrsrdma bench: hung for longer than --time-limit\n";
    // SAFETY: both are safe in a signal handler, and the message is static.
    unsafe {
        libc::write(libc::STDERR_FILENO, MESSAGE.as_ptr().cast(), MESSAGE.len());
        libc::_exit(1);
    }
}
