//! What scopes promise, whatever their bodies and the other ranks do.

use std::{
    panic::{AssertUnwindSafe, catch_unwind, resume_unwind},
    thread,
    time::{Duration, Instant},
};

use rsrdma::{
    ErrorKind, Lock, Result, Threading, WindowBuilder,
    mpi::{environment::threading_support, topology::SimpleCommunicator, traits::*},
    op::Sum,
};

use crate::{Ranks, Scenarios, scenarios};

pub const ALL: Scenarios = scenarios![
    epochs_reach_only_their_targets,
    pscw_groups_may_change_and_be_empty,
    exclusive_locks_on_several_ranks,
    unchecked_epochs_move_data,
    no_epoch_writes_into_a_lent_part,
    no_bulk_transfer_writes_into_lent_memory,
    a_flush_completes_the_scopes_inside_it,
    forgetting_and_panicking_complete_the_operations,
    threads_need_the_thread_level,
];

fn epochs_reach_only_their_targets(ranks: &Ranks) -> Result<()> {
    let mut window = ranks.allocate::<i32>(1)?;
    let (me, size, refused) = (ranks.me, ranks.size, Err(ErrorKind::NotInEpoch(ranks.me).into()));
    assert_eq!(window.pscw(&[ranks.left], &[ranks.right], |epoch| epoch.put(&1, me, 0)), refused);
    ranks.world.barrier();
    for targets in [&[ranks.right][..], &[]] {
        window.lock(Lock::Shared, targets, |epoch| {
            assert_eq!(epoch.with_flush(|batch| batch.put(&1, me, 0)), refused);
            assert_eq!(epoch.flush(me), refused);
            assert_eq!(epoch.part(me).map(drop), refused);
            epoch.flush_all().and(epoch.sync())
        })?;
    }
    let missing = Err(ErrorKind::NoSuchRank { rank: size, size }.into());
    assert_eq!(window.lock(Lock::Exclusive, &[0, size], |_| Ok(())), missing);
    assert_eq!(window.pscw(&[size], &[0], |_| Ok(())), missing);
    window.local(|part| assert_eq!(part, [0]))
}

fn pscw_groups_may_change_and_be_empty(ranks: &Ranks) -> Result<()> {
    let mut window = ranks.allocate::<u32>(1)?;
    let mut expected = 0;
    // In each round some ranks send to some others, as the bits of two numbers say.
    for round in 0..20 {
        let chosen =
            |bits: i32| (0..ranks.size).rev().filter(|rank| bits >> rank & 1 == 1).collect();
        let (senders, receivers): (Vec<_>, Vec<_>) = (chosen(round), chosen(round * 7 + 3));
        let origins = if receivers.contains(&ranks.me) { senders.repeat(2) } else { vec![] };
        let targets = if senders.contains(&ranks.me) { receivers } else { vec![] };
        window.pscw(&origins, &targets, |epoch| {
            targets.iter().try_for_each(|&rank| epoch.accumulate(&2, rank, 0, Sum))
        })?;
        expected += origins.len() as u32;
        window.local(|part| assert_eq!(part, [expected], "round {round}"))?;
        // Rounds may overlap only on the engine: other MPIs' matching of posts is not under test.
        if !ranks.on_engine {
            ranks.world.barrier();
        }
    }
    Ok(())
}

fn exclusive_locks_on_several_ranks(ranks: &Ranks) -> Result<()> {
    let mut window = ranks.allocate::<i32>(1)?;
    // Taken in the order given, these would deadlock.
    let pair = [ranks.me, ranks.right];
    for _ in 0..10 {
        window.lock(Lock::Exclusive, &pair, |epoch| {
            let [mut mine, mut theirs] = [0; 2];
            epoch.with_flush_local(|batch| {
                batch.get(&mut mine, pair[0], 0).and(batch.get(&mut theirs, pair[1], 0))
            })?;
            (mine, theirs) = (mine + 1, theirs + 100);
            epoch.with_flush(|batch| {
                batch.put(&mine, pair[0], 0).and(batch.put(&theirs, pair[1], 0))
            })
        })?;
    }
    ranks.world.barrier();
    window.local(|part| assert_eq!(part, [1010]))
}

fn unchecked_epochs_move_data(ranks: &Ranks) -> Result<()> {
    let mut window = ranks.allocate::<i32>(1)?;
    let (to, barrier) = (ranks.right, || ranks.world.barrier());
    // SAFETY: barriers part the epochs, each rank is locked exclusively by one other, and rank 0 starts
    // only after the barrier that rank 1 enters once it has posted.
    unsafe {
        window.lock_all_unchecked(|epoch| epoch.accumulate(&1, to, 0, Sum))?;
        barrier();
        window.lock_unchecked(Lock::Exclusive, &[to], |epoch| epoch.accumulate(&10, to, 0, Sum))?;
        barrier();
        if ranks.me == 1 {
            window.pscw_unchecked(&[0], &[], |_| {
                barrier();
                Ok(())
            })?;
        } else {
            barrier();
        }
        if ranks.me == 0 {
            window.pscw_unchecked(&[], &[1], |epoch| epoch.accumulate(&100, 1, 0, Sum))?;
        }
    }
    window.local(|part| assert_eq!(part, [if ranks.me == 1 { 111 } else { 11 }]))
}

/// Meets the other ranks, and serves them for a while.
fn give_a_head_start(ranks: &Ranks) {
    ranks.world.barrier();
    let since = Instant::now();
    while since.elapsed() < Duration::from_millis(20) {
        ranks.world.any_process().immediate_probe();
    }
}

/// Rank 0 is an epoch ahead of rank 1, which is still looking at its part.
fn no_epoch_writes_into_a_lent_part(ranks: &Ranks) -> Result<()> {
    let mut window = ranks.allocate::<u8>(1)?;
    let from = |rank| if ranks.me == 0 { vec![rank] } else { vec![] };
    for kind in 1..=4 {
        let (targets, value) = (from(1), vec![kind; usize::from(ranks.me == 0)]);
        if ranks.me == 1 {
            window.local(|part| {
                give_a_head_start(ranks);
                assert_eq!(*std::hint::black_box(part), [kind - 1], "kind {kind}");
            })?;
        } else {
            ranks.world.barrier();
        }
        let origins = if ranks.me == 1 { vec![0] } else { vec![] };
        match kind {
            1 => window.fence(|epoch| epoch.put(&value, 1, 0)),
            2 => window.pscw(&origins, &targets, |epoch| {
                targets.iter().try_for_each(|&to| epoch.put(&value, to, 0))
            }),
            3 => window.lock(Lock::Shared, &[1], |epoch| epoch.put(&value, 1, 0)),
            _ => window.lock_all(|epoch| epoch.put(&value, 1, 0)),
        }?;
        ranks.world.barrier();
    }
    window.local(|part| assert_eq!(part, [if ranks.me == 1 { 4 } else { 0 }]))
}

/// RDMA and cross-memory attach do not pass through the target's process.
fn no_bulk_transfer_writes_into_lent_memory(ranks: &Ranks) -> Result<()> {
    const LEN: usize = 9 << 20;
    let (ones, zeros) = (vec![1_u8; LEN], vec![0; LEN]);
    let look = |part: &mut [u8]| {
        give_a_head_start(ranks);
        assert!(ranks.me != 1 || *std::hint::black_box(part) == zeros);
    };

    let mut window = ranks.served(ranks.builder().create(zeros.clone())?);
    window.local(|part| if ranks.me == 0 { ranks.world.barrier() } else { look(part) })?;
    if ranks.me == 0 {
        window.lock(Lock::Shared, &[1], |epoch| epoch.put(&ones, 1, 0))?;
    }
    ranks.world.barrier();
    window.local(|part| assert!(ranks.me != 1 || part == ones))?;

    let mut window = ranks.served(ranks.builder().dynamic::<u8>()?);
    let mine = window.attach(zeros.clone())?;
    let mut id = <[u64; 2]>::from(mine);
    ranks.world.process_at_rank(1).broadcast_into(&mut id);
    let region = window.open_region(id.into())?;
    window.local_region(
        mine,
        |part| if ranks.me == 0 { ranks.world.barrier() } else { look(part) },
    )?;
    if ranks.me == 0 {
        window.lock(Lock::Shared, &[1], |epoch| epoch.put(&ones, &region, 0))?;
    }
    ranks.world.barrier();
    window.local_region(mine, |part| assert!(ranks.me != 1 || part == ones))
}

fn a_flush_completes_the_scopes_inside_it(ranks: &Ranks) -> Result<()> {
    let mut window = ranks.served(ranks.builder().create(vec![0_usize])?);
    window.lock_all(|epoch| {
        let mine = epoch.part(ranks.me)?;
        for round in 1..=50 {
            epoch.with_flush(|outer| {
                outer.with_flush_local(|inner| inner.put(&round, ranks.right, 0))
            })?;
            ranks.world.barrier();
            epoch.sync()?;
            assert_eq!(mine[0].get(), round);
            ranks.world.barrier();
        }
        Ok(())
    })
}

fn forgetting_and_panicking_complete_the_operations(ranks: &Ranks) -> Result<()> {
    const LEN: usize = 1 << 16;
    let mut window = ranks.served(ranks.builder().create(vec![ranks.me; LEN])?);
    let (to, expected) = (ranks.right, vec![ranks.right; LEN]);
    let unwinds =
        |body: &mut dyn FnMut() -> Result<()>| catch_unwind(AssertUnwindSafe(body)).is_err();
    let [mut forgotten, mut in_batch, mut in_lock] = [(); 3].map(|()| vec![-1; LEN]);

    window.lock_all(|epoch| {
        epoch.with_flush_local(|batch| batch.rget(&mut forgotten, to, 0).map(std::mem::forget))?;
        assert!(forgotten == expected);
        assert!(unwinds(&mut || epoch.with_flush(|batch| {
            batch.get(&mut in_batch, to, 0)?;
            resume_unwind(Box::new(()))
        })));
        assert!(in_batch == expected);
        Ok(())
    })?;
    assert!(unwinds(&mut || window.lock(Lock::Exclusive, &[to], |epoch| {
        let _in_flight = epoch.rget(&mut in_lock, to, 0)?;
        resume_unwind(Box::new(()))
    })));
    assert!(in_lock == expected);
    assert!(unwinds(&mut || window.lock_all(|_| resume_unwind(Box::new(())))));
    assert!(unwinds(&mut || window.local(|_| resume_unwind(Box::new(())))));

    // This would hang if a lock were still held.
    ranks.world.barrier();
    window.lock(Lock::Exclusive, &[ranks.me, to], |epoch| epoch.put(&1, to, 0))
}

fn threads_need_the_thread_level(ranks: &Ranks) -> Result<()> {
    let mut window = ranks.allocate::<u64>(1)?;
    let (level, mpi, to) = (threading_support(), ranks.mpi, ranks.right);
    let on_another_thread = thread::scope(|scope| {
        let make =
            || WindowBuilder::new(mpi, &SimpleCommunicator::world()).allocate::<u8>(1).map(drop);
        scope.spawn(make).join().unwrap()
    });
    if level != Threading::Multiple {
        assert_eq!(on_another_thread, Err(ErrorKind::Threading(level).into()));
        assert_eq!(window.lock_all(|epoch| epoch.threads().map(drop)), on_another_thread);
        return Ok(());
    }
    on_another_thread?;
    window.lock_all(|epoch| {
        let threads = epoch.threads()?;
        let add = || {
            (0..10).try_for_each(|_| {
                threads.with_flush(|batch| batch.accumulate(&1, to, 0, Sum))?;
                threads.with_flush_local(|batch| batch.accumulate(&2, to, 0, Sum))
            })
        };
        thread::scope(|scope| {
            let other = scope.spawn(add);
            add().and(other.join().unwrap())
        })
    })?;
    ranks.world.barrier();
    window.local(|part| assert_eq!(part, [60]))
}
