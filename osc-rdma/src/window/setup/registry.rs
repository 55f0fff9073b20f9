//! A window's registrations with one BTL: this rank's own, and one for every rank that the BTL reaches.

use std::sync::Arc;

use super::hello::Hello;
use crate::{
    Engine,
    btl::{BtlError, Reach, Registration, RemoteRegion},
    engine::Candidate,
    exchange::{LaneId, LinkId},
    memory::Span,
    plan::FabricAtomics,
    wire::{Reader, Sink},
};

/// What a rank publishes for one BTL.
pub(super) struct Card {
    address: Vec<u8>,
    registration: [u8; Registration::PUBLISHED_LEN],
    pub(super) atomics: FabricAtomics,
}

impl Card {
    pub(super) const USUAL_LEN: usize = 128;

    pub(super) fn decode(reader: &mut Reader<'_>) -> Option<Self> {
        let (address, registration) = (reader.blob()?.to_vec(), reader.array()?);
        Some(Self {
            address,
            registration,
            atomics: FabricAtomics { elements: reader.u64()?, limit: reader.u32()? },
        })
    }
}

pub(in crate::window) struct Registry {
    pub(in crate::window) name: &'static str,
    pub(in crate::window) reach: Reach,
    pub(in crate::window) lane: LaneId,
    pub(in crate::window) rdma_threshold: usize,
    /// In rank order, so by rank if the BTL reaches all. This rank's own is among them.
    pub(in crate::window) regions: Box<[RemoteRegion]>,
    /// What has to be handed back: nothing for an empty window.
    registered: Option<Registration>,
    engine: Arc<Engine>,
}

impl Registry {
    /// Opens the BTL, registers `memory`, and writes this rank's card.
    ///
    /// # Safety
    /// `memory` must outlive the registry.
    pub(super) unsafe fn open(
        engine: &Arc<Engine>,
        driver: &Candidate,
        choice: &str,
        memory: Span,
        wants_atomics: bool,
        card: &mut Vec<u8>,
    ) -> Result<Self, BtlError> {
        let lane = driver.open(engine, choice)?;
        let (registered, capabilities) = engine.with(|exchange| {
            let btl = &mut *exchange.network.lane(lane).btl;
            // SAFETY: the caller's promise, and `drop` deregisters.
            let registered =
                (!memory.is_empty()).then(|| unsafe { btl.register(memory) }).transpose()?;
            let atomics =
                if wants_atomics { FabricAtomics::offered_by(btl) } else { FabricAtomics::NONE };
            card.blob(btl.address());
            card.bytes(&registered.as_ref().map_or(Registration::NOTHING, Registration::publish));
            card.u64(atomics.elements);
            card.u32(atomics.limit);
            Ok((registered, btl.capabilities()))
        })?;
        Ok(Self {
            name: driver.name,
            reach: driver.reach,
            lane,
            rdma_threshold: capabilities.rdma_threshold,
            regions: Box::default(),
            registered,
            engine: engine.clone(),
        })
    }

    /// Takes in the cards of the ranks that the BTL reaches, and returns the link to each.
    pub(super) fn meet<'a>(
        &mut self,
        ranks: impl Iterator<Item = (&'a Hello, &'a Card)>,
    ) -> Result<Vec<LinkId>, BtlError> {
        let meet = |(hello, card): (&Hello, &Card)| {
            let (id, secret) = (hello.identity.id, hello.identity.secret);
            let (link, endpoint) = self
                .engine
                .with(|exchange| exchange.network.meet(self.lane, id, secret, &card.address))?;
            let covers_window = |region: &RemoteRegion| {
                hello.size == 0 || region.slice(0, hello.size as usize).is_some()
            };
            let region = RemoteRegion::parse(endpoint, &card.registration).filter(covers_window);
            Ok((
                link,
                region.ok_or_else(|| {
                    BtlError::Failed("a peer's registration does not cover its window".into())
                })?,
            ))
        };
        let (links, regions): (Vec<_>, Vec<_>) =
            ranks.map(meet).collect::<Result<_, BtlError>>()?;
        self.regions = regions.into();
        Ok(links)
    }
}

impl Drop for Registry {
    fn drop(&mut self) {
        let Some(registration) = self.registered.take() else { return };
        self.engine.with(|exchange| {
            if exchange.network.is_open() {
                exchange.network.lane(self.lane).btl.deregister(registration);
            }
        });
    }
}
