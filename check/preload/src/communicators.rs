//! The program's communicators, by their ranks in the job and by an id that those agree on without a message.

use std::{
    hash::BuildHasher,
    sync::{
        Arc, LazyLock, Mutex,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

use rsrdma_abi::{Comm, Group};
use rustc_hash::{FxBuildHasher, FxHashMap};

use crate::{
    lock,
    mpi::{library, pmpi},
    rank,
};

pub struct Communicator {
    pub id: u64,
    /// The ranks that messages and roots name: its own, or the remote group's.
    pub peers: Vec<u32>,
    /// The ranks of both groups, in an order that all have, and this one's place.
    pub members: Vec<u32>,
    pub own: usize,
    pub is_inter: bool,
    collectives: AtomicU64,
    windows: AtomicU64,
}

impl Communicator {
    /// The number of the collective call that begins now.
    pub fn next_collective(&self) -> u64 {
        self.collectives.fetch_add(1, Relaxed)
    }

    /// The id of the window that is being made. They are consecutive, so that they share no cells.
    pub fn next_window(&self) -> u64 {
        self.id.wrapping_add(self.windows.fetch_add(1, Relaxed) + 1)
    }
}

enum Entry {
    /// It may not be usable yet. This tells it from others with the same ranks.
    Made(u64),
    /// `None` if it has ranks of another job.
    Known(Option<Arc<Communicator>>),
}

#[derive(Default)]
struct Known {
    entries: FxHashMap<Comm, Entry>,
    /// How many without a parent there have been, by the hash of their ranks.
    orphans: FxHashMap<u64, u64>,
}

static KNOWN: LazyLock<Mutex<Known>> = LazyLock::new(Mutex::default);

/// The ranks in the job of a group's members. It frees the group.
///
/// # Safety
/// It must be a group.
unsafe fn ranks_in_job(mut group: Group) -> Option<Vec<u32>> {
    let (library, mut world, mut size) = (library(), Group::UNSET, 0);
    let calls = &library.calls;
    // SAFETY: the caller's promise, and both lists have `size` items.
    unsafe {
        (calls.comm_group)(library.handles.comm_world, &mut world);
        (calls.group_size)(group, &mut size);
        let (members, mut ranks): (Vec<_>, _) = ((0..size).collect(), vec![-1; size as usize]);
        (calls.group_translate_ranks)(group, size, members.as_ptr(), world, ranks.as_mut_ptr());
        (calls.group_free)(&mut world);
        (calls.group_free)(&mut group);
        ranks.into_iter().map(|rank| rank.try_into().ok()).collect()
    }
}

/// # Safety
/// It must be a communicator.
unsafe fn describe(comm: Comm, seed: Option<u64>) -> Option<Communicator> {
    let (calls, mut group, mut is_inter) = (&library().calls, Group::UNSET, 0);
    // SAFETY: the caller's promise.
    let (mut members, remote) = unsafe {
        (calls.comm_test_inter)(comm, &mut is_inter);
        (calls.comm_group)(comm, &mut group);
        let local = ranks_in_job(group)?;
        if is_inter != 0 {
            pmpi!(Comm_remote_group(comm, &raw mut group));
        }
        (local, if is_inter != 0 { Some(ranks_in_job(group)?) } else { None })
    };
    if let Some(remote) = &remote {
        members.extend(remote);
        members.sort_unstable();
    }
    let own = rank::with(|rank| rank.own)?;
    let (own, ranks) =
        (members.iter().position(|&member| member == own)?, FxBuildHasher.hash_one(&members));
    let seed = seed.unwrap_or_else(|| {
        *lock(&KNOWN).orphans.entry(ranks).and_modify(|count| *count += 1).or_default()
    });
    let (id, peers) =
        (FxBuildHasher.hash_one((seed, ranks)), remote.unwrap_or_else(|| members.clone()));
    Some(Communicator {
        id,
        peers,
        members,
        own,
        is_inter: is_inter != 0,
        collectives: 0.into(),
        windows: 0.into(),
    })
}

/// What is known of a communicator, unless it is null or reaches beyond the job.
///
/// # Safety
/// It must be a communicator or null.
pub unsafe fn find(comm: Comm) -> Option<Arc<Communicator>> {
    let handles = &library().handles;
    let seed = match lock(&KNOWN).entries.get(&comm) {
        Some(Entry::Known(known)) => return known.clone(),
        Some(&Entry::Made(seed)) => Some(seed),
        None if comm == handles.comm_null || comm == Comm::UNSET => return None,
        None => (comm == handles.comm_world).then_some(u64::MAX),
    };
    // SAFETY: the caller's promise.
    let described = unsafe { describe(comm, seed) }.map(Arc::new);
    if described.is_none() {
        rank::with(|rank| {
            rank.note_gap("messages, collectives and windows that reach beyond MPI_COMM_WORLD")
        });
    }
    let entries = &mut lock(&KNOWN).entries;
    // Another thread may have been quicker.
    if let Some(Entry::Known(known)) = entries.get(&comm) {
        return known.clone();
    }
    entries.insert(comm, Entry::Known(described.clone()));
    described
}

/// Notes a communicator that the collective call with this number on `parent` has made.
pub fn note_child(new: Comm, parent: &Communicator, number: u64) {
    lock(&KNOWN).entries.insert(new, Entry::Made(FxBuildHasher.hash_one((parent.id, number))));
}

pub fn forget(comm: Comm) {
    lock(&KNOWN).entries.remove(&comm);
}
