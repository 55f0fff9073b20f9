//! The decoders on any input, for `cargo fuzz` and for seeded tests. Each function panics at a fault.

use osc_rdma::{
    Hints, IndexedCall, Indices, Memory, RowOperation, Target, Window, cpu,
    layout::{Buffer, Join, Layout},
    reduce::{Element, Op},
};

use crate::{
    Calls, Job, Rank, Requests,
    sim::{Behavior, Simulation, Topology},
};

/// The bytes of a packet before its records.
pub const HEADER_LEN: usize = 12;

/// Decodes a description. If that works, the layout must survive the wire and keep to its footprint.
pub fn layout(description: &[u8]) {
    let Ok(layout) = Layout::decode(description) else { return };
    let twin = Layout::decode(layout.encode().unwrap()).unwrap();
    assert_eq!(twin.footprint(2), layout.footprint(2));
    let Some(all) = layout.footprint(2) else { return };
    let (position, len) = (all.len / 3, (all.len / 2).min(300));
    let runs = layout.blocks(2, position, len);
    let offsets: Vec<isize> =
        runs.flat_map(|(offset, len)| offset..offset + len as isize).collect();
    assert!(
        offsets.len() == len && offsets.iter().all(|offset| (all.low..all.high).contains(offset))
    );
    if all.high - all.low <= 1 << 12 {
        let mut memory: Vec<u8> = (all.low..all.high).map(|offset| offset as u8).collect();
        let (base, mut packed) =
            (memory.as_mut_ptr().wrapping_offset(all.low.wrapping_neg()), vec![0; len]);
        let from = Buffer { base, count: 2, layout: &twin }.at(position);
        // SAFETY: `memory` is the footprint, and the range lies within the data.
        unsafe { cpu::copy(Buffer::bytes(packed.as_mut_ptr(), len).at(0), from, len) };
        assert!(packed.into_iter().eq(offsets.into_iter().map(|offset| offset as u8)));
    }
}

/// Has a rank send itself every kind of access, while `mask` is exclusive-or'ed into the stream of its
/// requests and replies. So zeros leave the traffic sound, and a fuzzer needs no examples to start from.
/// Whatever comes of it, no byte outside the windows and the result buffer may change.
pub fn wire(mask: &[u8]) {
    let simulation = Simulation::seeded(Topology::FabricOnly, [Behavior::CALM; 2], 0);
    Job::new(&simulation, 1).configure(|_, config| config.helper_thread = false).run(|rank| {
        const GUARD: u64 = 0x6a6a_6a6a_6a6a_6a6a;
        const PART: usize = 32;
        // Guards alternate with a fixed window, two attached regions and the result buffer.
        let arena = rank.words(&[GUARD; 9 * PART]);
        let part = |index: usize| arena.span().slice((2 * index + 1) * 8 * PART, 8 * PART).unwrap();
        // SAFETY: the arena lives as long as the job.
        let (fixed, dynamic) = unsafe {
            let create =
                |memory| Window::new(&rank.engine, &rank.world(), memory, 1, Hints::default());
            let (fixed, dynamic) = (create(Memory::Given(part(0)))?, create(Memory::Dynamic)?);
            dynamic.attach(part(1))?;
            dynamic.attach(part(2))?;
            (fixed, dynamic)
        };
        fixed.passive().lock_all(true)?;
        dynamic.passive().lock_all(true)?;

        let mut mask = Vec::from(mask).into_iter();
        simulation.far.tamper(0, move |packet| {
            packet[HEADER_LEN..].iter_mut().zip(&mut mask).for_each(|(byte, flips)| *byte ^= flips);
        });
        let attached = part(1).start().expose_provenance() as isize;
        // An error is a fair answer to damaged traffic.
        let _ = issue(rank, &fixed, 0, 64, part(3).start());
        let _ = issue_indexed(rank, &fixed, part(3).start());
        let _ = issue(rank, &dynamic, attached, 16 * PART as isize, part(3).start());
        rank.poll_until(|| rank.engine.progress() == 0 && simulation.far.counts(0).pending == 0);
        assert!(arena.read().chunks(PART).step_by(2).all(|guard| guard == [GUARD; PART]));
        Ok(())
    });
}

/// One access of each kind from `start` on. The scattered ones have a second part `gap` bytes later.
fn issue(
    rank: &Rank,
    window: &Window,
    start: isize,
    gap: isize,
    result: *mut u8,
) -> osc_rdma::Result<()> {
    // A damaged reply would leave any other call waiting.
    let (window, word) = (Requests(window), Layout::of(Element::U64));
    let mut join = Join::default();
    join.push(8, 1, &word.repeat(2, 16)?)?;
    join.push(gap, 2, word)?;
    let scattered = join.finish(48)?;
    let (origin, result) =
        (rank.words(&[1; 8]).buffer(), Buffer { base: result, count: 8, layout: word });
    let target = |count, layout| Target { rank: 0, displacement: start, count, layout };
    let one = Buffer { count: 1, ..origin };
    // SAFETY: the buffers have eight words, and live as long as the job.
    unsafe {
        window.put(one, target(1, word))?;
        window.get(result, target(2, &scattered))?;
        window.compare_and_swap(origin.base, origin.base, result.base, target(1, word))?;
        window.get_accumulate(origin, result, target(2, &scattered), Op::Sum)?;
        window.accumulate_notify(one, target(1, word), Op::Max, 5)
    }
}

/// An indexed call that fetches, and is short enough to wait for no credit.
fn issue_indexed(rank: &Rank, window: &Window, result: *mut u8) -> osc_rdma::Result<()> {
    let (indices, origin) =
        (rank.words(&[15, 0, 15]).span().start(), rank.words(&[1; 6]).span().start());
    let call = IndexedCall {
        operation: RowOperation::FetchAndOp(Op::Sum),
        origin,
        result,
        count: 3,
        indices: Indices::Global { indices, are_narrow: false, may_count_back: false },
        width: 2,
        layout: Layout::of(Element::U64),
        on_device: None,
    };
    // SAFETY: the arrays have three rows, and live as long as the job.
    unsafe { window.issue_indexed(call, &mut |_, _, _| ()) }
}
