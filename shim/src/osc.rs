//! The osc component: what Open MPI calls from loading it to making a window with it.

use std::{
    cell::Cell,
    env,
    ffi::c_int,
    sync::{
        Once,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use crate::{
    fault::{Fault, check, contain},
    heaps, loader, log, mpool,
    ompi::{
        self, CreateArguments, Library, Series,
        abi::{self, Header, Hints, Narrow, OscComponent, Versioned, Wide, Widths},
        library,
        mpi::{self, Comm, Group, Win},
    },
    page_watch,
    parameters::{self, Parameter, Setting, Settings, kind::words},
    process::{self, settings},
    profile, report,
    window::{self, Refusal},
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
        let library = ompi::load().map_err(|why| Fault::new(mpi::ERR_OTHER, why))?;
        if library.series >= Series::V6_0 {
            // SAFETY: the two have one layout, and Open MPI registers from one thread.
            unsafe {
                (&raw mut COMPONENT).cast::<OscComponent<isize>>().write(component::<Wide>())
            };
        }
        let header = (&raw const COMPONENT).cast();
        // SAFETY: this is the component's registration.
        let mut read = Settings::read(|parameter| unsafe { declare(library, header, parameter) });
        // Valgrind's Memcheck cannot see another process write, and would take that data for unset.
        read.sm_cma &= loader::find_library("vgpreload_memcheck").is_none();
        if process::SETTINGS.set(read).is_ok() {
            log::start(settings().verbose);
            warn_of_unknown_parameters();
        }
        // SAFETY: as above.
        unsafe { report::declare_counters(library, header) };
        Ok(())
    });
    registered.map_or_else(decline, |()| 0)
}

/// # Safety
/// As for [`Library::declare_parameter`].
unsafe fn declare(
    library: &Library,
    header: *const Header,
    parameter: &Parameter,
) -> Option<Setting> {
    let Parameter { name, default, accepts, help, stock } = parameter;
    let mut help = format!("{help} It takes {accepts}.");
    if !stock.is_empty() {
        help += &format!(" Unless set, it follows {}.", stock.join(" or "));
    }
    // SAFETY: the caller's promise.
    match unsafe { library.declare_parameter(header, name, &help, default) } {
        Some(text) => Some(Setting { name: format!("osc_rsrdma_{name}"), text }),
        None => stock.iter().find_map(|&name| {
            Some(Setting { name: name.into(), text: library.foreign_parameter(name)? })
        }),
    }
}

/// Open MPI ignores a setting that names no parameter. Those of `mpirun --mca` reach us as variables.
fn warn_of_unknown_parameters() {
    for (variable, _) in env::vars_os().filter(|_| log::is_first_rank()) {
        let name = variable.to_str().and_then(|name| name.strip_prefix("OMPI_MCA_osc_rsrdma_"));
        if let Some((name, nearest)) = name.zip(name.and_then(parameters::correction)) {
            log::say(format_args!(
                "there is no parameter osc_rsrdma_{name}; did you mean osc_rsrdma_{nearest}?"
            ));
        }
    }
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
    priority_under(&library().osc_selection().unwrap_or_default(), settings().priority)
}

/// The thread level is read for each window instead, since a later session may raise it.
extern "C" fn init(_progress_threads: bool, _mpi_threads: bool) -> c_int {
    let Ok(Some((_, always_wins))) = contain(|| Ok(our_priority())) else {
        // A bad priority may be why we were not chosen, and no window of ours will report it.
        settings()
            .faults
            .iter()
            .filter(|fault| fault.starts_with("osc_rsrdma_priority"))
            .for_each(log::say);
        return abi::NOT_AVAILABLE;
    };
    process::prepare();
    library().watch_messages();
    profile::start();
    mpool::set_serving(always_wins && settings().shareable_alloc);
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
        unsafe { check_layout(library(), win, comm) }?;
        Ok(our_priority().map_or(-1, |(priority, _)| priority as c_int))
    });
    priority.unwrap_or_else(decline)
}

/// Makes sure of where a window keeps its module, by finding its group in the expected place.
unsafe fn check_layout(library: &Library, win: Win, comm: Comm) -> Result<(), Fault> {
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
        return Err(Fault::new(mpi::ERR_OTHER, why));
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
        window::create(&arguments)?.or_else(|refusal| hand_over(&arguments, refusal))
    });
    // Most constructors turn any class into MPI_ERR_WIN, so the cause is printed even if errors return.
    served
        .inspect_err(|fault| log::say(fault))
        .map_or_else(|fault| fault.class(), |()| mpi::SUCCESS)
}

thread_local! {
    /// The window that this thread is offering to the other components, and that `query` must decline.
    static HANDING_OVER: Cell<Win> = const { Cell::new(Win::UNSET) };
}

/// Has the best other component that the parameter `osc` allows serve a window that all ranks refused.
///
/// # Safety
/// As for [`Library::select_again`].
unsafe fn hand_over<W: Widths>(
    arguments: &CreateArguments<W>,
    refusal: Refusal,
) -> Result<(), Fault> {
    static WARNED: AtomicBool = AtomicBool::new(false);
    HANDING_OVER.set(arguments.win);
    // SAFETY: the caller's promise.
    let is_served = unsafe { library().select_again(arguments) };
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
    mpool::set_serving(false);
    let stopped = contain(|| {
        process::stop();
        profile::finish();
        heaps::trim();
        page_watch::stop();
        Ok(())
    });
    stopped.map_or_else(|fault| fault.class(), |()| mpi::SUCCESS)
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
