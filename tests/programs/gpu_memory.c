/* When a process comes to use CUDA, what the info keys say of it, and what is refused. Open MPI must not load the driver. */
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

static void the_driver_is_not_loaded_unasked(void) {
    exercise_new_window(CREATE_MALLOC, 1000);
    exercise_new_window(DYNAMIC, 1000);
    before_the_driver = new_dynamic(NULL, HOST_KINDS);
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
    open_gpu();
    void *memory = allocate_in(DEVICE, MIB);
    MPI_Win win = new_dynamic("mpi,system,cuda:host", HOST_KINDS);
    CHECK_CLASS(MPI_Win_attach(win, memory, MIB), MPI_ERR_RMA_ATTACH);
    CHECK_CLASS(MPI_Win_attach(before_the_driver, memory, MIB), MPI_ERR_RMA_ATTACH);
    MPI_Win_free(&win), MPI_Win_free(&before_the_driver);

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

static void a_second_gpu_is_refused(void) {
    struct window w = open_window_in(DEVICE, MPI_COMM_WORLD, DYNAMIC, 8);
    void *context;
    CU(cuDevicePrimaryCtxRetain, P(&context), 1);
    CU(cuCtxSetCurrent, P(context));
    void *memory = allocate_in(DEVICE, 8);
    MPI_Win_set_errhandler(w.win, MPI_ERRORS_RETURN);
    CHECK_CLASS(MPI_Win_attach(w.win, memory, 8), MPI_ERR_OTHER);
    MPI_Win_lock_all(0, w.win);
    CHECK_CLASS(MPI_Put(memory, 8, MPI_BYTE, w.next, at(&w, w.next, 0), 8, MPI_BYTE, w.win), MPI_ERR_OTHER);
    MPI_Win_unlock_all(w.win);
    close_window_in(DEVICE, &w);
}

int main(void) {
    start();
    MPI_Comm_set_errhandler(MPI_COMM_WORLD, MPI_ERRORS_RETURN);
    RUN(the_driver_is_not_loaded_unasked);
    RUN(naming_cuda_loads_the_driver_but_does_not_initialise_it);
    RUN(a_rank_without_a_context_gets_none_for_its_peers_memory);
    RUN(a_window_for_host_memory_refuses_gpu_memory);
    RUN(too_large_a_window_fails_on_all_ranks);
    int gpus;
    CU(cuDeviceGetCount, P(&gpus));
    if (gpus > 1) RUN(a_second_gpu_is_refused);
    return finish();
}
