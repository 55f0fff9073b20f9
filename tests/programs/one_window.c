/* Prints the path to the last rank of a window on malloc memory, and what was preloaded. */
#include <mpi.h>
#include <rsrdma.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

int main(void) {
    int rank, size;
    MPI_Win win;
    /* The preloaded library takes itself out as MPI starts. */
    char *preloaded = strdup(getenv("LD_PRELOAD") ?: "");
    MPI_Init(NULL, NULL);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    void *memory = malloc(1 << 20);
    MPI_Win_create(memory, 1 << 20, 1, MPI_INFO_NULL, MPI_COMM_WORLD, &win);
    const char *path = RSRDMA_Win_path(win, size - 1);
    if (rank == 0) printf("path %s, preloaded [%s]\n", path ?: "none", preloaded);
    MPI_Win_free(&win);
    free(memory), free(preloaded);
    MPI_Finalize();
    return !path;
}
