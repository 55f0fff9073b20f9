//! A thread of ours that exists only while it has had work lately.

use std::{
    sync::Mutex,
    thread::{self, Thread},
    time::{Duration, Instant},
};

use osc_rdma::memory::DeviceError;

use crate::{driver::Result, options::Process, sync::lock};

#[derive(Default)]
pub(crate) struct Helper(Mutex<Option<Thread>>);

impl Helper {
    /// Leaves work for the thread by `give`, and wakes it. If there is no thread, one first starts to `run`.
    pub(crate) fn hand<T, F: FnOnce() + Send + 'static>(
        &self,
        process: &dyn Process,
        run: impl FnOnce() -> F,
        give: impl FnOnce() -> T,
    ) -> Result<T> {
        let failure = |cause| DeviceError(format!("cannot start a thread for the GPU: {cause}"));
        let thread = &mut *lock(&self.0);
        let thread = match thread {
            Some(thread) => thread,
            None => {
                thread.insert(process.spawn(Box::new(run())).map_err(failure)?.thread().clone())
            }
        };
        let given = give();
        thread.unpark();
        Ok(given)
    }

    pub(crate) fn is_running(&self) -> bool {
        lock(&self.0).is_some()
    }

    /// For the thread: sleeps until `find` has work. After `idle` without any, the thread has to end.
    pub(crate) fn await_work<T>(&self, idle: Duration, find: impl Fn() -> Option<T>) -> Option<T> {
        let start = Instant::now();
        while start.elapsed() < idle {
            match find() {
                None => thread::park_timeout(idle),
                work => return work,
            }
        }
        let mut thread = lock(&self.0);
        let work = find();
        thread.take_if(|_| work.is_none());
        work
    }
}
