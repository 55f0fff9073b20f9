//! The checker's own memory. `malloc`'s might share a page with a watched buffer, and a fault may interrupt `malloc`.

use std::{
    alloc::{GlobalAlloc, Layout},
    ptr,
};

use dlmalloc::{Allocator, Dlmalloc};
use spin::{Yield, mutex::SpinMutex};

/// Makes the system calls itself, since MPI libraries hook the C library's.
struct Pages;

// SAFETY: it hands out new private mappings, and unmaps only what it is given back.
unsafe impl Allocator for Pages {
    fn alloc(&self, size: usize) -> (*mut u8, usize, u32) {
        let (access, flags) =
            (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS);
        // SAFETY: a new mapping replaces nothing.
        match unsafe {
            libc::syscall(libc::SYS_mmap, 0_usize, size, access, flags, -1_isize, 0_usize)
        } {
            -1 => (ptr::null_mut(), 0, 0),
            start => (ptr::with_exposed_provenance_mut(start as usize), size, 0),
        }
    }

    fn remap(&self, _: *mut u8, _: usize, _: usize, _: bool) -> *mut u8 {
        ptr::null_mut()
    }

    fn free_part(&self, start: *mut u8, size: usize, kept: usize) -> bool {
        self.free(start.wrapping_add(kept), size - kept)
    }

    fn free(&self, start: *mut u8, size: usize) -> bool {
        // SAFETY: the allocator has given these pages up.
        unsafe { libc::syscall(libc::SYS_munmap, start, size) == 0 }
    }

    fn can_release_part(&self, _: u32) -> bool {
        true
    }

    fn allocates_zeros(&self) -> bool {
        true
    }

    fn page_size(&self) -> usize {
        // A multiple of every system's.
        64 << 10
    }
}

struct Heap(SpinMutex<Dlmalloc<Pages>, Yield>);

#[global_allocator]
static HEAP: Heap = Heap(SpinMutex::new(Dlmalloc::new_with_allocator(Pages)));

// SAFETY: `Dlmalloc` has the same contract, and the lock gives it one caller at a time.
unsafe impl GlobalAlloc for Heap {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's promise.
        unsafe { self.0.lock().malloc(layout.size(), layout.align()) }
    }

    unsafe fn dealloc(&self, start: *mut u8, layout: Layout) {
        // SAFETY: the caller's promise.
        unsafe { self.0.lock().free(start, layout.size(), layout.align()) }
    }

    unsafe fn realloc(&self, start: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        // SAFETY: the caller's promise.
        unsafe { self.0.lock().realloc(start, layout.size(), layout.align(), size) }
    }
}
