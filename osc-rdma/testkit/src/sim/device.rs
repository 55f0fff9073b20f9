//! A simulated accelerator.
//!
//! The addresses of its memory are mapped without any access, so a touch by the CPU ends the test with
//! `SIGSEGV`. The bytes lie in a second range, which only its streams and the tests know of. A stream reads
//! an operation's operands some polls after it was submitted, and reports the outcome later still.

use std::{
    collections::VecDeque,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
};

use fastrand::Rng;
use memmap2::{MmapMut, MmapRaw};
use osc_rdma::{
    cpu::{self, Guarded},
    layout::{Buffer, Layout},
    memory::{Action, Device, DeviceError, Operand, Operation, Span, Stream},
    range_lock::RangeLocks,
};

use super::{pick, scheduler::record};

/// The bytes of memory, and so the distance from an address to its byte.
const CAPACITY: usize = 128 << 20;
const ALIGNMENT: usize = 16;

struct State {
    rng: Rng,
    allocated: usize,
    applied: usize,
    is_failing: bool,
}

/// The device of one rank.
#[derive(Clone)]
pub struct SimDevice {
    mapping: Arc<MmapRaw>,
    state: Arc<Mutex<State>>,
}

impl SimDevice {
    pub(crate) fn new(seed: u64) -> Self {
        let mapping = MmapRaw::from(MmapMut::map_anon(2 * CAPACITY).unwrap());
        // SAFETY: it is the first half of a new mapping.
        let outcome =
            unsafe { libc::mprotect(mapping.as_mut_ptr().cast(), CAPACITY, libc::PROT_NONE) };
        assert_eq!(outcome, 0, "cannot protect the device's addresses");
        let state =
            State { rng: Rng::with_seed(seed), allocated: 0, applied: 0, is_failing: false };
        Self { mapping: mapping.into(), state: Arc::new(state.into()) }
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Device memory that holds `bytes`, and lives as long as the device.
    pub fn upload(&self, bytes: &[u8]) -> Span {
        let mut state = self.lock();
        let span =
            Span::new(self.mapping.as_mut_ptr(), CAPACITY).slice(state.allocated, bytes.len());
        let span = span.expect("the device has room");
        state.allocated += (bytes.len() + 1).next_multiple_of(ALIGNMENT);
        // SAFETY: these bytes of the second range are new.
        unsafe { self.view(span).start().copy_from(bytes.as_ptr(), bytes.len()) };
        span
    }

    /// Where a test may touch the bytes of `span`. For host memory that is `span` itself.
    pub fn view(&self, span: Span) -> Span {
        let distance = if self.owns(span.start()) { CAPACITY } else { 0 };
        Span::new(span.start().wrapping_add(distance), span.len())
    }

    /// How many operations it has applied.
    pub fn applied(&self) -> usize {
        self.lock().applied
    }

    /// Says whether operations fail from now on, instead of being applied.
    pub fn set_failing(&self, is_failing: bool) {
        self.lock().is_failing = is_failing;
    }

    /// A number of polls: usually few, and now and then enough for a round trip.
    fn delay(&self) -> u16 {
        let rng = &mut self.lock().rng;
        let most = *pick(rng, &[0, 0, 3, 3, 3, 10, 10, 200]);
        rng.u16(..=most)
    }
}

impl Device for SimDevice {
    fn owns(&self, address: *const u8) -> bool {
        address.addr().wrapping_sub(self.mapping.as_ptr().addr()) < CAPACITY
    }

    fn open_stream(&self) -> Result<Box<dyn Stream>, DeviceError> {
        let (queue, outcome) = Default::default();
        Ok(Box::new(SimStream { device: self.clone(), queue, outcome, delay: self.delay() }))
    }
}

/// An operation in a stream. Its target is in the second range.
struct Queued {
    action: Action,
    origin: Span,
    compare: Span,
    result: Span,
    base: Span,
    count: usize,
    layout: Layout,
    position: usize,
}

impl Queued {
    /// # Safety
    /// As for [`Stream::submit`].
    unsafe fn apply(self, memory_start: *const u8) {
        let Self { action, origin, compare, result, count, position, .. } = self;
        let (len, locks) = (origin.len(), &RangeLocks::default());
        let run = |span: Span| Buffer::bytes(span.start(), len).at(0);
        let target = Buffer { base: self.base.start(), count, layout: &self.layout }.at(position);
        // SAFETY: the caller's promise. The target of a compare-and-swap is a run.
        unsafe {
            match action {
                Action::Put => cpu::copy(target, run(origin), len),
                Action::Get => cpu::copy(run(result), target, len),
                Action::Accumulate(reduction) | Action::GetAccumulate(reduction) => {
                    let target = Guarded { cursor: target, window_start: memory_start, locks };
                    cpu::accumulate(
                        target,
                        run(origin),
                        action.fetches().then(|| run(result)),
                        len,
                        reduction,
                    );
                }
                Action::CompareSwap(_) => {
                    let [at, origin, compare, result] =
                        [self.base, origin, compare, result].map(Span::start);
                    cpu::compare_and_swap(at, 0, locks, origin, compare, result, len);
                }
            }
        }
    }
}

struct SimStream {
    device: SimDevice,
    queue: VecDeque<Queued>,
    /// That of the oldest operation, once it is over.
    outcome: Option<Result<(), DeviceError>>,
    /// The polls until the next operation is applied, or the outcome is reported.
    delay: u16,
}

// SAFETY: an operation is applied by a poll before the one that reports it, or by that one.
unsafe impl Stream for SimStream {
    unsafe fn submit(&mut self, operation: Operation<'_>, target: Operand<'_>) {
        let Operation { action, origin, compare, result, len } = operation;
        let (Operand::Run(origin), Operand::Run(result)) = (origin, result) else {
            panic!("a stream was given scattered host memory")
        };
        let (buffer, position) = match target {
            Operand::Run(start) => (Buffer::bytes(start, len), 0),
            Operand::Scattered { buffer, position } => (buffer, position),
        };
        for (offset, len) in buffer.layout.blocks(buffer.count, position, len) {
            let ends = [offset, offset + len as isize - 1].map(|offset| buffer.address(offset));
            assert!(
                ends.iter().all(|&end| self.device.owns(end)),
                "a stream's target is not its device's"
            );
        }
        let [origin, compare, result] =
            [origin, compare.cast_mut(), result].map(|start| Span::new(start, len));
        let base = Span::new(buffer.base.wrapping_add(CAPACITY), 0);
        let (count, layout) = (buffer.count, buffer.layout.clone());
        self.queue.push_back(Queued {
            action,
            origin,
            compare,
            result,
            base,
            count,
            layout,
            position,
        });
    }

    fn poll(&mut self) -> Option<Result<(), DeviceError>> {
        while self.delay == 0 {
            if let Some(outcome) = self.outcome.take() {
                self.delay = self.device.delay();
                return Some(outcome);
            }
            let oldest = self.queue.pop_front()?;
            record("device operation", oldest.origin.len());
            self.delay = self.device.delay();
            let mut state = self.device.lock();
            self.outcome = Some(if state.is_failing {
                Err(DeviceError("a simulated device fault".into()))
            } else {
                state.applied += 1;
                // SAFETY: its submitter's promise, since its outcome has not been polled.
                unsafe { oldest.apply(self.device.mapping.as_ptr()) };
                Ok(())
            });
        }
        self.delay -= u16::from(self.outcome.is_some() || !self.queue.is_empty());
        None
    }
}
