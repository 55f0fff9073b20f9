//! Locks by messages, in both roles. `locking` has the rules, and this carries their messages.

use std::{sync::atomic::Ordering::Relaxed, time::Duration};

use crate::{
    locking::{Claim, Clock, LockMessage, LockMode, PeerLocks, ROOT, Scope, Timer},
    platform::Runtime,
    protocol::state::{Completion, Context},
    wire::{Command, Record, Refusal},
    worker::policy::Policy,
};

/// Sends a message at once. No flush covers it, and its receiver may be computing.
pub(crate) fn send(context: &mut Context<'_>, scope: Scope, message: LockMessage) {
    context.append(Record::Command(Command::Lock(scope, message)), &[]);
    context.endpoint.push();
    match message {
        LockMessage::Request(_) => context.endpoint.await_reply(),
        LockMessage::Grant => {}
        LockMessage::Release | LockMessage::Wanted | LockMessage::Recall => {
            context.endpoint.ring_doorbell()
        }
    }
    if context.endpoint.has_unsent() {
        context.endpoint.start_send_timer();
    }
}

/// Makes a call a user of the peer's lock, and asks for that unless this rank has it.
pub(crate) fn request(context: &mut Context<'_>, scope: Scope, mode: LockMode) {
    for message in context.peer.locks.holds[scope as usize].join(mode) {
        send(context, scope, message);
    }
}

/// Undoes [`request`]. If it `may_keep` the lock, this rank does so until the owner recalls it.
pub(crate) fn release(context: &mut Context<'_>, scope: Scope, may_keep: bool) {
    if let Some(message) = context.peer.locks.holds[scope as usize].leave(may_keep) {
        send(context, scope, message);
    }
}

/// As [`release`], for the peer's own lock. The message follows all others, and leaves with the next flush.
pub(crate) fn release_with_flush(context: &mut Context<'_>) {
    if let Some(message) = context.peer.locks.holds[Scope::Rank as usize].leave(false) {
        context.command(Command::Lock(Scope::Rank, message), &[]);
    }
}

pub(crate) fn serve(context: &mut Context<'_>, scope: Scope, message: LockMessage) {
    let (control, origin) = (context.window.control, context.peer.rank);
    let locks = &mut context.peer.locks;
    let (hold, claim) = (&mut locks.holds[scope as usize], &mut locks.claims[scope as usize]);
    let answer = match message {
        LockMessage::Request(mode) if matches!(claim, Claim::None) && mode.suits(scope) => {
            return match claim.request(control.lock(scope), mode, origin) {
                true => grant(context, scope),
                false => context.schedule(),
            };
        }
        LockMessage::Release => {
            return match claim.take_held() {
                Some(mode) => context.complete(Completion::Unlock(scope, mode)),
                None => context.refuse(false, Refusal::Malformed),
            };
        }
        LockMessage::Wanted => return recall_all(context),
        LockMessage::Grant if hold.awaits_grant() => {
            context.endpoint.forget_replies(1);
            hold.handle_grant()
        }
        LockMessage::Recall => {
            if !hold.is_recalled() {
                locks.recall = Timer::default();
            }
            hold.handle_recall()
        }
        LockMessage::Request(_) | LockMessage::Grant => {
            return context.refuse(false, Refusal::Malformed);
        }
    };
    if let Some(answer) = answer {
        send(context, scope, answer);
    }
}

fn grant(context: &mut Context<'_>, scope: Scope) {
    if scope == Scope::Window {
        context.window.control.lock(scope).lend();
        if !std::mem::replace(&mut context.peer.locks.is_borrower, true) {
            context.window.borrowers.push(context.peer.slot);
        }
    }
    send(context, scope, LockMessage::Grant);
}

/// Has progress call [`recall`] for every peer that the window's lock was lent to.
fn recall_all(context: &mut Context<'_>) {
    context.queues.recalls.append(&mut context.window.borrowers);
}

pub(crate) fn recall(context: &mut Context<'_>) {
    context.peer.locks.is_borrower = false;
    if matches!(context.peer.locks.claims[Scope::Window as usize], Claim::Holds(_)) {
        send(context, Scope::Window, LockMessage::Recall);
    }
}

/// Goes on with the peer's requests that wait. Only this side knows who holds a lock, so it reports a stall.
pub(crate) fn retry(context: &mut Context<'_>, now: Duration, runtime: &dyn Runtime) {
    let (control, origin) = (context.window.control, context.peer.rank);
    let clock = Clock { now, patience: Policy::LOCK_PATIENCE };
    for scope in Scope::ALL {
        let PeerLocks { claims, wait, .. } = &mut context.peer.locks;
        let (claim, lock) = (&mut claims[scope as usize], control.lock(scope));
        if !claim.is_waiting() {
            continue;
        }
        let (since, has_warned) = wait.get_or_insert((now, false));
        let waited = now.saturating_sub(*since);
        if claim.retry(lock, origin, clock) {
            *wait = None;
            let waits = &context.window.table.lock_waits;
            waits.remote_requests.fetch_add(1, Relaxed);
            waits.remote_nanos.fetch_add(waited.as_nanos() as u64, Relaxed);
            grant(context, scope);
        } else if claim.needs_recall(lock) {
            recall_all(context);
        } else if waited >= context.window.stall_after && !std::mem::replace(has_warned, true) {
            let what = match scope {
                Scope::Rank => format!("the lock on rank {}", context.window.table.rank),
                Scope::Window => format!("the lock on the whole window, at rank {ROOT}"),
            };
            let (seconds, holder) = (waited.as_secs(), lock.describe_holder().unwrap_or_default());
            runtime.warn(&format!("rank {origin} has waited {seconds} s for {what}{holder}"));
        }
    }
}
