//! The interfaces of one worker, and its endpoints on them.

use std::{hash::BuildHasher, sync::Arc, time::Duration};

use hashbrown::HashTable;
use rustc_hash::FxBuildHasher;

use super::{
    credit::{Budget, Floor},
    endpoint::{Activity, Endpoint, EndpointId, EndpointMut},
    interface::{Interface, InterfaceId, InterfaceSet, Interfaces},
    policy::Policy,
};
use crate::{
    btl::{Btl, BtlError, PeerId, Wakeup},
    statistics::Statistics,
};

/// Who a worker is to its peers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct WorkerAddress {
    pub(crate) id: u64,
    /// What a peer must know for its packets to be read.
    pub(crate) secret: u64,
}

/// A known peer. Its endpoint is made on first use, so that an untouched peer costs little.
struct EndpointSlot {
    interface: InterfaceId,
    peer: PeerId,
    worker: WorkerAddress,
    floor: Floor,
    endpoint: Option<Box<Endpoint>>,
}

const _: () = assert!(size_of::<EndpointSlot>() <= 32);

fn hash(worker: u64) -> u64 {
    FxBuildHasher.hash_one(worker)
}

pub(crate) struct Network {
    address: WorkerAddress,
    interfaces: Interfaces,
    slots: Vec<EndpointSlot>,
    /// For each interface, its endpoints by the id of the worker at their other end.
    by_worker: Vec<HashTable<EndpointId>>,
    last_sender: Option<(InterfaceId, u64, EndpointId)>,
    last_doorbell: Duration,
    pub(super) activity: Activity,
}

impl Network {
    pub(super) fn new(address: WorkerAddress) -> Self {
        let (interfaces, slots, by_worker, last_doorbell, activity) = Default::default();
        Self { address, interfaces, slots, by_worker, last_sender: None, last_doorbell, activity }
    }

    pub(super) fn add_interface(
        &mut self,
        name: &'static str,
        btl: Box<dyn Btl>,
        budget: Arc<Budget>,
    ) -> InterfaceId {
        let id = InterfaceId(self.interfaces.0.len() as u8);
        if btl.wait_object().wakeup() == Wakeup::Traffic {
            self.activity.wake_on_traffic = self.activity.wake_on_traffic.with(id);
        }
        self.interfaces.0.push(Interface::new(id, name, btl, budget));
        self.by_worker.push(HashTable::new());
        id
    }

    /// Drops every BTL, so that none touches window memory again.
    pub(super) fn close(&mut self) {
        *self = Self::new(self.address);
    }

    /// Whether all that was appended is on its way.
    pub(super) fn is_drained(&self) -> bool {
        !self.has_unsent() && self.interfaces.0.iter().all(|interface| interface.btl.is_drained())
    }

    #[inline]
    pub(super) fn has_unsent(&self) -> bool {
        !self.activity.unsent.is_empty()
    }

    /// Whether this worker depends on a peer, for a reply or for room.
    #[inline]
    pub(super) fn is_waiting(&self) -> bool {
        self.activity.awaited > 0 || self.has_unsent()
    }

    pub(crate) fn all_interfaces(&self) -> InterfaceSet {
        self.interfaces.0.iter().map(|interface| interface.id).collect()
    }

    #[inline]
    pub(crate) fn interface(&mut self, id: InterfaceId) -> &mut Interface {
        &mut self.interfaces[id]
    }

    #[inline]
    fn find(&self, interface: InterfaceId, worker: u64) -> Option<EndpointId> {
        let is_it = |id: &EndpointId| self.slots[id.0 as usize].worker.id == worker;
        self.by_worker[usize::from(interface.0)].find(hash(worker), is_it).copied()
    }

    /// Whether an interface has the address of the worker with this id. A closed network has none.
    pub(crate) fn knows(&self, interface: InterfaceId, worker: u64) -> bool {
        !self.slots.is_empty() && self.find(interface, worker).is_some()
    }

    /// Makes room for so many `new` workers on an interface, and returns the credit that each may count on.
    pub(crate) fn admit(&mut self, interface: InterfaceId, new: usize) -> Floor {
        let (slots, known) = (&mut self.slots, &mut self.by_worker[usize::from(interface.0)]);
        slots.reserve(new);
        known.reserve(new, |id| hash(slots[id.0 as usize].worker.id));
        let interface = &self.interfaces[interface];
        interface.budget.admit(known.len(), new, interface.most_credit())
    }

    /// Adds a worker to the interface's BTL, with the credit that it has granted, unless it is known.
    pub(crate) fn connect(
        &mut self,
        interface: InterfaceId,
        worker: WorkerAddress,
        floor: Floor,
        btl_address: &[u8],
    ) -> Result<(), BtlError> {
        if self.find(interface, worker.id).is_none() {
            let peer = self.interfaces[interface].btl.add_peer(btl_address)?;
            let id = EndpointId(self.slots.len() as u32);
            self.slots.push(EndpointSlot { interface, peer, worker, floor, endpoint: None });
            let rehash = |id: &EndpointId| hash(self.slots[id.0 as usize].worker.id);
            self.by_worker[usize::from(interface.0)].insert_unique(hash(worker.id), id, rehash);
        }
        Ok(())
    }

    /// The endpoint to a known worker, and the BTL's name for it.
    pub(crate) fn route(
        &self,
        interface: InterfaceId,
        worker: u64,
    ) -> Result<(EndpointId, PeerId), BtlError> {
        let unknown = || BtlError::Failed("a peer has no address".into());
        let id = self.find(interface, worker).ok_or_else(unknown)?;
        Ok((id, self.slots[id.0 as usize].peer))
    }

    /// The endpoint on which a packet with this job key came, if a known worker sent it.
    #[inline]
    pub(super) fn sender(&mut self, interface: InterfaceId, job_key: u64) -> Option<EndpointId> {
        let worker = job_key ^ self.address.secret;
        if self.last_sender.is_none_or(|(on, from, _)| (on, from) != (interface, worker)) {
            let endpoint = self.find(interface, worker)?;
            self.last_sender = Some((interface, worker, endpoint));
        }
        self.last_sender.map(|(.., endpoint)| endpoint)
    }

    #[inline]
    pub(crate) fn endpoint(&mut self, id: EndpointId) -> EndpointMut<'_> {
        let Self { address, slots, interfaces, activity, .. } = self;
        let EndpointSlot { interface, peer, worker, floor, endpoint } = &mut slots[id.0 as usize];
        let state = match endpoint {
            Some(state) => state,
            None => {
                let job_key = worker.secret ^ address.id;
                Endpoint::create(endpoint, *peer, job_key, *floor, &interfaces[*interface])
            }
        };
        EndpointMut { id, state, interfaces, activity }
    }

    /// Sends what every endpoint has gathered, as far as there is room.
    #[inline]
    pub(crate) fn push_all(&mut self) {
        if self.has_unsent() {
            self.push_listed();
        }
    }

    #[inline(never)]
    fn push_listed(&mut self) {
        // An endpoint that lists itself again lands behind the ones still to do.
        for index in (0..self.activity.unsent.len()).rev() {
            let id = self.activity.unsent.swap_remove(index);
            self.endpoint(id).push_listed();
        }
    }

    /// Breaks the endpoint to `peer`, or every endpoint of the interface.
    pub(super) fn fail(&mut self, interface: InterfaceId, peer: Option<PeerId>, cause: &BtlError) {
        for index in 0..self.slots.len() {
            let slot = &self.slots[index];
            if slot.interface == interface && peer.is_none_or(|peer| peer == slot.peer) {
                self.endpoint(EndpointId(index as u32)).fail(cause.clone());
            }
        }
    }

    /// Wakes the progress threads of peers that keep this worker waiting.
    pub(super) fn ring_doorbells(&mut self, now: Duration) {
        if now < self.last_doorbell + Policy::DOORBELL_INTERVAL {
            return;
        }
        self.last_doorbell = now;
        let interfaces = self.interfaces.0.iter_mut().zip(&self.by_worker);
        for (interface, endpoints) in interfaces.filter(|(interface, _)| interface.has_doorbells) {
            for id in endpoints {
                if let Some(endpoint) = &mut self.slots[id.0 as usize].endpoint {
                    endpoint.ring_if_silent(&mut *interface.btl);
                }
            }
        }
    }

    pub(crate) fn add_to(&self, statistics: &mut Statistics) {
        statistics.messages += self.activity.messages;
        statistics.retries += self.activity.backlogged;
        for interface in &self.interfaces.0 {
            statistics.add(interface.counts);
            statistics.retries += interface.btl.retries();
        }
    }
}
