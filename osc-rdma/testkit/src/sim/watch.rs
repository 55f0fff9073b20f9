//! What a helper thread sleeps on.

use std::{
    sync::{
        Condvar, Mutex,
        atomic::{AtomicUsize, Ordering::SeqCst},
    },
    time::Duration,
};

use osc_rdma::btl::{WaitObject, Wakeup};

pub(super) struct Doorbell {
    wakeup: Wakeup,
    /// The items in the process's queue.
    pub pending: AtomicUsize,
    rung: Mutex<Rung>,
    ringing: Condvar,
}

#[derive(Default)]
struct Rung {
    by_peer: bool,
    by_wake: bool,
}

impl Doorbell {
    pub fn new(wakeup: Wakeup) -> Self {
        Self { wakeup, pending: 0.into(), rung: Mutex::default(), ringing: Condvar::new() }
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
}

impl WaitObject for Doorbell {
    fn wakeup(&self) -> Wakeup {
        self.wakeup
    }

    fn may_have_events(&self) -> bool {
        self.pending.load(SeqCst) > 0
    }

    fn sleep(&self, timeout: Duration) {
        let is_quiet = |rung: &mut Rung| !rung.by_peer && !rung.by_wake;
        let rung = self.rung.lock().unwrap();
        self.ringing.wait_timeout_while(rung, timeout, is_quiet).unwrap().0.by_wake = false;
    }

    fn wake(&self) {
        self.rung.lock().unwrap().by_wake = true;
        self.ringing.notify_all();
    }
}
