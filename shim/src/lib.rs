//! MPI's one-sided calls on the engine, for any MPI library.
//!
//! This crate only translates: MPI's handles into the engine's values, and the engine's errors into MPI's. It
//! makes no decision about protocols. A face, which is a crate beside this one, brings the program's calls here. It
//! [installs](install) itself as a [`Face`], and instantiates the [`calls`] with its [`Binding`].
//!
//! | Modules | Job |
//! |---|---|
//! | [`calls`], `extension` | the functions of MPI and of `rsrdma.h` |
//! | [`window`], `datatype`, `request` | MPI's objects, and the layers around a window |
//! | [`process`], `engine`, `runtime` | the start and the end, and what the windows share |
//! | [`alloc_mem`], `heaps`, [`page_watch`], `memory_hooks` | shareable memory, and what the program does to it |
//! | [`parameters`], [`log`], [`fault`], `face` | settings, messages, errors, and the library |
//!
//! This crate is internal to rsrdma, and may change in any release.

pub mod alloc_mem;
pub mod calls;
mod datatype;
mod engine;
mod exposed;
mod extension;
mod face;
pub mod fault;
mod gpu;
pub mod handle_cache;
mod heaps;
pub mod log;
mod memory_hooks;
mod mutex;
pub mod page_watch;
pub mod parameters;
pub mod process;
mod profile;
mod program_heap;
mod progress_thread;
mod report;
mod request;
mod runtime;
mod survey;
mod ucx;
pub mod window;

pub use self::{
    calls::Binding,
    face::{Face, ReleaseHook, library},
    mutex::lock,
    process::install,
    survey::survey,
};
