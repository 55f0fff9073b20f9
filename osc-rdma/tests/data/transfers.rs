//! Copies and accumulates between any layouts.

use std::{
    ptr::NonNull,
    sync::atomic::{AtomicBool, Ordering},
    thread,
    time::Duration,
};

use osc_rdma::{
    cpu::{self, Guarded},
    layout::{Buffer, Cursor, Layout},
    range_lock::{GRANULE, RangeLocks},
    reduce::{Element, Op, Reduction},
};
use proptest::{
    prelude::*,
    sample::{Index, select},
};

use crate::type_map::{Typed, disjoint};

/// A buffer of at least `position + len` bytes of data, in memory full of noise.
struct Side {
    layout: Layout,
    count: usize,
    memory: Vec<u8>,
    /// The index in `memory` of the buffer's base, and of each byte of the range.
    base: isize,
    places: Vec<usize>,
    position: usize,
}

impl Side {
    fn new(typed: &Typed, position: usize, len: usize, seed: usize) -> Self {
        let count = (position + len).div_ceil(typed.layout.size());
        let all = typed.layout.footprint(count).unwrap();
        let base = 40 - all.low;
        let noise: Vec<u8> = (0..251).map(|i| ((i + seed) * (i + 7) * seed % 256) as u8).collect();
        let memory = noise.repeat((base + all.high + 40) as usize / noise.len() + 1);
        let stream = typed.stream(count);
        let places = stream[position..][..len].iter().map(|at| (base + at) as usize).collect();
        Self { layout: typed.layout.clone(), count, memory, base, places, position }
    }

    fn cursor(&mut self) -> Cursor<'_> {
        let base = self.memory.as_mut_ptr().wrapping_offset(self.base);
        Buffer { base, count: self.count, layout: &self.layout }.at(self.position)
    }

    fn data(&self) -> Vec<u8> {
        self.places.iter().map(|&place| self.memory[place]).collect()
    }

    /// All of the memory, as it should be once the range holds `data`.
    fn holding(&self, data: &[u8]) -> Vec<u8> {
        let mut memory = self.memory.clone();
        self.places.iter().zip(data).for_each(|(&place, &byte)| memory[place] = byte);
        memory
    }
}

fn reductions() -> impl Strategy<Value = (Reduction, [Typed; 3])> {
    let legal = [
        (Op::Sum, Element::U8),
        (Op::Sum, Element::U32),
        (Op::Max, Element::I64),
        (Op::Replace, Element::ComplexF128),
        (Op::NoOp, Element::U16),
        (Op::MinLoc, Element::PairI16I32),
        (Op::NoOp, Element::PairI16I32),
        (Op::MaxLoc, Element::PairI64I32),
    ];
    select(legal.to_vec()).prop_flat_map(|(op, element)| {
        (Just(Reduction::new(op, Some(element)).unwrap()), [(); 3].map(|()| disjoint(element)))
    })
}

proptest! {
    #[test]
    fn a_copy_moves_its_range_and_nothing_else(
        (_, [to, from, _]) in reductions(), skip in [0..200usize, 0..200], len in 0..9000usize,
    ) {
        let (mut to, mut from) = (Side::new(&to, skip[0], len, 3), Side::new(&from, skip[1], len, 5));
        let expected = to.holding(&from.data());
        // SAFETY: both sides have the range.
        unsafe { cpu::copy(to.cursor(), from.cursor(), len) };
        prop_assert!(to.memory == expected);
    }

    #[test]
    fn an_accumulate_equals_one_on_the_packed_data(
        (reduction, types) in reductions(), skip in 0..30usize, len in 0..9000usize, fetch: bool, edge: Index,
    ) {
        let (position, len) = (skip * reduction.unit(), len - len % reduction.unit());
        let [mut target, mut origin, mut result] = [0, 1, 2].map(|i| Side::new(&types[i], position, len, 2 * i + 3));
        let (locks, old) = (RangeLocks::default(), target.data());
        let mut new = old.clone();
        // SAFETY: both vectors have `len` bytes.
        unsafe {
            cpu::accumulate_contiguous(new.as_mut_ptr(), 0, &locks, origin.data().as_ptr(), None, len, reduction);
        }
        let expected = (target.holding(&new), result.holding(if fetch { &old } else { &[] }));

        // A granule ends somewhere in the target.
        let owner_zero = target.memory.as_ptr().wrapping_sub(GRANULE - edge.index(target.memory.len()) % GRANULE);
        let guarded = Guarded { cursor: target.cursor(), owner_zero, locks: &locks };
        // SAFETY: all sides have the range.
        unsafe { cpu::accumulate(guarded, origin.cursor(), fetch.then(|| result.cursor()), len, reduction) };
        prop_assert!((target.memory, result.memory) == expected);
    }
}

#[test]
fn contiguous_copies_of_every_small_size_may_overlap() {
    for (len, to) in (0..140).flat_map(|len| [0, 7, 9, 150].map(|to| (len, to))) {
        let mut memory: Vec<u8> = (0..300).map(|i| i as u8).collect();
        let mut expected = memory.clone();
        expected.copy_within(8..8 + len, to);
        let start = memory.as_mut_ptr();
        // SAFETY: both ranges lie in `memory`.
        unsafe { cpu::copy_contiguous(start.add(to), start.add(8), len) };
        assert_eq!(memory, expected, "{len} bytes to {to}");
    }
}

#[test]
fn a_null_base_takes_absolute_addresses() {
    let mut values = [1u32, 2, 3];
    let address = values.as_mut_ptr().expose_provenance() as isize;
    let layout = Layout::of(Element::U32).repeat(2, 8).unwrap().shifted(address).unwrap();
    let bottom = Buffer { base: std::ptr::null_mut(), count: 1, layout: &layout };
    // SAFETY: the layout covers the first and last of `values`.
    unsafe { cpu::copy(bottom.at(0), Buffer::bytes([7u32, 9].as_ptr().cast(), 8).at(0), 8) };
    assert_eq!(values, [7, 2, 9]);
}

#[test]
fn compare_and_swap_compares_every_byte_and_may_fetch_into_its_operand() {
    let locks = RangeLocks::default();
    for (len, equal) in [1, 2, 4, 8, 16].into_iter().flat_map(|len| [(len, true), (len, false)]) {
        let (mut target, origin, mut compare) = ([5u8; 17], [6u8; 16], [5u8; 16]);
        compare[len - 1] += u8::from(!equal);
        let both = compare.as_mut_ptr();
        // SAFETY: each array has `len` bytes.
        unsafe {
            cpu::compare_and_swap(target.as_mut_ptr(), 0, &locks, origin.as_ptr(), both, both, len)
        };
        assert_eq!(compare, [5; 16]);
        assert_eq!(target, std::array::from_fn(|i| if equal && i < len { 6 } else { 5 }));
    }
}

/// With the second granule's lock held, an accumulate must update exactly the elements that start in the
/// first, and wait for the rest.
#[test]
fn an_element_waits_for_the_lock_of_its_first_byte() {
    let word = Layout::of(Element::U64);
    let sum = Reduction::new(Op::Sum, Some(Element::U64)).unwrap();
    for (stride, contiguous_call) in [(8, true), (8, false), (16, false)] {
        let (locks, finished) = (RangeLocks::default(), AtomicBool::new(false));
        let (mut memory, mut old) = ([0u64; 80], [9u64; 40]);
        let [start, old_start] =
            [memory.as_mut_ptr(), old.as_mut_ptr()].map(|p| p.expose_provenance());
        // The element with index 20 straddles the edge.
        let offset = GRANULE - 20 * stride - 3;
        let value = |index: usize| {
            let _first_granule = locks.lock(0);
            // SAFETY: it lies in `memory`, and this thread holds the locks of both granules.
            unsafe { std::ptr::with_exposed_provenance::<u64>(start + index * stride).read() }
        };
        let guard = locks.lock(GRANULE);
        thread::scope(|scope| {
            scope.spawn(|| {
                let [base, old] =
                    [start, old_start].map(std::ptr::with_exposed_provenance_mut::<u8>);
                let (ones, layout) = ([1u64; 40], word.resized(stride as isize));
                let (ones, cursor) =
                    (ones.as_ptr().cast(), Buffer { base, count: 40, layout: &layout }.at(0));
                let target =
                    Guarded { cursor, owner_zero: base.wrapping_sub(offset), locks: &locks };
                // SAFETY: all sides have 40 elements.
                unsafe {
                    if contiguous_call {
                        cpu::accumulate_contiguous(
                            base,
                            offset,
                            &locks,
                            ones,
                            NonNull::new(old),
                            320,
                            sum,
                        );
                    } else {
                        let [ones, old] = [ones, old].map(|start| Buffer::bytes(start, 320).at(0));
                        cpu::accumulate(target, ones, Some(old), 320, sum);
                    }
                }
                finished.store(true, Ordering::SeqCst);
            });
            let reached = (0..20_000).any(|_| {
                thread::sleep(Duration::from_millis(1));
                value(20) == 1
            });
            let (next, finished) = (value(21), finished.load(Ordering::SeqCst));
            drop(guard);
            assert_eq!((reached, next, finished), (true, 0, false));
        });
        assert_eq!((memory.iter().sum::<u64>(), old), (40, [0; 40]));
    }
}

#[test]
fn long_copies_may_overlap_too() {
    const LEN: usize = 300_001;
    let before: Vec<u8> = (0..2 * LEN).map(|index| (index % 251) as u8).collect();
    for (to, from) in [(0, 1), (1, 0), (LEN - 1, 0), (LEN, 0), (0, LEN)] {
        let (mut found, mut expected) = (before.clone(), before.clone());
        expected.copy_within(from..from + LEN, to);
        let start = found.as_mut_ptr();
        // SAFETY: both ranges lie in `found`.
        unsafe { cpu::copy_contiguous(start.add(to), start.add(from), LEN) };
        assert!(found == expected, "from {from} to {to}");
    }
}
