//! Where each clock lies in the checker's own window, and this rank's part of that, which takes no call of MPI.

use std::sync::{
    OnceLock,
    atomic::{
        AtomicU64,
        Ordering::{Acquire, Release},
    },
};

use rsrdma_check::{Clock, SLOTS};
use rsrdma_check_layer::WindowId;

const WINDOWS: usize = 32;
const WORDS: usize = 8;
const CELLS_OF_WINDOW: usize = WORDS + 5;
/// Rank 0 has the keys of so many printed findings, before the cells.
pub const CLAIMS: usize = 4096;

/// What a cell stands for.
#[derive(Clone, Copy, PartialEq)]
pub enum Purpose {
    /// The atomic word at this address.
    Word(u64),
    Notifications,
    ExclusiveUnlocks,
    SharedUnlocks,
    /// `MPI_Win_sync` in a shared window, whose ranks may signal by stores.
    Syncs,
    /// The rank's latest receives, for synchronous senders. The window is 0.
    Receives,
}

#[derive(Clone, Copy, PartialEq)]
pub struct Cell {
    pub rank: u32,
    index: usize,
}

impl Cell {
    pub fn new(rank: u32, window: WindowId, purpose: Purpose) -> Self {
        let within = match purpose {
            Purpose::Word(address) => ((address >> 2) ^ (address >> 5)) as usize % WORDS,
            Purpose::Notifications => WORDS,
            Purpose::ExclusiveUnlocks => WORDS + 1,
            Purpose::SharedUnlocks => WORDS + 2,
            Purpose::Syncs => WORDS + 3,
            Purpose::Receives => WORDS + 4,
        };
        Self { rank, index: window as usize % WINDOWS * CELLS_OF_WINDOW + within }
    }
}

/// Of each rank's part, in words.
#[derive(Clone, Copy)]
pub struct Layout {
    pub ranks: usize,
}

impl Layout {
    pub fn offset(self, cell: &Cell) -> usize {
        CLAIMS + cell.index * (1 + SLOTS * self.ranks)
    }

    pub fn words(self) -> usize {
        self.offset(&Cell { rank: 0, index: WINDOWS * CELLS_OF_WINDOW })
    }
}

static OWN: OnceLock<(Layout, &[AtomicU64])> = OnceLock::new();

pub fn set_own(layout: Layout, words: &'static [AtomicU64]) {
    OWN.get_or_init(|| (layout, words));
}

/// Gives `learn` the clocks of this rank's words and notifications in a window.
///
/// That a word was polled is only a guess, which must not end this rank's own accumulates before their flush. So a
/// word tells nothing of the actor `own_signals`.
pub fn read_own_words(window: WindowId, own_signals: u32, mut learn: impl FnMut(&Clock)) {
    let Some((layout, own)) = OWN.get() else { return };
    let notifications = Cell::new(0, window, Purpose::Notifications).index;
    for index in notifications - WORDS..=notifications {
        let cell = &own[layout.offset(&Cell { rank: 0, index })..];
        if let len @ 1.. = cell[0].load(Acquire) as usize {
            let mut clock = Clock(cell[1..=len].iter().map(|tick| tick.load(Acquire)).collect());
            if index != notifications {
                clock.forget(own_signals);
            }
            learn(&clock);
        }
    }
}

pub fn join_own_receives(Clock(ticks): &Clock) {
    let Some((layout, own)) = OWN.get() else { return };
    let cell = &own[layout.offset(&Cell::new(0, 0, Purpose::Receives))..];
    for (word, &tick) in cell.iter().zip([ticks.len() as u64].iter().chain(ticks)) {
        word.fetch_max(tick, Release);
    }
}
