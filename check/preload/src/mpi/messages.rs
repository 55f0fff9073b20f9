//! Sends and receives. A send's clock goes ahead of it, and its receiver learns that with the message.

use std::{ffi::c_int, ops::Range, sync::Arc};

use rsrdma_abi::{Aint, Count, Status};

use super::{
    Call, Context,
    communicators::{self, Communicator},
    envelope, exports, library, no_status, pmpi,
    requests::{self, Request},
};
use crate::{
    peers::{
        cells::{self, Cell, Purpose},
        exchange::{self, Channel},
    },
    rank, sites,
    thread::Thread,
};

/// A contiguous buffer of a message that starts in a window, or in the buffer of an operation.
#[derive(Clone)]
pub struct Buffer {
    site: u32,
    bytes: Range<usize>,
}

impl Buffer {
    /// The one whose address and count are these arguments. Its datatype follows the count.
    pub unsafe fn of(call: &Call, address: usize, count: usize) -> Option<Self> {
        let (start, datatype) = (call.arguments[address], call.datatype(count + 1));
        let count = usize::try_from(call.count(count)).ok().filter(|&count| count > 0)?;
        let is_of_interest = rank::with(|rank| rank.cares_for(&(start..start.saturating_add(1))))?;
        (is_of_interest && datatype != library().handles.datatype_null).then_some(())?;
        let (mut size, mut low, mut extent, mut true_extent): (Count, Aint, Aint, Aint) =
            Default::default();
        // SAFETY: see the module.
        unsafe {
            (library().calls.type_size_x)(datatype, &mut size);
            (library().calls.type_get_extent)(datatype, &mut low, &mut extent);
            pmpi!(Type_get_true_extent(datatype, &raw mut low, &raw mut true_extent));
        }
        let is_contiguous = low == 0 && [extent, true_extent] == [size as Aint; 2];
        is_contiguous.then(|| Self {
            site: sites::of_call(call.name).site,
            bytes: start..start + count * size as usize,
        })
    }

    /// MPI's access counts as the program's, at one moment of its call.
    pub fn touch(&self, thread: &Thread, is_store: bool) {
        rank::with(|rank| rank.touch(thread, self.site, self.bytes.clone(), is_store));
    }
}

#[derive(Clone)]
pub struct Send {
    to: u32,
    channel: Channel,
    is_synchronous: bool,
}

impl Send {
    /// The one whose destination and communicator are these arguments. Its tag follows the destination.
    unsafe fn of(call: &Call, destination: usize, comm: usize) -> Option<Self> {
        // SAFETY: see the module.
        let comm = unsafe { communicators::find(call.comm(comm)) }?;
        let to = *comm.peers.get(usize::try_from(call.int(destination)).ok()?)?;
        let is_synchronous =
            ["MPI_Ssend", "MPI_Issend"].iter().any(|name| call.name.starts_with(name));
        Some(Self {
            to,
            channel: Channel::Message(comm.id, call.int(destination + 1)),
            is_synchronous,
        })
    }

    pub fn start(&self, thread: &Thread) {
        exchange::release(thread, &[self.to], self.channel);
    }

    /// A synchronous send ends only after its receive has begun.
    pub fn finish(&self, thread: &Thread) {
        if self.is_synchronous {
            cells::acquire(thread, &[Cell::new(self.to, 0, Purpose::Receives)]);
        }
    }
}

#[derive(Clone)]
pub struct Receive {
    comm: Arc<Communicator>,
    source: c_int,
    tag: c_int,
    buffer: Option<Buffer>,
}

impl Receive {
    /// The one whose source and communicator are these arguments. Its tag follows the source.
    unsafe fn of(call: &Call, source: usize, comm: usize, buffer: Option<Buffer>) -> Option<Self> {
        let (source, tag) = (call.int(source), call.int(source + 1));
        // SAFETY: see the module.
        let comm = unsafe { communicators::find(call.comm(comm)) };
        comm.filter(|_| source != library().abi.constants.proc_null).map(|comm| Self {
            comm,
            source,
            tag,
            buffer,
        })
    }

    fn matches(&self, id: u64, source: c_int, tag: c_int) -> bool {
        let mpi = &library().abi.constants;
        self.comm.id == id
            && [source, mpi.any_source].contains(&self.source)
            && [tag, mpi.any_tag].contains(&self.tag)
    }

    /// Follows its completion, or a probe after which the message `is_taken` or not. `posted` is its place among requests.
    pub unsafe fn finish(
        &self,
        thread: &Thread,
        status: *const Status,
        is_taken: bool,
        posted: u64,
    ) {
        let (mpi, mut is_cancelled, mut len) = (&library().abi.constants, 0 as c_int, 0 as c_int);
        // SAFETY: the library has filled the status in.
        let (source, tag) = unsafe {
            if posted != requests::NOW {
                pmpi!(Test_cancelled(status, &raw mut is_cancelled));
            }
            self.buffer
                .as_ref()
                .map(|_| pmpi!(Get_count(status, library().handles.byte, &raw mut len)));
            envelope(status)
        };
        // MPICH leaves these out of the status of `MPI_Isendrecv`.
        let known = |given, any, found| if given == any { found } else { given };
        let (source, tag) =
            (known(self.source, mpi.any_source, source), known(self.tag, mpi.any_tag, tag));
        let Some(&from) = self.comm.peers.get(source as usize).filter(|_| is_cancelled == 0) else {
            return;
        };
        let earlier =
            || requests::count_receives(posted, |other| other.matches(self.comm.id, source, tag));
        exchange::acquire_message(
            thread,
            from,
            Channel::Message(self.comm.id, tag),
            is_taken,
            earlier,
        );
        if let Some(Buffer { site, bytes }) = self.buffer.clone().filter(|_| len > 0) {
            Buffer { site, bytes: bytes.start..bytes.end.min(bytes.start + len as usize) }
                .touch(thread, true);
        }
    }
}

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
            true => receive.finish(call.thread, call.pointer(last), is_taken, requests::NOW),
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
