//! Why a datatype cannot be used.

use std::ffi::c_int;

use osc_rdma::layout::LayoutError;
use rsrdma_abi::SUCCESS;

/// Bounds the recursion, which has to fit the stack of any application thread.
pub(super) const MAX_NESTING: usize = 256;

/// Its MPI error class is `MPI_ERR_TYPE`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum DatatypeError {
    #[error(transparent)]
    Layout(#[from] LayoutError),
    #[error("the datatype is null")]
    Null,
    #[error("the datatype nests more than {} constructors", MAX_NESTING)]
    Nesting,
    #[error("MPI failed to describe the datatype (error code {0})")]
    Mpi(c_int),
    #[error("the datatype's constructor is unknown, or its arguments are invalid")]
    Constructor,
    #[error("the datatype has {stated} bytes by MPI_Type_size, but {found} by its constructors")]
    Size { stated: usize, found: usize },
}

pub(super) fn check(code: c_int) -> Result<(), DatatypeError> {
    if code == SUCCESS { Ok(()) } else { Err(DatatypeError::Mpi(code)) }
}
