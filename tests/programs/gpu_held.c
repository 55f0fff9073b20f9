/* gpu_held MODULE: operations on rank 1's GPU memory, while a kernel that waits for them holds that GPU.
 *
 * With two ranks, they must get through. With three, it runs the cases in which they may not: a timer then ends the kernel,
 * and the test reads what the ranks have said meanwhile. */
#include <pthread.h>
#include <unistd.h>

#include "gpu_epoch.h"

enum { TARGET = 1, N = 100 * 1000 };

/* Where the kernel runs, and what the target's host does behind it. */
enum kernel { ONE_BLOCK, FULL_GRID, NEIGHBOURS_FULL_GRID };
enum host { SYNCHRONISES, IS_IN_MPI, COPIES, FREES, QUEUES_A_COPY, PUTS, PUTS_AND_COPIES };

static volatile int *flag;
static bool was_held;

static void *end_kernel_later(void *unused) {
    for (int waited = 0; !*flag && waited < (is_mock() ? 400 : 220); waited++) usleep(10 * 1000);
    was_held = !*flag, *flag = 1;
    if (is_mock()) MOCK(is_full) = false;
    return unused;
}

static void operate(MPI_Win win, bool accumulates) {
    static int values[N], fetched[N];
    for (int i = 0; i < N; i++) values[i] = i;
    OK(MPI_Put(values, N, MPI_INT, TARGET, 0, N, MPI_INT, win));
    OK(MPI_Win_flush(TARGET, win));
    /* The first hundred, by a list of their offsets. */
    int places[100];
    MPI_Datatype listed;
    for (int i = 0; i < 100; i++) places[i] = i * 37 % 100;
    MPI_Type_create_indexed_block(100, 1, places, MPI_INT, &listed), MPI_Type_commit(&listed);
    if (accumulates) OK(MPI_Accumulate(places, 100, MPI_INT, TARGET, 0, 1, listed, MPI_SUM, win));
    MPI_Type_free(&listed);
    OK(MPI_Win_flush(TARGET, win));
    OK(MPI_Get(fetched, N, MPI_INT, TARGET, 0, N, MPI_INT, win));
    OK(MPI_Win_flush(TARGET, win));
    for (int i = 0; i < N; i++) CHECK_EQUAL(fetched[i], accumulates && i < 100 ? 2 * i : i);
}

static void run(enum place place, enum kernel kernel, enum host host, bool accumulates) {
    bool may_stall = world_size == 3, is_neighbours = kernel == NEIGHBOURS_FULL_GRID;
    int holder = is_neighbours ? 0 : TARGET, origin = may_stall ? 2 : 0, copied;
    size_t bytes = (N + 1) * sizeof(int);
    struct epoch e = is_neighbours ? open_with_handle(place, bytes) : open_epoch_in(place, CREATE_MALLOC, bytes), waiter = e;
    struct window flags = open_window_in(PINNED, MPI_COMM_WORLD, CREATE_MALLOC, sizeof *flag);
    void *spare = allocate_in(DEVICE, GRANULE), *pinned = lend(PINNED, &origin, sizeof origin, 0);
    void *wait = kernel_named(is_neighbours ? "wait_inside" : "wait_outside"), *compute = kernel_named("compute");
    flag = flags.base, waiter.arguments.buffer = flags.base;
    OK(MPI_Win_lock_all(0, flags.win));
    /* The first use of a buffer may wait for running kernels. */
    OK(MPI_Put(e.arguments.buffer, 4, MPI_BYTE, 0, 4 * N, 4, MPI_BYTE, e.w.win));
    settle(&e.w);

    pthread_t timer;
    if (world_rank == holder) launch_on(NULL, wait, kernel == ONE_BLOCK ? 1 : 4 * multiprocessors(), is_mock() ? 32 : 1024, &waiter, 0);
    if (is_mock() && is_neighbours) MOCK(is_full) = world_rank == TARGET;
    usleep(20 * 1000);
    MPI_Barrier(MPI_COMM_WORLD);
    if (may_stall) pthread_create(&timer, NULL, end_kernel_later, NULL);
    if (world_rank == TARGET) {
        if (is_neighbours && host != IS_IN_MPI) launch_on(NULL, compute, 1, 1, &e, 0);
        if (host >= PUTS) OK(MPI_Put(e.arguments.buffer, 4, MPI_BYTE, 0, 4 * N, 4, MPI_BYTE, e.w.win));
        if (host == PUTS) {
            OK(MPI_Win_flush(0, e.w.win));
            *flag = 1;
        }
        if (host == COPIES || host == PUTS_AND_COPIES) CU(cuMemcpy, P(&copied), P(spare), sizeof copied);
        if (host == FREES) free_in(DEVICE, spare, GRANULE), spare = NULL;
        if (host == QUEUES_A_COPY) CU(cuMemcpyAsync, P(pinned), P(spare), sizeof origin, 0);
        if (host != IS_IN_MPI) CU(cuStreamSynchronize, 0);
    } else if (world_rank == origin && host != PUTS) {
        usleep(50 * 1000);
        operate(e.w.win, accumulates);
        for (int rank = 0; rank < world_size; rank++) OK(MPI_Put(&(int){1}, 1, MPI_INT, rank, 0, 1, MPI_INT, flags.win));
        OK(MPI_Win_flush_all(flags.win));
    }
    MPI_Barrier(MPI_COMM_WORLD);
    if (may_stall) *flag = 1, pthread_join(timer, NULL);
    if (was_held && world_rank == TARGET) fprintf(stderr, "%s: held %s\n", current_case, host == PUTS ? "its own rank" : "a peer");
    CU(cuStreamSynchronize, 0);
    MPI_Barrier(MPI_COMM_WORLD);
    OK(MPI_Win_unlock_all(flags.win));
    close_window_in(PINNED, &flags);
    close_epoch_in(place, &e);
    if (spare) free_in(DEVICE, spare, GRANULE);
}

#define CASE(place, ...) (begin_case(#__VA_ARGS__, place_name(place)) ? run(place, __VA_ARGS__) : (void)0)

int main(int argc, char **argv) {
    start_with_kernels(argc, argv);
    if (world_size == 3) {
        CASE(DEVICE, NEIGHBOURS_FULL_GRID, SYNCHRONISES, false);
        CHECK(!was_held);
        CASE(DEVICE, FULL_GRID, PUTS, false);
        CASE(DEVICE, FULL_GRID, COPIES, false);
        CASE(DEVICE, NEIGHBOURS_FULL_GRID, COPIES, false);
        CASE(DEVICE, NEIGHBOURS_FULL_GRID, QUEUES_A_COPY, false);
        CASE(DEVICE, NEIGHBOURS_FULL_GRID, IS_IN_MPI, true);
        return finish();
    }
    /* Ranks of one host get memory that they cannot map, so that the target has to help. */
    bool is_one_host = host_of[0] == host_of[1];
    enum place place = is_one_host ? POOL : DEVICE;
    CASE(place, FULL_GRID, SYNCHRONISES, true);
    CASE(place, FULL_GRID, IS_IN_MPI, true);
    CASE(place, ONE_BLOCK, COPIES, true);
    CASE(place, ONE_BLOCK, FREES, true);
    CASE(is_one_host ? MANAGED : VIRTUAL, ONE_BLOCK, COPIES, true);
    CASE(DEVICE, ONE_BLOCK, PUTS_AND_COPIES, true);
    return finish();
}
