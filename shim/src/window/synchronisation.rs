//! The calls that open, close and flush a window's epochs.

use std::ffi::c_int;

use osc_rdma::LockKind;

use super::{peer, serve};
use crate::{
    fault::Fault,
    ompi::mpi::{self, Group, Win},
};

/// Defines calls of the module table. Each body has its window's module, and may use `?`.
macro_rules! calls {
    ($($mpi_name:literal $name:ident($($argument:ident: $type:ty),*) |$win:ident, $module:ident| $body:expr;)*) => {$(
        pub(super) unsafe extern "C" fn $name($($argument: $type),*) -> c_int {
            // SAFETY: Open MPI passes a window of ours, and arguments that it has checked.
            unsafe {
                serve($win, $mpi_name, |$module| {
                    $body;
                    Ok(())
                })
            }
        }
    )*};
}

calls! {
    "MPI_Win_fence" fence(modes: c_int, win: Win) |win, module| module.window.fence(modes & mpi::MODE_NOSUCCEED != 0)?;

    "MPI_Win_post" post(group: Group, modes: c_int, win: Win) |win, module|
        module.posted_to.with_ranks(group, win, |ranks| module.window.post(ranks, no_check(modes)))?;
    "MPI_Win_start" start(group: Group, modes: c_int, win: Win) |win, module|
        module.started_on.with_ranks(group, win, |ranks| module.window.start(ranks, no_check(modes)))?;
    "MPI_Win_complete" complete(win: Win) |win, module| module.window.complete()?;
    "MPI_Win_wait" wait(win: Win) |win, module| module.window.wait()?;
    "MPI_Win_test" test(win: Win, is_over: *mut c_int) |win, module| is_over.write(module.window.test()?.into());

    "MPI_Win_lock" lock_one(kind: c_int, rank: c_int, modes: c_int, win: Win) |win, module|
        if rank != mpi::PROC_NULL { module.window.lock(peer(rank), lock_kind(kind)?, no_check(modes))? };
    "MPI_Win_unlock" unlock(rank: c_int, win: Win) |win, module|
        if rank != mpi::PROC_NULL { module.window.unlock(peer(rank))? };
    "MPI_Win_lock_all" lock_all(modes: c_int, win: Win) |win, module| module.window.lock_all(no_check(modes))?;
    "MPI_Win_unlock_all" unlock_all(win: Win) |win, module| module.window.unlock_all()?;

    "MPI_Win_sync" sync(win: Win) |win, module| module.window.sync()?;
    "MPI_Win_flush" flush(rank: c_int, win: Win) |win, module|
        if rank != mpi::PROC_NULL { module.window.flush(peer(rank))? };
    "MPI_Win_flush_all" flush_all(win: Win) |win, module| module.window.flush_all()?;
    "MPI_Win_flush_local" flush_local(rank: c_int, win: Win) |win, module|
        if rank != mpi::PROC_NULL { module.window.flush_local(peer(rank))? };
    "MPI_Win_flush_local_all" flush_local_all(win: Win) |win, module| module.window.flush_local_all()?;
}

#[inline(always)]
fn no_check(modes: c_int) -> bool {
    modes & mpi::MODE_NOCHECK != 0
}

#[inline(always)]
fn lock_kind(kind: c_int) -> Result<LockKind, Fault> {
    match kind {
        mpi::LOCK_SHARED => Ok(LockKind::Shared),
        mpi::LOCK_EXCLUSIVE => Ok(LockKind::Exclusive),
        _ => Err(Fault::new(mpi::ERR_LOCKTYPE, format_args!("no lock has the type {kind}"))),
    }
}
