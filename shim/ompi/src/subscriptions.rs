//! Passes a freed window's subscriptions to its info keys on to a new one. Making and ending them would take a
//! fifth of a short-lived window's time.
//!
//! They are the fields of the `opal_infosubscriber_t` that a window starts with: a table, and an info object with the
//! values in effect. Neither points back to the window.

use std::{
    ffi::c_void,
    ptr::{self, NonNull},
    sync::{Mutex, atomic::Ordering::AcqRel},
};

use rsrdma_abi::Win;
use rsrdma_shim::{Face, lock, window::Flavor};

use crate::{
    abi::{Class, Object},
    library::{Series, open_mpi},
};

/// The flavor and the memory kinds, which alone decide the answers for a window that is given no key.
pub type Defaults = (Flavor, Option<String>);

const HEADER_WORDS: usize = size_of::<Object>() / size_of::<usize>();

static SPARES: Mutex<Vec<(Defaults, Subscriber)>> = Mutex::new(Vec::new());

/// Gives spare subscriptions to a window that has no key, and returns the empty ones that it had.
///
/// # Safety
/// `win` must be a window that is being made.
pub unsafe fn take_spare(win: Win, defaults: &Defaults) -> Option<Subscriber> {
    let mut spares = lock(&SPARES);
    let index = spares.iter().rposition(|(known, _)| known == defaults)?;
    let (_, mut spare) = spares.remove(index);
    // SAFETY: the caller's promise.
    unsafe { spare.swap(win) };
    Some(spare)
}

/// Subscriptions that another window can take over.
pub struct Untouched {
    pub defaults: Defaults,
    /// Open MPI adds a key that nobody has subscribed to without a word.
    pub keys: Option<usize>,
    /// What the window had at first, if it has taken over another's.
    pub empty: Option<Subscriber>,
}

impl Untouched {
    /// Keeps them if they are as they began, and leaves the window empty ones.
    ///
    /// # Safety
    /// `win` must be their window, which is being freed.
    pub unsafe fn pass_on(self, win: Win) {
        /// A program that has many windows at once need not have their memory for ever.
        const MOST: usize = 64;
        // SAFETY: the caller's promise.
        if unsafe { count_keys(win) } != self.keys || open_mpi().is_finalizing() {
            return;
        }
        let (mut spare, mut spares) = (self.empty.unwrap_or_else(Subscriber::new), lock(&SPARES));
        // SAFETY: as above.
        unsafe { spare.swap(win) };
        if spares.len() == MOST {
            spares.remove(0);
        }
        spares.push((self.defaults, spare));
    }
}

/// Precedes the end of Open MPI's classes.
pub fn release() {
    lock(&SPARES).clear();
}

/// The entries of a window's info object. `None` for a debug build, and for 6.0, which subscribes to keys itself.
///
/// # Safety
/// `win` must be a window, on which no other call runs.
pub unsafe fn count_keys(win: Win) -> Option<usize> {
    let library = open_mpi();
    let is_known = library.internals.has_plain_objects && library.series < Series::V6_0;
    // SAFETY: a subscriber ends with its info object, which starts with a list, which ends with its length.
    unsafe {
        let last_word = |object: *mut usize, class: NonNull<Class>| {
            object.byte_add(class.as_ref().instance_size).sub(1).read()
        };
        let info =
            is_known.then(|| last_word(win.as_ptr().cast(), library.internals.subscriber_class));
        let info = ptr::with_exposed_provenance_mut(info.filter(|&address| address != 0)?);
        Some(last_word(info, library.internals.list_class))
    }
}

/// An `opal_infosubscriber_t` of no window.
pub struct Subscriber(Box<[usize]>);

impl Subscriber {
    fn new() -> Self {
        let mut new = Self(vec![0; class().instance_size / size_of::<usize>()].into());
        // SAFETY: it has the class's size, and the constructor does not look at the header.
        class().construct.inspect(|construct| unsafe { construct(new.0.as_mut_ptr().cast()) });
        new
    }

    /// # Safety
    /// `win` must be a window, on which no other call runs.
    unsafe fn swap(&mut self, win: Win) {
        let fields = &mut self.0[HEADER_WORDS..];
        // SAFETY: a window starts with a subscriber.
        unsafe {
            let theirs = win.as_ptr().cast::<usize>().add(HEADER_WORDS);
            ptr::swap_nonoverlapping(fields.as_mut_ptr(), theirs, fields.len());
        }
    }
}

impl Drop for Subscriber {
    fn drop(&mut self) {
        // Only some versions' destructors release it.
        let info = self.0.last_mut().map_or(0, std::mem::take);
        // SAFETY: it was constructed, and owns a reference to its info object, if it has one.
        unsafe {
            class().destruct.inspect(|destruct| destruct(self.0.as_mut_ptr().cast()));
            NonNull::new(ptr::with_exposed_provenance_mut(info))
                .into_iter()
                .for_each(|info| release_object(info));
        }
    }
}

fn class() -> &'static Class {
    // SAFETY: Open MPI is never unloaded.
    unsafe { open_mpi().internals.subscriber_class.as_ref() }
}

/// As `OBJ_RELEASE`.
///
/// # Safety
/// The caller must own a reference.
unsafe fn release_object(object: NonNull<Object>) {
    // SAFETY: the object is alive until its last reference goes. Its class lists its destructors, up to a null.
    unsafe {
        if object.as_ref().references.fetch_sub(1, AcqRel) == 1 {
            type Destructor = Option<unsafe extern "C" fn(*mut c_void)>;
            let list = (*object.as_ref().class).destructors.cast::<Destructor>();
            (0..)
                .map_while(|index| list.add(index).read())
                .for_each(|end| end(object.as_ptr().cast()));
            libc::free(object.as_ptr().cast());
        }
    }
}
