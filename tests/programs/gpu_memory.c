/* Windows on CUDA's kinds of memory. The library search path must lead to mock_cuda.c, as libcuda.so.1. */
#include <dlfcn.h>

#include "process.h"

static void *driver;

static void *allocate_with(const char *call) {
    int (*allocate)(void **, size_t, unsigned) = dlsym(driver, call);
    void *memory;
    CHECK_EQUAL(allocate(&memory, MIB, 1), 0);
    return memory;
}

static void exercise_window_on(void *memory) {
    MPI_Win win;
    int next = (world_rank + 1) % world_size;
    OK(MPI_Win_create(memory, MIB, 1, MPI_INFO_NULL, MPI_COMM_WORLD, &win));
    check_paths(win, CREATE_MALLOC);
    MPI_Win_lock(MPI_LOCK_SHARED, next, 0, win);
    write_and_read_back(win, next, 0, MIB);
    MPI_Win_unlock(next, win);
    MPI_Win_free(&win);
}

static void the_driver_is_neither_loaded_nor_initialised(void) {
    exercise_new_window(CREATE_MALLOC, 1000);
    exercise_new_window(DYNAMIC, 1000);
    CHECK_EQUAL(mappings("libcuda"), 0);

    CHECK((driver = dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL)) != NULL);
    exercise_new_window(CREATE_MALLOC, 1000);
    void *memory;
    CHECK(((int (*)(void **, size_t))dlsym(driver, "cuMemAlloc_v2"))(&memory, 1) != 0);
    CHECK_EQUAL(((int (*)(unsigned))dlsym(driver, "cuInit"))(0), 0);
}

static void one_ranks_device_memory_fails_the_constructor_on_all(void) {
    static char host[1000];
    char *device = allocate_with("cuMemAlloc_v2");
    MPI_Win win;
    CHECK(!all_or_none(MPI_Win_create(world_rank == 1 ? device + 24 : host, 1000, 1, MPI_INFO_NULL, MPI_COMM_WORLD, &win)));
    OK(MPI_Win_create(device, 0, 1, MPI_INFO_NULL, MPI_COMM_WORLD, &win));
    MPI_Win_free(&win);
}

/* With FATAL set, this ends the job. */
static void device_memory_cannot_be_attached(void) {
    struct window w = open_window(DYNAMIC, 1000);
    if (!getenv("FATAL")) MPI_Win_set_errhandler(w.win, MPI_ERRORS_RETURN);
    CHECK_CLASS(MPI_Win_attach(w.win, allocate_with("cuMemAlloc_v2"), MIB), MPI_ERR_RMA_ATTACH);
    exercise(&w);
    close_window(&w);
}

static void managed_and_pinned_memory_work(void) {
    exercise_window_on(allocate_with("cuMemAllocManaged"));
    exercise_window_on(allocate_with("cuMemAllocHost_v2"));
}

int main(void) {
    start();
    MPI_Comm_set_errhandler(MPI_COMM_WORLD, MPI_ERRORS_RETURN);
    RUN(the_driver_is_neither_loaded_nor_initialised);
    RUN(one_ranks_device_memory_fails_the_constructor_on_all);
    RUN(device_memory_cannot_be_attached);
    RUN(managed_and_pinned_memory_work);
    return finish();
}
