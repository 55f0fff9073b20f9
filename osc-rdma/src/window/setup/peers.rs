//! Describing a window's ranks: an endpoint, a key and a kind for each, and a mapping where there
//! can be one.

use std::ptr::NonNull;

use super::{
    published::{ForAll, ForHost, Published},
    registration::LocalKey,
    wire_up::{Mappings, WireUp},
};
use crate::{
    btl::{Reach, Registration},
    control::Control,
    error::Result,
    memory::{MappedRegions, Share, device::MemoryKind},
    peers::{NicAtomics, Peer, PeerKind, PeerRecord, PeerStore, PeerTable, RegisteredDeviceMemory},
    range_lock::RangeLocks,
    span::{Allocation, Span},
    statistics::MAPPED,
    window::options::Flavor,
};

/// As much of one rank as is mapped.
#[derive(Clone, Copy, Default)]
struct Mapped {
    control: Option<Control>,
    range_locks: Option<NonNull<RangeLocks>>,
    address: usize,
    memory: Option<NonNull<u8>>,
    device_memory: Option<Span>,
}

impl WireUp<'_> {
    /// Describes every rank, all of whose workers are known. `shares` has the neighbours' device memory.
    pub(super) fn describe(
        &self,
        keys: &[LocalKey],
        published: &Published,
        shares: &[Vec<u8>],
        mappings: &mut Mappings,
    ) -> Result<PeerTable> {
        let Self { ranks, survey, flavor, .. } = *self;
        let (neighbours, last) = (&survey.neighbours, keys.len() - 1);
        let nic_atomics = match self.wants_atomics() {
            true => (0..ranks.size())
                .map(|rank| published.of(rank).atomics)
                .fold(keys[last].atomics, NicAtomics::intersect),
            false => NicAtomics::NONE,
        };
        let has_device = super::device(self.engine, self.hints).is_some();
        let is_whole = ranks.is_small() || survey.elsewhere.is_none();
        let mut peers = Vec::with_capacity(if is_whole { ranks.size() } else { neighbours.len() });
        let mut records = Vec::with_capacity(if is_whole { 0 } else { ranks.size() });
        let mut kinds = Vec::with_capacity(1);
        let (mut fabric_regions, mut device_memory) = (Vec::new(), Vec::new());
        let mut local_ranks = neighbours.iter().enumerate().peekable();

        for rank in 0..ranks.size() {
            let info = published.of(rank);
            let local_rank = local_ranks
                .next_if(|&(_, &next)| next as usize == rank)
                .map(|(local_rank, _)| local_rank);
            let local = local_rank.filter(|_| keys[0].btl.reach == Reach::Host);
            let local = local.map(|local_rank| {
                (published.of_neighbour(rank, local_rank), shares.get(local_rank))
            });
            let mapped = local.as_ref().map_or_else(Mapped::default, |(said, share)| {
                self.map_rank(rank, &info, said, share.map(Vec::as_slice), mappings)
            });
            let (btl, registration) = local
                .as_ref()
                .map_or((last, info.registration), |(said, _)| (0, said.registration));
            let is_mapped = mapped.memory.is_some() || mapped.device_memory.is_some();
            let why = match local {
                _ if is_mapped => "its memory is mapped",
                Some(_) if mapped.control.is_some() && flavor == Flavor::Dynamic => {
                    "the window is dynamic, so only its shareable regions are mapped"
                }
                Some(_) => "its memory is not shareable",
                None if local_rank.is_some() => "no shared-memory BTL is in use",
                None => "it is on another host",
            };
            let path = if is_mapped { MAPPED } else { keys[btl].btl.name };
            tracing::info!(window = self.own.window.0, peer = rank, path, why);

            let kind = PeerKind {
                is_mapped: mapped.memory.is_some(),
                is_on_device: info.kind == MemoryKind::Device,
                is_device_mapped: mapped.device_memory.is_some(),
                is_neighbour: local.is_some(),
                is_dynamic: flavor == Flavor::Dynamic,
                rdma: keys[btl].rdma.filter(|rdma| {
                    info.kind == MemoryKind::Host
                        || rdma.is_offloaded && registration != Registration::NOTHING
                }),
                has_nic_atomics: nic_atomics.elements != 0,
                has_device,
            };
            let kind = kinds.iter().position(|&known| known == kind).unwrap_or_else(|| {
                kinds.push(kind);
                kinds.len() - 1
            });

            let ForAll { size, disp_unit, window, .. } = info;
            let record = |btl: usize, registration| -> Result<_> {
                let (endpoint, owner, region) = keys[btl].route(&info, &registration)?;
                let (btl, kind) = (btl as u8, kind as u8);
                let record = PeerRecord {
                    size,
                    disp_unit,
                    window,
                    endpoint,
                    btl,
                    kind,
                    owner,
                    registration,
                };
                Ok((record, region))
            };
            let (served, _) = record(btl, registration)?;
            // A neighbour has a key for the fabric too, since the NIC may apply its atomics.
            let mut by_fabric = served;
            if btl != last {
                let region;
                (by_fabric, region) = record(last, info.registration)?;
                fabric_regions.push(region);
            }
            if !is_whole {
                records.push(by_fabric);
            }
            if is_whole || local_rank.is_some() {
                let peer = Peer {
                    local_rank: local_rank.unwrap_or(0) as u32,
                    control: mapped.control,
                    range_locks: mapped.range_locks,
                    memory: mapped.memory,
                    address: mapped.address,
                    ..served.peer()
                };
                peers.push((rank, peer));
            }
            if local.is_some() && !shares.is_empty() {
                device_memory.push(mapped.device_memory);
            }
        }

        Ok(PeerTable {
            kinds: kinds.into(),
            peers: match is_whole {
                true => PeerStore::whole(peers.into_iter().map(|(_, peer)| peer).collect()),
                false => PeerStore::sparse(ranks.rank(), peers, records),
            },
            rank: ranks.rank(),
            neighbours: neighbours.clone(),
            barrier: survey.barrier.clone(),
            btls: keys.iter().map(|key| key.btl).collect(),
            fabric_regions: fabric_regions.into(),
            nic_atomics,
            device_memory: device_memory.into(),
            registered_device_memory: (keys[last].registration.as_ref())
                .zip(self.engine.device.as_ref().filter(|_| self.own.kind == MemoryKind::Device))
                .map(|(registration, device)| RegisteredDeviceMemory {
                    memory: self.storage.memory,
                    id: registration.id,
                    resets: device.resets(),
                }),
            mapped_regions: (self.engine.shared_memory.clone())
                .filter(|_| flavor == Flavor::Dynamic)
                .map(|memory| {
                    let own = neighbours.partition_point(|&rank| (rank as usize) < ranks.rank());
                    MappedRegions::new(memory, neighbours.len(), own as u32)
                }),
            is_busy: false.into(),
            lock_waits: Default::default(),
        })
    }

    /// Maps a rank of this host. Whatever cannot be mapped is reached by messages.
    fn map_rank(
        &self,
        rank: usize,
        info: &ForAll,
        said: &ForHost,
        device_share: Option<&[u8]>,
        mappings: &mut Mappings,
    ) -> Mapped {
        let both =
            self.map_range_locks(rank, said.range_locks, &mut mappings.host).and_then(|locks| {
                Some((self.map_control(rank, said.control, &mut mappings.host)?, locks))
            });
        let (control, range_locks) = both.unzip();
        let memory =
            control.and_then(|_| self.map_memory(rank, info, said.memory, &mut mappings.host));
        let device_memory = (control.and(device_share))
            .and_then(|share| self.map_device_memory(rank, info, share, &mut mappings.device));
        Mapped { control, range_locks, address: said.address as usize, memory, device_memory }
    }

    fn map_range_locks(
        &self,
        rank: usize,
        share: Option<Share>,
        mappings: &mut Vec<Allocation>,
    ) -> Option<NonNull<RangeLocks>> {
        if rank == self.ranks.rank() {
            return Some(self.range_locks.address());
        }
        self.map(rank, share?, size_of::<RangeLocks>(), mappings).map(NonNull::cast)
    }

    fn map_control(
        &self,
        rank: usize,
        share: Option<Share>,
        mappings: &mut Vec<Allocation>,
    ) -> Option<Control> {
        if rank == self.ranks.rank() {
            return Some(self.storage.control);
        }
        let len = Control::len(self.ranks.size(), self.flavor == Flavor::Dynamic);
        let start = self.map(rank, share?, len, mappings)?;
        // SAFETY: the peer initialized the block before it named it, and `mappings` keeps it mapped.
        Some(unsafe { Control::attach(start) })
    }

    fn map_memory(
        &self,
        rank: usize,
        info: &ForAll,
        share: Option<Share>,
        mappings: &mut Vec<Allocation>,
    ) -> Option<NonNull<u8>> {
        match self.flavor {
            Flavor::Dynamic => None,
            _ if info.kind == MemoryKind::Device => None,
            _ if info.size == 0 => Some(NonNull::dangling()),
            Flavor::Shared => NonNull::new(self.storage.views[rank].start()),
            _ if rank == self.ranks.rank() => NonNull::new(self.storage.memory.start()),
            _ => self.map(rank, share?, info.size as usize, mappings),
        }
    }

    fn map_device_memory(
        &self,
        rank: usize,
        info: &ForAll,
        share: &[u8],
        mappings: &mut Vec<Allocation>,
    ) -> Option<Span> {
        let device = super::device(self.engine, self.hints)?;
        let own = (self.own.kind == MemoryKind::Device).then_some(self.storage.memory);
        if rank == self.ranks.rank() {
            return own;
        }
        let mapping = (!share.is_empty()).then(|| device.attach(share, info.size as usize, own))?;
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
