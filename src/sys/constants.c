/* The macros of mpi.h that one-sided calls need and mpi-sys does not export. */
#include <mpi.h>

const MPI_Op rsrdma_mpi_replace = MPI_REPLACE;
const MPI_Op rsrdma_mpi_no_op = MPI_NO_OP;
const int rsrdma_mpi_lock_shared = MPI_LOCK_SHARED;
const int rsrdma_mpi_lock_exclusive = MPI_LOCK_EXCLUSIVE;
const int rsrdma_mpi_mode_nocheck = MPI_MODE_NOCHECK;
const int rsrdma_mpi_mode_noprecede = MPI_MODE_NOPRECEDE;
const int rsrdma_mpi_mode_nosucceed = MPI_MODE_NOSUCCEED;
const int rsrdma_mpi_max_error_string = MPI_MAX_ERROR_STRING;
