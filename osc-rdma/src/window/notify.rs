//! Notified access: a write, and a counter at the target that never shows before its data.

use std::sync::atomic::Ordering::Acquire;

use super::{Target, Window};
use crate::{
    Error, NOTIFY_COUNTERS, Result, control::Signal, engine::Cause, exchange::Depth,
    layout::Buffer, reduce::Op,
};

#[inline(always)]
fn checked(counter: usize) -> Result<u8> {
    if counter < NOTIFY_COUNTERS {
        Ok(counter as u8)
    } else {
        Err(Error::NoSuchCounter { counter })
    }
}

impl Window {
    /// A put that adds one to a counter of its target. It leaves at once and needs no flush to arrive.
    ///
    /// # Safety
    /// As for [`put`](Self::put).
    pub unsafe fn put_notify(
        &self,
        origin: Buffer<'_>,
        target: Target<'_>,
        counter: usize,
    ) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.write(origin, target, None, Some(checked(counter)?)) }
    }

    /// As [`put_notify`](Self::put_notify), for an accumulate.
    ///
    /// # Safety
    /// As for [`accumulate`](Self::accumulate).
    pub unsafe fn accumulate_notify(
        &self,
        origin: Buffer<'_>,
        target: Target<'_>,
        op: Op,
        counter: usize,
    ) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.write(origin, target, Some(op), Some(checked(counter)?)) }
    }

    /// How many notifications one of this rank's counters has had. Their data is visible to loads.
    pub fn notifications(&self, counter: usize) -> Result<u64> {
        let counter = checked(counter)?;
        self.engine().poll(self.wiring.signal_lanes);
        self.tick();
        Ok(self.storage.control.signals().notifications(counter))
    }

    /// Waits until [`notifications`](Self::notifications) is at least `count`, and returns it.
    pub fn wait_notifications(&self, counter: usize, count: u64) -> Result<u64> {
        let (index, signals) = (checked(counter)?, self.storage.control.signals());
        self.spin_until(Cause::Notification(counter), || signals.notifications(index) >= count)?;
        Ok(signals.notifications(index))
    }

    /// A notification with no data of its own: it shows behind all that has been issued to `rank`.
    #[inline(never)]
    pub(super) fn notify(&self, rank: usize, counter: u8) -> Result<()> {
        let (peer, signal) = (&self.roster.peers[rank], Signal::Notify { counter });
        self.reach(rank, Depth::Transfers)?;
        match peer.near {
            Some(near) if !peer.busy.load(Acquire) => {
                near.control.signals().raise(signal, self.rank)
            }
            _ => self.talk(rank, |dialogue| {
                dialogue.signal(signal);
                dialogue.push();
            }),
        }
        Ok(())
    }
}
