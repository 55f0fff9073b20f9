/* MPI_THREAD_MULTIPLE: several threads on one window, and a window for each thread. */
#include <pthread.h>
#include <stdatomic.h>
#include <unistd.h>

#include "support.h"

#define THREADS 3
#define ROUNDS 40
#define COUNT 20000

static struct window shared;
static enum flavor current_flavor;
static MPI_Comm comms[THREADS];

struct task {
    void (*work)(int thread);
    int thread;
};

static void *run_task(void *task) {
    ((struct task *)task)->work(((struct task *)task)->thread);
    return NULL;
}

static void in_threads(void (*work)(int thread)) {
    pthread_t handles[THREADS];
    struct task tasks[THREADS];
    for (int i = 0; i < THREADS; i++) {
        tasks[i] = (struct task){work, i};
        CHECK(pthread_create(&handles[i], NULL, run_task, &tasks[i]) == 0);
    }
    for (int i = 0; i < THREADS; i++) pthread_join(handles[i], NULL);
}

/* All threads add to the same array, each with fresh datatypes and its own way of completing. */
static void add_everywhere(int thread) {
    int *ones = zeroed(COUNT * sizeof(int)), before;
    for (int i = 0; i < COUNT; i++) ones[i] = 1;
    for (int round = 0; round < ROUNDS; round++)
        for (int target = 0; target < shared.size; target++) {
            int count = round % 4 ? 2 : COUNT;
            MPI_Aint where = at(&shared, target, 0);
            MPI_Datatype halves;
            MPI_Request request;
            MPI_Type_vector(2, count / 2, COUNT / 2, MPI_INT, &halves);
            MPI_Type_commit(&halves);
            MPI_Raccumulate(ones, count, MPI_INT, target, where, 1, halves, MPI_SUM, shared.win, &request);
            MPI_Type_free(&halves);
            before = -1;
            MPI_Fetch_and_op(ones, &before, MPI_INT, target, where, MPI_SUM, shared.win);
            if (thread == 0) MPI_Win_flush(target, shared.win);
            if (thread == 1) MPI_Win_flush_local(target, shared.win);
            if (thread == 2) MPI_Win_flush_all(shared.win);
            CHECK(before > 2 * round);
            MPI_Wait(&request, MPI_STATUS_IGNORE);
        }
    free(ones);
}

static void threads_share_an_epoch(enum flavor flavor) {
    shared = open_window(flavor, COUNT * sizeof(int));
    MPI_Win_lock_all(0, shared.win);
    in_threads(add_everywhere);
    settle(&shared);
    for (int i = 0; i < COUNT; i++) {
        int each = i == 0 ? 2 * ROUNDS : i == COUNT / 2 ? ROUNDS : ROUNDS / 4;
        CHECK_EQUAL(((int *)shared.base)[i], shared.size * THREADS * each);
    }
    MPI_Win_unlock_all(shared.win);
    close_window(&shared);
}

static void lock_own_targets(int thread) {
    for (int round = 0; round < ROUNDS; round++)
        for (int target = thread; target < shared.size; target += THREADS) {
            int count;
            MPI_Win_lock(MPI_LOCK_EXCLUSIVE, target, 0, shared.win);
            MPI_Get(&count, 1, MPI_INT, target, at(&shared, target, 0), 1, MPI_INT, shared.win);
            MPI_Win_flush(target, shared.win);
            count++;
            MPI_Put(&count, 1, MPI_INT, target, at(&shared, target, 0), 1, MPI_INT, shared.win);
            MPI_Win_unlock(target, shared.win);
        }
}

static void threads_lock_different_targets(enum flavor flavor) {
    shared = open_window(flavor, sizeof(int));
    in_threads(lock_own_targets);
    MPI_Barrier(shared.comm);
    CHECK_EQUAL(*(int *)shared.base, shared.size * ROUNDS);
    close_window(&shared);
}

static atomic_bool reader_is_done;

static void write_until_the_reader_is_done(int thread) {
    int flag = 0;
    while (thread < shared.size && !reader_is_done) {
        MPI_Win_lock(MPI_LOCK_EXCLUSIVE, thread, 0, shared.win);
        usleep(2000 + 700 * thread);
        MPI_Win_unlock(thread, shared.win);
        MPI_Iprobe(0, 0, shared.comm, &flag, MPI_STATUS_IGNORE);
        if (flag) reader_is_done = true;
    }
}

/* The last rank's threads leave no moment in which it has no lock. A failure is a hang. */
static void overlapping_epochs_of_threads_let_lock_all_in(void) {
    shared = open_window(ALLOCATE, sizeof(int));
    int last = shared.size - 1;
    if (shared.rank == last) {
        in_threads(write_until_the_reader_is_done);
        MPI_Recv(NULL, 0, MPI_INT, 0, 0, shared.comm, MPI_STATUS_IGNORE);
    } else if (shared.rank == 0) {
        usleep(50000);
        OK(MPI_Win_lock_all(0, shared.win));
        OK(MPI_Win_unlock_all(shared.win));
        MPI_Send(NULL, 0, MPI_INT, last, 0, shared.comm);
    }
    close_window(&shared);
}

/* One thread's exposure epoch blocks until another thread, elsewhere, has run its access epoch. */
static void expose_or_access(int thread) {
    for (int round = 1; round <= ROUNDS; round++) {
        if (thread == 0) {
            open_epoch(MPI_Win_post, &shared, only(shared.previous), 0);
            MPI_Win_wait(shared.win);
            CHECK_EQUAL(*(int *)shared.base, round);
        } else if (thread == 1) {
            open_epoch(MPI_Win_start, &shared, only(shared.next), 0);
            MPI_Put(&round, 1, MPI_INT, shared.next, at(&shared, shared.next, 0), 1, MPI_INT, shared.win);
            MPI_Win_complete(shared.win);
        }
    }
}

static void a_waiting_thread_blocks_no_other(enum flavor flavor) {
    shared = open_window(flavor, sizeof(int));
    in_threads(expose_or_access);
    close_window(&shared);
}

static void use_own_windows(int thread) {
    for (int life = 0; life < 5; life++) {
        struct window w = open_window_on(comms[thread], current_flavor, sizeof(int), MPI_INFO_NULL);
        for (int value = 100 * thread; value < 100 * thread + 5; value++) {
            MPI_Win_fence(0, w.win);
            MPI_Put(&value, 1, MPI_INT, w.next, at(&w, w.next, 0), 1, MPI_INT, w.win);
            MPI_Win_fence(0, w.win);
            CHECK_EQUAL(*(int *)w.base, value);
        }
        close_window(&w);
    }
}

static void threads_make_windows_at_once(enum flavor flavor) {
    current_flavor = flavor;
    for (int i = 0; i < THREADS; i++) MPI_Comm_dup(widest_comm(flavor), &comms[i]);
    in_threads(use_own_windows);
    for (int i = 0; i < THREADS; i++) MPI_Comm_free(&comms[i]);
}

static void attach_or_add(int thread) {
    if (thread == 0) add_everywhere(thread);
    for (int round = 0; thread > 0 && round < 20 * ROUNDS; round++) {
        int region = 0;
        MPI_Aint address;
        MPI_Get_address(&region, &address);
        MPI_Win_attach(shared.win, &region, sizeof region);
        MPI_Put(&round, 1, MPI_INT, shared.rank, address, 1, MPI_INT, shared.win);
        MPI_Win_flush(shared.rank, shared.win);
        MPI_Win_detach(shared.win, &region);
        CHECK_EQUAL(region, round);
    }
}

static void threads_attach_while_others_access(void) {
    shared = open_window(DYNAMIC, COUNT * sizeof(int));
    MPI_Win_lock_all(0, shared.win);
    in_threads(attach_or_add);
    settle(&shared);
    CHECK_EQUAL(*(int *)shared.base, shared.size * 2 * ROUNDS);
    MPI_Win_unlock_all(shared.win);
    close_window(&shared);
}

int main(void) {
    start_with(MPI_THREAD_MULTIPLE);
    RUN_ON_EVERY_FLAVOR(threads_share_an_epoch);
    RUN_ON_EVERY_FLAVOR(threads_lock_different_targets);
    if (world_size > 1) RUN(overlapping_epochs_of_threads_let_lock_all_in);
    RUN_ON_EVERY_FLAVOR(a_waiting_thread_blocks_no_other);
    RUN_ON_EVERY_FLAVOR(threads_make_windows_at_once);
    RUN(threads_attach_while_others_access);
    return finish();
}
