//! The operations of `include/rsrdma.h` that raise a counter at their target.

use std::ffi::{c_int, c_void};

use osc_rdma::{Call, CallOptions, reduce};
use rsrdma_abi::{Aint, Count, Datatype, Op, Request, Win};

use super::{
    counters::index,
    entry::{hand_out, serve, serve_other},
};
use crate::{
    calls::{AnyHandles, operation},
    datatype::Uncached,
    face::{library, program_abi},
    fault::Fault,
    request,
    window::Window,
};

const PUT: c_int = 0;
const GET: c_int = 1;
const ACCUMULATE: c_int = 2;
const NO_COUNTER: c_int = -1;

#[derive(Clone, Copy)]
#[repr(C)]
struct Elements(*mut u8, Count, Datatype);

#[derive(Clone, Copy)]
#[repr(C)]
struct TargetElements(Aint, Count, Datatype);

/// `struct rsrdma_operation_` of the header. What its kind does not use may be anything, and so may the
/// padding after a narrow handle.
#[derive(Clone, Copy)]
#[repr(C)]
struct Notified {
    kind: c_int,
    rank: c_int,
    counter: c_int,
    origin: Elements,
    result: Elements,
    target: TargetElements,
    op: Op,
}

impl Notified {
    fn name(&self, is_request: bool) -> &'static str {
        let names = match self.kind {
            PUT => ["RSRDMA_Put_notify", "RSRDMA_Rput_notify"],
            GET => ["RSRDMA_Get_notify", "RSRDMA_Rget_notify"],
            ACCUMULATE => ["RSRDMA_Accumulate_notify", "RSRDMA_Raccumulate_notify"],
            _ => ["RSRDMA_Get_accumulate_notify", "RSRDMA_Rget_accumulate_notify"],
        };
        names[usize::from(is_request)]
    }

    /// The call in the engine's terms, unless it is for `MPI_PROC_NULL`.
    ///
    /// # Safety
    /// The handles that it uses must be valid.
    #[inline]
    unsafe fn translate<'a>(
        &self,
        window: &'a Window,
        uncached: &'a Uncached,
    ) -> Result<Option<(Call<'a>, AnyHandles<'a>)>, Fault> {
        let abi = library().abi;
        let op = (self.kind >= ACCUMULATE)
            .then(|| operation(Op(abi.handle(self.op.0)), self.kind != ACCUMULATE));
        let (op, own) = (op.transpose()?, |datatype: Datatype| Datatype(abi.handle(datatype.0)));
        if self.rank < 0 && self.rank == program_abi().constants.proc_null {
            return Ok(None);
        }
        let TargetElements(displacement, count, datatype) = self.target;
        // SAFETY: here and below, the caller's promise.
        let handles = unsafe {
            AnyHandles::new(window, uncached, (self.rank, displacement, count, own(datatype)))
        }?;
        // SAFETY: see above.
        let buffer =
            |Elements(base, count, datatype)| unsafe { handles.buffer(base, count, own(datatype)) };
        let call = match (self.kind, op) {
            (PUT, _) => Call::Put { origin: buffer(self.origin)? },
            (_, None) => Call::Get { result: buffer(self.result)? },
            (ACCUMULATE, Some(op)) => Call::Accumulate { origin: buffer(self.origin)?, op },
            (_, Some(op)) => {
                let result = buffer(self.result)?;
                let origin = if op == reduce::Op::NoOp { result } else { buffer(self.origin)? };
                Call::GetAccumulate { origin, result, op }
            }
        };
        Ok(Some((call, handles)))
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rsrdma_notified(notified: &Notified, win: Win) -> c_int {
    // SAFETY: the application keeps the rules of the operation.
    unsafe {
        serve(win, notified.name(false), |window| {
            if let Some((call, handles)) = notified.translate(window, &Uncached::default())? {
                let notify = Some(index(notified.counter)?);
                handles.issue(
                    notified.name(false),
                    call,
                    CallOptions { notify, ..Default::default() },
                )?;
            }
            Ok(())
        })
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rsrdma_notified_with_request(
    notified: &Notified,
    win: Win,
    request: *mut Request,
) -> c_int {
    // SAFETY: the application keeps the rules of the operation.
    unsafe {
        serve(win, notified.name(true), |window| {
            hand_out(request, || {
                let uncached = Uncached::default();
                let Some((call, handles)) = notified.translate(window, &uncached)? else {
                    return request::finished();
                };
                let notify = Some(index(notified.counter)?);
                handles.issue(
                    notified.name(true),
                    call,
                    CallOptions { notify, is_request: true, on_device: None },
                )?;
                request::watch(window.handle, &window.engine, handles.target.rank)
            })
        })
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rsrdma_notified_on_stream(
    notified: &Notified,
    win: Win,
    stream: *mut c_void,
) -> c_int {
    let name = match notified.kind {
        PUT => "RSRDMA_Put_notify_on_stream",
        GET => "RSRDMA_Get_notify_on_stream",
        _ => "RSRDMA_Accumulate_notify_on_stream",
    };
    // SAFETY: the application keeps its buffer until the stream has passed the operation.
    unsafe {
        serve_other(win, name, false, |window| {
            window.engine.check_passive(name)?;
            let uncached = Uncached::default();
            let Some((call, handles)) = notified.translate(window, &uncached)? else {
                return Ok(());
            };
            let counter = (notified.counter != NO_COUNTER).then(|| index(notified.counter));
            Ok(window.proxy()?.enqueue(stream, call, handles.target, counter.transpose()?)?)
        })
    }
}
