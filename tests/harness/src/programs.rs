//! The lists of programs that several test files run.

/// Gives a macro the names of the programs that run as they are, under the component and under the preloaded library.
#[macro_export]
macro_rules! with_common_programs {
    ($each:ident) => {
        $each!(
            active_target,
            atomicity,
            bad_calls,
            datatypes,
            dynamic,
            fortran,
            fortran_legacy,
            fortran_module,
            indexed,
            info_keys,
            short_windows,
            notified_access,
            operations,
            passive_target,
            requests,
            threads,
            windows,
        );
    };
}

/// The programs that `make test-fabrics` runs on every provider.
pub const FABRIC_PROGRAMS: &[&str] = &[
    "active_target",
    "atomicity",
    "bad_calls",
    "datatypes",
    "dynamic",
    "fabric_bulk",
    "indexed",
    "notified_access",
    "operations",
    "passive_target",
    "requests",
    "threads",
    "windows",
];
