//! Which rank has which row of an indexed call.

use std::ops::Range;

use crate::{cpu::Row, peers::PeerTable};

/// The rows of all ranks' windows, numbered in the order of the ranks.
#[derive(Default)]
pub(super) struct Distribution {
    /// The bytes from one row to the next.
    pub(super) stride: usize,
    /// For each rank the number of its first row, and last the number of all.
    pub(super) firsts: Vec<u64>,
    /// 2^64 over the most rows that a rank has. Where all but the last have that many, it spares a search.
    reciprocal: u64,
}

impl Distribution {
    pub(super) fn new(table: &PeerTable, stride: usize) -> Self {
        let (mut firsts, mut most) = (vec![0], 1);
        for rank in 0..table.ranks() {
            let rows = table.peers.size(rank) / stride as u64;
            firsts.push(firsts[rank] + rows);
            most = most.max(rows);
        }
        Self { stride, firsts, reciprocal: (u64::MAX / most).saturating_add(1) }
    }

    pub(super) fn rows(&self) -> u64 {
        self.firsts[self.firsts.len() - 1]
    }

    /// Gives a row's rank, and its offset there. It has copies of the fields, which so stay in registers.
    #[inline(always)]
    pub(super) fn locator(&self) -> impl Fn(u64) -> Option<(usize, usize)> + Copy {
        let (firsts, reciprocal, stride) = (&self.firsts[..], self.reciprocal, self.stride);
        move |row| {
            let guess = ((u128::from(row) * u128::from(reciprocal)) >> 64) as usize;
            let (rank, first) = match guess < firsts.len() - 1 {
                true if firsts[guess] <= row && row < firsts[guess + 1] => (guess, firsts[guess]),
                _ => self.search(row)?,
            };
            Some((rank, (row - first) as usize * stride))
        }
    }

    #[cold]
    fn search(&self, row: u64) -> Option<(usize, u64)> {
        let rank = self.firsts.partition_point(|&first| first <= row) - 1;
        (row < self.rows()).then(|| (rank, self.firsts[rank]))
    }
}

/// Deals a batch of rows to their ranks, in order.
#[derive(Default)]
pub(super) struct Sorter(Vec<Vec<Row>>);

impl Sorter {
    /// Enough for a long message to each rank, and few enough to stay in the caches.
    pub(super) fn batch_len(ranks: usize) -> usize {
        (ranks << 11).clamp(1 << 13, 1 << 16)
    }

    /// Takes the rows at some positions. It fails with the first that has no rank and offset.
    #[inline(never)]
    pub(super) fn sort(
        &mut self,
        positions: Range<usize>,
        ranks: usize,
        stride: usize,
        locate: impl Fn(usize) -> Option<(usize, usize)>,
    ) -> Result<(), usize> {
        self.0.resize_with(ranks, Vec::new);
        let (parts, room) = (&mut self.0[..], 2 * Self::batch_len(ranks) / ranks);
        for part in &mut *parts {
            part.clear();
            // Any rank may get a whole batch, but not all may keep the room for one.
            part.shrink_to(room);
        }
        for position in positions {
            let (rank, offset) = locate(position).ok_or(position)?;
            parts[rank].push(Row { offset, position: position * stride });
        }
        Ok(())
    }

    /// Each rank that has rows, with those. Rank `own` comes last, so that origins start at different targets, and
    /// messages travel while it works on its own.
    pub(super) fn parts_after(&mut self, own: usize) -> impl Iterator<Item = (usize, &mut [Row])> {
        let (early, late) = self.0.split_at_mut(own + 1);
        let all = (own + 1..).zip(late).chain((0..).zip(early));
        all.map(|(rank, rows)| (rank, &mut rows[..])).filter(|(_, rows)| !rows.is_empty())
    }
}
