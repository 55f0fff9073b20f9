/* Locks, flushes and progress. Where a case checks that nobody starves, a failure is a hang. */
#include <sched.h>
#include <unistd.h>

#include "support.h"

#define LATE_MICROSECONDS 20000

static int get_int(const struct window *w, int target, MPI_Aint offset) {
    int value;
    MPI_Get(&value, 1, MPI_INT, target, at(w, target, offset), 1, MPI_INT, w->win);
    MPI_Win_flush(target, w->win);
    return value;
}

static void put_int(const struct window *w, int value, int target, MPI_Aint offset) {
    MPI_Put(&value, 1, MPI_INT, target, at(w, target, offset), 1, MPI_INT, w->win);
    MPI_Win_flush(target, w->win);
}

/* Writers increment two counters without atomics. Readers must never see them differ. */
static void exclusive_locks_exclude(enum flavor flavor) {
    enum { ROUNDS = 60 };
    struct window w = open_window(flavor, 2 * sizeof(int));
    for (int round = 0; round < ROUNDS; round++) {
        MPI_Win_lock(MPI_LOCK_EXCLUSIVE, 0, 0, w.win);
        int count = get_int(&w, 0, 0) + 1;
        put_int(&w, count, 0, 0);
        sched_yield();
        MPI_Put(&count, 1, MPI_INT, 0, at(&w, 0, sizeof(int)), 1, MPI_INT, w.win);
        MPI_Win_unlock(0, w.win);

        if (round % 2) MPI_Win_lock_all(0, w.win);
        else MPI_Win_lock(MPI_LOCK_SHARED, 0, 0, w.win);
        CHECK_EQUAL(get_int(&w, 0, 0), get_int(&w, 0, sizeof(int)));
        if (round % 2) MPI_Win_unlock_all(w.win);
        else MPI_Win_unlock(0, w.win);
    }
    MPI_Barrier(w.comm);
    if (w.rank == 0) CHECK_EQUAL(*(int *)w.base, ROUNDS * w.size);
    close_window(&w);
}

/* With no flush inside it, a whole epoch can travel at once. It must still be indivisible, at any size. */
static void unflushed_epochs_are_indivisible(enum flavor flavor) {
    enum { BYTES = 200 * 1000 };
    struct window w = open_window(flavor, BYTES);
    static char buffer[BYTES];
    for (int round = 0; round < 40; round++) {
        int half = round % 4 ? 8 : BYTES / 2;
        MPI_Aint middle = at(&w, 0, BYTES / 2);
        memset(buffer, 1 + round + 40 * w.rank, 2 * half);
        MPI_Win_lock(MPI_LOCK_EXCLUSIVE, 0, 0, w.win);
        MPI_Put(buffer, half, MPI_BYTE, 0, middle - half, half, MPI_BYTE, w.win);
        MPI_Accumulate(buffer, half, MPI_BYTE, 0, middle, half, MPI_BYTE, MPI_REPLACE, w.win);
        MPI_Win_unlock(0, w.win);

        MPI_Win_lock(MPI_LOCK_SHARED, 0, 0, w.win);
        MPI_Get(buffer, half, MPI_BYTE, 0, middle - half, half, MPI_BYTE, w.win);
        MPI_Get(buffer + half, half, MPI_BYTE, 0, middle, half, MPI_BYTE, w.win);
        MPI_Win_unlock(0, w.win);
        for (int i = 0; i < half; i++) CHECK_EQUAL(buffer[half + i], buffer[half - 1 - i]);
    }
    close_window(&w);
}

static void shared_locks_are_shared(enum flavor flavor) {
    struct window w = open_window(flavor, sizeof(int));
    for (int target = 0; target < w.size; target++) {
        MPI_Win_lock(MPI_LOCK_SHARED, target, 0, w.win);
        CHECK_EQUAL(get_int(&w, target, 0), 0);
    }
    MPI_Barrier(w.comm);
    for (int target = 0; target < w.size; target++) MPI_Win_unlock(target, w.win);
    close_window(&w);
}

/* The other ranks keep taking one kind of lock until rank 0 has had the other kind. */
static void outlast(enum flavor flavor, int crowd_kind, int own_kind) {
    struct window w = open_window(flavor, sizeof(int));
    int target = w.size - 1, one = 1, stop = 0;
    if (w.rank == 0) usleep(LATE_MICROSECONDS / 4);
    while (!stop) {
        MPI_Win_lock(w.rank == 0 ? own_kind : crowd_kind, target, 0, w.win);
        if (w.rank == 0) MPI_Accumulate(&one, 1, MPI_INT, target, at(&w, target, 0), 1, MPI_INT, MPI_SUM, w.win);
        MPI_Fetch_and_op(NULL, &stop, MPI_INT, target, at(&w, target, 0), MPI_NO_OP, w.win);
        MPI_Win_flush(target, w.win);
        usleep(200);
        MPI_Win_unlock(target, w.win);
    }
    CHECK_EQUAL(stop, 1);
    close_window(&w);
}

static void readers_do_not_starve_a_writer(enum flavor flavor) { outlast(flavor, MPI_LOCK_SHARED, MPI_LOCK_EXCLUSIVE); }
static void writers_do_not_starve_a_reader(enum flavor flavor) { outlast(flavor, MPI_LOCK_EXCLUSIVE, MPI_LOCK_SHARED); }

/* Rank 0 locks memory that it can address, and uses only loads and stores. The others must wait for it. */
static void a_lock_on_mapped_memory_is_held_on_return(enum flavor flavor) {
    struct window w = open_window(flavor, sizeof(int));
    for (int target = 0; target < (flavor == SHARED ? w.size : 1); target++) {
        int *memory = w.base, unit;
        MPI_Aint bytes;
        if (flavor == SHARED) MPI_Win_shared_query(w.win, target, &bytes, &unit, &memory);
        if (w.rank == 0) MPI_Win_lock(MPI_LOCK_EXCLUSIVE, target, 0, w.win);
        MPI_Barrier(w.comm);
        if (w.rank == 0) {
            usleep(LATE_MICROSECONDS);
            *memory = 42;
        } else {
            MPI_Win_lock(MPI_LOCK_SHARED, target, 0, w.win);
            CHECK_EQUAL(flavor == SHARED ? *memory : get_int(&w, target, 0), 42);
        }
        MPI_Win_unlock(target, w.win);
    }
    close_window(&w);
}

static void locks_without_checks(enum flavor flavor) {
    struct window w = open_window(flavor, sizeof(int));
    MPI_Win_lock(MPI_LOCK_EXCLUSIVE, w.next, MPI_MODE_NOCHECK, w.win);
    MPI_Put(&w.next, 1, MPI_INT, w.next, at(&w, w.next, 0), 1, MPI_INT, w.win);
    MPI_Win_unlock(w.next, w.win);
    MPI_Barrier(w.comm);
    MPI_Win_lock_all(MPI_MODE_NOCHECK, w.win);
    for (int target = 0; target < w.size; target++) CHECK_EQUAL(get_int(&w, target, 0), target);
    MPI_Win_unlock_all(w.win);
    MPI_Barrier(w.comm);
    /* Neither may have disturbed the real lock. */
    MPI_Win_lock(MPI_LOCK_EXCLUSIVE, 0, 0, w.win);
    CHECK_EQUAL(get_int(&w, 0, 0), 0);
    MPI_Win_unlock(0, w.win);
    close_window(&w);
}

/* After a local flush the origin's buffer may change. After a full one the target has the data. */
static void the_four_flushes(enum flavor flavor) {
    enum { BYTES = 1 << 20 };
    struct window w = open_window(flavor, BYTES);
    static char buffer[BYTES], expected[BYTES];
    MPI_Win_lock_all(0, w.win);
    for (int round = 0; round < 16; round++) {
        int bytes = (int[]){8, 3000, 70 * 1000, BYTES}[round / 4];
        MPI_Aint where = at(&w, w.next, 0);
        fill_pattern(buffer, bytes, round);
        fill_pattern(expected, bytes, round);
        if (round & 2) MPI_Put(buffer, bytes, MPI_BYTE, w.next, where, bytes, MPI_BYTE, w.win);
        else MPI_Accumulate(buffer, bytes, MPI_BYTE, w.next, where, bytes, MPI_BYTE, MPI_REPLACE, w.win);
        round & 1 ? MPI_Win_flush_local(w.next, w.win) : MPI_Win_flush_local_all(w.win);
        memset(buffer, 0, bytes);
        round & 1 ? MPI_Win_flush(w.next, w.win) : MPI_Win_flush_all(w.win);
        MPI_Barrier(w.comm);
        MPI_Win_sync(w.win);
        CHECK_BYTES(w.base, expected, bytes);

        MPI_Get(buffer, bytes, MPI_BYTE, w.next, where, bytes, MPI_BYTE, w.win);
        round & 1 ? MPI_Win_flush_local(w.next, w.win) : MPI_Win_flush_local_all(w.win);
        CHECK_BYTES(buffer, expected, bytes);
        MPI_Barrier(w.comm);
    }
    MPI_Win_unlock_all(w.win);
    close_window(&w);
}

enum poll { BY_SYNC, BY_FETCH, BY_GET, BY_LOCKING, POLLS };

static int poll_own_flag(const struct window *w, enum poll poll) {
    int flag;
    switch (poll) {
    case BY_SYNC: MPI_Win_sync(w->win); return *(volatile int *)w->base;
    case BY_GET: return get_int(w, 0, 0);
    case BY_FETCH:
        MPI_Fetch_and_op(NULL, &flag, MPI_INT, 0, at(w, 0, 0), MPI_NO_OP, w->win);
        MPI_Win_flush_local_all(w->win);
        return flag;
    default:
        MPI_Win_unlock(0, w->win);
        MPI_Win_lock(MPI_LOCK_SHARED, 0, 0, w->win);
        return *(volatile int *)w->base;
    }
}

/* Rank 0 polls its own memory. The flag comes only after it has served another window and a synchronous send. */
static void polling_starves_nobody(enum flavor flavor) {
    struct window polled = open_window(flavor, sizeof(int));
    struct window other = open_window_on(polled.comm, CREATE_MALLOC, sizeof(int), MPI_INFO_NULL);
    int last = polled.size - 1, one = 1, received;
    for (enum poll poll = 0; poll < POLLS && last > 0; poll++) {
        MPI_Win_lock(MPI_LOCK_SHARED, 0, 0, polled.win);
        if (polled.rank == 0) {
            MPI_Request request;
            MPI_Irecv(&received, 1, MPI_INT, last, 0, polled.comm, &request);
            while (poll_own_flag(&polled, poll) <= (int)poll) continue;
            MPI_Wait(&request, MPI_STATUS_IGNORE);
            CHECK_EQUAL(*(int *)other.base, poll + 1);
        } else if (polled.rank == last) {
            usleep(1000);
            MPI_Win_lock(MPI_LOCK_EXCLUSIVE, 0, 0, other.win);
            MPI_Accumulate(&one, 1, MPI_INT, 0, 0, 1, MPI_INT, MPI_SUM, other.win);
            MPI_Win_unlock(0, other.win);
            MPI_Ssend(&one, 1, MPI_INT, 0, 0, polled.comm);
            MPI_Accumulate(&one, 1, MPI_INT, 0, at(&polled, 0, 0), 1, MPI_INT, MPI_SUM, polled.win);
        }
        MPI_Win_unlock(0, polled.win);
        MPI_Barrier(polled.comm);
    }
    close_window(&other);
    close_window(&polled);
}

/* Rank 0 makes no MPI call until every other rank has finished one whole epoch on it, and begun another. */
static void a_computing_target_is_served(enum flavor flavor) {
    enum { COUNT = 100 * 1000 };
    struct window w = open_window(flavor, (1 + COUNT) * sizeof(int));
    static int ones[COUNT];
    volatile int *mine = w.base;
    for (int i = 0; i < COUNT; i++) ones[i] = 1;
    if (w.rank == 0) {
        while (mine[0] < w.size - 1) usleep(100);
        CHECK_EQUAL(mine[COUNT], w.size - 1);
    }
    for (int epoch = 0; epoch < 2 && w.rank > 0; epoch++) {
        int count = epoch ? 1 : COUNT;
        MPI_Win_lock(MPI_LOCK_EXCLUSIVE, 0, 0, w.win);
        MPI_Accumulate(ones, count, MPI_INT, 0, at(&w, 0, epoch ? 0 : sizeof(int)), count, MPI_INT, MPI_SUM, w.win);
        MPI_Win_unlock(0, w.win);
    }
    close_window(&w);
}

int main(void) {
    start();
    RUN_ON_EVERY_FLAVOR(exclusive_locks_exclude);
    RUN_ON_EVERY_FLAVOR(unflushed_epochs_are_indivisible);
    RUN_ON_EVERY_FLAVOR(shared_locks_are_shared);
    RUN_ON_EVERY_FLAVOR(readers_do_not_starve_a_writer);
    RUN_ON_EVERY_FLAVOR(writers_do_not_starve_a_reader);
    RUN_ON_EVERY_FLAVOR(a_lock_on_mapped_memory_is_held_on_return);
    RUN_ON_EVERY_FLAVOR(locks_without_checks);
    RUN_ON_EVERY_FLAVOR(the_four_flushes);
    RUN_ON_EVERY_FLAVOR(polling_starves_nobody);
    if (!parameter_is("OMPI_MCA_osc_rsrdma_helper_thread", "0")) RUN_ON_EVERY_FLAVOR(a_computing_target_is_served);
    return finish();
}
