//! A window as Open MPI holds it: the table of its calls, followed by our own state.

use std::{
    ffi::{CString, c_int},
    marker::PhantomData,
    ptr,
    sync::{
        Mutex,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
};

use rsrdma_abi::Win;
use rsrdma_shim::{
    Binding, calls, lock,
    parameters::settings,
    window::{self, Info, Window},
};

use crate::{
    abi::{Narrow, OscModule, Widths},
    library::open_mpi,
    subscriptions::Untouched,
};

/// The part of a [`Module`] that exists while the window is still being made.
#[repr(C)]
pub struct Head {
    /// Of the series' own [`Widths`], all of which have one layout.
    calls: OscModule<Narrow>,
    /// Nulls. Open MPI's prototype of notified access adds calls to the table without a new version, and
    /// skips those that are null.
    later_calls: [usize; 32],
    pub keys: Mutex<Keys>,
}

/// The info keys, and what Open MPI's way of asking for them needs.
pub struct Keys {
    pub info: Info,
    /// The latest answer, which Open MPI copies before it asks again.
    pub answer: CString,
    /// The keys whose values at creation were not taken as they were given, each with its answer.
    pub overruled: Vec<(CString, CString)>,
    /// While no key has been given a value.
    pub untouched: Option<Untouched>,
}

#[repr(C)]
pub struct Module {
    pub head: Head,
    pub window: Window,
}

/// [`OpenMpi::module_offset`](crate::library::OpenMpi::module_offset), one load away. Zero before any window.
static MODULE_OFFSET: AtomicUsize = AtomicUsize::new(0);

/// Where `win` keeps the pointer to its module.
#[inline(always)]
pub fn slot(win: Win) -> *mut *mut Head {
    win.as_ptr().wrapping_byte_add(MODULE_OFFSET.load(Relaxed)).cast()
}

impl Head {
    pub fn new<W: Widths>() -> Self {
        MODULE_OFFSET.store(open_mpi().module_offset(), Relaxed);
        // SAFETY: the tables differ only in the arguments of their functions, which Open MPI alone calls.
        let calls = unsafe { std::mem::transmute_copy(&call_table::<W>()) };
        let keys = Keys {
            info: Info::new(settings()),
            answer: CString::default(),
            overruled: Vec::new(),
            untouched: None,
        };
        Self { calls, later_calls: [0; _], keys: keys.into() }
    }

    /// The head of a window's module, if that is ours.
    ///
    /// # Safety
    /// `win` must be a window, which is not freed during `'a`.
    pub unsafe fn of<'a>(win: Win) -> Option<&'a Self> {
        // SAFETY: the module of every component starts with the calls, and only ours has this `free`.
        let head = unsafe { slot(win).read().as_ref() }?;
        ptr::fn_addr_eq(head.calls.free, free as unsafe extern "C" fn(_) -> _).then_some(head)
    }
}

/// The calls of a series with these widths.
pub struct Component<W>(PhantomData<W>);

impl<W: Widths> Binding for Component<W> {
    type Count = W::Count;
    type Unit = W::Unit;

    #[inline(always)]
    fn handle_mask() -> usize {
        usize::MAX
    }

    unsafe fn find_window<'a>(win: Win) -> Option<&'a Window> {
        // The standard ABI's null window is a small number.
        const FIRST_ADDRESS: usize = 4096;
        if win.0 < FIRST_ADDRESS || MODULE_OFFSET.load(Relaxed) == 0 {
            return None;
        }
        // SAFETY: the caller's promise, and a window of ours that the application holds is whole.
        unsafe { Head::of(win).and_then(|_| Self::window(win)) }
    }

    #[inline(always)]
    unsafe fn window<'a>(win: Win) -> Option<&'a Window> {
        // SAFETY: Open MPI has found the call in this window's module.
        Some(unsafe { &(*slot(win).read().cast::<Module>()).window })
    }

    #[inline(always)]
    unsafe fn raise(_: Win, code: c_int) -> c_int {
        code
    }
}

fn call_table<W: Widths>() -> OscModule<W> {
    macro_rules! table {
        ([$($field:ident = $renamed:ident),*] $($call:ident)*) => {
            OscModule { free, $($field: calls::$renamed::<Component<W>>,)* $($call: calls::$call::<Component<W>>,)* }
        };
    }
    table! {
        [win_shared_query = shared_query, win_attach = attach, win_detach = detach]
        put get accumulate compare_and_swap fetch_and_op get_accumulate rput rget raccumulate rget_accumulate
        fence start complete post wait test lock unlock lock_all unlock_all
        sync flush flush_all flush_local flush_local_all
    }
}

/// Never inlined, so that it has one address, by which our windows are recognised.
#[inline(never)]
unsafe extern "C" fn free(win: Win) -> c_int {
    // SAFETY: Open MPI passes a window of ours, on which no other call runs, and which stays if this fails.
    unsafe {
        let module = slot(win).read().cast::<Module>();
        window::free(&raw mut (*module).window, || {
            if let Some(untouched) = lock(&(*module).head.keys).untouched.take() {
                untouched.pass_on(win);
            }
            slot(win).write(ptr::null_mut());
            drop(Box::from_raw(module));
        })
    }
}
