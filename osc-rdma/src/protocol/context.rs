//! What a protocol works with under the worker's lock: the state of a window and of one of its peers.
//!
//! Nothing here waits. An operation that cannot finish at once joins its peer's queue, and progress
//! carries it on. Operations leave that queue in order, and no new one overtakes it.

use std::{
    any::Any,
    collections::VecDeque,
    sync::{
        Arc,
        atomic::Ordering::{Relaxed, Release},
    },
    time::Duration,
};

use slab::Slab;
use thin_vec::ThinVec;

use super::{
    datatypes::DatatypeCaches,
    device_transfers::DeviceTransfers,
    listed_keys::ListedKeys,
    locks::PeerLocks,
    order::{Access, Touched},
    outstanding::{Counters, Finished, FlushLevel, Holds, Outstanding, RequestId},
    peer::{FEW_PEERS, NicAtomics, PeerTable},
    region_keys::RegionKeys,
    unflushed::{Marks, Unflushed},
};
use crate::{
    btl::{Btl, BtlError, Posted, Registration, Token},
    control::{Control, Signal},
    error::{DeviceError, Error, Result},
    locking::{LockMode, Scope},
    memory::{
        device::{DeviceQueue, OnDevice, Submission},
        process_locks::ProcessLocks,
        region::{RefusedOperations, Regions},
    },
    operation::{Checked, Operand, OwnedChecked},
    sizes::Sizes,
    warnings::Warnings,
    wire::{Command, Record, Refusal, Reply},
    worker::{
        endpoint::{EndpointId, EndpointMut},
        interface::InterfaceId,
    },
};

/// How many transfers a worker keeps under way, and how many RDMA steps an endpoint does. A message
/// waits behind no more than those.
const MAX_TRANSFERS: usize = 256;
pub(super) const MAX_STEPS: usize = 4;

/// One way to carry an operation out.
pub(super) struct Protocol {
    pub(super) name: &'static str,
    /// The sizes at which it serves a class of operations on a kind of peer.
    pub(super) probe: fn(&PeerKind, Class) -> Sizes,
    /// Goes on as far as it can without waiting, and returns whether the operation needs no more calls.
    pub(super) advance: fn(&mut Context<'_>, &Checked<'_>, &mut Task) -> Result<bool>,
}

/// What the choice of protocol depends on, beside an operation's size.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Class {
    /// A put that is consecutive at both ends.
    Put,
    /// Such a get.
    Get,
    /// Any other put or get. Its size is that of the mean block at the target.
    Noncontiguous,
    /// A put or get with a notification, which has to follow the data without a round trip.
    Notified,
    Accumulate,
    /// An accumulate on one of the window's [`NicAtomics`].
    NicAccumulate,
    /// Any operation with a buffer in device memory.
    DeviceBuffer,
    /// A contiguous put or get that would otherwise have to wake its target's progress thread.
    WhileAway,
    /// The same, behind several others since the last flush.
    BurstWhileAway,
    /// A contiguous put or get behind another operation since the last flush.
    Burst,
}

impl Class {
    /// Whether the CPU at either end can apply it as it is.
    pub(super) fn is_for_the_cpu(self) -> bool {
        matches!(
            self,
            Self::Put | Self::Get | Self::Noncontiguous | Self::Notified | Self::Accumulate
        )
    }
}

/// All that protocols need to know of a peer to say what they serve.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct PeerKind {
    pub(crate) is_mapped: bool,
    /// Whether its memory is a device's, and this rank's device can reach it.
    pub(crate) is_device_mapped: bool,
    /// Whether the BTL of this host reaches it.
    pub(crate) is_neighbour: bool,
    /// Whether its memory is attached later, so that no key for it is known here.
    pub(crate) is_dynamic: bool,
    /// When to use its BTL's RDMA, if that can reach its memory.
    pub(crate) rdma: Option<RdmaRules>,
    pub(crate) nic_atomics: NicAtomics,
    /// Whether buffers may be in device memory.
    pub(crate) has_device: bool,
}

/// The sizes at which one window uses the RDMA of one BTL. See [`RdmaSizes`](crate::RdmaSizes).
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct RdmaRules {
    /// Whether a NIC carries it out, without the target's CPU.
    pub(crate) is_offloaded: bool,
    pub(crate) put: Sizes,
    pub(crate) get: Sizes,
    pub(crate) blocks: Sizes,
    pub(crate) bypass: Sizes,
}

/// How far an operation has got.
pub(super) struct Task {
    pub(super) protocol: &'static Protocol,
    pub(super) on_device: OnDevice,
    /// The bytes that have been sent or posted.
    pub(super) done: usize,
    /// Whatever else the protocol has to remember. It does not move.
    pub(super) state: Option<Box<dyn Any + Send>>,
}

impl Task {
    #[inline]
    pub(super) fn new(protocol: &'static Protocol) -> Self {
        Self { protocol, on_device: OnDevice::NONE, done: 0, state: None }
    }

    pub(super) fn state<T: Any + Send>(&mut self, first: impl FnOnce() -> T) -> &mut T {
        let state = self.state.get_or_insert_with(|| Box::new(first()));
        state.downcast_mut().expect("a protocol has one type of state")
    }
}

struct Queued {
    operation: OwnedChecked,
    task: Task,
    /// The requests that cover it and nothing queued behind it.
    requests: Vec<RequestId>,
}

/// A flush of one peer: first the queue has to get this far, and then the counters.
#[derive(Clone, Copy)]
pub(super) struct Flush {
    level: FlushLevel,
    dequeued: u64,
    counters: Option<Counters>,
}

impl Flush {
    /// One that does not wait for the queue.
    pub(super) fn of_what_has_left(level: FlushLevel) -> Self {
        Self { level, dequeued: 0, counters: None }
    }
}

/// Something that the peer, or the ranks of this host, may see only when the device has applied all before it.
pub(super) enum Effect {
    /// An operation on device memory, to be answered when it is over.
    Applying {
        submission: Result<Submission, DeviceError>,
        fetches: bool,
        notify: Option<u8>,
    },
    Reply(Reply, Vec<u8>),
    Signal(Signal),
    Unlock(Scope, LockMode),
}

pub(super) struct WindowState {
    pub(super) table: Arc<PeerTable>,
    pub(super) regions: Regions,
    pub(super) device: Option<DeviceQueue>,
    pub(super) control: Control,
    pub(super) range_locks: Arc<ProcessLocks>,
    /// The keys of its peers' states: all, the busy ones with some that no longer are, and those that the
    /// window's lock has been lent to since the last recall.
    pub(super) peers: Vec<u32>,
    pub(super) active: Vec<u32>,
    pub(super) borrowers: Vec<u32>,
    /// Those of the process, and the index of this worker there.
    pub(super) unflushed: Arc<Unflushed>,
    pub(super) worker: usize,
    pub(super) stall_after: Duration,
    pub(super) warnings: Arc<Warnings>,
    /// Whether accumulates on the same bytes take effect in the order of their calls.
    pub(super) orders_accumulates: bool,
    /// Of a dynamic window, once a NIC needs them.
    pub(super) region_keys: Option<Box<RegionKeys>>,
    pub(super) listed_keys: ListedKeys,
    /// Why nothing more can be promised of this window.
    pub(super) failure: Option<Error>,
}

impl WindowState {
    /// Whether a peer should give its room back when it falls idle.
    #[inline]
    pub(super) fn has_many_peers(&self) -> bool {
        self.peers.len() > FEW_PEERS
    }

    #[inline]
    pub(super) fn check(&self) -> Result<()> {
        self.failure.as_ref().map_or(Ok(()), |error| Err(error.clone()))
    }
}

/// What a window has going on with one rank, in both directions. It is made on first use.
///
/// There may be thousands, so the lists that are mostly empty take one word.
pub(super) struct PeerState {
    pub(super) key: u32,
    pub(super) window: usize,
    pub(super) rank: usize,
    pub(super) endpoint: EndpointId,
    /// Whether it is in [`WindowState::active`], and in [`Queues::pending`].
    pub(super) is_active: bool,
    pub(super) is_pending: bool,

    pub(super) locks: PeerLocks,

    pub(super) outstanding: Outstanding,
    pub(super) unflushed: Marks,
    /// What its messages and its transfers touch, each since none was under way.
    by_messages: Touched,
    by_transfers: Touched,
    /// How many operations since the last flush have gone past its CPU because that was away.
    pub(super) while_away: u8,
    queue: VecDeque<Queued>,
    /// How many operations have left the queue.
    dequeued: u64,
    /// Changes whenever a queued operation moves.
    pub(super) advances: u32,
    pub(super) device_transfers: Option<Box<DeviceTransfers>>,

    pub(super) refused: RefusedOperations,
    /// The ranges of a dynamic window that are registered for the peer, by offset.
    pub(super) registrations: ThinVec<(u64, Registration)>,
    effects: VecDeque<Effect>,
}

impl PeerState {
    pub(super) fn new(key: u32, window: usize, rank: usize, endpoint: EndpointId) -> Self {
        let (locks, outstanding, unflushed, queue, refused, registrations, effects) =
            Default::default();
        let (by_messages, by_transfers) = Default::default();
        Self {
            key,
            window,
            rank,
            endpoint,
            locks,
            outstanding,
            unflushed,
            by_messages,
            by_transfers,
            queue,
            refused,
            registrations,
            effects,
            is_active: false,
            is_pending: false,
            while_away: 0,
            dequeued: 0,
            advances: 0,
            device_transfers: None,
        }
    }

    #[inline]
    pub(super) fn is_idle(&self) -> bool {
        self.outstanding.is_idle() && self.queue.is_empty()
    }

    /// Gives back the room of an idle origin's queues.
    #[inline(never)]
    fn shrink(&mut self) {
        self.queue.shrink_to_fit();
        self.outstanding.shrink();
        self.device_transfers.take_if(|transfers| transfers.is_empty());
    }

    pub(super) fn queue_len(&self) -> usize {
        self.queue.len()
    }

    #[inline]
    pub(super) fn has_queue(&self) -> bool {
        !self.queue.is_empty()
    }

    /// Whether it has work that no event will announce.
    pub(super) fn has_pending(&self) -> bool {
        self.has_queue()
            || self.has_effects()
            || self.locks.has_waiting_claim()
            || self.device_transfers.as_ref().is_some_and(|transfers| !transfers.is_empty())
    }

    /// Whether replies have to wait for the device.
    #[inline]
    pub(super) fn has_effects(&self) -> bool {
        !self.effects.is_empty()
    }

    /// Fails its requests and drops its queue. Returns how many replies it no longer waits for.
    pub(super) fn abandon(&mut self, error: &Error, finished: &mut Finished) -> usize {
        for Queued { task, requests, .. } in self.queue.drain(..) {
            requests.into_iter().for_each(|request| self.outstanding.add_request(request, Ok(())));
            // A transfer that nobody waits for any more may yet write to a buffer in the task's state.
            std::mem::forget(task);
        }
        std::mem::forget(self.device_transfers.take());
        self.outstanding.abandon(error, finished)
    }
}

/// A transfer under way. It has no peer once its window is gone.
pub(super) struct Transfer {
    pub(super) peer: Option<(u32, u64)>,
    pub(super) endpoint: EndpointId,
    pub(super) len: usize,
}

/// What the windows of a worker have in common.
#[derive(Default)]
pub(super) struct Queues {
    /// By token.
    pub(super) transfers: Slab<Transfer>,
    /// The peers whose queue, lock request or device operations progress has to go on with.
    pub(super) pending: VecDeque<u32>,
    /// The peers to recall a window's lock from.
    pub(super) recalls: Vec<u32>,
    /// By stage, the peers that may have [unflushed](super::unflushed) operations.
    pub(super) unflushed: [Vec<u32>; 2],
    pub(super) finished: Finished,
    /// The operations that would have been mapped, had their target's memory been shareable.
    pub(super) private_operations: u64,
}

/// One peer of one window, with all that can be done about it.
pub(super) struct Context<'a> {
    pub(super) window: &'a mut WindowState,
    pub(super) peer: &'a mut PeerState,
    pub(super) queues: &'a mut Queues,
    pub(super) datatypes: &'a mut DatatypeCaches,
    pub(super) endpoint: EndpointMut<'a>,
}

/// Records, in both roles.
impl Context<'_> {
    /// Has the peer take the next commands and replies as this window's.
    #[inline]
    pub(super) fn select(&mut self) {
        if self.endpoint.state.selected_out != Some(self.peer.key) {
            self.append_select();
        }
    }

    #[cold]
    fn append_select(&mut self) {
        let table = &self.window.table;
        self.endpoint.state.selected_out = Some(self.peer.key);
        self.endpoint.append(Record::Select {
            window: table.peer(self.peer.rank).window,
            rank: table.rank as u32,
        });
    }

    #[inline(never)]
    pub(super) fn append(&mut self, record: Record, payload: &[u8]) {
        self.select();
        self.endpoint.append_with(record, |space| space.copy_from_slice(payload));
    }

    /// Has progress come back to this peer until it has nothing pending.
    pub(super) fn schedule(&mut self) {
        if !std::mem::replace(&mut self.peer.is_pending, true) {
            self.queues.pending.push_back(self.peer.key);
        }
    }
}

/// As an origin.
impl Context<'_> {
    /// Tells flushes that this peer has something to wait for.
    #[inline]
    pub(super) fn mark_busy(&mut self) {
        self.window.table.peer(self.peer.rank).is_busy.store(true, Relaxed);
        if !self.peer.is_active {
            self.peer.is_active = true;
            self.window.active.push(self.peer.key);
            self.window.table.is_busy.store(true, Relaxed);
        }
    }

    /// Appends a command that the next flush confirms.
    pub(super) fn command(&mut self, command: Command, payload: &[u8]) {
        self.mark_busy();
        self.append(Record::Command(command), payload);
        self.peer.outstanding.is_unconfirmed = true;
    }

    /// Sends a command whose reply fills `answer`, and returns the point at which it has.
    ///
    /// # Safety
    /// `answer` must stay writable until then, or until the window has failed.
    pub(super) unsafe fn request(
        &mut self,
        command: Command,
        payload: &[u8],
        answer: &mut [u8],
    ) -> Counters {
        self.command(command, payload);
        let outstanding = &mut self.peer.outstanding;
        // SAFETY: the caller's promise.
        unsafe { outstanding.expect_data(Operand::Run(answer.as_mut_ptr()), answer.len()) };
        self.endpoint.await_reply();
        self.endpoint.push();
        self.peer.outstanding.counters(FlushLevel::Local).only_replies()
    }

    /// Makes sure that a reply will cover every command so far.
    #[inline]
    pub(super) fn confirm(&mut self) {
        if self.peer.outstanding.is_unconfirmed {
            self.select();
            self.endpoint.append(Record::Command(Command::Flush));
            self.endpoint.push();
            self.endpoint.await_reply();
            self.peer.outstanding.expect_flushed();
        }
    }

    /// Notes that an operation goes as messages, unless it would overtake a transfer on the same bytes.
    #[inline]
    pub(super) fn admit_message(&mut self, access: Access) -> bool {
        let PeerState { outstanding, by_messages, by_transfers, .. } = self.peer;
        if outstanding.has_transfers() && by_transfers.conflicts_with(&access) {
            return false;
        }
        if !outstanding.has_messages() {
            *by_messages = Touched::default();
        }
        by_messages.add(access);
        true
    }

    /// Whether messages that write may not have been applied yet.
    pub(super) fn has_writing_messages(&self) -> bool {
        self.peer.outstanding.has_messages() && self.peer.by_messages.has_writes()
    }

    /// Notes that an operation goes by RDMA, unless it would overtake another on the same bytes. What it then
    /// waits for has been asked for.
    pub(super) fn admit_transfer(&mut self, access: Access) -> bool {
        if self.peer.outstanding.has_messages() && self.peer.by_messages.conflicts_with(&access) {
            self.confirm();
            return false;
        }
        let PeerState { outstanding, by_transfers, .. } = self.peer;
        if !outstanding.has_transfers() {
            *by_transfers = Touched::default();
        } else if by_transfers.crosses(&access) {
            return false;
        }
        by_transfers.add(access);
        true
    }

    #[inline]
    pub(super) fn handle_reply(&mut self, reply: Reply, payload: &[u8]) {
        if self.peer.outstanding.handle_reply(self.peer.rank, reply, payload) {
            self.peer.outstanding.finish_requests(&mut self.queues.finished);
            self.endpoint.forget_replies(1);
        }
    }

    /// Whether a transfer of `len` bytes may start.
    pub(super) fn may_transfer(&mut self, interface: InterfaceId, len: usize) -> bool {
        let most = MAX_STEPS * self.endpoint.interfaces[interface].capabilities.rdma_step;
        self.queues.transfers.len() < MAX_TRANSFERS
            && self.endpoint.state.transferring + len <= most.max(len)
    }

    /// As [`Self::post`], or `None` if the transfer may not start yet.
    pub(super) fn transfer(
        &mut self,
        interface: InterfaceId,
        len: usize,
        holds: Holds,
        start: impl FnOnce(&mut dyn Btl, Token) -> Result<Posted, BtlError>,
    ) -> Option<Result<Posted, BtlError>> {
        self.may_transfer(interface, len).then(|| self.post(interface, len, holds, start))
    }

    /// Has `start` start a transfer of `len` bytes, and keeps track of it.
    pub(super) fn post(
        &mut self,
        interface: InterfaceId,
        len: usize,
        holds: Holds,
        start: impl FnOnce(&mut dyn Btl, Token) -> Result<Posted, BtlError>,
    ) -> Result<Posted, BtlError> {
        self.endpoint.note_use(interface);
        let token = Token(self.queues.transfers.vacant_key() as u64);
        let posted = start(&mut *self.endpoint.interfaces[interface].btl, token);
        if posted == Ok(Posted::Pending) {
            let peer = Some((self.peer.key, self.peer.outstanding.start_transfer(holds)));
            self.queues.transfers.insert(Transfer { peer, endpoint: self.peer.endpoint, len });
            self.endpoint.state.transferring += len;
        }
        posted
    }

    /// Starts an operation. If it has to be left to progress, returns how many will have left the queue
    /// once it has.
    #[cold]
    pub(super) fn start(&mut self, checked: &Checked<'_>, mut task: Task) -> Result<Option<u64>> {
        if !self.peer.has_queue() && (task.protocol.advance)(self, checked, &mut task)? {
            return Ok(None);
        }
        let operation = OwnedChecked::new(checked);
        self.peer.queue.push_back(Queued { operation, task, requests: Vec::new() });
        self.schedule();
        Ok(Some(self.peer.dequeued + self.peer.queue.len() as u64))
    }

    pub(super) fn has_dequeued(&self, count: u64) -> bool {
        self.peer.dequeued >= count
    }

    /// Goes on with the queue until an operation has to wait. Returns whether any has moved.
    pub(super) fn advance_queue(&mut self) -> bool {
        let before = self.peer.advances;
        while let Some(mut queued) = self.peer.queue.pop_front() {
            let (protocol, done) = (queued.task.protocol, queued.task.done);
            let outcome = (protocol.advance)(self, &queued.operation.get(), &mut queued.task);
            if matches!(outcome, Ok(false)) {
                self.peer.advances =
                    self.peer.advances.wrapping_add((queued.task.done > done).into());
                self.peer.queue.push_front(queued);
                break;
            }
            if !queued.requests.is_empty() && self.has_writing_messages() {
                self.note_local_completion();
            }
            let peer = &mut *self.peer;
            peer.advances = peer.advances.wrapping_add(1);
            peer.dequeued += 1;
            if let Err(error) = &outcome {
                peer.outstanding.note_error(error.clone(), |_| false);
            }
            for request in queued.requests {
                peer.outstanding.add_request(request, outcome.clone().map(drop));
            }
            peer.outstanding.finish_requests(&mut self.queues.finished);
        }
        self.peer.advances != before
    }

    /// Starts to flush all that has been issued so far.
    #[inline]
    pub(super) fn begin_flush(&self, level: FlushLevel) -> Flush {
        Flush { level, dequeued: self.peer.dequeued + self.peer.queue.len() as u64, counters: None }
    }

    /// Whether a flush is over. If not, what it waits for has been asked for.
    #[inline]
    pub(super) fn is_flushed(&mut self, flush: &mut Flush) -> bool {
        let counters = match flush.counters {
            Some(counters) => counters,
            None if !self.has_dequeued(flush.dequeued) => return false,
            None => {
                if flush.level == FlushLevel::Remote {
                    self.confirm();
                }
                *flush.counters.insert(self.peer.outstanding.counters(flush.level))
            }
        };
        self.peer.outstanding.has_reached(counters)
    }

    /// Ends a flush: reports an error that has come back, and lets the next flush skip an idle peer.
    #[inline]
    pub(super) fn end_flush(&mut self, level: FlushLevel) -> Result<()> {
        match level {
            FlushLevel::Ordered => return Ok(()),
            FlushLevel::Local => self.send_soon(),
            FlushLevel::Remote => {}
        }
        self.peer.while_away = 0;
        if self.window.has_many_peers() && self.peer.is_idle() {
            self.peer.shrink();
        }
        let outcome = self.peer.outstanding.report();
        self.update_busy();
        outcome
    }

    /// Lets the next flush skip this peer, if it would have nothing to wait for or to report.
    #[inline]
    pub(super) fn update_busy(&mut self) {
        let is_busy = !self.peer.is_idle() || self.peer.outstanding.has_error();
        if !is_busy {
            self.peer.unflushed.clear();
        }
        self.window.table.peer(self.peer.rank).is_busy.store(is_busy, Release);
    }

    /// Sees to it that locally complete operations leave even if the application now computes.
    ///
    /// This is Nagle's rule. A lone one leaves at once, and takes along the flush that is likely to
    /// follow. While that is unanswered, more are part of a burst: they share messages, and a timer
    /// sends the last.
    pub(super) fn send_soon(&mut self) {
        self.note_local_completion();
        if self.peer.outstanding.has_transfers() {
            // The NIC's transport may have had to put one off. It serves a neighbour's atomics too.
            let interface = self.window.table.keys.last().expect("a window has a BTL").interface;
            self.endpoint.start_timer_of(interface);
        }
        if !self.endpoint.has_unsent() {
            return;
        }
        if !self.peer.outstanding.awaits_reply() {
            self.confirm();
        }
        if self.endpoint.has_unsent() {
            self.endpoint.start_send_timer();
        }
    }

    /// Whether all that has been issued is locally complete.
    pub(super) fn is_locally_complete(&self) -> bool {
        let outstanding = &self.peer.outstanding;
        !self.peer.has_queue() && outstanding.has_reached(outstanding.counters(FlushLevel::Local))
    }

    /// Has a request finish when all that has been issued is locally complete, which it is not yet.
    pub(super) fn add_request(&mut self, request: RequestId) {
        match self.peer.queue.back_mut() {
            Some(last) => {
                last.requests.push(request);
                self.endpoint.start_send_timer();
            }
            None => {
                if self.has_writing_messages() {
                    self.note_local_completion();
                }
                self.peer.outstanding.add_request(request, Ok(()));
            }
        }
    }
}

/// As a target.
impl Context<'_> {
    /// Lets something show now, or once the device has applied what came before it.
    pub(super) fn emit(&mut self, effect: Effect) {
        if !self.peer.has_effects() && !matches!(effect, Effect::Applying { .. }) {
            return self.show(effect);
        }
        if !self.peer.has_effects() {
            // The operands wait in this process, so the peer must not be free to send ever more.
            self.endpoint.state.hold_credit();
            self.schedule();
        }
        self.peer.effects.push_back(effect);
    }

    #[inline]
    pub(super) fn reply_flushed(&mut self) {
        if self.peer.has_effects() {
            return self.emit(Effect::Reply(Reply::Flushed, Vec::new()));
        }
        self.select();
        self.endpoint.append(Record::Reply(Reply::Flushed));
    }

    #[cold]
    pub(super) fn refuse(&mut self, fetches: bool, refusal: Refusal) {
        self.emit(Effect::Reply(Reply::Refused { fetches, refusal }, Vec::new()));
    }

    fn show(&mut self, effect: Effect) {
        match effect {
            Effect::Applying { .. } => unreachable!("`show_applied` turns it into other effects"),
            Effect::Reply(reply, payload) => self.append(Record::Reply(reply), &payload),
            Effect::Signal(signal) => self.window.control.signals().raise(signal, self.peer.rank),
            Effect::Unlock(scope, mode) => {
                self.window.control.lock(scope).release(mode, self.peer.rank)
            }
        }
    }

    /// Answers an operation on device memory if it is over, and returns whether it is.
    fn answer(
        &mut self,
        submission: &Result<Submission, DeviceError>,
        fetches: bool,
        notify: Option<u8>,
    ) -> bool {
        let outcome = match submission {
            Ok(submission) => match self.device().outcome(submission) {
                Some(outcome) => outcome.map(|()| submission.fetched.as_ref()),
                None => return false,
            },
            Err(error) => Err(error.clone()),
        };
        match outcome {
            Ok(fetched) => {
                if let Some(span) = fetched.map(|fetched| fetched.span) {
                    // SAFETY: the submission keeps the memory, which the device has done with.
                    let data = unsafe { std::slice::from_raw_parts(span.start(), span.len()) };
                    self.append(Record::Reply(Reply::Data { len: data.len() as u32 }), data);
                }
                if let Some(counter) = notify {
                    self.show(Effect::Signal(Signal::Notify { counter }));
                }
            }
            Err(error) => {
                tracing::info!(origin = self.peer.rank, "the device failed: {error}");
                let refused = Reply::Refused { fetches, refusal: Refusal::Device };
                self.append(Record::Reply(refused), &[]);
            }
        }
        true
    }

    /// Shows the effects that the device no longer holds up. Returns whether there were any.
    pub(super) fn show_applied(&mut self) -> bool {
        let waiting = self.peer.effects.len();
        while let Some(effect) = self.peer.effects.pop_front() {
            let Effect::Applying { ref submission, fetches, notify } = effect else {
                self.show(effect);
                continue;
            };
            if !self.answer(submission, fetches, notify) {
                self.peer.effects.push_front(effect);
                break;
            }
        }
        if waiting > 0 && !self.peer.has_effects() {
            self.endpoint.release_credit();
            if self.window.has_many_peers() {
                self.peer.effects.shrink_to_fit();
            }
        }
        self.peer.effects.len() < waiting
    }
}
