//! Serves the commands that have come [early](crate::worker::early), once their window is made.

use std::sync::Arc;

use super::{Dispatcher, dispatch::serve};
use crate::{
    wire::WindowId,
    worker::{Locked, Worker, early::Sender, network::Network},
};

impl Dispatcher {
    /// Serves what was kept for a window, or drops it if the window was not made.
    pub(super) fn end_expecting(&mut self, network: &mut Network, id: WindowId) {
        for Sender { from, rank, is_selected, commands, .. } in self.early.take(id) {
            if let Some(slot) = self.select(from, id, rank) {
                let mut context = self.context(network, slot);
                for (command, layout, payload) in commands {
                    serve(&mut context, command, layout, &payload);
                }
                if is_selected {
                    context.endpoint.state.selected_in = Some(slot);
                }
            }
            network.endpoint(from).release_credit();
            network.endpoint(from).push();
        }
    }
}

/// Has a worker keep the commands for a window, until it serves that or this is dropped.
pub(crate) struct Expected(Arc<Worker<Dispatcher>>, WindowId);

impl Expected {
    /// `None` if a connection has broken, which may be a reason for all ranks to refuse the window.
    pub(crate) fn new(worker: &Arc<Worker<Dispatcher>>, window: WindowId) -> Option<Self> {
        let expect = |Locked { handler, .. }: &mut Locked<Dispatcher>| {
            Ok(handler.broken.is_empty().then(|| handler.early.expect(window)))
        };
        worker.with(expect).ok()?.map(|()| Self(worker.clone(), window))
    }
}

impl Drop for Expected {
    fn drop(&mut self) {
        // A worker that has stopped keeps nothing.
        _ = self.0.with(|Locked { network, handler }| {
            handler.end_expecting(network, self.1);
            Ok(())
        });
    }
}
