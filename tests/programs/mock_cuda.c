/* Stands in for libcuda.so.1, with two GPUs, and runs the source of our kernels on the CPU.
 *
 * As on a real machine, the CPU cannot touch device memory, and kernels cannot touch pageable memory. Launches run later,
 * on a thread, with their threads in reverse order. Calls that wait for the application's running kernel there do so here. */
#pragma GCC optimize("fp-contract=off", "no-strict-aliasing")
#include <fcntl.h>
#include <math.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#define MACHINE "../../tests/programs/mock_gpu.h"
#include "../../gpu-cuda/kernel/apply.c"

enum { SUCCESS, INVALID_VALUE, OUT_OF_MEMORY, NOT_INITIALIZED, INVALID_CONTEXT = 201, NOT_READY = 600, ILLEGAL_ADDRESS = 700 };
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
static struct allocation { _Atomic u64 start, len; char *bytes; int type, gpu, file; enum sharing sharing; } table[4096];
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
    *start = (u64)(is_visible ? bytes : mmap(NULL, len, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
    int index = allocations++;
    if (index == sizeof table / sizeof *table) abort();
    table[index] = (struct allocation){*start, 0, bytes, type, contexts[depth] - 1, file, sharing};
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
        else if (attributes[i] == IS_MANAGED) *values[i] = a->type == DEVICE && (u64)a->bytes == a->start;
        else if (attributes[i] == DEVICE_ORDINAL) *values[i] = a->gpu;
        else return INVALID_VALUE;
    }
    return SUCCESS;
}

int cuMemsetD8Async(u64 start, u8 value, size_t len) { return memset(reach(start), value, len), SUCCESS; }

int cuMemcpy(void *to, void *from, size_t len) {
    memcpy(find((u64)to) ? reach((u64)to) : to, find((u64)from) ? reach((u64)from) : from, len);
    return SUCCESS;
}

/* ---- Kernels, on one stream ---- */

enum function { APPLY = 1, COPY_KERNEL, SUM_KERNEL, WAIT, FAULT };

static struct launch {
    long function;
    u32 blocks, pieces, threads;
    struct piece piece;
    u64 flag, number, list;
    void (*on_host)(void *), *argument;
} queue[1024];
static atomic_long queued, finished;
static pthread_mutex_t queue_lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t has_work = PTHREAD_COND_INITIALIZER;

static void run_launch(struct launch l) {
    if (l.on_host) l.on_host(l.argument);
    grid = (struct position){l.pieces, l.blocks, l.threads};
    for (here.piece = l.pieces; here.piece--;)
        for (here.block = l.blocks; here.block--;)
            for (here.thread = l.threads; here.thread--;)
                if (l.function == APPLY) apply(l.piece, l.flag, l.number, l.list);
                else (l.function == COPY_KERNEL ? copy : sum)(l.piece, l.flag, l.number);
}

static void *run_stream(void *unused) {
    for (;; finished++) {
        pthread_mutex_lock(&queue_lock);
        while (finished == queued) pthread_cond_wait(&has_work, &queue_lock);
        pthread_mutex_unlock(&queue_lock);
        if (!fault) run_launch(queue[finished % 1024]);
    }
    return unused;
}

static int enqueue(struct launch launch) {
    NEED_CONTEXT();
    pthread_t thread;
    pthread_mutex_lock(&queue_lock);
    if (queued - finished == 1024 || (queued == 0 && pthread_create(&thread, NULL, run_stream, NULL) != 0)) abort();
    queue[queued % 1024] = launch;
    queued++;
    pthread_mutex_unlock(&queue_lock);
    return pthread_cond_signal(&has_work);
}

int cuModuleLoadData(void) { NEED_CONTEXT(); return await_application(), SUCCESS; }
int cuStreamCreateWithPriority(long *stream) { NEED_CONTEXT(); return await_application(), *stream = 1, SUCCESS; }
int cuStreamQuery(void) { NEED_CONTEXT(); return finished == queued ? SUCCESS : NOT_READY; }
int cuLaunchHostFunc(long stream, void (*function)(void *), void *argument) {
    return stream ? enqueue((struct launch){.on_host = function, .argument = argument}) : INVALID_VALUE;
}

int cuStreamSynchronize(long stream) {
    if (!stream) await_application();
    for (long end = queued; stream && finished < end;) usleep(10);
    return fault;
}

int cuModuleGetFunction(long *function, long module, const char *name) {
    const char *names[] = {[APPLY] = "apply", "copy", "sum", "wait", "fault"};
    for (*function = APPLY, (void)module; *function <= FAULT; ++*function)
        if (strcmp(name, names[*function]) == 0) return SUCCESS;
    return INVALID_VALUE;
}

int cuLaunchKernel(long function, u32 blocks, u32 pieces, u32 layers, u32 threads, u32 rows, u32 planes, u32 shared, long stream,
                   u64 **arguments) {
    if (function == WAIT) running_until = (int *)*arguments[0];
    if (function == FAULT) fault = ILLEGAL_ADDRESS;
    if (function >= WAIT) return SUCCESS;
    if (!blocks || !pieces || pieces > 65535 || !threads || threads > 1024 || layers * rows * planes != 1 || shared || !stream)
        return INVALID_VALUE;
    mock_launches++;
    return enqueue((struct launch){function, blocks, pieces, threads, *(struct piece *)arguments[0], *arguments[1], *arguments[2],
                                   function == APPLY ? *arguments[3] : 0, NULL, NULL});
}
