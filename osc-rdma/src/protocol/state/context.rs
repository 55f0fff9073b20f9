//! What a protocol works with under the worker's lock: the state of a window and of one of its peers.
//!
//! Nothing waits there. What cannot finish at once is left to progress.

use super::{
    peer::PeerState,
    window::{Queues, WindowState},
};
use crate::{wire::Record, worker::endpoint::EndpointMut};

/// One peer of one window, with all that can be done about it.
pub(crate) struct Context<'a> {
    pub(crate) window: &'a mut WindowState,
    pub(crate) peer: &'a mut PeerState,
    pub(crate) queues: &'a mut Queues,
    pub(crate) endpoint: EndpointMut<'a>,
}

impl Context<'_> {
    /// Has the peer take the next commands and replies as this window's.
    #[inline]
    pub(crate) fn select_window(&mut self) {
        if self.endpoint.state.selected_out != Some(self.peer.slot) {
            self.append_select();
        }
    }

    #[cold]
    fn append_select(&mut self) {
        let table = &self.window.table;
        self.endpoint.state.selected_out = Some(self.peer.slot);
        self.endpoint.append(Record::Select {
            window: table.peer(self.peer.rank).window,
            rank: table.rank as u32,
        });
    }

    #[inline(never)]
    pub(crate) fn append(&mut self, record: Record, payload: &[u8]) {
        self.select_window();
        self.endpoint.append_with(record, |space| space.copy_from_slice(payload));
    }

    /// Has progress come back to this peer until it has nothing pending.
    pub(crate) fn schedule(&mut self) {
        if !std::mem::replace(&mut self.peer.is_pending, true) {
            self.queues.pending.push_back(self.peer.slot);
        }
    }
}
