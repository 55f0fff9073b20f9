//! Random datatypes, each with a plain list of where its elements are.

use fastrand::Rng;
use osc_rdma::{
    layout::{Join, Layout, LayoutError},
    reduce::Element,
};

/// `count` instances of a layout, whose base is `base` bytes into the memory that they need.
#[derive(Clone)]
pub(super) struct Datatype {
    pub element: Element,
    pub layout: Layout,
    pub count: usize,
    pub base: usize,
    /// Each element's index in that memory, taken as an array. No two are equal.
    pub slots: Vec<usize>,
}

impl Datatype {
    pub fn array(element: Element, len: usize) -> Self {
        Self {
            element,
            layout: Layout::of(element).clone(),
            count: len,
            base: 0,
            slots: (0..len).collect(),
        }
    }

    /// `len > 0` elements within an array of `room`.
    pub fn random(rng: &mut Rng, element: Element, len: usize, room: usize) -> Self {
        let scattered = Self::scattered(rng, element, len).expect("these types are small");
        scattered
            .filter(|it| it.slots.iter().all(|&slot| slot < room))
            .unwrap_or_else(|| Self::array(element, len))
    }

    fn scattered(rng: &mut Rng, element: Element, len: usize) -> Result<Option<Self>, LayoutError> {
        let (item, extent) = (Layout::of(element), element.extent() as isize);
        let mut divisor_of =
            |n: usize| (1..=rng.usize(1..=n.min(40))).rfind(|&d| n.is_multiple_of(d)).unwrap_or(1);
        let count = divisor_of(len);
        let block = divisor_of(len / count);
        let blocks = len / count / block;
        let pitch = (block + rng.usize(..3)) as isize;
        let mut starts: Vec<isize> = (0..blocks as isize).map(|index| index * pitch).collect();
        let instance = match rng.u8(..5) {
            0 | 1 => return Ok(None),
            2 => item.array(block)?.repeat(blocks, pitch * extent)?,
            3 => {
                starts.iter_mut().for_each(|start| *start = -*start);
                item.array(block)?.repeat(blocks, -pitch * extent)?
            }
            _ => {
                rng.shuffle(&mut starts);
                let mut join = Join::default();
                starts.iter().try_for_each(|start| join.push(start * extent, block, item))?;
                join.finish(0)?
            }
        };
        let stride =
            (blocks as isize * pitch + rng.isize(0..2)) * if rng.u8(..4) == 0 { -1 } else { 1 };
        let shift = rng.isize(-2..3);
        let layout = instance.shifted(shift * extent)?.resized(stride * extent);
        let starts = (0..count as isize)
            .flat_map(|index| starts.iter().map(move |start| shift + index * stride + start));
        let places: Vec<isize> = starts.flat_map(|start| start..start + block as isize).collect();
        let base = -places.iter().fold(0, |lowest, &place| place.min(lowest));
        let slots = places.iter().map(|place| (base + place) as usize).collect();
        Ok(Some(Self { element, layout, count, base: (base * extent) as usize, slots }))
    }

    /// The bytes of memory that it needs.
    pub fn span(&self) -> usize {
        self.slots.iter().max().map_or(0, |last| (last + 1) * self.element.extent()).max(self.base)
    }
}
