//! The functions that ours stand before.

use std::{
    ffi::{CStr, c_void},
    ptr::{self, NonNull},
    sync::atomic::{AtomicPtr, Ordering::Relaxed},
};

use rsrdma_abi::loader;

use crate::{boundary, say};

/// The next function of a name in the search order, which is found at its first use.
pub struct Next {
    name: &'static str,
    address: AtomicPtr<c_void>,
}

impl Next {
    /// The name ends in a zero byte.
    pub const fn new(name: &'static str) -> Self {
        Self { name, address: AtomicPtr::new(ptr::null_mut()) }
    }

    pub fn name(&self) -> &'static str {
        self.name.trim_end_matches('\0')
    }

    pub fn is_found(&self) -> bool {
        !self.address.load(Relaxed).is_null()
    }

    /// # Safety
    /// `F` must be the type of a pointer to the function.
    #[inline]
    pub unsafe fn get<F>(&self) -> F {
        if !self.is_found() {
            self.find();
        }
        // SAFETY: the caller's promise.
        unsafe { std::mem::transmute_copy(&self.address.load(Relaxed)) }
    }

    #[cold]
    fn find(&self) {
        let name = CStr::from_bytes_with_nul(self.name.as_bytes()).expect("it ends in a zero byte");
        // SAFETY: these only look the name up.
        let next = unsafe {
            // Without the version, x86-64 has condition variables of an older layout too.
            let is_versioned =
                cfg!(target_arch = "x86_64") && self.name.starts_with("pthread_cond_");
            let versioned = is_versioned
                .then(|| libc::dlvsym(libc::RTLD_NEXT, name.as_ptr(), c"GLIBC_2.3.2".as_ptr()));
            versioned
                .and_then(NonNull::new)
                .or_else(|| NonNull::new(libc::dlsym(libc::RTLD_NEXT, name.as_ptr())))
        };
        // Python loads libraries outside the search order.
        let found = next.or_else(|| boundary::unobserved(|| loader::find_definition(self.name())));
        let Some(found) = found else {
            say(format_args!(
                "rsrdma: the program has called {}, which none of its libraries has\n",
                self.name()
            ));
            std::process::exit(1)
        };
        self.address.store(found.as_ptr(), Relaxed);
    }
}

/// The [`Next`] of a name.
macro_rules! next {
    ($($part:expr),*) => {{
        static NEXT: $crate::next::Next = $crate::next::Next::new(concat!($($part,)* "\0"));
        &NEXT
    }};
}
pub(crate) use next;
