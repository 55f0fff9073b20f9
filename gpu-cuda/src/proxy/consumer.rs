//! Carries out the descriptors that kernels write to the ring.

use std::{ptr, sync::atomic::Ordering::Release};

use bytemuck::{Pod, Zeroable};
use osc_rdma::{
    Call, CallOptions, Error, MAX_COUNTERS, Result, Target, Window,
    layout::{Buffer, Layout},
    memory::DeviceError,
    reduce::{Element, Op},
};

use super::{Ring, SLOTS};

const PUT: u8 = 0;
const GET: u8 = 1;
const ACCUMULATE: u8 = 2;
const FETCH: u8 = 3;
const FLUSH_LOCAL: u8 = 4;
const FLUSH: u8 = 5;
const NO_COUNTER: i64 = -1;

const ELEMENTS: [Element; 6] =
    [Element::I32, Element::U32, Element::I64, Element::U64, Element::F32, Element::F64];
const OPS: [Op; 8] =
    [Op::Sum, Op::Prod, Op::Min, Op::Max, Op::BitAnd, Op::BitOr, Op::BitXor, Op::Replace];

/// So many operations may be under way. That bounds the engine's queues too.
const MAX_UNFLUSHED: usize = 4 * SLOTS;

/// A turn ends after so many descriptors, so that a flood cannot keep counters and replies waiting.
const PER_TURN: u64 = 1024;

/// `descriptor` of `include/rsrdma_device.cuh`, after its sequence number.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Descriptor {
    kind: u8,
    op: u8,
    element: u8,
    is_inline: u8,
    rank: i32,
    displacement: i64,
    bytes: u64,
    buffer: u64,
    counter: i64,
    value: [u64; 2],
}

pub(super) struct Consumer {
    next_ticket: u64,
    /// The inline operand of each operation that may not be locally complete. It never grows.
    values: Vec<[u64; 2]>,
    /// What the ring's counters hold.
    pub(super) counters: [u64; MAX_COUNTERS],
    /// The first error that no host call has reported.
    pub(super) error: Option<Error>,
}

impl Consumer {
    pub(super) fn new() -> Self {
        let values = Vec::with_capacity(MAX_UNFLUSHED);
        Self { next_ticket: 0, values, counters: [0; _], error: None }
    }

    pub(super) fn note(&mut self, outcome: Result<()>) {
        self.error = self.error.take().or(outcome.err());
    }

    /// Carries out what is in the ring now.
    pub(super) fn drain(&mut self, ring: &Ring, window: &Window) {
        let end = self.next_ticket + SLOTS as u64;
        while self.next_ticket < end && self.consume(ring, window) {}
    }

    /// Carries out some descriptors, and returns whether there were any. Their flushes share one.
    pub(super) fn consume(&mut self, ring: &Ring, window: &Window) -> bool {
        let (first, mut flush) = (self.next_ticket, None);
        while self.next_ticket < first + PER_TURN
            && let Some(words) = ring.read(self.next_ticket)
        {
            self.next_ticket += 1;
            match bytemuck::cast::<_, Descriptor>(words) {
                Descriptor { kind: kind @ (FLUSH_LOCAL | FLUSH), .. } => {
                    flush = flush.max(Some(kind))
                }
                operation => {
                    let outcome = self.issue(window, operation);
                    self.note(outcome);
                }
            }
        }
        if self.next_ticket == first {
            return false;
        }
        ring.consume_up_to(self.next_ticket);
        if let Some(kind) = flush {
            self.note(if kind == FLUSH { window.flush_all() } else { window.flush_local_all() });
            self.values.clear();
            ring.locally_complete.0.store(self.next_ticket, Release);
            if kind == FLUSH {
                ring.complete.0.store(self.next_ticket, Release);
            }
        }
        true
    }

    fn issue(&mut self, window: &Window, descriptor: Descriptor) -> Result<()> {
        let Descriptor { kind, is_inline, rank, displacement, bytes, counter, .. } = descriptor;
        if self.values.len() == MAX_UNFLUSHED {
            self.note(window.flush_local_all());
            self.values.clear();
        }
        let value = self.values.as_mut_ptr().wrapping_add(self.values.len()).cast();
        self.values.push(descriptor.value);

        let refusal = |why: &str| Error::from(DeviceError(format!("a kernel named {why}")));
        let element = ELEMENTS.get(usize::from(descriptor.element)).filter(|_| kind >= ACCUMULATE);
        let layout = element.map_or(Layout::bytes(), |&element| Layout::of(element));
        let count = bytes as usize / layout.size();
        let buffer = ptr::with_exposed_provenance_mut(descriptor.buffer as usize);
        let origin = Buffer { base: if is_inline != 0 { value } else { buffer }, count, layout };
        let result = Buffer { base: buffer, count, layout };
        let op = *OPS.get(usize::from(descriptor.op)).ok_or_else(|| refusal("an unknown op"))?;
        let call = match kind {
            _ if buffer.is_null() && count > 0 && (is_inline == 0 || kind == FETCH) => {
                return Err(refusal("a null buffer"));
            }
            PUT => Call::Put { origin },
            GET => Call::Get { result },
            ACCUMULATE => Call::Accumulate { origin, op },
            FETCH => Call::GetAccumulate { origin, result, op },
            _ => return Err(refusal("a buffer that is not in global memory")),
        };
        let options = CallOptions {
            notify: (counter != NO_COUNTER).then_some(counter as usize),
            is_request: true,
            has_host_buffers: buffer.is_null(),
        };
        let (rank, displacement) = (rank as usize, displacement as isize);
        // SAFETY: the kernel keeps its buffer until a flush, and `values` keeps its entry until then.
        unsafe { window.issue(call, Target { rank, displacement, count, layout }, options) }
    }

    /// Copies the window's counters to the ring, and returns whether any has changed.
    pub(super) fn copy_counters(&mut self, ring: &Ring, window: &Window) -> bool {
        let (counters, mut has_changed) = (window.counters(), false);
        for (index, (copied, in_ring)) in self.counters.iter_mut().zip(&ring.counters.0).enumerate()
        {
            let Ok(count) = counters.peek(index) else { break };
            if std::mem::replace(copied, count) != count {
                in_ring.store(count, Release);
                has_changed = true;
            }
        }
        has_changed
    }
}
