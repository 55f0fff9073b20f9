//! A window's way to its peers: it starts checked operations, flushes, signals and locks.
//!
//! A mapped operation or control block is worked on directly. All else is a step under the worker's lock.
//! The engine's only waits for peers are here, in [`Origin::wait`] and [`Origin::spin_until`].

use std::{
    ptr,
    sync::{
        Arc,
        atomic::{
            AtomicBool,
            Ordering::{Acquire, Relaxed, SeqCst},
            fence,
        },
    },
    time::Duration,
};

use smallvec::SmallVec;

use super::{
    burst::Burst,
    context::{Class, Context, Task, WindowState},
    device_mapped::{self, DEVICE_MAPPED},
    dispatch::{self, Dispatcher, LockTicket},
    mapped,
    mapped_regions::MappedRegions,
    message::{self, MESSAGE},
    nic_atomic::NIC_ATOMIC,
    outstanding::{FlushLevel, RequestId},
    peer::{Peer, PeerTable},
    peer_store::AtHand,
    rdma, region_keys, rendezvous,
    staged::{self, STAGED},
    synchronisation,
    table::{Table, classify, size},
    thread::{PendingLock, ThreadState, Threads},
};
use crate::{
    btl::Posted,
    control::{Control, LockMode, Signal},
    error::{Awaited, Error, Result},
    memory::{
        Device, SharedMemory,
        device::{DeviceQueue, MemoryKind, OnDevice},
        region::Regions,
    },
    operation::Checked,
    span::Span,
    warnings::Warnings,
    wire::Command,
    worker::{
        Locked, Worker,
        interface::InterfaceSet,
        policy::Policy,
        pool::Assignment,
        wait::{Turn, Waiter},
    },
};

/// What this rank gives to a window.
pub(crate) struct Exposed {
    /// See [`Hints::label`](crate::Hints::label).
    pub(crate) label: usize,
    pub(crate) regions: Regions,
    pub(crate) control: Control,
    pub(crate) device: Option<Arc<dyn Device>>,
    pub(crate) shared_memory: Option<Arc<dyn SharedMemory>>,
    pub(crate) warnings: Arc<Warnings>,
}

/// How an operation is started.
#[derive(Clone, Copy)]
pub(crate) struct Mode {
    /// The open `lock_all` has to ask a peer whose control block is not mapped for its lock.
    pub(crate) locks_all: bool,
    /// The call returns at once. Any other waits until its data is sent or posted, which bounds the queue.
    pub(crate) is_request: bool,
    /// No buffer need be looked up on the device.
    pub(crate) has_host_buffers: bool,
}

pub(crate) struct Origin {
    pub(crate) table: Arc<PeerTable>,
    /// The table's, one load nearer to each operation and flush.
    peers: AtHand,
    protocols: Box<[Table]>,
    worker: Assignment<Dispatcher>,
    /// The window's key in the worker.
    key: usize,
    /// The interfaces that the window uses, and those on which signals come: none if all peers raise
    /// them directly.
    interfaces: InterfaceSet,
    signal_interfaces: InterfaceSet,
    device: Option<Arc<dyn Device>>,
    label: usize,
    is_dynamic: bool,
    /// Of a dynamic window.
    mapped_regions: Option<MappedRegions>,
    /// The state of the calling thread is one of `threads` if calls may overlap, and else `serial`.
    threads: Option<Arc<Threads>>,
    serial: Arc<ThreadState>,
    /// Whether a mapped write may still sit in this core's store buffer. Among threads it stays true.
    is_unfenced: AtomicBool,
    burst: Burst,
}

/// Set-up and what the window exposes.
impl Origin {
    /// Starts to serve a window.
    ///
    /// # Safety
    /// All that is exposed, and all that `table` has mapped, must outlive the result.
    pub(crate) unsafe fn new(
        worker: Assignment<Dispatcher>,
        (table, protocols): (PeerTable, Box<[Table]>),
        Exposed { label, regions, control, device, shared_memory, warnings }: Exposed,
        threads: &Arc<Threads>,
    ) -> Result<Self> {
        let (table, is_dynamic) = (Arc::new(table), regions.is_dynamic());
        // A device's proxy thread may call at any time.
        let is_threaded = worker.pool.runtime().is_threaded() || device.is_some();
        let (peers, active, locked_by_lock_all) = Default::default();
        let state = WindowState {
            table: table.clone(),
            device: device.clone().map(DeviceQueue::new),
            failure: None,
            stall_after: worker.pool.config.stall_after,
            orders_accumulates: true,
            region_keys: None,
            warnings,
            regions,
            control,
            peers,
            active,
            locked_by_lock_all,
        };
        let key = worker.with(|locked| Ok(locked.handler.add_window(state)))?;
        let interfaces = table.keys.iter().map(|keys| keys.interface).collect();
        let is_all_mapped = table.maps_every_control();
        Ok(Self {
            signal_interfaces: if is_all_mapped { InterfaceSet::NONE } else { interfaces },
            threads: is_threaded.then(|| threads.clone()),
            serial: threads.serial.clone(),
            is_unfenced: is_threaded.into(),
            // A lenient program may count on an operation that it has not flushed.
            // SAFETY: calls overlap only among threads.
            burst: unsafe { Burst::new(!is_threaded && !worker.pool.config.lenient) },
            peers: table.peers.at_hand.clone(),
            mapped_regions: shared_memory
                .filter(|_| is_dynamic)
                .map(|memory| MappedRegions::new(memory, table.neighbours.len())),
            table,
            protocols,
            worker,
            key,
            interfaces,
            device,
            label,
            is_dynamic,
        })
    }

    #[inline]
    pub(crate) fn is_threaded(&self) -> bool {
        self.threads.is_some()
    }

    #[inline]
    pub(crate) fn is_dynamic(&self) -> bool {
        self.is_dynamic
    }

    #[inline]
    pub(crate) fn peer(&self, rank: usize) -> Result<&Peer> {
        match self.peers.get(rank).or_else(|| self.table.peers.get_paged(rank)) {
            Some(peer) => Ok(peer),
            None => Err(Error::NoSuchRank { rank: rank.cast_signed(), ranks: self.table.ranks() }),
        }
    }

    #[inline]
    pub(crate) fn has_device(&self) -> bool {
        self.device.is_some()
    }

    /// Runs `start`, which starts one operation. Unless that was done by loads and stores, it also returns
    /// the protocol's name, and whether that is a GPU's or a NIC's, which no mapping would replace.
    #[inline]
    pub(crate) fn with_protocol<T>(
        &self,
        start: impl FnOnce() -> T,
    ) -> (T, Option<(&'static str, bool)>) {
        let (answer, protocol) = self.thread().with_protocol(start);
        let protocol = protocol.filter(|&protocol| !ptr::eq(protocol, &mapped::MAPPED));
        let needs_device = |protocol| {
            [&DEVICE_MAPPED, &STAGED, &NIC_ATOMIC].into_iter().any(|one| ptr::eq(one, protocol))
        };
        (answer, protocol.map(|protocol| (protocol.name, needs_device(protocol))))
    }

    pub(crate) fn protocols(&self, peer: &Peer) -> &Table {
        &self.protocols[usize::from(peer.table)]
    }

    pub(crate) fn attach(&self, memory: Span) -> Result<()> {
        let kind = MemoryKind::of(memory, self.device.as_deref())?;
        self.worker.with(|locked| {
            let WindowState { regions, control, .. } = &mut locked.handler.windows[self.key];
            regions.attach(memory, kind)?;
            if let (Some(mapped), Some(directory)) = (&self.mapped_regions, control.directory()) {
                mapped.offer(directory, memory);
            }
            Ok(())
        })
    }

    pub(crate) fn detach(&self, start: usize) -> Result<()> {
        self.burst.end();
        let mut revoking = Vec::new();
        self.worker.with(|Locked { network, handler }| {
            let WindowState { regions, control, region_keys, .. } = &mut handler.windows[self.key];
            regions.detach(start)?;
            // An empty region may have gone, and left one with the same start.
            if regions.check(start as u64, 0, 1).is_ok() {
                return Ok(());
            }
            if let Some(directory) = control.directory() {
                directory.remove(start as u64);
            }
            let holders = region_keys.as_mut().map(|keys| {
                keys.withdraw(&mut *network.interface(keys.interface).btl, start as u64)
            });
            for index in 0..handler.windows[self.key].peers.len() {
                let key = handler.windows[self.key].peers[index];
                rendezvous::withdraw_keys(&mut handler.context(network, key), false);
            }
            holders.into_iter().flatten().try_for_each(|(key, flag)| {
                let mut context = handler.context(network, key);
                region_keys::revoke(&mut context, flag)?;
                let revoked = context.peer.outstanding.counters(FlushLevel::Ordered);
                revoking.push((context.peer.rank, revoked));
                Ok(())
            })
        })?;
        revoking.into_iter().try_for_each(|(rank, revoked)| {
            self.wait_on(rank, Awaited::Completion(rank), |context| {
                Ok(context.peer.outstanding.has_reached(revoked))
            })
        })
    }

    pub(crate) fn order_accumulates(&self, are_ordered: bool) -> Result<()> {
        self.worker.with(|locked| {
            locked.handler.windows[self.key].orders_accumulates = are_ordered;
            Ok(())
        })
    }

    #[inline]
    fn thread(&self) -> &ThreadState {
        let Some(threads) = &self.threads else { return &self.serial };
        threads.current()
    }

    #[inline(always)]
    fn context<'a>(&self, locked: &'a mut Locked<Dispatcher>, rank: usize) -> Context<'a> {
        let key = locked.handler.key(self.key, rank, self.table.peer(rank));
        locked.handler.context(&mut locked.network, key)
    }

    /// Takes one step with a rank.
    fn step<T>(&self, rank: usize, step: impl FnOnce(&mut Context<'_>) -> T) -> Result<T> {
        self.worker.with(|locked| Ok(step(&mut self.context(locked, rank))))
    }
}

/// Operations.
impl Origin {
    /// Starts a non-empty operation on `peer`, which has this rank, by the protocol that its table names.
    /// The error is boxed, since a result that is returned in memory stalls a burst.
    #[inline(always)]
    pub(crate) fn start(
        &self,
        rank: usize,
        peer: &Peer,
        checked: Checked<'_>,
        mode: impl FnOnce() -> Mode,
    ) -> Result<(), Box<Error>> {
        let class = classify(&checked, self.table.nic_atomics);
        if peer.mapped_classes >> class as u8 & 1 == 1 {
            self.apply_mapped(peer, &checked);
            return Ok(());
        }
        if self.mapped_regions.is_some()
            && self.device.is_none()
            && self.try_mapped_region(peer, class, &checked)
        {
            return Ok(());
        }
        // A copy, so that only this branch stores it.
        self.start_by_table(rank, peer, class, &{ checked }, mode())
    }

    #[inline(always)]
    fn apply_mapped(&self, peer: &Peer, checked: &Checked<'_>) {
        let (start, control) = mapped::mapping(peer);
        // SAFETY: the checked place lies in the peer's window, all of which is mapped.
        unsafe { self.apply_at(start, (control, peer.place), checked) }
    }

    /// # Safety
    /// As for [`mapped::apply_at`], until the burst ends.
    #[inline(always)]
    unsafe fn apply_at(&self, start: *mut u8, owner: (Control, u32), checked: &Checked<'_>) {
        let len = checked.operation.len;
        // Among threads the flag is always set, so none of them writes it.
        if checked.operation.action.writes() && !self.is_unfenced.load(Relaxed) {
            self.is_unfenced.store(true, Relaxed);
        }
        self.thread().count_mapped(len);
        // SAFETY: the caller's promise.
        unsafe {
            if !self.burst.take(start, owner, checked) {
                mapped::apply_at(start, owner.0, self.table.rank, checked, 0..len);
            }
        }
    }

    /// Applies an operation on host buffers if it lies in a mapped region, and returns whether it has.
    #[inline(always)]
    fn try_mapped_region(&self, peer: &Peer, class: Class, checked: &Checked<'_>) -> bool {
        let (Some(regions), Some(control)) = (&self.mapped_regions, peer.control) else {
            return false;
        };
        // It must not overtake one that spans regions, and so went as a message.
        if class == Class::Accumulate && peer.is_busy.load(Acquire) {
            return false;
        }
        let Some(start) = regions.find(peer, checked, self.thread(), &self.burst) else {
            return false;
        };
        // SAFETY: `find` has checked the place against a region that is mapped, and ends the burst before it unmaps any.
        unsafe { self.apply_at(start, (control, peer.place), checked) };
        true
    }

    #[inline(never)]
    fn start_by_table(
        &self,
        rank: usize,
        peer: &Peer,
        class: Class,
        checked: &Checked<'_>,
        mode: Mode,
    ) -> Result<(), Box<Error>> {
        let len = checked.operation.len;
        if peer.control.is_some() && (peer.memory.is_some() || self.is_dynamic) {
            self.burst.end();
        }
        let table = self.protocols(peer);
        let mut protocol = table.select(class, size(class, checked));
        let is_plain_copy = matches!(class, Class::Put | Class::Get);
        if is_plain_copy && table.serves(Class::Burst) && peer.is_busy.load(Relaxed) {
            protocol = table.find(Class::Burst, len).unwrap_or(protocol);
        }
        if let Some(device) = &self.device
            && self.start_with_device(&**device, (rank, peer), class, checked, mode)?
        {
            return Ok(());
        }
        let mut queued = None;
        self.worker.with(
            #[inline(always)]
            |locked| {
                let key = locked.handler.key(self.key, rank, peer);
                let mut context = locked.handler.context(&mut locked.network, key);
                context.window.check()?;
                context.mark_busy();
                if mode.locks_all && peer.control.is_none() {
                    synchronisation::request_lock(&mut context, LockMode::All);
                }
                if class == Class::NicAccumulate || peer.memory.is_some() {
                    self.count_elsewhere(&mut context, class, len);
                } else {
                    context.endpoint.interface().counts.add(len);
                    context.queues.private_operations +=
                        u64::from(peer.control.is_some() & !self.is_dynamic);
                }
                if is_plain_copy
                    && table.serves(Class::WhileAway)
                    && let Some(class) = rdma::class_while_away(&mut context)
                {
                    protocol = table.find(class, len).unwrap_or(protocol);
                }
                self.thread().note_protocol(protocol);
                if ptr::eq(protocol, &MESSAGE)
                    && context.may_start()
                    && message::try_send_whole(&mut context, checked)
                {
                    return Ok(());
                }
                context.start(checked, Task::new(protocol)).map(|count| queued = count)
            },
        )?;
        match queued {
            Some(count) if !mode.is_request => Ok(self.await_dequeue(rank, count)?),
            _ => Ok(()),
        }
    }

    /// In a process with a device, starts an operation that needs it or is mapped. Returns whether it has.
    #[cold]
    fn start_with_device(
        &self,
        device: &dyn Device,
        (rank, peer): (usize, &Peer),
        class: Class,
        checked: &Checked<'_>,
        mode: Mode,
    ) -> Result<bool> {
        let len = checked.operation.len;
        let on_device = match mode.has_host_buffers {
            true => OnDevice::NONE,
            false => OnDevice::of(checked.operation, device)?,
        };
        let with_buffers = if on_device == OnDevice::NONE { class } else { Class::DeviceBuffer };
        let mut protocol = self.protocols(peer).select(with_buffers, size(with_buffers, checked));
        if ptr::eq(protocol, &mapped::MAPPED) && !peer.is_busy.load(Acquire) {
            self.apply_mapped(peer, checked);
            return Ok(true);
        }
        let is_in_place = ptr::eq(protocol, &DEVICE_MAPPED);
        if is_in_place && !device_mapped::accepts(device, &self.table, rank, checked) {
            protocol = &STAGED;
        } else if !is_in_place && on_device == OnDevice::NONE {
            return Ok(self.try_mapped_region(peer, class, checked));
        }
        self.thread().note_protocol(protocol);
        let may_wait_in_queue = ptr::eq(protocol, &STAGED) && len <= staged::BURST_LEN;
        let awaited = self.step(rank, |context| -> Result<_> {
            context.window.check()?;
            context.mark_busy();
            if mode.locks_all && peer.control.is_none() {
                synchronisation::request_lock(context, LockMode::All);
            }
            if class == Class::NicAccumulate || peer.memory.is_some() || is_in_place {
                self.count_elsewhere(context, class, len);
            } else {
                context.endpoint.interface().counts.add(len);
            }
            let mut task = Task { on_device, ..Task::new(protocol) };
            if may_wait_in_queue && context.peer.queue_len() < staged::BURST {
                staged::read_ahead(context, checked, &mut task)?;
                return context.start(checked, task).map(|_| None);
            }
            context.start(checked, task)
        })??;
        match awaited {
            _ if mode.is_request => {}
            // It must arrive even if the application now waits outside MPI.
            _ if checked.notify.is_some() => self.await_operations(rank, FlushLevel::Ordered)?,
            Some(count) => self.await_dequeue(rank, count)?,
            None => {}
        }
        Ok(true)
    }

    #[inline(never)]
    fn await_dequeue(&self, rank: usize, count: u64) -> Result<()> {
        self.wait_on(rank, Awaited::Credit(rank), |context| Ok(context.has_dequeued(count)))
    }

    /// Counts an operation under the path that it takes, where that is not its peer's BTL.
    #[cold]
    fn count_elsewhere(&self, context: &mut Context<'_>, class: Class, len: usize) {
        match self.table.keys.last() {
            Some(keys) if class == Class::NicAccumulate => {
                context.endpoint.interfaces[keys.interface].counts.add(len)
            }
            _ => self.thread().count_mapped(len),
        }
    }

    /// Whether all operations on a rank are locally complete. If not, and a request is named,
    /// [`Dispatcher::finished_request`] gives it once they are.
    #[inline]
    pub(crate) fn test_local(
        &self,
        rank: usize,
        peer: &Peer,
        request: Option<RequestId>,
    ) -> Result<Posted> {
        self.burst.end();
        let is_complete = !peer.is_busy.load(Acquire) || self.test_busy(rank, request)?;
        if is_complete {
            self.after_flush(FlushLevel::Local);
        }
        Ok(if is_complete { Posted::Done } else { Posted::Pending })
    }

    #[inline(never)]
    fn test_busy(&self, rank: usize, request: Option<RequestId>) -> Result<bool> {
        self.worker.with(|locked| {
            locked.handler.check(self.key)?;
            let mut context = self.context(locked, rank);
            let is_complete = context.is_locally_complete();
            match request {
                _ if is_complete => context.send_soon(),
                Some(request) => context.add_request(request),
                None => {}
            }
            Ok(is_complete)
        })
    }
}

/// Flushes.
impl Origin {
    /// Completes the operations on one rank, and reports an error that has come back from one.
    #[inline(always)]
    pub(crate) fn flush(&self, rank: usize, peer: &Peer, level: FlushLevel) -> Result<()> {
        self.burst.end();
        if peer.is_busy.load(Acquire) {
            self.flush_busy(rank, level).inspect_err(|_| self.after_failed_flush(level))?;
        }
        self.after_flush(level);
        Ok(())
    }

    /// As [`Self::flush`], for all ranks.
    #[inline(always)]
    pub(crate) fn flush_all(&self, level: FlushLevel) -> Result<()> {
        self.await_all_operations(level).inspect_err(|_| self.after_failed_flush(level))?;
        self.after_flush(level);
        Ok(())
    }

    /// One operation's error leaves the others complete.
    #[cold]
    fn after_failed_flush(&self, level: FlushLevel) {
        self.after_flush(level);
    }

    /// As [`Self::flush`], but without the memory fence, for a caller that releases a lock or signal next.
    #[inline]
    pub(crate) fn await_operations(&self, rank: usize, level: FlushLevel) -> Result<()> {
        self.burst.end();
        if self.table.peer(rank).is_busy.load(Acquire) {
            self.flush_busy(rank, level)
        } else {
            Ok(())
        }
    }

    /// As [`Self::await_operations`], for all ranks.
    #[inline]
    pub(crate) fn await_all_operations(&self, level: FlushLevel) -> Result<()> {
        self.burst.end();
        if self.table.is_busy.load(Acquire) { self.flush_all_busy(level) } else { Ok(()) }
    }

    /// Whether some mapped operations have not been applied yet.
    #[inline]
    pub(crate) fn has_burst(&self) -> bool {
        self.burst.is_waiting()
    }

    /// Makes this rank's mapped operations and its own stores visible.
    #[inline]
    pub(crate) fn sync(&self) {
        self.burst.end();
        self.count_polling_call();
        fence(SeqCst);
    }

    /// Completes mapped operations: no later load may pass their stores, or run ahead of their loads.
    #[inline]
    fn after_flush(&self, level: FlushLevel) {
        if level == FlushLevel::Remote && self.is_unfenced.load(Relaxed) {
            if !self.is_threaded() {
                self.is_unfenced.store(false, Relaxed);
            }
            fence(SeqCst);
        }
        fence(Acquire);
        self.count_polling_call();
    }

    /// Drives progress now and then, for a program that polls its window and so never waits here.
    #[inline]
    pub(crate) fn count_polling_call(&self) {
        if self.thread().is_due_for_break() {
            self.worker.pool.take_break();
        }
    }

    #[inline(never)]
    fn flush_busy(&self, rank: usize, level: FlushLevel) -> Result<()> {
        let mut flush = None;
        self.wait_on(rank, Awaited::Completion(rank), |context| {
            let flush = flush.get_or_insert_with(|| context.begin_flush(level));
            if context.is_flushed(flush) {
                context.end_flush(level).map(|()| true)
            } else {
                Ok(false)
            }
        })
    }

    #[inline(never)]
    fn flush_all_busy(&self, level: FlushLevel) -> Result<()> {
        // All are asked before any is waited for.
        let mut ahead = SmallVec::<[_; 16]>::new();
        self.worker.with(|Locked { network, handler }| {
            for index in 0..handler.windows[self.key].active.len() {
                let mut context = handler.context(network, handler.windows[self.key].active[index]);
                let mut flush = context.begin_flush(level);
                if !context.is_flushed(&mut flush) {
                    ahead.push((context.peer.rank, flush));
                }
            }
            Ok(())
        })?;
        for (rank, mut flush) in ahead {
            self.wait(rank, Awaited::Completion(rank), self.interfaces, |context| {
                Ok(context.is_flushed(&mut flush))
            })?;
        }
        if level == FlushLevel::Ordered {
            return Ok(());
        }
        self.worker
            .with(|Locked { network, handler }| handler.end_flush_all(network, self.key, level))
    }

    /// Whether there is something under way, and all of it ends at `rank`. A fetch ends here instead,
    /// perhaps in memory that other ranks will read.
    pub(crate) fn only_writes_to(&self, rank: usize) -> bool {
        let only_writes = |Locked { handler, .. }: &mut Locked<Dispatcher>| {
            let mut active =
                handler.windows[self.key].active.iter().map(|&key| &handler.peers[key as usize]);
            Ok(active.all(|peer| {
                peer.rank == rank && !peer.outstanding.awaits_data() && !peer.has_queue()
            }))
        };
        self.table.is_busy.load(Acquire) && self.worker.with(only_writes).unwrap_or(false)
    }
}

/// Signals and locks.
impl Origin {
    /// Signals a rank at once, in no order with operations.
    #[inline]
    pub(crate) fn announce(&self, rank: usize, signal: Signal) -> Result<()> {
        let Some(control) = self.table.peer(rank).control else {
            return self.step(rank, |context| synchronisation::announce(context, signal));
        };
        control.signals().raise(signal, self.table.rank);
        Ok(())
    }

    /// Signals a rank behind all operations on it. Unless it `pushes`, the signal leaves with the next flush.
    #[inline]
    pub(crate) fn signal_behind(&self, rank: usize, signal: Signal, pushes: bool) -> Result<()> {
        self.burst.end();
        let peer = self.table.peer(rank);
        // A notification is an operation, so the next flush has to cover it.
        if !peer.is_busy.load(Acquire) && (peer.control.is_some() || !pushes) {
            return self.announce(rank, signal);
        }
        self.await_operations(rank, FlushLevel::Ordered)?;
        self.step(rank, |context| {
            synchronisation::signal(context, signal);
            if pushes {
                context.endpoint.push();
            }
        })
    }

    /// Asks a rank how many notification counters it has.
    pub(crate) fn ask_for_counters(&self, rank: usize) -> Result<usize> {
        let (mut answer, mut answered_at) = ([0], None);
        self.wait_on(rank, Awaited::Completion(rank), |context| {
            // SAFETY: the wait lasts until the reply has come or the window has failed.
            let ask = || unsafe { context.request(Command::CountersRequest, &[], &mut answer) };
            let point = *answered_at.get_or_insert_with(ask);
            Ok(context.peer.outstanding.has_reached(point))
        })?;
        Ok(answer[0].into())
    }

    /// Lets in an origin that uses [`Self::request_start`].
    pub(crate) fn post(&self, rank: usize) -> Result<()> {
        self.step(rank, dispatch::post)
    }

    /// Has the target defer what follows until it has posted. Unless the start is lazy, waits for that.
    pub(crate) fn request_start(&self, rank: usize, is_lazy: bool) -> Result<()> {
        self.step(rank, |context| synchronisation::open_epoch(context, Command::Start))?;
        if is_lazy { Ok(()) } else { self.await_grant(rank, Awaited::Post(rank)) }
    }

    /// Ends the epoch of [`Self::request_start`], behind all operations. The next flush sends it.
    pub(crate) fn request_complete(&self, rank: usize) -> Result<()> {
        self.close_epoch(rank, Command::Signal(Signal::Complete))
    }

    /// Gives back the lock of [`Self::request_lock`], behind all operations. The next flush sends it.
    pub(crate) fn request_unlock(&self, rank: usize) -> Result<()> {
        self.close_epoch(rank, Command::Unlock)
    }

    /// It does so even if the window has failed, so that no ticket is left at the target.
    fn close_epoch(&self, rank: usize, command: Command) -> Result<()> {
        let ordered = self.await_operations(rank, FlushLevel::Ordered);
        ordered.and(self.step(rank, |context| synchronisation::close_epoch(context, command)))
    }

    /// As [`Self::request_unlock`], for every lock that `lock_all` has asked for.
    pub(crate) fn request_unlock_all(&self) -> Result<()> {
        let ordered = self.await_all_operations(FlushLevel::Ordered);
        if self.signal_interfaces.is_empty() {
            return ordered;
        }
        ordered.and(self.worker.with(|Locked { network, handler }| {
            while let Some(key) = handler.windows[self.key].locked_by_lock_all.pop() {
                synchronisation::close_epoch(&mut handler.context(network, key), Command::Unlock);
            }
            Ok(())
        }))
    }

    /// Asks a rank for its lock by a message. A lazy lock is not waited for, until this thread's next.
    pub(crate) fn request_lock(&self, rank: usize, mode: LockMode, is_lazy: bool) -> Result<()> {
        let number = self.step(rank, |context| {
            synchronisation::request_lock(context, mode);
            context.peer.lock_requests
        })?;
        if is_lazy {
            let (worker, window) = (self.worker.index, self.table.peer(self.table.rank).window);
            self.thread().set_lazy_lock(PendingLock { worker, window, rank, number });
            return Ok(());
        }
        // The unlock follows the request, so the target releases the lock as soon as it grants it.
        self.await_grant(rank, Awaited::Lock(rank)).inspect_err(|_| {
            if mode != LockMode::All {
                _ = self.request_unlock(rank);
            }
        })
    }

    /// Waits until the lock or start that a rank was asked for is granted.
    fn await_grant(&self, rank: usize, what: Awaited) -> Result<()> {
        self.wait_on(rank, what, |context| Ok(context.is_granted()))
    }

    /// Waits for the lock that this thread last asked for, in any window. Programs that all lock in one
    /// order expect no deadlock, so a new lock must not overtake it.
    #[inline]
    pub(crate) fn await_lazy_lock(&self) -> Result<()> {
        self.thread().take_lazy_lock().map_or(Ok(()), |lock| self.await_earlier_lock(lock))
    }

    #[inline(never)]
    fn await_earlier_lock(&self, lock: PendingLock) -> Result<()> {
        let worker: &Worker<_> =
            self.worker.pool.workers().nth(lock.worker).expect("a worker stays");
        let is_settled = |Locked { network, handler }: &mut Locked<Dispatcher>| {
            let alive =
                handler.find_window(lock.window).filter(|&window| handler.check(window).is_ok());
            let Some(window) = alive else { return Ok(true) };
            let key = handler.windows[window].table.peer(lock.rank).state.load(Relaxed) - 1;
            let mut context = handler.context(network, key);
            Ok(context.peer.lock_requests != lock.number || context.is_granted())
        };
        self.spin_until(Awaited::Lock(lock.rank), || {
            worker.progress();
            worker.with(is_settled).unwrap_or(true)
        })
    }

    /// Takes the lock in a mapped control block.
    #[inline]
    pub(crate) fn acquire(&self, rank: usize, control: Control, mode: LockMode) -> Result<()> {
        let mut ticket = control.lock().request(mode);
        if !control.lock().try_acquire(&mut ticket) {
            self.await_ticket(rank, LockTicket { window: self.key, control, mode, ticket })?;
        }
        control.lock().note_holder(self.table.rank);
        Ok(())
    }

    #[inline(never)]
    fn await_ticket(&self, rank: usize, mut queued: LockTicket) -> Result<()> {
        self.table.lock_waits.own_requests.fetch_add(1, Relaxed);
        let (runtime, LockTicket { control, ticket, .. }) =
            (self.worker.pool.runtime(), &mut queued);
        let is_held = || control.lock().retry(ticket, runtime.now(), Policy::LOCK_PATIENCE);
        self.spin_until(Awaited::Lock(rank), is_held).inspect_err(|_| {
            // The tickets behind this one could never have their turn.
            _ = self.worker.with(|locked| {
                locked.handler.abandoned.push(queued);
                self.context(locked, rank).endpoint.start_send_timer();
                Ok(())
            });
        })
    }
}

/// Waiting.
impl Origin {
    /// As [`Self::wait`], polling only where that rank's traffic comes.
    #[inline]
    fn wait_on(
        &self,
        rank: usize,
        what: Awaited,
        is_over: impl FnMut(&mut Context<'_>) -> Result<bool>,
    ) -> Result<()> {
        // Atomics go through the NIC even to a peer that another BTL serves.
        let interfaces = match self.table.nic_atomics.elements {
            0 => InterfaceSet::NONE.with(self.table.keys(self.table.peer(rank)).interface),
            _ => self.interfaces,
        };
        self.wait(rank, what, interfaces, is_over)
    }

    /// Polls `interfaces` until `is_over` says so of a rank. It is asked once before any polling.
    #[inline]
    fn wait(
        &self,
        rank: usize,
        what: Awaited,
        interfaces: InterfaceSet,
        mut is_over: impl FnMut(&mut Context<'_>) -> Result<bool>,
    ) -> Result<()> {
        let (mut waiter, runtime) = (Waiter::new(&self.worker, what), self.worker.pool.runtime());
        let (mut polled, mut advances) = (InterfaceSet::NONE, 0);
        loop {
            let has_ended = self.worker.with(|locked| {
                locked.poll_once(polled, runtime);
                let mut context = self.context(locked, rank);
                context.window.check()?;
                let has_ended = is_over(&mut context)?;
                if !has_ended {
                    if std::mem::replace(&mut advances, context.peer.advances) != advances {
                        waiter.restart();
                    }
                    locked.network.push_all();
                }
                Ok(has_ended)
            })?;
            if has_ended {
                return Ok(());
            }
            polled = interfaces;
            self.turn(&mut waiter)?;
        }
    }

    /// Waits until `is_over`, which looks at a control block and needs no lock.
    #[inline]
    pub(crate) fn spin_until(
        &self,
        what: Awaited,
        mut is_over: impl FnMut() -> bool,
    ) -> Result<()> {
        let mut waiter = Waiter::new(&self.worker, what);
        while !is_over() {
            self.poll_signals()?;
            self.turn(&mut waiter)?;
        }
        Ok(())
    }

    /// One turn of a wait for a signal.
    #[inline]
    pub(crate) fn poll_signals(&self) -> Result<()> {
        if self.signal_interfaces.is_empty() {
            self.worker.progress();
            return Ok(());
        }
        self.worker.with(|locked| {
            locked.network.push_all();
            locked.poll_once(self.signal_interfaces, self.worker.pool.runtime());
            Ok(())
        })
    }

    #[inline(always)]
    fn turn(&self, waiter: &mut Waiter<'_, Dispatcher>) -> Result<()> {
        match waiter.turn() {
            Turn::Spin => Ok(()),
            Turn::Check => self.check(),
            Turn::Stalled(waited) => self.report_stall(waiter.what, waited),
        }
    }

    #[cold]
    fn report_stall(&self, what: Awaited, waited: Duration) -> Result<()> {
        let pool = &self.worker.pool;
        let control = if let Awaited::Lock(rank) = what {
            self.table.get(rank).and_then(|peer| peer.control)
        } else {
            None
        };
        let holder = control.map(|control| control.lock().describe_holder());
        let call = pool.runtime().describe_call(self.label).map(|call| format!(", in {call}"));
        let details = holder.into_iter().chain(call).collect::<String>().into();
        if !pool.config.stall_is_error {
            pool.runtime()
                .warn(&format!("still waiting, after {} s, for {what}{details}", waited.as_secs()));
            return self.check();
        }
        self.worker.with(|Locked { network, handler }| {
            handler.fail_window(network, self.key, &Error::Stalled { what, waited, details });
            handler.check(self.key)
        })
    }

    /// Gives the rest of the process a turn, and fails if the window has.
    pub(crate) fn take_break(&self) -> Result<()> {
        self.worker.pool.take_break();
        self.check()
    }

    #[cold]
    fn check(&self) -> Result<()> {
        self.worker.with(|locked| locked.handler.check(self.key))
    }
}

impl Drop for Origin {
    fn drop(&mut self) {
        // A worker that has stopped has dropped its windows already.
        _ = self.worker.with(|Locked { network, handler }| {
            handler.remove_window(network, self.key);
            Ok(())
        });
    }
}
