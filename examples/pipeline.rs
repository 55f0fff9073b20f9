//! Passes blocks down a chain of ranks, each of which adds to them, with notified access alone.
//!
//! A rank's window is a ring of slots. Its producer fills a slot and counts it as `FILLED`. Once it has
//! read the slot, an empty put counts it as `FREED` at the producer.

use rsrdma::{Result, WindowBuilder};

const BLOCKS: u64 = 200;
const BLOCK_LEN: usize = 64;
const SLOTS: u64 = 4;

const FILLED: usize = 0;
const FREED: usize = 1;

fn main() -> Result<()> {
    let mpi = rsrdma::initialize()?;
    let len = SLOTS as usize * BLOCK_LEN;
    let mut ring = WindowBuilder::new(&mpi, &mpi.world()).counters(2).allocate::<u64>(len)?;
    let (rank, last) = (ring.rank(), ring.size() - 1);

    ring.lock_all(|epoch| {
        let slots = epoch.part(rank)?;
        for number in 0..BLOCKS {
            let slot = (number % SLOTS) as usize * BLOCK_LEN;
            let mut block = produce(number);
            if rank > 0 {
                epoch.wait_notifications(FILLED, number + 1)?;
                block = std::array::from_fn(|i| slots[slot + i].get() + rank as u64);
                epoch.sync()?;
                epoch.put_notify(&[], rank - 1, 0, FREED)?;
            }
            if rank < last {
                epoch.wait_notifications(FREED, (number + 1).saturating_sub(SLOTS))?;
                epoch.with_flush_local(|batch| batch.put_notify(&block, rank + 1, slot, FILLED))?;
            } else {
                let added = (last * (last + 1) / 2) as u64;
                assert_eq!(block, produce(number).map(|value| value + added), "block {number}");
            }
        }
        Ok(())
    })?;

    if rank == last {
        let path = ring.path(0).unwrap_or("MPI");
        println!("pipeline: {BLOCKS} blocks came through {} stages intact (via {path})", last + 1);
    }
    Ok(())
}

fn produce(number: u64) -> [u64; BLOCK_LEN] {
    std::array::from_fn(|i| number * 1000 + i as u64)
}
