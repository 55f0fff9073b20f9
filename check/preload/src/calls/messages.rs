//! Sends and receives. A send's clock goes ahead of it, and its receiver learns that with the message.

use std::ffi::c_int;

use rsrdma_abi::Status;

use super::{
    Call, exports,
    requests::{self, Request},
    transfers::{Buffer, Receive, Send},
};
use crate::{context::Context, mpi::no_status, peers::cells};

/// Makes a call whose last argument is a status or a request, and finishes its receive then or later.
unsafe fn run_receive(
    call: &mut Call,
    receive: Option<Receive>,
    is_taken: bool,
    flag: Option<usize>,
) -> c_int {
    let Some(receive) = receive else { return call.run() };
    let is_persistent = call.name.contains("_init");
    if !call.name.ends_with("robe") && !is_persistent {
        cells::note_receive(call.thread);
    }
    if is_persistent || flag.is_none() && call.name.starts_with("MPI_I") {
        // SAFETY: see the module.
        return call.run_and(|call| unsafe {
            requests::add(call, Request::Receive(receive), is_persistent)
        });
    }
    let (mut own, last) = (Status::default(), call.len - 1);
    if call.arguments[last] == no_status() {
        call.arguments[last] = (&raw mut own).expose_provenance();
    }
    // SAFETY: see the module.
    call.run_and(|call| unsafe {
        match flag.is_none_or(|flag| call.pointer::<c_int>(flag).read() != 0) {
            true => requests::finish_receive(&receive, call, call.pointer(last), is_taken, None),
            false => Context::update(|context| context.is_idle = true),
        }
    })
}

/// Precedes a send whose buffer is the first three arguments.
unsafe fn start_send(call: &Call, comm: usize) -> Option<Send> {
    // SAFETY: see the module.
    let (send, buffer) = unsafe { (Send::of(call, 3, comm)?, Buffer::of(call, 0, 1)) };
    buffer.inspect(|buffer| buffer.touch(call.thread, false));
    send.start(call.thread);
    Some(send)
}

unsafe fn send(call: &mut Call) -> c_int {
    // SAFETY: see the module.
    let send = unsafe { start_send(call, 5) }.filter(|send| send.is_synchronous);
    call.run_and(|call| match send {
        // SAFETY: as above.
        Some(send) if call.name.starts_with("MPI_I") => unsafe {
            requests::add(call, Request::Send(send), false)
        },
        Some(send) => send.finish(call.thread),
        None => {}
    })
}

unsafe fn prepare_send(call: &mut Call) -> c_int {
    // SAFETY: see the module.
    call.run_and(|call| unsafe {
        if let Some(send) = Send::of(call, 3, 5) {
            requests::add(call, Request::Send(send), true);
        }
    })
}

unsafe fn receive(call: &mut Call) -> c_int {
    // SAFETY: see the module.
    unsafe { run_receive(call, Receive::of(call, 3, 5, Buffer::of(call, 0, 1)), true, None) }
}

unsafe fn send_and_receive(call: &mut Call) -> c_int {
    let (comm, buffer) = (call.len - 2, if call.name.contains("replace") { 0 } else { 5 });
    // SAFETY: see the module.
    unsafe {
        start_send(call, comm);
        run_receive(
            call,
            Receive::of(call, comm - 2, comm, Buffer::of(call, buffer, buffer + 1)),
            true,
            None,
        )
    }
}

unsafe fn probe(call: &mut Call) -> c_int {
    let is_taken = matches!(call.name, "MPI_Mprobe" | "MPI_Improbe");
    // SAFETY: see the module.
    unsafe {
        run_receive(
            call,
            Receive::of(call, 0, 2, None),
            is_taken,
            call.name.starts_with("MPI_I").then_some(3),
        )
    }
}

/// The probe has ordered it.
unsafe fn receive_matched(call: &mut Call) -> c_int {
    cells::note_receive(call.thread);
    call.run()
}

exports! {
    send => 6: Send Send_c Ssend Ssend_c Bsend Bsend_c Rsend Rsend_c,
        7: Isend Isend_c Issend Issend_c Ibsend Ibsend_c Irsend Irsend_c;
    prepare_send => 7: Send_init Send_init_c Ssend_init Ssend_init_c Bsend_init Bsend_init_c Rsend_init Rsend_init_c;
    receive => 7: Recv Recv_c Irecv Irecv_c Recv_init Recv_init_c;
    send_and_receive => 9: Sendrecv_replace Sendrecv_replace_c Isendrecv_replace Isendrecv_replace_c,
        12: Sendrecv Sendrecv_c Isendrecv Isendrecv_c;
    probe => 4: Probe, 5: Iprobe Mprobe, 6: Improbe;
    receive_matched => 5: Mrecv Mrecv_c Imrecv Imrecv_c;
}
