/* For jobs whose hosts cannot reach each other: every rank gets an error, and each host can go on alone. */
#include "support.h"

static void no_window_across_hosts(void) {
    MPI_Win win;
    void *base;
    char text[MPI_MAX_ERROR_STRING];
    int length;
    MPI_Comm_set_errhandler(MPI_COMM_WORLD, MPI_ERRORS_RETURN);
    int code = MPI_Win_allocate(8, 1, MPI_INFO_NULL, MPI_COMM_WORLD, &base, &win);
    CHECK(code != MPI_SUCCESS);
    MPI_Error_string(code, text, &length);
    printf("rank %d was refused: %s\n", world_rank, text);

    struct window w = open_window_on(host_comm, ALLOCATE, 8, MPI_INFO_NULL);
    close_window(&w);
}

int main(void) {
    start();
    RUN(no_window_across_hosts);
    return finish();
}
