//! Redirects the functions that a loaded library imports, by rewriting its global offset table.
//!
//! That changes the calls of one library, and no code. All others still reach the original.

use std::{
    ffi::{CStr, OsStr, c_char, c_int, c_void},
    io,
    os::unix::ffi::OsStrExt,
    path::PathBuf,
    ptr, slice,
    sync::atomic::{AtomicPtr, Ordering::SeqCst},
};

use libc::{Elf64_Phdr, Elf64_Sym};

const DT_NULL: i64 = 0;
const DT_PLTRELSZ: i64 = 2;
const DT_STRTAB: i64 = 5;
const DT_SYMTAB: i64 = 6;
const DT_RELA: i64 = 7;
const DT_RELASZ: i64 = 8;
const DT_JMPREL: i64 = 23;

/// `Elf64_Dyn`.
#[repr(C)]
struct Dynamic {
    tag: i64,
    value: usize,
}

/// `Elf64_Rela`.
#[repr(C)]
struct Relocation {
    offset: usize,
    symbol_and_type: usize,
    addend: isize,
}

/// A shared object of this process.
pub struct SharedObject {
    /// Its file. The executable has none.
    pub path: PathBuf,
    base: usize,
    segments: Vec<Elf64_Phdr>,
}

impl SharedObject {
    /// All that are loaded now.
    pub fn all() -> Vec<Self> {
        unsafe extern "C" fn add(
            info: *mut libc::dl_phdr_info,
            _: usize,
            all: *mut c_void,
        ) -> c_int {
            // SAFETY: the loader describes an object, and `all` is the vector below.
            unsafe {
                let info = &*info;
                (*all.cast::<Vec<SharedObject>>()).push(SharedObject {
                    path: OsStr::from_bytes(CStr::from_ptr(info.dlpi_name).to_bytes()).into(),
                    base: info.dlpi_addr as usize,
                    segments: slice::from_raw_parts(info.dlpi_phdr, info.dlpi_phnum.into()).into(),
                });
            }
            0
        }
        let mut all = Vec::new();
        // SAFETY: the vector outlives the call.
        unsafe { libc::dl_iterate_phdr(Some(add), (&raw mut all).cast()) };
        all
    }

    /// Makes it call the replacement of each function whose name has one.
    ///
    /// # Safety
    /// It must still be loaded. Each replacement must keep its original's contract, and stay loaded.
    pub unsafe fn redirect(
        &self,
        replacement: impl Fn(&CStr) -> Option<*const ()>,
    ) -> io::Result<()> {
        // SAFETY: the loader has used the same tables, and has stored each function's address at the offset.
        unsafe {
            let (symbols, names) = (self.table::<Elf64_Sym>(DT_SYMTAB), self.table(DT_STRTAB));
            let (Some(symbols), Some::<*const c_char>(names)) = (symbols, names) else {
                return Err(io::ErrorKind::InvalidData.into());
            };
            let tables = [(DT_JMPREL, DT_PLTRELSZ), (DT_RELA, DT_RELASZ)];
            let relocations = tables.into_iter().filter_map(|(table, bytes)| {
                let len = self.dynamic(bytes)? / size_of::<Relocation>();
                Some(slice::from_raw_parts(self.table::<Relocation>(table)?, len))
            });
            for relocation in relocations.flatten().filter(|relocation| relocation.addend == 0) {
                let symbol = &*symbols.add(relocation.symbol_and_type >> 32);
                let name = CStr::from_ptr(names.add(symbol.st_name as usize));
                if let Some(function) = replacement(name) {
                    self.store(self.base + relocation.offset, function)?;
                }
            }
        }
        Ok(())
    }

    fn segment(&self, kind: u32) -> Option<(usize, usize)> {
        let segment = self.segments.iter().find(|segment| segment.p_type == kind)?;
        Some((self.base + segment.p_vaddr as usize, segment.p_memsz as usize))
    }

    /// # Safety
    /// It must still be loaded.
    unsafe fn dynamic(&self, tag: i64) -> Option<usize> {
        let (start, bytes) = self.segment(libc::PT_DYNAMIC)?;
        let entries = ptr::with_exposed_provenance::<Dynamic>(start);
        // SAFETY: the segment is an array of such entries.
        let entries = unsafe { slice::from_raw_parts(entries, bytes / size_of::<Dynamic>()) };
        let mut entries = entries.iter().take_while(|entry| entry.tag != DT_NULL);
        Some(entries.find(|entry| entry.tag == tag)?.value)
    }

    /// # Safety
    /// It must still be loaded.
    unsafe fn table<T>(&self, tag: i64) -> Option<*const T> {
        // SAFETY: the caller's promise.
        let value = unsafe { self.dynamic(tag) }?;
        // glibc turns these offsets into addresses, unless the segment is read-only.
        let address = if value < self.base { self.base + value } else { value };
        Some(ptr::with_exposed_provenance(address))
    }

    /// # Safety
    /// `slot` must be where it keeps the address of a function that `function` may replace.
    unsafe fn store(&self, slot: usize, function: *const ()) -> io::Result<()> {
        // SAFETY: the call has no preconditions.
        let page_len = unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as usize;
        let page = |address| address - address % page_len;
        // The loader has protected the pages that end within this segment.
        let is_protected = (self.segment(libc::PT_GNU_RELRO))
            .is_some_and(|(start, len)| (page(start)..page(start + len)).contains(&slot));
        let protect = |protection| {
            let start = ptr::with_exposed_provenance_mut(page(slot));
            // SAFETY: the page stays readable.
            match is_protected && unsafe { libc::mprotect(start, page_len, protection) } != 0 {
                true => Err(io::Error::last_os_error()),
                false => Ok(()),
            }
        };
        protect(libc::PROT_READ | libc::PROT_WRITE)?;
        // SAFETY: the slot is writable now. A thread that calls through it gets one function or the other.
        unsafe { AtomicPtr::from_ptr(ptr::with_exposed_provenance_mut(slot)) }
            .store(function.cast_mut(), SeqCst);
        protect(libc::PROT_READ)
    }
}
