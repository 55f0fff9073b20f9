//! Turns the groups of `MPI_Win_post` and `MPI_Win_start` into ranks of the window.
//!
//! Open MPI searches the whole window for each member, and programs use the same few groups again and
//! again. So translations are kept, by the group's address. That is sound because a group never changes,
//! and because a kept group is retained: no other can get its address.

use std::{collections::VecDeque, ffi::c_int, sync::Mutex};

use crate::{
    fault::{Fault, check},
    ompi::{
        library,
        mpi::{self, Group, Win},
    },
};

/// Enough for an exchange that takes the six directions of a grid in turn.
const KEPT: usize = 8;

/// The latest translations for one window.
#[derive(Default)]
pub struct Translations(Mutex<VecDeque<Kept>>);

struct Kept {
    group: Group,
    ranks: Vec<usize>,
}

impl Drop for Kept {
    fn drop(&mut self) {
        if !library().is_finalizing() {
            // SAFETY: the group was retained for this value.
            unsafe { (library().calls.group_free)(&mut self.group) };
        }
    }
}

impl Translations {
    /// Calls `epoch` with the ranks that the members of `group` have in `win`.
    ///
    /// # Safety
    /// `group` must be a group, and `win` the window that this value belongs to.
    #[inline]
    pub unsafe fn with_ranks(
        &self,
        group: Group,
        win: Win,
        epoch: impl FnOnce(&[usize]) -> Result<(), osc_rdma::Error>,
    ) -> Result<(), Fault> {
        // The lock is held while the epoch opens, but only ever tried, so nobody can wait for it.
        let mut kept = self.0.try_lock().ok();
        if let Some(found) =
            kept.iter().flat_map(|kept| kept.iter()).find(|kept| kept.group == group)
        {
            return Ok(epoch(&found.ranks)?);
        }
        // SAFETY: the caller's promise.
        let ranks = unsafe { translate(group, win) }?;
        let opened = epoch(&ranks);
        if let Some(kept) = &mut kept
            && !ranks.is_empty()
            // SAFETY: the predefined groups are all empty.
            && unsafe { library().retain_group(group) }
        {
            kept.truncate(KEPT - 1);
            kept.push_front(Kept { group, ranks });
        }
        Ok(opened?)
    }
}

unsafe fn translate(group: Group, win: Win) -> Result<Vec<usize>, Fault> {
    let calls = &library().calls;
    let mut size = 0;
    // SAFETY: `group` is a group.
    check("MPI_Group_size", unsafe { (calls.group_size)(group, &mut size) })?;
    if size == 0 {
        return Ok(Vec::new());
    }
    let members: Vec<c_int> = (0..size).collect();
    let mut ranks = vec![mpi::UNDEFINED; members.len()];
    // SAFETY: both lists have `size` items, and the window has been seen to keep its group there.
    let code = unsafe {
        let whole = library().window_group(win);
        (calls.group_translate_ranks)(group, size, members.as_ptr(), whole, ranks.as_mut_ptr())
    };
    check("MPI_Group_translate_ranks", code)?;
    let stranger = |member| {
        Fault::new(
            mpi::ERR_GROUP,
            format_args!("member {member} of the group is not in the window"),
        )
    };
    ranks
        .into_iter()
        .zip(members)
        .map(|(rank, member)| rank.try_into().map_err(|_| stranger(member)))
        .collect()
}

/// The rank in `MPI_COMM_WORLD` of a rank of `win`, if there is such a world and it has that rank.
///
/// # Safety
/// `win` must be a window of ours.
pub unsafe fn rank_in_world(win: Win, rank: usize) -> Option<u32> {
    let (library, mut world, mut size, mut found) = (library(), Group::UNSET, 0, mpi::UNDEFINED);
    let (calls, rank) = (&library.calls, c_int::try_from(rank).ok()?);
    // SAFETY: the window has been seen to keep its group there, and the reference to the world's is given back.
    unsafe {
        let whole = library.window_group(win);
        (calls.group_size)(whole, &mut size);
        if rank < size
            && library.has_world()
            && (calls.comm_group)(library.handles.comm_world, &mut world) == mpi::SUCCESS
        {
            (calls.group_translate_ranks)(whole, 1, &rank, world, &mut found);
            (calls.group_free)(&mut world);
        }
    }
    found.try_into().ok()
}
