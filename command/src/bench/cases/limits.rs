//! What the machine can do with no MPI in the way.

use std::hint::black_box;
use std::io::{self, ErrorKind, IoSliceMut, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::sync::atomic::{AtomicU64, Ordering};
use std::{process, ptr};

use nix::sys::uio::{RemoteIoVec, process_vm_readv};
use nix::unistd::Pid;
use rsrdma_abi::Win;

use super::{Outcome, Trial};
use crate::bench::record::Failure;
use crate::world::{ORIGIN, World};

pub fn locked_add(trial: &Trial) -> Outcome {
    let counter = AtomicU64::new(0);
    let shared = black_box(&counter);
    let timing = trial.alone(|| _ = shared.fetch_add(1, Ordering::SeqCst));
    trial.unless_wrong(
        u64::from(trial.world.is_origin() && counter.into_inner() != timing.steps),
        timing,
    )
}

pub fn memcpy(trial: &Trial) -> Outcome {
    let (from, mut to) = (vec![1u8; trial.bytes + 64], vec![2u8; trial.bytes + 64]);
    let (from_line, to_line) = (from.as_ptr().align_offset(64), to.as_ptr().align_offset(64));
    let (from, to) = (&from[from_line..][..trial.bytes], &mut to[to_line..][..trial.bytes]);
    let timing = trial.alone(|| black_box(&mut *to).copy_from_slice(black_box(from)));
    trial.unless_wrong(u64::from(trial.world.is_origin() && from != to), timing)
}

fn require_one_host(world: &World) -> Result<(), Failure> {
    world
        .is_one_host()
        .then_some(())
        .ok_or_else(|| Failure::Unavailable("the ranks are on different hosts".into()))
}

/// Gives every rank the verdict on something that the origin or the target tried.
fn available<T>(world: &World, attempt: io::Result<T>) -> Result<T, Failure> {
    let attempt = attempt.map_err(|error| Failure::Unavailable(error.to_string()));
    world.agree(attempt.as_ref().map(drop).map_err(Failure::clone)).and(attempt)
}

/// Bounces a counter between the origin's core and the target's.
pub fn cache_line(trial: &Trial) -> Outcome {
    let world = trial.world;
    require_one_host(world)?;
    // SAFETY: the origin's segment is mapped on every rank until the window is freed. It has room for
    // an aligned counter, at the same place for all because mappings start on a page.
    let (mut window, counter) = unsafe {
        let (mut window, mut start) = (Win::UNSET, ptr::null_mut::<u8>());
        (world.mpi.calls.win_allocate_shared)(
            256,
            1,
            world.mpi.handles.info_null,
            world.comm,
            (&raw mut start).cast(),
            &mut window,
        );
        (world.mpi.calls.win_shared_query)(window, ORIGIN, &mut 0, &mut 0, (&raw mut start).cast());
        (window, AtomicU64::from_ptr(start.add(start.align_offset(128)).cast()))
    };
    counter.store(0, Ordering::Release);
    world.barrier();
    let await_value = |value| while counter.load(Ordering::Acquire) != value {};
    let mut turn = 0;
    let timing = trial.together(|| {
        if world.is_origin() {
            counter.store(turn + 1, Ordering::Release);
            await_value(turn + 2);
        } else if world.is_target() {
            await_value(turn + 1);
            counter.store(turn + 2, Ordering::Release);
        }
        turn += 2;
    });
    // SAFETY: the counter is not used again.
    unsafe { (world.mpi.calls.win_free)(&mut window) };
    Ok(timing.microseconds)
}

/// Reads the target's memory by cross-memory attach.
pub fn cma(trial: &Trial) -> Outcome {
    let world = trial.world;
    require_one_host(world)?;
    let mut bytes = vec![u8::from(world.is_target()) + 1; trial.bytes];
    let (pid, base) =
        world.share(world.target, (process::id(), bytes.as_ptr().expose_provenance()));
    let remote = [RemoteIoVec { base, len: trial.bytes }];
    let mut read =
        || process_vm_readv(Pid::from_raw(pid as i32), &mut [IoSliceMut::new(&mut bytes)], &remote);
    available(world, if world.is_origin() { read().map_err(Into::into) } else { Ok(0) })?;
    let mut wrong = 0;
    let timing = trial.alone(|| wrong += u64::from(read() != Ok(trial.bytes)));
    trial.unless_wrong(wrong + u64::from(world.is_origin() && bytes.contains(&1)), timing)
}

/// Sends the bytes over a polled TCP connection, and waits for one in reply.
pub fn tcp(trial: &Trial) -> Outcome {
    let world = trial.world;
    let stream = connect(world)?;
    let (mut message, mut reply) = (vec![u8::from(world.is_origin()); trial.bytes], [0]);
    let timing = trial.together(|| match stream.as_ref() {
        Some(mut stream) if world.is_origin() => {
            transfer(trial.bytes, |done| stream.write(&message[done..]));
            transfer(1, |_| stream.read(&mut reply));
        }
        Some(mut stream) => {
            transfer(trial.bytes, |done| stream.read(&mut message[done..]));
            transfer(1, |_| stream.write(&message[trial.bytes - 1..]));
        }
        None => {}
    });
    trial.unless_wrong(u64::from(world.is_origin() && reply != [1]), timing)
}

/// Connects the origin to the target. Other ranks get nothing.
fn connect(world: &World) -> Result<Option<TcpStream>, Failure> {
    let host = if world.is_one_host() { "localhost".into() } else { world.host_name() };
    let listener =
        available(world, world.is_target().then(|| TcpListener::bind((host, 0))).transpose())?;
    let address = available(world, listener.as_ref().map(TcpListener::local_addr).transpose())?;
    let address: SocketAddr = world.share(world.target, address).expect("the target listens");
    let outgoing =
        available(world, world.is_origin().then(|| TcpStream::connect(address)).transpose())?;
    let incoming = available(world, listener.map(|listener| Ok(listener.accept()?.0)).transpose())?;
    let polled = |stream: TcpStream| {
        stream.set_nodelay(true).and(stream.set_nonblocking(true)).map(|()| stream)
    };
    available(world, outgoing.or(incoming).map(polled).transpose())
}

/// Polls `attempt`, which is told how much is done, until `len` bytes have moved.
fn transfer(len: usize, mut attempt: impl FnMut(usize) -> io::Result<usize>) {
    let mut done = 0;
    while done < len {
        match attempt(done) {
            Ok(moved @ 1..) => done += moved,
            Err(error)
                if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) => {}
            broken => panic!("the connection between the ranks broke: {broken:?}"),
        }
    }
}
