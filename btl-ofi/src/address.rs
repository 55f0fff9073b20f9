//! What a process publishes so that peers can reach it.

use std::{
    fs,
    hash::{BuildHasher, Hash, Hasher},
    os::unix::fs::MetadataExt,
};

use rustc_hash::FxBuildHasher;

const FORMAT: u8 = 2;

/// A process's endpoints, and what its peers must have in common with it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Address {
    /// A digest of the provider, the layout of keys and the longest message.
    terms: u64,
    /// A digest of the kernel and the network namespace.
    host: u64,
    /// It cannot be reached from other hosts.
    host_only: bool,
    /// The name of each rail's endpoint, of at most 255 bytes.
    pub names: Vec<Vec<u8>>,
}

impl Address {
    /// The address of this process. Only peers with equal `terms` can talk to it.
    pub fn new(terms: impl Hash, host_only: bool, names: Vec<Vec<u8>>) -> Self {
        let mut host = FxBuildHasher.build_hasher();
        fs::read("/proc/sys/kernel/random/boot_id").ok().hash(&mut host);
        fs::metadata("/proc/thread-self/ns/net").map(|net| net.ino()).ok().hash(&mut host);
        Self { terms: FxBuildHasher.hash_one(terms), host: host.finish(), host_only, names }
    }

    /// The bytes to publish.
    pub fn to_bytes(&self) -> Vec<u8> {
        let mut bytes = vec![FORMAT, self.host_only.into(), self.names.len() as u8];
        bytes.extend(self.terms.to_le_bytes());
        bytes.extend(self.host.to_le_bytes());
        for name in &self.names {
            bytes.push(name.len() as u8);
            bytes.extend(name);
        }
        bytes
    }

    /// Reads what a peer published, and checks that this process can talk to it.
    pub fn peer(&self, bytes: &[u8]) -> Result<Self, &'static str> {
        let peer = Self::parse(bytes).ok_or("its address is malformed")?;
        if peer.terms != self.terms {
            Err("it opened another provider, or in another registration mode")
        } else if peer.host != self.host && (peer.host_only || self.host_only) {
            Err("it is on another host, and the provider or interface in use reaches only its own")
        } else {
            Ok(peer)
        }
    }

    fn parse(bytes: &[u8]) -> Option<Self> {
        let (&[FORMAT, host_only, rails @ 1..=u8::MAX], rest) = bytes.split_first_chunk()? else {
            return None;
        };
        let (terms, rest) = rest.split_first_chunk()?;
        let (host, mut rest) = rest.split_first_chunk()?;
        let names = (0..rails).map(|_| {
            let len = *rest.split_off_first()?;
            Some(rest.split_off(..usize::from(len))?.to_vec())
        });
        Some(Self {
            names: names.collect::<Option<_>>()?,
            terms: u64::from_le_bytes(*terms),
            host: u64::from_le_bytes(*host),
            host_only: host_only != 0,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn address(terms: &str, host_only: bool) -> Address {
        Address::new(terms, host_only, vec![vec![1, 2, 3], vec![4]])
    }

    #[test]
    fn only_a_whole_address_parses() {
        let mine = address("tcp", false);
        let bytes = mine.to_bytes();
        assert_eq!(mine.peer(&bytes), Ok(mine.clone()));
        assert!((0..bytes.len()).all(|len| mine.peer(&bytes[..len]).is_err()));
    }

    #[test]
    fn peers_that_cannot_be_reached_are_refused() {
        let mine = address("tcp", false);
        let elsewhere = |host_only| Address { host: !mine.host, ..address("tcp", host_only) };
        assert!(mine.peer(&elsewhere(false).to_bytes()).is_ok());
        assert!(mine.peer(&address("tcp", true).to_bytes()).is_ok());
        assert!(mine.peer(&elsewhere(true).to_bytes()).unwrap_err().contains("another host"));
        assert!(elsewhere(true).peer(&mine.to_bytes()).unwrap_err().contains("another host"));
        assert!(mine.peer(&address("efa", false).to_bytes()).unwrap_err().contains("provider"));
    }
}
