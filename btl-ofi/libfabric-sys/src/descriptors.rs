//! Keeps the descriptors that libfabric opens for us from the application's children.
//!
//! libfabric opens them without close-on-exec, within any call and on threads of its own, and tells nobody
//! their numbers. `system` and `posix_spawn` run no handler that could find them later. So libfabric's
//! imports of the calls that open them lead here. A descriptor that is opened [`on_our_behalf`] is
//! close-on-exec from the start, and gets a mark by which a forked child drops it. Those that libfabric
//! opens for the application or for Open MPI stay as they would be.

use std::{
    cell::Cell,
    ffi::{CStr, c_int, c_uint, c_void},
    io,
    os::unix::ffi::OsStrExt,
    sync::{
        Once,
        atomic::{AtomicI32, Ordering::SeqCst},
    },
};

use libc::{pthread_attr_t, pthread_t, sockaddr, socklen_t};

use crate::{Library, imports::SharedObject};

const F_SETSIG: c_int = 10;
const F_GETSIG: c_int = 11;

/// The mark is the signal for asynchronous I/O, which libfabric never turns on. Unlike an entry in a list,
/// it ends with the file, and needs no lock. Linux has no use for this signal.
const MARK: c_int = libc::SIGSTKFLT;

/// The highest descriptor that was ever marked.
static HIGHEST: AtomicI32 = AtomicI32::new(-1);

thread_local! {
    static IS_ON_OUR_BEHALF: Cell<bool> = const { Cell::new(false) };
}

/// Runs calls of libfabric. The descriptors that they open are ours, as are those of threads that they start.
#[inline]
pub fn on_our_behalf<T>(calls: impl FnOnce() -> T) -> T {
    IS_ON_OUR_BEHALF.with(|flag| {
        let before = flag.replace(true);
        let result = calls();
        flag.set(before);
        result
    })
}

/// Makes [`on_our_behalf`] work for a library, and for the providers that it has loaded.
///
/// The code of this crate must stay loaded from then on.
pub fn keep_descriptors_from_children(library: &Library) -> io::Result<()> {
    static AT_FORK: Once = Once::new();
    // SAFETY: the handler makes only calls that a forked child may.
    AT_FORK.call_once(|| _ = unsafe { libc::pthread_atfork(None, None, Some(drop_marked)) });
    let replacements = [
        (c"socket", socket as *const ()),
        (c"socketpair", socketpair as *const ()),
        (c"pipe", pipe as *const ()),
        (c"eventfd", eventfd as *const ()),
        (c"accept", accept as *const ()),
        (c"epoll_create", epoll_create as *const ()),
        (c"epoll_create1", epoll_create1 as *const ()),
        (c"pthread_create", pthread_create as *const ()),
    ];
    let is_libfabric = |object: &&SharedObject| {
        object.path == library.path || object.path.as_os_str().as_bytes().ends_with(b"-fi.so")
    };
    let replacement =
        |name: &CStr| replacements.iter().find(|entry| entry.0 == name).map(|entry| entry.1);
    // SAFETY: libfabric keeps its providers until the process ends. Each replacement has its original's type.
    let redirect = |object: &SharedObject| unsafe { object.redirect(replacement) };
    SharedObject::all().iter().filter(is_libfabric).try_for_each(redirect)
}

fn if_ours(flag: c_int) -> c_int {
    if IS_ON_OUR_BEHALF.get() { flag } else { 0 }
}

/// Passes on the result of a call that opens a descriptor.
fn marked(descriptor: c_int) -> c_int {
    if descriptor >= 0 && IS_ON_OUR_BEHALF.get() {
        HIGHEST.fetch_max(descriptor, SeqCst);
        // SAFETY: the command takes a number.
        unsafe { libc::fcntl(descriptor, F_SETSIG, MARK) };
    }
    descriptor
}

/// The same for a call that opens two.
///
/// # Safety
/// It must have filled in `ends` if `code` is zero.
unsafe fn both_marked(code: c_int, ends: *const [c_int; 2]) -> c_int {
    if code == 0 {
        // SAFETY: the caller's promise.
        _ = unsafe { *ends }.map(marked);
    }
    code
}

/// Puts `/dev/null` in their places. libfabric still has the numbers, so the child must not reuse them.
extern "C" fn drop_marked() {
    // SAFETY: only descriptors with the mark are closed, and no thread that uses those lives in the child.
    unsafe {
        let null = libc::open(c"/dev/null".as_ptr(), libc::O_RDWR | libc::O_CLOEXEC);
        for descriptor in 0..=HIGHEST.swap(-1, SeqCst) {
            if libc::fcntl(descriptor, F_GETSIG) == MARK
                && libc::dup3(null, descriptor, libc::O_CLOEXEC) < 0
            {
                libc::close(descriptor);
            }
        }
        libc::close(null);
    }
}

extern "C" fn socket(family: c_int, kind: c_int, protocol: c_int) -> c_int {
    // SAFETY: the call has no preconditions.
    marked(unsafe { libc::socket(family, kind | if_ours(libc::SOCK_CLOEXEC), protocol) })
}

unsafe extern "C" fn socketpair(
    family: c_int,
    kind: c_int,
    protocol: c_int,
    ends: *mut [c_int; 2],
) -> c_int {
    let kind = kind | if_ours(libc::SOCK_CLOEXEC);
    // SAFETY: the contracts are the same.
    unsafe { both_marked(libc::socketpair(family, kind, protocol, ends.cast()), ends) }
}

unsafe extern "C" fn pipe(ends: *mut [c_int; 2]) -> c_int {
    // SAFETY: the contracts are the same.
    unsafe { both_marked(libc::pipe2(ends.cast(), if_ours(libc::O_CLOEXEC)), ends) }
}

extern "C" fn eventfd(count: c_uint, flags: c_int) -> c_int {
    // SAFETY: the call has no preconditions.
    marked(unsafe { libc::eventfd(count, flags | if_ours(libc::EFD_CLOEXEC)) })
}

unsafe extern "C" fn accept(listener: c_int, peer: *mut sockaddr, len: *mut socklen_t) -> c_int {
    // SAFETY: the contracts are the same.
    unsafe {
        match IS_ON_OUR_BEHALF.get() {
            true => marked(libc::accept4(listener, peer, len, libc::SOCK_CLOEXEC)),
            false => libc::accept(listener, peer, len),
        }
    }
}

extern "C" fn epoll_create(_ignored_size: c_int) -> c_int {
    epoll_create1(0)
}

extern "C" fn epoll_create1(flags: c_int) -> c_int {
    // SAFETY: the call has no preconditions.
    marked(unsafe { libc::epoll_create1(flags | if_ours(libc::EPOLL_CLOEXEC)) })
}

/// libfabric cancels some of its threads, which unwinds their stacks.
type ThreadStart = unsafe extern "C-unwind" fn(*mut c_void) -> *mut c_void;

unsafe extern "C" {
    #[link_name = "pthread_create"]
    fn create_thread(
        thread: *mut pthread_t,
        attributes: *const pthread_attr_t,
        start: ThreadStart,
        argument: *mut c_void,
    ) -> c_int;
}

unsafe extern "C" fn pthread_create(
    thread: *mut pthread_t,
    attributes: *const pthread_attr_t,
    start: ThreadStart,
    argument: *mut c_void,
) -> c_int {
    // SAFETY: the contracts are the same. The box goes to the new thread, if there is one.
    unsafe {
        if !IS_ON_OUR_BEHALF.get() {
            return create_thread(thread, attributes, start, argument);
        }
        let call = Box::into_raw(Box::new((start, argument)));
        let code = create_thread(thread, attributes, start_on_our_behalf, call.cast());
        if code != 0 {
            drop(Box::from_raw(call));
        }
        code
    }
}

unsafe extern "C-unwind" fn start_on_our_behalf(call: *mut c_void) -> *mut c_void {
    IS_ON_OUR_BEHALF.set(true);
    // SAFETY: `pthread_create` made the box. It is freed first, so that an unwind has nothing to drop here.
    unsafe {
        let (start, argument) = *Box::from_raw(call.cast::<(ThreadStart, *mut c_void)>());
        start(argument)
    }
}

#[cfg(test)]
mod tests {
    use std::{
        os::fd::{AsRawFd, FromRawFd, OwnedFd},
        ptr,
    };

    use super::*;

    /// Whether a new socket would be kept from an executed child, and from a forked one.
    fn is_new_socket_kept() -> [bool; 2] {
        // SAFETY: the descriptor is new, and the commands take no argument.
        unsafe {
            let socket = OwnedFd::from_raw_fd(socket(libc::AF_UNIX, libc::SOCK_STREAM, 0));
            [(libc::F_GETFD, libc::FD_CLOEXEC), (F_GETSIG, MARK)]
                .map(|(command, value)| libc::fcntl(socket.as_raw_fd(), command) == value)
        }
    }

    /// The same on a thread that libfabric starts, and then cancels.
    fn is_new_socket_of_thread_kept() -> [bool; 2] {
        unsafe extern "C-unwind" {
            fn pthread_cancel(thread: pthread_t) -> c_int;
            fn pause() -> c_int;
        }
        unsafe extern "C-unwind" fn start(answer: *mut c_void) -> *mut c_void {
            // SAFETY: the answer outlives the thread, and this frame has nothing to drop.
            unsafe {
                answer.cast::<[bool; 2]>().write(is_new_socket_kept());
                pthread_cancel(libc::pthread_self());
                loop {
                    pause();
                }
            }
        }
        let (mut thread, mut answer) = (0, [false, true]);
        // SAFETY: the thread is joined before the answer is read.
        unsafe {
            assert_eq!(
                pthread_create(&mut thread, ptr::null(), start, (&raw mut answer).cast()),
                0
            );
            assert_eq!(libc::pthread_join(thread, ptr::null_mut()), 0);
        }
        answer
    }

    #[test]
    fn only_what_is_opened_on_our_behalf_is_kept() {
        for is_kept in [is_new_socket_kept, is_new_socket_of_thread_kept] {
            assert_eq!(on_our_behalf(is_kept), [true; 2]);
            assert_eq!(is_kept(), [false; 2]);
        }
    }
}
