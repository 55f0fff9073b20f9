/* Every rank draws ten tickets from a counter at rank 0.
 *
 *     mpicc examples/counter.c -o counter
 *     mpirun -n 2 rsrdma exec ./counter
 */
#include <mpi.h>
#include <stdio.h>

int main(int argc, char **argv) {
    int rank;
    long *counter, one = 1, ticket;
    MPI_Win win;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);

    /* The ranks of a host reach allocated memory by loads and stores. */
    MPI_Win_allocate(rank == 0 ? sizeof(long) : 0, sizeof(long), MPI_INFO_NULL, MPI_COMM_WORLD, &counter, &win);
    MPI_Win_set_name(win, "tickets");
    MPI_Win_lock_all(0, win);
    if (rank == 0) *counter = 0;
    MPI_Win_sync(win);
    MPI_Barrier(MPI_COMM_WORLD);

    for (int i = 0; i < 10; i++) {
        MPI_Fetch_and_op(&one, &ticket, MPI_LONG, 0, 0, MPI_SUM, win);
        MPI_Win_flush(0, win);
    }
    printf("rank %d drew ticket %ld last\n", rank, ticket);

    MPI_Win_unlock_all(win);
    MPI_Win_free(&win);
    return MPI_Finalize();
}
