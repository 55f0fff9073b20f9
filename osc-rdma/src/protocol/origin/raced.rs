//! Times large copies to a neighbour, by cross-memory attach and by messages. Either way the call returns with the copy done.

use super::{Mode, Origin};
use crate::{
    completion::FlushLevel,
    error::Result,
    peers::Peer,
    protocol::{
        select::{Buffers, Key, Operation, Protocol, TargetState, WORTH_SHARING},
        state::Context,
    },
    race::Race,
};

impl Origin {
    /// Whether an operation takes part, if its target is idle.
    #[inline(always)]
    pub(super) fn may_race(&self, peer: &Peer, key: Key, mode: Mode) -> bool {
        key.size >= WORTH_SHARING && key.is_plain_copy() && !mode.is_request && {
            let kind = self.table.kind(peer);
            key.buffers == Buffers::Host
                && kind.may_be_away()
                && !kind.is_on_device
                && kind.rdma.is_some_and(|rdma| rdma.races_messages)
                && self.worker.pool.has_progress_threads()
        }
    }

    /// Completes a copy that `protocol` has started, and tells the race how long it has taken.
    #[inline(never)]
    pub(super) fn finish_race(
        &self,
        rank: usize,
        (protocol, key): (Protocol, Key),
        began: std::time::Duration,
    ) -> Result<()> {
        if key.target == TargetState::Responsive {
            self.await_quietly(rank, FlushLevel::Remote)?;
        } else if protocol != Protocol::Rdma {
            return Ok(());
        }
        let time = self.worker.pool.runtime().now().saturating_sub(began);
        self.step(rank, |context| race(context, key).record(key.size, time))
    }
}

pub(super) fn race<'a>(context: &'a mut Context<'_>, key: Key) -> &'a mut Race {
    context.endpoint.state.race(key.operation == Operation::Put, key.size)
}
