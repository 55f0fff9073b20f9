//! Starts operations, each by the protocol that its peer's table names.

use std::{
    ptr,
    sync::atomic::Ordering::{Acquire, Relaxed},
};

use super::{Mode, Origin};
use crate::{
    control::{Control, LockMode},
    error::{Awaited, Error, Result},
    memory::{Device, device::OnDevice},
    operation::Checked,
    protocol::{
        context::{Class, Context, Protocol, Task},
        device_mapped::{self, DEVICE_MAPPED},
        mapped,
        message::{self, MESSAGE},
        outstanding::FlushLevel,
        peer::Peer,
        rdma,
        staged::{self, STAGED},
        synchronisation,
        table::{classify, size},
    },
};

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
                let protocol = self.select(&mut context, peer, class, checked);
                begin(&mut context, peer, mode)?;
                if class == Class::NicAccumulate || peer.memory.is_some() {
                    self.count_elsewhere(&mut context, class, len);
                } else {
                    context.endpoint.interface().counts.add(len);
                    context.queues.private_operations +=
                        u64::from(peer.control.is_some() & !self.is_dynamic);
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
            begin(context, peer, mode)?;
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
fn begin(context: &mut Context<'_>, peer: &Peer, mode: Mode) -> Result<()> {
    context.window.check()?;
    context.mark_busy();
    if mode.locks_all && peer.control.is_none() {
        synchronisation::request_lock(context, LockMode::All);
    }
    Ok(())
}
