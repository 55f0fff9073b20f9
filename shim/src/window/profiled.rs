//! The calls of a window while a profile is recorded. Each times the window's own call, so that other windows
//! pay nothing.

#![allow(clippy::too_many_arguments, reason = "these are MPI's arguments")]

use std::{
    ffi::c_int,
    hash::BuildHasher,
    mem::transmute_copy,
    ptr,
    sync::atomic::{AtomicU64, Ordering::Relaxed},
};

use osc_rdma::{Error, Route, Window};
use rsrdma_profile::{
    format::Stack,
    record::{self, Call, Flush, Operation, Outcome, Program, Timing},
};
use rustc_hash::FxBuildHasher;

use super::{groups, module, name_of};
use crate::{
    datatype::{self, Uncached},
    ompi::{
        abi::{Narrow, OscModule, Widths},
        mpi::{self, Aint, Datatype, Group, Op, Request, Win},
    },
    profile::{self, Profile},
    stack,
};

/// How many of the application's frames a call site has. Libraries such as Global Arrays take several.
const SITE_DEPTH: usize = 8;
/// A window goes by its first frame that is not a tool's wrapper. Each frame costs about a microsecond.
const WINDOW_DEPTH: usize = 2;

pub(super) struct Profiled {
    profile: &'static Profile,
    window: record::Window,
    /// The table that it has taken the place of.
    calls: OscModule<Narrow>,
}

struct Caller(Win);

impl Program for Caller {
    fn window_name(&self) -> String {
        // SAFETY: the recorder asks only within a call on this window.
        unsafe { name_of(self.0) }
    }

    fn job_rank(&self, rank: usize) -> Option<u32> {
        // SAFETY: as above.
        unsafe { groups::rank_in_world(self.0, rank) }
    }

    fn stack(&self) -> Stack {
        stack::of_application(SITE_DEPTH)
    }
}

impl Profiled {
    /// If there is a profile, takes the place of the `calls` of a window whose constructor `began` then.
    pub(super) fn new<W: Widths>(calls: &mut OscModule<Narrow>, began: u64) -> Option<Box<Self>> {
        let profile = profile::active()?;
        let window = profile.recorder.add_window(stack::of_application(WINDOW_DEPTH), began);
        // SAFETY: the tables differ only in the arguments of their functions.
        let timed = unsafe { transmute_copy(&table::<W>(transmute_copy(calls))) };
        Some(Box::new(Self { profile, window, calls: std::mem::replace(calls, timed) }))
    }

    /// Runs the collective part of a constructor, which has this name and began at `start`.
    pub(super) fn construct(
        &mut self,
        win: Win,
        name: &'static str,
        start: u64,
        make: impl FnOnce() -> Result<Window, Error>,
    ) -> Result<Window, Error> {
        let call = Call { name, target: None, start, timing: Timing::Waiting };
        let window = self.record(win, call, || (make(), Outcome::Other))?;
        let (lock_waits, now) = (Box::new(window.remote_lock_waits()), self.profile.now());
        self.profile.recorder.identify(&mut self.window, window.is_threaded(), lock_waits, now);
        Ok(window)
    }

    /// No call tells us of a new name, so it is asked once more before the window goes.
    pub(super) fn note_name(&self, win: Win) {
        self.profile.recorder.ask_name(&self.window, &Caller(win));
    }

    /// Runs `body` as a call that may wait. It is kept apart, so that an idle flush needs no frame.
    #[inline(never)]
    pub(super) fn time<T>(
        &self,
        win: Win,
        name: &'static str,
        rank: Option<c_int>,
        body: impl FnOnce() -> (T, Outcome),
    ) -> T {
        self.record(win, self.begin(name, rank, Timing::Waiting), body)
    }

    #[inline]
    fn begin(&self, name: &'static str, rank: Option<c_int>, timing: Timing) -> Call {
        let target = rank.and_then(|rank| rank.try_into().ok());
        Call { name, target, start: self.profile.now(), timing }
    }

    #[inline]
    fn record<T>(&self, win: Win, call: Call, body: impl FnOnce() -> (T, Outcome)) -> T {
        let (recorder, caller) = (&self.profile.recorder, Caller(win));
        recorder.enter(&self.window, call, &caller);
        let (answer, outcome) = body();
        recorder.leave(&self.window, call, || self.profile.now(), outcome, &caller);
        answer
    }

    #[inline]
    fn flush(
        &self,
        (win, window): (Win, &Window),
        flush: Flush,
        rank: Option<c_int>,
        call: impl FnOnce() -> c_int,
    ) -> c_int {
        if window.is_idle(rank.map(|rank| rank as usize)) {
            self.window.count_idle_flush(flush);
            return call();
        }
        self.time(win, flush.name(), rank, move || (call(), flush.outcome()))
    }

    /// Makes the call of an operation.
    ///
    /// # Safety
    /// The target's datatype must be a datatype.
    #[inline]
    unsafe fn operate(
        &self,
        (win, window): (Win, &Window),
        (name, kind): (&'static str, Kind),
        target @ (rank, count, datatype): (c_int, usize, Datatype),
        call: impl FnOnce() -> c_int,
    ) -> c_int {
        // SAFETY: the caller's promise.
        let bytes = unsafe { datatype::known_layout(datatype) }
            .map_or(0, |layout| layout.size().saturating_mul(count));
        let timing = match (window.is_mapped(rank as usize), bytes) {
            (false, _) => Some(Timing::Waiting),
            (true, 1..=record::SHORT) => self.window.short_timing(),
            (true, _) => Some(Timing::Immediate),
        };
        let Some(timing) = timing else {
            let code = call();
            if code != mpi::SUCCESS {
                return self.time(win, name, Some(rank), || (code, Outcome::Other));
            }
            let operation = kind.operation(Route::MAPPED, bytes);
            self.window.count_short(name, operation, rank as usize, &Caller(win));
            return code;
        };
        // SAFETY: the caller's promise.
        let body = || unsafe { self.describe(window, target, kind, call) };
        self.record(win, self.begin(name, Some(rank), timing), body)
    }

    /// Makes the call, and describes its operation.
    ///
    /// # Safety
    /// `datatype` must be a datatype.
    #[inline(never)]
    unsafe fn describe(
        &self,
        window: &Window,
        (rank, count, datatype): (c_int, usize, Datatype),
        kind: Kind,
        call: impl FnOnce() -> c_int,
    ) -> (c_int, Outcome) {
        let (uncached, new_since) =
            (Uncached::default(), (!datatype::is_known(datatype)).then(|| self.profile.now()));
        // SAFETY: the caller's promise.
        let layout = unsafe { datatype::layout(datatype, &uncached) }.ok();
        let analysis = new_since.map(|since| self.profile.now().saturating_sub(since));
        let target = rank as usize;
        let (code, route) = window.with_route(target, call);
        let started = || {
            let layout = layout.filter(|_| code == mpi::SUCCESS && rank >= 0)?;
            let footprint = layout.footprint(count).filter(|whole| whole.len > 0)?;
            let rebuilt_datatype =
                analysis.filter(|_| was_seen((footprint.len, footprint.high - footprint.low)));
            let operation = kind.operation(route, footprint.len);
            Some(Outcome::Started { operation, target, rebuilt_datatype })
        };
        (code, started().unwrap_or(Outcome::Other))
    }
}

impl Drop for Profiled {
    fn drop(&mut self) {
        self.profile.recorder.remove_window(&self.window);
    }
}

/// Whether a recent new datatype had the same size and extent.
fn was_seen(shape: (usize, isize)) -> bool {
    static RECENT: [AtomicU64; 64] = [const { AtomicU64::new(0) }; _];
    let hash = FxBuildHasher.hash_one(shape);
    RECENT[hash as usize % RECENT.len()].swap(hash, Relaxed) == hash
}

/// Whether an operation brings data back.
#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Writes,
    Fetches,
}

impl Kind {
    #[inline]
    fn operation(
        self,
        Route { protocol, is_mapped, is_private }: Route,
        bytes: usize,
    ) -> Operation {
        let fetches = self == Self::Fetches;
        Operation { protocol, bytes: bytes as u64, fetches, is_mapped, is_private }
    }
}

/// Times a lock call, which is contended if the window's count of such requests has grown.
fn lock(window: &Window, rank: c_int, call: impl FnOnce() -> c_int) -> (c_int, Outcome) {
    let (before, code) = (window.contended_locks(), call());
    let has_waited = window.contended_locks() != before && rank >= 0;
    (
        code,
        if has_waited {
            Outcome::AwaitedLock { target: rank as usize }
        } else {
            Outcome::Synchronised
        },
    )
}

/// `calls`, with each that moves data or synchronises timed.
fn table<W: Widths>(mut calls: OscModule<W>) -> OscModule<W> {
    macro_rules! replace {
        ($name:ident($($argument:ident: $type:ty),*) $win:ident, |$profiled:ident, $window:pat_param, $call:ident| $body:expr) => {{
            unsafe extern "C" fn $name<W: Widths>($($argument: $type),*) -> c_int {
                // SAFETY: Open MPI passes a window of ours, whose own table takes the same arguments.
                unsafe {
                    let module = module($win);
                    let $profiled = module.profiled.as_deref().expect("only a profiled window has this table");
                    let own = (*ptr::from_ref(&$profiled.calls).cast::<OscModule<W>>()).$name;
                    let ($window, $call) = (&module.window, move || own($($argument),*));
                    $body
                }
            }
            calls.$name = $name::<W>;
        }};
    }
    macro_rules! operation {
        ($mpi_name:literal $name:ident $arguments:tt $win:ident, $kind:ident, $target:expr) => {
            replace!($name $arguments $win, |profiled, window, call| profiled.operate(($win, window), ($mpi_name, Kind::$kind), $target, call))
        };
    }
    macro_rules! operations {
        ($($mpi_name:literal $name:ident, $request_mpi_name:literal $request_name:ident, $kind:ident($($before:ident: $type:ty),*) $($op:ident)?;)*) => {$(
            operation!($mpi_name $name($($before: $type,)* rank: c_int, displacement: Aint, count: W::Count, datatype: Datatype, $($op: Op,)? win: Win)
                win, $kind, (rank, count.try_into().unwrap_or(0), datatype));
            operation!($request_mpi_name $request_name($($before: $type,)* rank: c_int, displacement: Aint, count: W::Count, datatype: Datatype, $($op: Op,)? win: Win, request: *mut Request)
                win, $kind, (rank, count.try_into().unwrap_or(0), datatype));
        )*};
    }
    macro_rules! flushes {
        ($($flush:ident $name:ident $arguments:tt $win:ident, $rank:expr;)*) => {$(
            replace!($name $arguments $win, |profiled, window, call| profiled.flush(($win, window), Flush::$flush, $rank, call));
        )*};
    }
    macro_rules! synchronisation {
        ($($mpi_name:literal $name:ident $arguments:tt $win:ident, $rank:expr, $outcome:expr;)*) => {$(
            replace!($name $arguments $win, |profiled, _, call| profiled.time($win, $mpi_name, $rank, || (call(), $outcome)));
        )*};
    }
    operations! {
        "MPI_Put" put, "MPI_Rput" rput, Writes(origin: *mut u8, origin_count: W::Count, origin_type: Datatype);
        "MPI_Get" get, "MPI_Rget" rget, Fetches(origin: *mut u8, origin_count: W::Count, origin_type: Datatype);
        "MPI_Accumulate" accumulate, "MPI_Raccumulate" raccumulate, Writes(origin: *mut u8, origin_count: W::Count, origin_type: Datatype) op;
        "MPI_Get_accumulate" get_accumulate, "MPI_Rget_accumulate" rget_accumulate,
            Fetches(origin: *mut u8, origin_count: W::Count, origin_type: Datatype, result: *mut u8, result_count: W::Count, result_type: Datatype) op;
    }
    operation!("MPI_Fetch_and_op" fetch_and_op(origin: *mut u8, result: *mut u8, datatype: Datatype, rank: c_int, displacement: Aint, op: Op, win: Win)
        win, Fetches, (rank, 1, datatype));
    operation!("MPI_Compare_and_swap" compare_and_swap(origin: *const u8, compare: *const u8, result: *mut u8, datatype: Datatype, rank: c_int, displacement: Aint, win: Win)
        win, Fetches, (rank, 1, datatype));
    replace!(lock(kind: c_int, rank: c_int, modes: c_int, win: Win)
        win, |profiled, window, call| profiled.time(win, "MPI_Win_lock", Some(rank), || self::lock(window, rank, call)));
    flushes! {
        One flush(rank: c_int, win: Win) win, Some(rank);
        All flush_all(win: Win) win, None;
        LocalOne flush_local(rank: c_int, win: Win) win, Some(rank);
        LocalAll flush_local_all(win: Win) win, None;
    }
    synchronisation! {
        "MPI_Win_fence" fence(modes: c_int, win: Win) win, None, Outcome::EndedEpoch;
        "MPI_Win_post" post(group: Group, modes: c_int, win: Win) win, None, Outcome::Synchronised;
        "MPI_Win_start" start(group: Group, modes: c_int, win: Win) win, None, Outcome::Synchronised;
        "MPI_Win_complete" complete(win: Win) win, None, Outcome::EndedEpoch;
        "MPI_Win_wait" wait(win: Win) win, None, Outcome::Synchronised;
        "MPI_Win_test" test(win: Win, is_over: *mut c_int) win, None, Outcome::Synchronised;
        "MPI_Win_lock_all" lock_all(modes: c_int, win: Win) win, None, Outcome::Synchronised;
        "MPI_Win_sync" sync(win: Win) win, None, Outcome::Synchronised;
        "MPI_Win_unlock" unlock(rank: c_int, win: Win) win, Some(rank), Outcome::Flushed { is_local: false };
        "MPI_Win_unlock_all" unlock_all(win: Win) win, None, Outcome::Flushed { is_local: false };
        "MPI_Win_attach" win_attach(win: Win, start: *mut u8, len: usize) win, None, Outcome::Other;
        "MPI_Win_detach" win_detach(win: Win, start: *const u8) win, None, Outcome::Other;
    }
    calls
}
