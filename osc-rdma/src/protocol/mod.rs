//! Carries checked operations out. It knows nothing of epochs.
//!
//! Each part uses only those below it.
//!
//! | Part | Job |
//! |---|---|
//! | `origin` | The way in from a window: starts operations, flushes and waits |
//! | `target` | The way in from a worker: gives records to their window and protocol |
//! | `protocols` | One file for each way to carry an operation out, with both its sides |
//! | `dynamic` | Finds the regions of dynamic windows |
//! | `state` | What is known of a window's ranks, and under way with them |
//! | `select` | Which protocol carries what. `routes` prints its answers |

mod dynamic;
mod origin;
mod protocols;
mod routes;
mod select;
mod state;
mod target;

pub use self::state::RequestId;
pub(crate) use self::{
    origin::{Except, Exposed, Mode, Origin, Threads},
    select::{PeerKind, Protocol, RdmaRules},
    state::{
        FlushLevel, NicAtomics, Peer, PeerRecord, PeerStore, PeerTable, RemoteKeys, Stage,
        Unflushed, toggle_size,
    },
    target::Dispatcher,
};
