/* gpu_kernels MODULE: operations that kernels and streams start. MODULE is gpu_kernels.cu, compiled for the driver in use. */
#include "gpu.h"
#include "gpu_kernels.h"

static void *module, *stream;
static unsigned long long *wrong;
static int blocks, threads;

struct epoch { struct window w; struct arguments arguments; };

static struct epoch open_epoch_in(enum place place, enum flavor flavor, size_t bytes) {
    struct window w = open_window_in(place, MPI_COMM_WORLD, flavor, bytes);
    void *zeros = zeroed(bytes);
    struct arguments arguments = {{0}, w.next, w.previous, 0, w.base, lend(DEVICE, zeros, bytes, 0), wrong};
    free(zeros);
    MPI_Win_set_errhandler(w.win, MPI_ERRORS_RETURN);
    OK(MPI_Win_lock_all(0, w.win));
    return (struct epoch){w, arguments};
}

static struct epoch open_with_handle(enum place place, size_t bytes) {
    struct epoch e = open_epoch_in(place, CREATE_MALLOC, bytes);
    OK(RSRDMA_Win_get_device_handle(e.w.win, &e.arguments.handle));
    return e;
}

static void close_epoch_in(enum place place, struct epoch *e) {
    CU(cuStreamSynchronize, P(stream));
    CHECK_ANY_BYTES(wrong, &(unsigned long long){0}, sizeof *wrong);
    OK(MPI_Win_unlock_all(e->w.win));
    close_window_in(place, &e->w);
    end_loans();
}

static void *kernel_named(const char *name) {
    void *kernel;
    CU(cuModuleGetFunction, P(&kernel), P(module), P(name));
    return kernel;
}

static void launch(void *kernel, int blocks, struct epoch *e, long long round) {
    struct arguments *given = lend(PINNED, &e->arguments, 0, 0);
    loans[PINNED].used += 2 * sizeof *given; /* A copy by the driver could wait behind the stream. */
    *given = e->arguments, given->round = round;
    CU(cuLaunchKernel, P(kernel), blocks, 1, 1, threads, 1, 1, 0, P(stream), P(((void *[]){&given})));
}

static MPI_Count counter(struct epoch *e, int index) {
    MPI_Count value;
    OK(RSRDMA_Win_get_notify_value(e->w.win, index, &value));
    return value;
}

static void a_counter_never_shows_before_its_data(enum place place) {
    enum { ROUNDS = 4 };
    const char *names[] = {"exchange_by_threads", "exchange_by_warps", "exchange_by_blocks"};
    for (int i = 0; i < LENGTH(names); i++) {
        int groups = blocks * threads / (int[]){1, 32, threads}[i];
        struct epoch e = open_with_handle(place, groups * SEGMENT);
        launch(kernel_named(names[i]), blocks, &e, ROUNDS);
        CU(cuStreamSynchronize, P(stream));
        for (int index = DATA; index <= READ; index++) CHECK_EQUAL(counter(&e, index), ROUNDS * groups);
        close_epoch_in(place, &e);
    }
}

static void a_full_ring_loses_nothing_and_the_unlock_drains_it(enum place place) {
    static long long expected[FLOOD];
    for (int i = 0; i < FLOOD; i++) expected[i] = i + 1;
    struct epoch e = open_with_handle(place, sizeof expected);
    launch(kernel_named("flood"), blocks, &e, 0);
    CU(cuStreamSynchronize, P(stream));
    OK(MPI_Win_unlock_all(e.w.win));
    MPI_Barrier(MPI_COMM_WORLD);
    CHECK_ANY_BYTES(e.w.base, expected, sizeof expected);
    MPI_Count before;
    OK(RSRDMA_Win_reset_notify_value(e.w.win, DATA, &before));
    CHECK_EQUAL(before, FLOOD);
    CHECK_EQUAL(counter(&e, DATA), 0);
    OK(MPI_Win_lock_all(0, e.w.win));
    close_epoch_in(place, &e);
}

static void kernels_and_hosts_accumulate_atomically(enum place place) {
    enum { BY_HOST = 100 };
    long long all = blocks * threads, *tickets = zeroed(all * world_size * sizeof all), total = (all + BY_HOST) * world_size;
    struct epoch e = open_with_handle(place, all * sizeof all);
    launch(kernel_named("add_at_rank_0"), blocks, &e, 0);
    for (int i = 0; i < BY_HOST; i++) {
        OK(MPI_Accumulate(&(long long){1}, 1, MPI_LONG_LONG, 0, offsetof(struct sums, count), 1, MPI_LONG_LONG, MPI_SUM, e.w.win));
        OK(MPI_Accumulate(&(double){0.5}, 1, MPI_DOUBLE, 0, offsetof(struct sums, wide), 1, MPI_DOUBLE, MPI_SUM, e.w.win));
        OK(MPI_Accumulate(&(float){1}, 1, MPI_FLOAT, 0, offsetof(struct sums, narrow), 1, MPI_FLOAT, MPI_SUM, e.w.win));
        OK(MPI_Win_flush_local(0, e.w.win));
    }
    CU(cuStreamSynchronize, P(stream));
    settle(&e.w);

    struct sums expected = {all * world_size, total, all - 1, total * 0.5, total, all * world_size * 0x1p-149, ~0u, 0};
    if (world_rank == 0) CHECK_ANY_BYTES(e.w.base, &expected, sizeof expected);
    if (world_rank == 0) CHECK_EQUAL(counter(&e, DATA), expected.tickets);
    copy_any(tickets + all * world_rank, e.arguments.buffer, all * sizeof all);
    MPI_Allgather(MPI_IN_PLACE, 0, MPI_DATATYPE_NULL, tickets, all, MPI_LONG_LONG, MPI_COMM_WORLD);
    char *is_taken = zeroed(expected.tickets);
    for (long long i = 0; i < expected.tickets; i++) CHECK(tickets[i] >= 0 && tickets[i] < expected.tickets && !is_taken[tickets[i]]++);
    close_epoch_in(place, &e);
    free(tickets), free(is_taken);
}

static void a_bad_call_writes_nothing_and_fails_the_next_flush(enum place place) {
    const int classes[MISTAKES] = {MPI_ERR_RANK, MPI_ERR_RMA_RANGE, MPI_ERR_DISP, MPI_ERR_RMA_RANGE, MPI_ERR_ARG, MPI_ERR_ARG, MPI_ERR_OP};
    struct epoch e = open_with_handle(place, SEGMENT);
    for (enum mistake mistake = 0; mistake < MISTAKES; mistake++) {
        launch(kernel_named("make_mistake"), 1, &e, mistake);
        CU(cuStreamSynchronize, P(stream));
        int class;
        MPI_Error_class(MPI_Win_flush_all(e.w.win), &class);
        if (class != classes[mistake]) FAIL("mistake %d gave class %d", mistake, class);
        OK(MPI_Win_flush_all(e.w.win));
    }
    settle(&e.w);
    CHECK_ANY_BYTES(e.w.base, (char[SEGMENT]){0}, SEGMENT);
    CHECK_EQUAL(counter(&e, DATA), 0);
    close_epoch_in(place, &e);
}

static void hosts_and_kernels_notify_each_other(enum place place) {
    struct epoch e = open_with_handle(place, 2 * SEGMENT);
    char *sent = new_pattern(SEGMENT, world_rank);
    MPI_Request answered;
    OK(RSRDMA_Win_notify_threshold(e.w.win, CREDIT, 1, &answered));
    launch(kernel_named("answer"), 1, &e, 0);
    OK(RSRDMA_Put_notify(sent, SEGMENT, MPI_BYTE, e.w.next, 0, SEGMENT, MPI_BYTE, DATA, e.w.win));
    OK(MPI_Wait(&answered, MPI_STATUS_IGNORE));
    CHECK_ANY_BYTES((char *)e.w.base + SEGMENT, sent, SEGMENT);
    close_epoch_in(place, &e);
    free(sent);
}

static void a_stream_exchanges_without_the_host(enum place place) {
    struct epoch e = open_epoch_in(place, CREATE_MALLOC, SEGMENT);
    void *fill = kernel_named("fill_buffer"), *check = kernel_named("check_window"), *sent = e.arguments.buffer;
    MPI_Win win = e.w.win;
    for (int round = 1; round <= 10; round++) {
        launch(fill, 1, &e, round);
        if (round & 1) OK(RSRDMA_Put_notify_on_stream(sent, SEGMENT, MPI_BYTE, e.w.next, 0, SEGMENT, MPI_BYTE, DATA, win, stream));
        else OK(RSRDMA_Accumulate_notify_on_stream(sent, SEGMENT, MPI_BYTE, e.w.next, 0, SEGMENT, MPI_BYTE, MPI_REPLACE, DATA, win, stream));
        launch(fill, 1, &e, -round);
        OK(RSRDMA_Notify_wait_on_stream(win, DATA, round, stream));
        launch(check, 1, &e, round);
        OK(RSRDMA_Put_notify_on_stream(NULL, 0, MPI_BYTE, e.w.previous, 0, 0, MPI_BYTE, CREDIT, win, stream));
        OK(RSRDMA_Notify_wait_on_stream(win, CREDIT, round, stream));
    }
    OK(MPI_Win_unlock_all(win));
    CHECK_EQUAL(counter(&e, CREDIT), 10);
    CHECK_CLASS(RSRDMA_Notify_wait_on_stream(win, DATA, 1, stream), MPI_ERR_RMA_SYNC);
    CHECK_CLASS(RSRDMA_Win_get_device_handle(win, &e.arguments.handle), MPI_ERR_RMA_SYNC);
    OK(MPI_Win_lock_all(0, win));
    close_epoch_in(place, &e);
}

static void the_direct_back_end_refuses_what_it_cannot_map(void) {
    struct epoch e = open_epoch_in(HOST, ALLOCATE, SEGMENT);
    CHECK_CLASS(RSRDMA_Win_get_device_handle(e.w.win, &e.arguments.handle), MPI_ERR_OTHER);
    close_epoch_in(HOST, &e);
}

#define RUN_IN(place, test) (begin_case(#test, place_name(place)) ? test(place) : (void)0)

int main(int argc, char **argv) {
    start();
    CHECK_EQUAL(argc, 2);
    open_gpu();
    CU(cuModuleLoad, P(&module), P(argv[1]));
    CU(cuStreamCreate, P(&stream), 1 /* does not wait for the default stream */);
    wrong = allocate_in(DEVICE, sizeof *wrong);
    copy_any(wrong, &(unsigned long long){0}, sizeof *wrong);
    blocks = is_mock() ? 2 : 8, threads = is_mock() ? 32 : 256;

    bool is_direct = parameter_is("OMPI_MCA_osc_rsrdma_gpu_backend", "direct");
    if (is_direct) RUN(the_direct_back_end_refuses_what_it_cannot_map);
    for (enum place place = is_direct ? DEVICE : PINNED; place <= DEVICE; place++) {
        RUN_IN(place, a_counter_never_shows_before_its_data);
        RUN_IN(place, a_full_ring_loses_nothing_and_the_unlock_drains_it);
        RUN_IN(place, kernels_and_hosts_accumulate_atomically);
        RUN_IN(place, a_bad_call_writes_nothing_and_fails_the_next_flush);
        RUN_IN(place, hosts_and_kernels_notify_each_other);
        RUN_IN(place, a_stream_exchanges_without_the_host);
    }
    return finish();
}
