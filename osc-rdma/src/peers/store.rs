//! Where a window keeps its [`Peer`]s, so that a rank that is never used costs a few bytes.
//!
//! The peers of a small window are in an array, and in a large one the run of neighbours that this
//! rank is in. Any other is in a page. A rank of another host gets there on first use, from the packed
//! record that set-up has checked, which takes no message and no lock of a worker.

use std::sync::{Arc, OnceLock};

use super::peer::Peer;
use crate::{
    btl::{PeerId, Registration, RemoteRegion},
    wire::{Columns, Reader, WindowId, Writer},
    worker::endpoint::EndpointId,
};

const PAGE: usize = 32;

type Page = [OnceLock<Box<Peer>>; PAGE];

/// The peers of some consecutive ranks.
#[derive(Clone)]
pub(crate) struct PeerArray {
    first: usize,
    peers: Arc<[Peer]>,
}

impl PeerArray {
    #[inline(always)]
    pub(crate) fn get(&self, rank: usize) -> Option<&Peer> {
        self.peers.get(rank.wrapping_sub(self.first))
    }
}

/// All that a [`Peer`] is made from, short of its mappings.
#[derive(Clone, Copy)]
pub(crate) struct PeerRecord {
    pub(crate) size: u64,
    pub(crate) disp_unit: u32,
    pub(crate) window: WindowId,
    pub(crate) endpoint: EndpointId,
    pub(crate) btl: u8,
    pub(crate) kind: u8,
    /// The BTL's name for it, and what it has published for that BTL.
    pub(crate) owner: PeerId,
    pub(crate) registration: [u8; Registration::PUBLISHED_LEN],
}

impl PeerRecord {
    const LEN: usize = 26 + Registration::PUBLISHED_LEN;

    /// A peer with nothing mapped.
    pub(crate) fn peer(&self) -> Peer {
        let Self { size, disp_unit, window, endpoint, btl, kind, owner, .. } = *self;
        let region = RemoteRegion::parse(owner, &self.registration);
        Peer {
            size,
            disp_unit,
            window,
            endpoint,
            btl,
            region: region.expect("set-up has parsed it before"),
            local_rank: 0,
            kind,
            control: None,
            range_locks: None,
            memory: None,
            address: 0,
            state: 0.into(),
            is_busy: false.into(),
        }
    }

    /// Endpoints are mostly numbered in the order of ranks. With the number of `later` ranks added they are
    /// the same for all, and take no room.
    fn encode(&self, later: u32, bytes: &mut Vec<u8>) {
        bytes.u64(self.size);
        bytes.u32(self.disp_unit);
        bytes.u32(self.window.0);
        bytes.u32(self.endpoint.0.wrapping_add(later));
        bytes.u32(self.owner.0.wrapping_add(later));
        bytes.bytes(&[self.btl, self.kind]);
        bytes.bytes(&toggle_size(self.registration, self.size));
    }

    fn decode(later: u32, reader: &mut Reader<'_>) -> Option<Self> {
        let size = reader.u64()?;
        Some(Self {
            size,
            disp_unit: reader.u32()?,
            window: WindowId(reader.u32()?),
            endpoint: EndpointId(reader.u32()?.wrapping_sub(later)),
            owner: PeerId(reader.u32()?.wrapping_sub(later)),
            btl: reader.u8()?,
            kind: reader.u8()?,
            registration: toggle_size(reader.array()?, size),
        })
    }
}

/// Zeroes a published length that repeats the window's size, so that unequal sizes take room only once.
/// A second call undoes it.
pub(crate) fn toggle_size(
    mut published: [u8; Registration::PUBLISHED_LEN],
    size: u64,
) -> [u8; Registration::PUBLISHED_LEN] {
    published[8..16].iter_mut().zip(size.to_le_bytes()).for_each(|(byte, bits)| *byte ^= bits);
    published
}

pub(crate) struct PeerStore {
    pub(crate) array: PeerArray,
    pub(crate) ranks: usize,
    /// Both by rank, and empty if all peers are in the array.
    pages: Box<[OnceLock<Box<Page>>]>,
    records: Columns,
}

impl PeerStore {
    /// Keeps every peer in the array.
    pub(crate) fn whole(peers: Arc<[Peer]>) -> Self {
        let (ranks, array) = (peers.len(), PeerArray { first: 0, peers });
        Self { array, ranks, pages: Box::default(), records: Columns::default() }
    }

    /// Keeps the `neighbours` of rank `own`, which are in the order of their ranks, and a record of every rank.
    pub(crate) fn sparse(
        own: usize,
        mut neighbours: Vec<(usize, Peer)>,
        mut records: Vec<PeerRecord>,
    ) -> Self {
        // The record of a neighbour is never read, and takes less room the less it differs from the others.
        let is_remote = |rank: &usize| neighbours.binary_search_by_key(rank, |one| one.0).is_err();
        if let Some(remote) = (0..records.len()).find(is_remote) {
            neighbours.iter().for_each(|&(rank, _)| records[rank].kind = records[remote].kind);
        }

        let local_rank = neighbours.partition_point(|&(rank, _)| rank < own);
        let in_run = |&index: &usize| neighbours[index].0 + local_rank == own + index;
        let start = (0..local_rank).find(in_run).unwrap_or(local_rank);
        let end = start + (start..neighbours.len()).take_while(in_run).count();
        let peers = neighbours.drain(start..end).map(|(_, peer)| peer).collect();

        let ranks = records.len();
        let mut bytes = Vec::with_capacity(ranks * PeerRecord::LEN);
        for (rank, record) in records.iter().enumerate() {
            record.encode((ranks - rank) as u32, &mut bytes);
        }
        let store = Self {
            array: PeerArray { first: own + start - local_rank, peers },
            ranks,
            pages: (0..ranks.div_ceil(PAGE)).map(|_| OnceLock::new()).collect(),
            records: Columns::pack(PeerRecord::LEN, &bytes),
        };
        for (rank, peer) in neighbours {
            store.slot(rank).get_or_init(|| peer.into());
        }
        store
    }

    #[inline]
    pub(crate) fn get(&self, rank: usize) -> Option<&Peer> {
        self.array.get(rank).or_else(|| self.get_paged(rank))
    }

    /// As [`Self::get`], for a rank that is not in the array.
    #[cold]
    #[inline(never)]
    pub(crate) fn get_paged(&self, rank: usize) -> Option<&Peer> {
        (rank < self.ranks)
            .then(|| &**self.slot(rank).get_or_init(|| self.record(rank).peer().into()))
    }

    /// A rank's endpoint. It makes no peer.
    pub(crate) fn endpoint(&self, rank: usize) -> EndpointId {
        self.made(rank).map_or_else(|| self.record(rank).endpoint, |peer| peer.endpoint)
    }

    /// The same for the bytes in its window.
    pub(crate) fn size(&self, rank: usize) -> u64 {
        self.made(rank).map_or_else(|| self.record(rank).size, |peer| peer.size)
    }

    fn made(&self, rank: usize) -> Option<&Peer> {
        self.array.get(rank).or_else(|| Some(&**self.pages[rank / PAGE].get()?[rank % PAGE].get()?))
    }

    #[inline]
    fn slot(&self, rank: usize) -> &OnceLock<Box<Peer>> {
        &self.pages[rank / PAGE].get_or_init(Box::default)[rank % PAGE]
    }

    fn record(&self, rank: usize) -> PeerRecord {
        self.records.read(rank, |reader| PeerRecord::decode((self.ranks - rank) as u32, reader))
    }
}
