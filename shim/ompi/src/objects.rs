//! The private side of Open MPI's windows, groups and datatypes.

use std::{
    ffi::{CStr, c_int},
    ptr,
    sync::{OnceLock, atomic::Ordering::Relaxed},
};

use rsrdma_abi::{Aint, Datatype, Group, Win};

use crate::{
    abi::{self, InfoSubscriber, Object},
    internals::Text,
    library::{OpenMpi, Series},
};

impl OpenMpi {
    /// Where a window keeps its osc module, if [`window_group`](Self::window_group) is right.
    pub fn module_offset(&self) -> usize {
        self.internals.module_offset
    }

    /// What is in the place of a window's group, if its layout is the one that we expect.
    ///
    /// # Safety
    /// `win` must be a window.
    pub unsafe fn window_group(&self, win: Win) -> Group {
        // SAFETY: the offset is aligned and inside the object, whatever its layout.
        unsafe {
            win.as_ptr()
                .byte_add(self.module_offset() - abi::GROUP_BEFORE_MODULE)
                .cast::<Group>()
                .read()
        }
    }

    /// As `MPI_Type_get_contents`, but it lends the member types, where that call would copy each.
    ///
    /// # Safety
    /// `derived` must be a derived datatype, and the library one without large counts.
    pub unsafe fn type_arguments(
        &self,
        derived: Datatype,
        ints: &mut [c_int],
        addresses: &mut [Aint],
        types: &mut [Datatype],
    ) -> c_int {
        const CONTENTS: c_int = 1;
        let [ni, na, nt] = &mut [ints.len(), addresses.len(), types.len()].map(|len| len as c_int);
        let (i, a, t) = (ints.as_mut_ptr(), addresses.as_mut_ptr(), types.as_mut_ptr());
        let get = self.internals.functions.type_arguments;
        // SAFETY: the caller's promise. It checks the lengths.
        unsafe { get(derived, CONTENTS, ni, i, na, a, nt, t, &mut 0) }
    }

    /// Has `subscriber` decide the value of `key`, now and in each `MPI_Win_set_info`. If the
    /// application gave no value, it is offered an empty one.
    ///
    /// # Safety
    /// `win` must be a window that is being made, and `hints` what Open MPI passed with it.
    pub unsafe fn subscribe(
        &self,
        win: Win,
        hints: abi::Hints,
        key: &CStr,
        subscriber: InfoSubscriber,
    ) {
        const LONGEST_KEY_ON_4_1: usize = 26;
        if self.series > Series::V4_1 || key.count_bytes() <= LONGEST_KEY_ON_4_1 {
            // SAFETY: the caller's promise; Open MPI copies both strings.
            unsafe {
                // 4.1 reports the default that it is given here, and not the subscriber's answer to it.
                let default = match self.series {
                    Series::V4_1 => subscriber(win, key.as_ptr(), c"".as_ptr()),
                    _ => ptr::null(),
                };
                let default =
                    if default.is_null() { c"" } else { CStr::from_ptr(default) }.to_owned();
                (self.internals.functions.subscribe)(
                    win,
                    key.as_ptr(),
                    default.as_ptr(),
                    subscriber,
                )
            };
            return;
        }
        // 4.1 would cut such a key short, in place. It reports the user's own value back unasked.
        type Get = unsafe extern "C" fn(abi::Hints, Text, c_int, *mut u8, *mut c_int) -> c_int;
        static GET: OnceLock<Option<Get>> = OnceLock::new();
        let (mut value, mut found) = ([0u8; 64], 0);
        // SAFETY: that is 4.1's declaration, and it writes at most one byte more than it is told.
        unsafe {
            if let Some(get) =
                GET.get_or_init(|| self.function("opal_info_get").ok()).filter(|_| !hints.is_null())
            {
                get(hints, key.as_ptr(), value.len() as c_int - 1, value.as_mut_ptr(), &mut found);
            }
            if found != 0 {
                subscriber(win, key.as_ptr(), value.as_ptr().cast());
            }
        }
    }

    /// Keeps a group, and so its address, from being reused until `MPI_Group_free`. False if it cannot.
    ///
    /// # Safety
    /// `group` must be a group that is not predefined.
    pub unsafe fn retain_group(&self, group: Group) -> bool {
        if self.internals.has_plain_objects {
            // SAFETY: a group starts with an object, and this is its layout.
            unsafe { &*group.as_ptr().cast::<Object>() }.references.fetch_add(1, Relaxed);
        }
        self.internals.has_plain_objects
    }
}
