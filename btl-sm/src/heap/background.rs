//! The thread that does what a heap has left for later, while the application may be computing.

use std::{
    io,
    sync::{
        Arc, Weak,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    thread::{self, JoinHandle},
    time::Instant,
};

use nix::sys::prctl;

use super::{Heap, Spawn};

/// The thread shares a core with the application, so it rests this many times as long as it has worked.
const REST_FOR_WORK: u32 = 3;

/// The thread ends when this is dropped.
pub(super) struct Background {
    thread: Option<JoinHandle<()>>,
    must_end: Arc<AtomicBool>,
    /// When it will next wake by itself.
    due: Option<Instant>,
}

impl Background {
    pub fn start(heap: Weak<Heap>, spawn: Spawn) -> io::Result<Self> {
        let must_end = Arc::<AtomicBool>::default();
        let has_ended = must_end.clone();
        let thread = spawn(Box::new(move || {
            let _ = prctl::set_name(c"rsrdma-heap");
            while !has_ended.load(Relaxed) {
                match take_turn(&heap) {
                    Some(due) => thread::park_timeout(due - Instant::now()),
                    None => thread::park(),
                }
            }
        }))?;
        Ok(Self { thread: Some(thread), must_end, due: None })
    }

    /// Makes sure that the thread takes a turn by `deadline`.
    pub fn wake_by(&mut self, deadline: Instant) {
        if self.due.is_none_or(|due| deadline < due) {
            self.due = Some(deadline);
            self.thread.iter().for_each(|thread| thread.thread().unpark());
        }
    }

    /// Waits until the thread has ended. The heap must not be locked.
    pub fn join(mut self) {
        self.dismiss().map(JoinHandle::join);
    }

    fn dismiss(&mut self) -> Option<JoinHandle<()>> {
        self.must_end.store(true, Relaxed);
        self.thread.take().inspect(|thread| thread.thread().unpark())
    }
}

impl Drop for Background {
    fn drop(&mut self) {
        self.dismiss();
    }
}

/// Works if it is time to, and returns when to wake next.
fn take_turn(heap: &Weak<Heap>) -> Option<Instant> {
    let heap = heap.upgrade()?;
    let mut state = heap.lock().ok()?;
    let (due, start) = (state.background.as_ref()?.due?, Instant::now());
    if start < due {
        return Some(due);
    }
    let due = state.arenas().filter_map(|arena| arena.run_due_work(start)).min();
    let due = due.map(|due| due.max(Instant::now() + start.elapsed() * REST_FOR_WORK));
    state.background.as_mut()?.due = due;
    due
}
