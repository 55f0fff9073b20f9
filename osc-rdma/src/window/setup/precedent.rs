//! Making a window in one round, on ranks that have made one like it.
//!
//! Each rank takes an earlier window for the precedent, registers its memory as it did then, and adds to the first
//! round how its record differs. If all name the same precedent, they are the same processes with the same workers,
//! and nothing that can fail is left to do. If not, they go on as if none had proposed anything.

use std::{
    collections::VecDeque,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
};

use super::{
    modex::{RankInfo, Survey},
    published::{Published, Record},
};
use crate::{
    engine::Engine,
    platform::Collective,
    wire::{Columns, Reader, Writer},
};

/// Enough for the rows and columns of a grid, in a few flavors.
const MOST_PRECEDENTS: usize = 8;

/// The worker and the window of a precedent's rank 0.
type Name = [u8; 12];

/// A bit for each byte of a record.
type Changed = [u8; size_of::<Record>() / 8];
const _: () = assert!(size_of::<Record>().is_multiple_of(8));

/// What the set-up of a small window has found out.
pub(super) struct Precedent {
    name: Name,
    /// This rank, the number of ranks, and what this one said first.
    kind: (usize, usize, RankInfo),
    pub(super) survey: Survey,
    published: Published,
}

impl Precedent {
    pub(super) fn new(
        ranks: &dyn Collective,
        info: RankInfo,
        survey: Survey,
        published: Published,
    ) -> Self {
        let (first, mut name) = (published.of(0), Name::default());
        let mut writer = &mut name[..];
        writer.u64(first.worker);
        writer.u32(first.window.0);
        Self { name, kind: (ranks.rank(), ranks.size(), info), survey, published }
    }

    /// The id of the worker that served it here.
    pub(super) fn own_worker(&self) -> u64 {
        self.published.of(self.kind.0).worker
    }

    /// Adds this rank's proposal to what it `says` in the first round, and returns whether there was room.
    pub(super) fn propose(&self, record: &Record, says: &mut Vec<u8>) -> bool {
        let (old, before) = (self.published.record(self.kind.0), says.len());
        says.bytes(&self.name);
        let (bits, mut changed) = (says.len(), Changed::default());
        says.bytes(&changed);
        let words = old.as_chunks::<8>().0.iter().zip(record.as_chunks::<8>().0);
        for ((old, new), bits) in words.zip(&mut changed).filter(|((old, new), _)| old != new) {
            for at in (0..8).filter(|&at| old[at] != new[at]) {
                *bits |= 1 << at;
                says.push(new[at]);
            }
        }
        says[bits..][..changed.len()].copy_from_slice(&changed);
        let fits = says.len() <= RankInfo::LEN;
        if !fits {
            says.truncate(before);
        }
        fits
    }

    /// Every rank's record, if all have proposed this precedent. Each has said `start` other bytes first.
    pub(super) fn agreed(&self, said: &Columns, start: usize) -> Option<Published> {
        let mut records = Vec::with_capacity(self.kind.1 * size_of::<Record>());
        for rank in 0..self.kind.1 {
            let mut record = self.published.record(rank);
            let mut amend = |reader: &mut Reader<'_>| {
                reader.bytes(start)?;
                reader.array().filter(|name: &Name| *name == self.name)?;
                let changed: Changed = reader.array()?;
                for (bytes, bits) in record.chunks_mut(8).zip(changed).filter(|(_, bits)| *bits > 0)
                {
                    for bit in (0..8).filter(|bit| bits >> bit & 1 == 1) {
                        bytes[bit] = reader.u8()?;
                    }
                }
                Some(())
            };
            said.read(rank, |reader| Some(amend(reader)))?;
            records.bytes(&record);
        }
        Some(Published::of_records(records))
    }
}

/// The latest first, each with the [label](Collective::label) of its ranks.
#[derive(Default)]
pub(super) struct Precedents(Mutex<VecDeque<(usize, Arc<Precedent>)>>);

impl Precedents {
    pub(super) fn of(engine: &Engine) -> &Self {
        let kept = engine.precedents.get_or_init(|| Box::<Self>::default());
        kept.downcast_ref().expect("only set-up keeps anything there")
    }

    /// The likeliest one. Programs also make a new communicator of the same ranks for each window.
    pub(super) fn find(&self, ranks: &dyn Collective, info: RankInfo) -> Option<Arc<Precedent>> {
        let (all, kind) = (self.lock(), (ranks.rank(), ranks.size(), info));
        let mut alike = all.iter().filter(|(_, precedent)| precedent.kind == kind);
        let found = alike.clone().find(|(label, _)| *label == ranks.label()).or(alike.next());
        found.map(|(_, precedent)| precedent.clone())
    }

    pub(super) fn keep(&self, ranks: &dyn Collective, precedent: Precedent) {
        let mut all = self.lock();
        all.retain(|(label, old)| (*label, old.kind) != (ranks.label(), precedent.kind));
        all.truncate(MOST_PRECEDENTS - 1);
        all.push_front((ranks.label(), Arc::new(precedent)));
    }

    fn lock(&self) -> MutexGuard<'_, VecDeque<(usize, Arc<Precedent>)>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
