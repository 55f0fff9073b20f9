//! What a progress thread sleeps on.

use std::{
    sync::{
        Arc, Condvar, Mutex,
        atomic::{AtomicUsize, Ordering::SeqCst},
    },
    thread,
    time::Duration,
};

use osc_rdma::btl::{WaitObject, Wakeup};

use super::scheduler;

pub(super) struct Doorbell {
    wakeup: Wakeup,
    /// The items in the process's queue.
    pub pending: AtomicUsize,
    rung: Arc<Mutex<Rung>>,
    ringing: Condvar,
}

#[derive(Default)]
struct Rung {
    by_peer: bool,
    by_wake: bool,
}

impl Doorbell {
    pub fn new(wakeup: Wakeup) -> Self {
        Self { wakeup, pending: 0.into(), rung: Arc::default(), ringing: Condvar::new() }
    }

    /// Ends a sleep, if this is what wakes the BTL.
    pub fn ring(&self, cause: Wakeup) {
        if cause == self.wakeup {
            self.rung.lock().unwrap().by_peer = true;
            self.ringing.notify_all();
        }
    }

    pub fn arm(&self) -> bool {
        self.rung.lock().unwrap().by_peer = false;
        !self.may_have_events()
    }

    /// As [`scheduler::try_sleep`].
    fn try_sleep(&self, timeout: Duration, is_woken: fn(&Rung) -> bool) -> bool {
        let rung = self.rung.clone();
        let has_slept = scheduler::try_sleep(timeout, move || is_woken(&rung.lock().unwrap()));
        self.rung.lock().unwrap().by_wake &= !has_slept;
        has_slept
    }
}

impl WaitObject for Doorbell {
    fn wakeup(&self) -> Wakeup {
        self.wakeup
    }

    fn may_have_events(&self) -> bool {
        self.pending.load(SeqCst) > 0
    }

    fn sleep(&self, timeout: Duration) {
        let is_woken = |rung: &Rung| rung.by_peer || rung.by_wake;
        if !self.try_sleep(timeout, is_woken) {
            let rung = self.rung.lock().unwrap();
            self.ringing
                .wait_timeout_while(rung, timeout, |rung| !is_woken(rung))
                .unwrap()
                .0
                .by_wake = false;
        }
    }

    fn back_off(&self, timeout: Duration) {
        if !self.try_sleep(timeout, |rung| rung.by_wake) {
            thread::park_timeout(timeout);
        }
    }

    fn wake(&self) {
        self.rung.lock().unwrap().by_wake = true;
        self.ringing.notify_all();
    }
}
