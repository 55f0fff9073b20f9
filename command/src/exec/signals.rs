//! Hands the signals that our parent had us ignore on to the program.

use std::{
    io, mem, ptr,
    sync::atomic::{AtomicU32, Ordering::Relaxed},
};

/// One bit for each signal that our parent had us ignore. The program should inherit that, but Rust
/// changes `SIGPIPE`, and MPI's libraries install handlers as they load.
static IGNORED_SIGNALS: AtomicU32 = AtomicU32::new(0);

#[used]
#[unsafe(link_section = ".preinit_array")]
static BEFORE_ANY_LIBRARY: extern "C" fn() = note_ignored_signals;

extern "C" fn note_ignored_signals() {
    for signal in 1..32 {
        // SAFETY: zeros are a valid action, and without a new one the call only reads the current one.
        let is_ignored = unsafe {
            let mut action: libc::sigaction = mem::zeroed();
            libc::sigaction(signal, ptr::null(), &mut action);
            action.sa_sigaction == libc::SIG_IGN
        };
        IGNORED_SIGNALS.fetch_or(u32::from(is_ignored) << signal, Relaxed);
    }
}

pub fn restore_ignored() -> io::Result<()> {
    for signal in (1..32).filter(|signal| IGNORED_SIGNALS.load(Relaxed) >> signal & 1 == 1) {
        // SAFETY: ignoring a signal installs no code.
        unsafe { libc::signal(signal, libc::SIG_IGN) };
    }
    Ok(())
}
