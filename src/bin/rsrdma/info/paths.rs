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
use rsrdma::{Rank, Universe, WindowBuilder};
use serde::{Deserialize, Serialize};

use super::host::{Component, Host, Rule};
use crate::gpu::{Gpu, GpuMemory};

/// 1 MiB, which is enough for every transport to take its way for bulk data.
const WORDS: usize = 1 << 17;

const UNREACHABLE: &str =
    "Look for a firewall, or set osc_rsrdma_ofi_interface to a network that the hosts share";

#[derive(Clone, Deserialize, Serialize)]
pub struct Trial {
    pub from: String,
    pub to: String,
    /// `cuda`, or `allocated` or `private`, which differ only within a host.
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

    let allocated = WindowBuilder::new(mpi, &world).allocate::<u64>(words).ok();
    let private = WindowBuilder::new(mpi, &world).create(vec![0_u64; words]).ok();
    let has_gpus = hosts.iter().all(|host| !host.findings.gpus.is_empty());
    let on_gpu = has_gpus.then(|| GpuWindow::new(&world, words));
    let try_on = |window, memory, hosts| {
        // SAFETY: the windows are live, with `WORDS` words at each target that nothing else looks at.
        unsafe { try_window(component, window, memory, world.rank(), hosts) }
    };
    let mut trials = try_on(allocated.as_ref().map(AsRaw::as_raw), "allocated", &everywhere[..]);
    trials.extend(try_on(private.as_ref().map(AsRaw::as_raw), "private", at_home));
    if let Some(window) = &on_gpu {
        trials.extend(try_on(window.as_ref().map(|window| window.raw), "cuda", &everywhere));
    }

    let (has_failed, mut any_has_failed) =
        (trials.iter().any(|trial| trial.error.is_some()), false);
    world.all_reduce_into(&has_failed, &mut any_has_failed, SystemOperation::logical_or());
    if any_has_failed {
        // Freeing them needs the paths, and could end the job before the report is out.
        mem::forget((allocated, private, on_gpu));
    }
    trials
}

fn target_of(host: &Host) -> Rank {
    *host.ranks.last().expect("a host has a rank")
}

/// A window over memory from `cuMemAlloc`.
struct GpuWindow {
    raw: ffi::MPI_Win,
    _memory: GpuMemory,
}

impl GpuWindow {
    /// Collective. If any rank cannot have the memory, it says why, and none gets a window.
    fn new(world: &impl Communicator, words: usize) -> Option<Self> {
        let bytes = words * size_of::<u64>();
        let memory = Gpu::open(world.rank()).and_then(|gpu| gpu.allocate(bytes));
        let memory = memory.inspect_err(|cause| eprintln!("rsrdma info: {cause}")).ok();
        let mut all_have_it = false;
        world.all_reduce_into(&memory.is_some(), &mut all_have_it, SystemOperation::logical_and());
        let memory = memory.filter(|_| all_have_it)?;
        // SAFETY: the memory outlives the window, and a failure ends the job.
        unsafe {
            let (info, mut raw) = (ffi::RSMPI_INFO_NULL, ffi::RSMPI_WIN_NULL);
            ffi::MPI_Win_create(
                memory.start,
                bytes as ffi::MPI_Aint,
                1,
                info,
                world.as_raw(),
                &mut raw,
            );
            ffi::MPI_Win_set_errhandler(raw, ffi::RSMPI_ERRORS_RETURN);
            Some(Self { raw, _memory: memory })
        }
    }
}

impl Drop for GpuWindow {
    fn drop(&mut self) {
        // SAFETY: the window is ours, and has no epoch open.
        unsafe { ffi::MPI_Win_free(&mut self.raw) };
    }
}

/// The first of `hosts` is this rank's own.
///
/// # Safety
/// As for [`transfer`], at each host's target.
unsafe fn try_window(
    component: &Component,
    window: Option<ffi::MPI_Win>,
    memory: &str,
    origin: Rank,
    hosts: &[&Host],
) -> Vec<Trial> {
    let mut is_broken = false;
    let trial = |to: &&Host| {
        // SAFETY: the caller's promise.
        let (path, protocols) = window
            .map(|window| unsafe { component.route(window, target_of(to)) })
            .unwrap_or_default();
        let error = match window {
            None => Some("no window could be made, for the reason on stderr".into()),
            Some(_) if path.is_none() => {
                Some("another component than rsrdma served the window".into())
            }
            Some(_) if is_broken => Some("not tried, after the failure before".into()),
            Some(window) => {
                // SAFETY: the caller's promise.
                unsafe { transfer(window, origin, target_of(to)) }.unwrap_or_else(|call| {
                    is_broken = true;
                    Some(format!("{call} failed or got no answer. {UNREACHABLE}"))
                })
            }
        };
        let (from, to) = (hosts[0].name.clone(), to.name.clone());
        Trial { from, to, memory: memory.into(), path, error, protocols }
    };
    hosts.iter().map(trial).collect()
}

/// What came back wrong, or else the call that failed. The safe API would abort the job at that.
///
/// # Safety
/// The window must be live, with `WORDS` words at `target`, which does not look at them.
unsafe fn transfer(
    win: ffi::MPI_Win,
    origin: Rank,
    target: Rank,
) -> Result<Option<String>, &'static str> {
    let origin = origin as u64;
    let sent: Vec<u64> = (0..WORDS as u64).map(|index| origin << 32 | index).collect();
    // After a failure, MPI may still hold them.
    let mut buffers = ManuallyDrop::new((sent, vec![0_u64; WORDS]));
    let (from, to) = (buffers.0.as_ptr().cast(), buffers.1.as_mut_ptr().cast());
    let count = WORDS as c_int;
    macro_rules! call {
        ($function:ident($($argument:expr),*)) => {
            // SAFETY: the caller's promise, and the buffers stay.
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
