//! Real transfers from the first rank of each host to the last rank of every host.

use std::{
    ffi::c_int,
    mem::{self, ManuallyDrop},
};

use mpi::{
    collective::SystemOperation,
    traits::{AsRaw, Communicator, CommunicatorCollectives},
};
use mpi_sys as ffi;
use rsrdma::{Rank, Universe, Window, WindowBuilder, flavor::Fixed};
use serde::{Deserialize, Serialize};

use super::host::{Component, Host, Rule};

/// 1 MiB, which is enough for every transport to take its way for bulk data.
const WORDS: usize = 1 << 17;

const UNREACHABLE: &str =
    "Look for a firewall, or set osc_rsrdma_ofi_interface to a network that the hosts share";

#[derive(Clone, Deserialize, Serialize)]
pub struct Trial {
    pub from: String,
    pub to: String,
    /// `allocated` or `private`, which differ only within a host.
    pub memory: String,
    /// `None` if no window could be made.
    pub path: Option<String>,
    pub error: Option<String>,
    pub protocols: Vec<Rule>,
}

/// Collective. Returns the trials of which this rank was the origin.
pub fn try_all(mpi: &Universe, component: &Component, hosts: &[Host]) -> Vec<Trial> {
    let world = mpi.world();
    let words = if hosts.iter().any(|host| target_of(host) == world.rank()) { WORDS } else { 0 };
    let home = hosts.iter().position(|host| host.ranks[0] == world.rank());
    // Each origin starts with its own host, so that they do not all queue at one target.
    let everywhere: Vec<_> =
        home.into_iter().flat_map(|home| hosts[home..].iter().chain(&hosts[..home])).collect();
    let at_home = &everywhere[..everywhere.len().min(1)];

    let allocated = WindowBuilder::new(mpi, &world).allocate(words).ok();
    let private = WindowBuilder::new(mpi, &world).create(vec![0; words]).ok();
    let mut trials = try_window(component, allocated.as_ref(), "allocated", &everywhere);
    trials.extend(try_window(component, private.as_ref(), "private", at_home));

    let (has_failed, mut any_has_failed) =
        (trials.iter().any(|trial| trial.error.is_some()), false);
    world.all_reduce_into(&has_failed, &mut any_has_failed, SystemOperation::logical_or());
    if any_has_failed {
        // Freeing them needs the paths, and could end the job before the report is out.
        mem::forget((allocated, private));
    }
    trials
}

fn target_of(host: &Host) -> Rank {
    *host.ranks.last().expect("a host has a rank")
}

/// The first of `hosts` is this rank's own.
fn try_window<F: Fixed>(
    component: &Component,
    window: Option<&Window<'_, u64, F>>,
    memory: &str,
    hosts: &[&Host],
) -> Vec<Trial> {
    let mut is_broken = false;
    let trial = |to: &&Host| {
        let path = window.and_then(|window| window.path(target_of(to)));
        let error = match window {
            None => Some("no window could be made, for the reason on stderr".into()),
            Some(_) if path.is_none() => {
                Some("another component than rsrdma served the window".into())
            }
            Some(_) if is_broken => Some("not tried, after the failure before".into()),
            Some(window) => transfer(window, target_of(to)).unwrap_or_else(|call| {
                is_broken = true;
                Some(format!("{call} failed or got no answer. {UNREACHABLE}"))
            }),
        };
        let protocols =
            window.map_or(Vec::new(), |window| component.protocols(window, target_of(to)));
        let (from, to) = (hosts[0].name.clone(), to.name.clone());
        Trial { from, to, memory: memory.into(), path: path.map(Into::into), error, protocols }
    };
    hosts.iter().map(trial).collect()
}

/// What came back wrong, or else the call that failed. The safe API would abort the job at that.
fn transfer<F: Fixed>(
    window: &Window<'_, u64, F>,
    target: Rank,
) -> Result<Option<String>, &'static str> {
    let origin = window.rank() as u64;
    let sent: Vec<u64> = (0..WORDS as u64).map(|index| origin << 32 | index).collect();
    // After a failure, MPI may still hold them.
    let mut buffers = ManuallyDrop::new((sent, vec![0_u64; WORDS]));
    let (from, to) = (buffers.0.as_ptr().cast(), buffers.1.as_mut_ptr().cast());
    let (win, count) = (window.as_raw(), WORDS as c_int);
    macro_rules! call {
        ($function:ident($($argument:expr),*)) => {
            // SAFETY: the target has `WORDS` words, which it does not look at, and the buffers stay.
            if unsafe { ffi::$function($($argument,)* win) } != 0 {
                return Err(stringify!($function));
            }
        };
    }
    // SAFETY: C constants.
    let (word, sum) = unsafe { (ffi::RSMPI_UINT64_T, ffi::RSMPI_SUM) };
    call!(MPI_Win_lock(ffi::MPI_LOCK_EXCLUSIVE as c_int, target, 0));
    call!(MPI_Put(from, count, word, target, 0, count, word));
    call!(MPI_Win_flush(target));
    call!(MPI_Accumulate(from, count, word, target, 0, count, word, sum));
    call!(MPI_Win_flush(target));
    call!(MPI_Get(to, count, word, target, 0, count, word));
    call!(MPI_Win_unlock(target));

    let (sent, fetched) = ManuallyDrop::into_inner(buffers);
    let wrong = sent.iter().zip(fetched).position(|(sent, fetched)| 2 * sent != fetched);
    Ok(wrong.map(|index| format!("word {index} came back wrong")))
}
