//! A window of 64-bit words on both the origin and the target, for cases in which either may issue operations.
//!
//! As in `window`, the buffer that operations read and write belongs to the window and is freed after it.

use std::ffi::{c_int, c_void};
use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use rsrdma_abi::{self as abi, Aint, Datatype, Request};

use super::datatype::{Derived, Element, Op};
use super::memory::{Exposure, Memory};
use super::record::Failure;
use crate::mpi::{WindowCalls, count, mpi};
use crate::world::{ORIGIN, World};

/// The size of an element.
pub const WORD: usize = size_of::<u64>();

/// A word of some rank's window.
#[derive(Clone, Copy)]
pub struct Place {
    pub rank: c_int,
    pub index: usize,
}

/// The window and the buffer. Making and dropping one are collective.
pub struct Array<'w> {
    pub exposure: Exposure<'w>,
    calls: WindowCalls,
    /// The words that this rank exposes: none on an onlooker.
    own_len: usize,
    /// The displacements of the origin's first word and of the target's.
    bases: [Aint; 2],
    word: Datatype,
    sum: abi::Op,
    buffer: Box<[AtomicU64]>,
}

// SAFETY: the buffer is atomic, the handles never change, and the cases that share an array between
// threads first check that MPI runs at `MPI_THREAD_MULTIPLE`.
unsafe impl Sync for Array<'_> {}

/// Makes a call that has this array's window as its last argument, or the last before a request.
macro_rules! issue {
    ($this:ident, $call:ident($($argument:expr),*) $(, $request:expr)?) => {{
        // SAFETY: local addresses come from `address`, which checks them against a buffer that outlives the
        // window. The remote range is the MPI's to check.
        unsafe { ($this.calls.$call)($($argument,)* $this.exposure.handle $(, $request)?) };
    }};
}

impl<'w> Array<'w> {
    /// Exposes `len` words that `initial` gives by index, beside a buffer of `slots` words that count from 1.
    pub fn new(
        world: &'w World,
        memory: Memory,
        len: usize,
        slots: usize,
        initial: impl Fn(usize) -> u64,
    ) -> Self {
        let own_len = if world.takes_part() { len } else { 0 };
        let exposure = Exposure::new(world, memory, own_len.max(1) * WORD);
        let array = Self {
            calls: world.mpi.window_calls,
            own_len,
            bases: [ORIGIN, world.target].map(|rank| exposure.displacement_at(rank)),
            word: u64::datatype(),
            sum: Op::Sum.handle(),
            buffer: (1..=slots as u64).map(AtomicU64::new).collect(),
            exposure,
        };
        array.with_own_words(|words| {
            // SAFETY: the window has that many words here, and is locked.
            (0..own_len).for_each(|index| unsafe { words.add(index).write(initial(index)) });
        });
        world.barrier();
        array
    }

    fn with_own_words<R>(&self, visit: impl FnOnce(*mut u64) -> R) -> R {
        let rank = self.exposure.world.rank;
        issue!(self, lock(self.exposure.world.mpi.constants.lock_exclusive, rank, 0));
        let result = visit(self.exposure.start.cast());
        issue!(self, unlock(rank));
        result
    }

    /// Checks each word of each rank's window. Collective, and outside any epoch.
    pub fn verify(&self, expected: impl Fn(usize) -> u64) -> Result<(), Failure> {
        let world = self.exposure.world;
        world.barrier();
        world.agree(self.with_own_words(|words| {
            // SAFETY: as in `new`, which initialised the words.
            let found = |index| unsafe { words.add(index).read() };
            let Some(index) = (0..self.own_len).find(|&index| found(index) != expected(index))
            else {
                return Ok(());
            };
            let what = format!("word {index} of rank {}", world.rank);
            Err(Failure::mismatch(what, found(index), expected(index)))
        }))
    }

    pub fn lock_all(&self) {
        issue!(self, lock_all(0));
    }

    pub fn unlock_all(&self) {
        issue!(self, unlock_all());
    }

    pub fn under_lock_all<R>(&self, epoch: impl FnOnce() -> R) -> R {
        self.lock_all();
        let result = epoch();
        self.unlock_all();
        result
    }

    /// Reads a word of this rank's window in a passive epoch, while others may be writing it.
    pub fn poll(&self, index: usize) -> u64 {
        assert!(index < self.own_len);
        issue!(self, sync());
        // SAFETY: the word is in the window, and `new` initialised it.
        unsafe { self.exposure.start.cast::<u64>().add(index).read_volatile() }
    }

    /// Reads a word of the buffer.
    #[inline]
    pub fn load(&self, slot: usize) -> u64 {
        self.buffer[slot].load(Relaxed)
    }

    /// Writes a word of the buffer.
    #[inline]
    pub fn store(&self, slot: usize, value: u64) {
        self.buffer[slot].store(value, Relaxed);
    }

    #[inline]
    fn address(&self, slots: Range<usize>) -> *mut c_void {
        self.buffer[slots].as_ptr().cast_mut().cast()
    }

    #[inline]
    fn slot(&self, slot: usize) -> *mut c_void {
        self.address(slot..slot + 1)
    }

    #[inline]
    fn displacement(&self, Place { rank, index }: Place) -> Aint {
        self.bases[usize::from(rank != ORIGIN)] + (index * WORD) as Aint
    }

    #[inline]
    pub fn put(&self, slot: usize, to: Place) {
        let (word, at) = (self.word, self.displacement(to));
        issue!(self, put(self.slot(slot), 1, word, to.rank, at, 1, word));
    }

    #[inline]
    pub fn add(&self, slot: usize, to: Place) {
        let (word, at) = (self.word, self.displacement(to));
        issue!(self, accumulate(self.slot(slot), 1, word, to.rank, at, 1, word, self.sum));
    }

    #[inline]
    pub fn get(&self, slots: Range<usize>, from: Place) {
        let (word, at, len) = (self.word, self.displacement(from), count(slots.len()));
        issue!(self, get(self.address(slots), len, word, from.rank, at, len, word));
    }

    #[inline]
    pub fn rput(&self, slot: usize, to: Place, requests: &mut Requests) {
        let (word, at) = (self.word, self.displacement(to));
        issue!(self, rput(self.slot(slot), 1, word, to.rank, at, 1, word), requests.push());
    }

    #[inline]
    pub fn rget(&self, slot: usize, from: Place, requests: &mut Requests) {
        let (word, at) = (self.word, self.displacement(from));
        issue!(self, rget(self.slot(slot), 1, word, from.rank, at, 1, word), requests.push());
    }

    /// Adds the buffer's first word to `place`, flushes, and returns what was there.
    #[inline]
    pub fn fetch_add(&self, place: Place) -> u64 {
        let (operand, old, at) = (self.slot(0), self.slot(1), self.displacement(place));
        issue!(self, fetch_and_op(operand, old, self.word, place.rank, at, self.sum));
        self.flush(place.rank);
        self.load(1)
    }

    /// Gets the words of `rank` that `remote` selects into those of the buffer that `local` does, or
    /// without that into its first.
    pub fn get_selected(&self, local: Option<&Derived>, rank: c_int, remote: &Derived) {
        let (extent, len, datatype) = match local {
            Some(local) => (local.extent, 1, local.handle),
            None => (remote.words, count(remote.words), self.word),
        };
        let (to, at) = (self.address(0..extent), self.displacement(Place { rank, index: 0 }));
        issue!(self, get(to, len, datatype, rank, at, 1, remote.handle));
    }

    /// Adds the buffer's first words to those of `rank` that `remote` selects.
    pub fn add_selected(&self, rank: c_int, remote: &Derived) {
        let (from, len) = (self.address(0..remote.words), count(remote.words));
        let at = self.displacement(Place { rank, index: 0 });
        issue!(self, accumulate(from, len, self.word, rank, at, 1, remote.handle, self.sum));
    }

    #[inline]
    pub fn flush(&self, rank: c_int) {
        issue!(self, flush(rank));
    }

    #[inline]
    pub fn flush_local(&self, rank: c_int) {
        issue!(self, flush_local(rank));
    }

    #[inline]
    pub fn flush_all(&self) {
        issue!(self, flush_all());
    }
}

/// Requests that have not been waited for.
pub struct Requests {
    /// A word for each. Narrower handles lie side by side from its start.
    room: Vec<Request>,
    handle_size: usize,
}

impl Default for Requests {
    fn default() -> Self {
        Self { room: Vec::new(), handle_size: mpi().library.abi.handle_size() }
    }
}

impl Requests {
    /// Makes room for the request of the call that is about to be made.
    #[inline]
    fn push(&mut self) -> *mut Request {
        let offset = self.room.len() * self.handle_size;
        self.room.push(Request::UNSET);
        self.room.as_mut_ptr().wrapping_byte_add(offset)
    }

    pub fn wait_all(&mut self) {
        let mpi = mpi();
        // SAFETY: the vector holds that many active requests.
        unsafe {
            (mpi.calls.waitall)(count(self.room.len()), self.room.as_mut_ptr(), mpi.no_status())
        };
        self.room.clear();
    }
}
