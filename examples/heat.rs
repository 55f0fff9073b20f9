//! Solves the heat equation on a plate that is cut into one strip of columns for each rank.
//!
//! At each step, neighbours put their edge columns into each other's windows, in a PSCW epoch.

use std::f64::consts::PI;

use rsrdma::{Layout, Result, WindowBuilder};

const ROWS: usize = 48;
const COLUMNS: usize = 24;
const STEPS: i32 = 100;
const DIFFUSIVITY: f64 = 0.2;

/// Where a window holds the columns that lie just outside its strip. At the plate's edge they stay 0.
const LEFT_HALO: usize = 0;
const RIGHT_HALO: usize = ROWS;

fn main() -> Result<()> {
    let mpi = rsrdma::initialize()?;
    let mut halos = WindowBuilder::new(&mpi, &mpi.world()).no_locks().allocate::<f64>(2 * ROWS)?;
    let (rank, size) = (halos.rank(), halos.size());
    let neighbours: Vec<_> =
        [rank - 1, rank + 1].into_iter().filter(|n| (0..size).contains(n)).collect();
    let column = Layout::strided(&halos, ROWS, 1, COLUMNS)?;

    // One arch of a sine in each direction keeps its shape, and shrinks by a known factor at each step.
    let (down, across) = (PI / (ROWS + 1) as f64, PI / (COLUMNS * size as usize + 1) as f64);
    let arch = |cell: usize| {
        let (y, x) = (cell / COLUMNS, cell % COLUMNS + rank as usize * COLUMNS);
        (down * (y + 1) as f64).sin() * (across * (x + 1) as f64).sin()
    };
    let decay = 1.0 - DIFFUSIVITY * (4.0 - 2.0 * down.cos() - 2.0 * across.cos());

    let mut strip: Vec<f64> = (0..ROWS * COLUMNS).map(arch).collect();
    for _ in 0..STEPS {
        halos.pscw(&neighbours, &neighbours, |epoch| {
            neighbours.iter().try_for_each(|&neighbour| {
                let (edge, halo) =
                    if neighbour < rank { (0, RIGHT_HALO) } else { (COLUMNS - 1, LEFT_HALO) };
                epoch.put(column.of(&strip[edge..]), neighbour, halo)
            })
        })?;
        strip = halos.local(|halos| step(&strip, halos))?;
    }

    for (cell, heat) in strip.iter().enumerate() {
        let exact = arch(cell) * decay.powi(STEPS);
        assert!((heat - exact).abs() < 1e-12, "cell {cell} is {heat}, not {exact}");
    }
    if rank == 0 {
        let path = halos.path(size - 1).unwrap_or("MPI");
        println!("heat: {STEPS} steps on {size} strips match the exact solution (via {path})");
    }
    Ok(())
}

fn step(strip: &[f64], halos: &[f64]) -> Vec<f64> {
    let next = |(cell, heat): (usize, &f64)| {
        let (y, x) = (cell / COLUMNS, cell % COLUMNS);
        let up = if y == 0 { 0.0 } else { strip[cell - COLUMNS] };
        let down = if y == ROWS - 1 { 0.0 } else { strip[cell + COLUMNS] };
        let left = if x == 0 { halos[LEFT_HALO + y] } else { strip[cell - 1] };
        let right = if x == COLUMNS - 1 { halos[RIGHT_HALO + y] } else { strip[cell + 1] };
        heat + DIFFUSIVITY * (up + down + left + right - 4.0 * heat)
    };
    strip.iter().enumerate().map(next).collect()
}
