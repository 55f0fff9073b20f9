//! A window's registration with one BTL, and the endpoints to the ranks that the BTL reaches.

use std::sync::Arc;

use super::published::ForAll;
use crate::{
    btl::{BtlError, PeerId, Reach, Registration, RemoteRegion},
    drivers::Candidate,
    error::Result,
    peers::{NicAtomics, RdmaRules, WindowBtl},
    protocol::Dispatcher,
    span::Span,
    warnings::Warnings,
    wire::{Reader, Writer},
    worker::{
        Worker,
        credit::Floor,
        endpoint::EndpointId,
        interface::{Interface, InterfaceId},
        network::WorkerAddress,
    },
};

/// This rank's memory, registered with one interface until this is dropped.
pub(super) struct LocalKey {
    worker: Arc<Worker<Dispatcher>>,
    pub(super) btl: WindowBtl,
    pub(super) rdma: Option<RdmaRules>,
    pub(super) atomics: NicAtomics,
    /// Nothing for an empty window, or for one that only messages can reach.
    pub(super) registration: Option<Registration>,
}

impl LocalKey {
    /// Registers `memory` with an open interface of `driver`.
    ///
    /// # Safety
    /// `memory` must outlive the result.
    pub(super) unsafe fn new(
        worker: &Arc<Worker<Dispatcher>>,
        (driver, interface): (&Candidate, InterfaceId),
        memory: Span,
        wants_atomics: bool,
        (choose_rdma, warnings): (impl FnOnce(&mut Interface) -> Option<RdmaRules>, &Warnings),
    ) -> Result<Self> {
        worker.with(|locked| {
            let open = locked.network.interface(interface);
            // SAFETY: the caller's promise, and `drop` deregisters.
            let registration = (!memory.is_empty()).then(|| unsafe { open.btl.register(memory) });
            let (registration, wants_atomics) = match registration.transpose() {
                Err(BtlError::Unregistered(cause)) => {
                    warnings.unregistered(&cause);
                    (None, false)
                }
                outcome => (outcome.map_err(|cause| open.error(cause))?, wants_atomics),
            };
            let has_atomics = wants_atomics && driver.reach == Reach::Anywhere;
            Ok(Self {
                worker: worker.clone(),
                btl: WindowBtl { name: driver.name, reach: driver.reach, interface },
                rdma: choose_rdma(open),
                atomics: if has_atomics {
                    NicAtomics::offered_by(&*open.btl)
                } else {
                    NicAtomics::NONE
                },
                registration,
            })
        })
    }

    pub(super) fn publish(&self) -> [u8; Registration::PUBLISHED_LEN] {
        self.registration.as_ref().map_or(Registration::NOTHING, Registration::publish)
    }

    /// Whether the interface has the address of the worker with this id.
    pub(super) fn knows(&self, worker: u64) -> bool {
        self.worker.inspect(|locked| locked.network.knows(self.btl.interface, worker))
    }

    /// What another worker needs to reach this one, of whom there are so many `strangers`.
    pub(super) fn address(&self, strangers: usize) -> Result<Vec<u8>> {
        self.worker.with(|locked| {
            let mut bytes = Vec::new();
            bytes.u64(self.worker.address.id);
            bytes.u64(self.worker.address.secret);
            bytes.bytes(&locked.network.admit(self.btl.interface, strangers).0.to_le_bytes());
            bytes.bytes(locked.network.interface(self.btl.interface).btl.address());
            Ok(bytes)
        })
    }

    /// Takes in another worker's [`Self::address`], unless it is known.
    pub(super) fn connect(&self, address: &[u8]) -> Result<()> {
        self.worker.with(|locked| {
            let (mut reader, interface) = (Reader(address), self.btl.interface);
            let connected =
                match (reader.u64(), reader.u64(), reader.array().map(u16::from_le_bytes)) {
                    (Some(id), Some(secret), Some(floor)) => {
                        let worker = WorkerAddress { id, secret };
                        locked.network.connect(interface, worker, Floor(floor), reader.0)
                    }
                    _ => Err(BtlError::Failed("a peer's address is cut short".into())),
                };
            connected.map_err(|cause| locked.network.interface(interface).error(cause))
        })
    }

    /// The way to a rank whose worker is known, given what it has published for this BTL.
    pub(super) fn route(
        &self,
        rank: &ForAll,
        registration: &[u8; Registration::PUBLISHED_LEN],
    ) -> Result<(EndpointId, PeerId, RemoteRegion)> {
        self.worker.with(|locked| {
            let needs_key = rank.size > 0 && *registration != Registration::NOTHING;
            let covers_window =
                |region: &RemoteRegion| !needs_key || region.slice(0, rank.size as usize).is_some();
            let with_region = |(endpoint, peer)| {
                let region = RemoteRegion::parse(peer, registration).filter(covers_window);
                let uncovered =
                    || BtlError::Failed("a peer's registration does not cover its window".into());
                Ok((endpoint, peer, region.ok_or_else(uncovered)?))
            };
            let route = locked.network.route(self.btl.interface, rank.worker).and_then(with_region);
            route.map_err(|cause| locked.network.interface(self.btl.interface).error(cause))
        })
    }
}

impl Drop for LocalKey {
    fn drop(&mut self) {
        let Some(registration) = self.registration.take() else { return };
        // A worker that has stopped has closed its BTLs already.
        _ = self.worker.with(|locked| {
            locked.network.interface(self.btl.interface).btl.deregister(registration);
            Ok(())
        });
    }
}
