//! Hands a heap's file to peers that the kernel keeps out of `/proc/PID/fd`.
//!
//! That is so between user namespaces, and for a process that is not dumpable. The owner then listens on
//! an abstract socket, which vanishes with it, from a thread, since it may be blocked when a peer asks.
//! A client must be of the same user and send the heap's id. The id matters where a namespace maps no
//! users, since all of them then look alike.

use std::{
    fs::{self, File},
    io::{self, IoSlice, IoSliceMut, Read},
    mem,
    os::{
        fd::{AsFd, AsRawFd, FromRawFd, RawFd},
        linux::net::SocketAddrExt,
        unix::net::{SocketAddr, UnixListener, UnixStream},
    },
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
    thread::{self, JoinHandle},
    time::{Duration, Instant},
};

use nix::{
    cmsg_space,
    errno::Errno,
    poll::{PollFd, PollFlags, PollTimeout, poll},
    sys::{
        prctl,
        socket::{
            ControlMessage, ControlMessageOwned, MsgFlags, Shutdown, UnixAddr, getpeername,
            getsockname, getsockopt, recvmsg, send, sendmsg, shutdown, sockopt::PeerCredentials,
        },
    },
    unistd::geteuid,
};

use super::{Spawn, child::is_child};
use crate::host::stable_hash;

/// How long each side waits for the other's message.
const TIMEOUT: Duration = Duration::from_secs(20);

/// The pause after a failure to accept, as when the process has no descriptor left.
const BACK_OFF: Duration = Duration::from_millis(10);

const NAME_PREFIX: &str = "rsrdma-";

/// Most processes never have a socket of ours, and need not look for one.
static MAY_HAVE_SOCKETS: AtomicBool = AtomicBool::new(false);

/// Serves until it is dropped.
pub(super) struct Server {
    listener: Arc<UnixListener>,
    thread: Option<JoinHandle<()>>,
}

impl Server {
    /// `file` must stay open for as long as the server lives.
    pub fn start(heap: u64, file: RawFd, spawn: Spawn) -> io::Result<Self> {
        let listener = Arc::new(UnixListener::bind_addr(&address(heap)?)?);
        listener.set_nonblocking(true)?;
        let shared = listener.clone();
        let thread = spawn(Box::new(move || serve(&shared, heap, file)))?;
        Ok(Self { listener, thread: Some(thread) })
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let thread = self.thread.take();
        // A forked child has closed the socket. It lacks the thread, whose reference prevents a second close.
        if is_child() {
            return mem::forget(thread);
        }
        if shutdown(self.listener.as_raw_fd(), Shutdown::Both).is_ok() {
            thread.map(JoinHandle::join);
        }
    }
}

fn serve(listener: &UnixListener, heap: u64, file: RawFd) {
    let _ = prctl::set_name(c"rsrdma-share");
    loop {
        // A blocking `accept` would hold a descriptor's number, on which the program's `dup2` would fail.
        let mut waiting = [PollFd::new(listener.as_fd(), PollFlags::POLLIN)];
        let _ = poll(&mut waiting, PollTimeout::NONE);
        let has_ended = PollFlags::POLLHUP | PollFlags::POLLNVAL;
        if waiting[0].revents().is_some_and(|events| events.intersects(has_ended)) {
            return;
        }
        match listener.accept() {
            // A client that is refused finds its connection closed.
            Ok((client, _)) => _ = answer(client, heap, file),
            Err(_) => thread::sleep(BACK_OFF),
        }
    }
}

fn answer(mut client: UnixStream, heap: u64, file: RawFd) -> io::Result<()> {
    check_user(&client)?;
    let mut id = [0; size_of::<u64>()];
    client.set_read_timeout(Some(TIMEOUT))?;
    client.read_exact(&mut id)?;
    if id == heap.to_ne_bytes() {
        let (byte, file) = ([IoSlice::new(&[0])], [file]);
        let rights = [ControlMessage::ScmRights(&file)];
        sendmsg::<()>(client.as_raw_fd(), &byte, &rights, MsgFlags::MSG_NOSIGNAL, None)?;
    }
    Ok(())
}

/// Asks the owner of the heap with this id for its file.
pub(super) fn request(heap: u64) -> io::Result<File> {
    let server = UnixStream::connect_addr(&address(heap)?)?;
    check_user(&server)?;
    send(server.as_raw_fd(), &heap.to_ne_bytes(), MsgFlags::MSG_NOSIGNAL)?;
    wait_until_readable(&server)?;

    let (mut byte, mut control) = ([0], cmsg_space!(RawFd));
    let mut data = [IoSliceMut::new(&mut byte)];
    let flags = MsgFlags::MSG_CMSG_CLOEXEC;
    let reply = recvmsg::<()>(server.as_raw_fd(), &mut data, Some(&mut control), flags)?;
    // The kernel drops a descriptor for which the process has no room.
    match reply.cmsgs().map_err(|_| Errno::EMFILE)?.next() {
        // SAFETY: the kernel has just made the descriptor, and nothing else knows of it.
        Some(ControlMessageOwned::ScmRights(files)) => Ok(unsafe { File::from_raw_fd(files[0]) }),
        _ => Err(io::ErrorKind::PermissionDenied.into()),
    }
}

/// Waits in short steps, so that a profiler's signals neither end the wait nor restart it for ever.
fn wait_until_readable(socket: &UnixStream) -> io::Result<()> {
    const STEP_MILLISECONDS: u16 = 100;
    let deadline = Instant::now() + TIMEOUT;
    while Instant::now() < deadline {
        match poll(&mut [PollFd::new(socket.as_fd(), PollFlags::POLLIN)], STEP_MILLISECONDS) {
            Ok(0) | Err(Errno::EINTR) => {}
            outcome => return Ok(outcome.map(drop)?),
        }
    }
    Err(io::ErrorKind::TimedOut.into())
}

fn check_user(other: &UnixStream) -> io::Result<()> {
    if getsockopt(other, PeerCredentials)?.uid() != geteuid().as_raw() {
        return Err(io::ErrorKind::PermissionDenied.into());
    }
    Ok(())
}

/// Every user can list the names of sockets, so the name must not give the id away.
fn address(heap: u64) -> io::Result<SocketAddr> {
    MAY_HAVE_SOCKETS.store(true, SeqCst);
    SocketAddr::from_abstract_name(format!("{NAME_PREFIX}{:016x}", stable_hash(heap)))
}

/// Closes listeners and connections. They are known by name, since a `fork` may catch one that nothing lists yet.
///
/// # Safety
/// This must be a forked child, which lacks the threads that use them.
pub(super) unsafe fn close_sockets() {
    let Some(Ok(entries)) = MAY_HAVE_SOCKETS.load(SeqCst).then(|| fs::read_dir("/proc/self/fd"))
    else {
        return;
    };
    let is_ours = |address: UnixAddr| {
        address.as_abstract().is_some_and(|name| name.starts_with(NAME_PREFIX.as_bytes()))
    };
    for descriptor in entries.filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok()) {
        if getsockname(descriptor).is_ok_and(is_ours) || getpeername(descriptor).is_ok_and(is_ours)
        {
            // SAFETY: the caller's promise.
            unsafe { libc::close(descriptor) };
        }
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;
    use crate::{HeapConfig, host::unique_id};

    /// Starts a server, and says whether it answers a client that `connect` makes and that sends `id(heap)`.
    fn answers(connect: fn(&SocketAddr) -> UnixStream, id: fn(u64) -> u64) -> bool {
        let (heap, file) = (unique_id(), File::open("/dev/null").unwrap());
        let _server = Server::start(heap, file.as_raw_fd(), HeapConfig::default().spawn).unwrap();
        let mut client = thread::spawn(move || connect(&address(heap).unwrap())).join().unwrap();
        let mut answer = [0];
        client
            .write_all(&id(heap).to_ne_bytes())
            .and_then(|()| client.read_exact(&mut answer))
            .is_ok()
    }

    fn connect(address: &SocketAddr) -> UnixStream {
        UnixStream::connect_addr(address).unwrap()
    }

    #[test]
    fn a_client_must_know_the_id() {
        assert!(answers(connect, |heap| heap));
        assert!(!answers(connect, stable_hash));
    }

    #[test]
    #[ignore = "needs root"]
    fn another_user_is_refused_even_with_the_id() {
        fn connect_as_nobody(address: &SocketAddr) -> UnixStream {
            const NOBODY: libc::c_long = 65534;
            // SAFETY: it takes no pointer. Unlike the C library's, this call changes only this thread.
            assert_eq!(unsafe { libc::syscall(libc::SYS_setresuid, NOBODY, NOBODY, NOBODY) }, 0);
            connect(address)
        }
        assert!(!answers(connect_as_nobody, |heap| heap));
    }
}
