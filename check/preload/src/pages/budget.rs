//! How many faults the watcher may cause.
//!
//! Each account starts with a reserve, so that a short program is watched whole, and then earns a share of the
//! processor time that the rank gets. What the program does for the first time may overdraw it.

use std::{
    env,
    sync::{
        LazyLock,
        atomic::{AtomicI64, Ordering::Relaxed},
    },
};

use super::{dispatch, raw};

// Costs are counted and not timed, so that a short run sees the same on a busy machine. They are in microseconds.
pub const FAULT: i64 = 32;
pub const PROTECTION: i64 = 4;
const RESERVE: i64 = 50_000;
const OVERDRAFT: i64 = 70_000;
/// An account earns one part in so many.
const SHARE: i64 = 16;

/// Fewer faults than this at a time would be used up by the first accesses.
const LEAST_ALLOWANCE: i64 = 192;

/// The microseconds that have been spent, less those earned beyond the reserve.
pub struct Account(AtomicI64);

pub static WINDOWS: Account = Account(AtomicI64::new(0));
pub static BUFFERS: Account = Account(AtomicI64::new(0));

/// What the busiest thread had earned at the last allowance, which saves a handler from reading the clock.
static EARNED: AtomicI64 = AtomicI64::new(0);

/// What the watcher's budget is multiplied by. `rsrdma exec` has checked it.
pub fn effort() -> i64 {
    static EFFORT: LazyLock<u16> = LazyLock::new(|| {
        env::var("RSRDMA_CHECK_EFFORT").ok().and_then(|text| text.parse().ok()).unwrap_or(1)
    });
    (*EFFORT).into()
}

/// The calling thread's, in microseconds. By the wall's clock, a crowded host would allow more faults than it can run.
fn processor_time() -> i64 {
    let mut time = [0_i64; 2];
    raw::system_call(
        libc::SYS_clock_gettime,
        [libc::CLOCK_THREAD_CPUTIME_ID as usize, raw::address(&raw mut time)],
    );
    time[0] * 1_000_000 + time[1] / 1000
}

/// The processor's time takes a system call, so it is read once in each tick of the kernel's coarse clock.
fn is_clock_due() -> bool {
    static READ_AT: AtomicI64 = AtomicI64::new(0);
    let mut now = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: the call writes only the time.
    unsafe { libc::clock_gettime(libc::CLOCK_MONOTONIC_COARSE, &mut now) };
    READ_AT.load(Relaxed) != now.tv_nsec && READ_AT.swap(now.tv_nsec, Relaxed) != now.tv_nsec
}

impl Account {
    pub fn charge(&self, microseconds: i64) {
        self.0.fetch_add(microseconds, Relaxed);
    }

    fn balance(&self) -> i64 {
        RESERVE * effort() + EARNED.load(Relaxed) - self.0.load(Relaxed)
    }

    pub fn is_exhausted(&self) -> bool {
        self.balance() < -OVERDRAFT * effort()
    }

    /// How many faults to allow for now, if any.
    pub fn allowance(&self, is_new: bool) -> Option<usize> {
        dispatch::is_diverting().then_some(())?;
        if is_clock_due() {
            EARNED.fetch_max(processor_time() / SHARE * effort(), Relaxed);
        }
        self.0.fetch_max(EARNED.load(Relaxed), Relaxed);
        let faults = (self.balance() + if is_new { OVERDRAFT * effort() } else { 0 }) / FAULT;
        (faults >= LEAST_ALLOWANCE).then(|| LEAST_ALLOWANCE.max(faults / 4) as usize)
    }
}

/// How many faults the pages of windows may have from now on, unless they should be left as they are.
pub fn allowance_for_windows(is_new: bool) -> Option<usize> {
    WINDOWS.allowance(is_new)
}

/// Choosing pages looks at each region, of which a dynamic window may have very many.
pub fn charge_for_choice(regions: usize) {
    const REGIONS_PER_MICROSECOND: i64 = 32;
    WINDOWS.charge(regions as i64 / REGIONS_PER_MICROSECOND);
}
