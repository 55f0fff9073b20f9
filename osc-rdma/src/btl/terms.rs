//! The names and outcomes that all parts of a BTL's interface share.

/// Why a transport did not do something, in words that a user can act on.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum BtlError {
    /// It cannot do this at all, or not for this peer. Asking again is pointless.
    #[error("{0}")]
    Unsupported(String),
    /// Memory could not be registered. Messages can still carry its bytes.
    #[error("{0}")]
    Unregistered(String),
    /// It tried and failed.
    #[error("{0}")]
    Failed(String),
}

/// One BTL's name for a peer, like libfabric's `fi_addr_t`. The peer may be this BTL itself.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct PeerId(pub u32);

/// The engine's name for a transfer, returned in [`Event::Transferred`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Token(pub u64);

/// What became of a transfer that a BTL accepted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Posted {
    /// It is over already, and no event follows.
    Done,
    /// Exactly one [`Event::Transferred`] follows.
    Pending,
}
