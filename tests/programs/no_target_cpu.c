/* On one host, these operations need nothing of their target, which is stopped meanwhile. */
#include <time.h>

#include "process.h"

static pid_t target;

static void on_regions_of_alloc_mem(void) {
    enum { REGIONS = 50, WORDS = 4 };
    long *regions[REGIONS], ticket;
    MPI_Aint addresses[REGIONS];
    MPI_Win win;
    MPI_Win_create_dynamic(MPI_INFO_NULL, MPI_COMM_WORLD, &win);
    check_paths(win, DYNAMIC);
    /* Later rounds take the same entries of the directory, for other memory. */
    for (long round = 1; round <= 3; round++) {
        for (int i = 0; i < REGIONS; i++) {
            MPI_Alloc_mem(round << (10 + i % 10), MPI_INFO_NULL, &regions[i]);
            memset(regions[i], 0, WORDS * sizeof(long));
            MPI_Win_attach(win, regions[i], WORDS * sizeof(long));
            MPI_Get_address(regions[i], &addresses[i]);
        }
        MPI_Bcast(addresses, REGIONS, MPI_AINT, 1, MPI_COMM_WORLD);
        if (world_rank == 0) {
            stop_process(target);
            MPI_Win_lock(MPI_LOCK_EXCLUSIVE, 1, 0, win);
            for (int i = 0; i < REGIONS; i++) {
                MPI_Put(&round, 1, MPI_LONG, 1, addresses[i] + sizeof(long), 1, MPI_LONG, win);
                MPI_Accumulate(&round, 1, MPI_LONG, 1, addresses[i], 1, MPI_LONG, MPI_SUM, win);
                MPI_Fetch_and_op(&round, &ticket, MPI_LONG, 1, addresses[i], MPI_SUM, win);
                MPI_Win_flush(1, win);
                CHECK_EQUAL(ticket, round);
            }
            MPI_Win_unlock(1, win);
            kill(target, SIGCONT);
        }
        MPI_Barrier(MPI_COMM_WORLD);
        for (int i = 0; i < REGIONS; i++) {
            if (world_rank == 1) CHECK_BYTES(regions[i], ((long[WORDS]){2 * round, round}), WORDS * sizeof(long));
            MPI_Win_detach(win, regions[i]);
            MPI_Free_mem(regions[i]);
        }
    }
    MPI_Win_free(&win);
}

static void on_large_regions_of_malloc_memory(void) {
    /* The owner lists the keys of so many. It has to be asked for the others. */
    enum { LISTED = 200, REGIONS = LISTED + 10, BYTES = 16 << 10 };
    static char written[BYTES], fetched[BYTES];
    char *memory = zeroed(REGIONS * BYTES);
    MPI_Aint first;
    MPI_Win win;
    MPI_Win_create_dynamic(MPI_INFO_NULL, MPI_COMM_WORLD, &win);
    check_paths(win, DYNAMIC);
    MPI_Win_set_errhandler(win, MPI_ERRORS_RETURN);
    MPI_Get_address(memory, &first);
    MPI_Bcast(&first, 1, MPI_AINT, 1, MPI_COMM_WORLD);
    MPI_Win_lock_all(0, win);
    for (int round = 1; round <= 2; round++) {
        for (int i = 0; i < REGIONS; i++) OK(MPI_Win_attach(win, memory + i * BYTES, BYTES));
        MPI_Barrier(MPI_COMM_WORLD);
        if (world_rank == 0) stop_process(target);
        for (int i = 0; world_rank == 0 && i < REGIONS; i++) {
            if (i == LISTED) kill(target, SIGCONT);
            memset(written, round + i, BYTES);
            OK(MPI_Put(written, BYTES, MPI_CHAR, 1, first + i * BYTES, BYTES, MPI_CHAR, win));
            OK(MPI_Win_flush(1, win));
            OK(MPI_Get(fetched, BYTES, MPI_CHAR, 1, first + i * BYTES, BYTES, MPI_CHAR, win));
            OK(MPI_Win_flush(1, win));
            CHECK_BYTES(fetched, written, BYTES);
        }
        MPI_Barrier(MPI_COMM_WORLD);
        for (int i = 0; i < REGIONS; i++) OK(MPI_Win_detach(win, memory + i * BYTES));
        MPI_Barrier(MPI_COMM_WORLD);
        if (world_rank == 0) {
            OK(MPI_Put(written, BYTES, MPI_CHAR, 1, first, BYTES, MPI_CHAR, win));
            CHECK_EQUAL(MPI_Win_flush(1, win), MPI_ERR_RMA_RANGE);
        }
        MPI_Barrier(MPI_COMM_WORLD);
        for (int i = 0; world_rank == 1 && i < REGIONS; i++) CHECK_EQUAL(memory[i * BYTES + BYTES - 1], (char)(round + i));
    }
    MPI_Win_unlock_all(win);
    MPI_Win_free(&win);
    free(memory);
}

static void on_a_rank_that_computes(enum flavor flavor) {
    struct window w = open_window(flavor, 2 * sizeof(long));
    volatile long *cells = w.base;
    MPI_Win_lock_all(0, w.win);
    MPI_Barrier(MPI_COMM_WORLD);
    while (world_rank == 1 && !cells[1]) nanosleep(&(struct timespec){0, 1000 * 1000}, NULL);
    if (world_rank == 0) {
        long value = 5, fetched;
        MPI_Aint first = at(&w, 1, 0);
        /* Accumulates have to wake its progress thread, which is how this rank learns that it is away. */
        for (int i = 0; i < 20; i++) {
            nanosleep(&(struct timespec){0, 10 * 1000 * 1000}, NULL);
            MPI_Fetch_and_op(&value, &fetched, MPI_LONG, 1, first, MPI_NO_OP, w.win), MPI_Win_flush(1, w.win);
        }
        stop_process(target);
        for (; value < 50; value++) {
            MPI_Put(&value, 1, MPI_LONG, 1, first, 1, MPI_LONG, w.win), MPI_Win_flush(1, w.win);
            MPI_Get(&fetched, 1, MPI_LONG, 1, first, 1, MPI_LONG, w.win), MPI_Win_flush(1, w.win);
            CHECK_EQUAL(fetched, value);
        }
        /* Each of these returns with its result, which leaves its flush nothing to do. */
        for (int i = 0; i < 50; i++) MPI_Get(&fetched, 1, MPI_LONG, 1, first, 1, MPI_LONG, w.win), MPI_Win_flush(1, w.win);
        kill(target, SIGCONT);
        MPI_Put(&value, 1, MPI_LONG, 1, first + sizeof(long), 1, MPI_LONG, w.win), MPI_Win_flush(1, w.win);
    }
    MPI_Win_unlock_all(w.win);
    close_window(&w);
}

/* While the target polls, some of these go by messages. Either way each is done when its call returns. */
static void long_copies_after_the_target_has_polled(void) {
    enum { BYTES = 48 << 10, ROUNDS = 4000 };
    static char written[BYTES], fetched[BYTES];
    struct window w = open_window(CREATE_MALLOC, BYTES);
    MPI_Win_lock_all(0, w.win);
    for (int round = 0; world_rank == 0 && round < 2 * ROUNDS; round++) {
        if (round == ROUNDS) stop_process(target);
        memset(written, round, BYTES);
        MPI_Put(written, BYTES, MPI_CHAR, 1, 0, BYTES, MPI_CHAR, w.win);
        MPI_Get(fetched, BYTES, MPI_CHAR, 1, 0, BYTES, MPI_CHAR, w.win);
        CHECK(memcmp(fetched, written, BYTES) == 0);
    }
    if (world_rank == 0) kill(target, SIGCONT);
    MPI_Barrier(MPI_COMM_WORLD);
    MPI_Win_unlock_all(w.win);
    close_window(&w);
}

int main(void) {
    start();
    target = getpid();
    MPI_Bcast(&target, sizeof target, MPI_BYTE, 1, MPI_COMM_WORLD);
    RUN(on_regions_of_alloc_mem);
    RUN(on_large_regions_of_malloc_memory);
    RUN(long_copies_after_the_target_has_polled);
    for (enum flavor flavor = 0; flavor < FLAVORS; flavor++)
        if ((flavor == CREATE_MALLOC || flavor == DYNAMIC) && begin_case("on_a_rank_that_computes", flavor_name(flavor)))
            on_a_rank_that_computes(flavor);
    return finish();
}
