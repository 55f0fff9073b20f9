/* On one host, small operations make no system call and allocate nothing.
 *
 * They run on a thread whose first system call ends it. That must be the one that it makes at the very end. */
#include <pthread.h>
#include <signal.h>

#include "process.h"

#define OPERATIONS 50

static _Thread_local long allocations;
static volatile long first_call, allocations_made;

void *__libc_malloc(size_t), *__libc_calloc(size_t, size_t), *__libc_realloc(void *, size_t);
void *malloc(size_t bytes) { return allocations++, __libc_malloc(bytes); }
void *calloc(size_t count, size_t bytes) { return allocations++, __libc_calloc(count, bytes); }
void *realloc(void *memory, size_t bytes) { return allocations++, __libc_realloc(memory, bytes); }

static void end_thread(int signal, siginfo_t *call, void *context) {
    (void)signal, (void)context;
    first_call = call->si_syscall;
    allocations_made = allocations;
    syscall(SYS_exit, 0);
}

/* Waiting for a peer that has lost its core does make system calls, so only mapped operations are flushed. */
static void operate(const struct window *w) {
    static int64_t one = 1, results[OPERATIONS][3];
    int peer = w->next;
    for (int i = 0; i < OPERATIONS; i++) {
        MPI_Put(&one, 1, MPI_INT64_T, peer, at(w, peer, 8), 1, MPI_INT64_T, w->win);
        MPI_Get(&results[i][0], 1, MPI_INT64_T, peer, at(w, peer, 16), 1, MPI_INT64_T, w->win);
        MPI_Accumulate(&one, 1, MPI_INT64_T, peer, at(w, peer, 0), 1, MPI_INT64_T, MPI_SUM, w->win);
        MPI_Fetch_and_op(&one, &results[i][1], MPI_INT64_T, peer, at(w, peer, 0), MPI_SUM, w->win);
        MPI_Compare_and_swap(&one, &one, &results[i][2], MPI_INT64_T, peer, at(w, peer, 24), w->win);
        if (is_mapped(w, peer)) MPI_Win_flush(peer, w->win);
    }
}

static void *operate_under_watch(void *window) {
    const struct window *w = window;
    operate(w);
    MPI_Win_flush_all(w->win);
    /* The first fetch waits for its result. */
    int64_t first;
    MPI_Get(&first, 1, MPI_INT64_T, w->next, at(w, w->next, 16), 1, MPI_INT64_T, w->win);
    void *volatile counted = malloc(1);
    free(counted);
    CHECK(allocations > 0);

    allocations = 0;
    filter_calls(SYS_exit, SYS_exit, SECCOMP_RET_ALLOW, SECCOMP_RET_TRAP);
    operate(w);
    syscall(SYS_getppid);
    return NULL;
}

static void no_call_and_no_allocation(enum flavor flavor) {
    struct window w = open_window(flavor, 64);
    MPI_Win_lock_all(0, w.win);
    if (w.rank == 0) {
        pthread_t thread;
        first_call = -1;
        CHECK(pthread_create(&thread, NULL, operate_under_watch, &w) == 0 && pthread_join(thread, NULL) == 0);
        CHECK_EQUAL(first_call, SYS_getppid);
        CHECK_EQUAL(allocations_made, 0);
    }
    settle(&w);
    if (w.rank == 1) CHECK_EQUAL(*(int64_t *)w.base, 4 * OPERATIONS);
    MPI_Win_unlock_all(w.win);
    close_window(&w);
}

int main(void) {
    start_with(MPI_THREAD_SERIALIZED);
    sigaction(SIGSYS, &(struct sigaction){.sa_sigaction = end_thread, .sa_flags = SA_SIGINFO}, NULL);
    RUN_ON_EVERY_FLAVOR(no_call_and_no_allocation);
    return finish();
}
