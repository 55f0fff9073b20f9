//! Memory that the CPU may not touch, and the queue of operations that its device has yet to finish.

use std::{any::Any, collections::VecDeque, ops::Range, os::fd::OwnedFd, sync::Arc};

use super::KnownHost;
use crate::{
    btl::DevicePages,
    error::DeviceError,
    operation::{Action, Operand, Operation},
    span::{Allocation, Span},
};

/// Who may touch some memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum MemoryKind {
    Host,
    Device,
}

impl MemoryKind {
    pub(crate) fn of(memory: Span, device: Option<&dyn Device>) -> Result<Self, DeviceError> {
        let device =
            device.filter(|device| !memory.is_empty() && !device.known_host().covers_all());
        device.map_or(Ok(Self::Host), |device| device.kind(memory.start()))
    }
}

/// An accelerator with memory of its own in this process's address space.
///
/// Only [`resets`](Self::resets), [`open_stream`](Self::open_stream) and
/// [`allocate_pinned`](Self::allocate_pinned) are called under a worker's lock. They may call the driver, but must
/// not wait for a peer, or for kernels that may be waiting for this process.
pub trait Device: Send + Sync {
    /// Who may touch the buffer at `address`, all of which is of one kind. It fails for device memory that
    /// streams cannot work on. Whatever the application's finished calls have written there, streams will see.
    fn kind(&self, address: *const u8) -> Result<MemoryKind, DeviceError>;

    /// The buffers for which [`kind`](Self::kind) need not be asked.
    fn known_host(&self) -> &Arc<KnownHost>;

    /// How often the device has been found reset. It then has none of its earlier memory, streams and
    /// mappings, and cannot reach the earlier pinned memory.
    fn resets(&self) -> u64;

    /// A new stream. Each window that meets device memory opens one.
    fn open_stream(&self) -> Result<Box<dyn Stream>, DeviceError>;

    /// At least `len` bytes of host memory that streams can reach, aligned to 16.
    fn allocate_pinned(&self, len: usize) -> Result<Allocation, DeviceError>;

    /// `len > 0` bytes of zeros in device memory, aligned to the power of two `align`.
    fn allocate(&self, len: usize, align: usize) -> Result<Allocation, DeviceError>;

    /// Describes device memory to the other processes of this host, or says why they cannot map it.
    fn export(&self, span: Span) -> Result<DeviceShare, DeviceError>;

    /// Maps the `len` bytes that another process exported, as device memory. `own` is this rank's part of
    /// the window, if that is device memory.
    fn attach(
        &self,
        share: &[u8],
        len: usize,
        own: Option<Span>,
    ) -> Result<Allocation, DeviceError>;

    /// The pages around some device memory, or why no NIC can have them. They reach out to multiples of
    /// `granule`, as far as its allocations do.
    fn pages(&self, _memory: Span, _granule: usize) -> Result<DevicePages, DeviceError> {
        Err(DeviceError("no NIC reaches this device".into()))
    }

    /// A dma-buf of those pages, if the driver and the kernel can make one.
    fn dma_buf(&self, _pages: DevicePages) -> Option<OwnedFd> {
        None
    }

    /// Whether this accumulate would be atomic against the streams of other processes too.
    fn is_atomic(&self, action: Action, target: Operand<'_>, len: usize) -> bool;
}

/// How other processes can map some device memory, for as long as this lives.
#[derive(Default)]
pub struct DeviceShare {
    /// What they pass to [`Device::attach`].
    pub description: Vec<u8>,
    /// What it names, such as descriptors.
    pub held: Option<Box<dyn Any>>,
}

/// Whose operation a stream is given.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Issuer {
    /// This rank's.
    Own,
    /// Another's, which the application's own work on the device may be waiting for.
    Peer,
}

/// Applies operations to device memory. Its accumulates are atomic against each other, and those on one
/// element take effect in order. Other operations need keep no order.
///
/// It is called under a worker's lock, and so must not block.
///
/// # Safety
/// An operation must touch no memory but its operands, and none after its outcome is polled or the
/// stream is dropped.
pub unsafe trait Stream: Send {
    /// Queues `operation` on `target`. It need not start before the next poll. The datatypes are valid only
    /// during the call.
    ///
    /// # Safety
    /// `target` must be device memory, and each other operand device memory or a run of pinned memory: the
    /// latter, for an accumulate that [is not atomic](Device::is_atomic). All must stay valid until the
    /// outcome is polled.
    unsafe fn submit(&mut self, operation: Operation<'_>, target: Operand<'_>, issuer: Issuer);

    /// The outcome of the oldest operation, once that is over.
    fn poll(&mut self) -> Option<Result<(), DeviceError>>;
}

/// Which of an operation's buffers are in device memory. One that its action does not use is not.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
#[allow(missing_docs)]
pub struct OnDevice {
    pub origin: bool,
    pub compare: bool,
    pub result: bool,
}

impl OnDevice {
    /// All are the host's.
    pub const NONE: Self = Self { origin: false, compare: false, result: false };

    #[inline]
    pub(crate) fn of(operation: Operation<'_>, device: &dyn Device) -> Result<Self, DeviceError> {
        let is_on_device = |buffer: Option<_>| {
            buffer.map_or(Ok(false), |address| Ok(device.kind(address)? == MemoryKind::Device))
        };
        let [origin, compare, result] = operation.buffers();
        let (origin, compare) = (is_on_device(origin)?, is_on_device(compare)?);
        Ok(Self { origin, compare, result: is_on_device(result)? })
    }

    /// Whether the action uses a buffer in host memory.
    pub(crate) fn leaves_out_any(self, action: Action) -> bool {
        action.writes() && !self.origin
            || action.fetches() && !self.result
            || matches!(action, Action::CompareSwap(_)) && !self.compare
    }
}

/// A part of a block of pinned memory.
#[derive(Clone)]
pub(crate) struct Pinned {
    pub(crate) span: Span,
    _block: Arc<Allocation>,
}

/// An operation in a [`DeviceQueue`].
pub(crate) struct Submission {
    number: u64,
    /// Where its result goes, if that is for the host.
    pub(crate) fetched: Option<Pinned>,
}

/// A stream, with the pinned memory through which host data passes.
pub(crate) struct DeviceQueue {
    device: Arc<dyn Device>,
    /// Opened on first use. It is declared, and so dropped, before the memory that it works on.
    stream: Option<Box<dyn Stream>>,
    /// The pinned memory of each operation in the stream.
    running: VecDeque<Option<Pinned>>,
    /// How many operations are over, and which of those have failed.
    finished: u64,
    failures: Vec<(Range<u64>, DeviceError)>,
    /// The block that is being handed out, and how much of it has been.
    block: Option<Arc<Allocation>>,
    used: usize,
    /// The device's resets before the stream and the block were made, and before the window's memory was.
    opened_after: u64,
    exposed_after: u64,
}

impl DeviceQueue {
    /// The usual length of a block of pinned memory.
    pub(crate) const BLOCK_LEN: usize = 1 << 20;
    const ALIGN: usize = 16;

    pub(crate) fn new(device: Arc<dyn Device>) -> Self {
        let ((running, failures), resets) = (Default::default(), device.resets());
        Self {
            device,
            stream: None,
            running,
            finished: 0,
            failures,
            block: None,
            used: 0,
            opened_after: resets,
            exposed_after: resets,
        }
    }

    /// Whether the device has operations to finish.
    pub(crate) fn is_busy(&mut self) -> bool {
        let last = self.running.len().checked_sub(1).map(|last| self.finished + last as u64);
        last.is_some_and(|number| self.outcome(&Submission { number, fetched: None }).is_none())
    }

    /// Notes that the window has no device memory from before now.
    pub(crate) fn expose_anew(&mut self) {
        self.exposed_after = self.device.resets();
    }

    /// Lets a window go on with new buffers after a reset.
    fn renew(&mut self) {
        let resets = self.device.resets();
        if self.opened_after != resets && !self.is_busy() {
            (self.stream, self.block, self.opened_after) = (None, None, resets);
        }
    }

    pub(crate) fn pinned(&mut self, len: usize) -> Result<Pinned, DeviceError> {
        self.renew();
        // A block that nothing uses any more is still in the cache.
        if self.block.as_mut().is_some_and(|block| Arc::get_mut(block).is_some()) {
            self.used = 0;
        }
        loop {
            if let Some(block) = &self.block
                && let Some(span) = block.span().slice(self.used, len)
            {
                self.used += len.next_multiple_of(Self::ALIGN);
                return Ok(Pinned { span, _block: block.clone() });
            }
            self.block = Some(self.device.allocate_pinned(len.max(Self::BLOCK_LEN))?.into());
            self.used = 0;
        }
    }

    /// As [`apply`](Self::apply), for a target in the window. After a reset, its address may be another's.
    ///
    /// # Safety
    /// As for that, unless the device has been reset.
    #[inline(always)]
    pub(crate) unsafe fn apply_to_window(
        &mut self,
        operation: Operation<'_>,
        on_device: OnDevice,
        target: Operand<'_>,
        issuer: Issuer,
    ) -> Result<Submission, DeviceError> {
        if self.exposed_after != self.device.resets() {
            return Err(DeviceError::reset());
        }
        // SAFETY: the caller's promise.
        unsafe { self.apply_for(issuer, operation, on_device, target) }
    }

    /// Starts `operation` on `target`. Its buffers in host memory are free at once: the operands are
    /// copied, and such a result is left in [`Submission::fetched`].
    ///
    /// # Safety
    /// `target` must be device memory, and `on_device` be true of the buffers, which must all be the host's
    /// for an accumulate that is not atomic. The device memory must stay valid until the operation is over.
    pub(crate) unsafe fn apply(
        &mut self,
        operation: Operation<'_>,
        on_device: OnDevice,
        target: Operand<'_>,
    ) -> Result<Submission, DeviceError> {
        // SAFETY: the caller's promise.
        unsafe { self.apply_for(Issuer::Own, operation, on_device, target) }
    }

    /// # Safety
    /// As for [`apply`](Self::apply).
    #[inline(always)]
    unsafe fn apply_for(
        &mut self,
        issuer: Issuer,
        operation: Operation<'_>,
        on_device: OnDevice,
        target: Operand<'_>,
    ) -> Result<Submission, DeviceError> {
        // SAFETY: the caller's promise.
        unsafe {
            match on_device.leaves_out_any(operation.action) {
                true => self.apply_with_copies(issuer, operation, on_device, target),
                false => self.submit(operation, target, issuer, None),
            }
        }
    }

    /// # Safety
    /// As for [`apply`](Self::apply).
    #[inline(never)]
    unsafe fn apply_with_copies(
        &mut self,
        issuer: Issuer,
        mut operation: Operation<'_>,
        on_device: OnDevice,
        target: Operand<'_>,
    ) -> Result<Submission, DeviceError> {
        let Operation { action, origin, compare, len, .. } = operation;
        let uses_host = [
            action.writes() && !on_device.origin,
            matches!(action, Action::CompareSwap(_)) && !on_device.compare,
            action.fetches() && !on_device.result,
        ];
        let (pitch, copies) =
            (len.next_multiple_of(Self::ALIGN), uses_host.iter().filter(|&&uses| uses).count());
        let pinned = self.pinned(copies * pitch)?;
        let mut spans = (0..copies).filter_map(|n| pinned.span.slice(n * pitch, len));
        let [to_origin, to_compare, to_result] =
            uses_host.map(|uses| uses.then(|| spans.next()).flatten());
        // SAFETY: each copy has `len` bytes, as has the host's buffer that it stands in for.
        unsafe {
            if let Some(copy) = to_origin {
                operation.origin = Operand::Run(copy.start());
                operation.origin.copy_from(origin, len);
            }
            if let Some(copy) = to_compare {
                operation.compare = copy.start();
                copy.start().copy_from_nonoverlapping(compare, len);
            }
        }
        let fetched = to_result.map(|span| Pinned { span, ..pinned.clone() });
        operation.result = to_result.map_or(operation.result, |copy| Operand::Run(copy.start()));
        // SAFETY: the caller's promise.
        Ok(Submission {
            fetched,
            ..unsafe { self.submit(operation, target, issuer, Some(pinned)) }?
        })
    }

    /// Starts to copy `data` to `target`.
    ///
    /// # Safety
    /// `target` must be as many bytes of device memory, which stay valid until the operation is over.
    pub(crate) unsafe fn write(
        &mut self,
        data: Pinned,
        target: Operand<'_>,
    ) -> Result<Submission, DeviceError> {
        let (start, len) = (data.span.start(), data.span.len());
        let put = Operation::packed(Action::Put, start, std::ptr::null_mut(), len);
        // SAFETY: the caller's promise.
        unsafe { self.submit(put, target, Issuer::Own, Some(data)) }
    }

    /// # Safety
    /// As for [`Stream::submit`], except that `pinned` is kept for as long as need be.
    #[inline(always)]
    unsafe fn submit(
        &mut self,
        operation: Operation<'_>,
        target: Operand<'_>,
        issuer: Issuer,
        pinned: Option<Pinned>,
    ) -> Result<Submission, DeviceError> {
        self.renew();
        let stream = match &mut self.stream {
            Some(stream) => stream,
            none => none.insert(self.device.open_stream()?),
        };
        // SAFETY: the caller's promise.
        unsafe { stream.submit(operation, target, issuer) };
        let number = self.finished + self.running.len() as u64;
        self.running.push_back(pinned);
        Ok(Submission { number, fetched: None })
    }

    /// The outcome of an operation, once it is over.
    pub(crate) fn outcome(&mut self, submission: &Submission) -> Option<Result<(), DeviceError>> {
        while self.finished <= submission.number {
            let (outcome, number) = (self.stream.as_mut()?.poll()?, self.finished);
            self.running.pop_front();
            self.finished += 1;
            match (outcome, self.failures.last_mut()) {
                (Ok(()), _) => {}
                (Err(_), Some((failed, _))) if failed.end == number => failed.end += 1,
                (Err(error), _) => self.failures.push((number..number + 1, error)),
            }
        }
        let failure = self.failures.iter().find(|(failed, _)| failed.contains(&submission.number));
        Some(failure.map_or(Ok(()), |(_, error)| Err(error.clone())))
    }
}
