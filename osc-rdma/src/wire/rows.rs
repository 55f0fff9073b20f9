//! Rows of an indexed call. The payload has all their offsets in the window, and then all their operands.

use super::{
    action,
    bytes::{Reader, Writer},
};
use crate::operation::Action;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct RowList {
    pub(crate) action: Action,
    pub(crate) count: u32,
    /// The bytes of each row.
    pub(crate) len: u32,
    /// Whether an offset has eight bytes, and not four.
    pub(crate) is_wide: bool,
}

impl RowList {
    pub(crate) fn offset_len(is_wide: bool) -> usize {
        if is_wide { size_of::<u64>() } else { size_of::<u32>() }
    }

    fn offsets_len(self) -> usize {
        self.count as usize * Self::offset_len(self.is_wide)
    }

    pub(super) fn payload_len(self) -> usize {
        self.offsets_len() + self.action.operand_len(self.count as usize * self.len as usize)
    }

    pub(super) fn encode(self, writer: &mut impl Writer) {
        writer.bytes(&action::encode(self.action));
        writer.u8(self.is_wide.into());
        writer.u32(self.count);
        writer.u32(self.len);
    }

    /// Its rows are whole elements, and all their bytes can be counted in 32 bits.
    pub(super) fn decode(reader: &mut Reader<'_>) -> Option<Self> {
        let (action, is_wide) = (action::decode(reader.array()?)?, reader.u8()? != 0);
        let (count, len) = (reader.u32()?, reader.u32()?);
        let is_sound = !matches!(action, Action::CompareSwap(_))
            && (len as usize).is_multiple_of(action.unit())
            && count.checked_mul(len)? > 0;
        is_sound.then_some(Self { action, count, len, is_wide })
    }

    /// Starts a payload, and returns the room for the operands.
    pub(crate) fn write_offsets<'a>(
        self,
        offsets: &[isize],
        payload: &'a mut [u8],
    ) -> &'a mut [u8] {
        let (room, operands) = payload.split_at_mut(self.offsets_len());
        if self.is_wide {
            room.as_chunks_mut()
                .0
                .iter_mut()
                .zip(offsets)
                .for_each(|(to, &at)| *to = (at as u64).to_le_bytes());
        } else {
            room.as_chunks_mut()
                .0
                .iter_mut()
                .zip(offsets)
                .for_each(|(to, &at)| *to = (at as u32).to_le_bytes());
        }
        operands
    }

    /// A payload's offsets, by the numbers of their rows, and its operands.
    pub(crate) fn read_offsets(self, payload: &[u8]) -> (impl Fn(usize) -> usize + Copy, &[u8]) {
        let (offsets, operands) = payload.split_at(self.offsets_len());
        let offset = move |number: usize| match self.is_wide {
            true => u64::from_le_bytes(offsets.as_chunks().0[number]) as usize,
            false => u32::from_le_bytes(offsets.as_chunks().0[number]) as usize,
        };
        (offset, operands)
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;

    #[test]
    fn offsets_beyond_4_gib_survive() {
        let list = RowList { action: Action::Put, count: 2, len: 1, is_wide: true };
        let mut payload = vec![0; list.payload_len()];
        list.write_offsets(&[5 << 32, 7], &mut payload).copy_from_slice(&[1, 2]);
        let (offset, operands) = list.read_offsets(&payload);
        assert_eq!((offset(0), offset(1), operands), (5 << 32, 7, &[1, 2][..]));
    }
}
