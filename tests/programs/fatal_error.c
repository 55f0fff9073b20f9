/* Rank 1 puts 24 bytes at offset 4000 of rank 0's 4004, under the default error handler.
 * With an argument, the window is dynamic, and the offset is an address that nobody attached. */
#include "support.h"

int main(int argc, char **argv) {
    (void)argv;
    start();
    struct window w = open_window(argc > 1 ? DYNAMIC : ALLOCATE, 4004);
    char data[24] = {0};
    MPI_Win_fence(0, w.win);
    if (w.rank == 1) MPI_Put(data, sizeof data, MPI_CHAR, 0, 4000, sizeof data, MPI_CHAR, w.win);
    MPI_Win_fence(0, w.win);
    close_window(&w);
    return finish();
}
