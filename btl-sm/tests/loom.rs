//! The shipped ring and doorbell, under every interleaving and reordering that loom can find.

#![allow(dead_code)]

#[path = "../src/doorbell.rs"]
mod doorbell;
#[path = "../src/ring.rs"]
mod ring;

/// Stands in for `src/sync.rs`. Its futex has no timeout, so a lost wake-up is a deadlock.
mod sync {
    use std::{sync::atomic::Ordering::Relaxed, time::Duration};

    pub use loom::sync::atomic::{AtomicU32, AtomicU64};
    use loom::sync::{Condvar, Mutex};

    loom::lazy_static! {
        static ref KERNEL: (Mutex<()>, Condvar) = Default::default();
    }

    pub fn futex_wait(word: &AtomicU32, expected: u32, _timeout: Duration) {
        let queue = KERNEL.0.lock().unwrap();
        if word.load(Relaxed) == expected {
            drop(KERNEL.1.wait(queue));
        }
    }

    pub fn futex_wake(_word: &AtomicU32) {
        let _queue = KERNEL.0.lock().unwrap();
        KERNEL.1.notify_all();
    }
}

use std::{collections::HashMap, rc::Rc, time::Duration};

use doorbell::Doorbell;
use loom::{cell::UnsafeCell, thread};
use osc_rdma::memory::Span;
use ring::{CELL, Claim, MAX_INLINE, Receiver, Ring, Sender};

const SHORT: usize = MAX_INLINE;
const ONE_CELL: usize = CELL;
const TWO_CELLS: usize = CELL + 1;

/// A ring whose payload loom watches: a tracked value stands for each slot's and each cell's bytes.
struct Mailbox<const SLOTS: usize> {
    ring: Box<Ring<SLOTS>>,
    doorbell: Doorbell,
    payload: std::cell::RefCell<HashMap<usize, Rc<UnsafeCell<u8>>>>,
}

impl<const SLOTS: usize> Mailbox<SLOTS> {
    fn new() -> Rc<Self> {
        let mut ring = Box::<Ring<SLOTS>>::new_uninit();
        // SAFETY: the box is ours, and `init` sets all that needs a value.
        let ring = unsafe {
            Ring::init(ring.as_mut_ptr());
            ring.assume_init()
        };
        Rc::new(Self { ring, doorbell: Doorbell::new(), payload: Default::default() })
    }

    fn pieces(&self, message: Span) -> Vec<Rc<UnsafeCell<u8>>> {
        let starts = (0..message.len()).step_by(CELL).map(|offset| message.start().addr() + offset);
        starts.map(|start| self.payload.borrow_mut().entry(start).or_default().clone()).collect()
    }

    /// Sends a message, unless the ring is full.
    fn send(&self, sender: &mut Sender, (len, value): (usize, u8)) -> Option<(usize, u8)> {
        let (claim, room) = sender.claim(&self.ring, len)?;
        self.finish((claim, room), value);
        Some((len, value))
    }

    fn write(&self, room: Span, value: u8) {
        for piece in self.pieces(room) {
            // SAFETY: loom fails the test if this races.
            piece.with_mut(|byte| unsafe { *byte = value });
        }
    }

    fn finish(&self, (claim, room): (Claim, Span), value: u8) {
        self.write(room, value);
        claim.send(&self.ring);
    }

    /// What a progress thread does: it sleeps whenever it may.
    fn receive_or_sleep(&self, receiver: &mut Receiver) -> (usize, u8) {
        loop {
            if let Some(message) = self.receive(receiver) {
                return message;
            }
            receiver.release(&self.ring);
            self.doorbell.arm();
            if receiver.is_idle(&self.ring) {
                self.doorbell.sleep(Duration::MAX);
            } else {
                thread::yield_now();
            }
        }
    }

    /// What an application does: it polls only if there may be something.
    fn look(&self, receiver: &mut Receiver) -> Option<(usize, u8)> {
        self.ring.may_have_message().then(|| self.receive(receiver))?
    }

    fn receive(&self, receiver: &mut Receiver) -> Option<(usize, u8)> {
        let message = receiver.receive(&self.ring).unwrap()?;
        // SAFETY: loom fails the test if this races.
        let read = |piece: &Rc<UnsafeCell<u8>>| piece.with(|byte| unsafe { *byte });
        let values: Vec<u8> = self.pieces(message).iter().map(read).collect();
        assert!(values.iter().all(|&value| value == values[0]), "a torn message: {values:?}");
        Some((message.len(), values[0]))
    }
}

fn retry<T>(mut attempt: impl FnMut() -> Option<T>) -> T {
    loop {
        match attempt() {
            Some(value) => return value,
            None => thread::yield_now(),
        }
    }
}

fn model(preemptions: usize, test: impl Fn() + Send + Sync + 'static) {
    let _watchdog = osc_testkit::Watchdog::start();
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound.get_or_insert(preemptions);
    builder.check(test);
}

fn spawn<T: 'static, const SLOTS: usize>(
    mailbox: &Rc<Mailbox<SLOTS>>,
    work: impl FnOnce(&Mailbox<SLOTS>, &mut Sender) -> T + 'static,
) -> thread::JoinHandle<T> {
    let mailbox = mailbox.clone();
    thread::spawn(move || work(&mailbox, &mut Sender::default()))
}

#[test]
fn room_is_reused_only_after_its_message_was_read() {
    const MESSAGES: [(usize, u8); 5] =
        [(SHORT, 1), (TWO_CELLS, 2), (ONE_CELL, 3), (SHORT, 4), (TWO_CELLS, 5)];
    model(3, || {
        let (mailbox, mut receiver) = (Mailbox::<2>::new(), Receiver::default());
        let sender = spawn(&mailbox, |mailbox, sender| {
            MESSAGES.map(|message| retry(|| mailbox.send(sender, message)))
        });
        assert_eq!(MESSAGES.map(|_| retry(|| mailbox.receive(&mut receiver))), MESSAGES);
        assert_eq!(mailbox.receive(&mut receiver), None);
        sender.join().unwrap();
    });
}

#[test]
fn what_racing_senders_get_in_arrives_once_and_whole() {
    model(3, || {
        let (mailbox, mut receiver) = (Mailbox::<2>::new(), Receiver::default());
        let senders = [(ONE_CELL, 1), (TWO_CELLS, 2)]
            .map(|message| spawn(&mailbox, move |mailbox, sender| mailbox.send(sender, message)));
        let mut received: Vec<_> = (0..2).filter_map(|_| mailbox.receive(&mut receiver)).collect();
        let sent: Vec<_> =
            senders.into_iter().filter_map(|sender| sender.join().unwrap()).collect();
        received.extend(std::iter::from_fn(|| mailbox.receive(&mut receiver)));
        received.sort();
        assert!(!sent.is_empty());
        assert_eq!(received, sent);
    });
}

/// The message may lie behind one that is claimed but not sent, and whose sender never rings.
#[test]
fn a_progress_thread_never_sleeps_on_a_message_whose_sender_rang() {
    const URGENT: (usize, u8) = (SHORT, 2);
    model(2, || {
        let (mailbox, mut receiver) = (Mailbox::<2>::new(), Receiver::default());
        let silent = spawn(&mailbox, |mailbox, sender| mailbox.send(sender, (SHORT, 1)).unwrap());
        let ringing = spawn(&mailbox, |mailbox, sender| {
            mailbox.send(sender, URGENT).unwrap();
            mailbox.doorbell.ring();
        });
        while mailbox.receive_or_sleep(&mut receiver) != URGENT {}
        silent.join().unwrap();
        ringing.join().unwrap();
    });
}

/// The messages go round the ring twice, and one of them needs padding.
#[test]
fn a_stopped_sender_holds_up_nobody_and_keeps_its_room() {
    const MESSAGES: [(usize, u8); 4] = [(TWO_CELLS, 1), (TWO_CELLS, 2), (ONE_CELL, 3), (SHORT, 4)];
    model(2, || {
        let (mailbox, mut receiver) = (Mailbox::<4>::new(), Receiver::default());
        let (stopped, room) = Sender::default().claim(&mailbox.ring, ONE_CELL).unwrap();
        mailbox.write(room, 9);
        let sender = spawn(&mailbox, |mailbox, sender| {
            MESSAGES.map(|message| retry(|| mailbox.send(sender, message)))
        });
        assert_eq!(MESSAGES.map(|_| retry(|| mailbox.look(&mut receiver))), MESSAGES);
        sender.join().unwrap();
        stopped.send(&mailbox.ring);
        assert_eq!(mailbox.look(&mut receiver), Some((ONE_CELL, 9)));
    });
}

#[test]
fn a_sender_may_resume_at_any_moment() {
    const MESSAGES: [(usize, u8); 3] = [(ONE_CELL, 1), (ONE_CELL, 2), (ONE_CELL, 3)];
    const LATE: (usize, u8) = (TWO_CELLS, 9);
    model(2, || {
        let (mailbox, mut receiver) = (Mailbox::<3>::new(), Receiver::default());
        let claim = Sender::default().claim(&mailbox.ring, LATE.0).unwrap();
        let late = spawn(&mailbox, |mailbox, _| mailbox.finish(claim, LATE.1));
        let sender = spawn(&mailbox, |mailbox, sender| {
            Vec::from_iter(MESSAGES.into_iter().filter_map(|message| mailbox.send(sender, message)))
        });
        let mut received: Vec<_> = (0..3).filter_map(|_| mailbox.receive(&mut receiver)).collect();
        let mut sent = sender.join().unwrap();
        late.join().unwrap();
        sent.push(LATE);
        received.extend(std::iter::from_fn(|| mailbox.look(&mut receiver)));
        received.sort();
        assert_eq!(received, sent);
    });
}

#[test]
fn a_progress_thread_sleeps_beside_a_stopped_sender_and_gets_its_message_later() {
    model(3, || {
        let (mailbox, mut receiver) = (Mailbox::<2>::new(), Receiver::default());
        let claim = Sender::default().claim(&mailbox.ring, SHORT).unwrap();
        mailbox.send(&mut Sender::default(), (SHORT, 1)).unwrap();
        assert_eq!(mailbox.receive(&mut receiver), Some((SHORT, 1)));
        receiver.release(&mailbox.ring);
        assert!(receiver.is_idle(&mailbox.ring));
        let late = spawn(&mailbox, |mailbox, _| {
            mailbox.finish(claim, 2);
            mailbox.doorbell.ring();
        });
        assert_eq!(mailbox.receive_or_sleep(&mut receiver), (SHORT, 2));
        late.join().unwrap();
    });
}
