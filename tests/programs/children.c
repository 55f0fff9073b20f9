/* What a forked child sees of each kind of memory. A child ends with 0 if it finds what it would on stock Open MPI. */
#include <pthread.h>
#include <stdatomic.h>
#include <ucontext.h>

#include "blocks.h"

/* A child that waits until its parent lets it go on. */
struct child {
    pid_t id;
    int gate;
};

static struct child fork_and_pause(void) {
    int ends[2];
    char byte;
    CHECK_EQUAL(pipe(ends), 0);
    struct child child = {fork(), ends[1]};
    if (child.id == 0 && read(ends[0], &byte, 1) != 1) _exit(100);
    close(ends[0]);
    return child;
}

static int resume(struct child child) {
    CHECK_EQUAL(write(child.gate, "", 1), 1);
    close(child.gate);
    return status_of(child.id);
}

/* ---- Blocks ---- */

static void a_block_is_a_snapshot(void) {
    const size_t sizes[] = {24, 5000, 300001, 33 * MIB};
    for (int i = 0; i < LENGTH(sizes); i++) {
        size_t bytes = sizes[i];
        char *kept = memset(new_block(bytes), 1, bytes), *freed = memset(new_block(bytes), 2, bytes);
        struct child child = fork_and_pause();
        if (child.id == 0) {
            if (!holds(kept, bytes, 1) || !holds(freed, bytes, 2)) _exit(1);
            memset(kept, 3, bytes);
            pid_t grandchild = fork();
            _exit(grandchild == 0 ? !holds(kept, bytes, 3) : status_of(grandchild) != 0);
        }
        memset(kept, 4, bytes);
        free_block(freed);
        char *next = memset(new_block(bytes), 5, bytes);
        CHECK_EQUAL(resume(child), 0);
        CHECK(holds(kept, bytes, 4));
        free_block(kept), free_block(next);
    }
}

static void a_block_under_a_window_is_a_snapshot_and_stays_mapped(void) {
    char *block = memset(new_block(MIB), 1, MIB);
    MPI_Win win = window_on(block, MIB, CREATE_ALLOC_MEM);
    struct child child = fork_and_pause();
    if (child.id == 0) _exit(!holds(block, MIB, 1));
    put_to_next(win, 7, 2);
    CHECK_EQUAL(block[7], 2);
    CHECK_EQUAL(resume(child), 0);
    MPI_Win_free(&win);
    free_block(block);
}

static void *fork_repeatedly(void *unused) {
    for (volatile int round = 0; round < 5; round++) {
        volatile int before = round;
        struct child child = fork_and_pause();
        if (child.id == 0) _exit(before != round);
        before = -1;
        CHECK_EQUAL(resume(child), 0);
    }
    return unused;
}

static void fork_in_a_coroutine(void) { fork_repeatedly(NULL); }

static void a_fork_on_a_stack_in_a_block(void) {
    char *stack = new_block(MIB);
    ucontext_t caller, coroutine;
    getcontext(&coroutine);
    coroutine.uc_stack = (stack_t){.ss_sp = stack, .ss_size = MIB}, coroutine.uc_link = &caller;
    makecontext(&coroutine, fork_in_a_coroutine, 0);
    CHECK_EQUAL(swapcontext(&caller, &coroutine), 0);
    free_block(stack);

    pthread_attr_t attributes;
    pthread_t thread;
    pthread_attr_init(&attributes);
    pthread_attr_setstack(&attributes, stack = new_block(MIB), MIB);
    CHECK_EQUAL(pthread_create(&thread, &attributes, fork_repeatedly, NULL), 0);
    pthread_join(thread, NULL);
    free_block(stack);
}

static void untouched_pages_are_not_copied(void) {
    const size_t bytes = 2000 * MIB;
    char *block = new_block(bytes);
    block[bytes / 2] = 1;
    long long before = status_bytes("VmRSS:");
    pid_t child = fork();
    if (child == 0) _exit(block[bytes / 2] != 1 || block[bytes / 4] != 0 || status_bytes("VmRSS:") > before + 200 * (long long)MIB);
    CHECK_EQUAL(status_of(child), 0);
    free_block(block);
}

static void a_snapshot_has_what_the_program_did_to_the_pages(void) {
    char *block = memset(new_block(MIB), 1, MIB), *hidden = first_whole_page(block), *replaced = hidden + 2 * PAGE;
    char *withheld = hidden + 4 * PAGE, *plain = hidden + 6 * PAGE;
    map_zeros_over(replaced, PAGE);
    memset(replaced, 2, PAGE);
    CHECK(mprotect(hidden, PAGE, PROT_NONE) == 0 && madvise(withheld, PAGE, MADV_DONTFORK) == 0);
    struct child child = fork_and_pause();
    if (child.id == 0) {
        if (msync(withheld, PAGE, MS_ASYNC) == 0 || has_flag(hidden, " rd") || mprotect(hidden, PAGE, PROT_READ) != 0) _exit(1);
        _exit(holds(hidden, PAGE, 1) && holds(replaced, PAGE, 2) && holds(plain, PAGE, 1) ? 0 : 2);
    }
    CHECK(mprotect(hidden, PAGE, PROT_READ | PROT_WRITE) == 0 && madvise(withheld, PAGE, MADV_DOFORK) == 0);
    memset(block, 3, MIB);
    CHECK_EQUAL(resume(child), 0);
    free_block(block);
}

/* ---- Threads ---- */

enum { CHURNED = 200 << 10 };
static char *_Atomic published;
static atomic_bool must_stop;

/* A block is whole for as long as it is published. */
static void *churn(void *unused) {
    for (char value = 1; !must_stop; value = value % 100 + 1) {
        char *old = atomic_exchange(&published, memset(new_block(CHURNED), value, CHURNED));
        if (old) free_block(old);
        sched_yield();
    }
    return unused;
}

static void a_fork_while_threads_allocate(void) {
    pthread_t threads[2];
    for (int i = 0; i < LENGTH(threads); i++) pthread_create(&threads[i], NULL, churn, NULL);
    while (!published) sched_yield();
    for (int round = 0; round < 20; round++) {
        pid_t child = fork();
        if (child == 0) _exit(published[0] == 0 || !holds(published, CHURNED, published[0]));
        CHECK_EQUAL(status_of(child), 0);
    }
    must_stop = true;
    for (int i = 0; i < LENGTH(threads); i++) pthread_join(threads[i], NULL);
    free_block(published);
}

static char *workers_buffer;

static void *free_buffer(void *unused) {
    free_block(workers_buffer);
    free_block(new_block(3 * MIB));
    workers_buffer = NULL;
    return unused;
}

/* As OpenBLAS does before each fork. */
static void end_worker(void) {
    pthread_t worker;
    if (workers_buffer && pthread_create(&worker, NULL, free_buffer, NULL) == 0) pthread_join(worker, NULL);
}

static void a_fork_handler_may_wait_for_a_thread_that_frees(void) {
    workers_buffer = new_block(MIB);
    pid_t child = fork();
    if (child == 0) _exit(workers_buffer != NULL);
    CHECK_EQUAL(status_of(child), 0);
}

/* ---- Windows ---- */

/* A window with one rank on the host is private memory. */
static void a_child_shares_a_window(enum flavor flavor) {
    const size_t sizes[] = {40, MIB};
    for (int i = 0; i < LENGTH(sizes); i++) {
        struct window w = open_window(flavor, sizes[i]);
        char *mine = w.base, is_shared = ranks_on_this_host() > 1;
        struct child child = fork_and_pause();
        if (child.id == 0) mine[1] = 1, _exit(mine[0] != is_shared);
        put_to_next(w.win, 0, 1);
        CHECK_EQUAL(resume(child), 0);
        CHECK_EQUAL(mine[1], is_shared);
        close_window(&w);
    }
}

/* Only the last rank forks, and the memory is the first's. */
static void a_child_keeps_a_window_that_is_freed(void) {
    struct window w = open_window(SHARED, MIB);
    char *table;
    MPI_Win_shared_query(w.win, 0, &(MPI_Aint){0}, &(int){0}, &table);
    memset(w.base, 1, MIB);
    MPI_Barrier(w.comm);
    struct child child = w.rank == w.size - 1 ? fork_and_pause() : (struct child){-1, -1};
    if (child.id == 0) {
        bool is_whole = holds(table, MIB, 1);
        memset(table, 2, MIB);
        _exit(!is_whole);
    }
    close_window(&w);
    w = open_window(SHARED, MIB);
    if (child.gate >= 0) CHECK_EQUAL(resume(child), 0);
    MPI_Barrier(w.comm);
    CHECK(holds(w.base, MIB, 0));
    close_window(&w);
}

static void windows_that_children_had_are_given_back(void) {
    const long long bytes = 300 * MIB;
    long long before = status_bytes("VmSize:");
    for (int round = 0; round < 5; round++) {
        MPI_Win win;
        MPI_Win_allocate(bytes, 1, MPI_INFO_NULL, MPI_COMM_WORLD, &(void *){0}, &win);
        check_paths(win, ALLOCATE);
        struct child child = fork_and_pause();
        if (child.id == 0) _exit(0);
        MPI_Win_free(&win);
        CHECK_EQUAL(resume(child), 0);
        MPI_Barrier(MPI_COMM_WORLD);
    }
    exercise_new_window(ALLOCATE, 1000);
    CHECK(status_bytes("VmSize:") - before < bytes);
}

static void a_core_dump_holds_only_this_ranks_memory(void) {
    struct window w = open_window(SHARED, MIB);
    char *block = new_block(MIB);
    /* All of the window is its first rank's. */
    CHECK_EQUAL(has_flag(w.base, " dd"), w.rank != 0);
    CHECK(!has_flag(block, " dd"));
    free_block(block);
    close_window(&w);
}

int main(void) {
    pthread_atfork(end_worker, NULL, NULL);
    start_with(MPI_THREAD_MULTIPLE);
    RUN(a_block_is_a_snapshot);
    RUN(a_block_under_a_window_is_a_snapshot_and_stays_mapped);
    RUN(a_fork_on_a_stack_in_a_block);
    RUN(untouched_pages_are_not_copied);
    RUN(a_snapshot_has_what_the_program_did_to_the_pages);
    RUN(a_fork_while_threads_allocate);
    RUN(a_fork_handler_may_wait_for_a_thread_that_frees);
    RUN_ON_NEW_MEMORY(a_child_shares_a_window);
    RUN(a_child_keeps_a_window_that_is_freed);
    RUN(windows_that_children_had_are_given_back);
    RUN(a_core_dump_holds_only_this_ranks_memory);
    return finish();
}
