//! Times puts and gets by messages and by RDMA, on two windows over the same memory.

use std::{
    ffi::c_int,
    time::{Duration, Instant},
};

use rsrdma_abi::{Aint, Info, Win};

use super::crossover::Sample;
use crate::{engine::Engine, mpi::mpi, world::World};

/// Beyond this size, what was found for it holds.
const LARGEST: usize = 32 << 20;

/// Strided operations cover so many bytes of data.
const STRIDED: usize = 256 << 10;

/// Each size is timed in rounds, so that a drift of the machine hits both protocols and all sizes alike.
const ROUNDS: u32 = 15;

/// What one parameter decides.
#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Put,
    Get,
    DynamicPut,
    DynamicGet,
    /// A strided put and a strided get, whose size is that of a block.
    Blocks,
}

impl Kind {
    /// The end of its parameter's name.
    pub fn name(self) -> &'static str {
        ["put", "get", "dynamic_put", "dynamic_get", "blocks"][self as usize]
    }

    /// Powers of two, and from 1 KiB on the sizes halfway between them.
    fn sizes(self) -> impl Iterator<Item = usize> {
        let largest = if self == Self::Blocks { STRIDED / 2 } else { LARGEST };
        let powers = (3..).map(|exponent| 1 << exponent);
        let sizes = powers
            .flat_map(|size| [size, size * 3 / 2].into_iter().take(1 + usize::from(size >= 1024)));
        sizes.take_while(move |&size| size <= largest)
    }
}

pub struct Series {
    pub kind: Kind,
    pub samples: Vec<Sample>,
}

/// The window that prefers messages and the one that prefers RDMA, each inside `lock_all`.
pub struct Windows {
    handles: [Win; 2],
    /// The windows' memory at a target, and the buffer at the origin, which nobody accesses through them.
    memory: Vec<u8>,
    /// The displacement of the target's memory.
    start: Aint,
}

impl Windows {
    /// It is collective.
    pub fn new(world: &World, is_dynamic: bool, len: usize) -> Self {
        let mut memory = vec![1; len];
        let (base, size) = (memory.as_mut_ptr().cast(), len as Aint);
        // SAFETY: the memory outlives the windows, and any failure ends the job.
        let handles = [c"message", c"rdma"].map(|protocol| unsafe {
            let (mut info, mut handle) = (Info::UNSET, Win::UNSET);
            (mpi().calls.info_create)(&mut info);
            (mpi().calls.info_set)(info, c"rsrdma_protocol".as_ptr(), protocol.as_ptr());
            if is_dynamic {
                (mpi().calls.win_create_dynamic)(info, world.comm, &mut handle);
                (mpi().calls.win_attach)(handle, base, size);
            } else {
                (mpi().calls.win_create)(base, size, 1, info, world.comm, &mut handle);
            }
            (mpi().calls.info_free)(&mut info);
            (mpi().window_calls.lock_all)(mpi().constants.mode_nocheck, handle);
            handle
        });
        Self { handles, start: if is_dynamic { base.addr() as Aint } else { 0 }, memory }
    }

    /// The path to a rank, and the protocols that carry puts and gets if RDMA is preferred.
    pub fn route(&self, engine: Engine, target: c_int) -> (String, Vec<String>) {
        // SAFETY: the window is live.
        let (path, rules) = unsafe {
            (engine.path(self.handles[1], target), engine.protocols(self.handles[1], target))
        };
        let rules = rules.into_iter().map(|rule| rule.protocol);
        (path.expect("rsrdma was selected"), rules.collect())
    }

    /// The microseconds of one operation and its flush by each protocol, over about `slice` for each.
    fn time(&mut self, kind: Kind, size: usize, target: c_int, slice: Duration) -> [f64; 2] {
        let (buffer, start) = (self.memory.as_mut_ptr().cast(), self.start);
        let calls = mpi().window_calls;
        // SAFETY: the buffer and the target's memory are equally long, which is enough for every size. Each
        // operation is flushed before the next, and the datatype is freed again.
        unsafe {
            let (byte, mut there) = (mpi().handles.uint8, mpi().handles.uint8);
            let (size, blocks) = (size as c_int, (STRIDED / size) as c_int);
            let (len, count) = if kind == Kind::Blocks { (blocks * size, 1) } else { (size, size) };
            if kind == Kind::Blocks {
                (mpi().calls.type_vector)(blocks, size, 2 * size, byte, &mut there);
                (mpi().calls.type_commit)(&mut there);
            }
            let times = self.handles.map(|window| {
                mean_time(slice, || {
                    if !matches!(kind, Kind::Get | Kind::DynamicGet) {
                        (calls.put)(buffer, len, byte, target, start, count, there, window);
                        (calls.flush)(target, window);
                    }
                    if !matches!(kind, Kind::Put | Kind::DynamicPut) {
                        (calls.get)(buffer, len, byte, target, start, count, there, window);
                        (calls.flush)(target, window);
                    }
                })
            });
            if kind == Kind::Blocks {
                (mpi().calls.type_free)(&mut there);
            }
            times
        }
    }
}

impl Drop for Windows {
    fn drop(&mut self) {
        for handle in &mut self.handles {
            // SAFETY: the window is ours, and every rank drops its own at the same point.
            unsafe {
                (mpi().window_calls.unlock_all)(*handle);
                (mpi().calls.win_free)(handle);
            }
        }
    }
}

/// In microseconds. The first call warms the caches, and does not count.
fn mean_time(slice: Duration, mut work: impl FnMut()) -> f64 {
    work();
    let (start, mut calls) = (Instant::now(), 0.0);
    while calls == 0.0 || start.elapsed() < slice {
        work();
        calls += 1.0;
    }
    start.elapsed().as_secs_f64() * 1e6 / calls
}

/// Times all that `path` has a choice for, within about `budget`. It is collective, and only rank 0 gets any series.
pub fn compare(
    world: &World,
    engine: Engine,
    (path, target): (&str, c_int),
    budget: Duration,
) -> Vec<Series> {
    let len = if [0, target].contains(&world.rank) { LARGEST } else { 1 };
    let mut windows = [false, true].map(|is_dynamic| Windows::new(world, is_dynamic, len));
    windows[1].start = world.share(target, windows[1].start);
    let mut series = Vec::new();
    if world.rank == 0 {
        let has = |windows: &Windows, name: &str| {
            windows.route(engine, target).1.iter().any(|used| used == name)
        };
        let [fixed, dynamic] = &windows;
        let kinds: Vec<_> = ([Kind::Put, Kind::Get].into_iter().filter(|_| has(fixed, "rdma")))
            .chain(
                [Kind::DynamicPut, Kind::DynamicGet].into_iter().filter(|_| has(dynamic, "rdma")),
            )
            .chain(has(fixed, "rdma-vector").then_some(Kind::Blocks))
            .collect();
        series = time_all(&mut windows, &kinds, (path, target), budget);
    }
    world.barrier();
    series
}

fn time_all(
    windows: &mut [Windows; 2],
    kinds: &[Kind],
    (path, target): (&str, c_int),
    budget: Duration,
) -> Vec<Series> {
    let mut time = |kind, size, slice| {
        let is_dynamic = matches!(kind, Kind::DynamicPut | Kind::DynamicGet);
        windows[usize::from(is_dynamic)].time(kind, size, target, slice)
    };
    // A slow path gives up the largest sizes, which would take all the time.
    let started = Instant::now();
    let mut points = Vec::new();
    for &kind in kinds {
        // The first operation connects.
        time(kind, 1024, Duration::ZERO);
        let kind_started = Instant::now();
        let has_time = |_: &usize| kind_started.elapsed() < budget / (8 * kinds.len() as u32);
        for size in kind.sizes().take_while(has_time) {
            time(kind, size, Duration::ZERO);
            points.push((kind, size, Vec::new()));
        }
    }
    let slice = budget / (3 * ROUNDS * points.len().max(1) as u32);
    for round in 1..=if points.is_empty() { 0 } else { ROUNDS } {
        let round_started = Instant::now();
        points.iter_mut().for_each(|(kind, size, times)| times.push(time(*kind, *size, slice)));
        eprintln!(
            "rsrdma tune: {path}: round {round} of at most {ROUNDS}, after {} s",
            started.elapsed().as_secs()
        );
        if started.elapsed() + round_started.elapsed() > budget {
            break;
        }
    }
    let sample = |(_, size, times): &(Kind, usize, Vec<[f64; 2]>)| {
        let [message, rdma] =
            [0, 1].map(|protocol| median(times.iter().map(|both| both[protocol])));
        Sample { size: *size, message, rdma }
    };
    let by_kind = points.chunk_by(|a, b| a.0 == b.0);
    by_kind
        .map(|points| Series { kind: points[0].0, samples: points.iter().map(sample).collect() })
        .collect()
}

fn median(values: impl Iterator<Item = f64>) -> f64 {
    let mut values: Vec<_> = values.collect();
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}
