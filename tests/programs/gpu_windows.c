/* What windows in GPU memory promise beyond the random programs: sizes, atomicity, order, progress and errors. */
#include <pthread.h>
#include <sys/resource.h>
#include <time.h>

#include "gpu.h"

static struct window open_on_gpu(enum flavor flavor, size_t bytes) { return open_window_in(DEVICE, MPI_COMM_WORLD, flavor, bytes); }

/* Longer than all the pinned memory that an operation may hold, strided at the target, with buffers on either side. */
static void long_transfers(enum place place, enum flavor flavor) {
    int n = place == MANAGED ? 60 * 1000 : 900 * 1000, block = 15, *values = zeroed(4 * n), *expected = zeroed(8 * n);
    struct window w = open_window_in(place, MPI_COMM_WORLD, flavor, 8 * n);
    MPI_Datatype strided;
    MPI_Type_vector(n / block, block, 2 * block, MPI_INT, &strided);
    MPI_Type_commit(&strided);
    MPI_Aint there = at(&w, w.next, 0);
    MPI_Win_lock_all(0, w.win);
    for (enum place buffers = HOST; buffers <= DEVICE; buffers += DEVICE) {
        fill_pattern(expected, 8 * n, buffers);
        fill_pattern(values, 4 * n, 7);
        int *all = lend(buffers, expected, 8 * n, 0), *added = lend(buffers, values, 4 * n, 0);
        int *fetched = lend(DEVICE - buffers, values, 4 * n, 4);
        MPI_Put(all, 2 * n, MPI_INT, w.next, there, 2 * n, MPI_INT, w.win);
        settle(&w);
        CHECK_ANY_BYTES(w.base, expected, 8 * n);
        settle(&w);

        MPI_Get_accumulate(added, n, MPI_INT, fetched, n, MPI_INT, w.next, there, 1, strided, MPI_BXOR, w.win);
        MPI_Win_flush(w.next, w.win);
        MPI_Get(all, 2 * n, MPI_INT, w.next, there, 2 * n, MPI_INT, w.win);
        settle(&w);
        for (int i = 0; i < n; i++) {
            int *target = &expected[i / block * 2 * block + i % block], old = *target;
            *target ^= values[i], values[i] = old;
        }
        CHECK_ANY_BYTES(fetched, values, 4 * n);
        CHECK_ANY_BYTES(all, expected, 8 * n);
        end_loans();
    }
    MPI_Win_unlock_all(w.win);
    MPI_Type_free(&strided);
    close_window_in(place, &w);
    free(values), free(expected);
}

static void every_kind_of_allocation(void) {
    for (enum place place = 0; place < PLACES; place++) {
        snprintf(current_case, sizeof current_case, "a window on %s", place_name(place));
        long_transfers(place, CREATE_MALLOC);
    }
}

/* Each allocation takes a descriptor while the window is made. */
static void a_window_on_more_allocations_than_descriptors_is_mapped(void) {
    enum { DESCRIPTORS = 200, ALLOCATIONS = 300 };
    struct rlimit before, after;
    getrlimit(RLIMIT_NOFILE, &before);
    CHECK_EQUAL(setrlimit(RLIMIT_NOFILE, &(struct rlimit){DESCRIPTORS, before.rlim_max}), 0);
    size_t bytes = ALLOCATIONS * GRANULE;
    char *base = allocate_in(VIRTUAL, bytes);
    int next = (world_rank + 1) % world_size;
    MPI_Win win;
    OK(MPI_Win_create(base, bytes, 1, MPI_INFO_NULL, MPI_COMM_WORLD, &win));
    check_paths(win, ALLOCATE);
    getrlimit(RLIMIT_NOFILE, &after);
    CHECK_EQUAL(after.rlim_cur, DESCRIPTORS);
    setrlimit(RLIMIT_NOFILE, &before);

    static int64_t seams[ALLOCATIONS];
    fill_pattern(seams, sizeof seams, 1);
    MPI_Win_fence(0, win);
    for (int i = 1; i < ALLOCATIONS; i += 37) MPI_Put(&seams[i], 8, MPI_BYTE, next, i * GRANULE - 4, 8, MPI_BYTE, win);
    MPI_Win_fence(0, win);
    for (int i = 1; i < ALLOCATIONS; i += 37) CHECK_ANY_BYTES(base + i * GRANULE - 4, &seams[i], 8);
    OK(MPI_Win_free(&win));
    free_in(VIRTUAL, base, bytes);
}

static void long_transfers_on(enum flavor flavor) { long_transfers(DEVICE, flavor); }

/* All ranks add to the same cells at rank 0. Some map them, and others ask their owner. */
static void accumulates_are_atomic(enum flavor flavor) {
    enum { ROUNDS = 40, N = 3000 };
    static struct cells {
        long double wide;
        int64_t tickets;
        float floats[N];
        double doubles[N];
        uint8_t bytes[N + 1];
        struct __attribute__((packed)) { int32_t value; } misaligned;
    } ones, sums;
    int64_t tickets[ROUNDS] = {0}, ticket_sum = 0, total = ROUNDS * world_size;
    ones.wide = ones.tickets = ones.misaligned.value = 1;
    for (int i = 0; i < N; i++) ones.floats[i] = i % 2 ? 1 : 0x1p-149f, ones.doubles[i] = ones.bytes[i] = 1;
    struct window w = open_on_gpu(flavor, sizeof ones);
    char *origin = lend(w.rank % 2 ? HOST : DEVICE, &ones, sizeof ones, 0);
    int64_t *drawn = lend(DEVICE, tickets, sizeof tickets, 0);
#define FIELD(name) offsetof(struct cells, name)
#define ADD(name, n, type) MPI_Accumulate(origin + FIELD(name), n, type, 0, at(&w, 0, FIELD(name)), n, type, MPI_SUM, w.win)
    MPI_Win_lock_all(0, w.win);
    for (int round = 0; round < ROUNDS; round++) {
        ADD(floats, N, MPI_FLOAT), ADD(doubles, N, MPI_DOUBLE), ADD(bytes, N, MPI_UINT8_T);
        MPI_Fetch_and_op(origin + FIELD(tickets), drawn + round, MPI_INT64_T, 0, at(&w, 0, FIELD(tickets)), MPI_SUM, w.win);
        if (round % 4 == 0) ADD(wide, 1, MPI_LONG_DOUBLE), ADD(misaligned, 1, MPI_INT32_T);
    }
    settle(&w);
    copy_any(tickets, drawn, sizeof tickets);
    for (int i = 0; i < ROUNDS; i++) CHECK(i == 0 || tickets[i] > tickets[i - 1]), ticket_sum += tickets[i] * tickets[i];
    MPI_Allreduce(MPI_IN_PLACE, &ticket_sum, 1, MPI_INT64_T, MPI_SUM, MPI_COMM_WORLD);
    CHECK_EQUAL(ticket_sum, (total - 1) * total * (2 * total - 1) / 6);
    if (w.rank == 0) {
        copy_any(&sums, w.base, sizeof sums);
        CHECK(sums.wide == total / 4 && sums.misaligned.value == total / 4 && sums.tickets == total);
        for (int i = 0; i < N; i++) CHECK(sums.floats[i] == total * ones.floats[i] && sums.doubles[i] == total && sums.bytes[i] == (uint8_t)total);
    }
    MPI_Win_unlock_all(w.win);
    close_window_in(DEVICE, &w);
    end_loans();
}

/* Every third operation also covers a misaligned element, so a rank that maps the target has to ask its owner. */
static void accumulates_keep_their_order(enum flavor flavor) {
    enum { ROUNDS = 90 };
    uint32_t operands[ROUNDS][2], expected = 0;
    fill_pattern(operands, sizeof operands, 1);
    MPI_Datatype both;
    MPI_Type_create_hvector(2, 1, 5, MPI_UINT32_T, &both);
    MPI_Type_commit(&both);
    struct window w = open_on_gpu(flavor, 16);
    uint32_t(*lent)[2] = lend(DEVICE, operands, sizeof operands, 0);
    MPI_Win_fence(0, w.win);
    for (int i = 0; i < ROUNDS; i++) {
        bool is_wide = i % 3 == 0, adds = i % 4 < 2;
        MPI_Accumulate(i % 5 ? lent[i] : operands[i], 1 + is_wide, MPI_UINT32_T, w.next, at(&w, w.next, 0), 1,
                       is_wide ? both : MPI_UINT32_T, adds ? MPI_SUM : MPI_BXOR, w.win);
        expected = adds ? expected + operands[i][0] : expected ^ operands[i][0];
    }
    MPI_Win_fence(0, w.win);
    CHECK_ANY_BYTES(w.base, &expected, sizeof expected);
    MPI_Type_free(&both);
    close_window_in(DEVICE, &w);
    end_loans();
}

static void a_burst_shares_its_launches(enum flavor flavor) {
    enum { BURST = 3000 };
    static int64_t values[BURST];
    fill_pattern(values, sizeof values, 1);
    struct window w = open_on_gpu(flavor, sizeof values);
    int64_t *from = lend(DEVICE, values, sizeof values, 0), *to = lend(DEVICE, values + 1, sizeof values - 8, 0);
    long *launches = dlsym(driver, "mock_launches"), before = launches ? *launches : 0;
    MPI_Win_fence(0, w.win);
    for (int i = 0; i < BURST; i++) MPI_Put(from + i, 1, MPI_INT64_T, w.next, at(&w, w.next, 8 * i), 1, MPI_INT64_T, w.win);
    MPI_Win_fence(0, w.win);
    if (launches && *launches - before > BURST / 30) FAIL("%d puts took %ld launches", BURST, *launches - before);
    /* Some are evenly spaced, forwards or backwards, and some not. */
    for (int n = 0; n < BURST; n++) {
        int i = n < 1000 ? (10 * n * n + n) % 1000 : n < 2000 ? n : 4999 - n;
        MPI_Get(to + i, 1, MPI_INT64_T, w.next, at(&w, w.next, 8 * i), 1, MPI_INT64_T, w.win);
    }
    MPI_Win_fence(0, w.win);
    CHECK_ANY_BYTES(to, values, sizeof values);
    close_window_in(DEVICE, &w);
    end_loans();
}

/* Two instances of each type, and a target that only some of its offsets align. */
static void blocks_at_listed_offsets_share_a_launch(enum flavor flavor) {
    enum { BLOCKS = 2100, WORDS = 4, SLOTS = 2 * BLOCKS + 1, INTS = 2 * SLOTS * WORDS };
    static int values[INTS], expected[INTS], fetched[INTS], here[BLOCKS], there[BLOCKS];
    for (int i = 0; i < BLOCKS; i++) here[i] = i * 1009 % SLOTS * WORDS, there[i] = i * 997 % BLOCKS * 2 * WORDS + (i == 77);
    MPI_Datatype types[2];
    for (int i = 0; i < 2; i++) {
        MPI_Datatype blocks;
        MPI_Type_create_indexed_block(BLOCKS, WORDS, i ? there : here, MPI_INT, &blocks);
        MPI_Type_create_resized(blocks, 0, sizeof values / 2, &types[i]);
        MPI_Type_commit(&types[i]), MPI_Type_free(&blocks);
    }
    memset(expected, 0, sizeof expected), memset(fetched, 0, sizeof fetched);
    struct window w = open_on_gpu(flavor, sizeof values);
    copy_any(w.base, expected, sizeof expected);
    for (int i = 0; i < INTS; i++) values[i] = i;
    int *from = lend(DEVICE, values, sizeof values, 0), *to = lend(DEVICE, fetched, sizeof fetched, 0);
    long *launches = dlsym(driver, "mock_launches"), before = launches ? *launches : 0;
    MPI_Win_fence(0, w.win);
    MPI_Put(from, 2, types[0], w.next, at(&w, w.next, 0), 2, types[1], w.win);
    MPI_Win_fence(0, w.win);
    if (launches && strcmp(RSRDMA_Win_path(w.win, w.next), "mapped") == 0) CHECK_EQUAL(*launches - before, 2);
    MPI_Get_accumulate(from, 2, types[0], to, 2, types[0], w.next, at(&w, w.next, 0), 2, types[1], MPI_SUM, w.win);
    MPI_Win_fence(0, w.win);
    for (int i = 0; i < 2 * BLOCKS * WORDS; i++) {
        int block = i / WORDS % BLOCKS, rest = i / WORDS / BLOCKS * INTS / 2 + i % WORDS;
        fetched[here[block] + rest] = values[here[block] + rest], expected[there[block] + rest] = 2 * values[here[block] + rest];
    }
    CHECK_ANY_BYTES(w.base, expected, sizeof expected);
    CHECK_ANY_BYTES(to, fetched, sizeof fetched);
    MPI_Type_free(&types[0]), MPI_Type_free(&types[1]);
    close_window_in(DEVICE, &w);
    end_loans();
}

static void a_notification_follows_its_data(enum flavor flavor) {
    enum { BYTES = 700 * 1000 };
    struct window w = open_on_gpu(flavor, 2 * BYTES);
    MPI_Win_lock_all(0, w.win);
    for (int round = 0; round < 4; round++) {
        int bytes = round < 2 ? 8 : BYTES;
        char *data = new_pattern(bytes, round), *lent = lend(round % 2 ? HOST : DEVICE, data, bytes, 0);
        OK(RSRDMA_Put_notify(lent, bytes, MPI_BYTE, w.next, at(&w, w.next, 0), bytes, MPI_BYTE, 0, w.win));
        OK(RSRDMA_Notify_wait(w.win, 0, round + 1, NULL));
        CHECK_ANY_BYTES(w.base, data, bytes);
        settle(&w);
        free(data);
    }
    MPI_Win_unlock_all(w.win);
    close_window_in(DEVICE, &w);
    end_loans();
}

enum { THREADS = 3, TURNS = 30 };
static struct window of_threads;
static int64_t *one_on_gpu;

static void *count_without_a_context(void *unused) {
    int64_t before = -1, ticket;
    void *context;
    for (int turn = 0; turn < TURNS; turn++, before = ticket) {
        OK(MPI_Fetch_and_op(one_on_gpu, &ticket, MPI_INT64_T, of_threads.next, at(&of_threads, of_threads.next, 0), MPI_SUM, of_threads.win));
        OK(MPI_Win_flush(of_threads.next, of_threads.win));
        CHECK(ticket > before);
    }
    CU(cuCtxGetCurrent, P(&context));
    CHECK(context == NULL);
    return unused;
}

static void threads_keep_their_contexts(enum flavor flavor) {
    pthread_t threads[THREADS];
    void *context;
    of_threads = open_on_gpu(flavor, 8);
    one_on_gpu = lend(DEVICE, &(int64_t){1}, 8, 0);
    MPI_Win_lock_all(0, of_threads.win);
    for (int i = 0; i < THREADS; i++) pthread_create(&threads[i], NULL, count_without_a_context, NULL);
    for (int i = 0; i < THREADS; i++) pthread_join(threads[i], NULL);
    settle(&of_threads);
    MPI_Win_unlock_all(of_threads.win);
    CU(cuCtxGetCurrent, P(&context));
    CHECK(context == gpu_context);
    CHECK_ANY_BYTES(of_threads.base, &(int64_t){THREADS * TURNS}, 8);
    close_window_in(DEVICE, &of_threads);
}

/* The application's kernels: `wait` runs until its flag is set, and `fault` writes to address zero. */
static void launch(const char *name, volatile void *flag) {
    static const char ptx[] = ".version 6.0\n.target sm_70\n.address_size 64\n"
                              ".entry wait(.param .u64 flag) { .reg .u64 a; .reg .u32 v; .reg .pred p; ld.param.u64 a, [flag];\n"
                              "again: ld.volatile.global.u32 v, [a]; setp.eq.u32 p, v, 0; @p bra again; }\n"
                              ".entry fault(.param .u64 flag) { .reg .u64 a; ld.param.u64 a, [flag]; st.global.u64 [a], a; }\n";
    void *module, *kernel, *arguments[] = {&flag};
    CU(cuModuleLoadData, P(&module), P(ptx));
    CU(cuModuleGetFunction, P(&kernel), P(module), P(name));
    CU(cuLaunchKernel, P(kernel), 1, 1, 1, 1, 1, 1, 0, 0, P(arguments));
}

enum { MIB = 1 << 20 };

/* Gives the copy engines work that cannot start before `flag` is set, in more streams than they have queues. */
static void hold_up_the_copy_engines(volatile long *flag, void *on_gpu, void *pinned) {
    static void *streams[12];
    for (int i = 0; i < LENGTH(streams); i++)
        if (!streams[i]) CU(cuStreamCreate, P(&streams[i]), 0);
    launch("wait", flag);
    for (int i = 0; i < LENGTH(streams); i++) {
        CU(cuMemcpyAsync, P(pinned), P(on_gpu), MIB, P(streams[i]));
        CU(cuMemcpyAsync, P(on_gpu), P(pinned), MIB, P(streams[i]));
    }
}

/* Each rank has a kernel running in the default stream. The targets stay outside MPI until rank 0 has finished. */
static void nothing_waits_for_the_targets_cpu_or_a_running_kernel(enum flavor flavor) {
    enum { N = 100 * 1000 };
    static long double values[N], fetched[N];
    for (int i = 0; i < N; i++) values[i] = i;
    struct window w = open_on_gpu(flavor, sizeof values), finished = open_window(ALLOCATE, sizeof(int));
    long double *lent = lend(DEVICE, values, sizeof values, 0);
    volatile long *flag = lend(PINNED, &(long){0}, sizeof(long), 0);
    void *on_gpu = lend(DEVICE, values, MIB, 0), *pinned = lend(PINNED, values, MIB, 0);
    MPI_Barrier(MPI_COMM_WORLD);
    hold_up_the_copy_engines(flag, on_gpu, pinned);
    MPI_Win_lock_all(0, w.win), MPI_Win_lock_all(0, finished.win);
    MPI_Barrier(MPI_COMM_WORLD);
    for (int target = 0; w.rank == 0 && target < w.size; target++) {
        MPI_Put(lent, N, MPI_LONG_DOUBLE, target, at(&w, target, 0), N, MPI_LONG_DOUBLE, w.win);
        MPI_Win_flush(target, w.win);
        MPI_Accumulate(lent + 1, 9, MPI_LONG_DOUBLE, target, at(&w, target, sizeof *lent), 9, MPI_LONG_DOUBLE, MPI_SUM, w.win);
        MPI_Win_flush(target, w.win);
        MPI_Get(fetched, N, MPI_LONG_DOUBLE, target, at(&w, target, 0), N, MPI_LONG_DOUBLE, w.win);
        MPI_Win_flush(target, w.win);
        for (int i = 0; i < N; i++) CHECK_EQUAL(fetched[i], i < 10 ? 2 * i : i);
    }
    for (int target = 0; w.rank == 0 && target < w.size; target++)
        MPI_Put(&(int){1}, 1, MPI_INT, target, 0, 1, MPI_INT, finished.win), MPI_Win_flush(target, finished.win);
    while (!*(volatile int *)finished.base) nanosleep(&(struct timespec){0, 1000 * 1000}, NULL);
    *flag = 1;
    CU(cuStreamSynchronize, 0); /* The default stream waits for those others. */
    MPI_Win_unlock_all(w.win), MPI_Win_unlock_all(finished.win);
    close_window(&finished);
    close_window_in(DEVICE, &w);
    end_loans();
}

static void a_refused_get_writes_nothing_and_spares_the_next(void) {
    struct window w = open_on_gpu(DYNAMIC, 8);
    int64_t *results = lend(DEVICE, (int64_t[]){7, 7, 7}, 24, 0), expected[] = {0, 7, 0};
    MPI_Win_set_errhandler(w.win, MPI_ERRORS_RETURN);
    MPI_Win_lock_all(0, w.win);
    for (int i = 0; i < 3; i++) OK(MPI_Get(results + i, 1, MPI_INT64_T, w.next, at(&w, w.next, i % 2), 1, MPI_INT64_T, w.win));
    CHECK_CLASS(MPI_Win_flush(w.next, w.win), MPI_ERR_RMA_RANGE);
    CHECK_ANY_BYTES(results, expected, sizeof expected);
    OK(MPI_Win_unlock_all(w.win));
    close_window_in(DEVICE, &w);
}

/* It comes last, since the context never recovers. */
static void a_failed_context_is_an_error(void) {
    struct window w = open_on_gpu(ALLOCATE, 8);
    void *lent = lend(DEVICE, &(int64_t){1}, 8, 0);
    MPI_Win_set_errhandler(w.win, MPI_ERRORS_RETURN);
    MPI_Win_lock_all(0, w.win);
    MPI_Barrier(MPI_COMM_WORLD);
    launch("fault", NULL);
    CHECK(TRY_CU(cuStreamSynchronize, 0) != 0);
    int at_call = MPI_Put(lent, 8, MPI_BYTE, w.next, 0, 8, MPI_BYTE, w.win);
    CHECK_CLASS(first_error(at_call, MPI_Win_flush(w.next, w.win)), MPI_ERR_OTHER);
    OK(MPI_Win_unlock_all(w.win));
    close_window_in(DEVICE, &w);
}

#define RUN_ON_GPU_FLAVORS(test)                                        \
    for (enum flavor flavor = ALLOCATE; flavor <= DYNAMIC; flavor += 2) \
        if (begin_case(#test, flavor_name(flavor))) test(flavor)

int main(void) {
    start_with(MPI_THREAD_MULTIPLE);
    open_gpu();
    RUN(every_kind_of_allocation);
    RUN(a_window_on_more_allocations_than_descriptors_is_mapped);
    RUN_ON_GPU_FLAVORS(long_transfers_on);
    RUN_ON_GPU_FLAVORS(accumulates_are_atomic);
    RUN_ON_GPU_FLAVORS(accumulates_keep_their_order);
    RUN_ON_GPU_FLAVORS(a_burst_shares_its_launches);
    RUN_ON_GPU_FLAVORS(blocks_at_listed_offsets_share_a_launch);
    RUN_ON_GPU_FLAVORS(a_notification_follows_its_data);
    RUN_ON_GPU_FLAVORS(threads_keep_their_contexts);
    RUN_ON_GPU_FLAVORS(nothing_waits_for_the_targets_cpu_or_a_running_kernel);
    RUN(a_refused_get_writes_nothing_and_spares_the_next);
    RUN(a_failed_context_is_an_error);
    return finish();
}
