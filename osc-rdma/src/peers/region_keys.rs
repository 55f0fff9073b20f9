//! The keys of a dynamic window's regions that a NIC needs: those that this rank keeps, and has given out.

use std::{
    collections::BTreeMap,
    sync::atomic::{
        AtomicU8,
        Ordering::{Acquire, Release},
    },
};

use rustc_hash::FxHashMap;

use crate::{
    btl::{Btl, Registration, RemoteRegion, RemoteSlice},
    completion::Counters,
    worker::interface::InterfaceId,
};

/// The most keys that an origin keeps for one window. Beyond that, the oldest has to be asked for again.
pub(crate) const MAX_KEYS: usize = 4096;

/// A region's start, its end and its registration.
pub(crate) const ANSWER_LEN: usize = 16 + Registration::PUBLISHED_LEN;

/// One dynamic window's keys, in both roles.
pub(crate) struct RegionKeys {
    pub(crate) interface: InterfaceId,

    /// By owner and start.
    known: BTreeMap<(usize, u64), Known>,
    /// At most one to each owner.
    pub(crate) requests: FxHashMap<usize, Box<Request>>,
    /// Not zero once the key is revoked. Flags are reused, so a late revocation may hit a newer key, which is then
    /// asked for again.
    pub(crate) flags: Box<[AtomicU8; MAX_KEYS]>,
    /// Nothing before the first request, and then the outcome of registering the flags.
    pub(crate) registration: Option<Option<Registration>>,
    /// The owner and the start of the key that has each flag, or the address that it was asked for by. And the
    /// next flag to take.
    users: Vec<Option<(usize, u64)>>,
    next_flag: usize,

    /// This rank's regions that origins have asked for, by start.
    pub(crate) exported: FxHashMap<u64, Exported>,
}

pub(crate) struct Known {
    pub(crate) end: u64,
    /// It yields no operand if the region cannot be registered.
    pub(crate) region: RemoteRegion,
    pub(crate) flag: usize,
}

pub(crate) struct Request {
    pub(crate) address: u64,
    /// `None` once another request has taken it, and the answer could no longer be revoked.
    pub(crate) flag: Option<usize>,
    pub(crate) answered_at: Counters,
    pub(crate) answer: [u8; ANSWER_LEN],
}

#[derive(Default)]
pub(crate) struct Exported {
    pub(crate) registration: Option<Registration>,
    /// The flag of each origin that has the key, by the slot of its state.
    pub(crate) holders: FxHashMap<u32, RemoteSlice>,
}

impl RegionKeys {
    pub(crate) fn new(interface: InterfaceId) -> Box<Self> {
        let (known, requests, registration, users, next_flag, exported) = Default::default();
        let flags = Box::new([const { AtomicU8::new(0) }; MAX_KEYS]);
        Box::new(Self {
            interface,
            known,
            requests,
            flags,
            registration,
            users,
            next_flag,
            exported,
        })
    }

    /// The region around an address, with its start, if its key still holds.
    pub(crate) fn around(&self, rank: usize, address: u64) -> Option<(u64, &Known)> {
        let (&(_, start), known) = self.known.range((rank, 0)..=(rank, address)).next_back()?;
        (address < known.end && self.flags[known.flag].load(Acquire) == 0).then_some((start, known))
    }

    fn set_user(&mut self, flag: usize, user: (usize, u64)) {
        let Some(former) = self.users[flag].replace(user) else { return };
        if self.known.get(&former).is_some_and(|known| known.flag == flag) {
            self.known.remove(&former);
        }
        if let Some(request) = self.requests.get_mut(&former.0) {
            request.flag.take_if(|own| *own == flag);
        }
    }

    pub(crate) fn take_flag(&mut self, user: (usize, u64)) -> usize {
        let flag = self.next_flag;
        self.next_flag = (flag + 1) % MAX_KEYS;
        self.users.resize(self.users.len().max(flag + 1), None);
        self.set_user(flag, user);
        self.flags[flag].store(0, Release);
        flag
    }

    pub(crate) fn insert(&mut self, rank: usize, start: u64, known: Known) {
        // What lay there before has been detached.
        let covered = self.known.range((rank, start)..(rank, known.end));
        for key in covered.map(|(&key, _)| key).collect::<Vec<_>>() {
            self.known.remove(&key);
        }
        self.set_user(known.flag, (rank, start));
        self.known.insert((rank, start), known);
    }

    /// Deregisters a region that has been detached. Returns the flags to set, each with its origin.
    pub(crate) fn withdraw(&mut self, btl: &mut dyn Btl, start: u64) -> Vec<(u32, RemoteSlice)> {
        let Some(Exported { registration, holders }) = self.exported.remove(&start) else {
            return Vec::new();
        };
        registration.into_iter().for_each(|registration| btl.deregister(registration));
        holders.into_iter().collect()
    }

    /// Deregisters everything, at the window's end.
    pub(crate) fn close(self, btl: &mut dyn Btl) {
        let regions = self.exported.into_values().map(|exported| exported.registration);
        for registration in regions.chain(self.registration).flatten() {
            btl.deregister(registration);
        }
    }
}
