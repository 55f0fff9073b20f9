//! Asks NVIDIA's management library about GPUs that `CUDA_VISIBLE_DEVICES` hides from the driver.

use std::{
    ffi::{CString, c_char, c_int},
    sync::LazyLock,
};

use libloading::Library;

use crate::driver::{Handle, SUCCESS, Status, Uuid};

struct Nvml {
    find: unsafe extern "C" fn(*const c_char, &mut Handle) -> Status,
    peer_status: unsafe extern "C" fn(Handle, Handle, c_int, &mut c_int) -> Status,
    _library: Library,
}

// SAFETY: the library's constructors are harmless, and these are the types of `nvml.h`.
static NVML: LazyLock<Option<Nvml>> = LazyLock::new(|| unsafe {
    let library = Library::new("libnvidia-ml.so.1").ok()?;
    let initialise = *library.get::<unsafe extern "C" fn() -> Status>(b"nvmlInit_v2").ok()?;
    let find = *library.get(b"nvmlDeviceGetHandleByUUID").ok()?;
    let peer_status = *library.get(b"nvmlDeviceGetP2PStatus").ok()?;
    (initialise() == SUCCESS).then_some(Nvml { find, peer_status, _library: library })
});

/// Whether the atomics of one GPU are known to work on the memory of another.
pub(crate) fn has_peer_atomics(gpu: Uuid, other: Uuid) -> bool {
    const ATOMICS: c_int = 3;
    const SUPPORTED: c_int = 0;
    let Some(nvml) = &*NVML else { return false };
    let (mut from, mut to, mut status) = (Handle::NULL, Handle::NULL, -1);
    // SAFETY: each call reads a string or the handles found before it, and writes its answer.
    unsafe {
        (nvml.find)(name(gpu).as_ptr(), &mut from) == SUCCESS
            && (nvml.find)(name(other).as_ptr(), &mut to) == SUCCESS
            && (nvml.peer_status)(from, to, ATOMICS, &mut status) == SUCCESS
            && status == SUPPORTED
    }
}

fn name(uuid: Uuid) -> CString {
    let digits = format!("{:032x}", u128::from_be_bytes(uuid));
    let groups = [0..8, 8..12, 12..16, 16..20, 20..32].map(|group| &digits[group]);
    CString::new(format!("GPU-{}", groups.join("-"))).expect("digits are not zeros")
}
