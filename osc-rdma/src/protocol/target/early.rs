//! Commands for a window that is still being made here, from ranks that have finished making it.

use std::sync::Arc;

use super::{Dispatcher, dispatch::serve};
use crate::{
    layout::Layout,
    wire::{Command, WindowId},
    worker::{Locked, Worker, endpoint::EndpointId, network::Network},
};

/// They cannot simply stay unread, since this rank may need the replies behind them to end its round.
#[derive(Default)]
pub(super) struct Early {
    expected: Vec<WindowId>,
    senders: Vec<Sender>,
}

/// What has followed one selection. It holds its endpoint's credit, which bounds it.
struct Sender {
    window: WindowId,
    from: EndpointId,
    rank: usize,
    is_selected: bool,
    commands: Vec<(Command, Option<Layout>, Box<[u8]>)>,
}

impl Early {
    pub(super) fn select(
        &mut self,
        network: &mut Network,
        from: EndpointId,
        window: WindowId,
        rank: usize,
    ) {
        self.selected(from).into_iter().for_each(|sender| sender.is_selected = false);
        if self.expected.contains(&window) {
            network.endpoint(from).state.hold_credit();
            self.senders.push(Sender {
                window,
                from,
                rank,
                is_selected: true,
                commands: Vec::new(),
            });
        }
    }

    /// Drops a command that is for no expected window.
    pub(super) fn keep(
        &mut self,
        from: EndpointId,
        command: Command,
        layout: Option<Layout>,
        payload: &[u8],
    ) {
        if let Some(sender) = self.selected(from) {
            sender.commands.push((command, layout, payload.into()));
        }
    }

    fn selected(&mut self, from: EndpointId) -> Option<&mut Sender> {
        self.senders.iter_mut().find(|sender| sender.from == from && sender.is_selected)
    }
}

impl Dispatcher {
    /// Serves what was kept for a window, or drops it if the window was not made.
    pub(super) fn end_expecting(&mut self, network: &mut Network, id: WindowId) {
        self.early.expected.retain(|&other| other != id);
        let senders: Vec<_> =
            self.early.senders.extract_if(.., |sender| sender.window == id).collect();
        for Sender { from, rank, is_selected, commands, .. } in senders {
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
            Ok(handler.broken.is_empty().then(|| handler.early.expected.push(window)))
        };
        worker.with(expect).ok()?.map(|()| Self(worker.clone(), window))
    }
}

impl Drop for Expected {
    fn drop(&mut self) {
        // A worker that has stopped keeps nothing.
        _ = self.0.with(|Locked { network, handler }| Ok(handler.end_expecting(network, self.1)));
    }
}
