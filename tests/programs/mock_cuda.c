/* Stands in for libcuda.so.1, with two GPUs, and runs the source of our kernels on the CPU.
 *
 * As on a real machine, the CPU cannot touch device memory, and kernels cannot touch pageable memory. Launches run later,
 * on a thread, with their threads in reverse order. Calls that wait for the application's running kernel there do so here.
 *
 * An application's own kernels are a library that was built with mock_device.h. They need MOCK_CUDA_VISIBLE in the
 * environment, which opens device memory to the CPU. */
#pragma GCC optimize("fp-contract=off", "no-strict-aliasing")
#include <dlfcn.h>
#include <fcntl.h>
#include <math.h>
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#define MACHINE "../../tests/programs/mock_gpu.h"
#include "../../gpu-cuda/kernel/apply.c"

enum { SUCCESS, INVALID_VALUE, OUT_OF_MEMORY, NOT_INITIALIZED, INVALID_CONTEXT = 201, NOT_READY = 600, ILLEGAL_ADDRESS = 700, NOT_SUPPORTED = 801 };
enum { GPUS = 2, HOST = 1, DEVICE = 2, MEMORY_BYTES = 1 << 30 };

/* For the tests. */
atomic_long mock_launches;

static atomic_int is_initialized, fault;
static _Thread_local long contexts[8], depth; /* a context is its GPU plus one */
static volatile int *_Atomic running_until; /* the flag that the application's kernel waits for */

#define NEED_CONTEXT() if (!is_initialized || !contexts[depth] || fault) return fault ? fault : INVALID_CONTEXT

static void await_application(void) {
    while (running_until && !*running_until) usleep(100);
    running_until = NULL;
}

/* ---- Devices and contexts ---- */

int cuInit(void) { is_initialized = 1; return SUCCESS; }
int cuDeviceGetCount(int *count) { return *count = GPUS, SUCCESS; }
int cuDeviceGet(int *device, int ordinal) { return *device = ordinal, SUCCESS; }
int cuDeviceGetName(char *name, int room, int device) { return snprintf(name, room, "Mock %d", device), SUCCESS; }
int cuDeviceGetUuid(char *uuid, int device) { return memset(uuid, device, 16), SUCCESS; }
int cuDeviceTotalMem_v2(size_t *bytes) { return *bytes = MEMORY_BYTES, SUCCESS; }
int cuDeviceGetP2PAttribute(int *value) { return *value = 0, SUCCESS; }
int cuDevicePrimaryCtxRetain(long *context, int device) { return *context = device + 1, is_initialized ? SUCCESS : NOT_INITIALIZED; }
int cuCtxSetCurrent(long context) { return contexts[depth] = context, SUCCESS; }
int cuCtxGetCurrent(long *context) { return *context = contexts[depth], SUCCESS; }
int cuCtxPushCurrent_v2(long context) { return contexts[++depth] = context, SUCCESS; }
int cuCtxPopCurrent_v2(long *context) { return *context = contexts[depth--], SUCCESS; }
int cuCtxGetDevice(int *device) { return *device = contexts[depth] - 1, contexts[depth] ? SUCCESS : INVALID_CONTEXT; }
int cuCtxGetStreamPriorityRange(int *lowest, int *highest) { return *lowest = *highest = 0; }
int cuThreadExchangeStreamCaptureMode(void) { return SUCCESS; }

int cuGetErrorString(int status, const char **text) {
    *text = status == OUT_OF_MEMORY ? "out of memory" : status == ILLEGAL_ADDRESS ? "an illegal memory access was encountered" : NULL;
    return *text ? SUCCESS : INVALID_VALUE;
}

/* ---- Memory ---- */

enum sharing { PRIVATE, SHAREABLE, IMPORTED };

/* Device memory is at `start` for the application, and at `bytes` for kernels and copies. */
static struct allocation { _Atomic u64 start, len; char *bytes; int type, is_managed, gpu, file; enum sharing sharing; } table[4096];
static atomic_int allocations;

static struct allocation *find(u64 address) {
    static _Thread_local struct allocation *recent[2] = {table, table};
    for (int i = 0; i < 2; i++)
        if (address - recent[i]->start < recent[i]->len) return recent[i];
    for (struct allocation *a = table + allocations; a-- > table;)
        if (address - a->start < a->len) return recent[1] = recent[0], recent[0] = a;
    return NULL;
}

static void *reach(u64 address) {
    struct allocation *a = find(address);
    if (!a) fprintf(stderr, "mock_cuda: a kernel touched %#llx\n", address), abort();
    return a->bytes + (address - a->start);
}

static int map(u64 *start, size_t len, int type, int is_visible, enum sharing sharing, int file) {
    NEED_CONTEXT();
    if (len > MEMORY_BYTES) return OUT_OF_MEMORY;
    if (file < 0 && ftruncate(file = memfd_create("mock", 0), len) != 0) return OUT_OF_MEMORY;
    char *bytes = mmap(NULL, len, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    if (sharing != IMPORTED) memset(bytes, 0xcd, len);
    *start = (u64)(is_visible || getenv("MOCK_CUDA_VISIBLE") ? bytes : mmap(NULL, len, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
    int index = allocations++;
    if (index == sizeof table / sizeof *table) abort();
    table[index] = (struct allocation){*start, 0, bytes, type, type == DEVICE && is_visible, contexts[depth] - 1, file, sharing};
    table[index].len = (len + 255) / 256 * 256;
    return SUCCESS;
}

int cuMemAlloc_v2(u64 *start, size_t len) { return map(start, len, DEVICE, 0, SHAREABLE, -1); }
int cuMemAllocAsync(u64 *start, size_t len) { return map(start, len, DEVICE, 0, PRIVATE, -1); }
int cuMemAllocManaged(u64 *start, size_t len) { return map(start, len, DEVICE, 1, PRIVATE, -1); }
int cuMemHostAlloc(u64 *start, size_t len) { return map(start, len, HOST, 1, PRIVATE, -1); }

int cuMemFree_v2(u64 start) {
    await_application();
    struct allocation *a = find(start);
    if (!a || a->start != start) abort();
    size_t len = atomic_exchange(&a->len, 0);
    munmap((void *)start, len), close(a->file);
    if ((u64)a->bytes != start) munmap(a->bytes, len);
    return SUCCESS;
}
int cuMemFreeHost(u64 start) { return cuMemFree_v2(start); }
int cuIpcCloseMemHandle(u64 start) { return cuMemFree_v2(start); }

int cuMemGetAddressRange_v2(u64 *start, size_t *len, u64 address) {
    NEED_CONTEXT();
    struct allocation *a = find(address);
    return a ? (*start = a->start, *len = a->len, SUCCESS) : INVALID_VALUE;
}

struct handle { int process, file; size_t len; char unused[48]; };

int cuIpcGetMemHandle(struct handle *handle, u64 address) {
    NEED_CONTEXT();
    struct allocation *a = find(address);
    if (!a || a->sharing != SHAREABLE) return INVALID_VALUE;
    return *handle = (struct handle){getpid(), a->file, a->len, {0}}, SUCCESS;
}

int cuIpcOpenMemHandle_v2(u64 *start, struct handle handle) {
    char path[64];
    snprintf(path, sizeof path, "/proc/%d/fd/%d", handle.process, handle.file);
    int file = handle.process == getpid() ? -1 : open(path, O_RDWR);
    return file < 0 ? INVALID_CONTEXT : map(start, handle.len, DEVICE, 0, IMPORTED, file);
}

int cuPointerGetAttributes(unsigned count, const int *attributes, int **values, u64 address) {
    enum { MEMORY_TYPE = 2, IS_MANAGED = 8, DEVICE_ORDINAL = 9 };
    if (!is_initialized) return NOT_INITIALIZED;
    struct allocation *a = find(address);
    for (unsigned i = 0; i < count; i++) {
        if (!a) *values[i] = 0;
        else if (attributes[i] == MEMORY_TYPE) *values[i] = a->type;
        else if (attributes[i] == IS_MANAGED) *values[i] = a->is_managed;
        else if (attributes[i] == DEVICE_ORDINAL) *values[i] = a->gpu;
        else return INVALID_VALUE;
    }
    return SUCCESS;
}



int cuMemcpy(void *to, void *from, size_t len) {
    memcpy(find((u64)to) ? reach((u64)to) : to, find((u64)from) ? reach((u64)from) : from, len);
    return SUCCESS;
}

/* It has no virtual-memory allocations. */
#define REFUSED(name) int name(void) { return NOT_SUPPORTED; }
REFUSED(cuMemRetainAllocationHandle) REFUSED(cuMemExportToShareableHandle) REFUSED(cuMemImportFromShareableHandle)
REFUSED(cuMemRelease) REFUSED(cuMemAddressReserve) REFUSED(cuMemAddressFree) REFUSED(cuMemMap) REFUSED(cuMemUnmap)
REFUSED(cuMemSetAccess)

/* ---- Streams: ours, and one of the application's ---- */

enum { DEFAULT_STREAM, OUR_STREAM, APPLICATION_STREAM, QUEUE = 1024 };
enum function { APPLY = 1, COPY_KERNEL, SUM_KERNEL, WAIT, FAULT };

struct work {
    void (*run)(const struct work *);
    long function;
    u32 blocks, pieces, threads;
    struct piece piece;
    u64 flag, number, list;
    void *argument, *source;
};

static struct stream {
    struct work queue[QUEUE];
    atomic_long queued, finished;
    pthread_mutex_t lock;
    pthread_cond_t has_work;
} streams[APPLICATION_STREAM + 1];

static void *run_stream(void *stream) {
    for (struct stream *s = stream;; s->finished++) {
        pthread_mutex_lock(&s->lock);
        while (s->finished == s->queued) pthread_cond_wait(&s->has_work, &s->lock);
        pthread_mutex_unlock(&s->lock);
        struct work *work = &s->queue[s->finished % QUEUE];
        if (!fault) work->run(work);
    }
    return NULL;
}

static int enqueue(long stream, struct work work) {
    NEED_CONTEXT();
    if (stream == DEFAULT_STREAM) return INVALID_VALUE;
    struct stream *s = &streams[stream];
    pthread_t thread;
    pthread_mutex_lock(&s->lock);
    if (s->queued - s->finished == QUEUE || (s->queued == 0 && pthread_create(&thread, NULL, run_stream, s) != 0)) abort();
    s->queue[s->queued % QUEUE] = work;
    s->queued++;
    pthread_mutex_unlock(&s->lock);
    return pthread_cond_signal(&s->has_work);
}

static void await_stream(long stream) {
    for (long end = streams[stream].queued; streams[stream].finished < end;) usleep(10);
}

int cuStreamCreateWithPriority(long *stream) { NEED_CONTEXT(); return await_application(), *stream = OUR_STREAM, SUCCESS; }
int cuStreamCreate(long *stream) { NEED_CONTEXT(); return *stream = APPLICATION_STREAM, SUCCESS; }
int cuStreamQuery(long stream) { NEED_CONTEXT(); return streams[stream].finished == streams[stream].queued ? SUCCESS : NOT_READY; }
int cuStreamIsCapturing(long stream, int *status) { return (void)stream, *status = 0, SUCCESS; }
int cuStreamSynchronize(long stream) { return stream ? await_stream(stream) : await_application(), fault; }

static void call_host(const struct work *w) { ((void (*)(void *))w->function)(w->argument); }
static void copy_bytes(const struct work *w) { cuMemcpy(w->argument, w->source, w->number); }
static void write_value(const struct work *w) { AT(_Atomic u64, w->flag) = w->number; }
static void wait_for_value(const struct work *w) { while (AT(_Atomic u64, w->flag) < w->number) sched_yield(); }

int cuLaunchHostFunc(long stream, long function, void *argument) {
    return enqueue(stream, (struct work){call_host, function, .argument = argument});
}
int cuMemcpyAsync(void *to, void *from, size_t len, long stream) {
    return enqueue(stream, (struct work){copy_bytes, .argument = to, .source = from, .number = len});
}
int cuStreamWriteValue64_v2(long stream, u64 word, u64 value) { return enqueue(stream, (struct work){write_value, .flag = word, .number = value}); }
int cuStreamWaitValue64_v2(long stream, u64 word, u64 least) { return enqueue(stream, (struct work){wait_for_value, .flag = word, .number = least}); }

/* ---- Kernels ---- */

static void run_our_kernel(const struct work *w) {
    grid = (struct position){w->pieces, w->blocks, w->threads};
    for (here.piece = w->pieces; here.piece--;)
        for (here.block = w->blocks; here.block--;)
            for (here.thread = w->threads; here.thread--;)
                if (w->function == APPLY) apply(w->piece, w->flag, w->number, w->list);
                else (w->function == COPY_KERNEL ? copy : sum)(w->piece, w->flag, w->number);
}

static void (*run_grid)(long kernel, u32 blocks, u32 threads, void *argument);
static void run_application_kernel(const struct work *w) { run_grid(w->function, w->blocks, w->threads, w->argument); }

int cuModuleLoadData(void **module) { NEED_CONTEXT(); return await_application(), *module = NULL, SUCCESS; }
int cuModuleLoad(void **module, const char *path) {
    return (*module = dlopen(path, RTLD_NOW)) && (run_grid = dlsym(*module, "run_grid")) ? SUCCESS : INVALID_VALUE;
}

int cuModuleGetFunction(long *function, void *module, const char *name) {
    if (module) return (*function = (long)dlsym(module, name)) ? SUCCESS : INVALID_VALUE;
    const char *names[] = {[APPLY] = "apply", "copy", "sum", "wait", "fault"};
    for (*function = APPLY; *function <= FAULT; ++*function)
        if (strcmp(name, names[*function]) == 0) return SUCCESS;
    return INVALID_VALUE;
}

int cuLaunchKernel(long function, u32 blocks, u32 pieces, u32 layers, u32 threads, u32 rows, u32 planes, u32 shared, long stream,
                   u64 **arguments) {
    if (!blocks || !pieces || pieces > 65535 || !threads || threads > 1024 || layers * rows * planes != 1 || shared) return INVALID_VALUE;
    if (function == WAIT) running_until = (int *)*arguments[0];
    if (function == FAULT) fault = ILLEGAL_ADDRESS;
    if (function == WAIT || function == FAULT) return SUCCESS;
    if (function > FAULT)
        return enqueue(stream, (struct work){run_application_kernel, function, blocks, 1, threads, .argument = (void *)*arguments[0]});
    mock_launches++;
    return enqueue(stream, (struct work){run_our_kernel, function, blocks, pieces, threads, *(struct piece *)arguments[0], *arguments[1],
                                         *arguments[2], function == APPLY ? *arguments[3] : 0, NULL, NULL});
}
