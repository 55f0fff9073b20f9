/* Makes two windows, fails on one and stalls on the other. The test knows each line by its comment. */
#include <time.h>

#include "support.h"

static void exchange(MPI_Win first, MPI_Win second, int rank) {
    long one = 1;
    MPI_Win_fence(0, first);
    CHECK(RSRDMA_Put_indexed(&one, 1, NULL, &(MPI_Aint){99}, 1, MPI_LONG, first) != MPI_SUCCESS); /* fails */
    MPI_Win_fence(0, first);
    if (rank == 1) nanosleep(&(struct timespec){1, 500000000}, NULL);
    OK(MPI_Win_fence(0, second)); /* stalls */
}

int main(void) {
    start();
    int rank;
    void *base;
    MPI_Win first, second;
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Win_allocate(8, 8, MPI_INFO_NULL, MPI_COMM_WORLD, &base, &first); /* first */
    MPI_Win_allocate(8, 8, MPI_INFO_NULL, MPI_COMM_WORLD, &base, &second); /* second */
    MPI_Win_set_errhandler(first, MPI_ERRORS_RETURN);
    exchange(first, second, rank);
    MPI_Win_free(&first), MPI_Win_free(&second);
    return finish();
}
