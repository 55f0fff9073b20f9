/* Fence, and post, start, complete, wait and test. */
#include <unistd.h>

#include "support.h"

#define LATE_MICROSECONDS 20000

static void put_int(const struct window *w, const int *value, int target, int index) {
    MPI_Put(value, 1, MPI_INT, target, at(w, target, index * sizeof(int)), 1, MPI_INT, w->win);
}

static void fence_with_every_assertion(enum flavor flavor) {
    struct window w = open_window(flavor, sizeof(int));
    int *mine = w.base;
    for (int choice = 0; choice < 32; choice++) {
        int opening = (choice & 1 ? MPI_MODE_NOPRECEDE : 0) | (choice & 2 ? MPI_MODE_NOSTORE : 0);
        int closing = (choice & 4 ? MPI_MODE_NOSUCCEED : 0) | (choice & 8 ? MPI_MODE_NOPUT : 0) |
                      (choice & 16 ? MPI_MODE_NOSTORE : 0);
        int value = 100 * choice + w.rank;
        MPI_Win_fence(opening, w.win);
        put_int(&w, &value, w.next, 0);
        MPI_Win_fence(closing, w.win);
        CHECK_EQUAL(*mine, 100 * choice + w.previous);
    }
    MPI_Win_fence(MPI_MODE_NOPRECEDE | MPI_MODE_NOSUCCEED, w.win);
    close_window(&w);
}

/* No access may reach a target that has not yet opened the epoch, even if the origin's call did not wait. */
static void a_late_target_is_not_overtaken(enum flavor flavor) {
    struct window w = open_window(flavor, 2 * sizeof(int));
    int *mine = w.base, value = 5, seen;
    for (int way = 0; way < 3; way++) {
        if (w.rank == 0) usleep(LATE_MICROSECONDS);
        mine[0] = -1;
        mine[1] = 10 + way;
        if (way < 2) {
            MPI_Win_fence(way ? MPI_MODE_NOPRECEDE : 0, w.win);
        } else {
            open_epoch(MPI_Win_post, &w, only(w.previous), 0);
            open_epoch(MPI_Win_start, &w, only(w.next), 0);
        }
        put_int(&w, &value, w.next, 0);
        MPI_Get(&seen, 1, MPI_INT, w.next, at(&w, w.next, sizeof(int)), 1, MPI_INT, w.win);
        if (way < 2) {
            MPI_Win_fence(MPI_MODE_NOSUCCEED, w.win);
        } else {
            MPI_Win_complete(w.win);
            MPI_Win_wait(w.win);
        }
        CHECK_EQUAL(mine[0], value);
        CHECK_EQUAL(seen, 10 + way);
    }
    close_window(&w);
}

/* What one rank wrote in an epoch, a third rank reads in the next. */
static void a_fence_completes_everybodys_operations(enum flavor flavor) {
    enum { BYTES = 300 * 1000 };
    struct window w = open_window(flavor, BYTES);
    static char sent[BYTES], seen[BYTES], expected[BYTES];
    MPI_Win_fence(0, w.win);
    for (int round = 0; round < 40; round++) {
        int bytes = round % 4 ? 8 : BYTES;
        fill_pattern(sent, bytes, round * 64 + w.next);
        MPI_Put(sent, bytes, MPI_BYTE, w.next, at(&w, w.next, 0), bytes, MPI_BYTE, w.win);
        MPI_Win_fence(0, w.win);
        MPI_Get(seen, bytes, MPI_BYTE, w.previous, at(&w, w.previous, 0), bytes, MPI_BYTE, w.win);
        MPI_Win_fence(0, w.win);
        fill_pattern(expected, bytes, round * 64 + w.previous);
        CHECK_BYTES(seen, expected, bytes);
    }
    close_window(&w);
}

static void wait_by_testing(MPI_Win win) {
    for (int done = 0; !done;) MPI_Win_test(win, &done);
}

/* Nothing but the epochs holds ranks together, so some run rounds ahead. The groups range from empty to all. */
static void back_to_back_epochs_with_changing_groups(enum flavor flavor) {
    struct window w = open_window(flavor, world_size * sizeof(int));
    int *mine = w.base;
    uint64_t random = 1;
    for (int round = 1; round <= 300; round++) {
        uint64_t origins = 0, targets = 0;
        for (int origin = 0; origin < w.size; origin++) {
            uint64_t reaches = round % 10 == 0 ? 0 : round % 10 == 1 ? UINT64_MAX : next_random(&random);
            if (reaches & only(w.rank)) origins |= only(origin);
            if (origin == w.rank) targets = reaches & everyone(&w);
        }
        bool silent = round % 7 == 0;
        memset(mine, 0, w.bytes);
        open_epoch(MPI_Win_post, &w, origins, 0);
        open_epoch(MPI_Win_start, &w, targets, 0);
        for (int target = 0; target < w.size; target++)
            if (targets & only(target) && !silent) put_int(&w, &round, target, w.rank);
        MPI_Win_complete(w.win);
        if (round % 2) MPI_Win_wait(w.win);
        else wait_by_testing(w.win);
        for (int origin = 0; origin < w.size; origin++)
            CHECK_EQUAL(mine[origin], origins & only(origin) && !silent ? round : 0);
    }
    close_window(&w);
}

static void post_and_start_with_every_assertion(enum flavor flavor) {
    struct window w = open_window(flavor, sizeof(int));
    for (int choice = 0; choice < 16; choice++) {
        int no_check = choice & 1 ? MPI_MODE_NOCHECK : 0, reading = choice & 4, seen = -1;
        open_epoch(MPI_Win_post, &w, only(w.previous),
                   no_check | (choice & 2 ? MPI_MODE_NOSTORE : 0) | (reading ? MPI_MODE_NOPUT : 0));
        if (no_check) MPI_Barrier(w.comm);
        open_epoch(MPI_Win_start, &w, only(w.next), no_check);
        if (reading) MPI_Get(&seen, 1, MPI_INT, w.next, at(&w, w.next, 0), 1, MPI_INT, w.win);
        else put_int(&w, &choice, w.next, 0);
        MPI_Win_complete(w.win);
        MPI_Win_wait(w.win);
        CHECK_EQUAL(reading ? seen : *(int *)w.base, reading ? (choice & 8) + 3 : choice);
    }
    close_window(&w);
}

static void test_is_false_until_the_origin_completes(enum flavor flavor) {
    struct window w = open_window(flavor, sizeof(int));
    int done, value = 9;
    open_epoch(MPI_Win_post, &w, only(w.previous), 0);
    open_epoch(MPI_Win_start, &w, only(w.next), 0);
    put_int(&w, &value, w.next, 0);
    MPI_Barrier(w.comm);
    MPI_Win_test(w.win, &done);
    CHECK(!done);
    MPI_Barrier(w.comm);
    MPI_Win_complete(w.win);
    MPI_Barrier(w.comm); /* complete must not have waited for the target's wait */
    wait_by_testing(w.win);
    CHECK_EQUAL(*(int *)w.base, value);
    close_window(&w);
}

static void kinds_of_epoch_alternate(enum flavor flavor) {
    enum { ROUNDS = 10 };
    struct window w = open_window(flavor, sizeof(int));
    int one = 1;
    for (int kind = 0; kind < 4 * ROUNDS; kind++) {
        if (kind % 4 == 0) MPI_Win_fence(0, w.win);
        if (kind % 4 == 1) MPI_Win_lock(MPI_LOCK_EXCLUSIVE, w.next, 0, w.win);
        if (kind % 4 == 2) open_epoch(MPI_Win_post, &w, everyone(&w), 0), open_epoch(MPI_Win_start, &w, everyone(&w), 0);
        if (kind % 4 == 3) MPI_Win_lock_all(0, w.win);
        MPI_Accumulate(&one, 1, MPI_INT, w.next, at(&w, w.next, 0), 1, MPI_INT, MPI_SUM, w.win);
        if (kind % 4 == 0) MPI_Win_fence(0, w.win); /* no operation follows, so this opens no epoch */
        if (kind % 4 == 1) MPI_Win_unlock(w.next, w.win);
        if (kind % 4 == 2) MPI_Win_complete(w.win), MPI_Win_wait(w.win);
        if (kind % 4 == 3) MPI_Win_unlock_all(w.win);
        MPI_Barrier(w.comm);
    }
    CHECK_EQUAL(*(int *)w.base, 4 * ROUNDS);
    close_window(&w);
}

int main(void) {
    start();
    RUN_ON_EVERY_FLAVOR(fence_with_every_assertion);
    RUN_ON_EVERY_FLAVOR(a_late_target_is_not_overtaken);
    RUN_ON_EVERY_FLAVOR(a_fence_completes_everybodys_operations);
    RUN_ON_EVERY_FLAVOR(back_to_back_epochs_with_changing_groups);
    RUN_ON_EVERY_FLAVOR(post_and_start_with_every_assertion);
    RUN_ON_EVERY_FLAVOR(test_is_false_until_the_origin_completes);
    RUN_ON_EVERY_FLAVOR(kinds_of_epoch_alternate);
    return finish();
}
