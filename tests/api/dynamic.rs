//! Dynamic windows.

use rsrdma::{ErrorKind, RegionId, Result, bytemuck::Zeroable, mpi::traits::*, op::Sum};

use crate::{Ranks, Scenarios, scenarios};

pub const ALL: Scenarios = scenarios![
    open_regions_stay_attached,
    wrong_names_reach_no_memory,
    a_list_is_built_and_followed_in_one_epoch,
];

/// The id that the rank on the right passes in.
fn from_the_right(ranks: &Ranks, mine: RegionId) -> RegionId {
    let mut all = vec![[0; 2]; ranks.size as usize];
    ranks.world.all_gather_into(&<[u64; 2]>::from(mine), all.as_flattened_mut());
    all[ranks.right as usize].into()
}

fn open_regions_stay_attached(ranks: &Ranks) -> Result<()> {
    let mut window = ranks.served(ranks.builder().dynamic::<i32>()?);
    let mine = window.attach(vec![1; 3])?;
    let theirs = from_the_right(ranks, mine);
    let region = window.open_region(theirs)?;
    assert_eq!((region.id().rank(), region.len()), (ranks.right, 3));

    window.fence(|epoch| {
        let outside = ErrorKind::OutOfRange { rank: ranks.right, index: 2, span: 2, len: 3 }.into();
        assert_eq!(epoch.put(&[9, 9], &region, 2), Err(outside));
        epoch.accumulate(&ranks.me, &region, 2, Sum)
    })?;
    window.local_region(mine, |memory| memory[0] = 5)?;
    assert_eq!(window.detach(mine), Err(ErrorKind::RegionInUse { id: mine, opens: 1 }.into()));
    ranks.world.barrier();
    window.close_region(region)?;
    ranks.world.barrier();
    assert_eq!(window.detach(mine)?, [5, 1, 1 + ranks.left]);

    // The slot is used again, under another name.
    let again = window.attach(vec![0])?;
    ranks.world.barrier();
    assert_eq!(window.open_region(theirs).unwrap_err(), ErrorKind::NoSuchRegion(theirs).into());
    assert_eq!(window.detach(mine), Err(ErrorKind::NoSuchRegion(mine).into()));
    assert_eq!(window.detach(again)?, [0]);
    Ok(())
}

fn wrong_names_reach_no_memory(ranks: &Ranks) -> Result<()> {
    let builder = ranks.builder().max_regions(2);
    let (mut window, other) = (ranks.served(builder.dynamic::<u8>()?), builder.dynamic::<u8>()?);
    let (mine, empty) = (window.attach(vec![1])?, window.attach(vec![])?);
    let full = window.attach(vec![3]).unwrap_err();
    assert_eq!((full.error, full.memory), (ErrorKind::TooManyRegions(2).into(), vec![3]));

    let foreign = other.open_region(other.attach(vec![2])?)?;
    for id in [RegionId::zeroed(), [u64::MAX, 1].into(), [7 << 32, 1].into(), foreign.id()] {
        assert_eq!(window.open_region(id).unwrap_err(), ErrorKind::NoSuchRegion(id).into());
        assert_eq!(window.local_region(id, |_| ()), Err(ErrorKind::NoSuchRegion(id).into()));
    }
    let refused = Err(ErrorKind::NoSuchRegion(foreign.id()).into());
    assert_eq!(window.lock_all(|epoch| epoch.put(&9, &foreign, 0)), refused);
    assert_eq!(window.close_region(foreign), refused);

    let theirs = from_the_right(ranks, mine);
    assert_eq!(window.detach(theirs), Err(ErrorKind::NoSuchRegion(theirs).into()));
    let nothing = window.open_region(empty)?;
    window.lock_all(|epoch| epoch.put(&[], &nothing, 0))?;
    window.close_region(nothing)?;
    assert_eq!((window.detach(empty)?, window.detach(mine)?), (vec![], vec![1]));
    Ok(())
}

fn a_list_is_built_and_followed_in_one_epoch(ranks: &Ranks) -> Result<()> {
    let mut window = ranks.served(ranks.builder().dynamic::<RegionId>()?);
    let visited = window.lock_all(|epoch| {
        let (window, end) = (epoch.window(), RegionId::zeroed());
        let head = (0..5).try_fold(end, |next, _| window.attach(vec![next]))?;
        let (mut next, mut visited) = (from_the_right(ranks, head), 0);
        while next != end {
            let node = window.open_region(next)?;
            epoch.with_flush(|batch| batch.get(&mut next, &node, 0))?;
            visited += 1;
        }
        Ok(visited)
    })?;
    assert_eq!(visited, 5);
    Ok(())
}
