//! Counts samples into a histogram whose bins are spread over the ranks.
//!
//! Each sample is one atomic addition at the rank that owns its bin, all in one fence epoch.

use rsrdma::{Result, prelude::*};

const BINS_PER_RANK: usize = 256;
const SAMPLES_PER_RANK: usize = 10_000;

fn main() -> Result<()> {
    let mpi = rsrdma::initialize()?;
    let mut histogram = WindowBuilder::new(&mpi, &mpi.world()).allocate::<u64>(BINS_PER_RANK)?;
    let (rank, size) = (histogram.rank(), histogram.size());

    histogram.fence(|epoch| {
        epoch.scatter_add(samples(rank, size).map(|(owner, bin)| (owner, bin, 1)))
    })?;

    let mut expected = [0; BINS_PER_RANK];
    for (owner, bin) in (0..size).flat_map(|source| samples(source, size)) {
        expected[bin] += u64::from(owner == rank);
    }
    histogram.local(|bins| assert_eq!(bins, expected))?;

    if rank == 0 {
        let path = histogram.path(size - 1).unwrap_or("MPI");
        let total = SAMPLES_PER_RANK * size as usize;
        println!("histogram: {total} samples are all in their bins (via {path})");
    }
    Ok(())
}

/// The owner and the bin of each of a rank's samples, which any rank can draw again.
fn samples(rank: Rank, size: Rank) -> impl Iterator<Item = (Rank, usize)> {
    let mut state = rank as u64;
    (0..SAMPLES_PER_RANK).map(move |_| {
        state = state.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
        let bin = (state >> 33) as usize % (BINS_PER_RANK * size as usize);
        ((bin / BINS_PER_RANK) as Rank, bin % BINS_PER_RANK)
    })
}
