//! Runs a job's threads one at a time, in an order and on a clock that a seed fixes.
//!
//! A thread keeps its turn until it yields or sleeps, which the engine never does under a lock. Time
//! passes when a thread yields or reads the clock, and jumps ahead when all are asleep.
//!
//! The scheduler is either running or, for good, stopped. It stops when the job ends or fails, since an
//! engine's shutdown joins its threads. They then run freely, and the clock follows the real one.

use std::{
    cell::RefCell,
    sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError},
    thread,
    time::{Duration, Instant},
};

use fastrand::Rng;

use crate::Scaffolding;

/// The most time that passes when a thread reads the clock, and when it yields.
const READING: Duration = Duration::from_micros(4);
const YIELDING: Duration = Duration::from_micros(20);
/// One in so many yields takes the core away for long, so that others get well ahead.
const PREEMPTION_ODDS: u8 = 64;
const PREEMPTION: Duration = Duration::from_millis(1);

/// Something that a simulated BTL or device did.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TraceEvent {
    /// The simulated time.
    pub time: Duration,
    /// The thread that it happened on. Ranks come first, then progress threads in the order of their start.
    pub thread: usize,
    /// What happened.
    pub what: &'static str,
    /// The bytes involved.
    pub len: usize,
}

enum Status {
    Ready,
    Asleep { until: Duration, is_woken: Box<dyn Fn() -> bool + Send> },
    Ended,
}

struct State {
    rng: Rng,
    now: Duration,
    /// Each thread with what it waits on for its turn.
    threads: Vec<(Status, Arc<Condvar>)>,
    running: usize,
    stopped_at: Option<Instant>,
    trace: Vec<TraceEvent>,
}

impl State {
    fn up_to(&mut self, most: Duration) -> Duration {
        Duration::from_nanos(self.rng.u64(1..=most.as_nanos() as u64))
    }

    fn advance(&mut self, most: Duration) {
        let step = self.up_to(most);
        self.now += step;
    }

    /// Gives the turn to any thread that can run, or else to the first that will.
    fn pass_turn(&mut self) {
        let ready_at = |(index, (status, _)): (usize, &(Status, _))| match status {
            Status::Asleep { until, is_woken } if !is_woken() => {
                Some((self.now.max(*until), index))
            }
            Status::Asleep { .. } | Status::Ready => Some((self.now, index)),
            Status::Ended => None,
        };
        let mut candidates: Vec<_> = self.threads.iter().enumerate().filter_map(ready_at).collect();
        let Some(&(soonest, _)) = candidates.iter().min() else { return };
        candidates.retain(|&(time, _)| time == soonest);
        (self.now, self.running) = *super::pick(&mut self.rng, &candidates);
        self.threads[self.running].1.notify_one();
    }
}

pub(crate) struct Scheduler(Mutex<State>);

thread_local!(static CURRENT: RefCell<Option<ScheduledThread>> = const { RefCell::new(None) });

impl Scheduler {
    /// The first thread to be added has the first turn.
    pub fn new(seed: u64) -> Arc<Self> {
        let (now, threads, running, stopped_at, trace) = Default::default();
        let state = State { rng: Rng::with_seed(seed), now, threads, running, stopped_at, trace };
        Arc::new(Self(Mutex::new(state)))
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Makes a place for a thread before it is spawned, so that the system has no say in the order.
    pub fn add_thread(self: &Arc<Self>) -> ScheduledThread {
        let threads = &mut self.lock().threads;
        threads.push((Status::Ready, Arc::default()));
        ScheduledThread { scheduler: self.clone(), index: threads.len() - 1 }
    }

    pub fn now(&self) -> Duration {
        let mut state = self.lock();
        if let Some(stopped_at) = state.stopped_at {
            return state.now + stopped_at.elapsed();
        }
        state.advance(READING);
        state.now
    }

    /// Lets all threads run freely.
    pub fn stop(&self) {
        let mut state = self.lock();
        state.stopped_at.get_or_insert_with(Instant::now);
        state.threads.iter().for_each(|(_, turn)| turn.notify_one());
    }

    /// What happened before it stopped.
    pub fn take_trace(&self) -> Vec<TraceEvent> {
        std::mem::take(&mut self.lock().trace)
    }
}

/// A thread's place in a scheduler.
pub(crate) struct ScheduledThread {
    scheduler: Arc<Scheduler>,
    index: usize,
}

impl ScheduledThread {
    /// Makes it the calling thread's place, and waits for the first turn.
    pub fn enter(self) -> Entered {
        self.await_turn(self.scheduler.lock());
        CURRENT.set(Some(self));
        Entered(())
    }

    fn await_turn(&self, state: MutexGuard<'_, State>) {
        let turn = state.threads[self.index].1.clone();
        drop(
            turn.wait_while(state, |state| {
                state.running != self.index && state.stopped_at.is_none()
            }),
        );
    }

    fn suspend(&self, mut state: MutexGuard<'_, State>, status: Status) {
        state.threads[self.index].0 = status;
        state.pass_turn();
        self.await_turn(state);
    }
}

/// Gives the thread's place up when it is dropped.
pub(crate) struct Entered(());

impl Drop for Entered {
    fn drop(&mut self) {
        if_scheduled(|thread, mut state| {
            state.threads[thread.index].0 = Status::Ended;
            state.pass_turn();
        });
        CURRENT.take();
    }
}

/// Calls `act` if this thread is in a scheduler that is running, and returns whether it is.
fn if_scheduled(act: impl FnOnce(&ScheduledThread, MutexGuard<'_, State>)) -> bool {
    CURRENT.with_borrow(|current| {
        let Some(thread) = current else { return false };
        let (_scaffolding, state) = (Scaffolding::enter(), thread.scheduler.lock());
        state.stopped_at.is_none().then(|| act(thread, state)).is_some()
    })
}

/// Lets other threads run, whether this one is scheduled or not.
pub(crate) fn yield_now() {
    let is_scheduled = if_scheduled(|thread, mut state| {
        state.advance(YIELDING);
        let status = match state.rng.u8(..PREEMPTION_ODDS) {
            0 => Status::Asleep {
                until: state.now + state.up_to(PREEMPTION),
                is_woken: Box::new(|| false),
            },
            _ => Status::Ready,
        };
        thread.suspend(state, status);
    });
    if !is_scheduled {
        thread::yield_now();
    }
}

/// Sleeps until `is_woken` or for `timeout`. On a thread that is not scheduled, it returns false at once.
pub(crate) fn try_sleep(timeout: Duration, is_woken: impl Fn() -> bool + Send + 'static) -> bool {
    if_scheduled(|thread, state| {
        let until = state.now.saturating_add(timeout);
        thread.suspend(state, Status::Asleep { until, is_woken: Box::new(is_woken) });
    })
}

/// Adds to the trace, if this thread is scheduled.
pub(super) fn record(what: &'static str, len: usize) {
    if_scheduled(|thread, mut state| {
        let event = TraceEvent { time: state.now, thread: thread.index, what, len };
        state.trace.push(event);
    });
}
