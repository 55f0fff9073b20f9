//! What a process holds in one context of its GPU: the kernels, a stream, the mailbox and pinned memory.
//!
//! The driver makes a call that loads kernels, adds a stream or frees memory wait for every running
//! kernel, and all other threads' calls with it. So the first two happen once, and nothing here is freed.
//! Its copy engines can be stuck behind a copy that follows such a kernel, so our own kernels do the copying.
//!
//! The application may reset or destroy the context, of which the driver tells nobody. Every way into the
//! driver goes through [`Gpu::enter`], which finds that out.

use std::{
    ffi::{c_int, c_uint},
    ptr,
    sync::{Arc, Mutex},
    thread::JoinHandle,
};

use osc_rdma::memory::{Allocation, DeviceError, Span};

use crate::{
    Options,
    driver::{Driver, Entered, Handle, NOT_READY, Result, call},
    kernels::{Grid, Kernel, Kernels, WARP},
    launcher::{Launcher, Route},
    lock,
    mailbox::{Board, Mailbox, Post},
    piece::Piece,
    pinned::PinnedPool,
    stream::CudaStream,
};

pub(crate) struct Gpu {
    pub(crate) driver: Arc<Driver>,
    pub(crate) options: Options,
    pub(crate) device: c_int,
    pub(crate) context: Handle,
    /// Whether other processes' kernels run beside ours, and so can leave them no room.
    pub(crate) is_shared_by_mps: bool,
    pub(crate) kernels: Kernels,
    stream: Handle,
    /// For [`CopyEngine`](crate::copy_engine::CopyEngine), which must not queue behind a launch.
    pub(crate) copy_stream: Handle,
    pub(crate) pinned: Arc<PinnedPool>,
    pub(crate) mailbox: Mailbox,
    pub(crate) launcher: Launcher,
    /// The mailbox's part in device memory, and the id of that allocation, which goes with the context.
    pub(crate) board: Span,
    board_id: u64,
    /// The memory on which other kernels than the mailbox's may use atomics.
    contended: Mutex<Vec<Span>>,
}

impl Gpu {
    /// Takes the primary context of `device`, unless the application has only `other`, which may be null.
    /// A second context would take half a GiB, and turns on the GPU.
    ///
    /// # Safety
    /// `other` must be a live context of that device.
    pub(crate) unsafe fn open(
        driver: &Arc<Driver>,
        device: c_int,
        other: Handle,
        options: Options,
    ) -> Result<Arc<Self>> {
        /// The streams do not wait for the application's default stream.
        const NON_BLOCKING: c_uint = 1;
        const MPS_ENABLED: c_int = 133;
        let (mut context, mut streams, mut board) = (other, [Handle::NULL; 2], ptr::null_mut());
        let (mut lowest, mut highest, pinned) = (0, 0, Arc::<PinnedPool>::default());
        // SAFETY: the caller's promise. Each call writes its answer, and the mailbox's memory is new.
        let (kernels, mailbox) = unsafe {
            if other == Handle::NULL || driver.has_primary_context(device) {
                call!(driver, cuDevicePrimaryCtxRetain(&mut context, device))?;
            }
            let _entered = driver.enter(context)?;
            let kernels = Kernels::load(driver, device)?;
            call!(driver, cuCtxGetStreamPriorityRange(&mut lowest, &mut highest))?;
            for (stream, priority) in streams.iter_mut().zip([highest, lowest]) {
                call!(driver, cuStreamCreateWithPriority(stream, NON_BLOCKING, priority))?;
            }
            call!(driver, cuMemAlloc_v2(&mut board, size_of::<Board>()))?;
            let memory = pinned.allocate(driver, Mailbox::LEN, || driver.enter(context))?;
            (kernels, Mailbox::new(memory))
        };
        let gpu = Arc::new(Self {
            driver: driver.clone(),
            options,
            device,
            context,
            is_shared_by_mps: driver.device_attribute(device, MPS_ENABLED) == Some(1),
            kernels,
            stream: streams[0],
            copy_stream: streams[1],
            pinned,
            mailbox,
            launcher: Launcher::default(),
            board: Span::new(board, size_of::<Board>()),
            board_id: driver.allocation_id(board),
            contended: Mutex::default(),
        });
        // SAFETY: it has room for a board.
        unsafe { gpu.upload(board, bytemuck::bytes_of(&gpu.mailbox.board())) }?;
        Ok(gpu)
    }

    /// Whether its context still has what we made in it.
    #[inline]
    pub(crate) fn is_alive(&self) -> bool {
        self.driver.allocation_id(self.board.start()) == self.board_id
    }

    #[inline]
    pub(crate) fn check_alive(&self) -> Result<()> {
        if self.is_alive() { Ok(()) } else { Err(DeviceError::reset()) }
    }

    pub(crate) fn enter(&self) -> Result<Entered<'_>> {
        self.check_alive()?;
        // SAFETY: the context is alive.
        unsafe { self.driver.enter(self.context) }
    }

    /// Starts one of our threads.
    pub(crate) fn spawn(
        &self,
        name: &str,
        work: impl FnOnce() + Send + 'static,
    ) -> Result<JoinHandle<()>> {
        let failure = |cause| DeviceError(format!("cannot start the {name} thread: {cause}"));
        self.options.process.spawn(Box::new(work)).map_err(failure)
    }
}

/// Our stream.
impl Gpu {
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
        let _entered = self.enter()?;
        if self.options.uses_copy_engines
            && let [piece] = pieces
            && let Some((to, from, len)) = piece.as_plain_copy()
            && (self.pinned.contains(to) || self.pinned.contains(from))
        {
            let [to, from] = [to, from].map(ptr::with_exposed_provenance_mut);
            // SAFETY: the caller's promise.
            return unsafe {
                call!(self.driver, cuMemcpyAsync(to, from, len, self.stream))?;
                call!(self.driver, cuStreamWriteValue64_v2(self.stream, flag.cast(), number, 0))
            };
        }
        let (kernel, grid) = (Piece::kernel(pieces), Piece::grid(pieces));
        let rest = [flag.addr() as u64, number, list.addr() as u64];
        // SAFETY: the caller's promise.
        unsafe { self.kernels.launch(kernel, grid, self.stream, &pieces[0], &rest) }
    }

    /// Launches a kernel that serves a posted batch, unless others have done so by then.
    pub(crate) fn launch_for_mailbox(&self, Post { number, shares, .. }: Post) -> Result<()> {
        const WARPS_PER_BLOCK: u32 = 8;
        let threads = WARPS_PER_BLOCK * WARP;
        let grid = Grid { blocks: shares.div_ceil(WARPS_PER_BLOCK), rows: 1, threads };
        let (board, _entered) = (self.board.start(), self.enter()?);
        // SAFETY: the board and the mailbox last as long as the context.
        unsafe { self.kernels.launch(Kernel::ServeMailbox, grid, self.stream, &board, &[number]) }
    }

    /// Whether one of our streams has finished. It fails if a kernel has, ours or the application's.
    pub(crate) fn query(&self, stream: Handle) -> Result<bool> {
        let _entered = self.enter()?;
        // SAFETY: our streams last as long as the context.
        match unsafe { (self.driver.cuStreamQuery)(stream) } {
            NOT_READY => Ok(false),
            status => self.driver.check("cuStreamQuery", status).map(|()| true),
        }
    }

    pub(crate) fn is_idle(&self) -> Result<bool> {
        self.query(self.stream)
    }

    /// Fails if nothing will run any more. While the launcher runs, only that asks the driver.
    pub(crate) fn check(&self) -> Result<()> {
        match *self.launcher.route() {
            Route::Launched => self.is_idle().map(drop),
            Route::Posted(_) => self.launcher.check(),
        }
    }

    /// Waits for our own stream alone.
    pub(crate) fn drain(&self) -> Result<()> {
        let _entered = self.enter()?;
        // SAFETY: the stream lasts as long as the context.
        unsafe { call!(self.driver, cuStreamSynchronize(self.stream)) }
    }
}

/// Memory.
impl Gpu {
    /// At least `len` bytes of host memory that kernels can reach.
    pub(crate) fn allocate_pinned(&self, len: usize) -> Result<Allocation> {
        self.pinned.allocate(&self.driver, len, || self.enter())
    }

    /// Writes device memory, and waits for that.
    ///
    /// # Safety
    /// `to` must have room for the bytes.
    pub(crate) unsafe fn upload(self: &Arc<Self>, to: *mut u8, bytes: &[u8]) -> Result<()> {
        let pinned = self.allocate_pinned(bytes.len())?;
        // SAFETY: the caller's promise, and the pinned memory has room too.
        unsafe {
            pinned.span().start().copy_from_nonoverlapping(bytes.as_ptr(), bytes.len());
            CudaStream::new(self.clone())?.copy(to, pinned.span().start(), bytes.len())
        }
    }

    /// Reads device memory.
    ///
    /// # Safety
    /// `from` must have as many bytes.
    pub(crate) unsafe fn download(self: &Arc<Self>, bytes: &mut [u8], from: *mut u8) -> Result<()> {
        let pinned = self.allocate_pinned(bytes.len())?;
        // SAFETY: the caller's promise, and the pinned memory has room too.
        unsafe {
            CudaStream::new(self.clone())?.copy(pinned.span().start(), from, bytes.len())?;
            pinned.span().start().copy_to_nonoverlapping(bytes.as_mut_ptr(), bytes.len());
        }
        Ok(())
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
            let (mut zeroed, mut stream) =
                (len.min(FIRST_ZEROS.len()), CudaStream::new(self.clone())?);
            self.upload(start, &FIRST_ZEROS[..zeroed])?;
            while zeroed < len {
                let more = zeroed.min(len - zeroed);
                stream.copy(start.add(zeroed), start, more)?;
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

    /// Notes, for as long as the result lives, that kernels may use atomics on `span` by themselves.
    pub(crate) fn note_contended(self: &Arc<Self>, span: Span) -> Contended {
        lock(&self.contended).push(span);
        Contended(self.clone(), span)
    }

    /// Whether that holds for any address within these bounds.
    pub(crate) fn is_contended(&self, (low, high): (usize, usize)) -> bool {
        let overlaps =
            |span: &Span| span.start().addr() < high && low < span.start().addr() + span.len();
        lock(&self.contended).iter().any(overlaps)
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
        // A context that is gone has taken its memory with it, and the address may be another's by now.
        if let Ok(_entered) = self.gpu.enter() {
            // SAFETY: the promise of `release_with`'s caller.
            unsafe { (self.release)(self.base.start()) };
        }
    }
}

/// See [`Gpu::note_contended`].
pub(crate) struct Contended(Arc<Gpu>, Span);

impl Drop for Contended {
    fn drop(&mut self) {
        let mut contended = lock(&self.0.contended);
        if let Some(index) = contended.iter().position(|&span| span == self.1) {
            contended.swap_remove(index);
        }
    }
}
