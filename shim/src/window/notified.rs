//! The operations of `include/rsrdma.h` that raise a counter at their target.

#![allow(clippy::too_many_arguments, reason = "these are MPI's arguments")]

use std::ffi::{c_int, c_void};

use osc_rdma::{Call, CallOptions, Target, reduce};

use super::{
    counters::index,
    extension::{extend, place},
    operations::{General, operation},
};
use crate::{
    datatype::Uncached,
    fault::Fault,
    ompi::{
        library,
        mpi::{self, Aint, Count, Datatype, Op, Request, Win},
    },
    request,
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

/// `struct rsrdma_operation_` of the header. What its kind does not use may be anything.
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
        uncached: &'a Uncached,
    ) -> Result<Option<(Call<'a>, Target<'a>)>, Fault> {
        let op = (self.kind >= ACCUMULATE).then(|| operation(self.op)).transpose()?;
        if (self.kind, op) == (ACCUMULATE, Some(reduce::Op::NoOp)) {
            return Err(Fault::new(mpi::ERR_OP, "MPI_NO_OP is only for the calls that fetch"));
        }
        if self.rank == mpi::PROC_NULL {
            return Ok(None);
        }
        let TargetElements(displacement, count, datatype) = self.target;
        // SAFETY: here and below, the caller's promise.
        let handles =
            unsafe { General::new(uncached, (self.rank, displacement, count, datatype)) }?;
        // SAFETY: see above.
        let buffer =
            |Elements(base, count, datatype)| unsafe { handles.buffer(base, count, datatype) };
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
        Ok(Some((call, handles.target)))
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rsrdma_notified(notified: &Notified, win: Win) -> c_int {
    // SAFETY: the application keeps the rules of the operation.
    unsafe {
        extend(win, notified.name(false), |module| {
            if let Some((call, target)) = notified.translate(&Uncached::default())? {
                let notify = Some(index(notified.counter)?);
                module.window.issue(call, target, CallOptions { notify, ..Default::default() })?;
            }
            Ok(())
        })
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rsrdma_notified_with_request(
    notified: &Notified,
    win: Win,
    request: Option<&mut Request>,
) -> c_int {
    // SAFETY: the application keeps the rules of the operation.
    unsafe {
        extend(win, notified.name(true), |module| {
            let (request, uncached) = (place(request)?, Uncached::default());
            *request = library().finished_request();
            if let Some((call, target)) = notified.translate(&uncached)? {
                let notify = Some(index(notified.counter)?);
                let options = CallOptions { notify, is_request: true, on_device: None };
                module.window.issue(call, target, options)?;
                *request = request::watch(win, &module.window, target.rank)?;
            }
            Ok(())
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
        extend(win, name, |module| {
            module.window.check_passive(name)?;
            let uncached = Uncached::default();
            let Some((call, target)) = notified.translate(&uncached)? else { return Ok(()) };
            let counter = (notified.counter != NO_COUNTER).then(|| index(notified.counter));
            Ok(module.proxy()?.enqueue(stream, call, target, counter.transpose()?)?)
        })
    }
}
