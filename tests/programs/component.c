/* The component's place in Open MPI: its counters, its settings, its allocator and its end. */
#include "support.h"

#define PUTS 2000

static unsigned long long counter(const char *name) {
    int index, count;
    unsigned long long value;
    MPI_T_pvar_session session;
    MPI_T_pvar_handle handle;
    CHECK_EQUAL(MPI_T_pvar_get_index(name, MPI_T_PVAR_CLASS_COUNTER, &index), MPI_SUCCESS);
    /* A counter counts from when its handle is made, so the handle is kept. */
    static struct {
        MPI_T_pvar_session session;
        MPI_T_pvar_handle handle;
    } kept[256];
    CHECK(index < LENGTH(kept));
    if (!kept[index].session) {
        CHECK_EQUAL(MPI_T_pvar_session_create(&session), MPI_SUCCESS);
        CHECK_EQUAL(MPI_T_pvar_handle_alloc(session, index, NULL, &handle, &count), MPI_SUCCESS);
        kept[index].session = session;
        kept[index].handle = handle;
    }
    CHECK_EQUAL(MPI_T_pvar_read(kept[index].session, kept[index].handle, &value), MPI_SUCCESS);
    return value;
}

static void count_puts(enum flavor flavor, const char *operations, const char *bytes) {
    struct window w = open_window(flavor, sizeof(int));
    unsigned long long operations_before = counter(operations), bytes_before = counter(bytes);
    MPI_Win_lock(MPI_LOCK_EXCLUSIVE, w.next, 0, w.win);
    for (int i = 0; i < PUTS; i++) MPI_Put(&world_size, 1, MPI_INT, w.next, 0, 1, MPI_INT, w.win);
    MPI_Win_unlock(w.next, w.win);
    CHECK_EQUAL(counter(operations) - operations_before, PUTS);
    close_window(&w);
    CHECK_EQUAL(counter(bytes) - bytes_before, PUTS * sizeof(int));
}

static void counters_are_performance_variables(void) {
    int provided;
    MPI_T_init_thread(MPI_THREAD_SINGLE, &provided);
    count_puts(ALLOCATE, "osc_rsrdma_mapped_operations", "osc_rsrdma_mapped_bytes");
    count_puts(CREATE_MALLOC, "osc_rsrdma_sm_operations", "osc_rsrdma_sm_bytes");
    MPI_T_finalize();
}

/* Run with at most 2 regions, no locks and an alignment of 8k. */
static void settings_take_effect(void) {
    struct window w = open_window(ALLOCATE, 8);
    CHECK_EQUAL((uintptr_t)w.base % 8192, 0);
    close_window(&w);

    char regions[3];
    w = open_window(DYNAMIC, 0);
    MPI_Win_set_errhandler(w.win, MPI_ERRORS_RETURN);
    CHECK_CLASS(MPI_Win_lock_all(0, w.win), MPI_ERR_RMA_SYNC);
    for (int i = 0; i < 3; i++) CHECK_CLASS(MPI_Win_attach(w.win, &regions[i], 1), i < 2 ? MPI_SUCCESS : MPI_ERR_RMA_ATTACH);
    close_window(&w);
}

static void every_rank_is_refused(void) {
    MPI_Win win;
    MPI_Comm_set_errhandler(MPI_COMM_WORLD, MPI_ERRORS_RETURN);
    CHECK_CLASS(MPI_Win_create_dynamic(MPI_INFO_NULL, MPI_COMM_WORLD, &win), MPI_ERR_WIN);
    MPI_Barrier(MPI_COMM_WORLD);
}

static bool is_shared_mapping(const void *address) {
    FILE *maps = fopen("/proc/self/maps", "r");
    uintptr_t start, end;
    char mode[5];
    while (fscanf(maps, "%lx-%lx %4s%*[^\n]", &start, &end, mode) == 3)
        if (start <= (uintptr_t)address && (uintptr_t)address < end) break;
    fclose(maps);
    return mode[3] == 's';
}

/* Prints who serves a window, and what kind of memory MPI_Alloc_mem gives. */
static void who_serves(void) {
    void *memory, *base;
    MPI_Win win;
    MPI_Alloc_mem(1 << 16, MPI_INFO_NULL, &memory);
    MPI_Win_allocate(8, 1, MPI_INFO_NULL, MPI_COMM_WORLD, &base, &win);
    bool is_ours = RSRDMA_Win_path(win, 0) != NULL;
    uint64_t count;
    CHECK_CLASS(RSRDMA_Notify_read(win, 0, &count), is_ours ? MPI_SUCCESS : MPI_ERR_UNSUPPORTED_OPERATION);
    printf("%s window, %s memory\n", is_ours ? "our" : "stock", is_shared_mapping(memory) ? "shareable" : "private");
    MPI_Win_free(&win);
    MPI_Free_mem(memory);
}

/* Each round's group is freed at once, so malloc would hand its address to the next round's. */
static void a_freed_group_is_not_mistaken_for_a_new_one(void) {
    struct window w = open_window(ALLOCATE, sizeof(int));
    MPI_Group everybody, from, to;
    MPI_Comm_group(w.comm, &everybody);
    for (int round = 0; round < 30; round++) {
        int target = (w.rank + round) % w.size, origin = (w.rank + (w.size - 1) * round) % w.size;
        MPI_Group_incl(everybody, 1, &origin, &from);
        MPI_Group_incl(everybody, 1, &target, &to);
        for (int again = 0; again < 2; again++) {
            MPI_Win_post(from, 0, w.win);
            MPI_Win_start(to, 0, w.win);
            MPI_Put(&w.rank, 1, MPI_INT, target, 0, 1, MPI_INT, w.win);
            MPI_Win_complete(w.win);
            MPI_Win_wait(w.win);
            CHECK_EQUAL(*(int *)w.base, origin);
        }
        MPI_Group_free(&to);
        MPI_Group_free(&from);
    }
    MPI_Group_free(&everybody);
    close_window(&w);
}

/* MPI_COMM_WORLD keeps its fatal handler, which must not get an error that belongs to the window. */
static void a_failed_request_spares_a_window_that_returns_errors(void) {
    struct window w = open_window(DYNAMIC, sizeof(int));
    int value;
    MPI_Request request;
    MPI_Win_set_errhandler(w.win, MPI_ERRORS_RETURN);
    MPI_Win_lock_all(0, w.win);
    int code = MPI_Rget(&value, 1, MPI_INT, w.next, at(&w, w.next, 4096), 1, MPI_INT, w.win, &request);
    if (code == MPI_SUCCESS) {
        MPI_Wait(&request, MPI_STATUS_IGNORE);
        code = MPI_Win_flush(w.next, w.win);
    }
    CHECK_CLASS(code, MPI_ERR_RMA_RANGE);
    CHECK_CLASS(MPI_Win_unlock_all(w.win), MPI_SUCCESS);
    close_window(&w);
}

int main(void) {
    start();
    CHECK(getenv("ONLY") != NULL);
    RUN(counters_are_performance_variables);
    RUN(settings_take_effect);
    RUN(every_rank_is_refused);
    RUN(who_serves);
    RUN(a_freed_group_is_not_mistaken_for_a_new_one);
    RUN(a_failed_request_spares_a_window_that_returns_errors);

    /* The component's memory must outlast the component. */
    volatile char *kept;
    MPI_Alloc_mem(1, MPI_INFO_NULL, &kept);
    *kept = 7;
    return finish() || *kept != 7;
}
