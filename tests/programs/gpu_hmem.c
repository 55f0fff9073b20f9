/* gpu_hmem MODULE: puts and gets between GPUs of two hosts, on the strict provider at PROVIDER and the mock driver.
 *
 * EXPECTED says what pins the memory: "dma-buf", "peer memory" or "either". With "staged", nothing must. */
#include <unistd.h>

#include "gpu_epoch.h"

enum { LONG = 2200 * 1000 };

static bool is_staged(void) { return parameter_is("EXPECTED", "staged"); }

static long of_provider(const char *count) { return *(volatile long *)dlsym(dlopen(getenv("PROVIDER"), RTLD_NOW | RTLD_NOLOAD), count); }

/* Staging takes a launch at one end or the other. */
static void check_launches_since(long before) {
    long launches = MOCK(launches) - before;
    MPI_Allreduce(MPI_IN_PLACE, &launches, 1, MPI_LONG, MPI_SUM, MPI_COMM_WORLD);
    CHECK_EQUAL(launches > 0, is_staged());
}

static void copy_both_ways(struct window *w, enum place buffers, int bytes) {
    char *data = new_pattern(bytes, bytes + buffers), *from = lend(buffers, data, bytes, 3), *to = lend(buffers, data + 1, bytes - 1, 1);
    OK(MPI_Put(from, bytes, MPI_BYTE, w->next, at(w, w->next, 5), bytes, MPI_BYTE, w->win));
    settle(w);
    CHECK_ANY_BYTES((char *)w->base + 5, data, bytes);
    MPI_Barrier(MPI_COMM_WORLD);
    OK(MPI_Get(to, bytes - 1, MPI_BYTE, w->next, at(w, w->next, 5), bytes - 1, MPI_BYTE, w->win));
    OK(MPI_Win_flush_local(w->next, w->win));
    CHECK_ANY_BYTES(to, data, bytes - 1);
    settle(w);
    free(data), end_loans();
}

static void any_mix_of_memory(enum place place) {
    int longest = is_staged() ? 1000 : LONG; /* The mock's kernels are slow. */
    for (enum flavor flavor = CREATE_MALLOC; flavor <= DYNAMIC; flavor += DYNAMIC) {
        struct window w = open_window_in(place, MPI_COMM_WORLD, flavor, LONG + 5);
        MPI_Win_lock_all(0, w.win);
        /* It has the kernels loaded, and waits for a dynamic window's key. */
        copy_both_ways(&w, DEVICE, 10000);
        long before = MOCK(launches);
        for (int bytes = 2; bytes < longest; bytes *= 400) copy_both_ways(&w, HOST, bytes), copy_both_ways(&w, DEVICE, bytes);
        copy_both_ways(&w, VIRTUAL, longest);
        check_launches_since(before);
        MPI_Win_unlock_all(w.win);
        close_window_in(place, &w);
    }
}

static void a_notification_follows_its_data(void) {
    enum { BYTES = 100 * 1000 };
    struct window w = open_window_in(DEVICE, MPI_COMM_WORLD, ALLOCATE, BYTES);
    long before = MOCK(launches);
    MPI_Win_lock_all(0, w.win);
    for (int round = 1; round <= 5; round++) {
        char *data = new_pattern(BYTES, round);
        OK(RSRDMA_Put_notify(lend(DEVICE, data, BYTES, 0), BYTES, MPI_BYTE, w.next, 0, BYTES, MPI_BYTE, 0, w.win));
        OK(RSRDMA_Notify_wait(w.win, 0, round, NULL));
        CHECK_ANY_BYTES(w.base, data, BYTES);
        settle(&w);
        free(data);
    }
    check_launches_since(before);
    MPI_Win_unlock_all(w.win);
    close_window_in(DEVICE, &w);
}

static void put_and_check(struct window *w, char *origin, size_t bytes, int seed) {
    char *data = new_pattern(bytes, seed);
    copy_any(origin, data, bytes);
    OK(MPI_Put(origin, bytes, MPI_BYTE, w->next, 0, bytes, MPI_BYTE, w->win));
    OK(MPI_Win_flush_local(w->next, w->win));
    if (parameter_is("RSRDMA_GPU_DIRECT_REUSE", "0")) CHECK_EQUAL(of_provider("strict_gpu_regions"), 0);
    settle(w);
    CHECK_ANY_BYTES(w->base, data, bytes);
    MPI_Barrier(MPI_COMM_WORLD);
    free(data);
}

/* The provider aborts if one is used after that. */
static void a_registration_ends_with_its_memory(void) {
    struct window w = open_window(ALLOCATE, 16);
    MPI_Win_lock_all(0, w.win);
    for (int round = 0; round < 3; round++) {
        char *origin = allocate_in(DEVICE, 16);
        put_and_check(&w, origin, 16, round);
        free_in(DEVICE, origin, 16);
        MOCK(next_address) = round < 2 ? P(origin) : 0;
    }
    char *pieces = allocate_in(VIRTUAL, 2 * GRANULE), *handle;
    for (int round = 0; round < 3; round++) {
        put_and_check(&w, pieces + GRANULE - 8, 16, round);
        CU(cuMemUnmap, P(pieces + GRANULE), GRANULE);
        CU(cuMemCreate, P(&handle), GRANULE);
        CU(cuMemMap, P(pieces + GRANULE), GRANULE, 0, P(handle));
    }
    /* They close while the program is outside MPI. */
    while (of_provider("strict_gpu_regions") > 0) usleep(1000);
    MPI_Win_unlock_all(w.win);
    close_window(&w);
}

static void kernels_and_streams_move_their_windows_memory(void) {
    enum { HALF = 100 * 1000 };
    struct epoch e = open_with_handle(DEVICE, 2 * HALF);
    char *data = new_pattern(HALF, 1), *own = (char *)e.w.base + HALF;
    copy_any(own, data, HALF);
    e.arguments.buffer = (unsigned char *)own;
    MPI_Barrier(MPI_COMM_WORLD);
    long before = of_provider("strict_gpu_bytes");
    launch(kernel_named("exchange_and_wait"), 1, &e, 0);
    CU(cuStreamSynchronize, P(stream));
    CHECK_ANY_BYTES(e.w.base, data, SEGMENT);
    OK(RSRDMA_Put_notify_on_stream(own, HALF, MPI_BYTE, e.w.next, 0, HALF, MPI_BYTE, READ, e.w.win, stream));
    OK(RSRDMA_Notify_wait_on_stream(e.w.win, READ, 1, stream));
    CU(cuStreamSynchronize, P(stream));
    CHECK_ANY_BYTES(e.w.base, data, HALF);
    CHECK_EQUAL(of_provider("strict_gpu_bytes") - before, SEGMENT + HALF);
    close_epoch_in(DEVICE, &e);
    free(data);
}

static void streams_move_any_buffer(void) {
    enum { BYTES = 100 * 1000 };
    struct epoch e = open_with_handle(DEVICE, BYTES);
    char *data = new_pattern(BYTES, 1), *from = lend(DEVICE, data, BYTES, 0), *to = allocate_in(DEVICE, BYTES);
    long before = of_provider("strict_gpu_bytes");
    OK(RSRDMA_Put_notify_on_stream(from, BYTES, MPI_BYTE, e.w.next, 0, BYTES, MPI_BYTE, READ, e.w.win, stream));
    OK(RSRDMA_Win_flush_all_on_stream(e.w.win, stream));
    OK(RSRDMA_Get_notify_on_stream(to, BYTES, MPI_BYTE, e.w.next, 0, BYTES, MPI_BYTE, RSRDMA_NO_COUNTER, e.w.win, stream));
    CU(cuStreamSynchronize, P(stream));
    CHECK_ANY_BYTES(to, data, BYTES);
    CHECK_EQUAL(of_provider("strict_gpu_bytes") - before, 2 * BYTES);
    close_epoch_in(DEVICE, &e);
    free_in(DEVICE, to, BYTES);
    while (of_provider("strict_gpu_regions") > 0) usleep(1000);
    free(data);
}

int main(int argc, char **argv) {
    start();
    /* libfabric opens before the process has touched CUDA. */
    struct window first = open_window(ALLOCATE, 16);
    close_window(&first);
    load_kernels(argc, argv);
    RUN_IN(HOST, any_mix_of_memory);
    RUN_IN(DEVICE, any_mix_of_memory);
    RUN(a_notification_follows_its_data);
    RUN(a_registration_ends_with_its_memory);
    if (getenv("MOCK_CUDA_VISIBLE")) RUN(kernels_and_streams_move_their_windows_memory), RUN(streams_move_any_buffer);
    long by_dma_buf = of_provider("strict_by_dma_buf"), by_peer_memory = of_provider("strict_by_peer_memory");
    CHECK_EQUAL((by_dma_buf > 0) + (by_peer_memory > 0), !is_staged());
    CHECK(!parameter_is("EXPECTED", by_dma_buf ? "peer memory" : "dma-buf"));
    CHECK_EQUAL(of_provider("strict_gpu_regions"), 0);
    return finish();
}
