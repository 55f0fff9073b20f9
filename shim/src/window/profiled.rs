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

use osc_rdma::{Error, Window};
use rsrdma_profile::{
    format::Stack,
    record::{self, Call, Operation, Outcome, Program},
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

pub(super) struct Profiled {
    profile: &'static Profile,
    window: record::Window,
    /// The table that it has taken the place of.
    calls: Option<OscModule<Narrow>>,
    /// When the constructor began.
    began: u64,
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
        stack::of_application()
    }
}

impl Profiled {
    /// Starts the profile of a window that is about to be made, if there is one.
    pub(super) fn new() -> Option<Box<Self>> {
        let profile = profile::active()?;
        let began = profile.now();
        Some(Box::new(Self {
            profile,
            window: profile.recorder.add_window(stack::of_application()),
            began,
            calls: None,
        }))
    }

    pub(super) fn take_over<W: Widths>(&mut self, calls: &mut OscModule<Narrow>) {
        // SAFETY: the tables differ only in the arguments of their functions.
        self.calls = Some(unsafe {
            std::mem::replace(calls, transmute_copy(&table::<W>(transmute_copy(calls))))
        });
    }

    /// Runs the collective part of the constructor, which has this name.
    pub(super) fn construct(
        &self,
        win: Win,
        name: &'static str,
        make: impl FnOnce() -> Result<Window, Error>,
    ) -> Result<Window, Error> {
        let (recorder, call) =
            (&self.profile.recorder, Call { name, target: None, start: self.began });
        recorder.enter(&self.window, call, &Caller(win));
        let made = make();
        recorder.leave(&self.window, call, || self.profile.now(), Outcome::Other, &Caller(win));
        made.inspect(|window| {
            recorder.identify(
                &self.window,
                Box::new(window.remote_lock_waits()),
                self.profile.now(),
            )
        })
    }

    /// No call tells us of a new name, so it is asked once more before the window goes.
    pub(super) fn note_name(&self, win: Win) {
        self.profile.recorder.ask_name(&self.window, &Caller(win));
    }

    #[inline]
    pub(super) fn time<T>(
        &self,
        win: Win,
        name: &'static str,
        rank: Option<c_int>,
        may_wait: bool,
        body: impl FnOnce() -> (T, Outcome),
    ) -> T {
        let (Profile { recorder, .. }, caller) = (self.profile, Caller(win));
        let call = Call {
            name,
            target: rank.and_then(|rank| rank.try_into().ok()),
            start: self.profile.now(),
        };
        if may_wait {
            recorder.enter(&self.window, call, &caller);
        }
        let (answer, outcome) = body();
        recorder.leave(&self.window, call, || self.profile.now(), outcome, &caller);
        answer
    }

    /// Makes the call, and describes its operation.
    ///
    /// # Safety
    /// `datatype` must be a datatype.
    #[inline]
    unsafe fn operate(
        &self,
        window: &Window,
        (rank, count, datatype): (usize, usize, Datatype),
        kind: Kind,
        call: impl FnOnce() -> c_int,
    ) -> (c_int, Outcome) {
        let (uncached, new_since) =
            (Uncached::default(), (!datatype::is_known(datatype)).then(|| self.profile.now()));
        // SAFETY: the caller's promise.
        let layout = unsafe { datatype::layout(datatype, &uncached) }.ok();
        let analysis = new_since.map(|since| self.profile.now().saturating_sub(since));
        let (mapped_before, code) = (window.mapped_operations(), call());
        let footprint =
            layout.and_then(|layout| layout.footprint(count)).filter(|whole| whole.len > 0);
        let (mpi::SUCCESS, Some(footprint)) = (code, footprint) else {
            return (code, Outcome::Other);
        };
        let Some(route) = window.route(rank, kind.is_atomic, footprint, mapped_before) else {
            return (code, Outcome::Other);
        };
        let operation = Operation {
            protocol: route.protocol,
            bytes: footprint.len as u64,
            fetches: kind.fetches,
            is_mapped: route.is_mapped,
            is_private: route.is_private,
        };
        let rebuilt_datatype =
            analysis.filter(|_| was_seen((footprint.len, footprint.high - footprint.low)));
        (code, Outcome::Started { operation, target: rank, rebuilt_datatype })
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

#[derive(Clone, Copy)]
struct Kind {
    is_atomic: bool,
    fetches: bool,
}

const PUT: Kind = Kind { is_atomic: false, fetches: false };
const GET: Kind = Kind { is_atomic: false, fetches: true };
const ACCUMULATE: Kind = Kind { is_atomic: true, fetches: false };
const FETCH: Kind = Kind { is_atomic: true, fetches: true };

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
    macro_rules! timed {
        ($mpi_name:literal $name:ident($($argument:ident: $type:ty),*) $win:ident, $rank:expr, |$profiled:pat_param, $window:pat_param, $call:ident| $body:expr) => {{
            unsafe extern "C" fn $name<W: Widths>($($argument: $type),*) -> c_int {
                // SAFETY: only a profiled window has this table, and its own takes the same arguments.
                unsafe {
                    let module = module($win);
                    let profiled = module.profiled.as_deref().unwrap_unchecked();
                    let own = (*ptr::from_ref(profiled.calls.as_ref().unwrap_unchecked()).cast::<OscModule<W>>()).$name;
                    let ($profiled, $window, $call) = (profiled, &module.window, || own($($argument),*));
                    let rank: Option<c_int> = $rank;
                    if let Some(index) = record::FLUSHES.iter().position(|&flush| flush == $mpi_name)
                        && module.window.is_idle(rank.map(|rank| rank as usize))
                    {
                        profiled.window.count_idle_flush(index);
                        return own($($argument),*);
                    }
                    let is_operation = !$mpi_name.starts_with("MPI_Win_");
                    let may_wait = !(is_operation && rank.is_some_and(|rank| module.window.is_mapped(rank as usize)));
                    profiled.time($win, $mpi_name, rank, may_wait, || $body)
                }
            }
            calls.$name = $name::<W>;
        }};
    }
    macro_rules! operations {
        ($($mpi_name:literal $name:ident, $request_mpi_name:literal $request_name:ident, $kind:ident($($before:ident: $type:ty),*) $($op:ident)?;)*) => {$(
            timed!($mpi_name $name($($before: $type,)* rank: c_int, displacement: Aint, count: W::Count, datatype: Datatype, $($op: Op,)? win: Win)
                win, Some(rank), |profiled, window, call| profiled.operate(window, (rank as usize, count.try_into().unwrap_or(0), datatype), $kind, call));
            timed!($request_mpi_name $request_name($($before: $type,)* rank: c_int, displacement: Aint, count: W::Count, datatype: Datatype, $($op: Op,)? win: Win, request: *mut Request)
                win, Some(rank), |profiled, window, call| profiled.operate(window, (rank as usize, count.try_into().unwrap_or(0), datatype), $kind, call));
        )*};
    }
    macro_rules! synchronisation {
        ($($mpi_name:literal $name:ident $arguments:tt $win:ident, $rank:expr, $outcome:expr;)*) => {$(
            timed!($mpi_name $name $arguments $win, $rank, |_, _, call| (call(), $outcome));
        )*};
    }
    operations! {
        "MPI_Put" put, "MPI_Rput" rput, PUT(origin: *mut u8, origin_count: W::Count, origin_type: Datatype);
        "MPI_Get" get, "MPI_Rget" rget, GET(origin: *mut u8, origin_count: W::Count, origin_type: Datatype);
        "MPI_Accumulate" accumulate, "MPI_Raccumulate" raccumulate, ACCUMULATE(origin: *mut u8, origin_count: W::Count, origin_type: Datatype) op;
        "MPI_Get_accumulate" get_accumulate, "MPI_Rget_accumulate" rget_accumulate,
            FETCH(origin: *mut u8, origin_count: W::Count, origin_type: Datatype, result: *mut u8, result_count: W::Count, result_type: Datatype) op;
    }
    timed!("MPI_Fetch_and_op" fetch_and_op(origin: *mut u8, result: *mut u8, datatype: Datatype, rank: c_int, displacement: Aint, op: Op, win: Win)
        win, Some(rank), |profiled, window, call| profiled.operate(window, (rank as usize, 1, datatype), FETCH, call));
    timed!("MPI_Compare_and_swap" compare_and_swap(origin: *const u8, compare: *const u8, result: *mut u8, datatype: Datatype, rank: c_int, displacement: Aint, win: Win)
        win, Some(rank), |profiled, window, call| profiled.operate(window, (rank as usize, 1, datatype), FETCH, call));
    timed!("MPI_Win_lock" lock(kind: c_int, rank: c_int, modes: c_int, win: Win) win, Some(rank), |_, window, call| self::lock(window, rank, call));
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
        "MPI_Win_flush" flush(rank: c_int, win: Win) win, Some(rank), Outcome::Flushed { is_local: false };
        "MPI_Win_flush_all" flush_all(win: Win) win, None, Outcome::Flushed { is_local: false };
        "MPI_Win_flush_local" flush_local(rank: c_int, win: Win) win, Some(rank), Outcome::Flushed { is_local: true };
        "MPI_Win_flush_local_all" flush_local_all(win: Win) win, None, Outcome::Flushed { is_local: true };
        "MPI_Win_attach" win_attach(win: Win, start: *mut u8, len: usize) win, None, Outcome::Other;
        "MPI_Win_detach" win_detach(win: Win, start: *const u8) win, None, Outcome::Other;
    }
    calls
}
