/* misuses [deadlock|mismatch|fatal|abort]: breaches of MPI's rules other than races. For two ranks and `lenient=1`.
 *
 * A comment `misuse: WORDS` marks the line that the checker must name, with words of its cause. */
#include "races.h"

static void assertions(void) {
    struct window w = open_window(ALLOCATE, 256);
    MPI_Win_fence(0, w.win);
    PUT(w, &one, w.next, 0);
    MPI_Win_fence(MPI_MODE_NOPRECEDE, w.win); /* misuse: this fence completes operations */
    INTS(w)[1] = 1;
    MPI_Win_fence(MPI_MODE_NOSTORE | MPI_MODE_NOPUT, w.win); /* misuse: after a store */
    PUT(w, &one, w.next, 0); /* misuse: has asserted MPI_MODE_NOPUT */
    MPI_Win_fence(w.rank ? MPI_MODE_NOSUCCEED : 0, w.win); /* misuse: by all ranks or by none */

    open_epoch(MPI_Win_post, &w, only(w.next), MPI_MODE_NOCHECK);
    MPI_Group next = group_of(&w, only(w.next));
    MPI_Win_start(next, MPI_MODE_NOCHECK, w.win); /* misuse: nothing orders */
    MPI_Win_complete(w.win), MPI_Win_wait(w.win);
    MPI_Group_free(&next);
    MPI_Win_lock(MPI_LOCK_EXCLUSIVE, 0, MPI_MODE_NOCHECK, w.win); /* misuse: a conflicting lock */
    MPI_Win_unlock(0, w.win);
    close_window(&w);
}

__attribute__((noinline)) static void put_a_local(const struct window *w, int count) {
    int local[4] = {0};
    MPI_Put(local, count, MPI_INT, w->next, 0, count, MPI_INT, w->win); /* misuse: beyond its function's part */
    MPI_Win_flush_all(w->win);
}

static void buffers(void) {
    struct window w = open_locked(ALLOCATE);
    int *volatile freed = zeroed(4), *in_use = zeroed(4), both = 0;
    free(freed);
    PUT(w, freed, w.next, 0); /* misuse: the origin buffer has been freed */
    PUT(w, in_use, w.next, 1);
    free(in_use); /* misuse: an operation that is not complete */
    MPI_Fetch_and_op(&both, &both, MPI_INT, w.next, 8, MPI_SUM, w.win); /* misuse: overlaps the origin buffer */
    MPI_Put(&one, 1, MPI_INT, w.next, 12, 1, MPI_FLOAT, w.win); /* misuse: different elements */
    MPI_Win_flush_all(w.win);
    put_a_local(&w, 64);
    MPI_Win_set_errhandler(w.win, MPI_ERRORS_RETURN);
    CHECK(PUT(w, NULL, w.next, 0) != MPI_SUCCESS); /* misuse: NULL */
    CHECK(PUT(w, &one, w.next, 64) != MPI_SUCCESS); /* misuse: 256 */
    CHECK(MPI_Put(&one, 1, MPI_INT, 2, 0, 1, MPI_INT, w.win) != MPI_SUCCESS); /* misuse: no rank 2 */
    MPI_Win_unlock_all(w.win);
    MPI_Win_flush_all(w.win); /* misuse: Win_flush_all */
    close_window(&w);
}

__attribute__((noinline)) static MPI_Win on_a_local(void) {
    int local[256];
    MPI_Win win;
    MPI_Win_create(local, sizeof local, 1, MPI_INFO_NULL, MPI_COMM_WORLD, &win);
    return win;
}

static void memory(void) {
    struct window created = open_window(CREATE_MALLOC, 64), allocated = open_window(ALLOCATE, 64);
    void *block, *plain = zeroed(64);
    free(created.base); /* misuse: still in a window */
    free(allocated.base); /* misuse: only MPI_Win_free */
    MPI_Alloc_mem(64, MPI_INFO_NULL, &block);
    free(block); /* misuse: needs MPI_Free_mem */
    MPI_Free_mem(plain); /* misuse: not from MPI_Alloc_mem */
    MPI_Win_free(&created.win), MPI_Win_free(&allocated.win);
    MPI_Win win = on_a_local();
    MPI_Win_free(&win); /* misuse: a function that has returned */
}

static void leaks(void) {
    MPI_Win unused, locked;
    MPI_Win_create_dynamic(MPI_INFO_NULL, MPI_COMM_WORLD, &unused); /* misuse: never freed */
    MPI_Win_create_dynamic(MPI_INFO_NULL, MPI_COMM_WORLD, &locked); /* misuse: MPI_Win_lock_all is still open */
    MPI_Win_lock_all(0, locked);
}

static void end_the_job(const char *how) {
    struct window w = open_window(ALLOCATE, 256);
    if (strcmp(how, "fatal") == 0) MPI_Put(&one, 1, MPI_INT, -9, 0, 1, MPI_INT, w.win);
    if (strcmp(how, "abort") == 0) {
        MPI_Win_fence(0, w.win);
        if (w.rank == 1) MPI_Put(&one, 1, MPI_INT, 0, 0, 1, MPI_INT, w.win);
        else MPI_Abort(w.comm, 2 + *(volatile int *)w.base);
        MPI_Barrier(w.comm);
    }
    if (w.rank == 0) MPI_Win_fence(0, w.win);
    if (strcmp(how, "deadlock") == 0) MPI_Barrier(w.comm);
    close_window(&w);
}

int main(int argc, char **argv) {
    start();
    CHECK_EQUAL(world_size, 2);
    if (argc > 1) end_the_job(argv[1]);
    RUN(assertions);
    RUN(buffers);
    RUN(memory);
    RUN(leaks);
    int code = finish();
    printf("rank %d has finished\n", world_rank);
    return code;
}
