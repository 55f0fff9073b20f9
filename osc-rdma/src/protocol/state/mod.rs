//! What protocols work with.
//!
//! | Files | Hold |
//! |---|---|
//! | `peer`, `peer_store`, `peer_table`, `nic_atomics` | What set-up has found, which needs no lock |
//! | `window`, `peer_state` | What a worker keeps for a window, and for one of its ranks |
//! | `task`, `outstanding`, `order`, `unflushed`, `device_transfers`, `datatypes`, `locks`, `listed_keys`, `region_keys` | Their parts |
//! | `context` | One rank of one window, under the worker's lock |
//! | `issuing`, `flushing`, `device_progress` | What an origin does with a context |
//! | `deferred` | What a target does with it |

mod context;
mod datatypes;
mod deferred;
mod device_progress;
mod device_transfers;
mod flushing;
mod issuing;
mod listed_keys;
mod locks;
mod nic_atomics;
mod order;
mod outstanding;
mod peer;
mod peer_state;
mod peer_store;
mod peer_table;
pub(super) mod region_keys;
mod task;
mod unflushed;
mod window;

pub use self::outstanding::RequestId;
pub(crate) use self::{
    context::Context,
    datatypes::DatatypeCaches,
    device_transfers::{Arriving, Running},
    flushing::Flush,
    issuing::MAX_STEPS,
    listed_keys::ListedKeys,
    locks::PeerLocks,
    nic_atomics::NicAtomics,
    order::Access,
    outstanding::{Counters, FlushLevel, Holds},
    peer::Peer,
    peer_state::{Effect, PeerState},
    peer_store::{AtHand, PeerRecord, PeerStore, toggle_size},
    peer_table::{PeerTable, RemoteKeys},
    task::{Progress, Queued, Task},
    unflushed::{Stage, Unflushed},
    window::{Queues, Transfer, WindowState},
};
