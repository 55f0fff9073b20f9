//! The osc and mpool components that Open MPI loads.

pub mod datatype;
pub mod ompi;
