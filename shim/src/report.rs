//! The engine's counts, as a summary for the user.

use std::fmt::Write;

use osc_rdma::{PathStatistics, Statistics};

use crate::parameters::Settings;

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
            false => "use MPI_Win_allocate, or MPI_Alloc_mem with RSRDMA_SHAREABLE_ALLOC on",
        };
        advice.push(format!(
            "{private} operations went to windows on private memory (malloc, stack or static) of this \
             host; to make them plain loads and stores, {remedy}"
        ));
    }
    if !settings.btls.contains(&"sm") && statistics.path("ofi").operations >= BUSY {
        advice.push(
            "RSRDMA_BTLS leaves out sm, so even this host is reached through libfabric".into(),
        );
    }
    if retries >= BUSY && retries > messages / 10 {
        let remedy = match settings.ofi_queue_size {
            0 => {
                "targets are slower than this origin: use fewer and larger operations, or more targets"
            }
            _ => "raise RSRDMA_OFI_QUEUE_SIZE, or set it to 0",
        };
        advice.push(format!("queues were often full; {remedy}"));
    }
    if !settings.helper_thread && waited.as_secs() >= 1 {
        advice.push("with RSRDMA_HELPER_THREAD off, origins wait while a target computes".into());
    }
    advice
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
        assert!(queues.contains("RSRDMA_OFI_QUEUE_SIZE"));
    }
}
