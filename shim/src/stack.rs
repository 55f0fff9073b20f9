//! The calling thread's stack, split where the application has called MPI.

use std::{
    ffi::{CStr, OsStr, c_int},
    mem::MaybeUninit,
    ops::Range,
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
    ptr,
    sync::Mutex,
};

use rsrdma_profile::format::Stack;

use crate::{loader, process::lock};

/// How many of the application's frames are kept. Libraries such as Global Arrays take several.
const DEPTH: usize = 8;

struct Object {
    path: PathBuf,
    addresses: Range<usize>,
    /// What loading has added to the addresses in its file.
    bias: usize,
}

/// Those that stacks have passed through. A [`Stack`] has indices of it.
static OBJECTS: Mutex<Vec<Object>> = Mutex::new(Vec::new());

fn return_addresses() -> Vec<usize> {
    let mut frames = [ptr::null_mut(); 24];
    // SAFETY: it is told the room.
    let found = unsafe { libc::backtrace(frames.as_mut_ptr(), frames.len() as c_int) };
    frames[..found as usize].iter().map(|frame| frame.addr()).collect()
}

/// The frames above MPI and this component.
pub fn of_application() -> Stack {
    let (frames, mut objects) = (return_addresses(), lock(&OBJECTS));
    let locate = |address: usize| {
        let index = objects.iter().position(|object| object.addresses.contains(&address)).or_else(
            || {
                objects.push(load_object_at(address)?);
                Some(objects.len() - 1)
            },
        )?;
        let name = objects[index].path.file_name().unwrap_or_default().as_bytes();
        let is_mpi = [&b"libmpi"[..], b"libopen_mpi", b"libopen-pal", b"mca_"]
            .iter()
            .any(|start| name.starts_with(start));
        Some((is_mpi, (index as u32, (address - objects[index].bias) as u64)))
    };
    let frames = frames.into_iter().map_while(locate).skip_while(|&(is_mpi, _)| is_mpi);
    frames.map(|(_, frame)| frame).take(DEPTH).collect()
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
    Some(Object { path: path.canonicalize().unwrap_or_else(|_| path.into()), addresses, bias })
}

/// The MPI function that this thread is in.
pub fn mpi_call() -> Option<String> {
    return_addresses().into_iter().find_map(|address| {
        let mut info = MaybeUninit::<libc::Dl_info>::zeroed();
        // SAFETY: it fills the record, whose name is null or a string of an object that is on the stack.
        let name = unsafe {
            libc::dladdr(ptr::without_provenance(address), info.as_mut_ptr());
            CStr::from_ptr(info.assume_init().dli_sname.as_ref()?).to_str().ok()?
        };
        Some(name.trim_start_matches('P')).filter(|name| name.starts_with("MPI_")).map(String::from)
    })
}
