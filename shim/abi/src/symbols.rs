//! The symbols of a loaded library, and tables of its functions.

use std::{
    ffi::{CStr, CString, c_int, c_void},
    ptr::NonNull,
};

/// The library lacks a symbol that we need.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("this MPI library is not supported: it has no symbol {0}")]
pub struct MissingSymbol(pub String);

/// The symbols of a library and of those that it needs. It stays loaded.
#[derive(Clone, Copy)]
pub struct Symbols(NonNull<c_void>);

// SAFETY: the dynamic loader's handles may be used from any thread, and this one is never closed.
unsafe impl Send for Symbols {}
// SAFETY: as for `Send`.
unsafe impl Sync for Symbols {}

impl Symbols {
    /// Those that the program itself would be bound to: its own, a preloaded library's, and then the others'.
    pub fn global() -> Self {
        // SAFETY: this loads nothing.
        let program = unsafe { libc::dlopen(std::ptr::null(), libc::RTLD_LAZY) };
        Self(NonNull::new(program).expect("the program is loaded"))
    }

    /// Those of a library that is loaded already.
    pub fn of_loaded(name: &CStr) -> Option<Self> {
        // SAFETY: this loads nothing.
        unsafe { Self::load(name, libc::RTLD_NOLOAD) }
    }

    /// Loads a library, with these further flags of `dlopen`.
    ///
    /// # Safety
    /// Its initialisers run.
    pub unsafe fn load(name: &CStr, flags: c_int) -> Option<Self> {
        // SAFETY: the caller's promise.
        NonNull::new(unsafe { libc::dlopen(name.as_ptr(), libc::RTLD_LAZY | flags) }).map(Self)
    }

    /// Looks in the library alone. The global scope may have another function of that name: a tool's, ours,
    /// or that of another ABI.
    pub fn address(self, name: &str) -> Option<NonNull<c_void>> {
        find(self.0.as_ptr(), name)
    }

    /// The function at that [`address`](Self::address).
    ///
    /// # Safety
    /// `F` must be a pointer to a function that is declared as `name` is.
    pub unsafe fn function<F: Copy>(self, name: &str) -> Result<F, MissingSymbol> {
        const { assert!(size_of::<F>() == size_of::<*mut c_void>()) };
        let address = self.address(name).ok_or_else(|| MissingSymbol(name.into()))?;
        // SAFETY: the caller's promise.
        Ok(unsafe { std::mem::transmute_copy(&address) })
    }

    /// Looks in the global scope first: an executable holds its own copy of each object that it names,
    /// and then the library's is dead. Python loads the library outside that scope.
    pub fn object(self, name: &str) -> Result<NonNull<c_void>, MissingSymbol> {
        (find(libc::RTLD_DEFAULT, name).or_else(|| self.address(name)))
            .ok_or_else(|| MissingSymbol(name.into()))
    }
}

fn find(scope: *mut c_void, name: &str) -> Option<NonNull<c_void>> {
    let name = CString::new(name).ok()?;
    // SAFETY: `scope` is `RTLD_DEFAULT` or an open handle.
    NonNull::new(unsafe { libc::dlsym(scope, name.as_ptr()) })
}

/// Declares a table of C functions that return `int`, each with the name of its symbol.
#[macro_export]
macro_rules! functions {
    ($(#[$doc:meta])* $table:ident { $($field:ident = $symbol:ident($($argument:ty),*);)* }) => {
        $(#[$doc])*
        #[allow(missing_docs, reason = "these are the library's functions")]
        pub struct $table {
            $(pub $field: unsafe extern "C" fn($($argument),*) -> std::ffi::c_int,)*
        }

        impl $table {
            /// Finds them all.
            pub fn resolve(from: $crate::Symbols) -> Result<Self, $crate::MissingSymbol> {
                // SAFETY: each field's type is the C declaration of its symbol.
                Ok(unsafe { Self { $($field: from.function(stringify!($symbol))?,)* } })
            }
        }
    };
}
