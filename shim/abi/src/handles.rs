//! The types of MPI's arguments, in the one form that fits every ABI.

#![allow(missing_docs, reason = "these are MPI's names")]

use std::ffi::c_int;

// A library with 32-bit handles reads and writes the first half of ours.
const _: () = assert!(cfg!(target_endian = "little") && size_of::<usize>() == 8);

macro_rules! handles {
    ($($name:ident)*) => {$(
        /// A handle as a word. One that a program has passed goes through [`Abi::handle`](crate::Abi::handle) first.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[repr(transparent)]
        pub struct $name(pub usize);

        impl $name {
            /// Room for a call's result. It is not MPI's null handle.
            pub const UNSET: Self = Self(0);

            /// The object of a library whose handles are pointers.
            #[inline(always)]
            pub fn as_ptr(self) -> *mut std::ffi::c_void {
                std::ptr::with_exposed_provenance_mut(self.0)
            }
        }
    )*};
}
handles!(Comm Datatype Errhandler Group Info Op Request Win);

pub type Aint = isize;
pub type Count = i64;

/// Room for any library's `MPI_Status`.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C, align(8))]
pub struct Status([c_int; 8]);
