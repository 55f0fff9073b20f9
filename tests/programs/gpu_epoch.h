/* A passive epoch in which the kernels of gpu_kernels.cu run. A program's argument is that, compiled for the driver in use. */
#include "gpu.h"
#include "gpu_kernels.h"

static void *module, *stream;
static unsigned long long *wrong;
static int blocks, threads;

struct epoch { struct window w; struct arguments arguments; };

static inline struct epoch open_epoch_in(enum place place, enum flavor flavor, size_t bytes) {
    struct window w = open_window_in(place, MPI_COMM_WORLD, flavor, bytes);
    void *zeros = zeroed(bytes);
    struct arguments arguments = {{0}, w.next, w.previous, 0, w.base, lend(DEVICE, zeros, bytes, 0), wrong};
    free(zeros);
    MPI_Win_set_errhandler(w.win, MPI_ERRORS_RETURN);
    OK(MPI_Win_lock_all(0, w.win));
    return (struct epoch){w, arguments};
}

static inline struct epoch open_with_handle(enum place place, size_t bytes) {
    struct epoch e = open_epoch_in(place, CREATE_MALLOC, bytes);
    OK(RSRDMA_Win_get_device_handle(e.w.win, &e.arguments.handle));
    return e;
}

static inline void close_epoch_in(enum place place, struct epoch *e) {
    CU(cuStreamSynchronize, P(stream));
    CHECK_ANY_BYTES(wrong, &(unsigned long long){0}, sizeof *wrong);
    OK(MPI_Win_unlock_all(e->w.win));
    close_window_in(place, &e->w);
    end_loans();
}

static inline void *kernel_named(const char *name) {
    void *kernel;
    CU(cuModuleGetFunction, P(&kernel), P(module), P(name));
    return kernel;
}

static inline void launch_on(void *stream, void *kernel, int blocks, int threads, struct epoch *e, long long round) {
    struct arguments *given = lend(PINNED, &e->arguments, 0, 0);
    loans[PINNED].used += 2 * sizeof *given; /* A copy by the driver could wait behind the stream. */
    *given = e->arguments, given->round = round;
    CU(cuLaunchKernel, P(kernel), blocks, 1, 1, threads, 1, 1, 0, P(stream), P(((void *[]){&given})));
}

static inline void launch(void *kernel, int blocks, struct epoch *e, long long round) { launch_on(stream, kernel, blocks, threads, e, round); }

static inline int multiprocessors(void) {
    int count;
    CU(cuDeviceGetAttribute, P(&count), 16, 0);
    return count;
}

static inline MPI_Count counter(struct epoch *e, int index) {
    MPI_Count value;
    OK(RSRDMA_Win_get_notify_value(e->w.win, index, &value));
    return value;
}

static inline void load_kernels(int argc, char **argv) {
    CHECK_EQUAL(argc, 2);
    open_gpu();
    CU(cuModuleLoad, P(&module), P(argv[1]));
    CU(cuStreamCreate, P(&stream), 1 /* does not wait for the default stream */);
    wrong = allocate_in(DEVICE, sizeof *wrong);
    copy_any(wrong, &(unsigned long long){0}, sizeof *wrong);
    lend(PINNED, NULL, 0, 0);
    blocks = is_mock() ? 2 : 8, threads = is_mock() ? 32 : 256;
}

static inline void start_with_kernels(int argc, char **argv) { start(), load_kernels(argc, argv); }
