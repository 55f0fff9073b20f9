//! Asks the dynamic loader what the process has loaded.

use std::{
    ffi::{CStr, CString, c_int, c_void},
    slice,
};

/// The executable, or one shared library.
pub struct Object<'a>(&'a libc::dl_phdr_info);

impl Object<'_> {
    /// The path that it was loaded from. The executable's is empty.
    fn path(&self) -> &CStr {
        // SAFETY: the loader names every object, and keeps it loaded while it is visited.
        unsafe { CStr::from_ptr(self.0.dlpi_name) }
    }

    /// The most bytes that its thread-local data takes in each thread, with padding.
    pub fn thread_local_bytes(&self) -> usize {
        // SAFETY: the loader gives the number of program headers with their address.
        let headers = unsafe { slice::from_raw_parts(self.0.dlpi_phdr, self.0.dlpi_phnum.into()) };
        let segments = headers.iter().filter(|header| header.p_type == libc::PT_TLS);
        // The alignment can be lost three times: at the stack's end, its control block, and the segment.
        segments.map(|segment| (segment.p_memsz + 3 * segment.p_align) as usize).sum()
    }
}

/// How often the process has loaded an object. While this stays the same, there is no new one.
pub fn load_count() -> u64 {
    find_map(|object| Some(object.0.dlpi_adds)).unwrap_or_default()
}

/// The path of a loaded library whose file name starts with `prefix`.
pub fn find_library(prefix: &str) -> Option<CString> {
    find_map(|object| {
        let name = object.path().to_bytes().rsplit(|&byte| byte == b'/').next()?;
        name.starts_with(prefix.as_bytes()).then(|| object.path().into())
    })
}

/// Visits the loaded objects until `visit` has an answer. It must not call the loader.
pub fn find_map<T>(mut visit: impl FnMut(Object<'_>) -> Option<T>) -> Option<T> {
    type Visitor<'a> = &'a mut dyn FnMut(Object<'_>) -> bool;

    unsafe extern "C" fn call(info: *mut libc::dl_phdr_info, _: usize, data: *mut c_void) -> c_int {
        // SAFETY: the loader passes a valid record, and the pointer that it was given below.
        unsafe { (*data.cast::<Visitor<'_>>())(Object(&*info)) }.into()
    }

    let mut answer = None;
    let mut visitor: Visitor<'_> = &mut |object| {
        answer = visit(object);
        answer.is_some()
    };
    // SAFETY: `call` takes its data for a `Visitor`, which outlives the walk.
    unsafe { libc::dl_iterate_phdr(Some(call), (&raw mut visitor).cast()) };
    answer
}
