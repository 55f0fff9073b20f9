//! The engine's counts, as a summary for the user and as MPI_T performance variables.

use std::{
    ffi::{c_int, c_void},
    fmt::Write,
};

use osc_rdma::{PathStatistics, Statistics};

use crate::{
    fault::contain,
    ompi::{
        Library, Reader,
        abi::{self, Header},
    },
    parameters::Settings,
    process,
};

/// Fewer operations than this are not worth anybody's time.
const BUSY: u64 = 1000;

/// A few lines: what took which path, what it cost, and what would make it faster.
pub fn summary(statistics: &Statistics, settings: &Settings) -> String {
    let mut text = String::new();
    for PathStatistics { name, operations, bytes } in &statistics.paths {
        let _ = writeln!(text, "report: path {name}: {operations} operations, {bytes} bytes");
    }
    let Statistics { messages, retries, waited, .. } = statistics;
    let waited = waited.as_secs_f64();
    let _ = writeln!(text, "report: {messages} messages, {retries} retries, {waited:.3} s waiting");
    for advice in advice(statistics, settings) {
        let _ = writeln!(text, "advice: {advice}");
    }
    text
}

fn advice(statistics: &Statistics, settings: &Settings) -> Vec<String> {
    let Statistics { private_operations: private, messages, retries, waited, .. } = *statistics;
    let mut advice = Vec::new();
    if private >= BUSY {
        let remedy = match settings.shareable_alloc {
            true => {
                "take that memory from MPI_Alloc_mem or MPI_Win_allocate, or run with rsrdma exec --share-heap"
            }
            false => "use MPI_Win_allocate, or MPI_Alloc_mem with osc_rsrdma_shareable_alloc on",
        };
        advice.push(format!(
            "{private} operations went to windows on private memory (malloc, stack or static) of this \
             host; to make them plain loads and stores, {remedy}"
        ));
    }
    if !settings.btls.contains(&"sm") && path(statistics, "ofi").operations >= BUSY {
        advice.push(
            "osc_rsrdma_btls leaves out sm, so even this host is reached through libfabric".into(),
        );
    }
    if retries >= BUSY && retries > messages / 10 {
        let remedy = match settings.ofi_queue_size {
            0 => {
                "targets are slower than this origin: use fewer and larger operations, or more targets"
            }
            _ => "raise osc_rsrdma_ofi_queue_size, or set it to 0",
        };
        advice.push(format!("queues were often full; {remedy}"));
    }
    if !settings.helper_thread && waited.as_secs() >= 1 {
        advice
            .push("with osc_rsrdma_helper_thread off, origins wait while a target computes".into());
    }
    advice
}

fn path(statistics: &Statistics, name: &'static str) -> PathStatistics {
    let found = statistics.paths.iter().find(|path| path.name == name);
    found.copied().unwrap_or(PathStatistics { name, operations: 0, bytes: 0 })
}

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
/// As for [`Library::declare_parameter`].
pub unsafe fn declare_counters(library: &Library, component: *const Header) {
    #[rustfmt::skip]
    let counters: [(&str, &str, Reader); 9] = [
        ("mapped_operations", "Operations done by loads and stores", reader!(u64, |s| path(s, "mapped").operations)),
        ("mapped_bytes", "Bytes moved by loads and stores", reader!(u64, |s| path(s, "mapped").bytes)),
        ("sm_operations", "Operations through the ring or cross-memory attach", reader!(u64, |s| path(s, "sm").operations)),
        ("sm_bytes", "Bytes through the ring or cross-memory attach", reader!(u64, |s| path(s, "sm").bytes)),
        ("ofi_operations", "Operations through libfabric", reader!(u64, |s| path(s, "ofi").operations)),
        ("ofi_bytes", "Bytes through libfabric", reader!(u64, |s| path(s, "ofi").bytes)),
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn advice_follows_from_the_counts() {
        let mut settings = Settings::read(|_| None);
        let quiet = Statistics {
            private_operations: 5,
            messages: 1 << 20,
            retries: 2000,
            ..Statistics::default()
        };
        assert_eq!(advice(&quiet, &settings), [""; 0]);

        let busy = Statistics { private_operations: 5000, messages: 4000, ..quiet };
        settings.ofi_queue_size = 4;
        let [memory, queues] = &advice(&busy, &settings)[..] else {
            panic!("two pieces of advice")
        };
        assert!(memory.starts_with("5000 operations") && memory.contains("MPI_Alloc_mem"));
        assert!(queues.contains("osc_rsrdma_ofi_queue_size"));
    }
}
