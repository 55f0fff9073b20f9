//! The four constructors.

use std::{
    ptr,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
};

use osc_rdma::{Error, Hints, Memory, Preference, memory::Span};
use rsrdma_abi::{Comm, Win};
use rsrdma_check_layer::{NewWindow, checker};

use super::{
    collective::{Communicator, Objection},
    groups::OwnedGroup,
    info::{Chosen, Flavor},
    layers::Layers,
    places::MadeAt,
    state::Window,
};
use crate::{
    engine,
    fault::Fault,
    parameters::settings,
    profile::{self, Profile},
};

static HAS_MADE_ANY: AtomicBool = AtomicBool::new(false);

pub fn has_made_any() -> bool {
    HAS_MADE_ANY.load(Relaxed)
}

/// What the program has given a constructor.
pub struct Arguments {
    /// The handle that it will know the window by.
    pub win: Win,
    /// Which constructor.
    pub flavor: Flavor,
    /// The memory of a created window. Of an allocated or shared one, only the length counts.
    pub memory: Span,
    /// The displacement unit.
    pub unit: usize,
    /// The ranks.
    pub comm: Comm,
    /// What its info keys have chosen.
    pub chosen: Chosen,
    /// What the face has found wrong with them. The other ranks then fail too, and do not wait for this one.
    pub fault: Option<Fault>,
}

/// Why [`create`] made no window. All ranks of the communicator get one.
pub struct Refusal {
    /// The cause, as far as this rank knows it.
    pub fault: Fault,
    /// Whether this is the one rank that should speak for all: the first that knows the cause.
    pub is_reporter: bool,
}

/// Makes a window with all ranks of the communicator. The face then gives it a place, and [settles](Window::settle) it.
///
/// The outer error is a failure of this rank alone, of which the others know nothing.
///
/// # Safety
/// The communicator must be an intracommunicator, and any memory must last until the window is freed.
pub unsafe fn create(arguments: Arguments) -> Result<Result<Window, Refusal>, Fault> {
    let Arguments { win, flavor, memory, unit, comm, chosen, fault } = arguments;
    let began = profile::active().map_or(0, Profile::now);
    let made_at = MadeAt::capture(win);
    HAS_MADE_ANY.store(true, Relaxed);
    let (given, faults) =
        (if flavor == Flavor::Create { memory } else { Span::EMPTY }, &settings().faults);
    let objection = match &fault {
        Some(fault) => Some((Objection::Argument, fault.to_string())),
        None if !faults.is_empty() => Some((Objection::BadSetting, faults.join("; "))),
        None => chosen.kinds.check(given).err().map(|why| (Objection::GpuMemory, why)),
    };
    let (len, align) = (memory.len(), chosen.alignment);
    let memory = match flavor {
        // The engine must not see memory that it cannot touch. Its first collective will fail anyway.
        _ if objection.is_some() => Memory::Given(Span::new(ptr::null_mut(), 0)),
        Flavor::Create => Memory::Given(memory),
        Flavor::Allocate if chosen.kinds.allocates_on_gpu() => {
            Memory::AllocateOnDevice { len, align }
        }
        Flavor::Allocate => Memory::Allocate { len, align },
        Flavor::Shared => Memory::Shared { len, align, contiguous: !chosen.noncontiguous },
        Flavor::Dynamic => Memory::Dynamic,
    };
    let hints = Hints {
        label: win.0,
        no_locks: chosen.no_locks,
        single_intrinsic: chosen.single_intrinsic && settings().acc_use_amo,
        // RDMA would fail on a page that the checker has closed, or hide a load meanwhile.
        preference: checker().map(|_| Preference::Message).or(chosen.preference),
        host_only: chosen.kinds.serves_gpu().is_err(),
        max_attach: Some(settings().max_attach).filter(|&most| most > 0).unwrap_or(usize::MAX),
    };

    // SAFETY: here and below, the caller's promise.
    let (group, ranks) = unsafe { (OwnedGroup::of(comm)?, Communicator::new(comm, objection)?) };
    let (mut layers, engine) = (Layers::new(win, group.0, began), engine::start()?);
    // SAFETY: see above.
    let make = || unsafe { osc_rdma::Window::new(&engine, &ranks, memory, unit, hints) };
    let made = match &mut layers.recording {
        None => make(),
        Some(recording) => recording.construct(flavor.constructor(), began, make),
    };
    let engine = match made {
        Ok(window) => window,
        Err(error) if ranks.has_failed() || !matches!(error, Error::Setup { .. }) => {
            return Err(error.into());
        }
        Err(error) => {
            return Ok(Err(Refusal {
                fault: fault.unwrap_or(error.into()),
                is_reporter: ranks.is_reporter(),
            }));
        }
    };
    if !chosen.orders_accumulates {
        engine.order_accumulates(false)?;
    }
    let constructor = flavor.constructor();
    layers.check(NewWindow { constructor, comm, unit, window: &engine });
    let (posted_to, started_on) = Default::default();
    Ok(Ok(Window {
        layers,
        engine,
        handle: win,
        kinds: chosen.kinds,
        group,
        posted_to,
        started_on,
        _made_at: made_at,
    }))
}
