//! Connecting a window's ranks: a BTL and registrations for each, and a mapping where there can be one.

use std::{ptr::NonNull, sync::Arc};

use smallvec::SmallVec;

use super::{
    Storage,
    hello::Hello,
    negotiate,
    registry::{Card, Registry},
    round::{Failure, agree, agreed_failure, gather_keeping},
};
use crate::{
    Collective, Engine, ErrorClass, Hints, Result,
    attached::Attached,
    btl::{BtlError, Reach},
    control::Control,
    engine::Candidate,
    exchange::{Exposed, Lanes, SiteId},
    memory::Share,
    peer::{Near, Peer, Permit, Roster},
    plan::FabricAtomics,
    statistics::MAPPED,
    window::Flavor,
};

/// RDMA on a dynamic window first borrows a registration, so it pays only for larger transfers.
const LOAN_FACTOR: usize = 4;

/// The BTL for this host, then the one for other hosts if that is another.
type Registries = Box<[Registry]>;

pub(in crate::window) struct Wiring {
    pub(in crate::window) engine: Arc<Engine>,
    pub(in crate::window) site: SiteId,
    pub(in crate::window) roster: Arc<Roster>,
    registries: Registries,
    pub(in crate::window) lanes: Lanes,
    /// The lanes on which signals come: none if all peers raise them directly.
    pub(in crate::window) signal_lanes: Lanes,
    /// The ranks on this host.
    pub(in crate::window) neighbours: Box<[u32]>,
    pub(in crate::window) fabric_atomics: FabricAtomics,
}

impl Wiring {
    /// The registry of the BTL that serves `peer`.
    #[inline(always)]
    pub(in crate::window) fn registry(&self, peer: &Peer) -> &Registry {
        &self.registries[usize::from(peer.registry)]
    }

    /// In a window with fabric atomics, the registry of the BTL that reaches every rank.
    pub(in crate::window) fn fabric(&self) -> &Registry {
        &self.registries[self.registries.len() - 1]
    }
}

impl Drop for Wiring {
    fn drop(&mut self) {
        self.engine.with(|exchange| exchange.remove_site(self.site));
    }
}

/// All that is known before any BTL is involved.
pub(super) struct Draft<'a> {
    pub(super) engine: &'a Arc<Engine>,
    pub(super) ranks: &'a dyn Collective,
    pub(super) hellos: &'a [Hello],
    pub(super) storage: &'a Storage,
    pub(super) flavor: Flavor,
    pub(super) hints: Hints,
}

impl Draft<'_> {
    /// Connects the ranks, with the `first`-th driver for those on one host.
    ///
    /// # Safety
    /// The storage and its memory must outlive the result.
    pub(super) unsafe fn connect(&self, first: usize) -> Result<Wiring> {
        let drivers = self.drivers(first)?;
        let choose = |&(index, driver)| negotiate::choose(self.ranks, self.hellos, index, driver);
        let choices: SmallVec<[String; 2]> = drivers.iter().map(choose).collect::<Result<_>>()?;

        let wants_atomics = self.flavor != Flavor::Dynamic
            && self.hellos.iter().all(|hello| hello.single_intrinsic);
        let mut said = Vec::new();
        let open = |(&(_, driver), choice): (&(usize, &Candidate), &String)| {
            let wants_atomics = wants_atomics && driver.reach == Reach::Anywhere;
            // SAFETY: the caller's promise.
            unsafe {
                Registry::open(
                    self.engine,
                    driver,
                    choice,
                    self.storage.memory,
                    wants_atomics,
                    &mut said,
                )
            }
            .map_err(|cause| failure(driver.name, &cause))
        };
        let registries: Result<Registries, _> = drivers.iter().zip(&choices).map(open).collect();
        let (registries, cards) = gather_keeping(
            self.ranks,
            Card::USUAL_LEN * drivers.len(),
            registries.map(|open| (open, said)),
            |reader| {
                drivers
                    .iter()
                    .map(|_| Card::decode(reader))
                    .collect::<Option<SmallVec<[Card; 2]>>>()
            },
        )?;

        // No rank sends before this last round, by which every rank serves the window.
        // SAFETY: the caller's promise.
        agree(self.ranks, unsafe { self.wire(registries, &cards) })
    }

    /// The drivers in use, each with its index.
    fn drivers(&self, first: usize) -> Result<SmallVec<[(usize, &Candidate); 2]>> {
        let mut candidates = self.engine.drivers.iter().enumerate().skip(first);
        let local = candidates
            .next()
            .ok_or_else(|| agreed_failure(ErrorClass::Win, "no BTL is enabled"))?;
        let elsewhere = self
            .hellos
            .iter()
            .position(|hello| hello.identity.host != self.hellos[0].identity.host);
        let mut drivers = SmallVec::from_iter([local]);
        if let (Some(rank), Reach::Host) = (elsewhere, local.1.reach) {
            let cause = format!(
                "ranks 0 and {rank} are on different hosts, and no enabled BTL crosses hosts"
            );
            let remote = candidates.find(|(_, driver)| driver.reach == Reach::Anywhere);
            drivers.push(remote.ok_or_else(|| agreed_failure(ErrorClass::Win, cause))?);
        }
        Ok(drivers)
    }

    unsafe fn wire(
        &self,
        mut registries: Registries,
        cards: &[SmallVec<[Card; 2]>],
    ) -> Result<Wiring, Failure> {
        let is_neighbour =
            |rank: usize| self.hellos[rank].identity.host == self.engine.identity.host;
        let all = 0..self.hellos.len();
        let neighbours: Box<[u32]> =
            all.clone().filter(|&rank| is_neighbour(rank)).map(|rank| rank as u32).collect();
        let mut links = SmallVec::<[_; 2]>::new();
        for (index, registry) in registries.iter_mut().enumerate() {
            let reaches_all = registry.reach == Reach::Anywhere;
            let reached = all.clone().filter(|&rank| reaches_all || is_neighbour(rank));
            let met = registry.meet(reached.map(|rank| (&self.hellos[rank], &cards[rank][index])));
            links.push(met.map_err(|cause| failure(registry.name, &cause))?);
            if self.flavor == Flavor::Dynamic {
                registry.rdma_threshold = registry.rdma_threshold.saturating_mul(LOAN_FACTOR);
            }
        }

        let last = registries.len() - 1;
        let peer = |(rank, hello): (usize, &Hello)| {
            let place = neighbours
                .binary_search(&(rank as u32))
                .ok()
                .filter(|_| registries[0].reach == Reach::Host);
            let (registry, slot) = place.map_or((last, rank), |slot| (0, slot));
            let near = place.and_then(|_| self.map(rank));
            let is_mapped = near.is_some_and(|near| near.memory.is_some());
            let why = match (place, near) {
                _ if is_mapped => "its memory is mapped",
                (Some(_), Some(_)) if self.flavor == Flavor::Dynamic => "the window is dynamic",
                (Some(_), _) => "its memory is not shareable",
                (None, _) if is_neighbour(rank) => "no shared-memory BTL is in use",
                (None, _) => "it is on another host",
            };
            let path = if is_mapped { MAPPED } else { registries[registry].name };
            tracing::info!(
                window = self.hellos[self.ranks.rank()].window.0,
                peer = rank,
                path,
                why
            );
            Peer {
                size: hello.size,
                disp_unit: hello.disp_unit,
                window: hello.window,
                link: links[registry][slot],
                registry: registry as u8,
                slot: slot as u32,
                near,
                conversation: 0.into(),
                permit: Permit::None.into(),
                busy: false.into(),
                post_parity: false.into(),
            }
        };
        let peers = self.hellos.iter().enumerate().map(peer).collect();
        let roster = Arc::new(Roster { peers, busy: false.into(), mapped: Default::default() });

        let exposed = match self.flavor {
            Flavor::Dynamic => Exposed::Dynamic(Attached::new(self.hints.max_attach)),
            _ => Exposed::Fixed(self.storage.memory),
        };
        let site = self.engine.with(|exchange| {
            // SAFETY: the storage outlives the wiring, whose `drop` removes the site.
            unsafe {
                exchange.add_site(self.ranks.rank(), exposed, self.storage.control, roster.clone())
            }
        });
        let lanes =
            registries.iter().fold(Lanes::default(), |lanes, registry| lanes.with(registry.lane));
        let atomics = cards.iter().map(|card| card[last].atomics).reduce(FabricAtomics::intersect);
        Ok(Wiring {
            engine: self.engine.clone(),
            site,
            signal_lanes: if roster.peers.iter().all(|peer| peer.near.is_some()) {
                Lanes::default()
            } else {
                lanes
            },
            roster,
            registries,
            lanes,
            neighbours,
            fabric_atomics: atomics.unwrap_or(FabricAtomics::NONE),
        })
    }

    /// What can be mapped of a rank on this host. Whatever cannot is reached by messages.
    fn map(&self, rank: usize) -> Option<Near> {
        let (hello, is_self) = (&self.hellos[rank], rank == self.ranks.rank());
        let attach = |share: Option<Share>, len: usize| {
            let mapping = self
                .engine
                .shared_memory
                .as_ref()?
                .attach(&share?, len)
                .map(|mapping| Box::leak(Box::new(mapping)).span());
            NonNull::new(
                mapping
                    .inspect_err(|cause| tracing::info!(peer = rank, %cause, "cannot map"))
                    .ok()?
                    .start(),
            )
        };
        let control = if is_self {
            self.storage.control
        } else {
            // SAFETY: the peer initialized the block before it said hello, and keeps it until the
            // barrier that closes the window. The mapping lasts as long as the engine.
            unsafe { Control::attach(attach(hello.control, Control::len(self.hellos.len()))?) }
        };
        let memory = match self.flavor {
            Flavor::Dynamic => None,
            _ if hello.size == 0 => Some(NonNull::dangling()),
            Flavor::Shared => NonNull::new(self.storage.views[rank].start()),
            _ if is_self => NonNull::new(self.storage.memory.start()),
            _ => attach(hello.memory, hello.size as usize),
        };
        Some(Near { control, memory })
    }
}

fn failure(btl: &str, cause: &BtlError) -> Failure {
    Failure::new(ErrorClass::Win, format!("{btl}: {cause}"))
}
