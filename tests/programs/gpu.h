/* Memory and windows on a GPU. It finds the CUDA driver, or mock_cuda.cc, at run time, so that no toolkit is needed. */
#ifndef GPU_H
#define GPU_H

#include <dlfcn.h>

#include "support.h"

static void *driver, *gpu_context;

/* The driver's functions that the tests use take only integers and pointers. */
static inline int try_driver(const char *name, const uintptr_t *a) {
    typedef uintptr_t word;
    int (*function)(word, word, word, word, word, word, word, word, word, word, word) = dlsym(driver, name);
    if (!function) FAIL("the driver has no %s", name);
    return function(a[0], a[1], a[2], a[3], a[4], a[5], a[6], a[7], a[8], a[9], a[10]);
}
#define P(pointer) ((uintptr_t)(pointer))
#define TRY_CU(name, ...) try_driver(#name, (uintptr_t[11]){__VA_ARGS__})
#define CU(name, ...) CHECK_EQUAL(TRY_CU(name, __VA_ARGS__), 0)

static inline void load_driver(void) { CHECK((driver = dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL)) != NULL); }
static inline bool is_mock(void) { return dlsym(driver, "mock_launches") != NULL; }
#define MOCK(name) (*(volatile long *)dlsym(driver, "mock_" #name))

static int current_gpu;

static inline void use_gpu(int device) {
    CU(cuDevicePrimaryCtxRetain, P(&gpu_context), current_gpu = device);
    CU(cuCtxSetCurrent, P(gpu_context));
}

static inline void open_gpu(void) {
    load_driver();
    CU(cuInit, 0);
    use_gpu(0);
}

/* ---- Memory ---- */

enum place { HOST, PINNED, DEVICE, MANAGED, POOL, VIRTUAL, PLACES };

static inline const char *place_name(enum place place) {
    return (const char *[]){"malloc", "cuMemHostAlloc", "cuMemAlloc", "cuMemAllocManaged", "cuMemAllocAsync", "cuMemCreate"}[place];
}

#define GRANULE ((size_t)2 << 20)
#define GRANULES(bytes) (((bytes) + GRANULE - 1) / GRANULE * GRANULE)

/* One range of addresses with many allocations behind it, as PyTorch's expandable segments are. */
static inline void *new_virtual(size_t bytes) {
    struct { int pinned, by_descriptor, on_device, device; void *unused[2]; } properties = {1, 1, 1, current_gpu, {0}};
    struct { int on_device, device, read_and_write; } access = {1, current_gpu, 3};
    char *start, *handle;
    CU(cuMemAddressReserve, P(&start), bytes);
    for (size_t done = 0; done < bytes; done += GRANULE) {
        CU(cuMemCreate, P(&handle), GRANULE, P(&properties));
        CU(cuMemMap, P(start + done), GRANULE, 0, P(handle));
        CU(cuMemRelease, P(handle));
    }
    CU(cuMemSetAccess, P(start), bytes, P(&access), 1);
    return start;
}

static inline void *allocate_in(enum place place, size_t bytes) {
    void *start;
    if (place == HOST) return zeroed(bytes);
    if (place == VIRTUAL) return new_virtual(GRANULES(bytes));
    if (place == PINNED) CU(cuMemHostAlloc, P(&start), bytes);
    else if (place == DEVICE) CU(cuMemAlloc_v2, P(&start), bytes);
    else if (place == MANAGED) CU(cuMemAllocManaged, P(&start), bytes, 1);
    else CU(cuMemAllocAsync, P(&start), bytes);
    CU(cuStreamSynchronize, 0);
    return start;
}

static inline void free_in(enum place place, void *start, size_t bytes) {
    if (place == HOST) free(start);
    else if (place == PINNED) CU(cuMemFreeHost, P(start));
    else if (place == VIRTUAL) CU(cuMemUnmap, P(start), GRANULES(bytes));
    else CU(cuMemFree_v2, P(start));
}

/* Between any kinds of memory, and over when it returns. */
static inline void copy_any(void *to, const void *from, size_t bytes) {
    if (bytes == 0) return;
    if (!driver) return (void)memcpy(to, from, bytes);
    CU(cuMemcpy, P(to), P(from), bytes);
    CU(cuStreamSynchronize, 0);
}

#define CHECK_ANY_BYTES(actual, expected, length)                                \
    do {                                                                         \
        void *copy_ = zeroed(length);                                            \
        copy_any(copy_, actual, length);                                         \
        check_bytes_at(__FILE__, __LINE__, #actual, copy_, expected, length);    \
        free(copy_);                                                             \
    } while (0)

#define LOAN_BYTES ((size_t)64 << 20)
static struct { char *start; size_t used; } loans[PLACES];

/* A copy of some bytes, so many past an aligned address. It lasts until end_loans(). */
static inline void *lend(enum place place, const void *bytes, size_t length, int misalignment) {
    if (!loans[place].start) loans[place].start = allocate_in(place, LOAN_BYTES);
    char *copy = loans[place].start + loans[place].used + misalignment;
    loans[place].used += (misalignment + length + 16) / 16 * 16;
    CHECK(loans[place].used <= LOAN_BYTES);
    copy_any(copy, bytes, length);
    return copy;
}

static inline void end_loans(void) {
    for (enum place place = 0; place < PLACES; place++) loans[place].used = 0;
}

#define RUN_IN(place, test) (begin_case(#test, place_name(place)) ? test(place) : (void)0)

/* ---- Windows ---- */

/* Given memory starts within its allocation, as a tensor of a caching allocator does. */
#define WINDOW_OFFSET 48

static inline MPI_Info info_with(const char *key, const char *value) {
    MPI_Info info;
    MPI_Info_create(&info);
    MPI_Info_set(info, key, value);
    return info;
}

/* As open_window_on, with this rank's part in `place`. An allocated window can be only in HOST or DEVICE. */
static inline struct window open_window_in(enum place place, MPI_Comm comm, enum flavor flavor, size_t bytes) {
    struct window w = {.comm = comm, .flavor = flavor, .bytes = bytes};
    MPI_Comm_rank(comm, &w.rank);
    MPI_Comm_size(comm, &w.size);
    w.next = (w.rank + 1) % w.size;
    w.previous = (w.rank + w.size - 1) % w.size;

    struct { struct part part; MPI_Aint place; } mine = {{0, bytes}, place}, all[w.size];
    if (flavor == ALLOCATE) {
        mine.place = place == HOST ? HOST : DEVICE;
        MPI_Info info = info_with("rsrdma_alloc_kind", place == HOST ? "system" : "cuda:device");
        OK(MPI_Win_allocate(bytes, 1, info, comm, &w.base, &w.win));
        MPI_Info_free(&info);
    } else {
        w.base = (char *)allocate_in(place, WINDOW_OFFSET + bytes) + WINDOW_OFFSET;
        void *zeros = zeroed(bytes);
        copy_any(w.base, zeros, bytes);
        free(zeros);
        if (flavor == DYNAMIC) {
            OK(MPI_Win_create_dynamic(MPI_INFO_NULL, comm, &w.win));
            OK(MPI_Win_attach(w.win, w.base, bytes));
            MPI_Get_address(w.base, &mine.part.start);
        } else {
            OK(MPI_Win_create(w.base, bytes, 1, MPI_INFO_NULL, comm, &w.win));
        }
    }

    MPI_Allgather(&mine, 3, MPI_AINT, all, 3, MPI_AINT, comm);
    w.parts = zeroed(w.size * sizeof *w.parts);
    for (int peer = 0; peer < w.size; peer++) {
        /* What CUDA can share is reached as shareable host memory is, and all else as private memory is. */
        bool is_shareable = flavor == ALLOCATE || all[peer].place == DEVICE || all[peer].place == VIRTUAL;
        w.parts[peer] = all[peer].part;
        if (w.parts[peer].bytes) check_path(w.win, flavor == DYNAMIC ? DYNAMIC : is_shareable ? ALLOCATE : CREATE_MALLOC, peer);
    }
    CHECK(RSRDMA_Win_path(w.win, w.rank) != NULL);
    return w;
}

static inline void close_window_in(enum place place, struct window *w) {
    OK(MPI_Win_free(&w->win));
    if (w->flavor != ALLOCATE) free_in(place, (char *)w->base - WINDOW_OFFSET, WINDOW_OFFSET + w->bytes);
    free(w->parts);
}

#endif
