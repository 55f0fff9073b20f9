//! A simulated accelerator.
//!
//! The addresses of its memory are mapped without any access, so a touch by the CPU ends the test with
//! `SIGSEGV`. The bytes lie in a second range, which only its streams and the tests know of. A stream reads
//! an operation's operands some polls after it was submitted, and reports the outcome later still.
//! Other ranks of the host can map three quarters of the memory, and then apply all but narrow accumulates.

use std::{
    collections::VecDeque,
    sync::{Arc, LazyLock, Mutex, MutexGuard, PoisonError},
};

use fastrand::Rng;
use memmap2::{MmapMut, MmapRaw};
use osc_rdma::{
    layout::{Buffer, Layout},
    memory::{
        self, Action, Allocation, Device, DeviceError, DeviceShare, Issuer, KnownHost, MemoryKind,
        Operand, Operation, Span, Stream,
    },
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
    resets: u64,
    /// Whether its memory can be mapped, unless that is left to chance.
    shares: Option<bool>,
    /// The memory of other devices that it has mapped, and the pinned memory.
    attached: Vec<Span>,
    pinned: Vec<Span>,
}

fn covers(spans: &[Span], address: *const u8) -> bool {
    spans.iter().any(|span| address.addr().wrapping_sub(span.start().addr()) < span.len())
}

/// The device of one rank.
#[derive(Clone)]
pub struct SimDevice {
    mapping: Arc<MmapRaw>,
    state: Arc<Mutex<State>>,
    /// It stays empty.
    known_host: Arc<KnownHost>,
}

impl SimDevice {
    pub(crate) fn new(seed: u64) -> Self {
        let mapping = MmapRaw::from(MmapMut::map_anon(2 * CAPACITY).unwrap());
        // SAFETY: it is the first half of a new mapping.
        let outcome =
            unsafe { libc::mprotect(mapping.as_mut_ptr().cast(), CAPACITY, libc::PROT_NONE) };
        assert_eq!(outcome, 0, "cannot protect the device's addresses");
        let state = State {
            rng: Rng::with_seed(seed),
            allocated: 0,
            applied: 0,
            is_failing: false,
            resets: 0,
            shares: None,
            attached: Vec::new(),
            pinned: Vec::new(),
        };
        Self { mapping: mapping.into(), state: Arc::new(state.into()), known_host: Arc::default() }
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn owns(&self, address: *const u8) -> bool {
        address.addr().wrapping_sub(self.mapping.as_ptr().addr()) < CAPACITY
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

    /// Makes it forget its pinned memory and its mappings. No operation may be under way.
    pub fn reset(&self) {
        let mut state = self.lock();
        (state.attached, state.pinned) = Default::default();
        state.resets += 1;
    }

    /// Says whether other ranks can map the memory of its next windows.
    pub fn set_sharing(&self, shares: bool) {
        self.lock().shares = Some(shares);
    }

    /// A number of polls: usually few, and now and then enough for a round trip.
    fn delay(&self) -> u16 {
        let rng = &mut self.lock().rng;
        let most = *pick(rng, &[0, 0, 3, 3, 3, 10, 10, 200]);
        rng.u16(..=most)
    }
}

impl Device for SimDevice {
    fn kind(&self, address: *const u8) -> Result<MemoryKind, DeviceError> {
        Ok(if self.owns(address) { MemoryKind::Device } else { MemoryKind::Host })
    }

    fn known_host(&self) -> &Arc<KnownHost> {
        &self.known_host
    }

    fn resets(&self) -> u64 {
        self.lock().resets
    }

    fn open_stream(&self) -> Result<Box<dyn Stream>, DeviceError> {
        let (queue, outcome) = Default::default();
        Ok(Box::new(SimStream { device: self.clone(), queue, outcome, delay: self.delay() }))
    }

    fn allocate_pinned(&self, len: usize) -> Result<Allocation, DeviceError> {
        let mapping = MmapRaw::from(MmapMut::map_anon(len).unwrap());
        let span = Span::new(mapping.as_mut_ptr(), len);
        self.lock().pinned.push(span);
        // SAFETY: the mapping is the memory.
        Ok(unsafe { Allocation::new(span, mapping) })
    }

    fn allocate(&self, len: usize, align: usize) -> Result<Allocation, DeviceError> {
        let padded = self.upload(&vec![0; len + align]);
        let span = padded.slice(padded.start().align_offset(align), len).unwrap();
        // SAFETY: device memory lives as long as the device.
        Ok(unsafe { Allocation::new(span, self.clone()) })
    }

    fn export(&self, span: Span) -> Result<DeviceShare, DeviceError> {
        let mut state = self.lock();
        match state.shares.unwrap_or_else(|| state.rng.u8(..4) > 0) {
            false => Err(DeviceError("the simulator keeps this memory private".into())),
            true => Ok(DeviceShare {
                description: span.start().expose_provenance().to_ne_bytes().into(),
                held: None,
            }),
        }
    }

    fn attach(&self, share: &[u8], len: usize, _: Option<Span>) -> Result<Allocation, DeviceError> {
        let start = usize::from_ne_bytes(share.try_into().unwrap());
        let span = Span::new(std::ptr::with_exposed_provenance_mut(start), len);
        self.lock().attached.push(span);
        // SAFETY: the devices of a job live as long as it does.
        Ok(unsafe { Allocation::new(span, ()) })
    }

    fn is_atomic(&self, action: Action, _: Operand<'_>, _: usize) -> bool {
        action.unit() >= 4
    }
}

/// An operand of an operation in a stream, at the addresses where its bytes are.
struct Kept {
    base: Span,
    shape: Option<(usize, Layout, usize)>,
}

impl Kept {
    /// Checks that the device can reach `len` bytes of `operand`, and says whether they are device memory.
    fn new(device: &SimDevice, operand: Operand<'_>, len: usize) -> (Self, bool) {
        let (buffer, position) = match operand {
            Operand::Run(start) => (Buffer::bytes(start, len), 0),
            Operand::Scattered { buffer, position } => (buffer, position),
        };
        let (state, mut is_on_device) = (device.lock(), false);
        for (offset, len) in buffer.layout.blocks(buffer.count, position, len) {
            for end in [offset, offset + len as isize - 1].map(|offset| buffer.address(offset)) {
                is_on_device = device.owns(end) || covers(&state.attached, end);
                assert!(is_on_device || covers(&state.pinned, end), "a stream cannot reach that");
            }
        }
        let base = Span::new(buffer.base.wrapping_add(if is_on_device { CAPACITY } else { 0 }), 0);
        let is_scattered = matches!(operand, Operand::Scattered { .. });
        let shape = is_scattered.then(|| (buffer.count, buffer.layout.clone(), position));
        (Self { base, shape }, is_on_device)
    }

    fn get(&self) -> Operand<'_> {
        let base = self.base.start();
        self.shape.as_ref().map_or(Operand::Run(base), |&(count, ref layout, position)| {
            Operand::Scattered { buffer: Buffer { base, count, layout }, position }
        })
    }
}

struct Queued {
    action: Action,
    len: usize,
    /// The target, the origin, the value to compare with and the result.
    operands: [Kept; 4],
}

impl Queued {
    /// # Safety
    /// As for [`Stream::submit`].
    unsafe fn apply(self) {
        /// For all devices, which share one address space.
        static LOCKS: LazyLock<RangeLocks> = LazyLock::new(RangeLocks::default);
        let Self { action, len, ref operands } = self;
        let [target, origin, _, result] = operands.each_ref().map(Kept::get);
        let operation =
            Operation { action, origin, compare: operands[2].base.start(), result, len };
        // SAFETY: the caller's promise.
        unsafe { memory::apply(operation, target, std::ptr::null_mut(), &LOCKS) };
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
    unsafe fn submit(&mut self, operation: Operation<'_>, target: Operand<'_>, _: Issuer) {
        let Operation { action, origin, compare, result, len } = operation;
        let is_swap = matches!(action, Action::CompareSwap(_));
        let operands = [
            (target, true),
            (origin, action.writes()),
            (Operand::Run(compare.cast_mut()), is_swap),
            (result, action.fetches()),
        ];
        let kept = operands.map(|(operand, is_used)| match is_used {
            true => Kept::new(&self.device, operand, len),
            false => (Kept { base: Span::EMPTY, shape: None }, false),
        });
        assert!(kept[0].1, "a stream's target is not device memory");
        if !matches!(action, Action::Put | Action::Get)
            && !self.device.is_atomic(action, target, len)
        {
            let is_own = self.device.owns(kept[0].0.base.start().wrapping_sub(CAPACITY))
                || kept[0].0.shape.is_some();
            let is_pinned = kept[1..].iter().all(|(_, is_on_device)| !is_on_device);
            assert!(is_own && is_pinned, "only the owner may apply this, from pinned memory");
        }
        self.queue.push_back(Queued { action, len, operands: kept.map(|(operand, _)| operand) });
    }

    fn poll(&mut self) -> Option<Result<(), DeviceError>> {
        while self.delay == 0 {
            if let Some(outcome) = self.outcome.take() {
                self.delay = self.device.delay();
                return Some(outcome);
            }
            let oldest = self.queue.pop_front()?;
            record("device operation", oldest.len);
            self.delay = self.device.delay();
            let mut state = self.device.lock();
            self.outcome = Some(if state.is_failing {
                Err(DeviceError("a simulated device fault".into()))
            } else {
                state.applied += 1;
                // SAFETY: its submitter's promise, since its outcome has not been polled.
                unsafe { oldest.apply() };
                Ok(())
            });
        }
        self.delay -= u16::from(self.outcome.is_some() || !self.queue.is_empty());
        None
    }
}
