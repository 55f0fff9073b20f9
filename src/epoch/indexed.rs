//! Many single elements at once, each named by its rank and index.
//!
//! The engine packs small operations into shared messages, so it gets one call for each element. Other
//! libraries may spend a round trip on each, so they get one call for each target, with an indexed datatype.

use bytemuck::Pod;
use mpi::traits::AsRaw;

use super::{Epoch, Form, Passive, Target};
use crate::{
    ErrorKind, Layout, Rank, Result,
    data::{Copied, shape},
    flavor::Fixed,
    op::{Number, Sum},
    sys::call,
};

/// The most elements in one datatype.
const BATCH: usize = 1 << 16;

/// An element that exists at a target of the epoch, and what goes with it.
struct Entry<V> {
    rank: Rank,
    index: usize,
    value: V,
}

/// Splits entries that are in the order of their ranks into those of one datatype each.
fn batches<V>(entries: &[Entry<V>]) -> impl Iterator<Item = (Rank, Vec<usize>, Vec<V>)>
where
    V: Copy,
{
    let batches = entries.chunk_by(|a, b| a.rank == b.rank).flat_map(|run| run.chunks(BATCH));
    batches.map(|batch| {
        let (indices, values) = batch.iter().map(|entry| (entry.index, entry.value)).unzip();
        (batch[0].rank, indices, values)
    })
}

impl<'env, T: Pod, M, F: Fixed> Epoch<'env, T, M, F> {
    /// Adds each `(rank, index, value)` of `updates` to its element, atomically and in any order.
    ///
    /// An element may occur many times. If one does not exist, nothing is added anywhere.
    ///
    /// ```
    /// # fn demo(degrees: &mut rsrdma::Window<u64>, endpoints: &[usize]) -> rsrdma::Result<()> {
    /// let ranks = degrees.size_usize();
    /// degrees.fence(|epoch| epoch.scatter_add(endpoints.iter().map(|v| (v % ranks, v / ranks, 1))))
    /// # }
    /// ```
    pub fn scatter_add(
        &self,
        updates: impl IntoIterator<Item = (impl Target<F>, usize, T)>,
    ) -> Result<()>
    where
        T: Number,
    {
        let mut entries = self.entries(updates)?;
        if self.window.handle.engine.is_some() {
            return entries.iter().try_for_each(|&Entry { rank, index, value }| {
                self.accumulate([value], rank, index, Sum)
            });
        }
        // MPI forbids a datatype to name an element of the target twice.
        entries.sort_by_key(|entry| (entry.rank, entry.index));
        entries.dedup_by(|later, first| {
            let is_same = (later.rank, later.index) == (first.rank, first.index);
            if is_same {
                first.value = first.value.plus(later.value);
            }
            is_same
        });
        batches(&entries).try_for_each(|(rank, indices, values)| {
            let layout = Layout::indexed(self.window, &indices)?;
            // SAFETY: the epoch keeps a copy of the values.
            unsafe {
                self.issue_accumulate(&Copied(&values), rank, layout.at(0), Sum, Form::default())
            }
        })
    }

    /// Fetches the element at each `(rank, index)` of `places` into `result`, in their order.
    ///
    /// An element may occur many times. If one does not exist, nothing is fetched.
    ///
    /// ```
    /// # fn demo(window: &mut rsrdma::Window<f64>) -> rsrdma::Result<()> {
    /// let mut found = [0.0; 3];
    /// window.fence(|epoch| epoch.gather([(1, 17), (0, 2), (1, 40)], &mut found))
    /// # }
    /// ```
    pub fn gather(
        &self,
        places: impl IntoIterator<Item = (impl Target<F>, usize)>,
        result: &'env mut [T],
    ) -> Result<()> {
        let numbered = places.into_iter().zip(0_usize..);
        let mut entries = self.entries(numbered.map(|((rank, index), at)| (rank, index, at)))?;
        if entries.len() != result.len() {
            let (buffer, selected) = (result.len(), entries.len());
            return Err(ErrorKind::LengthMismatch { buffer, selected }.into());
        }
        if self.window.handle.engine.is_some() {
            let mut pairs = entries.iter().zip(result);
            return pairs.try_for_each(|(entry, slot)| self.get(slot, entry.rank, entry.index));
        }
        entries.sort_by_key(|entry| entry.rank);
        let (result, handle) = (result.as_mut_ptr().cast(), &self.window.handle);
        batches(&entries).try_for_each(|(rank, indices, positions)| {
            let (local, remote) = (shape::indexed::<T>(&positions), shape::indexed::<T>(&indices));
            let start = handle.extent(rank)?.start;
            // SAFETY: every index was checked, no position occurs twice, and `result` is borrowed for `'env`.
            unsafe {
                call!(MPI_Get(
                    result,
                    1,
                    local.as_raw(),
                    rank,
                    start,
                    1,
                    remote.as_raw(),
                    handle.raw
                ))
            }
        })
    }

    /// Checks every element before any is touched.
    fn entries<V>(
        &self,
        items: impl IntoIterator<Item = (impl Target<F>, usize, V)>,
    ) -> Result<Vec<Entry<V>>> {
        let check = |(target, index, value)| {
            let rank = self.element(target, index, std::ptr::null_mut())?.rank;
            Ok(Entry { rank, index, value })
        };
        items.into_iter().map(check).collect()
    }
}

impl<T: Pod, F: Fixed> Epoch<'_, T, Passive, F> {
    /// [`gather`](Self::gather) and a flush: returns the elements.
    ///
    /// ```
    /// # fn demo(window: &mut rsrdma::Window<f64>) -> rsrdma::Result<()> {
    /// let firsts = window.lock_all(|epoch| {
    ///     epoch.gather_now((0..epoch.window().size()).map(|rank| (rank, 0)))
    /// })?;
    /// # Ok(()) }
    /// ```
    pub fn gather_now(
        &self,
        places: impl IntoIterator<Item = (impl Target<F>, usize)>,
    ) -> Result<Vec<T>> {
        let places: Vec<_> = places.into_iter().collect();
        let mut result = vec![T::zeroed(); places.len()];
        self.with_flush_local(|batch| batch.gather(places, &mut result))?;
        Ok(result)
    }
}
