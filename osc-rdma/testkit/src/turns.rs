//! Runs threads one at a time, round and round. Unlike the seeded scheduler, it takes the same time for a
//! turn among thousands of threads as among two.

use std::{
    collections::VecDeque,
    sync::{Mutex, MutexGuard, PoisonError},
    thread::{self, Thread},
};

/// The thread whose turn it is, and then those that wait.
#[derive(Default)]
pub(crate) struct Turns(Mutex<VecDeque<Thread>>);

/// Gives the turn up when it is dropped.
pub(crate) struct Turn<'a>(&'a Turns);

impl Turns {
    fn lock(&self) -> MutexGuard<'_, VecDeque<Thread>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Waits for this thread's first turn.
    pub fn join(&self) -> Turn<'_> {
        self.lock().push_back(thread::current());
        self.wait();
        Turn(self)
    }

    /// Lets every other thread have a turn.
    pub fn pass(&self) {
        let mut queue = self.lock();
        queue.rotate_left(1);
        wake_first(queue);
        self.wait();
    }

    fn wait(&self) {
        while self.lock()[0].id() != thread::current().id() {
            thread::park();
        }
    }
}

fn wake_first(queue: MutexGuard<'_, VecDeque<Thread>>) {
    let first = queue.front().cloned();
    drop(queue);
    first.inspect(|first| first.unpark());
}

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        let mut queue = self.0.lock();
        queue.pop_front();
        wake_first(queue);
    }
}
