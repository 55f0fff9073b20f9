//! Real transfers from the first rank of each host to the last rank of every host.

use std::{
    ffi::{c_int, c_void},
    mem::{self, ManuallyDrop},
    ptr,
};

use rsrdma_abi::{Aint, Win};
use serde::{Deserialize, Serialize};

use super::host::Host;
use crate::{
    engine::{Engine, Rule},
    gpu::{Gpu, GpuMemory},
    mpi::{Mpi, mpi},
    world::World,
};

/// 1 MiB, which is enough for every transport to take its way for bulk data.
const WORDS: usize = 1 << 17;

const UNREACHABLE: &str =
    "Look for a firewall, or set the parameter ofi_interface to a network that the hosts share";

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
pub fn try_all(world: &World, engine: Engine, hosts: &[Host]) -> Vec<Trial> {
    let words = if hosts.iter().any(|host| target_of(host) == world.rank) { WORDS } else { 0 };
    let home = hosts.iter().position(|host| host.ranks[0] == world.rank);
    // Each origin starts with its own host, so that they do not all queue at one target.
    let everywhere: Vec<_> =
        home.into_iter().flat_map(|home| hosts[home..].iter().chain(&hosts[..home])).collect();
    let at_home = &everywhere[..everywhere.len().min(1)];

    let allocated = Window::allocate(world, words);
    let mut memory = ManuallyDrop::new(vec![0_u64; words]);
    // SAFETY: the memory is freed after the window, or never.
    let private = unsafe { Window::create(world, memory.as_mut_ptr().cast(), words) };
    let has_gpus = hosts.iter().all(|host| !host.findings.gpus.is_empty());
    let on_gpu = has_gpus.then(|| on_gpu(world, words));
    let try_on = |window: Option<&Window>, memory, hosts| {
        let window = window.map(|window| window.0);
        // SAFETY: the windows are live, with `WORDS` words at each target that nothing else looks at.
        unsafe { try_window(engine, window, memory, world.rank, hosts) }
    };
    let mut trials = try_on(allocated.as_ref(), "allocated", &everywhere[..]);
    trials.extend(try_on(private.as_ref(), "private", at_home));
    if let Some(window) = &on_gpu {
        trials.extend(try_on(window.as_ref().map(|(window, _)| window), "cuda", &everywhere));
    }

    if world.sum(trials.iter().filter(|trial| trial.error.is_some()).count() as u64) > 0 {
        // Freeing them needs the paths, and could end the job before the report is out.
        mem::forget((allocated, private, on_gpu));
    } else {
        drop(private);
        drop(ManuallyDrop::into_inner(memory));
    }
    trials
}

fn target_of(host: &Host) -> c_int {
    *host.ranks.last().expect("a host has a rank")
}

/// A window of words that returns its errors. Making and dropping one are collective.
struct Window(Win);

impl Window {
    fn allocate(world: &World, words: usize) -> Option<Self> {
        let (Mpi { calls, handles, .. }, mut start) = (world.mpi, ptr::null_mut::<c_void>());
        let (bytes, start) = ((words * size_of::<u64>()) as Aint, (&raw mut start).cast());
        // SAFETY: the call writes only the pointer and the handle.
        Self::made(world, |win| unsafe {
            (calls.win_allocate)(bytes, 1, handles.info_null, world.comm, start, win)
        })
    }

    /// # Safety
    /// The words must outlive the window.
    unsafe fn create(world: &World, start: *mut c_void, words: usize) -> Option<Self> {
        let (Mpi { calls, handles, .. }, bytes) = (world.mpi, (words * size_of::<u64>()) as Aint);
        // SAFETY: the caller's promise.
        Self::made(world, |win| unsafe {
            (calls.win_create)(start, bytes, 1, handles.info_null, world.comm, win)
        })
    }

    fn made(world: &World, make: impl FnOnce(*mut Win) -> c_int) -> Option<Self> {
        let (Mpi { calls, handles, library, .. }, mut win) = (world.mpi, Win::UNSET);
        // SAFETY: the communicator is live, and so is the window if it was made.
        unsafe {
            (calls.comm_set_errhandler)(world.comm, handles.errors_return);
            let code = make(&mut win);
            (calls.comm_set_errhandler)(world.comm, library.handles.errors_are_fatal);
            (code == 0).then(|| {
                (calls.win_set_errhandler)(win, handles.errors_return);
                Self(win)
            })
        }
    }
}

impl Drop for Window {
    fn drop(&mut self) {
        // SAFETY: the window is ours, and has no epoch open.
        unsafe { (mpi().calls.win_free)(&mut self.0) };
    }
}

/// A window over memory from `cuMemAlloc`. If any rank cannot have the memory, it says why, and none gets a window.
fn on_gpu(world: &World, words: usize) -> Option<(Window, GpuMemory)> {
    let memory = Gpu::open(world.rank).and_then(|gpu| gpu.allocate(words * size_of::<u64>()));
    let memory = memory.inspect_err(|cause| eprintln!("rsrdma info: {cause}")).ok();
    let lacking = world.sum(memory.is_none().into());
    let memory = memory.filter(|_| lacking == 0)?;
    // SAFETY: a pair drops its first part first.
    Some((unsafe { Window::create(world, memory.start, words) }?, memory))
}

/// The first of `hosts` is this rank's own.
///
/// # Safety
/// As for [`transfer`], at each host's target.
unsafe fn try_window(
    engine: Engine,
    window: Option<Win>,
    memory: &str,
    origin: c_int,
    hosts: &[&Host],
) -> Vec<Trial> {
    let mut is_broken = false;
    let trial = |to: &&Host| {
        // SAFETY: the caller's promise.
        let (path, protocols) = window
            .map(|window| unsafe {
                (engine.path(window, target_of(to)), engine.protocols(window, target_of(to)))
            })
            .unwrap_or_default();
        let error = match window {
            None => Some("no window could be made, for the reason on stderr".into()),
            Some(_) if path.is_none() => Some("other code than rsrdma served the window".into()),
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

/// What came back wrong, or else the call that failed.
///
/// # Safety
/// The window must be live, with `WORDS` words at `target`, which does not look at them.
unsafe fn transfer(win: Win, origin: c_int, target: c_int) -> Result<Option<String>, &'static str> {
    let origin = origin as u64;
    let sent: Vec<u64> = (0..WORDS as u64).map(|index| origin << 32 | index).collect();
    // After a failure, MPI may still hold them.
    let mut buffers = ManuallyDrop::new((sent, vec![0_u64; WORDS]));
    let (from, to) = (buffers.0.as_ptr().cast(), buffers.1.as_mut_ptr().cast());
    let count = WORDS as c_int;
    let Mpi { window_calls: calls, handles, constants, .. } = mpi();
    let word = handles.uint64;
    let check = |call, code| if code == 0 { Ok(()) } else { Err(call) };
    // SAFETY: the caller's promise, and the buffers stay.
    unsafe {
        check("MPI_Win_lock", (calls.lock)(constants.lock_exclusive, target, 0, win))?;
        check("MPI_Put", (calls.put)(from, count, word, target, 0, count, word, win))?;
        check("MPI_Win_flush", (calls.flush)(target, win))?;
        let added = (calls.accumulate)(from, count, word, target, 0, count, word, handles.sum, win);
        check("MPI_Accumulate", added)?;
        check("MPI_Win_flush", (calls.flush)(target, win))?;
        check("MPI_Get", (calls.get)(to, count, word, target, 0, count, word, win))?;
        check("MPI_Win_unlock", (calls.unlock)(target, win))?;
    }

    let (sent, fetched) = ManuallyDrop::into_inner(buffers);
    let wrong = sent.iter().zip(fetched).position(|(sent, fetched)| 2 * sent != fetched);
    Ok(wrong.map(|index| format!("word {index} came back wrong")))
}
