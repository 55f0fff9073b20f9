//! What set-up has found out about a window's ranks: their sizes, endpoints, keys and mappings.
//!
//! It is read without a worker's lock, but for `region_keys`, which come later. It knows of no operation under way.

mod kind;
mod nic_atomics;
mod peer;
pub(crate) mod region_keys;
mod store;
mod table;

pub(crate) use self::{
    kind::{PeerKind, RdmaRules},
    nic_atomics::NicAtomics,
    peer::Peer,
    store::{PeerArray, PeerRecord, PeerStore, toggle_size},
    table::{PeerTable, RegisteredDeviceMemory, WindowBtl},
};
