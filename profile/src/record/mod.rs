//! Records the calls of one rank, in memory that does not grow with the length of the run.
//!
//! A call takes only its own window's lock, and no lock is held while it runs. What all windows share is
//! touched for a sample, for one of the longest calls, and when a window is made or freed. Its lock is
//! taken before a window's. The time comes in as an argument, in nanoseconds since the start.

mod objects;
mod samples;
mod window;

use std::{
    cell::Cell,
    collections::BTreeMap,
    sync::{
        Arc, Mutex, MutexGuard, PoisonError,
        atomic::{AtomicU32, AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use rsrdma_source::Stack;
use slab::Slab;
use spin::{Yield, mutex::SpinMutex};

use self::{
    objects::Objects,
    samples::Samples,
    window::{Calls, Counts},
};
use crate::format::{Habit, Header, Profile, Span, Totals};

/// How many of the longest calls are kept, and how many groups of freed windows.
pub const MOST_SPANS: usize = 2048;
const MOST_GROUPS: usize = 256;

/// A mapped operation of up to so many bytes is short: reading the clock twice would double its time.
pub const SHORT: usize = 4096;
/// One short operation in so many is timed, after a window's first so many, which are slower than the rest.
const SHORT_PER_SAMPLE: u64 = 16;
/// What a short operation takes beyond this is a stop of its thread, and says nothing of the untimed ones.
const LONGEST_SHORT: u64 = 100_000;

/// An operation of up to this many bytes costs no more than its round trip.
const SMALL: u64 = 256;
/// From so many small operations between two synchronisations on, an indexed call is worth its arrays.
const LONG_RUN: u64 = 64;

/// What the profile asks about the window that a call is on. It asks on the calling thread, and but for the time seldom.
pub trait Program {
    /// Nanoseconds since the start.
    fn now(&self) -> u64;
    /// The window's name, or an empty one.
    fn window_name(&self) -> String;
    /// The rank in the job of a rank of the window.
    fn job_rank(&self, rank: usize) -> Option<u32>;
    /// Where the call comes from.
    fn stack(&self) -> Stack;
}

/// A call, as it is known when it begins.
#[derive(Clone, Copy, PartialEq)]
pub struct Call {
    /// Such as `MPI_Put`.
    pub name: &'static str,
    /// The rank of the window that it names.
    pub target: Option<usize>,
    /// When it began.
    pub start: u64,
    /// How it is timed.
    pub timing: Timing,
}

/// How a call is timed.
#[derive(Clone, Copy, PartialEq)]
pub enum Timing {
    /// It may wait, so it is noted when it begins, and shows even if it never returns.
    Waiting,
    /// It cannot wait.
    Immediate,
    /// It is a short operation, whose time also stands for those that are not timed.
    Sampled,
}

/// An operation that has been started.
#[derive(Clone, Copy)]
pub struct Operation {
    /// The protocol that serves it.
    pub protocol: &'static str,
    /// The bytes of target memory that it covers.
    pub bytes: u64,
    /// Whether it has a result.
    pub fetches: bool,
    /// Whether it is done by loads and stores.
    pub is_mapped: bool,
    /// Whether it would be, if its target's memory were shareable.
    pub is_private: bool,
    /// Whether it is one of a long run of small ones.
    pub is_one_of_many: bool,
}

/// What a call has done.
#[derive(Clone, Copy)]
#[allow(missing_docs)]
pub enum Outcome {
    /// If its datatype was equal to an earlier one, `rebuilt_datatype` is the time to analyse it again.
    Started { operation: Operation, target: usize, rebuilt_datatype: Option<u64> },
    /// It started rows, which have been [counted](Window::count_rows). Its time goes to these.
    StartedRows { operation: Operation, target: usize },
    /// It completed operations, and waited for nothing else.
    Flushed { is_local: bool },
    /// It completed all operations, and waited for other ranks.
    EndedEpoch,
    /// It found a lock taken.
    AwaitedLock { target: usize },
    /// It is any other call that may wait.
    Synchronised,
    /// It failed, had nothing to do, or made or freed its window.
    Other,
}

#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
struct Habits(u8);

impl Habits {
    fn insert(&mut self, habit: Habit) {
        self.0 |= 1 << habit as u8;
    }

    fn list(self) -> Vec<Habit> {
        let all = [Habit::RoundTrip, Habit::RebuiltDatatype, Habit::PrivateMemory, Habit::OneByOne];
        all.into_iter().filter(|&habit| self.0 >> habit as u8 & 1 == 1).collect()
    }
}

/// Which windows are counted together.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
enum Group {
    Named(String),
    MadeAt(Stack),
    Others,
}

/// How many requests from other hosts have waited for this rank's lock, and for how long in all.
pub type LockWaits = Box<dyn Fn() -> (u64, Duration) + Send>;

struct WindowState {
    group: Arc<Group>,
    has_asked_name: bool,
    /// Whether it took the place of a freed one.
    is_remade: bool,
    calls: Calls,
    /// With their threads.
    unfinished: Vec<(u32, Call)>,
    lock_waits: Option<LockWaits>,
    idle_flushes: Arc<[AtomicU64; Flush::ALL.len()]>,
}

/// The recorder's part in one window.
pub struct Window {
    key: usize,
    state: Arc<SpinMutex<WindowState, Yield>>,
    idle_flushes: Arc<[AtomicU64; Flush::ALL.len()]>,
    is_threaded: bool,
    /// These choose the short operations that are timed. A race on them only repeats a choice.
    first_short: AtomicU64,
    random: AtomicU64,
    /// The small operations since the last synchronisation. A race on it only loses one.
    run: AtomicU64,
}

/// The calls that only complete operations.
#[derive(Clone, Copy)]
#[allow(missing_docs)]
pub enum Flush {
    One,
    All,
    LocalOne,
    LocalAll,
}

impl Flush {
    const ALL: [Self; 4] = [Self::One, Self::All, Self::LocalOne, Self::LocalAll];

    /// MPI's name for it.
    #[inline]
    pub const fn name(self) -> &'static str {
        match self {
            Self::One => "MPI_Win_flush",
            Self::All => "MPI_Win_flush_all",
            Self::LocalOne => "MPI_Win_flush_local",
            Self::LocalAll => "MPI_Win_flush_local_all",
        }
    }

    /// What it does if it has anything to wait for.
    #[inline]
    pub fn outcome(self) -> Outcome {
        Outcome::Flushed { is_local: matches!(self, Self::LocalOne | Self::LocalAll) }
    }
}

impl Window {
    /// Counts a flush that has nothing to wait for. Timing it would take several times as long as it does.
    #[inline]
    pub fn count_idle_flush(&self, flush: Flush) {
        let count = &self.idle_flushes[flush as usize];
        // An atomic addition would wait for the stores of the operation before it.
        match self.is_threaded {
            true => _ = count.fetch_add(1, Relaxed),
            false => count.store(count.load(Relaxed) + 1, Relaxed),
        }
    }

    /// How to time the next short operation, if at all.
    #[inline]
    pub fn short_timing(&self) -> Option<Timing> {
        if let left @ 1.. = self.first_short.load(Relaxed) {
            self.first_short.store(left - 1, Relaxed);
            return Some(Timing::Immediate);
        }
        // Every so many would fall in step with a loop.
        let next =
            self.random.load(Relaxed).wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        self.random.store(next, Relaxed);
        (next <= u64::MAX / SHORT_PER_SAMPLE).then_some(Timing::Sampled)
    }

    /// Notes an operation of so many bytes, and says whether it is one of a long run of small ones.
    #[inline]
    pub fn extend_run(&self, bytes: u64) -> bool {
        let run = self.run.load(Relaxed) + u64::from(bytes <= SMALL);
        self.run.store(run, Relaxed);
        bytes <= SMALL && run > LONG_RUN
    }

    /// Notes a synchronisation.
    #[inline]
    pub fn end_run(&self) {
        self.run.store(0, Relaxed);
    }

    /// Counts a short operation that has not been timed.
    #[inline]
    pub fn count_short(
        &self,
        name: &'static str,
        operation: Operation,
        target: usize,
        program: &impl Program,
    ) {
        self.state.lock().calls.count_untimed(name, operation, target, program);
    }

    /// Counts some rows of an indexed call, each as an operation.
    pub fn count_rows(
        &self,
        name: &'static str,
        (row, rows): (Operation, u64),
        target: usize,
        program: &impl Program,
    ) {
        self.state.lock().calls.count_rows(name, (row, rows), target, program);
    }
}

struct KeptSpan {
    call: &'static str,
    group: Arc<Group>,
    target: Option<u32>,
}

/// The sums of any number of windows.
#[derive(Clone, Default)]
struct Sums {
    groups: BTreeMap<Group, Counts>,
    targets: BTreeMap<u32, Totals>,
}

impl Sums {
    fn add(&mut self, window: &WindowState, own_rank: u32) -> &mut Counts {
        for target in
            window.calls.targets.values().filter(|target| target.totals != Totals::default())
        {
            if let Some(rank) = target.rank {
                *self.targets.entry(rank).or_default() += target.totals;
            }
        }
        if self.groups.len() >= MOST_GROUPS && !self.groups.contains_key(&window.group) {
            for (_, counts) in take_lighter_half(&mut self.groups, Counts::nanos) {
                let others = self.groups.entry(Group::Others).or_default();
                others.add(counts);
                others.stack = Stack::default();
            }
        }
        let counts = self.groups.entry(Group::clone(&window.group)).or_default();
        let mut own = window.calls.counts.clone();
        if window.is_remade {
            own.blame_remaking();
        }
        counts.add(own);
        for flush in Flush::ALL {
            if let calls @ 1.. = window.idle_flushes[flush as usize].load(Relaxed) {
                counts.add_call(flush.name(), None, Totals { calls, ..Totals::default() });
            }
        }
        if let Some((calls @ 1.., time)) = window.lock_waits.as_ref().map(|waits| waits()) {
            let nanos = time.as_nanos() as u64;
            *counts.locks.entry(own_rank).or_default() +=
                Totals { calls, nanos, waiting: nanos, ..Totals::default() };
        }
        counts
    }
}

#[derive(Default)]
struct Shared {
    first_window: Option<u64>,
    windows: Slab<Arc<SpinMutex<WindowState, Yield>>>,
    freed: Sums,
    /// How many freed windows have had no successor yet, by where they were made.
    unreplaced: BTreeMap<Stack, u64>,
    samples: Samples,
    /// By length, start and thread.
    spans: BTreeMap<(u64, u64, u32), KeptSpan>,
}

struct Thread {
    number: u32,
    /// The time in calls that no sample stands for yet.
    unsampled: Cell<u64>,
}

thread_local! {
    static THREAD: Thread = {
        static THREADS: AtomicU32 = AtomicU32::new(0);
        Thread { number: THREADS.fetch_add(1, Relaxed), unsampled: Cell::new(0) }
    };
}

/// The profile of one rank, as it grows.
pub struct Recorder {
    header: Header,
    shared: Mutex<Shared>,
    /// What decides whether a call needs `shared`.
    sample_period: AtomicU64,
    shortest_span: AtomicU64,
}

impl Recorder {
    /// Starts with no calls.
    pub fn new(header: Header) -> Self {
        let (shared, shortest_span) = Default::default();
        Self { header, shared, sample_period: samples::SHORTEST_PERIOD.into(), shortest_span }
    }

    /// Adds a window that is about to be made, by a call from `stack` that began at `now`.
    pub fn add_window(&self, stack: Stack, now: u64) -> Window {
        let mut shared = lock(&self.shared);
        let predecessors = shared.unreplaced.get_mut(&stack).filter(|count| **count > 0);
        let is_remade = predecessors.map(|count| *count -= 1).is_some();
        let mut calls = Calls::default();
        calls.counts = Counts::new(stack.clone());
        let idle_flushes = Arc::<[AtomicU64; _]>::default();
        let state = Arc::new(SpinMutex::new(WindowState {
            idle_flushes: idle_flushes.clone(),
            group: Arc::new(Group::MadeAt(stack)),
            has_asked_name: true,
            is_remade,
            calls,
            unfinished: Vec::new(),
            lock_waits: None,
        }));
        let key = shared.windows.insert(state.clone());
        Window {
            key,
            state,
            idle_flushes,
            is_threaded: true,
            first_short: SHORT_PER_SAMPLE.into(),
            random: now.into(),
            run: 0.into(),
        }
    }

    /// Notes that the window has been made, and whether its calls may overlap.
    pub fn identify(
        &self,
        window: &mut Window,
        is_threaded: bool,
        lock_waits: LockWaits,
        now: u64,
    ) {
        window.is_threaded = is_threaded;
        lock(&self.shared).first_window.get_or_insert(now);
        let mut state = window.state.lock();
        state.lock_waits = Some(lock_waits);
        state.has_asked_name = false;
    }

    /// Keeps only the sums of a window that has been freed.
    pub fn remove_window(&self, window: &Window) {
        let mut shared = lock(&self.shared);
        shared.windows.remove(window.key);
        let state = window.state.lock();
        shared.freed.add(&state, self.header.rank);
        if shared.unreplaced.len() >= MOST_GROUPS {
            take_lighter_half(&mut shared.unreplaced, |&count| count);
        }
        *shared.unreplaced.entry(state.calls.counts.stack.clone()).or_default() += 1;
    }

    /// Notes that a call begins.
    #[inline]
    pub fn enter(&self, window: &Window, call: Call, program: &impl Program) {
        if call.timing != Timing::Waiting {
            return;
        }
        let mut state = window.state.lock();
        if !state.has_asked_name {
            state.ask_name(program);
        }
        if let Some(rank) = call.target {
            state.calls.target(rank, program);
        }
        state.unfinished.push((THREAD.with(|thread| thread.number), call));
    }

    /// Counts a call that has returned. It asks the time as late as it can, since its caller waits for this too.
    #[inline]
    pub fn leave(
        &self,
        window: &Window,
        call: Call,
        now: impl FnOnce() -> u64,
        outcome: Outcome,
        program: &impl Program,
    ) {
        let (thread, unsampled) = THREAD.with(|thread| (thread.number, thread.unsampled.get()));
        let mut state = window.state.lock();
        if !state.has_asked_name {
            state.ask_name(program);
        }
        let is_this =
            |&(other, entered): &(u32, Call)| other == thread && entered.start == call.start;
        if let Some(index) = state.unfinished.iter().rposition(is_this) {
            state.unfinished.remove(index);
        }
        let (end, period) = (now(), self.sample_period.load(Relaxed));
        let own = end.saturating_sub(call.start);
        let nanos = match call.timing {
            Timing::Sampled => own + (SHORT_PER_SAMPLE - 1) * own.min(LONGEST_SHORT),
            Timing::Waiting | Timing::Immediate => own,
        };
        let due = unsampled + nanos;
        let sampled = if due < period { 0 } else { due - due % period };
        THREAD.with(|thread| thread.unsampled.set(due - sampled));
        let habits = state.calls.count(call, nanos, outcome, program);
        let is_long = own > self.shortest_span.load(Relaxed);
        if sampled == 0 && !is_long {
            return;
        }
        // No call tells us of a new name.
        if sampled > 0 {
            state.ask_name(program);
        }
        let span = state.span(call);
        drop(state);

        let stack = (sampled > 0).then(|| program.stack());
        let mut shared = lock(&self.shared);
        if let Some(stack) = stack {
            shared.samples.add(call.name, habits, stack, end, sampled);
            self.sample_period.store(shared.samples.period(), Relaxed);
        }
        if is_long {
            shared.spans.insert((own, call.start, thread), span);
            if shared.spans.len() > MOST_SPANS
                && let Some(((shortest, ..), _)) = shared.spans.pop_first()
            {
                self.shortest_span.store(shortest, Relaxed);
            }
        }
    }

    /// Takes the window's name as it is now.
    pub fn ask_name(&self, window: &Window, program: &impl Program) {
        window.state.lock().ask_name(program);
    }

    /// All that has been recorded. Any thread may ask.
    pub fn profile(&self, now: u64, finalized: bool) -> Profile {
        let shared = lock(&self.shared);
        let (mut sums, mut activity) = (shared.freed.clone(), shared.samples.activity.clone());
        let mut unfinished = Vec::new();
        for (_, window) in &shared.windows {
            let window = window.lock();
            let counts = sums.add(&window, self.header.rank);
            for &(thread, call) in window.unfinished.iter().filter(|(_, call)| call.start < now) {
                let nanos = now - call.start;
                let totals = Totals { calls: 1, nanos, waiting: nanos, ..Totals::default() };
                counts.add_call(call.name, None, totals);
                samples::spread(&mut activity, call.start, now);
                unfinished.push(((nanos, call.start, thread), window.span(call)));
            }
        }
        let groups: Vec<_> = sums.groups.keys().collect();
        let span = |&(nanos, start, thread): &(u64, u64, u32), kept: &KeptSpan| Span {
            call: kept.call.into(),
            start,
            nanos,
            thread,
            window: groups.binary_search(&&*kept.group).ok(),
            target: kept.target,
        };
        let unfinished = unfinished.iter().map(|(key, kept)| span(key, kept)).collect();
        let spans = shared.spans.iter().rev().map(|(key, kept)| span(key, kept)).collect();
        let nanos = sums.groups.values().map(Counts::nanos).sum();
        let mut objects = Objects::default();
        let windows = Vec::from_iter(sums.groups.into_iter().map(|(group, counts)| match group {
            Group::Named(name) => counts.into_record(name, &mut objects),
            _ => counts.into_record(String::new(), &mut objects),
        }));
        let sites = shared.samples.sites(&mut objects);
        let first_window = shared.first_window;
        Profile {
            header: Header { first_window, elapsed: now, nanos, finalized, ..self.header.clone() },
            objects: objects.into_list(),
            windows,
            unfinished,
            targets: sums.targets.into_iter().collect(),
            sites,
            activity,
            spans,
        }
    }
}

impl WindowState {
    #[cold]
    fn ask_name(&mut self, program: &impl Program) {
        self.has_asked_name = true;
        let name = program.window_name();
        if !name.is_empty() && !matches!(&*self.group, Group::Named(old) if *old == name) {
            self.group = Arc::new(Group::Named(name));
        }
    }

    fn span(&self, call: Call) -> KeptSpan {
        let target = call.target.and_then(|rank| self.calls.targets.get(&rank)?.rank);
        KeptSpan { call: call.name, group: self.group.clone(), target }
    }
}

/// Makes room in a full table. Taking half at once gives a new entry time to gain weight.
fn take_lighter_half<K: Ord, V>(
    table: &mut BTreeMap<K, V>,
    weight: impl Fn(&V) -> u64,
) -> Vec<(K, V)> {
    let mut entries: Vec<_> = std::mem::take(table).into_iter().collect();
    entries.sort_by_cached_key(|(_, value)| weight(value));
    table.extend(entries.split_off(entries.len() / 2));
    entries
}

/// Counts are whole between any two statements, so a panic cannot have spoilt them.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
