//! Starts operations, each by the protocol that its peer's table names.

use std::{
    ptr,
    sync::atomic::Ordering::{Acquire, Relaxed},
};

use super::{Mode, Origin};
use crate::{
    error::{Awaited, Error, Result},
    memory::{Device, device::OnDevice},
    operation::{Action, Checked},
    protocol::{
        context::{Class, Context, Protocol, Task},
        device_mapped::{self, DEVICE_MAPPED},
        mapped,
        message::{self, MESSAGE},
        outstanding::FlushLevel,
        peer::Peer,
        rdma,
        staged::{self, STAGED},
        table::{classify, size},
        unflushed::Stage,
    },
};

/// Stock Open MPI sends even a request's write of up to this length to another host ahead of the next message.
const EAGER_LEN: usize = 64 << 10;

impl Origin {
    /// Starts a non-empty operation on `peer`, which has this rank, by the protocol that its table names.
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
        let class = classify(&checked, self.table.nic_atomics);
        if self.known_host.covers(checked.operation) {
            if peer.mapped_classes >> class as u8 & 1 == 1 && !peer.is_remapped() {
                self.apply_mapped(peer, &checked);
                return Ok(());
            }
            if self.mapped_regions.is_some() && self.try_mapped_region((rank, peer), &checked, mode)
            {
                return Ok(());
            }
        }
        // A copy, so that only this branch stores it.
        self.start_by_table(rank, peer, class, &{ checked }, mode)
    }

    #[inline(always)]
    fn apply_mapped(&self, peer: &Peer, checked: &Checked<'_>) {
        self.count_mapped(checked);
        mapped::apply(peer, self.table.rank, checked);
    }

    #[inline(always)]
    fn count_mapped(&self, checked: &Checked<'_>) {
        // Among threads the flag is always set, so none of them writes it.
        if checked.operation.action.writes() && !self.is_unfenced.load(Relaxed) {
            self.is_unfenced.store(true, Relaxed);
        }
        self.thread().count_mapped(checked.operation.len);
    }

    /// Applies an operation on host buffers if it lies in a mapped region, and returns whether it has.
    #[inline(always)]
    fn try_mapped_region(
        &self,
        (rank, peer): (usize, &Peer),
        checked: &Checked<'_>,
        mode: Mode,
    ) -> bool {
        let regions = self.mapped_regions.as_ref();
        let Some(start) = regions.and_then(|regions| regions.find(peer, checked, self.thread()))
        else {
            return false;
        };
        // It must not overtake those that went as messages, and a request must not wait for them.
        if peer.is_busy.load(Acquire)
            && (mode.is_request || self.await_quietly(rank, FlushLevel::Remote).is_err())
        {
            return false;
        }
        self.count_mapped(checked);
        // SAFETY: `find` has checked the place against a region that is mapped.
        unsafe {
            mapped::apply_at(start, peer, self.table.rank, checked, 0..checked.operation.len)
        };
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
        if !self.known_host.covers(checked.operation)
            && let Some(device) = &self.device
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
                let protocol = self.select(&mut context, peer, class, checked);
                begin(&mut context)?;
                self.note_if_done_on_stock(&mut context, peer, checked, mode);
                if class == Class::NicAccumulate || peer.memory.is_some() {
                    self.count_elsewhere(&mut context, class, len);
                } else {
                    context.endpoint.interface().counts.add(len);
                    context.queues.private_operations +=
                        u64::from(peer.control.is_some() & !self.is_dynamic);
                }
                self.thread().note_protocol(protocol);
                if ptr::eq(protocol, &MESSAGE)
                    && !context.peer.has_queue()
                    && message::try_send_whole(&mut context, checked)
                {
                    return Ok(());
                }
                context.start(checked, Task::new(protocol)).map(|count| queued = count)
            },
        )?;
        Ok(match queued {
            _ if mode.is_request => Ok(()),
            // The program can see its own window by loads.
            _ if rank == self.table.rank => self.await_quietly(rank, FlushLevel::Remote),
            _ if self.may_use_result_at_once(peer, checked) => {
                self.await_quietly(rank, FlushLevel::Local)
            }
            Some(count) => self.await_dequeue(rank, count),
            None => Ok(()),
        }?)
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
            self.thread().note_nearby_write(self.id);
        }
        if is_nearby || !mode.is_request || writes && checked.operation.len <= EAGER_LEN {
            context.note_unflushed(Stage::Issued);
        }
    }

    /// Stock Open MPI returns with the result of any fetch but a get from another host. A short one of those
    /// is treated alike, since waiting for it costs no overlap.
    #[inline]
    fn may_use_result_at_once(&self, peer: &Peer, checked: &Checked<'_>) -> bool {
        let (action, result) = (checked.operation.action, checked.operation.result.address());
        action.fetches()
            && (action != Action::Get || peer.control.is_some() || checked.is_short())
            && self.thread().may_use_result_at_once(self.id, result, self.unflushed.completions())
    }

    /// The protocol for host buffers. That of a plain copy also depends on what is going on at its target.
    #[inline(always)]
    fn select(
        &self,
        context: &mut Context<'_>,
        peer: &Peer,
        class: Class,
        checked: &Checked<'_>,
    ) -> &'static Protocol {
        let (table, size) = (self.protocols(peer), size(class, checked));
        if class.is_for_the_cpu() && peer.is_remapped() {
            return &MESSAGE;
        }
        let mut special = None;
        if matches!(class, Class::Put | Class::Get) {
            if table.serves(Class::WhileAway) {
                special = rdma::class_while_away(context).and_then(|class| table.find(class, size));
            }
            if special.is_none() && peer.is_busy.load(Relaxed) {
                special = table.find(Class::Burst, size);
            }
        }
        special.unwrap_or_else(|| table.select(class, size))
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
        let look_up = || OnDevice::of(checked.operation, device);
        let on_device = mode.on_device.map_or_else(look_up, Ok)?;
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
            return Ok(self.try_mapped_region((rank, peer), checked, mode));
        }
        self.thread().note_protocol(protocol);
        let may_wait_in_queue = ptr::eq(protocol, &STAGED) && len <= staged::BURST_LEN;
        let awaited = self.step(rank, |context| -> Result<_> {
            begin(context)?;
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
}

/// What precedes every operation that is not applied at once.
#[inline(always)]
fn begin(context: &mut Context<'_>) -> Result<()> {
    context.window.check()?;
    context.mark_busy();
    Ok(())
}
