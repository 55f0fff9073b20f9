//! Making windows.

use std::{
    ffi::CString,
    marker::PhantomData,
    panic::Location,
    ptr::{self, NonNull},
};

use bytemuck::Pod;
use mpi::{environment::Universe, traits::Communicator};
use mpi_sys::MPI_Aint;

use super::{
    AccumulateOrdering, Handle, Window,
    counters::Counters,
    flavor::{Allocated, Created, Flavor, Shared},
    hints::Hints,
    plan::Plan,
    sets::Sets,
};
use crate::{
    Rejected, Result,
    sys::{self, call},
};

/// Makes windows over a communicator.
///
/// The methods that return a window are collective. Lengths may differ between ranks; the element
/// type, the flavor and the hints may not, and if they do every rank gets [`Disagreement`](crate::ErrorKind::Disagreement).
///
/// ```no_run
/// # use rsrdma::*;
/// let mpi = rsrdma::initialize()?;
/// let window = WindowBuilder::new(&mpi, &mpi.world()).no_locks().alignment(64).allocate::<f32>(1000)?;
/// # Ok::<(), Error>(())
/// ```
///
/// Elements must take up memory:
///
/// ```compile_fail,E0080
/// # let mpi = rsrdma::initialize().unwrap();
/// rsrdma::WindowBuilder::new(&mpi, &mpi.world()).allocate::<()>(1);
/// ```
#[derive(Clone, Copy)]
#[must_use]
pub struct WindowBuilder<'mpi, 'comm> {
    communicator: &'comm dyn Communicator,
    pub(crate) hints: Hints,
    made_at: &'static Location<'static>,
    _mpi: PhantomData<&'mpi Universe>,
}

impl<'mpi, 'comm> WindowBuilder<'mpi, 'comm> {
    /// Starts with no hints. The universe may be this crate's or rsmpi's. A window borrows it, but not
    /// the communicator. It is named after the caller's file and line, for profiles and messages.
    #[track_caller]
    pub fn new(_: &'mpi Universe, communicator: &'comm impl Communicator) -> Self {
        // SAFETY: MPI runs while the universe lives.
        unsafe { Self::assume_initialized(communicator) }
    }

    /// Like [`new`](Self::new), for a library whose host program started MPI.
    ///
    /// # Safety
    /// MPI must be initialised, and not be finalised while a window or layout made from this lives.
    #[track_caller]
    pub unsafe fn assume_initialized(communicator: &'comm impl Communicator) -> Self {
        Self { communicator, hints: Hints::DEFAULT, made_at: Location::caller(), _mpi: PhantomData }
    }

    /// Gives each rank `count` counters, up to 128, for [notified access](crate::Epoch::put_notify).
    pub fn counters(mut self, count: usize) -> Self {
        self.hints.counters = count;
        self
    }

    /// Forbids passive epochs, which then fail with [`NoLocks`](crate::ErrorKind::NoLocks). In return, [`Window::local`]
    /// needs no lock and costs nothing.
    pub fn no_locks(mut self) -> Self {
        self.hints.no_locks = true;
        self
    }

    /// Lets MPI reorder accumulate calls, other than as `ordering` says.
    pub fn accumulate_ordering(mut self, ordering: AccumulateOrdering) -> Self {
        self.hints.ordering = ordering;
        self
    }

    /// Aligns each allocated or shared part to `bytes`, a power of two up to 4096.
    pub fn alignment(mut self, bytes: usize) -> Self {
        self.hints.alignment = bytes;
        self
    }

    /// Lets each rank of a dynamic window have `count` regions attached at once, rather than 1024. Each
    /// takes 32 bytes in advance. The MPI library may have a lower limit of its own.
    pub fn max_regions(mut self, count: u32) -> Self {
        self.hints.max_regions = count;
        self
    }

    /// Sets MPI's hint `accumulate_ops=same_op`.
    ///
    /// # Safety
    /// Concurrent accumulate calls to one element must all use one operation, and `NoOp` counts as one.
    pub unsafe fn same_op(mut self) -> Self {
        self.hints.same_op = true;
        self
    }

    /// Sets Open MPI's hint `acc_single_intrinsic`, which lets a network card do the atomics.
    ///
    /// # Safety
    /// Every accumulate call on the window must be of a single element.
    pub unsafe fn single_intrinsic(mut self) -> Self {
        self.hints.single_intrinsic = true;
        self
    }

    /// Makes a window in which this rank has `len` zeroed elements.
    ///
    /// ```
    /// # fn demo(builder: rsrdma::WindowBuilder) -> rsrdma::Result<()> {
    /// let mut window = builder.allocate::<[f32; 3]>(100)?;
    /// assert_eq!(window.local(|part| part[99])?, [0.0; 3]);
    /// # Ok(()) }
    /// ```
    pub fn allocate<T: Pod>(self, len: usize) -> Result<Window<'mpi, T>> {
        let (handle, part) =
            self.agree::<T, Allocated>(len)?.allocate(|bytes, info, comm, base, raw| {
                // SAFETY: the handles are live, and the pointers are to be written.
                unsafe { call!(MPI_Win_allocate(bytes, 1, info, comm, base, raw)) }
            })?;
        self.finish(handle, part, ())
    }

    /// Like [`allocate`](Self::allocate), in the memory of `stream`'s GPU. It needs this project's engine.
    ///
    /// Operations on it take cudarc's views as buffers too. Each first waits for the work on its view's stream.
    #[cfg(feature = "cuda")]
    pub fn allocate_on_gpu<T: Pod>(
        mut self,
        stream: &std::sync::Arc<cudarc::driver::CudaStream>,
        len: usize,
    ) -> Result<Window<'mpi, T, super::flavor::Device>> {
        self.hints.on_gpu = true;
        let plan = self.agree::<T, super::flavor::Device>(len)?;
        let (mut handle, part) = plan.allocate(|bytes, info, comm, base, raw| {
            // The other ranks are inside the collective call, which this one must make too.
            sys::or_abort(stream.context().bind_to_thread().map_err(crate::data::gpu::gpu_error));
            // SAFETY: the handles are live, and the pointers are to be written.
            unsafe { call!(MPI_Win_allocate(bytes, 1, info, comm, base, raw)) }
        })?;
        if handle.engine.is_none() {
            return Err(crate::ErrorKind::Gpu(
                "only rsrdma's engine allocates a window there".into(),
            )
            .into());
        }
        handle.is_on_gpu = true;
        self.finish(handle, part, stream.clone())
    }

    /// Like [`allocate`](Self::allocate), but every rank maps every part, for [`Window::freeze`] and
    /// [`Epoch::part`](crate::Epoch::part). All ranks must be on one host.
    ///
    /// ```
    /// # use rsrdma::{*, mpi::traits::Communicator};
    /// # fn demo(mpi: &Universe) -> Result<()> {
    /// // One copy of a table for each host.
    /// let host = mpi.world().split_shared(0);
    /// let len = if host.rank() == 0 { 1 << 20 } else { 0 };
    /// let mut table = WindowBuilder::new(mpi, &host).allocate_shared::<f64>(len)?;
    /// table.local(|part| part.fill(2.0))?;
    /// table.freeze(|parts| assert_eq!(parts[0][12345], 2.0));
    /// # Ok(()) }
    /// ```
    pub fn allocate_shared<T: Pod>(self, len: usize) -> Result<Window<'mpi, T, Shared>> {
        let plan = self.agree::<T, Shared>(len)?;
        plan.check_one_host()?;
        let (handle, part) = plan.allocate(|bytes, info, comm, base, raw| {
            // SAFETY: the handles are live, and the pointers are to be written.
            unsafe { call!(MPI_Win_allocate_shared(bytes, 1, info, comm, base, raw)) }
        })?;
        let starts = (0..).zip(handle.extents()).map(|(rank, extent)| {
            if extent.len == 0 {
                return NonNull::dangling().as_ptr();
            }
            let (mut bytes, mut unit, mut base) = (0, 0, ptr::null_mut::<T>());
            let to = (&raw mut base).cast();
            // SAFETY: the window is live and shared, and has this rank.
            sys::or_abort(unsafe {
                call!(MPI_Win_shared_query(handle.raw, rank, &mut bytes, &mut unit, to))
            });
            base.wrapping_byte_add(extent.start as usize)
        });
        let starts = starts.collect();
        self.finish(handle, part, starts)
    }

    /// Makes a window over `memory`, which [`Window::into_vec`] gives back. Nothing is copied.
    ///
    /// ```
    /// # fn demo(builder: rsrdma::WindowBuilder) -> rsrdma::Result<()> {
    /// let mut window = builder.create(vec![1, 2, 3])?;
    /// window.fence(|epoch| epoch.accumulate(&10, 0, 2, rsrdma::op::Sum))?;
    /// let numbers: Vec<i32> = window.into_vec();
    /// # Ok(()) }
    /// ```
    pub fn create<T: Pod>(
        self,
        mut memory: Vec<T>,
    ) -> Result<Window<'mpi, T, Created>, Rejected<T>> {
        let part = ptr::slice_from_raw_parts_mut(memory.as_mut_ptr(), memory.len());
        // SAFETY: the window keeps the vector, untouched, until it has been freed.
        match unsafe { self.create_at(part) } {
            Ok(window) => Ok(Window { state: memory, ..window }),
            Err(error) => Err(Rejected { error, memory }),
        }
    }

    /// Makes a window over borrowed `memory`, lends it to `body`, and frees it. Nothing is copied.
    ///
    /// The job is aborted if `body` swaps the window for another.
    ///
    /// ```
    /// # fn demo(builder: rsrdma::WindowBuilder, field: &mut [f64]) -> rsrdma::Result<()> {
    /// builder.create_scoped(&mut field[..8], |window| window.fence(|epoch| epoch.put(&1.0, 0, 7)))
    /// # }
    /// ```
    pub fn create_scoped<T: Pod, R>(
        self,
        memory: &mut [T],
        body: impl FnOnce(&mut Window<'mpi, T, Created>) -> Result<R>,
    ) -> Result<R> {
        // SAFETY: this very window is freed before the borrow ends, or else the job is aborted: below,
        // or by the drop of any window during a panic.
        let mut window = unsafe { self.create_at(memory) }?;
        let id = window.handle.id;
        let result = body(&mut window);
        if window.handle.id != id {
            sys::abort("a window over borrowed memory was moved out of its scope");
        }
        result
    }

    /// # Safety
    /// `part` must be valid, and be used only through the window, until that has been freed.
    unsafe fn create_at<T: Pod>(self, part: *mut [T]) -> Result<Window<'mpi, T, Created>> {
        let bytes = part.len() * size_of::<T>();
        let base = if bytes == 0 { ptr::null_mut() } else { part.cast() };
        let handle = self.agree::<T, Created>(part.len())?.open(|info, comm, raw| {
            // SAFETY: the caller's promise.
            unsafe { call!(MPI_Win_create(base, bytes as MPI_Aint, 1, info, comm, raw)) }
                .map(|()| 0)
        })?;
        self.finish(handle, part, Vec::new())
    }

    pub(crate) fn agree<T: Pod, F: Flavor>(self, len: usize) -> Result<Plan<'mpi, T>> {
        // SAFETY: the builder's constructors have this promise.
        unsafe { Plan::agree::<F>(self.communicator, self.hints, len) }
    }

    pub(crate) fn finish<T: Pod, F: Flavor>(
        self,
        handle: Handle<'mpi>,
        part: *mut [T],
        state: F::State<T>,
    ) -> Result<Window<'mpi, T, F>> {
        let file = self.made_at.file().rsplit('/').next().unwrap_or_default();
        // Open MPI keeps 63 bytes.
        let name = CString::new(format!("{file:.48}:{}", self.made_at.line())).unwrap_or_default();
        // SAFETY: the window is live, and the name is a string.
        sys::or_abort(unsafe { call!(MPI_Win_set_name(handle.raw, name.as_ptr())) });
        let counters = Counters::new(&handle, self.hints.counters)?;
        Ok(Window { handle, counters, sets: Sets::default(), part, state })
    }
}
