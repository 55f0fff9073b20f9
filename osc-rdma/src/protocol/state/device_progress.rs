//! Goes on with an origin's [`DeviceTransfers`].

use super::context::Context;
use crate::{
    completion::{Arriving, DeviceTransfers, Holds, Running},
    control::Signal,
    error::{DeviceError, Result},
    memory::device::DeviceQueue,
    operation::Operand,
};

impl Context<'_> {
    pub(crate) fn device(&mut self) -> &mut DeviceQueue {
        self.window.device.as_mut().expect("only a window with a device meets its memory")
    }

    pub(crate) fn device_transfers(&mut self) -> &mut DeviceTransfers {
        self.peer.device_transfers.get_or_insert_default()
    }

    pub(crate) fn add_arriving(&mut self, arriving: Arriving) {
        let transfer = self.peer.outstanding.start_transfer(Holds::buffer(true));
        let transfers = self.device_transfers();
        transfers.pinned += arriving.data.span.len();
        transfers.arriving.push_back((transfer, arriving));
        self.schedule();
    }

    pub(crate) fn add_running(&mut self, running: Running) {
        let (transfer, transfers) =
            (self.peer.outstanding.start_transfer(Holds::buffer(true)), self.device_transfers());
        transfers.pinned += running.pinned;
        transfers.running.push_back((transfer, running));
        self.schedule();
    }

    /// Goes on with the device's transfers, and returns whether any has ended.
    #[inline]
    pub(crate) fn advance_device_transfers(&mut self) -> bool {
        let Some(mut transfers) = self.peer.device_transfers.take() else { return false };
        self.write_arrived(&mut transfers);
        let has_moved = self.finish_applied(&mut transfers);
        self.peer.device_transfers = Some(transfers);
        self.peer.outstanding.finish_requests(&mut self.queues.finished);
        self.peer.advances = self.peer.advances.wrapping_add(has_moved.into());
        has_moved
    }

    #[inline(never)]
    fn write_arrived(&mut self, transfers: &mut DeviceTransfers) {
        while let Some((_, next)) = transfers.arriving.front()
            && self.peer.outstanding.has_reached(next.arrived_at)
            && let Some((transfer, next)) = transfers.arriving.pop_front()
        {
            let pinned = next.data.span.len();
            transfers.pinned -= pinned;
            // A refused fetch must write nothing. Its error has been noted.
            if self.peer.outstanding.take_refused(next.replies) {
                self.peer.outstanding.finish_transfer(transfer, Ok(()));
                continue;
            }
            // SAFETY: it is a checked result in device memory, which stays until the transfer is over.
            match unsafe { self.device().write(next.data, next.result.get()) } {
                Ok(submission) => {
                    let running = Running { submission, result: None, notify: None, pinned };
                    transfers.pinned += pinned;
                    transfers.running.push_back((transfer, running));
                }
                Err(error) => self.peer.outstanding.finish_transfer(transfer, Err(error.into())),
            }
        }
    }

    #[inline(never)]
    fn finish_applied(&mut self, transfers: &mut DeviceTransfers) -> bool {
        let before = transfers.running.len();
        while let Some((_, next)) = transfers.running.front()
            && let Some(outcome) = self.device().outcome(&next.submission)
            && let Some((transfer, next)) = transfers.running.pop_front()
        {
            transfers.pinned -= next.pinned;
            let outcome = self.deliver(outcome, next);
            self.peer.outstanding.finish_transfer(transfer, outcome);
        }
        transfers.running.len() < before
    }

    fn deliver(&self, outcome: Result<(), DeviceError>, applied: Running) -> Result<()> {
        outcome?;
        if let (Some(result), Some(data)) = (applied.result, applied.submission.fetched) {
            // SAFETY: it is a checked result in host memory, which stays until the transfer is over.
            unsafe { result.get().copy_from(Operand::Run(data.span.start()), data.span.len()) };
        }
        let table = &self.window.table;
        if let (Some(counter), Some(control)) = (applied.notify, table.peer(self.peer.rank).control)
        {
            control.signals().raise(Signal::Notify { counter }, table.rank);
        }
        Ok(())
    }
}
