//! Signals, in a mapped control block or by messages. The target does to its own block what a peer with a
//! mapping would.

use std::sync::atomic::Ordering::Acquire;

use super::{Mode, Origin};
use crate::{
    completion::FlushLevel,
    control::Signal,
    error::{Awaited, Result},
    wire::{Command, Record},
};

impl Origin {
    /// Signals a rank at once, in no order with operations.
    #[inline]
    pub(crate) fn announce(&self, rank: usize, signal: Signal) -> Result<()> {
        let Some(control) = self.table.peer(rank).control else {
            return self.step(rank, |context| {
                context.append(Record::Command(Command::Signal(signal)), &[]);
                context.endpoint.push();
            });
        };
        control.signals().raise(signal, self.table.rank);
        Ok(())
    }

    /// Signals a rank behind all operations on it. Unless it `pushes`, the signal leaves with the next flush.
    #[inline]
    pub(crate) fn signal_behind(&self, rank: usize, signal: Signal, pushes: bool) -> Result<()> {
        let peer = self.table.peer(rank);
        // A notification is an operation, so the next flush has to cover it.
        if !peer.is_busy.load(Acquire) && (peer.control.is_some() || !pushes) {
            return self.announce(rank, signal);
        }
        self.await_operations(rank, FlushLevel::Ordered)?;
        self.step(rank, |context| {
            context.command(Command::Signal(signal), &[]);
            if pushes {
                context.endpoint.push();
            }
        })
    }

    /// Raises a rank's counter, as an operation without data does.
    pub(crate) fn notify(&self, rank: usize, counter: u8, mode: Mode) -> Result<()> {
        self.follow_writes(rank, mode);
        self.signal_behind(rank, Signal::Notify { counter }, true)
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
}
