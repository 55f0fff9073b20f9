//! Memory that the CPU may not touch, and the queue of operations that its device has yet to finish.

use std::{collections::VecDeque, sync::Arc};

use rustc_hash::FxHashMap;

use crate::{
    error::DeviceError,
    operation::{Action, Operand, Operation},
};

/// Who may touch some memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum MemoryKind {
    Host,
    Device,
}

impl MemoryKind {
    pub(crate) fn of(address: *const u8, device: Option<&dyn Device>) -> Self {
        if device.is_some_and(|device| device.owns(address)) { Self::Device } else { Self::Host }
    }
}

/// An accelerator with memory of its own in this process's address space.
pub trait Device: Send + Sync {
    /// Whether `address` is in its memory. A buffer is all in device memory or not at all.
    fn owns(&self, address: *const u8) -> bool;

    /// A new stream. Each window that meets device memory opens one.
    fn open_stream(&self) -> Result<Box<dyn Stream>, DeviceError>;
}

/// Applies operations to device memory one after the other, which makes accumulates atomic and ordered.
///
/// It is called under a worker's lock, and so must not block.
///
/// # Safety
/// An operation must touch no memory but its operands, and none after its outcome is polled or the
/// stream is dropped.
pub unsafe trait Stream: Send {
    /// Queues `operation` on `target`. The target's datatype is valid only during the call.
    ///
    /// # Safety
    /// `target` must be device memory, and the other operands runs of host memory. All must stay valid
    /// until the outcome is polled.
    unsafe fn submit(&mut self, operation: Operation<'_>, target: Operand<'_>);

    /// The outcome of the oldest operation, once that is over.
    fn poll(&mut self) -> Option<Result<(), DeviceError>>;
}

/// The number of an operation in a [`DeviceQueue`].
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct Submission(u64);

/// A stream, with the host buffers of its operations.
pub(crate) struct DeviceQueue {
    device: Arc<dyn Device>,
    /// Opened on first use. It is declared, and so dropped, before the buffers that it works on.
    stream: Option<Box<dyn Stream>>,
    /// The operands and the result of each operation in the stream.
    running: VecDeque<(Submission, Vec<u8>, Vec<u8>)>,
    finished: FxHashMap<Submission, Result<Vec<u8>, DeviceError>>,
    submitted: u64,
}

impl DeviceQueue {
    pub(crate) fn new(device: Arc<dyn Device>) -> Self {
        let (running, finished) = Default::default();
        Self { device, stream: None, running, finished, submitted: 0 }
    }

    pub(crate) fn owns(&self, address: *const u8) -> bool {
        self.device.owns(address)
    }

    /// Starts `action` on `len` bytes of `target`, with operands as [`Operation::packed`] takes them.
    ///
    /// # Safety
    /// `target` must be `len` bytes of device memory that stay valid until the outcome is taken.
    pub(crate) unsafe fn submit(
        &mut self,
        action: Action,
        operands: Vec<u8>,
        target: Operand<'_>,
        len: usize,
    ) -> Submission {
        assert_eq!(operands.len(), action.operand_len(len));
        self.submitted += 1;
        let submission = Submission(self.submitted);
        match self.stream.take().map_or_else(|| self.device.open_stream(), Ok) {
            Ok(stream) => {
                let mut result = vec![0; if action.fetches() { len } else { 0 }];
                let operation =
                    Operation::packed(action, operands.as_ptr(), result.as_mut_ptr(), len);
                // SAFETY: `running` keeps both buffers until the stream reports the outcome.
                unsafe { self.stream.insert(stream).submit(operation, target) };
                self.running.push_back((submission, operands, result));
            }
            Err(error) => drop(self.finished.insert(submission, Err(error))),
        }
        submission
    }

    /// The bytes that an operation fetched, or its error, once it is over.
    pub(crate) fn take(&mut self, submission: Submission) -> Option<Result<Vec<u8>, DeviceError>> {
        while let Some(outcome) = self.stream.as_mut().and_then(|stream| stream.poll()) {
            let (oldest, _, result) =
                self.running.pop_front().expect("a stream ends what it began");
            self.finished.insert(oldest, outcome.map(|()| result));
        }
        self.finished.remove(&submission)
    }
}
