//! What the operations that a device starts need of their window.

use super::{Call, Target, Window, footprint};
use crate::{
    control::PUBLISHED_WORDS,
    device_rdma::HeldBuffer,
    error::{Awaited, Result},
    operation::{Operand, Operation},
    span::Span,
    sync::AtomicU64,
};

impl Window {
    /// This process's rank, and the number of ranks.
    pub fn rank_and_size(&self) -> (usize, usize) {
        (self.origin.table.rank, self.origin.table.ranks())
    }

    /// The number of ranks on this host.
    pub fn neighbours(&self) -> usize {
        self.origin.table.neighbours.len()
    }

    /// Lets calls overlap from now on, so that a device's own thread can make some. Unless they may already,
    /// no other call may be under way.
    pub fn admit_threads(&self) {
        self.origin.admit_threads();
    }

    /// Fails, in the name of `call`, unless a passive epoch is open.
    pub fn check_passive(&self, call: &'static str) -> Result<()> {
        let access = self.epochs.access.load();
        if access.is_passive() { Ok(()) } else { Err(access.forbids(call)) }
    }

    /// Whether this rank holds a lock on `rank`.
    pub fn is_locked(&self, rank: usize) -> bool {
        self.epochs.is_locked(rank)
    }

    /// Whether some rank's memory is a device's, which its neighbours may map. All ranks give the same answer.
    pub fn has_device_memory(&self) -> bool {
        !self.origin.table.device_memory.is_empty()
    }

    /// A rank's memory and displacement unit, if that memory is mapped on this rank's device.
    pub fn device_memory(&self, rank: usize) -> Option<(Span, u32)> {
        let table = &self.origin.table;
        Some((table.device_memory(rank)?, table.peer(rank).disp_unit))
    }

    /// Checks an operation without starting it. It gives its target too, if that is mapped on this rank's device.
    ///
    /// # Safety
    /// As for [`issue`](Self::issue).
    pub unsafe fn resolve<'a>(
        &self,
        call: Call<'a>,
        target: Target<'a>,
        notify: Option<usize>,
    ) -> Result<(Operation<'a>, Option<Operand<'a>>)> {
        let notify = notify.map(|index| self.counters().check(target.rank, index)).transpose()?;
        // SAFETY: the caller's promise.
        let checked = unsafe {
            self.check(self.origin.peer(target.rank)?, call, target, notify, false, footprint)
        }?;
        let memory = self.origin.table.device_memory(target.rank);
        Ok((checked.operation, memory.map(|memory| checked.target.within(memory.start()))))
    }

    /// Registers the device buffer of a put or get that has been [resolved](Self::resolve), if the NIC takes it
    /// to `rank`. A later [`issue`](Self::issue) that may not ask the device then needs no staging.
    pub fn hold_buffer(&self, rank: usize, operation: Operation<'_>) -> Option<HeldBuffer> {
        self.origin.hold_buffer(rank, operation)
    }

    /// Makes progress until the work that waits for its turn on the device `is_over`.
    pub fn await_streams(&self, is_over: impl FnMut() -> bool) -> Result<()> {
        self.origin.spin_until(Awaited::Streams, is_over)
    }

    /// Waits until all ranks have called it.
    pub fn await_ranks(&self) -> Result<()> {
        self.active().barrier(0)
    }

    /// The words in which a rank and its neighbours tell each other of their devices, if its control block
    /// is mapped. They start as zeros.
    pub fn published(&self, rank: usize) -> Option<&[AtomicU64; PUBLISHED_WORDS]> {
        match rank == self.origin.table.rank {
            true => Some(self.storage.control.published()),
            false => Some(self.origin.table.get(rank)?.control.as_ref()?.published()),
        }
    }
}
