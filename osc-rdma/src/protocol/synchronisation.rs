//! Locks, starts and signals by messages, for a peer whose control block is not mapped or that has
//! operations under way. The target does to its own block what a peer with a mapping would.
//!
//! A lock or start leaves with the first operations, and the unlock or complete with the last, so that a
//! short epoch is one round trip. The target defers what comes while the origin has to wait.

use std::{sync::atomic::Ordering::Relaxed, time::Duration};

use super::context::{Context, Effect, Exposure, Grant};
use crate::{
    control::{LockMode, Signal},
    platform::Runtime,
    wire::{Command, Record, Refusal, Reply},
    worker::policy::Policy,
};

/// Asks for the lock unless that has been done.
#[inline]
pub(super) fn request_lock(context: &mut Context<'_>, mode: LockMode) {
    if context.peer.grant == Grant::NotRequested {
        context.peer.lock_requests = context.peer.lock_requests.wrapping_add(1);
        if mode == LockMode::All {
            context.window.locked_by_lock_all.push(context.peer.key);
        }
        open_epoch(context, Command::Lock(mode));
    }
}

/// Sends a [`Command::Lock`] or a [`Command::Start`], for which any reply is the grant.
pub(super) fn open_epoch(context: &mut Context<'_>, command: Command) {
    context.peer.grant = Grant::Requested { bytes_behind: 0 };
    context.command(command, &[]);
}

/// Sends a [`Command::Unlock`] or a [`Signal::Complete`]. Operations must be flushed to `Ordered`.
pub(super) fn close_epoch(context: &mut Context<'_>, command: Command) {
    context.peer.grant = Grant::NotRequested;
    context.command(command, &[]);
    if context.window.failure.is_some() {
        // No flush will send it, and other ranks may be waiting for the lock.
        context.endpoint.push();
        context.endpoint.start_send_timer();
    }
}

/// Appends a signal behind all messages, to be confirmed by the next flush.
pub(super) fn signal(context: &mut Context<'_>, signal: Signal) {
    context.command(Command::Signal(signal), &[]);
}

/// Sends a signal at once, for which only its receiver waits.
pub(super) fn announce(context: &mut Context<'_>, signal: Signal) {
    context.append(Record::Command(Command::Signal(signal)), &[]);
    context.endpoint.push();
}

pub(super) fn serve_counters_request(context: &mut Context<'_>) {
    let number = context.window.control.signals().counters_in_use();
    context.emit(Effect::Reply(Reply::Data { len: 1 }, vec![number as u8]));
}

/// The target's side of `Lock`, `Unlock` and `Start`.
pub(super) fn serve(context: &mut Context<'_>, command: Command) {
    let control = context.window.control;
    context.peer.exposure = match (command, &context.peer.exposure) {
        (Command::Start, Exposure::Free) if std::mem::take(&mut context.peer.is_posted) => {
            Exposure::Free
        }
        (Command::Start, Exposure::Free) => Exposure::AwaitsPost,
        (Command::Lock(mode), Exposure::Free) => {
            let mut ticket = control.lock().request(mode);
            if control.lock().try_acquire(&mut ticket) {
                control.lock().note_holder(context.peer.rank);
                Exposure::Holds(mode)
            } else {
                context.schedule();
                Exposure::AwaitsLock(mode, ticket)
            }
        }
        (Command::Unlock, &Exposure::Holds(mode)) => {
            context.emit(Effect::Unlock(mode));
            Exposure::Free
        }
        _ => return context.refuse(false, Refusal::Malformed),
    };
}

/// The target's side: returns whether a peer that waits for the lock has it now. Only this side knows who
/// holds it, so it reports a stall too.
pub(super) fn retry_lock(context: &mut Context<'_>, now: Duration, runtime: &dyn Runtime) -> bool {
    let Context { peer, window, .. } = context;
    let Exposure::AwaitsLock(mode, ticket) = &mut peer.exposure else { return false };
    let (lock, (since, has_warned)) =
        (window.control.lock(), peer.lock_wait.get_or_insert((now, false)));
    let waited = now.saturating_sub(*since);
    if !lock.retry(ticket, now, Policy::LOCK_PATIENCE) {
        if waited >= window.stall_after && !std::mem::replace(has_warned, true) {
            let (origin, seconds, holder) = (peer.rank, waited.as_secs(), lock.describe_holder());
            runtime.warn(&format!(
                "rank {origin} has waited {seconds} s for the lock on rank {}{holder}",
                window.table.rank
            ));
        }
        return false;
    }
    lock.note_holder(peer.rank);
    (peer.exposure, peer.lock_wait) = (Exposure::Holds(*mode), None);
    window.table.lock_waits.remote_requests.fetch_add(1, Relaxed);
    window.table.lock_waits.remote_nanos.fetch_add(waited.as_nanos() as u64, Relaxed);
    true
}
