//! A `fork` on a stack that lies in a block, as a coroutine's or a thread's may.
//!
//! Parent and child both run there before the child has its snapshot, so those pages become private first.

use std::{
    hint::black_box,
    io,
    ops::Range,
    os::fd::AsRawFd,
    ptr,
    sync::atomic::{AtomicU8, Ordering::Relaxed},
};

use nix::{errno::Errno, sys::mman::ProtFlags};

use super::{
    like_malloc::{Listed, chunks_among, end_process},
    pages::PAGE,
    unhooked,
};

/// How much more of the stack the handlers of a `fork` may use.
const FOR_HANDLERS: usize = 32 << 10;

/// Makes private what a `fork` uses of the caller's stack, if that is shareable.
pub(super) fn unshare() {
    let here = ptr::from_mut(black_box(&mut 0_u8)).addr();
    let Some(chunk) = chunks_among(&(here..here + 1)).next() else { return };
    // SAFETY: it has no conditions.
    let descriptor = unsafe { libc::pthread_self() } as usize;
    // The top of a thread's own stack has its descriptor and its variables.
    let top = if (here..chunk.view.end).contains(&descriptor) { descriptor } else { here };
    let in_use = (here - FOR_HANDLERS).max(chunk.view.start + *PAGE)..top + *PAGE;
    let unshared = chunk.view.visit_parts(&in_use, |pages, access| {
        let former = unhooked::duplicate(pages.start, pages.len())?;
        let former = former..former + pages.len();
        // SAFETY: the chunk stays listed while this thread runs in it, and `former` is this function's.
        unsafe {
            map_privately(chunk, pages.clone(), access)?;
            if pages.contains(&descriptor) {
                wake_joiner(former.start + (descriptor - pages.start)..former.end);
            }
            unhooked::unmap(former);
        }
        Ok(())
    });
    if let Err(cause) = unshared {
        end_process("cannot fork on a stack in shareable memory", &cause);
    }
}

/// It takes one step, so the pages may be in use. The memory hooks tell the windows on them.
///
/// # Safety
/// The pages must show the chunk's file, and the chunk must stay listed.
unsafe fn map_privately(chunk: Listed, pages: Range<usize>, access: ProtFlags) -> io::Result<()> {
    let (flags, offset) = (libc::MAP_PRIVATE | libc::MAP_FIXED, chunk.view.in_file(&pages).start);
    let memory = ptr::with_exposed_provenance_mut::<u8>;
    // SAFETY: the caller's promise. The pages keep their contents and access.
    unsafe {
        let file = chunk.file().file().ok_or(Errno::EBADF)?.as_raw_fd();
        let start = memory(pages.start).cast();
        Errno::result(libc::mmap(start, pages.len(), access.bits(), flags, file, offset as _))?;
        // Until it is written, a private page still follows the file.
        for page in pages.step_by(*PAGE).filter(|_| access.contains(ProtFlags::PROT_WRITE)) {
            AtomicU8::from_ptr(memory(page)).fetch_add(black_box(0), Relaxed);
        }
    }
    Ok(())
}

/// `pthread_join` sleeps on a word of the thread's descriptor, and the kernel knows that word by its page.
/// So the sleeper has to look again, or it would miss the thread's end. Which word it is depends on the C library.
fn wake_joiner(former_descriptor: Range<usize>) {
    for word in former_descriptor.step_by(size_of::<i32>()) {
        // SAFETY: it touches no memory, and a sleeper on a futex must expect to be woken for nothing.
        unsafe { libc::syscall(libc::SYS_futex, word, libc::FUTEX_WAKE, i32::MAX) };
    }
}
