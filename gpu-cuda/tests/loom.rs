//! The ring's protocol under loom. The writers follow `enqueue` of `include/rsrdma_device.cuh`.

#[allow(dead_code)]
#[path = "../src/proxy/ring.rs"]
mod ring;

mod sync {
    pub use loom::sync::atomic::{AtomicU64, Ordering};
}

use std::array::from_fn;

use loom::{sync::Arc, thread};
use ring::{Line, Ring, Slot, WORDS};
use sync::{AtomicU64, Ordering::*};

type OneSlot = Ring<0, 1>;

fn enqueue(ring: &OneSlot, tickets: &AtomicU64, value: u64) {
    let ticket = tickets.fetch_add(1, Relaxed);
    while ring.consumed.0.load(Acquire) < ticket {
        thread::yield_now();
    }
    // The first and the last word stand for all.
    for word in [0, WORDS - 1] {
        ring.slots[0].descriptor[word].store(value, Relaxed);
    }
    ring.slots[0].sequence.store(ticket + 1, Release);
}

#[test]
fn a_full_ring_loses_and_tears_nothing() {
    let mut model = loom::model::Builder::new();
    model.preemption_bound = Some(3);
    model.check(|| {
        let zero = || AtomicU64::new(0);
        let ring = OneSlot {
            consumed: Line(zero()),
            locally_complete: Line(zero()),
            complete: Line(zero()),
            counters: Line([]),
            slots: [Slot { sequence: zero(), descriptor: from_fn(|_| zero()) }],
        };
        let shared = Arc::new((ring, zero()));
        enqueue(&shared.0, &shared.1, 1);
        let theirs = shared.clone();
        let writer =
            thread::spawn(move || (2..=3).for_each(|value| enqueue(&theirs.0, &theirs.1, value)));
        for ticket in 0..3 {
            let words = loop {
                match shared.0.read(ticket) {
                    Some(words) => break words,
                    None => thread::yield_now(),
                }
            };
            assert_eq!([words[0], words[WORDS - 1]], [ticket + 1; 2]);
            shared.0.consume_up_to(ticket + 1);
        }
        writer.join().unwrap();
    });
}
