//! The calling thread's stack, split where the application has called MPI.

use std::{
    ffi::{CStr, OsStr, c_int, c_void},
    mem::MaybeUninit,
    ops::Range,
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
    ptr,
    sync::Mutex,
};

use rsrdma_abi::{is_part_of_mpi, loader};
use rsrdma_profile::format::Stack;

use crate::mutex::lock;

/// No walk goes further.
const MOST_FRAMES: usize = 24;

struct Object {
    path: PathBuf,
    addresses: Range<usize>,
    /// What loading has added to the addresses in its file.
    bias: usize,
    is_mpi: bool,
}

/// Those that stacks have passed through. A [`Stack`] has indices of it.
static OBJECTS: Mutex<Vec<Object>> = Mutex::new(Vec::new());

// The unwinder that Rust's own panics use. Unlike `backtrace`, it can stop early.
unsafe extern "C" {
    fn _Unwind_Backtrace(
        step: unsafe extern "C" fn(*mut c_void, *mut c_void) -> c_int,
        argument: *mut c_void,
    ) -> c_int;
    fn _Unwind_GetIP(frame: *mut c_void) -> usize;
}

/// Gives `visit` the return addresses from here outwards, for as long as it returns true.
fn walk<F: FnMut(usize) -> bool>(visit: F) {
    unsafe extern "C" fn step<F: FnMut(usize) -> bool>(
        frame: *mut c_void,
        state: *mut c_void,
    ) -> c_int {
        const GO_ON: c_int = 0;
        const END_OF_STACK: c_int = 5;
        // SAFETY: the unwinder passes its own frame, and the argument below.
        let ((visit, left), address) =
            unsafe { (&mut *state.cast::<(F, usize)>(), _Unwind_GetIP(frame)) };
        *left -= 1;
        if visit(address) && *left > 0 { GO_ON } else { END_OF_STACK }
    }
    // SAFETY: the argument outlives the walk.
    unsafe { _Unwind_Backtrace(step::<F>, ptr::from_mut(&mut (visit, MOST_FRAMES)).cast()) };
}

/// Up to `depth` frames above MPI and rsrdma.
pub fn of_application(depth: usize) -> Stack {
    let mut stack = Stack::with_capacity(depth);
    walk(|address| {
        let Some((is_mpi, frame)) = locate(address) else { return false };
        if !(is_mpi && stack.is_empty()) {
            stack.push(frame);
        }
        stack.len() < depth
    });
    stack
}

/// Whether an address is in MPI or rsrdma, and its place in [`OBJECTS`].
fn locate(address: usize) -> Option<(bool, (u32, u64))> {
    let mut objects = lock(&OBJECTS);
    let known = objects.iter().position(|object| object.addresses.contains(&address));
    let index = known.or_else(|| {
        objects.push(load_object_at(address)?);
        Some(objects.len() - 1)
    })?;
    let Object { is_mpi, bias, .. } = objects[index];
    Some((is_mpi, (index as u32, (address - bias) as u64)))
}

/// The files that stacks refer to.
pub fn objects() -> Vec<PathBuf> {
    lock(&OBJECTS).iter().map(|object| object.path.clone()).collect()
}

fn load_object_at(address: usize) -> Option<Object> {
    let found = loader::find_map(|object| {
        Some((object.segment_at(address)?, object.bias(), object.path().to_owned()))
    });
    let (addresses, bias, path) = found?;
    let path = if path.is_empty() { c"/proc/self/exe" } else { &path };
    let path = Path::new(OsStr::from_bytes(path.to_bytes()));
    let path = path.canonicalize().unwrap_or_else(|_| path.into());
    let is_mpi = is_part_of_mpi(&path) || addresses.contains(&(locate as *const ()).addr());
    Some(Object { path, addresses, bias, is_mpi })
}

/// The MPI function that this thread is in.
pub fn mpi_call() -> Option<String> {
    let mut addresses = Vec::new();
    walk(|address| {
        addresses.push(address);
        true
    });
    addresses.into_iter().find_map(|address| {
        let mut info = MaybeUninit::<libc::Dl_info>::zeroed();
        // SAFETY: it fills the record, whose name is null or a string of an object that is on the stack.
        let name = unsafe {
            libc::dladdr(ptr::without_provenance(address), info.as_mut_ptr());
            CStr::from_ptr(info.assume_init().dli_sname.as_ref()?).to_str().ok()?
        };
        Some(name.trim_start_matches('P')).filter(|name| name.starts_with("MPI_")).map(String::from)
    })
}
