//! The profile as a layer around a window: it times each call, and tells the recorder what that has done.

#![allow(unsafe_code, reason = "three calls pass their caller's promise on")]

use std::{
    hash::BuildHasher,
    sync::atomic::{AtomicU64, Ordering::Relaxed},
};

use osc_rdma::{
    Call, CallOptions, IndexedCall, Invocation, Result, Rma, Route, RowObserver, RowOperation,
    Synchronisation, Target, Window, memory::Span,
};
use rsrdma_source::Stack;
use rustc_hash::FxBuildHasher;

use crate::record::{self, Flush, Operation, Outcome, Program, Recorder, Timing};

/// The record of one window. It begins before the window exists, and ends after it.
pub struct Recording<P: Program> {
    recorder: &'static Recorder,
    window: record::Window,
    program: P,
}

impl<P: Program> Recording<P> {
    /// Begins with a constructor that was called from `stack` at the time `start`.
    pub fn new(recorder: &'static Recorder, program: P, stack: Stack, start: u64) -> Self {
        Self { recorder, window: recorder.add_window(stack, start), program }
    }

    /// Runs the collective part of that constructor.
    pub fn construct(
        &mut self,
        name: &'static str,
        start: u64,
        make: impl FnOnce() -> Result<Window>,
    ) -> Result<Window> {
        let call = record::Call { name, target: None, start, timing: Timing::Waiting };
        let window = self.record(call, || (make(), Outcome::Other))?;
        let (lock_waits, now) = (Box::new(window.remote_lock_waits()), self.program.now());
        self.recorder.identify(&mut self.window, window.is_threaded(), lock_waits, now);
        Ok(window)
    }

    /// Runs `body` as `MPI_Win_free`.
    pub fn free<T>(&self, body: impl FnOnce() -> T) -> T {
        // No call tells us of a new name, so it is asked once more.
        self.recorder.ask_name(&self.window, &self.program);
        self.time("MPI_Win_free", None, || (body(), Outcome::EndedEpoch))
    }

    /// Runs `body` as a call that may wait.
    fn time<T>(
        &self,
        name: &'static str,
        target: Option<usize>,
        body: impl FnOnce() -> (T, Outcome),
    ) -> T {
        let start = self.program.now();
        self.record(record::Call { name, target, start, timing: Timing::Waiting }, body)
    }

    #[inline]
    fn record<T>(&self, call: record::Call, body: impl FnOnce() -> (T, Outcome)) -> T {
        let Self { recorder, window, program } = self;
        recorder.enter(window, call, program);
        let (answer, outcome) = body();
        recorder.leave(window, call, || program.now(), outcome, program);
        answer
    }
}

impl<P: Program> Drop for Recording<P> {
    fn drop(&mut self) {
        self.recorder.remove_window(&self.window);
    }
}

/// A window that is recorded.
pub struct Profiled<'a, P: Program> {
    /// Its record.
    pub recording: &'a Recording<P>,
    /// The window.
    pub inner: &'a dyn Rma,
}

impl<P: Program> Profiled<'_, P> {
    fn flush(&self, flush: Flush, rank: Option<usize>, call: Synchronisation<'_>) -> Result<bool> {
        if self.window().is_idle(rank) {
            self.recording.window.count_idle_flush(flush);
            return self.inner.synchronise(call);
        }
        self.recording.time(flush.name(), rank, || (self.inner.synchronise(call), flush.outcome()))
    }

    /// A lock was contended if the window's count of such requests has grown.
    fn lock(&self, target: usize, call: Synchronisation<'_>) -> Result<bool> {
        self.recording.time("MPI_Win_lock", Some(target), || {
            let (before, answer) = (self.window().contended_locks(), self.inner.synchronise(call));
            match self.window().contended_locks() != before {
                true => (answer, Outcome::AwaitedLock { target }),
                false => (answer, Outcome::Synchronised),
            }
        })
    }
}

impl<P: Program> Rma for Profiled<'_, P> {
    fn inner(&self) -> &dyn Rma {
        self.inner
    }

    unsafe fn issue(
        &self,
        invocation @ Invocation { name, analysis }: Invocation,
        call: Call<'_>,
        target @ Target { rank, count, layout, .. }: Target<'_>,
        options: CallOptions,
    ) -> Result<()> {
        let (recording, window) = (self.recording, self.window());
        // SAFETY: the caller's promise.
        let issue = || unsafe { self.inner.issue(invocation, call, target, options) };
        let bytes = layout.size().saturating_mul(count);
        let has_indexed_form = window.has_rows()
            && options.notify.is_none()
            && !options.is_request
            && !matches!(call, Call::CompareSwap { .. });
        let is_one_of_many = has_indexed_form && recording.window.extend_run(bytes as u64);
        let fetches = !matches!(call, Call::Put { .. } | Call::Accumulate { .. });
        let operation = |route| Operation { is_one_of_many, ..operation(route, bytes, fetches) };
        let timing = match (window.is_mapped(rank), bytes, analysis) {
            (false, ..) => Some(Timing::Waiting),
            (true, 1..=record::SHORT, None) => recording.window.short_timing(),
            (true, ..) => Some(Timing::Immediate),
        };
        let Some(timing) = timing else {
            issue().inspect_err(|_| recording.time(name, Some(rank), || ((), Outcome::Other)))?;
            recording.window.count_short(name, operation(Route::MAPPED), rank, &recording.program);
            return Ok(());
        };

        let analysis = analysis.map(|time| time.as_nanos() as u64);
        let start = recording.program.now().saturating_sub(analysis.unwrap_or(0));
        recording.record(record::Call { name, target: Some(rank), start, timing }, || {
            let (answer, route) = window.with_route(rank, issue);
            let whole = layout.footprint(count).filter(|whole| answer.is_ok() && whole.len > 0);
            let started = whole.map(|whole| Outcome::Started {
                operation: operation(route),
                target: rank,
                rebuilt_datatype: analysis
                    .filter(|_| was_seen((whole.len, whole.high - whole.low))),
            });
            (answer, started.unwrap_or(Outcome::Other))
        })
    }

    unsafe fn issue_indexed(
        &self,
        invocation @ Invocation { name, .. }: Invocation,
        call: IndexedCall<'_>,
        observe: &mut RowObserver<'_>,
    ) -> Result<()> {
        let Recording { window, program, .. } = self.recording;
        let bytes = call.layout.size().saturating_mul(call.width);
        let fetches = matches!(call.operation, RowOperation::Get | RowOperation::FetchAndOp(_));
        self.recording.time(name, None, || {
            // Most of the time is likely to go to the most rows that are not mapped.
            let (mut heaviest, mut outcome) = ((false, 0), Outcome::Other);
            let mut count = |target, rows, route: Route| {
                let operation = operation(route, bytes, fetches);
                window.count_rows(name, (operation, rows as u64), target, program);
                if (!route.is_mapped, rows) > heaviest {
                    heaviest = (!route.is_mapped, rows);
                    outcome = Outcome::StartedRows { operation, target };
                }
                observe(target, rows, route);
            };
            // SAFETY: the caller's promise.
            (unsafe { self.inner.issue_indexed(invocation, call, &mut count) }, outcome)
        })
    }

    fn synchronise(&self, call: Synchronisation<'_>) -> Result<bool> {
        use Synchronisation as S;
        const UNLOCKED: Outcome = Outcome::Flushed { is_local: false };
        self.recording.window.end_run();
        let (name, rank, outcome) = match call {
            S::Flush(rank @ Some(_)) => return self.flush(Flush::One, rank, call),
            S::Flush(None) => return self.flush(Flush::All, None, call),
            S::FlushLocal(rank @ Some(_)) => return self.flush(Flush::LocalOne, rank, call),
            S::FlushLocal(None) => return self.flush(Flush::LocalAll, None, call),
            S::Lock { rank, .. } => return self.lock(rank, call),
            S::Fence { .. } => ("MPI_Win_fence", None, Outcome::EndedEpoch),
            S::Post { .. } => ("MPI_Win_post", None, Outcome::Synchronised),
            S::Start { .. } => ("MPI_Win_start", None, Outcome::Synchronised),
            S::Complete => ("MPI_Win_complete", None, Outcome::EndedEpoch),
            S::Wait => ("MPI_Win_wait", None, Outcome::Synchronised),
            S::Test => ("MPI_Win_test", None, Outcome::Synchronised),
            S::LockAll { .. } => ("MPI_Win_lock_all", None, Outcome::Synchronised),
            S::Sync => ("MPI_Win_sync", None, Outcome::Synchronised),
            S::Unlock(rank @ Some(_)) => ("MPI_Win_unlock", rank, UNLOCKED),
            S::Unlock(None) => ("MPI_Win_unlock_all", None, UNLOCKED),
        };
        self.recording.time(name, rank, || (self.inner.synchronise(call), outcome))
    }

    unsafe fn attach(&self, memory: Span) -> Result<()> {
        // SAFETY: the caller's promise.
        let attach = || (unsafe { self.inner.attach(memory) }, Outcome::Other);
        self.recording.time("MPI_Win_attach", None, attach)
    }

    fn detach(&self, start: *const u8) -> Result<()> {
        self.recording.time("MPI_Win_detach", None, || (self.inner.detach(start), Outcome::Other))
    }

    fn other(&self, name: &'static str, awaits_peers: bool, body: &mut dyn FnMut()) {
        let outcome = if awaits_peers { Outcome::Synchronised } else { Outcome::Other };
        self.recording.time(name, None, || (self.inner.other(name, awaits_peers, body), outcome));
    }
}

#[inline]
fn operation(
    Route { protocol, is_mapped, is_private }: Route,
    bytes: usize,
    fetches: bool,
) -> Operation {
    Operation {
        protocol,
        bytes: bytes as u64,
        fetches,
        is_mapped,
        is_private,
        is_one_of_many: false,
    }
}

/// Whether a recent new datatype had the same size and extent.
fn was_seen(shape: (usize, isize)) -> bool {
    static RECENT: [AtomicU64; 64] = [const { AtomicU64::new(0) }; _];
    let hash = FxBuildHasher.hash_one(shape);
    RECENT[hash as usize % RECENT.len()].swap(hash, Relaxed) == hash
}
