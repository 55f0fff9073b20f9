//! Mapping the device memory of another process of this host.
//!
//! An allocation of `cuMemAlloc` has an IPC handle. One of `cuMemCreate` has a file descriptor, which the
//! other process takes with `pidfd_getfd`, and a window may lie in many of those.

use std::{
    ffi::c_int,
    fs, io,
    os::{
        fd::{AsRawFd, FromRawFd, OwnedFd},
        unix::fs::MetadataExt,
    },
    process, ptr,
    sync::{Arc, Mutex},
};

use bytemuck::{Pod, Zeroable};
use osc_rdma::memory::{Allocation, DeviceError, DeviceShare, Span};
use rustix::process::{
    Pid, PidfdFlags, PidfdGetfdFlags, Resource, Rlimit, getrlimit, pidfd_getfd, pidfd_open,
    setrlimit,
};

use crate::{
    context::Context,
    driver::{Access, Handle, IpcHandle, Result, Uuid, call},
    gpu::Gpu,
    nvml,
    spans::Entry,
    sync::lock,
};

const FILE_DESCRIPTOR: c_int = 1;

/// How a description starts. An [`IpcHandle`] follows, or else one [`Piece`] after the other.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Head {
    gpu: Uuid,
    /// Where the span starts in the first allocation.
    offset: usize,
    /// The owner of the pieces' descriptors, or zero for an IPC handle. Another namespace has other numbers.
    process: u32,
    namespace: u32,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Piece {
    descriptor: i64,
    len: usize,
}

fn pid_namespace() -> u32 {
    fs::metadata("/proc/self/ns/pid").map_or(0, |namespace| namespace.ino() as u32)
}

fn refusal(why: &str) -> DeviceError {
    DeviceError(why.into())
}

/// It fails for managed memory and for that of pools.
pub(crate) fn export(gpu: &Gpu, span: Span) -> Result<DeviceShare> {
    if !gpu.options.shares_memory {
        return Err(refusal("CUDA IPC is turned off"));
    }
    let (driver, _entered) = (&gpu.driver, gpu.enter()?);
    let (first, mut handle) = (driver.allocation_at(span.start())?, IpcHandle::zeroed());
    let offset = span.start().addr() - first.start().addr();
    let head = Head { gpu: driver.uuid(gpu.device())?, offset, process: 0, namespace: 0 };
    // SAFETY: it only writes its answer.
    if unsafe { call!(driver, cuIpcGetMemHandle(&mut handle, first.start())) }.is_err() {
        let head = Head { process: process::id(), namespace: pid_namespace(), ..head };
        return export_pieces(gpu, head, Span::new(first.start(), offset + span.len()));
    }
    first.slice(offset, span.len()).ok_or_else(|| refusal("it is not within one allocation"))?;
    let description = [bytemuck::bytes_of(&head), bytemuck::bytes_of(&handle)].concat();
    Ok(DeviceShare { description, held: None })
}

/// Whether [`export`] could give other processes the memory at `address`.
pub(crate) fn is_shareable(gpu: &Gpu, address: *mut u8) -> bool {
    export(gpu, Span::new(address, 1)).is_ok()
}

fn export_pieces(gpu: &Gpu, head: Head, span: Span) -> Result<DeviceShare> {
    let (driver, mut done) = (&gpu.driver, 0);
    let (mut description, mut files, mut room) = (bytemuck::bytes_of(&head).to_vec(), vec![], None);
    while done < span.len() {
        if files.len() == 1 {
            room = Some(RoomForDescriptors::make());
        }
        let start = span.start().wrapping_add(done);
        let (len, mut handle, mut descriptor) =
            (driver.allocation_at(start)?.len(), Handle::NULL, -1);
        // SAFETY: the calls write their answers, and the descriptor is new.
        unsafe {
            call!(driver, cuMemRetainAllocationHandle(&mut handle, start))?;
            let exported = call!(
                driver,
                cuMemExportToShareableHandle(&mut descriptor, handle, FILE_DESCRIPTOR, 0)
            );
            (driver.cuMemRelease)(handle);
            files.push(exported.map(|()| OwnedFd::from_raw_fd(descriptor))?);
        }
        description.extend(bytemuck::bytes_of(&Piece { descriptor: descriptor.into(), len }));
        done += len;
    }
    Ok(DeviceShare { description, held: Some(Box::new((files, room))) })
}

/// Raises the soft limit on descriptors to the hard one, for as long as it lives.
///
/// Each piece takes a descriptor until its window is made. PyTorch's have 20 MiB, so a large tensor has
/// several times the 1,024 that a process usually may.
struct RoomForDescriptors;

/// How many there are, and the limit before the first.
static ROOMS: Mutex<(usize, Option<u64>)> = Mutex::new((0, None));

impl RoomForDescriptors {
    fn make() -> Self {
        let ((rooms, before), limit) = (&mut *lock(&ROOMS), getrlimit(Resource::Nofile));
        if *rooms == 0 {
            *before = limit.current;
            _ = setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit });
        }
        *rooms += 1;
        Self
    }
}

impl Drop for RoomForDescriptors {
    fn drop(&mut self) {
        let ((rooms, before), limit) = (&mut *lock(&ROOMS), getrlimit(Resource::Nofile));
        *rooms -= 1;
        if *rooms == 0 {
            _ = setrlimit(Resource::Nofile, Rlimit { current: *before, ..limit });
        }
    }
}

/// The driver refuses if there is no way between the two GPUs. This process need not see the other.
pub(crate) fn attach(gpu: &Gpu, description: &[u8], len: usize) -> Result<Allocation> {
    const ENABLE_PEER_ACCESS: u32 = 1;
    let foreign = || refusal("it is not CUDA memory");
    let (head, rest) = description.split_at_checked(size_of::<Head>()).ok_or_else(foreign)?;
    let (head, driver) = (bytemuck::pod_read_unaligned::<Head>(head), &gpu.driver);
    let (mut base, _entered) = (ptr::null_mut(), gpu.enter()?);
    if head.process != 0 {
        let pieces = rest.chunks_exact(size_of::<Piece>()).map(bytemuck::pod_read_unaligned);
        return attach_pieces(gpu, head, &pieces.collect::<Vec<_>>(), len);
    }
    let handle = bytemuck::try_pod_read_unaligned(rest).map_err(|_| foreign())?;
    // SAFETY: the driver counts how often a handle is opened, and `export` has checked the range.
    unsafe {
        call!(driver, cuIpcOpenMemHandle_v2(&mut base, handle, ENABLE_PEER_ACCESS))?;
        let owner = gpu.context.release_with(driver.cuIpcCloseMemHandle, base);
        let span = Span::new(base.wrapping_add(head.offset), len);
        Ok(Allocation::new(span, (note_mapped(gpu, head, span), owner)))
    }
}

/// Others use atomics on a mapping, and this GPU can too unless the way there lacks them, as PCIe does.
fn note_mapped(gpu: &Gpu, Head { gpu: owner, .. }: Head, span: Span) -> [Option<Entry>; 2] {
    let (driver, own) = (&gpu.driver, gpu.device());
    let is_owner = |&device: &_| driver.uuid(device).is_ok_and(|uuid| uuid == owner);
    let has_atomics = match driver.devices().into_iter().flatten().find(is_owner) {
        Some(visible) => visible == own || driver.has_peer_atomics(own, visible),
        None => driver.uuid(own).is_ok_and(|own| nvml::has_peer_atomics(own, owner)),
    };
    [Some(gpu.contended.insert(span)), (!has_atomics).then(|| gpu.without_atomics.insert(span))]
}

fn attach_pieces(gpu: &Gpu, head: Head, pieces: &[Piece], len: usize) -> Result<Allocation> {
    let owner = Pid::from_raw(head.process as i32).filter(|_| head.namespace == pid_namespace());
    let owner = owner.ok_or_else(|| refusal("its owner is in another PID namespace"))?;
    let failure =
        |cause| DeviceError(format!("cannot take its descriptor: {}", io::Error::from(cause)));
    let owner = pidfd_open(owner, PidfdFlags::empty()).map_err(failure)?;
    let (driver, total) = (&gpu.driver, pieces.iter().map(|piece| piece.len).sum());
    let mut base = ptr::null_mut();
    // SAFETY: each piece is mapped into addresses that are reserved here, until `mapping` undoes both.
    unsafe {
        call!(driver, cuMemAddressReserve(&mut base, total, 0, 0, 0))?;
        let mut mapping =
            Mapping { context: gpu.context.clone(), reserved: Span::new(base, total), mapped: 0 };
        for piece in pieces {
            let file = pidfd_getfd(&owner, piece.descriptor as c_int, PidfdGetfdFlags::empty());
            let (file, mut handle) = (file.map_err(failure)?, Handle::NULL);
            let descriptor = file.as_raw_fd() as usize;
            call!(
                driver,
                cuMemImportFromShareableHandle(&mut handle, descriptor, FILE_DESCRIPTOR)
            )?;
            let mapped =
                call!(driver, cuMemMap(base.wrapping_add(mapping.mapped), piece.len, 0, handle, 0));
            (driver.cuMemRelease)(handle);
            mapping.mapped += mapped.map(|()| piece.len)?;
        }
        call!(driver, cuMemSetAccess(base, total, &Access::read_and_write(gpu.device()), 1))?;
        let span = mapping.reserved.slice(head.offset, len);
        let span = span.ok_or_else(|| refusal("its pieces are too short"))?;
        Ok(Allocation::new(span, (note_mapped(gpu, head, span), mapping)))
    }
}

struct Mapping {
    context: Arc<Context>,
    reserved: Span,
    mapped: usize,
}

impl Drop for Mapping {
    fn drop(&mut self) {
        if let (Ok(_entered), driver) = (self.context.enter(), &self.context.driver) {
            // SAFETY: the addresses are this mapping's, which nothing uses any more.
            unsafe {
                (driver.cuMemUnmap)(self.reserved.start(), self.mapped);
                (driver.cuMemAddressFree)(self.reserved.start(), self.reserved.len());
            }
        }
    }
}
