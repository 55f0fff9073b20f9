/* Windows and buffers on all the GPUs that each rank sees, on the mock driver. */
#include "gpu.h"

enum { N = 150 * 1000 };

static int gpus;

static bool link_is(const char *link) { return parameter_is("MOCK_CUDA_LINK", link); }

static void *on_gpu(int device, const void *bytes, size_t length) {
    use_gpu(device % gpus);
    void *copy = allocate_in(DEVICE, length);
    copy_any(copy, bytes, length);
    return copy;
}

/* Each rank has its part on another GPU than the next. The thread's own context is on yet another, if it can be. */
static MPI_Win new_window(enum place place, int turn, int **base) {
    static int zeros[2 * N];
    MPI_Win win;
    use_gpu((world_rank + turn) % gpus);
    copy_any(*base = allocate_in(place, sizeof zeros), zeros, sizeof zeros);
    use_gpu((world_rank + turn + 1) % gpus);
    OK(MPI_Win_create(*base, sizeof zeros, sizeof(int), MPI_INFO_NULL, MPI_COMM_WORLD, &win));
    for (int peer = 0; peer < world_size; peer++) check_path(win, getenv("MOCK_CUDA_LINK") ? ALLOCATE : CREATE_MALLOC, peer);
    OK(MPI_Win_lock_all(0, win));
    return win;
}

static void close_on(MPI_Win *win) {
    OK(MPI_Win_unlock_all(*win));
    OK(MPI_Win_free(win));
}

static void buffers_may_be_on_any_gpu(enum place place) {
    static int values[N], expected[2 * N];
    int next = (world_rank + 1) % world_size, *bases[2];
    MPI_Win wins[] = {new_window(place, 0, &bases[0]), new_window(place, 1, &bases[1])};
    MPI_Datatype strided;
    MPI_Type_vector(N / 10, 10, 20, MPI_INT, &strided);
    MPI_Type_commit(&strided);
    for (int round = 0; round < 2 * gpus; round++) {
        MPI_Win win = wins[round % 2];
        fill_pattern(expected, sizeof expected, round), fill_pattern(values, sizeof values, 9);
        int *all = on_gpu(round / 2, expected, sizeof expected), *added = on_gpu(round / 2, values, sizeof values);
        int *fetched = on_gpu(round / 2 + 1, values, sizeof values), *word = on_gpu(round, &expected[10], sizeof(int));
        OK(MPI_Put(all, 2 * N, MPI_INT, next, 0, 2 * N, MPI_INT, win));
        OK(MPI_Win_flush(next, win));
        OK(MPI_Get_accumulate(added, N, MPI_INT, fetched, N, MPI_INT, next, 0, 1, strided, MPI_BXOR, win));
        OK(MPI_Compare_and_swap(added, word, word, MPI_INT, next, 10, win));
        OK(MPI_Win_flush(next, win));
        OK(MPI_Get(all, 2 * N, MPI_INT, next, 0, 2 * N, MPI_INT, win));
        OK(MPI_Win_flush(next, win));
        MPI_Barrier(MPI_COMM_WORLD);
        CHECK_ANY_BYTES(word, &expected[10], sizeof(int));
        expected[10] = values[0];
        for (int i = 0; i < N; i++) {
            int *target = &expected[i / 10 * 20 + i % 10], old = *target;
            *target ^= values[i], values[i] = old;
        }
        CHECK_ANY_BYTES(fetched, values, sizeof values);
        CHECK_ANY_BYTES(all, expected, sizeof expected);
        CHECK_ANY_BYTES(bases[round % 2], expected, sizeof expected);
        MPI_Barrier(MPI_COMM_WORLD);
    }
    MPI_Type_free(&strided);
    close_on(&wins[0]), close_on(&wins[1]);
}

/* How many kernels rank 1 launches for an operation of rank 0's. */
static long launches_at_the_owner(MPI_Win win, bool accumulates) {
    int *one = on_gpu(0, &(int){1}, sizeof(int));
    /* A kernel of ours stays a little, and would serve this operation too. */
    for (int device = 0; device < gpus; device++) {
        use_gpu(device);
        CU(cuCtxSynchronize);
    }
    long launches = MOCK(launches);
    MPI_Barrier(MPI_COMM_WORLD);
    if (world_rank == 0 && accumulates) OK(MPI_Accumulate(one, 1, MPI_INT, 1, 0, 1, MPI_INT, MPI_SUM, win));
    if (world_rank == 0 && !accumulates) OK(MPI_Put(one, 1, MPI_INT, 1, 0, 1, MPI_INT, win));
    OK(MPI_Win_flush(1, win));
    MPI_Barrier(MPI_COMM_WORLD);
    launches = MOCK(launches) - launches;
    MPI_Bcast(&launches, 1, MPI_LONG, 1, MPI_COMM_WORLD);
    return launches;
}

static void the_owner_helps_only_where_the_link_falls_short(void) {
    int *base;
    MPI_Win win = new_window(DEVICE, 0, &base);
    CHECK_EQUAL(launches_at_the_owner(win, false) == 0, link_is("nvlink") || link_is("pcie"));
    CHECK_EQUAL(launches_at_the_owner(win, true) == 0, link_is("nvlink"));
    if (world_rank == 1) CHECK_ANY_BYTES(base, &(int){2}, sizeof(int));
    close_on(&win);
}

static void an_address_may_move_to_another_gpu(void) {
    int *base, next = (world_rank + 1) % world_size;
    MPI_Win win = new_window(DEVICE, 0, &base);
    for (int round = 1; round <= 4; round++) {
        int *origin = on_gpu(round, &round, sizeof round);
        OK(MPI_Put(origin, 1, MPI_INT, next, round, 1, MPI_INT, win));
        OK(MPI_Win_flush(next, win));
        free_in(DEVICE, origin, sizeof round);
        MOCK(next_address) = round < 4 ? P(origin) : 0;
    }
    MPI_Barrier(MPI_COMM_WORLD);
    CHECK_ANY_BYTES(base, ((int[]){0, 1, 2, 3, 4}), 5 * sizeof(int));
    close_on(&win);
}

int main(void) {
    start();
    open_gpu();
    CU(cuDeviceGetCount, P(&gpus));
    RUN(the_owner_helps_only_where_the_link_falls_short);
    RUN_IN(DEVICE, buffers_may_be_on_any_gpu);
    RUN_IN(VIRTUAL, buffers_may_be_on_any_gpu);
    RUN(an_address_may_move_to_another_gpu);
    return finish();
}
