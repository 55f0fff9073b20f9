//! Connecting a window's ranks: an endpoint, keys and a protocol table for each, and a mapping where
//! there can be one.

use std::{ptr::NonNull, sync::Mutex};

use smallvec::SmallVec;

use super::{
    modex::RankInfo,
    negotiate, rdma_rules,
    registration::{LocalKey, Published},
    round::{Failure, agree, agreed_failure, gather, gather_keeping},
    storage::Storage,
};
use crate::{
    btl::Reach,
    control::Control,
    drivers::Candidate,
    engine::Engine,
    error::{Error, ErrorClass, Result},
    memory::{DeviceShare, Share, device::MemoryKind, region::Regions},
    platform::Collective,
    protocol::{Dispatcher, Exposed, NicAtomics, Origin, Peer, PeerKind, PeerTable, Table},
    span::{Allocation, Span},
    statistics::MAPPED,
    window::options::{Flavor, Hints},
    wire::Reader,
    worker::pool::Assignment,
};

/// A window's worker, and its memory's key in each of that worker's BTLs.
type Registered = (Assignment<Dispatcher>, PerBtl<LocalKey>);

/// One for this host's BTL, and then one for the BTL to other hosts if that is another.
type PerBtl<T> = SmallVec<[T; 2]>;

/// What a window holds for as long as it is served: its registrations, and its mappings of peers.
pub(in crate::window) struct Bindings {
    keys: PerBtl<LocalKey>,
    mappings: Vec<Allocation>,
    device_mappings: Mutex<Vec<Allocation>>,
}

impl Bindings {
    /// Device memory has to be unmapped before its owner frees it. No operation may follow.
    pub(in crate::window) fn unmap_devices(&self) {
        _ = self.device_mappings.lock().map(|mut mappings| mappings.clear());
    }
}

/// All that is known before any BTL is involved.
pub(super) struct WireUp<'a> {
    pub(super) engine: &'a Engine,
    pub(super) ranks: &'a dyn Collective,
    pub(super) infos: &'a [RankInfo],
    pub(super) storage: &'a Storage,
    pub(super) flavor: Flavor,
    pub(super) hints: Hints,
}

impl WireUp<'_> {
    /// Connects the ranks, with the `first`-th driver for those on one host.
    ///
    /// # Safety
    /// The storage and its memory must outlive the bindings, and those the origin.
    pub(super) unsafe fn connect(&self, first: usize) -> Result<(Origin, Bindings)> {
        let drivers = self.drivers(first)?;
        let choose = |&(index, driver)| {
            Ok((driver, negotiate::choose(self.engine, self.ranks, self.infos, index, driver)?))
        };
        let chosen: PerBtl<_> = drivers.iter().map(choose).collect::<Result<_>>()?;

        // SAFETY: the caller's promise.
        let registered = unsafe { self.register(&chosen) }.map_err(failure);
        let decode =
            |reader: &mut Reader<'_>| chosen.iter().map(|_| Published::decode(reader)).collect();
        let ((worker, keys), published) =
            gather_keeping(self.ranks, Published::USUAL_LEN * chosen.len(), registered, decode)?;
        let (_own_share, shares) = self.share_device_memory()?;

        // No rank sends before this last round, by which every rank serves the window.
        // SAFETY: the caller's promise.
        agree(
            self.ranks,
            unsafe { self.serve(worker, &chosen, keys, &published, &shares) }.map_err(failure),
        )
    }

    /// The drivers in use, each with its index.
    fn drivers(&self, first: usize) -> Result<PerBtl<(usize, &Candidate)>> {
        let mut candidates = self.engine.drivers.iter().enumerate().skip(first);
        let local = candidates
            .next()
            .ok_or_else(|| agreed_failure(ErrorClass::Win, "no BTL is enabled"))?;
        let elsewhere = self.infos.iter().position(|info| info.host != self.infos[0].host);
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

    fn own(&self) -> &RankInfo {
        &self.infos[self.ranks.rank()]
    }

    /// Finds the window a worker, and registers its memory there. Returns the record to publish as well.
    unsafe fn register(&self, chosen: &[(&Candidate, String)]) -> Result<(Registered, Vec<u8>)> {
        // Mapped operations take no worker's lock, so a window of mapped peers needs no worker of its own.
        let will_be_mapped = |info: &RankInfo| {
            info.host == self.engine.host && (info.memory.is_some() || info.size == 0)
        };
        let is_mapped = self.flavor == Flavor::Shared
            || self.flavor != Flavor::Dynamic && self.infos.iter().all(will_be_mapped);
        let mut worker =
            self.engine.pool.assign(self.engine.pool.runtime().is_threaded() && !is_mapped);
        let interfaces: PerBtl<_> = loop {
            match chosen.iter().map(|(driver, offer)| driver.interface(&worker, offer)).collect() {
                Err(error) if worker.index > 0 => {
                    tracing::info!("no further worker can be opened: {error}")
                }
                outcome => break outcome?,
            }
            worker.fall_back();
        };

        let suits_nic = |info: &RankInfo| info.single_intrinsic && info.kind == MemoryKind::Host;
        let wants_atomics = self.flavor != Flavor::Dynamic && self.infos.iter().all(suits_nic);
        let memory =
            if self.own().kind == MemoryKind::Host { self.storage.memory } else { Span::EMPTY };
        let mut record = Vec::new();
        let register = |((driver, _), interface): (&(&Candidate, _), _)| {
            let wants_atomics = wants_atomics && driver.reach == Reach::Anywhere;
            let Engine { pool, warnings, .. } = self.engine;
            let rdma = |open: &_| {
                rdma_rules::choose(&pool.config, (self.flavor, self.hints), driver, open)
            };
            // SAFETY: the caller's promise.
            unsafe {
                LocalKey::new(
                    &worker,
                    interface,
                    memory,
                    wants_atomics,
                    (rdma, warnings),
                    &mut record,
                )
            }
        };
        let keys = chosen.iter().zip(interfaces).map(register).collect::<Result<_>>()?;
        Ok(((worker, keys), record))
    }

    /// This rank's share of its device memory, and the description of each rank's: none if no rank has any.
    fn share_device_memory(&self) -> Result<(DeviceShare, Vec<Vec<u8>>)> {
        const USUAL_LEN: usize = 96;
        if self.infos.iter().all(|info| info.kind == MemoryKind::Host) {
            return Ok(Default::default());
        }
        let device = self.engine.device.as_ref().filter(|_| self.own().kind == MemoryKind::Device);
        let share = device.and_then(|device| {
            let share = device.export(self.storage.memory);
            share.inspect_err(|cause| tracing::info!(%cause, "cannot share device memory")).ok()
        });
        let share = share.unwrap_or_default();
        let said = Ok(share.description.clone());
        Ok((share, gather(self.ranks, USUAL_LEN, said, |reader| Some(reader.0.into()))?))
    }

    /// Describes every peer, and starts to serve them.
    unsafe fn serve(
        &self,
        worker: Assignment<Dispatcher>,
        chosen: &[(&Candidate, String)],
        keys: PerBtl<LocalKey>,
        published: &[PerBtl<Published>],
        shares: &[Vec<u8>],
    ) -> Result<(Origin, Bindings)> {
        let Self { engine, infos, storage, flavor, .. } = *self;
        let mut bindings =
            Bindings { keys, mappings: Vec::new(), device_mappings: Mutex::default() };
        let device = super::device(engine, self.hints);
        let (mut device_memory, mut device_mappings) = (vec![None; shares.len()], Vec::new());
        let is_neighbour = |rank: usize| infos[rank].host == engine.host;
        let neighbours: Box<[u32]> =
            (0..infos.len() as u32).filter(|&rank| is_neighbour(rank as usize)).collect();
        let connect = |(index, (key, (driver, _))): (usize, (&LocalKey, &(&Candidate, _)))| {
            let reached = (0..infos.len())
                .filter(|&rank| driver.reach == Reach::Anywhere || is_neighbour(rank));
            key.connect(driver, reached.map(|rank| (&infos[rank], &published[rank][index])))
        };
        let (keys, endpoints): (PerBtl<_>, PerBtl<_>) =
            bindings.keys.iter().zip(chosen).enumerate().map(connect).collect::<Result<_>>()?;

        let last = keys.len() - 1;
        let nic_atomics = published
            .iter()
            .map(|btls| btls[last].atomics)
            .fold(NicAtomics { elements: u64::MAX, ..NicAtomics::NONE }, NicAtomics::intersect);
        let (mut kinds, mut tables) = (Vec::new(), Vec::new());
        let describe = |(rank, info): (usize, &RankInfo)| {
            let local = neighbours
                .binary_search(&(rank as u32))
                .ok()
                .filter(|_| keys[0].reach == Reach::Host);
            let (btl, region) = local.map_or((last, rank), |index| (0, index));
            let control = local.and_then(|_| self.map_control(rank, &mut bindings.mappings));
            let memory = control.and_then(|_| self.map_memory(rank, &mut bindings.mappings));
            if let (Some(_), Some(share)) = (control, shares.get(rank)) {
                device_memory[rank] = self.map_device_memory(rank, share, &mut device_mappings);
            }
            let is_device_mapped = device_memory.get(rank).is_some_and(Option::is_some);
            let why = match local {
                _ if memory.is_some() || is_device_mapped => "its memory is mapped",
                Some(_) if control.is_some() && flavor == Flavor::Dynamic => {
                    "the window is dynamic, so only its shareable regions are mapped"
                }
                Some(_) => "its memory is not shareable",
                None if is_neighbour(rank) => "no shared-memory BTL is in use",
                None => "it is on another host",
            };
            let path = if memory.is_some() || is_device_mapped { MAPPED } else { keys[btl].btl };
            tracing::info!(window = self.own().window.0, peer = rank, path, why);

            let kind = PeerKind {
                is_mapped: memory.is_some(),
                is_device_mapped,
                is_neighbour: local.is_some(),
                is_dynamic: flavor == Flavor::Dynamic,
                rdma: bindings.keys[btl].rdma.filter(|_| info.kind == MemoryKind::Host),
                nic_atomics,
                has_device: device.is_some(),
            };
            let table = kinds.iter().position(|&known| known == kind).unwrap_or_else(|| {
                kinds.push(kind);
                tables.push(Table::new(&kind));
                kinds.len() - 1
            });
            Peer {
                size: info.size,
                disp_unit: info.disp_unit,
                window: info.window,
                endpoint: endpoints[btl][region],
                keys: btl as u8,
                region: region as u32,
                table: table as u8,
                mapped_classes: if kind.has_device { 0 } else { tables[table].mapped_classes() },
                control,
                memory,
                state: 0.into(),
                is_busy: false.into(),
            }
        };
        let peers = infos.iter().enumerate().map(describe).collect();
        let (rank, is_shared) = (self.ranks.rank(), flavor == Flavor::Shared);
        let table = PeerTable {
            peers,
            rank,
            neighbours,
            is_shared,
            keys,
            nic_atomics,
            device_memory: device_memory.into(),
            is_busy: false.into(),
            lock_waits: Default::default(),
        };
        bindings.device_mappings = device_mappings.into();

        let regions = match flavor {
            Flavor::Dynamic => Regions::dynamic(self.hints.max_attach),
            _ => Regions::fixed(storage.memory, self.own().kind),
        };
        let exposed = Exposed {
            label: self.hints.label,
            regions,
            control: storage.control,
            device: device.cloned(),
            shared_memory: engine.shared_memory.clone(),
            warnings: engine.warnings.clone(),
        };
        // SAFETY: the caller has the storage and the bindings outlive the origin.
        let origin =
            unsafe { Origin::new(worker, (table, tables.into()), exposed, &engine.threads) }?;
        Ok((origin, bindings))
    }

    /// The control block of a rank on this host. Whatever cannot be mapped is reached by messages.
    fn map_control(&self, rank: usize, mappings: &mut Vec<Allocation>) -> Option<Control> {
        if rank == self.ranks.rank() {
            return Some(self.storage.control);
        }
        let start = self.map(
            rank,
            self.infos[rank].control?,
            Control::len(self.infos.len(), self.flavor == Flavor::Dynamic),
            mappings,
        )?;
        // SAFETY: the peer initialized the block before it named it, and `mappings` keeps it mapped.
        Some(unsafe { Control::attach(start) })
    }

    fn map_memory(&self, rank: usize, mappings: &mut Vec<Allocation>) -> Option<NonNull<u8>> {
        let info = &self.infos[rank];
        match self.flavor {
            Flavor::Dynamic => None,
            _ if info.kind == MemoryKind::Device => None,
            _ if info.size == 0 => Some(NonNull::dangling()),
            Flavor::Shared => NonNull::new(self.storage.views[rank].start()),
            _ if rank == self.ranks.rank() => NonNull::new(self.storage.memory.start()),
            _ => self.map(rank, info.memory?, info.size as usize, mappings),
        }
    }

    fn map_device_memory(
        &self,
        rank: usize,
        share: &[u8],
        mappings: &mut Vec<Allocation>,
    ) -> Option<Span> {
        let (info, device) = (&self.infos[rank], super::device(self.engine, self.hints)?);
        if rank == self.ranks.rank() {
            return (info.kind == MemoryKind::Device).then_some(self.storage.memory);
        }
        let mapping = (!share.is_empty()).then(|| device.attach(share, info.size as usize))?;
        mappings.push(
            mapping.inspect_err(|cause| tracing::info!(peer = rank, %cause, "cannot map")).ok()?,
        );
        mappings.last().map(Allocation::span)
    }

    fn map(
        &self,
        rank: usize,
        share: Share,
        len: usize,
        mappings: &mut Vec<Allocation>,
    ) -> Option<NonNull<u8>> {
        let mapping = self.engine.shared_memory.as_ref()?.attach(&share, len);
        mappings.push(
            mapping.inspect_err(|cause| tracing::info!(peer = rank, %cause, "cannot map")).ok()?,
        );
        NonNull::new(mappings.last()?.span().start())
    }
}

fn failure(error: Error) -> Failure {
    Failure::new(ErrorClass::Win, error)
}
