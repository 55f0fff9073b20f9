//! A race may be why the program aborts. The operation at fault is then often not complete, and so has not been judged.

use std::time::{Duration, Instant};

use super::{
    announce::announce,
    mailbox::{self, Letter, Mailbox},
};
use crate::rank;

/// How long a rank that aborts gives the others to send their operations.
const PATIENCE: Duration = Duration::from_millis(300);

/// Has all ranks that wait in a call of ours judge what they have.
pub fn lead(ranks: usize) {
    mailbox::with(|mailbox| (0..ranks as u32).for_each(|to| mailbox.send(to, Letter::Abort)));
    judge_for(PATIENCE);
}

/// Holds this rank until it is killed, if another aborts. What it did next would seem to race with the operations that it gives up.
pub fn follow() {
    if mailbox::with(|mailbox| std::mem::take(&mut mailbox.is_aborting)) == Some(true) {
        judge_for(10 * PATIENCE);
    }
}

fn judge_for(time: Duration) {
    let began = Instant::now();
    rank::with(|rank| rank.abandon_operations());
    while began.elapsed() < time {
        mailbox::with(Mailbox::serve);
        announce();
        std::thread::yield_now();
    }
}
