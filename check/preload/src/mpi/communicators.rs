//! The program's communicators, by their ranks in the job and by an id that those agree on without a message.

use std::{
    ffi::c_int,
    hash::BuildHasher,
    sync::{
        Arc, LazyLock, Mutex,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

use rsrdma_abi::{Comm, Group};
use rustc_hash::{FxBuildHasher, FxHashMap};

use super::{Call, collectives, exports, library, pmpi};
use crate::{lock, rank};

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

/// A constructor that is collective over its first argument, and whose last is the new communicator.
unsafe fn derive(call: &mut Call) -> c_int {
    let is_nonblocking = call.name.starts_with("MPI_Comm_idup");
    // SAFETY: see the module.
    unsafe {
        let Some(parent) = find(call.comm(0)) else { return call.run() };
        let number = if is_nonblocking {
            parent.next_collective()
        } else {
            collectives::meet(call, &parent)
        };
        call.run_and(|call| {
            let new = Comm(call.handle_at(call.len - 1 - usize::from(is_nonblocking)));
            if new != library().handles.comm_null {
                lock(&KNOWN)
                    .entries
                    .insert(new, Entry::Made(FxBuildHasher.hash_one((parent.id, number))));
            }
        })
    }
}

/// A constructor that is collective only over the new communicator, which is its last argument.
unsafe fn assemble(call: &mut Call) -> c_int {
    // SAFETY: see the module.
    call.run_and(|call| unsafe {
        let new = Comm(call.handle_at(call.len - 1));
        lock(&KNOWN).entries.remove(&new);
        find(new).map(|new| collectives::meet(call, &new));
    })
}

/// The program's callbacks of attributes may free windows and send messages.
unsafe fn free(call: &mut Call) -> c_int {
    // SAFETY: see the module.
    let comm = (call.arguments[0] != 0).then(|| Comm(unsafe { call.handle_at(0) }));
    let code = call.thread.outside(|| call.run());
    comm.filter(|_| code == rsrdma_abi::SUCCESS).map(|comm| lock(&KNOWN).entries.remove(&comm));
    code
}

exports! {
    derive => 2: Comm_dup, 3: Comm_idup Comm_dup_with_info Comm_create Cart_sub Intercomm_merge,
        4: Comm_split Comm_idup_with_info, 5: Comm_split_type, 6: Cart_create Graph_create, 9: Dist_graph_create,
        10: Dist_graph_create_adjacent;
    assemble => 4: Comm_create_group, 5: Comm_create_from_group, 6: Intercomm_create, 8: Intercomm_create_from_groups;
    free => 1: Comm_free Comm_disconnect;
}
