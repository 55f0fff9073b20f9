//! Puts wrappers in the place of the functions in Open MPI's tables.

use std::{
    ffi::c_void,
    ptr,
    sync::atomic::{AtomicPtr, Ordering::AcqRel, Ordering::Acquire},
};

/// A place in one of those tables.
pub type Slot = AtomicPtr<c_void>;

/// Tables of one kind may be filled by so many components.
pub const IMPLEMENTATIONS: usize = 8;

/// The wrappers for one kind of function. Each stands for the implementation with its index, so that a call
/// needs no look-up.
pub struct Wrappers {
    pub functions: [*mut c_void; IMPLEMENTATIONS],
    pub originals: &'static [Slot; IMPLEMENTATIONS],
}

// SAFETY: the pointers are those of functions.
unsafe impl Sync for Wrappers {}

impl Wrappers {
    /// Wraps the function in `slot`, unless there is none or it is wrapped. Returns whether it has done so.
    ///
    /// # Safety
    /// The function must take the wrappers' arguments, each an integer or a pointer.
    pub unsafe fn wrap(&self, slot: &Slot) -> bool {
        let found = slot.load(Acquire);
        if found.is_null() || self.functions.contains(&found) {
            return false;
        }
        let stands_for_it = |original: &Slot| {
            let taken = original.compare_exchange(ptr::null_mut(), found, AcqRel, Acquire);
            taken.is_ok() || taken == Err(found)
        };
        self.originals.iter().position(stands_for_it).is_some_and(|index| {
            slot.compare_exchange(found, self.functions[index], AcqRel, Acquire).is_ok()
        })
    }
}

/// Makes [`Wrappers`] whose body calls the wrapped function, with the same arguments, as `$original()`.
macro_rules! wrappers {
    (($($argument:ident),*) $(-> $answer:ty)?, |$original:ident| $body:expr) => {{
        use std::sync::atomic::{AtomicPtr, Ordering};

        use $crate::wrappers::{IMPLEMENTATIONS, Slot, Wrappers};

        type Function = unsafe extern "C" fn($($argument: usize),*) $(-> $answer)?;
        static ORIGINALS: [Slot; IMPLEMENTATIONS] = [const { AtomicPtr::new(std::ptr::null_mut()) }; _];

        #[allow(clippy::too_many_arguments, reason = "these are Open MPI's arguments")]
        unsafe extern "C" fn wrapper<const INDEX: usize>($($argument: usize),*) $(-> $answer)? {
            // SAFETY: `wrap` has stored a function of this type before it gave this wrapper out.
            let $original = || unsafe {
                std::mem::transmute::<*mut std::ffi::c_void, Function>(ORIGINALS[INDEX].load(Ordering::Acquire))($($argument),*)
            };
            $body
        }

        let functions = [
            wrapper::<0> as *mut _, wrapper::<1> as *mut _, wrapper::<2> as *mut _, wrapper::<3> as *mut _,
            wrapper::<4> as *mut _, wrapper::<5> as *mut _, wrapper::<6> as *mut _, wrapper::<7> as *mut _,
        ];
        Wrappers { functions, originals: &ORIGINALS }
    }};
}
pub(crate) use wrappers;
