//! Counts primes, in tasks of uneven cost that each rank takes when it is free.
//!
//! The queue is one number at rank 0, and taking a task is a fetch-and-add. Rank 0 works too.

use rsrdma::{Result, WindowBuilder, mpi::traits::*, op::Sum};

const TASKS: u64 = 200;
const NUMBERS_PER_TASK: u64 = 500;
const PRIMES_BELOW_100_000: u64 = 9592;

/// Rank 0's part holds the next task, then each task's result.
const NEXT: usize = 0;
const RESULTS: usize = 1;

fn main() -> Result<()> {
    let mpi = rsrdma::initialize()?;
    let world = mpi.world();
    let is_root = world.rank() == 0;
    let len = if is_root { RESULTS + TASKS as usize } else { 0 };
    let mut queue = WindowBuilder::new(&mpi, &world).allocate::<u64>(len)?;

    queue.lock_all(|epoch| {
        while let task @ 0..TASKS = epoch.fetch_and_op_now(1, 0, NEXT, Sum)? {
            let numbers = task * NUMBERS_PER_TASK..(task + 1) * NUMBERS_PER_TASK;
            let primes = numbers.filter(|&number| is_prime(number)).count() as u64;
            // Adding, so that a task that was done twice would show.
            let slot = RESULTS + task as usize;
            epoch.with_flush_local(|batch| batch.accumulate(&primes, 0, slot, Sum))?;
        }
        Ok(())
    })?;
    world.barrier();

    if is_root {
        let primes: u64 = queue.local(|part| part[RESULTS..].iter().sum())?;
        assert_eq!(primes, PRIMES_BELOW_100_000);
        let path = queue.path(queue.size() - 1).unwrap_or("MPI");
        println!("work_queue: {TASKS} tasks found {primes} primes (via {path})");
    }
    Ok(())
}

fn is_prime(number: u64) -> bool {
    number >= 2 && (2..=number.isqrt()).all(|divisor| !number.is_multiple_of(divisor))
}
