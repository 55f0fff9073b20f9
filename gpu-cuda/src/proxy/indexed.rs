//! Indexed calls in the application's streams.
//!
//! Where kernels reach every row and may take them in any order, one checks the indices, a second applies the rows,
//! and a third ends the call. Any other call is the proxy's, which reads the indices when the stream gets there.

use std::{
    ffi::c_void,
    ptr,
    sync::atomic::{AtomicU32, Ordering::Relaxed},
};

use osc_rdma::{
    IndexedCall, Indices, Result, RowOperation, Window,
    layout::Layout,
    memory::{Action, CheckedRows, OnDevice, Operand},
    reduce::Op,
};

use super::{
    DeviceHandle, Proxy,
    on_stream::{Flush, Turn},
    stream_call::Deferred,
};
use crate::{
    kernels::{Grid, Kernel, WARP},
    piece::{self, Arithmetic, Piece},
    sync::lock,
};

/// So many fit a kernel's arguments.
const MAX_RANKS: usize = 32;

/// `rows` of `kernel/kernels.cu`.
#[repr(C)]
struct Rows {
    first: Piece,
    handle: DeviceHandle,
    indices: usize,
    count: u32,
    number: u32,
    are_narrow: u32,
    may_count_back: u32,
    bases: [usize; MAX_RANKS],
    firsts: [u64; MAX_RANKS + 1],
}

impl Proxy {
    /// Gives an indexed call its turn in a stream of this thread's context.
    ///
    /// # Safety
    /// Its arrays must be valid until the stream has passed it, and `stream` be a stream.
    pub unsafe fn enqueue_indexed(&self, stream: *mut c_void, call: IndexedCall<'_>) -> Result<()> {
        let Some(checked) = self.window().check_rows(&call)? else { return Ok(()) };
        let turn = self.turn(stream)?;
        let arrays = [
            checked.action.writes().then_some(call.origin),
            checked.action.fetches().then_some(call.result.cast_const()),
        ];
        let lists = match call.indices {
            Indices::Global { indices, .. } => [Some(indices), None],
            Indices::Displaced { ranks, displacements } => {
                [Some(displacements.cast()), Some(ranks.cast())]
            }
        };
        let (mut are_on_device, mut are_within_reach) = ([false; 4], true);
        for (array, is_on_device) in arrays.into_iter().chain(lists).zip(&mut are_on_device) {
            let Some(start) = array else { continue };
            *is_on_device = turn.is_on_device(start)?;
            are_within_reach &= *is_on_device && self.is_within_reach(start);
        }
        if are_within_reach && let Some(rows) = self.for_kernels(&turn, &call, &checked)? {
            let units = rows.count * rows.first.units();
            turn.launch(Kernel::StreamCheckRows, Grid::covering(rows.count), &rows, &[])?;
            turn.launch(Kernel::StreamApplyRows, Grid::covering(units), &rows, &[])?;
            return turn.launch_last(Kernel::StreamEndRows, Grid::one_block(WARP), &rows, []);
        }
        let [origin, result, lists @ ..] = are_on_device;
        let on_device = Some((OnDevice { origin, result, compare: false }, lists));
        let call = KeptRows {
            layout: call.layout.clone(),
            call: IndexedCall { layout: Layout::bytes(), on_device, ..call },
        };
        // The stream's next operation may be applied directly, and must not overtake these.
        turn.hand_over(call, None, Some(Flush::Remote))
    }

    /// The call as the kernels take it, if they do.
    fn for_kernels(
        &self,
        turn: &Turn<'_>,
        call: &IndexedCall<'_>,
        checked @ &CheckedRows { action, stride, .. }: &CheckedRows<'_>,
    ) -> Result<Option<Rows>> {
        static CALLS: AtomicU32 = AtomicU32::new(0);
        let (window, ranks) = (self.window(), self.window().rank_and_size().1);
        let Indices::Global { indices, are_narrow, may_count_back } = call.indices else {
            return Ok(None);
        };
        // Of a row that is replaced twice, the last value has to stay.
        let needs_order = matches!(
            call.operation,
            RowOperation::Put
                | RowOperation::Accumulate(Op::Replace)
                | RowOperation::FetchAndOp(Op::Replace)
        );
        let is_dense = checked.can_join && checked.footprint.len == stride;
        if needs_order || !is_dense || ranks > MAX_RANKS || call.count * stride > i32::MAX as usize
        {
            return Ok(None);
        }
        let (mut bases, mut firsts) = ([0; MAX_RANKS], [0; MAX_RANKS + 1]);
        firsts[..=ranks].copy_from_slice(&window.first_rows(stride));
        for rank in (0..ranks).filter(|&rank| firsts[rank] < firsts[rank + 1]) {
            let target = lock(&self.direct).target(window, rank)?;
            if !target.is_direct() || action != Action::Get && !target.takes_atomics() {
                return Ok(None);
            }
            bases[rank] = target.base;
        }
        // This address is as badly aligned as any rank's.
        let any_row =
            Operand::Run(ptr::without_provenance_mut(bases.iter().fold(0, |all, one| all | one)));
        let mut pieces = Vec::new();
        let cut = Arithmetic::of(action)
            .filter(|_| action == Action::Get || piece::is_atomic(action, any_row, stride))
            .and_then(|how| Piece::cut(checked.operation(0), how, any_row, &mut pieces, |_| None));
        let (Some(()), &[first]) = (cut, &pieces[..]) else { return Ok(None) };
        Ok(Some(Rows {
            first,
            handle: turn.handle,
            indices: indices.addr(),
            count: call.count as u32,
            number: CALLS.fetch_add(1, Relaxed),
            are_narrow: are_narrow.into(),
            may_count_back: may_count_back.into(),
            bases,
            firsts,
        }))
    }
}

/// An indexed call that outlives its datatype.
struct KeptRows {
    call: IndexedCall<'static>,
    layout: Layout,
}

// SAFETY: the application lends the arrays to whichever thread makes the call.
unsafe impl Send for KeptRows {}
// SAFETY: as for `Send`.
unsafe impl Sync for KeptRows {}

impl Deferred for KeptRows {
    fn len(&self) -> usize {
        self.call.count * self.call.width * self.layout.size()
    }

    unsafe fn issue(&self, window: &Window, _: Option<*mut u8>) -> Result<()> {
        let call = IndexedCall { layout: &self.layout, ..self.call };
        // SAFETY: the caller's promise.
        unsafe { window.issue_indexed(call, &mut |_, _, _| ()) }
    }
}
