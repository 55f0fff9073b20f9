//! The face that is preloaded before any MPI: `librsrdma.so`.
//!
//! It defines MPI's one-sided calls, and serves them with the shim's core. It also stands before the calls by
//! which the core has to know that MPI starts, waits, sends or ends. It links no MPI, and does nothing in a
//! process that calls none.
//!
//! | Modules | Job |
//! |---|---|
//! | `export`, `face` | how a function is defined, and how the library is found |
//! | `windows`, `constructors`, `operations`, `attributes`, `fortran` | windows |
//! | `lifetime`, `traffic`, `waits`, `progress_hook` | the start and the end; messages and collectives; progress |
//! | `memory`, `pages` | `MPI_Alloc_mem`, and what the program does to its pages |
//! | `imports` | the bindings of objects that are loaded already |

#![allow(clippy::too_many_arguments, reason = "these are MPI's arguments")]

mod attributes;
mod constructors;
mod export;
mod face;
mod fortran;
mod imports;
mod lifetime;
mod memory;
mod operations;
mod pages;
mod progress_hook;
mod traffic;
mod waits;
mod windows;
