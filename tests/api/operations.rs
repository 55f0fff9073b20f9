//! Every operation, its request form, and what it refuses.

use std::fmt::Debug;

use rsrdma::{
    ErrorKind, Lock, Result,
    mpi::traits::*,
    op::{self, Integer, Number, Operation, Real},
};

use crate::{Ranks, Scenarios, scenarios};

pub const ALL: Scenarios = scenarios![
    every_kind_of_buffer_is_moved,
    every_operation_on_every_type,
    atomics_count_every_rank_once,
    requests_give_their_buffers_back,
    bad_accesses_name_the_numbers_and_write_nothing,
];

fn every_kind_of_buffer_is_moved(ranks: &Ranks) -> Result<()> {
    let mut window = ranks.allocate::<[u8; 3]>(5)?;
    let item = |rank: i32, i: u8| [rank as u8, i, 9];
    let [a, b, c, d, e] = [0, 1, 2, 3, 4].map(|i| item(ranks.me, i));
    let (array, vector, mut boxed) = ([b, c], vec![d], Box::<[_]>::from([e]));
    window.fence(|epoch| {
        epoch.put(&a, ranks.right, 0)?;
        epoch.put(&array, ranks.right, 1)?;
        epoch.put(&vector, ranks.right, 3)?;
        epoch.put(&mut boxed, ranks.right, 4)?;
        epoch.put(&array[..0], ranks.right, 5)
    })?;
    window.local(|part| assert_eq!(part, [0, 1, 2, 3, 4].map(|i| item(ranks.left, i))))?;

    let (mut one, mut rest) = ([0; 3], vec![[0; 3]; 4]);
    window.fence(|epoch| {
        epoch.get(&mut one, ranks.right, 4).and(epoch.get(&mut rest, ranks.right, 0))
    })?;
    assert_eq!((one, rest), (e, vec![a, b, c, d]));
    Ok(())
}

/// Checks that `op` turns `before` and `value` into `after`.
fn applies<T: Number + PartialEq + Debug>(
    (window, target): &mut (rsrdma::Window<T>, i32),
    op: impl Operation<T> + Debug,
    [before, value, after]: [T; 3],
) -> Result<()> {
    let (befores, values, mut seen, target) = ([before; 2], [value; 2], [T::zeroed(); 2], *target);
    window.lock(Lock::Exclusive, &[target], |epoch| {
        epoch.with_flush(|batch| batch.accumulate(&befores, target, 0, op::Replace))?;
        epoch.with_flush(|batch| batch.accumulate(&values, target, 0, op))?;
        epoch.get_accumulate(&values[..0], &mut seen, target, 0, op::NoOp)
    })?;
    assert_eq!(seen, [after; 2], "{op:?} on {}", std::any::type_name::<T>());
    Ok(())
}

fn every_operation_on_every_type(ranks: &Ranks) -> Result<()> {
    fn real<'mpi, T: Real + PartialEq + Debug>(
        ranks: &Ranks<'mpi>,
        of: fn(i8) -> T,
        signed: bool,
    ) -> Result<(rsrdma::Window<'mpi, T>, i32)> {
        let mut at = (ranks.allocate(2)?, ranks.right);
        applies(&mut at, op::Sum, [6, 3, 9].map(of))?;
        applies(&mut at, op::Product, [6, 3, 18].map(of))?;
        applies(&mut at, op::Replace, [6, 3, 3].map(of))?;
        applies(&mut at, op::Min, [6, 3, 3].map(of))?;
        applies(&mut at, op::Max, [6, -1, if signed { 6 } else { -1 }].map(of))?;
        Ok(at)
    }
    fn integer<T: Integer + PartialEq + Debug>(
        ranks: &Ranks,
        of: fn(i8) -> T,
        signed: bool,
    ) -> Result<()> {
        let at = &mut real(ranks, of, signed)?;
        applies(at, op::BitAnd, [6, 3, 2].map(of))?;
        applies(at, op::BitOr, [6, 3, 7].map(of))?;
        applies(at, op::BitXor, [6, 3, 5].map(of))?;
        applies(at, op::LogicalAnd, [4, 3, 1].map(of))?;
        applies(at, op::LogicalOr, [0, 3, 1].map(of))?;
        applies(at, op::LogicalXor, [6, 3, 0].map(of))
    }
    macro_rules! integers {
        ($($type:ty),*) => { $(integer(ranks, |n| n as $type, <$type>::MIN != 0)?;)* };
    }
    integers!(i8, i16, i32, i64, isize, u8, u16, u32, u64, usize);
    real(ranks, f32::from, true)?;
    real(ranks, f64::from, true)?;
    #[cfg(feature = "complex")]
    {
        let numbers = [(1.0, 2.0), (3.0, 4.0), (-5.0, 10.0)];
        let of = |(re, im)| num_complex::Complex64::new(re, im);
        applies(&mut (ranks.allocate(2)?, ranks.right), op::Product, numbers.map(of))?;
    }
    Ok(())
}

fn atomics_count_every_rank_once(ranks: &Ranks) -> Result<()> {
    let mut window = ranks.allocate::<i32>(3)?;
    let (name, mut ticket, mut holder) = (ranks.me + 1, -1, -1);
    window.fence(|epoch| {
        epoch.fetch_and_op(&1, &mut ticket, 0, 0, op::Sum)?;
        epoch.compare_and_swap(&0, &name, &mut holder, 0, 1)
    })?;
    window.lock_all(|epoch| {
        let mut seen = epoch.fetch_and_op_now(0, 0, 2, op::NoOp)?;
        loop {
            match epoch.compare_and_swap_now(seen, seen + 10, 0, 2)? {
                same if same == seen => return Ok(()),
                other => seen = other,
            }
        }
    })?;

    let mut all = vec![[0; 2]; ranks.size as usize];
    ranks.world.all_gather_into(&[ticket, holder], all.as_flattened_mut());
    let winner = all.iter().position(|&[_, holder]| holder == 0).unwrap() as i32 + 1;
    assert_eq!(holder, if name == winner { 0 } else { winner });
    all.sort_unstable();
    assert!(all.iter().map(|&[ticket, _]| ticket).eq(0..ranks.size));
    let expected = if ranks.me == 0 { [ranks.size, winner, 10 * ranks.size] } else { [0; 3] };
    window.local(|part| assert_eq!(part, expected))
}

fn requests_give_their_buffers_back(ranks: &Ranks) -> Result<()> {
    let mut window = ranks.allocate::<u64>(2)?;
    let (to, mut pair, mut fetched, mut one) = (ranks.right, [1, 2], [0; 2], 0);
    window.lock(Lock::Exclusive, &[to], |epoch| {
        let pair = epoch.rput(&mut pair, to, 0)?.wait()?;
        epoch.flush(to)?;
        *pair = [10, 20];
        let pair = epoch.raccumulate(pair, to, 0, op::Sum)?.wait()?;
        let (_, fetched) = epoch.rget_accumulate(pair, &mut fetched, to, 0, op::Sum)?.wait()?;
        assert_eq!(*fetched, [11, 22]);
        epoch.flush_all()?;

        let one = epoch.rfetch_and_op(&100, &mut one, to, 1, op::Sum)?.wait()?;
        assert_eq!(*one, 42);
        let one = epoch.rcompare_and_swap(&21, &5, one, to, 0)?.wait()?;
        assert_eq!(*one, 21);
        epoch.flush(to)?;

        let mut request = epoch.rget(fetched, to, 0)?;
        while !request.test()? {}
        assert!(request.test()?);
        assert_eq!(*request.wait()?, [5, 142]);
        Ok(())
    })
}

fn bad_accesses_name_the_numbers_and_write_nothing(ranks: &Ranks) -> Result<()> {
    let mut window = ranks.allocate::<u32>(if ranks.me == 0 { 4 } else { 2 })?;
    let (size, mut three) = (ranks.size, [0; 3]);
    let outside =
        |rank, index, span, len| Err(ErrorKind::OutOfRange { rank, index, span, len }.into());
    window.lock_all(|epoch| {
        let error = epoch.put(&[1; 3], 1, 0).unwrap_err();
        assert_eq!(error.to_string(), "3 elements from index 0 do not fit the 2 at rank 1");
        assert_eq!(epoch.accumulate(&[1; 3], 0, 2, op::Sum), outside(0, 2, 3, 4));
        assert_eq!(epoch.put(&[1; 2], 0, usize::MAX), outside(0, usize::MAX, 2, 4));
        assert_eq!(epoch.put(&1, 0, 1 << 62), outside(0, 1 << 62, 1, 4));
        assert_eq!(epoch.rput(&[], 0, 5).map(drop), outside(0, 5, 0, 4));
        assert_eq!(epoch.compare_and_swap_now(1, 0, 0, 4).map(drop), outside(0, 4, 1, 4));
        assert_eq!(epoch.fetch_and_op_now(1, 1, 2, op::Sum).map(drop), outside(1, 2, 1, 2));
        // MPI would take the negative ones for `MPI_PROC_NULL`.
        for rank in [size, -1, -2] {
            assert_eq!(epoch.put(&1, rank, 0), Err(ErrorKind::NoSuchRank { rank, size }.into()));
            assert_eq!(epoch.flush(rank), Err(ErrorKind::NoSuchRank { rank, size }.into()));
        }
        let mismatch = epoch.get_accumulate(&[1; 2], &mut three, 0, 0, op::Sum);
        assert_eq!(mismatch, Err(ErrorKind::LengthMismatch { buffer: 2, selected: 3 }.into()));
        assert_eq!(epoch.part(ranks.right).unwrap_err(), ErrorKind::NotMapped(ranks.right).into());
        Ok(())
    })?;
    ranks.world.barrier();
    window.local(|part| assert!(part.iter().all(|&element| element == 0)))
}
