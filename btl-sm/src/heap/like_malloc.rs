//! Makes shared memory that stands in for `malloc`'s behave as private memory does.
//!
//! | The program | Gets on private memory | So for a listed chunk |
//! |---|---|---|
//! | Forks | A snapshot | The child copies its pages, while the parent waits |
//! | Forks on a stack in a block | A stack for each process | The pages in use first become [private](super::stack) |
//! | Calls `madvise(MADV_DONTNEED)` | Zeros | A memory hook removes the pages from the file |
//! | Calls `mremap` | Pages that outlive the block | A memory hook first makes them private |

use std::{
    io::{self, Write},
    ops::Range,
    ptr,
};

use bytemuck::{Pod, Zeroable};
use nix::{errno::Errno, sys::mman::ProtFlags};

use super::{
    child::is_child,
    file::BackingFile,
    pages::PAGE,
    registry::{Entry, Registry},
    unhooked,
    view::View,
};

static CHUNKS: Registry<Listed> = Registry::new();

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Listed {
    pub view: View,
    /// The address of its [`BackingFile`].
    file: usize,
}

/// # Safety
/// The file must stay where it is, and the view mapped, until the entry is dropped.
pub(super) unsafe fn list(view: View, file: &BackingFile) -> Entry {
    CHUNKS.insert(Listed { view, file: ptr::from_ref(file).expose_provenance() })
}

pub(super) fn is_in_use() -> bool {
    CHUNKS.iter().next().is_some()
}

pub(super) fn chunks_among(addresses: &Range<usize>) -> impl Iterator<Item = Listed> {
    CHUNKS.iter().filter(|chunk| !chunk.view.pages_among(addresses).is_empty())
}

/// Whether any of the addresses belong to a heap with [`Purpose::Malloc`](super::Purpose::Malloc), and are
/// shareable. It neither waits nor allocates.
pub fn stands_in_for_malloc(addresses: Range<usize>) -> bool {
    !is_child() && chunks_among(&addresses).next().is_some()
}

/// Whether all of the addresses still show a listed chunk.
pub(super) fn is_shareable(addresses: Range<usize>) -> bool {
    let holds_all = |view: View| view.start <= addresses.start && addresses.end <= view.end;
    chunks_among(&addresses).any(|chunk| holds_all(chunk.view) && chunk.view.shows(&addresses))
}

/// Does to such memory what `madvise(MADV_DONTNEED)` does to private memory, and leaves any other alone.
///
/// It is for a memory hook, so it neither waits nor allocates.
///
/// # Safety
/// The program must be giving that advice for these addresses.
pub unsafe fn zero_dropped_pages(addresses: Range<usize>) {
    // The kernel is about to refuse such a start.
    if is_child() || !addresses.start.is_multiple_of(*PAGE) {
        return;
    }
    let errno = Errno::last_raw();
    for chunk in chunks_among(&addresses) {
        // SAFETY: the program has a block in the chunk, and gives up these pages of it.
        let _ = chunk.view.visit_parts(&addresses, |pages, _| unsafe { chunk.zero(pages) });
    }
    Errno::set_raw(errno);
}

/// Replaces such memory with a private copy, and leaves any other alone. It is for a memory hook too.
///
/// # Safety
/// The program must be about to move these addresses with `mremap`.
pub unsafe fn unshare_pages(addresses: Range<usize>) {
    for chunk in chunks_among(&addresses).filter(|_| !is_child()) {
        // SAFETY: the program has a block in the chunk, and cannot be using pages that it moves.
        let copy = |pages, access| unsafe { chunk.copy(pages, access) };
        if let Err(cause) = chunk.view.visit_parts(&addresses, copy) {
            end_process("cannot copy memory that the program moves", &cause);
        }
    }
}

/// For where no error can be returned, and locks may be held for good, as those of `malloc` or `stderr`.
pub(super) fn end_process(what: &str, cause: &io::Error) -> ! {
    let mut line = io::Cursor::new([0; 128]);
    let cause = cause.raw_os_error().map_or("unknown", |code| Errno::from_raw(code).desc());
    let _ = writeln!(line, "rsrdma: {what}: {cause}");
    let _ = nix::unistd::write(io::stderr(), &line.get_ref()[..line.position() as usize]);
    // SAFETY: ending the process is always sound.
    unsafe { libc::_exit(1) }
}

/// Replaces every listed chunk with a private copy.
///
/// # Safety
/// This must be a new child of the process that listed them, with one thread.
pub(super) unsafe fn take_snapshot() -> io::Result<()> {
    CHUNKS.iter().try_for_each(|chunk| {
        let all = chunk.view.start..chunk.view.end;
        // SAFETY: the caller's promise.
        chunk.view.visit_parts(&all, |pages, access| unsafe { chunk.copy(pages, access) })
    })
}

impl Listed {
    /// # Safety
    /// The chunk must stay listed meanwhile.
    pub unsafe fn file(&self) -> &BackingFile {
        // SAFETY: so the file stays too, as `list` demands.
        unsafe { &*ptr::with_exposed_provenance(self.file) }
    }

    /// # Safety
    /// The pages must show the file, and be those of a live block whose owner gives them up.
    unsafe fn zero(&self, pages: Range<usize>) -> io::Result<()> {
        // SAFETY: the caller's promise.
        let file = unsafe {
            // Where the program's own call will fail, as on locked pages, the contents must stay.
            unhooked::advise(pages.clone(), libc::MADV_DONTNEED)?;
            self.file()
        };
        let bytes = self.view.in_file(&pages);
        // SAFETY: as above.
        if unsafe { unhooked::advise(pages, libc::MADV_REMOVE) }.is_err() {
            // Older kernels want write access for that.
            file.punch_hole(bytes.clone());
        }
        Ok(file.reserve(bytes)?)
    }

    /// Holes in the file cost nothing.
    ///
    /// # Safety
    /// The pages must show the file, the chunk must stay listed, and no other thread may use them.
    unsafe fn copy(&self, pages: Range<usize>, access: ProtFlags) -> io::Result<()> {
        let (bytes, memory) = (self.view.in_file(&pages), ptr::with_exposed_provenance_mut::<u8>);
        // SAFETY: the caller's promise. The pages end up with the same contents and access.
        unsafe {
            if self.file().file().is_some() {
                unhooked::map_zeros(Some(pages.start), pages.len())?;
                for data in self.file().data_in(bytes.clone()) {
                    let start = memory(pages.start + (data.start - bytes.start) as usize);
                    let part = std::slice::from_raw_parts_mut(start, (data.end - data.start) as _);
                    self.file().read(part, data.start)?;
                }
            } else {
                // The program has closed the descriptor, so only the mapping still leads to the bytes.
                let copy = unhooked::map_zeros(None, pages.len())?;
                unhooked::protect(pages.clone(), ProtFlags::PROT_READ)?;
                memory(copy).copy_from_nonoverlapping(memory(pages.start), pages.len());
                unhooked::move_over(copy, pages.clone())?;
            }
            Ok(unhooked::protect(pages, access)?)
        }
    }
}
