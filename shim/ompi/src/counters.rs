//! The engine's counts as MPI_T performance variables.

use std::ffi::{c_int, c_void};

use osc_rdma::Statistics;
use rsrdma_shim::{fault::contain, process};

use crate::{
    abi::{self, Header, Reader},
    library::OpenMpi,
};

/// A [`Reader`] of one figure.
macro_rules! reader {
    ($type:ty, $figure:expr) => {{
        unsafe extern "C" fn read(_: *const c_void, value: *mut c_void, _: *mut c_void) -> c_int {
            let figure: fn(&Statistics) -> $type = $figure;
            let statistics = contain(|| Ok(process::statistics())).ok().flatten();
            // SAFETY: Open MPI passes a place of the type that was declared.
            unsafe {
                value.cast::<$type>().write_unaligned(figure(&statistics.unwrap_or_default()))
            };
            0
        }
        read
    }};
}

/// # Safety
/// As for [`OpenMpi::declare_parameter`].
pub unsafe fn declare(library: &OpenMpi, component: *const Header) {
    #[rustfmt::skip]
    let counters: [(&str, &str, Reader); 9] = [
        ("mapped_operations", "Operations done by loads and stores", reader!(u64, |s| s.path("mapped").operations)),
        ("mapped_bytes", "Bytes moved by loads and stores", reader!(u64, |s| s.path("mapped").bytes)),
        ("sm_operations", "Operations through the ring or cross-memory attach", reader!(u64, |s| s.path("sm").operations)),
        ("sm_bytes", "Bytes through the ring or cross-memory attach", reader!(u64, |s| s.path("sm").bytes)),
        ("ofi_operations", "Operations through libfabric", reader!(u64, |s| s.path("ofi").operations)),
        ("ofi_bytes", "Bytes through libfabric", reader!(u64, |s| s.path("ofi").bytes)),
        ("private_operations", "Operations that shareable memory would have made mapped", reader!(u64, |s| s.private_operations)),
        ("messages", "Messages sent, with replies", reader!(u64, |s| s.messages)),
        ("retries", "Messages and transfers put off for want of room", reader!(u64, |s| s.retries)),
    ];
    let count = (abi::PVAR_CLASS_COUNTER, abi::VAR_TYPE_UNSIGNED_LONG_LONG);
    let time = (abi::PVAR_CLASS_TIMER, abi::VAR_TYPE_DOUBLE);
    let waited: Reader = reader!(f64, |s| s.waited.as_secs_f64());
    // SAFETY: the caller's promise; each reader writes the type that is declared for it.
    unsafe {
        for (name, help, reader) in counters {
            library.declare_counter(component, (name, help), count, reader);
        }
        library.declare_counter(
            component,
            ("wait_seconds", "Time spent in long waits"),
            time,
            waited,
        );
    }
}
