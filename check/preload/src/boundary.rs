//! A thread's way between the program's code and that of MPI or the checker.

use crate::{pages, thread::Thread};

impl Thread {
    pub fn leave(&self) {
        self.set_inside(false);
        if self.runs_program() {
            pages::settle(self);
        }
    }

    /// Runs code whose loads, stores and calls are not the program's.
    #[inline]
    pub fn inside<T>(&self, body: impl FnOnce() -> T) -> T {
        let was_inside = self.set_inside(true);
        let answer = body();
        if !was_inside {
            self.leave();
        }
        answer
    }

    /// From [`inside`](Self::inside), runs code that calls the program back.
    pub fn outside<T>(&self, body: impl FnOnce() -> T) -> T {
        self.leave();
        let answer = body();
        self.set_inside(true);
        answer
    }
}

/// [`Thread::inside`], for the calling thread if it has a record.
pub fn unobserved<T>(body: impl FnOnce() -> T) -> T {
    match Thread::current() {
        Some(thread) => thread.inside(body),
        None => body(),
    }
}
