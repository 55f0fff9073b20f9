/* stencil STEPS [racy]: Jacobi steps on a window of 8 MiB for each rank. `racy` leaves out the fence after the halos' puts.
 *
 * Rank 0 prints the loop's seconds, its peak memory in KiB, and a checksum. */
#include "support.h"

#include <sys/resource.h>

#define SIDE 1024

static void relax(const double *restrict from, double *restrict to) {
    for (int i = SIDE; i < SIDE * (SIDE - 1); i++) to[i] = (from[i - SIDE] + from[i + SIDE] + from[i - 1] + from[i + 1]) / 4;
}

int main(int argc, char **argv) {
    start();
    const size_t row = SIDE * sizeof(double);
    struct window w = open_window(ALLOCATE, SIDE * row);
    double *grid = w.base, *next = zeroed(w.bytes), sum = 0;
    for (int i = 0; i < SIDE * SIDE; i++) grid[i] = i % 7 + w.rank;
    MPI_Win_fence(0, w.win);
    double began = MPI_Wtime();
    for (int step = atoi(argv[1]); step > 0; step--) {
        MPI_Put(grid + SIDE, SIDE, MPI_DOUBLE, w.previous, (SIDE - 1) * row, SIDE, MPI_DOUBLE, w.win);
        MPI_Put(grid + (SIDE - 2) * SIDE, SIDE, MPI_DOUBLE, w.next, 0, SIDE, MPI_DOUBLE, w.win);
        if (argc == 2) MPI_Win_fence(0, w.win);
        relax(grid, next);
        if (argc > 2) MPI_Win_fence(0, w.win);
        memcpy(grid + SIDE, next + SIDE, (SIDE - 2) * row);
        if (argc == 2) MPI_Win_fence(0, w.win);
    }
    double seconds = MPI_Wtime() - began;
    for (int i = SIDE; i < SIDE * (SIDE - 1); i++) sum += grid[i];
    struct rusage usage;
    getrusage(RUSAGE_SELF, &usage);
    if (w.rank == 0) printf("%.3f %ld %.17g\n", seconds, usage.ru_maxrss, sum);
    close_window(&w);
    free(next);
    return finish();
}
