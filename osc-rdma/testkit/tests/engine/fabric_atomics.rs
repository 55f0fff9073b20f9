//! One actor applies a window's atomics: the fabric for all ranks, or for none.

use osc_rdma::{
    ErrorClass, Hints, Target,
    layout::{Buffer, Layout},
    reduce::{Element, Op},
};
use osc_testkit::{
    Calls, Flavor, Job,
    sim::{Behavior, Fault, Simulation, Topology},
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

#[test]
fn an_operation_that_the_nic_lacks_is_still_the_nics_and_loses_no_update() {
    const TURNS: u32 = 8;
    let simulation = Simulation::new(Topology::RanksPerHost(2), Behavior::NIC);
    Job::new(&simulation, 4).run(|rank| {
        let hints = Hints { single_intrinsic: true, ..Hints::default() };
        let window = rank.world().window(Flavor::Allocated, 24, 8, hints)?;
        window.active().fence(false)?;
        if rank.index == 0 {
            window.write(0, 0, &[1, 1, f64::NAN.to_bits()])?;
        }
        window.active().fence(false)?;
        let (messages, mut fetched) = (simulation.far.counts(rank.index).messages, Vec::new());
        for _ in 0..TURNS {
            fetched.push(window.fetch(0, 0, Op::Prod, &[3, 2])?);
            window.update(0, 0, Op::Sum, &[0])?;
        }
        // No attempt on a NaN could succeed if values were compared.
        let (layout, factor) = (Layout::of(Element::F64), rank.words(&[2f64.to_bits()]));
        let (origin, target) =
            (Buffer { layout, ..factor.buffer() }, Target { layout, ..window.target(0, 2, 1) });
        // SAFETY: the words live as long as the job.
        unsafe { window.accumulate(origin, target, Op::Prod) }?;
        assert_eq!(simulation.far.counts(rank.index).messages, messages);
        window.active().fence(false)?;
        assert!(fetched.is_sorted_by(|a, b| a.read()[0] < b.read()[0]));
        if rank.index == 0 {
            assert_eq!(window.local()[..2], [3u64.pow(4 * TURNS), 1 << (4 * TURNS)]);
            assert!(f64::from_bits(window.local()[2]).is_nan());
        }
        window.free()
    });
}

#[test]
fn atomics_overlap_unless_they_have_to_keep_their_order() {
    for (stride, is_ordered, overlapping) in [(1, true, 8), (0, false, 8), (0, true, 1)] {
        let behavior = Behavior { immediate: 0, ..Behavior::NIC };
        let simulation = Simulation::new(Topology::RanksPerHost(1), behavior);
        Job::new(&simulation, 2).run(|rank| {
            let hints = Hints { single_intrinsic: true, ..Hints::default() };
            let window = rank.world().window(Flavor::Allocated, 64, 8, hints)?;
            window.order_accumulates(is_ordered)?;
            window.active().fence(false)?;
            if overlapping > 1 {
                simulation.far.inject(rank.index, Fault::Congestion);
            }
            (0..8)
                .try_for_each(|turn| window.update(rank.after(1), turn * stride, Op::Sum, &[1]))?;
            simulation.far.mend(rank.index, Fault::Congestion);
            window.active().fence(false)?;
            assert_eq!(window.local().iter().sum::<u64>(), 8);
            assert_eq!(simulation.far.counts(rank.index).overlapping_atomics, overlapping);
            window.free()
        });
    }
}
