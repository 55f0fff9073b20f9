//! The accounts of what an origin has under way, and the rules for when that must be complete.
//!
//! Nothing here sends, waits or knows a protocol.
//!
//! | File | Keeps |
//! |---|---|
//! | `outstanding` | The replies, transfers and requests that are due from one target |
//! | `device` | What this rank's device has yet to do for them |
//! | `order` | The bytes that they touch |
//! | `unflushed` | Which workers have operations that stock Open MPI would have completed |
//! | `recent` | What one thread may count on, from its last calls |

mod device;
mod order;
mod outstanding;
mod recent;
mod unflushed;

pub use self::outstanding::RequestId;
pub(crate) use self::{
    device::{Arriving, DeviceTransfers, Running},
    order::{Access, Touched},
    outstanding::{Counters, Finished, FlushLevel, Holds, Outstanding},
    recent::RecentCalls,
    unflushed::{Marks, Stage, Unflushed},
};
