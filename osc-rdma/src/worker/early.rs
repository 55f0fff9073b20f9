//! Keeps the commands for a window that is still being made here, from ranks that have finished making it.
//!
//! They cannot simply stay unread, since this rank may need the replies behind them to end its round.

use super::endpoint::{EndpointId, EndpointMut};
use crate::{
    layout::Layout,
    wire::{Command, WindowId},
};

#[derive(Default)]
pub(crate) struct Early {
    expected: Vec<WindowId>,
    senders: Vec<Sender>,
}

/// What has followed one selection. It holds its endpoint's credit, which bounds it.
pub(crate) struct Sender {
    window: WindowId,
    pub(crate) from: EndpointId,
    pub(crate) rank: usize,
    /// Whether no other selection has followed.
    pub(crate) is_selected: bool,
    /// Each with its datatype, whose slot may have been reused since.
    pub(crate) commands: Vec<(Command, Option<Layout>, Box<[u8]>)>,
}

impl Early {
    pub(crate) fn expect(&mut self, window: WindowId) {
        self.expected.push(window);
    }

    /// Takes in a selection of any window.
    pub(crate) fn select(&mut self, endpoint: &mut EndpointMut<'_>, window: WindowId, rank: usize) {
        let from = endpoint.id;
        if let Some(sender) = self.selected(from) {
            sender.is_selected = false;
        }
        if self.expected.contains(&window) {
            endpoint.state.hold_credit();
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
    pub(crate) fn keep(&mut self, endpoint: &EndpointMut<'_>, command: Command, payload: &[u8]) {
        if let Some(sender) = self.selected(endpoint.id) {
            sender.commands.push((command, endpoint.layout_of(&command), payload.into()));
        }
    }

    /// Expects a window no longer. The caller has to release each sender's credit.
    pub(crate) fn take(&mut self, window: WindowId) -> Vec<Sender> {
        self.expected.retain(|&other| other != window);
        self.senders.extract_if(.., |sender| sender.window == window).collect()
    }

    fn selected(&mut self, from: EndpointId) -> Option<&mut Sender> {
        self.senders.iter_mut().find(|sender| sender.from == from && sender.is_selected)
    }
}
