//! One actor applies a window's atomics: the fabric for all ranks, or for none.

use osc_rdma::{ErrorClass, Hints, reduce::Op};
use osc_testkit::{
    Flavor, Job,
    sim::{Behavior, Simulation, Topology},
};

use crate::refused;

fn two_hosts() -> Simulation {
    Simulation::new(Topology::RanksPerHost(2), Behavior::HOSTILE)
}

#[test]
fn the_fabric_serves_every_peer_in_order_if_all_ranks_ask_and_none_otherwise() {
    const TURNS: u64 = 6;
    for all_ask in [true, false] {
        for flavor in [Flavor::Private, Flavor::Allocated] {
            let simulation = two_hosts();
            Job::new(&simulation, 4).run(|rank| {
                let hints =
                    Hints { single_intrinsic: all_ask || rank.index != 3, ..Hints::default() };
                let window = rank.world().window(flavor, 40, 8, hints)?;
                let mut fetched = Vec::new();
                window.active().fence(false)?;
                for (turn, target) in
                    (0..TURNS).flat_map(|turn| (0..4).map(move |target| (turn, target)))
                {
                    window.update(target, 4, Op::Sum, &[1])?;
                    fetched.push((2 * turn, window.fetch(target, rank.index, Op::Sum, &[1])?));
                    fetched.push((
                        2 * turn + 1,
                        window.swap(target, rank.index, 2 * turn + 1, 2 * turn + 2)?,
                    ));
                }
                window.active().fence(false)?;
                assert!(fetched.iter().all(|(expected, words)| words.read() == [*expected]));
                assert_eq!(window.local(), [2, 2, 2, 2, 4].map(|each| each * TURNS));
                let atomics = simulation.far.counts(rank.index).atomics as u64;
                assert_eq!(atomics, if all_ask { 3 * 4 * TURNS } else { 0 });
                window.free()
            });
        }
    }
}

#[test]
fn a_long_array_never_becomes_an_atomic_for_each_element() {
    let simulation = two_hosts();
    Job::new(&simulation, 3).run(|rank| {
        let hints = Hints { single_intrinsic: true, ..Hints::default() };
        let window = rank.world().window(Flavor::Allocated, 8000, 8, hints)?;
        window.active().fence(false)?;
        refused(window.update(rank.after(1), 0, Op::Sum, &[1; 1000]), ErrorClass::Arg);
        window.update(rank.after(1), 0, Op::Sum, &[1; 10])?;
        window.active().fence(false)?;
        assert!(window.local() == [&[1; 10][..], &[0; 990]].concat());
        assert_eq!(
            simulation.far.counts(rank.index).atomics,
            10usize.div_ceil(Behavior::HOSTILE.atomic_limit)
        );
        window.free()
    });
}
