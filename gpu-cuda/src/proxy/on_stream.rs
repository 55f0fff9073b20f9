//! Operations and waits that take their turn in one of the application's CUDA streams.
//!
//! The stream writes to pinned memory when it gets to one, and waits until the proxy writes back.

use std::{
    mem::ManuallyDrop,
    sync::{
        Arc, Mutex,
        atomic::{
            AtomicU64,
            Ordering::{Acquire, Release},
        },
    },
};

use osc_rdma::{
    Call, CallOptions, Result, Target, Window,
    layout::{Buffer, Layout},
    memory::{DeviceError, Span},
    reduce::Op,
};

use super::lock;
use crate::{
    driver::{Handle, call},
    gpu::Gpu,
};

const BLOCK_LEN: usize = 4096;
const GATE_LEN: usize = 64;

/// What a stream has done when it gets there.
pub enum StreamWork {
    /// Waits for one of this rank's counters.
    #[allow(missing_docs)]
    Wait { counter: usize, at_least: u64 },
    /// Puts or accumulates, and waits until the buffer is free.
    Write(Box<Write>),
}

/// A put, or with an `op` an accumulate, that outlives the call which described it.
pub struct Write {
    origin: (Span, usize, Layout),
    target: (usize, isize, usize, Layout),
    op: Option<Op>,
    counter: usize,
}

impl StreamWork {
    /// A put, or with an `op` an accumulate, which then raises the target's `counter`.
    pub fn write(origin: Buffer<'_>, target: Target<'_>, op: Option<Op>, counter: usize) -> Self {
        let origin = (Span::new(origin.base, 0), origin.count, origin.layout.clone());
        let target = (target.rank, target.displacement, target.count, target.layout.clone());
        Self::Write(Box::new(Write { origin, target, op, counter }))
    }
}

impl Write {
    /// # Safety
    /// The origin buffer must be valid.
    pub(super) unsafe fn carry_out(&self, window: &Window) -> Result<()> {
        let Self { origin: (base, count, ref layout), op, counter, .. } = *self;
        let origin = Buffer { base: base.start(), count, layout };
        let (rank, displacement, count, ref layout) = self.target;
        let call = op.map_or(Call::Put { origin }, |op| Call::Accumulate { origin, op });
        let options = CallOptions { notify: Some(counter), ..CallOptions::default() };
        // SAFETY: the caller's promise, and the flush.
        unsafe { window.issue(call, Target { rank, displacement, count, layout }, options) }?;
        window.flush_local(rank)
    }
}

/// Two words of pinned memory. Each holds the number of the last work that has got that far.
#[derive(Clone, Copy)]
struct Gate(Span);

impl Gate {
    fn word(&self, index: usize) -> &AtomicU64 {
        // SAFETY: a gate is aligned, and never freed.
        unsafe { AtomicU64::from_ptr(self.0.start().cast::<u64>().add(index)) }
    }

    fn reached(&self) -> &AtomicU64 {
        self.word(0)
    }

    fn opened(&self) -> &AtomicU64 {
        self.word(1)
    }
}

/// The gates that no work uses, and the last number. A stream may not yet have seen its gate open, so
/// gates are never freed, and numbers only grow.
static UNUSED: Mutex<(Vec<Gate>, u64)> = Mutex::new((Vec::new(), 0));

/// A gate, and a number that is higher than any in it.
fn take_gate(gpu: &Arc<Gpu>) -> Result<(u64, Gate)> {
    let (gates, last_number) = &mut *lock(&UNUSED);
    if gates.is_empty() {
        let block = ManuallyDrop::new(gpu.allocate_pinned_zeros(BLOCK_LEN)?).span();
        let starts = (0..BLOCK_LEN).step_by(GATE_LEN);
        gates.extend(starts.filter_map(|start| block.slice(start, GATE_LEN)).map(Gate));
    }
    *last_number += 1;
    Ok((*last_number, gates.pop().expect("a block has gates")))
}

#[derive(Default)]
pub(super) struct StreamQueue {
    queued: Vec<(u64, Gate, StreamWork)>,
}

impl StreamQueue {
    pub(super) fn is_empty(&self) -> bool {
        self.queued.is_empty()
    }

    /// Adds work, and returns the call that gives it its turn in `stream`. That call may wait for room in
    /// the driver's queue, so the proxy must be free to go on meanwhile.
    pub(super) fn add<'a>(
        &mut self,
        gpu: &'a Arc<Gpu>,
        stream: Handle,
        work: StreamWork,
    ) -> Result<(u64, impl FnOnce() -> Result<(), DeviceError> + use<'a>)> {
        const AT_LEAST: u32 = 0;
        let mut capture_status = 0;
        // SAFETY: the driver checks the stream, and writes only the answer.
        unsafe { call!(gpu.driver, cuStreamIsCapturing(stream, &mut capture_status)) }?;
        if capture_status != 0 {
            return Err(DeviceError("an operation cannot be captured in a graph".into()).into());
        }
        let (number, gate) = take_gate(gpu)?;
        self.queued.push((number, gate, work));
        // SAFETY: the driver checks the stream, and a gate is never freed.
        let enqueue = move || unsafe {
            let (reached, opened) = (gate.reached().as_ptr(), gate.opened().as_ptr());
            call!(gpu.driver, cuStreamWriteValue64_v2(stream, reached, number, 0))?;
            call!(gpu.driver, cuStreamWaitValue64_v2(stream, opened, number, AT_LEAST))
        };
        Ok((number, enqueue))
    }

    /// Drops work that its stream has refused.
    pub(super) fn withdraw(&mut self, number: u64) {
        self.queued.retain(|&(queued, ..)| queued != number);
    }

    /// Drops all work, since the GPU has failed.
    pub(super) fn clear(&mut self) {
        self.queued.clear();
    }

    /// Offers `try_finish` the work whose turn has come, and returns whether any has finished.
    pub(super) fn advance(&mut self, mut try_finish: impl FnMut(&StreamWork) -> bool) -> bool {
        let before = self.queued.len();
        self.queued.retain(|(number, gate, work)| {
            let is_over = gate.reached().load(Acquire) == *number && try_finish(work);
            if is_over {
                gate.opened().store(*number, Release);
                lock(&UNUSED).0.push(*gate);
            }
            !is_over
        });
        self.queued.len() < before
    }
}
