//! The indexed calls of `include/rsrdma.h`.

use std::ffi::{c_int, c_void};

use osc_rdma::{IndexedCall, Indices, Invocation, RowOperation, reduce};
use rsrdma_abi::{Count, Datatype, Op, Win};

use super::entry::{serve, serve_other};
use crate::{
    calls::{elements, layout, operation},
    datatype::Uncached,
    face::library,
    fault::Fault,
};

const PUT: c_int = 0;
const GET: c_int = 1;
const ACCUMULATE: c_int = 2;

/// These flags are the Python package's.
const NARROW_INDICES: c_int = 1;
const MAY_COUNT_BACK: c_int = 2;

/// `struct rsrdma_indexed_` of the header. What its kind does not use may be anything, and so may the padding
/// after a narrow handle.
#[repr(C)]
struct Indexed {
    kind: c_int,
    flags: c_int,
    origin: *const u8,
    result: *mut u8,
    ranks: *const c_int,
    indices: *const u8,
    count: Count,
    width: Count,
    datatype: Datatype,
    op: Op,
}

impl Indexed {
    fn name(&self, is_on_stream: bool) -> &'static str {
        let names = match self.kind {
            PUT => ["RSRDMA_Put_indexed", "RSRDMA_Put_indexed_on_stream"],
            GET => ["RSRDMA_Get_indexed", "RSRDMA_Get_indexed_on_stream"],
            ACCUMULATE => ["RSRDMA_Accumulate_indexed", "RSRDMA_Accumulate_indexed_on_stream"],
            _ => ["RSRDMA_Fetch_and_op_indexed", "RSRDMA_Fetch_and_op_indexed_on_stream"],
        };
        names[usize::from(is_on_stream)]
    }

    /// The call in the engine's terms.
    ///
    /// # Safety
    /// The handles that it uses must be valid.
    unsafe fn translate<'a>(&self, uncached: &'a Uncached) -> Result<IndexedCall<'a>, Fault> {
        let (&Self { origin, result, ranks, indices, flags, .. }, abi) = (self, library().abi);
        let op = |fetches| operation(Op(abi.handle(self.op.0)), fetches);
        let operation = match self.kind {
            PUT => RowOperation::Put,
            GET => RowOperation::Get,
            ACCUMULATE => RowOperation::Accumulate(op(false)?),
            _ => RowOperation::FetchAndOp(op(true)?),
        };
        // SAFETY: the caller's promise.
        let layout = unsafe { layout(Datatype(abi.handle(self.datatype.0)), uncached) }?;
        let (count, width) = (elements(self.count)?, elements(self.width)?);
        let lacks_rows = match operation {
            RowOperation::Put | RowOperation::Accumulate(_) => origin.is_null(),
            RowOperation::Get | RowOperation::FetchAndOp(reduce::Op::NoOp) => result.is_null(),
            RowOperation::FetchAndOp(_) => origin.is_null() || result.is_null(),
        };
        if (lacks_rows || indices.is_null()) && ![count, width, layout.size()].contains(&0) {
            return Err(Fault::new(|mpi| mpi.err_buffer, "an array of rows or indices is NULL"));
        }
        let (are_narrow, may_count_back) =
            (flags & NARROW_INDICES != 0, flags & MAY_COUNT_BACK != 0);
        let indices = match ranks.is_null() {
            true => Indices::Global { indices, are_narrow, may_count_back },
            false => Indices::Displaced { ranks, displacements: indices.cast() },
        };
        Ok(IndexedCall {
            operation,
            origin,
            result,
            count,
            indices,
            width,
            layout,
            on_device: None,
        })
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rsrdma_indexed(indexed: &Indexed, win: Win) -> c_int {
    let name = indexed.name(false);
    // SAFETY: the application keeps the rules of the call.
    unsafe {
        serve(win, name, |window| {
            let (uncached, invocation) = (Uncached::default(), Invocation { name, analysis: None });
            let call = indexed.translate(&uncached)?;
            Ok(window.through_layers(|window| {
                window.issue_indexed(invocation, call, &mut |_, _, _| ())
            })?)
        })
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rsrdma_indexed_on_stream(
    indexed: &Indexed,
    win: Win,
    stream: *mut c_void,
) -> c_int {
    let name = indexed.name(true);
    // SAFETY: the application keeps its arrays until the stream has passed the call.
    unsafe {
        serve_other(win, name, false, |window| {
            window.engine.check_passive(name)?;
            let uncached = Uncached::default();
            let call = indexed.translate(&uncached)?;
            Ok(window.proxy()?.enqueue_indexed(stream, call)?)
        })
    }
}
