/* What MPI's bindings do for a component, and the preloaded library has to do itself. */
#include "support.h"

static void operations_check_their_arguments(enum flavor flavor) {
    struct window w = open_window(flavor, 64);
    MPI_Aint where = at(&w, w.next, 0);
    MPI_Request request;
    MPI_Status status;
    int value = 1, result = 0, cancelled;
    MPI_Win_set_errhandler(w.win, MPI_ERRORS_RETURN);
    CHECK_CLASS(MPI_Win_lock(0, w.next, 0, w.win), MPI_ERR_LOCKTYPE);
    CHECK_CLASS(MPI_Win_lock(MPI_LOCK_SHARED, w.size, 0, w.win), MPI_ERR_RANK);
    CHECK_CLASS(MPI_Win_lock_all(MPI_MODE_NOPUT, w.win), MPI_ERR_ASSERT);
    CHECK_CLASS(MPI_Win_fence(MPI_MODE_NOCHECK, w.win), MPI_ERR_ASSERT);
    CHECK_CLASS(MPI_Win_post(MPI_GROUP_NULL, 0, w.win), MPI_ERR_GROUP);
    CHECK_CLASS(MPI_Win_test(w.win, NULL), MPI_ERR_ARG);
    CHECK_CLASS(MPI_Win_get_group(w.win, NULL), MPI_ERR_ARG);
    CHECK_CLASS(MPI_Win_flush(0, MPI_WIN_NULL), MPI_ERR_WIN);
    CHECK_CLASS(MPI_Put(&value, 1, MPI_INT, 0, 0, 1, MPI_INT, MPI_WIN_NULL), MPI_ERR_WIN);

    OK(MPI_Win_lock_all(0, w.win));
    for (int cold_then_cached = 0; cold_then_cached < 2; cold_then_cached++) {
        CHECK_CLASS(MPI_Put(&value, -1, MPI_INT, w.next, where, -1, MPI_INT, w.win), MPI_ERR_COUNT);
        CHECK_CLASS(MPI_Put(&value, 1, MPI_DATATYPE_NULL, w.next, where, 1, MPI_INT, w.win), MPI_ERR_TYPE);
        CHECK_CLASS(MPI_Put(NULL, 1, MPI_INT, w.next, where, 1, MPI_INT, w.win), MPI_ERR_BUFFER);
        CHECK_CLASS(MPI_Get(&result, 1, MPI_INT, w.size, where, 1, MPI_INT, w.win), MPI_ERR_RANK);
        CHECK_CLASS(MPI_Get(&result, 1, MPI_INT, MPI_ANY_SOURCE, where, 1, MPI_INT, w.win), MPI_ERR_RANK);
        CHECK_CLASS(MPI_Accumulate(&value, 1, MPI_INT, w.next, where, 1, MPI_INT, MPI_NO_OP, w.win), MPI_ERR_OP);
        CHECK_CLASS(MPI_Accumulate(&value, 1, MPI_INT, w.next, where, 1, MPI_INT, MPI_OP_NULL, w.win), MPI_ERR_OP);
        CHECK_CLASS(MPI_Compare_and_swap(&value, NULL, &result, MPI_INT, w.next, where, w.win), MPI_ERR_BUFFER);
        CHECK_CLASS(MPI_Rput(&value, 1, MPI_INT, w.next, where, 1, MPI_INT, w.win, NULL), MPI_ERR_ARG);
        OK(MPI_Put(NULL, 0, MPI_INT, w.next, where, 0, MPI_INT, w.win));
        OK(MPI_Fetch_and_op(NULL, &result, MPI_INT, w.next, where, MPI_NO_OP, w.win));
        OK(MPI_Rget(&result, 1, MPI_INT, MPI_PROC_NULL, 0, 1, MPI_INT, w.win, &request));
        OK(MPI_Wait(&request, &status));
        CHECK(MPI_Test_cancelled(&status, &cancelled) == MPI_SUCCESS && !cancelled);
    }
    OK(MPI_Win_unlock_all(w.win));
    MPI_Barrier(w.comm);
    CHECK(result == 0 && *(int *)w.base == 0);
    close_window(&w);
}

static void one_ranks_bad_argument_fails_every_constructor(void) {
    const struct { MPI_Aint size; int unit, class; } bad[] = {{-8, 1, MPI_ERR_SIZE}, {8, 0, MPI_ERR_DISP}};
    void *base;
    MPI_Win win;
    for (int i = 0; i < LENGTH(bad); i++) {
        bool is_mine = world_rank == 1;
        CHECK_CLASS(MPI_Win_allocate(is_mine ? bad[i].size : 8, is_mine ? bad[i].unit : 1, MPI_INFO_NULL, MPI_COMM_WORLD, &base, &win),
                    is_mine ? bad[i].class : MPI_ERR_ARG);
        CHECK(win == MPI_WIN_NULL);
    }
    CHECK_CLASS(MPI_Win_create(NULL, 8, 1, MPI_INFO_NULL, MPI_COMM_WORLD, &win), MPI_ERR_ARG);
    CHECK_CLASS(MPI_Win_create_dynamic(MPI_INFO_NULL, MPI_COMM_NULL, &win), MPI_ERR_COMM);
}

#ifdef MPIX_BFLOAT16
/* Its handle differs between MPICH and Intel MPI. */
static void the_librarys_own_bfloat16_is_summed(void) {
    if (MPIX_BFLOAT16 == MPI_DATATYPE_NULL) return;
    const uint16_t one = 0x3f80, two = 0x4000;
    struct window w = open_window(ALLOCATE, sizeof one);
    MPI_Win_fence(0, w.win);
    for (int i = 0; i < 2; i++) MPI_Accumulate(&one, 1, MPIX_BFLOAT16, w.next, 0, 1, MPIX_BFLOAT16, MPI_SUM, w.win);
    MPI_Win_fence(0, w.win);
    CHECK_EQUAL(*(uint16_t *)w.base, two);
    close_window(&w);
}
#endif

static int handled;
static void count_error(MPI_Win *win, int *code, ...) { handled += *win != MPI_WIN_NULL && *code != MPI_SUCCESS; }

static int free_the_windows_memory(MPI_Win win, int key, void *value, void *state) {
    void *base;
    int found;
    (void)key, (void)state;
    CHECK(MPI_Win_get_attr(win, MPI_WIN_BASE, &base, &found) == MPI_SUCCESS && found && base == value);
    handled++;
    return MPI_Free_mem(base);
}

static void the_handle_is_a_whole_window(void) {
    void *base;
    MPI_Win win;
    MPI_Group group, world;
    MPI_Errhandler handler;
    char name[MPI_MAX_OBJECT_NAME];
    int key, length, likeness;
    MPI_Alloc_mem(64, MPI_INFO_NULL, &base);
    MPI_Win_create(base, 64, 4, MPI_INFO_NULL, MPI_COMM_WORLD, &win);
    check_paths(win, CREATE_ALLOC_MEM);

    MPI_Win_get_group(win, &group);
    MPI_Comm_group(MPI_COMM_WORLD, &world);
    CHECK(MPI_Group_compare(group, world, &likeness) == MPI_SUCCESS && likeness == MPI_IDENT);
    MPI_Group_free(&group), MPI_Group_free(&world);
    MPI_Win_set_name(win, "table");
    CHECK(MPI_Win_get_name(win, name, &length) == MPI_SUCCESS && strcmp(name, "table") == 0);

    MPI_Win_create_errhandler(count_error, &handler);
    MPI_Win_set_errhandler(win, handler);
    MPI_Errhandler_free(&handler);
    CHECK_CLASS(MPI_Win_unlock_all(win), MPI_ERR_RMA_SYNC);
    CHECK_CLASS(MPI_Put(&key, 1, MPI_INT, 0, 0, 1, MPI_INT, win), MPI_ERR_RMA_SYNC);
    CHECK_EQUAL(handled, 2);

    MPI_Win_create_keyval(MPI_WIN_NULL_COPY_FN, free_the_windows_memory, &key, NULL);
    MPI_Win_set_attr(win, key, base);
    MPI_Win_free_keyval(&key);
    OK(MPI_Win_free(&win));
    CHECK(handled == 3 && win == MPI_WIN_NULL);
}

/* They are loops of tests while there is a window. */
static void blocking_calls_answer_as_ever(void) {
    struct window w = open_window(CREATE_MALLOC, 8);
    MPI_Request requests[2] = {MPI_REQUEST_NULL, MPI_REQUEST_NULL};
    MPI_Status status;
    int sent[2] = {w.rank, 7}, got[2], count, index;
    OK(MPI_Waitany(2, requests, &index, &status));
    CHECK_EQUAL(index, MPI_UNDEFINED);
    OK(MPI_Waitsome(2, requests, &count, got, MPI_STATUSES_IGNORE));
    CHECK_EQUAL(count, MPI_UNDEFINED);
    OK(MPI_Recv(got, 2, MPI_INT, MPI_PROC_NULL, 0, w.comm, &status));
    CHECK_EQUAL(status.MPI_SOURCE, MPI_PROC_NULL);

    for (int i = 0; i < 2; i++) MPI_Isend(sent, 2, MPI_INT, w.next, 5 + i, w.comm, &requests[i]);
    OK(MPI_Probe(w.previous, 5, w.comm, &status));
    CHECK_EQUAL(status.MPI_SOURCE, w.previous);
    OK(MPI_Recv(got, 2, MPI_INT, w.previous, MPI_ANY_TAG, w.comm, &status));
    MPI_Get_count(&status, MPI_INT, &count);
    CHECK(got[0] == w.previous && count == 2 && status.MPI_TAG == 5 && status.MPI_SOURCE == w.previous);
    CHECK_CLASS(MPI_Recv(got, 1, MPI_INT, w.previous, 6, w.comm, &status), MPI_ERR_TRUNCATE);
    OK(MPI_Waitall(2, requests, MPI_STATUSES_IGNORE));
    close_window(&w);
}

/* Only rank 0 reuses the handle, so a barrier that still polled there would match none. */
static void a_freed_communicators_barriers_are_forgotten(void) {
    MPI_Comm comm, filler;
    MPI_Comm_dup(MPI_COMM_WORLD, &comm);
    struct window w = open_window_on(comm, ALLOCATE, 8, MPI_INFO_NULL);
    MPI_Barrier(comm);
    close_window(&w);
    MPI_Comm_free(&comm);
    if (world_rank != 0) MPI_Comm_dup(MPI_COMM_SELF, &filler);
    MPI_Comm_dup(MPI_COMM_WORLD, &comm);
    OK(MPI_Barrier(comm));
    MPI_Comm_free(&comm);
    if (world_rank != 0) MPI_Comm_free(&filler);
}

static void children_get_only_the_users_preloads(void) {
    char line[4096] = "";
    FILE *child = popen("echo \"[$LD_PRELOAD]\"; grep -c -e rsrdma.so -e share_heap /proc/self/maps", "r");
    CHECK(fread(line, 1, sizeof line - 1, child) > 0);
    pclose(child);
    if (strncmp(line, "[libm.so.6", 10) != 0 || !strstr(line, "]\n0\n")) FAIL("the child says %s", line);
}

static int free_late(MPI_Comm comm, int key, void *value, void *state) {
    struct window *w = value;
    int one = 1;
    (void)comm, (void)key, (void)state;
    MPI_Win_fence(0, w->win);
    MPI_Accumulate(&one, 1, MPI_INT, w->next, 0, 1, MPI_INT, MPI_SUM, w->win);
    MPI_Win_fence(0, w->win);
    CHECK_EQUAL(*(int *)w->base, 1);
    puts("freed in MPI_Finalize");
    return MPI_Win_free(&w->win);
}

/* As PETSc and ARMCI-MPI do. */
static void a_window_may_be_freed_in_finalize(void) {
    static struct window w;
    int key;
    w = open_window(CREATE_MALLOC, 8);
    MPI_Comm_create_keyval(MPI_COMM_NULL_COPY_FN, free_late, &key, NULL);
    MPI_Comm_set_attr(MPI_COMM_SELF, key, &w);
    MPI_Comm_free_keyval(&key);
}

int main(void) {
    start();
    CHECK(is_preloaded());
    MPI_Comm_set_errhandler(MPI_COMM_WORLD, MPI_ERRORS_RETURN);
    MPI_Comm_set_errhandler(MPI_COMM_SELF, MPI_ERRORS_RETURN);
    RUN_ON_EVERY_FLAVOR(operations_check_their_arguments);
    RUN(one_ranks_bad_argument_fails_every_constructor);
#ifdef MPIX_BFLOAT16
    RUN(the_librarys_own_bfloat16_is_summed);
#endif
    RUN(the_handle_is_a_whole_window);
    RUN(blocking_calls_answer_as_ever);
    RUN(a_freed_communicators_barriers_are_forgotten);
    RUN(children_get_only_the_users_preloads);
    RUN(a_window_may_be_freed_in_finalize);
    return finish();
}
