//! Open MPI's own ABI, which is the same in every series. Its handles are the addresses of objects.

use crate::abi::{Abi, Constants};

/// Its predefined handles are found by [`Library::handle`](crate::Library::handle).
#[rustfmt::skip]
pub static OPEN_MPI: Abi = Abi {
    name: "Open MPI",
    constants: Constants {
        err_arg: 13, err_assert: 22, err_buffer: 1, err_comm: 5, err_count: 2, err_disp: 26, err_group: 9,
        err_intern: 17, err_locktype: 37, err_no_mem: 39, err_op: 10, err_other: 16, err_rank: 6,
        err_rma_attach: 69, err_rma_flavor: 70, err_rma_range: 68, err_rma_shared: 71, err_rma_sync: 47,
        err_size: 49, err_type: 3, err_unsupported_operation: 52, err_win: 53,
        any_source: -1, any_tag: -1, proc_null: -2, undefined: -32766, comm_type_shared: 0, thread_single: 0,
        thread_multiple: 3,
        mode_nocheck: 1, mode_nostore: 8, mode_noput: 4, mode_noprecede: 2, mode_nosucceed: 16,
        lock_exclusive: 1, lock_shared: 2,
        win_flavor_create: 1, win_flavor_allocate: 2, win_flavor_dynamic: 3, win_flavor_shared: 4,
        win_unified: 0,
        win_base: 7, win_size: 8, win_disp_unit: 9, win_create_flavor: 10, win_model: 11,
        order_c: 0, distribute_block: 0, distribute_cyclic: 1, distribute_none: 2, distribute_dflt_darg: -1,
        combiner_named: 0, combiner_dup: 1, combiner_contiguous: 2, combiner_vector: 3, combiner_hvector: 5,
        combiner_indexed: 6, combiner_hindexed: 8, combiner_indexed_block: 9, combiner_hindexed_block: 18,
        combiner_struct: 11, combiner_subarray: 12, combiner_darray: 13, combiner_f90_real: 14,
        combiner_f90_complex: 15, combiner_f90_integer: 16, combiner_resized: 17,
    },
    handle_mask: usize::MAX,
    handles: &[],
    status_len: 6,
    status_source: 0,
    status_ignore: 0,
    fortran_key_offset: 0,
    raises_on_self: false,
    keys_delay_finalize: true,
};

/// The objects that are not simply named after their handles.
#[rustfmt::skip]
const RENAMED: &[(&str, &str)] = &[
    ("MPI_DOUBLE_PRECISION", "dblprec"), ("MPI_2DOUBLE_PRECISION", "2dblprec"),
    ("MPI_COMPLEX", "cplex"), ("MPI_DOUBLE_COMPLEX", "dblcplex"),
    ("MPI_2COMPLEX", "2cplex"), ("MPI_2DOUBLE_COMPLEX", "2dblcplex"),
    ("MPI_CXX_FLOAT_COMPLEX", "cxx_cplex"), ("MPI_CXX_DOUBLE_COMPLEX", "cxx_dblcplex"),
    ("MPI_CXX_LONG_DOUBLE_COMPLEX", "cxx_ldblcplex"), ("MPIX_CXX_SHORT_FLOAT_COMPLEX", "cxx_sfltcplex"),
    ("MPI_LONG_DOUBLE_INT", "longdbl_int"), ("MPIX_C_FLOAT16", "short_float"),
];

/// The symbols that may stand for the handle with this name in C.
pub(crate) fn symbols(name: &str) -> [String; 3] {
    let renamed = RENAMED.iter().find(|(handle, _)| *handle == name).map(|&(_, object)| object);
    let object = renamed.or(name.split_once('_').map(|(_, rest)| rest)).unwrap_or(name);
    ["ompi_mpi_", "ompi_mpi_op_", "ompi_"]
        .map(|prefix| format!("{prefix}{}", object.to_lowercase()))
}
