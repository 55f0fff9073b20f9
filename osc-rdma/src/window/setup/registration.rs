//! A window's registration with one BTL, and the exchange of keys with the ranks that the BTL reaches.

use std::sync::Arc;

use super::modex::RankInfo;
use crate::{
    btl::{BtlError, Registration, RemoteRegion},
    drivers::Candidate,
    error::Result,
    protocol::{Dispatcher, NicAtomics, RdmaRules, RemoteKeys},
    span::Span,
    warnings::Warnings,
    wire::{Reader, Writer},
    worker::{
        Worker,
        endpoint::EndpointId,
        interface::{Interface, InterfaceId},
        network::WorkerAddress,
    },
};

/// What a rank publishes for one BTL.
pub(super) struct Published {
    worker: WorkerAddress,
    address: Vec<u8>,
    registration: [u8; Registration::PUBLISHED_LEN],
    pub(super) atomics: NicAtomics,
}

impl Published {
    pub(super) const USUAL_LEN: usize = 144;

    fn encode(&self, bytes: &mut Vec<u8>) {
        bytes.u64(self.worker.id);
        bytes.u64(self.worker.secret);
        bytes.blob(&self.address);
        bytes.bytes(&self.registration);
        bytes.u64(self.atomics.elements);
        bytes.u32(self.atomics.limit);
    }

    pub(super) fn decode(reader: &mut Reader<'_>) -> Option<Self> {
        Some(Self {
            worker: WorkerAddress { id: reader.u64()?, secret: reader.u64()? },
            address: reader.blob()?.to_vec(),
            registration: reader.array()?,
            atomics: NicAtomics { elements: reader.u64()?, limit: reader.u32()? },
        })
    }
}

/// This rank's memory, registered with one interface until this is dropped.
pub(super) struct LocalKey {
    worker: Arc<Worker<Dispatcher>>,
    interface: InterfaceId,
    pub(super) rdma: Option<RdmaRules>,
    /// Nothing for an empty window, or for one that only messages can reach.
    registration: Option<Registration>,
}

impl LocalKey {
    /// Registers `memory`, and appends what peers have to know to `record`.
    ///
    /// # Safety
    /// `memory` must outlive the result.
    pub(super) unsafe fn new(
        worker: &Arc<Worker<Dispatcher>>,
        interface: InterfaceId,
        memory: Span,
        wants_atomics: bool,
        (choose_rdma, warnings): (impl FnOnce(&Interface) -> Option<RdmaRules>, &Warnings),
        record: &mut Vec<u8>,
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
            let published = Published {
                worker: worker.address,
                address: open.btl.address().into(),
                registration: registration
                    .as_ref()
                    .map_or(Registration::NOTHING, Registration::publish),
                atomics: if wants_atomics {
                    NicAtomics::offered_by(&*open.btl)
                } else {
                    NicAtomics::NONE
                },
            };
            published.encode(record);
            Ok(Self { worker: worker.clone(), interface, rdma: choose_rdma(open), registration })
        })
    }

    /// Takes in what the ranks that the BTL reaches have published. Returns their keys and endpoints.
    pub(super) fn connect<'a>(
        &self,
        driver: &Candidate,
        ranks: impl Iterator<Item = (&'a RankInfo, &'a Published)>,
    ) -> Result<(RemoteKeys, Vec<EndpointId>)> {
        let connect = |(info, published): (&RankInfo, &Published)| {
            self.worker.with(|locked| {
                let connected =
                    locked.network.connect(self.interface, published.worker, &published.address);
                let error = |cause| locked.network.interface(self.interface).error(cause);
                let needs_key = info.size > 0 && published.registration != Registration::NOTHING;
                let covers_window = |region: &RemoteRegion| {
                    !needs_key || region.slice(0, info.size as usize).is_some()
                };
                let with_region = |(endpoint, peer)| {
                    let region =
                        RemoteRegion::parse(peer, &published.registration).filter(covers_window);
                    let uncovered = || {
                        BtlError::Failed("a peer's registration does not cover its window".into())
                    };
                    Ok((endpoint, region.ok_or_else(uncovered)?))
                };
                connected.and_then(with_region).map_err(error)
            })
        };
        let (endpoints, regions): (Vec<_>, Vec<_>) = ranks.map(connect).collect::<Result<_>>()?;
        let (btl, reach, interface) = (driver.name, driver.reach, self.interface);
        Ok((RemoteKeys { btl, reach, interface, regions: regions.into() }, endpoints))
    }
}

impl Drop for LocalKey {
    fn drop(&mut self) {
        let Some(registration) = self.registration.take() else { return };
        // A worker that has stopped has closed its BTLs already.
        _ = self.worker.with(|locked| {
            locked.network.interface(self.interface).btl.deregister(registration);
            Ok(())
        });
    }
}
