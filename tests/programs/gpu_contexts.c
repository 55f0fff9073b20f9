/* What programs do to their CUDA contexts: blocking copies, resets, and contexts of their own. */
#include "gpu.h"

enum { BYTES = 1 << 20 };

static void begin_anew(void) {
    CU(cuDevicePrimaryCtxReset_v2, 0);
    memset(loans, 0, sizeof loans);
    open_gpu();
}

/* Each may return before it has written, and nothing here waits for it. */
enum write { UPLOAD, COPY_WITHIN, SET, WRITES };

static void write_blocking(enum write how, void *to, void *spare, char value) {
    static char values[BYTES];
    memset(values, value, BYTES);
    if (how == COPY_WITHIN) copy_any(spare, values, BYTES);
    if (how == SET) CU(cuMemsetD8_v2, P(to), (unsigned char)value, BYTES);
    else CU(cuMemcpy, P(to), P(how == UPLOAD ? values : spare), BYTES);
}

static void check_all_are(const char *bytes, char value) {
    for (int i = BYTES; i--;)
        if (bytes[i] != value) FAIL("byte %d is %d, not %d", i, bytes[i], value);
}

/* The first copy comes before rsrdma has seen the memory, or the context. */
static void a_put_sends_what_a_blocking_call_wrote(enum place place) {
    begin_anew();
    struct window w = open_window(ALLOCATE, BYTES);
    void *origin = allocate_in(place, BYTES), *spare = allocate_in(DEVICE, BYTES);
    MPI_Win_lock_all(0, w.win);
    for (int round = 0; round < (is_mock() ? 2 : 10) * WRITES; round++) {
        /* As cudaSetDeviceFlags does, which clears the context's setting. */
        if (round == WRITES) CU(cuDevicePrimaryCtxSetFlags_v2, 0, 0);
        write_blocking(round % WRITES, origin, spare, round + 1);
        OK(MPI_Put(origin, BYTES, MPI_BYTE, w.next, 0, BYTES, MPI_BYTE, w.win));
        settle(&w);
        check_all_are(w.base, round + 1);
        settle(&w);
    }
    MPI_Win_unlock_all(w.win);
    close_window(&w);
    free_in(place, origin, BYTES);
}

static void a_peer_reads_what_a_blocking_call_wrote(enum place place) {
    static char fetched[BYTES];
    begin_anew();
    void *base = allocate_in(place, BYTES), *spare = allocate_in(DEVICE, BYTES);
    MPI_Win win = MPI_WIN_NULL;
    for (int round = 0; round < (is_mock() ? 1 : 10) * WRITES; round++) {
        write_blocking(round % WRITES, base, spare, round + 1);
        if (round == 0) OK(MPI_Win_create(base, BYTES, 1, MPI_INFO_NULL, MPI_COMM_WORLD, &win));
        CHECK(RSRDMA_Win_path(win, 0) != NULL);
        MPI_Win_fence(0, win);
        OK(MPI_Get(fetched, BYTES, MPI_BYTE, (world_rank + 1) % world_size, 0, BYTES, MPI_BYTE, win));
        MPI_Win_fence(0, win);
        check_all_are(fetched, round + 1);
    }
    OK(MPI_Win_free(&win));
    free_in(place, base, BYTES);
}

/* Passes a word to the next rank by a host's call and on the default stream, from a new allocation. */
static void pass_on(struct window *w, int value) {
    int *origin = allocate_in(DEVICE, sizeof value);
    uint64_t count;
    copy_any(origin, &value, sizeof value);
    OK(RSRDMA_Notify_read(w->win, 0, &count));
    MPI_Barrier(MPI_COMM_WORLD);
    MPI_Win_lock_all(0, w->win);
    OK(MPI_Put(origin, 1, MPI_INT, w->next, at(w, w->next, 0), 1, MPI_INT, w->win));
    OK(RSRDMA_Put_notify_on_stream(origin, 1, MPI_INT, w->next, at(w, w->next, sizeof value), 1, MPI_INT, 0, w->win, NULL));
    OK(RSRDMA_Notify_wait_on_stream(w->win, 0, count + 1, NULL));
    OK(MPI_Win_unlock_all(w->win));
    MPI_Barrier(MPI_COMM_WORLD);
    CHECK_ANY_BYTES(w->base, ((int[]){value, value}), 2 * sizeof value);
    free_in(DEVICE, origin, sizeof value);
}

static void use_a_new_window(int value) {
    struct window w = open_window_in(DEVICE, MPI_COMM_WORLD, value % 2 ? ALLOCATE : CREATE_MALLOC, 8);
    pass_on(&w, value);
    close_window_in(DEVICE, &w);
}

static void windows_work_after_a_reset(void) {
    struct window lasting = open_window(CREATE_MALLOC, 8);
    for (int round = 1; round <= 2; round++) {
        use_a_new_window(round);
        pass_on(&lasting, round);
        MPI_Barrier(MPI_COMM_WORLD);
        begin_anew();
    }
    close_window(&lasting);
}

/* The next allocation may well get the lost memory's address, and must not be written in its place. */
static void a_window_whose_memory_was_reset_refuses(enum flavor flavor) {
    begin_anew();
    struct window w = open_window_in(DEVICE, MPI_COMM_WORLD, flavor, 8);
    pass_on(&w, 1);
    MPI_Win_set_errhandler(w.win, MPI_ERRORS_RETURN);
    MPI_Barrier(MPI_COMM_WORLD);
    begin_anew();
    char *successor = allocate_in(DEVICE, 256), zeros[256] = {0};
    copy_any(successor, zeros, sizeof zeros);
    MPI_Barrier(MPI_COMM_WORLD);
    MPI_Win_lock_all(0, w.win);
    for (enum place place = HOST; place <= DEVICE; place += DEVICE) {
        int at_call = MPI_Put(lend(place, &(int){7}, 4, 0), 1, MPI_INT, w.next, at(&w, w.next, 0), 1, MPI_INT, w.win);
        CHECK_CLASS(first_error(at_call, MPI_Win_flush(w.next, w.win)), MPI_ERR_OTHER);
        MPI_Barrier(MPI_COMM_WORLD);
    }
    OK(MPI_Win_unlock_all(w.win));
    OK(MPI_Win_free(&w.win));
    CHECK_ANY_BYTES(successor, zeros, sizeof zeros);
}

static void a_context_of_its_own_is_all_that_a_program_needs(void) {
    load_driver();
    CU(cuInit, 0);
    for (int round = 1; round <= 2; round++) {
        void *context;
        unsigned flags, has_primary;
        CU(cuCtxCreate_v2, P(&context), 0, 0);
        use_a_new_window(round);
        CU(cuDevicePrimaryCtxGetState, 0, P(&flags), P(&has_primary));
        CHECK(!has_primary);
        CU(cuCtxDestroy_v2, P(context));
    }
}

static void a_second_context_may_come_and_go(void) {
    struct window w = open_window_in(DEVICE, MPI_COMM_WORLD, ALLOCATE, 8);
    void *context;
    CU(cuCtxCreate_v2, P(&context), 0, 0);
    pass_on(&w, 3);
    use_a_new_window(4);
    CU(cuCtxDestroy_v2, P(context));
    pass_on(&w, 5);
    close_window_in(DEVICE, &w);
}

int main(void) {
    start();
    RUN(a_context_of_its_own_is_all_that_a_program_needs);
    open_gpu();
    RUN(a_second_context_may_come_and_go);
    RUN(windows_work_after_a_reset);
    for (enum flavor flavor = ALLOCATE; flavor <= DYNAMIC; flavor += 2)
        if (begin_case("a_window_whose_memory_was_reset_refuses", flavor_name(flavor))) a_window_whose_memory_was_reset_refuses(flavor);
    for (enum place place = DEVICE; place < PLACES; place++) {
        RUN_IN(place, a_put_sends_what_a_blocking_call_wrote);
        RUN_IN(place, a_peer_reads_what_a_blocking_call_wrote);
    }
    return finish();
}
