/* gpu_memory [abruptly]: when a process comes to use CUDA, what the info keys say of it, and what is refused. Open MPI must
 * not load the driver. */
#include <sys/mman.h>

#include "gpu.h"
#include "process.h"

static const char ALL_KINDS[] = "mpi,system,cuda", HOST_KINDS[] = "mpi,system";

static void check_info(MPI_Win win, const char *key, const char *expected) {
    MPI_Info info;
    char value[100] = "";
    int found;
    MPI_Win_get_info(win, &info);
    MPI_Info_get(info, key, sizeof value - 1, value, &found);
    if (strcmp(value, expected) != 0) FAIL("%s is \"%s\", not \"%s\"", key, value, expected);
    MPI_Info_free(&info);
}

static MPI_Win new_dynamic(const char *asserted, const char *kinds) {
    MPI_Win win;
    MPI_Info info = asserted ? info_with("mpi_assert_memory_alloc_kinds", asserted) : MPI_INFO_NULL;
    OK(MPI_Win_create_dynamic(info, MPI_COMM_WORLD, &win));
    MPI_Win_set_errhandler(win, MPI_ERRORS_RETURN);
    CHECK(RSRDMA_Win_path(win, 0) != NULL);
    check_info(win, "mpi_memory_alloc_kinds", kinds);
    if (asserted) check_info(win, "mpi_assert_memory_alloc_kinds", asserted), MPI_Info_free(&info);
    return win;
}

static MPI_Win before_the_driver;
static struct window early[2];

/* Each rank puts a word to the next. */
static void pass_on(struct window *w, const void *origin, int expected) {
    MPI_Win_fence(0, w->win);
    OK(MPI_Put(origin, 1, MPI_INT, w->next, 0, 1, MPI_INT, w->win));
    MPI_Win_fence(0, w->win);
    CHECK_EQUAL(*(int *)w->base, expected);
}

static void the_driver_is_not_loaded_unasked(void) {
    exercise_new_window(CREATE_MALLOC, 1000);
    exercise_new_window(DYNAMIC, 1000);
    before_the_driver = new_dynamic(NULL, HOST_KINDS);
    for (int i = 0; i < 2; i++) early[i] = open_window(i ? ALLOCATE : CREATE_MALLOC, 8), pass_on(&early[i], &(int){1}, 1);
    CHECK_EQUAL(mappings("libcuda"), 0);
}

static void naming_cuda_loads_the_driver_but_does_not_initialise_it(void) {
    MPI_Win win = new_dynamic("system, cuda:device", ALL_KINDS);
    CHECK(mappings("libcuda") > 0);
    exercise_new_window(CREATE_MALLOC, 1000);
    load_driver();
    void *memory;
    CHECK(TRY_CU(cuMemAlloc_v2, P(&memory), 1) != 0);
    MPI_Win_free(&win);
}

/* So it is wherever libfabric or Open MPI was built for CUDA. */
static char *once_on_the_host;

static void without_a_context_a_buffer_is_looked_up_once(void) {
    CU(cuInit, 0);
    char *mapping = mmap(NULL, 3 * GRANULE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    int *origin = (int *)(once_on_the_host = (char *)GRANULES(P(mapping)));
    long before = 0;
    for (int round = 0; round < 20; round++) {
        *origin = round, pass_on(&early[round % 2], origin, round);
        if (round == 0) before = MOCK(lookups);
    }
    CHECK_EQUAL(MOCK(lookups), before);
    munmap(mapping, 3 * GRANULE);
    /* Whatever runs next is not to take the address. */
    CHECK(mmap(mapping, 3 * GRANULE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED_NOREPLACE, -1, 0) == mapping);
}

static void a_window_from_before_cuda_takes_gpu_memory(void) {
    open_gpu();
    if (once_on_the_host) MOCK(next_address) = P(once_on_the_host);
    int *on_gpu = allocate_in(DEVICE, 8);
    for (int i = 0; i < 2; i++) {
        copy_any(on_gpu, &(int){50 + i}, sizeof(int));
        pass_on(&early[i], on_gpu, 50 + i);
    }

    MPI_Aint own, there[world_size];
    MPI_Get_address(on_gpu, &own);
    OK(MPI_Win_attach(before_the_driver, on_gpu, 8));
    MPI_Allgather(&own, 1, MPI_AINT, there, 1, MPI_AINT, MPI_COMM_WORLD);
    MPI_Win_fence(0, before_the_driver);
    OK(MPI_Accumulate(&(int){9}, 1, MPI_INT, early->next, there[early->next], 1, MPI_INT, MPI_SUM, before_the_driver));
    MPI_Win_fence(0, before_the_driver);

    MPI_Win_lock_all(0, early->win);
    OK(RSRDMA_Put_notify_on_stream(on_gpu, 1, MPI_INT, early->next, 0, 1, MPI_INT, 0, early->win, NULL));
    OK(RSRDMA_Notify_wait(early->win, 0, 1, NULL));
    CHECK_EQUAL(*(int *)early->base, 60);
    OK(MPI_Win_unlock_all(early->win));
    MPI_Win_free(&before_the_driver), close_window(&early[0]), close_window(&early[1]);
}

static void a_rank_without_a_context_gets_none_for_its_peers_memory(void) {
    MPI_Info info = info_with("rsrdma_alloc_kind", world_rank == 1 ? "cuda:device" : "system");
    MPI_Info_set(info, "mpi_minimum_memory_alignment", "65536");
    MPI_Win win;
    void *base, *context;
    OK(MPI_Win_allocate(MIB, 1, info, MPI_COMM_WORLD, &base, &win));
    CHECK_EQUAL(P(base) % 65536, 0);
    check_info(win, "rsrdma_alloc_kind", world_rank == 1 ? "cuda:device" : "system");
    check_path(win, CREATE_MALLOC, 1);
    MPI_Win_lock(MPI_LOCK_EXCLUSIVE, 1, 0, win);
    write_and_read_back(win, 1, 0, MIB);
    MPI_Win_unlock(1, win);
    MPI_Win_free(&win);
    MPI_Info_free(&info);
    CHECK(TRY_CU(cuCtxGetCurrent, P(&context)) != 0 || context == NULL);
}

static void a_window_for_host_memory_refuses_gpu_memory(void) {
    void *memory = allocate_in(DEVICE, MIB);
    MPI_Win win = new_dynamic("mpi,system,cuda:host", HOST_KINDS);
    CHECK_CLASS(MPI_Win_attach(win, memory, MIB), MPI_ERR_RMA_ATTACH);
    MPI_Win_free(&win);

    MPI_Info info = info_with("mpi_assert_memory_alloc_kinds", "system");
    CHECK(!all_or_none(MPI_Win_create(memory, world_rank == 1 ? 1000 : 0, 1, info, MPI_COMM_WORLD, &win)));
    MPI_Info_free(&info);
}

static void too_large_a_window_fails_on_all_ranks(void) {
    MPI_Info info = info_with("rsrdma_alloc_kind", "cuda:device");
    MPI_Win win;
    void *base;
    CHECK(!all_or_none(MPI_Win_allocate(world_rank == 1 ? (MPI_Aint)1 << 42 : 8, 1, info, MPI_COMM_WORLD, &base, &win)));
    MPI_Info_set(info, "rsrdma_alloc_kind", "gpu");
    CHECK(!all_or_none(MPI_Win_allocate(8, 1, info, MPI_COMM_WORLD, &base, &win)));
    MPI_Info_free(&info);
}

int main(int argc, char **argv) {
    start();
    MPI_Comm_set_errhandler(MPI_COMM_WORLD, MPI_ERRORS_RETURN);
    RUN(the_driver_is_not_loaded_unasked);
    if (argc > 1 && strcmp(argv[1], "abruptly") == 0) {
        RUN(a_window_from_before_cuda_takes_gpu_memory);
        return finish();
    }
    RUN(naming_cuda_loads_the_driver_but_does_not_initialise_it);
    if (is_mock()) RUN(without_a_context_a_buffer_is_looked_up_once);
    RUN(a_rank_without_a_context_gets_none_for_its_peers_memory);
    RUN(a_window_from_before_cuda_takes_gpu_memory);
    RUN(a_window_for_host_memory_refuses_gpu_memory);
    RUN(too_large_a_window_fails_on_all_ranks);
    return finish();
}
