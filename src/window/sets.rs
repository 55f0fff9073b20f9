//! Sets of ranks, kept so that opening an epoch allocates nothing.

#![forbid(unsafe_code)]

use mpi::{
    topology::UserGroup,
    traits::{AsRaw, Communicator, Group},
};
use mpi_sys::MPI_Group;

use super::Handle;
use crate::{Rank, Result};

/// How many MPI groups a window remembers.
const GROUPS: usize = 16;

#[derive(Default)]
pub struct Sets {
    /// The open epoch's targets, if the caller's list was not in order.
    sorted: Vec<Rank>,
    /// Each under the list that it was made from.
    groups: Vec<(Vec<Rank>, UserGroup)>,
}

impl Sets {
    /// The MPI groups of two lists of ranks, valid until the next call. An empty list has none.
    #[inline]
    pub fn groups(
        &mut self,
        handle: &Handle<'_>,
        lists: [&[Rank]; 2],
    ) -> Result<[Option<MPI_Group>; 2]> {
        if self.groups.len() >= GROUPS {
            self.groups.clear();
        }
        Ok([self.group(handle, lists[0])?, self.group(handle, lists[1])?])
    }

    fn group(&mut self, handle: &Handle<'_>, list: &[Rank]) -> Result<Option<MPI_Group>> {
        if list.is_empty() {
            return Ok(None);
        }
        if let Some((_, group)) = self.groups.iter().find(|(known, _)| known == list) {
            return Ok(Some(group.as_raw()));
        }
        check(handle, list)?;
        let group = handle.communicator.group().include(sort_into(&mut Vec::new(), list));
        let raw = group.as_raw();
        self.groups.push((list.to_vec(), group));
        Ok(Some(raw))
    }

    /// Prepares [`targets`](Self::targets), if the window has every rank of `list`.
    #[inline(always)]
    pub fn aim(&mut self, handle: &Handle<'_>, list: &[Rank]) -> Result<()> {
        check(handle, list)?;
        if !is_set(list) {
            sort_into(&mut self.sorted, list);
        }
        Ok(())
    }

    /// The `list` last given to [`aim`](Self::aim), in order and without repeats.
    #[inline(always)]
    pub fn targets<'a>(&'a self, list: &'a [Rank]) -> &'a [Rank] {
        if is_set(list) { list } else { &self.sorted }
    }
}

#[inline(always)]
fn check(handle: &Handle<'_>, list: &[Rank]) -> Result<()> {
    for &rank in list {
        handle.noting(handle.extent(rank))?;
    }
    Ok(())
}

#[inline(always)]
fn is_set(list: &[Rank]) -> bool {
    list.is_sorted_by(|a, b| a < b)
}

fn sort_into<'a>(set: &'a mut Vec<Rank>, list: &[Rank]) -> &'a [Rank] {
    list.clone_into(set);
    set.sort_unstable();
    set.dedup();
    set
}
