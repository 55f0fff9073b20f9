//! What a process holds on its GPU: the primary context, the kernels, one stream and some pinned memory.
//!
//! The driver makes a call that loads kernels, adds a stream or frees memory wait for every running
//! kernel, and all other threads' calls with it. So the first two happen once, and nothing here is freed.
//! Its copy engines can be stuck behind a copy that follows such a kernel, so our own kernels do the copying.

use std::{
    collections::BTreeMap,
    ffi::{CStr, c_int, c_uint, c_void},
    ptr,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
};

use osc_rdma::memory::{Action, Allocation, Operand, Operation, Span};

use crate::{
    driver::{Driver, Handle, NOT_READY, Result, call},
    piece::{Arithmetic, Grid, Kernel, Piece},
};

const PTX: &str = concat!(include_str!("../kernel/apply.ptx"), "\0");

pub(crate) struct Gpu {
    pub(crate) driver: Arc<Driver>,
    pub(crate) device: c_int,
    context: Handle,
    /// By [`Kernel`].
    kernels: [Handle; 3],
    stream: Handle,
    uses_copy_engines: bool,
    /// The blocks of pinned memory that are not in use, by their length.
    pinned: Mutex<BTreeMap<usize, Vec<Span>>>,
}

/// Keeps a context current on this thread, and then gives the thread back as it was.
pub(crate) struct Entered<'a> {
    driver: &'a Driver,
    capture_mode: c_int,
}

impl<'a> Entered<'a> {
    fn new(driver: &'a Driver, context: Handle) -> Result<Self> {
        // In any other mode, our calls would spoil a graph that the application is capturing.
        const RELAXED: c_int = 2;
        let mut capture_mode = RELAXED;
        // SAFETY: the context is retained for good, and `drop` undoes both calls.
        unsafe {
            call!(driver, cuCtxPushCurrent_v2(context))?;
            (driver.cuThreadExchangeStreamCaptureMode)(&mut capture_mode);
        }
        Ok(Self { driver, capture_mode })
    }
}

impl Drop for Entered<'_> {
    fn drop(&mut self) {
        // SAFETY: `new` pushed the context.
        unsafe {
            (self.driver.cuThreadExchangeStreamCaptureMode)(&mut self.capture_mode);
            (self.driver.cuCtxPopCurrent_v2)(&mut Handle::default());
        }
    }
}

impl Gpu {
    pub(crate) fn open(
        driver: Arc<Driver>,
        device: c_int,
        uses_copy_engines: bool,
    ) -> Result<Self> {
        /// The stream does not wait for the application's default stream.
        const NON_BLOCKING: c_uint = 1;
        let [mut context, mut module, mut stream] = [Handle::NULL; 3];
        let mut kernels = [Handle::NULL; 3];
        let (mut lowest, mut highest) = (0, 0);
        // SAFETY: each call writes its answer, and reads only strings and the handles made before it.
        unsafe {
            call!(driver, cuDevicePrimaryCtxRetain(&mut context, device))?;
            let _entered = Entered::new(&driver, context)?;
            call!(driver, cuModuleLoadData(&mut module, PTX.as_ptr()))?;
            for (kernel, name) in kernels.iter_mut().zip(Kernel::NAMES.map(CStr::as_ptr)) {
                call!(driver, cuModuleGetFunction(kernel, module, name))?;
            }
            call!(driver, cuCtxGetStreamPriorityRange(&mut lowest, &mut highest))?;
            call!(driver, cuStreamCreateWithPriority(&mut stream, NON_BLOCKING, highest))?;
        }
        Ok(Self {
            driver,
            device,
            context,
            kernels,
            stream,
            uses_copy_engines,
            pinned: Mutex::default(),
        })
    }

    pub(crate) fn enter(&self) -> Result<Entered<'_>> {
        Entered::new(&self.driver, self.context)
    }

    /// Applies `pieces`, and then writes `number` to `flag`. If they are several, `list` is a copy of them.
    ///
    /// # Safety
    /// The pieces' memory, the list and the flag must be the GPU's or pinned, and stay until then.
    pub(crate) unsafe fn launch(
        &self,
        pieces: &[Piece],
        list: *const u8,
        flag: *mut u8,
        number: u64,
    ) -> Result<()> {
        if self.uses_copy_engines
            && let [piece] = pieces
            && let Some((to, from, len)) = piece.as_plain_copy()
            && let [to, from] = [to, from].map(ptr::with_exposed_provenance_mut)
            && (self.driver.owner(to).is_none() || self.driver.owner(from).is_none())
        {
            let _entered = self.enter()?;
            // SAFETY: the caller's promise.
            return unsafe {
                call!(self.driver, cuMemcpyAsync(to, from, len, self.stream))?;
                call!(self.driver, cuStreamWriteValue64_v2(self.stream, flag.cast(), number, 0))
            };
        }
        let Grid { kernel, blocks, threads } = Grid::new(pieces);
        let (kernel, rows) = (self.kernels[kernel as usize], pieces.len() as c_uint);
        let arguments: [*const c_void; 4] = [
            pieces.as_ptr().cast(),
            (&raw const flag).cast(),
            (&raw const number).cast(),
            (&raw const list).cast(),
        ];
        let (arguments, no_extras) = (arguments.as_ptr(), ptr::null());
        let Self { driver, stream, .. } = self;
        let _entered = self.enter()?;
        // SAFETY: the caller's promise. Each kernel takes these arguments, or the first three.
        unsafe {
            call!(
                driver,
                cuLaunchKernel(
                    kernel, blocks, rows, 1, threads, 1, 1, 0, *stream, arguments, no_extras
                )
            )
        }
    }

    /// Has a thread of the driver call `function` between the last launch and the next.
    ///
    /// # Safety
    /// That call must be sound, and must not use CUDA.
    pub(crate) unsafe fn call_back(
        &self,
        function: unsafe extern "C" fn(*const c_void),
        argument: *const c_void,
    ) -> Result<()> {
        let _entered = self.enter()?;
        // SAFETY: the caller's promise.
        unsafe { call!(self.driver, cuLaunchHostFunc(self.stream, function, argument)) }
    }

    /// Fails if a kernel has, ours or the application's. Nothing runs after that.
    pub(crate) fn check(&self) -> Result<()> {
        let _entered = self.enter()?;
        // SAFETY: the stream stays for good.
        match unsafe { (self.driver.cuStreamQuery)(self.stream) } {
            NOT_READY => Ok(()),
            status => self.driver.check("cuStreamQuery", status),
        }
    }

    /// Waits for our own stream alone.
    pub(crate) fn drain(&self) -> Result<()> {
        let _entered = self.enter()?;
        // SAFETY: the stream stays for good.
        unsafe { call!(self.driver, cuStreamSynchronize(self.stream)) }
    }

    /// Copies between any kinds of memory, and waits for that.
    ///
    /// # Safety
    /// Both must have `len` bytes.
    pub(crate) unsafe fn copy(
        self: &Arc<Self>,
        to: *mut u8,
        from: *const u8,
        len: usize,
    ) -> Result<()> {
        let pinned = self.allocate_pinned(len)?;
        let (between, is_upload) = (pinned.span().start(), self.driver.owner(from).is_none());
        // SAFETY: the caller's promise, and the CPU touches only the host's side.
        unsafe {
            if is_upload {
                between.copy_from_nonoverlapping(from, len);
            }
            let (first, second) =
                if is_upload { (to, between.cast_const()) } else { (between, from) };
            self.copy_reachable(first, second, len)?;
            if !is_upload {
                to.copy_from_nonoverlapping(between, len);
            }
        }
        Ok(())
    }

    /// As [`Self::copy`], for memory that is the GPU's or pinned.
    unsafe fn copy_reachable(
        self: &Arc<Self>,
        to: *mut u8,
        from: *const u8,
        len: usize,
    ) -> Result<()> {
        let put = Operation::packed(Action::Put, from.cast_mut(), ptr::null_mut(), len);
        let (mut pieces, flag) = (Vec::new(), self.allocate_pinned(size_of::<u64>())?);
        Piece::cut(put, Arithmetic::COPY, Operand::Run(to), &mut pieces);
        // SAFETY: the caller's promise, and the stream is drained whatever happens.
        let launch = |piece| unsafe { self.launch(piece, ptr::null(), flag.span().start(), 0) };
        pieces.chunks(1).try_for_each(launch).and(self.drain())
    }

    /// `len` bytes of zeros in device memory.
    pub(crate) fn allocate(self: &Arc<Self>, len: usize, align: usize) -> Result<Allocation> {
        /// What `cuMemAlloc` gives unasked.
        const ALIGNED: usize = 256;
        /// Each later copy doubles them.
        static FIRST_ZEROS: [u8; 4096] = [0; _];
        let padded = len.saturating_add(align.saturating_sub(ALIGNED));
        let (mut base, _entered) = (ptr::null_mut(), self.enter()?);
        // SAFETY: the aligned bytes lie within the padded ones, which stay until `owner` frees them.
        unsafe {
            call!(self.driver, cuMemAlloc_v2(&mut base, padded))?;
            let owner = self.release_with(self.driver.cuMemFree_v2, base);
            let start = base.map_addr(|address| address.next_multiple_of(align));
            let mut zeroed = len.min(FIRST_ZEROS.len());
            self.copy(start, FIRST_ZEROS.as_ptr(), zeroed)?;
            while zeroed < len {
                let more = zeroed.min(len - zeroed);
                self.copy_reachable(start.add(zeroed), start, more)?;
                zeroed += more;
            }
            Ok(Allocation::new(Span::new(start, len), owner))
        }
    }

    /// A value that passes `base` to `release` when it is dropped.
    ///
    /// # Safety
    /// That call must be sound.
    pub(crate) unsafe fn release_with(
        self: &Arc<Self>,
        release: unsafe extern "C" fn(*mut u8) -> c_int,
        base: *mut u8,
    ) -> Release {
        Release { gpu: self.clone(), release, base: Span::new(base, 0) }
    }

    /// At least `len` bytes of host memory that kernels can reach.
    pub(crate) fn allocate_pinned(self: &Arc<Self>, len: usize) -> Result<Allocation> {
        const PORTABLE_AND_MAPPED: c_uint = 1 | 2;
        let len = len.next_power_of_two();
        let unused = self.unused_pinned().get_mut(&len).and_then(Vec::pop);
        let span = match unused {
            Some(span) => span,
            None => {
                let (mut start, _entered) = (ptr::null_mut(), self.enter()?);
                // SAFETY: it only writes the answer.
                unsafe {
                    call!(self.driver, cuMemHostAlloc(&mut start, len, PORTABLE_AND_MAPPED))
                }?;
                Span::new(start, len)
            }
        };
        // SAFETY: nobody else gets the block before its owner is dropped.
        Ok(unsafe { Allocation::new(span, PinnedBlock(self.clone(), span)) })
    }

    /// As [`Self::allocate_pinned`], filled with zeros.
    pub(crate) fn allocate_pinned_zeros(self: &Arc<Self>, len: usize) -> Result<Allocation> {
        // SAFETY: the block is new to its owner, and has that many bytes.
        self.allocate_pinned(len)
            .inspect(|block| unsafe { block.span().start().write_bytes(0, len) })
    }

    fn unused_pinned(&self) -> MutexGuard<'_, BTreeMap<usize, Vec<Span>>> {
        self.pinned.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

struct PinnedBlock(Arc<Gpu>, Span);

impl Drop for PinnedBlock {
    fn drop(&mut self) {
        self.0.unused_pinned().entry(self.1.len()).or_default().push(self.1);
    }
}

/// See [`Gpu::release_with`].
pub(crate) struct Release {
    gpu: Arc<Gpu>,
    release: unsafe extern "C" fn(*mut u8) -> c_int,
    base: Span,
}

impl Drop for Release {
    fn drop(&mut self) {
        // A context that has failed has taken its memory with it.
        if let Ok(_entered) = self.gpu.enter() {
            // SAFETY: the promise of `release_with`'s caller.
            unsafe { (self.release)(self.base.start()) };
        }
    }
}
