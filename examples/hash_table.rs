//! A hash table whose slots are dealt round the ranks. Any rank inserts and looks up without the others.
//!
//! Keys and values are two windows, which the table keeps locked for life. A key claims the first free slot from its
//! hash on, by compare-and-swap.

use rsrdma::{Locked, Result, prelude::*};

const SLOTS_PER_RANK: usize = 1024;
const WORDS_PER_RANK: u64 = 2000;
const DISTINCT_WORDS: u64 = 500;

/// No key has this value.
const FREE: u64 = 0;

struct Counts<'mpi> {
    keys: Locked<'mpi, u64>,
    values: Locked<'mpi, u32>,
}

impl<'mpi> Counts<'mpi> {
    fn new(builder: WindowBuilder<'mpi, '_>) -> Result<Self> {
        let keys = builder.allocate(SLOTS_PER_RANK)?.into_locked()?;
        Ok(Self { keys, values: builder.allocate(SLOTS_PER_RANK)?.into_locked()? })
    }

    /// The rank and the index of each slot that `key` may be in, in the order to try.
    fn slots(&self, key: u64) -> impl Iterator<Item = (usize, usize)> + use<> {
        let slots = SLOTS_PER_RANK * self.keys.window().size_usize();
        let first = (key.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 32) as usize % slots;
        (first..slots).chain(0..first).map(|slot| (slot / SLOTS_PER_RANK, slot % SLOTS_PER_RANK))
    }

    /// Adds one to the count of `key`. Returns false if the table is full.
    fn add(&self, key: u64) -> Result<bool> {
        for (rank, index) in self.slots(key) {
            let holder =
                self.keys.with_flush(|keys| keys.compare_and_swap_now(FREE, key, rank, index))?;
            if [FREE, key].contains(&holder) {
                self.values.with_flush(|values| values.accumulate(1, rank, index, Sum))?;
                return Ok(true);
            }
        }
        Ok(false)
    }

    fn get(&self, key: u64) -> Result<u32> {
        for (rank, index) in self.slots(key) {
            let holder =
                self.keys.with_flush(|keys| keys.fetch_and_op_now(0, rank, index, NoOp))?;
            if holder == key {
                return self
                    .values
                    .with_flush(|values| values.fetch_and_op_now(0, rank, index, NoOp));
            } else if holder == FREE {
                break;
            }
        }
        Ok(0)
    }
}

fn main() -> Result<()> {
    let mpi = rsrdma::initialize()?;
    let world = mpi.world();
    let counts = Counts::new(WindowBuilder::new(&mpi, &world))?;
    for word in 0..WORDS_PER_RANK {
        assert!(counts.add(1 + word % DISTINCT_WORDS)?, "the table is full");
    }
    world.barrier();

    let each = (WORDS_PER_RANK / DISTINCT_WORDS) as u32 * world.size() as u32;
    for word in 1..=DISTINCT_WORDS + 10 {
        assert_eq!(counts.get(word)?, if word <= DISTINCT_WORDS { each } else { 0 });
    }
    if world.rank() == 0 {
        let path = counts.keys.window().path(world.size() - 1).unwrap_or("MPI");
        println!("hash_table: {DISTINCT_WORDS} words were each counted {each} times (via {path})");
    }
    Ok(())
}
