//! What calls cost in allocations, messages and memory. None of it is timed.

mod counting;

use counting::{HEAP, Heap, job, traffic};
use osc_rdma::{LockKind, Result, Target, reduce::Op};
use osc_testkit::{
    Calls, Flavor,
    sim::{Behavior, Counts, Simulation, Topology},
};

#[test]
fn small_operations_allocate_nothing_at_the_origin_or_the_target() {
    for topology in [Topology::ONE_HOST, Topology::RanksPerHost(1)] {
        let simulation = Simulation::new(topology, Behavior::CALM);
        job(&simulation, 2).run(|rank| {
            Flavor::ANYWHERE.into_iter().try_for_each(|flavor| {
                let window = rank.window(flavor, 32)?;
                let [origin, result] = [(); 2].map(|()| rank.words(&[1; 12]).buffer());
                let strided = origin.layout.resized(16);
                let (one, many) = (window.target(1, 0, 1), window.target(1, 0, 12));
                let scattered = Target { layout: &strided, ..many };
                let round = || {
                    window.active().fence(false)?;
                    if rank.index == 0 {
                        window.passive().lock(1, LockKind::Exclusive, false)?;
                        // SAFETY: the buffers live as long as the job.
                        unsafe {
                            window.put(origin, many).and(window.flush(1))?;
                            window.get(result, scattered).and(window.flush_local_all())?;
                            window
                                .accumulate(origin, scattered, Op::Sum)
                                .and(window.flush_all())?;
                            window
                                .get_accumulate(origin, result, many, Op::NoOp)
                                .and(window.flush(1))?;
                            window.compare_and_swap(origin.base, origin.base, result.base, one)?;
                        }
                        window.passive().unlock(1)?;
                    }
                    window.active().fence(true)?;
                    if rank.index == 0 {
                        window.active().start(&[1], false)?;
                        // SAFETY: as above.
                        unsafe { window.put(origin, many) }.and(window.active().complete())
                    } else {
                        window.active().post(&[0], false).and(window.active().wait())
                    }
                };
                round().and(round())?;
                let before = HEAP.get().allocations;
                (0..20).try_for_each(|_| round())?;
                assert_eq!(HEAP.get().allocations - before, 0, "{flavor:?} window, {topology:?}");
                window.free()
            })
        });
    }
}

#[test]
fn each_epoch_takes_the_fewest_messages() {
    let simulation = Simulation::new(Topology::RanksPerHost(1), Behavior::CALM);
    job(&simulation, 2).run(|rank| {
        let window = rank.window(Flavor::Private, 1)?;
        let messages = |work: &dyn Fn() -> Result<()>| {
            traffic(&simulation.far, rank, || if rank.index == 0 { work() } else { Ok(()) })
                .unwrap()
                .0
        };
        let add = || window.update(1, 0, Op::Sum, &[1]);
        let locked = |work: &dyn Fn() -> Result<()>| {
            window.passive().lock(1, LockKind::Exclusive, false)?;
            work().and_then(|()| window.passive().unlock(1))
        };
        assert_eq!(messages(&|| locked(&add)), 2);
        assert_eq!(messages(&|| window.passive().lock_all(false).and(window.flush_all())), 0);
        assert_eq!(messages(&|| (0..30).try_for_each(|_| add()).and(window.flush(1))), 1);
        assert_eq!(messages(&|| window.flush(1).and(window.flush_all())), 0);
        // SAFETY: the origin lives as long as the job.
        let notify =
            || unsafe { window.put_notify(rank.words(&[1]).buffer(), window.target(1, 0, 1), 0) };
        assert_eq!(messages(&notify), 1 - rank.index);
        messages(&|| window.passive().unlock_all());
        let epoch = || match rank.index {
            0 => window.active().start(&[1], false).and(add()).and(window.active().complete()),
            _ => window.active().post(&[0], false).and(window.active().wait()),
        };
        // The operation and its end go one way, and the post and the answer the other.
        assert_eq!(traffic(&simulation.far, rank, epoch)?.0, 1 + rank.index);
        window.free()
    });
}

#[test]
fn a_job_on_one_host_never_opens_the_fabric() {
    let simulation = Simulation::new(Topology::ONE_HOST, Behavior::CALM);
    job(&simulation, 2).run(|rank| {
        Flavor::ANYWHERE.into_iter().try_for_each(|flavor| rank.window(flavor, 1)?.free())?;
        assert_eq!(simulation.far.counts(rank.index), Counts::default());
        Ok(())
    });
}

/// The origins send 6 MiB each.
#[test]
fn a_flood_grows_no_rank_beyond_its_credit() {
    let behavior = Behavior { delay: 3, queue: 4, ..Behavior::CALM };
    job(&Simulation::new(Topology::RanksPerHost(1), behavior), 4).run(|rank| {
        let (window, origin) = (rank.window(Flavor::Private, 768)?, rank.words(&[1; 768]).buffer());
        HEAP.set(Heap { allocations: 0, held: 0, peak: 0 });
        if rank.index > 0 {
            window.passive().lock(0, LockKind::Shared, false)?;
            // SAFETY: the origin lives as long as the job.
            (0..1024).try_for_each(|_| unsafe {
                window.accumulate(origin, window.target(0, 0, 768), Op::Replace)
            })?;
            window.passive().unlock(0)?;
        }
        window.active().fence(false)?;
        let peak = HEAP.get().peak as usize;
        // Each peer has its own credit, and all of it may arrive out of order.
        assert!(
            peak <= 3 * behavior.capabilities.max_in_flight,
            "rank {} grew by {peak} bytes",
            rank.index
        );
        window.free()
    });
}
