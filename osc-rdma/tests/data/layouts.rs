//! Bounds, blocks and descriptions.

use osc_rdma::{
    layout::{Join, Layout, LayoutError, MAX_DEPTH, MAX_DESCRIPTION},
    reduce::Element,
};
use proptest::{collection::vec, prelude::*, sample::Index};

use crate::type_map::wild;

fn bytes_of(layout: &Layout, count: usize, position: usize, len: usize) -> Vec<isize> {
    layout.blocks(count, position, len).flat_map(|(at, len)| at..at + len as isize).collect()
}

fn join(parts: &[(isize, &Layout)]) -> Result<Layout, LayoutError> {
    let mut join = Join::default();
    parts.iter().try_for_each(|&(offset, layout)| join.push(offset, 1, layout))?;
    join.finish(0)
}

proptest! {
    #[test]
    fn a_layout_and_its_decoded_twin_have_the_type_maps_bytes(
        typed in wild(), count in 0..4usize, cuts: [Index; 2],
    ) {
        let stream = typed.stream(count);
        let position = cuts[0].index(stream.len() + 1);
        let len = cuts[1].index(stream.len() - position + 1);
        let twin = Layout::decode(typed.layout.encode().unwrap()).unwrap();
        prop_assert_eq!(twin.element(), typed.layout.element());
        prop_assert_ne!(twin.id(), typed.layout.id());
        for layout in [&typed.layout, &twin] {
            let all = layout.footprint(count).unwrap();
            prop_assert_eq!(all.len, stream.len());
            prop_assert_eq!(all.low, stream.iter().copied().min().unwrap_or(0));
            prop_assert_eq!(all.high, stream.iter().max().map_or(0, |last| last + 1));
            prop_assert!(!all.contiguous || stream.iter().copied().eq(all.low..all.high));
            prop_assert_eq!(bytes_of(layout, count, position, len), &stream[position..][..len]);
        }
    }

    #[test]
    fn an_indexed_layout_has_the_bytes_of_its_blocks_joined(
        typed in wild(), offsets in vec(-20..20isize, 0..30), unit in -9..9isize,
    ) {
        let blocks: Vec<_> = offsets.iter().map(|offset| (offset * unit, &typed.layout)).collect();
        let (indexed, joined) = (typed.layout.indexed(&offsets, unit).unwrap(), join(&blocks).unwrap());
        let (ours, theirs) = (indexed.footprint(1).unwrap(), joined.footprint(1).unwrap());
        prop_assert_eq!((ours.len, ours.low, ours.high), (theirs.len, theirs.low, theirs.high));
        prop_assert_eq!(bytes_of(&indexed, 1, 0, ours.len), bytes_of(&joined, 1, 0, ours.len));
    }

    #[test]
    fn a_damaged_description_is_refused_or_keeps_to_its_footprint(
        typed in wild(), damage in vec(any::<(Index, u8, bool)>(), 1..4), cut: Index,
    ) {
        let mut description = typed.layout.encode().unwrap().to_vec();
        prop_assert!(Layout::decode(&description[..cut.index(description.len())]).is_err());
        for (place, byte, huge) in damage {
            let at = place.index(description.len());
            description.splice(at..=at, [0xff; 8].into_iter().filter(|_| huge).chain([byte]));
        }
        if let Ok(layout) = Layout::decode(&description) && let Some(all) = layout.footprint(2) {
            let position = cut.index(all.len.min(u32::MAX as usize) + 1);
            let bytes = bytes_of(&layout, 2, position, (all.len - position).min(500));
            prop_assert!(bytes.iter().all(|byte| (all.low..all.high).contains(byte)));
        }
    }
}

#[test]
fn regular_types_fold_however_they_are_made() {
    let float = Layout::of(Element::F32);
    let billion = float.repeat(1000, 8).unwrap().repeat(1000, 8000).unwrap().array(1000).unwrap();
    assert_eq!(billion.encode(), float.repeat(1_000_000_000, 8).unwrap().encode());
    assert!(billion.encode().unwrap().len() < 24);
    assert!(billion.blocks(1, 4_000_000_000 - 6, 6).eq([(7_999_999_986, 2), (7_999_999_992, 4)]));

    let listed =
        |stride: isize| join(&(0..500).map(|i| (stride * i, float)).collect::<Vec<_>>()).unwrap();
    assert_eq!(listed(-12).encode(), float.repeat(500, -12).unwrap().resized(0).encode());
    assert!(listed(4).footprint(1).unwrap().contiguous);
    assert!(!Layout::of(Element::PairF64I32).footprint(1).unwrap().contiguous);
}

#[test]
fn a_hundred_thousand_irregular_blocks_take_a_few_bytes_each() {
    let block = |i: isize| (i * 40 + i * i % 7, 1 + i as usize % 5);
    let mut join = Join::default();
    (0..100_000).map(block).for_each(|(at, len)| join.push(at, len, Layout::bytes()).unwrap());
    let layout = join.finish(0).unwrap();
    assert!(layout.encode().unwrap().len() < 300_000);
    let twin = Layout::decode(layout.encode().unwrap()).unwrap();
    assert!(twin.blocks(1, 0, twin.size()).eq((0..100_000).map(block)));
}

#[test]
fn a_part_used_many_times_is_described_once() {
    let mut layout = Layout::bytes().clone();
    for level in 1..=30 {
        let span = 1 << (2 * level);
        layout = join(&[(0, &layout), (span + 1, &layout), (2 * span + 3, &layout)]).unwrap();
    }
    assert!(layout.encode().unwrap().len() < 64 << 10);
    assert_eq!(Layout::decode(layout.encode().unwrap()).unwrap().size(), 3usize.pow(30));
}

#[test]
fn a_type_grown_a_field_at_a_time_stays_shallow() {
    let fields = [Layout::of(Element::I16), Layout::of(Element::F64)];
    let grow =
        |all: Layout, i: isize| join(&[(0, &all), (16 * i, fields[i as usize % 2])]).unwrap();
    let layout = (1..=1200).fold(Layout::bytes().clone(), grow);
    assert_eq!((layout.size(), layout.element()), (1 + 600 * 10, None));
}

#[test]
fn overflow_is_an_error() {
    let double = Layout::of(Element::F64);
    assert_eq!(double.footprint(1 << 60), None);
    assert_eq!(double.footprint(usize::MAX), None);
    assert_eq!(double.resized(isize::MIN).footprint(2), None);
    assert_eq!(double.shifted(isize::MAX - 7).unwrap().footprint(1), None);
    assert_eq!(double.repeat(3, isize::MAX / 2).err(), Some(LayoutError::Overflow));
    assert_eq!(double.repeat(1 << 61, 0).err(), Some(LayoutError::Overflow));
}

#[test]
fn descriptions_past_the_limits_are_refused() {
    // Lists of one part: a byte, then each time the list before.
    let nested = |depth: u8| {
        let name =
            |level: u8| if level == 0 { vec![2] } else { vec![0x80 | (2 * level - 1), level / 65] };
        let lists = (0..depth).flat_map(|level| [vec![3, 1, 0], name(level)].concat());
        Layout::decode(&[lists.collect(), vec![0], name(depth), vec![0, 0, 0]].concat())
    };
    assert_eq!(nested(MAX_DEPTH as u8).map(|layout| layout.size()), Ok(1));
    assert_eq!(nested(MAX_DEPTH as u8 + 1).err(), Some(LayoutError::TooDeep));
    assert_eq!(Layout::decode(&vec![0; MAX_DESCRIPTION + 1]).err(), Some(LayoutError::TooLong));
    let endless_list = [3, 0xff, 0xff, 0xff, 0xff, 0xff, 0xff, 0x7f, 0, 2];
    assert_eq!(Layout::decode(&endless_list).err(), Some(LayoutError::Malformed));
}
