//! Random datatypes, each as a layout and as a plain list of byte offsets.

use osc_rdma::{
    layout::{Join, Layout},
    reduce::Element,
};
use proptest::{collection::vec, prelude::*};

#[derive(Clone, Debug)]
pub struct Typed {
    pub layout: Layout,
    offsets: Vec<isize>,
    extent: isize,
}

impl Typed {
    pub fn element(element: Element) -> Self {
        let offsets = match element {
            Element::PairI16I32 => vec![0, 1, 4, 5, 6, 7],
            _ => (0..element.size() as isize).collect(),
        };
        Self { layout: Layout::of(element).clone(), offsets, extent: element.extent() as isize }
    }

    /// The offset of each byte of the packed stream of `count` instances.
    pub fn stream(&self, count: usize) -> Vec<isize> {
        self.spaced(0, count, self.extent).collect()
    }

    fn spaced(&self, start: isize, count: usize, stride: isize) -> impl Iterator<Item = isize> {
        (0..count as isize).flat_map(move |index| {
            self.offsets.iter().map(move |byte| start + index * stride + byte)
        })
    }

    pub fn repeat(&self, count: usize, stride: isize) -> Self {
        let layout = self.layout.repeat(count, stride).unwrap();
        Self {
            layout,
            offsets: self.spaced(0, count, stride).collect(),
            extent: count as isize * stride,
        }
    }

    pub fn join(parts: &[(isize, usize, &Self)], extent: isize) -> Self {
        let (mut join, mut offsets) = (Join::default(), Vec::new());
        for &(offset, count, part) in parts {
            join.push(offset, count, &part.layout).unwrap();
            offsets.extend(part.spaced(offset, count, part.extent));
        }
        Self { layout: join.finish(extent).unwrap(), offsets, extent }
    }

    /// The lowest offset, and the bytes from there to the end of the highest.
    fn bounds(&self) -> (isize, isize) {
        let low = self.offsets.iter().copied().min().unwrap_or(0);
        (low, self.offsets.iter().max().map_or(0, |high| high + 1 - low))
    }
}

/// Any types, with empty parts, overlaps and negative extents.
pub fn wild() -> impl Strategy<Value = Typed> {
    let elements = proptest::sample::select(Element::ALL.to_vec()).prop_map(Typed::element);
    elements.prop_recursive(3, 12, 4, |inner| {
        prop_oneof![
            (inner.clone(), 0..5usize, -40..40isize)
                .prop_map(|(old, n, stride)| old.repeat(n, stride)),
            (inner.clone(), 0..5usize).prop_map(|(old, n)| old.repeat(n, old.extent)),
            (vec((-60..60isize, 0..3usize, inner), 0..4), -40..40isize).prop_map(
                |(parts, extent)| {
                    let parts: Vec<_> = parts.iter().map(|(at, n, part)| (*at, *n, part)).collect();
                    Typed::join(&parts, extent)
                }
            ),
        ]
    })
}

/// Non-empty types of one element, whose instances cover no byte twice: those that may be written to.
pub fn disjoint(element: Element) -> impl Strategy<Value = Typed> {
    let gaps = || prop_oneof![3 => Just(0isize), 4 => 1..20isize, 1 => 100..900isize];
    let level = (0..3, vec((gaps(), 1..4usize), 1..7), 1..24usize, any::<bool>());
    vec(level, 0..4).prop_map(move |levels| {
        levels.into_iter().fold(Typed::element(element), |old, (kind, blocks, count, backwards)| {
            let ((low, span), sign) = (old.bounds(), if backwards { -1 } else { 1 });
            let pitch = span.max(old.extent.abs());
            if old.offsets.len() > 300 || pitch > 4000 {
                return old;
            } else if kind == 0 {
                return old.repeat(count, sign * (pitch + blocks[0].0));
            }
            let (old, mut end) = (old.repeat(1, pitch), 0);
            let mut place = |&(gap, count): &(isize, usize)| {
                let count = if kind == 1 { 1 } else { count };
                end += gap + count as isize * pitch;
                (end - count as isize * pitch - low - 64, count, &old)
            };
            let mut parts: Vec<_> = blocks.iter().map(&mut place).collect();
            parts.rotate_left(count % blocks.len());
            Typed::join(&parts, sign * end)
        })
    })
}
