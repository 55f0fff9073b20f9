//! Making and freeing windows.

use std::{
    ffi::c_int,
    ptr,
    sync::{Arc, Mutex},
};

use osc_rdma::memory::Span;
use rsrdma_abi::{Aint, Comm, Group, Info, Library, SUCCESS, Win};
use rsrdma_shim::{
    Binding,
    fault::{Fault, check, contain},
    library, lock, log,
    parameters::settings,
    process::before_traffic,
    window::{self, Arguments, Flavor},
};

use crate::{
    attributes::{ATTRIBUTES, Attributes, offer},
    export::exports,
    face::preloaded,
    pages, progress_hook, waits,
    windows::{self, Plain, Served},
};

/// What the program has passed.
#[derive(Clone, Copy)]
struct Given {
    flavor: Flavor,
    /// The memory of a created window, or the place for that of an allocated or shared one.
    base: *mut u8,
    size: Aint,
    unit: Aint,
    info: Info,
    comm: Comm,
    win: *mut Win,
}

impl Given {
    fn check(self) -> Result<(), Fault> {
        let Self { flavor, base, size, unit, win, .. } = self;
        match () {
            () if size < 0 => {
                Err(Fault::new(|mpi| mpi.err_size, format_args!("the size {size} is negative")))
            }
            () if unit < 1 => Err(Fault::new(
                |mpi| mpi.err_disp,
                format_args!("the displacement unit {unit} is not positive"),
            )),
            () if win.is_null() || flavor.allocates() && base.is_null() => {
                Err(Fault::new(|mpi| mpi.err_arg, "the place for the answer is NULL"))
            }
            () if size > 0 && base.is_null() => {
                Err(Fault::new(|mpi| mpi.err_arg, "the window's memory is NULL"))
            }
            () => Ok(()),
        }
    }
}

/// An empty window of this rank alone, whose handle the program gets.
///
/// # Safety
/// `comm` must be an intracommunicator.
unsafe fn stand_in(comm: Comm) -> Result<Win, Fault> {
    // MPI lets only one thread at a time make a collective call on `MPI_COMM_SELF`.
    static ALONE: Mutex<()> = Mutex::new(());
    let (library, _alone) = (library(), lock(&ALONE));
    let (calls, mut win, mut own) = (&library.calls, Win::UNSET, library.handles.comm_self);
    // SAFETY: the caller's promise, and all that is made for the window's sake is freed.
    unsafe {
        if !library.has_world() {
            let (mut rank, mut all, mut one) = (0, Group::UNSET, Group::UNSET);
            check("MPI_Comm_rank", (calls.comm_rank)(comm, &mut rank))?;
            check("MPI_Comm_group", (calls.comm_group)(comm, &mut all))?;
            check("MPI_Group_incl", (calls.group_incl)(all, 1, &rank, &mut one))?;
            check("MPI_Comm_create_group", (calls.comm_create_group)(comm, one, 0, &mut own))?;
            [all, one].iter_mut().for_each(|group| _ = (calls.group_free)(group));
        }
        let code = (preloaded().calls.win_allocate)(
            0,
            1,
            library.handles.info_null,
            own,
            &mut ptr::null_mut(),
            &mut win,
        );
        if own != library.handles.comm_self {
            (calls.comm_free)(&mut own);
        }
        check("MPI_Win_allocate", code).map(|()| win)
    }
}

/// # Safety
/// The arguments must be those of a constructor, with whole handles.
unsafe fn create(given: Given) -> Result<(), Fault> {
    let (Given { flavor, base, size, unit, info, comm, .. }, Library { abi, calls, handles, .. }) =
        (given, library());
    let (mut is_inter, mut keys) = (0, window::Info::new(settings()));
    // SAFETY: the caller's promise.
    unsafe {
        if comm == handles.comm_null
            || (calls.comm_test_inter)(comm, &mut is_inter) != SUCCESS
            || is_inter != 0
        {
            return Err(Fault::new(|mpi| mpi.err_comm, "a window needs an intracommunicator"));
        }
        let made = given
            .check()
            .and_then(|()| offer(&mut keys, flavor, info))
            .and_then(|()| stand_in(comm));
        let (win, fault) = made.map_or_else(|fault| (Win::UNSET, Some(fault)), |win| (win, None));
        let (memory, chosen) = (Span::new(base, size.max(0) as usize), keys.fix());
        let made = window::create(Arguments {
            win,
            flavor,
            memory,
            unit: unit.max(1) as usize,
            comm,
            chosen,
            fault,
        });
        let window =
            made.and_then(|made| made.map_err(|refusal| refusal.fault)).inspect_err(|_| {
                if win != Win::UNSET {
                    (preloaded().calls.win_free)(&mut { win });
                }
            })?;

        let (start, mpi) =
            (if flavor.allocates() { window.memory().start() } else { base }, &abi.constants);
        let attributes = Attributes {
            base: start.expose_provenance(),
            size,
            unit: unit as c_int,
            flavor: flavor.constant(mpi),
            model: mpi.win_unified,
        };
        lock(&ATTRIBUTES).insert(win, Arc::new(attributes));
        let Served { window, .. } =
            windows::insert(win, Served { window, flavor, info: keys.into() });
        if flavor.allocates() {
            base.cast::<*mut u8>().write(start);
        }
        abi.write_handle(given.win, 0, win.0);
        if window.spans_hosts() && !progress_hook::start() {
            waits::poll_in_barriers_of(comm);
        }
        Ok(window.settle()?)
    }
}

/// Serves a constructor, and raises any error on its communicator.
unsafe fn construct(given: Given) -> c_int {
    let Library { abi, calls, handles, .. } = &preloaded().library;
    let (info, comm) = (Info(abi.handle(given.info.0)), Comm(abi.handle(given.comm.0)));
    let Given { flavor, win, .. } = given;
    before_traffic();
    pages::cover_new_objects();
    // SAFETY: the program keeps MPI's rules.
    unsafe {
        if !win.is_null() {
            abi.write_handle(win, 0, handles.win_null.0);
        }
        let Err(fault) = contain(|| create(Given { info, comm, ..given })) else {
            return SUCCESS;
        };
        log::say(format_args!("{}: {fault}{}", flavor.constructor(), window::describe_caller()));
        (calls.comm_call_errhandler)(comm, fault.code());
        fault.code()
    }
}

exports! {
    Win_create(base: *mut u8, size: Aint, unit: c_int, info: Info, comm: Comm, win: *mut Win) |_|
        construct(Given { flavor: Flavor::Create, base, size, unit: unit as Aint, info, comm, win });
    Win_create_c(base: *mut u8, size: Aint, unit: Aint, info: Info, comm: Comm, win: *mut Win) |_|
        construct(Given { flavor: Flavor::Create, base, size, unit, info, comm, win });
    Win_allocate(size: Aint, unit: c_int, info: Info, comm: Comm, base: *mut u8, win: *mut Win) |_|
        construct(Given { flavor: Flavor::Allocate, base, size, unit: unit as Aint, info, comm, win });
    Win_allocate_c(size: Aint, unit: Aint, info: Info, comm: Comm, base: *mut u8, win: *mut Win) |_|
        construct(Given { flavor: Flavor::Allocate, base, size, unit, info, comm, win });
    Win_allocate_shared(size: Aint, unit: c_int, info: Info, comm: Comm, base: *mut u8, win: *mut Win) |_|
        construct(Given { flavor: Flavor::Shared, base, size, unit: unit as Aint, info, comm, win });
    Win_allocate_shared_c(size: Aint, unit: Aint, info: Info, comm: Comm, base: *mut u8, win: *mut Win) |_|
        construct(Given { flavor: Flavor::Shared, base, size, unit, info, comm, win });
    Win_create_dynamic(info: Info, comm: Comm, win: *mut Win) |_|
        construct(Given { flavor: Flavor::Dynamic, base: ptr::null_mut(), size: 0, unit: 1, info, comm, win });

    Win_free(place: *mut Win) |original| {
        let win = if place.is_null() { Win::UNSET } else { Win(preloaded().library.abi.read_handle(place, 0)) };
        if let Some(served) = windows::find(win) {
            let code = window::free(&raw mut (*served.as_ptr()).window, || windows::remove(win));
            if code != SUCCESS {
                return Plain::raise(win, code);
            }
        }
        // Once the stand-in is gone, another thread's new window may get its handle.
        let attributes = lock(&ATTRIBUTES).get(&win).cloned();
        let code = original(place);
        let mut all = lock(&ATTRIBUTES);
        if code == SUCCESS && all.get(&win).zip(attributes.as_ref()).is_some_and(|(now, ours)| Arc::ptr_eq(now, ours)) {
            all.remove(&win);
        }
        code
    };
}
