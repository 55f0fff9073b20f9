//! Making and freeing windows of the fixed flavors.

use rsrdma::{
    AccumulateOrdering, Error, ErrorKind, Lock, Rejected, Result, WindowBuilder,
    bytemuck::{Pod, Zeroable},
    mpi::{topology::Color, traits::*},
};

use crate::{Ranks, Scenarios, scenarios};

pub const ALL: Scenarios = scenarios![
    new_memory_is_zeroed_and_aligned,
    created_windows_give_their_memory_back,
    shared_windows_map_every_part,
    ranks_that_disagree_all_get_an_error,
    impossible_windows_are_refused,
    hints_are_obeyed,
];

#[derive(Clone, Copy, Debug, PartialEq, Pod, Zeroable)]
#[repr(C, align(256))]
struct Page([u64; 32]);

fn new_memory_is_zeroed_and_aligned(ranks: &Ranks) -> Result<()> {
    // The second round is likely to get the memory that the first left dirty.
    for _ in 0..2 {
        let mut window = ranks.allocate::<Page>(ranks.me as usize * 3)?;
        assert_eq!(window.len_of(ranks.right)?, ranks.right as usize * 3);
        window.local(|part| {
            assert!(part.as_ptr().is_aligned());
            assert_eq!(part, vec![Page::zeroed(); ranks.me as usize * 3]);
            part.fill(Page([7; 32]));
        })?;
        let mut page = Page::zeroed();
        window.fence(|epoch| epoch.get(&mut page, 1, 2))?;
        assert_eq!(page, Page([7; 32]));
    }
    Ok(())
}

fn created_windows_give_their_memory_back(ranks: &Ranks) -> Result<()> {
    let memory = vec![-1; 3];
    let address = memory.as_ptr();
    let mut window = ranks.served(ranks.builder().create(memory)?);
    window.lock(Lock::Shared, &[ranks.right], |epoch| epoch.put(&ranks.me, ranks.right, 1))?;
    let mut memory = window.into_vec();
    assert_eq!((memory.as_ptr(), &memory[..]), (address, &[-1, ranks.left, -1][..]));

    ranks.builder().create_scoped(&mut memory[2..], |window| {
        window.fence(|epoch| epoch.put(&ranks.me, ranks.left, 0))
    })?;
    assert_eq!(memory, [-1, ranks.left, ranks.right]);
    Ok(())
}

fn shared_windows_map_every_part(ranks: &Ranks) -> Result<()> {
    let host = ranks.world.split_shared(0);
    let (me, last) = (host.rank(), host.size() - 1);
    if host.size() < ranks.size {
        assert_eq!(
            ranks.builder().allocate_shared::<u8>(1).unwrap_err(),
            ErrorKind::SeveralHosts.into()
        );
    }
    // Rank 1 has nothing.
    let len = |rank: i32| [3, 0, 5][rank as usize % 3];
    let builder = WindowBuilder::new(ranks.mpi, &host).alignment(512);
    let mut window = ranks.served(builder.allocate_shared::<i32>(len(me))?);
    window.local(|part| part.fill(me))?;
    window.freeze(|parts| {
        let expected: Vec<_> = (0..=last).map(|rank| vec![rank; len(rank)]).collect();
        assert_eq!(parts, expected);
        assert_eq!(parts[0].as_ptr().addr() % 512, 0);
    });

    // Plain loads and stores add up only if the lock is really held.
    for _ in 0..50 {
        window.lock(Lock::Exclusive, &[0], |epoch| {
            let cell = &epoch.part(0)?[2];
            let seen = cell.get();
            std::thread::yield_now();
            cell.set(seen + 1);
            Ok(())
        })?;
    }
    window.freeze(|parts| assert_eq!(parts[0], [0, 0, 50 * (last + 1)]));
    Ok(())
}

fn ranks_that_disagree_all_get_an_error(ranks: &Ranks) -> Result<()> {
    let (builder, odd) = (ranks.builder(), ranks.me == 1);
    let usual = || builder.allocate::<f32>(1).unwrap_err();
    let differs = |error: Error, how: &str| {
        assert!(matches!(error.kind(), ErrorKind::Disagreement { rank: 1, .. }), "{error}");
        let expected = "rank 0 asks for an allocated window of f32 (size 4, alignment 4)";
        assert_eq!(error.to_string(), format!("{expected}, but rank 1 for {how}"));
    };
    let error = if odd { builder.allocate::<u32>(1).unwrap_err() } else { usual() };
    differs(error, "an allocated window of u32 (size 4, alignment 4)");

    let error = if odd { builder.no_locks().allocate::<f32>(1).unwrap_err() } else { usual() };
    differs(error, "an allocated window of f32 (size 4, alignment 4), no_locks()");

    let error = if odd {
        let Rejected { error, memory } = builder.create(vec![1.5_f32]).unwrap_err();
        assert_eq!(memory, [1.5]);
        error
    } else {
        usual()
    };
    differs(error, "a created window of f32 (size 4, alignment 4)");
    Ok(())
}

fn impossible_windows_are_refused(ranks: &Ranks) -> Result<()> {
    let len = usize::MAX / 8;
    let error = ranks.allocate::<u64>(if ranks.me == 1 { len } else { 1 }).unwrap_err();
    assert_eq!(error, ErrorKind::TooLarge { rank: 1, len, size: 8 }.into());

    let builder = ranks.builder();
    for bad in [
        builder.alignment(0),
        builder.alignment(48),
        builder.alignment(8192),
        builder.counters(129),
    ] {
        assert!(matches!(bad.allocate::<u8>(1).unwrap_err().kind(), ErrorKind::Hint(_)));
    }
    assert_eq!(rsrdma::initialize().err(), Some(ErrorKind::AlreadyInitialized.into()));

    let half = ranks.world.split_by_color(Color::with_value(ranks.me % 2)).unwrap();
    let mut raw = ranks.world.as_raw();
    // SAFETY: both communicators are live, and the call writes a new one.
    let between = unsafe {
        let (half, leader) = (half.as_raw(), 1 - ranks.me % 2);
        rsrdma::mpi::ffi::MPI_Intercomm_create(half, 0, raw, leader, 0, &mut raw);
        rsrdma::mpi::topology::InterCommunicator::from_raw(raw)
    };
    let error = WindowBuilder::new(ranks.mpi, &between).allocate::<u8>(1).unwrap_err();
    assert_eq!(error, ErrorKind::Intercommunicator.into());

    // MPI does not promise that the call returns when only some ranks fail.
    if ranks.on_engine {
        let error = ranks.allocate::<u8>(if ranks.me == 1 { 1 << 60 } else { 1 }).unwrap_err();
        assert!(matches!(error.kind(), ErrorKind::Mpi { call: "MPI_Win_allocate", .. }), "{error}");
    }
    Ok(())
}

fn hints_are_obeyed(ranks: &Ranks) -> Result<()> {
    let builder = ranks.builder().no_locks().accumulate_ordering(AccumulateOrdering::NONE);
    // SAFETY: the only accumulate below is a sum of one element.
    let builder = unsafe { builder.same_op().single_intrinsic() };
    let mut window = ranks.served(builder.alignment(4096).allocate::<i32>(1)?);
    assert_eq!(window.lock_all(|_| Ok(())), Err(ErrorKind::NoLocks.into()));
    assert_eq!(window.lock(Lock::Shared, &[0], |_| Ok(())), Err(ErrorKind::NoLocks.into()));
    window.fence(|epoch| epoch.accumulate(&ranks.me, ranks.right, 0, rsrdma::op::Sum))?;
    window.local(|part| assert_eq!((part.as_ptr().addr() % 4096, part[0]), (0, ranks.left)))
}
