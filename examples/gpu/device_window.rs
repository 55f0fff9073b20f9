//! Every rank adds a vector on its GPU to the window of rank 0, and reads the sum back.
//!
//! ```sh
//! cargo build --release --features cuda --example device_window
//! mpirun -n 4 target/release/examples/device_window
//! ```

use rsrdma::{cudarc::driver::CudaContext, prelude::*};

const LEN: usize = 100_000;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let mpi = rsrdma::initialize()?;
    let world = mpi.world();
    let gpu = world.split_shared(0).rank() % CudaContext::device_count()?;
    let stream = CudaContext::new(gpu as usize)?.new_stream()?;
    let mut window = WindowBuilder::new(&mpi, &world).allocate_on_gpu::<f32>(&stream, LEN)?;

    let mine = stream.clone_htod(&vec![0.5; LEN])?;
    let mut sum = stream.alloc_zeros(LEN)?;
    window.fence(|epoch| epoch.accumulate(mine.as_view(), 0, 0, Sum))?;
    window.fence(|epoch| epoch.get(sum.as_view_mut(), 0, 0))?;

    let expected = vec![0.5 * world.size() as f32; LEN];
    assert_eq!(stream.clone_dtoh(&sum)?, expected);
    if world.rank() == 0 {
        assert_eq!(window.local(|part| stream.clone_dtoh(part))??, expected);
        println!("each element is {}", expected[0]);
    }
    Ok(())
}
