//! From the arguments of an operation to the engine's values.

use std::{ffi::c_int, fmt::Display, time::Instant};

use osc_rdma::{
    Call, CallOptions, Invocation, Target,
    layout::{Buffer, Layout},
    reduce::{Element, Op},
};
use rsrdma_abi::{self as mpi, Aint, Datatype};

use crate::{
    datatype::{self, Uncached},
    fault::Fault,
    window::Window,
};

/// A rank as the engine takes it. A negative one wraps, and the engine's error shows it as it was given.
#[inline(always)]
pub fn peer(rank: c_int) -> usize {
    rank as usize
}

/// The place that the program has named for an answer.
#[inline]
pub fn answer_at<T>(pointer: Option<&mut T>) -> Result<&mut T, Fault> {
    pointer.ok_or_else(|| Fault::new(|mpi| mpi.err_arg, "the place for the answer is NULL"))
}

/// The slow path: translates the handles of any call, and says what is wrong with them.
#[derive(Clone, Copy)]
pub struct AnyHandles<'a> {
    pub target: Target<'a>,
    window: &'a Window,
    /// The target's, which the buffers mostly share.
    datatype: Datatype,
    uncached: &'a Uncached,
    /// When the analysis of a new target datatype began, if a layer wants to know.
    new_since: Option<Instant>,
}

/// # Safety
/// Each `datatype` must be null, or a datatype that outlives `'a`.
impl<'a> AnyHandles<'a> {
    #[inline]
    pub unsafe fn new(
        window: &'a Window,
        uncached: &'a Uncached,
        (rank, displacement, count, datatype): (
            c_int,
            Aint,
            impl Copy + Display + TryInto<usize>,
            Datatype,
        ),
    ) -> Result<Self, Fault> {
        let new_since =
            (window.layers.see_operations() && !datatype::is_known(datatype)).then(Instant::now);
        // SAFETY: the caller's promise.
        let layout = unsafe { layout(datatype, uncached) }?;
        let target = Target { rank: peer(rank), displacement, count: elements(count)?, layout };
        Ok(Self { target, window, datatype, uncached, new_since })
    }

    #[inline]
    pub unsafe fn buffer(
        self,
        base: *mut u8,
        count: impl Copy + Display + TryInto<usize>,
        datatype: Datatype,
    ) -> Result<Buffer<'a>, Fault> {
        let layout = match datatype == self.datatype {
            true => self.target.layout,
            // SAFETY: the caller's promise.
            false => unsafe { layout(datatype, self.uncached) }?,
        };
        not_null(Buffer { base, count: elements(count)?, layout })
    }

    #[inline]
    pub(super) fn element(self, base: *mut u8) -> Result<Buffer<'a>, Fault> {
        let derived =
            || Fault::new(|mpi| mpi.err_type, "the datatype must be one predefined element");
        not_null(one_element(base, self.target.layout).ok_or_else(derived)?)
    }

    #[inline]
    pub(super) fn address<T>(self, base: *const T) -> Result<*mut u8, Fault> {
        Ok(not_null(Buffer { base: base.cast_mut().cast(), count: 1, layout: self.target.layout })?
            .base)
    }

    #[inline]
    pub(super) fn op(self, handle: mpi::Op, fetches: bool) -> Result<Op, Fault> {
        operation(handle, fetches)
    }

    /// Starts the operation, for the function of this name.
    #[inline]
    pub unsafe fn issue(
        self,
        name: &'static str,
        call: Call<'_>,
        options: CallOptions,
    ) -> Result<(), Fault> {
        let Self { window, target, new_since, .. } = self;
        // SAFETY: MPI has the program keep its buffers until the operation is complete.
        Ok(unsafe {
            match window.layers.see_operations() {
                false => window.engine.issue(call, target, options),
                true => window.through_layers(|window| {
                    let analysis = new_since.map(|since| since.elapsed());
                    window.issue(Invocation { name, analysis }, call, target, options)
                }),
            }
        }?)
    }
}

/// The fast path: the call's handles have been seen before, and each buffer has the count and datatype of the
/// target. For any other call it gives `None`.
#[derive(Clone, Copy)]
pub(super) struct KnownHandles<'a, C> {
    pub target: Target<'a>,
    count: C,
    datatype: Datatype,
}

impl<'a, C: Copy + PartialEq + TryInto<usize>> KnownHandles<'a, C> {
    /// # Safety
    /// As for [`AnyHandles::new`].
    #[inline(always)]
    pub unsafe fn new(
        rank: c_int,
        displacement: Aint,
        count: C,
        datatype: Datatype,
    ) -> Option<Self> {
        // SAFETY: the caller's promise.
        let layout = unsafe { datatype::known_layout(datatype) }?;
        let target =
            Target { rank: peer(rank), displacement, count: count.try_into().ok()?, layout };
        Some(Self { target, count, datatype })
    }

    #[inline]
    pub fn buffer(self, base: *mut u8, count: C, datatype: Datatype) -> Option<Buffer<'a>> {
        let (Target { count: instances, layout, .. }, base) = (self.target, self.address(base)?);
        ((count, datatype) == (self.count, self.datatype)).then_some(Buffer {
            base,
            count: instances,
            layout,
        })
    }

    #[inline]
    pub fn element(self, base: *mut u8) -> Option<Buffer<'a>> {
        one_element(self.address(base)?, self.target.layout)
    }

    #[inline]
    pub fn address<T>(self, base: *const T) -> Option<*mut u8> {
        (!base.is_null()).then(|| base.cast_mut().cast())
    }

    #[inline]
    pub fn op(self, handle: mpi::Op, fetches: bool) -> Option<Op> {
        datatype::known_op(handle).filter(|&op| fetches || op != Op::NoOp)
    }
}

#[inline]
pub unsafe fn layout(handle: Datatype, uncached: &Uncached) -> Result<&Layout, Fault> {
    // SAFETY: the caller's promise.
    unsafe { datatype::layout(handle, uncached) }
        .map_err(|error| Fault::new(|mpi| mpi.err_type, error))
}

#[inline]
pub fn elements(count: impl Copy + Display + TryInto<usize>) -> Result<usize, Fault> {
    #[cold]
    fn negative(count: impl Display) -> Fault {
        Fault::new(|mpi| mpi.err_count, format_args!("the count {count} is negative"))
    }
    count.try_into().map_err(|_| negative(count))
}

/// `MPI_BOTTOM` is null too, but its datatype has addresses for displacements.
#[inline]
fn not_null(buffer: Buffer<'_>) -> Result<Buffer<'_>, Fault> {
    let has_data_at_null =
        || buffer.layout.footprint(buffer.count).is_some_and(|all| all.len > 0 && all.low == 0);
    if buffer.base.is_null() && has_data_at_null() {
        return Err(Fault::new(|mpi| mpi.err_buffer, "a buffer is NULL"));
    }
    Ok(buffer)
}

/// The operation of a call that `fetches`, or does not.
#[inline]
pub fn operation(handle: mpi::Op, fetches: bool) -> Result<Op, Fault> {
    match datatype::op(handle) {
        Some(Op::NoOp) if !fetches => {
            Err(Fault::new(|mpi| mpi.err_op, "MPI_NO_OP is only for the calls that fetch"))
        }
        Some(op) => Ok(op),
        None => Err(Fault::new(|mpi| mpi.err_op, "the operation is not a predefined one")),
    }
}

#[inline]
fn one_element(base: *mut u8, layout: &Layout) -> Option<Buffer<'_>> {
    (layout.element().map(Element::size) == Some(layout.size())).then_some(Buffer {
        base,
        count: 1,
        layout,
    })
}
