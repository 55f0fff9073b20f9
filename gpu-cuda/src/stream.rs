//! A window's operations on their way through the GPU.
//!
//! Small operations gather in a batch, which starts when it is full, or when it is polled and the batches
//! before it are over. It is launched, or posted if a peer or a kernel may be waiting for it. Either way the
//! GPU ends it by writing a number to pinned memory, so a poll is a load.
//!
//! The GPU that has an operation's target applies it. Buffers on another pass through pinned memory, since
//! it is not for us to enable peer access in the application's contexts.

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
    memory::{Action, Allocation, DeviceError, Issuer, Operand, Operation, Span, Stream},
    range_lock::RangeLocks,
};

use crate::{
    batch::{Access, Batch},
    driver::Result,
    gpu::Gpu,
    gpus::Gpus,
    launcher,
    lists::{self, Lists},
    piece::{Arithmetic, Piece},
    second_context,
};

/// The driver would make a launch wait if its queue were full.
const MAX_RUNNING: usize = 32;
/// A kernel that fails writes no number, so the driver is asked about one that takes this long.
const CHECK_INTERVAL: Duration = Duration::from_millis(1);
/// So many bytes pass between two GPUs at a time.
const RELAY_LEN: usize = 256 << 10;

/// A batch that takes no more pieces.
struct Closed {
    gpu: Arc<Gpu>,
    pieces: Vec<Piece>,
    is_for_peer: bool,
    /// The copy of them that a launch reads.
    list: Option<Allocation>,
    /// How many operations are over when it is.
    completes: u64,
    /// What the CPU does first, once the batches before it are over.
    on_host: Option<OnHost>,
    /// The CPU's copy, if it is the last batch to read that.
    _keeps: Option<Arc<Allocation>>,
    /// The lists of the operations that end in it.
    lists: Lists,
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
    gpus: Arc<Gpus>,
    /// Room for an origin's data, a value to compare with and a result on their way between GPUs.
    relay: Option<Allocation>,
    /// Holds the number of the last launch that is over.
    flag: Allocation,
    /// The pieces of the operation that is being submitted.
    cut: Vec<Piece>,
    batch: Batch,
    /// The batch's fields of these names in [`Closed`].
    gpu: Arc<Gpu>,
    is_for_peer: bool,
    on_host: Option<OnHost>,
    keeps: Option<Arc<Allocation>>,
    lists: Lists,
    /// The bytes of those, and of the lists of all batches that are not over.
    listed: usize,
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
    pub(crate) fn new(gpus: Arc<Gpus>) -> Result<Self> {
        let stream = Self {
            flag: gpus.first.pinned.allocate(size_of::<AtomicU64>())?,
            gpu: gpus.first.clone(),
            gpus,
            relay: None,
            is_for_peer: false,
            cut: Vec::new(),
            batch: Batch::default(),
            on_host: None,
            keeps: None,
            lists: Lists::default(),
            listed: 0,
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
        unsafe { self.submit(put, Operand::Run(to), Issuer::Own) };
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

    /// Has the next operations go to `gpu`.
    fn turn_to(&mut self, gpu: Arc<Gpu>) {
        if !Arc::ptr_eq(&gpu, &self.gpu) {
            self.close_batch();
            self.gpu = gpu;
        }
    }

    fn add_anyhow(&mut self, operation: Operation<'_>, target: Operand<'_>) -> Result<()> {
        self.add(operation, target).map_or_else(|| self.add_on_host(operation, target), Ok)
    }

    /// Adds an operation whose operands may be on different GPUs.
    #[cold]
    fn add_among_gpus(&mut self, operation: Operation<'_>, target: Operand<'_>) -> Result<()> {
        let home = self.gpus.owner(target.address());
        let elsewhere = |buffer: Option<*const u8>| {
            let on_device = buffer.filter(|address| !home.pinned.contains(address.addr()))?;
            Some(self.gpus.owner(on_device)).filter(|owner| !Arc::ptr_eq(owner, &home))
        };
        let owners = operation.buffers().map(elsewhere);
        if owners.iter().all(Option::is_none) {
            self.turn_to(home);
            return self.add_anyhow(operation, target);
        }
        let relay = match &mut self.relay {
            Some(relay) => relay.span().start(),
            none => none.insert(home.pinned.allocate(3 * RELAY_LEN)?).span().start(),
        };
        // Each use of the relay is a batch of its own, and batches keep their order.
        let [origin, compare, result] = [0, 1, 2].map(|n| relay.wrapping_add(n * RELAY_LEN));
        let most = RELAY_LEN / operation.action.unit() * operation.action.unit();
        for done in (0..operation.len).step_by(most) {
            let mut step = operation.slice(done, most.min(operation.len - done));
            let (len, own_result) = (step.len, step.result);
            let mut copy = |owner: &Arc<Gpu>, action, room: *mut u8, buffer| {
                self.close_batch();
                self.gpu = owner.clone();
                self.add(Operation::packed(action, room, room, len), buffer);
            };
            if let Some(owner) = &owners[0] {
                copy(owner, Action::Get, origin, step.origin);
                step.origin = Operand::Run(origin);
            }
            if let Some(owner) = &owners[1] {
                copy(owner, Action::Get, compare, Operand::Run(step.compare.cast_mut()));
                step.compare = compare;
            }
            step.result = owners[2].as_ref().map_or(own_result, |_| Operand::Run(result));
            self.close_batch();
            self.gpu = home.clone();
            self.add_anyhow(step, target.skip(done))?;
            if let Some(owner) = &owners[2] {
                self.turn_to(owner.clone());
                self.add(Operation::packed(Action::Put, result, result, len), own_result);
            }
        }
        Ok(())
    }

    /// Adds an operation to the batch, or does nothing and gives `None` if the kernels cannot apply it.
    fn add(&mut self, operation: Operation<'_>, target: Operand<'_>) -> Option<()> {
        let arithmetic = Arithmetic::of(operation.action)?;
        self.cut.clear();
        let mut lists = Lists::default();
        Piece::cut(operation, arithmetic, target, &mut self.cut, |offsets| {
            let has_room = self.listed + lists.bytes() < lists::MOST_BYTES;
            has_room.then(|| lists.keep(&self.gpu.pinned, offsets))?
        })?;
        let access = (arithmetic != Arithmetic::COPY)
            .then(|| Access::new(&self.cut, arithmetic, operation.action.fetches()));
        if access.is_some_and(|access| self.batch.conflicts_with(access)) {
            self.close_batch();
        }
        for index in 0..self.cut.len() {
            self.push(self.cut[index]);
        }
        self.listed += lists.bytes();
        self.lists.append(lists);
        access.inspect(|&access| self.batch.note(access));
        Some(())
    }

    #[inline]
    fn push(&mut self, piece: Piece) {
        if self.batch.is_full() || piece.is_large() {
            self.close_batch();
        }
        self.batch.pieces.push(piece);
    }

    #[inline]
    fn submit_copy(&mut self, piece: Piece) {
        if !self.batch.pieces.last_mut().is_some_and(|last| last.absorb(&piece)) {
            self.push(piece);
        }
        self.count_submitted();
    }

    /// Ends the submission of an operation, and starts the batches that are ready.
    #[inline]
    fn count_submitted(&mut self) {
        self.submitted += 1;
        if self.keeps.is_some() || self.batch.is_full() {
            self.close_batch();
        }
        if !self.waiting.is_empty() {
            self.retire();
            self.start_waiting();
        }
    }

    /// Has the CPU apply an operation to a copy of its target, between two batches.
    fn add_on_host(&mut self, operation: Operation<'_>, target: Operand<'_>) -> Result<()> {
        let Operation { action, origin, compare, result, len } = operation;
        let (Operand::Run(origin), Operand::Run(result)) = (origin, result) else {
            unreachable!("what is not atomic has its operands in runs")
        };
        let operands = [origin, compare.cast_mut(), result].map(|start| Span::new(start, len));
        let room = Arc::new(self.gpu.pinned.allocate(len)?);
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
                gpu: self.gpu.clone(),
                pieces: self.batch.pieces.clone(),
                is_for_peer: self.is_for_peer,
                list: None,
                completes: self.submitted,
                on_host: self.on_host.take(),
                _keeps: self.keeps.take(),
                lists: mem::take(&mut self.lists),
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

    /// `None` if it has to wait. Only the launches of one GPU keep their order by themselves.
    fn start(&mut self, batch: &mut Closed) -> Result<Option<Ticket>> {
        let gpu = batch.gpu.clone();
        let leases = gpu.leases();
        // A launch cannot be taken back. The user of the copy engines has chosen to run that risk.
        let is_launched =
            may_call_driver(*leases) && (!batch.is_for_peer || gpu.options.uses_copy_engines);
        let may_follow = |(ticket, last): &(Ticket, Closed)| {
            matches!(ticket, Ticket::Launched(_))
                && is_launched
                && batch.on_host.is_none()
                && Arc::ptr_eq(&last.gpu, &gpu)
        };
        if !self.running.back().is_none_or(may_follow) {
            return Ok(None);
        }
        // SAFETY: the submitter keeps the operands, and the copy has been read.
        batch.on_host.take().inspect(|on_host| unsafe { on_host.apply() });
        if !is_launched {
            // SAFETY: the submitter keeps the operands until the batch is over.
            return Ok(unsafe { launcher::post(&gpu, &batch.pieces) }?.map(Ticket::Posted));
        }
        self.launch(batch, self.launches + 1)?;
        self.launches += 1;
        Ok(Some(Ticket::Launched(self.launches)))
    }

    fn launch(&self, batch: &mut Closed, number: u64) -> Result<()> {
        let mut list = ptr::null_mut();
        if batch.pieces.len() > 1 {
            let room = self.gpu.pinned.allocate(Batch::MAX_PIECES * size_of::<Piece>())?;
            let bytes: &[u8] = bytemuck::cast_slice(&batch.pieces);
            list = batch.list.insert(room).span().start();
            // SAFETY: there is room for a full batch.
            unsafe { list.copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()) };
        }
        // SAFETY: the submitter keeps the operands, and this stream the rest, until the launch is over.
        unsafe { batch.gpu.launch(&batch.pieces, list, self.flag.span().start(), number) }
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
        while self.running.front().is_some_and(|(_, batch)| check(&batch.gpu).is_ok()) {
            thread::yield_now();
            self.retire();
        }
    }

    fn retire(&mut self) {
        while let Some(&(ticket, Closed { completes, ref gpu, ref lists, .. })) =
            self.running.front()
            && match ticket {
                Ticket::Launched(number) => self.flag().load(Ordering::Acquire) >= number,
                Ticket::Posted(number) => gpu.mailbox.is_over(number),
            }
        {
            self.listed -= lists.bytes();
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
        let Some((ticket, Closed { gpu, .. })) = self.running.front() else { return };
        let is_posted = matches!(ticket, Ticket::Posted(_));
        if is_posted && *gpu.leases() == 0 {
            // Only the launcher can serve it, which may have only this core.
            thread::yield_now();
        }
        let now = Instant::now();
        let (since, check_at) = self.watch.get_or_insert((now, now + CHECK_INTERVAL));
        if now < *check_at {
            return;
        }
        *check_at = now + CHECK_INTERVAL;
        let (waited, options) = (now - *since, gpu.options);
        if is_posted {
            second_context::consider(gpu, waited);
        }
        if let Err(error) = if is_posted { gpu.check() } else { check(gpu) } {
            self.fail(error);
        } else if waited >= options.stall_after && !mem::replace(&mut self.has_warned, true) {
            options.process.warn(&format!(
                "operations have waited {} s for this rank's GPU, which other kernels keep from applying them",
                waited.as_secs()
            ));
        }
    }
}

/// Whether this thread may wait in the driver, given the GPU's leases. The progress thread serves peers.
fn may_call_driver(leases: usize) -> bool {
    leases == 0 && !osc_rdma::is_progress_thread()
}

/// Fails if nothing will run any more.
fn check(gpu: &Arc<Gpu>) -> Result<()> {
    gpu.check()?;
    if may_call_driver(*gpu.leases()) { gpu.is_idle().map(drop) } else { launcher::check(gpu) }
}

// SAFETY: an outcome is reported only after its last batch is over, or the GPU has failed.
unsafe impl Stream for CudaStream {
    unsafe fn submit(&mut self, operation: Operation<'_>, target: Operand<'_>, issuer: Issuer) {
        let is_shared = self.is_for_peer && !self.batch.pieces.is_empty();
        self.is_for_peer = is_shared || issuer == Issuer::Peer;
        let added = match self.failure {
            Some(_) => Ok(()),
            None if self.gpus.are_several() => self.add_among_gpus(operation, target),
            None => match Piece::short_copy(&operation, target) {
                Some(piece) => return self.submit_copy(piece),
                None => self.add_anyhow(operation, target),
            },
        };
        added.unwrap_or_else(|error| self.fail(error));
        self.count_submitted();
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
