//! Creating a window, which succeeds on all ranks or on none.
//!
//! It takes three rounds: where the ranks are, what their keys are, and that all are ready. Device memory
//! adds one, and so do addresses, which travel only if some rank lacks one. Each step that can fail on one
//! rank alone is followed by a round, and every decision is drawn from what the rounds said, so that no
//! rank waits in a round that another has skipped.

mod modex;
mod negotiate;
mod peers;
mod published;
mod rdma_rules;
mod registration;
mod round;
mod storage;
mod wire_up;

use std::sync::Arc;

use self::{
    modex::{RankInfo, Survey, digest},
    round::{Failure, exchange},
    wire_up::WireUp,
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

/// # Safety
/// The parts must be dropped in the order in which they are returned, and given memory must outlive them.
pub(super) unsafe fn create(
    engine: &Engine,
    ranks: &dyn Collective,
    memory: Memory,
    disp_unit: usize,
    hints: Hints,
) -> Result<(Origin, Bindings, Storage)> {
    let prepared = prepare(engine, ranks.size(), memory, disp_unit, hints);
    let ((mut storage, own), infos) = exchange(ranks, RankInfo::LEN, prepared)?;
    let survey = Survey::new(engine, ranks, infos)?;
    if let Memory::Shared { align, .. } = memory {
        storage.share(engine, ranks, &survey, align)?;
    }
    if let Memory::Allocate { align, .. } | Memory::Shared { align, .. } = memory
        && own.kind == MemoryKind::Host
        && survey.neighbours.len() == 1
    {
        storage.make_private(engine, align);
    }

    if matches!(memory, Memory::Given(_)) && own.memory.is_some() && survey.neighbours.len() > 1 {
        storage.watch_remaps(engine);
    }

    let flavor = memory.flavor();
    let range_locks = &engine.range_locks.get_or_make(engine.shared_memory.as_deref());
    let (own, survey) = (&own, &survey);
    let wire_up =
        WireUp { engine, ranks, own, survey, storage: &storage, range_locks, flavor, hints };
    // SAFETY: the caller's promise.
    let connect = |first| unsafe { wire_up.connect(first) };
    let mut reaches = engine.drivers.iter().map(|driver| driver.reach);
    let has_fallback = reaches.next() == Some(Reach::Host) && reaches.next().is_some();
    let (origin, bindings) = match connect(0) {
        // If it was shared memory that failed, the next BTL can serve this host too.
        Err(Error::Setup { class, cause }) if has_fallback => {
            tracing::warn!("{cause}; trying without the first BTL");
            connect(1).map_err(|second| match second {
                Error::Setup { cause: other, .. } if other != cause => {
                    Error::Setup { class, cause: format!("{cause}; and then {other}") }
                }
                same => same,
            })
        }
        outcome => outcome,
    }?;
    Ok((origin, bindings, storage))
}

/// The device whose memory a window may meet.
fn device(engine: &Engine, hints: Hints) -> Option<&Arc<dyn Device>> {
    engine.device.as_ref().filter(|_| !hints.host_only)
}

/// Makes this rank's storage, and what it tells the others.
fn prepare(
    engine: &Engine,
    ranks: usize,
    memory: Memory,
    disp_unit: usize,
    hints: Hints,
) -> Result<((Storage, Own), Vec<u8>), Failure> {
    let disp_unit = u32::try_from(disp_unit).ok().filter(|&unit| unit > 0).ok_or_else(|| {
        Failure::new(
            ErrorClass::Disp,
            format!("the displacement unit is {disp_unit}, not 1 to {}", u32::MAX),
        )
    })?;
    let storage = Storage::new(engine, ranks, memory)?;
    let (shared_len, contiguous) = match memory {
        Memory::Shared { len, contiguous, .. } => (len, contiguous),
        _ => (0, false),
    };
    let kind = MemoryKind::of(storage.memory, device(engine, hints).map(Arc::as_ref))
        .map_err(|cause| Failure::new(ErrorClass::Win, cause))?;
    let (control, shared) = storage.export(engine);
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
    let choices = engine.drivers.iter().map(|driver| driver.choice().map_or(0, digest));
    let own = Own { window: engine.next_window_id(), disp_unit, kind, control, memory: shared };
    Ok(((storage, own), info.encode(choices)))
}
