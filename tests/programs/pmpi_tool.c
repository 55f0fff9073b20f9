/* A PMPI tool that counts some of the program's calls. */
#include <mpi.h>
#include <stdio.h>

static int accumulates, barriers;

int MPI_Accumulate(const void *origin, int origin_count, MPI_Datatype origin_type, int rank, MPI_Aint displacement, int count,
                   MPI_Datatype type, MPI_Op op, MPI_Win win) {
    accumulates++;
    return PMPI_Accumulate(origin, origin_count, origin_type, rank, displacement, count, type, op, win);
}

int MPI_Barrier(MPI_Comm comm) {
    barriers++;
    return PMPI_Barrier(comm);
}

int MPI_Finalize(void) {
    fprintf(stderr, "the tool saw %d accumulates and %d barriers\n", accumulates, barriers);
    return PMPI_Finalize();
}
