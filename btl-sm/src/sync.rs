//! All that the ring and the doorbell synchronise with. `tests/loom.rs` puts loom's models in its place.

pub(crate) use std::sync::atomic::{AtomicU32, AtomicU64};
use std::{ptr, time::Duration};

/// Sleeps while `word` holds `expected`, at most for `timeout`. It may return early.
pub(crate) fn futex_wait(word: &AtomicU32, expected: u32, timeout: Duration) {
    let timeout = libc::timespec {
        tv_sec: timeout.as_secs().try_into().unwrap_or(i32::MAX.into()),
        tv_nsec: timeout.subsec_nanos().into(),
    };
    futex(word, libc::FUTEX_WAIT, expected, Some(&timeout));
}

/// Wakes the threads, of any process, that sleep on `word`.
pub(crate) fn futex_wake(word: &AtomicU32) {
    futex(word, libc::FUTEX_WAKE, i32::MAX as u32, None);
}

fn futex(word: &AtomicU32, operation: i32, value: u32, timeout: Option<&libc::timespec>) {
    let timeout = timeout.map_or(ptr::null(), ptr::from_ref);
    // SAFETY: waiting and waking only read the word and the timeout. Every failure is an early return.
    unsafe { libc::syscall(libc::SYS_futex, word.as_ptr(), operation, value, timeout) };
}
