//! The macros that Open MPI's constants and functions are declared with.

/// Declares `int` constants whose names in C start with a prefix.
macro_rules! constants {
    ($prefix:literal: $($name:ident = $value:expr,)*) => {
        $(pub const $name: std::ffi::c_int = $value;)*

        /// Every constant by its name in C, to be checked against the real headers.
        pub const CONSTANTS: &[(&str, std::ffi::c_int)] =
            &[$((concat!($prefix, stringify!($name)), $name)),*];
    };
}

/// Declares a table of C functions that return `int`, each with the name of its symbol.
macro_rules! functions {
    ($(#[$doc:meta])* $table:ident { $($field:ident = $symbol:ident($($argument:ty),*);)* }) => {
        $(#[$doc])*
        pub struct $table {
            $(pub $field: unsafe extern "C" fn($($argument),*) -> std::ffi::c_int,)*
        }

        impl $table {
            pub(super) fn resolve(from: super::library::Symbols) -> Result<Self, super::Unsupported> {
                // SAFETY: each field's type is the C declaration of its symbol.
                Ok(unsafe { Self { $($field: from.function(stringify!($symbol))?,)* } })
            }
        }
    };
}
