//! The windows of one worker. It gives each record that arrives to its window and its protocol, and
//! goes on with whatever had to wait.

use std::sync::atomic::Ordering::{Relaxed, Release};

use rustc_hash::FxHashMap;
use slab::Slab;

use super::locks;
use crate::{
    btl::Token,
    completion::{FlushLevel, RequestId},
    error::{Error, Result},
    layout::Layout,
    memory::LookAhead,
    peers::Peer,
    platform::Runtime,
    protocol::{
        dynamic::region_keys,
        protocols::{self, indexed, message},
        select::WORTH_SHARING,
        state::{Completion, Context, PeerState, Queues, Transfer, WindowState},
    },
    wire::{Command, Fragment, Reader, Record, RecordKind, Reply, WindowId},
    worker::{Handler, early::Early, endpoint::EndpointId, network::Network},
};

#[derive(Default)]
pub(crate) struct Dispatcher {
    pub(crate) windows: Slab<WindowState>,
    by_id: FxHashMap<WindowId, usize>,
    pub(crate) peers: Slab<PeerState>,
    pub(crate) queues: Queues,
    pub(super) early: Early,
    pub(super) broken: Vec<(EndpointId, Error)>,
}

impl Dispatcher {
    /// Starts to serve a window, and returns its slot. It has failed if the connection to one of its ranks has.
    pub(crate) fn add_window(&mut self, network: &mut Network, mut window: WindowState) -> usize {
        let broken = self.broken.iter().find(|(endpoint, _)| window.table.has_endpoint(*endpoint));
        window.failure = broken.map(|(_, error)| error.clone());
        let (id, slot) = (window.table.id(), self.windows.insert(window));
        self.by_id.insert(id, slot);
        self.end_expecting(network, id);
        slot
    }

    /// The slot of a window that is alive.
    pub(crate) fn find_window(&self, id: WindowId) -> Option<usize> {
        self.by_id.get(&id).copied()
    }

    /// Forgets a window. Whatever still arrives for it is dropped.
    pub(crate) fn remove_window(&mut self, network: &mut Network, window: usize) {
        self.fail_window(network, window, &Error::ShutDown);
        for slot in std::mem::take(&mut self.windows[window].peers) {
            let context = self.context(network, slot);
            let holds_credit = context.peer.has_deferred();
            let mut endpoint = context.endpoint;
            endpoint.forget_replies(context.peer.locks.awaited_grants());
            endpoint.state.selected_in.take_if(|selected| *selected == slot);
            endpoint.state.selected_out.take_if(|selected| *selected == slot);
            if holds_credit {
                endpoint.release_credit();
            }
            self.peers.remove(slot as usize);
            let Queues { pending, recalls, unflushed: [issued, locally_complete], .. } =
                &mut self.queues;
            pending.retain(|&other| other != slot);
            for keys in [recalls, issued, locally_complete] {
                keys.retain(|&other| other != slot);
            }
            for (_, transfer) in &mut self.queues.transfers {
                transfer.peer.take_if(|(owner, _)| *owner == slot);
            }
        }
        let WindowState { table, region_keys, listed, .. } = self.windows.remove(window);
        if let Some(listed) = listed {
            listed.close(&mut *network.interface(table.btls[0].interface).btl);
        }
        if let Some(keys) = region_keys {
            let btl = &mut *network.interface(keys.interface).btl;
            keys.close(btl);
        }
        self.by_id.remove(&table.id());
    }

    /// Gives a window up as an origin. Its requests fail, and late replies no longer reach the user's buffers.
    pub(crate) fn fail_window(&mut self, network: &mut Network, window: usize, error: &Error) {
        let window = &mut self.windows[window];
        window.failure.get_or_insert_with(|| error.clone());
        for &slot in &window.peers {
            let peer = &mut self.peers[slot as usize];
            let replies = peer.abandon(error, &mut self.queues.finished);
            network.endpoint(peer.endpoint).forget_replies(replies);
        }
    }

    /// Fails if the window has.
    #[inline]
    pub(crate) fn check(&self, window: usize) -> Result<()> {
        self.windows[window].check()
    }

    /// The slot of a peer's state, which is made if it has none.
    #[inline]
    pub(crate) fn peer_slot(&mut self, window: usize, rank: usize, peer: &Peer) -> u32 {
        match peer.state.load(Relaxed) {
            0 => self.add_peer(window, rank),
            stored => stored - 1,
        }
    }

    #[cold]
    fn add_peer(&mut self, window: usize, rank: usize) -> u32 {
        if self.peers.len() == self.peers.capacity() {
            // Doubling could leave as much unused as all peers take.
            self.peers.reserve_exact(self.peers.len() / 8 + 4);
        }
        let slot = self.peers.vacant_key() as u32;
        let WindowState { table, peers, .. } = &mut self.windows[window];
        self.peers.insert(PeerState::new(slot, window, rank, table.peer(rank).endpoint));
        table.peer(rank).state.store(slot + 1, Relaxed);
        peers.push(slot);
        slot
    }

    #[inline(always)]
    pub(crate) fn context<'a>(&'a mut self, network: &'a mut Network, slot: u32) -> Context<'a> {
        let peer = &mut self.peers[slot as usize];
        let (window, queues) = (&mut self.windows[peer.window], &mut self.queues);
        let endpoint = network.endpoint(peer.endpoint);
        Context { window, peer, queues, endpoint }
    }

    /// Ends a flush of all peers of a window: reports an error that has come back, and lets the next
    /// flush skip those that are idle.
    pub(crate) fn end_flush_all(
        &mut self,
        network: &mut Network,
        window: usize,
        level: FlushLevel,
    ) -> Result<()> {
        let mut active = std::mem::take(&mut self.windows[window].active);
        let mut outcome = Ok(());
        active.retain(|&slot| {
            let mut context = self.context(network, slot);
            if let (Err(error), Ok(())) = (context.end_flush(level), &outcome) {
                outcome = Err(error);
            }
            context.peer.is_active = !context.peer.is_idle();
            context.peer.is_active
        });
        let state = &mut self.windows[window];
        state.table.is_busy.store(!active.is_empty(), Release);
        state.active = active;
        self.check(window).and(outcome)
    }

    /// A request that has completed since the last call, with its outcome.
    pub(crate) fn finished_request(&mut self) -> Option<(RequestId, Result<()>)> {
        self.queues.finished.pop_front()
    }

    pub(crate) fn private_operations(&self) -> u64 {
        self.queues.private_operations
    }

    /// The peer that a [`Record::Select`] names, if the window is alive and that rank is the sender's.
    pub(super) fn select(
        &mut self,
        from: EndpointId,
        window: WindowId,
        rank: usize,
    ) -> Option<u32> {
        let window = self.find_window(window)?;
        let peer = self.windows[window].table.get(rank).filter(|peer| peer.endpoint == from)?;
        Some(peer.state.load(Relaxed).checked_sub(1).unwrap_or_else(|| self.add_peer(window, rank)))
    }

    /// Takes in one record that is for no window, or for one that is not alive.
    #[inline(never)]
    fn handle_other_record<'a>(
        &mut self,
        network: &mut Network,
        from: EndpointId,
        mut records: Reader<'a>,
    ) -> Option<Reader<'a>> {
        let (record, payload) = Record::decode(&mut records)?;
        let mut endpoint = network.endpoint(from);
        match record {
            Record::Select { window, rank } => {
                endpoint.state.selected_in = self.select(from, window, rank as usize);
                self.early.select(&mut endpoint, window, rank as usize);
            }
            Record::Command(command) => self.early.keep(&endpoint, command, payload),
            _ => endpoint.handle_record(record, payload),
        }
        Some(records)
    }
}

impl Handler for Dispatcher {
    #[inline]
    fn handle_packet(
        &mut self,
        network: &mut Network,
        from: EndpointId,
        mut records: Reader<'_>,
    ) -> Option<()> {
        while let Some(kind) = Record::peek(records) {
            let selected = network.endpoint(from).state.selected_in;
            records = match selected.filter(|_| kind != RecordKind::ForEndpoint) {
                Some(slot) => {
                    let mut context = self.context(network, slot);
                    // A bare flush ends long messages, as when both ranks stream.
                    let is_small = records.0.len() < WORTH_SHARING && kind != RecordKind::Flush;
                    let batched = context.endpoint.batched();
                    let rest = handle_records(&mut context, records)?;
                    if context.endpoint.has_bulk()
                        && is_small
                        && context.endpoint.batched() > batched
                    {
                        context.endpoint.throttle();
                    }
                    rest
                }
                None => self.handle_other_record(network, from, records)?,
            };
        }
        Some(())
    }

    fn handle_transfer(&mut self, network: &mut Network, token: Token, outcome: Result<()>) {
        let Some(Transfer { peer, endpoint, len }) =
            self.queues.transfers.try_remove(token.0 as usize)
        else {
            return;
        };
        network.endpoint(endpoint).state.transfers.end(len);
        if let Some((slot, number)) = peer {
            let outstanding = &mut self.peers[slot as usize].outstanding;
            outstanding.finish_transfer(number, outcome);
            outstanding.finish_requests(&mut self.queues.finished);
        }
    }

    /// Fails every window that has a rank behind the endpoint: its next fence would wait for ever.
    fn handle_failure(&mut self, network: &mut Network, endpoint: EndpointId, error: &Error) {
        self.broken.push((endpoint, error.clone()));
        let uses_it = |window: &WindowState| window.table.has_endpoint(endpoint);
        let windows = self.windows.iter().filter(|(_, window)| uses_it(window));
        for window in windows.map(|(slot, _)| slot).collect::<Vec<_>>() {
            self.fail_window(network, window, error);
        }
    }

    fn handle_stop(&mut self, error: &Error) {
        let Self { peers, queues: Queues { mut finished, private_operations, .. }, .. } =
            std::mem::take(self);
        for (_, mut peer) in peers {
            peer.abandon(error, &mut finished);
        }
        self.queues = Queues { finished, private_operations, ..Queues::default() };
    }

    #[inline]
    fn has_pending(&self) -> bool {
        !self.queues.pending.is_empty() || !self.queues.recalls.is_empty()
    }

    #[inline(never)]
    fn resume(&mut self, network: &mut Network, runtime: &dyn Runtime) -> usize {
        let now = runtime.now();
        let mut moved = 0;
        for _ in 0..self.queues.pending.len() {
            let Some(slot) = self.queues.pending.pop_front() else { break };
            let mut context = self.context(network, slot);
            locks::retry(&mut context, now, runtime);
            moved += usize::from(
                context.complete_deferred()
                    | context.advance_device_transfers()
                    | protocols::advance_queue(&mut context),
            );
            context.peer.is_pending = false;
            if context.peer.has_pending() {
                context.schedule();
            }
        }
        while let Some(slot) = self.queues.recalls.pop() {
            locks::recall(&mut self.context(network, slot));
        }
        moved
    }

    fn awaits_device(&self) -> bool {
        self.queues.pending.iter().any(|&slot| self.peers[slot as usize].has_deferred())
    }

    #[inline]
    fn has_transfers(&self) -> bool {
        !self.queues.transfers.is_empty()
    }

    #[inline]
    fn has_finished_requests(&self) -> bool {
        !self.queues.finished.is_empty()
    }
}

/// Takes in commands and replies up to the next record of another kind, and returns the rest.
#[inline]
fn handle_records<'a>(context: &mut Context<'_>, mut records: Reader<'a>) -> Option<Reader<'a>> {
    let mut look_ahead = LookAhead::default();
    loop {
        let mut rest = records;
        match Record::peek(records) {
            None | Some(RecordKind::ForEndpoint) => return Some(records),
            Some(RecordKind::Reply) => {
                let (reply, payload) = Reply::decode(&mut rest)?;
                context.handle_reply(reply, payload);
            }
            Some(RecordKind::Fragment) => match Fragment::decode(&mut rest)? {
                (fragment @ Fragment { part: None, .. }, payload) => {
                    look_ahead.follow(fragment.offset, rest, &context.window.regions);
                    message::serve(context, &fragment, None, payload)
                }
                _ => rest = handle_command(context, records)?,
            },
            Some(RecordKind::Flush) => {
                rest.u8()?;
                context.reply_flushed();
            }
            Some(_) => rest = handle_command(context, records)?,
        }
        records = rest;
    }
}

/// Takes in any command, with the datatype that its slot holds now.
#[inline(never)]
fn handle_command<'a>(context: &mut Context<'_>, mut records: Reader<'a>) -> Option<Reader<'a>> {
    let (Record::Command(command), payload) = Record::decode(&mut records)? else { return None };
    serve(context, command, context.endpoint.layout_of(&command), payload);
    Some(records)
}

pub(super) fn serve(
    context: &mut Context<'_>,
    command: Command,
    layout: Option<Layout>,
    payload: &[u8],
) {
    match command {
        Command::Fragment(fragment) => message::serve(context, &fragment, layout.as_ref(), payload),
        Command::Rows(list) => indexed::serve(context, list, payload),
        Command::Flush => context.reply_flushed(),
        Command::Signal(signal) => context.complete(Completion::Signal(signal)),
        Command::Lock(scope, message) => locks::serve(context, scope, message),
        Command::RegionRequest { address } => region_keys::serve_request(context, address, payload),
        Command::CountersRequest => {
            let number = context.window.control.signals().counters_in_use();
            context.complete(Completion::Reply(Reply::Data { len: 1 }, vec![number as u8]));
        }
    }
}
