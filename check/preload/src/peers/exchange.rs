//! Clocks that travel beside the program's messages, collectives and active epochs.

use std::{
    ffi::c_int,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    time::{Duration, Instant},
};

use rsrdma_check::{Category, Finding, Side};

pub use super::notes::{Channel, Note};
use super::{
    abort,
    announce::announce,
    mailbox::{self, Letter},
    notes::Probe,
};
use crate::{ending, mpi, rank, sites, thread::Thread};

/// A wait for another rank's collective call looks for a deadlock this often.
const PROBE_PERIOD: Duration = Duration::from_millis(500);
/// A message's clock is sent before it, and so is late only if its sender was not seen.
const MESSAGE_PATIENCE: Duration = Duration::from_secs(10);

/// Whom a rank's clock goes to in a collective, and whose it gets.
#[derive(Clone)]
pub struct Plan {
    pub to: Vec<u32>,
    pub from: Vec<u32>,
    pub channel: Channel,
}

pub fn send(to: u32, channel: Channel, note: Note) {
    mailbox::with(|mailbox| mailbox.send(to, Letter::Note(channel, note)));
}

/// Sends the thread's clock to some ranks.
pub fn release(thread: &Thread, to: &[u32], channel: Channel) {
    if let Some(clock) = rank::with(|rank| rank.release(thread)) {
        to.iter()
            .for_each(|&to| send(to, channel, Note { clock: clock.clone(), ..Note::default() }));
    }
}

/// Waits for the clocks of some ranks, within a call of this name.
pub fn acquire(thread: &Thread, from: &[u32], channel: Channel, call: &'static str) {
    for &from in from {
        let note = receive(from, channel, call);
        rank::with(|rank| rank.acquire(thread, &note.clock));
    }
}

/// Returns whether a note is there. `is_hopeless` is asked between tries.
fn await_note(from: u32, channel: Channel, mut is_hopeless: impl FnMut() -> bool) -> bool {
    let has_come = |mailbox: &mut mailbox::Mailbox| {
        while mailbox.notes(from, channel).is_none() && mailbox.receive_letter() {}
        mailbox.notes(from, channel).is_some()
    };
    loop {
        match mailbox::with(has_come) {
            Some(false) if !is_hopeless() => mailbox::serve_if_due(),
            has_come => return has_come == Some(true),
        }
        // A rank that will wait for ever must still say what it knows.
        announce();
        abort::follow();
        std::thread::yield_now();
    }
}

/// Follows the receipt of a message, or a probe that leaves it. `earlier` counts the receives that were posted before,
/// could have matched it, and are still open: they may have the messages of the first clocks.
pub fn acquire_message(
    thread: &Thread,
    from: u32,
    channel: Channel,
    is_taken: bool,
    earlier: impl FnOnce() -> usize,
) {
    static HAS_MISSED: AtomicBool = AtomicBool::new(false);
    let (began, patience) =
        (Instant::now(), if HAS_MISSED.load(Relaxed) { Duration::ZERO } else { MESSAGE_PATIENCE });
    if !await_note(from, channel, || began.elapsed() > patience) {
        HAS_MISSED.store(true, Relaxed);
        rank::with(|rank| {
            rank.note_gap(
                "the senders of some messages, so a race may have been reported that is none",
            )
        });
        return;
    }
    let earlier = earlier();
    mailbox::with(|mailbox| {
        if earlier > 0 {
            mailbox.receive_letters();
        }
        if let Some(note) =
            mailbox.notes(from, channel).and_then(|notes| notes.get(earlier).or(notes.back()))
        {
            rank::with(|rank| rank.acquire(thread, &note.clock));
        }
        is_taken.then(|| mailbox.take_note(from, channel));
    });
}

fn own_side(call: &'static str) -> Side {
    let place = sites::place(sites::of_call(call).site);
    Side { rank: rank::with(|rank| rank.own).unwrap_or(0), place, kind: None }
}

/// Ends a job that could only hang.
fn abort(cause: String, sides: Vec<Side>) -> ! {
    let finding =
        Finding { category: Category::Misuse, cause, sides, memory: None, missing: None, count: 1 };
    rank::with(|rank| rank.report(finding));
    announce();
    ending::abort()
}

/// Waits for a note that a rank sends in a call that MPI lets this one wait for.
pub fn receive(from: u32, channel: Channel, call: &'static str) -> Note {
    let mut probed = Instant::now();
    await_note(from, channel, || {
        // Another thread could yet make the call that is missing.
        if probed.elapsed() > PROBE_PERIOD && !mpi::is_threaded() {
            probed = Instant::now();
            probe(from, call);
        }
        false
    });
    mailbox::with(|mailbox| mailbox.take_note(from, channel)).flatten().unwrap_or_default()
}

/// A probe is passed on only by a rank that has sent its sender nothing since. So if one comes back to a rank that
/// is still in the same wait, no wait on its way can have ended.
fn probe(awaited: u32, call: &'static str) {
    let own = own_side(call);
    let cycle = mailbox::with(|mailbox| {
        let (mut waiting, notes_received) = (Vec::new(), mailbox.received[awaited as usize].notes);
        for (from, probe) in std::mem::take(&mut mailbox.probes) {
            let is_current = probe
                .waiting
                .last()
                .is_some_and(|last| last.2 == mailbox.sent[from as usize].notes);
            match probe.waiting.iter().position(|(side, ..)| side.rank == own.rank) {
                _ if !is_current => {}
                Some(first)
                    if (probe.waiting[first].1, probe.waiting[first].2)
                        == (awaited, notes_received) =>
                {
                    return Some(
                        probe.waiting.into_iter().skip(first).map(|(side, ..)| side).collect(),
                    );
                }
                None if probe.waiting.len() > waiting.len() => waiting = probe.waiting,
                _ => {}
            }
        }
        waiting.push((own, awaited, notes_received));
        mailbox.send(awaited, Letter::Probe(Probe { waiting }));
        None
    });
    if let Some(sides) = cycle.flatten() {
        abort(
            "each of these calls waits for the next one's rank, so the job is deadlocked".into(),
            sides,
        );
    }
}

/// Has all members learn of each other, by dissemination, and returns the ranks that have asserted `MPI_MODE_NOPUT`.
/// `compare` is given the assertions of another member, and between them the members see all that differ.
pub fn meet(
    thread: &Thread,
    (members, own): (&[u32], usize),
    channel: Channel,
    call: &'static str,
    mut note: Note,
    mut compare: impl FnMut(u32, c_int),
) -> Vec<u32> {
    (note.clock, note.call) =
        (rank::with(|rank| rank.release(thread)).unwrap_or_default(), call.into());
    let len = members.len();
    for distance in (0..usize::BITS).map(|round| 1 << round).take_while(|&distance| distance < len)
    {
        send(members[(own + distance) % len], channel, note.clone());
        let from = members[(own + len - distance) % len];
        let theirs = receive(from, channel, call);
        let is_ours = |call: &str| call.starts_with("MPI_Win_");
        let same = |call: &str| call.trim_end_matches("_c").to_owned();
        if (is_ours(call) || is_ours(&theirs.call)) && same(call) != same(&theirs.call) {
            if !is_ours(call) {
                // The other rank has the better line to show, and is about to end the job.
                std::thread::sleep(PROBE_PERIOD);
            }
            abort(
                format!(
                    "this call is collective, but rank {from} calls {} in its place",
                    theirs.call
                ),
                vec![own_side(call)],
            );
        }
        compare(from, theirs.modes);
        note.clock.join(&theirs.clock);
        note.no_put.extend(theirs.no_put);
        note.no_put.sort_unstable();
        note.no_put.dedup();
    }
    rank::with(|rank| rank.acquire(thread, &note.clock));
    note.no_put
}
