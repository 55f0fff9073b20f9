/* Preloaded, it times one-sided calls at the PMPI layer, and prints this rank's sum at MPI_Finalize. */
#include <mpi.h>
#include <stdio.h>

static double seconds;
static long calls;

#define TIMED(name, parameters, arguments) \
    int MPI_##name parameters {            \
        double start = PMPI_Wtime();       \
        int code = PMPI_##name arguments;  \
        seconds += PMPI_Wtime() - start;   \
        calls++;                           \
        return code;                       \
    }
#define TARGET int rank, MPI_Aint at, int m, MPI_Datatype u

TIMED(Put, (const void *a, int n, MPI_Datatype t, TARGET, MPI_Win w), (a, n, t, rank, at, m, u, w))
TIMED(Get, (void *a, int n, MPI_Datatype t, TARGET, MPI_Win w), (a, n, t, rank, at, m, u, w))
TIMED(Accumulate, (const void *a, int n, MPI_Datatype t, TARGET, MPI_Op o, MPI_Win w), (a, n, t, rank, at, m, u, o, w))
TIMED(Get_accumulate, (const void *a, int n, MPI_Datatype t, void *b, int k, MPI_Datatype v, TARGET, MPI_Op o, MPI_Win w),
      (a, n, t, b, k, v, rank, at, m, u, o, w))
TIMED(Fetch_and_op, (const void *a, void *b, MPI_Datatype t, int rank, MPI_Aint at, MPI_Op o, MPI_Win w), (a, b, t, rank, at, o, w))
TIMED(Win_create, (void *a, MPI_Aint n, int unit, MPI_Info i, MPI_Comm c, MPI_Win *w), (a, n, unit, i, c, w))
TIMED(Win_allocate, (MPI_Aint n, int unit, MPI_Info i, MPI_Comm c, void *a, MPI_Win *w), (n, unit, i, c, a, w))
TIMED(Win_free, (MPI_Win *w), (w))
TIMED(Win_lock, (int kind, int rank, int modes, MPI_Win w), (kind, rank, modes, w))
TIMED(Win_unlock, (int rank, MPI_Win w), (rank, w))
TIMED(Win_lock_all, (int modes, MPI_Win w), (modes, w))
TIMED(Win_unlock_all, (MPI_Win w), (w))
TIMED(Win_flush, (int rank, MPI_Win w), (rank, w))
TIMED(Win_flush_local, (int rank, MPI_Win w), (rank, w))
TIMED(Win_flush_all, (MPI_Win w), (w))
TIMED(Win_flush_local_all, (MPI_Win w), (w))
TIMED(Win_sync, (MPI_Win w), (w))

int MPI_Finalize(void) {
    /* Each interval has one reading of the clock in it, which is no part of the call. */
    enum { READINGS = 100000 };
    double start = PMPI_Wtime(), end = start;
    for (int i = 0; i < READINGS; i++) end = PMPI_Wtime();
    fprintf(stderr, "timed %ld %.9f\n", calls, seconds - calls * (end - start) / READINGS);
    return PMPI_Finalize();
}
