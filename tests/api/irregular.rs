//! What irregular programs use: operands by value, ranks as `usize`, and batches of single elements.

use rsrdma::{ErrorKind, Result, prelude::*};

use crate::{Ranks, Scenarios, scenarios};

pub const ALL: Scenarios = scenarios![
    values_last_until_their_operations_are_complete,
    every_call_takes_values,
    batches_may_repeat_elements_and_mix_ranks,
    a_bad_batch_touches_nothing,
    a_locked_window_completes_its_writes_and_comes_back,
];

/// The puts send more than a passive epoch keeps, and are so long that an MPI may read them late.
fn values_last_until_their_operations_are_complete(ranks: &Ranks) -> Result<()> {
    const ROW: usize = 1024;
    const ROWS: usize = 100;
    let mut window = ranks.allocate::<usize>(ROWS * ROW)?;
    let right = (window.rank_usize() + 1) % window.size_usize();
    let holds = |window: &mut Window<usize>, base| {
        ranks.world.barrier();
        window.local(|part| assert!((0..ROWS * ROW).all(|at| part[at] == base + at / ROW)))?;
        ranks.world.barrier();
        Result::<()>::Ok(())
    };
    window
        .fence(|epoch| (0..ROWS).try_for_each(|row| epoch.put([1 + row; ROW], right, row * ROW)))?;
    holds(&mut window, 1)?;
    window.lock_all(|epoch| {
        (0..ROWS).try_for_each(|row| epoch.put([2 + row; ROW], right, row * ROW))
    })?;
    holds(&mut window, 2)
}

fn every_call_takes_values(ranks: &Ranks) -> Result<()> {
    let mut window = ranks.served(ranks.builder().counters(1).allocate::<u64>(1)?);
    let (right, mut seen) = (ranks.right as usize, [0; 5]);
    let [a, b, c, d, e] = &mut seen;
    window.lock_all(|epoch| {
        epoch.with_flush(|batch| batch.put(1, right, 0))?;
        epoch.with_flush(|batch| batch.accumulate(2, right, 0, Sum))?;
        epoch.with_flush(|batch| batch.get_accumulate(4, a, right, 0, Sum))?;
        epoch.with_flush(|batch| batch.fetch_and_op_by_value(8, b, right, 0, Sum))?;
        epoch.with_flush(|batch| batch.compare_and_swap_by_value(15, 16, c, right, 0))?;
        epoch.with_flush(|batch| batch.compare_and_swap_by_value(15, 99, d, right, 0))?;
        assert_eq!(epoch.raccumulate(16, right, 0, Sum)?.wait()?, 16);
        epoch.accumulate_notify(32, right, 0, Sum, 0)?;
        epoch.fetch_and_op_by_value(0, e, right, 0, Sum)
    })?;
    assert_eq!(seen, [3, 7, 15, 16, 64]);
    Ok(())
}

fn batches_may_repeat_elements_and_mix_ranks(ranks: &Ranks) -> Result<()> {
    const LEN: usize = 37;
    // The alignment moves each part away from the start of its window.
    let mut window = ranks.served(ranks.builder().alignment(4096).allocate::<u8>(LEN)?);
    let size = window.size_usize();
    let updates = |origin: usize| {
        (0..300).map(move |i: usize| ((i / 3 + origin) % size, i * i % LEN, (i * 7 + origin) as u8))
    };
    let mut expected = vec![[0_u8; LEN]; size];
    for (rank, index, value) in (0..size).flat_map(updates) {
        expected[rank][index] = expected[rank][index].wrapping_add(value);
    }
    window.fence(|epoch| epoch.scatter_add(updates(ranks.me as usize)))?;
    window.local(|part| assert_eq!(part, expected[ranks.me as usize]))?;

    let places = || updates(0).map(|(rank, index, _)| (rank, index));
    let found = window.lock_all(|epoch| epoch.gather_now(places()))?;
    assert!(found.into_iter().eq(places().map(|(rank, index)| expected[rank][index])));
    assert_eq!(window.lock_all(|epoch| epoch.gather_now(places().take(0)))?, []);
    Ok(())
}

fn a_locked_window_completes_its_writes_and_comes_back(ranks: &Ranks) -> Result<()> {
    let [first, second] =
        [ranks.allocate::<i32>(1)?.into_locked()?, ranks.allocate(1)?.into_locked()?];
    let right = ranks.right as usize;
    first.with_flush(|batch| batch.put(ranks.me, right, 0).and_then(|()| batch.flush(right)))?;
    let copied = first.with_flush(|batch| batch.fetch_and_op_now(0, right, 0, NoOp))?;
    second.with_flush_local(|batch| batch.put(copied, right, 0))?;
    assert_eq!((second.window().len_of(right)?, second.window().path(usize::MAX)), (1, None));
    let mut second = second.unlock();
    ranks.world.barrier();
    second.local(|part| assert_eq!(part, [ranks.left]))?;
    let refused = ranks.builder().no_locks().allocate::<u8>(1)?.into_locked();
    assert_eq!(refused.unwrap_err().kind(), &ErrorKind::NoLocks);
    Ok(())
}

fn a_bad_batch_touches_nothing(ranks: &Ranks) -> Result<()> {
    let mut window = ranks.allocate::<f64>(2)?;
    let (size, mut result) = (ranks.size, [[7.0; 2]; 2]);
    let [first, second] = &mut result;
    let errors = window.fence(|epoch| {
        let results = [
            epoch.scatter_add([(0, 0, 1.0), (0, 2, 1.0)]),
            epoch.scatter_add([(0, 0, 1.0), (usize::MAX, 0, 1.0)]),
            epoch.gather([(0, 0), (size as usize, 0)], first),
            epoch.gather([(0, 0)], second),
        ];
        Ok(results.map(|result| result.unwrap_err().kind().clone()))
    })?;
    let expected = [
        ErrorKind::OutOfRange { rank: 0, index: 2, span: 1, len: 2 },
        ErrorKind::RankTooLarge(usize::MAX),
        ErrorKind::NoSuchRank { rank: size, size },
        ErrorKind::LengthMismatch { buffer: 2, selected: 1 },
    ];
    assert_eq!((errors, result), (expected, [[7.0; 2]; 2]));
    window.local(|part| assert_eq!(part, [0.0; 2]))
}
