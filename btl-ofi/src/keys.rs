//! Fits the keys of all rails into one [`Key`].

use osc_rdma::btl::{BtlError, Key};

use crate::fabric::Modes;

/// Where each rail's key lies. A key that we choose is the same on all rails; with `FI_MR_PROV_KEY`,
/// each rail has a slot of its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct KeyLayout {
    size: usize,
    stride: usize,
}

impl KeyLayout {
    /// The layout for a provider's keys.
    pub fn new(modes: Modes) -> Self {
        Self { size: modes.key_size, stride: if modes.provider_keys { modes.key_size } else { 0 } }
    }

    /// How many rails it has room for.
    pub fn max_rails(self) -> usize {
        size_of::<Key>().checked_div(self.stride).unwrap_or(u8::MAX.into())
    }

    /// A key that nobody can guess.
    pub fn random(self) -> Result<u64, BtlError> {
        let bits = getrandom::u64()
            .map_err(|error| BtlError::Failed(format!("no random key: {error}")))?;
        Ok(bits >> (64 - 8 * self.size))
    }

    /// Packs the keys of the rails, in order. Fails if one is wider than its provider said.
    pub fn pack(self, keys: impl Iterator<Item = u64>) -> Result<Key, BtlError> {
        let mut packed = Key::default();
        for (rail, key) in keys.enumerate() {
            packed.0[rail * self.stride..][..self.size]
                .copy_from_slice(&key.to_le_bytes()[..self.size]);
            if self.unpack(packed, rail) != key {
                return Err(BtlError::Unsupported(format!(
                    "the provider's key exceeds {} bytes",
                    self.size
                )));
            }
        }
        Ok(packed)
    }

    /// One rail's key.
    pub fn unpack(self, packed: Key, rail: usize) -> u64 {
        let mut key = [0; 8];
        key[..self.size].copy_from_slice(&packed.0[rail * self.stride..][..self.size]);
        u64::from_le_bytes(key)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn four_rails_of_verbs_keys_fit() {
        let layout = KeyLayout { size: 4, stride: 4 };
        let keys = [0xffff_ffff, 1, 0x8000_0000, 7];
        let packed = layout.pack(keys.into_iter()).unwrap();
        assert_eq!(layout.max_rails(), 4);
        assert_eq!([0, 1, 2, 3].map(|rail| layout.unpack(packed, rail)), keys);
        assert!(layout.pack([1 << 32].into_iter()).is_err());
    }

    #[test]
    fn random_keys_use_all_of_their_width_and_no_more() {
        let layout = KeyLayout { size: 3, stride: 0 };
        assert_eq!((0..200).fold(0, |seen, _| seen | layout.random().unwrap()), 0xff_ffff);
    }
}
