/* On a NIC, the puts and gets of an open epoch need nothing of their target, which is stopped meanwhile. */
#include "process.h"

static pid_t target;

/* Puts `count` blocks to rank 1, with as many bytes between them, and gets them back. */
static void round_trip(const struct window *w, int count, int block) {
    static uint64_t seed;
    int bytes = count * block;
    void *data = new_pattern(bytes, ++seed), *found = zeroed(bytes);
    MPI_Datatype blocks;
    MPI_Type_vector(count, block, 2 * block, MPI_BYTE, &blocks);
    MPI_Type_commit(&blocks);
    MPI_Put(data, bytes, MPI_BYTE, 1, at(w, 1, 0), 1, blocks, w->win);
    MPI_Win_flush(1, w->win);
    MPI_Get(found, bytes, MPI_BYTE, 1, at(w, 1, 0), 1, blocks, w->win);
    MPI_Win_flush(1, w->win);
    CHECK_BYTES(found, data, bytes);
    MPI_Type_free(&blocks);
    free(data);
    free(found);
}

static void puts_and_gets(enum flavor flavor) {
    enum { BURST = 2000 };
    if (flavor == SHARED) return;
    struct window w = open_window(flavor, 5 * MIB);
    long *words = new_pattern(BURST * sizeof(long), 1);
    MPI_Win_lock_all(0, w.win);
    if (world_rank == 0) {
        /* The first contact connects and takes the lock, and the next brings a dynamic window's key. */
        round_trip(&w, 1, 8);
        stop_process(target);
        for (int bytes = 1; bytes < 5 * (int)MIB; bytes *= 3) round_trip(&w, 1, bytes);
        round_trip(&w, 100, 512);
        round_trip(&w, 4, 100 * 1000);
        for (int i = 0; i < BURST; i++) MPI_Put(&words[i], 1, MPI_LONG, 1, at(&w, 1, i * sizeof(long)), 1, MPI_LONG, w.win);
        MPI_Win_flush_all(w.win);
        CHECK(is_stopped(target));
        kill(target, SIGCONT);
    }
    settle(&w);
    if (world_rank == 1) CHECK_BYTES(w.base, words, BURST * sizeof(long));
    MPI_Win_unlock_all(w.win);
    close_window(&w);
    free(words);
}

int main(void) {
    start();
    target = getpid();
    MPI_Bcast(&target, sizeof target, MPI_BYTE, 1, MPI_COMM_WORLD);
    RUN_ON_EVERY_FLAVOR(puts_and_gets);
    return finish();
}
