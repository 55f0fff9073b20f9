/* Preloaded into a job, this gives a sound MPI one fault of each kind. */
#include <mpi.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <unistd.h>

static atomic_bool epoch_is_new;

int MPI_Win_lock_all(int assertions, MPI_Win win) {
    epoch_is_new = true;
    return PMPI_Win_lock_all(assertions, win);
}

/* Loses the second accumulate of doubles, and the next of 64-bit integers after each lock_all. */
int MPI_Accumulate(const void *origin, int count, MPI_Datatype type, int rank, MPI_Aint displacement,
                   int target_count, MPI_Datatype target_type, MPI_Op op, MPI_Win win) {
    static int calls;
    if (type == MPI_DOUBLE && ++calls == 2) return MPI_SUCCESS;
    if (type == MPI_UINT64_T && atomic_exchange(&epoch_is_new, false)) return MPI_SUCCESS;
    return PMPI_Accumulate(origin, count, type, rank, displacement, target_count, target_type, op, win);
}

/* Crashes on two elements, and hangs on three. */
int MPI_Put(const void *origin, int count, MPI_Datatype type, int rank, MPI_Aint displacement,
            int target_count, MPI_Datatype target_type, MPI_Win win) {
    if (count == 2) raise(SIGKILL);
    while (count == 3) pause();
    return PMPI_Put(origin, count, type, rank, displacement, target_count, target_type, win);
}

/* Loses the second get, which the later ones would cover up, and the next of 64-bit integers likewise. */
int MPI_Get(void *origin, int count, MPI_Datatype type, int rank, MPI_Aint displacement,
            int target_count, MPI_Datatype target_type, MPI_Win win) {
    static int calls;
    if (++calls == 2) return MPI_SUCCESS;
    if (type == MPI_UINT64_T && atomic_exchange(&epoch_is_new, false)) return MPI_SUCCESS;
    return PMPI_Get(origin, count, type, rank, displacement, target_count, target_type, win);
}
