//! One endpoint on one interface, with its fabric, domain, address vector and completion queue.

use std::{
    env,
    ffi::{c_int, c_void},
    mem::MaybeUninit,
    os::fd::{AsRawFd, BorrowedFd, OwnedFd},
    ptr,
    time::{Duration, Instant},
};

use libfabric_sys::{self as sys, Library};
use nix::errno::Errno;
use osc_rdma::{
    btl::{BtlError, DevicePages},
    memory::Span,
};

use super::{Context, Info, Modes, Object, check, text};
use crate::quirks::{Quirks, Wait};

/// The most completions that one read of the queue takes.
const BATCH: usize = 64;

/// The most operations that a completion queue is sized for.
const MAX_DEPTH: usize = 1 << 16;

/// How long a shortage of file descriptors is taken to last after its latest sign. `ofi_rxm` tries to
/// accept a connection only every 10 ms.
const SHORTAGE_LASTS: Duration = Duration::from_millis(50);

/// What a registration is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    /// The origin of writes. The memory may be read-only.
    Source,
    /// The destination of reads.
    Destination,
    /// Both of those.
    Origin,
    /// Any local operand.
    Buffers,
    /// Any local operand, and the target of peers.
    Window,
    /// The origin in device memory, which its own process reads through the NIC.
    DeviceOrigin,
}

impl Access {
    /// Whether an error of `fi_mr_reg` is a provider's way with such an operand, and no shortage to warn of.
    fn is_declined_by(self, code: c_int) -> bool {
        // Some providers pin all memory as writable, which constants are not, and Linux may refuse that
        // for a mapped file too. cxi then says `EINVAL`, and the others `EFAULT`.
        let is_unpinnable = matches!(-code, libc::EFAULT | libc::EINVAL);
        // In libfabric 2.6, `tcp` gives all local operands one key, which `ofi_rxm` takes only once at a time.
        let shares_key = -code == sys::FI_ENOKEY as c_int;
        matches!(self, Self::Source | Self::Destination | Self::Origin)
            && (is_unpinnable || shares_key)
    }

    fn bits(self) -> u64 {
        match self {
            Self::Source => sys::FI_WRITE,
            Self::Destination => sys::FI_READ,
            Self::Origin => sys::FI_READ | sys::FI_WRITE,
            Self::DeviceOrigin => sys::FI_READ | sys::FI_WRITE | sys::FI_REMOTE_READ,
            Self::Buffers => sys::FI_SEND | sys::FI_RECV | sys::FI_READ | sys::FI_WRITE,
            Self::Window => {
                sys::FI_READ | sys::FI_WRITE | sys::FI_REMOTE_READ | sys::FI_REMOTE_WRITE
            }
        }
    }
}

/// How one rail knows registered local memory.
#[derive(Clone, Copy, Debug)]
pub struct Descriptor(pub(super) *mut c_void);

// SAFETY: only the provider looks behind the pointer, as for an `Object`.
unsafe impl Send for Descriptor {}

impl Descriptor {
    /// For providers that take any memory.
    pub const UNREGISTERED: Self = Self(ptr::null_mut());
}

/// Memory registered with one rail, which must outlive it.
pub struct MemoryRegion(Object<sys::fid_mr>);

impl MemoryRegion {
    /// What peers must show.
    pub fn key(&self) -> u64 {
        // SAFETY: the region is open.
        unsafe { sys::fi_mr_key(self.0.0) }
    }

    /// What local operations must show.
    pub fn descriptor(&self) -> Descriptor {
        // SAFETY: the region is open.
        Descriptor(unsafe { sys::fi_mr_desc(self.0.0) })
    }
}

/// Why an operation failed.
#[derive(Debug)]
pub struct Fault {
    /// A message was longer than the buffer that it came into.
    pub truncated: bool,
    /// In libfabric's words.
    pub text: String,
}

/// The end of an operation.
pub struct Completion {
    /// The index of its [`Context`]. Some failures belong to no operation.
    pub index: Option<usize>,
    /// The bytes received, if it was a receive.
    pub outcome: Result<usize, Fault>,
}

/// An enabled endpoint. The objects close in the order of the fields.
pub struct Rail {
    pub(super) endpoint: Object<sys::fid_ep>,
    addresses: Object<sys::fid_av>,
    completions: Object<sys::fid_cq>,
    wait_set: Option<Object<sys::fid_wait>>,
    pub(super) domain: Object<sys::fid_domain>,
    fabric: Object<sys::fid_fabric>,
    pub(super) library: &'static Library,
    modes: Modes,
    has_dma_buf: bool,
    /// The length of every address, unless they are C strings.
    address_len: Option<usize>,
    /// When the provider last failed to get a file descriptor, if that was recently.
    shortage: Option<Instant>,
}

impl Rail {
    /// Opens an endpoint that will have up to `receives` buffers posted. If it `bars_cuda`, the provider has to
    /// promise that no transfer calls CUDA.
    pub fn open(
        info: &Info,
        quirks: &Quirks,
        receives: usize,
        bars_cuda: bool,
    ) -> Result<Self, BtlError> {
        let (library, wait, none) = (info.library(), quirks.wait, ptr::null_mut());
        // opx has no transmit queue, and states the largest number.
        let depth = info.transmit_depth().min(MAX_DEPTH);
        let size = if quirks.needs_default_queue { 0 } else { depth + receives };
        // SAFETY: each call gets an entry from `fi_getinfo`, objects opened just before, and attributes
        // that outlive it.
        unsafe {
            let fabric = Object::open(library, "fi_fabric", |out| {
                (library.fabric)((*info.raw).fabric_attr, out, none)
            })?;
            let domain = Object::open(library, "fi_domain", |out| {
                sys::fi_domain(fabric.0, info.raw, out, none)
            })?;
            if quirks.needs_hybrid_matching && env::var_os("FI_CXI_RX_MATCH_MODE").is_none() {
                // A release that lacks the command refuses it, and keeps its default.
                let mode = c"hybrid".as_ptr().cast_mut().cast();
                sys::fi_control(domain.fid(), sys::FI_CXI_SET_RX_MATCH_MODE as c_int, mode);
            }
            let mut attributes = sys::fi_wait_attr { wait_obj: sys::FI_WAIT_FD, flags: 0 };
            let wait_set = (wait == Wait::Set).then(|| {
                Object::open(library, "fi_wait_open", |out| {
                    sys::fi_wait_open(fabric.0, &mut attributes, out)
                })
            });
            let wait_set = wait_set.transpose()?;
            let open_queue = |wait_obj| {
                let mut attributes = sys::fi_cq_attr {
                    size,
                    format: sys::FI_CQ_FORMAT_MSG,
                    wait_obj,
                    wait_set: wait_set.as_ref().map_or(ptr::null_mut(), |set| set.0),
                    ..Default::default()
                };
                Object::open(library, "fi_cq_open", |out| {
                    sys::fi_cq_open(domain.0, &mut attributes, out, none)
                })
            };
            let completions = match wait {
                Wait::Set => open_queue(sys::FI_WAIT_SET),
                Wait::Queue => {
                    open_queue(sys::FI_WAIT_FD).or_else(|_| open_queue(sys::FI_WAIT_NONE))
                }
                Wait::Never => open_queue(sys::FI_WAIT_NONE),
            }?;
            let mut attributes =
                sys::fi_av_attr { type_: (*(*info.raw).domain_attr).av_type, ..Default::default() };
            let addresses = Object::open(library, "fi_av_open", |out| {
                sys::fi_av_open(domain.0, &mut attributes, out, none)
            })?;
            let wanted = (info.without_hmem(quirks.without_hmem))
                .ok_or_else(|| BtlError::Failed("fi_dupinfo: out of memory".into()))?;
            let endpoint = Object::open(library, "fi_endpoint", |out| {
                sys::fi_endpoint(domain.0, wanted.raw, out, none)
            })?;
            if bars_cuda {
                let (level, name) = (sys::FI_OPT_ENDPOINT, sys::FI_OPTION_CUDA_API_PERMITTED);
                let no = ptr::from_ref(&false).cast();
                let code = sys::fi_setopt(endpoint.fid(), level as c_int, name as c_int, no, 1);
                check(library, "the provider would call CUDA: FI_OPT_CUDA_API_PERMITTED", code)?;
            }
            let both_ways = sys::FI_TRANSMIT | sys::FI_RECV;
            for (object, flags) in [(addresses.fid(), 0), (completions.fid(), both_ways)] {
                let code = sys::on_our_behalf(|| sys::fi_ep_bind(endpoint.0, object, flags));
                check(library, "fi_ep_bind", code)?;
            }
            check(library, "fi_enable", sys::on_our_behalf(|| sys::fi_enable(endpoint.0)))?;
            let mut rail = Self {
                endpoint,
                addresses,
                completions,
                wait_set,
                domain,
                fabric,
                library,
                modes: info.modes(),
                has_dma_buf: info.has_dma_buf(),
                address_len: None,
                shortage: None,
            };
            if !info.has_string_addresses() {
                rail.address_len = Some(rail.name()?.len());
            }
            Ok(rail)
        }
    }

    /// Whether efa says that the device, and not its software, carries out both writes and reads.
    pub fn has_efa_rdma(&self) -> bool {
        [sys::FI_EFA_OPTION_EMULATED_READ, sys::FI_EFA_OPTION_EMULATED_WRITE].iter().all(|&name| {
            let (mut is_emulated, mut len, level) = (1_u8, 1, sys::FI_OPT_ENDPOINT as c_int);
            let value = (&raw mut is_emulated).cast();
            // SAFETY: the endpoint is open, and the value is as long as `len` says.
            let code = unsafe {
                sys::fi_getopt(self.endpoint.fid(), level, name as c_int, value, &mut len)
            };
            code == 0 && is_emulated == 0
        })
    }

    /// Ends all operations. Under `FI_MR_ENDPOINT` that may have to wait until the rail is dropped.
    ///
    /// # Safety
    /// Nothing but dropping it may follow.
    pub unsafe fn shut_down(&mut self) {
        self.endpoint.close();
    }

    /// The endpoint's address.
    pub fn name(&self) -> Result<Vec<u8>, BtlError> {
        let mut name = vec![0; u8::MAX.into()];
        let mut len = name.len();
        // SAFETY: the buffer is as long as `len` says.
        let code =
            unsafe { sys::fi_getname(self.endpoint.fid(), name.as_mut_ptr().cast(), &mut len) };
        check(self.library, "fi_getname", code)?;
        name.truncate(len);
        Ok(name)
    }

    /// Learns the [`name`](Self::name) of another endpoint. Nothing is connected yet.
    pub fn insert(&mut self, name: &[u8]) -> Result<sys::fi_addr_t, BtlError> {
        if !self.address_len.map_or_else(|| name.contains(&0), |len| name.len() == len) {
            return Err(BtlError::Unsupported(
                "its address is of another family than this process's".into(),
            ));
        }
        // Providers read the address in place: as a structure or, whatever `fi_av(3)` says, as a string.
        let mut aligned = vec![0_u64; name.len().div_ceil(8)];
        let mut address = 0;
        // SAFETY: `aligned` has room for the name, which is one whole address of this rail's format.
        let inserted = sys::on_our_behalf(|| unsafe {
            let copy = aligned.as_mut_ptr().cast::<u8>();
            copy.copy_from_nonoverlapping(name.as_ptr(), name.len());
            sys::fi_av_insert(self.addresses.0, copy.cast(), 1, &mut address, 0, ptr::null_mut())
        });
        let code = match inserted {
            1 => 0,
            0 => -sys::FI_EINVAL,
            error => error,
        };
        check(self.library, "fi_av_insert", code)?;
        Ok(address)
    }

    /// Registers memory. `key` counts only where the provider does not choose.
    ///
    /// # Safety
    /// The memory must allow `access` whenever an operation, local or a peer's, names it.
    pub unsafe fn register(
        &self,
        memory: Span,
        access: Access,
        key: u64,
    ) -> Result<MemoryRegion, BtlError> {
        let (start, len, bits) = (memory.start().cast(), memory.len(), access.bits());
        // SAFETY: the objects are open, and the caller vouches for the memory.
        unsafe {
            let mut code = 0;
            let region = Object::open(self.library, "fi_mr_reg", |out| {
                let none = ptr::null_mut();
                code = sys::fi_mr_reg(self.domain.0, start, len, bits, 0, key, 0, out, none);
                code
            });
            match region {
                Err(cause) if access.is_declined_by(code) => {
                    Err(BtlError::Unsupported(cause.to_string()))
                }
                outcome => self.enable(outcome?),
            }
        }
    }

    /// As [`register`](Self::register), for CUDA's memory.
    ///
    /// # Safety
    /// The same.
    pub unsafe fn register_device(
        &self,
        DevicePages { span, device, .. }: DevicePages,
        dma_buf: Option<BorrowedFd<'_>>,
        access: Access,
        key: u64,
    ) -> Result<MemoryRegion, BtlError> {
        let (start, len) = (span.start().cast(), span.len());
        let by_address = sys::iovec { iov_base: start, iov_len: len };
        let by_file = dma_buf.map(|file| sys::fi_dmabuf {
            fd: file.as_raw_fd(),
            offset: 0,
            len,
            base_addr: start,
        });
        let (memory, flags) = match &by_file {
            Some(_) if !self.has_dma_buf => {
                return Err(BtlError::Unsupported("libfabric is older than 1.20".into()));
            }
            Some(file) => (ptr::from_ref(file).cast(), sys::FI_REGISTER_DMABUF),
            None => (ptr::from_ref(&by_address).cast(), 0),
        };
        // SAFETY: the domain is open, and the caller vouches for the memory.
        self.enable(Object::open(self.library, "fi_mr_regattr", |out| unsafe {
            sys::fi_mr_reg_cuda(self.domain.0, memory, device, access.bits(), key, flags, out)
        })?)
    }

    fn enable(&self, region: Object<sys::fid_mr>) -> Result<MemoryRegion, BtlError> {
        if self.modes.endpoint {
            let (library, endpoint) = (self.library, self.endpoint.fid());
            // SAFETY: the objects are open.
            unsafe {
                check(library, "fi_mr_bind", sys::fi_mr_bind(region.0, endpoint, 0))?;
                check(library, "fi_mr_enable", sys::fi_mr_enable(region.0))?;
            }
        }
        Ok(MemoryRegion(region))
    }

    /// Makes progress, and hands over some of the operations that have ended.
    pub fn poll(&mut self, mut ended: impl FnMut(Completion)) {
        let mut entries = [MaybeUninit::<sys::fi_cq_msg_entry>::uninit(); BATCH];
        Errno::clear();
        // SAFETY: there is room for `BATCH` entries of the queue's format.
        let count = sys::on_our_behalf(|| unsafe {
            sys::fi_cq_read(self.completions.0, entries.as_mut_ptr().cast(), BATCH)
        });
        self.note_shortage();
        match count as c_int {
            0.. => entries[..count as usize].iter().for_each(|entry| {
                // SAFETY: the provider filled in `count` entries, with contexts that we posted.
                let (index, len) = unsafe {
                    let entry = entry.assume_init();
                    (Context::index_of(entry.op_context), entry.len)
                };
                ended(Completion { index, outcome: Ok(len) });
            }),
            code if code == -sys::FI_EAGAIN || code == -sys::FI_EINTR => {}
            code if code == -(sys::FI_EAVAIL as c_int) => {
                self.read_error().into_iter().for_each(ended)
            }
            code => ended(Completion { index: None, outcome: Err(self.fault(code)) }),
        }
    }

    /// Providers report a failed `accept` through no interface, but they leave its `errno` behind.
    fn note_shortage(&mut self) {
        if matches!(Errno::last_raw(), libc::EMFILE | libc::ENFILE)
            && self.shortage.replace(Instant::now()).is_none()
        {
            tracing::warn!(
                "a connection has to wait, since this process is out of file descriptors"
            );
        }
    }

    /// Whether a connection is waiting for this process to have a free file descriptor.
    pub fn lacks_descriptors(&mut self) -> bool {
        self.shortage.take_if(|seen| seen.elapsed() > SHORTAGE_LASTS);
        self.shortage.is_some()
    }

    #[cold]
    fn read_error(&mut self) -> Option<Completion> {
        let mut room = sys::fi_cq_err_entry_1_20::default();
        let mut buffer = [0; 256];
        // SAFETY: the entry lends no buffer, so its data is the provider's and lasts until the next read.
        unsafe {
            let queue = self.completions.0;
            if sys::on_our_behalf(|| sys::fi_cq_readerr(queue, (&raw mut room).cast(), 0)) != 1 {
                return None;
            }
            let entry = room.entry;
            let mut fault = self.fault(entry.err);
            // For a cancelled operation, TCP gives whatever `errno` happened to hold.
            if entry.prov_errno != 0 && entry.err != sys::FI_ECANCELED {
                let (buffer, len) = (buffer.as_mut_ptr(), buffer.len() - 1);
                let detail =
                    text(sys::fi_cq_strerror(queue, entry.prov_errno, entry.err_data, buffer, len));
                if !detail.is_empty() && detail != fault.text {
                    fault.text = format!("{} ({detail})", fault.text);
                }
            }
            Some(Completion { index: Context::index_of(entry.op_context), outcome: Err(fault) })
        }
    }

    pub(super) fn fault(&self, code: c_int) -> Fault {
        Fault {
            truncated: code.unsigned_abs() == sys::FI_ETRUNC,
            text: self.library.describe(code),
        }
    }

    /// A descriptor that traffic makes readable after [`try_wait`](Self::try_wait), if there is one.
    pub fn wait_descriptor(&self) -> Option<OwnedFd> {
        let object = self.wait_set.as_ref().map_or(self.completions.fid(), Object::fid);
        let mut descriptor: c_int = -1;
        // SAFETY: the wait object is a descriptor or nothing, and a descriptor lasts as long as the rail.
        unsafe {
            let code =
                sys::fi_control(object, sys::FI_GETWAIT as c_int, (&raw mut descriptor).cast());
            (code == 0 && descriptor >= 0).then(|| BorrowedFd::borrow_raw(descriptor))
        }?
        .try_clone_to_owned()
        .ok()
    }

    /// Whether it is safe to block on the wait descriptor; `None` if the provider cannot tell.
    pub fn try_wait(&mut self) -> Option<bool> {
        Errno::clear();
        // SAFETY: the objects are open.
        let (code, idle, busy) = sys::on_our_behalf(|| unsafe {
            match &self.wait_set {
                Some(set) => (sys::fi_wait(set.0, 0), -sys::FI_ETIMEDOUT, 0),
                None => (
                    sys::fi_trywait(self.fabric.0, &mut self.completions.fid(), 1),
                    0,
                    -sys::FI_EAGAIN,
                ),
            }
        });
        self.note_shortage();
        (code == idle || code == busy).then_some(code == idle)
    }
}
