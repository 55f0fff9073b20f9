//! The window engine of rsrdma, and the trait that its transports implement.
//!
//! It knows neither MPI nor any fabric, and leaves system calls to its [`Platform`], so all of it runs
//! in a plain `cargo test`. A process has one [`Engine`], and on it any number of [`Window`]s.
//!
//! | Module | Job |
//! |---|---|
//! | `window` | the calls: epochs, checks, the mapped path, and collective set-up |
//! | `plan` | picks the protocol for an operation |
//! | `exchange` | messages and transfers under way, as origin and as target; it never waits |
//! | `engine` | the lock around the exchange, progress, waiting, helper threads |
//! | `control`, [`range_lock`] | the locks and counters that the ranks of a host share |
//! | `wire` | the format of messages |
//! | `operation`, [`transfer`], [`reduce`], [`layout`] | applying an operation to memory |
//! | [`btl`], [`memory`] | what a transport has to provide |

mod attached;
pub mod btl;
mod control;
mod engine;
mod error;
mod exchange;
pub mod layout;
pub mod memory;
mod operation;
mod peer;
mod plan;
mod platform;
pub mod range_lock;
pub mod reduce;
mod statistics;
mod sync;
pub mod transfer;
mod window;
mod wire;

pub use control::NOTIFY_COUNTERS;
pub use engine::{Engine, RequestId};
pub use error::{Error, ErrorClass, Result};
pub use platform::{Collective, Config, Platform, Runtime};
pub use statistics::{PathStatistics, Statistics};
pub use window::{Hints, LockKind, Memory, Target, Window};
