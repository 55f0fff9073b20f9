/* A lock is held when its call returns, and a call that waits holds nobody up. These are legal programs for
 * four ranks. Where a case checks that there is no deadlock, a failure is a hang. */
#include <unistd.h>

#include "support.h"

enum { ROUNDS = 40, HEAD_START = 30000, ALL = -1 };

static void take(const struct window *w, int type, int target) {
    OK(target == ALL ? MPI_Win_lock_all(0, w->win) : MPI_Win_lock(type, target, 0, w->win));
}

static void give_back(const struct window *w, int target) {
    OK(target == ALL ? MPI_Win_unlock_all(w->win) : MPI_Win_unlock(target, w->win));
}

static long get(const struct window *w, int target) {
    long value;
    MPI_Get(&value, 1, MPI_LONG, target, at(w, target, 0), 1, MPI_LONG, w->win);
    MPI_Win_flush(target, w->win);
    return value;
}

static void put(const struct window *w, int target, long value) {
    MPI_Put(&value, 1, MPI_LONG, target, at(w, target, 0), 1, MPI_LONG, w->win);
    MPI_Win_flush(target, w->win);
}

/* No operation touches the window that is locked. A writer leaves the count odd for a while. */
static void a_lock_guards_another_window(enum flavor flavor) {
    struct window mutex = open_window(flavor, sizeof(long)), data = open_window_on(mutex.comm, flavor, sizeof(long), MPI_INFO_NULL);
    int last = mutex.size - 1;
    MPI_Win_lock_all(0, data.win);
    for (int round = 0; round < ROUNDS; round++) {
        take(&mutex, MPI_LOCK_EXCLUSIVE, last);
        put(&data, 0, get(&data, 0) + 1);
        put(&data, 0, get(&data, 0) + 1);
        give_back(&mutex, last);

        int target = round % 2 ? ALL : last;
        take(&mutex, MPI_LOCK_SHARED, target);
        long first = get(&data, 0);
        CHECK(first % 2 == 0 && get(&data, 0) == first);
        give_back(&mutex, target);
    }
    settle(&data);
    CHECK_EQUAL(get(&data, 0), 2 * ROUNDS * mutex.size);
    MPI_Win_unlock_all(data.win);
    close_window(&data);
    close_window(&mutex);
}

/* Writers take two locks in rising order, and readers under lock_all use the targets in falling order. */
static void lock_all_beside_writers_of_two_targets(enum flavor flavor) {
    struct window w = open_window(flavor, sizeof(long));
    int targets[] = {0, w.size - 1};
    for (long round = 0; round < ROUNDS && w.size > 1; round++) {
        if (w.rank % 2 == 0) {
            for (int i = 0; i < 2; i++) take(&w, MPI_LOCK_EXCLUSIVE, targets[i]);
            for (int i = 0; i < 2; i++) put(&w, targets[i], round * w.size + w.rank);
            for (int i = 0; i < 2; i++) give_back(&w, targets[i]);
        } else {
            take(&w, MPI_LOCK_SHARED, ALL);
            long second = get(&w, targets[1]);
            CHECK_EQUAL(get(&w, targets[0]), second);
            give_back(&w, ALL);
        }
    }
    close_window(&w);
}

struct request { int type, target; };

/* The holder keeps its lock until the passer has had its own many times, while the waiter waits for the holder. */
static void pass(const struct window *w, int first, struct request holder, struct request waiter, struct request passer) {
    int role = (w->rank + w->size - first) % w->size, token = 0;
    if (role == 0) take(w, holder.type, holder.target);
    MPI_Barrier(w->comm);
    if (role == 0) {
        MPI_Recv(&token, 1, MPI_INT, (first + 2) % w->size, 0, w->comm, MPI_STATUS_IGNORE);
        give_back(w, holder.target);
    } else if (role == 1) {
        take(w, waiter.type, waiter.target);
        give_back(w, waiter.target);
    } else if (role == 2) {
        usleep(HEAD_START);
        for (int round = 0; round < ROUNDS; round++) take(w, passer.type, passer.target), give_back(w, passer.target);
        MPI_Send(&token, 1, MPI_INT, first, 0, w->comm);
    }
    MPI_Barrier(w->comm);
}

static void a_call_that_waits_holds_up_no_other(void) {
    const struct request read = {MPI_LOCK_SHARED, 1}, write = {MPI_LOCK_EXCLUSIVE, 1}, all = {MPI_LOCK_SHARED, ALL};
    const struct request write_elsewhere = {MPI_LOCK_EXCLUSIVE, 2};
    struct window w = open_window(CREATE_MALLOC, sizeof(long));
    CHECK(w.size >= 3);
    for (int first = 0; first < w.size; first++) {
        pass(&w, first, read, write, read);
        pass(&w, first, read, write, all);
        pass(&w, first, all, write, read);
        pass(&w, first, all, write, all);
        pass(&w, first, write, all, write_elsewhere);
    }
    close_window(&w);
}

int main(void) {
    start();
    RUN_ON_EVERY_FLAVOR(a_lock_guards_another_window);
    RUN_ON_EVERY_FLAVOR(lock_all_beside_writers_of_two_targets);
    RUN(a_call_that_waits_holds_up_no_other);
    return finish();
}
