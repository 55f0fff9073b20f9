//! Creating a window, which succeeds on all ranks or on none.
//!
//! It takes three rounds: where the ranks are, what their keys are, and that all are ready. Device memory
//! adds one, and so do addresses, which travel only if some rank lacks one. Each step that can fail on one
//! rank alone is followed by a round, and every decision is drawn from what the rounds said, so that no
//! rank waits in a round that another has skipped. With a [`precedent`], the first round is the only one.

mod modex;
mod negotiate;
mod peers;
mod precedent;
mod published;
mod rdma_rules;
mod registration;
mod round;
mod storage;
mod wire_up;

use std::sync::Arc;

use self::{
    modex::{RankInfo, Survey, digest},
    precedent::{Precedent, Precedents},
    round::{Failure, exchange},
    wire_up::{Proposal, WireUp},
};
pub(super) use self::{storage::Storage, wire_up::Bindings};
use super::options::{Hints, Memory};
use crate::{
    btl::Reach,
    engine::Engine,
    error::{Error, ErrorClass, Result},
    memory::{Device, MemoryKind, Share},
    platform::Collective,
    protocol::Origin,
    wire::WindowId,
};

/// What this rank will publish of its storage.
struct Own {
    window: WindowId,
    disp_unit: u32,
    kind: MemoryKind,
    control: Option<Share>,
    memory: Option<Share>,
}

/// What a rank makes alone. The fields are in the order of teardown.
struct Prepared {
    proposal: Option<(Proposal, Arc<Precedent>)>,
    own: Own,
    info: RankInfo,
    storage: Storage,
}

/// What a constructor is given.
#[derive(Clone, Copy)]
struct Arguments<'a> {
    engine: &'a Engine,
    ranks: &'a dyn Collective,
    memory: Memory,
    hints: Hints,
}

/// # Safety
/// The parts must be dropped in the order in which they are returned, and given memory must outlive them.
pub(super) unsafe fn create(
    engine: &Engine,
    ranks: &dyn Collective,
    memory: Memory,
    disp_unit: usize,
    hints: Hints,
) -> Result<(Origin, Bindings, Storage)> {
    let (arguments, mut proposals_start) = (Arguments { engine, ranks, memory, hints }, 0);
    let prepared = prepare(arguments, disp_unit).map(|mut prepared| {
        let choices = engine.drivers.iter().map(|driver| driver.choice().map_or(0, digest));
        let mut says = prepared.info.encode(choices);
        proposals_start = says.len();
        prepared.proposal =
            Precedents::of(engine).find(ranks, prepared.info).and_then(|precedent| {
                prepared.fit(arguments, &precedent.survey);
                let wire_up = prepared.wire_up(arguments, &precedent.survey);
                // SAFETY: the caller's promise, and `Prepared` drops it before the storage.
                Some((unsafe { wire_up.propose(&precedent, &mut says) }?, precedent))
            });
        (prepared, says)
    });
    let (mut prepared, said) = exchange(ranks, RankInfo::LEN, prepared)?;
    let agreed = prepared.proposal.take().and_then(|(proposal, precedent)| {
        Some((proposal, precedent.agreed(&said, proposals_start)?, precedent))
    });
    let (origin, bindings) = match agreed {
        Some((proposal, published, precedent)) => {
            // SAFETY: the caller's promise.
            unsafe { prepared.wire_up(arguments, &precedent.survey).accept(proposal, &published) }
        }
        // SAFETY: as above.
        None => unsafe { connect(arguments, &mut prepared, Survey::new(engine, ranks, said)?) },
    }?;
    prepared.storage.settle();
    Ok((origin, bindings, prepared.storage))
}

/// The rounds after the first.
///
/// # Safety
/// As for [`create`].
unsafe fn connect(
    arguments @ Arguments { engine, ranks, memory, .. }: Arguments<'_>,
    prepared: &mut Prepared,
    survey: Survey,
) -> Result<(Origin, Bindings)> {
    if let Memory::Shared { align, .. } = memory {
        prepared.storage.share(engine, ranks, &survey, align)?;
    }
    prepared.own.control = prepared.storage.export_control(engine);
    prepared.fit(arguments, &survey);
    let (info, wire_up) = (prepared.info, prepared.wire_up(arguments, &survey));
    // SAFETY: the caller's promise.
    let connect = |first| unsafe { wire_up.connect(first) };
    let mut reaches = engine.drivers.iter().map(|driver| driver.reach);
    let has_fallback = reaches.next() == Some(Reach::Host) && reaches.next().is_some();
    match connect(0) {
        Ok((origin, bindings, published)) => {
            // Shared memory and device memory take rounds of their own.
            let is_plain = !matches!(memory, Memory::Shared { .. }) && !survey.has_device_memory;
            drop(wire_up);
            if let Some(published) = published.filter(|_| is_plain) {
                Precedents::of(engine).keep(ranks, Precedent::new(ranks, info, survey, published));
            }
            Ok((origin, bindings))
        }
        // If it was shared memory that failed, the next BTL can serve this host too.
        Err(Error::Setup { class, cause }) if has_fallback => {
            tracing::warn!("{cause}; trying without the first BTL");
            let (origin, bindings, _) = connect(1).map_err(|second| match second {
                Error::Setup { cause: other, .. } if other != cause => {
                    Error::Setup { class, cause: format!("{cause}; and then {other}") }
                }
                same => same,
            })?;
            Ok((origin, bindings))
        }
        Err(error) => Err(error),
    }
}

impl Prepared {
    /// Fits the storage to where the ranks are, or are expected to be.
    fn fit(&mut self, Arguments { engine, memory, .. }: Arguments<'_>, survey: &Survey) {
        let Self { own, storage, .. } = self;
        let has_neighbours = survey.neighbours.len() > 1;
        match memory {
            Memory::Allocate { align, .. } | Memory::Shared { align, .. }
                if own.kind == MemoryKind::Host =>
            {
                storage.set_private(engine, align, !has_neighbours)
            }
            Memory::Given(_) => {
                storage.watch_remaps(engine, own.memory.is_some() && has_neighbours)
            }
            _ => {}
        }
    }

    fn wire_up<'a>(&'a self, arguments: Arguments<'a>, survey: &'a Survey) -> WireUp<'a> {
        let (Arguments { engine, ranks, memory, hints }, Self { own, storage, .. }) =
            (arguments, self);
        let range_locks = engine.range_locks.get_or_make(engine.shared_memory.as_deref());
        WireUp { engine, ranks, own, survey, storage, range_locks, flavor: memory.flavor(), hints }
    }
}

/// The device whose memory a window may meet.
fn device(engine: &Engine, hints: Hints) -> Option<&Arc<dyn Device>> {
    engine.device.as_ref().filter(|_| !hints.host_only)
}

/// Makes this rank's storage, and what it tells the others.
fn prepare(
    Arguments { engine, ranks, memory, hints }: Arguments<'_>,
    disp_unit: usize,
) -> Result<Box<Prepared>, Failure> {
    let disp_unit = u32::try_from(disp_unit).ok().filter(|&unit| unit > 0).ok_or_else(|| {
        Failure::new(
            ErrorClass::Disp,
            format!("the displacement unit is {disp_unit}, not 1 to {}", u32::MAX),
        )
    })?;
    let storage = Storage::new(engine, ranks.size(), memory)?;
    let (shared_len, contiguous) = match memory {
        Memory::Shared { len, contiguous, .. } => (len, contiguous),
        _ => (0, false),
    };
    let kind = MemoryKind::of(storage.memory, device(engine, hints).map(Arc::as_ref))
        .map_err(|cause| Failure::new(ErrorClass::Win, cause))?;
    let (control, shared) = storage.locate(engine);
    let info = RankInfo {
        host: engine.host,
        shared_len: shared_len as u64,
        settings: digest(&engine.agreed),
        flavor: memory.flavor() as u8,
        is_on_device: kind == MemoryKind::Device,
        is_shareable: shared.is_some() || storage.memory.is_empty(),
        contiguous,
        single_intrinsic: hints.single_intrinsic,
    };
    let own = Own { window: engine.next_window_id(), disp_unit, kind, control, memory: shared };
    Ok(Box::new(Prepared { proposal: None, own, info, storage }))
}
