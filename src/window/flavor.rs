//! The ways in which a window gets its memory, as the last parameter of [`Window`](crate::Window).

#![forbid(unsafe_code)]

use bytemuck::Pod;

use crate::Rank;

pub(crate) mod sealed {
    use super::{Pod, Rank};

    pub trait Flavor: 'static {
        const NAME: &str;

        /// What a window of this flavor keeps until it has been freed.
        type State<T: Pod>;

        /// Where another rank's part lies in this process.
        fn mapping<T: Pod>(_: &Self::State<T>, _: Rank) -> Option<*mut T> {
            None
        }
    }

    /// A flavor whose targets are ranks, and not regions.
    pub trait ByRank {}
}

/// Any of the flavors.
pub trait Flavor: sealed::Flavor {}
impl<F: sealed::Flavor> Flavor for F {}

/// A flavor in which each rank has one part in host memory, of a length fixed at the start.
pub trait Fixed: Flavor {}
impl Fixed for Allocated {}
impl Fixed for Created {}
impl Fixed for Shared {}

impl<F: Fixed> sealed::ByRank for F {}
#[cfg(feature = "cuda")]
impl sealed::ByRank for Device {}

/// MPI allocates the memory, which is usually the fastest. See
/// [`allocate`](crate::WindowBuilder::allocate).
#[derive(Debug)]
pub enum Allocated {}

impl sealed::Flavor for Allocated {
    const NAME: &str = "an allocated";
    type State<T: Pod> = ();
}

/// The program brings the memory. See [`create`](crate::WindowBuilder::create).
#[derive(Debug)]
pub enum Created {}

impl sealed::Flavor for Created {
    const NAME: &str = "a created";
    type State<T: Pod> = Vec<T>;
}

/// MPI allocates memory that every rank maps. See
/// [`allocate_shared`](crate::WindowBuilder::allocate_shared).
#[derive(Debug)]
pub enum Shared {}

impl sealed::Flavor for Shared {
    const NAME: &str = "a shared";
    type State<T: Pod> = Box<[*mut T]>;

    fn mapping<T: Pod>(starts: &Self::State<T>, rank: Rank) -> Option<*mut T> {
        starts.get(rank as usize).copied()
    }
}

/// Each rank attaches and detaches regions as it goes. See [`dynamic`](crate::WindowBuilder::dynamic).
#[derive(Debug)]
pub enum Dynamic {}

/// MPI allocates memory on a GPU. See [`allocate_on_gpu`](crate::WindowBuilder::allocate_on_gpu).
#[cfg(feature = "cuda")]
#[derive(Debug)]
pub enum Device {}

#[cfg(feature = "cuda")]
impl sealed::Flavor for Device {
    const NAME: &str = "a device";
    type State<T: Pod> = std::sync::Arc<cudarc::driver::CudaStream>;
}
