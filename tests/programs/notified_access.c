/* Notified access through rsrdma.h: a counter never shows before its data. */
#include "support.h"

enum { DATA, CREDIT };

/* No flush and no barrier: counters alone say when the data has come and when its place is free again. */
static void the_counter_never_shows_before_the_data(enum flavor flavor) {
    enum { BYTES = 1 << 20, ROUNDS = 60 };
    struct window w = open_window(flavor, BYTES);
    static char sent[BYTES], expected[BYTES];
    MPI_Win_lock_all(0, w.win);
    for (uint64_t round = 1, count; round <= ROUNDS; round++) {
        int bytes = (int[]){1, 100, 5000, 70 * 1000, BYTES}[round % 5];
        MPI_Aint where = at(&w, w.next, 0);
        fill_pattern(sent, bytes, round);
        fill_pattern(expected, bytes, round);
        if (round & 1) OK(RSRDMA_Put_notify(sent, bytes, MPI_BYTE, w.next, where, bytes, MPI_BYTE, DATA, w.win));
        else OK(RSRDMA_Accumulate_notify(sent, bytes, MPI_BYTE, w.next, where, bytes, MPI_BYTE, MPI_REPLACE, DATA, w.win));

        if (round & 2) OK(RSRDMA_Notify_wait(w.win, DATA, round, &count));
        else do OK(RSRDMA_Notify_read(w.win, DATA, &count)); while (count < round);
        CHECK_EQUAL(((char *)w.base)[bytes - 1], expected[bytes - 1]);
        CHECK_BYTES(w.base, expected, bytes);
        CHECK_EQUAL(count, round);

        OK(RSRDMA_Put_notify(NULL, 0, MPI_BYTE, w.previous, at(&w, w.previous, 0), 0, MPI_BYTE, CREDIT, w.win));
        OK(RSRDMA_Notify_wait(w.win, CREDIT, round, NULL));
        MPI_Win_flush_local(w.next, w.win);
    }
    MPI_Win_unlock_all(w.win);
    close_window(&w);
}

static void every_counter_counts_every_origin(enum flavor flavor) {
    enum { COUNTERS = RSRDMA_NOTIFY_COUNTERS };
    struct window w = open_window(flavor, 2 * COUNTERS * sizeof(int));
    const int pair[] = {1, 1000};
    MPI_Datatype apart;
    MPI_Type_vector(2, 1, COUNTERS, MPI_INT, &apart);
    MPI_Type_commit(&apart);
    MPI_Win_lock_all(0, w.win);
    for (int counter = 0; counter < COUNTERS; counter++)
        for (int i = 0; i < (1 + counter % 3) * w.size; i++) {
            int target = i % w.size;
            MPI_Aint where = at(&w, target, counter * sizeof(int));
            OK(RSRDMA_Accumulate_notify(pair, 2, MPI_INT, target, where, 1, apart, MPI_SUM, counter, w.win));
        }
    for (int counter = 0; counter < COUNTERS; counter++) {
        uint64_t count, all = (1 + counter % 3) * w.size;
        OK(RSRDMA_Notify_wait(w.win, counter, all, &count));
        CHECK_EQUAL(count, all);
        CHECK_EQUAL(((int *)w.base)[counter], all);
        CHECK_EQUAL(((int *)w.base)[COUNTERS + counter], 1000 * all);
    }
    MPI_Win_unlock_all(w.win);
    MPI_Type_free(&apart);
    close_window(&w);
}

static void a_bad_call_counts_nothing(enum flavor flavor) {
    struct window w = open_window(flavor, sizeof(int));
    uint64_t count;
    int value = 1;
#define NOTIFY(target, offset, counter) \
    RSRDMA_Put_notify(&value, 1, MPI_INT, target, at(&w, w.next, offset), 1, MPI_INT, counter, w.win)
    MPI_Win_set_errhandler(w.win, MPI_ERRORS_RETURN);
    CHECK_CLASS(NOTIFY(w.next, 0, DATA), MPI_ERR_RMA_SYNC);
    OK(MPI_Win_lock_all(0, w.win));
    CHECK_CLASS(NOTIFY(w.next, 0, -1), MPI_ERR_ARG);
    CHECK_CLASS(NOTIFY(w.next, 0, RSRDMA_NOTIFY_COUNTERS), MPI_ERR_ARG);
    CHECK_CLASS(NOTIFY(w.size, 0, DATA), MPI_ERR_RANK);
    CHECK_CLASS(RSRDMA_Notify_read(w.win, RSRDMA_NOTIFY_COUNTERS, &count), MPI_ERR_ARG);
    OK(NOTIFY(MPI_PROC_NULL, 0, DATA));
    int at_call = NOTIFY(w.next, 1, DATA);
    CHECK_CLASS(first_error(at_call, MPI_Win_flush(w.next, w.win)), MPI_ERR_RMA_RANGE);
    settle(&w);
    OK(RSRDMA_Notify_read(w.win, DATA, &count));
    CHECK_EQUAL(count, 0);
    CHECK_EQUAL(*(int *)w.base, 0);
    OK(MPI_Win_unlock_all(w.win));
    close_window(&w);
}

int main(void) {
    start();
    RUN_ON_EVERY_FLAVOR(the_counter_never_shows_before_the_data);
    RUN_ON_EVERY_FLAVOR(every_counter_counts_every_origin);
    RUN_ON_EVERY_FLAVOR(a_bad_call_counts_nothing);
    return finish();
}
