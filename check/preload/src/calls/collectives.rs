//! Collectives. One with a root orders only to or from that, and a scan only towards the higher ranks.

use std::ffi::c_int;

use super::{
    Call, exports,
    requests::{self, Request},
    transfers::Buffer,
};
use crate::{
    communicators::{self, Communicator},
    mpi::library,
    peers::exchange::{self, Channel, Note, Plan},
};

#[derive(Clone, Copy, PartialEq)]
enum Flow {
    Everywhere,
    FromRoot,
    ToRoot,
    Upwards,
}

/// Has all members learn of each other, and returns the collective's number.
pub fn meet(call: &Call, comm: &Communicator) -> u64 {
    let number = comm.next_collective();
    let channel = Channel::Collective(comm.id, number);
    exchange::meet(
        call.thread,
        (&comm.members, comm.own),
        channel,
        call.name,
        Note::default(),
        |_, _| (),
    );
    number
}

fn plan(comm: &Communicator, flow: Flow, root: c_int) -> Plan {
    let own = comm.members[comm.own];
    let others = || comm.peers.iter().copied().filter(|&peer| peer != own).collect();
    let named = usize::try_from(root).ok().and_then(|root| comm.peers.get(root)).copied();
    // Between two groups, the root passes `MPI_ROOT`, and the rest of its group `MPI_PROC_NULL`.
    let is_root = named == Some(own)
        || comm.is_inter && root < 0 && root != library().abi.constants.proc_null;
    let (leaves, root) =
        if is_root { (others(), Vec::new()) } else { (Vec::new(), Vec::from_iter(named)) };
    let (to, from) = match flow {
        Flow::Everywhere => (others(), others()),
        Flow::FromRoot => (leaves, root),
        Flow::ToRoot => (root, leaves),
        Flow::Upwards => (comm.members[comm.own + 1..].into(), comm.members[..comm.own].into()),
    };
    Plan { to, from, channel: Channel::Collective(comm.id, comm.next_collective()) }
}

/// What the call reads and what it writes, for the few whose buffers are the same at all ranks.
unsafe fn buffers(call: &Call, comm: &Communicator) -> [Option<Buffer>; 2] {
    let is_root = |index| call.int(index) as usize == comm.own;
    // SAFETY: see the module. `MPI_IN_PLACE` is in no window.
    unsafe {
        match call.name.trim_end_matches("_c") {
            _ if comm.is_inter => [None, None],
            "MPI_Bcast" if is_root(3) => [Buffer::of(call, 0, 1), None],
            "MPI_Bcast" => [None, Buffer::of(call, 0, 1)],
            "MPI_Reduce" if !is_root(5) => [Buffer::of(call, 0, 2), None],
            "MPI_Reduce" | "MPI_Allreduce" | "MPI_Scan" => {
                [Buffer::of(call, 0, 2), Buffer::of(call, 1, 2)]
            }
            _ => [None, None],
        }
    }
}

unsafe fn collective(call: &mut Call, flow: Flow) -> c_int {
    let is_persistent = call.name.trim_end_matches("_c").ends_with("_init");
    let has_request = is_persistent || call.name.starts_with("MPI_I");
    let index = call.len - 1 - usize::from(has_request) - usize::from(is_persistent);
    // SAFETY: see the module. A root is the argument before the communicator.
    unsafe {
        let Some(comm) = communicators::find(call.comm(index)) else { return call.run() };
        let [read, written] = buffers(call, &comm);
        read.inspect(|buffer| buffer.touch(call.thread, false));
        let plan = (flow != Flow::Everywhere || has_request)
            .then(|| plan(&comm, flow, call.int(index.max(1) - 1)));
        match &plan {
            None => _ = meet(call, &comm),
            Some(_) if is_persistent => {}
            Some(plan) => exchange::release(call.thread, &plan.to, plan.channel),
        }
        call.run_and(|call| {
            match plan {
                None => {}
                Some(plan) if has_request => {
                    requests::add(call, Request::Collective(plan), is_persistent)
                }
                Some(plan) => exchange::acquire(call.thread, &plan.from, plan.channel, call.name),
            }
            written.inspect(|buffer| buffer.touch(call.thread, true));
        })
    }
}

macro_rules! flows {
    ($($name:ident = $flow:ident)*) => {$(
        unsafe fn $name(call: &mut Call) -> c_int {
            // SAFETY: see the module.
            unsafe { collective(call, Flow::$flow) }
        }
    )*};
}
flows!(everywhere = Everywhere from_root = FromRoot to_root = ToRoot upwards = Upwards);

// Those between neighbours, or with counts of zero, order less than is assumed here.
exports! {
    everywhere =>
        1: Barrier, 2: Ibarrier, 3: Barrier_init,
        6: Allreduce Allreduce_c Reduce_scatter Reduce_scatter_c Reduce_scatter_block Reduce_scatter_block_c,
        7: Iallreduce Iallreduce_c Ireduce_scatter Ireduce_scatter_c Ireduce_scatter_block Ireduce_scatter_block_c
            Allgather Allgather_c Alltoall Alltoall_c Neighbor_allgather Neighbor_allgather_c Neighbor_alltoall
            Neighbor_alltoall_c,
        8: Allreduce_init Reduce_scatter_init Reduce_scatter_block_init Iallgather Iallgather_c Ialltoall Ialltoall_c
            Ineighbor_allgather Ineighbor_allgather_c Ineighbor_alltoall Ineighbor_alltoall_c Allgatherv Allgatherv_c
            Neighbor_allgatherv Neighbor_allgatherv_c,
        9: Allgather_init Alltoall_init Neighbor_allgather_init Neighbor_alltoall_init Iallgatherv Iallgatherv_c
            Ineighbor_allgatherv Ineighbor_allgatherv_c Alltoallv Alltoallv_c Alltoallw Alltoallw_c Neighbor_alltoallv
            Neighbor_alltoallv_c Neighbor_alltoallw Neighbor_alltoallw_c,
        10: Allgatherv_init Neighbor_allgatherv_init Ialltoallv Ialltoallv_c Ialltoallw Ialltoallw_c Ineighbor_alltoallv
            Ineighbor_alltoallv_c Ineighbor_alltoallw Ineighbor_alltoallw_c,
        11: Alltoallv_init Alltoallw_init Neighbor_alltoallv_init Neighbor_alltoallw_init;
    from_root =>
        5: Bcast Bcast_c, 6: Ibcast Ibcast_c, 7: Bcast_init, 8: Scatter Scatter_c,
        9: Iscatter Iscatter_c Scatterv Scatterv_c, 10: Scatter_init Iscatterv Iscatterv_c, 11: Scatterv_init;
    to_root =>
        7: Reduce Reduce_c, 8: Ireduce Ireduce_c Gather Gather_c, 9: Reduce_init Igather Igather_c Gatherv Gatherv_c,
        10: Gather_init Igatherv Igatherv_c, 11: Gatherv_init;
    upwards => 6: Scan Scan_c Exscan Exscan_c, 7: Iscan Iscan_c Iexscan Iexscan_c, 8: Scan_init Exscan_init;
}
