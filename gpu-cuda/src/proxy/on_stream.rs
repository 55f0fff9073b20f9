//! Operations, flushes and waits in the application's CUDA streams. Each is a kernel, so a graph can capture it.
//!
//! | An operation | Its kernel | The stream goes on |
//! |---|---|---|
//! | From device memory to a mapped rank | applies it, and raises the counter | when it is complete |
//! | A short write of consecutive device memory | copies the data to the ring | at once |
//! | Any other | tells the proxy to make the call | after a flush |

use std::{
    ffi::c_void,
    sync::{Arc, atomic::Ordering::Relaxed},
};

use osc_rdma::{
    Call, Result, Target,
    memory::{Action, Device, DeviceError, MemoryKind, Operand, Operation},
};

use super::{
    DeviceHandle, Proxy,
    consumer::MAX_PAYLOAD,
    stream_call::{Deferred, Direction, StreamCall},
};
use crate::{
    driver::{Entered, Handle, call},
    gpu::Gpu,
    kernels::{Grid, Kernel, Kernels, OtherKernels, WARP},
    piece::{self, Arithmetic, Piece},
    sync::lock,
};

/// Each takes a launch, so a datatype with more is left to the proxy, which puts them into one.
const MAX_PIECES: usize = 8;
/// One block applies so many units in less time than a second launch takes.
const MAX_THREADS: u32 = 1024;
const UNITS_FOR_ONE_BLOCK: u32 = 4 * MAX_THREADS;
/// A kernel that waits has enough threads to apply what arrives meanwhile.
const WAITING_THREADS: u32 = 512;

/// What a stream waits for on a counter.
#[derive(Clone, Copy)]
pub enum Threshold {
    /// That it has reached this value.
    AtLeast(u64),
    /// That it is so much beyond what earlier waits of this kind have had.
    Further(u64),
}

/// One call's use of a stream.
pub(super) struct Turn<'a> {
    proxy: &'a Proxy,
    stream: Handle,
    pub(super) handle: DeviceHandle,
    /// What the call's last kernel adds one to. A graph may run any number of times, and so is not counted.
    tally: Option<usize>,
    other_kernels: Option<Arc<Kernels>>,
    _entered: Option<Entered<'a>>,
}

impl Proxy {
    /// Gives a put, get or accumulate its turn in a stream of this thread's context.
    ///
    /// # Safety
    /// Its buffer must be valid until the stream has passed it, and `stream` be a stream.
    pub unsafe fn enqueue(
        &self,
        stream: *mut c_void,
        call: Call<'_>,
        target: Target<'_>,
        counter: Option<usize>,
    ) -> Result<()> {
        let (buffer, direction) = match call {
            Call::Put { origin } => (origin, Direction::Put),
            Call::Accumulate { origin, op } => (origin, Direction::Accumulate(op)),
            Call::Get { result } => (result, Direction::Get),
            _ => unreachable!("the header has no other call for a stream"),
        };
        let (window, turn) = (self.window(), self.turn(stream)?);
        let mut kept = StreamCall::new(direction, buffer, target, counter);
        // The proxy finds the same fault, and reports it as it does a kernel's.
        // SAFETY: the caller's promise.
        let Ok((operation, place)) = (unsafe { window.resolve(call, target, counter) }) else {
            return turn.hand_over(kept, None, Some(Flush::Local));
        };
        let Operation { action, origin, result, len, .. } = operation;
        let data = if action == Action::Get { result } else { origin };
        let is_on_device = len == 0 || turn.is_on_device(data.address())?;
        kept.is_on_device = Some(is_on_device);

        let is_within_reach = is_on_device && (len == 0 || self.is_within_reach(data.address()));
        let reach = lock(&self.direct).target(window, target.rank)?;
        let is_atomic = |place| reach.takes_atomics() && piece::is_atomic(action, place, len);
        if let Some(place) = place.filter(|_| is_within_reach && reach.is_direct())
            && (counter.is_none() || reach.counters != 0)
            && (matches!(action, Action::Put | Action::Get) || is_atomic(place))
            && let Some(pieces) = cut(operation, place)
        {
            let counter = counter.map_or(0, |index| reach.counters + index * size_of::<u64>());
            return turn.apply(&pieces, counter);
        }
        match origin {
            // The stream's next operation on that rank may be applied directly, and must not overtake this.
            _ if place.is_some() => turn.hand_over(kept, None, Some(Flush::Remote)),
            _ if len == 0 => turn.hand_over(kept, None, None),
            Operand::Run(start) if is_within_reach && action.writes() && len <= MAX_PAYLOAD => {
                kept.payload_offset = start.addr().wrapping_sub(buffer.base.addr());
                turn.hand_over(kept, Some((start, len)), None)
            }
            _ => {
                // A graph may outlive the memory, and run on another allocation at its address.
                let is_for_the_nic = is_on_device
                    && turn.tally.is_some()
                    && matches!(action, Action::Put | Action::Get);
                if is_for_the_nic {
                    kept.registration = window.hold_buffer(target.rank, operation);
                }
                turn.hand_over(kept, None, Some(Flush::Local))
            }
        }
    }

    /// Has a stream wait until the operations before it are complete at their targets.
    ///
    /// # Safety
    /// `stream` must be a stream of this thread's context.
    pub unsafe fn enqueue_flush(&self, stream: *mut c_void) -> Result<()> {
        self.turn(stream)?.flush(Flush::Remote)
    }

    /// Has a stream wait for one of this rank's counters.
    ///
    /// # Safety
    /// As for [`Self::enqueue_flush`].
    pub unsafe fn enqueue_wait(
        &self,
        stream: *mut c_void,
        counter: usize,
        threshold: Threshold,
    ) -> Result<()> {
        self.window().counters().peek(counter)?;
        let (value, is_further) = match threshold {
            Threshold::AtLeast(value) => (value, false),
            Threshold::Further(count) => (count, true),
        };
        self.has_awaited.fetch_or(is_further, Relaxed);
        let (turn, grid) = (self.turn(stream)?, Grid::one_block(WAITING_THREADS));
        let rest = [counter as u64, value, is_further.into()];
        turn.launch_last(Kernel::StreamWait, grid, &turn.handle, rest)
    }

    /// A stream's kernels can read only their own GPU's memory.
    pub(super) fn is_within_reach(&self, device_memory: *const u8) -> bool {
        Arc::ptr_eq(&self.gpus.owner(device_memory), &self.gpu)
    }

    pub(super) fn turn(&self, stream: *mut c_void) -> Result<Turn<'_>> {
        let (gpu, stream, mut capture) = (&*self.gpu, Handle(stream.addr()), 0);
        gpu.check_alive()?;
        // The default stream is that of the thread's context, so that has to stay current.
        let (other_kernels, _entered) = match gpu.driver.current_context() {
            Handle::NULL => (None, Some(gpu.enter()?)),
            context if context == gpu.context.handle => (None, None),
            context => (Some(kernels_in(gpu, context, &self.cuda.other_kernels)?), None),
        };
        // SAFETY: the callers' promise, and it writes only the answer.
        unsafe { call!(gpu.driver, cuStreamIsCapturing(stream, &mut capture)) }?;
        let handle = self.start(capture != 0)?;
        self.has_graphs.fetch_or(capture != 0, Relaxed);
        let tally = (capture == 0).then(|| lock(&self.direct).tally());
        Ok(Turn { proxy: self, stream, handle, tally, other_kernels, _entered })
    }
}

fn cut(operation: Operation<'_>, target: Operand<'_>) -> Option<Vec<Piece>> {
    let mut pieces = Vec::new();
    Piece::cut(operation, Arithmetic::of(operation.action)?, target, &mut pieces, |_| None)?;
    (pieces.len() <= MAX_PIECES).then_some(pieces)
}

/// Our kernels in the thread's `context`, which is not the GPU's own. The contexts of a GPU share their memory.
#[cold]
fn kernels_in(gpu: &Gpu, context: Handle, loaded: &OtherKernels) -> Result<Arc<Kernels>> {
    let (driver, mut id, mut loaded) = (&gpu.driver, 0, lock(loaded));
    let Some(get_id) = driver.cuCtxGetId.filter(|_| driver.current_device() == Some(gpu.device()))
    else {
        let why = "the stream is of another GPU than the window's, or of another context";
        return Err(DeviceError(why.into()).into());
    };
    // SAFETY: the context is current, and it writes only the answer.
    driver.check("cuCtxGetId", unsafe { get_id(context, &mut id) })?;
    if let Some((_, kernels)) = loaded.iter().find(|(known, _)| *known == id) {
        return Ok(kernels.clone());
    }
    // SAFETY: as above. Entering it again only keeps the load out of a capture.
    let _entered = unsafe { driver.enter(context) }?;
    let kernels = Arc::new(Kernels::load(driver, gpu.device())?);
    loaded.push((id, kernels.clone()));
    Ok(kernels)
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Flush {
    Local,
    Remote,
}

impl Turn<'_> {
    pub(super) fn is_on_device(&self, address: *const u8) -> Result<bool> {
        Ok(match self.tally {
            Some(_) => self.proxy.cuda.kind(address)? == MemoryKind::Device,
            // Changing how copies block would spoil the capture.
            None => self.proxy.cuda.is_on_device(address)?,
        })
    }

    /// Applies pieces, and then raises the counter at this address unless it is zero.
    fn apply(&self, pieces: &[Piece], counter: usize) -> Result<()> {
        let (last, others) = match pieces.split_last() {
            Some((last, others)) if last.units() <= UNITS_FOR_ONE_BLOCK => (*last, others),
            _ => (Piece::empty(), pieces),
        };
        for piece in others {
            self.launch(Kernel::StreamApply, Piece::grid(&[*piece]), piece, &[0, 0])?;
        }
        let grid = Grid::one_block(last.units().next_multiple_of(WARP).clamp(WARP, MAX_THREADS));
        self.launch_last(Kernel::StreamApply, grid, &last, [counter as u64])
    }

    /// Has the proxy make a call, perhaps with a copy of its data, and perhaps waits for it.
    pub(super) fn hand_over(
        &self,
        call: impl Deferred + 'static,
        payload: Option<(*mut u8, usize)>,
        flush: Option<Flush>,
    ) -> Result<()> {
        let calls = &self.proxy.service.get().expect("a turn starts the service").stream_calls;
        let key = lock(calls).insert((Arc::new(call), self.tally.is_none()));
        let (origin, len) = payload.map_or((0, 0), |(start, len)| (start.addr(), len));
        let [key_word, origin, len] = [key, origin, len].map(|word| word as u64);
        let (kernel, grid) = (Kernel::StreamHandOver, Grid::one_block(WARP));
        match flush {
            None => self.launch_last(kernel, grid, &self.handle, [key_word, origin, len]),
            Some(_) => self.launch(kernel, grid, &self.handle, &[key_word, origin, len, 0]),
        }
        .inspect_err(|_| drop(lock(calls).remove(key)))?;
        flush.map_or(Ok(()), |level| self.flush(level))
    }

    fn flush(&self, level: Flush) -> Result<()> {
        let (grid, is_local) = (Grid::one_block(WAITING_THREADS), level == Flush::Local);
        self.launch_last(Kernel::StreamFlush, grid, &self.handle, [is_local.into()])
    }

    /// Launches the kernel that ends the call. Its last argument is the tally.
    pub(super) fn launch_last<T, const N: usize>(
        &self,
        kernel: Kernel,
        grid: Grid,
        first: &T,
        rest: [u64; N],
    ) -> Result<()> {
        let mut words = [self.tally.unwrap_or(0) as u64; 4];
        words[..N].copy_from_slice(&rest);
        self.launch(kernel, grid, first, &words[..=N])?;
        self.proxy.stream_calls.fetch_add(self.tally.is_some().into(), Relaxed);
        Ok(())
    }

    pub(super) fn launch<T>(
        &self,
        kernel: Kernel,
        grid: Grid,
        first: &T,
        rest: &[u64],
    ) -> Result<()> {
        let kernels = self.other_kernels.as_deref().unwrap_or(&self.proxy.gpu.kernels);
        // SAFETY: `turn` has chosen the kernels of the current context. The operation has been checked,
        // the application keeps its buffer, and the window waits for the call before it ends.
        Ok(unsafe { kernels.launch(kernel, grid, self.stream, first, rest) }?)
    }
}
