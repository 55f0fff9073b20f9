//! What all transports promise, checked on this one.

use btl_sm::{Config, Heap, HeapConfig, SmDriver};
use osc_testkit::{Equipment, conformance};

/// Without `mapped`, the engine has no shared memory, so all its traffic takes the transport.
fn equipment(config: Config, mapped: bool) -> Equipment {
    let heap = Heap::new(HeapConfig::default());
    Equipment {
        drivers: vec![Box::new(SmDriver::new(heap.clone(), config))],
        shared_memory: mapped.then_some(heap as _),
        has_transfers: config.cma,
        has_atomics: false,
    }
}

conformance!(with_mappings_and_cma, |_rank: usize| equipment(Config { cma: true }, true));
conformance!(ring_alone, |_rank: usize| equipment(Config { cma: false }, false));
