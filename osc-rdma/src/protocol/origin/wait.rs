//! The engine's only waits for peers. They hold no lock between their turns.

use std::time::Duration;

use super::Origin;
use crate::{
    error::{Awaited, Result},
    memory::device::DeviceQueue,
    protocol::{state::Context, target::Dispatcher},
    worker::{
        Locked,
        interface::InterfaceSet,
        wait::{Turn, Waiter},
    },
};

impl Origin {
    /// As [`Self::wait`], polling only where that rank's traffic comes.
    #[inline]
    pub(super) fn wait_on(
        &self,
        rank: usize,
        what: Awaited,
        is_over: impl FnMut(&mut Context<'_>) -> Result<bool>,
    ) -> Result<()> {
        // Atomics go through the NIC even to a peer that another BTL serves.
        let interfaces = match self.table.nic_atomics.elements {
            0 => InterfaceSet::NONE.with(self.table.btl(self.table.peer(rank)).interface),
            _ => self.interfaces,
        };
        self.wait(rank, what, interfaces, is_over)
    }

    /// Polls `interfaces` until `is_over` says so of a rank. It is asked once before any polling.
    #[inline]
    pub(super) fn wait(
        &self,
        rank: usize,
        what: Awaited,
        interfaces: InterfaceSet,
        mut is_over: impl FnMut(&mut Context<'_>) -> Result<bool>,
    ) -> Result<()> {
        let (mut waiter, runtime) = (Waiter::new(&self.worker), self.worker.pool.runtime());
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
            self.turn(&mut waiter, what)?;
        }
    }

    /// Waits until `is_over`, which looks at a control block and needs no lock.
    #[inline]
    pub(crate) fn spin_until(
        &self,
        what: Awaited,
        mut is_over: impl FnMut() -> bool,
    ) -> Result<()> {
        let mut waiter = Waiter::new(&self.worker);
        while !is_over() {
            self.poll_signals()?;
            self.turn(&mut waiter, what)?;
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
    fn turn(&self, waiter: &mut Waiter<'_, Dispatcher>, what: Awaited) -> Result<()> {
        match waiter.turn() {
            Turn::Spin => Ok(()),
            Turn::Check => self.check(),
            Turn::Stalled(waited) => self.report_stall(what, waited),
        }
    }

    #[cold]
    fn report_stall(&self, what: Awaited, waited: Duration) -> Result<()> {
        let pool = &self.worker.pool;
        let call = pool.runtime().describe_call(self.label).map(|call| format!(", in {call}"));
        let (what, on_device) = self.suspect_devices(what)?;
        let details = self.describe_holder(what).into_iter().chain(on_device).chain(call).collect();
        let Some(error) = pool.report_stall(what, waited, details) else { return self.check() };
        self.worker.with(|Locked { network, handler }| {
            handler.fail_window(network, self.slot, &error);
            handler.check(self.slot)
        })
    }

    /// Names this rank's device in place of a peer if that has work it does not finish, and else adds that
    /// the peer's may.
    fn suspect_devices(&self, what: Awaited) -> Result<(Awaited, Option<String>)> {
        let is_busy = self.worker.with(|locked| {
            Ok(locked.handler.windows[self.slot].device.as_mut().is_some_and(DeviceQueue::is_busy))
        })?;
        Ok(match what {
            _ if is_busy => (Awaited::Device, None),
            Awaited::Credit(rank) | Awaited::Completion(rank)
                if !self.table.device_memory.is_empty()
                    && self.table.device_memory(rank).is_none() =>
            {
                (what, Some(", which a kernel that holds its GPU may keep it from".into()))
            }
            _ => (what, None),
        })
    }

    /// Gives the rest of the process a turn, and fails if the window has.
    pub(crate) fn take_break(&self) -> Result<()> {
        self.worker.pool.take_break();
        self.check()
    }

    #[cold]
    pub(crate) fn check(&self) -> Result<()> {
        self.worker.with(|locked| locked.handler.check(self.slot))
    }
}
