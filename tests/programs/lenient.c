/* Erroneous calls that stock Open MPI accepts. Under osc_rsrdma_lenient each does what its author meant.
 * Otherwise it is refused, and changes nothing. */
#include "side_channel.h"

static bool lenient;

#define TOLERATED(call, class) CHECK_CLASS(call, lenient ? MPI_SUCCESS : (class))

static struct window open_returning(enum flavor flavor) {
    struct window w = open_window(flavor, 8);
    MPI_Win_set_errhandler(w.win, MPI_ERRORS_RETURN);
    return w;
}

static void put_next(const struct window *w) {
    static const long value = 42;
    OK(MPI_Put(&value, 1, MPI_LONG, w->next, at(w, w->next, 0), 1, MPI_LONG, w->win));
}

static void compare_and_swap_on_doubles(enum flavor flavor) {
    struct window w = open_returning(flavor);
    double zero = 0, first = 1.5, second = 2.5, old[2] = {-1, -1};
    MPI_Win_lock_all(0, w.win);
    TOLERATED(MPI_Compare_and_swap(&first, &zero, &old[0], MPI_DOUBLE, w.next, at(&w, w.next, 0), w.win), MPI_ERR_TYPE);
    TOLERATED(MPI_Compare_and_swap(&second, &zero, &old[1], MPI_DOUBLE, w.next, at(&w, w.next, 0), w.win), MPI_ERR_TYPE);
    settle(&w);
    CHECK_EQUAL(*(double *)w.base, lenient ? first : 0);
    CHECK_EQUAL(old[0], lenient ? 0 : -1);
    CHECK_EQUAL(old[1], lenient ? first : -1);
    MPI_Win_unlock_all(w.win);
    close_window(&w);
}

static void arithmetic_on_bytes(enum flavor flavor) {
    struct window w = open_returning(flavor);
    unsigned char added[4] = {1, 2, 100, 200}, least[2] = {9, 9}, none[4] = {0};
    MPI_Aint where = at(&w, w.next, 0);
    MPI_Datatype alternate;
    MPI_Type_vector(2, 1, 2, MPI_BYTE, &alternate);
    MPI_Type_commit(&alternate);
    MPI_Win_lock_all(0, w.win);
    for (int i = 0; i < 2; i++)
        TOLERATED(MPI_Accumulate(added, 4, MPI_BYTE, w.next, where, 4, MPI_BYTE, MPI_SUM, w.win), MPI_ERR_OP);
    TOLERATED(MPI_Accumulate(least, 2, MPI_BYTE, w.next, where, 1, alternate, MPI_MAX, w.win), MPI_ERR_OP);
    settle(&w);
    CHECK_BYTES(w.base, lenient ? ((unsigned char[]){9, 4, 200, 144}) : none, 4);
    MPI_Win_unlock_all(w.win);
    MPI_Type_free(&alternate);
    close_window(&w);
}

static void flushes_outside_their_epoch(enum flavor flavor) {
    struct window w = open_returning(flavor);
    TOLERATED(MPI_Win_flush_all(w.win), MPI_ERR_RMA_SYNC);
    MPI_Win_fence(0, w.win);
    put_next(&w);
    TOLERATED(MPI_Win_flush(w.next, w.win), MPI_ERR_RMA_SYNC);
    MPI_Barrier(w.comm);
    if (lenient) CHECK_EQUAL(*(volatile long *)w.base, 42);
    MPI_Win_fence(MPI_MODE_NOSUCCEED, w.win);

    MPI_Win_lock(MPI_LOCK_SHARED, w.next, 0, w.win);
    if (w.size > 1) TOLERATED(MPI_Win_flush(w.rank, w.win), MPI_ERR_RMA_SYNC);
    OK(MPI_Win_unlock(w.next, w.win));
    close_window(&w);
}

static void an_operation_in_no_epoch_is_complete_at_once(enum flavor flavor) {
    struct window w = open_returning(flavor);
    long found = -1;
    *(long *)w.base = 70 + w.rank;
    MPI_Win_fence(MPI_MODE_NOSUCCEED, w.win);
    TOLERATED(MPI_Get(&found, 1, MPI_LONG, w.next, at(&w, w.next, 0), 1, MPI_LONG, w.win), MPI_ERR_RMA_SYNC);
    CHECK_EQUAL(found, lenient ? 70 + w.next : -1);
    close_window(&w);
}

static void a_fence_inside_lock_all_keeps_the_epoch(enum flavor flavor) {
    struct window w = open_returning(flavor);
    MPI_Win_lock_all(0, w.win);
    put_next(&w);
    TOLERATED(MPI_Win_fence(0, w.win), MPI_ERR_RMA_SYNC);
    if (lenient) CHECK_EQUAL(*(long *)w.base, 42);
    OK(MPI_Win_unlock_all(w.win));
    close_window(&w);
}

static void free_completes_an_open_epoch(void) {
    enum { FENCE, LOCK_ALL, LOCK, EPOCHS };
    for (int epoch = 0; epoch < EPOCHS; epoch++) {
        struct window w = open_returning(CREATE_MALLOC);
        if (epoch == FENCE) MPI_Win_fence(0, w.win);
        if (epoch == LOCK_ALL) MPI_Win_lock_all(0, w.win);
        /* All want one lock, so a rank that kept it would stop the others. */
        if (epoch == LOCK) MPI_Win_lock(MPI_LOCK_EXCLUSIVE, 0, 0, w.win);
        long one = 1;
        MPI_Accumulate(&one, 1, MPI_LONG, 0, 0, 1, MPI_LONG, MPI_SUM, w.win);
        TOLERATED(MPI_Win_free(&w.win), MPI_ERR_RMA_SYNC);
        if (!lenient) {
            OK(epoch == FENCE ? MPI_Win_fence(0, w.win) : epoch == LOCK ? MPI_Win_unlock(0, w.win) : MPI_Win_unlock_all(w.win));
            OK(MPI_Win_free(&w.win));
        }
        CHECK_EQUAL(*(long *)w.base, w.rank == 0 ? w.size : 0);
        free(w.base);
        free(w.parts);
    }
}

static void no_range_check_is_relaxed(enum flavor flavor) {
    struct window w = open_returning(flavor);
    char data[9] = {1, 1, 1, 1, 1, 1, 1, 1, 1};
    /* It is in no epoch, and adds bytes, and is too long. */
    CHECK_CLASS(MPI_Accumulate(data, 9, MPI_BYTE, w.next, at(&w, w.next, 0), 9, MPI_BYTE, MPI_SUM, w.win),
                lenient ? MPI_ERR_RMA_RANGE : MPI_ERR_RMA_SYNC);
    MPI_Barrier(w.comm);
    CHECK_EQUAL(*(long *)w.base, 0);
    close_window(&w);
}

static void a_lock_is_a_mutex(enum flavor flavor) {
    if (!lenient || flavor == SHARED) return;
    atomic_int *inside = new_side_counter();
    struct window w = open_returning(flavor);
    for (int round = 0; round < 5; round++) {
        MPI_Win_lock(MPI_LOCK_EXCLUSIVE, 0, 0, w.win);
        CHECK_EQUAL(++*inside, 1);
        usleep(2000);
        --*inside;
        MPI_Win_unlock(0, w.win);
    }
    close_window(&w);
}

int main(void) {
    start();
    lenient = parameter_is("OMPI_MCA_osc_rsrdma_lenient", "1");
    RUN_ON_EVERY_FLAVOR(compare_and_swap_on_doubles);
    RUN_ON_EVERY_FLAVOR(arithmetic_on_bytes);
    RUN_ON_EVERY_FLAVOR(flushes_outside_their_epoch);
    RUN_ON_EVERY_FLAVOR(an_operation_in_no_epoch_is_complete_at_once);
    RUN_ON_EVERY_FLAVOR(a_fence_inside_lock_all_keeps_the_epoch);
    RUN(free_completes_an_open_epoch);
    RUN_ON_EVERY_FLAVOR(no_range_check_is_relaxed);
    RUN_ON_EVERY_FLAVOR(a_lock_is_a_mutex);
    return finish();
}
