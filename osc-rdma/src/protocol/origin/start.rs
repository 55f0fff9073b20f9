//! Starts operations, each by the protocol that [`select`] names.

use std::{
    sync::atomic::Ordering::{Acquire, Relaxed},
    time::Duration,
};

use super::{Mode, Origin};
use crate::{
    btl::{BtlError, DeviceKey},
    completion::{FlushLevel, Stage},
    error::{Awaited, Error, Result},
    memory::device::OnDevice,
    operation::{Action, Checked},
    peers::Peer,
    protocol::{
        dynamic,
        protocols::{self, Started, device_mapped, mapped, message, staged},
        select::{Buffers, CALLS_PER_WAKE_UP, Key, Operation, Protocol, TargetState, select},
        state::{Context, Task},
    },
};

/// Stock Open MPI sends even a request's write of up to this length to another host ahead of the next message.
const EAGER_LEN: usize = 64 << 10;

impl Origin {
    /// Starts a non-empty operation on `peer`, which has this rank.
    /// The error is boxed, since returning a result in memory slows a run of short operations.
    #[inline(always)]
    pub(crate) fn start(
        &self,
        rank: usize,
        peer: &Peer,
        checked: Checked<'_>,
        mode: Mode,
    ) -> Result<(), Box<Error>> {
        if self.unflushed.may_have(Stage::Issued) && checked.may_follow_writes() {
            self.follow_writes(rank, mode);
        }
        // Each branch that needs it in memory has a copy, so that the mapped one stores nothing.
        if !self.known_host.covers(checked.operation) {
            self.locate_and_start(rank, peer, &{ checked }, mode)
        } else if self.try_mapped(rank, peer, &checked, mode) {
            Ok(())
        } else {
            self.start_selected(rank, peer, &{ checked }, mode, None)
        }
    }

    /// Applies an operation on a mapped window if there is nothing else to see to, and returns whether it has.
    #[inline(always)]
    pub(crate) fn try_at_once(&self, peer: &Peer, checked: &Checked<'_>) -> bool {
        let is_plain = !self.unflushed.may_have(Stage::Issued)
            && self.known_host.covers_all()
            && self.table.nic_atomics.elements == 0;
        let Some(start) = peer.mapping().filter(|_| is_plain) else { return false };
        self.apply_mapped(start, peer, checked);
        true
    }

    /// Applies an operation on host buffers if its target is mapped, and returns whether it has.
    #[inline(always)]
    fn try_mapped(&self, rank: usize, peer: &Peer, checked: &Checked<'_>, mode: Mode) -> bool {
        let is_attached = peer.memory.is_none();
        let last_region = || &self.thread().last_region;
        let Some(start) = dynamic::mapping(&self.table, peer, checked, last_region) else {
            return false;
        };
        let is_for_the_cpu_now = match is_attached {
            false => !self.table.nic_atomics.serve(checked.operation.action),
            // It must not overtake those that went as messages, and a request must not wait for them.
            true if !peer.is_busy.load(Acquire) => true,
            true => !mode.is_request && self.await_quietly(rank, FlushLevel::Remote).is_ok(),
        };
        if is_for_the_cpu_now {
            self.apply_mapped(start, peer, checked);
        }
        is_for_the_cpu_now
    }

    #[inline(always)]
    fn apply_mapped(&self, start: *mut u8, peer: &Peer, checked: &Checked<'_>) {
        let len = checked.operation.len;
        self.note_mapped(checked.operation.action, len);
        // SAFETY: the caller has found the target buffer mapped there.
        unsafe { mapped::apply_at(start, peer, self.table.rank, checked, 0..len) };
    }

    #[inline(always)]
    pub(super) fn note_mapped(&self, action: Action, len: usize) {
        // Among threads the flag is always set, so none of them writes it.
        if action.writes() && !self.is_unfenced.load(Relaxed) {
            self.is_unfenced.store(true, Relaxed);
        }
        self.thread().count_mapped(len);
    }

    /// Finds where the buffers are, for an operation that may involve a device.
    #[cold]
    fn locate_and_start(
        &self,
        rank: usize,
        peer: &Peer,
        checked: &Checked<'_>,
        mode: Mode,
    ) -> Result<(), Box<Error>> {
        let device = self.device.as_deref().expect("without a device, all memory is the host's");
        let ask = || OnDevice::of(checked.operation, device).map_err(Error::from);
        let on_device = mode.on_device.map_or_else(ask, Ok)?;
        // It must not overtake one on device buffers.
        let may_be_mapped = self.is_dynamic || !peer.is_busy.load(Acquire);
        if on_device == OnDevice::NONE
            && may_be_mapped
            && self.try_mapped(rank, peer, checked, mode)
        {
            return Ok(());
        }
        self.start_selected(rank, peer, checked, mode, Some(on_device))
    }

    /// It has `on_device` if a device may be involved.
    #[inline(never)]
    pub(super) fn start_selected(
        &self,
        rank: usize,
        peer: &Peer,
        checked: &Checked<'_>,
        mode: Mode,
        on_device: Option<OnDevice>,
    ) -> Result<(), Box<Error>> {
        let key = Key::of(checked, self.table.nic_atomics.serve(checked.operation.action));
        let mut key = Key { is_indexed: mode.is_indexed, ..key };
        let mut device_key = None;
        if let Some(on_device) = on_device {
            key = self.add_device_to(key, rank, checked, on_device);
            if key.buffers == Buffers::Device
                && select(self.table.kind(peer), key) == Protocol::Rdma
            {
                device_key =
                    self.device_key(checked.operation, mode.on_device.is_none()).map(Box::new);
            }
            key.lacks_device_key = device_key.is_none();
        }
        let mut started = Started { protocol: Protocol::Message, queued: None };
        let (pool, is_put) = (&self.worker.pool, key.operation == Operation::Put);
        let is_raced = key.is_large_copy() && !mode.is_request && self.table.kind(peer).is_raced();
        let mut began = (is_raced && pool.has_progress_threads()).then(|| pool.runtime().now());
        self.worker.with(
            #[inline(always)]
            |locked| {
                let slot = locked.handler.peer_slot(self.slot, rank, peer);
                let mut context = locked.handler.context(&mut locked.network, slot);
                key.target = self.observe_target(&mut context, peer, key);
                let is_present = matches!(key.target, TargetState::Idle | TargetState::Busy);
                began.take_if(|_| !is_present || !context.peer.is_idle());
                if began.is_some() && context.endpoint.prefers_messages(is_put, key.size) {
                    key.target = TargetState::Responsive;
                }
                let protocol = select(self.table.kind(peer), key);
                context.window.check()?;
                context.mark_busy();
                self.count(&mut context, peer, (protocol, key), checked.operation.len);
                let task =
                    || Task { on_device: on_device.unwrap_or_default(), ..Task::new(protocol) };
                if protocol.uses_device() || key.buffers == Buffers::Device {
                    started = start_on_device(&mut context, checked, task(), device_key)?;
                    return Ok(());
                }
                self.note_if_done_on_stock(&mut context, peer, checked, mode);
                let is_sent = protocol == Protocol::Message
                    && !context.peer.has_queue()
                    && message::try_send_whole(&mut context, checked);
                if !is_sent {
                    started = protocols::start(&mut context, checked, task())?;
                }
                Ok(())
            },
        )?;
        self.thread().note_protocol(started.protocol as u8);
        self.await_start(rank, peer, checked, mode, (started, key.buffers))?;
        Ok(began.map_or(Ok(()), |began| self.end_race(rank, key, started.protocol, began))?)
    }

    /// Tells the race what its pick has cost. Messages also pay for finding that the neighbour does not poll.
    #[inline(never)]
    fn end_race(&self, rank: usize, key: Key, protocol: Protocol, began: Duration) -> Result<()> {
        match (key.target, protocol) {
            // Like cross-memory attach, it returns with the copy done.
            (TargetState::Responsive, _) => self.await_quietly(rank, FlushLevel::Remote)?,
            (_, Protocol::Rdma) => {}
            _ => return Ok(()),
        }
        let (time, is_put) = (
            self.worker.pool.runtime().now().saturating_sub(began),
            key.operation == Operation::Put,
        );
        self.step(rank, |at| {
            at.endpoint.state.transfers.race(is_put, key.size).record(key.size, time)
        })
    }

    #[cold]
    fn add_device_to(
        &self,
        mut key: Key,
        rank: usize,
        checked: &Checked<'_>,
        on_device: OnDevice,
    ) -> Key {
        if on_device != OnDevice::NONE {
            key.buffers = Buffers::Device;
        }
        if key.operation == Operation::Accumulate
            && let (Some(device), Some(_)) = (&self.device, self.table.device_memory(rank))
            && !device_mapped::has_atomic(&**device, &self.table, rank, checked)
        {
            key.operation = Operation::OwnersAccumulate;
        }
        key
    }

    /// Only a plain copy has a use for the target's absence, so only that asks, and counts.
    #[inline(always)]
    fn observe_target(&self, context: &mut Context<'_>, peer: &Peer, key: Key) -> TargetState {
        if key.is_plain_copy() && self.table.kind(peer).may_be_away() && context.peer.is_idle() {
            let id = context.endpoint.state.peer;
            if context.endpoint.interface().btl.is_away(id) {
                context.peer.while_away = context.peer.while_away.saturating_add(1);
                let is_long = context.peer.while_away > CALLS_PER_WAKE_UP;
                return if is_long { TargetState::LongAway } else { TargetState::Away };
            }
        }
        if peer.is_busy.load(Relaxed) { TargetState::Busy } else { TargetState::Idle }
    }

    /// Counts an operation under the path that it takes.
    #[inline(always)]
    fn count(
        &self,
        context: &mut Context<'_>,
        peer: &Peer,
        (protocol, key): (Protocol, Key),
        len: usize,
    ) {
        if key.operation == Operation::NicAccumulate {
            let interface = self.table.fabric_interface();
            context.endpoint.interfaces[interface].counts.add(len);
        } else if peer.memory.is_some() || protocol == Protocol::DeviceMapped {
            self.thread().count_mapped(len);
        } else {
            context.endpoint.interface().counts.add(len);
            let is_private = peer.control.is_some() & !self.is_dynamic & !protocol.uses_device();
            context.queues.private_operations += u64::from(is_private);
        }
    }

    /// Notes an operation that stock Open MPI has completed by the time that a later message arrives.
    #[inline(always)]
    fn note_if_done_on_stock(
        &self,
        context: &mut Context<'_>,
        peer: &Peer,
        checked: &Checked<'_>,
        mode: Mode,
    ) {
        let (writes, is_nearby) = (checked.operation.action.writes(), peer.control.is_some());
        if writes && is_nearby {
            self.thread().recent.note_nearby_write(self.id);
        }
        if is_nearby
            || !mode.is_request
            || mode.is_indexed
            || writes && checked.operation.len <= EAGER_LEN
        {
            context.note_unflushed(Stage::Issued);
        }
    }

    /// Waits for as much of an operation as its call has to.
    #[inline(always)]
    fn await_start(
        &self,
        rank: usize,
        peer: &Peer,
        checked: &Checked<'_>,
        mode: Mode,
        (Started { protocol, queued }, buffers): (Started, Buffers),
    ) -> Result<()> {
        let level = match protocol.uses_device() || buffers == Buffers::Device {
            _ if mode.is_request => return Ok(()),
            // It must arrive even if the application now waits outside MPI.
            true if checked.notify.is_some() => {
                return self.await_operations(rank, FlushLevel::Ordered);
            }
            true => None,
            // The program can see its own window by loads.
            false if rank == self.table.rank => Some(FlushLevel::Remote),
            false => self.may_use_result_at_once(peer, checked).then_some(FlushLevel::Local),
        };
        if let Some(count) = queued {
            self.await_dequeue(rank, count)?;
        }
        level.map_or(Ok(()), |level| self.await_quietly(rank, level))
    }

    /// Stock Open MPI returns with the result of any fetch but a get from another host. A short one of those
    /// is treated alike, since waiting for it costs no overlap.
    #[inline]
    fn may_use_result_at_once(&self, peer: &Peer, checked: &Checked<'_>) -> bool {
        let (action, result) = (checked.operation.action, checked.operation.result.address());
        action.fetches()
            && (action != Action::Get || peer.control.is_some() || checked.is_short())
            && self.thread().recent.note_fetch(self.id, result, &self.unflushed)
    }

    #[inline(never)]
    fn await_dequeue(&self, rank: usize, count: u64) -> Result<()> {
        self.wait_on(rank, Awaited::Credit(rank), |context| {
            let queue = &context.peer.queue;
            // It may have been declined in the queue.
            if let Some(protocol) = queue.last_protocol.filter(|_| queue.dequeued == count) {
                self.thread().note_protocol(protocol as u8);
            }
            Ok(context.has_dequeued(count))
        })
    }
}

/// Short staged operations stay in the queue without their calls, so that the device reads them together.
#[cold]
fn start_on_device(
    context: &mut Context<'_>,
    checked: &Checked<'_>,
    mut task: Task,
    device_key: Option<Box<DeviceKey>>,
) -> Result<Started> {
    match device_key {
        Some(key) => task.state = Some(key),
        None if task.protocol == Protocol::Staged => warn_if_nic_lacks_device(context, &task),
        None => {}
    }
    if task.protocol == Protocol::Staged
        && checked.operation.len <= staged::READ_AHEAD_LEN
        && context.peer.queue_len() < staged::MOST_READ_AHEAD
    {
        staged::read_ahead(context, checked, &mut task)?;
        return Ok(Started { queued: None, ..protocols::start(context, checked, task)? });
    }
    protocols::start(context, checked, task)
}

fn warn_if_nic_lacks_device(context: &mut Context<'_>, task: &Task) {
    let interface = context.endpoint.interface();
    if task.on_device != OnDevice::NONE
        && interface.offload.is_some()
        && let Err(BtlError::Unregistered(cause)) = interface.btl.device_rdma()
    {
        context.window.warnings.device_unregistered(&cause);
    }
}
