//! What a rank publishes for one window, once its memory is registered.

use super::round::{Failure, Host, exchange};
use crate::{
    btl::Registration,
    error::Result,
    memory::{MemoryKind, Share},
    peers::{NicAtomics, toggle_size},
    platform::Collective,
    wire::{Columns, Reader, WindowId, Writer},
};

/// What every rank has to know of another.
pub(super) struct ForAll {
    /// The id of the worker that serves its window.
    pub(super) worker: u64,
    pub(super) window: WindowId,
    pub(super) size: u64,
    pub(super) disp_unit: u32,
    pub(super) kind: MemoryKind,
    pub(super) atomics: NicAtomics,
    /// With the BTL that reaches anywhere, if the window has one.
    pub(super) registration: [u8; Registration::PUBLISHED_LEN],
}

impl ForAll {
    const LEN: usize = 37 + Registration::PUBLISHED_LEN;

    fn encode(&self, bytes: &mut impl Writer) {
        bytes.u64(self.worker);
        bytes.u64(self.size);
        bytes.u32(self.window.0);
        bytes.u32(self.disp_unit);
        bytes.u8((self.kind == MemoryKind::Device).into());
        bytes.u64(self.atomics.elements);
        bytes.u32(self.atomics.limit);
        bytes.bytes(&toggle_size(self.registration, self.size));
    }

    #[inline]
    fn decode(reader: &mut Reader<'_>) -> Option<Self> {
        let (worker, size) = (reader.u64()?, reader.u64()?);
        Some(Self {
            worker,
            size,
            window: WindowId(reader.u32()?),
            disp_unit: reader.u32()?,
            kind: if reader.u8()? == 0 { MemoryKind::Host } else { MemoryKind::Device },
            atomics: NicAtomics { elements: reader.u64()?, limit: reader.u32()? },
            registration: toggle_size(reader.array()?, size),
        })
    }
}

/// What only the ranks of its host have to know.
pub(super) struct ForHost {
    pub(super) control: Option<Share>,
    pub(super) range_locks: Option<Share>,
    pub(super) memory: Option<Share>,
    /// Where its memory starts in its own process, by which each element has its range lock.
    pub(super) address: u64,
    /// With the host's BTL, if the window has one.
    pub(super) registration: [u8; Registration::PUBLISHED_LEN],
}

impl ForHost {
    const LEN: usize = 3 * SHARE_LEN + 8 + Registration::PUBLISHED_LEN;

    fn encode(&self, bytes: &mut impl Writer) {
        encode_share(self.control, bytes);
        encode_share(self.range_locks, bytes);
        encode_share(self.memory, bytes);
        bytes.u64(self.address);
        bytes.bytes(&self.registration);
    }

    fn decode(reader: &mut Reader<'_>) -> Option<Self> {
        Some(Self {
            control: decode_share(reader)?,
            range_locks: decode_share(reader)?,
            memory: decode_share(reader)?,
            address: reader.u64()?,
            registration: reader.array()?,
        })
    }
}

pub(super) const SHARE_LEN: usize = 1 + size_of::<Share>();

pub(super) fn encode_share(share: Option<Share>, bytes: &mut impl Writer) {
    bytes.u8(share.is_some().into());
    bytes.bytes(&share.map_or([0; SHARE_LEN - 1], |share| share.0));
}

pub(super) fn decode_share(reader: &mut Reader<'_>) -> Option<Option<Share>> {
    let (is_some, share) = (reader.u8()? != 0, Share(reader.array()?));
    Some(is_some.then_some(share))
}

/// All that a rank publishes.
pub(super) type Record = [u8; ForAll::LEN + ForHost::LEN];

pub(super) fn record(for_all: &ForAll, for_host: &ForHost) -> Record {
    let mut record = [0; _];
    let mut writer = &mut record[..];
    for_all.encode(&mut writer);
    for_host.encode(&mut writer);
    record
}

/// What all ranks have published, as far as it concerns this one.
pub(super) struct Published {
    all: Columns,
    /// By local rank, unless it is in `all`.
    host: Vec<Vec<u8>>,
}

impl Published {
    /// Publishes this rank's records, and gives back what it has made along with them.
    pub(super) fn exchange<K>(
        ranks: &dyn Collective,
        host: &Host<'_>,
        mine: Result<(K, Record), Failure>,
    ) -> Result<(K, Self)> {
        let len = ForAll::LEN + if host.is_apart() { 0 } else { ForHost::LEN };
        let mine =
            mine.map(|(kept, record)| ((kept, record[len..].to_vec()), record[..len].into()));
        let ((kept, rest), all) = exchange(ranks, len, mine)?;
        let host = if host.is_apart() { host.gather(rest.len(), &rest)? } else { Vec::new() };
        Ok((kept, Self { all, host }))
    }

    /// Takes the whole record of every rank.
    pub(super) fn of_records(records: Vec<u8>) -> Self {
        Self { all: Columns::whole(size_of::<Record>(), records), host: Vec::new() }
    }

    /// Only in a small window do all ranks hear whole records.
    pub(super) fn record(&self, rank: usize) -> Record {
        self.all.read(rank, |reader| reader.array())
    }

    #[inline]
    pub(super) fn of(&self, rank: usize) -> ForAll {
        self.all.read(rank, ForAll::decode)
    }

    pub(super) fn of_neighbour(&self, rank: usize, local_rank: usize) -> ForHost {
        match self.host.get(local_rank) {
            Some(record) => ForHost::decode(&mut Reader(record)).expect("its length is fixed"),
            None => self.all.read(rank, |reader| {
                reader.bytes(ForAll::LEN)?;
                ForHost::decode(reader)
            }),
        }
    }
}
