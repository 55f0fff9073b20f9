//! The shipped ring and bell, under every interleaving and reordering that loom can find.

#![allow(dead_code)]

#[path = "../src/bell.rs"]
mod bell;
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

use bell::Doorbell;
use loom::{cell::UnsafeCell, thread};
use osc_rdma::memory::Span;
use ring::{CELL, MAX_INLINE, Receiver, Ring, Sender};

const SLOTS: usize = 2;
const SHORT: usize = MAX_INLINE;
const ONE_CELL: usize = CELL;
const TWO_CELLS: usize = CELL + 1;

/// A ring whose payload loom watches: a tracked value stands for each slot's and each cell's bytes.
struct Mailbox {
    ring: Box<Ring<SLOTS>>,
    bell: Doorbell,
    payload: std::cell::RefCell<HashMap<usize, Rc<UnsafeCell<u8>>>>,
}

impl Mailbox {
    fn new() -> Rc<Self> {
        let mut ring = Box::<Ring<SLOTS>>::new_uninit();
        // SAFETY: the box is ours, and `init` sets all that needs a value.
        let ring = unsafe {
            Ring::init(ring.as_mut_ptr());
            ring.assume_init()
        };
        Rc::new(Self { ring, bell: Doorbell::new(), payload: Default::default() })
    }

    fn pieces(&self, message: Span) -> Vec<Rc<UnsafeCell<u8>>> {
        let starts = (0..message.len()).step_by(CELL).map(|offset| message.start().addr() + offset);
        starts.map(|start| self.payload.borrow_mut().entry(start).or_default().clone()).collect()
    }

    /// Sends a message, unless the ring is full.
    fn send(&self, sender: &mut Sender, (len, value): (usize, u8)) -> Option<(usize, u8)> {
        let (claim, room) = sender.claim(&self.ring, len)?;
        for piece in self.pieces(room) {
            // SAFETY: loom fails the test if this races.
            piece.with_mut(|byte| unsafe { *byte = value });
        }
        claim.send(&self.ring);
        Some((len, value))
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
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound.get_or_insert(preemptions);
    builder.check(test);
}

fn spawn<T: 'static>(
    mailbox: &Rc<Mailbox>,
    work: impl FnOnce(&Mailbox, &mut Sender) -> T + 'static,
) -> thread::JoinHandle<T> {
    let mailbox = mailbox.clone();
    thread::spawn(move || work(&mailbox, &mut Sender::default()))
}

#[test]
fn room_is_reused_only_after_its_message_was_read() {
    const MESSAGES: [(usize, u8); 5] =
        [(SHORT, 1), (TWO_CELLS, 2), (ONE_CELL, 3), (SHORT, 4), (TWO_CELLS, 5)];
    model(3, || {
        let (mailbox, mut receiver) = (Mailbox::new(), Receiver::default());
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
        let (mailbox, mut receiver) = (Mailbox::new(), Receiver::default());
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

/// The message may lie behind one that is claimed but not sent, and whose sender never nudges.
#[test]
fn a_helper_never_sleeps_on_a_message_whose_sender_nudged() {
    const URGENT: (usize, u8) = (SHORT, 2);
    model(2, || {
        let (mailbox, mut receiver) = (Mailbox::new(), Receiver::default());
        let silent = spawn(&mailbox, |mailbox, sender| mailbox.send(sender, (SHORT, 1)).unwrap());
        let nudging = spawn(&mailbox, |mailbox, sender| {
            mailbox.send(sender, URGENT).unwrap();
            mailbox.bell.nudge();
        });
        while mailbox.receive(&mut receiver) != Some(URGENT) {
            receiver.release(&mailbox.ring);
            mailbox.bell.forget_nudges();
            if mailbox.ring.is_empty() {
                mailbox.bell.sleep(Duration::MAX);
            } else {
                thread::yield_now();
            }
        }
        silent.join().unwrap();
        nudging.join().unwrap();
    });
}
