//! Stands before functions of the C library that programs call very often, and that need no watching.
//!
//! A diverted system call takes ten times as long as one from our own code. NWChem reads its clock by `getrusage`.

use std::{
    ffi::c_long,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
};

use crate::{
    frames::{self, Owner},
    next::Next,
    pages::raw,
};

/// False while nothing is watched, and if another tool stands before one of them too.
static IS_ON: AtomicBool = AtomicBool::new(false);

type Function = unsafe extern "C" fn(usize, usize, usize) -> isize;

/// # Safety
/// The function must only make that system call, and these must be its arguments.
unsafe fn call(next: &Next, number: c_long, [a, b, c]: [usize; 3]) -> isize {
    match IS_ON.load(Relaxed).then(|| raw::system_call(number, [a, b, c])) {
        Some(answer @ 0..) => answer,
        // A call that has failed has done nothing. This one copes with a closed page, and sets `errno`.
        // SAFETY: the caller's promise. C lets a caller pass more than its callee takes.
        _ => unsafe { next.get::<Function>()(a, b, c) },
    }
}

macro_rules! shortcuts {
    ($($name:ident: $next:ident = $number:ident;)*) => {
        $(
            static $next: Next = Next::new(concat!(stringify!($name), "\0"));

            #[unsafe(no_mangle)]
            unsafe extern "C" fn $name(a: usize, b: usize, c: usize) -> isize {
                // SAFETY: the list pairs each function with its system call.
                unsafe { call(&$next, libc::$number, [a, b, c]) }
            }
        )*

        pub fn start() {
            // SAFETY: only the address is used.
            let is_libcs = |next: &&Next| frames::owner(unsafe { next.get() }) == Owner::System;
            IS_ON.store([$(&$next),*].iter().all(is_libcs), Relaxed);
        }
    };
}

shortcuts! {
    getrusage: GETRUSAGE = SYS_getrusage;
    sched_yield: SCHED_YIELD = SYS_sched_yield;
    lseek: LSEEK = SYS_lseek;
    lseek64: LSEEK64 = SYS_lseek;
}
