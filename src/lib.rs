//! MPI one-sided communication in safe Rust, on any MPI.
//!
//! A [`Window`] is an array that each rank of a communicator opens to the others. They read, write
//! and update it inside an [`Epoch`], which is a scope: when it ends, its operations are complete.
//!
//! ```no_run
//! use rsrdma::prelude::*;
//!
//! fn main() -> rsrdma::Result<()> {
//!     let mpi = rsrdma::initialize()?;
//!     let world = mpi.world();
//!     let mut window = WindowBuilder::new(&mpi, &world).allocate::<f64>(2)?;
//!
//!     // Every rank adds two numbers to rank 0's part, from index 0.
//!     let mine = [1.0, f64::from(world.rank())];
//!     window.fence(|epoch| epoch.accumulate(&mine, 0, 0, Sum))?;
//!
//!     window.local(|part| println!("rank {} holds {part:?}", world.rank()))
//! }
//! ```
//!
//! | To | See |
//! |---|---|
//! | start MPI, with this project's engine | [`initialize`] |
//! | make a window of any [`flavor`], with hints | [`WindowBuilder`] |
//! | open an epoch | [`Window::fence`], [`Window::pscw`], [`Window::lock`], [`Window::lock_all`] |
//! | keep passive epochs open on several windows | [`Window::into_locked`] |
//! | move data | [`Epoch`], [`op`], [`Layout`] |
//! | move many single elements | [`Epoch::scatter_add`], [`Epoch::gather`] |
//! | complete some operations early | [`Epoch::with_flush`], [`Request`] |
//! | tell the target that data has come | [`Epoch::put_notify`] |
//! | use window memory in place | [`Window::local`], [`Window::freeze`], [`Epoch::part`] |
//!
//! # What safe code can rely on
//!
//! - A buffer stays borrowed until the end of the scope that completes its operation. No guard can be
//!   forgotten, and a fetched value cannot be read early.
//! - A reference into a window exists only while no other rank can write there.
//! - Elements are [`Pod`](bytemuck::Pod), so a race between ranks gives wrong numbers and nothing worse.
//! - Every rank, index and length is checked at the origin.
//! - A panic that other ranks would wait on for ever aborts the job.
//!
//! # Features
//!
//! | Feature | Default | Gives |
//! |---|---|---|
//! | `engine` | yes | the engine, carried in the program; needs libfabric's headers |
//! | `cli` | yes | the `rsrdma` command |
//! | `ndarray` | no | array views of any strides as buffers |
//! | `complex` | no | sums and products of `num_complex::Complex` |

#[cfg(feature = "engine")]
pub mod component;
mod data;
mod dynamic;
mod epoch;
mod error;
mod rank;
mod region_id;
mod sys;
mod universe;
mod unwind;
mod window;

pub use bytemuck;
#[cfg(feature = "cuda")]
pub use cudarc;
pub use mpi::{self, Rank, Threading};

pub use crate::{
    data::{Layout, Placed, Selection, SharedCell, Sink, Source, View, op},
    dynamic::Region,
    epoch::{Active, Epoch, Lock, Locked, Passive, Request, Target, Threads},
    error::{Error, ErrorKind, Rejected, Result},
    rank::ToRank,
    region_id::RegionId,
    universe::{Universe, initialize, initialize_with_threading},
    window::{AccumulateOrdering, Window, WindowBuilder, flavor},
};

/// What most programs need: `use rsrdma::prelude::*;`.
///
/// It leaves out [`Result`] and [`Error`], which would hide a program's own.
pub mod prelude {
    pub use mpi::traits::{Communicator, CommunicatorCollectives, Destination, Root, Source as _};

    pub use crate::{
        Active, Epoch, Layout, Lock, Passive, Rank, Threading, Window, WindowBuilder,
        op::{self, Max, Min, NoOp, Replace, Sum},
    };
}

/// Compiles the manual's examples.
#[cfg(doctest)]
#[doc = include_str!("../docs/rust-api.md")]
struct Manual;
