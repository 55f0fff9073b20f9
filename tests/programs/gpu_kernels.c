/* gpu_kernels MODULE: operations that kernels start. */
#include "gpu_epoch.h"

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
    const int classes[MISTAKES] = {MPI_ERR_RANK, MPI_ERR_RMA_RANGE, MPI_ERR_DISP, MPI_ERR_RMA_RANGE, MPI_ERR_ARG, MPI_ERR_ARG, MPI_ERR_OP, MPI_ERR_OTHER};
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

/* The last warp of a block may be short, and a kernel's first line often has threads return. */
static void every_byte_moves_however_few_threads_call(enum place place) {
    char *sent = new_pattern(SEGMENT, 1);
    for (enum callers callers = 0; callers < CALLERS; callers++) {
        struct epoch e = open_with_handle(place, 3 * SEGMENT);
        copy_any(e.arguments.buffer, sent, SEGMENT);
        launch_on(stream, kernel_named("send_by_some"), 1, callers == SHORT_BLOCK ? 16 : 80, &e, callers);
        CU(cuStreamSynchronize, P(stream));
        for (int i = 0; i < 2; i++) CHECK_ANY_BYTES((char *)e.w.base + i * SEGMENT, sent, SEGMENT);
        CHECK_ANY_BYTES(e.arguments.buffer + SEGMENT, sent, SEGMENT);
        CHECK_EQUAL(counter(&e, DATA), 2);
        close_epoch_in(place, &e);
    }
    free(sent);
}

/* The two kinds share a word, so each update has to spare its neighbour. */
static void kernels_and_hosts_add_16_bit_reals(enum place place) {
    MPI_Datatype half, bfloat;
    OK(RSRDMA_Type_create_float16(&half));
    OK(RSRDMA_Type_create_bfloat16(&bfloat));
    struct epoch e = open_with_handle(place, SEGMENT);
    launch_on(stream, kernel_named("add_halves_at_rank_0"), 1, 31, &e, 0);
    OK(MPI_Accumulate(&(uint16_t){HALF_ONE}, 1, half, 0, 0, 1, half, MPI_SUM, e.w.win));
    OK(MPI_Accumulate(&(uint16_t){BFLOAT_ONE}, 1, bfloat, 0, 2, 1, bfloat, MPI_SUM, e.w.win));
    OK(MPI_Win_flush_all(e.w.win));
    CU(cuStreamSynchronize, P(stream));
    settle(&e.w);
    /* 64 and 96 as each kind, and 3 as the maximum. */
    CHECK(world_size == 2 || world_size == 3);
    uint16_t expected[] = {world_size == 2 ? 0x5400 : 0x5600, world_size == 2 ? 0x4280 : 0x42c0, 0x4200, 0x4040};
    if (world_rank == 0) CHECK_ANY_BYTES(e.w.base, expected, sizeof expected);
    close_epoch_in(place, &e);
    MPI_Type_free(&half), MPI_Type_free(&bfloat);
}

static void each_value_is_swapped_out_once(enum place place) {
    enum { SWAPPERS = 4 };
    struct epoch e = open_with_handle(place, SEGMENT);
    struct swaps own[SWAPPERS], total;
    launch_on(stream, kernel_named("swap_at_rank_0"), 1, SWAPPERS, &e, 0);
    CU(cuStreamSynchronize, P(stream));
    settle(&e.w);
    copy_any(own, e.arguments.buffer, sizeof own);
    long long found[2] = {0}; /* the counts that were swapped out as bits, and how many saw the first real */
    for (int i = 0; i < SWAPPERS; i++) found[0] += 1 << own[i].count, found[1] += own[i].real == 0;
    MPI_Allreduce(MPI_IN_PLACE, found, 2, MPI_LONG_LONG, MPI_SUM, MPI_COMM_WORLD);
    CHECK_EQUAL(found[0], (1 << SWAPPERS * world_size) - 1);
    CHECK_EQUAL(found[1], 1);
    copy_any(&total, e.w.base, sizeof total);
    CHECK(world_rank != 0 || (total.count == SWAPPERS * world_size && total.real == BFLOAT_ONE && total.spared == 0));
    close_epoch_in(place, &e);
}

static void the_direct_back_end_refuses_what_it_cannot_map(void) {
    struct epoch e = open_epoch_in(HOST, ALLOCATE, SEGMENT);
    CHECK_CLASS(RSRDMA_Win_get_device_handle(e.w.win, &e.arguments.handle), MPI_ERR_OTHER);
    close_epoch_in(HOST, &e);
}

int main(int argc, char **argv) {
    start_with_kernels(argc, argv);
    bool is_direct = parameter_is("OMPI_MCA_osc_rsrdma_gpu_backend", "direct");
    if (is_direct) RUN(the_direct_back_end_refuses_what_it_cannot_map);
    for (enum place place = is_direct ? DEVICE : PINNED; place <= DEVICE; place++) {
        RUN_IN(place, a_counter_never_shows_before_its_data);
        RUN_IN(place, a_full_ring_loses_nothing_and_the_unlock_drains_it);
        RUN_IN(place, kernels_and_hosts_accumulate_atomically);
        RUN_IN(place, a_bad_call_writes_nothing_and_fails_the_next_flush);
        RUN_IN(place, hosts_and_kernels_notify_each_other);
        RUN_IN(place, every_byte_moves_however_few_threads_call);
        RUN_IN(place, kernels_and_hosts_add_16_bit_reals);
        RUN_IN(place, each_value_is_swapped_out_once);
    }
    return finish();
}
