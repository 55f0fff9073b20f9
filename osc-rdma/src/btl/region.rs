//! Remote addresses, which cannot exist without their registration.
//!
//! The memory's owner makes a [`Registration`] and publishes its bytes. A peer parses them into a
//! [`RemoteRegion`], which binds endpoint, base and key for good. The only way to an operand is
//! [`RemoteRegion::slice`], which checks the range.

use super::terms::PeerId;

/// What a transport needs, beside the address, to reach registered memory. Only it can read it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Key(pub [u8; 16]);

/// Memory of this process that peers may reach, until it is handed back to its transport.
#[derive(Debug, PartialEq, Eq)]
pub struct Registration {
    /// The transport's own name for the registration.
    pub id: u64,
    /// The address by which peers name the first byte.
    pub base: u64,
    /// The number of bytes.
    pub len: u64,
    /// The key that peers must show.
    pub key: Key,
}

impl Registration {
    /// The length of a published registration.
    pub const PUBLISHED_LEN: usize = 32;

    /// What a rank with no memory publishes. It parses to a region that yields no operand.
    pub const NOTHING: [u8; Self::PUBLISHED_LEN] = [0; Self::PUBLISHED_LEN];

    /// The bytes that a peer turns into a [`RemoteRegion`].
    pub fn publish(&self) -> [u8; Self::PUBLISHED_LEN] {
        let mut bytes = Self::NOTHING;
        bytes[..8].copy_from_slice(&self.base.to_le_bytes());
        bytes[8..16].copy_from_slice(&self.len.to_le_bytes());
        bytes[16..].copy_from_slice(&self.key.0);
        bytes
    }
}

/// One peer's registered memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RemoteRegion {
    endpoint: PeerId,
    base: u64,
    len: u64,
    key: Key,
}

impl RemoteRegion {
    /// Parses what the process behind `owner` published. Fails if the range wraps.
    pub fn parse(owner: PeerId, published: &[u8; Registration::PUBLISHED_LEN]) -> Option<Self> {
        let (base, rest) = published.split_first_chunk()?;
        let (len, key) = rest.split_first_chunk()?;
        let (base, len) = (u64::from_le_bytes(*base), u64::from_le_bytes(*len));
        base.checked_add(len)?;
        Some(Self { endpoint: owner, base, len, key: Key(key.try_into().ok()?) })
    }

    /// The memory's owner.
    pub fn owner(&self) -> PeerId {
        self.endpoint
    }

    /// The operand for `len > 0` bytes from `offset`, if all of them are registered.
    pub fn slice(&self, offset: u64, len: usize) -> Option<RemoteSlice> {
        let inside = len > 0 && offset.checked_add(len as u64)? <= self.len;
        inside.then(|| RemoteSlice(Self { base: self.base + offset, len: len as u64, ..*self }))
    }
}

/// A non-empty range inside a peer's registration: the remote operand of every transfer.
///
/// It cannot be put together from parts:
///
/// ```compile_fail,E0423
/// use osc_rdma::btl::{RemoteRegion, RemoteSlice};
/// fn forge(region: RemoteRegion) -> RemoteSlice {
///     RemoteSlice(region)
/// }
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RemoteSlice(RemoteRegion);

#[allow(clippy::len_without_is_empty)]
impl RemoteSlice {
    /// The memory's owner.
    pub fn peer(&self) -> PeerId {
        self.0.endpoint
    }

    /// The first byte, in the address space of the owner's registration.
    pub fn address(&self) -> u64 {
        self.0.base
    }

    /// The number of bytes, never zero.
    pub fn len(&self) -> usize {
        self.0.len as usize
    }

    /// The key of the owner's registration.
    pub fn key(&self) -> Key {
        self.0.key
    }

    /// A part of this range, for transports that split a transfer.
    pub fn slice(&self, offset: usize, len: usize) -> Option<Self> {
        self.0.slice(offset as u64, len)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn region(base: u64, len: u64) -> Option<RemoteRegion> {
        RemoteRegion::parse(
            PeerId(3),
            &Registration { id: 0, base, len, key: Key([7; 16]) }.publish(),
        )
    }

    #[test]
    fn an_operand_carries_its_owners_endpoint_address_and_key() {
        let slice = region(0x1000, 64).unwrap().slice(8, 56).unwrap();
        assert_eq!((slice.peer(), slice.address(), slice.len()), (PeerId(3), 0x1008, 56));
        assert_eq!(slice.key(), Key([7; 16]));
    }

    #[test]
    fn no_operand_reaches_outside_its_registration() {
        let whole = region(0x1000, 64).unwrap();
        assert_eq!(whole.slice(8, 57), None);
        assert_eq!(whole.slice(u64::MAX, 2), None);
        assert_eq!(whole.slice(0, 0), None);
        assert_eq!(region(u64::MAX, 2), None);
    }

    #[test]
    fn an_empty_window_yields_no_operand() {
        let empty = RemoteRegion::parse(PeerId(0), &Registration::NOTHING).unwrap();
        assert_eq!(empty.slice(0, 1), None);
    }
}
