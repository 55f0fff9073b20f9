//! What protocols work with, under the worker's lock.
//!
//! | Files | Hold |
//! |---|---|
//! | `window`, `peer` | What a worker keeps for a window, and for one of its ranks |
//! | `task` | An operation that has been started, and its queue |
//! | `context` | One rank of one window |
//! | `issuing`, `flushing`, `device_progress` | What an origin does with a context |
//! | `deferred` | What a target does with it |

mod context;
mod deferred;
mod device_progress;
mod flushing;
mod issuing;
mod peer;
mod task;
mod window;

pub(crate) use self::{
    context::Context,
    flushing::Flush,
    peer::{Completion, PeerState},
    task::{Progress, Queued, Resolved, Task},
    window::{Queues, Transfer, WindowState},
};
