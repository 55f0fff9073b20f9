//! What happens around a `fork`.
//!
//! The child gets a snapshot of memory that behaves [`like_malloc`]'s, a [`lease`](super::lease) on windows, and
//! none of our sockets. `system` and `posix_spawn` run no handler and need none: their child only calls `exec`.
//!
//! No lock is held across the `fork`. Other libraries' handlers run in between, and may wait for threads that
//! allocate or free.

use std::{
    cell::Cell,
    io::{self, Read},
    mem::{self, ManuallyDrop},
    os::{fd::AsRawFd, unix::net::UnixStream},
    sync::{
        Once,
        atomic::{AtomicUsize, Ordering::SeqCst},
    },
};

use nix::{
    errno::Errno,
    sys::socket::{MsgFlags, send},
};

use super::{
    child::{become_child, is_child},
    lease::Lease,
    like_malloc, server, stack,
};

static UNDER_WAY: AtomicUsize = AtomicUsize::new(0);

/// What the handler before a `fork` leaves for those after it.
struct Fork {
    leases: Vec<Lease>,
    /// The parent's end and the child's. The child sends a byte when it has its snapshot.
    channel: io::Result<(UnixStream, UnixStream)>,
}

thread_local! {
    /// It has no destructor, since a program may fork after those have run, as in `atexit`.
    static FORK: Cell<Option<ManuallyDrop<Fork>>> = const { Cell::new(None) };
}

/// The handlers that were installed first run nearest to the `fork`, so call this early.
pub(super) fn install_handlers() {
    static HANDLERS: Once = Once::new();
    // SAFETY: the handlers are plain functions, which the C library forgets when it unloads them.
    HANDLERS.call_once(|| unsafe {
        libc::pthread_atfork(Some(prepare), Some(in_parent), Some(in_child));
    });
}

/// Whether a child may be taking its snapshot.
pub(super) fn is_under_way() -> bool {
    UNDER_WAY.load(SeqCst) > 0
}

extern "C" fn prepare() {
    // A child's own children need nothing more: they inherit its copies and its leases.
    if !is_child() {
        stack::unshare();
        UNDER_WAY.fetch_add(1, SeqCst);
        let fork = Fork { leases: Lease::take_all(), channel: UnixStream::pair() };
        FORK.set(Some(ManuallyDrop::new(fork)));
    }
}

extern "C" fn in_parent() {
    let Some(Fork { leases, channel }) = FORK.take().map(ManuallyDrop::into_inner) else { return };
    // It says why the `fork` failed, if it did.
    let errno = Errno::last_raw();
    drop(leases);
    if let Ok((mut own, childs)) = channel
        && like_malloc::is_in_use()
    {
        // Now the wait also ends if there is no child, or if it dies.
        drop(childs);
        let _ = own.read_exact(&mut [0]);
    }
    UNDER_WAY.fetch_sub(1, SeqCst);
    Errno::set_raw(errno);
}

extern "C" fn in_child() {
    become_child();
    let Some(Fork { leases, channel }) = FORK.take().map(ManuallyDrop::into_inner) else { return };
    mem::forget(leases);
    // SAFETY: this is the new child.
    unsafe { server::close_sockets() };
    if !like_malloc::is_in_use() {
        return;
    }
    let snapshot = channel.and_then(|(parents, own)| {
        // The snapshot may need a descriptor.
        drop(parents);
        // SAFETY: this is the new child.
        unsafe { like_malloc::take_snapshot() }?;
        // The parent may have died.
        let _ = send(own.as_raw_fd(), &[0], MsgFlags::MSG_NOSIGNAL);
        Ok(())
    });
    if let Err(cause) = snapshot {
        // A handler cannot make the `fork` fail, and the child must not go on in its parent's memory.
        like_malloc::end_process("a forked child cannot copy its parent's memory", &cause);
    }
}
