//! The conformance suite and random programs, on the simulator.

use fastrand::Rng;
use osc_rdma::btl::Wakeup;
use osc_testkit::{
    Flavor, Job, conformance,
    program::{Program, seeds},
    sim::{Behavior, Simulation, Topology, TraceEvent},
};

conformance!(one_host, Simulation::new(Topology::ONE_HOST, Behavior::HOSTILE));
conformance!(two_hosts, Simulation::new(Topology::RanksPerHost(2), Behavior::CALM));
conformance!(
    fabric_only,
    Simulation::new(
        Topology::FabricOnly,
        Behavior { wakeup: Wakeup::Traffic, ..Behavior::HOSTILE }
    )
);

/// Runs the seed's program on the seed's hosts. The ranks whose bits are set in `devices` have one.
fn run_on_random_hosts(seed: u64, devices: u64) -> Vec<TraceEvent> {
    let mut rng = Rng::with_seed(!seed);
    let ranks = rng.usize(1..=6);
    let (topology, flavors) = match rng.usize(..5) {
        0 => (Topology::FabricOnly, Flavor::ANYWHERE.to_vec()),
        1 => (Topology::ONE_HOST, [&Flavor::ANYWHERE[..], &[Flavor::Shared]].concat()),
        2 => (Topology::RoundRobin(rng.usize(2..=3)), Flavor::ANYWHERE.to_vec()),
        _ => (Topology::RanksPerHost(rng.usize(1..=3)), Flavor::ANYWHERE.to_vec()),
    };
    let behaviors = [(); 2].map(|()| Behavior::random(&mut rng));
    let (progress_threads, threaded) = (rng.u8(..), rng.bool());
    // A few ranks with little credit have the floors and loans of thousands.
    let credit = [0, 6 << 10, 96 << 10, 48 << 20][rng.usize(..4)];
    println!("RSRDMA_TEST_SEED={seed}: {ranks} ranks, {topology:?}");
    let program = Program::random(seed, ranks, &flavors);
    Job::new(&Simulation::seeded(topology, behaviors, seed), ranks)
        .threaded(threaded)
        .configure(|rank, config| {
            config.helper_thread = progress_threads >> rank & 1 == 1;
            config.credit = credit;
        })
        .devices(devices)
        .run_seeded(seed, |rank| program.run(rank))
}

#[test]
fn random_programs_on_random_hosts_agree_with_the_model() {
    seeds(100).for_each(|seed| drop(run_on_random_hosts(seed, 0)));
}

#[test]
fn random_programs_on_random_hosts_with_devices_agree_with_the_model() {
    // Rank 0 always has one, and most others do.
    let devices = |seed: u64| 1 | seed | Rng::with_seed(seed).u64(..);
    let traces = seeds(100).flat_map(|seed| run_on_random_hosts(seed, devices(seed)));
    assert_ne!(traces.filter(|event| event.what == "device operation").count(), 0);
}

#[test]
fn a_seed_fixes_a_run() {
    for seed in seeds(20) {
        let [first, second] = [(); 2].map(|()| run_on_random_hosts(seed, seed));
        let difference = first.iter().zip(&second).find(|(first, second)| first != second);
        assert_eq!((difference, first.len()), (None, second.len()), "RSRDMA_TEST_SEED={seed}");
    }
}

#[test]
fn another_seed_runs_the_threads_in_another_order() {
    let program = Program::random(0, 3, &[Flavor::Private]);
    let [first, again, other] = [1, 1, 2].map(|seed| {
        let simulation = Simulation::seeded(Topology::RanksPerHost(1), [Behavior::CALM; 2], 0);
        let trace = Job::new(&simulation, 3).run_seeded(seed, |rank| program.run(rank));
        Vec::from_iter(trace.iter().map(|event| event.thread))
    });
    assert!(first == again && first != other);
}
