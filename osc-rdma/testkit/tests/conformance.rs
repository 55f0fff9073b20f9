//! The conformance suite and random programs, on the simulator.

use fastrand::Rng;
use osc_rdma::btl::Wakeup;
use osc_testkit::{
    Flavor, Job, conformance,
    program::{Program, seeds},
    sim::{Behavior, Simulation, Topology},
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

#[test]
fn random_programs_on_random_hosts_agree_with_the_model() {
    for seed in seeds(100) {
        let mut rng = Rng::with_seed(!seed);
        let ranks = rng.usize(1..=6);
        let (topology, flavors) = match rng.usize(..4) {
            0 => (Topology::FabricOnly, Flavor::ANYWHERE.to_vec()),
            1 => (Topology::ONE_HOST, [&Flavor::ANYWHERE[..], &[Flavor::Shared]].concat()),
            _ => (Topology::RanksPerHost(rng.usize(1..=3)), Flavor::ANYWHERE.to_vec()),
        };
        let behaviors = [(); 2].map(|()| Behavior::random(&mut rng));
        let (helpers, threaded) = (rng.u8(..), rng.bool());
        println!("RSRDMA_TEST_SEED={seed}: {ranks} ranks, {topology:?}");
        let program = Program::random(seed, ranks, &flavors);
        Job::new(&Simulation::seeded(topology, behaviors, seed), ranks)
            .threaded(threaded)
            .configure(|rank, config| config.helper_thread = helpers >> rank & 1 == 1)
            .run(|rank| program.run(rank));
    }
}
