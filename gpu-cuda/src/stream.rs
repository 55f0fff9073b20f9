//! A window's operations on their way through the GPU.
//!
//! Small operations gather in a batch, which starts when it is full, or when it is polled and the batches
//! before it are over. It is launched, or posted if kernels may be waiting for it. Either way the GPU ends
//! it by writing a number to pinned memory, so a poll is a load.

use std::{
    collections::VecDeque,
    mem, ptr,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
    thread,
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
    launcher::Route,
    piece::{Arithmetic, Piece},
};

/// The driver would make a launch wait if its queue were full.
const MAX_RUNNING: usize = 32;
/// A kernel that fails writes no number, so the driver is asked about one that takes this long.
const CHECK_INTERVAL: Duration = Duration::from_millis(1);

/// A batch that takes no more pieces.
struct Closed {
    pieces: Vec<Piece>,
    /// The copy of them that a launch reads.
    list: Option<Allocation>,
    /// How many operations are over when it is.
    completes: u64,
    /// What the CPU does first, once the batches before it are over.
    on_host: Option<OnHost>,
    /// The CPU's copy, if it is the last batch to read that.
    _keeps: Option<Arc<Allocation>>,
}

/// How to tell that a batch is over.
#[derive(Clone, Copy)]
enum Ticket {
    /// The stream's flag has this number.
    Launched(u64),
    /// The mailbox has finished the batch of this number.
    Posted(u64),
}

pub(crate) struct CudaStream {
    gpu: Arc<Gpu>,
    /// Holds the number of the last launch that is over.
    flag: Allocation,
    /// The pieces of the operation that is being submitted.
    cut: Vec<Piece>,
    batch: Batch,
    /// The batch's fields of these names in [`Closed`].
    on_host: Option<OnHost>,
    keeps: Option<Arc<Allocation>>,
    waiting: VecDeque<Closed>,
    running: VecDeque<(Ticket, Closed)>,
    launches: u64,
    /// When the oldest running batch was first seen to last, and when to check on it next.
    watch: Option<(Instant, Instant)>,
    has_warned: bool,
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
            on_host: None,
            keeps: None,
            waiting: VecDeque::new(),
            running: VecDeque::new(),
            launches: 0,
            watch: None,
            has_warned: false,
            submitted: 0,
            completed: 0,
            reported: 0,
            failure: None,
        };
        stream.flag().store(0, Ordering::Relaxed);
        Ok(stream)
    }

    /// Copies on the GPU, and waits for that.
    ///
    /// # Safety
    /// Both must be `len` bytes of memory that is the GPU's or pinned.
    pub(crate) unsafe fn copy(&mut self, to: *mut u8, from: *const u8, len: usize) -> Result<()> {
        let put = Operation::packed(Action::Put, from, ptr::null_mut(), len);
        // SAFETY: the caller's promise, and this waits for the outcome.
        unsafe { self.submit(put, Operand::Run(to)) };
        loop {
            match self.poll() {
                Some(outcome) => return outcome,
                None => thread::yield_now(),
            }
        }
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

    /// Has the CPU apply an operation to a copy of its target, between two batches.
    fn add_on_host(&mut self, operation: Operation<'_>, target: Operand<'_>) -> Result<()> {
        let Operation { action, origin, compare, result, len } = operation;
        let (Operand::Run(origin), Operand::Run(result)) = (origin, result) else {
            unreachable!("what is not atomic has its operands in runs")
        };
        let operands = [origin, compare.cast_mut(), result].map(|start| Span::new(start, len));
        let room = Arc::new(self.gpu.allocate_pinned(len)?);
        let copy = Operand::Run(room.span().start());
        let copying = |action| Operation { action, origin: copy, result: copy, ..operation };
        self.close_batch();
        self.add(copying(Action::Get), target);
        self.close_batch();
        self.on_host = Some(OnHost { action, operands, copy: room.clone() });
        self.add(copying(Action::Put), target);
        self.keeps = Some(room);
        Ok(())
    }

    fn close_batch(&mut self) {
        if !self.batch.pieces.is_empty() {
            self.waiting.push_back(Closed {
                pieces: self.batch.pieces.clone(),
                list: None,
                completes: self.submitted,
                on_host: self.on_host.take(),
                _keeps: self.keeps.take(),
            });
            self.batch.clear();
        }
    }

    fn start_waiting(&mut self) {
        while self.running.len() < MAX_RUNNING
            && self.failure.is_none()
            && let Some(mut batch) = self.waiting.pop_front()
        {
            match self.start(&mut batch) {
                Ok(Some(ticket)) => self.running.push_back((ticket, batch)),
                Ok(None) => return self.waiting.push_front(batch),
                Err(error) => self.fail(error),
            }
        }
    }

    /// `None` if it has to wait. Only launches keep their order by themselves.
    fn start(&mut self, batch: &mut Closed) -> Result<Option<Ticket>> {
        let last = self.running.back().map(|&(ticket, _)| ticket);
        if last.is_some() && batch.on_host.is_some() {
            return Ok(None);
        }
        // SAFETY: the submitter keeps the operands, and the copy has been read.
        batch.on_host.take().inspect(|on_host| unsafe { on_host.apply() });
        match (&*self.gpu.launcher.route(), last) {
            (Route::Posted(launcher), None) => {
                self.gpu.launcher.check()?;
                // SAFETY: the submitter keeps the operands until the batch is over.
                let number = unsafe { self.gpu.mailbox.post(&batch.pieces) };
                Ok(number.inspect(|_| launcher.unpark()).map(Ticket::Posted))
            }
            (Route::Launched, None | Some(Ticket::Launched(_))) => {
                self.launch(batch, self.launches + 1)?;
                self.launches += 1;
                Ok(Some(Ticket::Launched(self.launches)))
            }
            _ => Ok(None),
        }
    }

    fn launch(&self, batch: &mut Closed, number: u64) -> Result<()> {
        let mut list = ptr::null_mut();
        if batch.pieces.len() > 1 {
            let room = self.gpu.allocate_pinned(Batch::MAX_PIECES * size_of::<Piece>())?;
            let bytes: &[u8] = bytemuck::cast_slice(&batch.pieces);
            list = batch.list.insert(room).span().start();
            // SAFETY: there is room for a full batch.
            unsafe { list.copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()) };
        }
        // SAFETY: the submitter keeps the operands, and this stream the rest, until the launch is over.
        unsafe { self.gpu.launch(&batch.pieces, list, self.flag.span().start(), number) }
    }

    /// Gives up all that is not over, once the GPU no longer touches it.
    #[cold]
    fn fail(&mut self, error: DeviceError) {
        self.await_running();
        self.running.clear();
        self.waiting.clear();
        self.failure = Some(error);
    }

    /// Returns when the running batches are over, or never will be.
    fn await_running(&mut self) {
        self.retire();
        while !self.running.is_empty() && self.gpu.check().is_ok() {
            thread::yield_now();
            self.retire();
        }
    }

    fn retire(&mut self) {
        while let Some(&(ticket, Closed { completes, .. })) = self.running.front()
            && match ticket {
                Ticket::Launched(number) => self.flag().load(Ordering::Acquire) >= number,
                Ticket::Posted(number) => self.gpu.mailbox.is_over(number),
            }
        {
            self.running.pop_front();
            (self.completed, self.watch, self.has_warned) = (completes, None, false);
        }
    }

    fn advance(&mut self) {
        self.retire();
        if !self.running.is_empty() {
            self.watch_running();
        } else if self.waiting.is_empty() {
            self.close_batch();
        }
        self.start_waiting();
    }

    /// Finds out why a batch lasts: the GPU has failed, or has no room for it.
    fn watch_running(&mut self) {
        let now = Instant::now();
        let (since, check_at) = self.watch.get_or_insert((now, now + CHECK_INTERVAL));
        if now < *check_at {
            return;
        }
        *check_at = now + CHECK_INTERVAL;
        let (waited, options) = (now - *since, self.gpu.options);
        if let Err(error) = self.gpu.check() {
            self.fail(error);
        } else if waited >= options.stall_after && !mem::replace(&mut self.has_warned, true) {
            options.process.warn(&format!(
                "operations have waited {} s for this rank's GPU, which other kernels keep from applying them",
                waited.as_secs()
            ));
        }
    }
}

// SAFETY: an outcome is reported only after its last batch is over, or the GPU has failed.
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
            self.start_waiting();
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
        self.await_running();
    }
}

/// An operation that the kernels lack, with the origin's data, the value to compare with and the result.
struct OnHost {
    action: Action,
    operands: [Span; 3],
    copy: Arc<Allocation>,
}

impl OnHost {
    /// # Safety
    /// The operands must be valid.
    unsafe fn apply(&self) {
        let Self { action, operands, ref copy } = *self;
        let ([origin, compare, result], copy) = (operands.map(Span::start), copy.span().start());
        let (origin, result) = (Operand::Run(origin), Operand::Run(result));
        let operation = Operation { action, origin, compare, result, len: operands[0].len() };
        // SAFETY: the caller's promise. Nobody else knows of the copy, so any locks will do.
        unsafe {
            osc_rdma::memory::apply(operation, Operand::Run(copy), copy, &RangeLocks::default())
        };
    }
}
