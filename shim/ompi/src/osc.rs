//! The osc component: what Open MPI calls from loading it to making a window with it.

use std::{
    cell::Cell,
    ffi::{c_char, c_int},
    ptr,
    sync::{
        Once,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use osc_rdma::memory::Span;
use rsrdma_abi::{Comm, Group, OPEN_MPI, SUCCESS, Win};
use rsrdma_shim::{
    fault::{Fault, check, contain},
    lock, log,
    parameters::{configure, kind::words, settings},
    process,
    window::{self, Arguments, Flavor, Refusal},
};

use crate::{
    abi::{self, Header, Hints, Narrow, OscComponent, Versioned, Wide, Widths},
    counters, info,
    library::{self, OpenMpi, Series, open_mpi},
    module::{Component, Head, Module, slot},
    parameters,
    selection::CreateArguments,
    subscriptions,
};

/// The highest priority of a stock component.
const STOCK_PRIORITY: usize = 101;

/// Open MPI finds this by name. Registering fits it to the series, before any other call is made.
#[unsafe(export_name = "mca_osc_rsrdma_component")]
static mut COMPONENT: OscComponent<c_int> = component::<Narrow>();

const fn component<W: Widths>() -> OscComponent<W::Unit> {
    OscComponent {
        header: Header::new("ompi", Versioned::new("osc", W::VERSION), register),
        metadata: [0; 9],
        init,
        query: query::<W>,
        select: select::<W>,
        finalize,
    }
}

extern "C" fn register() -> c_int {
    let registered = contain(|| {
        let library = library::load().map_err(|why| Fault::new(|mpi| mpi.err_other, why))?;
        rsrdma_shim::install::<Component<Narrow>>(library, library);
        if library.series >= Series::V6_0 {
            // SAFETY: the two have one layout, and Open MPI registers from one thread.
            unsafe {
                (&raw mut COMPONENT).cast::<OscComponent<isize>>().write(component::<Wide>())
            };
        }
        let header = (&raw const COMPONENT).cast();
        // SAFETY: this is the component's registration.
        unsafe {
            configure(|parameter| parameters::declare(library, header, parameter));
            counters::declare(library, header);
        }
        Ok(())
    });
    registered.map_or_else(decline, |()| 0)
}

/// For `rsrdma info`.
#[unsafe(no_mangle)]
extern "C" fn rsrdma_survey() -> *const c_char {
    rsrdma_shim::survey(|| library::load().map(drop).map_err(ToString::to_string))
}

fn decline(why: Fault) -> c_int {
    static SAID: Once = Once::new();
    SAID.call_once(|| log::say(why));
    abi::NOT_AVAILABLE
}

/// Our priority, and whether that wins every window. `None` if the job has not asked for us.
fn priority_under(selection: &str, priority: usize) -> Option<(usize, bool)> {
    let is_named = !selection.starts_with('^') && words(selection).any(|name| name == "rsrdma");
    let is_alone = is_named && words(selection).all(|name| name == "rsrdma");
    match priority {
        0 => is_named.then_some((STOCK_PRIORITY + 1, true)),
        _ => Some((priority, is_alone || priority > STOCK_PRIORITY)),
    }
}

fn our_priority() -> Option<(usize, bool)> {
    priority_under(&open_mpi().osc_selection().unwrap_or_default(), settings().priority)
}

/// The thread level is read for each window instead, since a later session may raise it.
extern "C" fn init(_progress_threads: bool, _mpi_threads: bool) -> c_int {
    let Ok(Some((_, always_wins))) = contain(|| Ok(our_priority())) else {
        // A bad priority may be why we were not chosen, and no window of ours will report it.
        settings()
            .faults
            .iter()
            .filter(|fault| fault.to_lowercase().contains("rsrdma_priority"))
            .for_each(log::say);
        return abi::NOT_AVAILABLE;
    };
    open_mpi().watch_messages();
    process::start(always_wins);
    0
}

/// Every rank chooses its component alone, so the answer must not depend on this rank's arguments.
unsafe extern "C" fn query<W: Widths>(
    win: Win,
    _base: *mut *mut u8,
    _size: usize,
    _unit: W::Unit,
    comm: Comm,
    _hints: Hints,
    _flavor: c_int,
) -> c_int {
    if HANDING_OVER.get() == win {
        return abi::NOT_AVAILABLE;
    }
    let priority = contain(|| {
        // SAFETY: Open MPI passes a new window and its communicator.
        unsafe { check_layout(open_mpi(), win, comm) }?;
        Ok(our_priority().map_or(-1, |(priority, _)| priority as c_int))
    });
    priority.unwrap_or_else(decline)
}

/// Makes sure of where a window keeps its module, by finding its group in the expected place.
unsafe fn check_layout(library: &OpenMpi, win: Win, comm: Comm) -> Result<(), Fault> {
    let mut group = Group::UNSET;
    // SAFETY: `win` is a window of `comm`, and the reference to the group is given back.
    let is_known = unsafe {
        check("MPI_Comm_group", (library.calls.comm_group)(comm, &mut group))?;
        let is_known = library.window_group(win) == group;
        (library.calls.group_free)(&mut group);
        is_known
    };
    if !is_known {
        let version = &library.version;
        let why = format_args!(
            "this build of {version} is not supported: its windows are laid out in an unknown way"
        );
        return Err(Fault::new(|mpi| mpi.err_other, why));
    }
    Ok(())
}

unsafe extern "C" fn select<W: Widths>(
    win: Win,
    base: *mut *mut u8,
    size: usize,
    unit: W::Unit,
    comm: Comm,
    hints: Hints,
    flavor: c_int,
    model: *mut c_int,
) -> c_int {
    let arguments = CreateArguments::<W> { win, base, size, unit, comm, hints, flavor, model };
    // SAFETY: Open MPI passes what the application gave it, and a window that `query` has checked.
    let served = contain(|| unsafe {
        create(&arguments)?.or_else(|refusal| hand_over(&arguments, refusal))
    });
    // Most constructors turn any class into MPI_ERR_WIN, so the cause is printed even if errors return.
    served
        .inspect_err(|fault| log::say(format_args!("{fault}{}", window::describe_caller())))
        .map_or_else(|fault| fault.code(), |()| SUCCESS)
}

/// Makes the window, and sets it as the module of Open MPI's. The errors are those of [`window::create`].
///
/// # Safety
/// The arguments must be Open MPI's, for a window whose layout has been checked.
unsafe fn create<W: Widths>(arguments: &CreateArguments<W>) -> Result<Result<(), Refusal>, Fault> {
    let &CreateArguments { win, base, size, unit, comm, hints, flavor, model } = arguments;
    let mpi = &OPEN_MPI.constants;
    let flavors = [Flavor::Create, Flavor::Allocate, Flavor::Shared, Flavor::Dynamic];
    let unknown =
        || Fault::new(|mpi| mpi.err_rma_flavor, format_args!("no window has flavor {flavor}"));
    let flavor =
        flavors.into_iter().find(|known| known.constant(mpi) == flavor).ok_or_else(unknown)?;
    // Open MPI has refused a unit below 1, unless its checks are off; the engine refuses 0.
    let (unit, mut head) = (unit.try_into().unwrap_or(0), Head::new::<W>());
    // SAFETY: the caller's promise. Open MPI looks at the module only once we have succeeded.
    unsafe {
        slot(win).write(&raw mut head);
        info::subscribe(win, hints, flavor);
        slot(win).write(ptr::null_mut());
        open_mpi().find_collectives(comm);

        let memory =
            Span::new(if flavor == Flavor::Create { base.read() } else { ptr::null_mut() }, size);
        let chosen = lock(&head.keys).info.fix();
        let window = match window::create(Arguments {
            win,
            flavor,
            memory,
            unit,
            comm,
            chosen,
            fault: None,
        })? {
            Ok(window) => window,
            Err(refusal) => return Ok(Err(refusal)),
        };
        if flavor.allocates() {
            base.write(window.memory().start());
        }
        model.write(mpi.win_unified);
        let module = Box::into_raw(Box::new(Module { head, window }));
        slot(win).write(module.cast());
        Ok(Ok((*module).window.settle()?))
    }
}

thread_local! {
    /// The window that this thread is offering to the other components, and that `query` must decline.
    static HANDING_OVER: Cell<Win> = const { Cell::new(Win::UNSET) };
}

/// Has the best other component that the parameter `osc` allows serve a window that all ranks refused.
///
/// # Safety
/// As for [`OpenMpi::select_again`].
unsafe fn hand_over<W: Widths>(
    arguments: &CreateArguments<W>,
    refusal: Refusal,
) -> Result<(), Fault> {
    static WARNED: AtomicBool = AtomicBool::new(false);
    HANDING_OVER.set(arguments.win);
    // SAFETY: the caller's promise.
    let is_served = unsafe { open_mpi().select_again(arguments) };
    HANDING_OVER.set(Win::UNSET);
    let Refusal { fault, is_reporter } = refusal;
    if !is_served {
        return Err(fault);
    }
    if is_reporter && !WARNED.swap(true, Relaxed) {
        log::say(format_args!("{fault}; another osc component serves it, and any more like it"));
    } else {
        tracing::info!("{fault}; another osc component serves it");
    }
    Ok(())
}

extern "C" fn finalize() -> c_int {
    subscriptions::release();
    process::finish().map_or_else(|fault| fault.code(), |()| SUCCESS)
}

#[cfg(test)]
mod tests {
    use super::priority_under;

    #[test]
    fn a_job_must_ask_for_the_component() {
        for selection in ["", "^ucx,pt2pt", "sm,rdma", "^ucx,rsrdma"] {
            assert_eq!(priority_under(selection, 0), None, "{selection}");
        }
        assert_eq!(priority_under("sm,rsrdma", 0), Some((102, true)));
        assert_eq!(priority_under("", 200), Some((200, true)));
        assert_eq!(priority_under("sm,rsrdma", 50), Some((50, false)));
        assert_eq!(priority_under("rsrdma", 50), Some((50, true)));
    }
}
