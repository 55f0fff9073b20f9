//! The calls that make and free communicators.

use std::ffi::c_int;

use rsrdma_abi::Comm;

use super::{Call, collectives, exports};
use crate::{
    communicators::{find, forget, note_child},
    mpi::library,
};

/// A constructor that is collective over its first argument, and whose last is the new communicator.
unsafe fn derive(call: &mut Call) -> c_int {
    let is_nonblocking = call.name.starts_with("MPI_Comm_idup");
    // SAFETY: see the module.
    unsafe {
        let Some(parent) = find(call.comm(0)) else { return call.run() };
        let number = if is_nonblocking {
            parent.next_collective()
        } else {
            collectives::meet(call, &parent)
        };
        call.run_and(|call| {
            let new = Comm(call.handle_at(call.len - 1 - usize::from(is_nonblocking)));
            if new != library().handles.comm_null {
                note_child(new, &parent, number);
            }
        })
    }
}

/// A constructor that is collective only over the new communicator, which is its last argument.
unsafe fn assemble(call: &mut Call) -> c_int {
    // SAFETY: see the module.
    call.run_and(|call| unsafe {
        let new = Comm(call.handle_at(call.len - 1));
        forget(new);
        find(new).map(|new| collectives::meet(call, &new));
    })
}

/// The program's callbacks of attributes may free windows and send messages.
unsafe fn free(call: &mut Call) -> c_int {
    // SAFETY: see the module.
    let comm = (call.arguments[0] != 0).then(|| Comm(unsafe { call.handle_at(0) }));
    let code = call.thread.outside(|| call.run());
    comm.filter(|_| code == rsrdma_abi::SUCCESS).inspect(|&comm| forget(comm));
    code
}

exports! {
    derive => 2: Comm_dup, 3: Comm_idup Comm_dup_with_info Comm_create Cart_sub Intercomm_merge,
        4: Comm_split Comm_idup_with_info, 5: Comm_split_type, 6: Cart_create Graph_create, 9: Dist_graph_create,
        10: Dist_graph_create_adjacent;
    assemble => 4: Comm_create_group, 5: Comm_create_from_group, 6: Intercomm_create, 8: Intercomm_create_from_groups;
    free => 1: Comm_free Comm_disconnect;
}
