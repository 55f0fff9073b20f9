//! Starts an indexed call's rows, target by target.
//!
//! | A target's rows | Become |
//! |---|---|
//! | On mapped memory, from host buffers | Loads and stores at once, as in [`Origin::start`] |
//! | Of a datatype with gaps, for the NIC's atomics, or with their result over their origin | An operation each |
//! | Written in device memory, where a datatype's blocks keep no order | An operation for the first use of each, one for the second, and so on |
//! | Any others | One operation, whose datatypes list them |

use std::sync::atomic::Ordering::Acquire;

use super::{Mode, Origin};
use crate::{
    completion::FlushLevel,
    cpu::{Row, Rows},
    error::{Awaited, Result},
    layout::{Buffer, Layout},
    memory::{OnDevice, device::DeviceQueue, region},
    operation::{Action, Checked, CheckedRows, Operand, Operation, Outgoing, TargetBuffer},
    protocol::select::Protocol,
    span::Span,
};

impl Origin {
    /// Where the buffers of a call are, if a device may be involved.
    pub(crate) fn locate_rows(
        &self,
        call: &CheckedRows<'_>,
        known: Option<OnDevice>,
    ) -> Result<Option<OnDevice>> {
        let first = call.operation(0);
        let device = self.device.as_deref().filter(|_| !self.known_host.covers(first));
        Ok(device
            .map(|device| known.map_or_else(|| OnDevice::of(first, device), Ok))
            .transpose()?)
    }

    /// Starts the rows of each rank, and returns once all are sent or posted. It tells `observe` each rank, its
    /// number of rows and its protocol.
    ///
    /// # Safety
    /// Each row must lie in its rank's window and in the call's buffers.
    pub(crate) unsafe fn start_rows<'a>(
        &self,
        call: &CheckedRows<'_>,
        on_device: Option<OnDevice>,
        parts: impl Iterator<Item = (usize, &'a mut [Row])>,
        mut observe: impl FnMut(usize, usize, Protocol),
    ) -> Result<()> {
        // All are started before any is waited for.
        let (mut started, mut unordered) = (Vec::new(), Vec::new());
        for (rank, rows) in parts {
            // SAFETY: here and below, the caller's promise.
            if unsafe { self.try_mapped_rows(rank, call, rows, on_device) } {
                observe(rank, rows.len(), Protocol::Mapped);
                continue;
            }
            let is_on_device = self.table.kind(self.table.peer(rank)).is_on_device;
            let can_join = self.can_join(call);
            // SAFETY: see above.
            let start = |rows: &[Row]| unsafe { self.start_joined(rank, call, rows, on_device) };
            if can_join && !(is_on_device && call.action.writes()) {
                start(rows)?;
            } else {
                for round in without_repeats(rows, call.action == Action::Put) {
                    for rows in round.chunks(if can_join { round.len() } else { 1 }) {
                        start(rows)?;
                    }
                }
                unordered.extend((call.action == Action::Put).then_some(rank));
            }
            observe(rank, rows.len(), self.last_protocol());
            started.push(rank);
        }
        for rank in started {
            let mut end = None;
            self.wait_on(rank, Awaited::Credit(rank), |context| {
                Ok(context.has_dequeued(*end.get_or_insert(context.peer.queue.end())))
            })?;
        }
        // A NIC or a device could let the call's later puts to the same rows overtake these.
        unordered.into_iter().try_for_each(|rank| self.await_quietly(rank, FlushLevel::Remote))
    }

    fn can_join(&self, call: &CheckedRows<'_>) -> bool {
        call.can_join && !self.table.nic_atomics.serve(call.action)
    }

    unsafe fn try_mapped_rows(
        &self,
        rank: usize,
        call: &CheckedRows<'_>,
        rows: &[Row],
        on_device: Option<OnDevice>,
    ) -> bool {
        let (peer, len) = (self.table.peer(rank), call.footprint.len);
        // They must not overtake an operation on device buffers.
        let is_on_host =
            on_device.is_none_or(|all| all == OnDevice::NONE && !peer.is_busy.load(Acquire));
        let is_for_the_cpu = is_on_host && self.can_join(call);
        let (Some(start), Some(locks), true) = (peer.mapping(), peer.range_locks, is_for_the_cpu)
        else {
            return false;
        };
        self.note_mapped(call.action, rows.len() * len);
        let rows = Rows { start, count: rows.len(), len, row: |number: usize| rows[number] };
        // SAFETY: the caller's promise, and the window keeps the locks mapped.
        unsafe {
            region::apply_rows(
                call.action,
                rows,
                call.origin,
                call.result,
                (peer.address, locks.as_ref()),
            )
        };
        true
    }

    /// Starts one or more rows as one operation.
    unsafe fn start_joined(
        &self,
        rank: usize,
        call: &CheckedRows<'_>,
        rows: &[Row],
        on_device: Option<OnDevice>,
    ) -> Result<()> {
        let is_indexed = self.can_join(call);
        let (there, here);
        let (operation, target) = if is_indexed {
            let len = call.footprint.len;
            let list = |at: fn(&Row) -> usize| {
                Layout::rows(
                    call.layout.element(),
                    len,
                    rows.iter().map(|row| at(row) as isize).collect(),
                )
            };
            (there, here) = (list(|row| row.offset)?, list(|row| row.position)?);
            let operand = |base| Operand::Scattered {
                buffer: Buffer { base, count: 1, layout: &here },
                position: 0,
            };
            let (origin, result) = (operand(call.origin.cast_mut()), operand(call.result));
            let operation =
                Operation { origin, result, len: rows.len() * len, ..call.operation(0) };
            (operation, TargetBuffer { offset: 0, shape: Some((&there, 1)) })
        } else {
            (call.operation(rows[0].position), call.target(rows[0].offset))
        };
        // SAFETY: the caller's promise.
        let checked = unsafe { Checked::new(Outgoing { operation, target, notify: None }) };
        let mode = Mode { is_request: true, is_indexed, on_device };
        let started = self.start_selected(rank, self.table.peer(rank), &checked, mode, on_device);
        started.map_err(|error| *error)
    }

    /// A copy of an array of the program's, if that is in device memory.
    ///
    /// # Safety
    /// It must be readable, and where it `is_on_device` says if that is known.
    pub(crate) unsafe fn download(
        &self,
        array: Span,
        is_on_device: Option<bool>,
    ) -> Result<Option<Vec<u64>>> {
        let get = |len| Operation::packed(Action::Get, std::ptr::null(), array.start(), len);
        let Some(device) =
            self.device.as_deref().filter(|_| !self.known_host.covers(get(array.len())))
        else {
            return Ok(None);
        };
        if !is_on_device
            .map_or_else(|| OnDevice::of(get(array.len()), device).map(|all| all.result), Ok)?
        {
            return Ok(None);
        }
        let (mut words, own) =
            (vec![0_u64; array.len().div_ceil(size_of::<u64>())], self.table.rank);
        let bytes = &mut bytemuck::cast_slice_mut::<_, u8>(&mut words)[..array.len()];
        for (number, block) in bytes.chunks_mut(DeviceQueue::BLOCK_LEN).enumerate() {
            let from = Operand::Run(array.start()).skip(number * DeviceQueue::BLOCK_LEN);
            // SAFETY: the caller's promise. The result goes to pinned memory.
            let read = self.step(own, |context| unsafe {
                context.device().apply(get(block.len()), OnDevice::NONE, from)
            })??;
            self.wait_on(own, Awaited::Device, |context| {
                Ok(context.device().outcome(&read).transpose()?.is_some())
            })?;
            let copy = read.fetched.expect("a get has a result").span;
            // SAFETY: the device has filled it, and it is as long as the block.
            unsafe { block.as_mut_ptr().copy_from_nonoverlapping(copy.start(), block.len()) };
        }
        Ok(Some(words))
    }
}

/// Deals rows into rounds in which none occurs twice, and keeps the order of each one's uses. Of puts, only the
/// last use counts.
fn without_repeats(rows: &mut [Row], are_puts: bool) -> Vec<Vec<Row>> {
    rows.sort_by_key(|row| row.offset);
    let mut rounds: Vec<Vec<Row>> = Vec::new();
    for uses in rows.chunk_by(|one, next| one.offset == next.offset) {
        let uses = if are_puts { &uses[uses.len() - 1..] } else { uses };
        rounds.resize_with(rounds.len().max(uses.len()), Vec::new);
        rounds.iter_mut().zip(uses).for_each(|(round, &row)| round.push(row));
    }
    rounds
}
