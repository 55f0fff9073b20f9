//! Parts of multidimensional arrays: the subarray and darray constructors.
//!
//! Each returns `None` if its numbers are not those of the constructor.

use std::ffi::c_int;

use osc_rdma::layout::{Join, Layout, LayoutError};
use smallvec::SmallVec;

use crate::face::constants;

/// The indices taken of a dimension's `size`: `len` from `start`, and again every `period`.
struct Selection {
    size: isize,
    start: isize,
    len: isize,
    period: isize,
}

impl Selection {
    /// The selected ones of an array of `item`s, with the extent of the whole array.
    fn of(&self, item: &Layout) -> Result<Layout, LayoutError> {
        let bytes = |items: isize| items.checked_mul(item.extent()).ok_or(LayoutError::Overflow);
        let ahead = (self.size - self.start).max(0);
        let (periods, rest) = (ahead / self.period, ahead % self.period);
        // The last block is cut short if the dimension ends within it.
        let (whole, cut) = if rest >= self.len { (periods + 1, 0) } else { (periods, rest) };
        let blocks = item.array(self.len as usize)?.repeat(whole as usize, bytes(self.period)?)?;
        let mut join = Join::default();
        join.push(bytes(self.start)?, 1, &blocks)?;
        join.push(bytes(self.start + periods * self.period)?, cut as usize, item)?;
        join.finish(bytes(self.size)?)
    }
}

fn select(
    mut dimensions: Vec<Selection>,
    order: isize,
    item: &Layout,
) -> Result<Layout, LayoutError> {
    if order == constants().order_c as isize {
        dimensions.reverse();
    }
    dimensions.iter().try_fold(item.clone(), |inner, dimension| dimension.of(&inner))
}

/// Cuts `numbers` into `N` arrays with one entry for each dimension.
fn per_dimension<const N: usize>(
    numbers: &[isize],
    dimensions: isize,
) -> Option<SmallVec<[[isize; N]; 4]>> {
    let dimensions = usize::try_from(dimensions).ok()?;
    let row = |index| std::array::from_fn(|array| numbers[array * dimensions + index]);
    (numbers.len() == N * dimensions).then(|| (0..dimensions).map(row).collect())
}

pub(super) fn subarray(numbers: &[isize], item: &Layout) -> Option<Result<Layout, LayoutError>> {
    let [dimensions, arrays @ .., order] = numbers else { return None };
    let mut dimensions = per_dimension(arrays, *dimensions)?;
    if *order == constants().order_c as isize {
        dimensions.reverse();
    }
    let (mut loops, mut offset, mut stride) = (SmallVec::<[_; 4]>::new(), 0, item.extent());
    for &[size, len, start] in &dimensions {
        loops.push((len as usize, stride));
        // The patch lies within the array, so its offset overflows no sooner than the array's size.
        offset = start.wrapping_mul(stride).wrapping_add(offset);
        let Some(next) = stride.checked_mul(size) else {
            return Some(Err(LayoutError::Overflow));
        };
        stride = next;
    }
    Some(item.strided(offset, &loops, stride))
}

pub(super) fn darray(numbers: &[isize], item: &Layout) -> Option<Result<Layout, LayoutError>> {
    let &[mut processes, mut rank, dimensions, ref arrays @ .., order] = numbers else {
        return None;
    };
    let mut selections = Vec::new();
    for [size, distribution, argument, width] in per_dimension(arrays, dimensions)? {
        // The grid of processes is in row-major order, whatever the array's.
        processes = processes.checked_div(width)?;
        let coordinate = rank.checked_div(processes)?;
        rank %= processes;
        let (mpi, distribution) = (constants(), distribution as c_int);
        let (default, is_cyclic) =
            (argument == mpi.distribute_dflt_darg as isize, distribution == mpi.distribute_cyclic);
        let len = match default {
            true if is_cyclic => 1,
            false if is_cyclic || distribution == mpi.distribute_block => argument,
            _ => (size + width - 1) / width,
        };
        let period = if is_cyclic { len.checked_mul(width)? } else { size.max(len) }.max(1);
        // Only one library lets such a dimension have several processes. In C order it then spreads it in blocks.
        let is_whole = distribution == mpi.distribute_none && order != mpi.order_c as isize;
        selections.push(match is_whole {
            true => Selection { size, start: 0, len: size, period },
            false => Selection { size, start: len.checked_mul(coordinate)?, len, period },
        });
    }
    Some(select(selections, order, item))
}
