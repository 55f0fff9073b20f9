//! A bad call gets its error class, writes nothing, and leaves the window usable.

use osc_rdma::{
    ErrorClass::*,
    Hints, LockKind, RequestId, Target,
    btl::Posted,
    layout::{Buffer, Layout},
    reduce::{Element, Op},
};
use osc_testkit::{Calls, Flavor, Job, Rank, TestWindow};

use crate::{each_path, refused};

const WORDS: usize = 200;

/// Has rank 0 misbehave, and then shows that rank 1's window is untouched and still works.
fn harmless(
    flavors: &[Flavor],
    misbehave: impl Fn(&Rank, &TestWindow) -> osc_rdma::Result<()> + Sync,
) {
    for simulation in each_path() {
        Job::new(&simulation, 2).run(|rank| {
            flavors.iter().try_for_each(|&flavor| {
                let window = rank.window(flavor, WORDS)?;
                if rank.index == 0 {
                    misbehave(rank, &window)?;
                }
                window.active().fence(false)?;
                window.update(rank.after(1), 0, Op::Sum, &[1; WORDS])?;
                window.active().fence(false)?;
                assert!(window.local() == [1; WORDS], "{flavor:?}");
                window.free()
            })
        });
    }
}

#[test]
fn an_access_out_of_range() {
    harmless(&Flavor::ANYWHERE, |rank, window| {
        window.passive().lock_all(false)?;
        let flushed = |outcome: osc_rdma::Result<()>| outcome.and(window.flush(1));
        for (index, len) in [(WORDS, 1), (WORDS - 1, 2), (1, WORDS), (1 << 40, 1)] {
            let message =
                refused(flushed(window.write(1, index, &vec![7; len]).map(drop)), RmaRange);
            assert!(message.contains("target 1"), "{message}");
            refused(flushed(window.update(1, index, Op::Sum, &vec![7; len])), RmaRange);
            let result = rank.words(&vec![9; len]);
            // SAFETY: here and below, the buffers live as long as the job.
            refused(
                flushed(unsafe { window.get(result.buffer(), window.target(1, index, len)) }),
                RmaRange,
            );
            assert!(result.read() == vec![9; len]);
        }
        refused(flushed(window.swap(1, WORDS, 0, 7).map(drop)), RmaRange);
        // Only the last block is outside, or only the first.
        for (index, stride) in [(2, 16), (196, -16)] {
            let layout = Layout::of(Element::U64).repeat(100, stride)?;
            let target = Target { layout: &layout, ..window.target(1, index, 1) };
            // SAFETY: see above.
            refused(
                flushed(unsafe { window.put(rank.words(&[7; 100]).buffer(), target) }),
                RmaRange,
            );
        }
        window.passive().unlock_all()
    });
}

#[test]
fn numbers_that_wrap() {
    harmless(&[Flavor::Private, Flavor::Allocated], |rank, window| {
        let (origin, first) = (rank.words(&[7]).buffer(), window.target(1, 0, 1));
        // SAFETY: the origin lives as long as the job, and a count that overflows is never followed.
        let put = |origin, target| unsafe { window.put(origin, target) };
        window.passive().lock_all(false)?;
        refused(put(origin, Target { displacement: 1 << 61, ..first }), RmaRange);
        refused(put(origin, Target { displacement: -1, ..first }), Disp);
        refused(put(origin, Target { count: (1 << 61) + 1, ..first }), Count);
        refused(put(Buffer { count: (1 << 61) + 1, ..origin }, first), Count);
        refused(put(origin, Target { rank: 2, ..first }), Rank);
        refused(put(origin, Target { rank: usize::MAX, ..first }), Rank);
        window.passive().unlock_all()
    });
}

#[test]
fn operands_that_do_not_go_together() {
    harmless(&[Flavor::Private, Flavor::Allocated], |rank, window| {
        let (two, first) = (rank.words(&[7, 7]).buffer(), window.target(1, 0, 1));
        let double = Layout::of(Element::F64);
        let (real, real_target) =
            (Buffer { count: 1, layout: double, ..two }, Target { layout: double, ..first });
        window.passive().lock_all(false)?;
        // SAFETY: the buffers live as long as the job.
        unsafe {
            refused(window.put(two, first), Type);
            refused(window.get(real, Target { count: 2, ..real_target }), Type);
            refused(window.accumulate(real, real_target, Op::BitAnd), osc_rdma::ErrorClass::Op);
            refused(window.accumulate(real, first, Op::Sum), osc_rdma::ErrorClass::Op);
            refused(window.compare_and_swap(two.base, two.base, two.base, real_target), Type);
            refused(window.put_notify(real, real_target, osc_rdma::DEFAULT_COUNTERS), Arg);
        }
        refused(window.counters().read(osc_rdma::DEFAULT_COUNTERS), Arg);
        window.passive().unlock_all()
    });
}

#[test]
fn calls_outside_their_epoch() {
    harmless(&[Flavor::Private, Flavor::Allocated], |_, window| {
        refused(window.write(1, 0, &[7]), RmaSync);
        let closing = [
            window.passive().unlock(1),
            window.passive().unlock_all(),
            window.active().complete(),
            window.active().wait(),
            window.flush(1),
            window.flush_all(),
        ];
        closing.into_iter().for_each(|outcome| drop(refused(outcome, RmaSync)));
        refused(window.active().test(), RmaSync);
        refused(window.passive().lock(2, LockKind::Shared, false), Rank);
        refused(window.active().start(&[0, 2], false), Rank);

        let nothing_opens = || {
            let opening = [
                window.passive().lock_all(false),
                window.active().start(&[], false),
                window.active().fence(false),
                window.close(),
            ];
            opening.into_iter().for_each(|outcome| drop(refused(outcome, RmaSync)));
        };
        window.passive().lock(0, LockKind::Exclusive, false)?;
        nothing_opens();
        refused(window.passive().lock(0, LockKind::Shared, false), RmaSync);
        refused(window.write(1, 0, &[7]), RmaSync);
        refused(window.passive().unlock(1), RmaSync);
        refused(window.passive().unlock_all(), RmaSync);
        window.passive().unlock(0)?;

        window.passive().lock_all(false)?;
        nothing_opens();
        refused(window.passive().lock(1, LockKind::Shared, false), RmaSync);
        refused(window.passive().unlock(1), RmaSync);
        window.passive().unlock_all()?;

        window.active().post(&[0], false)?;
        refused(window.active().post(&[0], false), RmaSync);
        refused(window.close(), RmaSync);
        window.active().start(&[0], false)?;
        nothing_opens();
        refused(window.write(1, 0, &[7]), RmaSync);
        refused(window.flush(0), RmaSync);
        window.active().complete()?;
        window.active().wait()
    });
}

#[test]
fn a_lock_on_a_window_that_promised_none() {
    Job::new(&crate::hosts_of(1), 1).run(|rank| {
        let window = rank.world().window(
            Flavor::Allocated,
            8,
            8,
            Hints { no_locks: true, ..Hints::default() },
        )?;
        refused(window.passive().lock(0, LockKind::Shared, false), RmaSync);
        refused(window.passive().lock_all(false), RmaSync);
        window.free()
    });
}

#[test]
fn memory_that_is_detached_or_attached_wrongly() {
    for simulation in each_path() {
        Job::new(&simulation, 2).run(|rank| {
            let (fixed, window) =
                (rank.window(Flavor::Private, 1)?, rank.window(Flavor::Dynamic, WORDS)?);
            let upper = window.span().slice(4 * WORDS, 4 * WORDS).unwrap();
            // SAFETY: the memory lives as long as the job.
            unsafe {
                refused(fixed.attach(upper), RmaFlavor);
                refused(window.attach(upper.slice(3, 1).unwrap()), RmaAttach);
            }
            assert!(window.detach(upper.start().wrapping_add(1)).is_err());
            window.detach(upper.start())?;
            rank.barrier();

            let other = rank.after(1);
            window.passive().lock(other, LockKind::Shared, false)?;
            window.write(other, 0, &[7; WORDS / 2 + 1])?;
            refused(window.flush(other), RmaRange);
            window.read(other, WORDS / 2, 1)?;
            if window.watch(other, Some(RequestId(5)))? == Posted::Pending {
                let failed = |(request, outcome): (_, osc_rdma::Result<()>)| {
                    request == RequestId(5) && outcome.is_err()
                };
                rank.poll_until(|| rank.engine.finished_request().is_some_and(failed));
            }
            refused(window.passive().unlock(other), RmaRange);

            // An error ends a fence's epoch all the same, and spares the other operations.
            window.active().fence(false)?;
            window.write(other, WORDS / 2, &[7])?;
            window.write(other, 1, &[3])?;
            refused(window.active().fence(false), RmaRange);
            assert!(window.local() == [&[0, 3][..], &[0; WORDS - 2]].concat());
            window.free().and(fixed.free())
        });
    }
}

#[test]
fn a_refused_access_is_not_held_against_a_later_one() {
    for simulation in each_path() {
        Job::new(&simulation, 2).run(|rank| {
            let window = rank.window(Flavor::Dynamic, WORDS)?;
            let upper = window.span().slice(4 * WORDS, 4 * WORDS).unwrap();
            let strided = Layout::of(Element::U64).resized(16);
            let target = Target { layout: &strided, ..window.target(rank.after(1), 0, WORDS / 2) };
            // SAFETY: the origin, like the window's memory, lives as long as the job.
            let put = |values: &[u64]| unsafe { window.put(rank.words(values).buffer(), target) };
            window.detach(upper.start())?;
            window.active().fence(false)?;
            put(&[7])?;
            refused(window.active().fence(false), RmaRange);
            // SAFETY: see above.
            unsafe { window.attach(upper) }?;
            window.active().fence(false)?;
            put(&[3; WORDS / 2])?;
            window.active().fence(false)?;
            assert!(window.local() == [3, 0].repeat(WORDS / 2));
            window.free()
        });
    }
}
