//! What the engine does with bad calls, failing transports, hostile packets, contended locks, threads and
//! fabric atomics.

mod bad_calls;
mod fabric_atomics;
mod faults;
mod locks;
mod ordering;
mod packets;
mod threads;

use osc_rdma::{Error, ErrorClass};
use osc_testkit::sim::{Behavior, Simulation, Topology};

/// Between ranks 0 and 1 there is shared memory, a fabric, and a fabric within one host.
fn each_path() -> [Simulation; 3] {
    [Topology::ONE_HOST, Topology::RanksPerHost(1), Topology::FabricOnly]
        .map(|topology| Simulation::new(topology, Behavior::HOSTILE))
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
