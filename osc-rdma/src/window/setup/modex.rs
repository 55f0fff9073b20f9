//! The modex: what each rank tells the others first, and what all of them conclude from it.

use std::hash::{BuildHasher, Hash};

use rustc_hash::{FxBuildHasher, FxHashSet};
use smallvec::SmallVec;

use super::round::{agreed_failure, gather};
use crate::{
    control::barrier::{self, Steps},
    engine::Engine,
    error::{ErrorClass, Result},
    platform::Collective,
    wire::{Columns, Reader, Writer},
};

#[derive(Clone, Copy, PartialEq)]
pub(super) struct RankInfo {
    pub(super) host: u64,
    /// The size of its part of a shared window, and zero in any other.
    pub(super) shared_len: u64,
    /// A digest of [`Engine::agreed`].
    pub(super) settings: u64,
    pub(super) flavor: u8,
    pub(super) is_on_device: bool,
    /// Whether its neighbours can map all of its memory.
    pub(super) is_shareable: bool,
    pub(super) contiguous: bool,
    pub(super) single_intrinsic: bool,
}

impl RankInfo {
    /// The same in every version, so that another version is noticed instead of garbling the round.
    pub(super) const LEN: usize = 186;

    /// For each driver there follows a digest of the offer that it is open with, or zero.
    pub(super) fn encode(&self, choices: impl Iterator<Item = u64>) -> Vec<u8> {
        let mut bytes = Vec::with_capacity(Self::LEN);
        [self.host, self.shared_len, self.settings].into_iter().for_each(|word| bytes.u64(word));
        let flags = [self.is_on_device, self.is_shareable, self.contiguous, self.single_intrinsic];
        bytes.u8(self.flavor);
        bytes.u8((0..).zip(flags).map(|(bit, flag)| u8::from(flag) << bit).sum());
        choices.for_each(|choice| bytes.u64(choice));
        bytes
    }

    fn decode(reader: &mut Reader<'_>) -> Option<Self> {
        let (host, shared_len, settings) = (reader.u64()?, reader.u64()?, reader.u64()?);
        let [flavor, flags] = reader.array()?;
        let flag = |bit: u8| flags >> bit & 1 == 1;
        Some(Self {
            host,
            shared_len,
            settings,
            flavor,
            is_on_device: flag(0),
            is_shareable: flag(1),
            contiguous: flag(2),
            single_intrinsic: flag(3),
        })
    }
}

/// What the modex has shown. Only a shared window keeps something for every rank.
pub(super) struct Survey {
    /// The ranks of this host.
    pub(super) neighbours: Box<[u32]>,
    /// The first rank that is not on rank 0's host.
    pub(super) elsewhere: Option<usize>,
    pub(super) barrier: Steps,
    /// For each driver, whether all ranks have it open with the same offer.
    pub(super) is_settled: SmallVec<[bool; 2]>,
    /// What any rank has said, and what all have.
    pub(super) has_device_memory: bool,
    pub(super) contiguous: bool,
    pub(super) is_shareable: bool,
    pub(super) single_intrinsic: bool,
    /// By rank, or empty if no rank has memory in a shared window.
    pub(super) shared_lens: Vec<usize>,
}

impl Survey {
    /// Fails if the ranks called different constructors or have different settings.
    pub(super) fn new(engine: &Engine, ranks: &dyn Collective, infos: Columns) -> Result<Self> {
        let drivers = engine.drivers.iter().count();
        let mut choices = SmallVec::<[u64; 2]>::new();
        let first = infos.read(0, |reader| {
            let first = RankInfo::decode(reader);
            choices = (0..drivers).map(|_| reader.u64()).collect::<Option<_>>()?;
            first
        });
        let mut survey = Self {
            neighbours: Box::default(),
            elsewhere: None,
            barrier: Steps::new(),
            is_settled: choices.iter().map(|&choice| choice != 0).collect(),
            has_device_memory: false,
            contiguous: false,
            is_shareable: true,
            single_intrinsic: true,
            shared_lens: Vec::new(),
        };
        let (mut neighbours, mut leaders) = (Vec::new(), SmallVec::<[u32; 4]>::from_slice(&[0]));
        let mut other_hosts = FxHashSet::default();
        for rank in 0..ranks.size() {
            let info = infos.read(rank, |reader| {
                let info = RankInfo::decode(reader);
                for (is_settled, &choice) in survey.is_settled.iter_mut().zip(&choices) {
                    *is_settled &= reader.u64()? == choice;
                }
                info
            });
            if info.flavor != first.flavor {
                let cause = format!("ranks 0 and {rank} create different kinds of window");
                return Err(agreed_failure(ErrorClass::Arg, cause));
            }
            if info.settings != first.settings {
                return Err(agreed_failure(ErrorClass::Arg, disagreement(engine, ranks, rank)?));
            }
            if info.host == engine.host {
                neighbours.push(rank as u32);
            }
            if info.host != first.host && other_hosts.insert(info.host) {
                leaders.push(rank as u32);
            }
            if info.shared_len > 0 {
                survey.shared_lens.resize(ranks.size(), 0);
                survey.shared_lens[rank] = info.shared_len as usize;
            }
            survey.has_device_memory |= info.is_on_device;
            survey.contiguous |= info.contiguous;
            survey.is_shareable &= info.is_shareable;
            survey.single_intrinsic &= info.single_intrinsic;
        }
        survey.elsewhere = leaders.get(1).map(|&rank| rank as usize);
        survey.barrier = barrier::steps(ranks.rank() as u32, &neighbours, &leaders);
        survey.neighbours = neighbours.into();
        Ok(survey)
    }
}

/// Never zero.
pub(super) fn digest(value: impl Hash) -> u64 {
    FxBuildHasher.hash_one(value) | 1
}

/// Names a setting in which `rank` differs from rank 0. It is collective.
fn disagreement(engine: &Engine, ranks: &dyn Collective, rank: usize) -> Result<String> {
    let all = gather(ranks, 0, Ok(engine.agreed.join("\n").as_bytes()))?;
    let [first, other] = [0, rank].map(|rank| String::from_utf8_lossy(all.of(rank)));
    let (first, other) =
        first.lines().zip(other.lines()).find(|(first, other)| first != other).unwrap_or_default();
    Ok(format!("rank 0 has {first} but rank {rank} has {other}; all ranks must agree on it"))
}
