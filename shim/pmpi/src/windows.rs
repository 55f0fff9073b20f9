//! Our windows, by their handles.
//!
//! A handle is that of a real, empty window of this rank alone. So names, error handlers, the program's attributes
//! and the conversion of handles are all the library's own.

use std::{
    ffi::c_int,
    fmt::Display,
    marker::PhantomData,
    ptr::NonNull,
    sync::{
        LazyLock, Mutex,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
};

use rsrdma_abi::{Aint, Count, SUCCESS, Win};
use rsrdma_shim::{
    Binding,
    handle_cache::HandleCache,
    library, lock,
    window::{Flavor, Info, Window},
};
use rustc_hash::FxHashMap;

/// The library's, one load away.
pub static HANDLE_MASK: AtomicUsize = AtomicUsize::new(usize::MAX);

pub struct Served {
    pub window: Window,
    pub flavor: Flavor,
    pub info: Mutex<Info>,
}

static CACHE: HandleCache<Served> = HandleCache::new();
/// All of them, as addresses.
static ALL: LazyLock<Mutex<FxHashMap<Win, usize>>> = LazyLock::new(Mutex::default);

/// Keeps a window, at one address, until [`remove`].
pub fn insert(win: Win, served: Served) -> &'static Served {
    let served = Box::into_raw(Box::new(served));
    lock(&ALL).insert(win, served.expose_provenance());
    // SAFETY: it has just been made.
    let served = unsafe { &*served };
    CACHE.offer(win.0, served);
    served
}

/// # Safety
/// Nothing may use the window any more.
pub unsafe fn remove(win: Win) {
    CACHE.remove(win.0);
    let address = lock(&ALL).remove(&win);
    // SAFETY: `insert` has made it, and the caller's promise.
    drop(address.map(|address| unsafe {
        Box::from_raw(std::ptr::with_exposed_provenance_mut::<Served>(address))
    }));
}

#[inline(always)]
pub fn find(win: Win) -> Option<NonNull<Served>> {
    #[cold]
    #[inline(never)]
    fn search(win: Win) -> Option<NonNull<Served>> {
        CACHE
            .get(win.0)
            .or_else(|| NonNull::new(std::ptr::with_exposed_provenance_mut(*lock(&ALL).get(&win)?)))
    }
    CACHE.get_at_home(win.0).or_else(|| search(win))
}

/// The calls whose counts and displacement units have these types.
pub struct Calls<C, U>(PhantomData<(C, U)>);
pub type Plain = Calls<c_int, c_int>;
pub type Large = Calls<Count, Aint>;

impl<C, U> Binding for Calls<C, U>
where
    C: Copy + PartialEq + Display + TryInto<usize>,
    U: Copy + TryInto<usize> + TryFrom<usize>,
{
    type Count = C;
    type Unit = U;

    #[inline(always)]
    fn handle_mask() -> usize {
        HANDLE_MASK.load(Relaxed)
    }

    #[inline(always)]
    unsafe fn find_window<'a>(win: Win) -> Option<&'a Window> {
        // SAFETY: the caller's promise.
        find(win).map(|served| unsafe { &served.as_ref().window })
    }

    #[cold]
    #[inline(never)]
    unsafe fn raise(win: Win, code: c_int) -> c_int {
        // SAFETY: for a handle that is no window's, the library raises an error of its own on the right object.
        match unsafe { (library().calls.win_call_errhandler)(win, code) } {
            SUCCESS => code,
            its_own => its_own,
        }
    }
}
