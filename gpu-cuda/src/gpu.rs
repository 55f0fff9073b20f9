//! What a process holds on one GPU: the kernels, two streams and the mailbox.
//!
//! The driver makes a call that loads kernels, adds a stream or frees memory wait for every running
//! kernel, and all other threads' calls with it. So the first two happen once, and nothing here is freed.
//! Its copy engines can be stuck behind a copy that follows such a kernel, so our own kernels do the copying.

use std::{
    ffi::c_int,
    ptr,
    sync::{Arc, Mutex, OnceLock, RwLock, RwLockReadGuard, atomic::AtomicBool},
    thread,
};

use osc_rdma::memory::{Allocation, DeviceError, Span};

use crate::{
    context::Context,
    driver::{Driver, Entered, Handle, NON_BLOCKING, Result, call},
    helper::Helper,
    kernels::{Kernel, Kernels},
    mailbox::{Board, Mailbox, Post},
    options::Options,
    piece::Piece,
    pinned::PinnedPool,
    spans::{Entry, Spans},
    sync::{read, write},
};

pub(crate) struct Gpu {
    pub(crate) driver: Arc<Driver>,
    pub(crate) options: Options,
    pub(crate) context: Arc<Context>,
    /// Whether other processes' kernels run beside ours, and so can leave them no room.
    pub(crate) is_shared_by_mps: bool,
    pub(crate) kernels: Kernels,
    stream: Handle,
    /// For copies that must not queue behind a launch.
    pub(crate) copy_stream: Handle,
    /// All GPUs of the process share it.
    pub(crate) pinned: Arc<PinnedPool>,
    pub(crate) mailbox: Mailbox,
    /// The mailbox's part in device memory.
    pub(crate) board: Span,
    /// The number of [`Lease`]s.
    leases: RwLock<usize>,
    pub(crate) launcher: Errand,
    pub(crate) second_context: Errand,
    /// Why the GPU will serve no more posted batches.
    pub(crate) failure: OnceLock<DeviceError>,
    /// The memory on which other kernels than the mailbox's may use atomics.
    pub(crate) contended: Spans,
    /// What is mapped from GPUs that this one's atomics do not reach.
    pub(crate) without_atomics: Spans,
    /// The states of freed windows that no kernel has touched. A new one would take launches.
    pub(crate) unused_states: Mutex<Vec<Arc<Allocation>>>,
}

/// A thread that calls the driver in the engine's place, and whether it has been asked to look at the GPU.
#[derive(Default)]
pub(crate) struct Errand {
    pub(crate) thread: Helper,
    pub(crate) is_wanted: AtomicBool,
}

impl Gpu {
    /// It shares `pinned`, if the process has such memory. Its board has yet to be written.
    pub(crate) fn open(
        context: Arc<Context>,
        pinned: Option<Arc<PinnedPool>>,
        options: Options,
    ) -> Result<Self> {
        const MPS_ENABLED: c_int = 133;
        let (driver, device, _entered) = (&context.driver, context.device, context.enter()?);
        let pinned = pinned.unwrap_or_else(|| PinnedPool::new(context.clone()).into());
        let kernels = Kernels::load(driver, device)?;
        let (mut streams, mut board) = ([Handle::NULL; 2], ptr::null_mut());
        let (mut lowest, mut highest) = (0, 0);
        pinned.reserve()?;
        // SAFETY: each call writes its answer, and the mailbox's memory is new.
        let mailbox = unsafe {
            call!(driver, cuCtxGetStreamPriorityRange(&mut lowest, &mut highest))?;
            for (stream, priority) in streams.iter_mut().zip([highest, lowest]) {
                call!(driver, cuStreamCreateWithPriority(stream, NON_BLOCKING, priority))?;
            }
            call!(driver, cuMemAlloc_v2(&mut board, size_of::<Board>()))?;
            Mailbox::new(pinned.allocate(Mailbox::LEN)?)
        };
        Ok(Self {
            driver: driver.clone(),
            options,
            context: context.clone(),
            is_shared_by_mps: driver.device_attribute(device, MPS_ENABLED) == Some(1),
            kernels,
            stream: streams[0],
            copy_stream: streams[1],
            pinned,
            mailbox,
            board: Span::new(board, size_of::<Board>()),
            leases: RwLock::default(),
            launcher: Errand::default(),
            second_context: Errand::default(),
            failure: OnceLock::new(),
            contended: Spans::default(),
            without_atomics: Spans::default(),
            unused_states: Mutex::default(),
        })
    }

    /// Its number in this process.
    #[inline]
    pub(crate) fn device(&self) -> c_int {
        self.context.device
    }

    /// Whether it still has what we made on it, and can reach the pinned memory.
    #[inline]
    pub(crate) fn is_alive(&self) -> bool {
        let registrar = &self.pinned.context;
        self.context.is_alive() && (Arc::ptr_eq(registrar, &self.context) || registrar.is_alive())
    }

    #[inline]
    pub(crate) fn check_alive(&self) -> Result<()> {
        if self.is_alive() { Ok(()) } else { Err(DeviceError::reset()) }
    }

    pub(crate) fn enter(&self) -> Result<Entered<'_>> {
        self.check_alive()?;
        // SAFETY: the context is alive.
        unsafe { self.driver.enter(self.context.handle) }
    }

    /// The number of leases, which cannot change while this is held.
    pub(crate) fn leases(&self) -> RwLockReadGuard<'_, usize> {
        read(&self.leases)
    }

    /// Notes that other kernels than the mailbox's may use atomics on `memory`, once the CPU no longer updates it.
    pub(crate) fn contend(&self, memory: Span) -> Entry {
        let entry = self.contended.insert(memory);
        while self.mailbox.is_withdrawn() && self.check().is_ok() {
            thread::yield_now();
        }
        entry
    }

    /// Whether its atomics work on some memory that it reaches.
    pub(crate) fn has_atomics_on(&self, address: *const u8) -> bool {
        !self.without_atomics.overlaps((address.addr(), address.addr() + 1))
    }

    /// Fails if one of our threads has found that the GPU has.
    pub(crate) fn check(&self) -> Result<()> {
        self.failure.get().cloned().map_or(Ok(()), Err)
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
    pub(crate) fn launch_for_mailbox(&self, post: Post) -> Result<()> {
        let _entered = self.enter()?;
        // SAFETY: the context is current, and the board lasts as long as that.
        unsafe { self.launch_for_mailbox_by(&self.kernels, self.stream, post) }
    }

    /// The same, in any context of this GPU.
    ///
    /// # Safety
    /// The context of `kernels` and `stream` must be current.
    pub(crate) unsafe fn launch_for_mailbox_by(
        &self,
        kernels: &Kernels,
        stream: Handle,
        post: Post,
    ) -> Result<()> {
        let board = self.board.start();
        // SAFETY: the caller's promise, and the poster keeps the batch's memory.
        unsafe { kernels.launch(Kernel::ServeMailbox, post.grid(), stream, &board, &[post.number]) }
    }

    /// Whether one of our streams has finished. It fails if a kernel has, ours or the application's.
    pub(crate) fn query(&self, stream: Handle) -> Result<bool> {
        let _entered = self.enter()?;
        // SAFETY: our streams last as long as the context.
        unsafe { self.driver.query(stream) }
    }

    pub(crate) fn is_idle(&self) -> Result<bool> {
        self.query(self.stream)
    }
}

/// While there is one, the application's kernels may wait for this process. Any call of the driver may then
/// last until such a kernel ends, so the engine's threads make none.
pub(crate) struct Lease(Arc<Gpu>);

impl Lease {
    pub(crate) fn new(gpu: &Arc<Gpu>) -> Result<Self> {
        if *gpu.leases() == 0 {
            gpu.pinned.reserve()?;
        }
        let mut leases = write(&gpu.leases);
        if *leases == 0 {
            let _entered = gpu.enter()?;
            // No waiting kernel could stand in for an earlier launch.
            // SAFETY: the stream lasts as long as the context.
            unsafe { call!(gpu.driver, cuStreamSynchronize(gpu.stream)) }?;
        }
        *leases += 1;
        Ok(Self(gpu.clone()))
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        *write(&self.0.leases) -= 1;
    }
}
