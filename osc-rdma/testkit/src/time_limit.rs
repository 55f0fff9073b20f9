//! Makes sure that no test runs for ever.

use std::{
    io::{self, Write},
    process,
    sync::mpsc::{self, RecvTimeoutError, SyncSender},
    thread,
    time::Duration,
};

/// How long anything may take before it counts as hung. `RSRDMA_TEST_PATIENCE` multiplies it.
pub fn time_limit() -> Duration {
    Duration::from_secs(60 * crate::setting("RSRDMA_TEST_PATIENCE").unwrap_or(1))
}

/// Ends the process, and names the test, unless it is dropped within twice the [`time_limit`].
///
/// A wait that knows its deadline fails only its own test. This is for loops that never look at one,
/// since a thread cannot be stopped from outside.
#[must_use]
pub struct Watchdog {
    _hang_up_on_drop: SyncSender<()>,
}

impl Watchdog {
    /// Starts the clock for the test that runs on this thread.
    pub fn start() -> Self {
        let test = thread::current().name().unwrap_or("a test").to_owned();
        let (limit, (sender, receiver)) = (2 * time_limit(), mpsc::sync_channel(0));
        thread::spawn(move || {
            _ = receiver.recv();
            if receiver.recv_timeout(limit) == Err(RecvTimeoutError::Timeout) {
                // The test harness would capture `eprintln!`, and never show it.
                let _ = writeln!(io::stderr(), "{test} hangs: it has run for {limit:?}");
                process::abort();
            }
        });
        // A thread maps memory as it starts, which must not fall into a test that limits or counts that.
        sender.send(()).expect("the watchdog runs");
        Self { _hang_up_on_drop: sender }
    }
}
