//! The calls that open and close a window's epochs.

use std::ffi::c_int;

use osc_rdma::LockKind;

use super::{calls, peer, serve};
use crate::{
    fault::Fault,
    ompi::mpi::{self, Group, Win},
};

calls! {
    "MPI_Win_fence" fence(modes: c_int, win: Win) |win, module| module.window.active().fence(modes & mpi::MODE_NOSUCCEED != 0)?;

    "MPI_Win_post" post(group: Group, modes: c_int, win: Win) |win, module|
        module.posted_to.with_ranks(group, win, |ranks| module.window.active().post(ranks, no_check(modes)))?;
    "MPI_Win_start" start(group: Group, modes: c_int, win: Win) |win, module|
        module.started_on.with_ranks(group, win, |ranks| module.window.active().start(ranks, no_check(modes)))?;
    "MPI_Win_complete" complete(win: Win) |win, module| module.window.active().complete()?;
    "MPI_Win_wait" wait(win: Win) |win, module| module.window.active().wait()?;
    "MPI_Win_test" test(win: Win, is_over: *mut c_int) |win, module| is_over.write(module.window.active().test()?.into());

    "MPI_Win_lock" lock_one(kind: c_int, rank: c_int, modes: c_int, win: Win) |win, module|
        if rank != mpi::PROC_NULL { module.window.passive().lock(peer(rank), lock_kind(kind)?, no_check(modes))? };
    "MPI_Win_unlock" unlock(rank: c_int, win: Win) |win, module|
        if rank != mpi::PROC_NULL { module.window.passive().unlock(peer(rank))? };
    "MPI_Win_lock_all" lock_all(modes: c_int, win: Win) |win, module| module.window.passive().lock_all(no_check(modes))?;
    "MPI_Win_unlock_all" unlock_all(win: Win) |win, module| module.window.passive().unlock_all()?;
}

#[inline]
fn no_check(modes: c_int) -> bool {
    modes & mpi::MODE_NOCHECK != 0
}

#[inline]
fn lock_kind(kind: c_int) -> Result<LockKind, Fault> {
    match kind {
        mpi::LOCK_SHARED => Ok(LockKind::Shared),
        mpi::LOCK_EXCLUSIVE => Ok(LockKind::Exclusive),
        _ => Err(Fault::new(mpi::ERR_LOCKTYPE, format_args!("no lock has the type {kind}"))),
    }
}
