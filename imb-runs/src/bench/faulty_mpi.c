/* Preloaded into a job, this gives a sound MPI one fault of each kind. */
#include <mpi.h>
#include <signal.h>
#include <unistd.h>

/* Loses the second accumulate of doubles. */
int MPI_Accumulate(const void *origin, int count, MPI_Datatype type, int rank, MPI_Aint displacement,
                   int target_count, MPI_Datatype target_type, MPI_Op op, MPI_Win win) {
    static int calls;
    if (type == MPI_DOUBLE && ++calls == 2) return MPI_SUCCESS;
    return PMPI_Accumulate(origin, count, type, rank, displacement, target_count, target_type, op, win);
}

/* Crashes on two elements, and hangs on three. */
int MPI_Put(const void *origin, int count, MPI_Datatype type, int rank, MPI_Aint displacement,
            int target_count, MPI_Datatype target_type, MPI_Win win) {
    if (count == 2) raise(SIGKILL);
    while (count == 3) pause();
    return PMPI_Put(origin, count, type, rank, displacement, target_count, target_type, win);
}

/* Loses the second get, which the later ones would cover up. */
int MPI_Get(void *origin, int count, MPI_Datatype type, int rank, MPI_Aint displacement,
            int target_count, MPI_Datatype target_type, MPI_Win win) {
    static int calls;
    if (++calls == 2) return MPI_SUCCESS;
    return PMPI_Get(origin, count, type, rank, displacement, target_count, target_type, win);
}
