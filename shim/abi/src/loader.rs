//! Asks the dynamic loader what the process has loaded.

use std::{
    ffi::{CStr, CString, c_int, c_void},
    ops::Range,
    ptr::{self, NonNull},
    slice,
    sync::atomic::AtomicUsize,
};

/// The executable, or one shared library.
pub struct Object<'a>(&'a libc::dl_phdr_info);

impl Object<'_> {
    /// The path that it was loaded from. The executable's is empty.
    pub fn path(&self) -> &CStr {
        // SAFETY: the loader names every object, and keeps it loaded while it is visited.
        unsafe { CStr::from_ptr(self.0.dlpi_name) }
    }

    /// What loading has added to the addresses in its file.
    pub fn bias(&self) -> usize {
        self.0.dlpi_addr as usize
    }

    fn segments(&self, kind: u32) -> impl Iterator<Item = &libc::Elf64_Phdr> {
        // SAFETY: the loader gives the number of program headers with their address.
        let headers = unsafe { slice::from_raw_parts(self.0.dlpi_phdr, self.0.dlpi_phnum.into()) };
        headers.iter().filter(move |header| header.p_type == kind)
    }

    fn addresses(&self, segment: &libc::Elf64_Phdr) -> Range<usize> {
        let start = self.bias() + segment.p_vaddr as usize;
        start..start + segment.p_memsz as usize
    }

    fn header_at(&self, address: usize) -> Option<&libc::Elf64_Phdr> {
        self.segments(libc::PT_LOAD).find(|segment| self.addresses(segment).contains(&address))
    }

    /// The addresses of its segment that has `address`.
    pub fn segment_at(&self, address: usize) -> Option<Range<usize>> {
        self.header_at(address).map(|segment| self.addresses(segment))
    }

    /// Where in its file the byte at `address` comes from.
    pub fn file_offset(&self, address: usize) -> Option<u64> {
        let segment = self.header_at(address)?;
        Some(segment.p_offset + (address - self.addresses(segment).start) as u64)
    }

    /// The most bytes that its thread-local data takes in each thread, with padding.
    pub fn thread_local_bytes(&self) -> usize {
        let segments = self.segments(libc::PT_TLS);
        // The alignment can be lost three times: at the stack's end, its control block, and the segment.
        segments.map(|segment| (segment.p_memsz + 3 * segment.p_align) as usize).sum()
    }
}

/// How often the process has loaded an object. While this stays the same, there is no new one.
pub fn load_count() -> u64 {
    find_map(|object| Some(object.0.dlpi_adds)).unwrap_or_default()
}

/// A word that is zero until the process loads another object: the last one's link to the next.
///
/// That object is never unloaded from now on, since the word would go with it.
pub fn watch_loads() -> Option<&'static AtomicUsize> {
    /// The public part of `struct link_map`, up to `l_next`.
    #[repr(C)]
    struct LinkMap([usize; 3], AtomicUsize);

    let mut last = CString::default();
    find_map(|object| {
        object.path().clone_into(&mut last);
        None::<()>
    });
    let mut map = ptr::null::<LinkMap>();
    // SAFETY: this loads nothing, and the handle, which keeps its link map, is never closed.
    unsafe {
        let handle = libc::dlopen(last.as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD);
        if !handle.is_null() {
            libc::dlinfo(handle, libc::RTLD_DI_LINKMAP, (&raw mut map).cast());
        }
        map.as_ref().map(|map| &map.1)
    }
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

/// The file that the code or data at an address was loaded from. The executable's is empty.
pub fn file_at(address: usize) -> Option<CString> {
    find_map(|object| object.segment_at(address).map(|_| object.path().to_owned()))
}

/// The first definition of a symbol in any library but the one that this code is in, in whichever scope.
pub fn find_definition(name: &str) -> Option<NonNull<c_void>> {
    let (own, name, mut paths) =
        (file_at((find_definition as *const ()).addr()), CString::new(name).ok()?, Vec::new());
    find_map::<()>(|object| {
        paths.push(object.path().to_owned());
        None
    });
    // The executable's handle would search the global scope.
    let mut others = paths.iter().filter(|&path| !path.is_empty() && Some(path) != own.as_ref());
    // SAFETY: this loads nothing, and gives back each reference that it takes.
    others.find_map(|path| unsafe {
        let library =
            NonNull::new(libc::dlopen(path.as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD))?;
        let found = libc::dlsym(library.as_ptr(), name.as_ptr());
        libc::dlclose(library.as_ptr());
        NonNull::new(found)
    })
}

/// Takes some files out of `LD_PRELOAD`, so that the children of this process do not load them.
pub fn drop_preloads(is_ours: impl Fn(&[u8]) -> bool) {
    // SAFETY: the text only gets shorter, in place. `setenv` could move the environment under another thread.
    unsafe {
        let Some(text) = libc::getenv(c"LD_PRELOAD".as_ptr()).as_mut().map(ptr::from_mut) else {
            return;
        };
        let files: Vec<_> =
            CStr::from_ptr(text).to_bytes().split(|byte| b": ".contains(byte)).collect();
        if files.iter().any(|file| is_ours(file)) {
            let others =
                files.into_iter().filter(|file| !is_ours(file)).collect::<Vec<_>>().join(&b':');
            text.copy_from([&others[..], &[0]].concat().as_ptr().cast(), others.len() + 1);
        }
    }
}
