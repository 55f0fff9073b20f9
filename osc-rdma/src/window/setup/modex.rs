//! The modex: what each rank tells the others first, and what all of them conclude from it.

use std::hash::{BuildHasher, Hash};

use rustc_hash::FxBuildHasher;
use smallvec::SmallVec;

use super::round::{agreed_failure, gather};
use crate::{
    engine::Engine,
    error::{ErrorClass, Result},
    memory::{Share, device::MemoryKind},
    platform::Collective,
    wire::{Reader, WindowId, Writer},
};

#[derive(Clone, Debug, PartialEq)]
pub(super) struct RankInfo {
    pub(super) host: u64,
    pub(super) window: WindowId,
    pub(super) size: u64,
    pub(super) disp_unit: u32,
    pub(super) flavor: u8,
    pub(super) kind: MemoryKind,
    pub(super) contiguous: bool,
    pub(super) single_intrinsic: bool,
    /// A digest of [`Engine::agreed`].
    pub(super) settings: u64,
    /// For each driver, a digest of the offer that it is open with, or zero.
    pub(super) choices: SmallVec<[u64; 2]>,
    pub(super) control: Option<Share>,
    pub(super) memory: Option<Share>,
}

impl RankInfo {
    /// The same in every version, so that another version is noticed instead of garbling the round.
    pub(super) const USUAL_LEN: usize = 186;

    pub(super) fn encode(&self) -> Vec<u8> {
        let mut bytes = Vec::with_capacity(Self::USUAL_LEN);
        [self.host, self.size, self.settings].into_iter().for_each(|word| bytes.u64(word));
        bytes.u32(self.window.0);
        bytes.u32(self.disp_unit);
        bytes.bytes(&[
            self.flavor,
            (self.kind == MemoryKind::Device).into(),
            self.contiguous.into(),
            self.single_intrinsic.into(),
            self.choices.len() as u8,
        ]);
        self.choices.iter().for_each(|&choice| bytes.u64(choice));
        encode_share(self.control, &mut bytes);
        encode_share(self.memory, &mut bytes);
        bytes
    }

    pub(super) fn decode(reader: &mut Reader<'_>) -> Option<Self> {
        let host = reader.u64()?;
        let (size, settings, window, disp_unit) =
            (reader.u64()?, reader.u64()?, reader.u32()?, reader.u32()?);
        let [flavor, is_device, contiguous, single_intrinsic, drivers] = reader.array()?;
        Some(Self {
            host,
            window: WindowId(window),
            size,
            disp_unit,
            flavor,
            kind: if is_device == 0 { MemoryKind::Host } else { MemoryKind::Device },
            contiguous: contiguous != 0,
            single_intrinsic: single_intrinsic != 0,
            settings,
            choices: (0..drivers).map(|_| reader.u64()).collect::<Option<_>>()?,
            control: decode_share(reader)?,
            memory: decode_share(reader)?,
        })
    }
}

pub(super) fn encode_share(share: Option<Share>, bytes: &mut Vec<u8>) {
    bytes.u8(share.is_some().into());
    share.inspect(|share| bytes.bytes(&share.0));
}

pub(super) fn decode_share(reader: &mut Reader<'_>) -> Option<Option<Share>> {
    Some(if reader.u8()? == 0 { None } else { Some(Share(reader.array()?)) })
}

/// Never zero.
pub(super) fn digest(value: impl Hash) -> u64 {
    FxBuildHasher.hash_one(value) | 1
}

/// Fails if the ranks called different constructors or have different settings.
pub(super) fn check_agreement(
    engine: &Engine,
    ranks: &dyn Collective,
    infos: &[RankInfo],
) -> Result<()> {
    if let Some(rank) = infos.iter().position(|info| info.flavor != infos[0].flavor) {
        return Err(agreed_failure(
            ErrorClass::Arg,
            format!("ranks 0 and {rank} create different kinds of window"),
        ));
    }
    let Some(rank) = infos.iter().position(|info| info.settings != infos[0].settings) else {
        return Ok(());
    };
    let mine = engine.agreed.join("\n").into_bytes();
    let all =
        gather(ranks, 0, Ok(mine), |reader| Some(String::from_utf8_lossy(reader.0).into_owned()))?;
    let (first, other) = all[0]
        .lines()
        .zip(all[rank].lines())
        .find(|(first, other)| first != other)
        .unwrap_or_default();
    let cause =
        format!("rank 0 has {first} but rank {rank} has {other}; all ranks must agree on it");
    Err(agreed_failure(ErrorClass::Arg, cause))
}
