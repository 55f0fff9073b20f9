//! The calls by which another rank may hear from this one. Operations that a stock library would have completed by
//! then are completed first. `waits` has the few that also poll.

use rsrdma_shim::process::before_traffic;

use crate::export::exports;

/// Exports functions by their numbers of arguments, each of which is an integer or a pointer.
macro_rules! announce {
    ($($arguments:tt: $($name:ident)*;)*) => { $($(announce!(@one $name $arguments);)*)* };
    (@one $name:ident($($argument:ident)*)) => {
        exports! {
            $name($($argument: usize),*) |original| {
                before_traffic();
                original($($argument),*)
            };
        }
    };
}

// Messages. A receive tells a synchronous sender that this rank has got there.
announce! {
    (a): Start;
    (a b): Startall Pready;
    (a b c): Pready_range Pready_list;
    (a b c d e): Mrecv Mrecv_c Imrecv Imrecv_c;
    (a b c d e f): Send Send_c Ssend Ssend_c Bsend Bsend_c Rsend Rsend_c;
    (a b c d e f g): Isend Isend_c Issend Issend_c Ibsend Ibsend_c Irsend Irsend_c Irecv Irecv_c;
    (a b c d e f g h i): Sendrecv_replace Sendrecv_replace_c Isendrecv_replace Isendrecv_replace_c;
    (a b c d e f g h i j k l): Sendrecv Sendrecv_c Isendrecv Isendrecv_c;
}

// Collectives.
announce! {
    (a b): Ibarrier;
    (a b c d e): Bcast Bcast_c;
    (a b c d e f): Allreduce Allreduce_c Reduce_scatter Reduce_scatter_c Reduce_scatter_block Reduce_scatter_block_c
        Scan Scan_c Exscan Exscan_c Ibcast Ibcast_c;
    (a b c d e f g): Allgather Allgather_c Alltoall Alltoall_c Reduce Reduce_c Neighbor_allgather Neighbor_allgather_c
        Neighbor_alltoall Neighbor_alltoall_c Iallreduce Iallreduce_c Ireduce_scatter Ireduce_scatter_c
        Ireduce_scatter_block Ireduce_scatter_block_c Iscan Iscan_c Iexscan Iexscan_c;
    (a b c d e f g h): Gather Gather_c Scatter Scatter_c Allgatherv Allgatherv_c Neighbor_allgatherv
        Neighbor_allgatherv_c Iallgather Iallgather_c Ialltoall Ialltoall_c Ireduce Ireduce_c Ineighbor_allgather
        Ineighbor_allgather_c Ineighbor_alltoall Ineighbor_alltoall_c;
    (a b c d e f g h i): Gatherv Gatherv_c Scatterv Scatterv_c Alltoallv Alltoallv_c Alltoallw Alltoallw_c
        Neighbor_alltoallv Neighbor_alltoallv_c Neighbor_alltoallw Neighbor_alltoallw_c Igather Igather_c Iscatter
        Iscatter_c Iallgatherv Iallgatherv_c Ineighbor_allgatherv Ineighbor_allgatherv_c;
    (a b c d e f g h i j): Igatherv Igatherv_c Iscatterv Iscatterv_c Ialltoallv Ialltoallv_c Ialltoallw Ialltoallw_c
        Ineighbor_alltoallv Ineighbor_alltoallv_c Ineighbor_alltoallw Ineighbor_alltoallw_c;
}

// The other calls that programs synchronise by.
announce! {
    (a): Comm_disconnect File_close File_sync;
    (a b): Comm_dup;
    (a b c): Comm_idup Comm_dup_with_info Comm_create Cart_sub Intercomm_merge;
    (a b c d): Comm_split Comm_create_group;
    (a b c d e): Comm_split_type File_open;
    (a b c d e f): Cart_create Graph_create Intercomm_create;
    (a b c d e f g h i): Dist_graph_create;
    (a b c d e f g h i j): Dist_graph_create_adjacent;
}
