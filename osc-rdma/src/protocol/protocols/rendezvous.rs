//! The rendezvous protocol: RDMA on a dynamic window, after asking its owner for a key.
//!
//! Without a NIC, revoking a key that an origin keeps would need that origin's CPU.
//! So the origin asks for the range that it needs, the owner checks and registers it, and the origin
//! releases it. The owner refuses with an empty registration, and messages then do the work.

use super::rdma;
use crate::{
    btl::{Registration, RemoteRegion},
    error::Result,
    memory::device::MemoryKind,
    operation::{Checked, Place},
    protocol::{
        dynamic::region_keys,
        state::{Access, Context, Counters, Effect, FlushLevel, Progress, Task},
    },
    wire::{Command, Reply},
};

struct Rendezvous {
    phase: Phase,
    published: [u8; Registration::PUBLISHED_LEN],
}

#[derive(Clone, Copy)]
enum Phase {
    Start,
    AwaitsKey(Counters),
    Copies,
    AwaitsTransfers(Counters),
}

pub(super) fn advance(
    context: &mut Context<'_>,
    checked: &Checked<'_>,
    task: &mut Task,
) -> Result<Progress> {
    let (offset, len) = (checked.place.offset, checked.operation.len);
    if task.state.is_none() && !context.admit_transfer(Access::of(checked)) {
        return Ok(Progress::Waits);
    }
    loop {
        let mut done = task.done;
        let Rendezvous { phase, published } =
            task.state(|| Rendezvous { phase: Phase::Start, published: Registration::NOTHING });
        match *phase {
            Phase::Start => {
                let command = Command::KeyRequest { offset, len: len as u64 };
                // SAFETY: the task, whose state does not move, lasts until the reply has come.
                *phase = Phase::AwaitsKey(unsafe { context.request(command, &[], published) });
            }
            Phase::AwaitsKey(reply) if context.peer.outstanding.has_reached(reply) => {
                *phase = Phase::Copies;
            }
            Phase::Copies => {
                let region = RemoteRegion::parse(context.endpoint.state.peer, published);
                let remote = region.and_then(|region| region.slice(0, len));
                let has_more = remote
                    .and_then(|remote| rdma::copy(context, checked, remote, &mut done))
                    == Some(false);
                if !has_more {
                    *phase = Phase::AwaitsTransfers(
                        context.peer.outstanding.counters(FlushLevel::Ordered),
                    );
                }
                task.done = done;
                if has_more {
                    return Ok(Progress::Waits);
                }
            }
            Phase::AwaitsTransfers(last) if context.peer.outstanding.has_reached(last) => {
                context.command(Command::KeyRelease, published);
                return Ok(if done == len { Progress::Done } else { Progress::Declined });
            }
            Phase::AwaitsKey(_) | Phase::AwaitsTransfers(_) => {
                return Ok(Progress::Waits);
            }
        }
    }
}

/// The target's side: registers a range of host memory that is attached, and replies with its key.
pub(crate) fn serve_key_request(context: &mut Context<'_>, offset: u64, len: u64) {
    let regions = &context.window.regions;
    let is_exposed = isize::try_from(len)
        .is_ok_and(|len| len > 0 && regions.check(offset, 0, len) == Ok(MemoryKind::Host));
    let span = Place { offset, shape: None }.within(regions.start()).run(len as usize);
    // SAFETY: the memory is exposed, and `withdraw_keys` deregisters it when it no longer is.
    let register = |span| unsafe { region_keys::register(context, span) };
    let registration = span.filter(|_| is_exposed).and_then(register);
    let published = registration.as_ref().map_or(Registration::NOTHING, Registration::publish);
    context.peer.registrations.extend(registration.map(|registration| (offset, registration)));
    context.emit(Effect::Reply(Reply::Data { len: published.len() as u32 }, published.into()));
}

pub(crate) fn serve_key_release(context: &mut Context<'_>, published: &[u8]) {
    let registrations = &mut context.peer.registrations;
    if let Some(index) = registrations.iter().position(|(_, key)| key.publish() == published) {
        let (_, registration) = registrations.swap_remove(index);
        context.endpoint.interface().btl.deregister(registration);
    }
}

/// Deregisters the peer's ranges that are no longer exposed, or all of them. Its release may come much later.
pub(crate) fn withdraw_keys(context: &mut Context<'_>, withdraws_all: bool) {
    let regions = &context.window.regions;
    let is_withdrawn = |(offset, registration): &mut (u64, Registration)| {
        withdraws_all || regions.check(*offset, 0, registration.len as isize).is_err()
    };
    for (_, registration) in context.peer.registrations.extract_if(.., is_withdrawn) {
        context.endpoint.interface().btl.deregister(registration);
    }
}
