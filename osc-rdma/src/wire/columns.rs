//! One record for each rank, all of one length, of which only the bytes that differ take room for each.

use smallvec::SmallVec;

use super::Reader;

/// A table with a row for each rank and a column for each byte of a record.
#[derive(Default)]
pub(crate) struct Columns {
    /// Any one record, for the columns that are the same in all.
    common: Box<[u8]>,
    /// The other columns, and each rank's bytes in those.
    differing: Box<[u8]>,
    rows: Box<[u8]>,
    width: usize,
}

impl Columns {
    /// The longest record.
    pub(crate) const MAX_LEN: usize = 256;

    /// Takes whole records of `len` bytes as they are.
    pub(crate) fn whole(len: usize, records: Vec<u8>) -> Self {
        Self { rows: records.into(), width: len, ..Self::default() }
    }

    /// Takes `rows` that [`Self::select`] has made for these columns, and any one record for the rest.
    pub(crate) fn packed(common: &[u8], differing: Box<[u8]>, rows: Vec<u8>) -> Self {
        Self { common: common.into(), width: differing.len(), differing, rows: rows.into() }
    }

    /// Packs one or more whole records of `len` bytes.
    pub(crate) fn pack(len: usize, records: &[u8]) -> Self {
        let (first, mut changes) = (&records[..len], vec![0; len]);
        for record in records.chunks_exact(len) {
            (changes.iter_mut().zip(record).zip(first)).for_each(|((to, a), b)| *to |= a ^ b);
        }
        let differing = Self::differing(changes.into_iter());
        let mut rows = Vec::with_capacity(records.len() / len * differing.len());
        records.chunks_exact(len).for_each(|record| rows.extend(Self::select(record, &differing)));
        Self::packed(first, differing, rows)
    }

    /// The columns that differ, given for each the bits that do.
    pub(crate) fn differing(changes: impl ExactSizeIterator<Item = u8>) -> Box<[u8]> {
        assert!(changes.len() <= Self::MAX_LEN, "a column's number is a byte");
        changes.enumerate().filter(|&(_, bits)| bits != 0).map(|(column, _)| column as u8).collect()
    }

    /// A record's bytes in these columns.
    pub(crate) fn select(record: &[u8], columns: &[u8]) -> impl Iterator<Item = u8> {
        columns.iter().map(|&column| record[usize::from(column)])
    }

    /// Whether all ranks have the same record.
    pub(crate) fn is_uniform(&self) -> bool {
        self.rows[self.width..] == self.rows[..self.rows.len() - self.width]
    }

    /// Parses a rank's record.
    ///
    /// # Panics
    /// If it is too short. Every record has the length that its reader has named.
    #[inline]
    pub(crate) fn read<T>(
        &self,
        rank: usize,
        parse: impl FnOnce(&mut Reader<'_>) -> Option<T>,
    ) -> T {
        let mut row = &self.rows[rank * self.width..][..self.width];
        let mut record;
        if !self.common.is_empty() {
            record = SmallVec::<[u8; Self::MAX_LEN]>::from_slice(&self.common);
            let record = &mut record[..];
            self.differing.iter().zip(row).for_each(|(&at, &byte)| record[usize::from(at)] = byte);
            row = record;
        }
        parse(&mut Reader(row)).expect("a record of fixed length parses")
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;

    #[test]
    fn only_columns_that_differ_take_room_and_every_record_comes_back() {
        let records = [[7, 1, 0, 9], [7, 2, 0, 9], [7, 1, 0, 8]];
        let packed = Columns::pack(4, records.as_flattened());
        assert_eq!(*packed.rows, [1, 9, 2, 9, 1, 8]);
        for columns in [packed, Columns::whole(4, records.concat())] {
            assert_eq!([0, 1, 2].map(|rank| columns.read(rank, |row| row.array())), records);
            assert!(!columns.is_uniform());
        }
        let same = Columns::pack(2, &[3, 4, 3, 4]);
        assert!(same.rows.is_empty() && same.is_uniform());
        assert_eq!(same.read(1, |row| row.array()), [3, 4]);
        assert!(Columns::whole(2, vec![3, 4, 3, 4]).is_uniform());
    }
}
