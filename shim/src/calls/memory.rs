//! The calls about a window's memory.

use std::ffi::c_int;

use osc_rdma::memory::Span;
use rsrdma_abi::Win;

use super::{
    arguments::{answer_at, peer},
    binding::{Binding, calls, serve},
};
use crate::{face::constants, fault::Fault};

calls! {
    "MPI_Win_shared_query" shared_query(
        win: Win, rank: c_int, size: Option<&mut usize>, unit: Option<&mut B::Unit>, base: Option<&mut *mut u8>
    ) |win, window| {
        let (size, unit, base) = (answer_at(size)?, answer_at(unit)?, answer_at(base)?);
        // Some libraries give the program this even after an error.
        *size = 0;
        let (memory, found) = window.engine.shared_query((rank != constants().proc_null).then(|| peer(rank)))?;
        let too_large = |_| Fault::new(|mpi| mpi.err_disp, format_args!("the unit {found} is no int"));
        (*unit, *size, *base) = (found.try_into().map_err(too_large)?, memory.len(), memory.start());
    };

    "MPI_Win_attach" attach(win: Win, start: *mut u8, len: usize) |win, window| {
        if len.cast_signed() < 0 {
            return Err(Fault::new(|mpi| mpi.err_size, format_args!("the size {} is negative", len.cast_signed())));
        }
        let memory = Span::new(start, len);
        window.kinds.check(memory).map_err(|why| Fault::new(|mpi| mpi.err_rma_attach, why))?;
        window.through_layers(|window| window.attach(memory))?;
    };

    "MPI_Win_detach" detach(win: Win, start: *const u8) |win, window|
        window.through_layers(|window| window.detach(start))?;
}
