//! The ways to carry an operation out, and what they have under way. It knows nothing of epochs.
//!
//! | File | Job |
//! |---|---|
//! | `origin` | The way in from a window: starts operations, and waits |
//! | `dispatch` | The way in from a worker: gives records to their window and protocol |
//! | `look_ahead` | Prefetches for the fragments of a packet |
//! | `table` | Which protocol serves what |
//! | `mapped`, `device_mapped`, `message`, `rdma`, `rdma_vector`, `rendezvous`, `nic_atomic`, `staged` | One protocol each, with both its sides |
//! | `locks` | Locks by messages |
//! | `order`, `unflushed` | What keeps operations in the order that programs expect |
//! | `context`, `outstanding`, `device_transfers`, `datatypes`, `region_keys`, `listed_keys` | The state that protocols share, under the worker's lock |
//! | `peer`, `peer_store`, `thread`, `mapped_regions` | The state that needs no lock |

mod context;
mod datatypes;
mod device_mapped;
mod device_transfers;
mod dispatch;
mod listed_keys;
mod locks;
mod look_ahead;
mod mapped;
mod mapped_regions;
mod message;
mod nic_atomic;
mod order;
mod origin;
mod outstanding;
mod peer;
mod peer_store;
mod rdma;
mod rdma_vector;
mod region_keys;
mod rendezvous;
mod staged;
mod table;
mod thread;
mod unflushed;

pub use self::outstanding::RequestId;
pub(crate) use self::{
    context::{PeerKind, RdmaRules},
    dispatch::Dispatcher,
    origin::{Exposed, Mode, Origin},
    outstanding::FlushLevel,
    peer::{NicAtomics, Peer, PeerTable, RemoteKeys},
    peer_store::{PeerRecord, PeerStore, toggle_size},
    table::Table,
    thread::Threads,
    unflushed::{Except, Stage, Unflushed},
};
