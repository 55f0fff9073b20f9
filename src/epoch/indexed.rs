//! Many single elements at once, each named by its rank and index.
//!
//! The engine gets one indexed call. Other libraries get one call for each target, with an indexed datatype.

use bytemuck::Pod;
use mpi::traits::AsRaw;
use mpi_sys::{MPI_Aint, MPI_Count};

use super::{Epoch, Form, Passive, Target};
use crate::{
    ErrorKind, Layout, Rank, Result,
    data::{Copied, Shape, shape},
    flavor::Fixed,
    op::{Number, Sum},
    sys::{
        self, call,
        engine::{Aligned, Engine, Indexed, Kind},
    },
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
        if let Some(engine) = self.window.handle.engine {
            let mut values = Vec::new();
            let places = updates.into_iter().map(|(target, index, value)| {
                values.push(value);
                (target, index)
            });
            let places = self.places(places)?;
            let origin = self.keep(&values)?.cast_mut().cast();
            // SAFETY: the epoch keeps a value for each place.
            return unsafe { self.issue_indexed(engine, Kind::Accumulate, origin, &places) };
        }
        let mut entries = self.entries(updates)?;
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
        let buffer = result.len();
        let check_len = |selected| match selected == buffer {
            true => Ok(()),
            false => Err(ErrorKind::LengthMismatch { buffer, selected }),
        };
        if let Some(engine) = self.window.handle.engine {
            let places = self.places(places)?;
            check_len(places.0.len())?;
            // SAFETY: `result` has an element for each place, and is borrowed for `'env`.
            return unsafe { self.issue_indexed(engine, Kind::Get, result.as_mut_ptr(), &places) };
        }
        let numbered = places.into_iter().zip(0_usize..);
        let mut entries = self.entries(numbered.map(|((rank, index), at)| (rank, index, at)))?;
        check_len(entries.len())?;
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

    /// The ranks and the displacements of some elements, if all exist.
    fn places(
        &self,
        places: impl IntoIterator<Item = (impl Target<F>, usize)>,
    ) -> Result<(Vec<Rank>, Vec<MPI_Aint>)> {
        let check = |(target, index)| self.element(target, index, std::ptr::null_mut());
        places.into_iter().map(check).map(|at| at.map(|at| (at.rank, at.displacement))).collect()
    }

    /// Gets `elements` from `places`, or adds them there.
    ///
    /// # Safety
    /// There must be one for each place, until the call is complete.
    unsafe fn issue_indexed(
        &self,
        engine: &Engine,
        kind: Kind,
        elements: *mut T,
        (ranks, displacements): &(Vec<Rank>, Vec<MPI_Aint>),
    ) -> Result<()> {
        let row = Shape::contiguous::<T>(1);
        let call = Indexed {
            kind,
            flags: 0,
            origin: elements.cast(),
            result: elements.cast(),
            ranks: ranks.as_ptr(),
            displacements: displacements.as_ptr(),
            count: ranks.len() as MPI_Count,
            width: row.count.into(),
            datatype: row.datatype,
            // SAFETY: a C constant.
            op: Aligned(unsafe { mpi_sys::RSMPI_SUM }),
        };
        // SAFETY: the caller's promise, and every place has been checked.
        sys::check("an indexed call", unsafe { (engine.indexed)(&call, self.window.handle.raw) })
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
