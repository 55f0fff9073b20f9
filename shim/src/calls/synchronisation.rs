//! The calls that open and close a window's epochs, and that complete its operations.

use std::ffi::c_int;

use osc_rdma::{LockKind, Synchronisation::*};
use rsrdma_abi::{Constants, Group, Win};

use super::{
    arguments::{answer_at, peer},
    binding::{Binding, calls, serve},
};
use crate::{face::constants, fault::Fault};

calls! {
    "MPI_Win_fence" fence(modes: c_int, win: Win) |win, window| {
        let others = |mpi: &Constants| mpi.mode_nostore | mpi.mode_noput | mpi.mode_noprecede;
        window.synchronise(Fence { no_succeed: asserts(modes, |mpi| mpi.mode_nosucceed, others)? })?
    };

    "MPI_Win_post" post(group: Group, modes: c_int, win: Win) |win, window| {
        let no_check = asserts(modes, |mpi| mpi.mode_nocheck, |mpi| mpi.mode_nostore | mpi.mode_noput)?;
        let post = |origins: &[usize]| window.synchronise(Post { origins, no_check });
        window.posted_to.with_ranks(Group(group.0 & B::handle_mask()), window.group(), post)?
    };
    "MPI_Win_start" start(group: Group, modes: c_int, win: Win) |win, window| {
        let no_check = no_check(modes)?;
        let start = |targets: &[usize]| window.synchronise(Start { targets, no_check });
        window.started_on.with_ranks(Group(group.0 & B::handle_mask()), window.group(), start)?
    };
    "MPI_Win_complete" complete(win: Win) |win, window| window.synchronise(Complete)?;
    "MPI_Win_wait" wait(win: Win) |win, window| window.synchronise(Wait)?;
    "MPI_Win_test" test(win: Win, is_over: Option<&mut c_int>) |win, window| {
        let is_over = answer_at(is_over)?;
        *is_over = window.synchronise(Test)?.into();
    };

    "MPI_Win_lock" lock(kind: c_int, rank: c_int, modes: c_int, win: Win) |win, window| if is_somebody(rank) {
        let unknown = || Fault::new(|mpi| mpi.err_locktype, format_args!("no lock has the type {kind}"));
        window.synchronise(Lock { rank: peer(rank), kind: lock_kind(kind).ok_or_else(unknown)?, no_check: no_check(modes)? })?;
    }, unless modes == 0 && lock_kind(kind).is_some_and(|kind| window.engine.try_lock(peer(rank), kind));
    "MPI_Win_unlock" unlock(rank: c_int, win: Win) |win, window|
        if is_somebody(rank) { window.synchronise(Unlock(Some(peer(rank))))?; },
        unless window.engine.try_unlock(peer(rank));
    "MPI_Win_lock_all" lock_all(modes: c_int, win: Win) |win, window| window.synchronise(LockAll { no_check: no_check(modes)? })?;
    "MPI_Win_unlock_all" unlock_all(win: Win) |win, window| window.synchronise(Unlock(None))?;

    "MPI_Win_flush" flush(rank: c_int, win: Win) |win, window|
        if is_somebody(rank) { window.synchronise(Flush(Some(peer(rank))))?; },
        unless window.engine.try_flush(Some(peer(rank)), false);
    "MPI_Win_flush_all" flush_all(win: Win) |win, window| window.synchronise(Flush(None))?,
        unless window.engine.try_flush(None, false);
    "MPI_Win_flush_local" flush_local(rank: c_int, win: Win) |win, window|
        if is_somebody(rank) { window.synchronise(FlushLocal(Some(peer(rank))))?; },
        unless window.engine.try_flush(Some(peer(rank)), true);
    "MPI_Win_flush_local_all" flush_local_all(win: Win) |win, window| window.synchronise(FlushLocal(None))?,
        unless window.engine.try_flush(None, true);
    "MPI_Win_sync" sync(win: Win) |win, window| window.synchronise(Sync)?;
}

/// Whether a rank is not `MPI_PROC_NULL`, which is negative in every ABI.
#[inline(always)]
fn is_somebody(rank: c_int) -> bool {
    rank >= 0 || rank != constants().proc_null
}

/// Whether `modes` has the one assertion that matters to a call, which also allows some `others`.
#[inline(always)]
fn asserts(
    modes: c_int,
    one: fn(&Constants) -> c_int,
    others: fn(&Constants) -> c_int,
) -> Result<bool, Fault> {
    if modes == 0 {
        return Ok(false);
    }
    match modes & !(one(constants()) | others(constants())) {
        0 => Ok(modes & one(constants()) != 0),
        _ => Err(Fault::new(
            |mpi| mpi.err_assert,
            format_args!("it does not take the assertion {modes}"),
        )),
    }
}

#[inline(always)]
fn no_check(modes: c_int) -> Result<bool, Fault> {
    asserts(modes, |mpi| mpi.mode_nocheck, |_| 0)
}

#[inline]
fn lock_kind(kind: c_int) -> Option<LockKind> {
    match constants() {
        mpi if kind == mpi.lock_shared => Some(LockKind::Shared),
        mpi if kind == mpi.lock_exclusive => Some(LockKind::Exclusive),
        _ => None,
    }
}
