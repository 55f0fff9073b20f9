//! Turns the groups of `MPI_Win_post` and `MPI_Win_start` into ranks of the window.
//!
//! A library may search the whole window for each member, and programs use the same few groups again and
//! again. So translations are kept, by the group's handle. That is sound because a group never changes,
//! and because a kept group is retained: no other can get its handle.

use std::{collections::VecDeque, ffi::c_int, sync::Mutex};

use rsrdma_abi::{Comm, Group, SUCCESS};

use crate::{
    face::{constants, face, library},
    fault::{Fault, check},
};

/// Enough for an exchange that takes the six directions of a grid in turn.
const KEPT: usize = 8;

/// The latest translations for one window.
#[derive(Default)]
pub struct Translations(Mutex<VecDeque<Kept>>);

struct Kept {
    group: OwnedGroup,
    ranks: Vec<usize>,
}

/// A reference to a group.
pub struct OwnedGroup(pub Group);

impl OwnedGroup {
    /// # Safety
    /// `comm` must be a communicator.
    pub unsafe fn of(comm: Comm) -> Result<Self, Fault> {
        let mut group = Group::UNSET;
        // SAFETY: the caller's promise.
        check("MPI_Comm_group", unsafe { (library().calls.comm_group)(comm, &mut group) })
            .map(|()| Self(group))
    }
}

impl Drop for OwnedGroup {
    fn drop(&mut self) {
        if !face().is_finalizing() {
            // SAFETY: the reference is ours.
            unsafe { (library().calls.group_free)(&mut self.0) };
        }
    }
}

impl Translations {
    /// Calls `epoch` with the ranks that the members of `group` have in the `whole` of the window.
    ///
    /// # Safety
    /// `group` must be a group or null, and `whole` that of the window that this value belongs to.
    #[inline]
    pub unsafe fn with_ranks(
        &self,
        group: Group,
        whole: Group,
        epoch: impl FnOnce(&[usize]) -> Result<bool, osc_rdma::Error>,
    ) -> Result<bool, Fault> {
        // The lock is held while the epoch opens, but only ever tried, so nobody can wait for it.
        let mut kept = self.0.try_lock().ok();
        if let Some(found) =
            kept.iter().flat_map(|kept| kept.iter()).find(|kept| kept.group.0 == group)
        {
            return Ok(epoch(&found.ranks)?);
        }
        // SAFETY: the caller's promise.
        let ranks = unsafe { translate(group, whole) }?;
        let opened = epoch(&ranks);
        if let Some(kept) = &mut kept
            && !ranks.is_empty()
            // SAFETY: the predefined groups are all empty.
            && unsafe { face().retain_group(group) }
        {
            kept.truncate(KEPT - 1);
            kept.push_front(Kept { group: OwnedGroup(group), ranks });
        }
        Ok(opened?)
    }
}

unsafe fn translate(group: Group, whole: Group) -> Result<Vec<usize>, Fault> {
    if group == library().handles.group_null || group == Group::UNSET {
        return Err(Fault::new(|mpi| mpi.err_group, "the group is null"));
    }
    let calls = &library().calls;
    let mut size = 0;
    // SAFETY: `group` is a group.
    check("MPI_Group_size", unsafe { (calls.group_size)(group, &mut size) })?;
    if size == 0 {
        return Ok(Vec::new());
    }
    let members: Vec<c_int> = (0..size).collect();
    let mut ranks = vec![constants().undefined; members.len()];
    // SAFETY: both lists have `size` items.
    let code = unsafe {
        (calls.group_translate_ranks)(group, size, members.as_ptr(), whole, ranks.as_mut_ptr())
    };
    check("MPI_Group_translate_ranks", code)?;
    let stranger = |member| {
        Fault::new(
            |mpi| mpi.err_group,
            format_args!("member {member} of the group is not in the window"),
        )
    };
    ranks
        .into_iter()
        .zip(members)
        .map(|(rank, member)| rank.try_into().map_err(|_| stranger(member)))
        .collect()
}

/// The rank in `MPI_COMM_WORLD` of a member of a group, if there is such a world and it has that member.
///
/// # Safety
/// `group` must be a group.
pub unsafe fn rank_in_world(group: Group, rank: usize) -> Option<u32> {
    let (library, rank, mut size, mut found) =
        (library(), c_int::try_from(rank).ok()?, 0, constants().undefined);
    // SAFETY: the caller's promise.
    unsafe {
        if (library.calls.group_size)(group, &mut size) == SUCCESS
            && rank < size
            && library.has_world()
        {
            let world = OwnedGroup::of(library.handles.comm_world).ok()?;
            (library.calls.group_translate_ranks)(group, 1, &rank, world.0, &mut found);
        }
    }
    found.try_into().ok()
}
