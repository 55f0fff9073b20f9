//! Carries out the descriptors that kernels write to the ring.
//!
//! It never calls the driver, not even to look a buffer up: that could wait for the kernel that waits for it.

use std::{
    ptr,
    sync::{Arc, atomic::Ordering::Release},
};

use bytemuck::{Pod, Zeroable};
use osc_rdma::{
    Call, CallOptions, Error, MAX_COUNTERS, Result, Target, Window,
    layout::{Buffer, Layout},
    memory::{DeviceError, OnDevice, Span},
    reduce::{Element, Op},
};

use super::{Ring, SLOTS, Service};
use crate::{gpu::Gpu, gpus::Gpus, sync::lock};

// `kind` of `include/rsrdma_device.cuh`.
const PUT: u8 = 0;
const GET: u8 = 1;
const ACCUMULATE: u8 = 2;
const FETCH: u8 = 3;
const SWAP: u8 = 4;
const STREAM_CALL: u8 = 5;
const FLUSH_LOCAL: u8 = 6;
const FLUSH: u8 = 7;
const BAD_INDEX: u8 = 9;

// `source` of the header.
const IN_BUFFER: u8 = 0;
const IN_PAYLOAD: u8 = 2;

const NO_COUNTER: i64 = -1;

const ELEMENTS: [Element; 8] = {
    use Element::*;
    [I32, U32, I64, U64, F32, F64, F16, BF16]
};
const OPS: [Op; 8] =
    [Op::Sum, Op::Prod, Op::Min, Op::Max, Op::BitAnd, Op::BitOr, Op::BitXor, Op::Replace];

/// The payloads follow the ring. One that is longer than a slot's takes the tickets of further slots.
const SLOT_PAYLOAD: usize = 256;
pub(super) const MAX_PAYLOAD: usize = 64 << 10;
pub(super) const PAYLOADS_LEN: usize = SLOTS * SLOT_PAYLOAD + MAX_PAYLOAD;

/// So many operations and bytes may be under way. That bounds the engine's queues and its pinned memory.
const MAX_UNFLUSHED: usize = 4 * SLOTS;
const MAX_UNFLUSHED_LEN: usize = 4 << 20;

/// A turn ends after so many descriptors, so that a flood cannot keep counters and replies waiting.
const PER_TURN: u64 = 1024;

/// `descriptor` of `include/rsrdma_device.cuh`, after its sequence number.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Descriptor {
    kind: u8,
    op: u8,
    element: u8,
    source: u8,
    rank: i32,
    displacement: i64,
    bytes: u64,
    buffer: u64,
    counter: i64,
    value: [u64; 2],
}

pub(super) struct Consumer {
    gpus: Arc<Gpus>,
    /// The one on which the kernels run.
    gpu: Arc<Gpu>,
    next_ticket: u64,
    /// How many operations may not be locally complete, and their bytes.
    unflushed: (usize, usize),
    /// The operands of those that came through the ring. It never grows.
    operands: Vec<u8>,
    /// What the ring's counters hold.
    counters: [u64; MAX_COUNTERS],
    /// The first error that no host call has reported.
    pub(super) error: Option<Error>,
}

impl Consumer {
    pub(super) fn new(gpus: Arc<Gpus>, gpu: Arc<Gpu>) -> Self {
        let operands = Vec::with_capacity(MAX_UNFLUSHED_LEN);
        Self {
            gpus,
            gpu,
            next_ticket: 0,
            unflushed: (0, 0),
            operands,
            counters: [0; _],
            error: None,
        }
    }

    pub(super) fn note(&mut self, outcome: Result<()>) {
        self.error = self.error.take().or(outcome.err());
    }

    /// Carries out what is in the ring now.
    pub(super) fn drain(&mut self, service: &Service) {
        let end = self.next_ticket + SLOTS as u64;
        while self.next_ticket < end && self.consume(service) {}
    }

    /// Carries out some descriptors, and returns whether there were any. Their flushes share one.
    pub(super) fn consume(&mut self, service: &Service) -> bool {
        let (ring, first, mut flush) = (service.ring(), self.next_ticket, None);
        while self.next_ticket < first + PER_TURN
            && let Some(words) = ring.read(self.next_ticket)
        {
            let descriptor: Descriptor = bytemuck::cast(words);
            let payload = self.payload(service, &descriptor);
            self.next_ticket +=
                payload.map_or(1, |bytes| bytes.len().div_ceil(SLOT_PAYLOAD)) as u64;
            let outcome = match descriptor.kind {
                FLUSH_LOCAL | FLUSH => {
                    flush = flush.max(Some(descriptor.kind));
                    continue;
                }
                STREAM_CALL => self.issue_for_stream(service, descriptor.value[0], payload),
                BAD_INDEX => Err(Error::NoSuchRow {
                    position: descriptor.bytes as usize,
                    index: descriptor.displacement,
                    rows: descriptor.value[0],
                }),
                _ => self.issue(service.window(), descriptor, payload),
            };
            self.note(outcome);
        }
        if self.next_ticket == first {
            return false;
        }
        ring.consume_up_to(self.next_ticket);
        if let Some(kind) = flush {
            self.flush(service.window(), kind);
            ring.locally_complete.0.store(self.next_ticket, Release);
            if kind == FLUSH {
                ring.complete.0.store(self.next_ticket, Release);
            }
        }
        true
    }

    /// The data that came with the next descriptor. It lasts until that is consumed.
    fn payload<'a>(&self, service: &'a Service, descriptor: &Descriptor) -> Option<&'a [u8]> {
        let len = descriptor.bytes as usize;
        let has_payload = descriptor.source == IN_PAYLOAD && (1..=MAX_PAYLOAD).contains(&len);
        let start =
            service.payloads().wrapping_add(self.next_ticket as usize % SLOTS * SLOT_PAYLOAD);
        // SAFETY: it lies within the payloads, and no thread writes it while its tickets are not consumed.
        has_payload.then(|| unsafe { std::slice::from_raw_parts(start, len) })
    }

    fn flush(&mut self, window: &Window, kind: u8) {
        self.note(if kind == FLUSH { window.flush_all() } else { window.flush_local_all() });
        self.unflushed = (0, 0);
        self.operands.clear();
    }

    /// Makes room for an operation of `len` bytes, and gives a copy of its `operands` that lasts until a flush.
    fn admit(&mut self, window: &Window, len: usize, operands: &[u8]) -> *mut u8 {
        let len = len.max(operands.len()).min(MAX_UNFLUSHED_LEN);
        if self.unflushed.0 == MAX_UNFLUSHED || self.unflushed.1 + len > MAX_UNFLUSHED_LEN {
            self.flush(window, FLUSH_LOCAL);
        }
        self.unflushed = (self.unflushed.0 + 1, self.unflushed.1 + len);
        let start = self.operands.len();
        self.operands.extend_from_slice(operands);
        self.operands.as_mut_ptr().wrapping_add(start)
    }

    fn issue_for_stream(
        &mut self,
        service: &Service,
        key: u64,
        payload: Option<&[u8]>,
    ) -> Result<()> {
        let (mut calls, key) = (lock(&service.stream_calls), key as usize);
        let (call, is_captured) = calls.get(key).ok_or_else(|| refusal("an unknown call"))?.clone();
        if !is_captured {
            calls.remove(key);
        }
        drop(calls);
        let copy = self.admit(service.window(), call.len(), payload.unwrap_or_default());
        // SAFETY: without a payload, the stream waits for a flush and the application keeps its buffer.
        unsafe { call.issue(service.window(), payload.map(|_| copy)) }
    }

    fn issue(
        &mut self,
        window: &Window,
        descriptor: Descriptor,
        payload: Option<&[u8]>,
    ) -> Result<()> {
        let Descriptor { kind, source, rank, displacement, bytes, counter, .. } = descriptor;
        let operands = payload.unwrap_or(bytemuck::bytes_of(&descriptor.value));
        let copy = self.admit(window, bytes as usize, operands);

        let element = ELEMENTS.get(usize::from(descriptor.element)).filter(|_| kind >= ACCUMULATE);
        // MPI compares only integers, so reals are swapped as their bits.
        let as_bits = |&real: &Element| real.as_unsigned().filter(|_| kind == SWAP).unwrap_or(real);
        let layout = element.map(as_bits).map_or(Layout::bytes(), Layout::of);
        let count = bytes as usize / layout.size();
        let buffer = ptr::with_exposed_provenance_mut(descriptor.buffer as usize);
        let origin =
            Buffer { base: if source == IN_BUFFER { buffer } else { copy }, count, layout };
        let result = Buffer { base: buffer, count, layout };
        let op = *OPS.get(usize::from(descriptor.op)).ok_or_else(|| refusal("an unknown op"))?;
        let call = match kind {
            PUT => Call::Put { origin },
            GET => Call::Get { result },
            ACCUMULATE => Call::Accumulate { origin, op },
            FETCH => Call::GetAccumulate { origin, result, op },
            SWAP => {
                let compare = copy.wrapping_add(size_of::<u64>());
                Call::CompareSwap { origin: copy, compare, result: buffer }
            }
            _ => return Err(refusal("a buffer that is null or not in global memory")),
        };
        // Whatever memory a kernel can reach, ours can too.
        if source == IN_BUFFER || kind != PUT && kind != ACCUMULATE {
            self.gpus.note(|| Span::new(buffer, bytes.min(1 << 40) as usize), &self.gpu);
        }
        let on_device = Some(OnDevice {
            origin: kind != GET && source == IN_BUFFER,
            compare: false,
            result: matches!(kind, GET | FETCH | SWAP),
        });
        let notify = (counter != NO_COUNTER).then_some(counter as usize);
        let (rank, displacement) = (rank as usize, displacement as isize);
        let options = CallOptions { notify, is_request: true, on_device };
        // SAFETY: the kernel keeps its buffer until a flush, and `operands` keeps the copy until then.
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

fn refusal(why: &str) -> Error {
    DeviceError(format!("a kernel named {why}")).into()
}
