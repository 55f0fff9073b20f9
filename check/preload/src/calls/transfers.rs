//! One send or receive of the program, from its start until it is complete.

use std::{ffi::c_int, ops::Range, sync::Arc};

use rsrdma_abi::{Aint, Count, Status};

use super::Call;
use crate::{
    cell::{Cell, Purpose},
    communicators::{self, Communicator},
    mpi::{envelope, library, pmpi},
    peers::{
        cells,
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
    pub is_synchronous: bool,
}

impl Send {
    /// The one whose destination and communicator are these arguments. Its tag follows the destination.
    pub unsafe fn of(call: &Call, destination: usize, comm: usize) -> Option<Self> {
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
    pub unsafe fn of(
        call: &Call,
        source: usize,
        comm: usize,
        buffer: Option<Buffer>,
    ) -> Option<Self> {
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

    /// Follows its completion, or a probe after which the message `is_taken` or not.
    /// `count_earlier` counts the earlier receives of some kind that are still active.
    pub unsafe fn finish(
        &self,
        thread: &Thread,
        status: *const Status,
        is_taken: bool,
        is_request: bool,
        count_earlier: impl FnOnce(&dyn Fn(&Self) -> bool) -> usize,
    ) {
        let (mpi, mut is_cancelled, mut len) = (&library().abi.constants, 0 as c_int, 0 as c_int);
        // SAFETY: the library has filled the status in.
        let (source, tag) = unsafe {
            if is_request {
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
        let earlier = || count_earlier(&|other| other.matches(self.comm.id, source, tag));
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
