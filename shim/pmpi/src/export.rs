//! Defines each of MPI's functions under both its names.
//!
//! `PMPI_` has the body, since Fortran's bindings and tools call that. `MPI_` goes there too, unless a tool that
//! comes after us in the search order has a function of that name, and would otherwise never see the call.

use std::{
    ffi::{CString, c_void},
    ptr::{self, NonNull},
    sync::atomic::{AtomicPtr, Ordering::Relaxed},
};

use rsrdma_abi::loader;
use rsrdma_shim::log;

use crate::face::preloaded;

/// The address of a function, which is found at its first use.
pub struct Lazy(AtomicPtr<c_void>);

impl Lazy {
    pub const fn new() -> Self {
        Self(AtomicPtr::new(ptr::null_mut()))
    }

    /// # Safety
    /// `F` must be the type of a pointer to the function that `find` gives.
    #[inline(always)]
    pub unsafe fn get<F>(&self, find: fn() -> *mut c_void) -> F {
        #[cold]
        #[inline(never)]
        fn fill(slot: &AtomicPtr<c_void>, find: fn() -> *mut c_void) -> *mut c_void {
            let found = find();
            slot.store(found, Relaxed);
            found
        }
        let address = Some(self.0.load(Relaxed)).filter(|address| !address.is_null());
        // SAFETY: the caller's promise.
        unsafe { std::mem::transmute_copy(&address.unwrap_or_else(|| fill(&self.0, find))) }
    }
}

/// The next function of this name in the search order, after ours.
pub fn next(name: &str) -> Option<NonNull<c_void>> {
    // SAFETY: it only looks the name up.
    NonNull::new(unsafe { libc::dlsym(libc::RTLD_NEXT, CString::new(name).ok()?.as_ptr()) })
}

/// That, unless it is the library's own.
pub fn tool(name: &str) -> Option<NonNull<c_void>> {
    let own = preloaded().library.symbols.address(name);
    let file = |function: NonNull<c_void>| loader::file_at(function.addr().get());
    next(name).filter(|&next| own.is_some_and(|own| file(own) != file(next)))
}

/// The library's own function.
pub fn original(name: &str) -> *mut c_void {
    preloaded().library.symbols.address(name).map_or_else(|| missing(name), NonNull::as_ptr)
}

pub fn missing(name: &str) -> ! {
    log::say(format_args!("the program has called {name}, which its MPI library does not have"));
    std::process::exit(1)
}

/// Defines functions, named without `MPI_`. A body may call the library's own, with any arguments, by the name in bars.
macro_rules! exports {
    ($($name:ident($($argument:ident: $type:ty),*) |$original:pat_param| $body:expr;)*) => {$(
        const _: () = {
            use $crate::export::{original, tool};

            type Function = unsafe extern "C" fn($($type),*) -> std::ffi::c_int;

            #[unsafe(export_name = concat!("PMPI_", stringify!($name)))]
            unsafe extern "C" fn profiled($($argument: $type),*) -> std::ffi::c_int {
                static ORIGINAL: $crate::export::Lazy = $crate::export::Lazy::new();
                // SAFETY: these are the function's parameters, and the program keeps MPI's rules.
                unsafe {
                    let $original = |$($argument),*| {
                        ORIGINAL.get::<Function>(|| original(concat!("PMPI_", stringify!($name))))($($argument),*)
                    };
                    $body
                }
            }

            #[unsafe(export_name = concat!("MPI_", stringify!($name)))]
            unsafe extern "C" fn plain($($argument: $type),*) -> std::ffi::c_int {
                static NEXT: $crate::export::Lazy = $crate::export::Lazy::new();
                let find = || tool(concat!("MPI_", stringify!($name))).map_or(profiled as *mut _, |tool| tool.as_ptr());
                // SAFETY: as above.
                unsafe { NEXT.get::<Function>(find)($($argument),*) }
            }
        };
    )*};
}
pub(crate) use exports;
