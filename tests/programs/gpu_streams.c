/* gpu_streams MODULE: operations that streams and graphs start. */
#include "gpu_epoch.h"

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
    CHECK_CLASS(RSRDMA_Win_flush_all_on_stream(win, stream), MPI_ERR_RMA_SYNC);
    CHECK_CLASS(RSRDMA_Win_get_device_handle(win, &e.arguments.handle), MPI_ERR_RMA_SYNC);
    OK(MPI_Win_lock_all(0, win));
    close_epoch_in(place, &e);
}

/* Short and long, in one piece, a few and many, at an offset in the buffer, and from either kind of memory. */
static void a_get_returns_what_a_flushed_put_wrote(enum place place) {
    enum { MOST = 100 * 1000, SHAPES = 5, BLOCKS = 20 };
    int starts[BLOCKS], lengths[BLOCKS];
    for (int i = 0; i < BLOCKS; i++) starts[i] = i * i + 3 * i + 1, lengths[i] = 1 + i % 3;
    MPI_Datatype shapes[SHAPES];
    MPI_Type_indexed(1, (int[]){999}, (int[]){5}, MPI_INT, &shapes[0]);
    MPI_Type_contiguous(MOST - 1, MPI_INT, &shapes[1]);
    MPI_Type_vector(700, 3, 5, MPI_INT, &shapes[2]);
    MPI_Type_indexed(3, lengths, starts, MPI_INT, &shapes[3]);
    MPI_Type_indexed(BLOCKS, lengths, starts, MPI_INT, &shapes[4]);
    struct epoch e = open_epoch_in(place, CREATE_MALLOC, 4 * MOST);
    for (int i = 0; i < 2 * SHAPES; i++) {
        MPI_Datatype *shape = &shapes[i % SHAPES];
        MPI_Type_commit(shape);
        int *values = new_pattern(4 * MOST, i), *expected = zeroed(4 * MOST);
        void *origin = lend(i < SHAPES ? DEVICE : HOST, values, 4 * MOST, 0), *result = lend(i % 3 ? DEVICE : HOST, expected, 4 * MOST, 0);
        MPI_Sendrecv(values, 1, *shape, 0, 0, expected, 1, *shape, 0, 0, MPI_COMM_SELF, MPI_STATUS_IGNORE);
        OK(RSRDMA_Put_notify_on_stream(origin, 1, *shape, e.w.next, 0, 1, *shape, RSRDMA_NO_COUNTER, e.w.win, stream));
        OK(RSRDMA_Win_flush_all_on_stream(e.w.win, stream));
        OK(RSRDMA_Get_notify_on_stream(result, 1, *shape, e.w.next, 0, 1, *shape, READ, e.w.win, stream));
        if (i >= SHAPES) MPI_Type_free(shape);
        CU(cuStreamSynchronize, P(stream));
        CHECK_ANY_BYTES(result, expected, 4 * MOST);
        free(values), free(expected);
    }
    OK(RSRDMA_Notify_wait(e.w.win, READ, 2 * SHAPES, NULL));
    CHECK_EQUAL(counter(&e, READ), 2 * SHAPES);
    CHECK_EQUAL(counter(&e, DATA), 0);
    close_epoch_in(place, &e);
}

/* Those from the host go through the proxy even where the others are applied directly. */
static void accumulates_keep_the_order_of_their_stream(enum place place) {
    enum { ROUNDS = 12 };
    uint32_t operands[ROUNDS], expected = 0;
    fill_pattern(operands, sizeof operands, 1);
    struct epoch e = open_epoch_in(place, CREATE_MALLOC, SEGMENT);
    uint32_t *lent = lend(DEVICE, operands, sizeof operands, 0);
    for (int i = 0; i < ROUNDS; i++) {
        OK(RSRDMA_Accumulate_notify_on_stream(i % 3 ? lent + i : operands + i, 1, MPI_UINT32_T, e.w.next, 0, 1, MPI_UINT32_T,
                                              i % 2 ? MPI_SUM : MPI_BXOR, DATA, e.w.win, stream));
        expected = i % 2 ? expected + operands[i] : expected ^ operands[i];
    }
    OK(RSRDMA_Notify_wait(e.w.win, DATA, ROUNDS, NULL));
    CHECK_ANY_BYTES(e.w.base, &expected, sizeof expected);
    close_epoch_in(place, &e);
}

static void a_graph_runs_again_and_in_later_epochs(enum place place) {
    enum { RUNS = 4, INTS = SEGMENT / 4 };
    struct epoch e = open_epoch_in(place, CREATE_MALLOC, 2 * SEGMENT);
    void *check = kernel_named("check_sums"), *graph, *executable;
    int added[INTS];
    for (int i = 0; i < INTS; i++) added[i] = i;
    copy_any(e.arguments.buffer, added, sizeof added);
    MPI_Win win = e.w.win;
    CU(cuStreamBeginCapture_v2, P(stream), 0 /* the strictest mode */);
    OK(RSRDMA_Accumulate_notify_on_stream(e.arguments.buffer, INTS, MPI_INT, e.w.next, 0, INTS, MPI_INT, MPI_SUM, DATA, win, stream));
    OK(RSRDMA_Notify_wait_next_on_stream(win, DATA, 1, stream));
    launch(check, 1, &e, 0);
    OK(RSRDMA_Put_notify_on_stream(NULL, 0, MPI_BYTE, e.w.previous, 0, 0, MPI_BYTE, CREDIT, win, stream));
    OK(RSRDMA_Win_flush_all_on_stream(win, stream));
    OK(RSRDMA_Notify_wait_next_on_stream(win, CREDIT, 1, stream));
    CU(cuStreamEndCapture, P(stream), P(&graph));
    CU(cuGraphInstantiateWithFlags, P(&executable), P(graph), 0);
    for (int epoch = 1; epoch <= 3; epoch++) {
        for (int run = 0; run < RUNS; run++) CU(cuGraphLaunch, P(executable), P(stream));
        CU(cuStreamSynchronize, P(stream));
        OK(MPI_Win_unlock_all(win));
        CHECK_ANY_BYTES(e.arguments.buffer + SEGMENT, &(int){epoch * RUNS}, sizeof(int));
        CHECK_EQUAL(counter(&e, DATA), RUNS);
        /* Either way of zeroing the counters has the waits start again. */
        for (int index = DATA; index <= CREDIT && epoch == 1; index++) OK(RSRDMA_Win_reset_notify_value(win, index, &(MPI_Count){0}));
        if (epoch == 1) MPI_Barrier(MPI_COMM_WORLD);
        else OK(RSRDMA_Win_set_num_notify(win, MPI_INFO_NULL, 2));
        OK(MPI_Win_lock_all(0, win));
    }
    close_epoch_in(place, &e);
}

static void a_bad_call_on_a_stream_writes_nothing_and_fails_the_next_flush(enum place place) {
    struct epoch e = open_epoch_in(place, CREATE_MALLOC, SEGMENT);
    void *ones = lend(DEVICE, &(int64_t){-1}, 8, 0);
    OK(RSRDMA_Put_notify_on_stream(ones, 8, MPI_BYTE, e.w.next, SEGMENT - 4, 8, MPI_BYTE, DATA, e.w.win, stream));
    CU(cuStreamSynchronize, P(stream));
    CHECK_CLASS(MPI_Win_flush_all(e.w.win), MPI_ERR_RMA_RANGE);
    CHECK_CLASS(RSRDMA_Notify_wait_next_on_stream(e.w.win, RSRDMA_NOTIFY_COUNTERS, 1, stream), MPI_ERR_ARG);
    settle(&e.w);
    CHECK_ANY_BYTES(e.w.base, (char[SEGMENT]){0}, SEGMENT);
    CHECK_EQUAL(counter(&e, DATA), 0);
    close_epoch_in(place, &e);
}

int main(int argc, char **argv) {
    start_with_kernels(argc, argv);
    for (enum place place = PINNED; place <= DEVICE; place++) {
        RUN_IN(place, a_graph_runs_again_and_in_later_epochs);
        RUN_IN(place, a_stream_exchanges_without_the_host);
        RUN_IN(place, a_get_returns_what_a_flushed_put_wrote);
        RUN_IN(place, accumulates_keep_the_order_of_their_stream);
        RUN_IN(place, a_bad_call_on_a_stream_writes_nothing_and_fails_the_next_flush);
    }
    return finish();
}
