/* All accumulate calls are atomic per element against each other, whatever their size and path,
 * and one origin's calls take effect in order. */
#include <complex.h>

#include "support.h"

#define COUNT 40000
#define ROUNDS 60

static void increment_by_swapping(const struct window *w, MPI_Aint where) {
    int64_t guess = 0, next, seen;
    for (;; guess = seen) {
        next = guess + 1;
        MPI_Compare_and_swap(&next, &guess, &seen, MPI_INT64_T, 0, where, w->win);
        MPI_Win_flush_local(0, w->win);
        if (seen == guess) return;
    }
}

static void contend(enum flavor flavor, int misalignment) {
    struct window w = open_window(flavor, COUNT * sizeof(int64_t) + misalignment);
    static int64_t ones[COUNT], fetched[COUNT], sums[COUNT];
    const int hot[] = {0, 511, 512, 8191, 8192, COUNT - 1}; /* on both sides of likely lock boundaries */
    for (int i = 0; i < COUNT; i++) ones[i] = 1;
    MPI_Datatype evens;
    MPI_Type_vector(COUNT / 2, 1, 2, MPI_INT64_T, &evens);
    MPI_Type_commit(&evens);

    MPI_Win_lock_all(0, w.win);
    MPI_Aint array = at(&w, 0, misalignment);
    for (int round = 0; round < ROUNDS; round++) {
        switch ((round + w.rank) % 3) {
        case 0: MPI_Accumulate(ones, COUNT, MPI_INT64_T, 0, array, COUNT, MPI_INT64_T, MPI_SUM, w.win); break;
        case 1: MPI_Accumulate(ones, COUNT / 2, MPI_INT64_T, 0, array, 1, evens, MPI_SUM, w.win); break;
        default:
            MPI_Get_accumulate(ones, COUNT, MPI_INT64_T, fetched, COUNT, MPI_INT64_T, 0, array, COUNT, MPI_INT64_T,
                               MPI_SUM, w.win);
        }
        int64_t before[LENGTH(hot)];
        for (int i = 0; i < LENGTH(hot); i++) {
            MPI_Accumulate(ones, 1, MPI_INT64_T, 0, array + 8 * hot[i], 1, MPI_INT64_T, MPI_SUM, w.win);
            MPI_Fetch_and_op(ones, &before[i], MPI_INT64_T, 0, array + 8 * hot[i], MPI_SUM, w.win);
        }
        increment_by_swapping(&w, array + 8 * hot[round % LENGTH(hot)]);
    }
    settle(&w);

    if (w.rank == 0) {
        memcpy(sums, (char *)w.base + misalignment, sizeof sums);
        for (int i = 0; i < LENGTH(hot); i++) sums[hot[i]] -= w.size * (2 * ROUNDS + ROUNDS / LENGTH(hot));
        for (int i = 0; i < COUNT; i++) CHECK_EQUAL(sums[i], w.size * (i % 2 ? ROUNDS / 3 * 2 : ROUNDS));
    }
    MPI_Win_unlock_all(w.win);
    MPI_Type_free(&evens);
    close_window(&w);
}

static void no_update_is_lost(enum flavor flavor) { contend(flavor, 0); }
static void no_unaligned_update_is_lost(enum flavor flavor) { contend(flavor, 3); }

static void every_ticket_is_drawn_once(enum flavor flavor) {
    enum { EACH = 2000 };
    struct window w = open_window(flavor, sizeof(short));
    short one = 1, mine[EACH], *all = zeroed(w.size * sizeof mine);
    bool *drawn = zeroed(w.size * EACH);
    MPI_Win_lock_all(0, w.win);
    for (int i = 0; i < EACH; i++) MPI_Fetch_and_op(&one, &mine[i], MPI_SHORT, 0, at(&w, 0, 0), MPI_SUM, w.win);
    MPI_Win_unlock_all(w.win);

    for (int i = 1; i < EACH; i++) CHECK(mine[i - 1] < mine[i]);
    MPI_Allgather(mine, EACH, MPI_SHORT, all, EACH, MPI_SHORT, w.comm);
    for (int i = 0; i < w.size * EACH; i++) {
        CHECK(all[i] >= 0 && all[i] < w.size * EACH && !drawn[all[i]]);
        drawn[all[i]] = true;
    }
    free(all);
    free(drawn);
    close_window(&w);
}

/* Elements too wide for any atomic instruction, placed so that they straddle cache lines and pages. */
static void wide_elements_never_tear(enum flavor flavor) {
    enum { WIDE = 300, OFFSET = 16 };
    MPI_Datatype type = MPI_C_LONG_DOUBLE_COMPLEX;
    static long double complex written[WIDE], seen[WIDE];
    struct window w = open_window(flavor, OFFSET + sizeof written);
    MPI_Win_lock_all(0, w.win);
    for (int round = 0; round < 200; round++) {
        int count = round % 2 ? WIDE : 2;
        for (int i = 0; i < count; i++) written[i] = (round * w.size + w.rank) * (1 - I);
        MPI_Accumulate(written, count, type, 0, at(&w, 0, OFFSET), count, type, MPI_REPLACE, w.win);
        MPI_Get_accumulate(NULL, 0, type, seen, WIDE, type, 0, at(&w, 0, OFFSET), WIDE, type, MPI_NO_OP, w.win);
        MPI_Win_flush(0, w.win);
        for (int i = 0; i < WIDE; i++) CHECK_EQUAL(creall(seen[i]), -cimagl(seen[i]));
    }
    MPI_Win_unlock_all(w.win);
    close_window(&w);
}

/* Large and small calls take different protocols, and none may overtake another. No flush comes between them. */
static void one_origins_calls_keep_their_order(enum flavor flavor) {
    enum { LONG = 200 * 1000, LAST = LONG - 1 };
    static int sevens[LONG], threes[LONG], middle[LONG], end[LONG];
    struct window w = open_window(flavor, sizeof sevens);
    for (int i = 0; i < LONG; i++) sevens[i] = 7, threes[i] = 3;
    MPI_Win_lock_all(0, w.win);
    for (int step = 0; step < w.size; step++) {
        int target = (w.rank + step) % w.size, one = 1, expected = 24, replacement = 50, fetched, swapped;
        MPI_Aint first = at(&w, target, 0), last = first + LAST * sizeof(int);
        MPI_Accumulate(&one, 1, MPI_INT, target, last, 1, MPI_INT, MPI_SUM, w.win);
        MPI_Accumulate(sevens, LONG, MPI_INT, target, first, LONG, MPI_INT, MPI_REPLACE, w.win);
        MPI_Fetch_and_op(&one, &fetched, MPI_INT, target, last, MPI_SUM, w.win);
        MPI_Get_accumulate(threes, LONG, MPI_INT, middle, LONG, MPI_INT, target, first, LONG, MPI_INT, MPI_PROD, w.win);
        MPI_Compare_and_swap(&replacement, &expected, &swapped, MPI_INT, target, last, w.win);
        MPI_Get_accumulate(NULL, 0, MPI_INT, end, LONG, MPI_INT, target, first, LONG, MPI_INT, MPI_NO_OP, w.win);
        MPI_Accumulate(&one, 1, MPI_INT, target, last, 1, MPI_INT, MPI_REPLACE, w.win);
        settle(&w);

        CHECK_EQUAL(fetched, 7);
        CHECK_EQUAL(swapped, 24);
        for (int i = 0; i < LONG; i++) {
            CHECK_EQUAL(middle[i], i == LAST ? 8 : 7);
            CHECK_EQUAL(end[i], i == LAST ? 50 : 21);
            CHECK_EQUAL(((int *)w.base)[i], i == LAST ? 1 : 21);
        }
        settle(&w);
    }
    MPI_Win_unlock_all(w.win);
    close_window(&w);
}

/* The array is longer than a range lock covers, and some pair lies across the end of each. */
static void padded_pairs_stay_whole(enum flavor flavor) {
    enum { N = 5000, START = 8 };
    static struct { double value; int index, gap; } mine[N], *pairs;
    struct window w = open_window(flavor, START + sizeof mine);
    MPI_Win_lock_all(0, w.win);
    settle(&w);
    for (int round = 0; round < ROUNDS; round++) {
        for (int i = 0; i < N; i++) mine[i].value = round * w.size + (w.rank + i) % w.size + 1, mine[i].index = w.rank, mine[i].gap = -1;
        MPI_Accumulate(mine, N, MPI_DOUBLE_INT, 0, at(&w, 0, START), N, MPI_DOUBLE_INT, MPI_MAXLOC, w.win);
        MPI_Win_flush_local(0, w.win);
    }
    settle(&w);
    pairs = (void *)((char *)w.base + START);
    for (int i = 0; i < N && w.rank == 0; i++)
        CHECK(pairs[i].value == ROUNDS * w.size && (pairs[i].index + i) % w.size == w.size - 1 && pairs[i].gap == 0);
    MPI_Win_unlock_all(w.win);
    close_window(&w);
}

/* MPI leaves this undefined. The second window starts further on, so the counter has another offset in it. */
static void two_windows_on_the_same_memory_lose_no_update(enum flavor flavor) {
    enum { SHIFT = 40 << 10, LEN = 512, UPDATES = 3000 };
    static int64_t ones[LEN];
    struct window w = open_window(flavor, SHIFT + sizeof ones);
    MPI_Win second;
    MPI_Win_create((char *)w.base + SHIFT, sizeof ones, 1, MPI_INFO_NULL, w.comm, &second);
    CHECK(RSRDMA_Win_path(second, 0) != NULL);
    for (int i = 0; i < LEN; i++) ones[i] = 1;
    MPI_Win win = w.rank % 2 ? second : w.win;
    MPI_Win_lock_all(0, win);
    MPI_Barrier(w.comm);
    for (int i = 0; i < UPDATES; i++)
        MPI_Accumulate(ones, LEN, MPI_INT64_T, 0, w.rank % 2 ? 0 : at(&w, 0, SHIFT), LEN, MPI_INT64_T, MPI_SUM, win);
    MPI_Win_unlock_all(win);
    MPI_Win_free(&second);
    for (int i = 0; w.rank == 0 && i < LEN; i++) CHECK_EQUAL(((int64_t *)((char *)w.base + SHIFT))[i], UPDATES * w.size);
    close_window(&w);
}

int main(void) {
    start();
    RUN_ON_EVERY_FLAVOR(no_update_is_lost);
    RUN_ON_EVERY_FLAVOR(no_unaligned_update_is_lost);
    RUN_ON_EVERY_FLAVOR(every_ticket_is_drawn_once);
    RUN_ON_EVERY_FLAVOR(wide_elements_never_tear);
    RUN_ON_EVERY_FLAVOR(one_origins_calls_keep_their_order);
    RUN_ON_EVERY_FLAVOR(padded_pairs_stay_whole);
    RUN_ON_EVERY_FLAVOR(two_windows_on_the_same_memory_lose_no_update);
    return finish();
}
