/* For jobs in which rsrdma cannot serve a window of all ranks, and another component may. */
#include "support.h"

static void use_allocated_window(MPI_Comm comm, bool is_ours) {
    int rank, size, *cell;
    MPI_Win win;
    MPI_Info info;
    MPI_Comm_rank(comm, &rank);
    MPI_Comm_size(comm, &size);
    MPI_Info_create(&info);
    MPI_Info_set(info, "same_size", "true");
    MPI_Win_allocate(sizeof(int), sizeof(int), info, comm, &cell, &win);
    CHECK_EQUAL(RSRDMA_Win_path(win, rank) != NULL, is_ours);
    /* Open MPI still calls rsrdma for the keys that it subscribed to. */
    MPI_Info_set(info, "same_disp_unit", "true");
    MPI_Win_set_info(win, info);
    MPI_Info_free(&info);

    *cell = 0;
    MPI_Win_fence(0, win);
    for (int target = 0; target < size; target++) MPI_Accumulate(&size, 1, MPI_INT, target, 0, 1, MPI_INT, MPI_SUM, win);
    MPI_Win_fence(0, win);
    CHECK_EQUAL(*cell, size * size);
    MPI_Win_free(&win);
}

int main(void) {
    start();
    use_allocated_window(MPI_COMM_WORLD, false);
    use_allocated_window(MPI_COMM_WORLD, false);
    /* Rank 0 has nothing that keeps it from serving itself. */
    if (world_rank == 0) use_allocated_window(MPI_COMM_SELF, true);
    return finish();
}
