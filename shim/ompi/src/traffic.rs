//! Sees the program's messages and collectives begin, with nothing preloaded.
//!
//! As Open MPI's monitoring does, it stands in the table of the PML and in each communicator's table of
//! collectives. Most collectives use the PML, but those of shared memory, HCOLL and UCC do not. A coll
//! component could not be sure to come last, so a communicator's table is wrapped when it first matters.

use std::{
    ffi::{c_int, c_void},
    ptr, slice,
    sync::{
        LazyLock, Mutex, OnceLock,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use rsrdma_abi::{Comm, Errhandler, Group, SUCCESS, do_not_copy};
use rsrdma_shim::{lock, process::before_traffic};
use rustc_hash::FxHashSet;

use crate::{
    abi,
    library::{OpenMpi, Series, open_mpi},
    wrappers::{Slot, Wrappers, wrappers},
};

/// Wrappers of a function with so many arguments, by which another rank may hear from this one.
macro_rules! announcing {
    ($($argument:ident)*) => {
        wrappers!(($($argument),*) -> c_int, |original| {
            before_traffic();
            original()
        })
    };
}

/// The blocking and the nonblocking form of each collective, by the arguments of the first.
macro_rules! collectives {
    ($($_name:ident($($argument:ident)*))*) => {
        [$([announcing!($($argument)*), announcing!($($argument)* request)]),*]
    };
}

/// In the order of `mca_coll_base_comm_coll_t`. The persistent and the neighbourhood forms follow there, which
/// the components of Open MPI itself send through the PML.
static COLLECTIVES: [[Wrappers; 2]; abi::COLLECTIVES] = collectives! {
    allgather(a b c d e f g h)
    allgatherv(a b c d e f g h i)
    allreduce(a b c d e f g)
    alltoall(a b c d e f g h)
    alltoallv(a b c d e f g h i j)
    alltoallw(a b c d e f g h i j)
    barrier(a b)
    bcast(a b c d e f)
    exscan(a b c d e f g)
    gather(a b c d e f g h i)
    gatherv(a b c d e f g h i j)
    reduce(a b c d e f g h)
    reduce_scatter(a b c d e f g)
    reduce_scatter_block(a b c d e f g)
    scan(a b c d e f g)
    scatter(a b c d e f g h i)
    scatterv(a b c d e f g h i j)
};

static ADD_COMM: Wrappers = wrappers!((comm) -> c_int, |original| {
    note_communicator(comm);
    original()
});

static DESTROY_COMM: Wrappers = wrappers!((comm), |original| {
    unwrapped().remove(&comm);
    original()
});

/// `MPI_Start` calls a function of the request's own, and may replace the request.
static START: Wrappers = wrappers!((count, requests) -> c_int, |original| {
    before_traffic();
    let code = original();
    // SAFETY: these are the arguments of `req_start`.
    unsafe { wrap_starts(code, requests, count) }
});

/// The PML's calls from `pml_irecv_init` on. A receive tells a synchronous sender that this rank has got there.
static MESSAGES: [Wrappers; 6] = [
    wrappers!((a, b, c, d, e, f, request) -> c_int, |original| {
        // SAFETY: its last argument is the place for a request.
        unsafe { wrap_starts(original(), request, 1) }
    }),
    announcing!(a b c d e f g),
    announcing!(a b c d e f g),
    wrappers!((a, b, c, d, e, f, g, request) -> c_int, |original| {
        // SAFETY: its last argument is the place for a request.
        unsafe { wrap_starts(original(), request, 1) }
    }),
    announcing!(a b c d e f g h),
    announcing!(a b c d e f g),
];

/// `pml_imrecv` and `pml_mrecv`.
static MATCHED_RECEIVES: [Wrappers; 2] = [announcing!(a b c d e), announcing!(a b c d e)];

/// The addresses of the communicators whose collectives may not all be wrapped.
static UNWRAPPED: LazyLock<Mutex<FxHashSet<usize>>> = LazyLock::new(Mutex::default);
static HAS_UNWRAPPED: AtomicBool = AtomicBool::new(false);

/// The word of a communicator that has its collectives, unless its layout is unknown.
static COLLECTIVES_WORD: OnceLock<Option<usize>> = OnceLock::new();

fn unwrapped() -> std::sync::MutexGuard<'static, FxHashSet<usize>> {
    lock(&UNWRAPPED)
}

/// # Safety
/// `start` must have so many aligned words, for as long as the result is used.
unsafe fn words<'a>(start: *const c_void, len: usize) -> &'a [Slot] {
    // SAFETY: the caller's promise.
    unsafe { slice::from_raw_parts(start.cast(), len) }
}

fn note_communicator(comm: usize) {
    // SAFETY: a class has its destructors once it has an object, and they take that object.
    unsafe { DESTROY_COMM.wrap(&*open_mpi().internals.communicator_class.as_ref().destructors) };
    let mut unwrapped = unwrapped();
    unwrapped.insert(comm);
    HAS_UNWRAPPED.store(true, Relaxed);
}

/// Wraps the start of requests that a call has made, and passes its `code` on.
///
/// # Safety
/// If the call has succeeded, `requests` must be the address of so many handles.
unsafe fn wrap_starts(code: c_int, requests: usize, count: usize) -> c_int {
    let (library, count) = (open_mpi(), if code == SUCCESS { count } else { 0 });
    let start = library.pml()[library.pml_messages() + abi::PML_START].load(Relaxed);
    // SAFETY: the caller's promise. A request is at least as long as its class says, and only `req_start`
    // has that value.
    unsafe {
        let len = library.internals.request_class.as_ref().instance_size / size_of::<Slot>();
        for request in words(ptr::with_exposed_provenance(requests), count) {
            let fields = Some(request.load(Relaxed)).filter(|request| !request.is_null());
            let fields = fields.map_or(&[][..], |request| words(request, len));
            fields.iter().find(|word| word.load(Relaxed) == start).map(|slot| START.wrap(slot));
        }
    }
    code
}

impl OpenMpi {
    fn pml(&self) -> &[Slot] {
        // SAFETY: the table has these functions in every series.
        unsafe { words(self.internals.pml.as_ptr(), self.pml_messages() + abi::PML_IMRECV + 2) }
    }

    /// Where `pml_irecv_init` is. 5.0 has put `pml_revoke_comm` before it.
    fn pml_messages(&self) -> usize {
        abi::PML_IRECV_INIT + usize::from(self.series >= Series::V5_0)
    }

    /// Has every message call [`before_traffic`]. The PML must be chosen, and have no communicator yet.
    pub fn watch_messages(&self) {
        let (pml, first) = (self.pml(), self.pml_messages());
        let messages = MESSAGES.iter().zip(&pml[first..]);
        let matched = MATCHED_RECEIVES.iter().zip(&pml[first + abi::PML_IMRECV..]);
        for (wrappers, slot) in
            messages.chain(matched).chain([(&ADD_COMM, &pml[abi::PML_ADD_COMM])])
        {
            // SAFETY: each has the arguments of the function in its place.
            unsafe { wrappers.wrap(slot) };
        }
    }

    /// Finds where communicators keep their collectives, by finding two other fields in the expected places.
    ///
    /// # Safety
    /// `comm` must be a communicator.
    pub unsafe fn find_collectives(&self, comm: Comm) {
        // SAFETY: the caller's promise, and both references are given back.
        COLLECTIVES_WORD.get_or_init(|| unsafe {
            let (mut group, mut handler) = (Group::UNSET, Errhandler::UNSET);
            (self.calls.comm_group)(comm, &mut group);
            (self.calls.comm_get_errhandler)(comm, &mut handler);
            let [to_handler, to_table] = match self.series {
                Series::V4_1 => abi::AFTER_LOCAL_GROUP_4_1,
                Series::V5_0 | Series::V6_0 => abi::AFTER_LOCAL_GROUP,
            };
            let len = self.internals.communicator_class.as_ref().instance_size / size_of::<Slot>();
            let found = words(comm.as_ptr(), len).windows(to_table + 1).position(|fields| {
                (fields[0].load(Relaxed), fields[to_handler].load(Relaxed))
                    == (group.as_ptr(), handler.as_ptr())
            });
            (self.calls.group_free)(&mut group);
            (self.calls.errhandler_free)(&mut handler);
            if found.is_none() {
                tracing::info!("communicators have an unknown layout, so only the PML is watched");
            }
            found.map(|group| group + to_table)
        });
    }

    /// Has `MPI_Finalize` call [`before_traffic`], since its barrier passes neither table.
    pub fn watch_finalize(&self) {
        extern "C" fn delete(_: usize, _: c_int, _: *mut c_void, _: *mut c_void) -> c_int {
            before_traffic();
            SUCCESS
        }
        let (mut key, calls) = (0, &self.calls);
        // SAFETY: `MPI_COMM_SELF` exists together with the world. Its attributes go first in `MPI_Finalize`.
        unsafe {
            if self.has_world()
                && (calls.comm_create_keyval)(do_not_copy, delete, &mut key, ptr::null_mut())
                    == SUCCESS
            {
                (calls.comm_set_attr)(self.handles.comm_self, key, ptr::null_mut());
                (calls.comm_free_keyval)(&mut key);
            }
        }
    }

    /// Has the collectives of every communicator call [`before_traffic`]. It makes no MPI call.
    pub fn watch_collectives(&self) {
        let Some(&Some(word)) = COLLECTIVES_WORD.get().filter(|_| HAS_UNWRAPPED.load(Relaxed))
        else {
            return;
        };
        let mut unwrapped = unwrapped();
        // Another thread may be filling a table, so one counts as wrapped only when it is found so.
        // SAFETY: a communicator leaves the set before it frees its table, in which each function is followed
        // by its module.
        unwrapped.retain(|&comm| unsafe {
            let table = words(ptr::with_exposed_provenance(comm), word + 1)[word].load(Relaxed);
            if table.is_null() {
                return true;
            }
            // The blocking forms come first.
            let wrappers = (0..2).flat_map(|form| COLLECTIVES.iter().map(move |both| &both[form]));
            let slots = words(table, 4 * abi::COLLECTIVES).iter().step_by(2);
            let is_empty = slots.clone().all(|slot| slot.load(Relaxed).is_null());
            wrappers.zip(slots).filter(|(wrappers, slot)| wrappers.wrap(slot)).count() > 0
                || is_empty
        });
        HAS_UNWRAPPED.store(!unwrapped.is_empty(), Relaxed);
    }
}
