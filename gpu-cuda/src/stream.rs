//! A window's operations on their way through the GPU.
//!
//! Small operations gather in a batch, which is launched when it is full, or when it is polled and the
//! launches before it are over. Each launch ends by writing its number to pinned memory, so a poll is a load.

use std::{
    collections::VecDeque,
    ffi::c_void,
    mem, ptr,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
    time::{Duration, Instant},
};

use osc_rdma::{
    memory::{Action, Allocation, DeviceError, Operand, Operation, Span, Stream},
    range_lock::RangeLocks,
};

use crate::{
    batch::{Access, Batch},
    driver::Result,
    gpu::Gpu,
    piece::{Arithmetic, Piece},
};

/// The driver would make a launch wait if its queue were full.
const MAX_RUNNING: usize = 32;
/// A kernel that fails writes no number, so the driver is asked about one that takes this long.
const CHECK_INTERVAL: Duration = Duration::from_millis(1);

struct Launch {
    pieces: Vec<Piece>,
    /// The copy of them that the kernel reads.
    list: Option<Allocation>,
    /// How many operations are over when it is.
    completes: u64,
    /// What the CPU does first, and what must stay until the launch is over.
    first: Option<Arc<OnHost>>,
    _keeps: Vec<Arc<OnHost>>,
}

pub(crate) struct CudaStream {
    gpu: Arc<Gpu>,
    /// Holds the number of the last launch that is over.
    flag: Allocation,
    /// The pieces of the operation that is being submitted.
    cut: Vec<Piece>,
    batch: Batch,
    /// The batch's fields of these names in [`Launch`].
    first: Option<Arc<OnHost>>,
    keeps: Vec<Arc<OnHost>>,
    waiting: VecDeque<Launch>,
    running: VecDeque<Launch>,
    launches_over: u64,
    check_at: Option<Instant>,
    /// Counts of operations.
    submitted: u64,
    completed: u64,
    reported: u64,
    /// Why no further operation will complete.
    failure: Option<DeviceError>,
}

impl CudaStream {
    pub(crate) fn new(gpu: Arc<Gpu>) -> Result<Self> {
        let stream = Self {
            flag: gpu.allocate_pinned(size_of::<AtomicU64>())?,
            gpu,
            cut: Vec::new(),
            batch: Batch::default(),
            first: None,
            keeps: Vec::new(),
            waiting: VecDeque::new(),
            running: VecDeque::new(),
            launches_over: 0,
            check_at: None,
            submitted: 0,
            completed: 0,
            reported: 0,
            failure: None,
        };
        stream.flag().store(0, Ordering::Relaxed);
        Ok(stream)
    }

    fn flag(&self) -> &AtomicU64 {
        // SAFETY: pinned memory is aligned, and a kernel writes the flag in one step.
        unsafe { AtomicU64::from_ptr(self.flag.span().start().cast()) }
    }

    /// Adds an operation to the batch, or does nothing and gives `None` if the kernels cannot apply it.
    fn add(&mut self, operation: Operation<'_>, target: Operand<'_>) -> Option<()> {
        let arithmetic = Arithmetic::of(operation.action)?;
        self.cut.clear();
        Piece::cut(operation, arithmetic, target, &mut self.cut)?;
        let access = (arithmetic != Arithmetic::COPY)
            .then(|| Access::new(&self.cut, arithmetic, operation.action.fetches()));
        if access.is_some_and(|access| self.batch.conflicts_with(access)) {
            self.close_batch();
        }
        for index in 0..self.cut.len() {
            if self.batch.is_full() || self.cut[index].is_large() {
                self.close_batch();
            }
            self.batch.pieces.push(self.cut[index]);
        }
        access.inspect(|&access| self.batch.note(access));
        Some(())
    }

    /// Has the CPU apply an operation to a copy of its target, between two launches.
    fn add_on_host(&mut self, operation: Operation<'_>, target: Operand<'_>) -> Result<()> {
        let Operation { action, origin, compare, result, len } = operation;
        let (Operand::Run(origin), Operand::Run(result)) = (origin, result) else {
            unreachable!("what is not atomic has its operands in runs")
        };
        let operands = [origin, compare.cast_mut(), result].map(|start| Span::new(start, len));
        let on_host = Arc::new(OnHost { action, operands, copy: self.gpu.allocate_pinned(len)? });
        let copy = Operand::Run(on_host.copy.span().start());
        let copying = |action| Operation { action, origin: copy, result: copy, ..operation };
        self.close_batch();
        self.add(copying(Action::Get), target);
        self.close_batch();
        self.first = Some(on_host.clone());
        self.add(copying(Action::Put), target);
        self.keeps.push(on_host);
        Ok(())
    }

    fn close_batch(&mut self) {
        if !self.batch.pieces.is_empty() {
            self.waiting.push_back(Launch {
                pieces: self.batch.pieces.clone(),
                list: None,
                completes: self.submitted,
                first: self.first.take(),
                _keeps: mem::take(&mut self.keeps),
            });
            self.batch.clear();
        }
    }

    fn launch_waiting(&mut self) {
        while self.running.len() < MAX_RUNNING
            && self.failure.is_none()
            && let Some(mut launch) = self.waiting.pop_front()
        {
            match self.launch(&mut launch) {
                Ok(()) => self.running.push_back(launch),
                Err(error) => {
                    // The driver may have been given its `first`.
                    self.waiting.push_front(launch);
                    self.fail(error);
                }
            }
        }
    }

    fn launch(&self, launch: &mut Launch) -> Result<()> {
        let mut list = ptr::null_mut();
        if launch.pieces.len() > 1 {
            let room = self.gpu.allocate_pinned(Batch::MAX_PIECES * size_of::<Piece>())?;
            let bytes: &[u8] = bytemuck::cast_slice(&launch.pieces);
            list = launch.list.insert(room).span().start();
            // SAFETY: there is room for a full batch.
            unsafe { list.copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()) };
        }
        let number = self.launches_over + self.running.len() as u64 + 1;
        // SAFETY: the submitter keeps the operands, and this stream the rest, until the launch is over.
        unsafe {
            if let Some(first) = &launch.first {
                self.gpu.call_back(OnHost::apply, Arc::as_ptr(first).cast())?;
            }
            self.gpu.launch(&launch.pieces, list, self.flag.span().start(), number)
        }
    }

    /// Gives up all that is not over, once the GPU no longer touches it.
    #[cold]
    fn fail(&mut self, error: DeviceError) {
        _ = self.gpu.drain();
        self.retire();
        self.running.clear();
        self.waiting.clear();
        self.failure = Some(error);
    }

    fn retire(&mut self) {
        let over = self.flag().load(Ordering::Acquire);
        while self.launches_over < over
            && let Some(launch) = self.running.pop_front()
        {
            (self.launches_over, self.completed) = (self.launches_over + 1, launch.completes);
            self.check_at = None;
        }
    }

    fn advance(&mut self) {
        self.retire();
        if self.running.is_empty() {
            self.close_batch();
        } else {
            let now = Instant::now();
            if *self.check_at.get_or_insert(now + CHECK_INTERVAL) < now {
                self.check_at = None;
                self.gpu.check().unwrap_or_else(|error| self.fail(error));
            }
        }
        self.launch_waiting();
    }
}

// SAFETY: an outcome is reported only after its last launch is over, or the CUDA stream has been drained.
unsafe impl Stream for CudaStream {
    unsafe fn submit(&mut self, operation: Operation<'_>, target: Operand<'_>) {
        let is_added = self.failure.is_some() || self.add(operation, target).is_some();
        if !is_added {
            self.add_on_host(operation, target).unwrap_or_else(|error| self.fail(error));
        }
        self.submitted += 1;
        if !is_added || self.batch.is_full() {
            self.close_batch();
        }
        if !self.waiting.is_empty() {
            self.retire();
            self.launch_waiting();
        }
    }

    fn poll(&mut self) -> Option<Result<()>> {
        if self.reported == self.completed && self.failure.is_none() {
            self.advance();
        }
        let outcome = match &self.failure {
            _ if self.reported < self.completed => Ok(()),
            Some(error) if self.reported < self.submitted => Err(error.clone()),
            _ => return None,
        };
        self.reported += 1;
        Some(outcome)
    }
}

impl Drop for CudaStream {
    fn drop(&mut self) {
        if !self.running.is_empty() {
            _ = self.gpu.drain();
        }
    }
}

/// An operation that the kernels lack, with the origin's data, the value to compare with and the result.
struct OnHost {
    action: Action,
    operands: [Span; 3],
    copy: Allocation,
}

impl OnHost {
    /// # Safety
    /// `this` must be an `OnHost` whose operands are valid.
    unsafe extern "C" fn apply(this: *const c_void) {
        // SAFETY: the caller's promise. Nobody else knows of the copy, so any locks will do.
        unsafe {
            let Self { action, operands, ref copy } = *this.cast();
            let ([origin, compare, result], copy) =
                (operands.map(Span::start), copy.span().start());
            let (origin, result) = (Operand::Run(origin), Operand::Run(result));
            let operation = Operation { action, origin, compare, result, len: operands[0].len() };
            osc_rdma::memory::apply(operation, Operand::Run(copy), copy, &RangeLocks::default());
        }
    }
}
