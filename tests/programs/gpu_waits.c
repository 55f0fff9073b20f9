/* gpu_waits MODULE: kernels and streams that wait for rsrdma while they leave it no way to launch a kernel. */
#include "gpu_epoch.h"

static struct epoch open_with_pattern(enum place place, size_t bytes) {
    struct epoch e = open_with_handle(place, bytes);
    void *pattern = new_pattern(bytes, 1);
    copy_any(e.arguments.buffer, pattern, bytes);
    free(pattern);
    return e;
}

static void check_pattern(const void *memory, size_t bytes) {
    void *pattern = new_pattern(bytes, 1);
    CHECK_ANY_BYTES(memory, pattern, bytes);
    free(pattern);
}

/* PyTorch's .cpu() is such a copy. Until it ends, the driver keeps every other thread out. */
static void the_host_is_in_a_blocking_call(enum place place) {
    enum { LONG = 3 << 20 };
    void *compute = kernel_named("compute"), *exchange = kernel_named("exchange_and_wait");
    for (int round = 0; round < 4; round++) {
        bool is_by_kernel = round % 2, frees = round / 2;
        struct epoch e = open_with_pattern(place, LONG + sizeof(int));
        void *spare = allocate_in(DEVICE, LONG);
        launch_on(NULL, compute, 1, 1, &e, LONG / sizeof(int));
        if (is_by_kernel) {
            launch_on(NULL, exchange, 1, threads, &e, 0);
        } else {
            OK(RSRDMA_Put_notify_on_stream(e.arguments.buffer, LONG, MPI_BYTE, e.w.next, 0, LONG, MPI_BYTE, DATA, e.w.win, NULL));
            OK(RSRDMA_Notify_wait_on_stream(e.w.win, DATA, 1, NULL));
        }
        if (frees) free_in(DEVICE, spare, LONG);
        check_pattern(e.w.base, is_by_kernel ? SEGMENT : LONG);
        if (!frees) free_in(DEVICE, spare, LONG);
        close_epoch_in(place, &e);
    }
}

/* They are more than the hardware has queues, so ours is behind one of them. */
static void many_streams_are_busy(enum place place) {
    enum { STREAMS = 32 };
    static void *streams[STREAMS];
    int expected[STREAMS];
    for (int i = 0; i < STREAMS; i++)
        if (!streams[i]) CU(cuStreamCreate, P(&streams[i]), 1);
    void *compute = kernel_named("compute");
    struct epoch e = open_epoch_in(place, CREATE_MALLOC, 2 * sizeof expected);
    int *words = (int *)e.arguments.buffer;
    for (int i = 0; i < STREAMS; i++) {
        launch_on(streams[i], compute, 1, 1, &e, i), expected[i] = i + 1;
        OK(RSRDMA_Put_notify_on_stream(words + i, 1, MPI_INT, e.w.next, 4 * i, 1, MPI_INT, DATA, e.w.win, streams[i]));
        OK(RSRDMA_Win_flush_all_on_stream(e.w.win, streams[i]));
        OK(RSRDMA_Get_notify_on_stream(words + STREAMS + i, 1, MPI_INT, e.w.next, 4 * i, 1, MPI_INT, RSRDMA_NO_COUNTER, e.w.win, streams[i]));
    }
    for (int i = 0; i < STREAMS; i++) OK(RSRDMA_Notify_wait_on_stream(e.w.win, DATA, STREAMS, streams[i]));
    CU(cuCtxSynchronize);
    CHECK_ANY_BYTES(e.w.base, expected, sizeof expected);
    CHECK_ANY_BYTES(words + STREAMS, expected, sizeof expected);
    close_epoch_in(place, &e);
}

/* Making blocking copies wait for their data must not itself wait for that stream. */
static void a_stream_waits_for_a_put_from_new_memory(enum place place) {
    struct epoch e = open_epoch_in(place, CREATE_MALLOC, SEGMENT);
    int *origins[] = {allocate_in(DEVICE, sizeof(int)), allocate_in(POOL, sizeof(int))}, values[] = {11, 12};
    OK(RSRDMA_Win_flush_all_on_stream(e.w.win, stream));
    CU(cuStreamSynchronize, P(stream));
    CU(cuDevicePrimaryCtxSetFlags_v2, 0, 0); /* as cudaSetDeviceFlags, which clears the context's setting */
    for (int i = 0; i < 2; i++) CU(cuMemcpy, P(origins[i]), P(&values[i]), sizeof(int));
    OK(RSRDMA_Notify_wait_on_stream(e.w.win, DATA, 2, stream));
    for (int i = 0; i < 2; i++) OK(RSRDMA_Put_notify(origins[i], 1, MPI_INT, e.w.next, i * sizeof(int), 1, MPI_INT, DATA, e.w.win));
    CU(cuStreamSynchronize, P(stream));
    CHECK_ANY_BYTES(e.w.base, values, sizeof values);
    close_epoch_in(place, &e);
    free_in(DEVICE, origins[0], sizeof(int)), free_in(POOL, origins[1], sizeof(int));
}

static void a_block_waits_on_every_multiprocessor(enum place place) {
    for (int polls_by_itself = 0; polls_by_itself < 2; polls_by_itself++) {
        struct epoch e = open_with_pattern(place, SEGMENT);
        launch_on(stream, kernel_named("exchange_and_wait"), multiprocessors(), is_mock() ? 64 : 512, &e, polls_by_itself);
        CU(cuStreamSynchronize, P(stream));
        check_pattern(e.w.base, SEGMENT);
        close_epoch_in(place, &e);
    }
}

/* The grid is several times what the GPU holds. Without flushes it waits too, since it is longer than the ring. */
static void grids_larger_than_the_gpu(enum place place, bool is_on_every_rank) {
    void *kernel = kernel_named("rows");
    for (int round = 0; round < 2 * ROW_OPERATIONS; round++) {
        int operation = round % ROW_OPERATIONS, flushes = round / ROW_OPERATIONS;
        size_t rows = !is_mock() ? 20000 : flushes ? 64 : operation == GET_ROW ? 9000 : 2400, bytes = rows * ROW;
        struct epoch e = operation == GET_ROW ? open_with_handle(place, bytes) : open_with_pattern(place, bytes);
        void *pattern = new_pattern(bytes, 1);
        if (operation == GET_ROW) copy_any(e.w.base, pattern, bytes);
        MPI_Barrier(MPI_COMM_WORLD);
        if (is_on_every_rank || e.w.rank == 0) launch_on(stream, kernel, rows / 8, 256, &e, operation + flushes * AND_FLUSH);
        CU(cuStreamSynchronize, P(stream));
        OK(MPI_Win_unlock_all(e.w.win));
        MPI_Barrier(MPI_COMM_WORLD);
        if (is_on_every_rank || (operation == GET_ROW ? e.w.rank : e.w.previous) == 0)
            CHECK_ANY_BYTES(operation == GET_ROW ? e.arguments.buffer : e.w.base, pattern, bytes);
        OK(MPI_Win_lock_all(0, e.w.win));
        close_epoch_in(place, &e);
        free(pattern);
    }
}

static void one_grid_is_larger_than_the_gpu(enum place place) { grids_larger_than_the_gpu(place, false); }
static void all_grids_are_larger_than_the_gpu(enum place place) { grids_larger_than_the_gpu(place, true); }

/* ---- Only the mock's GPU can be filled at will ---- */

static void another_process_fills_the_targets_gpu(enum place place) {
    enum { N = 50 * 1000 };
    static int values[N], fetched[N];
    for (int i = 0; i < N; i++) values[i] = i;
    MPI_Datatype every_other;
    MPI_Type_vector(10, 1, 2, MPI_INT, &every_other);
    MPI_Type_commit(&every_other);
    struct epoch e = open_with_handle(place, sizeof values);
    MOCK(is_full) = world_rank == 1;
    MPI_Barrier(MPI_COMM_WORLD);
    if (world_rank == 0) {
        int old[2];
        OK(MPI_Put(values, N, MPI_INT, 1, 0, N, MPI_INT, e.w.win));
        OK(MPI_Win_flush(1, e.w.win));
        OK(MPI_Accumulate(values, 10, MPI_INT, 1, 0, 1, every_other, MPI_SUM, e.w.win));
        OK(MPI_Compare_and_swap(&values[9], &values[1], &old[0], MPI_INT, 1, 4, e.w.win));
        OK(MPI_Fetch_and_op(&values[1], &old[1], MPI_INT, 1, 4, MPI_MIN, e.w.win));
        OK(MPI_Win_flush(1, e.w.win));
        OK(MPI_Get(fetched, N, MPI_INT, 1, 0, N, MPI_INT, e.w.win));
        OK(MPI_Win_flush(1, e.w.win));
        CHECK(old[0] == 1 && old[1] == 9);
        for (int i = 0; i < N; i++) CHECK_EQUAL(fetched[i], i < 20 && i % 2 == 0 ? i + i / 2 : i);
    }
    MPI_Barrier(MPI_COMM_WORLD);
    MOCK(is_full) = false;
    close_epoch_in(place, &e);
    MPI_Type_free(&every_other);
}

int main(int argc, char **argv) {
    start_with_kernels(argc, argv);
    /* Unless the back end is chosen, ranks of one host get memory that they cannot map, so that the target has to help. */
    enum place place = host_of[0] == host_of[1] && !getenv("OMPI_MCA_osc_rsrdma_gpu_backend") ? POOL : DEVICE;
    RUN_IN(place, the_host_is_in_a_blocking_call);
    RUN_IN(place, many_streams_are_busy);
    RUN_IN(place, a_stream_waits_for_a_put_from_new_memory);
    RUN_IN(place, a_block_waits_on_every_multiprocessor);
    RUN_IN(place, one_grid_is_larger_than_the_gpu);
    RUN_IN(place, all_grids_are_larger_than_the_gpu);
    if (getenv("MOCK_CUDA_MPS")) RUN_IN(place, another_process_fills_the_targets_gpu);
    return finish();
}
