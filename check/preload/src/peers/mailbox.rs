//! Messages between the checkers. They move only within the program's own calls of MPI.

use std::{
    collections::VecDeque,
    ffi::c_int,
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use rsrdma_abi::{Comm, Request, Status};
use rsrdma_check::{Access, Clock, End, Place, Stamp, Time, What};
use rustc_hash::{FxHashMap, FxHashSet};
use serde::{Deserialize, Serialize};

use super::notes::{Channel, Note, Probe};
use crate::{
    lock,
    mpi::{self, pmpi},
    rank, sites,
};

/// Letters are short enough to arrive without their sender's help. Batches may not be, and must not hold them up.
const LETTER: c_int = 0;
const BATCH: c_int = 1;

/// Accesses are sent and received after each of the first calls, so that first iterations have their reached pages
/// watched. Later it takes a while, or many calls.
const EAGER_CALLS: u64 = 32;
const PERIOD: Duration = Duration::from_millis(2);
const MOST_CALLS: u64 = 2048;
/// Accesses are dropped while this much waits for ranks that make no call.
const MOST_UNRECEIVED_BYTES: usize = 4 << 20;
const MOST_RECEIVES: usize = 16;

#[derive(Serialize, Deserialize)]
pub enum Letter {
    Note(Channel, Note),
    Probe(Probe),
    /// The sender is about to abort the job.
    Abort,
}

/// Accesses, which name their clocks by index.
#[derive(Default, Serialize, Deserialize)]
struct Batch {
    places: Vec<(u32, Place)>,
    clocks: Vec<Arc<Clock>>,
    accesses: Vec<(What, usize, Stamp, End)>,
}

/// Its buffer must last until it is complete.
struct Transfer(Request, Vec<u8>);

impl Transfer {
    fn is_complete(&mut self) -> bool {
        let mut flag: c_int = 0;
        // SAFETY: the request is ours.
        unsafe { pmpi!(Test(&raw mut self.0, &raw mut flag, mpi::no_status())) };
        flag != 0
    }
}

/// The numbers of notes, and of all messages.
#[derive(Clone, Copy, Default)]
pub struct Tally {
    pub notes: u64,
    all: u64,
}

pub struct Mailbox {
    comm: Comm,
    own: u32,
    notes: FxHashMap<(u32, Channel), VecDeque<Note>>,
    pub probes: Vec<(u32, Probe)>,
    pub is_aborting: bool,
    /// By rank.
    pub sent: Vec<Tally>,
    pub received: Vec<Tally>,
    letters: VecDeque<Transfer>,
    batches: Vec<Transfer>,
    arriving: VecDeque<(u32, Transfer)>,
    /// Which rank has been told the place of which site.
    told: FxHashSet<(u32, u32)>,
    calls: u64,
    due: Instant,
}

static MAILBOX: Mutex<Option<Mailbox>> = Mutex::new(None);

pub fn open(comm: Comm, own: usize, ranks: usize) {
    let (notes, probes, letters, batches, arriving, told) = Default::default();
    let (sent, received) = (vec![Tally::default(); ranks], vec![Tally::default(); ranks]);
    *lock(&MAILBOX) = Some(Mailbox {
        comm,
        own: own as u32,
        notes,
        probes,
        is_aborting: false,
        sent,
        received,
        letters,
        batches,
        arriving,
        told,
        calls: 0,
        due: Instant::now(),
    });
}

pub fn with<T>(body: impl FnOnce(&mut Mailbox) -> T) -> Option<T> {
    lock(&MAILBOX).as_mut().map(body)
}

pub fn serve_if_due() {
    with(|mailbox| {
        mailbox.calls += 1;
        if mailbox.calls < EAGER_CALLS
            || mailbox.calls.is_multiple_of(MOST_CALLS)
            || Instant::now() > mailbox.due
        {
            mailbox.serve();
        }
    });
}

/// Is collective, and returns once this rank has judged all that any has sent.
pub fn close() {
    let Some(mut mailbox) = lock(&MAILBOX).take() else { return };
    mailbox.send_accesses(usize::MAX);
    let sent: Vec<_> = mailbox.sent.iter().map(|tally| tally.all).collect();
    let (mut expected, byte) = (sent.clone(), mpi::library().handles.byte);
    // SAFETY: both arrays have a word for each rank.
    unsafe {
        pmpi!(Alltoall(sent.as_ptr(), 8, byte, expected.as_mut_ptr(), 8, byte, mailbox.comm))
    };
    let is_waiting = |mailbox: &Mailbox| {
        let Mailbox { received, letters, batches, .. } = mailbox;
        received.iter().zip(&expected).any(|(tally, &all)| tally.all < all)
            || letters.len() + batches.len() > 0
    };
    while is_waiting(&mailbox) {
        mailbox.receive_letters();
        mailbox.receive_accesses();
        std::thread::yield_now();
    }
}

impl Mailbox {
    fn start_send(&mut self, to: u32, tag: c_int, message: &impl Serialize) -> Transfer {
        let mut transfer =
            Transfer(Request::UNSET, postcard::to_allocvec(message).expect("it is plain data"));
        let (Transfer(request, bytes), byte) = (&mut transfer, mpi::library().handles.byte);
        self.sent[to as usize].all += 1;
        // SAFETY: the transfer keeps the bytes.
        unsafe {
            match tag {
                LETTER => pmpi!(Isend(
                    bytes.as_ptr(),
                    bytes.len(),
                    byte,
                    to,
                    tag,
                    self.comm,
                    &raw mut *request
                )),
                // Only its receipt completes it, so MPI's own queues stay short.
                _ => pmpi!(Issend(
                    bytes.as_ptr(),
                    bytes.len(),
                    byte,
                    to,
                    tag,
                    self.comm,
                    &raw mut *request
                )),
            }
        };
        transfer
    }

    pub fn send(&mut self, to: u32, letter: Letter) {
        self.sent[to as usize].notes += u64::from(matches!(letter, Letter::Note(..)));
        if to == self.own {
            return self.file(to, letter);
        }
        let transfer = self.start_send(to, LETTER, &letter);
        self.letters.push_back(transfer);
        self.reap_letters();
    }

    fn reap_letters(&mut self) {
        while self.letters.front_mut().is_some_and(Transfer::is_complete) {
            self.letters.pop_front();
        }
    }

    fn file(&mut self, from: u32, letter: Letter) {
        match letter {
            Letter::Note(channel, note) => {
                self.received[from as usize].notes += 1;
                self.notes.entry((from, channel)).or_default().push_back(note);
            }
            Letter::Probe(probe) => self.probes.push((from, probe)),
            Letter::Abort => self.is_aborting = true,
        }
    }

    /// Starts to receive a message with this tag, if one has arrived.
    fn start_receive(&self, tag: c_int) -> Option<(u32, Transfer)> {
        let (library, mut flag, mut status, mut len) =
            (mpi::library(), 0 as c_int, Status::default(), 0 as c_int);
        let (any, byte) = (library.abi.constants.any_source, library.handles.byte);
        // SAFETY: the buffer has the message's length, and the lock keeps other threads from taking that.
        unsafe {
            pmpi!(Iprobe(any, tag, self.comm, &raw mut flag, &raw mut status));
            (flag != 0).then_some(())?;
            pmpi!(Get_count(&raw const status, byte, &raw mut len));
            let ((from, _), mut transfer) =
                (mpi::envelope(&status), Transfer(Request::UNSET, vec![0; len as usize]));
            pmpi!(Irecv(
                transfer.1.as_mut_ptr(),
                len,
                byte,
                from,
                tag,
                self.comm,
                &raw mut transfer.0
            ));
            Some((from as u32, transfer))
        }
    }

    fn decode<T: for<'a> Deserialize<'a>>(&mut self, from: u32, transfer: Transfer) -> T {
        self.received[from as usize].all += 1;
        postcard::from_bytes(&transfer.1).expect("all ranks have the same checker")
    }

    /// Returns whether there was one.
    pub fn receive_letter(&mut self) -> bool {
        let Some((from, mut transfer)) = self.start_receive(LETTER) else { return false };
        while !transfer.is_complete() {}
        let letter = self.decode(from, transfer);
        self.file(from, letter);
        true
    }

    pub fn receive_letters(&mut self) {
        while self.receive_letter() {}
        self.reap_letters();
    }

    /// The notes that have come from a rank on a channel.
    pub fn notes(&self, from: u32, channel: Channel) -> Option<&VecDeque<Note>> {
        self.notes.get(&(from, channel))
    }

    pub fn take_note(&mut self, from: u32, channel: Channel) -> Option<Note> {
        let queue = self.notes.get_mut(&(from, channel))?;
        let note = queue.pop_front();
        if queue.is_empty() {
            self.notes.remove(&(from, channel));
        }
        note
    }

    fn send_accesses(&mut self, most_waiting: usize) {
        for (owner, accesses) in
            rank::with(|rank| std::mem::take(&mut rank.outbox)).unwrap_or_default()
        {
            if self.batches.iter().map(|transfer| transfer.1.len()).sum::<usize>() > most_waiting {
                rank::with(|rank| rank.summary.counts.dropped += accesses.len() as u64);
                continue;
            }
            let mut batch = Batch::default();
            for Access { what, start, end } in accesses {
                if self.told.insert((owner, what.site)) {
                    batch.places.push((what.site, sites::place(what.site)));
                }
                if !batch.clocks.last().is_some_and(|last| Arc::ptr_eq(last, &start.known)) {
                    batch.clocks.push(start.known);
                }
                batch.accesses.push((what, batch.clocks.len() - 1, start.own, end));
            }
            let transfer = self.start_send(owner, BATCH, &batch);
            self.batches.push(transfer);
        }
    }

    fn receive_accesses(&mut self) {
        loop {
            let new =
                (self.arriving.len() < MOST_RECEIVES).then(|| self.start_receive(BATCH)).flatten();
            let has_new = new.is_some();
            self.arriving.extend(new);
            // In order, since a batch may use the places of an earlier one.
            while self.arriving.front_mut().is_some_and(|(_, transfer)| transfer.is_complete())
                && let Some((from, transfer)) = self.arriving.pop_front()
            {
                let Batch { places, clocks, accesses } = self.decode(from, transfer);
                rank::with(|rank| {
                    places.into_iter().for_each(|(site, place)| rank.note_place(from, site, place));
                    for (what, clock, own, end) in accesses {
                        rank.judge(&Access {
                            what,
                            start: Time { known: clocks[clock].clone(), own },
                            end,
                        });
                    }
                });
            }
            if !has_new {
                break;
            }
        }
        self.reap_batches();
    }

    fn reap_batches(&mut self) {
        let (mut requests, mut count) = (vec![0_usize; self.batches.len()], 0 as c_int);
        let (abi, mut indices) = (mpi::library().abi, vec![0 as c_int; self.batches.len()]);
        if requests.is_empty() {
            return;
        }
        // SAFETY: the requests are ours, and both arrays have an item for each. One call drives MPI's progress once.
        unsafe {
            for (index, transfer) in self.batches.iter().enumerate() {
                abi.write_handle(requests.as_mut_ptr(), index, transfer.0.0);
            }
            pmpi!(Testsome(
                requests.len(),
                requests.as_mut_ptr(),
                &raw mut count,
                indices.as_mut_ptr(),
                mpi::no_status()
            ));
        }
        indices.truncate(count.max(0) as usize);
        indices.sort_unstable();
        indices.into_iter().rev().for_each(|index| drop(self.batches.swap_remove(index as usize)));
    }

    /// Sends the accesses that are complete, and judges those that have come.
    pub fn serve(&mut self) {
        let began = Instant::now();
        self.send_accesses(MOST_UNRECEIVED_BYTES);
        self.receive_accesses();
        // On a crowded host, MPI gives its core away at each probe.
        self.due = Instant::now() + PERIOD.max(8 * began.elapsed());
    }
}
