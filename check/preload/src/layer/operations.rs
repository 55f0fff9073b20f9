//! Puts, gets, accumulates and indexed calls.

use std::{collections::BTreeMap, ops::Range};

use osc_rdma::{
    Call, IndexedCall, Indices, RowOperation, Target,
    layout::{Buffer, Layout},
    reduce::{Element, Op},
};
use rsrdma_check::{Atomic, Bytes, Epoch, Kind};
use rsrdma_check_layer::{Body, Operation, WindowId};
use smallvec::SmallVec;

use super::{bytes, fault_of_memory, is_on_host, misuse};
use crate::{
    cell::{Cell, Purpose},
    context::Context,
    peers::cells,
    rank::{self, Issue, Signal},
    sites,
    thread::Thread,
};

/// The longest atomic access that is taken for a flag or a counter, and so orders its readers after its writers.
const WORD_LEN: usize = 16;

fn atomic(layout: &Layout, op: Op, len: usize) -> Kind {
    let element = layout.element().filter(|&element| element != Element::Byte);
    // The blocks of padded pairs do not start with their elements.
    let alignment =
        element.filter(|element| element.size() == element.extent()).map_or(1, Element::size) as u8;
    Kind::Atomic(Atomic {
        element: element.map(Element::code),
        alignment,
        writes: op != Op::NoOp,
        is_word: len <= WORD_LEN,
    })
}

/// Whether two datatypes surely have different signatures. Bytes match anything, and pairs may match their members.
fn differ(one: &Layout, other: &Layout) -> bool {
    let is_pair = |element: Element| {
        (Element::PairI16I32.code()..=Element::PairF64F64.code()).contains(&element.code())
    };
    let plain = |layout: &Layout| {
        layout.element().filter(|&element| element.size() > 1 && !is_pair(element))
    };
    plain(one).zip(plain(other)).is_some_and(|(one, other)| one != other)
}

fn len_of(count: usize, layout: &Layout) -> usize {
    count.saturating_mul(layout.size())
}

/// What a call does at its target, to how many bytes, and its buffers with whether each is for the result.
fn describe<'a>(
    call: Call<'a>,
    target: Target<'a>,
) -> (Kind, usize, SmallVec<[(Buffer<'a>, bool); 3]>) {
    let (layout, all) = (target.layout, len_of(target.count, target.layout));
    let given = |origin: Buffer<'_>| len_of(origin.count, origin.layout).min(all);
    let one = |base: *const u8| Buffer { base: base.cast_mut(), count: 1, layout };
    let (kind, len, buffers): (_, _, &[_]) = match call {
        Call::Put { origin } => (Kind::Put, given(origin), &[(origin, false)]),
        Call::Get { result } => (Kind::Get, all, &[(result, true)]),
        Call::Accumulate { origin, op } => {
            (atomic(layout, op, given(origin)), given(origin), &[(origin, false)])
        }
        Call::GetAccumulate { result, op: op @ Op::NoOp, .. } => {
            (atomic(layout, op, all), all, &[(result, true)])
        }
        Call::GetAccumulate { origin, result, op } => {
            (atomic(layout, op, all), all, &[(origin, false), (result, true)])
        }
        Call::CompareSwap { origin, compare, result } => (
            atomic(layout, Op::Replace, all),
            all,
            &[(one(origin), false), (one(compare), false), (one(result), true)],
        ),
    };
    (kind, len, buffers.into())
}

/// What the engine would forgive, or crash on.
fn fault_of_buffers(
    thread: &Thread,
    buffers: &[(Bytes, bool)],
    is_thorough: bool,
) -> Option<String> {
    let fault_of = |(bytes, is_result): &(Bytes, bool)| {
        // One with gaps may be several variables.
        let Range { start, end } =
            if bytes.is_run() { bytes.bounds() } else { bytes.block_after(0)? };
        let fault = fault_of_memory(thread, start as usize, (end - start) as usize, is_thorough)?;
        Some(format!("the {} buffer {fault}", if *is_result { "result" } else { "origin" }))
    };
    buffers.iter().find_map(fault_of).or_else(|| {
        let ((result, is_result), origins) = buffers.split_last()?;
        let overlaps = *is_result
            && origins.iter().any(|(origin, _)| origin.meetings(result).next().is_some());
        overlaps.then(|| "the result buffer overlaps the origin buffer".into())
    })
}

pub fn issue(
    thread: &Thread,
    window: WindowId,
    Operation { name, call, target, options }: Operation<'_>,
    body: Body<'_>,
) {
    Context::update(|context| context.is_idle = true);
    let (site, (kind, len, given)) = (sites::of_call(name), describe(call, target));
    let begun = rank::with(|rank| {
        let state = rank.windows.get(&window)?;
        Some((*state.parts.get(target.rank)?, state.epoch(target.rank), rank.begin(thread)))
    });
    let Some((part, epoch, start)) = begun.flatten() else {
        body();
        return;
    };
    let bytes_of = |&(Buffer { base, count, layout }, is_result): &(Buffer<'_>, bool)| {
        Some((bytes::of(layout, count, len, base.addr() as u64)?, is_result))
    };
    let buffers: SmallVec<_> = given.iter().filter_map(bytes_of).collect();
    let has_other_type =
        len > 0 && !matches!(kind, Kind::Atomic(_)) && differ(given[0].0.layout, target.layout);
    let mismatch = has_other_type
        .then(|| "the origin's datatype and the target's have different elements".into());
    if let Some(fault) = fault_of_buffers(thread, &buffers, site.is_early).or(mismatch) {
        misuse(name, fault, None);
    }

    let address = part.base.wrapping_add((target.displacement as u64).wrapping_mul(part.unit));
    let bytes = bytes::of(target.layout, target.count, len, address);
    let is_word =
        matches!(kind, Kind::Atomic(Atomic { is_word: true, .. })) && epoch == Epoch::Passive;
    let word = bytes.as_ref().filter(|_| is_word).map(|bytes| Purpose::Word(bytes.bounds().start));
    let cell = |purpose| Cell::new(part.rank, window, purpose);
    let purposes = word
        .filter(|_| kind.writes())
        .into_iter()
        .chain(options.notify.map(|_| Purpose::Notifications));
    let (written, fetches): (SmallVec<[_; 2]>, _) =
        (purposes.map(cell).collect(), given.last().is_some_and(|last| last.1));
    let mut signal = Signal { stamp: None, reads: word.filter(|_| fetches).map(cell) };
    if !written.is_empty()
        && let Some((stamp, mut clock)) = rank::with(|rank| (rank.signal(), rank.release(thread)))
    {
        clock.learn(stamp);
        cells::release(&written, &clock);
        signal.stamp = Some(stamp);
    }
    if body() {
        let issue = Issue { window, target: target.rank, site, kind, bytes, buffers, signal };
        let number = rank::with(|rank| rank.issue(issue, &start));
        Context::update(|context| {
            context.operation = number.map(|number| ((window, target.rank), number))
        });
    }
}

/// The target of a row, and its offset there in bytes or in displacement units.
///
/// # Safety
/// The engine must have accepted the call, and its indices must be in host memory.
unsafe fn locate(indices: Indices, firsts: &[u64], position: usize) -> (usize, u64) {
    // SAFETY: the caller's promise.
    unsafe {
        match indices {
            Indices::Displaced { ranks, displacements } => (
                ranks.add(position).read_unaligned() as usize,
                displacements.add(position).read_unaligned() as u64,
            ),
            Indices::Global { indices, are_narrow, .. } => {
                let index = match are_narrow {
                    true => indices.cast::<i32>().add(position).read_unaligned().into(),
                    false => indices.cast::<i64>().add(position).read_unaligned(),
                };
                let row = if index < 0 {
                    firsts[firsts.len() - 1].wrapping_add_signed(index)
                } else {
                    index as u64
                };
                let rank = firsts.partition_point(|&first| first <= row) - 1;
                (rank, row - firsts[rank])
            }
        }
    }
}

/// An indexed call is one operation on each of its targets.
pub fn issue_rows(
    thread: &Thread,
    window: WindowId,
    name: &'static str,
    (call, firsts): (IndexedCall<'_>, &[u64]),
    body: Body<'_>,
) {
    Context::update(|context| context.is_idle = true);
    let IndexedCall { operation, origin, result, count, indices, width, layout, .. } = call;
    let (site, len) = (sites::of_call(name), len_of(width, layout));
    let begun =
        rank::with(|rank| Some((rank.windows.get(&window)?.parts.clone(), rank.begin(thread))))
            .flatten();
    let (true, Some((parts, start)), Some(row), 1..) =
        (body(), begun, bytes::of(layout, width, len, 0), count)
    else {
        return;
    };
    let arrays = match indices {
        Indices::Global { indices, .. } => [indices.addr(); 2],
        Indices::Displaced { ranks, displacements } => [ranks.addr(), displacements.addr()],
    };
    if !arrays.into_iter().all(is_on_host) {
        rank::with(|rank| rank.note_gap("indexed calls whose indices are in GPU memory"));
        return;
    }
    let (kind, arrays): (_, &[_]) = match operation {
        RowOperation::Put => (Kind::Put, &[(origin.addr(), false)]),
        RowOperation::Get => (Kind::Get, &[(result.addr(), true)]),
        RowOperation::Accumulate(op) => (atomic(layout, op, len), &[(origin.addr(), false)]),
        RowOperation::FetchAndOp(op @ Op::NoOp) => {
            (atomic(layout, op, len), &[(result.addr(), true)])
        }
        RowOperation::FetchAndOp(op) => {
            (atomic(layout, op, len), &[(origin.addr(), false), (result.addr(), true)])
        }
    };
    let stride = layout.extent() as u64 * width as u64;
    let blocks: Vec<_> =
        std::iter::successors(row.block_after(0), |block| row.block_after(block.end)).collect();
    let rows_at = |starts: &mut dyn Iterator<Item = u64>| {
        let shifted =
            |start| blocks.iter().map(move |block| start + block.start..start + block.end);
        Bytes::of_blocks(starts.flat_map(shifted).collect())
    };
    let mut by_target = BTreeMap::<_, Vec<_>>::new();
    for position in 0..count {
        // SAFETY: both have been found above.
        let (target, index) = unsafe { locate(indices, firsts, position) };
        by_target.entry(target).or_default().push((position as u64, index));
    }
    for (target, rows) in by_target {
        let unit =
            if matches!(indices, Indices::Global { .. }) { stride } else { parts[target].unit };
        let bytes = rows_at(&mut rows.iter().map(|(_, index)| parts[target].base + index * unit));
        let buffer = |&(array, is_result): &(usize, bool)| {
            Some((
                rows_at(&mut rows.iter().map(|(position, _)| array as u64 + position * stride))?,
                is_result,
            ))
        };
        let buffers = arrays.iter().filter_map(buffer).collect();
        let issue = Issue { window, target, site, kind, bytes, buffers, signal: Signal::default() };
        rank::with(|rank| rank.issue(issue, &start));
    }
}
