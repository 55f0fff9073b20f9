/* Each rank puts 16 MiB to the next, and gets them back. The length is odd, so that stripes end anywhere. */
#include "support.h"

#define BYTES ((16 << 20) + 13)

static void there_and_back(void) {
    struct window w = open_window(CREATE_MALLOC, BYTES);
    char *mine = new_pattern(BYTES, w.rank), *theirs = new_pattern(BYTES, w.previous), *back = zeroed(BYTES);
    MPI_Win_lock_all(0, w.win);
    MPI_Put(mine, BYTES, MPI_BYTE, w.next, 0, BYTES, MPI_BYTE, w.win);
    settle(&w);
    CHECK_BYTES(w.base, theirs, BYTES);
    MPI_Get(back, BYTES, MPI_BYTE, w.next, 0, BYTES, MPI_BYTE, w.win);
    MPI_Win_unlock_all(w.win);
    CHECK_BYTES(back, mine, BYTES);
    free(mine), free(theirs), free(back);
    close_window(&w);
}

int main(void) {
    start();
    RUN(there_and_back);
    return finish();
}
