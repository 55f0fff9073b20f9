//! Creating a window, which succeeds on all ranks or on none.
//!
//! It takes three all-gathers: who the ranks are, how they are reached, and that all are ready. Each
//! step that can fail on one rank alone is followed by a round, and every decision is drawn from what
//! the rounds said, so that no rank waits in a round that another has skipped.

mod hello;
mod negotiate;
mod registry;
mod round;
mod storage;
mod wiring;

use std::sync::Arc;

use self::{
    hello::{Hello, digest},
    round::{Failure, gather_keeping},
    wiring::Draft,
};
pub(super) use self::{storage::Storage, wiring::Wiring};
use crate::{Collective, Engine, Error, ErrorClass, Hints, Memory, Result, btl::Reach};

/// # Safety
/// Given memory must outlive the wiring, which must be dropped before the storage.
pub(super) unsafe fn create(
    engine: &Arc<Engine>,
    ranks: &dyn Collective,
    memory: Memory,
    disp_unit: usize,
    hints: Hints,
) -> Result<(Storage, Wiring)> {
    let prepared = prepare(engine, ranks.size(), memory, disp_unit, hints);
    let (mut storage, hellos) = gather_keeping(ranks, Hello::USUAL_LEN, prepared, Hello::decode)?;
    hello::check_agreement(engine, ranks, &hellos)?;
    if let Memory::Shared { align, .. } = memory {
        storage.share(engine, ranks, &hellos, align)?;
    }

    let draft =
        Draft { engine, ranks, hellos: &hellos, storage: &storage, flavor: memory.flavor(), hints };
    // SAFETY: the caller's promise.
    let connect = |first| unsafe { draft.connect(first) };
    let mut reaches = engine.drivers.iter().map(|driver| driver.reach);
    let has_fallback = reaches.next() == Some(Reach::Host) && reaches.next().is_some();
    let wiring = match connect(0) {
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
    Ok((storage, wiring))
}

/// Makes this rank's storage, and its hello.
fn prepare(
    engine: &Engine,
    ranks: usize,
    memory: Memory,
    disp_unit: usize,
    hints: Hints,
) -> Result<(Storage, Vec<u8>), Failure> {
    let disp_unit = u32::try_from(disp_unit).ok().filter(|&unit| unit > 0).ok_or_else(|| {
        Failure::new(
            ErrorClass::Disp,
            format!("the displacement unit is {disp_unit}, not 1 to {}", u32::MAX),
        )
    })?;
    let storage = Storage::new(engine, ranks, memory)?;
    let (size, contiguous) = match memory {
        Memory::Shared { len, contiguous, .. } => (len, contiguous),
        _ => (storage.memory.len(), false),
    };
    let (control, shared) = storage.export(engine);
    let hello = Hello {
        identity: engine.identity,
        window: engine.next_window_id(),
        size: size as u64,
        disp_unit,
        flavor: memory.flavor() as u8,
        contiguous,
        single_intrinsic: hints.single_intrinsic,
        settings: digest(hello::settings(engine)),
        choices: engine.drivers.iter().map(|driver| driver.choice().map_or(0, digest)).collect(),
        control,
        memory: shared,
    };
    Ok((storage, hello.encode()))
}
