//! With a NIC, puts and gets need no CPU at the target; without locked memory, they still arrive.

use osc_rdma::{
    Call, CallOptions, Config, Error, ErrorClass, Hints, LockKind, Preference, RdmaSizes, Sizes,
    Target,
    layout::{Buffer, Layout},
    reduce::Element,
};
use osc_testkit::{
    Calls, Flavor, Job, Rank, TestWindow,
    sim::{Behavior, Fault, Simulation, Topology},
};

use crate::refused;

const WORDS: usize = 8192;

fn with_nics() -> Simulation {
    Simulation::new(Topology::RanksPerHost(1), Behavior::NIC)
}

/// Puts blocks of words to rank 1, with as many words between them, and gets them back.
fn round_trip(rank: &Rank, window: &TestWindow, [count, block]: [usize; 2]) -> Result<(), Error> {
    let values: Vec<_> = (0..count * block).map(|_| fastrand::u64(..)).collect();
    let (origin, result) = (rank.words(&values), rank.words(&vec![0; 2 * values.len()]));
    let word = Layout::of(Element::U64);
    let blocks = word.array(block).unwrap().repeat(count, 16 * block as isize).unwrap();
    let target = Target { layout: &blocks, ..window.target(1, 0, 1) };
    let every_other = Buffer { count: values.len(), layout: &word.resized(16), ..result.buffer() };
    // SAFETY: here and below, the words live as long as the job.
    unsafe { window.put(origin.buffer(), target) }?;
    window.flush_local(1)?;
    origin.scribble();
    window.flush(1)?;
    // SAFETY: see above.
    unsafe { window.get(origin.buffer(), target).and(window.get(every_other, target)) }?;
    window.flush_local(1)?;
    assert!(origin.read() == values && result.read().into_iter().step_by(2).eq(values));
    Ok(())
}

#[test]
fn in_an_open_epoch_puts_and_gets_complete_while_the_target_is_stopped() {
    for flavor in Flavor::ANYWHERE {
        let simulation = with_nics();
        Job::new(&simulation, 2).run(|rank| {
            let window = rank.window(flavor, WORDS)?;
            if rank.index == 0 {
                window.passive().lock_all(false)?;
                round_trip(rank, &window, [1, 1])?;
                simulation.far.inject(1, Fault::Pause);
                let messages = simulation.far.counts(0).messages;
                for shape in [[1, 1], [1, 9], [1, 2000], [20, 64], [3, 500]] {
                    round_trip(rank, &window, shape)?;
                }
                (0..1000).try_for_each(|index| window.write(1, index, &[7]).map(drop))?;
                window.flush_all()?;
                let written = window.read(1, 0, 1000)?;
                window.flush(1)?;
                assert!(written.read() == [7; 1000]);
                assert_eq!(simulation.far.counts(0).messages, messages, "{flavor:?}");
                simulation.far.mend(1, Fault::Pause);
                window.passive().unlock_all()?;
            }
            window.free()
        });
        assert_eq!([0, 1].map(|rank| simulation.far.counts(rank).registrations), [0, 0]);
    }
}

#[test]
fn a_short_put_is_locally_complete_before_the_nic_has_started_it_and_arrives_unattended() {
    let behavior = Behavior { immediate: 0, ..Behavior::NIC };
    let simulation = Simulation::new(Topology::RanksPerHost(1), behavior);
    Job::new(&simulation, 2).run(|rank| {
        let window = rank.window(Flavor::Private, 1)?;
        window.passive().lock_all(true)?;
        simulation.far.inject(rank.index, Fault::Congestion);
        let origin = window.write(rank.after(1), 0, &[5])?;
        window.flush_local_all()?;
        origin.scribble();
        simulation.far.mend(rank.index, Fault::Congestion);
        rank.compute_until(|| window.local() == [5]);
        window.passive().unlock_all()?;
        window.free()
    });
}

#[test]
fn the_sizes_that_are_set_decide_and_a_windows_preference_overrides_them() {
    let sizes = RdmaSizes {
        contiguous: [Sizes::union(std::iter::once(16..32)), Some(Sizes::NONE)],
        blocks: Some(Sizes::starting_at(16)),
        ..RdmaSizes::default()
    };
    let cases = [
        (None, [0, 1, 0, 0, 3]),
        (Some(Preference::Message), [0; 5]),
        (Some(Preference::Rdma), [3; 5]),
    ];
    for (preference, expected) in cases {
        let simulation = with_nics();
        let configure = |_, config: &mut Config| config.rdma_sizes = vec![("far", sizes)];
        Job::new(&simulation, 2).configure(configure).run(|rank| {
            let hints = Hints { preference, ..Hints::default() };
            let window = rank.world().window(Flavor::Private, 8 * WORDS, 8, hints)?;
            window.passive().lock_all(true)?;
            let shapes = [[1, 1], [1, 2], [1, 4], [4, 1], [4, 2]];
            for (shape, expected) in shapes.into_iter().zip(expected).filter(|_| rank.index == 0) {
                let before = simulation.far.counts(0).transfers;
                round_trip(rank, &window, shape)?;
                // A get from one block into many is noncontiguous, and its block is never too short.
                let scattered = usize::from(preference.is_none() && shape[0] == 1 && shape[1] > 1);
                assert_eq!(
                    simulation.far.counts(0).transfers - before,
                    expected + scattered,
                    "{shape:?}"
                );
            }
            window.passive().unlock_all()?;
            window.free()
        });
    }
}

#[test]
fn a_detach_revokes_keys_without_their_holders() {
    let simulation = with_nics();
    Job::new(&simulation, 3).run(|rank| {
        let window = rank.window(Flavor::Dynamic, 8)?;
        let (is_owner, first_half) = (rank.index == 1, window.span().slice(0, 32).unwrap());
        window.passive().lock_all(true)?;
        // The simulator panics if a key of an earlier turn is used.
        for turn in 1..=3 {
            if !is_owner {
                window.write(1, rank.index, &[turn])?;
                window.flush(1)?;
                simulation.far.inject(rank.index, Fault::Pause);
            }
            rank.barrier();
            if is_owner {
                assert_eq!(window.local()[..3], [turn, 0, turn]);
                assert_eq!(simulation.far.counts(1).registrations, 1);
                window.detach(first_half.start())?;
                assert_eq!(simulation.far.counts(1).registrations, 0);
                if turn < 3 {
                    // SAFETY: the memory lives as long as the job.
                    unsafe { window.attach(first_half) }?;
                }
            }
            rank.barrier();
            simulation.far.mend(rank.index, Fault::Pause);
        }
        if !is_owner {
            window.write(1, 0, &[9])?;
            refused(window.flush(1), ErrorClass::RmaRange);
        }
        window.passive().unlock_all()?;
        window.free()
    });
}

#[test]
fn an_origin_that_uses_more_regions_than_it_keeps_keys_for_still_sees_each_revoked() {
    const REGIONS: usize = 5000;
    let behavior = Behavior { offload: Behavior::NIC.offload, ..Behavior::CALM };
    let simulation = Simulation::new(Topology::FabricOnly, behavior);
    Job::new(&simulation, 1).run(|rank| {
        let window = rank.window(Flavor::Dynamic, REGIONS)?;
        let word = |index: usize| window.span().slice(8 * index, 8).unwrap();
        window.detach(word(0).start()).and(window.detach(word(REGIONS / 2).start()))?;
        window.passive().lock_all(true)?;
        for turn in 1..=2 {
            // SAFETY: the memory lives as long as the job.
            (0..REGIONS).try_for_each(|index| unsafe { window.attach(word(index)) })?;
            for index in (0..REGIONS).chain(0..10) {
                window.write(0, index, &[turn]).and(window.flush(0))?;
            }
            assert!(window.local() == [turn; REGIONS]);
            (0..REGIONS).try_for_each(|index| window.detach(word(index).start()))?;
        }
        window.passive().unlock_all()?;
        window.free()
    });
}

/// Rank 0 has asked rank 1 for a key, and reads the answer only after it has used as many others as it keeps.
#[test]
fn a_key_stays_revoked_while_its_answer_is_unread() {
    const REGIONS: usize = 4096;
    let behavior = Behavior { offload: Behavior::NIC.offload, ..Behavior::CALM };
    Job::new(&Simulation::new(Topology::FabricOnly, behavior), 2).run(|rank| {
        let window = rank.window(Flavor::Dynamic, REGIONS)?;
        let word = |index: usize| window.span().slice(8 * index, 8).unwrap();
        window.detach(word(0).start())?;
        window.detach(word(REGIONS / 2).start())?;
        // SAFETY: here and below, the memory lives as long as the job.
        (0..REGIONS).try_for_each(|index| unsafe { window.attach(word(index)) })?;
        window.passive().lock_all(true)?;
        rank.barrier();
        if rank.index == 0 {
            window.write(1, 0, &[1])?;
            window.flush(1)?;
        }
        rank.barrier();
        if rank.index == 1 {
            window.detach(word(0).start())?;
            // SAFETY: see above.
            unsafe { window.attach(word(0)) }?;
        }
        rank.barrier();
        if rank.index == 0 {
            (0..REGIONS).try_for_each(|index| window.write(0, index, &[1]).map(drop))?;
            // The simulator panics if the first key is used.
            window.write(1, 0, &[2])?;
        }
        window.passive().unlock_all()?;
        rank.barrier();
        assert_eq!(window.local()[0], 1 + rank.index as u64);
        window.free()
    });
}

#[test]
fn memory_that_cannot_be_registered_is_reached_by_messages_with_one_warning() {
    for (flavor, short_of_memory) in Flavor::ANYWHERE.into_iter().flat_map(|f| [(f, 0), (f, 1)]) {
        let simulation = with_nics();
        simulation.far.inject(short_of_memory, Fault::LockedMemory);
        Job::new(&simulation, 2).run(|rank| {
            for _ in 0..2 {
                let hints = Hints { single_intrinsic: true, ..Hints::default() };
                let window = rank.world().window(flavor, 8 * WORDS, 8, hints)?;
                window.passive().lock_all(false)?;
                if rank.index == 0 {
                    for shape in [[1, 1], [1, 2000], [3, 500]] {
                        round_trip(rank, &window, shape)?;
                    }
                    assert_eq!(window.flushed(1, window.swap(1, WORDS - 1, 0, 1)?)?, 0);
                }
                window.passive().unlock_all()?;
                window.free()?;
            }
            if rank.index == 0 {
                let warnings = rank.take_warnings();
                assert!(
                    matches!(&warnings[..], [only] if only.contains("ulimit -l")),
                    "{warnings:?}"
                );
            }
            Ok(())
        });
    }
}

#[test]
fn a_profiler_is_told_the_protocol_that_was_chosen() {
    let sizes = RdmaSizes {
        contiguous: [Some(Sizes::ALL), Some(Sizes::NONE)],
        blocks: Some(Sizes::starting_at(16)),
        ..RdmaSizes::default()
    };
    let configure = |_, config: &mut Config| config.rdma_sizes = vec![("far", sizes)];
    Job::new(&with_nics(), 2).configure(configure).run(|rank| {
        let window = rank.window(Flavor::Private, WORDS)?;
        window.passive().lock_all(true)?;
        let (words, word, next) = (rank.words(&[0; 8]), Layout::of(Element::U64), rank.after(1));
        let protocols = |block: usize| -> Result<_, Error> {
            let blocks = word.array(block).unwrap().repeat(8 / block, 16 * block as isize).unwrap();
            let target = Target { layout: &blocks, ..window.target(next, 0, 1) };
            // SAFETY: the words live as long as the job.
            let (put, there) =
                window.with_route(next, || unsafe { window.put(words.buffer(), target) });
            put.and(window.flush(next))?;
            // SAFETY: as above.
            let (get, back) =
                window.with_route(next, || unsafe { window.get(words.buffer(), target) });
            get.and(window.flush(next))?;
            Ok([there.protocol, back.protocol])
        };
        assert_eq!(protocols(8)?, ["rdma", "message"]);
        assert_eq!(protocols(2)?, ["rdma-vector"; 2]);
        assert_eq!(protocols(1)?, ["message"; 2]);
        window.passive().unlock_all()?;
        window.free()
    });
}

/// A tuned threshold comes from lone operations.
#[test]
fn without_a_nic_operations_behind_the_first_share_messages_whatever_the_thresholds() {
    let sizes = RdmaSizes { contiguous: [Some(Sizes::ALL); 2], ..RdmaSizes::default() };
    let configure = |_, config: &mut Config| config.rdma_sizes = vec![("far", sizes)];
    let simulation = crate::hosts_of(1);
    Job::new(&simulation, 2).configure(configure).run(|rank| {
        let (window, next) = (rank.window(Flavor::Private, 100)?, rank.after(1));
        let transfers = || simulation.far.counts(rank.index).transfers;
        window.passive().lock(next, LockKind::Shared, false)?;
        (0..100).try_for_each(|index| window.write(next, index, &[index as u64]).map(drop))?;
        window.passive().unlock(next)?;
        rank.barrier();
        assert_eq!((transfers(), window.local()), (1, Vec::from_iter(0..100)));
        window.free()
    });
}

#[test]
fn a_burst_over_many_small_regions_waits_for_no_key() {
    const REGIONS: usize = 200;
    let (simulation, start) = (with_nics(), std::sync::OnceLock::new());
    Job::new(&simulation, 2).run(|rank| {
        let (window, nodes) = (rank.window(Flavor::Dynamic, 2)?, rank.words(&[0; 2 * REGIONS]));
        if rank.index == 1 {
            start.get_or_init(|| nodes.span().start().addr());
            // SAFETY: the words live as long as the job.
            (0..REGIONS).try_for_each(|node| unsafe {
                window.attach(nodes.span().slice(16 * node, 8).unwrap())
            })?;
            simulation.far.inject(1, Fault::Pause);
        }
        rank.barrier();
        window.passive().lock_all(true)?;
        for node in (0..REGIONS).filter(|_| rank.index == 0) {
            let displacement = (start.get().unwrap() + 16 * node) as isize;
            let target = Target { displacement, ..window.target(1, 0, 1) };
            let origin = rank.words(&[7]).buffer();
            let options = CallOptions { is_request: true, ..CallOptions::default() };
            // SAFETY: as above.
            unsafe { window.issue(Call::Put { origin }, target, options) }?;
        }
        rank.barrier();
        simulation.far.mend(1, Fault::Pause);
        window.passive().unlock_all()?;
        rank.barrier();
        if rank.index == 1 {
            assert!(nodes.read() == [7, 0].repeat(REGIONS));
            assert!(simulation.far.counts(1).registrations < REGIONS / 2);
        }
        window.free()
    });
}
