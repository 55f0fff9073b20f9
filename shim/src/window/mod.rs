//! A window as Open MPI holds it: the table of its calls, followed by our own state.

mod collective;
mod counters;
mod device;
mod extension;
mod groups;
mod info;
mod notified;
mod operations;
mod profiled;
mod synchronisation;

use std::{
    ffi::c_int,
    ptr,
    sync::{
        Mutex,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
};

use osc_rdma::{Memory, Window, memory::Span};
use rsrdma_profile::record::Outcome;

pub use self::counters::complete_thresholds;
use self::{
    collective::{Communicator, Objection},
    device::ProxySlot,
    groups::Translations,
    info::Info,
    profiled::Profiled,
};
use crate::{
    fault::{Fault, contain},
    gpu::MemoryKinds,
    ompi::{
        CreateArguments,
        abi::{Narrow, OscModule, Widths},
        library,
        mpi::{self, Win},
    },
    process::{self, lock, settings},
    profile::{self, Profile},
};

/// The part of a [`Module`] that exists while the window is still being made.
#[repr(C)]
struct Head {
    /// Of the series' own [`Widths`], all of which have one layout.
    calls: OscModule<Narrow>,
    /// Nulls. Open MPI's prototype of notified access adds calls to the table without a new version, and
    /// skips those that are null.
    later_calls: [usize; 32],
    info: Mutex<Info>,
}

#[repr(C)]
struct Module {
    head: Head,
    /// Before the window, which it uses until it is dropped.
    proxy: ProxySlot,
    window: Window,
    profiled: Option<Box<Profiled>>,
    kinds: MemoryKinds,
    posted_to: Translations,
    started_on: Translations,
}

/// [`Library::module_offset`](crate::ompi::Library::module_offset), one load away. Zero before any window.
static MODULE_OFFSET: AtomicUsize = AtomicUsize::new(0);

/// Where `win` keeps the pointer to its module.
#[inline(always)]
fn slot(win: Win) -> *mut *mut Head {
    win.0.wrapping_byte_add(MODULE_OFFSET.load(Relaxed)).cast()
}

/// The head of a window's module, if that is ours.
///
/// # Safety
/// `win` must be a window, which is not freed during `'a`.
unsafe fn our_head<'a>(win: Win) -> Option<&'a Head> {
    // SAFETY: the module of every component starts with the calls, and only ours has this `free`.
    unsafe {
        let head = slot(win).read();
        let is_ours = !head.is_null()
            && ptr::fn_addr_eq((*head).calls.free, free as unsafe extern "C" fn(_) -> _);
        is_ours.then(|| &*head)
    }
}

/// # Safety
/// `win` must be a window that [`create`] made, and not be freed during `'a`.
#[inline(always)]
unsafe fn module<'a>(win: Win) -> &'a Module {
    // SAFETY: the caller's promise.
    unsafe { &*slot(win).read().cast::<Module>() }
}

/// The name from `MPI_Win_set_name`, or an empty one.
///
/// # Safety
/// `win` must be a window.
pub unsafe fn name_of(win: Win) -> String {
    let (mut name, mut len) = ([0_u8; 256], 0);
    if !library().is_finalizing() {
        // SAFETY: the caller's promise, and no Open MPI has longer names.
        unsafe { (library().calls.win_get_name)(win, name.as_mut_ptr().cast(), &mut len) };
    }
    String::from_utf8_lossy(&name[..len as usize]).into_owned()
}

/// Runs `body`, as a call of this name in the window's profile if it has one.
#[inline]
fn timed<T>(
    profiled: &Option<Box<Profiled>>,
    win: Win,
    call: &'static str,
    outcome: Outcome,
    body: impl FnOnce() -> T,
) -> T {
    match profiled {
        None => body(),
        Some(profiled) => profiled.time(win, call, None, || (body(), outcome)),
    }
}

/// Runs the body of one of a window's calls, and gives MPI's code for its result.
///
/// # Safety
/// `win` must be a window that [`create`] made.
#[inline(always)]
unsafe fn serve(win: Win, call: &str, body: impl FnOnce(&Module) -> Result<(), Fault>) -> c_int {
    // SAFETY: the caller's promise.
    unsafe {
        contain(|| body(module(win))).map_or_else(|fault| fault.raise(call, win), |()| mpi::SUCCESS)
    }
}

/// Defines calls of the module table. Each body has its window's module, and may use `?`.
macro_rules! calls {
    ($($mpi_name:literal $name:ident($($argument:ident: $type:ty),*) |$win:ident, $module:ident| $body:expr;)*) => {$(
        pub(super) unsafe extern "C" fn $name($($argument: $type),*) -> c_int {
            // SAFETY: Open MPI passes a window of ours, and arguments that it has checked.
            unsafe {
                serve($win, $mpi_name, |$module| {
                    $body;
                    Ok(())
                })
            }
        }
    )*};
}
use calls;

/// A rank as the engine takes it. A negative one wraps, and the engine's error shows it as it was given.
#[inline(always)]
fn peer(rank: c_int) -> usize {
    rank as usize
}

/// Why [`create`] made no window. All ranks of the communicator get one.
pub struct Refusal {
    pub fault: Fault,
    /// Whether this is the one rank that should speak for all: the first that knows the cause.
    pub is_reporter: bool,
}

/// Makes the engine's window with all ranks of the communicator, and sets it as the module of `win`.
///
/// The outer error is a failure of this rank alone, of which the others know nothing.
///
/// # Safety
/// The arguments must be Open MPI's, for a window whose layout has been checked.
pub unsafe fn create<W: Widths>(
    arguments: &CreateArguments<W>,
) -> Result<Result<(), Refusal>, Fault> {
    let &CreateArguments { win, base, size: len, unit, comm, flavor, model, .. } = arguments;
    let began = profile::active().map_or(0, Profile::now);
    // Open MPI has refused a unit below 1, unless its checks are off; the engine refuses 0.
    let unit = unit.try_into().unwrap_or(0);
    MODULE_OFFSET.store(library().module_offset(), Relaxed);
    // SAFETY: the tables differ only in the arguments of their functions, which Open MPI alone calls.
    let calls = unsafe { std::mem::transmute_copy(&call_table::<W>()) };
    let mut head = Head { calls, later_calls: [0; _], info: Mutex::new(Info::new(settings())) };
    // SAFETY: the caller's promise. Open MPI looks at the module only once we have succeeded.
    unsafe {
        slot(win).write(&raw mut head);
        info::subscribe(win, arguments.hints, flavor);
        slot(win).write(ptr::null_mut());
    }
    let chosen = lock(&head.info).fix();

    if chosen.kinds.serves_gpu().is_ok() {
        device::wait_for_proxy(&mut head.calls);
    }

    let mut profiled = Profiled::new::<W>(&mut head.calls, began);
    let constructor = match flavor {
        mpi::WIN_FLAVOR_CREATE => "MPI_Win_create",
        mpi::WIN_FLAVOR_ALLOCATE => "MPI_Win_allocate",
        mpi::WIN_FLAVOR_SHARED => "MPI_Win_allocate_shared",
        _ => "MPI_Win_create_dynamic",
    };

    let align = chosen.alignment;
    let memory = match flavor {
        // SAFETY: the caller's promise.
        mpi::WIN_FLAVOR_CREATE => Memory::Given(Span::new(unsafe { base.read() }, len)),
        mpi::WIN_FLAVOR_ALLOCATE if chosen.kinds.allocates_on_gpu() => {
            Memory::AllocateOnDevice { len, align }
        }
        mpi::WIN_FLAVOR_ALLOCATE => Memory::Allocate { len, align },
        mpi::WIN_FLAVOR_SHARED => Memory::Shared { len, align, contiguous: !chosen.noncontiguous },
        mpi::WIN_FLAVOR_DYNAMIC => Memory::Dynamic,
        _ => {
            return Err(Fault::new(
                mpi::ERR_RMA_FLAVOR,
                format_args!("no window has flavor {flavor}"),
            ));
        }
    };
    let hints = osc_rdma::Hints {
        label: win.0.expose_provenance(),
        no_locks: chosen.no_locks,
        single_intrinsic: chosen.single_intrinsic && settings().acc_use_amo,
        preference: chosen.preference,
        host_only: chosen.kinds.serves_gpu().is_err(),
        max_attach: Some(settings().max_attach).filter(|&most| most > 0).unwrap_or(usize::MAX),
    };
    let faults = &settings().faults;
    let given = if let Memory::Given(memory) = memory { memory } else { Span::EMPTY };
    let objection = match chosen.kinds.check(given) {
        _ if !faults.is_empty() => Some((Objection::BadSetting, faults.join("; "))),
        checked => checked.err().map(|why| (Objection::GpuMemory, why)),
    };
    // The engine must not see memory that it cannot touch. Its first collective will fail anyway.
    let memory =
        if objection.is_some() { Memory::Given(Span::new(ptr::null_mut(), 0)) } else { memory };
    // SAFETY: `comm` is a communicator, and MPI has the application keep its memory until the window is freed.
    unsafe {
        let ranks = Communicator::new(comm, objection)?;
        let engine = process::engine()?;
        library().find_collectives(comm);
        let make = || Window::new(&engine, &ranks, memory, unit, hints);
        let made = match &mut profiled {
            None => make(),
            Some(profiled) => profiled.construct(win, constructor, began, make),
        };
        let window = match made {
            Ok(window) => window,
            Err(error) if ranks.has_failed() => return Err(error.into()),
            Err(error) => {
                return Ok(Err(Refusal { fault: error.into(), is_reporter: ranks.is_reporter() }));
            }
        };
        if !chosen.orders_accumulates {
            window.order_accumulates(false)?;
        }
        if matches!(flavor, mpi::WIN_FLAVOR_ALLOCATE | mpi::WIN_FLAVOR_SHARED) {
            base.write(window.memory().start());
        }
        model.write(mpi::WIN_UNIFIED);
        let (posted_to, started_on) = Default::default();
        slot(win).write(
            Box::into_raw(Box::new(Module {
                head,
                proxy: ProxySlot::default(),
                window,
                profiled,
                kinds: chosen.kinds,
                posted_to,
                started_on,
            }))
            .cast(),
        );
        module(win).prepare_for_streams()?;
    }
    Ok(Ok(()))
}

fn call_table<W: Widths>() -> OscModule<W> {
    use {operations::*, synchronisation::*};
    OscModule {
        win_shared_query: shared_query::<W>,
        win_attach: attach,
        win_detach: detach,
        free,
        put: put::<W>,
        get: get::<W>,
        accumulate: accumulate::<W>,
        compare_and_swap,
        fetch_and_op,
        get_accumulate: get_accumulate::<W>,
        rput: rput::<W>,
        rget: rget::<W>,
        raccumulate: raccumulate::<W>,
        rget_accumulate: rget_accumulate::<W>,
        fence,
        start,
        complete,
        post,
        wait,
        test,
        lock: lock_one,
        unlock,
        lock_all,
        unlock_all,
        sync,
        flush,
        flush_all,
        flush_local,
        flush_local_all,
    }
}

/// Never inlined, so that it has one address, by which our windows are recognised.
#[inline(never)]
unsafe extern "C" fn free(win: Win) -> c_int {
    // SAFETY: Open MPI passes a window of ours, on which no other call runs, and which stays if this fails.
    unsafe {
        let profiled = (*slot(win).read().cast::<Module>()).profiled.take();
        profiled.iter().for_each(|profiled| profiled.note_name(win));
        let code =
            timed(&profiled, win, "MPI_Win_free", Outcome::EndedEpoch, || close_and_drop(win));
        if code != mpi::SUCCESS {
            (*slot(win).read().cast::<Module>()).profiled = profiled;
        }
        code
    }
}

/// # Safety
/// `win` must be a window of ours. After a success, its module must not be used again.
unsafe fn close_and_drop(win: Win) -> c_int {
    // Finalizing frees each rank's open windows in its own order, so nothing collective may happen.
    let close = |module: &Module| {
        match library().is_finalizing() {
            true => process::stop(),
            false => {
                module.proxy.get().map(|proxy| proxy.close()).transpose()?;
                module.window.close()?;
            }
        }
        counters::abandon_thresholds(win);
        Ok(())
    };
    // SAFETY: the caller's promise.
    unsafe {
        let code = serve(win, "MPI_Win_free", close);
        if code == mpi::SUCCESS {
            let module = Box::from_raw(slot(win).replace(ptr::null_mut()).cast::<Module>());
            let _ = contain(|| {
                drop(module);
                Ok(())
            });
        }
        code
    }
}

unsafe extern "C" fn shared_query<W: Widths>(
    win: Win,
    rank: c_int,
    size: *mut usize,
    unit: *mut W::Unit,
    base: *mut *mut u8,
) -> c_int {
    // SAFETY: Open MPI passes a window of ours, and places for the answers.
    unsafe {
        // Before 6.0 the application gets this even after an error.
        size.write(0);
        serve(win, "MPI_Win_shared_query", |module| {
            let rank = (rank != mpi::PROC_NULL).then(|| peer(rank));
            let (memory, found_unit) = module.window.shared_query(rank)?;
            let too_large =
                |_| Fault::new(mpi::ERR_DISP, format_args!("the unit {found_unit} is no int"));
            unit.write(found_unit.try_into().map_err(too_large)?);
            size.write(memory.len());
            base.write(memory.start());
            Ok(())
        })
    }
}

unsafe extern "C" fn attach(win: Win, start: *mut u8, len: usize) -> c_int {
    // SAFETY: Open MPI passes a window of ours, and the application keeps the memory until it detaches it.
    unsafe {
        serve(win, "MPI_Win_attach", |module| {
            let memory = Span::new(start, len);
            module.kinds.check(memory).map_err(|why| Fault::new(mpi::ERR_RMA_ATTACH, why))?;
            Ok(module.window.attach(memory)?)
        })
    }
}

unsafe extern "C" fn detach(win: Win, start: *const u8) -> c_int {
    // SAFETY: Open MPI passes a window of ours.
    unsafe { serve(win, "MPI_Win_detach", |module| Ok(module.window.detach(start)?)) }
}
