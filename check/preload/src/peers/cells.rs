//! Clocks that a rank keeps for others, in a window of the checker's own.
//!
//! A cell is a length and a clock, and `MPI_MAX` joins another to it. Windows and words share cells, and a reader
//! may get a later clock than it has earned. Both can hide a race, and neither can invent one.

use std::{
    ptr,
    sync::{OnceLock, atomic::AtomicU64},
};

use rsrdma_abi::{Comm, Win};
use rsrdma_check::Clock;

use crate::{
    cell::{self, CLAIMS, Cell, Layout},
    mpi::{self, pmpi},
    rank,
    thread::Thread,
};

struct Cells {
    win: Win,
    layout: Layout,
    word: usize,
    max: usize,
    no_op: usize,
}

static CELLS: OnceLock<Cells> = OnceLock::new();

/// Is collective. The checker does not run yet, so the window has no layer.
pub fn open(comm: Comm, ranks: usize) {
    let library = mpi::library();
    let [word, max, no_op] = ["MPI_UINT64_T", "MPI_MAX", "MPI_NO_OP"]
        .map(|name| library.handle(name).expect("every MPI has it"));
    let layout = Layout { ranks };
    let len = layout.words();
    let (mut start, mut win) = (ptr::null_mut::<AtomicU64>(), Win::UNSET);
    // SAFETY: the engine's windows start as zeros, and the memory is not used after `close`.
    let own = unsafe {
        pmpi!(Win_allocate(
            8 * len,
            8,
            library.handles.info_null,
            comm,
            &raw mut start,
            &raw mut win
        ));
        pmpi!(Win_lock_all(library.abi.constants.mode_nocheck, win));
        std::slice::from_raw_parts(start, len)
    };
    cell::set_own(layout, own);
    CELLS.get_or_init(|| Cells { win, layout, word, max, no_op });
}

/// Is collective.
pub fn close() {
    if let Some(&Cells { mut win, .. }) = CELLS.get() {
        // SAFETY: the window is ours.
        unsafe {
            pmpi!(Win_unlock_all(win));
            pmpi!(Win_free(&raw mut win));
        }
    }
}

impl Cells {
    /// Reads the start of each cell.
    fn read(&self, cells: &[Cell], len: usize) -> Vec<u64> {
        let (&Self { win, word, no_op, .. }, mut all) = (self, vec![0_u64; cells.len() * len]);
        // SAFETY: each part outlasts the flush.
        unsafe {
            for (cell, part) in cells.iter().zip(all.chunks_mut(len)) {
                let (to, at) = (part.as_mut_ptr(), self.layout.offset(cell));
                pmpi!(Get_accumulate(
                    0, 0, word, to, len, word, cell.rank, at, len, word, no_op, win
                ));
            }
            pmpi!(Win_flush_all(win));
        }
        all
    }
}

/// Joins a clock to some cells, and returns once it is there.
pub fn release(cells: &[Cell], clock: &Clock) {
    let Some(all @ &Cells { win, word, max, .. }) = CELLS.get() else { return };
    let words = [&[clock.0.len() as u64], &clock.0[..]].concat();
    // SAFETY: the words outlast the flush.
    unsafe {
        for cell in cells {
            let (at, len) = (all.layout.offset(cell), words.len());
            pmpi!(Accumulate(words.as_ptr(), len, word, cell.rank, at, len, word, max, win));
        }
        pmpi!(Win_flush_all(win));
    }
}

/// Has the thread learn what some cells hold.
pub fn acquire(thread: &Thread, cells: &[Cell]) {
    let Some(all) = CELLS.get().filter(|_| !cells.is_empty()) else { return };
    // Few ranks have more than three actors.
    let (mut len, mut clock) = (1 + 3 * all.layout.ranks, Clock::default());
    loop {
        let words = all.read(cells, len);
        words
            .chunks(len)
            .for_each(|cell| clock.join(&Clock(cell[1..len.min(1 + cell[0] as usize)].into())));
        match words.iter().step_by(len).map(|&used| 1 + used as usize).max() {
            Some(needed) if needed > len => len = needed,
            _ => break,
        }
    }
    rank::with(|rank| rank.acquire(thread, &clock));
}

/// Precedes a receive. The cell is this rank's own, and so takes no call of MPI.
pub fn note_receive(thread: &Thread) {
    rank::with(|rank| rank.release(thread)).inspect(cell::join_own_receives);
}

/// Whether this rank is the first with a finding. It may say so wrongly once there are thousands.
pub fn claim(key: u64) -> bool {
    const TRIES: usize = 8;
    let Some(&Cells { win, word, .. }) = CELLS.get() else { return true };
    let swap = |index: usize| {
        let (none, mut found, at) = (0_u64, 0_u64, ((key >> 1) as usize + index) % CLAIMS);
        // SAFETY: the three words outlast the flush.
        unsafe {
            pmpi!(Compare_and_swap(
                &raw const key,
                &raw const none,
                &raw mut found,
                word,
                0,
                at,
                win
            ));
            pmpi!(Win_flush(0, win));
        }
        found
    };
    (0..TRIES).map(swap).find(|&found| found == 0 || found == key) != Some(key)
}
