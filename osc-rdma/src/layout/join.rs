//! Layouts made of parts at any offsets, and the search for their simplest form.

use super::{
    Layout, LayoutError,
    shape::{Kind, Part, Shape, Summary, bounds},
};
use crate::reduce::Element;

/// Lists within a list are dissolved while the result has no more parts than this. It keeps a type that
/// is grown a field at a time shallow, and one that uses a part many times small.
const MAX_DISSOLVED: usize = 1024;

/// Builds a layout from parts, in the order of the packed stream: MPI's indexed and struct types.
#[derive(Debug, Default)]
pub struct Join {
    parts: Vec<Part>,
    /// `None` before the first data, `Some(None)` once it is mixed.
    element: Option<Option<Element>>,
    /// The last array, by layout and count, so that equal parts share a shape.
    last: Option<((u64, usize), Part)>,
}

impl Join {
    /// Appends an array of `count` instances of `layout` at `offset` bytes.
    pub fn push(
        &mut self,
        offset: isize,
        count: usize,
        layout: &Layout,
    ) -> Result<(), LayoutError> {
        if count == 0 || layout.size == 0 {
            return Ok(());
        }
        let array = match &self.last {
            _ if count <= layout.contiguous_count => {
                Part::run(layout.data.offset, count * layout.size)
            }
            Some((key, array)) if *key == (layout.id, count) => array.clone(),
            _ => {
                let array = layout.repeated(count, layout.extent)?;
                self.last.insert(((layout.id, count), array)).1.clone()
            }
        };
        let alike = self.element.is_none_or(|element| element == layout.element);
        self.element = Some(layout.element.filter(|_| alike));
        append(&mut self.parts, array.shifted(offset)?)
    }

    /// The layout of all parts, with `extent` bytes from one instance to the next.
    pub fn finish(self, extent: isize) -> Result<Layout, LayoutError> {
        let element = self.element.flatten();
        let Some(offset) = self.parts.first().map(|first| first.offset) else {
            return Ok(Layout::new(Part::run(0, 0), extent, element));
        };
        let back = offset.checked_neg().ok_or(LayoutError::Overflow)?;
        let parts = self.parts.into_iter().map(|part| part.shifted(back));
        let shape = simplest(parts.collect::<Result<_, _>>()?)?;
        Ok(Layout::new(Part { offset, shape }, extent, element))
    }
}

impl Layout {
    /// Rows of `len > 0` consecutive bytes at one or more offsets, as given. The extent is zero.
    pub(crate) fn rows(
        element: Option<Element>,
        len: usize,
        offsets: Vec<isize>,
    ) -> Result<Self, LayoutError> {
        Ok(Self::new(Part { offset: 0, shape: Shape::indexed(len, offsets)? }, 0, element))
    }

    /// The length and the offsets of its [rows](Self::rows).
    pub(crate) fn as_rows(&self) -> Option<(usize, &[isize])> {
        let Kind::Indexed { len, offsets } = self.data.shape.kind()? else { return None };
        (self.data.offset == 0).then_some((*len, offsets))
    }

    /// An instance at each of `offsets`, which count in `unit` bytes. The extent is zero.
    ///
    /// It gives what a [`Join`] would, several times as fast for the scattered blocks of a gather.
    pub fn indexed(&self, offsets: &[isize], unit: isize) -> Result<Self, LayoutError> {
        let in_bytes = |offset: isize| offset.checked_mul(unit).ok_or(LayoutError::Overflow);
        if let (&Shape::Run(len @ 1..), &[first, second, ..]) = (&self.data.shape, offsets) {
            let steps = || offsets.windows(2).map(|pair| pair[1].wrapping_sub(pair[0]));
            let touching = steps().filter(|step| step.wrapping_mul(unit) == len as isize).count();
            let is_regular = steps().all(|step| step == second.wrapping_sub(first));
            if !is_regular && touching <= offsets.len() / 5 {
                let (least, most) = bounds(offsets);
                in_bytes(least).and(in_bytes(most))?;
                let shape = Shape::indexed(len, offsets.iter().map(|at| at * unit).collect())?;
                return Ok(Self::new(Part { offset: self.data.offset, shape }, 0, self.element));
            }
        }
        let mut join = Join::default();
        offsets.iter().try_for_each(|&offset| join.push(in_bytes(offset)?, 1, self))?;
        join.finish(0)
    }
}

/// Appends `part`, or lengthens the last run if `part` carries it on.
fn append(parts: &mut Vec<Part>, part: Part) -> Result<(), LayoutError> {
    if let (Some(last), &Shape::Run(more)) = (parts.last_mut(), &part.shape)
        && let Shape::Run(len) = last.shape
        && last.offset.checked_add_unsigned(len) == Some(part.offset)
    {
        last.shape = Shape::run(len + more)?;
    } else {
        parts.push(part);
    }
    Ok(())
}

/// `parts` is not empty, and its first lies at the origin.
fn simplest(parts: Vec<Part>) -> Result<Shape, LayoutError> {
    if let Some(stride) = common_stride(&parts) {
        return parts[0].shape.repeated(parts.len(), stride);
    }
    let parts = dissolve(parts)?;
    if let [Part { offset: 0, shape }] = &parts[..] {
        return Ok(shape.clone());
    }
    let all = Summary::of_all(parts.iter().map(Part::summary)).ok_or(LayoutError::Overflow)?;
    // Equal blocks stay equal although a few of them touch: a loop for one length is worth more.
    let nearly_equal = all.size / all.grain <= parts.len() + parts.len() / 4;
    if nearly_equal && parts.iter().all(|part| matches!(part.shape, Shape::Run(_))) {
        let starts = |part: &Part| {
            (part.offset..part.offset + part.shape.size() as isize).step_by(all.grain)
        };
        return Shape::indexed(all.grain, parts.iter().flat_map(starts).collect());
    }
    Shape::list(parts)
}

/// The distance between neighbours, if all parts are the same and evenly spaced.
fn common_stride(parts: &[Part]) -> Option<isize> {
    let stride = parts.get(1).map_or(0, |second| second.offset);
    let regular = |pair: &[Part]| {
        pair[0].shape.is_same(&pair[1].shape)
            && pair[0].offset.checked_add(stride) == Some(pair[1].offset)
    };
    parts.windows(2).all(regular).then_some(stride)
}

/// Replaces each list among `parts` by its own parts, unless that makes too many.
fn dissolve(parts: Vec<Part>) -> Result<Vec<Part>, LayoutError> {
    let width = |part: &Part| match part.shape.kind() {
        Some(Kind::Indexed { offsets, .. }) => offsets.len(),
        Some(Kind::List { parts, .. }) => parts.len(),
        _ => 1,
    };
    if parts.iter().map(width).sum::<usize>() > MAX_DISSOLVED {
        return Ok(parts);
    }
    let mut flat = Vec::new();
    for part in &parts {
        let mut add = |inner: Part| append(&mut flat, inner.shifted(part.offset)?);
        match part.shape.kind() {
            Some(Kind::Indexed { len, offsets }) => {
                offsets.iter().try_for_each(|&offset| add(Part::run(offset, *len)))?;
            }
            Some(Kind::List { parts, .. }) => parts.iter().cloned().try_for_each(add)?,
            _ => add(Part { offset: 0, shape: part.shape.clone() })?,
        }
    }
    Ok(flat)
}
