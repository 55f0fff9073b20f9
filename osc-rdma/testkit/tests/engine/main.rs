//! What the engine does with bad calls, failing transports, hostile packets, contended locks, threads,
//! fabric atomics and devices.

mod bad_calls;
mod devices;
mod fabric_atomics;
mod faults;
mod indexed;
mod locks;
mod offload;
mod ordering;
mod packets;
mod precedents;
mod threads;
mod waiting;
mod workers;

use osc_rdma::{Error, ErrorClass};
use osc_testkit::sim::{Behavior, Simulation, Topology};

/// Between ranks 0 and 1 there is shared memory, a fabric, and a fabric within one host.
const PATHS: [Topology; 3] = [Topology::ONE_HOST, Topology::RanksPerHost(1), Topology::FabricOnly];

fn each_path() -> [Simulation; 3] {
    PATHS.map(|topology| Simulation::new(topology, Behavior::HOSTILE))
}

/// As [`each_path`], each with its seed.
fn each_seeded_path(seed: u64) -> [(u64, Simulation); 3] {
    PATHS.map(|topology| (seed, Simulation::seeded(topology, [Behavior::HOSTILE; 2], seed)))
}

fn hosts_of(ranks: usize) -> Simulation {
    Simulation::new(Topology::RanksPerHost(ranks), Behavior::CALM)
}

/// Asserts that a call failed with this class, and returns its message.
#[track_caller]
fn refused<T>(outcome: Result<T, Error>, class: ErrorClass) -> String {
    let error = outcome.err().expect("the call should have failed");
    assert_eq!(error.class(), class, "{error}");
    error.to_string()
}
