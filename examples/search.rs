//! Breadth-first search of a graph whose vertices are dealt round the ranks.
//!
//! In each step, the vertices that were just reached claim their neighbours by compare-and-swap. The rank
//! that wins a vertex goes on from it.

use rsrdma::{Result, mpi::collective::SystemOperation, prelude::*};

const VERTICES: usize = 5000;
const UNREACHED: i64 = -1;

fn neighbours(vertex: usize) -> [usize; 3] {
    [2 * vertex, 3 * vertex + 1, vertex * vertex + 7].map(|other| other % VERTICES)
}

fn main() -> Result<()> {
    let mpi = rsrdma::initialize()?;
    let world = mpi.world();
    let ranks = world.size() as usize;
    let place = |vertex: usize| (vertex % ranks, vertex / ranks);
    let mut depths = WindowBuilder::new(&mpi, &world).allocate::<i64>(VERTICES.div_ceil(ranks))?;
    depths.local(|part| part.fill(UNREACHED))?;
    world.barrier();

    let mut candidates = if world.rank() == 0 { vec![0] } else { Vec::new() };
    for depth in 0.. {
        let mut earlier = vec![0; candidates.len()];
        depths.fence(|epoch| {
            candidates.iter().zip(&mut earlier).try_for_each(|(&vertex, earlier)| {
                let (rank, index) = place(vertex);
                epoch.compare_and_swap_by_value(UNREACHED, depth, earlier, rank, index)
            })
        })?;
        let won = candidates.iter().zip(earlier).filter(|&(_, earlier)| earlier == UNREACHED);
        candidates = won.flat_map(|(&vertex, _)| neighbours(vertex)).collect();

        let mut left = 0;
        world.all_reduce_into(&candidates.len(), &mut left, SystemOperation::sum());
        if left == 0 {
            break;
        }
    }

    let mut found = vec![0; VERTICES];
    depths.fence(|epoch| epoch.gather((0..VERTICES).map(place), &mut found))?;
    assert_eq!(found, search_alone());
    if world.rank() == 0 {
        let (path, deepest) = (depths.path(world.size() - 1).unwrap_or("MPI"), found.iter().max());
        println!("search: every depth is right, up to {} (via {path})", deepest.unwrap());
    }
    Ok(())
}

fn search_alone() -> Vec<i64> {
    let mut depths = vec![UNREACHED; VERTICES];
    let mut queue = std::collections::VecDeque::from([(0, 0)]);
    while let Some((vertex, depth)) = queue.pop_front() {
        if depths[vertex] == UNREACHED {
            depths[vertex] = depth;
            queue.extend(neighbours(vertex).map(|other| (other, depth + 1)));
        }
    }
    depths
}
